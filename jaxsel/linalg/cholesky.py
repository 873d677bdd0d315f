"""A Cholesky factor of the chosen columns, carried across all columns."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxsel._core.batching import update_over_tiles
from jaxsel._core.compiling import compiled, full_precision
from jaxsel._core.lapack import qr, solve_triangular
from jaxsel._core.numerics import set_padded, take_padded
from jaxsel._core.products import column_squares, transposed
from jaxsel._core.pytree import Record
from jaxsel._core.shapes import require_shape
from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import PyTree
from jaxsel.linalg.whitening import whiten

_EXACT_PARTS = 2.0**20  # float32 holds every sum of such parts of 1


class PartialCholesky(Record):
    """The state of a least-squares fit on chosen columns S, for ``C = G + ridge I``.

    With ``C[S, S] = R'R`` it holds ``rows = inv(R') C[S]``, from which every other column's
    residual follows without a look at the data.

    Attributes
    ----------
    columns : Array of shape (capacity,)
        S in order of arrival, padded with -1.
    rank : Array of shape ()
        The size of S.
    rows : Array of shape (capacity, p)
    solved : Array of shape (capacity, t)
        ``inv(R') b[S]``. The squares of a row are what that column explains of the targets.
    correlation : Array of shape (t, p)
        Each column's product with the residual: minus the gradient of the loss.
    remaining : Array of shape (p,)
        Each column's squared norm after projecting out S.
    ridge : Array of shape ()
    """

    columns: jax.Array
    rank: jax.Array
    rows: jax.Array
    solved: jax.Array
    correlation: jax.Array
    remaining: jax.Array
    ridge: jax.Array

    @property
    def triangle(self) -> jax.Array:
        """R, of shape (capacity, capacity), continued by the identity."""
        upper = jnp.triu(take_padded(self.rows, self.columns, axis=1))
        return upper + jnp.diag((self.columns < 0).astype(upper.dtype))

    @full_precision
    def coefficients(self) -> jax.Array:
        """Return the (capacity, t) solution on S, in the order of ``columns``."""
        return solve_triangular(self.triangle, self.solved)


def left_by(solved: jax.Array) -> jax.Array:
    """Return ``1 - sum(solved^2)``, the share of the targets that a factor leaves."""
    return left_after(jnp.square(solved).sum(axis=1))


def left_after(squares: jax.Array) -> jax.Array:
    """Return 1 less some shares. Their leading bits are summed exactly, so no small one is lost."""
    leading = jnp.round(squares * _EXACT_PARTS) / _EXACT_PARTS
    return (1 - leading.sum()) - (squares - leading).sum()


def cholesky_start(
    correlation: jax.Array, diagonal: jax.Array, *, capacity: int, ridge: jax.Array | float = 0.0
) -> PartialCholesky:
    """Return the factor of the empty model.

    Parameters
    ----------
    correlation : array of shape (t, p)
        The targets' products b with the columns.
    diagonal : array of shape (p,)
        The diagonal of G: 1 for standardised columns, 0 for constant ones.
    capacity : int, static
        The most columns that the factor can hold.
    ridge : float

    Returns
    -------
    PartialCholesky
    """
    (n_targets, p), dtype = correlation.shape, correlation.dtype
    ridge = jnp.asarray(ridge, dtype)
    return PartialCholesky(
        columns=jnp.full(capacity, -1, jnp.int32),
        rank=jnp.zeros((), jnp.int32),
        rows=jnp.zeros((capacity, p), dtype),
        solved=jnp.zeros((capacity, n_targets), dtype),
        correlation=correlation,
        remaining=diagonal.astype(dtype) + ridge,
        ridge=ridge,
    )


@compiled()
def cholesky_add(
    factor: PartialCholesky,
    columns: jax.Array,
    gram_rows: jax.Array,
    *,
    max_rank: jax.Array | None = None,
) -> tuple[PartialCholesky, jax.Array, jax.Array]:
    """Add k columns at once, in O(k capacity p). Differentiable in the factor and the rows.

    This is a step of block Cholesky. For the new columns A, with the Schur complement
    ``T = C[A] - rows[:, A]' rows`` and ``T[:, A] = L L'``, the factor gains the rows ``inv(L) T``.

    Parameters
    ----------
    factor : PartialCholesky
    columns : integer array of shape (k,)
        Columns outside the factor; -1 is padding.
    gram_rows : array of shape (k, p)
        ``G[columns]``, without the ridge.
    max_rank : integer, optional
        A known bound on the rank of G, past which every column is dependent.

    Returns
    -------
    factor : PartialCholesky
    added : boolean Array of shape (k,)
        False for padding, for dependent columns, and for those past the capacity.
    new_rows : Array of shape (k, p)
        The rows that the factor gained; zero where nothing was added.
    """
    capacity, p = factor.rows.shape
    require_shape("gram_rows", gram_rows, (len(columns), p), "a whole row for each new column")
    columns = columns.astype(jnp.int32)
    own_column = columns[:, None] == jnp.arange(p, dtype=jnp.int32)[None]
    explained = transposed(take_padded(factor.rows, columns, axis=1)) @ factor.rows
    residual = gram_rows - explained + jnp.where(own_column, factor.ridge, 0)

    identity = jnp.eye(len(columns), dtype=residual.dtype)
    whitener, pivots = whiten(take_padded(residual, columns, axis=1), identity, keep=columns >= 0)
    position = factor.rank + jnp.cumsum(pivots > 0, dtype=jnp.int32) - 1
    room = capacity if max_rank is None else jnp.minimum(max_rank, capacity)
    added = (pivots > 0) & (position < room)
    whitener, position = jnp.where(added[:, None], whitener, 0), jnp.where(added, position, -1)

    new_rows = whitener @ residual
    solved = whitener @ take_padded(factor.correlation, columns, axis=1).T
    all_rows = set_padded(factor.rows, position, new_rows)
    all_solved = set_padded(factor.solved, position, solved)
    if solved.shape[1] > 1:
        # Read back, or XLA works these out anew for each target, from a copy of the correlations.
        new_rows, solved = take_padded(all_rows, position), take_padded(all_solved, position)
    grown = factor.replace(
        columns=set_padded(factor.columns, position, columns),
        rank=factor.rank + added.sum(dtype=jnp.int32),
        rows=all_rows,
        solved=all_solved,
        correlation=factor.correlation - solved.T @ new_rows,
        remaining=factor.remaining - column_squares(new_rows),
    )
    return grown, added, new_rows


@compiled()
def cholesky_remove(factor: PartialCholesky, remove: jax.Array) -> PartialCholesky:
    """Remove any number of columns at once, in O(capacity^2 p). The others keep their order.

    Parameters
    ----------
    factor : PartialCholesky
    remove : boolean array of shape (capacity,)
        A mask over ``factor.columns``.

    Returns
    -------
    PartialCholesky

    References
    ----------
    Gill, Golub, Murray and Saunders (1974). Methods for modifying matrix factorizations.
    Mathematics of Computation 28, 505-535.
    """
    stays = (factor.columns >= 0) & ~remove
    order = jnp.argsort(~stays, stable=True)
    stays = stays[order]
    # With the removed columns moved to the end, a QR rotation makes R triangular again. Its last
    # rows then belong to those columns alone, and what they explained returns to the residual.
    rotation, triangle = qr(factor.triangle[:, order])
    rotation = jnp.where(jnp.diag(triangle)[None] < 0, -rotation, rotation)
    solved = rotation.T @ factor.solved

    def rotate(tile: PyTree) -> PyTree:
        rows, correlation, remaining = tile
        rows = transposed(rotation) @ rows
        kept, lost = jnp.where(stays[:, None], rows, 0), jnp.where(stays[:, None], 0, rows)
        return kept, correlation + solved.T @ lost, remaining + column_squares(lost)

    rows, correlation, remaining = update_over_tiles(
        rotate,
        (factor.rows, factor.correlation, factor.remaining),
        size=block_sizes().tile_elements // max(len(stays), 1),
    )
    return factor.replace(
        columns=jnp.where(stays, factor.columns[order], -1),
        rank=stays.sum(dtype=jnp.int32),
        rows=rows,
        solved=jnp.where(stays[:, None], solved, 0),
        correlation=correlation,
        remaining=remaining,
    )
