"""Minimising a smooth convex function of a few parameters, and differentiating the minimiser."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.scipy.linalg import cho_solve, solve_triangular

from jaxsel._core.numerics import dependence_tolerance, epsilon, safe_divide
from jaxsel._core.pytree import Record, select

Map = Callable[[jax.Array], jax.Array]
# Gives the value, the gradient, and an estimate of the Hessian's diagonal up to a factor.
Expansion = Callable[[jax.Array], tuple[jax.Array, jax.Array, jax.Array]]

_MOST_NEWTON_TRIALS = 200
_MOST_LBFGS_TRIALS = 3000
_LBFGS_MEMORY = 128
_SUFFICIENT_DECREASE = 1e-4
_SHORT_STEP = 1e-3  # a decrement, as a share of the objective's size
_MOST_REUSES = 4


class Solution(Record):
    """Where a solver stopped."""

    params: jax.Array
    value: jax.Array
    step: jax.Array  # the last one proposed
    converged: jax.Array
    moves: jax.Array | None = None  # see `lbfgs`


class _Point(Record):
    """A point, and the step that a quadratic model proposes from it."""

    params: jax.Array
    value: jax.Array
    step: jax.Array
    decrement: jax.Array  # twice the fall that the model promises
    memory: Any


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


def _descend(
    visit: Callable[[jax.Array, _Point, jax.Array], _Point],
    start: jax.Array,
    memory: Any,
    magnitude: Any,
    *,
    tolerance: float,
    trials: range,
) -> tuple[_Point, jax.Array]:
    """Follow proposed steps with backtracking; return the last point and whether it converged.

    The line search shares the loop, so that the program holds the objective only once. A value
    that is not finite counts as too high.
    """
    eps, zero = epsilon(start), jnp.zeros((), start.dtype)

    def turn(state: tuple[Any, ...]) -> tuple[Any, ...]:
        now, length, size, count, _, _ = state
        trial, first = visit(now.params + length * now.step, now, size), count == 0
        promised, finite = length * now.decrement, jnp.isfinite(trial.value + trial.decrement)
        enough = now.value - _SUFFICIENT_DECREASE * promised + 4 * eps * size
        accepted = first | (finite & (trial.value <= enough))
        after = select(accepted, trial, now)
        size = jnp.maximum(size, jnp.abs(after.value))

        stalled = jnp.where(accepted, trial.value >= now.value, promised <= eps * size)
        settled = count >= trials.start
        converged = settled & (after.decrement <= jnp.where(stalled, eps**0.5, tolerance) * size)
        failed = (settled & stalled) | (first & ~finite) | (count >= trials.stop)
        # Go to the bottom of the parabola through what is known of the line.
        shrink = promised / (2 * (trial.value - now.value + promised))
        length = jnp.where(accepted, 1, length * jnp.where(shrink > 0.1, shrink.clip(max=0.5), 0.1))
        return after, length, size, count + 1, converged, converged | failed

    before = _Point(
        params=start, value=zero + jnp.inf, step=0 * start, decrement=zero, memory=memory
    )
    no = jnp.array(False)
    state = before, zero, zero + magnitude, jnp.int32(0), no, no
    last, *_, converged, _ = lax.while_loop(lambda state: ~state[-1], turn, state)
    return last, converged


def newton(
    value: Map, hessian: Map, start: jax.Array, moving: jax.Array, magnitude: Any
) -> Solution:
    """Minimise over the moving coordinates by Newton steps."""

    def visit(params: jax.Array, before: _Point, size: jax.Array) -> _Point:
        level, gradient = jax.value_and_grad(value)(params)
        gradient, (factor, age) = jnp.where(moving, gradient, 0), before.memory
        # The Hessian is most of the cost, and a few short steps hardly change it.
        renew = (age >= _MOST_REUSES) | (before.decrement > _SHORT_STEP * size)
        scale, lower = lax.cond(renew, lambda: _factor(hessian(params), moving), lambda: factor)
        step = -scale * cho_solve((lower, True), scale * gradient)
        memory = (scale, lower), jnp.where(renew, 0, age + 1)
        return _Point(
            params=params, value=level, step=step, decrement=-gradient @ step, memory=memory
        )

    memory = (start, jnp.diag(start)), jnp.int32(_MOST_REUSES)
    tolerance, trials = epsilon(start) ** (4 / 5), range(_MOST_NEWTON_TRIALS)
    last, converged = _descend(visit, start, memory, magnitude, tolerance=tolerance, trials=trials)
    # This close to the minimum the quadratic model is exact, so the last step needs no check.
    return Solution(
        params=jnp.where(converged, last.params + last.step, last.params),
        value=jnp.where(converged, last.value - last.decrement / 2, last.value),
        step=last.step,
        converged=converged,
    )


def no_moves(start: jax.Array) -> jax.Array:
    """Return what `lbfgs` remembers before its first step."""
    return jnp.zeros((2, _LBFGS_MEMORY, len(start)), start.dtype)


def lbfgs(
    expansion: Expansion,
    precondition: Map,
    start: jax.Array,
    moving: jax.Array,
    magnitude: Any,
    moves: jax.Array,
) -> Solution:
    """Minimise by optax's L-BFGS, in coordinates in which the Hessian is nearly the identity.

    ``moves`` holds earlier steps and the changes of gradient along them, oldest first, in those
    coordinates. Handing them from one solution to the next solve halves its iterations.
    """
    solver, origin = optax.scale_by_lbfgs(_LBFGS_MEMORY), jnp.zeros_like(start)

    def change(point: jax.Array) -> jax.Array:
        return jnp.where(moving, precondition(point), 0)

    def visit(point: jax.Array, before: _Point, _: jax.Array) -> _Point:
        level, gradient, diagonal = expansion(start + change(point))
        (gradient,) = jax.linear_transpose(change, origin)(gradient)
        unit = lax.rsqrt(diagonal)
        memory = _in_units(before.memory, unit)
        ascent, memory = solver.update(gradient * unit, memory, point / unit)
        step, memory = -ascent * unit, _in_units(memory, 1 / unit)
        # Rounding can show a curvature below zero, and with it a step that climbs.
        memory = memory._replace(weights_memory=jnp.maximum(memory.weights_memory, 0))
        step = jnp.where(gradient @ step < 0, step, -gradient / diagonal)
        return _Point(
            params=point, value=level, step=step, decrement=-gradient @ step, memory=memory
        )

    curvatures = jnp.sum(moves[0] * moves[1], axis=1)
    memory = optax.ScaleByLBFGSState(
        count=jnp.int32(0),
        params=origin,
        updates=origin,
        diff_params_memory=moves[0],
        diff_updates_memory=moves[1],
        weights_memory=safe_divide(1, jnp.maximum(curvatures, 0)),
    )
    # The first steps only learn the scale of the curvature, so their promises mean little.
    tolerance, trials = max(epsilon(start), 1e-13), range(3, _MOST_LBFGS_TRIALS)
    last, converged = _descend(visit, origin, memory, magnitude, tolerance=tolerance, trials=trials)
    moves = jnp.stack([last.memory.diff_params_memory, last.memory.diff_updates_memory])
    return Solution(
        params=start + change(last.params),
        value=last.value,
        step=change(last.step),
        moves=jnp.roll(moves, -last.memory.count, axis=1),
        converged=converged,
    )


def _in_units(memory: Any, unit: jax.Array) -> Any:
    """Restate what L-BFGS remembers for parameters that are measured in other units."""
    return memory._replace(
        params=memory.params / unit,
        updates=memory.updates * unit,
        diff_params_memory=memory.diff_params_memory / unit[None],
        diff_updates_memory=memory.diff_updates_memory * unit[None],
    )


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
