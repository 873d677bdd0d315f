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
from jaxsel.losses.solvers.descent import Memory, Point
from jaxsel.losses.solvers.newton import solve_curvature

_DEPTH = 5  # of the differences that are mixed; more hardly save a step
_PROGRESS = 0.5  # the most that two steps may leave of the decrement, if they are to go on


class _State(NamedTuple, Generic[Memory]):
    point: Point[Memory]
    following: jax.Array  # the parameters to visit next
    differences: jax.Array  # (2, depth, parameters): dF and dX + dF, the latest first
    decrements: jax.Array  # the sizes of the last three, the latest first


def anderson(
    visit: Callable[[jax.Array], Point[Memory]], start: jax.Array, memory: Memory, tolerance: float
) -> tuple[Point[Memory], jax.Array]:
    """Return the last point, and whether its decrement is within the tolerance, of either sign.

    There is no line search. A run that slows down or leaves the function's domain just ends.
    """

    def turn(state: _State[Memory]) -> _State[Memory]:
        before, now = state.point, visit(state.following)
        change = now.step - before.step
        latest = jnp.stack([change, now.params - before.params + change])
        latest = jnp.where(jnp.isfinite(before.value), latest, 0)  # the first has none before it
        dF, moves = differences = jnp.hstack([latest[:, None], state.differences[:, :-1]])
        gamma = solve_curvature(dF @ dF.T, jnp.ones(_DEPTH, bool), dF @ now.step)
        decrements = jnp.append(jnp.abs(now.decrement), state.decrements[:-1])
        return _State(now, now.params + now.step - gamma @ moves, differences, decrements)

    def goes_on(state: _State[Memory]) -> jax.Array:
        latest, _, earliest = state.decrements
        return (latest > tolerance) & (latest <= _PROGRESS * earliest)

    unknown = jnp.full(3, jnp.inf, start.dtype)
    nowhere = Point(start, unknown[0], step=0 * start, decrement=unknown[0], memory=memory)
    differences = jnp.zeros((2, _DEPTH, len(start)), start.dtype)
    last = loop_while(goes_on, turn, _State(nowhere, start, differences, unknown)).point
    return last, jnp.abs(last.decrement) <= tolerance
