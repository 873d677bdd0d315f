"""Charging a category for the degrees of freedom that it spends.

A category of d + 1 levels explains about d / n of any residual by chance, so uncharged, the widest
one wins. Its gain is therefore weighed as an information criterion would weigh it.

The price of a degree of freedom is AIC's 2, but log n where FoBa is judged by the extended BIC.
That criterion's own charge follows the same formula, `category_penalty`. The basis of a curve pays
as a category does. A group of numeric columns gives up nothing here.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.numerics import safe_divide, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.shapes import require_shape
from jaxsel._core.types import ArrayLike, Scalar
from jaxsel.linalg.groups import Groups

AIC_PRICE = 2.0
# Up to this many degrees of freedom cost the criterion's own price. At BIC's log n for every
# level, no category with a few rows a level could ever be chosen.
NARROW_DF = 8
# A narrow category that does not earn its charge goes to the end of the order, but stays in it.
_LEAST_SHARE = 1e-4


def category_penalty(df: jax.Array, n: jax.Array, price: Scalar) -> jax.Array:
    """Return ``price min(df, 8) + 2 max(df - 8, 0) n / (n - df - 1)``, in units of deviance.

    The second term is the corrected AIC's, which grows without bound as df nears n.

    References
    ----------
    Hurvich and Tsai (1989), "Regression and Time Series Model Selection in Small Samples".
    """
    narrow = jnp.minimum(df, NARROW_DF)
    return price * narrow + AIC_PRICE * (df - narrow) * n / jnp.maximum(n - df - 1, 1)


class Categories(Record):
    """Which columns are the indicators of the levels of c categories, or the bases of curves."""

    of_column: jax.Array  # (p,), with -1 for a numeric column
    first_column: jax.Array  # (c,)
    # (c,), if there are curves. Unlike indicators, a basis does not add up to the constant.
    is_curve: jax.Array | None = None

    def sum(self, values: jax.Array) -> jax.Array:
        """Sum (p,) values within each category."""
        return jax.ops.segment_sum(values, self.of_column, len(self.first_column))

    def df(self, counted: jax.Array, dtype: jnp.dtype) -> jax.Array:
        """Return the levels of each category in a (p,) mask, less one; a curve keeps all."""
        count = self.sum(counted.astype(dtype))
        less_one = jnp.maximum(count - 1, 0)
        return less_one if self.is_curve is None else jnp.where(self.is_curve, count, less_one)

    def retained_share(
        self, groups: Groups, explained: jax.Array, counted: jax.Array, n: jax.Array, price: Scalar
    ) -> jax.Array:
        """Return the share of each group's gain that is left once its categories have paid.

        A group that explains a share s of the residual lowers the deviance by ``-n log(1 - s)``.
        Taking a charge off that leaves ``s - (1 - s) (exp(charge / n) - 1)``. The first degree of
        freedom is free, as a numeric column's is. A wide category that cannot pay keeps nothing.
        """
        df, group = self.df(counted, explained.dtype), groups.of_column[self.first_column]
        excess = jnp.where(df > 1, category_penalty(df, n, price) - price, 0)
        charge = jax.ops.segment_sum(excess, group, groups.count)
        widest = jax.ops.segment_max(df, group, groups.count)
        lost = jnp.maximum(1 - explained, 0) * jnp.expm1(jnp.minimum(charge / n, 30))
        least = jnp.where(widest > NARROW_DF, 0, _LEAST_SHARE).astype(lost.dtype)
        return jnp.maximum(1 - safe_divide(lost, explained), least)

    def rebate(
        self, columns: jax.Array, varies: jax.Array, n: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return what a model's wide categories save on BIC's log n a column, and those columns."""
        category = take_padded(self.of_column, columns, fill=-1)
        held = jax.ops.segment_sum(
            jnp.ones_like(category, n.dtype), category, len(self.first_column)
        )
        # Rounding can let in the last level too, although the others determine it.
        df = jnp.minimum(held, self.df(varies, n.dtype))
        saved = held * jnp.log(n) - category_penalty(df, n, jnp.log(n))
        return saved.sum(), jnp.maximum(df - NARROW_DF, 0).sum()


def check_categories(
    categories: ArrayLike | Categories | None, n_columns: int, groups: Groups | None = None
) -> Categories | None:
    """Return the layout of the categories, or None if there is none."""
    if categories is None or isinstance(categories, Categories):
        return categories
    if is_traced(categories):
        raise TypeError(
            "categories is static: pass a NumPy array, or a tuple as a static argument."
        )
    labels = np.asarray(categories)
    require_shape("categories", labels, (n_columns,), f"a label for each of {n_columns} columns")
    if labels.dtype.kind not in "iu":
        raise ValueError(f"categories must hold {n_columns} integers: -1 for a numeric column.")
    (columns,) = np.nonzero(labels >= 0)
    if not len(columns):
        return None
    _, first, number = np.unique(labels[columns], return_index=True, return_inverse=True)
    if groups is not None and not is_traced(groups):
        group = np.asarray(groups.of_column)[columns]
        for column in columns[group != group[first][number]][:1]:
            raise ValueError(f"the category of column {column} must lie within one of the groups.")
    of_column = np.full(n_columns, -1, np.int32)
    of_column[columns] = number
    first_column = columns[first].astype(np.int32)
    return Categories(
        of_column=jax.device_put(of_column), first_column=jax.device_put(first_column)
    )
