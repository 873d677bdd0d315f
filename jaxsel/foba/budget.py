"""The best subset whose bill is within a budget: greedy fills, restarts and exchanges.

The search is a series of trials. Each starts from some subset, takes backward steps by least loss
per cost until that is within the budget, and then forward steps by most gain per cost while
anything fits. Every subset on the way is refitted, and the best within the budget is kept.

Under a criterion, "best" is by that criterion, and forward steps take only what the evidence
supports, except in the fill by gain. A trial then ends with backward steps, for as long as some
feature is worth less than its charge.

1. *Fill* the empty model, once by gain per cost and once by gain alone.
2. *Restart* from each of the strongest single features that the best subset lacks. A ratio
   overlooks a dear feature until it no longer fits (Khuller, Moss and Naor, 1999).
3. *Exchange*: force one feature into the best subset, or bar one from it, until none of those
   trials improves it. Either may trade one feature for several.
4. *Replay* the best subset one feature at a time, which gives the history that is reported.
"""

import jax
import jax.numpy as jnp

from jaxsel._core.branching import first_status, select
from jaxsel._core.driver import Method
from jaxsel._core.numerics import set_padded
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._core.types import Array
from jaxsel._models.prices import Prices, with_slack
from jaxsel.foba.loop import Best, FitStatistics, FoBa, Search, State, after_move
from jaxsel.foba.ratios import best_buy, fair_shares
from jaxsel.linalg.scores import first_best
from jaxsel.selection.criteria import has_scouted_enough
from jaxsel.selection.evidence import noise_between

# These bound the work, however many features there are.
_RESTARTS = 8
_SHORTLIST = 12  # of the features to force in, and of those to bar
_EXCHANGES = 64
_FITS_PER_SLOT = 200


class Trial(Record):
    """A subset to fit next, and the rules under which it is changed."""

    slots: jax.Array
    added: jax.Array  # the group that a forward step has just put in, or -1
    forced: jax.Array  # the group that may not leave, or -1
    barred: jax.Array  # the mask of groups that may not enter
    by_gain: jax.Array  # whether forward steps ignore the prices of what fits
    # Under a criterion: the groups and columns added on probation in a row, and whether the trial
    # has turned to taking out what does not pay.
    idle_groups: jax.Array
    idle_columns: jax.Array
    is_pruning: jax.Array


class Agenda(Record):
    """The trials to come. Of the groups with a positive priority, the highest is next."""

    fill_by_gain: jax.Array
    restarts: jax.Array
    exchanges: jax.Array
    n_exchanges: jax.Array


class Standing(Record):
    """What subsets are compared by. Without a criterion, the value alone counts."""

    value: jax.Array
    bill: jax.Array
    loss: jax.Array
    noise: jax.Array
    penalty: jax.Array

    def gain_over(self, other: "Standing") -> jax.Array:
        """Return how much better this subset is than others, in units of the loss."""
        charge = (self.penalty - other.penalty) * noise_between(self.noise, other.noise) / 2
        return other.loss - self.loss - jnp.where(self.penalty < jnp.inf, charge, jnp.inf)


class Hunt(Record):
    """Where the search stands. Its `Search` holds the best subsets, and the history."""

    search: Search
    trial: Trial
    agenda: Agenda
    standings: Standing  # by size, like the best subsets
    verdict: jax.Array  # why the best subset is no larger
    limit_met: jax.Array  # the status of a cap that has cut the search short, or RUNNING
    n_fits: jax.Array
    replayed: jax.Array  # how many groups of the best subset; -1 until the trials are over


