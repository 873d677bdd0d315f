"""Whitening by a Cholesky factorisation that steps over dependent columns."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import dependence_tolerance, masked_rsqrt, safe_divide

_Whitened = tuple[jax.Array, jax.Array]  # the whitened vectors, and the pivots
_PANEL = 32


@compiled()
def whiten(
    gram: jax.Array, vectors: jax.Array, *, keep: jax.Array | None = None
) -> tuple[jax.Array, jax.Array]:
    """Solve ``L z = vectors`` for ``gram = L L'``, skipping columns that earlier ones explain.

    For a vector r in the range of ``gram``, ``|z|^2 = r' pinv(gram) r``, singular or not.
    Leading axes are batch axes. The result is differentiable, with finite gradients.

    Parameters
    ----------
    gram : array of shape (..., s, s)
        Positive semi-definite, of columns that began with unit norm: a pivot under 100 eps
        marks a dependent column.
    vectors : array of shape (..., s, r)
        The identity gives the whitening matrix itself.
    keep : boolean array of shape (..., s), optional
        Columns outside it are skipped too.

    Returns
    -------
    whitened : Array of shape (..., s, r)
        Zero in the rows of skipped columns.
    pivots : Array of shape (..., s)
        Each column's squared norm given the earlier ones; 0 if it was skipped.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> twins = jnp.ones((2, 2))
    >>> whitened, pivots = whiten(twins, jnp.array([[3.0], [3.0]]))
    >>> whitened[:, 0].tolist(), pivots.tolist()
    ([3.0, 0.0], [1.0, 0.0])
    """
    if keep is not None:
        gram = jnp.where(keep[..., :, None] & keep[..., None, :], gram, 0)
    if gram.shape[-1] > _PANEL:
        return jnp.vectorize(_by_panels, signature="(s,s),(s,r)->(s,r),(s)")(gram, vectors)
    return _by_rows(gram, vectors)


def whitened_squares(
    gram: jax.Array, vectors: jax.Array, keep: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return ``trace(r' pinv(G) r)`` for (g, s, s) blocks and (g, s, t) vectors, and a pivot.

    A pivot's rounding error spoils only its own part of the sum. So the pivot that is returned,
    which tells how far to trust the sum, is the harmonic mean of all, weighted by those parts.
    The least would not do: of indicators that add up to 1, the last has a pivot of pure rounding.
    """
    if vectors.shape[-1] <= gram.shape[-1]:
        whitened, pivots = whiten(gram, vectors, keep=keep)
    else:  # many vectors are quicker in one product than in a pass for each pivot
        identity = jnp.broadcast_to(jnp.eye(gram.shape[-1], dtype=gram.dtype), gram.shape)
        whitener, pivots = whiten(gram, identity, keep=keep)
        whitened = whitener @ vectors
    parts = jnp.square(whitened).sum(axis=2)
    total = parts.sum(axis=1)
    if gram.shape[-1] == 1:
        return total, pivots[:, 0]
    return total, safe_divide(total, safe_divide(parts, pivots).sum(axis=1))


def _by_rows(gram: jax.Array, vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Run Gaussian elimination on ``[gram | vectors]``."""
    size = gram.shape[-1]
    # With the batch axes last, the arithmetic is vectorised along them.
    table = jnp.moveaxis(jnp.concatenate([gram, vectors], axis=-1), (-2, -1), (0, 1))

    def eliminate(table: jax.Array, i: jax.Array | int) -> tuple[jax.Array, _Whitened]:
        pivot = table[i, i]
        kept = pivot > dependence_tolerance(pivot)
        row = table[i] * masked_rsqrt(pivot, kept)[None]
        return table - row[:size, None] * row[None], (row[size:], jnp.where(kept, pivot, 0))

    if size == 1:
        whitened, pivots = (part[None] for part in eliminate(table, 0)[1])
    else:
        whitened, pivots = lax.scan(eliminate, table, jnp.arange(size, dtype=jnp.int32))[1]
    return jnp.moveaxis(whitened, (0, 1), (-2, -1)), jnp.moveaxis(pivots, 0, -1)


def _by_panels(gram: jax.Array, vectors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Run the same elimination a panel of rows at a time, as matrix products."""
    size, padding = len(gram), -len(gram) % _PANEL
    width = size + padding
    table = jnp.hstack([jnp.pad(gram, (0, padding)), jnp.pad(vectors, ((0, padding), (0, 0)))])

    def eliminate(table: jax.Array, start: jax.Array) -> tuple[jax.Array, _Whitened]:
        rows = lax.dynamic_slice_in_dim(table, start, _PANEL)
        corner = lax.dynamic_slice_in_dim(rows, start, _PANEL, axis=1)
        whitener, pivots = _by_rows(corner, jnp.eye(_PANEL, dtype=table.dtype))
        rows = whitener @ rows
        return table - rows[:, :width].T @ rows, (rows[:, width:], pivots)

    whitened, pivots = lax.scan(eliminate, table, jnp.arange(0, width, _PANEL, dtype=jnp.int32))[1]
    return whitened.reshape(width, vectors.shape[1])[:size], pivots.reshape(width)[:size]
