"""Backward steps alone, from a start that has too many features, or some that are too weak."""

import jax
import jax.numpy as jnp

from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import select
from jaxsel._core.driver import Method
from jaxsel._core.numerics import safe_divide, set_padded
from jaxsel._core.pytree import Record, static
from jaxsel.foba.subsets import stopping_test
from jaxsel.losses.objective import Objective
from jaxsel.selection.candidates import Candidates
from jaxsel.solvers.lbfgs import lbfgs, no_pairs

# A round removes this share of the excess, so a large model needs few refits. The last 20
# groups go one at a time.
_ROUNDS_TO_EMPTY = 10


class Start(Record):
    """Where a search begins, in place of the empty model."""

    params: jax.Array  # (p,)
    slots: jax.Array  # its groups, padded with -1
    is_pruned: jax.Array  # whether it had too many groups


class State(Record):
    """The parameters, and the mask of groups that are still in."""

    params: jax.Array
    kept: jax.Array
    may_be_weak: jax.Array  # whether a group in it may still fail the tolerance


class Pruning(Method[State]):
    """Refits, and removes the groups whose zeroing raises the objective least, until few are left.

    This is FoBa's backward step (Zhang, 2011) without its threshold, which is a share of the gain
    of an add: a start's groups had none. In its place, a group is weak, and leaves in any case, if
    once zeroed its score would be under ``tol``.
    """

    objective: Objective
    candidates: Candidates
    params: jax.Array
    tol: jax.Array | None
    rule: str = static()
    size: int = static()  # the most groups to leave
    n_slots: int = static()

    def init(self) -> State:
        params = jnp.where(self.candidates.exclude, 0, self.params)
        kept = self.candidates.groups.max((params != 0) & self.candidates.optional)
        return State(params=params, kept=kept, may_be_weak=kept.any() & (self.tol is not None))

    def running(self, state: State) -> jax.Array:
        return (state.kept.sum() > self.size) | state.may_be_weak

    def step(self, state: State) -> State:
        groups, optional = self.candidates.groups, self.candidates.optional
        params = self._refit(state.params, self._columns(state.kept))

        def without(group: jax.Array) -> tuple[jax.Array, jax.Array]:
            own = (groups.of_column == group) & optional
            zeroed = jnp.where(own, 0, params)
            if self.tol is None:
                return self._value(zeroed), jnp.zeros((), bool)
            value, gradient = jax.value_and_grad(self._value)(zeroed)
            if self.rule == "gradient":
                peak = jnp.abs(gradient).max()  # keeps the squares in range
                score = peak * jnp.linalg.norm(jnp.where(own, safe_divide(gradient, peak), 0))
            else:
                score = jnp.sqrt(jnp.maximum(value - self._value(params), 0))
            return value, stopping_test(score, self.tol, self.rule)

        size = max(self.objective.tuning.line_size // 16, len(params))
        values, weak = map_in_batches(without, jnp.arange(groups.count), item_size=size)
        weak &= state.kept
        cheapest = jnp.lexsort((jnp.nan_to_num(values, nan=jnp.inf), ~weak, ~state.kept))
        excess = jnp.maximum(state.kept.sum() - self.size, weak.sum())
        count = jnp.maximum(excess // _ROUNDS_TO_EMPTY, excess > 0)
        leaving = jnp.where(jnp.arange(groups.count) < count, cheapest, -1)
        kept = set_padded(state.kept, leaving, False)
        after = State(
            params=jnp.where(self._columns(kept), params, 0),
            kept=kept,
            may_be_weak=state.may_be_weak & (count > 0),
        )
        return select(self.running(state), after, state)

    def _columns(self, kept: jax.Array) -> jax.Array:
        candidates = self.candidates
        return candidates.always | (candidates.optional & candidates.groups.spread(kept))

    def _value(self, params: jax.Array) -> jax.Array:
        return self.objective.value(params[:, None], self.objective.start())

    def _refit(self, params: jax.Array, moving: jax.Array) -> jax.Array:
        def expansion(params: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            return *jax.value_and_grad(self._value)(params), jnp.ones_like(params)

        return lbfgs(expansion, lambda step: step, params, moving, 0.0, no_pairs(params)).params

    def progress(self, state: State) -> tuple[jax.Array, jax.Array]:
        first = self.init().kept.sum()
        removed = first - state.kept.sum()
        return removed, jnp.maximum(first - self.size, removed)

    def finish(self, state: State) -> Start:
        slots = jnp.flatnonzero(state.kept, size=self.n_slots, fill_value=-1).astype(jnp.int32)
        return Start(params=state.params, slots=slots, is_pruned=self.init().kept.sum() > self.size)

    @property
    def chunk_steps(self) -> int:
        return 1

    @property
    def scratch_size(self) -> int:
        return 4 * self.objective.tuning.evaluation_size + no_pairs(self.params).size
