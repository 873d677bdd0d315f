"""A column's slots, and how alike any two of them are.

A numeric column has a slot for each bin. A category has one for each of its commonest levels, and
the last takes all others. But if it has too many, and they tell the classes apart, those with like
shares of the classes go together. Two more slots follow: one for gaps that tell the classes apart,
and the very last for a missing value that is no evidence.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.numerics import coarsen, safe_divide
from jaxsel._models.etana.belief import normalise
from jaxsel.etana.ranking import association

MOST_SLOTS = 64


def slots_of_bins(counts: jax.Array, is_category: jax.Array, gaps_tell: jax.Array) -> jax.Array:
    """Return the slot of each bin and of a gap, from a column's (W + 1, N) counts."""
    by_bin = counts[:-1].sum(axis=1)
    n_slots = min(len(by_bin), MOST_SLOTS)
    by_size = jnp.argsort(jnp.argsort(-coarsen(by_bin), stable=True))
    of_bin = jnp.where(is_category, by_size, jnp.arange(len(by_bin))).clip(max=n_slots - 1)
    if len(by_bin) > MOST_SLOTS:
        is_grouped, shrunk = _shrunk(counts[:-1])
        lift = normalise(safe_divide(shrunk, shrunk.sum(axis=0, keepdims=True)))
        order = jnp.argsort(
            coarsen(lift.argmax(axis=1).astype(lift.dtype) + lift.max(axis=1)), stable=True
        )
        shares = normalise(by_bin)[order]
        groups = ((jnp.cumsum(shares) - shares / 2) * n_slots).astype(of_bin.dtype)
        of_bin = jnp.where(is_grouped, of_bin.at[order].set(groups.clip(max=n_slots - 1)), of_bin)
    return jnp.append(of_bin, jnp.where(gaps_tell, n_slots, n_slots + 1)).astype(jnp.int32)


def counts_by_slot(counts: jax.Array, of_bin: jax.Array) -> jax.Array:
    """Turn (W + 1, N) counts into (S, N). Levels that are grouped are not taken at face value."""
    if len(counts) - 1 > MOST_SLOTS:
        is_grouped, shrunk = _shrunk(counts[:-1])
        counts = counts.at[:-1].set(jnp.where(is_grouped, shrunk, counts[:-1]))
    return jax.ops.segment_sum(counts, of_bin, min(len(counts) - 1, MOST_SLOTS) + 2)


def _shrunk(counts: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Tell whether levels are too many and clearly differ, and shrink each toward all of them.

    Chance alone would give a deviance of its degrees of freedom, and that share is taken off.
    """
    deviance, df, n = association(jnp.pad(counts, ((0, 1), (0, 0))))
    by_level = counts.sum(axis=1, keepdims=True)
    added = n / (df + 1) * safe_divide(df, (deviance - df).clip(min=1))
    shares = normalise(counts + added * normalise(counts.sum(axis=0))[None])
    return (df >= MOST_SLOTS) & (deviance > df + 4 * jnp.sqrt(2 * df)), by_level * shares


def normal_scores(shares: jax.Array) -> jax.Array:
    """Return the normal score of each slot's middle rank; 0 for the two kinds of gap."""
    shares = normalise(shares[:-2])
    return jnp.pad(_probit(jnp.cumsum(shares) - shares / 2), (0, 2))


def kernel(
    shares: jax.Array, is_category: jax.Array, bandwidth: jax.Array | float, floor: float
) -> jax.Array:
    """Return the (S, S) chance that a row of one slot (column) is counted in another (row).

    A number's normal score gets normal noise with a deviation of h, the bandwidth. One of L levels
    stays with the chance ``1 / (1 + h^2 (L - 1))``, and a gap that tells always does. The ``floor``
    is the part of every row that is spread as the ``shares`` are, so that one odd value rules no
    cell out. All of it is spread if its value is missing, or h is infinite.
    """
    seen, is_flat = normalise(shares[:-2]), jnp.isinf(bandwidth)
    h = jnp.where(is_flat, 1, bandwidth).astype(shares.dtype)
    ends, z = _probit(jnp.pad(jnp.cumsum(seen), (1, 0))), normal_scores(shares)[:-2]
    below = lax.erf((ends[:, None] - z[None]) / (h * math.sqrt(2)))
    near = jnp.diff(below, axis=0).clip(min=0) * (seen > 0)[:, None]

    stays = 1 / (1 + h**2 * (safe_divide(1, seen @ seen) - 1).clip(min=0))
    alike = stays * jnp.eye(len(seen), dtype=seen.dtype) + (1 - stays) * seen[:, None]
    moved = jnp.pad(jnp.where(is_category, alike, normalise(near.T).T), (0, 2)).at[-2, -2].set(1)
    spread = jnp.where(is_flat | (jnp.arange(len(shares)) == len(shares) - 1), 1, floor)[None]
    return (1 - spread) * moved + spread * shares[:, None]


def _probit(ranks: jax.Array) -> jax.Array:
    return math.sqrt(2) * lax.erf_inv(2 * ranks.clip(1e-5, 1 - 1e-5) - 1)  # ndtri compiles slowly
