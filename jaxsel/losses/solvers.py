"""Minimising a smooth convex function of a few parameters, and differentiating the minimiser."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxsel._core.numerics import dependence_tolerance, epsilon
from jaxsel._core.pytree import Record

Map = Callable[[jax.Array], jax.Array]

_MOST_NEWTON_STEPS = 100
_MOST_LBFGS_STEPS = 2000
_SHORTEST_STEP = 2.0**-60
_SUFFICIENT_DECREASE = 1e-4


class Solution(Record):
    """Where a solver stopped."""

    params: jax.Array
    value: jax.Array
    last_step: jax.Array
    converged: jax.Array
    n_steps: jax.Array


def _before_any_step(params: jax.Array, value: jax.Array) -> Solution:
    return Solution(
        params=params,
        value=value,
        last_step=jnp.zeros_like(params),
        converged=jnp.array(False),
        n_steps=jnp.int32(0),
    )


def _factor(hessian: jax.Array, moving: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return s and L with ``diag(s) H diag(s) = L L'``, or with L = I if that fails."""
    curved = moving & (jnp.diag(hessian) > 0)
    scale = lax.rsqrt(jnp.where(curved, jnp.diag(hessian), 1))
    unit = jnp.where(curved[:, None] & curved[None], scale[:, None] * hessian * scale[None], 0)
    damping = jnp.where(curved, dependence_tolerance(unit), 1).astype(unit.dtype)
    lower = lax.linalg.cholesky(unit + jnp.diag(damping), symmetrize_input=False)
    lower = jnp.where(jnp.isfinite(lower[-1, -1]), lower, jnp.eye(len(unit), dtype=unit.dtype))
    return jnp.where(moving, scale, 0), lower


def solve_curvature(hessian: jax.Array, moving: jax.Array, vector: jax.Array) -> jax.Array:
    """Solve ``H x = vector`` on the moving coordinates."""
    scale, lower = _factor(hessian, moving)
    return scale * cho_solve((lower, True), scale * vector)


def inverse_root(hessian: jax.Array, moving: jax.Array) -> jax.Array:
    """Return P with ``P P' = inv(H)`` on the moving coordinates."""
    scale, lower = _factor(hessian, moving)
    return solve_triangular(lower, jnp.diag(scale), lower=True).T


def newton(
    value: Map, hessian: Map, start: jax.Array, moving: jax.Array, magnitude: Any
) -> Solution:
    """Minimise by Newton steps with backtracking; non-finite values count as too high."""
    eps, first_value = epsilon(start), value(start)

    def step(state: tuple[Solution, jax.Array]) -> tuple[Solution, jax.Array]:
        now = state[0]
        gradient = jnp.where(moving, jax.grad(value)(now.params), 0)
        direction = -solve_curvature(hessian(now.params), moving, gradient)
        decrement = -gradient @ direction
        size = jnp.maximum(jnp.maximum(jnp.abs(first_value), jnp.abs(now.value)), magnitude)

        def accepts(length: jax.Array, trial: jax.Array) -> jax.Array:
            enough = now.value - _SUFFICIENT_DECREASE * length * decrement + 4 * eps * size
            return jnp.isfinite(trial) & (trial <= enough)

        length, trial = lax.while_loop(
            lambda search: ~accepts(*search) & (search[0] > _SHORTEST_STEP),
            lambda search: (search[0] / 2, value(now.params + search[0] / 2 * direction)),
            (jnp.asarray(2, start.dtype), jnp.asarray(jnp.inf, start.dtype)),
        )
        moved = accepts(length, trial)
        stalled = ~moved | (trial >= now.value)
        # Convergence is quadratic, so the step that follows a small decrement reaches rounding.
        converged = decrement <= jnp.where(stalled, eps**0.5, eps ** (2 / 3)) * size
        change = jnp.where(moved, length * direction, 0)
        after = Solution(
            params=now.params + change,
            value=jnp.where(moved, trial, now.value),
            last_step=change,
            converged=converged,
            n_steps=now.n_steps + 1,
        )
        return after, ~converged & ~stalled & (after.n_steps < _MOST_NEWTON_STEPS)

    first = _before_any_step(start, first_value), jnp.isfinite(first_value)
    return lax.while_loop(lambda state: state[1], step, first)[0]


def lbfgs(
    value: Map, precondition: Map, start: jax.Array, moving: jax.Array, magnitude: Any
) -> Solution:
    """Minimise with optax's L-BFGS, in coordinates in which the Hessian is nearly the identity."""
    tolerance = max(4 * epsilon(start), 1e-12)
    solver = optax.lbfgs(memory_size=20)

    def params_at(point: jax.Array) -> jax.Array:
        return start + jnp.where(moving, precondition(point), 0)

    def value_at(point: jax.Array) -> jax.Array:
        result = value(params_at(point))
        return jnp.where(jnp.isfinite(result), result, jnp.inf)

    def step(state: tuple[Any, ...]) -> tuple[Any, ...]:
        now, point, memory, was_flat = state
        before, gradient = optax.value_and_grad_from_state(value_at)(point, state=memory)
        update, memory = solver.update(
            gradient, memory, point, value=before, grad=gradient, value_fn=value_at
        )
        trial = optax.tree.get(memory, "value")
        better = trial <= before
        point = jnp.where(better, point + update, point)
        size = jnp.maximum(jnp.maximum(jnp.abs(first_value), jnp.abs(before)), magnitude)
        flat = ~(before - trial > tolerance * size)
        after = Solution(
            params=params_at(point),
            value=jnp.where(better, trial, before),
            last_step=params_at(point) - now.params,
            converged=flat & (was_flat | ~better),
            n_steps=now.n_steps + 1,
        )
        return after, point, memory, flat

    def unfinished(state: tuple[Any, ...]) -> jax.Array:
        now = state[0]
        return ~now.converged & jnp.isfinite(now.value) & (now.n_steps < _MOST_LBFGS_STEPS)

    origin, first_value = jnp.zeros_like(start), value(start)
    first = _before_any_step(start, first_value), origin, solver.init(origin), jnp.array(False)
    return lax.while_loop(unfinished, step, first)[0]


def implicit(value: Map, hessian: Map | None, minimiser: jax.Array, moving: jax.Array) -> jax.Array:
    """Return a known minimiser, with the derivative that keeps its gradient at zero."""

    def optimality(params: jax.Array) -> jax.Array:
        return jnp.where(moving, jax.grad(value)(jnp.where(moving, params, 0)), params)

    def solve(product: Map, vector: jax.Array) -> jax.Array:
        if hessian is None:
            tolerance = epsilon(vector) ** (2 / 3)
            return jax.scipy.sparse.linalg.cg(product, vector, tol=tolerance)[0]
        matrix = lax.stop_gradient(hessian(minimiser))

        def direct(_: Map, vector: jax.Array) -> jax.Array:
            return jnp.where(moving, solve_curvature(matrix, moving, vector), vector)

        return lax.custom_linear_solve(product, vector, direct, symmetric=True)

    return lax.custom_root(optimality, minimiser, lambda _, known: known, solve)
