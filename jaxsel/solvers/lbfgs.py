"""L-BFGS, by optax. This is the only module that relies on the fields of optax's state."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.numerics import safe_divide
from jaxsel._core.types import Scalar
from jaxsel.solvers.descent import Map, Point, Solution, descend

# Gives the value, the gradient, and an estimate of the Hessian's diagonal up to a factor.
Expansion = Callable[[jax.Array], tuple[jax.Array, jax.Array, jax.Array]]
State: TypeAlias = Any  # optax's ScaleByLBFGSState

_MOST_TRIALS = 3000
PAIRS = 128  # with 16, nearly separable classes do not converge


def no_pairs(start: jax.Array, count: int = PAIRS) -> jax.Array:
    """Return the (2, count, parameters) pairs of a solver that has made no step."""
    return jnp.zeros((2, count, len(start)), start.dtype)


def lbfgs(
    expansion: Expansion,
    precondition: Map,
    start: jax.Array,
    moving: jax.Array,
    magnitude: Scalar,
    pairs: jax.Array,
    most_trials: int = _MOST_TRIALS,
) -> Solution:
    """Minimise in coordinates in which the Hessian is nearly the identity.

    ``pairs`` holds earlier steps s and the changes of gradient y along them, oldest first, in
    those coordinates. Handing them from one solution to the next solve halves its iterations.

    It stops once the value is settled to 13 digits, or 7 in float32. The parameters then have about
    half as many.
    """
    origin = jnp.zeros_like(start)

    def change(point: jax.Array) -> jax.Array:
        return jnp.where(moving, precondition(point), 0)

    def visit(point: jax.Array, before: Point[State], _: jax.Array) -> Point[State]:
        level, gradient, diagonal = expansion(start + change(point))
        (gradient,) = jax.linear_transpose(change, origin)(gradient)
        step, memory = direction(before.memory, point, gradient, lax.rsqrt(diagonal))
        step = jnp.where(gradient @ step < 0, step, -gradient / diagonal)
        return Point(point, level, step, decrement=-gradient @ step, memory=memory)

    # The first steps only learn the scale of the curvature, so their promises mean little.
    tolerance, trials = max(epsilon(start), 1e-13), range(3, most_trials)
    memory = state_of(pairs, origin)
    last, converged = descend(visit, origin, memory, magnitude, tolerance=tolerance, trials=trials)
    return last.as_solution(converged).replace(
        params=start + change(last.params), step=change(last.step), pairs=pairs_of(last.memory)
    )


def state_of(pairs: jax.Array, origin: jax.Array) -> State:
    """Return a new optax state that already holds (s, y) pairs, each with ``rho = 1 / s'y``."""
    s, y = pairs[0], pairs[1]
    rho = safe_divide(1, jnp.maximum(jnp.sum(s * y, axis=1), 0))
    empty = _two_loop(len(s)).init(origin)
    return empty._replace(diff_params_memory=s, diff_updates_memory=y, weights_memory=rho)


def pairs_of(state: State) -> jax.Array:
    """Return the (s, y) pairs in optax's ring buffer, rotated by the number of its updates."""
    pairs = jnp.stack([state.diff_params_memory, state.diff_updates_memory])
    return jnp.roll(pairs, -state.count, axis=1)


def direction(
    state: State, point: jax.Array, gradient: jax.Array, unit: jax.Array
) -> tuple[jax.Array, State]:
    """Return the step of the two-loop recursion, started from a multiple of ``diag(unit**2)``."""
    solver = _two_loop(len(state.weights_memory))
    ascent, state = solver.update(gradient * unit, _in_units(state, unit), point / unit)
    step, state = -ascent * unit, _in_units(state, 1 / unit)
    # Rounding can show a curvature below zero, and with it a step that climbs.
    return step, state._replace(weights_memory=jnp.maximum(state.weights_memory, 0))


def _in_units(state: State, unit: jax.Array) -> State:
    """Restate what L-BFGS remembers for parameters that are measured in other units."""
    return state._replace(
        params=state.params / unit,
        updates=state.updates * unit,
        diff_params_memory=state.diff_params_memory / unit[None],
        diff_updates_memory=state.diff_updates_memory * unit[None],
    )


def _two_loop(n_pairs: int) -> Any:
    """Return optax's recursion. Most fits never need it, so they are spared its slow import."""
    import optax

    return optax.scale_by_lbfgs(n_pairs)
