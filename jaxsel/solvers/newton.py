"""Newton's method, and the derivative of a minimiser by the implicit function theorem."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.lapack import cho_solve, cholesky, solve_triangular
from jaxsel._core.numerics import dependence_tolerance, diagonal, safe_divide
from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import Scalar
from jaxsel.solvers.descent import Map, Point, Solution, descend

_MOST_NEWTON_TRIALS = 1000
_SHORT_STEP = 1e-3  # a decrement, as a share of the objective's size
_MOST_REUSES = 4
_LEVEL_SHARE = 0.01  # of the objective's size: slope times distance from zero, at a damped minimum


class _Memory(NamedTuple):
    """What one Newton step hands to the next."""

    scale: jax.Array  # with `lower`, a factor of the Hessian
    lower: jax.Array
    age: jax.Array  # how many steps have reused that factor
    damping: jax.Array


_Point = Point[_Memory]


def _factor(hessian: jax.Array, moving: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return s and L with ``diag(s) H diag(s) = L L'``, or with L = I if that fails."""
    curved = moving & (diagonal(hessian) > 0)
    scale = lax.rsqrt(jnp.where(curved, diagonal(hessian), 1))
    unit = jnp.where(curved[:, None] & curved[None], scale[:, None] * hessian * scale[None], 0)
    damping = jnp.where(curved, dependence_tolerance(unit), 1).astype(unit.dtype)
    lower = cholesky((unit + jnp.diag(damping)).T)  # LAPACK's order, which so needs no copy
    lower = jnp.where(jnp.isfinite(lower[-1, -1]), lower, jnp.eye(len(unit), dtype=unit.dtype))
    return jnp.where(moving, scale, 0), lower


def solve_curvature(hessian: jax.Array, moving: jax.Array, vector: jax.Array) -> jax.Array:
    """Solve ``H x = vector`` on the moving coordinates."""
    scale, lower = _factor(hessian, moving)
    return scale * cho_solve(lower, scale * vector)


def inverse_root(hessian: jax.Array, moving: jax.Array) -> jax.Array:
    """Return P with ``P P' = inv(H)`` on the moving coordinates."""
    scale, lower = _factor(hessian, moving)
    return solve_triangular(lower, jnp.diag(scale), lower=True).T


def _damping(
    before: _Point, params: jax.Array, value: jax.Array, gradient: jax.Array, flat: jax.Array
) -> jax.Array:
    """Return Levenberg's multiple of the identity to add to H. It is 0 unless H has failed.

    Far out on a robust loss, too few rows are curved for H to set a step's length. The first
    damped step is Polyak's, which would take the value to zero, and so suits any scale. After that
    the damping rises as far as the line search had to cut the last step, and falls if it did not.
    """
    last, moved = before.memory.damping, jnp.linalg.norm(params - before.params)
    share = safe_divide(moved, jnp.linalg.norm(before.step))
    failed = flat | ((share > 0) & (share < epsilon(params) ** 0.5))
    first = jnp.where(failed, safe_divide(gradient @ gradient, jnp.abs(value)), 0)
    later = last / jnp.where(share > 0.9, 3, share.clip(min=0.01))
    return jnp.where(last > 0, later, first)


def newton(
    value: Map,
    hessian: Map,
    start: jax.Array,
    moving: jax.Array,
    magnitude: Scalar,
    *,
    value_and_gradient: Callable[[jax.Array], tuple[jax.Array, jax.Array]] | None = None,
) -> Solution:
    """Minimise over the moving coordinates by Newton steps, ``d = -inv(H) g``.

    The Hessian is most of the cost, and a few short steps hardly change it, so they share one.
    """
    first_order = value_and_gradient or jax.value_and_grad(value)
    may_reuse = block_sizes().branches

    def visit(params: jax.Array, before: _Point, size: jax.Array) -> _Point:
        level, gradient = first_order(params)
        gradient, old = jnp.where(moving, gradient, 0), before.memory

        def renewed() -> _Memory:
            H = hessian(params)
            flat = moving & (diagonal(H) == 0) & (jnp.square(gradient) > tolerance * size)
            extra = _damping(before, params, level, gradient, flat.any())
            factor = _factor(H + extra * jnp.eye(len(H), dtype=H.dtype), moving)
            return _Memory(*factor, jnp.int32(0), extra)

        is_stale = (old.age >= _MOST_REUSES) | (before.decrement > _SHORT_STEP * size)
        if may_reuse:
            new = lax.cond(
                is_stale | (old.damping > 0), renewed, lambda: old._replace(age=old.age + 1)
            )
        else:
            new = renewed()
        step = -new.scale * cho_solve(new.lower, new.scale * gradient)
        memory = new if may_reuse else old._replace(damping=new.damping)
        return Point(params, level, step, decrement=-gradient @ step, memory=memory)

    kept, zero = start if may_reuse else start[:0], jnp.zeros((), start.dtype)
    memory = _Memory(kept, jnp.diag(kept), jnp.int32(_MOST_REUSES), zero)
    tolerance, trials = epsilon(start) ** (4 / 5), range(_MOST_NEWTON_TRIALS)
    last, converged = descend(visit, start, memory, magnitude, tolerance=tolerance, trials=trials)
    # Damping shortens steps at the edge of the function's domain too, where a slope is left.
    slope_left = jnp.abs(last.memory.damping * last.step) @ jnp.abs(last.params)
    converged &= slope_left <= _LEVEL_SHARE * jnp.fmax(magnitude, jnp.abs(last.value))
    return last.as_solution(converged).with_last_step()


def implicit(
    value: Map,
    solve: Callable[[Map, jax.Array], jax.Array],
    minimiser: jax.Array,
    moving: jax.Array,
) -> jax.Array:
    """Return a known minimiser, with the derivative that keeps its gradient at zero.

    ``solve(product, vector)`` inverts the Hessian, given a function that multiplies by it.
    """

    def optimality(params: jax.Array) -> jax.Array:
        return jnp.where(moving, jax.grad(value)(jnp.where(moving, params, 0)), params)

    def solve_symmetric(product: Map, vector: jax.Array) -> jax.Array:
        return lax.custom_linear_solve(product, vector, solve, symmetric=True)

    return lax.custom_root(optimality, minimiser, lambda _, known: known, solve_symmetric)
