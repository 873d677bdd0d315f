"""The forward-backward loop: add the best group, refit, and remove groups while that is cheap.

References
----------
Liu, Fujimaki and Ye (2014), "Forward-Backward Greedy Algorithms for General Convex Smooth Functions
over A Cardinality Constraint".
"""

from typing import TypeVar

import jax
import jax.numpy as jnp

from jaxsel._core.branching import first_status, select
from jaxsel._core.numerics import set_padded, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._core.types import Array, PyTree
from jaxsel.fitters.protocol import Outlook
from jaxsel.fitters.smooth import SmoothFitter
from jaxsel.foba.pruning import Start
from jaxsel.foba.subsets import (
    MOVES_PER_SLOT,
    Best,
    Result,
    Subset,
    SubsetSearch,
    after_move,
    size_of,
)
from jaxsel.linalg.scores import first_best
from jaxsel.selection.candidates import relative_gains
from jaxsel.selection.criteria import is_far_past
from jaxsel.selection.evidence import Deviance

Count = TypeVar("Count", int, Array)

_IDLE_ADDS = 3


def largest_model(max_features: Count, backward: bool) -> Count:
    """Return the size at which a run ends: later removals can still improve smaller models."""
    return max_features * (2 if backward else 1)


class State(Record):
    """Where the search stands."""

    fit: PyTree  # the fitter's state
    result: Result  # whose best model of size s lies in row ``best_rows[s]`` until the run ends
    best_rows: jax.Array
    gains: jax.Array  # the paper's delta_k: for each size, the gain of the latest add to reach it
    deviance: Deviance
    action: jax.Array  # the planned move: 1 adds, -1 removes, and 0 fits the first model
    group: jax.Array
    redundant: jax.Array  # the mask of groups found to depend on the chosen ones
    settled: jax.Array  # the largest size whose best model can no longer change
    n_idle: jax.Array  # the adds in a row that gained no more than luck would


