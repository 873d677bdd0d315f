"""The greedy loop of Hu et al. (2016): score every group, append the best for its cost, refit."""

import functools

import jax
import jax.numpy as jnp

from jaxsel._core.branching import first_status, select, when
from jaxsel._core.pytree import Record, static
from jaxsel._core.shapes import all_non_negative
from jaxsel._core.status import Status
from jaxsel._core.types import Array, PyTree
from jaxsel.anytime import second_pass
from jaxsel.anytime.ordering import (
    Ordering,
    best_gain_per_cost,
    doubling_constraint,
    inverse_root_cost,
)
from jaxsel.anytime.stopping import Stopping
from jaxsel.fitters.protocol import Outlook
from jaxsel.fitters.search import Search
from jaxsel.fitters.shortlist import CONTENDING_SHARE, Shortlist
from jaxsel.fitters.smooth import SmoothFitter
from jaxsel.selection.candidates import relative_gains
from jaxsel.selection.evidence import Evidence
from jaxsel.selection.scores import Scores


class State(Record):
    """Where the search stands."""

    ordering: Ordering
    fit: PyTree  # the fitter's state
    is_behind: jax.Array  # whether the fit has yet to catch up with the order
    futile: jax.Array  # the mask of groups that seemed to gain, but did not once they were fitted
    stopping: Stopping | None  # under a criterion
    shortlist: Shortlist | None  # under the rule "shortlist"

    @property
    def can_select(self) -> jax.Array:
        """Whether another group may be selected."""
        has_room = self.ordering.n_steps < self.ordering.limit
        if self.stopping is not None:
            has_room |= self.stopping.has_second_pass(self.ordering)
        return self.ordering.is_running & has_room


class Result(Record):
    """The order that stands, with what the fitter needs to rebuild the model of every prefix."""

    ordering: Ordering
    prefixes: PyTree
    criterion: jax.Array | None

    @property
    def status(self) -> jax.Array:
        return self.ordering.status

    @property
    def value(self) -> jax.Array:
        return self.prefixes.value


