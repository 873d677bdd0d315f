"""Backward elimination from the full model, with forward steps that undo its mistakes.

A step removes the group whose loss costs least. Then groups come back, for as long as that gives a
better model than any so far of its size. The run goes down to the empty model, and so finds one of
every size.

References
----------
Pudil, Novovicova and Kittler (1994), "Floating search methods in feature selection".
"""

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.branching import first_status, select, when
from jaxsel._core.numerics import safe_divide, set_padded, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._core.types import PyTree
from jaxsel.foba.subsets import Best, Result, Subset, SubsetSearch, after_move, fair_shares, size_of
from jaxsel.linalg.scores import first_best
from jaxsel.selection.candidates import relative_gains
from jaxsel.selection.criteria import MARGIN, is_far_past
from jaxsel.selection.evidence import Deviance
from jaxsel.selection.scores import Scores

_TIE_EPSILONS = 64
_MOST_RETURNS = 3  # of one group


class Standing(Record):
    """What a model is compared by with others of its size."""

    value: jax.Array
    criterion: jax.Array
    bill: jax.Array
    status: jax.Array
    is_enough: jax.Array  # whether no group outside it reaches ``tol``


class State(Record):
    """Where the search stands."""

    fit: PyTree  # the fitter's state
    result: Result
    standings: Standing  # of the best model of each size
    deviance: Deviance
    slots: jax.Array  # to fit next
    action: jax.Array  # the move that gave those: 1 adds, -1 removes, and 0 is none
    group: jax.Array
    has_begun: jax.Array  # whether the full model has been laid out
    returns: jax.Array  # how often each group has come back
    rounding: jax.Array


