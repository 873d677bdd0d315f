"""Cutting a column at its weighted quantiles, between distinct values so that ties share a bin."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.arrays import epsilon


def gaps_between(values: jax.Array, *, equal_goes_right: bool = True) -> tuple[jax.Array, ...]:
    """Tell which sorted values have a larger, finite successor, and return a cut after each.

    It parts even neighbouring floats, which have no middle.
    """
    following = jnp.append(values[1:], jnp.inf)
    is_gap, middle = (values < following) & (following < jnp.inf), values / 2 + following / 2
    if equal_goes_right:
        return is_gap, jnp.where(middle > values, middle, following)
    return is_gap, jnp.where(middle < following, middle, values)


def nearest_gaps(is_gap: jax.Array, weights: jax.Array, n_bins: int, at: np.ndarray) -> jax.Array:
    """Return a mask of the gaps nearest to each of the ``n_bins - 1`` quantiles ``at / n_bins``."""
    # A column with few distinct values counts each of them once, which gives each a bin.
    few = is_gap.sum() < n_bins
    below = jnp.cumsum(jnp.where(few, is_gap.astype(weights.dtype), weights))
    evenly = jnp.arange(1, n_bins, dtype=weights.dtype) * n_bins
    targets = jnp.where(few, evenly, at.astype(weights.dtype) * below[-1])
    distance = jnp.where(is_gap[None], jnp.abs(n_bins * below[None] - targets[:, None]), jnp.inf)
    return is_gap[None] & (distance == distance.min(axis=1, keepdims=True))


def cuts_nearest_quantiles(values: jax.Array, weights: jax.Array, n_bins: int) -> jax.Array:
    """Return ``n_bins - 1`` cuts, each in the gap nearest to its quantile; infinite without a gap.

    A value equal to a cut lies to its right. Rows to ignore hold infinity, and have no weight.
    """
    values, weights = lax.sort((values, weights), num_keys=1, is_stable=False)
    is_gap, middle = gaps_between(values)
    nearest = nearest_gaps(is_gap, weights, n_bins, np.arange(1, n_bins))
    return jnp.min(jnp.where(nearest, middle[None], jnp.inf), axis=1)


def cuts_after_quantiles(
    values: jax.Array, shares: jax.Array, n_bins: int
) -> tuple[jax.Array, jax.Array]:
    """Return ``n_bins - 1`` cuts, each in the gap after its quantile, and a mask of distinct ones.

    A value equal to a cut lies to its left. Shares sum to 1; rows to ignore hold infinity. The work
    is a search for each cut, so this suits hundreds of bins. Spare cuts are the largest float.
    """
    values, shares = lax.sort((values, shares), num_keys=1, is_stable=True)
    is_gap, middle = gaps_between(values, equal_goes_right=False)
    gaps = jnp.cumsum(is_gap, dtype=jnp.int32)
    number = jnp.arange(1, n_bins, dtype=jnp.int32)
    levels = number.astype(values.dtype) / n_bins * (1 - 64 * epsilon(values))
    at_quantile = (gaps - is_gap)[jnp.searchsorted(jnp.cumsum(shares), levels)] + 1
    wanted = jnp.where(gaps[-1] < n_bins, number, jnp.minimum(at_quantile, gaps[-1]))
    exists = (wanted >= 1) & (wanted <= gaps[-1])
    cuts = jnp.where(exists, middle[jnp.searchsorted(gaps, wanted)], jnp.finfo(values.dtype).max)
    return cuts, exists & (jnp.diff(wanted, prepend=0) > 0)
