"""What a storage format of X must offer."""

from collections.abc import Callable
from typing import Any, Protocol

import jax

from jaxsel._core.checks import as_floats
from jaxsel.linalg.dense import Dense
from jaxsel.linalg.scaling import Scaling


class Matrix(Protocol):
    """An n x p matrix X. Below, W holds row weights that sum to 1 and Z is X standardised."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> Any: ...

    def typical_row(self, weights: jax.Array) -> jax.Array:
        """Return a shift near the column means, shared by the lanes of a vmap over weights."""

    def take(self, columns: jax.Array) -> jax.Array:
        """Return ``X[:, columns]`` as a dense array, with zeros for the padding -1."""

    def correlate(self, weights: jax.Array, vectors: jax.Array, scaling: Scaling) -> jax.Array:
        """Return ``V'W(X - shift)`` of shape (k, p)."""

    def moments(
        self, weights: jax.Array, vectors: jax.Array, shift: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the same, with the columns' means and root mean squares of ``X - shift``."""

    def gram(self, weights: jax.Array, scaling: Scaling) -> jax.Array:
        """Return ``Z'WZ``."""

    def blocks(self, weights: jax.Array, scaling: Scaling, index: jax.Array) -> jax.Array:
        """Return the block of ``Z'WZ`` for each row of column indices."""

    def map_columns(
        self, function: Callable[..., Any], mass: jax.Array, *per_column: Any, entry_size: int = 1
    ) -> Any:
        """Stack ``function(values, mass, *entries)`` of every column on a leading axis.

        ``mass`` is (n, k), and ``entries`` are the column's own parts of the ``per_column``
        pytrees. The function gets (m,) values with their (m, k) mass, and must depend only on the
        mass that each distinct value carries: a format may reorder rows, merge equal values, and
        pad with zeros of no mass. ``entry_size``, the elements that the function works on for
        each value, sets how many columns are taken at a time.
        """


def as_matrix(X: Any) -> Matrix:
    """Wrap a kernel's X in its storage format."""
    if isinstance(X, Dense):
        return X
    values = as_floats(X, "X")
    if values.ndim != 2 or 0 in values.shape:
        raise ValueError(f"X must have shape (rows, columns), both at least 1, not {values.shape}.")
    return Dense(values=values)


def check_width(matrix: Matrix, n_columns: int) -> Matrix:
    """Require as many columns as a model was fitted on."""
    if matrix.shape[1] != n_columns:
        raise ValueError(
            f"X has {matrix.shape[1]} columns, but the model was fitted on {n_columns}."
        )
    return matrix


def check_targets(y: Any, matrix: Matrix) -> jax.Array:
    """Return y on the device, in the dtype of X."""
    if y is None:
        raise ValueError("y is None, but this loss needs targets.")
    y = as_floats(y, "y", matrix.dtype)
    if y.ndim not in (1, 2) or len(y) != matrix.shape[0] or y.size == 0:
        raise ValueError(f"y has shape {y.shape}, but X has {matrix.shape[0]} rows.")
    return y
