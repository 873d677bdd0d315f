"""When the levels of a category may become candidates.

A step pays for one level, but the search has looked at them all, and the best of many levels beats
any criterion by chance. So a category stays out until the residual shows that it is worth its
width. From then on its levels compete like any other column.
"""

import jax
import jax.numpy as jnp

from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import dependence_tolerance, safe_divide, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._data.views import GramView
from jaxsel.boosting.learner import Basis
from jaxsel.boosting.size import Size
from jaxsel.boosting.start import Start
from jaxsel.selection.categories import Categories, category_penalty

# A level with fewer rows cannot speak for its category alone: one outlier would be enough.
_FEWEST_ROWS = 10
# Times the logarithm of the levels searched. At 2, the best of them would pass as often as a
# single column of noise does.
_SEARCH_PRICE = 4


class Admission(Record):
    """Reads every level's product with the residual off those of the candidates."""

    categories: Categories
    needs: jax.Array  # (candidates, 1 or 2) the category of each column of a candidate, or -1
    holder: jax.Array  # (p,) a candidate that can fit each column's line, or -1
    line: jax.Array  # (p, r) that line, as a combination of the holder's F
    share: jax.Array  # (p,) of the rows in each level
    df: jax.Array
    n: jax.Array  # the effective size
    n_rows: jax.Array
    least_variance: jax.Array  # of one row, when a level is judged alone
    at_start: jax.Array  # the mask of categories that are always in
    centred: bool = static()

    def earned(self, correlation: jax.Array, mse: jax.Array) -> jax.Array:
        """Return the mask of categories that pay, as a whole or by one level, at BIC's price."""
        n, categories, mse = self.n, self.categories, jnp.maximum(mse, dependence_tolerance(mse))
        gain = jnp.square(jnp.sum(self.line * take_padded(correlation, self.holder), axis=1))
        # Levels are disjoint, so the sum of squares between them needs no matrix inverse.
        between = categories.sum(gain * (1 - self.share) if self.centred else gain)
        deviance = -n * jnp.log1p(-jnp.minimum(between / mse, 1))
        as_whole = deviance > category_penalty(self.df, n, jnp.log(self.n_rows))

        gain = jnp.where(self.share * n > _FEWEST_ROWS - 0.01, gain, 0)
        best = jax.ops.segment_max(gain, categories.of_column, len(self.df))
        price = jnp.log(self.n_rows) + _SEARCH_PRICE * jnp.log1p(self.df)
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
        n=size.effective,
        n_rows=size.n,
        # Counts of a rare class have long tails, which the largest Bernoulli variance covers.
        least_variance=safe_divide(0.25 * binary, start.scale**2),
        # Two levels are one numeric column.
        at_start=(df <= 1) | (forced[None] == jnp.arange(len(df))[:, None]).any(axis=1),
        centred=scaling.fit_intercept or basis.fits_constant,
    )
