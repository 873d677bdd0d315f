"""The moments of any union of disjoint blocks of rows, from one pass over them."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.numerics import safe_divide
from jaxsel._data.moments import Moments, divisor_of, moments, scatter_in, two_sum, unit_of


def block_moments(X: jax.Array, y: jax.Array, weights: jax.Array) -> Moments:
    """Return the moments of each block along the first axis, stacked, in one common unit."""
    parts = lax.map(lambda block: moments(*block[:2], weights=block[2]), (X, y, weights))
    means = parts.centre[0]
    unit = jnp.maximum(parts.unit.max(axis=0), unit_of(jnp.ptp(means, axis=0)))
    scatter = jax.vmap(scatter_in, (0, None))(parts, unit)
    return parts.replace(scatter=scatter, unit=jnp.broadcast_to(unit, means.shape))


def pool(parts: Moments, included: jax.Array) -> Moments:
    """Return the moments of the included blocks: the scatter within them plus that between them.

    Adding up what is in, where one could subtract what is out, keeps a column that varies only
    outside them exactly constant.
    """
    weights = jnp.where(included, parts.weight[0], 0)
    unit, (rounded, lost) = parts.unit[0], parts.centre
    total, anchor = weights.sum(), rounded[jnp.argmax(weights)]
    gaps = (rounded - anchor[None]) + lost
    offset = safe_divide(weights @ gaps, total)
    deviations = (gaps - offset[None]) / divisor_of(unit)[None]
    within = jnp.tensordot(included.astype(total.dtype), parts.scatter[0], 1)
    scatter = within + (deviations.T * weights[None]) @ deviations
    return parts.replace(
        weight=(total, jnp.zeros_like(total)),
        centre=two_sum(anchor, offset),
        scatter=(scatter, jnp.zeros_like(scatter)),
        unit=unit,
        n_rows=jnp.sum(jnp.where(included, parts.n_rows, 0), dtype=jnp.int32),
        tally=jax.tree.map(lambda counts: jnp.where(included, counts, 0).sum(), parts.tally),
        concentration=parts.concentration @ jnp.square(safe_divide(weights, total)),
        n_chunks=jnp.sum(included, dtype=jnp.int32),
        status=parts.status.max(),
    )
