"""Removing a group of weights from the minimum of a quadratic, and refitting the others.

With C the inverse Hessian and b the weights of group g, the best move is ``-C[:, g] inv(C_gg) b``,
and the quadratic rises by ``b' inv(C_gg) b / 2``.

References
----------
Hassibi and Stork (1993), "Second order derivatives for network pruning: Optimal Brain Surgeon".
"""

import jax
import jax.numpy as jnp

from jaxsel._core.lapack import cho_solve, cholesky
from jaxsel._core.numerics import diagonal, safe_divide


def compensations(
    inverse: jax.Array, weights: jax.Array, members: jax.Array, singly: bool
) -> jax.Array:
    """Return ``inv(C_gg) b`` for all groups at once, in the (k, t) shape of the weights.

    ``members`` is the (s, k) mask of each group's columns; ``singly`` promises at most one each.
    """
    if singly:
        return safe_divide(weights, diagonal(inverse)[:, None])
    group, has_group = jnp.argmax(members, axis=0), members.any(axis=0) & (diagonal(inverse) > 0)
    together = (group[:, None] == group[None]) & has_group[:, None] & has_group[None]
    lower = cholesky(jnp.where(together, inverse, jnp.eye(len(inverse), dtype=inverse.dtype)))
    return cho_solve(lower, weights)


def rises_after_refit(
    inverse: jax.Array, weights: jax.Array, members: jax.Array, singly: bool
) -> jax.Array:
    """Return ``b' inv(C_gg) b / 2`` for each group; infinity where rounding hides it."""
    products = (weights * compensations(inverse, weights, members, singly)).sum(axis=1)
    rises = jnp.where(members, products[None], 0).sum(axis=1) / 2
    return jnp.where(jnp.isnan(rises), jnp.inf, rises)
