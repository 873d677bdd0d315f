"""Beliefs that instances drawn from the model pass through."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel.etana.plan import Plan, normalise


def scramble(index: jax.Array) -> jax.Array:
    """Hash 32-bit integers, with the multipliers of MurmurHash3's finaliser."""
    bits = index.astype(jnp.uint32) + jnp.uint32(1)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def jitter(index: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Return a fixed, patternless number in (0, 1) for each index, the same in every dtype."""
    return ((scramble(index) >> 10).astype(dtype) + 0.5) / 2**22


def simulate_beliefs(plan: Plan, n_paths: int, offset: jax.Array | int = 0) -> jax.Array:
    """Return the (K + 1, paths, N) beliefs held on reaching each stage, and the end.

    Path r belongs to class ``r % N``, so that rare classes have as many as common ones. A path that
    is sure to stop starts again from the prior, so that every stage sees undecided beliefs.
    """
    path = jnp.arange(n_paths, dtype=jnp.int32)
    label, prior = path % plan.n_classes, jnp.tile(plan.prior[None], (n_paths, 1))

    def read(belief: jax.Array, stage: jax.Array) -> tuple[jax.Array, jax.Array]:
        outcomes = plan.outcomes(stage)
        draw = jitter(offset + stage * n_paths + path, belief.dtype)
        below = jnp.cumsum(outcomes, axis=0).T[label]
        outcome = jnp.sum(below < draw[:, None] * below[:, -1:], axis=1, dtype=jnp.int32)
        return normalise(restart(plan, stage, belief) * outcomes[outcome]), belief

    return lax.scan(read, prior, jnp.arange(len(plan.columns) + 1, dtype=jnp.int32))[1]


def restart(plan: Plan, stage: jax.Array, belief: jax.Array) -> jax.Array:
    """Replace by the prior the (paths, N) beliefs that are sure to stop at a stage."""
    settled = plan.opens[stage] & (plan.risk(belief) <= plan.least_price)
    return jnp.where(settled[:, None], plan.prior[None], belief)


def scattered_beliefs(plan: Plan, count: int) -> jax.Array:
    """Return (count, N) beliefs from all over the simplex, most of them near its edges."""
    index = jnp.arange(count * plan.n_classes, dtype=jnp.int32).reshape(count, plan.n_classes)
    return normalise(jnp.log(jitter(index, plan.prior.dtype)) ** 2)
