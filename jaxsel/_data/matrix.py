"""What a storage format of X must offer."""

from __future__ import annotations

from typing import Protocol, TypeAlias, runtime_checkable

import jax
import numpy as np

from jaxsel._core.arrays import is_sparse
from jaxsel._core.batching import slice_tree, stack_over_tiles
from jaxsel._core.pytree import Record
from jaxsel._core.shapes import as_floats, is_half, require_shape
from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import Array, ArrayLike, DTypeLike, PyTree, Result, Returning, SparseMatrix
from jaxsel._data.dense import Dense
from jaxsel._data.scaling import Scaling
from jaxsel._data.sharded import Sharded, row_axes
from jaxsel._data.sparse import from_scipy

# The share of its spread that rounding to float32 may take from y.
_HARMLESS_ROUNDING = 1e-4


@runtime_checkable
class Matrix(Protocol):
    """An n x p matrix X, as a pytree. Kernels reach X only through these members.

    W holds the row ``weights``, which sum to 1 everywhere but in `typical_row`. V holds the (n, k)
    ``vectors``, and Z is X standardised by a ``scaling``. The column index -1 is padding, and reads
    as zeros.

    The built-in layouts subtract ``shift`` before they multiply, and square values in two scalings,
    so that float32 survives large means and extreme units.
    """

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> np.dtype: ...

    @property
    def fetch_columns(self) -> int:
        """How many products with X cost little more than one."""

    def typical_row(self, weights: jax.Array) -> jax.Array:
        """Return a shift near the column means, the same throughout a vmap over weights."""

    def take(self, columns: jax.Array) -> jax.Array:
        """Return ``X[:, columns]`` as a dense array, with zeros for the padding -1."""

    def restrict(self, columns: jax.Array) -> Matrix:
        """Return ``X[:, columns]`` as a `Matrix`."""

    def correlate(self, weights: jax.Array, vectors: jax.Array, scaling: Scaling) -> jax.Array:
        """Return ``V'W(X - shift)`` of shape (k, p)."""

    def moments(
        self, weights: jax.Array, vectors: jax.Array, shift: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return ``V'W(X - shift)``, and the column means and root mean squares of X - shift."""

    def gram(self, weights: jax.Array, scaling: Scaling) -> jax.Array:
        """Return ``Z'WZ``."""

    def blocks(self, weights: jax.Array, scaling: Scaling, index: jax.Array) -> jax.Array:
        """Return the block of ``Z'WZ`` for each row of column indices."""

    def map_columns(
        self, function: Returning[Result], mass: jax.Array, *per_column: PyTree, entry_size: int = 1
    ) -> Result:
        """Stack ``function(values, mass, *entries)`` of every column on a leading axis.

        ``mass`` is (n, k), such as each row's weight in each class, and ``entries`` are the
        column's own parts of the ``per_column`` pytrees. The function gets (m,) values with their
        (m, k) mass, and must depend only on the total mass of each distinct value: a format may
        reorder rows, merge equal values, and pad with zeros of no mass. ``entry_size``, the
        function's working memory for each value, sets how many columns are taken at a time.
        """


MatrixLike: TypeAlias = ArrayLike | SparseMatrix | Matrix


def as_matrix(X: MatrixLike | Record, *, dtype: DTypeLike | None = None) -> Matrix:
    """Put X on the device in the storage format that suits it.

    Every kernel does this itself. Do it first to pass a sparse matrix through ``jit``, ``vmap`` or
    ``grad``, or to convert it once for several fits.

    Parameters
    ----------
    X : array, SciPy sparse matrix or `Matrix` of shape (n, p)
    dtype : floating dtype, optional
        By default the nearest to that of X. For float32, a dense X in bfloat16 or float16 stays
        as it is, and is widened a tile at a time.

    Returns
    -------
    pytree
        Kernels take it in place of X. It has a ``shape`` and a ``dtype``, and is differentiable
        in its ``values``.

    Notes
    -----
    Unsorted indices, duplicates and stored zeros in a sparse matrix mean what they mean to
    ``toarray()``, and your matrix is not changed. It is centred implicitly, and only the columns in
    use are made dense. Programs depend on its number of entries and on the lengths of its columns,
    both rounded up, so another matrix of the same shape may compile again.

    For X in half precision, results are float32, and equal those for ``X.astype("float32")`` up to
    rounding. A gradient in X has the dtype of X. What a method builds from X is float32, and may be
    as large as X: the columns that a fit uses, the bases of splines, the bins of stumps, ETANA's
    sample of rows, a CRF's inputs, the atoms of `jaxsel.anytime.sparse_code`, and what reverse mode
    keeps. Estimators convert such an X to float64, unless you set ``dtype="float32"``.

    Examples
    --------
    >>> import scipy.sparse
    >>> as_matrix(scipy.sparse.eye_array(3)).shape
    (3, 3)
    """
    if isinstance(X, Matrix):
        if dtype is None or dtype == X.dtype:
            return X
        return jax.tree.map(
            lambda a: a.astype(dtype) if a.dtype == X.dtype or is_half(a.dtype) else a, X
        )
    if isinstance(X, Record):
        raise TypeError(
            f"this needs the rows of X, which {type(X).__name__} does not hold; "
            "only least-squares fits can do without them."
        )
    if is_sparse(X):
        _check_shape(X.shape)
        return from_scipy(X, dtype)
    values = as_floats(X, "X", dtype, keep_half=True)
    _check_shape(values.shape)
    axes = row_axes(values)
    return Sharded(values=values, axes=axes) if axes else Dense(values=values)


def _check_shape(shape: tuple[int, ...]) -> None:
    if len(shape) != 2 or 0 in shape:
        raise ValueError(f"X must have shape (rows, columns), both at least 1, not {shape}.")


def check_width(matrix: Matrix, n_columns: int) -> Matrix:
    """Require as many columns as a model was fitted on."""
    require_shape("X", matrix, (None, n_columns), f"the {n_columns} columns of the fitted model")
    return matrix


def map_rows(function: Returning[Result], matrix: Matrix, *per_row: Array) -> Result:
    """Return ``function(matrix, *per_row)``, which treats rows apart and may take every column.

    A half-precision matrix is given a tile of rows at a time, so that it is never widened whole.
    """
    if not isinstance(matrix, Dense) or not is_half(matrix.values.dtype):
        return function(matrix, *per_row)

    def of_tile(start: jax.Array, size: int) -> Result:
        return function(*slice_tree((matrix, *per_row), start, size))

    n, p = matrix.shape
    return stack_over_tiles(of_tile, n, size=block_sizes().tile_elements // p)


def check_targets(y: object, matrix: Matrix) -> jax.Array:
    """Return y on the device, in the dtype of X."""
    if y is None:
        raise ValueError("y is None, but this loss needs targets.")
    y = as_floats(y, "y", matrix.dtype)
    n, n_targets = matrix.shape[0], [max(length, 1) for length in y.shape[1:2]]
    require_shape(
        "y", y, (n, *n_targets), f"a value or a row of values for each of the {n} rows of X"
    )
    return y


def rounding_remainder(y: object, dtype: DTypeLike) -> np.ndarray | None:
    """Return the (n, t) part that checked targets lose in a dtype, if it matters beside the spread.

    It does for timestamps in float32. Targets that are already on a device give None.
    """
    if dtype != np.float32 or any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(y)):
        return None
    given = np.asarray(y)
    if given.dtype == dtype:
        return None
    exact = given.astype(np.float64, copy=False).reshape(len(given), -1)
    with np.errstate(over="ignore", invalid="ignore"):  # the kernel reports what is not finite
        lost = exact - exact.astype(dtype)
        matters = np.abs(lost).max(axis=0) > _HARMLESS_ROUNDING * exact.std(axis=0)
        matters &= np.ptp(exact, axis=0) > 0
        return lost.astype(dtype) if matters.any() and np.isfinite(lost).all() else None
