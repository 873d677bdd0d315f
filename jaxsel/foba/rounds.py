"""FoBa on a graph, in rounds: each adds or removes many edges, and refits once.

Most edges of a large graph have nothing to do with one another, so their order cannot matter. As in
Boruvka's algorithm, every node proposes its best move. A round adds those that have at least a
quarter of the best gain, and whose gains the better ones would hardly change.

Backward rounds follow each forward one for as long as some edge is cheap. Once the graph is full,
or no edge pays the criterion's charge, a round goes past that point. The search ends when this, and
the backward rounds after it, have found no better graph.
"""

import jax
import jax.numpy as jnp

from jaxsel._core.branching import first_status, select
from jaxsel._core.numerics import first_few, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._core.types import PyTree
from jaxsel.fitters.smooth import SmoothFitter
from jaxsel.foba.subsets import MOVES_PER_SLOT, Best, Result, Subset, SubsetSearch, size_of
from jaxsel.losses.edges import FittedGraph, best_at_nodes
from jaxsel.losses.log_det import LogDetObjective
from jaxsel.selection.criteria import PATIENCE
from jaxsel.selection.evidence import Deviance

_LEAST_SHARE = 0.25  # of the best gain
_MOST_DISTURBANCE = 0.5  # of the root of a move's gain, by the better moves of its round
_MOST_REMOVALS = 2  # of one edge, so that a search cannot go in circles


def largest_graph(max_features: int, n_nodes: int, backward: bool) -> int:
    """Return the most edges that a search holds: one round more than the answer may have."""
    return max_features + backward * min(max_features, _look_ahead(n_nodes))