class Elimination(SubsetSearch[State]):
    """Each step fits a subset, and plans the next move. The first only ranks the groups."""

    @property
    def by_criterion(self) -> bool:
        return self.candidates.criterion is not None

    def in_order(self, slots: jax.Array) -> jax.Array:
        return slots[jnp.argsort(jnp.where(slots < 0, self.n_slots, slots))]  # all came at once

    def init(self) -> State:
        fit, result = self.empty()
        unknown, zero = jnp.full(self.n_slots + 1, jnp.inf, self.fitter.dtype), jnp.int32(0)
        return State(
            fit=fit,
            result=result,
            standings=Standing(
                value=unknown,
                criterion=unknown,
                bill=unknown,
                status=jnp.zeros(len(unknown), jnp.int32),
                is_enough=jnp.zeros(len(unknown), bool),
            ),
            deviance=Deviance.start(self.fitter.dtype),
            slots=result.slots,
            action=zero,
            group=zero - 1,
            has_begun=jnp.array(False),
            returns=jnp.zeros(self.candidates.groups.count, jnp.int32),
            rounding=result.value,
        )

    def running(self, state: State) -> jax.Array:
        return state.result.status == Status.RUNNING

    def progress(self, state: State) -> tuple[jax.Array, jax.Array]:
        total = self.candidates.choosable.sum(dtype=jnp.int32)
        return state.has_begun * (total - size_of(state.slots)), total

    def step(self, state: State) -> State:
        running, slots = self.running(state), state.slots
        may_add = state.has_begun & self.backward & (size_of(slots) < self.n_slots)
        fit, subset = self.refit(state.fit, slots, may_add)
        state = self._record(state.replace(fit=fit), subset, running & state.has_begun)

        addition, place = self._forward_step(state, subset), self._backward_step(state, subset)
        # The last slot fills the gap, so that a fitter finds all others where they were.
        last = size_of(slots) - 1
        without = set_padded(set_padded(slots, place, take_padded(slots, last)), last, -1)
        moved = state.replace(
            slots=jnp.where(addition >= 0, after_move(slots, 1, addition), without),
            action=jnp.where(addition >= 0, 1, -1).astype(jnp.int32),
            group=jnp.where(addition >= 0, addition, take_padded(slots, place, fill=-1)),
            returns=set_padded(state.returns, addition, state.returns[addition] + 1),
        )
        every = when(~state.has_begun, lambda _: self.full_slots(subset), slots)
        full = state.replace(slots=every, has_begun=jnp.array(True))
        status = first_status(
            (~running, state.result.status),
            (subset.fit.status >= Status.NON_FINITE, subset.fit.status),
            (state.has_begun & (last < 0), Status.COMPLETE),
            otherwise=Status.RUNNING,
        )
        state = select(status == Status.RUNNING, select(state.has_begun, moved, full), state)
        return state.replace(result=state.result.replace(status=status))

    def _record(self, state: State, subset: Subset, counts: jax.Array) -> State:
        """Note a move, and keep its model if that is the best of its size, and no dearer."""
        slots, size, result = state.slots, size_of(state.slots), state.result
        held, value, deviance = self.candidates.mask(slots), subset.fit.value, state.deviance
        criterion = jnp.zeros_like(value)
        if subset.evidence is not None and self.by_criterion:
            deviance = select(counts, deviance.moved_to(subset.evidence), deviance)
            criterion = deviance.total + self.criterion_at(subset).penalty(size)
        new = Standing(
            value=value,
            criterion=criterion,
            bill=self._bill(held),
            status=subset.fit.status,
            is_enough=~(subset.worth_adding & ~held).any(),
        )
        old = jax.tree.map(lambda leaf: leaf[size], state.standings)
        is_better = (criterion < old.criterion) | (
            (criterion == old.criterion) & (value < old.value)
        )
        row = jnp.where(counts & is_better & (new.bill <= old.bill), size, -1)
        latest = Best(slots=slots, snapshot=self.fitter.snapshot(state.fit), criterion=criterion)
        best, standings = jax.tree.map(
            lambda rows, own: set_padded(rows, row, own),
            (result.best, state.standings),
            (latest, new),
        )
        history = result.history.after(state.action, state.group, value, criterion)
        result = result.replace(best=best, history=select(counts, history, result.history))
        return state.replace(
            result=result, standings=standings, deviance=deviance, rounding=subset.fit.rounding
        )

    def _bill(self, held: jax.Array) -> jax.Array:
        if self.candidates.price_list is None:
            return held.sum(dtype=self.fitter.dtype)
        return jnp.asarray(self.candidates.prices.bill(held))

    def _forward_step(self, state: State, subset: Subset) -> jax.Array:
        """Return a group that would give a better model than any of that size so far; or -1."""
        if not self.backward:
            return jnp.int32(-1)
        candidates, scores, size = self.candidates, subset.scores, size_of(state.slots)
        held, history = candidates.mask(state.slots), state.result.history
        rival = jax.tree.map(
            lambda leaf: leaf[jnp.minimum(size + 1, self.n_slots)], state.standings
        )
        lost = subset.fit.value - rival.value
        eligible = scores.gain * scores.retained > lost + subset.fit.rounding
        eligible &= self.removal_share > 0
        eligible &= subset.worth_adding & ~held & (state.returns < _MOST_RETURNS)
        # The way down must be left enough moves.
        eligible &= (rival.value < jnp.inf) & (history.n_steps + size + 2 <= len(history.moved))
        eligible = set_padded(eligible, state.group, False)
        if candidates.price_list is None:
            return first_best(scores.score, scores.error, eligible)
        gains = relative_gains(scores.score, eligible)
        return candidates.best_buy(gains, eligible, held, rival.bill - self._bill(held))

    def _backward_step(self, state: State, subset: Subset) -> jax.Array:
        """Return the slot of least loss per cost, or -1. Of groups that tie, the first stays."""
        candidates, slots = self.candidates, state.slots
        if candidates.price_list is None and candidates.categories is None:
            no_ceiling = jnp.full_like(subset.fit.value, jnp.inf)
            rises = self.fitter.backward_scores(state.fit, slots, no_ceiling)
        else:  # the least rise need not win, so all are wanted
            rises = self.fitter.removal_costs(state.fit, slots)
        rises = jnp.nan_to_num(rises.clip(min=0), nan=jnp.finfo(rises.dtype).max)
        may_leave = self._least_supported(subset, slots, rises)
        rises *= self._retained(subset, slots, rises)
        if candidates.price_list is not None:
            shares = fair_shares(candidates.prices, candidates.mask(slots))
            rises *= take_padded(shares.min() / shares, slots)
        roots = jnp.where(may_leave, jnp.sqrt(rises), jnp.inf)
        # Near zero, all that rounding leaves of a rise ties.
        eps = epsilon(roots)
        bound = roots.min() * (1 + _TIE_EPSILONS * eps) + jnp.sqrt(eps * subset.fit.rounding)
        place = jnp.argmax(jnp.where(roots <= bound, slots, -1)).astype(jnp.int32)
        return jnp.where(may_leave.any(), place, -1)

    def _least_supported(self, subset: Subset, slots: jax.Array, rises: jax.Array) -> jax.Array:
        """Return the slots among which a price may choose, so that cheap noise goes first."""
        may_leave = slots >= 0
        if self.candidates.price_list is None or not self.by_criterion:
            return may_leave
        # Past half of the groups, the charge for the choice would become a discount.
        size = jnp.clip(size_of(slots) - 1, 0, self.candidates.choosable.sum() // 2)
        charges = self.criterion_at(subset).charges(size)
        for charge in (charges.clear, charges.fair):
            is_weak = may_leave & (rises <= take_padded(charge, slots))
            may_leave = jnp.where(is_weak.any(), is_weak, may_leave)
        return may_leave

    def _retained(self, subset: Subset, slots: jax.Array, rises: jax.Array) -> jax.Array | float:
        """Return the share of each rise that is left once categories have paid, as on an add."""
        if self.candidates.categories is None or (evidence := subset.evidence) is None:
            return 1.0
        gain = set_padded(jnp.zeros_like(subset.scores.gain), slots, rises)
        left = evidence.noise * evidence.effective_size * evidence.n_predictors / 2
        scores = Scores.of(gain, gain, gain > 0, gain)
        scores = scores.replace(explained=safe_divide(gain, gain + left))
        return take_padded(self.weighed(scores, evidence).retained, slots)

    def _with_criteria(self, result: Result, empty: Deviance) -> Result:
        """Measure the criteria from the empty model's deviance, and bar what luck could explain.

        If the full model is too large to judge, some large subset of it fits by chance. A size then
        counts only if it gains a margin for each group, and a forward search would look that far.
        """
        base = empty.total
        if result.history.criteria is None:
            return result
        criterion = result.best.criterion - base
        sizes = jnp.arange(len(criterion), dtype=jnp.int32)
        strict = criterion + MARGIN * sizes.astype(criterion.dtype)
        is_new_low = strict < jnp.append(jnp.inf, jax.lax.cummin(strict)[:-1])
        best_so_far = jax.lax.cummax(jnp.where(is_new_low, sizes, 0))
        end = jnp.where(is_far_past(sizes, best_so_far), best_so_far, best_so_far[-1]).min()
        is_crowded = result.history.criteria[0] == jnp.inf
        return result.replace(
            best=result.best.replace(
                criterion=jnp.where(is_crowded & (sizes > end), jnp.inf, criterion)
            ),
            history=result.history.replace(criteria=result.history.criteria - base),
        )

    def finish(self, state: State) -> tuple[None, Result]:
        """Give each size the smallest model that is as good as any up to that size."""
        result = state.result
        sizes = jnp.arange(len(result.best.criterion), dtype=jnp.int32).clip(max=self.n_slots)
        met = jax.tree.map(lambda leaf: leaf[sizes], state.standings)
        lowest = jax.lax.cummin(met.value)
        rows = jnp.searchsorted(-lowest, -lowest - state.rounding).astype(jnp.int32)
        if self.tol is not None:
            rows = rows.clip(max=jnp.where(met.is_enough, sizes, self.n_slots).min())
        result = result.replace(best=jax.tree.map(lambda leaf: leaf[rows], result.best))
        result = self._with_criteria(result, state.deviance)

        chosen = self.chosen(result)
        answer, size = jax.tree.map(lambda leaf: leaf[rows[chosen]], met), rows[chosen]
        status = first_status(
            (result.status != Status.COMPLETE, result.status),
            (answer.status != Status.RUNNING, answer.status),
            (size == self.candidates.choosable.sum(), Status.COMPLETE),
            (self.tol is not None and answer.is_enough, Status.THRESHOLD),
            (size < chosen, Status.NO_GAIN),
            otherwise=Status.SIZE_REACHED,
        )
        slots = result.best.slots[chosen]
        return None, result.replace(slots=slots, value=answer.value, status=status)