class FoBa(SubsetSearch[State]):
    """Each step makes the planned move, refits, and plans the next move."""

    start: Start | None = None

    @property
    def by_criterion(self) -> bool:
        return self.candidates.criterion is not None

    @property
    def size_limit(self) -> jax.Array | int:
        """The size at which the run ends."""
        if self.max_features is None:
            return self.n_slots
        size = self.max_features.value
        limit = jnp.minimum(largest_model(size, self.backward), self.n_slots)
        return limit if self.start is None else jnp.where(self.start.is_pruned, size, limit)

    @property
    def step_limit(self) -> jax.Array | int:
        """The number of moves at which the run ends."""
        if self.max_steps is not None:
            return self.max_steps
        n_choosable = self.candidates.choosable.sum(dtype=jnp.int32)
        return MOVES_PER_SLOT * jnp.minimum(self.size_limit, n_choosable)

    def init(self) -> State:
        (fit, result), dtype = self.empty(), self.fitter.dtype
        if self.start is not None and self.earlier is None:
            assert isinstance(self.fitter, SmoothFitter)
            fit = self.fitter.started_at(fit, self.start.params, self.start.slots)
            result = result.replace(slots=self.start.slots)
        state = State(
            fit=fit,
            result=result,
            best_rows=jnp.arange(len(result.best.criterion), dtype=jnp.int32),
            gains=jnp.zeros(self.n_slots + 1, dtype),
            deviance=Deviance.start(dtype),
            action=jnp.int32(0),
            group=jnp.int32(-1),
            redundant=jnp.zeros(self.candidates.groups.count, bool),
            settled=jnp.int32(0),
            n_idle=jnp.int32(0),
        )
        return state if self.earlier is None else self._going_on(self.resumed(state))

    def _going_on(self, state: State) -> State:
        """Fill the new room, as if the run had had it all along."""
        before, now = self.earlier.result, state.result
        # The latest model is the best so far of every size that there was no room for.
        sizes = jnp.arange(len(state.best_rows)).clip(max=len(before.best.criterion) - 1)
        steps = jnp.arange(len(now.history.values)).clip(max=len(before.history.values) - 1)
        values, criteria = jax.tree.map(
            lambda own: own[steps], (now.history.values, now.history.criteria)
        )
        result = now.replace(
            best=now.best.replace(criterion=now.best.criterion[sizes]),
            history=now.history.replace(values=values, criteria=criteria),
            status=jnp.int32(Status.RUNNING),
        )
        # An add of no group is passed over, so the first step only plans again, now with room.
        return state.replace(result=result, best_rows=state.best_rows[sizes], group=jnp.int32(-1))

    def running(self, state: State) -> jax.Array:
        return state.result.status == Status.RUNNING

    def progress(self, state: State) -> tuple[jax.Array, jax.Array | int]:
        return state.result.size, self.size_limit

    def step(self, state: State) -> State:
        running, before = self.running(state), state.result
        slots = jnp.where(
            running, after_move(before.slots, state.action, state.group), before.slots
        )
        fit, subset = self.refit(state.fit, slots, size_of(slots) < self.size_limit)

        # A dependent group is passed over; any other add that gains nothing ends the run.
        refit = subset.fit
        is_redundant = (state.action > 0) & (refit.rank <= before.rank)
        is_futile = (state.action > 0) & ~(before.value - refit.value > refit.least_gain)
        is_unusable = (refit.status == Status.SINGULAR) | (refit.status >= Status.NON_FINITE)
        accepted = running & ~(is_redundant | is_futile | is_unusable)
        state = self._record(state.replace(fit=fit), slots, subset, accepted)

        planned = self._plan(state, subset)
        status = first_status(
            (refit.status != Status.RUNNING, refit.status),
            (is_futile & ~is_redundant, Status.NO_GAIN),
            otherwise=planned.result.status,
        )
        planned = planned.replace(result=planned.result.replace(status=status))
        state = select(running, planned, state)
        return state.replace(fit=self.fitter.foresee(fit, self._outlook(state, subset)))

    def _outlook(self, state: State, subset: Subset) -> Outlook:
        candidates, slots = self.candidates, state.result.slots
        worth = (subset.worth_adding & ~candidates.mask(slots)).astype(self.fitter.dtype)
        if candidates.price_list is not None:
            costs = candidates.marginal_costs(slots)
            worth *= costs.min() / costs
        adds = self.running(state) & (state.action > 0)
        return Outlook(slots, jnp.where(adds, state.group, -1), subset.scores, worth)

    def _plan(self, state: State, subset: Subset) -> State:
        """Plan a backward step if one is cheap enough, and else a forward step; or stop."""
        result, size = state.result, state.result.size
        held = self.candidates.mask(result.slots)
        is_new = ~held & ~state.redundant
        removal = self._backward_step(state, subset) if self.backward else jnp.int32(-1)
        addition = self._forward_step(subset, held, subset.worth_adding & is_new, size)

        forward = removal < 0
        settled = jnp.maximum(
            size // 2, jnp.where(state.n_idle >= _IDLE_ADDS, size - _IDLE_ADDS, 0)
        )
        settled = jnp.maximum(settled, state.settled)
        is_settled = self._ends_when_idle and settled >= self.most_groups
        full = Status.BUFFER_FULL if self.max_features is None else Status.SIZE_REACHED
        status = first_status(
            (forward & ~(self.candidates.choosable & ~held).any(), Status.COMPLETE),
            (forward & self._is_past_the_best(result), Status.CRITERION),
            (forward & ~(subset.scores.useful & is_new).any(), Status.NO_GAIN),
            (forward & (addition < 0), Status.THRESHOLD),
            (forward & ((size == self.size_limit) | is_settled), full),
            (result.history.n_steps == self.step_limit, Status.STEP_CAP),
            otherwise=Status.RUNNING,
        )
        return state.replace(
            result=result.replace(status=status),
            action=jnp.where(forward, 1, -1).astype(jnp.int32),
            group=jnp.where(forward, addition, removal),
            settled=jnp.where(forward, settled, state.settled),
        )

    def _forward_step(
        self, subset: Subset, held: jax.Array, eligible: jax.Array, size: jax.Array
    ) -> jax.Array:
        """Return the group of highest score or, given prices, of most gain for its cost; or -1."""
        scores = subset.scores
        if self.candidates.price_list is None:
            return first_best(scores.score, scores.error, eligible)
        if self.by_criterion:
            eligible = self.criterion_at(subset).charges(size).on_offer(scores.gain, eligible)
        return self.candidates.best_buy(relative_gains(scores.score, eligible), eligible, held)

    def _backward_step(self, state: State, subset: Subset) -> jax.Array:
        """Return the group of least backward score if that is below ``nu delta_k``; else -1.

        The paper's nu, the ``removal_share``, is 1/2.
        """
        result, tie = state.result, subset.fit.rounding / 4
        threshold = self.removal_share * state.gains[result.size] - tie
        rises = self.fitter.backward_scores(state.fit, result.slots, threshold)
        rises = set_padded(jnp.full_like(subset.scores.score, jnp.inf), result.slots, rises)
        return first_best(-rises, tie, rises < threshold)

    def _is_past_the_best(self, result: Result) -> jax.Array | bool:
        if not self.by_criterion:
            return False
        best = self.chosen(result)
        is_saturated = take_padded(result.best.criterion, result.size) == jnp.inf
        return is_saturated | is_far_past(result.size, best)

    def _record(self, state: State, slots: jax.Array, subset: Subset, accepted: jax.Array) -> State:
        """Record a move that is accepted. If it is not, bar its group until the next removal."""
        size, deviance, criterion = size_of(slots), state.deviance, jnp.zeros_like(subset.fit.value)
        if subset.evidence is not None and self.by_criterion:
            deviance = deviance.moved_to(subset.evidence)
            criterion = deviance.total + self.criterion_at(subset).penalty(size)
        state = self._keep_model(state, slots, criterion, accepted)
        result, value = state.result, subset.fit.value
        history = result.history.after(state.action, state.group, value, criterion)
        moved = state.replace(
            result=result.replace(slots=slots, value=value, rank=subset.fit.rank, history=history),
            gains=set_padded(
                state.gains, jnp.where(state.action > 0, size, -1), result.value - value
            ),
            deviance=deviance,
            n_idle=jnp.where(self._is_idle(state, subset), state.n_idle + 1, 0),
            redundant=state.redundant & (state.action >= 0),
        )
        passed_over = state.replace(redundant=set_padded(state.redundant, state.group, True))
        return select(accepted, moved, passed_over)

    @property
    def _ends_when_idle(self) -> bool:
        """Whether a run ends before twice the size, once going on has ceased to bring anything.

        A later removal can free a place only for a feature that matters. The paper's rules go on
        all the same, and so does least squares, whose steps cost next to nothing.
        """
        refits = isinstance(self.fitter, SmoothFitter) and self.fitter.rule == "stepwise"
        return refits and self.max_features is not None and not self.by_criterion

    def _is_idle(self, state: State, subset: Subset) -> jax.Array | bool:
        """Tell whether the move that led to a subset was an add that luck could explain."""
        if not self._ends_when_idle:
            return False
        assert isinstance(self.fitter, SmoothFitter)
        by_luck = self.fitter.gain_by_luck(state.fit, subset.fit.rank - state.result.rank)
        return (state.action > 0) & (state.result.value - subset.fit.value < by_luck)

    def _keep_model(
        self, state: State, slots: jax.Array, criterion: jax.Array, accepted: jax.Array
    ) -> State:
        """Make a fit the best of its size and of all larger ones, but write only one copy of it."""
        size, best = size_of(slots), state.result.best
        # The best model of size k is not updated past the point where a run with max_features=k
        # would end. One run then gives the answer for every smaller max_features.
        first = jnp.where(state.action == 0, size, jnp.maximum(size, state.settled + 1))
        updated = accepted & (jnp.arange(len(best.criterion), dtype=jnp.int32) >= first)
        # No smaller size has its model in that row, so nothing that is still needed is lost.
        row, snapshot = jnp.where(accepted, first, -1), self.fitter.snapshot(state.fit)
        best = Best(
            slots=set_padded(best.slots, row, slots),
            snapshot=jax.tree.map(
                lambda rows, new: set_padded(rows, row, new), best.snapshot, snapshot
            ),
            criterion=jnp.where(updated, criterion, best.criterion),
        )
        best_rows = jnp.where(updated, first, state.best_rows)
        return state.replace(result=state.result.replace(best=best), best_rows=best_rows)

    def finish(self, state: State) -> tuple[State | None, Result]:
        best = jax.tree.map(lambda leaf: leaf[state.best_rows], state.result.best)
        result = self.with_rounding(state.fit, state.result.replace(best=best))
        return state if self.may_grow else None, result
