"""Minimising with some parameters held to a sign, and the part of a gradient that signs allow.

A sign is +1 or -1, or 0 for a parameter that is free.

References
----------
Lawson and Hanson (1974), "Solving Least Squares Problems", chapter 23, on the active set.
Beck and Teboulle (2009), "A Fast Iterative Shrinkage-Thresholding Algorithm for Linear Inverse
Problems".
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.branching import loop_while
from jaxsel._core.numerics import safe_divide
from jaxsel.solvers.descent import Map, Solution

_SOLVES_A_PARAMETER = 4
_GRADIENT_STEPS = 128


def with_signs(params: jax.Array, signs: jax.Array) -> jax.Array:
    """Return the nearest parameters that have these signs."""
    return jnp.where(signs * params < 0, 0, params)


class _ActiveSet(NamedTuple):
    """Parameters that have their signs, and the mask of those that are not held at zero."""

    solution: Solution
    free: jax.Array
    least: jax.Array  # the value at the last minimiser that had its signs
    n_solves: jax.Array
    is_done: jax.Array


def within_signs(
    solve: Callable[[jax.Array, jax.Array], Solution],
    gradient: Map,
    start: jax.Array,
    moving: jax.Array,
    signs: jax.Array | None,
) -> Solution:
    """Minimise a convex function under signs, by a ``solve(start, moving)`` that knows of none.

    If the free parameters' minimiser breaks a sign, go towards it as far as the signs allow, and
    hold what has reached zero. If it does not, free those whose gradient points the allowed way.
    """
    if signs is None:
        return solve(start, moving)

    def may_move(params: jax.Array) -> jax.Array:
        return moving & ((signs == 0) | (params != 0) | (signs * gradient(params) < 0))

    def turn(state: _ActiveSet) -> _ActiveSet:
        now, found = state.solution.params, solve(state.solution.params, state.free)
        is_wrong = signs * found.params < 0
        room = jnp.where(is_wrong, safe_divide(now, now - found.params), 1)
        is_held, has_signs = is_wrong & (room == room.min()), ~is_wrong.any()
        short = with_signs(now + room.min() * (found.params - now), signs)
        params = jnp.where(has_signs, found.params, jnp.where(is_held, 0, short))
        free = jnp.where(has_signs, may_move(params), state.free & ~is_held)
        # A gradient that is only rounding would free the same parameter for ever.
        is_done = has_signs & ~((free & ~state.free).any() & (found.value < state.least))
        return _ActiveSet(
            solution=found.replace(params=params, converged=found.converged & is_done, pairs=None),
            free=free,
            least=jnp.where(has_signs, found.value, state.least),
            n_solves=state.n_solves + 1,
            is_done=is_done | (state.n_solves > _SOLVES_A_PARAMETER * len(start)),
        )

    start, far, no = with_signs(start, signs), jnp.full((), jnp.inf, start.dtype), jnp.array(False)
    first = Solution(params=start, value=far, step=0 * start, decrement=far, converged=no)
    state = _ActiveSet(first, may_move(start), far, jnp.int32(0), no)
    return loop_while(lambda own: ~own.is_done, turn, state).solution


def allowed_gradient(
    gradient: jax.Array, signs: jax.Array, gram: jax.Array | None = None
) -> jax.Array:
    """Return the part of a (..., s, t) gradient r that weights of (..., s) signs can follow from 0.

    That is ``-G b``, where b minimises ``r'b + b'Gb / 2`` under the signs, for (..., s, s) Gram
    matrices G. So a score that is made for free weights gives it the gain of that b. Without G,
    columns are taken to be orthogonal.
    """
    signs = signs[..., None]
    if gram is None:
        return -with_signs(-gradient, signs)
    rate = safe_divide(1, jnp.abs(gram).sum(axis=-1, keepdims=True))  # too short to overshoot

    def step(k: jax.Array, both: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        b, ahead = both
        new = with_signs(ahead - rate * (gradient + gram @ ahead), signs)
        return new, new + (k / (k + 3)).astype(b.dtype) * (new - b)

    return -gram @ lax.fori_loop(0, _GRADIENT_STEPS, step, (0 * gradient, 0 * gradient))[0]
