"""Beliefs that instances drawn from the model pass through."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.numerics import hashed_uniform
from jaxsel._models.etana.belief import bayes_update, normalise
from jaxsel._models.etana.plan import Plan


def simulate_beliefs(plan: Plan, n_paths: int, offset: jax.Array | int = 0) -> jax.Array:
    """Return the (K + 1, paths, N) beliefs held on reaching each stage, and the end.

    Path r belongs to class ``r % N``, so that rare classes have as many as common ones. A path that
    is sure to stop starts again from the prior, so that every stage sees undecided beliefs.
    """
    path = jnp.arange(n_paths, dtype=jnp.int32)
    label, prior = path % plan.n_classes, jnp.tile(plan.prior[None], (n_paths, 1))

    def read(belief: jax.Array, stage: jax.Array) -> tuple[jax.Array, jax.Array]:
        outcomes = plan.model.chances(stage)
        draw = hashed_uniform(offset + stage * n_paths + path, belief.dtype)
        below = jnp.cumsum(outcomes, axis=0).T[label]
        outcome = jnp.sum(below < draw[:, None] * below[:, -1:], axis=1, dtype=jnp.int32)
        return normalise(bayes_update(restart(plan, stage, belief), outcomes[outcome])), belief

    return lax.scan(read, prior, jnp.arange(len(plan.columns) + 1, dtype=jnp.int32))[1]


def restart(plan: Plan, stage: jax.Array, belief: jax.Array) -> jax.Array:
    """Replace by the prior the (paths, N) beliefs that are sure to stop at a stage."""
    settled = plan.opens[stage] & (plan.risk(belief) <= plan.least_price)
    return jnp.where(settled[:, None], plan.prior[None], belief)


def scattered_beliefs(plan: Plan, count: int) -> jax.Array:
    """Return (count, N) beliefs from all over the simplex, most of them near its edges."""
    index = jnp.arange(count * plan.n_classes, dtype=jnp.int32).reshape(count, plan.n_classes)
    return normalise(jnp.log(hashed_uniform(index, plan.prior.dtype)) ** 2)
