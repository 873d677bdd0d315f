"""Paying for the search among candidates, which the degrees of freedom do not count.

The trace pays for fitting a term but not for finding it, and the best of many useless terms beats
any of the paper's criteria by chance. So ``criterion="auto"`` adds the extended BIC's charge for
the choice [1]_. And under every criterion, the levels of a category stay out until the residual
shows that the category is worth its degrees of freedom; from then on they compete like any column.

References
----------
.. [1] Chen and Chen (2008), "Extended Bayesian information criteria for model selection with large
   model spaces".
"""

import jax
import jax.numpy as jnp

from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import dependence_tolerance, safe_divide, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._data.views import GramView
from jaxsel.boosting.criteria import Size
from jaxsel.boosting.learner import Basis
from jaxsel.boosting.linear import Start
from jaxsel.selection.categories import Categories, category_penalty
from jaxsel.selection.criteria import clear_deviance, discoveries, log_subsets

# A level with fewer rows cannot speak for its category alone: one outlier would be enough.
_FEWEST_ROWS = 10
# A level that is judged alone pays this many times log(levels). At 2, the best of many useless
# levels would pass as often as a single column of noise does.
_SEARCH_PRICE = 4


def choice_charge(searched: jax.Array, count: jax.Array) -> jax.Array:
    """Return ``log C(g, count)``, the deviance charged for choosing among g searched candidates."""
    g = searched.sum().astype(count.dtype)
    return log_subsets(g, jnp.minimum(count, g / 2))  # past half it would fall again


def choice_shares(
    searched: jax.Array, explained: jax.Array, df: jax.Array, n: jax.Array
) -> jax.Array:
    """Return how much of a choice each candidate counts for, given the share that it explains.

    If m of the g candidates are real on their own evidence, to find one of those is a choice
    among only g / m. So many proxies of one signal are kept, and average out their noise.
    """
    g = searched.sum().astype(n.dtype)
    excess = _deviance(explained, n) - clear_deviance(df, g)
    is_real = discoveries(jnp.where(searched, excess, -jnp.inf))
    m = jnp.maximum(is_real.sum().astype(g.dtype), 1)
    return jnp.where(is_real, 1 - jnp.log(m) / jnp.log(g + 1), 1)


def novelty(trace: jax.Array, shrinkage: jax.Array) -> jax.Array:
    """Return ``trace(H A) / trace(H)``, the share of a candidate that the fit has not yet spent.

    A near copy of a term in the model brings a small gain, and counts for as small a choice.
    """
    return jnp.clip(safe_divide(trace, shrinkage.sum(axis=-1)), 0, 1)


def _deviance(explained: jax.Array, n: jax.Array) -> jax.Array:
    """Return the fall in ``n log RSS`` that comes of explaining a share of the RSS."""
    return -n * jnp.log1p(-jnp.minimum(explained, 1))


class Admission(Record):
    """The test of each category, which reads the levels' gains off the candidates' correlations."""

    categories: Categories
    needs: jax.Array  # (candidates, 1 or 2) the category of each column of a candidate, or -1
    holder: jax.Array  # (p,) a candidate that can fit each column's line, or -1
    line: jax.Array  # (p, r) that line, as a combination of the holder's F
    share: jax.Array  # (p,) of the rows in each level
    df: jax.Array
    size: Size
    least_variance: jax.Array  # of one row, when a level is judged alone
    at_start: jax.Array  # the mask of categories that are always in
    centred: bool = static()

    def earned(self, correlation: jax.Array, mse: jax.Array) -> jax.Array:
        """Return the mask of categories that pay, as a whole or by one level, at BIC's price.

        As a whole, the L levels must lower ``n log RSS`` by more than `category_penalty`: ``log n``
        for each of the first 8 degrees of freedom, and the corrected AIC's price for the rest.
        Alone, a level of at least 10 rows must lower the RSS by more than ``log n + 4 log L`` times
        the residual variance.
        """
        n, log_rows, categories = self.size.effective, jnp.log(self.size.n_rows), self.categories
        mse = jnp.maximum(mse, dependence_tolerance(mse))
        gain = jnp.square(jnp.sum(self.line * take_padded(correlation, self.holder), axis=1))
        # Levels are disjoint, so the sum of squares between them needs no matrix inverse.
        between = categories.sum(gain * (1 - self.share) if self.centred else gain)
        as_whole = _deviance(between / mse, n) > category_penalty(self.df, n, log_rows)

        gain = jnp.where(self.share * n > _FEWEST_ROWS - 0.01, gain, 0)
        best = jax.ops.segment_max(gain, categories.of_column, len(self.df))
        price = log_rows + _SEARCH_PRICE * jnp.log1p(self.df)
        return as_whole | (n * best > price * jnp.maximum(mse, self.least_variance))

    def without_levels(self, candidates: jax.Array) -> jax.Array:
        """Take the levels out of a mask of candidates: their test has paid for the search."""
        return candidates & (self.needs < 0).all(axis=1)

    def allows(self, admitted: jax.Array, eligible: jax.Array) -> jax.Array:
        """Return the eligible candidates whose categories have all been admitted."""
        is_open = take_padded(admitted, self.needs, fill=True)
        allowed = eligible & is_open.all(axis=1)
        if self.needs.shape[1] == 1:
            return allowed
        # A lone numeric column can form a pair only with a level.
        return jnp.where(allowed.any(), allowed, eligible & is_open.any(axis=1))


@compiled("binary")
def admission_of(
    categories: Categories, view: GramView, basis: Basis, start: Start, size: Size, binary: bool
) -> Admission:
    """Lay out the tests for one response."""
    scaling, candidates = view.scaling, jnp.arange(len(basis.eligible), dtype=jnp.int32)
    columns = jnp.where(basis.eligible[:, None], basis.describe(candidates)[0].columns, -1)
    holder = jnp.full_like(categories.of_column, -1)
    holder = holder.at[columns].max(candidates[:, None], mode="drop", wrap_negative_indices=False)
    share = scaling.mean if scaling.fit_intercept else safe_divide(1, scaling.inverse_scale) ** 2
    forced = take_padded(categories.of_column, start.lines.columns[:, 0], fill=-1)
    df = categories.df(holder >= 0, share.dtype)
    return Admission(
        categories=categories,
        needs=take_padded(categories.of_column, columns, fill=-1),
        holder=holder,
        line=basis.lines(view, holder),
        share=share,
        df=df,
        size=size,
        # Counts of a rare class have long tails, which the largest Bernoulli variance covers.
        least_variance=safe_divide(0.25 * binary, start.scale**2),
        # Two levels are one numeric column.
        at_start=(df <= 1) | (forced[None] == jnp.arange(len(df))[:, None]).any(axis=1),
        centred=scaling.fit_intercept or basis.fits_constant,
    )
