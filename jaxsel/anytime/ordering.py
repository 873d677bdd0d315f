"""The greedy loop's choice of the next group, which is the same for every loss."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.branching import first_status, select, when
from jaxsel._core.checks import check_limit, check_option, check_scalar
from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import safe_divide, set_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.shapes import all_non_negative
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._core.types import ArrayLike, DTypeLike, Scalar
from jaxsel._models.prices import Prices, check_prices
from jaxsel.anytime.proxies import Proxies
from jaxsel.anytime.scores import (
    Scores,
    Whiteners,
    best_gain_per_cost,
    doubling_constraint,
    no_whiten_gain,
    omp_gain,
    single_gain,
)
from jaxsel.anytime.stopping import Stopping
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.scores import Blocks
from jaxsel.selection.bundles import OverlapsOf, bundled_costs
from jaxsel.selection.candidates import Candidates
from jaxsel.selection.categories import AIC_PRICE
from jaxsel.selection.criteria import CRITERIA, Criterion, ridge_shrinkage
from jaxsel.selection.evidence import Evidence

RULES = ("auto", "fr", "omp", "doubling", "no_whiten", "single")


class OrderingState(Record):
    """The groups selected so far."""

    order: jax.Array
    forced: jax.Array
    n_steps: jax.Array
    spent: jax.Array
    remaining: jax.Array
    status: jax.Array
    criterion: Criterion | None = None
    stopping: Stopping | None = None
    proxies: Proxies | None = None

    @property
    def is_second_pass(self) -> jax.Array:
        """Whether only proxies are on offer: see `jaxsel.anytime.proxies`."""
        return jnp.array(False) if self.proxies is None else self.proxies.are_on_offer

    def with_proxies(self, scores_of: Callable[[], Scores], wanted: jax.Array) -> Self:
        """Take the proxies from the groups' scores, if wanted and if nothing is bought yet."""
        if self.proxies is None:
            return self
        is_first = wanted & (self.n_steps == 0) & ~self.is_second_pass

        def note(old: Proxies) -> Proxies:
            return select(is_first, old.found_in(scores_of()), old)

        return self.replace(proxies=when(is_first, note, self.proxies))

    def with_charges(self, scores: Scores, fall: jax.Array, fit: Evidence) -> Scores:
        """Set each group's expected fall of the loss beside what the criterion asks of it."""
        if self.criterion is None:
            return scores
        return scores.replace(fall=fall, charges=self.criterion.charges(fit, self.n_steps))


