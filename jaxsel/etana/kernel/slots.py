"""One column of the kernel model: its slots, and how alike any two of them are.

A numeric column has a slot for each bin. A category has one for each of its commonest levels, and
the last takes all others. One more slot holds the gaps, if they tell the classes apart. With B
slots in all, the code B is a missing value that is no evidence.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.special import ndtri

from jaxsel._core.numerics import coarsen
from jaxsel._data.quantiles import gaps_between, nearest_gaps
from jaxsel._models.etana.belief import bin_of, normalise
from jaxsel._models.etana.kernel import Slots
from jaxsel.etana.bins import cut_gain, sort_column, with_levels

BINS, MOST_SLOTS = 16, 64
BANDWIDTHS = (0.1, 0.25, 0.5, 1.0, 2.0)
_FLOOR = 0.001  # of the kernel, so that one odd value rules no training row out
_SHARP_EDGES = 3
# Bins are narrower in the tails, where rare classes tend to lie.
_QUANTILES = (1 - np.cos(np.pi * np.arange(1, BINS) / BINS)) / 2


def learn_slots(
    values: jax.Array, mass: jax.Array, n_levels: jax.Array, gaps_tell: jax.Array, width: int
) -> tuple[Slots, jax.Array]:
    """Return a column's slots, and its (bandwidths, B + 1, B + 1) `log_kernel`.

    ``mass`` (n, N) holds each row's weight under its class. ``n_levels`` is 0 for a numeric column.
    """
    edges, n_slots = with_levels(_edges(values, mass), n_levels, width), min(width, MOST_SLOTS)
    by_bin = jax.ops.segment_sum(mass.sum(axis=1), bin_of(values, edges[None]), width)
    by_size = jnp.argsort(jnp.argsort(-coarsen(by_bin), stable=True)).clip(max=n_slots - 1)
    of_bin = jnp.where(n_levels > 0, by_size, jnp.arange(width).clip(max=BINS - 1))
    shares = normalise(jax.ops.segment_sum(by_bin, of_bin, n_slots))
    of_gap = jnp.where(gaps_tell, n_slots, n_slots + 1)
    slots = Slots(edges=edges, of_bin=jnp.append(of_bin, of_gap).astype(jnp.int32))
    bandwidths = jnp.array(BANDWIDTHS, values.dtype)
    return slots, jax.vmap(log_kernel, (None, None, 0))(shares, n_levels > 0, bandwidths)


def log_kernel(shares: jax.Array, is_category: jax.Array, bandwidth: jax.Array) -> jax.Array:
    """Return ``log(exp(-d^2 / (2 h^2)) + 0.001)`` for a value read (row) and a stored one (column).

    The distance d is that between the normal scores of the slots' middle ranks, or 1 between two
    levels of a category. A gap that tells is near only to other gaps. Any other missing value is no
    evidence when it is read, and as near as the average value when it is stored.
    """
    z = ndtri((jnp.cumsum(shares) - shares / 2).clip(1e-6, 1 - 1e-6))
    distance = jnp.where(is_category, 1 - jnp.eye(len(z), dtype=z.dtype), z[:, None] - z[None])
    kernel = jnp.pad(jnp.exp(-jnp.square(distance / bandwidth) / 2), (0, 1)).at[-1, -1].set(1)
    kernel += _FLOOR
    kernel = jnp.column_stack([kernel, (kernel[:, :-1] @ shares).clip(min=_FLOOR)])
    return jnp.pad(jnp.log(kernel), ((0, 1), (0, 0)))


def _edges(values: jax.Array, mass: jax.Array) -> jax.Array:
    """Cut a column at fixed quantiles, and move the nearest cuts to where the classes change."""
    values, mass = sort_column(values, mass)
    is_gap, middle = gaps_between(values)
    places = jnp.argmax(nearest_gaps(is_gap, mass.sum(axis=1), BINS, _QUANTILES * BINS), axis=1)
    below = jnp.cumsum(mass, axis=0)
    rank, index = below.sum(axis=1), jnp.arange(len(values))[:, None]
    # BIC's price for a cut: its place, which counts twice, and one more set of class shares.
    price = (mass.shape[1] + 1) / 2 * jnp.log(jnp.maximum(rank[-1], 2))

    def split(state: tuple, _: None) -> tuple[tuple, None]:
        places, moved, low, high = state  # the ends of each row's stretch, as cumulative masses
        gain = coarsen(jnp.where(is_gap, cut_gain(low, below, high), 0))
        best = jnp.argmax(gain)
        nearest = jnp.argmin(jnp.where(moved, jnp.inf, coarsen(abs(rank[places] - rank[best]))))
        moves = (jnp.arange(BINS - 1) == nearest) & (gain[best] > price)
        low = jnp.where(index > best, jnp.maximum(low, below[best][None]), low)
        high = jnp.where(index <= best, jnp.minimum(high, below[best][None]), high)
        return (jnp.where(moves, best, places), moved | moves, low, high), None

    ends = jnp.zeros_like(below), jnp.broadcast_to(below[-1:], below.shape)
    places = lax.scan(split, (places, jnp.zeros(BINS - 1, bool), *ends), length=_SHARP_EDGES)[0][0]
    return jnp.sort(jnp.where(is_gap[places], middle[places], 0))