class Anytime(Search[State]):
    """Each step refits with the group that the step before it chose, and then chooses the next.

    A fitter may need several steps for a wide group, and each trial of a shortlist takes one.
    """

    limit: Array  # on the number of groups
    cost_exponent: jax.Array
    first_cost: jax.Array
    doubles: bool = static()  # whether a group may cost only as much as all before it

    def init(self) -> State:
        candidates, dtype = self.candidates, self.fitter.dtype
        fit, status = self.fitter.start(self.n_slots)
        valid = candidates.are_valid & all_non_negative(self.cost_exponent, self.first_cost)
        status = first_status((~valid, Status.INVALID_INPUT), otherwise=status)
        g, stopping, shortlist = candidates.groups.count, None, None
        if candidates.criterion is not None:
            stopping = Stopping.start(candidates.criterion, self.n_slots, g, dtype)
        if self.fitter.rule == "shortlist":
            shortlist = Shortlist.empty(g, dtype, has_charges=stopping is not None)
            shortlist = shortlist.replace(underrated=shortlist.doubtful)
        state = State(
            ordering=Ordering.start(self.n_slots, self.limit, candidates.choosable, status),
            fit=fit,
            is_behind=jnp.array(True),
            futile=jnp.zeros(g, bool),
            stopping=stopping,
            shortlist=shortlist,
        )
        if self.earlier is None:
            return state
        state = self.resumed(state)
        ordering = state.ordering.replace(status=status)
        return state.replace(ordering=ordering, is_behind=jnp.array(True))

    def running(self, state: State) -> jax.Array:
        return state.can_select | (state.ordering.is_running & state.is_behind)

    def step(self, state: State) -> State:
        state, is_new, status = self._refit(state)
        evidence = self.fitter.evidence(state.fit) if self.candidates.need_evidence else None
        state = self._judge(state, evidence, is_new)
        state = state.replace(ordering=state.ordering.ended((is_new, status)))
        state, scores, wanted = self._score(state, evidence, is_new)
        eligible = scores.on_offer(state.ordering.remaining & scores.useful)
        if state.stopping is not None:
            state, scores, eligible, wanted = self._cut_back(
                state, scores, evidence, eligible, wanted
            )
        return self._append_best(state, scores, eligible, wanted)

    def _refit(self, state: State) -> tuple[State, jax.Array, jax.Array | int]:
        """Advance the fit. Also return whether it has just caught up with the order, and how."""
        ordering, futile, shortlist = state.ordering, state.futile, state.shortlist
        on_trial = None if shortlist is None else shortlist.on_trial
        fit, advance = self.fitter.advance(state.fit, ordering.order, state.is_behind, on_trial)
        if advance.is_futile is not None:
            ordering = ordering.cut(ordering.n_steps - advance.is_futile.astype(jnp.int32))
            futile |= ordering.remaining & ~state.ordering.remaining
        if shortlist is not None and advance.trial_gain is not None:
            shortlist = shortlist.after_trial(advance.trial_gain, fit.magnitude)
        state = state.replace(
            ordering=ordering,
            fit=fit,
            is_behind=state.is_behind & ~advance.is_fitted,
            futile=futile,
            shortlist=shortlist,
        )
        return state, advance.is_fitted & ordering.is_running, advance.status

    def _judge(self, state: State, evidence: Evidence | None, is_new: jax.Array) -> State:
        """Hand the criterion, if any, a new model of the order so far, which may end the run."""
        if (stopping := state.stopping) is None:
            return state
        ordering, criterion = state.ordering, self.candidates.criterion_at(evidence)
        penalty = criterion.penalty(ordering.n_steps)
        if stopping.proxies is not None:
            proxies, left_out = second_pass.review(
                stopping.proxies, self.fitter, state.fit, criterion, ordering, is_new
            )
            stopping = stopping.replace(proxies=proxies)
            penalty = jnp.where(stopping.is_second_pass, left_out, penalty)
        stopping = select(
            is_new, stopping.after(criterion.fit, ordering.n_steps, penalty), stopping
        )
        is_over = stopping.gives_up & ~stopping.has_second_pass(ordering)
        is_cramped = (ordering.n_steps >= self.n_slots) & (self.n_slots < ordering.limit)
        ordering = ordering.ended(
            (is_new & is_over, Status.CRITERION), (is_new & is_cramped, Status.BUFFER_FULL)
        )
        return state.replace(ordering=ordering, stopping=stopping)

    def _score(
        self, state: State, evidence: Evidence | None, is_new: jax.Array
    ) -> tuple[State, Scores, jax.Array]:
        """Return the scores of all groups, and whether they are ready for a choice."""
        ordering, wanted = state.ordering, state.can_select & ~state.is_behind
        if state.shortlist is None:
            scores = self.fitter.forward_scores(state.fit, ordering.remaining & wanted)
            scores = scores.replace(useful=scores.useful & ~state.futile)
            return state, self.candidates.weighed(scores, evidence, ordering.n_steps), wanted

        def renewed(old: Shortlist) -> Shortlist:
            return select(is_new & wanted, self._shortlist(state, old.scores, evidence), old)

        # Only a new model needs new estimates, which take a pass over X.
        shortlist = when(is_new & wanted, renewed, state.shortlist).with_next_trial()
        wanted &= shortlist.on_trial < 0
        return state.replace(shortlist=shortlist), shortlist.scores, wanted

    def _shortlist(self, state: State, earlier: Scores, evidence: Evidence | None) -> Shortlist:
        """Estimate the gains, and mark those where a refit could change the choice."""
        assert isinstance(self.fitter, SmoothFitter)
        ordering, fit = state.ordering, evidence or self.fitter.evidence(state.fit)
        shortlist = self.fitter.shortlist(state.fit, ordering.remaining, earlier.score)
        scores = self.candidates.weighed(shortlist.scores, evidence, ordering.n_steps)
        scores, hoped = scores.replace(useful=scores.useful & ~state.futile), shortlist.hoped_gain
        eligible = scores.replace(gain=hoped).on_offer(scores.useful & ordering.remaining)
        costs = self._costs(state, jnp.sqrt(hoped * scores.retained), eligible)
        worth = scores.retained * jnp.square(inverse_root_cost(costs, self.cost_exponent))
        shortlist = shortlist.replace(scores=scores, worth=jnp.where(eligible, worth, 0))

        # A refit is wasted on a clear winner, and on what BIC could not tell from noise.
        merit = shortlist.merit
        is_contested = jnp.sum(merit >= CONTENDING_SHARE * merit.max()) > 1
        matters = fit.matters(hoped)
        if (stopping := state.stopping) is not None:
            matters &= ~(stopping.is_second_pass | stopping.is_spent(ordering))
        # As classes come apart, the gradient underrates a strong group many times over. That only
        # delays it a step, unless it costs more than the leader: then a budget may never reach it.
        costs_more = costs > costs[jnp.argmax(merit)]
        is_in_reach = merit >= CONTENDING_SHARE**2 * merit.max()
        underrated = matters & (shortlist.doubtful | (costs_more & is_in_reach))
        doubtful = underrated | (matters & is_contested)
        return shortlist.replace(doubtful=doubtful, underrated=underrated)

    def _cut_back(
        self,
        state: State,
        scores: Scores,
        evidence: Evidence | None,
        eligible: jax.Array,
        wanted: jax.Array,
    ) -> tuple[State, Scores, jax.Array, jax.Array]:
        """Take back the groups bought since the criterion's best prefix, for one of two reasons.

        A group may now show clear evidence, and should come first (`Stopping.should_retreat`).
        Or the first pass is over, and the `second_pass` starts from that prefix.
        """
        ordering, stopping, starts_second_pass = state.ordering, state.stopping, jnp.array(False)
        assert stopping is not None and evidence is not None
        if stopping.proxies is not None:
            stopping, scores, eligible, starts_second_pass = second_pass.steer(
                stopping, self.fitter, state.fit, evidence, ordering, scores, eligible, wanted
            )
        retreats = wanted & ~starts_second_pass & stopping.should_retreat(scores, eligible)
        n_kept = jnp.where(starts_second_pass | retreats, stopping.best.n_steps, ordering.n_steps)
        state = state.replace(
            ordering=ordering.cut(n_kept),
            is_behind=state.is_behind | starts_second_pass,
            # A group that was futile beside those taken back need not be so without them.
            futile=state.futile & ~starts_second_pass,
            stopping=select(retreats, stopping.retreated(), stopping),
        )
        return state, scores, eligible, wanted & ~starts_second_pass

    def _append_best(
        self, state: State, scores: Scores, eligible: jax.Array, wanted: jax.Array
    ) -> State:
        """Append the group of most gain per cost, if one is wanted."""
        ordering, eligible, is_forced = state.ordering, eligible & wanted, jnp.array(False)
        if self.doubles:
            limit = jnp.where(ordering.n_steps == 0, self.first_cost, self._spent(ordering))
            marginal = self.candidates.marginal_costs(ordering.order)
            eligible, is_over_limit = doubling_constraint(marginal, limit, eligible)
            is_forced = is_over_limit & (ordering.n_steps > 0)
        costs = self._costs(state, scores.score, eligible)
        group = best_gain_per_cost(scores, costs, self.cost_exponent, eligible)
        ordering = ordering.appended(group, is_forced).ended((wanted & (group < 0), Status.NO_GAIN))
        n_kept = None if state.stopping is None else state.ordering.n_steps
        worth = jnp.where(eligible, inverse_root_cost(costs, self.cost_exponent) ** 2, 0)
        outlook = Outlook(state.ordering.order, group, scores, worth)
        fit = self.fitter.extend(self.fitter.foresee(state.fit, outlook), n_kept, group)
        return state.replace(ordering=ordering, fit=fit, is_behind=state.is_behind | (group >= 0))

    def _costs(self, state: State, score: jax.Array, eligible: jax.Array) -> jax.Array:
        overlaps_of = functools.partial(self.fitter.overlaps, state.fit)
        gain = relative_gains(score, eligible)
        return self.candidates.costs_in_bundles(state.ordering.order, gain, overlaps_of)

    def _spent(self, ordering: Ordering) -> jax.Array:
        return jnp.asarray(self.candidates.prices.charges(ordering.order)).sum()

    def finish(self, state: State) -> tuple[State | None, Result]:
        ordering, criterion = state.ordering.replace(status=state.ordering.last_status), None
        if state.stopping is not None:
            ordering, criterion = state.stopping.finished(ordering)
        is_lost = stopped_itself(ordering.status) & self.fitter.is_lost_in_rounding(state.fit)
        status = first_status((is_lost, Status.ROUNDING), otherwise=ordering.status)
        prefixes = self.fitter.prefixes(state.fit, ordering.n_steps)
        ordering = ordering.replace(status=status)
        result = Result(ordering=ordering, prefixes=prefixes, criterion=criterion)
        return state if self.may_grow else None, result

    # How the driver runs it.

    def progress(self, state: State) -> tuple[jax.Array, jax.Array]:
        return state.ordering.n_steps, state.ordering.limit

    @property
    def most_steps(self) -> int | None:
        may_retreat = self.candidates.criterion is not None
        return None if may_retreat else self.fitter.most_advances(self.n_slots)

    @property
    def chunk_steps(self) -> int:
        if self.fitter.most_advances(self.n_slots) is None:  # a step runs a solver, and is long
            return 1
        # Steps past the end cost more with groups. The first step chooses without adding.
        share = 1 if self.candidates.groups.widest == 1 else 4
        return -(-super().chunk_steps // share) + (not self.may_stall)

    @property
    def may_stall(self) -> bool:
        return self.fitter.may_stall

    def ready(self, state: State) -> jax.Array:
        return self.running(state) & self.fitter.can_advance(state.fit)

    def refill(self, state: State) -> State:
        # The group that stalled the run has paid its set-ups, so its bundle now looks cheap.
        costs = self.candidates.marginal_costs(state.ordering.order)
        worth = inverse_root_cost(costs, self.cost_exponent) ** 2
        if self.doubles:
            within_reach = 4 * jnp.maximum(self._spent(state.ordering), costs.min())
            worth = jnp.where(costs <= within_reach, worth, 0)
        return state.replace(fit=self.fitter.refill(state.fit, worth))


def stopped_itself(status: jax.Array) -> jax.Array:
    """Tell whether an order ended for want of gains, which rounding may have hidden."""
    return (status == Status.NO_GAIN) | (status == Status.CRITERION)