class Problem(Record):
    """The candidate groups, their prices, and the selection score (``rule``)."""

    candidates: Candidates
    prices: Prices
    cost_exponent: jax.Array
    first_cost: jax.Array
    limit: Bounded  # on the number of steps
    rule: str = static()
    criterion: str | None = static(default=None)

    @property
    def weighs_evidence(self) -> bool:
        """Whether a criterion or a category's charge needs the evidence of each fit."""
        return self.criterion is not None or self.candidates.categories is not None

    @property
    def room(self) -> int:
        """The number of steps that the arrays hold, which may be above or below the limit."""
        return self.limit.bound

    @property
    def groups(self) -> Groups:
        """The layout of the groups."""
        return self.candidates.groups

    @property
    def capacity(self) -> int:
        """The most columns that the last model can have."""
        return self.candidates.capacity(self.room)

    @property
    def refits_candidates(self) -> bool:
        """Whether a group is scored by its gain after a refit, and not by its gradient."""
        return self.rule in ("fr", "doubling")

    @property
    def whitens(self) -> bool:
        """Whether a group is scored, or shortlisted, by its whitened gradient."""
        return self.rule in ("omp", "auto")

    @property
    def has_curves(self) -> bool:
        """Whether some of the charged groups may be spline bases; `explained` then whitens."""
        categories = self.candidates.categories
        return categories is not None and categories.is_curve is not None

    def inverse_root_cost(self, costs: jax.Array) -> jax.Array:
        """``c(g)^(-cost_exponent / 2)``, relative to the cheapest group so as not to overflow."""
        return (costs.min() / costs) ** (self.cost_exponent / 2)

    def marginal_costs(self, ordering: OrderingState) -> jax.Array:
        """Return what each group would add to the bill."""
        if not self.prices.has_setups:
            return jnp.asarray(self.prices.costs)
        return jnp.asarray(self.prices.marginal(self._bought(ordering)))

    def weighed_costs(
        self, ordering: OrderingState, gain: jax.Array, overlaps_of: OverlapsOf
    ) -> jax.Array:
        """Return the costs that divide the gains; a gain of 0 keeps a group out of all bundles."""
        marginal = self.marginal_costs(ordering)
        if not self.prices.has_setups:
            return marginal
        return when(
            jnp.any((gain > 0) & (marginal > self.prices.costs)),
            lambda _: bundled_costs(self.prices.given(self._bought(ordering)), gain, overlaps_of),
            marginal,
        )

    def _bought(self, ordering: OrderingState) -> jax.Array:
        return set_padded(jnp.zeros_like(ordering.remaining), ordering.order, True)

    def start(self, status: jax.Array, ridge: jax.Array | None) -> OrderingState:
        """Return the ordering before its first step."""
        valid = all_non_negative(self.cost_exponent, self.first_cost, ridge)
        valid &= self.prices.are_valid() & self.candidates.valid
        return OrderingState(
            order=jnp.full(self.room, -1, jnp.int32),
            forced=jnp.zeros(self.room, bool),
            n_steps=jnp.zeros((), jnp.int32),
            spent=jnp.zeros((), self.prices.costs.dtype),
            remaining=self.groups.max(self.candidates.optional),
            status=first_status((~valid, Status.INVALID_INPUT), otherwise=status),
        )

    def with_criterion(
        self, ordering: OrderingState, varies: jax.Array, blocks: Blocks, ridge: jax.Array | None
    ) -> OrderingState:
        """Put a new ordering under the criterion, if any, given the ridge over the curvature."""
        if self.criterion is None:
            return ordering
        shrinkage = None
        if ridge is not None and blocks:
            shrinkage = ridge_shrinkage(self.candidates, varies, blocks, ridge)
        dtype = self.prices.costs.dtype
        return ordering.replace(
            criterion=Criterion.of(self.criterion, self.candidates, varies, shrinkage),
            stopping=Stopping.start(dtype),
            proxies=Proxies.unknown(self.groups.count, dtype) if self.criterion == "fdr" else None,
        )

    def judged(
        self, ordering: OrderingState, fit: Evidence, columns: jax.Array, optimism: jax.Array
    ) -> OrderingState:
        """Hand the criterion the model of the whole order so far, which may end the run.

        Only the second pass reads the ``optimism``, the rise of the loss on rows left out.
        """
        if ordering.criterion is None or ordering.stopping is None:
            return ordering
        penalty = ordering.criterion.penalty(fit, ordering.n_steps, columns)
        if (proxies := ordering.proxies) is not None:
            left_out = 2 * safe_divide(optimism, fit.noise) + proxies.penalty(ordering.n_steps)
            left_out = jnp.where(fit.rank > fit.most_columns, jnp.inf, left_out)
            penalty = jnp.where(proxies.are_on_offer, left_out, penalty)
        stopping = ordering.stopping.after(fit, ordering.n_steps, penalty, ~ordering.is_second_pass)
        ordering = ordering.replace(stopping=stopping)
        ends = (ordering.status == Status.RUNNING) & stopping.gives_up
        ends &= ~self._has_second_pass(ordering)
        is_cramped = (ordering.n_steps >= self.room) & (self.room < self.limit.value)
        status = first_status(
            (ends, Status.CRITERION),
            ((ordering.status == Status.RUNNING) & is_cramped, Status.BUFFER_FULL),
            otherwise=ordering.status,
        )
        return ordering.replace(status=status)

    def cut(self, ordering: OrderingState) -> OrderingState:
        """Take back the purchases that are on probation."""
        if ordering.stopping is None:
            return ordering
        n_steps = ordering.stopping.best.n_steps
        stays = jnp.arange(self.room, dtype=jnp.int32) < n_steps
        order = jnp.where(stays, ordering.order, -1)
        return ordering.replace(
            order=order,
            forced=ordering.forced & stays,
            n_steps=n_steps,
            spent=self.prices.charges(order).sum(),
            remaining=set_padded(ordering.remaining, jnp.where(stays, -1, ordering.order), True),
        )

    def can_select(self, ordering: OrderingState) -> jax.Array:
        """Tell whether another group may be selected."""
        has_room = (ordering.n_steps < self.limit.value) | self._has_second_pass(ordering)
        return (ordering.status == Status.RUNNING) & has_room

    def needs_gains(self, ordering: OrderingState) -> jax.Array:
        """Tell whether the next choice is worth the refits that make its gains exact."""
        return self.can_select(ordering) & ~(ordering.is_second_pass | self._is_spent(ordering))

    def _is_spent(self, ordering: OrderingState) -> jax.Array:
        """Tell whether the present pass may buy no more."""
        is_full = ordering.n_steps >= self.limit.value
        return is_full if ordering.stopping is None else is_full | ordering.stopping.gives_up

    def _has_second_pass(self, ordering: OrderingState) -> jax.Array:
        """Tell whether the first pass, were it to end now, would leave proxies and room."""
        if ordering.proxies is None or ordering.stopping is None:
            return jnp.array(False)
        n_steps = ordering.stopping.best.n_steps
        are_left = ordering.proxies.are_left_after(ordering.order, n_steps)
        return are_left & (n_steps < self.limit.value) & ~ordering.is_second_pass

    def gradient_gains(self, gradient: jax.Array, whiteners: Whiteners) -> jax.Array:
        """Score every group by the (t, p) gradient alone."""
        if self.whitens:
            return omp_gain(self.groups, whiteners, gradient)
        return (single_gain if self.rule == "single" else no_whiten_gain)(self.groups, gradient)

    def explained(self, gradient: jax.Array, whiteners: Whiteners) -> jax.Array:
        """Return the squared projection of the residual on each group, for `charged`.

        Indicators are nearly orthogonal. A basis is not: its plain sum of squares would overrate
        a trend, and miss a wave.
        """
        if self.has_curves:
            return omp_gain(self.groups, whiteners, gradient)
        return no_whiten_gain(self.groups, gradient)

    def charged(
        self, scores: Scores, explained: jax.Array, fit: Evidence, varies: jax.Array
    ) -> Scores:
        """Weigh each category's gain against its width, at AIC's price for a degree of freedom.

        ``explained`` is the share of the residual that each group explains.
        """
        if (categories := self.candidates.categories) is None:
            return scores
        counted, n = varies & self.candidates.optional, fit.effective_size
        share = categories.retained_share(self.groups, explained, counted, n, AIC_PRICE)
        return scores.replace(
            gain=scores.gain * share,
            useful=scores.useful & (share > 0),
            error=scores.error * jnp.sqrt(share),
        )

    def select_group(
        self, ordering: OrderingState, scores: Scores, wanted: jax.Array, overlaps_of: OverlapsOf
    ) -> tuple[OrderingState, jax.Array]:
        """Append the best group if one is wanted. Also return that group, or -1.

        Under a criterion the order may first retreat: see `Stopping.may_retreat`. Where the first
        pass ends and proxies are left, it only goes back to its best prefix.
        """
        eligible, forced = scores.on_offer(ordering.remaining & scores.useful), jnp.array(False)
        if ordering.proxies is not None:
            is_over = self._is_spent(ordering) | ~eligible.any()
            turns = wanted & is_over & self._has_second_pass(ordering)
            ordering = select(turns, self._turned(ordering), ordering)
            wanted &= ~turns
            assert ordering.proxies and ordering.stopping
            left = ordering.remaining & scores.useful & (ordering.proxies.gain > 0)
            eligible = jnp.where(ordering.is_second_pass, left, eligible)
            scores = ordering.proxies.rescored(scores, ordering.stopping.best.n_steps)
        if ordering.stopping is not None:
            assert scores.charges is not None and scores.fall is not None
            is_clear = jnp.any(eligible & (scores.charges.clear < scores.fall))
            retreats = wanted & is_clear & ordering.stopping.may_retreat & ~ordering.is_second_pass
            back = self.cut(ordering).replace(stopping=ordering.stopping.retreated())
            ordering = select(retreats, back, ordering)
        marginal = self.marginal_costs(ordering)
        if self.rule == "doubling":
            limit = jnp.where(ordering.n_steps == 0, self.first_cost, ordering.spent)
            eligible, over_limit = doubling_constraint(marginal, limit, eligible)
            forced = (ordering.n_steps > 0) & over_limit
        costs = self.weighed_costs(
            ordering, jnp.where(eligible & wanted, scores.gain, 0), overlaps_of
        )
        best = best_gain_per_cost(
            scores.gain, scores.error, self.inverse_root_cost(costs), eligible
        )
        pick = jnp.where(wanted, best, -1)
        slot = jnp.where(pick >= 0, ordering.n_steps, -1)
        after = ordering.replace(
            order=set_padded(ordering.order, slot, pick),
            forced=set_padded(ordering.forced, slot, forced),
            n_steps=ordering.n_steps + (pick >= 0).astype(jnp.int32),
            spent=ordering.spent + jnp.where(pick >= 0, marginal[pick], 0),
            remaining=set_padded(ordering.remaining, pick, False),
            status=first_status((wanted & (best < 0), Status.NO_GAIN), otherwise=ordering.status),
        )
        return after, pick

    def _turned(self, ordering: OrderingState) -> OrderingState:
        """Return the start of the second pass."""
        assert ordering.proxies and ordering.stopping
        kept = self.cut(ordering)
        proxies = ordering.proxies.replace(first_step=kept.n_steps)
        return kept.replace(stopping=ordering.stopping.restarted(), proxies=proxies)

    def finished(self, ordering: OrderingState) -> OrderingState:
        """Return the order that stands, with a status that says why it ends there."""
        kept = self.cut(ordering)
        is_void = (ordering.status >= Status.NON_FINITE) | (ordering.status == Status.BUFFER_FULL)
        status = first_status(
            (is_void, ordering.status),
            (kept.n_steps < ordering.n_steps, Status.CRITERION),
            (ordering.status >= Status.STEP_CAP, ordering.status),
            (~ordering.remaining.any(), Status.COMPLETE),
            (ordering.is_second_pass & (ordering.status == Status.NO_GAIN), Status.CRITERION),
            (ordering.status == Status.RUNNING, Status.SIZE_REACHED),
            otherwise=ordering.status,
        )
        return kept.replace(status=status)


@compiled()
def _given_always(prices: Prices, candidates: Candidates) -> Prices:
    return prices.given(candidates.groups.max(candidates.always))


def check_problem(
    candidates: Candidates,
    n_rows: int,
    dtype: DTypeLike,
    *,
    costs: ArrayLike | None,
    setups: ArrayLike | None,
    setup_costs: ArrayLike | None,
    rule: str,
    max_steps: int | Bounded | None,
    cost_exponent: Scalar,
    first_cost: Scalar = 0.0,
    criterion: str | None = None,
) -> Problem:
    """Check the options of an ordering."""
    check_option("rule", rule, RULES)
    check_option("criterion", criterion, (None, *CRITERIA))
    n_groups = candidates.groups.count
    max_steps = min(n_rows, n_groups) if max_steps is None else max_steps
    prices = check_prices(costs, setups, setup_costs, n_groups, dtype)
    return Problem(
        candidates=candidates,
        prices=_given_always(prices, candidates) if prices.has_setups else prices,
        cost_exponent=check_scalar("cost_exponent", cost_exponent, dtype),
        first_cost=check_scalar("first_cost", first_cost, dtype),
        rule=rule,
        criterion=criterion,
        limit=check_limit("max_steps", max_steps, n_groups, "groups"),
    )
