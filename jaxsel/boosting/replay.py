"""The derivative of a run: its steps repeated with the picks known, as matrix products.

With F stacking the picks of a block of steps, their correlations z solve
``(I + rate L) z = F W u``, where L is the part of ``F W F'`` that pairs a step with earlier ones.
The same solve on the identity in place of u gives the traces.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.batching import in_blocks
from jaxsel._core.lapack import solve_triangular
from jaxsel._core.numerics import take_padded
from jaxsel._data.views import GramView, LazyGram
from jaxsel.boosting.learner import Basis, StoredBasis, weights_of
from jaxsel.boosting.linear import Start, first_correlations, residual_of
from jaxsel.boosting.loop import Updates, df_increase

_BLOCK_VECTORS = 32


def replay(
    view: GramView, few: Basis, start: Start, active: jax.Array, slots: jax.Array, rate: jax.Array
) -> Updates:
    """Repeat the steps, given the basis of the active candidates alone.

    The state is the residual if rows are the cheaper, or else its correlations with the basis.
    """
    (count, r), n = few.shrinkage.shape, view.shape[0]
    if isinstance(view, LazyGram):
        u, weights = residual_of(view, start), weights_of(view)
        rows_are_fewer, mean = n < count * r, u @ weights
        on_rows = rows_are_fewer or count * count * r > 4 * _BLOCK_VECTORS * len(slots)
        state = u if on_rows else few.correlate(u[None])[0]
    else:
        correlation, mean = first_correlations(view, few, start)
        state = take_padded(correlation[:, 0], active)
        weights, on_rows, rows_are_fewer = None, False, False
    z, squares = _steps(few, weights if on_rows else None, state, slots, rate)
    traces = _traces(few, weights if rows_are_fewer else None, slots, rate)

    # What is left of the constant before each step.
    shrinks = jnp.where(jnp.arange(len(slots)) > 0, 1 - rate, 1)
    left = jnp.where(slots >= 0, jnp.cumprod(shrinks), 0) * few.fits_constant
    decrease = 2 * jnp.sum(z * z, axis=1) - rate * squares + (2 - rate) * (mean * left) ** 2
    return Updates(
        multiples=rate * z,
        constant=rate * mean * left,
        mse_decrease=rate * decrease,
        df_increase=df_increase(rate, traces, left),
    )


def _fits(few: Basis, weights: jax.Array | None) -> jax.Array:
    """Return every F: on the rows of X if ``weights`` are given, and else as its Gram rows."""
    if weights is not None:
        return few.take_all()
    count, r = few.shrinkage.shape
    if isinstance(few, StoredBasis):
        return few.correlate(few.vectors.reshape(count * r, -1)).reshape(count, r, -1)
    return few.gram_rows(jnp.arange(count, dtype=jnp.int32)).reshape(count, r, -1)


def _steps(
    few: Basis, weights: jax.Array | None, state: jax.Array, slots: jax.Array, rate: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return each step's correlations z, and the mean square of its fit ``z F``."""
    fits = _fits(few, weights)
    r = fits.shape[1]
    blocks = _in_blocks(slots, _BLOCK_VECTORS // r)

    def block(
        state: jax.Array, item: tuple[jax.Array, jax.Array | None]
    ) -> tuple[jax.Array, tuple[jax.Array, ...]]:
        slots, F = item
        F = take_padded(fits, slots) if F is None else F
        z, F, own = _solve(F, weights, state[:, None], slots, rate)
        z = z[:, 0]
        return state - rate * z @ F, (z.reshape(-1, r), (z * (own @ z)).reshape(-1, r))

    # Gathering beforehand makes the backward pass far cheaper, at a copy of F for every step.
    gathered = take_padded(fits, blocks) if r == 1 else None
    z, squares = lax.scan(block, state, (blocks, gathered))[1]
    return z.reshape(-1, r)[: len(slots)], squares.sum(axis=2).ravel()[: len(slots)]


# Recomputed on demand, so that a gradient which ignores the degrees of freedom pays nothing.
@jax.checkpoint
def _traces(few: Basis, weights: jax.Array | None, slots: jax.Array, rate: jax.Array) -> jax.Array:
    fits = _fits(few, weights)
    _, r, size = fits.shape

    def block(operator: jax.Array, slots: jax.Array) -> tuple[jax.Array, jax.Array]:
        V, F, _ = _solve(take_padded(fits, slots), weights, operator, slots, rate)
        return operator - rate * F.T @ V, (V * F).reshape(len(slots), -1).sum(axis=1)

    blocks = _in_blocks(slots, max(_BLOCK_VECTORS, size // 4) // r)
    return lax.scan(block, jnp.eye(size, dtype=fits.dtype), blocks)[1].ravel()[: len(slots)]


def _solve(
    F: jax.Array, weights: jax.Array | None, state: jax.Array, slots: jax.Array, rate: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return what a block's steps read from the state, their stacked F, and each ``F W F'``."""
    _, r, size = F.shape
    F = F.reshape(-1, size)
    step, within = jnp.divmod(jnp.arange(len(F), dtype=jnp.int32), r)
    if weights is None:
        place = jnp.where(slots[step] >= 0, slots[step] * r + within, -1)
        reader = (place[:, None] == jnp.arange(size, dtype=jnp.int32)[None]).astype(F.dtype)
    else:
        reader = F * weights[None]
    gram = reader @ F.T
    earlier = jnp.where(step[:, None] > step[None], rate * gram, 0)
    solved = solve_triangular(earlier + jnp.eye(len(F), dtype=F.dtype), reader @ state, lower=True)
    return solved, F, jnp.where(step[:, None] == step[None], gram, 0)


def _in_blocks(slots: jax.Array, length: int) -> jax.Array:
    return in_blocks(slots, max(min(length, len(slots)), 1), -1)
