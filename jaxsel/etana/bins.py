"""One column's bins, its counts by class, and the likelihoods that they give.

A column with W bins has W - 1 non-decreasing edges. Equal edges enclose no bin, which is how
columns with fewer bins share one array. Counts have W + 1 rows: the last is for missing values.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.numerics import safe_divide

BINNINGS = ("quantile", "uniform", "rounded")


def bin_edges(values: jax.Array, weights: jax.Array, bins: int, binning: str) -> jax.Array:
    """Return the ``bins - 1`` interior edges of a column."""
    seen = (weights > 0) & jnp.isfinite(values)
    if binning == "quantile":
        edges = _quantile_edges(jnp.where(seen, values, jnp.inf), weights * seen, bins)
    else:
        low = jnp.min(jnp.where(seen, values, jnp.inf))
        high = jnp.max(jnp.where(seen, values, -jnp.inf))
        if binning == "rounded":
            low, high = jnp.floor(low), jnp.ceil(high)
        edges = low + jnp.arange(1, bins, dtype=values.dtype) * (high / bins - low / bins)
    return jnp.where(jnp.isfinite(edges), edges, 0)


def _quantile_edges(values: jax.Array, weights: jax.Array, bins: int) -> jax.Array:
    """Move each quantile to the nearest gap between distinct values, so that ties share a bin."""
    values, weights = lax.sort((values, weights), num_keys=1, is_stable=False)
    following = jnp.append(values[1:], jnp.inf)
    is_gap = (values < following) & (following < jnp.inf)

    # A column with few distinct values counts each of them once, which gives each a bin.
    few = is_gap.sum() < bins
    below = jnp.cumsum(jnp.where(few, is_gap.astype(weights.dtype), weights))
    total = jnp.where(few, bins, below[-1])
    targets = jnp.arange(1, bins, dtype=weights.dtype) * total
    distance = jnp.where(is_gap[None], jnp.abs(bins * below[None] - targets[:, None]), jnp.inf)
    nearest = distance == distance.min(axis=1, keepdims=True)

    middle = values / 2 + following / 2
    middle = jnp.where(middle > values, middle, following)  # neighbouring floats have no middle
    return jnp.min(jnp.where(nearest & is_gap[None], middle[None], jnp.inf), axis=1)


def with_levels(edges: jax.Array, n_levels: jax.Array, width: int) -> jax.Array:
    """Widen edges to ``width`` bins, and give a categorical column a bin for each code."""
    slot = jnp.arange(width - 1, dtype=jnp.int32)
    between_codes = jnp.minimum(slot, n_levels - 2).astype(edges.dtype) + 0.5
    return jnp.where(n_levels > 0, between_codes, edges[jnp.minimum(slot, len(edges) - 1)])


def bin_of(values: jax.Array, edges: jax.Array) -> jax.Array:
    """Return the number of edges at or below each value, or W for NaN.

    The edges lie along the last axis; the other axes match those of the values.
    """
    code = jnp.sum(edges <= values[..., None], axis=-1, dtype=jnp.int32)
    return jnp.where(jnp.isnan(values), edges.shape[-1] + 1, code)


def count_bins(values: jax.Array, mass: jax.Array, edges: jax.Array) -> jax.Array:
    """Return the (W + 1, N) mass of each class in each bin."""
    slots = jnp.arange(len(edges) + 2, dtype=jnp.int32)
    return (bin_of(values, edges[None])[None] == slots[:, None]).astype(mass.dtype) @ mass


def likelihoods(counts: jax.Array, edges: jax.Array, *, own_rows: int = 0) -> jax.Array:
    """Return the (W, N) probability of each bin given each class, with add-one smoothing.

    With ``own_rows=1`` each entry is the one that a training row of that bin and class would have
    had, had it been left out.
    """
    counts = counts[:-1]
    exists = jnp.pad(edges[:-1] < edges[1:], 1, constant_values=True).astype(counts.dtype)
    own = jnp.minimum(counts, own_rows)
    smoothed = (counts - own + exists[:, None]) / (counts.sum(axis=0)[None] - own + exists.sum())
    # Smoothing classes of unequal size would make a constant column look informative.
    return jnp.where(varies(counts), smoothed, (exists / exists.sum())[:, None])


def varies(counts: jax.Array) -> jax.Array:
    """Tell whether (W, N) counts occupy more than one bin."""
    return jnp.sum(counts.sum(axis=1) > 0) > 1


def missing_share(counts: jax.Array) -> jax.Array:
    """Return the share of rows in which the column is missing."""
    return safe_divide(counts[-1].sum(), counts.sum())