class WithinBudget(Method[tuple[State, Hunt]]):
    """Each step fits one subset and picks the next, so that the fitter is compiled only once."""

    foba: FoBa[State]
    prices: Prices
    budget: Array

    @property
    def chunk_steps(self) -> int:
        return 1

    @property
    def scratch_size(self) -> int:
        return self.foba.scratch_size

    @property
    def most_groups(self) -> jax.Array:
        """The size of the largest subset that may be the answer."""
        limit = self.foba.max_features
        return jnp.asarray(self.foba.n_slots if limit is None else limit.value, jnp.int32)

    @property
    def ceiling(self) -> jax.Array:
        """The highest bill that counts as within the budget."""
        return jnp.asarray(with_slack(self.budget))

    def init(self) -> tuple[State, Hunt]:
        fit, search = self.foba.init()
        zero, nothing = jnp.int32(0), jnp.zeros(len(search.redundant), search.value.dtype)
        unknown = jnp.full_like(search.best.criterion, jnp.inf)
        nil = jnp.zeros_like(unknown)
        status = first_status((~(self.ceiling >= 0), Status.INVALID_INPUT), otherwise=search.status)
        return fit, Hunt(
            search=search.replace(status=status),
            trial=self._trial(search.slots),
            agenda=Agenda(
                fill_by_gain=jnp.array(True), restarts=nothing, exchanges=nothing, n_exchanges=zero
            ),
            standings=Standing(value=unknown, bill=unknown, loss=unknown, noise=nil, penalty=nil),
            verdict=zero + Status.NO_GAIN,
            limit_met=zero + Status.RUNNING,
            n_fits=zero,
            replayed=zero - 1,
        )

    def running(self, state: tuple[State, Hunt]) -> jax.Array:
        return state[1].search.status == Status.RUNNING

    def progress(self, state: tuple[State, Hunt]) -> tuple[jax.Array, jax.Array | int]:
        return jnp.where(self.running(state), state[1].agenda.n_exchanges, _EXCHANGES), _EXCHANGES

    def finish(self, state: tuple[State, Hunt]) -> tuple[None, Search]:
        return None, self.foba.with_rounding(state[0], state[1].search)

    def step(self, state: tuple[State, Hunt]) -> tuple[State, Hunt]:
        fit, before = state
        slots, searching = before.trial.slots, before.replayed < 0
        may_add = searching & (_size(slots) < self.foba.n_slots)
        fit, stats = self.foba.fitter.update(fit, slots, may_add)
        gains, rises = self._stakes(stats, slots)
        hunt = self._keep_if_best(before, stats, gains, rises)
        hunt = select(searching, self._move(hunt, stats, gains, rises), self._replay(hunt, stats))
        status = first_status(
            (stats.status >= Status.NON_FINITE, stats.status), otherwise=hunt.search.status
        )
        search = hunt.search.replace(slots=slots, value=stats.value, rank=stats.rank, status=status)
        return fit, select(self.running(state), hunt.replace(search=search), before)

    def _stakes(self, stats: FitStatistics, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return what each group on offer would gain, and what each held one's loss would cost."""
        gains, rises = stats.gains * self.foba.retained_share(stats), stats.rises()
        alone = self.prices.marginal(jnp.zeros(len(gains), bool))
        on_offer = self.foba.worth_adding(stats) & ~self._mask(slots)
        gains = jnp.where(on_offer & (alone <= self.ceiling), gains, 0)
        rises = jnp.nan_to_num(jnp.maximum(rises, 0), nan=jnp.inf)
        return gains, set_padded(jnp.zeros_like(gains), slots, rises)

    def _keep_if_best(
        self, hunt: Hunt, stats: FitStatistics, gains: jax.Array, rises: jax.Array
    ) -> Hunt:
        """Keep the subset for every size at which it is the best, or ties for less money."""
        slots, best, last = hunt.trial.slots, hunt.search.best, self.most_groups
        held, sizes = self._mask(slots), jnp.arange(len(best.criterion), dtype=jnp.int32)
        standing = self._standing(stats, slots)
        bill, gain = standing.bill, standing.gain_over(hunt.standings)
        better = (gain > stats.noise) | ((gain >= -stats.noise) & (bill < hunt.standings.bill))
        better &= (bill <= self.ceiling) & (_size(slots) <= sizes)
        better &= (hunt.replayed < 0) | (sizes < _size(best.slots[last]))
        latest = Best(slots=slots, snapshot=stats.snapshot, criterion=jnp.zeros_like(stats.value))
        best = jax.vmap(select, (0, None, 0))(better, latest, best)

        # A new best subset has new neighbours: the weakest members, and the strongest outsiders.
        weakness = jnp.where(held, fair_shares(self.prices, held) / (rises + stats.noise), 0)
        strength = _strongest(gains, _SHORTLIST) * (_size(slots) < self.foba.n_slots)
        exchanges = (_strongest(weakness, _SHORTLIST) + strength) * self.foba.backward
        agenda = hunt.agenda.replace(
            restarts=jnp.where(hunt.n_fits == 0, gains, hunt.agenda.restarts),
            exchanges=jnp.where(better[last], exchanges, hunt.agenda.exchanges),
        )
        return hunt.replace(
            search=hunt.search.replace(best=best),
            agenda=agenda,
            standings=select(better, standing, hunt.standings),
            verdict=jnp.where(better[last], self._verdict(stats, held), hunt.verdict),
        )

    def _standing(self, stats: FitStatistics, slots: jax.Array) -> Standing:
        zero, bill = jnp.zeros_like(stats.value), jnp.asarray(self.prices.bill(self._mask(slots)))
        standing = Standing(
            value=stats.value, bill=bill, loss=stats.value, noise=zero, penalty=zero
        )
        if self.foba.criterion is None:
            return standing
        fit, penalty = self.foba.evidence(stats), self.foba.penalty(stats, _size(slots))
        return standing.replace(loss=fit.loss, noise=fit.noise, penalty=penalty)

    def _verdict(self, stats: FitStatistics, held: jax.Array) -> jax.Array:
        candidates, wanted = self.foba.fitter.candidates, self.foba.worth_adding(stats) & ~held
        pays = wanted
        if self.foba.criterion is not None:
            pays &= stats.gains > self.foba.charges(stats, held.sum()).fair
        return first_status(
            (stats.status != Status.RUNNING, stats.status),
            (~(candidates.groups.max(candidates.optional) & ~held).any(), Status.COMPLETE),
            (pays.any(), Status.SIZE_REACHED),
            (wanted.any(), Status.CRITERION),
            ((stats.useful & ~held).any(), Status.THRESHOLD),
            otherwise=Status.NO_GAIN,
        )

    def _move(self, hunt: Hunt, stats: FitStatistics, gains: jax.Array, rises: jax.Array) -> Hunt:
        """Step backward if over a limit, else forward, else on to the next trial."""
        trial, before = hunt.trial, hunt.search
        # A dependent group is put back; any other add that gains nothing ends the trial.
        redundant = (trial.added >= 0) & (stats.rank <= before.rank)
        futile = (trial.added >= 0) & ~redundant & ~(before.value - stats.value > stats.least_gain)
        slots = after_move(trial.slots, jnp.where(redundant, -1, 0), trial.added)
        held, size = self._mask(slots), _size(slots)
        room = self.ceiling - self.prices.bill(held)

        burden = jnp.where(room < 0, fair_shares(self.prices, held), 1)
        may_leave = set_padded(held, trial.forced, False)
        removal = first_best(-rises / burden, 0, may_leave)
        eligible = (gains > 0) & ~trial.barred & (self.prices.marginal(held) <= room)
        pays = eligible
        if self.foba.criterion is not None:
            charges, fit = self.foba.charges(stats, size), self.foba.evidence(stats)
            pays = eligible & (stats.gains > charges.fair)
            scouts = trial.by_gain & ~has_scouted_enough(fit, trial.idle_groups, trial.idle_columns)
            eligible = charges.on_offer(stats.gains, eligible & (pays | scouts) & ~trial.is_pruning)
        addition = jnp.where(
            trial.by_gain,
            first_best(gains, 0, eligible),
            best_buy(gains, eligible, self.prices, held, room),
        )
        backward = (room < 0) | (size > self.most_groups)
        is_full, wants_more = ~backward & (size == self.most_groups), (eligible & pays).any()
        group = jnp.where(backward, removal, jnp.where(is_full | futile, -1, addition))
        if self.foba.criterion is not None:
            shortfall = self.foba.charges(stats, jnp.maximum(size - 1, 0)).fair - rises
            weakest = first_best(shortfall, 0, may_leave & (shortfall > 0) & self.foba.backward)
            prunes, is_idle = ~backward & (group < 0), ~wants_more
            group, backward = jnp.where(prunes, weakest, group), backward | prunes
            trial = trial.replace(
                idle_groups=(trial.idle_groups + 1) * is_idle,
                idle_columns=(trial.idle_columns + stats.rank - before.rank) * is_idle,
                is_pruning=trial.is_pruning | prunes,
            )
        goes_on = group >= 0
        moved = trial.replace(
            slots=after_move(slots, jnp.where(backward, -1, 1), group),
            added=jnp.where(backward, -1, group),
            barred=set_padded(trial.barred, group, True),  # no group is added twice in a trial
        )

        following, agenda, any_left = self._next_trial(hunt)
        max_steps = self.foba.max_steps
        cap = _FITS_PER_SLOT * (self.most_groups + 1) if max_steps is None else max_steps
        lacks_slots = is_full & wants_more & (self.foba.max_features is None)
        capped = (hunt.n_fits >= cap) & (goes_on | any_left)
        over = ~(goes_on | any_left) | capped | (lacks_slots & self.foba.may_grow)
        empty = self._trial(jnp.full_like(slots, -1))
        return hunt.replace(
            trial=select(over, empty, select(goes_on, moved, following)),
            agenda=select(goes_on, hunt.agenda, agenda),
            limit_met=first_status(
                (lacks_slots, Status.BUFFER_FULL),
                (capped, Status.STEP_CAP),
                otherwise=hunt.limit_met,
            ),
            n_fits=hunt.n_fits + 1,
            replayed=jnp.where(over, 0, hunt.replayed),
        )

    def _next_trial(self, hunt: Hunt) -> tuple[Trial, Agenda, jax.Array]:
        """Return the next trial, the agenda without it, and whether there was one."""
        agenda, best = hunt.agenda, hunt.search.best.slots[self.most_groups]
        held, empty = self._mask(best), jnp.full_like(best, -1)
        fill = self._trial(empty).replace(by_gain=jnp.array(True))
        seeds = jnp.where(held, 0, agenda.restarts)
        after_fill = agenda.replace(
            fill_by_gain=jnp.array(False), restarts=_strongest(seeds, _RESTARTS)
        )

        seed = first_best(agenda.restarts, 0, agenda.restarts > 0)
        restart = self._trial(after_move(empty, 1, seed)).replace(forced=seed)
        after_restart = agenda.replace(restarts=set_padded(agenda.restarts, seed, 0))

        group = first_best(agenda.exchanges, 0, agenda.exchanges > 0)
        exchange = self._trial(after_move(best, jnp.where(held[group], -1, 1), group))
        exchange = exchange.replace(forced=group, barred=set_padded(exchange.barred, group, True))
        after_exchange = agenda.replace(
            exchanges=set_padded(agenda.exchanges, group, 0), n_exchanges=agenda.n_exchanges + 1
        )

        later = select(seed >= 0, (restart, after_restart), (exchange, after_exchange))
        may_exchange = (group >= 0) & (agenda.n_exchanges < _EXCHANGES)
        any_left = (agenda.fill_by_gain | (seed >= 0) | may_exchange) & (self.most_groups > 0)
        return *select(agenda.fill_by_gain, (fill, after_fill), later), any_left

    def _replay(self, hunt: Hunt, stats: FitStatistics) -> Hunt:
        """Note the loss of a prefix of the best subset, and go on to the next."""
        search, count = hunt.search, hunt.replayed
        best = search.best.slots[self.most_groups]
        done, place = count == _size(best), jnp.arange(len(best), dtype=jnp.int32)
        value = jnp.where(done, hunt.standings.value[self.most_groups], stats.value)
        step, was_cut = jnp.where(place < count, place, -1), hunt.limit_met != Status.RUNNING
        search = search.replace(
            actions=set_padded(search.actions, step, 1),
            moved=set_padded(search.moved, step, best),
            values=jnp.where(jnp.arange(len(search.values)) >= count, value, search.values),
            n_steps=count,
            status=first_status(
                (~done, Status.RUNNING), (was_cut, hunt.limit_met), otherwise=hunt.verdict
            ),
        )
        trial = self._trial(jnp.where(place <= count, best, -1))
        return hunt.replace(search=search, trial=trial, replayed=count + 1)

    def _trial(self, slots: jax.Array) -> Trial:
        none, barred = jnp.int32(-1), jnp.zeros(len(self.prices.costs), bool)
        zero, no = jnp.int32(0), jnp.array(False)
        return Trial(
            slots=slots,
            added=none,
            forced=none,
            barred=barred,
            by_gain=no,
            idle_groups=zero,
            idle_columns=zero,
            is_pruning=no,
        )

    def _mask(self, slots: jax.Array) -> jax.Array:
        return set_padded(jnp.zeros(len(self.prices.costs), bool), slots, True)


def _size(slots: jax.Array) -> jax.Array:
    return jnp.sum(slots >= 0, dtype=jnp.int32)


def _strongest(scores: jax.Array, count: int) -> jax.Array:
    """Give the few highest positive scores the priorities 1, 1/2, 1/3, ..., and the others 0."""
    top, groups = jax.lax.top_k(scores, min(count, len(scores)))
    priorities = 1 / jnp.arange(1, len(top) + 1, dtype=scores.dtype)
    return jnp.zeros_like(scores).at[groups].set(jnp.where(top > 0, priorities, 0))
