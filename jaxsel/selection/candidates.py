"""What a search may choose from, and how it chooses: by the evidence first, and then by price."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.branching import when
from jaxsel._core.checks import check_always_and_exclude, check_option
from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import safe_divide, set_padded, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import ArrayLike, DTypeLike, Scalar
from jaxsel._models.bundles import added_up, ranked_bundles
from jaxsel._models.prices import Prices, check_prices
from jaxsel.linalg.groups import Groups, group_layout
from jaxsel.linalg.scores import Blocks, first_best
from jaxsel.selection.bundles import LONGEST_BUNDLE, OverlapsOf, bundled_costs
from jaxsel.selection.categories import AIC_PRICE, Categories, check_categories
from jaxsel.selection.criteria import CRITERIA, Criterion, ridge_shrinkage
from jaxsel.selection.evidence import Evidence
from jaxsel.selection.scores import Scores

_TIE_EPSILONS = 64


class Candidates(Record):
    """Groups of columns to choose from, with their prices and the criterion that judges them.

    A search lists the groups that it has ``chosen`` in order of arrival, padded with -1.
    """

    groups: Groups
    always: jax.Array  # the mask of columns that are in every model
    exclude: jax.Array  # the mask of those that are in none
    max_always: int = static()
    categories: Categories | None = None
    price_list: Prices | None = None
    criterion: str | None = static(default=None)

    # Groups and their columns.

    @property
    def optional(self) -> jax.Array:
        """The mask of columns that come with their group."""
        return ~(self.always | self.exclude)

    @property
    def choosable(self) -> jax.Array:
        """The mask of groups that have such a column."""
        return self.groups.max(self.optional)

    @property
    def are_valid(self) -> jax.Array:
        """Whether the prices are valid, and no column is both always in and excluded."""
        valid = ~(self.always & self.exclude).any()
        return valid if self.price_list is None else valid & self.price_list.are_valid()

    @property
    def always_columns(self) -> jax.Array:
        """The columns that are always in, padded with -1."""
        return jnp.flatnonzero(self.always, size=self.max_always, fill_value=-1).astype(jnp.int32)

    def mask(self, chosen: jax.Array) -> jax.Array:
        """Return the (g,) mask of the chosen groups."""
        return set_padded(jnp.zeros(self.groups.count, bool), chosen, True)

    def capacity(self, n_groups: int) -> int:
        """Return the length of `model_columns` for that many groups."""
        return self.max_always + max(self.groups.most_columns(n_groups), 1)

    def optional_columns(self, chosen: jax.Array) -> jax.Array:
        """Return the columns that come with the chosen groups, with -1 for padding and gaps."""
        columns = self.groups.columns_in(chosen, self.capacity(len(chosen)) - self.max_always)
        return jnp.where(take_padded(self.optional, columns, fill=False), columns, -1)

    def model_columns(self, chosen: jax.Array) -> jax.Array:
        """Return the columns that are always in, and then the chosen groups'."""
        return jnp.concatenate([self.always_columns, self.optional_columns(chosen)])

    def membership(self, chosen: jax.Array, columns: jax.Array) -> jax.Array:
        """Return the mask that tells, for each chosen group, which of the columns came with it."""
        group = take_padded(jnp.where(self.optional, self.groups.of_column, -1), columns, fill=-1)
        return (chosen[:, None] == group[None]) & (chosen[:, None] >= 0)

    # Evidence.

    @property
    def need_evidence(self) -> bool:
        """Whether a criterion or a category's charge needs the `Evidence` of each fit."""
        return self.criterion is not None or self.categories is not None

    @property
    def have_curves(self) -> bool:
        """Whether some of the categories may be spline bases."""
        return self.categories is not None and self.categories.is_curve is not None

    def criterion_at(self, fit: Evidence | None) -> Criterion:
        """Return the criterion at a fitted model. It counts only columns that could be chosen."""
        assert self.criterion is not None and fit is not None
        return Criterion(
            name=self.criterion,
            fit=fit,
            categories=self.categories,
            groups=self.groups,
            counted=fit.varies & self.optional,
        )

    def shrinkage(self, varies: jax.Array, blocks: Blocks, ridge: jax.Array) -> jax.Array:
        """Return the share of a parameter that a ridge leaves each column: `ridge_shrinkage`."""
        return ridge_shrinkage(self.groups, self.categories, varies & self.optional, blocks, ridge)

    def weighed(
        self,
        scores: Scores,
        fit: Evidence | None,
        size: jax.Array | None,
        price: Scalar = AIC_PRICE,
    ) -> Scores:
        """Weigh the scores at a fitted model against its evidence.

        Each category gives up part of its score, at a ``price`` for each degree of freedom. Given
        the model's ``size``, a criterion sets beside each gain what it must reach to be bought.
        """
        if self.criterion is not None and size is not None:
            scores = scores.replace(charges=self.criterion_at(fit).charges(size))
        if self.categories is None or fit is None:
            return scores
        share = self.categories.retained_share(
            self.groups, scores.explained, fit.varies & self.optional, fit.effective_size, price
        )
        return scores.replace(
            score=scores.score * jnp.sqrt(share),
            error=scores.error * jnp.sqrt(share),
            tested=scores.tested * jnp.sqrt(share),
            useful=scores.useful & (share > 0),
            retained=share,
        )

    # Prices.

    def priced(
        self,
        costs: ArrayLike | None,
        setups: ArrayLike | None,
        setup_costs: ArrayLike | None,
        dtype: DTypeLike,
    ) -> Self:
        """Check a kernel's prices. The set-ups of what is always in count as paid."""
        prices = check_prices(costs, setups, setup_costs, self.groups.count, dtype)
        if prices.has_setups:
            prices = _given_columns(prices, self.groups, self.always)
        return self.replace(price_list=prices)

    @property
    def prices(self) -> Prices:
        """The price list, of candidates that are `priced`."""
        assert self.price_list is not None
        return self.price_list

    def marginal_costs(self, chosen: jax.Array) -> jax.Array:
        """Return what each group would add to the bill for those chosen."""
        prices = self.prices
        return jnp.asarray(
            prices.marginal(self.mask(chosen)) if prices.has_setups else prices.costs
        )

    def costs_in_bundles(
        self, chosen: jax.Array, gain: jax.Array, overlaps_of: OverlapsOf
    ) -> jax.Array:
        """Return the `marginal_costs`, lowered where a bundle would share a set-up.

        See `bundled_costs`. The gains may have any unit; a gain of 0 keeps a group out of bundles.
        """
        prices, marginal = self.prices, self.marginal_costs(chosen)
        if not prices.has_setups:
            return marginal

        def in_bundles(_: jax.Array) -> jax.Array:
            return bundled_costs(prices.given(self.mask(chosen)), gain, overlaps_of)

        return when(jnp.any((gain > 0) & (marginal > prices.costs)), in_bundles, marginal)

    def best_buy(
        self, gain: jax.Array, eligible: jax.Array, bought: jax.Array, allowance: Scalar = jnp.inf
    ) -> jax.Array:
        """Return the group of most gain per marginal cost that an allowance pays for; else -1.

        The first of a bundle is judged by the bundle's rate, if that is better. Gains are taken
        to add up.

        References
        ----------
        Khuller, Moss and Naor (1999), "The budgeted maximum coverage problem", the greedy step.
        """
        marginal = jnp.asarray(self.prices.marginal(bought))
        eligible, rate = eligible & (marginal <= allowance), gain / marginal
        if self.prices.has_setups:
            case = bought[None], gain[None], eligible[None]
            (rankings,), (bills,), (rates,) = ranked_bundles(
                self.prices, *case, added_up(gain[None]), LONGEST_BUNDLE
            )
            rate = rate.at[rankings[:, 0]].max(jnp.where(bills <= allowance, rates, 0).max(axis=1))
        return first_best(rate, _TIE_EPSILONS * epsilon(rate) * rate, eligible)


def relative_gains(score: jax.Array, eligible: jax.Array) -> jax.Array:
    """Square the scores of the eligible groups, as shares of the largest so as not to overflow."""
    score = jnp.where(eligible, score, 0)
    return jnp.square(safe_divide(score, score.max()))


@compiled()
def _given_columns(prices: Prices, groups: Groups, columns: jax.Array) -> Prices:
    return prices.given(groups.max(columns))


def check_candidates(
    groups: object,
    always: object,
    exclude: object,
    n_columns: int,
    categories: ArrayLike | Categories | None = None,
    criterion: str | None = None,
) -> Candidates:
    """Check the arguments by which every kernel describes its columns."""
    check_option("criterion", criterion, (None, *CRITERIA))
    forced, barred, max_always = check_always_and_exclude(always, exclude, n_columns)
    layout = group_layout(groups, n_columns)
    return Candidates(
        groups=layout,
        always=forced,
        exclude=barred,
        max_always=max_always,
        categories=check_categories(categories, n_columns, layout),
        criterion=criterion,
    )
