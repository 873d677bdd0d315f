"""One column's bins, its counts by class, and the likelihoods that those give.

A column with W bins has W - 1 non-decreasing edges. Equal edges enclose no bin, which is how
columns with fewer bins share one array. Counts have W + 1 rows: the last is for missing values.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import xlogy

from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import safe_divide
from jaxsel._data.quantiles import cuts_nearest_quantiles, gaps_between, nearest_gaps
from jaxsel._models.etana.belief import FEW_BINS, bin_of, normalise
from jaxsel._models.etana.naive_bayes import NaiveBayes

BINNINGS = ("auto", "quantile", "uniform", "rounded")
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
    values: jax.Array, mass: jax.Array, class_factors: jax.Array, at: np.ndarray
) -> jax.Array:
    """Return edges at the quantiles ``at / bins``, some moved to where the classes change.

    ``mass`` (n, N) holds each row's observations under its class. A move makes the best new cut,
    and takes away the one that matters least. It must raise the log-likelihood of the classes by
    ``1.5 log n + N - 1``, which chance hardly ever does, so small sets keep their quantiles.
    """
    (values, mass), bins = _sort_column(values, mass), len(at) + 1
    index = jnp.arange(len(values), dtype=jnp.int32)
    (is_gap, middle), below = gaps_between(values), jnp.cumsum(mass, axis=0)
    nearest = nearest_gaps(is_gap, mass @ class_factors, bins, at)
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


def _sort_column(values: jax.Array, mass: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Sort values with their (n, N) mass. Gaps and weightless rows come last, and have no mass."""
    seen = (mass.sum(axis=1) > 0) & jnp.isfinite(values)
    index = jnp.arange(len(values), dtype=jnp.int32)
    values, order = lax.sort((jnp.where(seen, values, jnp.inf), index), num_keys=1, is_stable=False)
    return values, jnp.where(seen[:, None], mass, 0)[order]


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


@compiled("own_rows")  # so that its several uses in a fit share one trace
def likelihoods(counts: jax.Array, edges: jax.Array, *, own_rows: int = 0) -> jax.Array:
    """Return the (W, N) ``P(v | i) = (count[v, i] + 1) / (count[:, i].sum() + V)``, for V bins.

    With ``own_rows=1`` each entry is the one that a training row of that bin and class would have
    had, had it been left out.
    """
    counts = counts[:-1]
    exists = jnp.pad(edges[:-1] < edges[1:], 1, constant_values=True).astype(counts.dtype)
    own = jnp.minimum(counts, own_rows)
    smoothed = (counts - own + exists[:, None]) / (counts.sum(axis=0)[None] - own + exists.sum())
    # Smoothing classes of unequal size would make a constant column look informative.
    return jnp.where(varies(counts), smoothed, (exists / exists.sum())[:, None])


def naive_bayes_of(
    edges: jax.Array, counts: jax.Array, prior: jax.Array, tells: jax.Array
) -> NaiveBayes:
    """Estimate the model from the counts of each stage, and whether its gaps are evidence."""
    return NaiveBayes(
        edges=edges,
        likelihood=jax.vmap(likelihoods)(counts, edges),
        missing=jax.vmap(missing_share)(counts),
        prior=prior,
        missing_by_class=jax.vmap(gap_chances)(counts, tells),
    )


def missing_share(counts: jax.Array) -> jax.Array:
    """Return the share of rows in which the column is missing."""
    return safe_divide(counts[-1].sum(), counts.sum())


def gap_chances(counts: jax.Array, tells: jax.Array) -> jax.Array:
    """Return the (N,) chance of a gap in each class, which is the same in all unless gaps tell.

    Smoothing adds two rows, as add-one would, but at the overall share: a rare class must not seem
    to have many gaps because it has few rows.
    """
    share = missing_share(counts)
    return jnp.where(tells, (counts[-1] + 2 * share) / (counts.sum(axis=0) + 2), share)
