"""One column's bins, and its counts by class.

A column with W bins has W - 1 non-decreasing edges. Equal edges enclose no bin, which is how
columns with fewer bins share one array. Counts have W + 1 rows: the last is for missing values.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlogy

from jaxsel._data.quantiles import cuts_nearest_quantiles, gaps_between, nearest_gaps
from jaxsel.etana.models.belief import normalise

BINNINGS = ("auto", "quantile", "uniform", "rounded")
# Up to this many bins, comparing a value with every edge is quicker than a search.
FEW_BINS = 64
_TIE = 0.01  # of the log-likelihood: far below any evidence, and above rounding


def bin_edges(values: jax.Array, weights: jax.Array, bins: int, binning: str) -> jax.Array:
    """Return the ``bins - 1`` interior edges of a column."""
    seen = (weights > 0) & jnp.isfinite(values)
    if binning == "quantile":
        edges = cuts_nearest_quantiles(jnp.where(seen, values, jnp.inf), weights * seen, bins)
    else:
        low = jnp.min(jnp.where(seen, values, jnp.inf))
        high = jnp.max(jnp.where(seen, values, -jnp.inf))
        if binning == "rounded":
            low, high = jnp.floor(low), jnp.ceil(high)
        edges = low + jnp.arange(1, bins, dtype=values.dtype) * (high / bins - low / bins)
    return jnp.where(jnp.isfinite(edges), edges, 0)


def edges_by_class(
    values: jax.Array, mass: jax.Array, class_factors: jax.Array, bins: int
) -> jax.Array:
    """Return quantile edges, with some moved to where the classes change within a bin.

    ``mass`` (n, N) holds each row's observations under its class. A move makes the best new cut,
    and takes away the one that matters least. It must raise the log-likelihood of the classes by
    ``1.5 log n + N - 1``, which chance hardly ever does, so small sets keep their quantiles.
    """
    seen = (mass.sum(axis=1) > 0) & jnp.isfinite(values)
    index = jnp.arange(len(values), dtype=jnp.int32)
    values, order = lax.sort((jnp.where(seen, values, jnp.inf), index), num_keys=1, is_stable=False)
    mass = jnp.where(seen[:, None], mass, 0)[order]
    (is_gap, middle), below = gaps_between(values), jnp.cumsum(mass, axis=0)
    nearest = nearest_gaps(is_gap, mass @ class_factors, bins, np.arange(1, bins))
    price = 1.5 * jnp.log(jnp.maximum(below[-1].sum(), 2)) + jnp.sum(below[-1] > 0) - 1

    def ends(places: jax.Array) -> jax.Array:
        return jnp.concatenate([jnp.zeros_like(below[:1]), below[places], below[-1:]])

    def move(state: tuple) -> tuple:
        places, count, _ = state  # a cut's place is that of the last row before it
        own, bounds = bin_of(index - 1, places[None]), ends(places)
        gain = jnp.where(is_gap, cut_gain(bounds[own], below, bounds[own + 1]), 0)
        best = jnp.argmax(gain >= gain.max() - _TIE).astype(jnp.int32)
        more = jnp.sort(jnp.append(places, best))
        bounds = ends(more)
        loss = cut_gain(bounds[:-2], bounds[1:-1], bounds[2:])
        # An edge that repeats the next one encloses no bin, and so goes first.
        loss = jnp.where(more == jnp.append(more[1:], -1), -1, loss)
        spare, pays = jnp.argmax(loss <= loss.min() + _TIE), gain[best] - loss.min().clip(0) > price
        moved = jnp.where(jnp.arange(bins - 1) < spare, more[:-1], more[1:])
        return jnp.where(pays, moved, places), count + 1, pays

    start = jnp.argmax(nearest, axis=1).astype(jnp.int32), jnp.int32(1), jnp.array(True)
    places = lax.while_loop(lambda state: state[2] & (state[1] < bins), move, start)[0]
    return jnp.where(is_gap[places], middle[places], 0)


def cut_gain(low: jax.Array, cut: jax.Array, high: jax.Array) -> jax.Array:
    """Return what a cut adds to a stretch's log-likelihood, from (..., N) cumulative counts."""
    return _log_likelihood(cut - low) + _log_likelihood(high - cut) - _log_likelihood(high - low)


def _log_likelihood(counts: jax.Array) -> jax.Array:
    """Return ``sum_i n_i log(n_i / n)`` of (..., N) counts."""
    counts = counts.clip(min=0)
    return xlogy(counts, normalise(counts).clip(min=jnp.finfo(counts.dtype).tiny)).sum(axis=-1)


def with_levels(edges: jax.Array, n_levels: jax.Array, width: int) -> jax.Array:
    """Widen edges to ``width`` bins, and give a categorical column a bin for each code."""
    slot = jnp.arange(width - 1, dtype=jnp.int32)
    between_codes = jnp.minimum(slot, n_levels - 2).astype(edges.dtype) + 0.5
    return jnp.where(n_levels > 0, between_codes, edges[jnp.minimum(slot, len(edges) - 1)])


def bin_of(values: jax.Array, edges: jax.Array) -> jax.Array:
    """Return the number of edges at or below each value, or W for NaN.

    The edges lie along the last axis; the other axes match those of the values.
    """
    if edges.shape[-1] < FEW_BINS:
        code = jnp.sum(edges <= values[..., None], axis=-1, dtype=jnp.int32)
    else:
        search = functools.partial(jnp.searchsorted, side="right")
        code = jnp.vectorize(search, signature="(w),()->()")(edges, values).astype(jnp.int32)
    return jnp.where(jnp.isnan(values), edges.shape[-1] + 1, code)


def count_bins(values: jax.Array, mass: jax.Array, edges: jax.Array) -> jax.Array:
    """Return the (W + 1, N) mass of each class in each bin."""
    if len(edges) >= FEW_BINS:
        return jax.ops.segment_sum(mass, bin_of(values, edges[None]), len(edges) + 2)
    slots = jnp.arange(len(edges) + 2, dtype=jnp.int32)
    return (bin_of(values, edges[None])[None] == slots[:, None]).astype(mass.dtype) @ mass


def as_one_bin(edges: jax.Array, counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the edges and counts of a category whose levels are all merged."""
    merged = jnp.zeros_like(counts).at[-2].set(counts[:-1].sum(axis=0))
    return jnp.full_like(edges, -1), merged.at[-1].set(counts[-1])


def varies(counts: jax.Array) -> jax.Array:
    """Tell whether (W, N) counts occupy more than one bin."""
    return jnp.sum(counts.sum(axis=1) > 0) > 1
