"""The best subset whose bill is within a budget: greedy fills, restarts and exchanges.

The search is a series of trials. Each starts from some subset, takes backward steps by least loss
per cost until that is within the budget, and then forward steps by most gain per cost while
anything fits. Every subset on the way is refitted, and the best within the budget is kept.

Under a criterion, "best" is by that criterion, and forward steps take only what the evidence
supports, except in the fill by gain. A trial then ends with backward steps, for as long as some
feature is worth less than its charge.

1. *Fill* the empty model, once by gain per cost and once by gain alone. A search from the full
   model takes that in place of the first.
2. *Restart* from each of the strongest single features that the best subset lacks. A ratio
   overlooks an expensive feature until it no longer fits (Khuller, Moss and Naor, 1999).
3. *Exchange*: force one feature into the best subset, or bar one from it, until none of those
   trials improves it. Either may trade one feature for several.
4. *Replay* the best subset one feature at a time, which gives the history that is reported.
"""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.branching import first_status, select, when
from jaxsel._core.numerics import set_padded, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.status import Status
from jaxsel._core.types import Array, PyTree
from jaxsel._models.prices import with_slack
from jaxsel.foba.subsets import Best, Result, Subset, SubsetSearch, after_move, fair_shares, size_of
from jaxsel.linalg.scores import first_best
from jaxsel.selection.criteria import has_looked_far_enough
from jaxsel.selection.evidence import Deviance, noise_between

# These bound the work, however many features there are.
_RESTARTS = 8
_NEIGHBOURS = 12  # the features to force into the best subset, and as many to bar from it
_EXCHANGES = 64
_FITS_PER_SLOT = 200


class Trial(Record):
    """A subset to fit next, and the rules under which it is changed."""

    slots: jax.Array
    added: jax.Array  # the group that a forward step has just put in, or -1
    forced: jax.Array  # the group that may not leave, or -1
    barred: jax.Array  # the mask of groups that may not enter
    by_gain: jax.Array  # whether forward steps ignore the prices of what fits
    # Under a criterion: the groups and columns added in a row that did not pay their charge, and
    # whether the trial has turned to taking out what does not pay.
    idle_groups: jax.Array
    idle_columns: jax.Array
    is_pruning: jax.Array

    def anew(self, slots: jax.Array) -> Self:
        """Return a trial from other slots, under no special rule."""
        none = jnp.int32(-1)
        return jax.tree.map(jnp.zeros_like, self).replace(slots=slots, added=none, forced=none)


class PendingTrials(Record):
    """The trials to come. Of the groups with a positive priority, the highest is next."""

    fill_by_gain: jax.Array
    restarts: jax.Array
    exchanges: jax.Array
    n_exchanges: jax.Array  # made so far


class Quality(Record):
    """What subsets are compared by. Without a criterion, the value alone counts."""

    value: jax.Array
    bill: jax.Array
    loss: jax.Array
    noise: jax.Array
    penalty: jax.Array

    def gain_over(self, other: "Quality") -> jax.Array:
        """Return how much better this subset is than others, in units of the loss."""
        charge = (self.penalty - other.penalty) * noise_between(self.noise, other.noise) / 2
        return other.loss - self.loss - jnp.where(self.penalty < jnp.inf, charge, jnp.inf)


class State(Record):
    """Where the search stands."""

    fit: PyTree  # the fitter's state
    result: Result
    trial: Trial
    pending: PendingTrials
    qualities: Quality  # of the best subset of each size
    stop_reason: jax.Array  # the status that says why the best subset is no larger
    limit_met: jax.Array  # the status of a cap that has cut the search short, or RUNNING
    n_fits: jax.Array
    replayed: jax.Array  # how many groups of the best subset; -1 until the trials are over
    deviance: Deviance  # along the replay


