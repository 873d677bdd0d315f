"""The line search and convergence test that Newton's method and L-BFGS share."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.branching import loop_while, select
from jaxsel._core.pytree import Record
from jaxsel._core.types import Scalar

Map = Callable[[jax.Array], jax.Array]
Memory = TypeVar("Memory")

_SUFFICIENT_DECREASE = 1e-4


class Solution(Record):
    """Where a solver stopped."""

    params: jax.Array
    value: jax.Array
    step: jax.Array  # the last one proposed
    decrement: jax.Array  # twice the fall that it promises
    converged: jax.Array
    pairs: jax.Array | None = None  # the (s, y) pairs of L-BFGS

    def with_last_step(self) -> Self:
        """Take the last step unchecked if it converged, for then the quadratic model is exact."""
        return self.replace(
            params=jnp.where(self.converged, self.params + self.step, self.params),
            value=jnp.where(self.converged, self.value - self.decrement / 2, self.value),
        )


class Point(NamedTuple, Generic[Memory]):
    """A point, and the step that a quadratic model proposes from it."""

    params: jax.Array
    value: jax.Array
    step: jax.Array
    decrement: jax.Array  # twice the fall that the model promises
    memory: Memory

    def as_solution(self, converged: jax.Array) -> Solution:
        """Stop here."""
        return Solution(
            params=self.params,
            value=self.value,
            step=self.step,
            decrement=self.decrement,
            converged=converged,
        )


# The point, the step length, the objective's size, the trials made, converged, and done.
_Search = tuple[Point[Memory], jax.Array, jax.Array, jax.Array, jax.Array, jax.Array]


def descend(
    visit: Callable[[jax.Array, Point[Memory], jax.Array], Point[Memory]],
    start: jax.Array,
    memory: Memory,
    magnitude: Scalar,
    *,
    tolerance: float,
    trials: range,
) -> tuple[Point[Memory], jax.Array]:
    """Follow proposed steps with backtracking; return the last point and whether it converged.

    A step t d is accepted if ``f(x + t d) <= f(x) + c t g'd`` (Armijo's condition).
    The line search shares the loop, so that the program holds the objective only once.
    A value that is not finite counts as too high.
    """
    eps, zero = epsilon(start), jnp.zeros((), start.dtype)

    def turn(state: _Search[Memory]) -> _Search[Memory]:
        now, length, size, count, _, _ = state
        trial, first = visit(now.params + length * now.step, now, size), count == 0
        promised, finite = length * now.decrement, jnp.isfinite(trial.value + trial.decrement)
        enough = now.value - _SUFFICIENT_DECREASE * promised + 4 * eps * size
        accepted = first | (finite & (trial.value <= enough))
        after = select(accepted, trial, now)
        # Unusable data in one element of a vmap give a size of NaN, which no test could pass.
        size = jnp.fmax(size, jnp.abs(after.value))

        stalled = jnp.where(accepted, trial.value >= now.value, promised <= eps * size)
        settled = count >= trials.start
        converged = settled & (after.decrement <= jnp.where(stalled, eps**0.5, tolerance) * size)
        failed = (settled & stalled) | (first & ~finite) | (count >= trials.stop)
        # Go to the bottom of the parabola through what is known of the line.
        shrink = promised / (2 * (trial.value - now.value + promised))
        length = jnp.where(accepted, 1, length * jnp.where(shrink > 0.1, shrink.clip(max=0.5), 0.1))
        return after, length, size, count + 1, converged, converged | failed

    before = Point(start, value=zero + jnp.inf, step=0 * start, decrement=zero, memory=memory)
    no = jnp.array(False)
    state = before, zero, zero + magnitude, jnp.int32(0), no, no
    last, *_, converged, _ = loop_while(lambda state: ~state[-1], turn, state)
    return last, converged
