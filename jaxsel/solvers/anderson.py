"""Anderson's acceleration of an iteration ``x += step(x)`` that converges only linearly.

Of the last few points, it takes the affine mixture whose steps most nearly cancel, and steps on
from there. With the differences dX of those points and dF of their steps f,

    gamma = argmin |f - dF' gamma|,    x_next = x + f - (dX + dF)' gamma.

References
----------
Walker and Ni (2011), "Anderson acceleration for fixed-point iterations", SIAM Journal on
Numerical Analysis 49(4).
"""

from collections.abc import Callable
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp

from jaxsel._core.branching import loop_while
from jaxsel.solvers.descent import Memory, Point
from jaxsel.solvers.newton import solve_curvature

_DEPTH = 5  # of the differences that are mixed; more hardly save a step
_PROGRESS = 0.5  # the most that two steps may leave of the decrement, if they are to go on


class _State(NamedTuple, Generic[Memory]):
    point: Point[Memory]
    following: jax.Array  # the parameters to visit next
    # The rest hold the latest first.
    dX: jax.Array
    dF: jax.Array
    decrements: jax.Array  # the sizes of the last three


def anderson(
    visit: Callable[[jax.Array], Point[Memory]], start: jax.Array, memory: Memory, tolerance: float
) -> tuple[Point[Memory], jax.Array]:
    """Return the last point, and whether its decrement is within the tolerance, of either sign.

    There is no line search. A run that slows down or leaves the function's domain just ends.
    The given ``memory`` only shows the shape of the one that each visit returns.
    """

    def turn(state: _State[Memory]) -> _State[Memory]:
        before, now = state.point, visit(state.following)
        is_first = jnp.isinf(before.value)
        dX = _pushed(jnp.where(is_first, 0, now.params - before.params), state.dX)
        dF = _pushed(jnp.where(is_first, 0, now.step - before.step), state.dF)
        gamma = solve_curvature(dF @ dF.T, jnp.ones(_DEPTH, bool), dF @ now.step)
        size = jnp.where(jnp.isinf(now.decrement), jnp.nan, jnp.abs(now.decrement))  # NaN ends it
        following = now.params + now.step - gamma @ (dX + dF)
        return _State(now, following, dX, dF, _pushed(size, state.decrements))

    def goes_on(state: _State[Memory]) -> jax.Array:
        latest, _, earliest = state.decrements
        return (latest > tolerance) & (latest <= _PROGRESS * earliest)

    unknown = jnp.full(3, jnp.inf, start.dtype)
    nowhere = Point(start, unknown[0], step=0 * start, decrement=unknown[0], memory=memory)
    zeros = jnp.zeros((_DEPTH, len(start)), start.dtype)
    last = loop_while(goes_on, turn, _State(nowhere, start, zeros, zeros, unknown)).point
    return last, jnp.abs(last.decrement) <= tolerance


def _pushed(latest: jax.Array, earlier: jax.Array) -> jax.Array:
    return jnp.concatenate([latest[None], earlier[:-1]])