class WithinBudget(SubsetSearch[State]):
    """Each step fits the subset of the present trial, and then moves it or starts the next."""

    budget: Array
    from_full: bool = static(default=False)

    @property
    def ceiling(self) -> jax.Array:
        """The highest bill that counts as within the budget."""
        return jnp.asarray(with_slack(self.budget))

    def init(self) -> State:
        (fit, result), zero, no = self.empty(), jnp.int32(0), jnp.array(False)
        zeros = jnp.zeros(self.candidates.groups.count, self.fitter.dtype)
        nil, unknown = result.best.criterion, jnp.full_like(result.best.criterion, jnp.inf)
        status = first_status((~(self.ceiling >= 0), Status.INVALID_INPUT), otherwise=result.status)
        return State(
            fit=fit,
            result=result.replace(status=status),
            trial=Trial(
                slots=result.slots,
                added=zero - 1,
                forced=zero - 1,
                barred=zeros > 0,
                by_gain=no,
                idle_groups=zero,
                idle_columns=zero,
                is_pruning=no,
            ),
            pending=PendingTrials(
                fill_by_gain=~no, restarts=zeros, exchanges=zeros, n_exchanges=zero
            ),
            qualities=Quality(value=unknown, bill=unknown, loss=unknown, noise=nil, penalty=nil),
            stop_reason=zero + Status.NO_GAIN,
            limit_met=zero + Status.RUNNING,
            n_fits=zero,
            replayed=zero - 1,
            deviance=Deviance.start(self.fitter.dtype),
        )

    def running(self, state: State) -> jax.Array:
        return state.result.status == Status.RUNNING

    def progress(self, state: State) -> tuple[jax.Array, jax.Array | int]:
        return jnp.where(self.running(state), state.pending.n_exchanges, _EXCHANGES), _EXCHANGES

    def finish(self, state: State) -> tuple[None, Result]:
        return None, self.with_rounding(state.fit, state.result)

    def step(self, state: State) -> State:
        slots, searching = state.trial.slots, state.replayed < 0
        fit, subset = self.refit(state.fit, slots, searching & (size_of(slots) < self.n_slots))
        before, quality = state.replace(fit=fit), self._quality(subset, slots)
        gains, rises = self._gains_and_rises(before, subset)
        state = self._keep_if_best(before, subset, quality, gains, rises)
        state = select(
            searching, self._move(state, subset, gains, rises), self._replay(state, subset, quality)
        )
        refit, status = subset.fit, state.result.status
        status = first_status((refit.status >= Status.NON_FINITE, refit.status), otherwise=status)
        result = state.result.replace(
            slots=slots, value=refit.value, rank=refit.rank, status=status
        )
        return select(self.running(before), state.replace(result=result), before)

    def _gains_and_rises(self, state: State, subset: Subset) -> tuple[jax.Array, jax.Array]:
        """Return what each group on offer would gain, and what each held one's loss would cost."""
        slots, scores = state.trial.slots, subset.scores
        fits_alone = self.candidates.prices.marginal(jnp.zeros_like(scores.useful)) <= self.ceiling
        on_offer = subset.worth_adding & ~self.candidates.mask(slots) & fits_alone
        gains = jnp.where(on_offer, scores.gain * scores.retained, 0)
        rises = jnp.nan_to_num(self.fitter.removal_costs(state.fit, slots).clip(min=0), nan=jnp.inf)
        return gains, set_padded(jnp.zeros_like(gains), slots, rises)

    def _quality(self, subset: Subset, slots: jax.Array) -> Quality:
        value, bill = subset.fit.value, self.candidates.prices.bill(self.candidates.mask(slots))
        zero = jnp.zeros_like(value)
        quality = Quality(value=value, bill=jnp.asarray(bill), loss=value, noise=zero, penalty=zero)
        if self.candidates.criterion is None:
            return quality
        criterion = self.criterion_at(subset)
        penalty = criterion.penalty(size_of(slots))
        return quality.replace(loss=criterion.fit.loss, noise=criterion.fit.noise, penalty=penalty)

    def _keep_if_best(
        self, state: State, subset: Subset, quality: Quality, gains: jax.Array, rises: jax.Array
    ) -> State:
        """Keep the subset for every size at which it is the best, or ties for less money."""
        slots, best, last = state.trial.slots, state.result.best, self.most_groups
        held, sizes = self.candidates.mask(slots), jnp.arange(len(best.criterion), dtype=jnp.int32)
        gain, tie = quality.gain_over(state.qualities), subset.fit.rounding
        better = (gain > tie) | ((gain >= -tie) & (quality.bill < state.qualities.bill))
        better &= (quality.bill <= self.ceiling) & (size_of(slots) <= sizes)
        better &= (state.replayed < 0) | (sizes < size_of(best.slots[last]))
        latest = Best(slots=slots, snapshot=self.fitter.snapshot(state.fit), criterion=0 * tie)
        best = jax.vmap(select, (0, None, 0))(better, latest, best)

        # A new best subset has new neighbours: the weakest members, and the strongest outsiders.
        weakness = jnp.where(held, fair_shares(self.candidates.prices, held) / (rises + tie), 0)
        outsiders = _strongest(gains, _NEIGHBOURS) * (size_of(slots) < self.n_slots)
        exchanges = (_strongest(weakness, _NEIGHBOURS) + outsiders) * self.backward
        return state.replace(
            result=state.result.replace(best=best),
            pending=state.pending.replace(
                restarts=jnp.where(state.n_fits == 0, gains, state.pending.restarts),
                exchanges=jnp.where(better[last], exchanges, state.pending.exchanges),
            ),
            qualities=select(better, quality, state.qualities),
            stop_reason=jnp.where(better[last], self._stop_reason(subset, held), state.stop_reason),
        )

    def _stop_reason(self, subset: Subset, held: jax.Array) -> jax.Array:
        pays = wanted = subset.worth_adding & ~held
        if self.candidates.criterion is not None:
            pays &= subset.scores.gain > self.criterion_at(subset).charges(held.sum()).fair
        return first_status(
            (subset.fit.status != Status.RUNNING, subset.fit.status),
            (~(self.candidates.choosable & ~held).any(), Status.COMPLETE),
            (pays.any(), Status.SIZE_REACHED),
            (wanted.any(), Status.CRITERION),
            ((subset.fit.scores.useful & ~held).any(), Status.THRESHOLD),
            otherwise=Status.NO_GAIN,
        )

    def _move(self, state: State, subset: Subset, gains: jax.Array, rises: jax.Array) -> State:
        """Step backward if over a limit, else forward, else on to the next trial."""
        trial, before, refit, prices = state.trial, state.result, subset.fit, self.candidates.prices
        # A dependent group is put back; any other add that gains nothing ends the trial.
        is_redundant = (trial.added >= 0) & (refit.rank <= before.rank)
        gained = before.value - refit.value > refit.least_gain
        is_futile = (trial.added >= 0) & ~is_redundant & ~gained
        slots = after_move(trial.slots, jnp.where(is_redundant, -1, 0), trial.added)
        held, size = self.candidates.mask(slots), size_of(slots)
        money = self.ceiling - prices.bill(held)

        may_leave = set_padded(held, trial.forced, False)
        burden = jnp.where(money < 0, fair_shares(prices, held), 1)
        removal = first_best(-rises / burden, 0, may_leave)
        pays = eligible = (gains > 0) & ~trial.barred & (prices.marginal(held) <= money)
        if self.candidates.criterion is not None:
            criterion = self.criterion_at(subset)
            charges = criterion.charges(size)
            pays = eligible & (subset.scores.gain > charges.fair)
            gives_up = has_looked_far_enough(criterion.fit, trial.idle_groups, trial.idle_columns)
            eligible &= (pays | (trial.by_gain & ~gives_up)) & ~trial.is_pruning
            eligible = charges.on_offer(subset.scores.gain, eligible)
        by_rate = self.candidates.best_buy(gains, eligible, held, money)
        addition = jnp.where(trial.by_gain, first_best(gains, 0, eligible), by_rate)

        backward = (money < 0) | (size > self.most_groups)
        is_full, wants_more = ~backward & (size == self.most_groups), (eligible & pays).any()
        group = jnp.where(backward, removal, jnp.where(is_full | is_futile, -1, addition))
        if self.candidates.criterion is not None:
            shortfall = criterion.charges(jnp.maximum(size - 1, 0)).fair - rises
            weakest = first_best(shortfall, 0, may_leave & (shortfall > 0) & self.backward)
            prunes = ~backward & (group < 0)
            group, backward = jnp.where(prunes, weakest, group), backward | prunes
            trial = trial.replace(
                idle_groups=(trial.idle_groups + 1) * ~wants_more,
                idle_columns=(trial.idle_columns + refit.rank - before.rank) * ~wants_more,
                is_pruning=trial.is_pruning | prunes,
            )
        moved = trial.replace(
            slots=after_move(slots, jnp.where(backward, -1, 1), group),
            added=jnp.where(backward, -1, group),
            barred=set_padded(trial.barred, group, True),  # no group is added twice in a trial
        )
        has_moved = group >= 0
        if self.from_full:
            is_first = state.n_fits == 0
            every = when(is_first, lambda _: self.full_slots(subset), slots)
            moved = select(is_first, trial.anew(every), moved)
            has_moved |= is_first
        lacks_slots = is_full & wants_more & (self.max_features is None)
        return self._go_on(state, moved, has_moved, lacks_slots)

    def _go_on(
        self, state: State, moved: Trial, has_moved: jax.Array, lacks_slots: jax.Array
    ) -> State:
        """Go on with a trial that has moved, else with the next; or turn to the replay."""
        following, pending, any_left = self._next_trial(state)
        usual = _FITS_PER_SLOT * (self.most_groups + 1) + self.from_full * self.n_slots
        cap = usual if self.max_steps is None else self.max_steps
        is_capped = (state.n_fits >= cap) & (has_moved | any_left)
        is_over = ~(has_moved | any_left) | is_capped | (lacks_slots & self.may_grow)
        empty = moved.anew(jnp.full_like(moved.slots, -1))
        return state.replace(
            trial=select(is_over, empty, select(has_moved, moved, following)),
            pending=select(has_moved, state.pending, pending),
            limit_met=first_status(
                (lacks_slots, Status.BUFFER_FULL),
                (is_capped, Status.STEP_CAP),
                otherwise=state.limit_met,
            ),
            n_fits=state.n_fits + 1,
            replayed=jnp.where(is_over, 0, state.replayed),
        )

    def _next_trial(self, state: State) -> tuple[Trial, PendingTrials, jax.Array]:
        """Return the next trial, those that are then left, and whether there was one."""
        pending, best = state.pending, state.result.best.slots[self.most_groups]
        held, empty = self.candidates.mask(best), jnp.full_like(best, -1)

        fill = state.trial.anew(empty).replace(by_gain=jnp.array(True))
        seeds = _strongest(jnp.where(held, 0, pending.restarts), _RESTARTS)
        after_fill = pending.replace(fill_by_gain=jnp.array(False), restarts=seeds)

        seed = first_best(pending.restarts, 0, pending.restarts > 0)
        restart = state.trial.anew(after_move(empty, 1, seed)).replace(forced=seed)
        after_restart = pending.replace(restarts=set_padded(pending.restarts, seed, 0))

        group = first_best(pending.exchanges, 0, pending.exchanges > 0)
        exchange = state.trial.anew(after_move(best, jnp.where(held[group], -1, 1), group))
        exchange = exchange.replace(forced=group, barred=set_padded(exchange.barred, group, True))
        after_exchange = pending.replace(
            exchanges=set_padded(pending.exchanges, group, 0), n_exchanges=pending.n_exchanges + 1
        )

        later = select(seed >= 0, (restart, after_restart), (exchange, after_exchange))
        may_exchange = (group >= 0) & (pending.n_exchanges < _EXCHANGES)
        any_left = (pending.fill_by_gain | (seed >= 0) | may_exchange) & (self.most_groups > 0)
        return *select(pending.fill_by_gain, (fill, after_fill), later), any_left

    def _replay(self, state: State, subset: Subset, quality: Quality) -> State:
        """Record a prefix of the best subset, and go on to the next."""
        count, best = state.replayed, state.result.best.slots[self.most_groups]
        is_done, deviance = count == size_of(best), state.deviance
        if subset.evidence is not None and self.candidates.criterion is not None:
            deviance = deviance.moved_to(subset.evidence)
        history = state.result.history.after(
            jnp.sign(count),
            take_padded(best, count - 1, fill=-1),
            jnp.where(is_done, state.qualities.value[self.most_groups], quality.value),
            deviance.total + quality.penalty,
        )
        was_cut = state.limit_met != Status.RUNNING
        status = first_status(
            (~is_done, Status.RUNNING), (was_cut, state.limit_met), otherwise=state.stop_reason
        )
        prefix = jnp.where(jnp.arange(len(best), dtype=jnp.int32) <= count, best, -1)
        return state.replace(
            result=state.result.replace(history=history, status=status),
            trial=state.trial.anew(prefix),
            replayed=count + 1,
            deviance=deviance,
        )


def _strongest(scores: jax.Array, count: int) -> jax.Array:
    """Give the few highest positive scores the priorities 1, 1/2, 1/3, ..., and the others 0."""
    top, groups = jax.lax.top_k(scores, min(count, len(scores)))
    priorities = 1 / jnp.arange(1, len(top) + 1, dtype=scores.dtype)
    return jnp.zeros_like(scores).at[groups].set(jnp.where(top > 0, priorities, 0))