def _look_ahead(n_nodes: int) -> int:
    """Return the most edges of a round that goes past the best graph."""
    return max(n_nodes // 4, PATIENCE)


class State(Record):
    """Where the search stands."""

    fit: PyTree  # the fitter's state
    result: Result
    values: jax.Array  # by which the best model of each size was judged
    deviance: Deviance
    action: jax.Array  # of the planned round: 1 adds, -1 removes, and 0 only fits
    moves: jax.Array  # its edges, the best first, padded with -1
    n_removals: jax.Array  # of each edge
    highest_rise: jax.Array  # that a planned removal may bring
    least_gain: jax.Array  # of an add in the last forward round
    to_beat: jax.Array  # the best model's value when a round last went past it


class InRounds(SubsetSearch[State]):
    """Each step makes the planned round's moves, refits, and plans the next round."""

    fitter: SmoothFitter

    @property
    def by_criterion(self) -> bool:
        return self.candidates.criterion is not None

    @property
    def graph(self) -> LogDetObjective:
        assert isinstance(self.fitter.objective, LogDetObjective)
        return self.fitter.objective

    def init(self) -> State:
        (fit, result), n_nodes = self.empty(), len(self.graph.correlation)
        state = State(
            fit=fit,
            result=result,
            values=jnp.full_like(result.best.criterion, jnp.inf),
            deviance=Deviance.start(self.fitter.dtype),
            action=jnp.int32(0),
            moves=jnp.full(n_nodes, -1, jnp.int32),
            n_removals=jnp.zeros(self.candidates.groups.count, jnp.int32),
            least_gain=result.value,
            highest_rise=result.value,
            to_beat=result.value + jnp.inf,
        )
        if self.earlier is None:
            return state
        # The first step fits the latest graph again, and so makes it the best of all new sizes.
        resumed = self.resumed(state)
        result = resumed.result.replace(status=result.status)
        return resumed.replace(result=result, action=state.action, moves=state.moves)

    def running(self, state: State) -> jax.Array:
        return state.result.status == Status.RUNNING

    def progress(self, state: State) -> tuple[jax.Array, jax.Array | int]:
        return state.result.size, self.n_slots

    def step(self, state: State) -> State:
        slots, start = self._moved(state)
        fit, subset = self.refit(start, slots, jnp.array(True))
        planned = self._plan(self._record(state.replace(fit=fit), slots, subset), subset)
        # Moves can fail together: removals that cut one cycle in two places, or adds that make the
        # covariance singular. The better half of the round is then tried alone.
        status, count, rise = subset.fit.status, size_of(state.moves), subset.fit.value
        rise -= state.result.value + subset.fit.rounding
        cost_more = (state.action < 0) & (rise > count * state.highest_rise)
        has_failed = status != Status.RUNNING
        halved = state.replace(moves=_first(state.moves, count // 2))
        after = select(
            has_failed, state.replace(result=state.result.replace(status=status)), planned
        )
        after = select((has_failed | cost_more) & (count > 1), halved, after)
        return select(self.running(state), after, state)

    def _moved(self, state: State) -> tuple[jax.Array, PyTree]:
        """Return the slots after the planned round, and the fitter's state to start from."""
        slots, fit = state.result.slots, state.fit.fit
        is_moved = self.candidates.mask(state.moves)
        entering = jnp.where(state.action > 0, state.moves, -1)
        edges = jnp.concatenate([jnp.where(take_padded(is_moved, slots), -1, slots), entering])
        slots = _closed_up(edges, len(slots))
        theta = self._fitted(state).start_without(take_padded(is_moved, fit.columns))
        return slots, state.fit.replace(fit=fit.replace(theta=theta))

    def _fitted(self, state: State) -> FittedGraph:
        fit = state.fit.fit
        return FittedGraph(self.graph.as_fitted(fit.columns, fit.kept), fit.theta)

    def _record(self, state: State, slots: jax.Array, subset: Subset) -> State:
        """Note a round's moves, and keep its graph for every size at which it is the best."""
        result, size, deviance = state.result, size_of(slots), state.deviance
        value = judged = subset.fit.value
        criterion = jnp.zeros_like(value)
        if subset.evidence is not None and self.by_criterion:
            deviance = deviance.moved_to(subset.evidence)
            judged = criterion = deviance.total + self.criterion_at(subset).penalty(size)
        sizes = jnp.arange(len(state.values), dtype=jnp.int32)
        is_better = (sizes >= size) & (judged < state.values)
        latest = Best(slots=slots, snapshot=self.fitter.snapshot(state.fit), criterion=criterion)
        removed = jnp.where(state.action < 0, state.moves, -1)
        gain = (result.value - value) / size_of(state.moves).clip(min=1)
        return state.replace(
            result=result.replace(
                slots=slots,
                value=value,
                rank=subset.fit.rank,
                history=result.history.after(state.action, state.moves, value, criterion),
                best=jax.vmap(select, (0, None, 0))(is_better, latest, result.best),
            ),
            values=jnp.where(is_better, judged, state.values),
            deviance=deviance,
            n_removals=state.n_removals + self.candidates.mask(removed),
            least_gain=jnp.where(
                state.action > 0, state.least_gain.clip(max=gain), state.least_gain
            ),
        )

    def _plan(self, state: State, subset: Subset) -> State:
        """Plan a backward round if some edge is cheap enough, and else a forward one; or stop."""
        result, rounding = state.result, subset.fit.rounding
        held, changes = self.candidates.mask(result.slots), self._fitted(state).edge_changes()
        is_useful = subset.scores.useful & ~held & (changes > rounding)
        on_offer = is_useful & subset.worth_adding & (state.n_removals < _MOST_REMOVALS)
        gains, charge = jnp.where(on_offer, changes, 0), jnp.zeros_like(rounding)
        if self.by_criterion:  # whose loss is half the value
            charge = 2 * self.criterion_at(subset).charges(result.size).fair.max()

        cheap = self._highest_rise(state, changes, charge, rounding)
        may_leave = held & (changes <= cheap) & self.backward
        forward, (is_past, room) = ~may_leave.any(), self._room(result.size, gains.max() > charge)
        least = jnp.maximum(_LEAST_SHARE * gains.max(), jnp.where(is_past, 0, charge))
        may_move = jnp.where(forward, on_offer & (gains >= least), may_leave)
        merit = jnp.where(may_move, jnp.where(forward, changes, -changes), -jnp.inf)
        moves = self._round(state, merit, least_change=jnp.where(forward, 0, cheap))
        steps_left = self._step_limit - result.history.n_steps
        moves = _first(moves, jnp.where(forward, jnp.minimum(room, steps_left), steps_left))

        # To go past the answer again, the last time must have brought about as much as an edge.
        best = state.values[self.most_groups]
        progress = 0 if self.by_criterion else self.removal_share * state.least_gain
        has_improved = best < state.to_beat - rounding - progress
        ended = Status.CRITERION if self.by_criterion else Status.SIZE_REACHED
        full = Status.BUFFER_FULL if self.max_features is None else Status.SIZE_REACHED
        status = first_status(
            (forward & ~(self.candidates.choosable & ~held).any(), Status.COMPLETE),
            (
                forward & is_useful.any() & ~(is_useful & subset.worth_adding).any(),
                Status.THRESHOLD,
            ),
            (forward & ~on_offer.any(), Status.NO_GAIN),
            (forward & is_past & ~has_improved, ended),
            (forward & (room == 0), full),
            (steps_left == 0, Status.STEP_CAP),
            otherwise=Status.RUNNING,
        )
        adds = forward & (status == Status.RUNNING)
        least_gain = take_padded(changes, moves, fill=jnp.inf).min()
        return state.replace(
            result=result.replace(status=status),
            action=jnp.where(forward, 1, -1).astype(jnp.int32),
            moves=moves,
            highest_rise=cheap,
            least_gain=jnp.where(adds, least_gain, state.least_gain),
            to_beat=jnp.where(adds & is_past, best, state.to_beat),
        )

    def _highest_rise(
        self, state: State, rises: jax.Array, charge: jax.Array, rounding: jax.Array
    ) -> jax.Array:
        """Return the most that the loss may rise by the removal of one edge.

        That is FoBa's share of the last gain, or the criterion's charge; and above the limit on the
        size, as much as it takes to come down to it.
        """
        highest = jnp.maximum(self.removal_share * state.least_gain, charge) - rounding
        ranked = jnp.sort(take_padded(rises, state.result.slots, fill=jnp.inf))
        excess = state.result.size - self.most_groups
        return jnp.maximum(highest, take_padded(ranked, excess - 1, fill=-jnp.inf))

    def _room(self, size: jax.Array, any_pays: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Tell whether a forward round would go past the answer, and how many edges it may add."""
        left, ahead = self.most_groups - size, _look_ahead(len(self.graph.correlation))
        room = jnp.where(any_pays, left, jnp.minimum(left, ahead))
        if self.max_features is None:
            return ~any_pays, room
        beyond = self.backward * jnp.minimum(size, ahead).clip(max=self.n_slots - size)
        return ~any_pays | (left == 0), jnp.where(left == 0, beyond, room)

    def _round(self, state: State, merit: jax.Array, least_change: jax.Array) -> jax.Array:
        """Return the moves to make together, the best first, from each edge's merit or -inf.

        A move that changes the loss by less than ``least_change`` may be disturbed as much as one
        that reaches it.
        """
        proposed = best_at_nodes(merit, len(self.graph.correlation))
        proposed = proposed[jnp.lexsort((proposed, -take_padded(merit, proposed, fill=-jnp.inf)))]
        before = jnp.pad(proposed, (1, 0), constant_values=-1)[:-1]
        proposed = jnp.where(proposed == before, -1, proposed)  # both of its nodes proposed it
        size = jnp.sqrt(jnp.abs(take_padded(merit, proposed)))
        disturbance = jnp.abs(jnp.tril(self._fitted(state).overlaps(proposed), -1) @ size)
        is_free = disturbance <= _MOST_DISTURBANCE * jnp.maximum(size, jnp.sqrt(least_change))
        return _closed_up(jnp.where(is_free, proposed, -1), len(proposed))

    @property
    def _step_limit(self) -> int:
        return MOVES_PER_SLOT * self.n_slots if self.max_steps is None else self.max_steps

    def finish(self, state: State) -> tuple[State | None, Result]:
        return state if self.may_grow else None, state.result


def _closed_up(edges: jax.Array, length: int) -> jax.Array:
    """Move the padding to the end."""
    return take_padded(edges, first_few(edges >= 0, length), fill=-1)


def _first(edges: jax.Array, count: jax.Array) -> jax.Array:
    return jnp.where(jnp.arange(len(edges)) < count, edges, -1)
