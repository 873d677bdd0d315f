"""Newton's method without the Hessian: each step is solved roughly, by conjugate gradients.

References
----------
Nocedal and Wright (2006), "Numerical Optimization", algorithm 7.1.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.scipy.sparse.linalg import cg

from jaxsel._core.arrays import epsilon
from jaxsel._core.types import Scalar
from jaxsel.solvers.descent import Map, Point, Solution, descend

# Gives the value, the gradient, the product with the Hessian, and a rough inverse of that.
Expansion = Callable[[jax.Array], tuple[jax.Array, jax.Array, Map, Map]]

_MOST_TRIALS = 200
_MOST_PRODUCTS = 200  # in one step
_MOST_RESIDUAL = 0.1  # the share of the gradient that a step may leave, far from the minimum


def newton_cg(expansion: Expansion, start: jax.Array, magnitude: Scalar) -> Solution:
    """Minimise by steps that are solved the more exactly, the nearer the minimum is."""
    eps = epsilon(start)

    def visit(params: jax.Array, before: Point[None], size: jax.Array) -> Point[None]:
        value, gradient, product, precondition = expansion(params)
        rough = -precondition(gradient)
        residual = jnp.clip(jnp.abs(gradient @ rough) ** 0.25, eps**0.25, _MOST_RESIDUAL)
        # A point that the line search will reject needs no step.
        wanted = jnp.where(value <= before.value + eps**0.5 * size, -gradient, 0)
        step = cg(product, wanted, M=precondition, tol=residual, maxiter=_MOST_PRODUCTS)[0]
        step = jnp.where(gradient @ step < 0, step, rough)
        return Point(params, value, step, decrement=-gradient @ step, memory=None)

    trials = range(_MOST_TRIALS)
    last, converged = descend(visit, start, None, magnitude, tolerance=eps**0.8, trials=trials)
    return last.as_solution(converged).with_last_step()
