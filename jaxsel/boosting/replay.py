"""A run repeated with its picks known, as matrix products that can be differentiated.

With F stacking the picks of a block of steps, their correlations z solve
``(I + rate L) z = F W u``, where L is the part of ``F W F'`` that pairs a step with earlier ones.
The same solve on the identity in place of u gives the traces.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.linalg import solve_triangular

from jaxsel._core.numerics import take_padded
from jaxsel.boosting.learner import Basis, rows_of
from jaxsel.boosting.path import in_blocks
from jaxsel.boosting.start import Start, first_correlations, residual_of
from jaxsel.linalg.views import GramView, LazyGram

_BLOCK_VECTORS = 64


def replay(
    view: GramView, few: Basis, start: Start, active: jax.Array, slots: jax.Array, rate: jax.Array
) -> jax.Array:
    """Return the table of a `History`, given the basis of the active candidates alone."""
    (count, r), n_steps, n = few.shrinkage.shape, len(slots), view.shape[0]
    has_rows = isinstance(view, LazyGram)
    rows_are_fewer = has_rows and n < count * r
    gram_is_dear = has_rows and count * count * r > 2 * _BLOCK_VECTORS * n_steps

    on_rows = rows_are_fewer or gram_is_dear
    state, mean = _first_state(view, few, start, active, on_rows)
    z, curvature = _steps(*_frame(view, few, on_rows), state, slots, rate)
    traces = _traces(view, few, slots, rate, rows_are_fewer)

    # What is left of the constant before each step.
    shrinks = jnp.where(jnp.arange(n_steps) > 0, 1 - rate, 1)
    left = jnp.where(slots >= 0, jnp.cumprod(shrinks), 0) * few.fits_constant
    fall = rate * (2 * jnp.sum(z * z, axis=1) - rate * curvature + (2 - rate) * (mean * left) ** 2)
    return jnp.column_stack([rate * z, rate * mean * left, fall, rate * (traces + left)])


def _weights(view: GramView) -> jax.Array:
    row_weights = rows_of(view).row_weights
    return row_weights / row_weights.sum()


def _frame(view: GramView, few: Basis, on_rows: bool) -> tuple[jax.Array, jax.Array]:
    """Return how each candidate reads its correlations from the state, and writes its fit to it.

    The state is the residual, or else its correlations with all the picked candidates.
    """
    count, r = few.shrinkage.shape
    everyone = jnp.arange(count, dtype=jnp.int32)
    if on_rows:
        F = few.take(everyone)
        return F * _weights(view)[None, None], F
    gram = few.gram_rows(everyone).reshape(count, r, -1)
    return jnp.eye(count * r, dtype=gram.dtype).reshape(gram.shape), gram


def _first_state(
    view: GramView, few: Basis, start: Start, active: jax.Array, on_rows: bool
) -> tuple[jax.Array, jax.Array]:
    if isinstance(view, LazyGram):
        u = residual_of(view, start)
        F = few.take(jnp.arange(len(few.shrinkage), dtype=jnp.int32))
        return u if on_rows else (F @ (u * _weights(view))).ravel(), u @ _weights(view)
    correlation, mean = first_correlations(view, few, start)
    return take_padded(correlation[:, 0], active), mean


def _steps(
    read: jax.Array, write: jax.Array, state: jax.Array, slots: jax.Array, rate: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return each step's correlations z, and the mean square of its fit ``z F``."""
    r = read.shape[1]

    def block(state: jax.Array, slots: jax.Array) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        z, written, own = _solve(read, write, state[:, None], slots, rate)
        z = z[:, 0]
        return state - rate * z @ written, (z.reshape(-1, r), (z * (own @ z)).reshape(-1, r))

    z, squares = lax.scan(block, state, _in_blocks(slots, _BLOCK_VECTORS // r))[1]
    return z.reshape(-1, r)[: len(slots)], squares.sum(axis=2).ravel()[: len(slots)]


# Recomputed on demand, so that a gradient which ignores the degrees of freedom pays nothing.
@functools.partial(jax.checkpoint, static_argnums=4)
def _traces(
    view: GramView, few: Basis, slots: jax.Array, rate: jax.Array, on_rows: bool
) -> jax.Array:
    read, write = _frame(view, few, on_rows)
    _, r, size = read.shape

    def block(operator: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
        V, written, _ = _solve(read, write, operator, slots, rate)
        return operator - rate * written.T @ V, (V * written).reshape(len(slots), -1).sum(axis=1)

    blocks = _in_blocks(slots, max(_BLOCK_VECTORS, size // 4) // r)
    return lax.scan(block, jnp.eye(size, dtype=read.dtype), blocks)[1].ravel()[: len(slots)]


def _solve(
    read: jax.Array, write: jax.Array, state: jax.Array, slots: jax.Array, rate: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return what the steps of a block read, what they write, and each one's own ``F W F'``."""
    _, r, size = read.shape
    read, write = (take_padded(side, slots).reshape(-1, size) for side in (read, write))
    step, gram = jnp.arange(len(read)) // r, read @ write.T
    earlier = jnp.where(step[:, None] > step[None], rate * gram, 0)
    solved = solve_triangular(earlier, read @ state, lower=True, unit_diagonal=True)
    return solved, write, jnp.where(step[:, None] == step[None], gram, 0)


def _in_blocks(slots: jax.Array, length: int) -> jax.Array:
    return in_blocks(slots, max(min(length, len(slots)), 1), -1)
