"""The two ways in which methods reach standardised data: by rows, and by Gram matrix."""

from __future__ import annotations

from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp

from jaxsel._core.branching import first_status
from jaxsel._core.checks import check_flag, check_weights
from jaxsel._core.compiling import compiled, full_precision
from jaxsel._core.jax_internals import is_outermost
from jaxsel._core.numerics import take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.shapes import all_non_negative, as_floats
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike
from jaxsel._data.matrix import Matrix, MatrixLike, as_matrix, check_targets, rounding_remainder
from jaxsel._data.scaling import Scaling, inverse_scale, standardise_targets
from jaxsel._data.weighting import Sample, Weighting, check_sample


class RowsView(Record):
    """Standardised columns Z with row weights W. Z is never formed whole.

    Attributes
    ----------
    scaling : Scaling
    """

    matrix: Matrix
    row_weights: jax.Array
    scaling: Scaling

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of X."""
        return self.matrix.shape

    @property
    def weights(self) -> jax.Array:
        """The (n,) row weights, scaled to sum to 1."""
        return self.row_weights / self.scaling.total_weight

    def take(self, columns: jax.Array) -> jax.Array:
        """Return ``Z[:, columns]`` of shape (n, k), with zeros for the padding -1."""
        return self.scaling.take(columns).apply(self.matrix.take(columns))

    @full_precision
    def correlate(self, vectors: jax.Array) -> jax.Array:
        """Return ``V'WZ`` of shape (k, p) for V of shape (n, k), in one pass over X."""
        products = self.matrix.correlate(self.weights, vectors, self.scaling)
        assert products.shape == (vectors.shape[1], self.shape[1])
        return self.scaling.finish(products, self.weights @ vectors)

    @full_precision
    def blocks(self, index: jax.Array) -> jax.Array:
        """Return the (g, s, s) diagonal blocks of ``Z'WZ`` for (g, s) column indices."""
        return self.matrix.blocks(self.weights, self.scaling, index)

    @compiled()
    def gram(self) -> jax.Array:
        """Return ``Z'WZ``."""
        return self.matrix.gram(self.weights, self.scaling)

    def restrict(self, columns: jax.Array) -> RowsView:
        """Return the view of a few columns, whose derivative touches no other column."""
        few = self.matrix.restrict(columns)
        return rows_view(few, weights=self.row_weights, fit_intercept=self.scaling.fit_intercept)


class Targets(Record):
    """What least squares needs of ``U = (y - mean) / scale``, whose mean squares sum to 1.

    Attributes
    ----------
    mean : Array of shape (t,)
    scale : Array of shape ()
        Shared by all targets; 0 if they are all constant.
    correlation : Array of shape (t, p)
        ``U'WZ``.
    """

    mean: jax.Array
    scale: jax.Array
    correlation: jax.Array
    is_vector: bool = static()


class GramView(Protocol):
    """The matrix ``G = Z'WZ`` of standardised columns, and the targets' products with them."""

    @property
    def scaling(self) -> Scaling:
        """The means and scales that standardise the columns, and the data's ``status``."""

    @property
    def targets(self) -> Targets:
        """The ``mean`` and ``scale`` of y, and its (t, p) ``correlation`` with the columns."""

    @property
    def shape(self) -> tuple[int, int]:
        """A bound on the rank of G, such as the number of rows, and p."""

    def columns(self, columns: jax.Array) -> jax.Array:
        """Return ``G[columns]`` of shape (k, p), with zeros for the padding -1."""

    def blocks(self, index: jax.Array) -> jax.Array:
        """Return the (g, s, s) diagonal blocks of G for (g, s) column indices."""

    def restrict(self, columns: jax.Array) -> StoredGram:
        """Return the view of a few columns, whose derivative touches no other column."""


class StoredGram(Record):
    """A `GramView` that holds the whole p x p matrix."""

    gram: jax.Array
    scaling: Scaling
    targets: Targets
    n_rows: int = static()  # counted only up to p + 1, so that taller tables share their programs

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, len(self.gram)

    def columns(self, columns: jax.Array) -> jax.Array:
        return take_padded(self.gram, columns)

    def blocks(self, index: jax.Array) -> jax.Array:
        present = (index[:, :, None] >= 0) & (index[:, None, :] >= 0)
        return jnp.where(present, self.gram[index[:, :, None], index[:, None, :]], 0)

    def restrict(self, columns: jax.Array) -> StoredGram:
        correlation = take_padded(self.targets.correlation, columns, axis=1)
        return self.replace(
            gram=self.blocks(columns[None])[0],
            scaling=self.scaling.take(columns),
            targets=self.targets.replace(correlation=correlation),
        )

    def store(self) -> StoredGram:
        """Return this view, which holds the whole Gram matrix already."""
        return self


class LazyGram(Record):
    """A `GramView` that computes from the rows only what is asked for."""

    rows: RowsView
    y: jax.Array
    targets: Targets
    y_remainder: Array | None = None  # what y lost when it was rounded, where that matters

    @property
    def scaling(self) -> Scaling:
        return self.rows.scaling

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape

    def columns(self, columns: jax.Array) -> jax.Array:
        return self.rows.correlate(self.rows.take(columns))

    def blocks(self, index: jax.Array) -> jax.Array:
        return self.rows.blocks(index)

    def restrict(self, columns: jax.Array) -> StoredGram:
        few, centre = self.rows.matrix.restrict(columns), self.scaling.fit_intercept
        return _lazy_gram(few, self.y, self.y_remainder, self.rows.row_weights, centre).store()

    def standardised_targets(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return U of shape (n, t), with the mean and the scale of y."""
        y, weights = self.y.reshape(len(self.y), -1), self.rows.row_weights
        centre = self.scaling.fit_intercept
        return standardise_targets(y, weights / weights.sum(), centre, self.y_remainder)

    def store(self) -> StoredGram:
        """Compute the whole Gram matrix."""
        return self.with_gram(self.rows.gram())

    def with_gram(self, gram: jax.Array) -> StoredGram:
        """Return the view that holds this one's Gram matrix, computed elsewhere."""
        n_rows = min(self.shape[0], len(gram) + 1)
        return StoredGram(gram=gram, scaling=self.scaling, targets=self.targets, n_rows=n_rows)


class Summary(Record):
    """What stands in for both X and y in least squares, without holding their rows."""

    def gram_view(self, fit_intercept: bool) -> StoredGram:
        """Standardise the problem."""
        raise NotImplementedError

    def sample(self, weighting: Weighting, *, needs_size: bool = True) -> Sample:
        """Return the observations that its rows amount to."""
        raise NotImplementedError


DataLike: TypeAlias = MatrixLike | Summary


def rows_view(
    X: DataLike, *, weights: ArrayLike | None = None, fit_intercept: bool = True
) -> RowsView:
    """Standardise X without copying it.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, p)
    weights : array of shape (n,), optional
    fit_intercept : bool, static
        Whether to centre the columns.

    Returns
    -------
    RowsView
    """
    return _view(as_matrix(X), None, weights, fit_intercept)[0]


def gram_view(
    X: DataLike,
    y: ArrayLike | None = None,
    *,
    weights: ArrayLike | None = None,
    fit_intercept: bool = True,
) -> LazyGram | StoredGram:
    """Standardise a least-squares problem without copying X.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, p), or Moments
        Moments already hold y and the weights.
    y : array of shape (n,) or (n, t)
        It takes the dtype of X. A NumPy array keeps the digits that centring makes room for.
    weights : array of shape (n,), optional
    fit_intercept : bool, static
        Whether to centre the columns and the targets.

    Returns
    -------
    GramView
        It computes Gram columns on request; its ``store()`` computes them all.
    """
    if isinstance(X, Summary):
        if y is not None or weights is not None:
            raise ValueError("moments already hold y and the weights; pass neither beside them.")
        return X.gram_view(check_flag("fit_intercept", fit_intercept))
    matrix = as_matrix(X)
    rounded = check_targets(y, matrix)
    return _lazy_gram(matrix, rounded, rounding_remainder(y, matrix.dtype), weights, fit_intercept)


def sample_of(
    X: DataLike, view: GramView, weights: ArrayLike | None, weighting: Weighting, needs_size: bool
) -> Sample:
    """Return the observations behind the arguments of `gram_view`."""
    if isinstance(X, Summary):
        return X.sample(weighting, needs_size=needs_size)
    dtype = view.targets.mean.dtype
    return check_sample(weights, weighting, view.shape[0], dtype, needs_size=needs_size)


def _lazy_gram(
    matrix: Matrix, y: jax.Array, remainder: Array | None, weights: object, centre: bool
) -> LazyGram:
    rows, targets = _view(matrix, y, weights, centre, remainder)
    return LazyGram(rows=rows, y=y, targets=targets, y_remainder=remainder)


def _view(
    matrix: Matrix, y: jax.Array | None, given: object, centre: bool, remainder: Array | None = None
) -> tuple[RowsView, Any]:
    weights = as_floats(
        check_weights(given, matrix.shape[0], matrix.dtype), "weights", matrix.dtype
    )
    if not is_outermost():  # XLA would spend seconds folding sums of constant weights
        weights = jax.lax.optimization_barrier(weights)
    scaling, targets = _measure(matrix, y, remainder, weights, check_flag("fit_intercept", centre))
    return RowsView(matrix=matrix, row_weights=weights, scaling=scaling), targets


@compiled("centre")
def _measure(
    matrix: Matrix, y: jax.Array | None, remainder: Array | None, weights: jax.Array, centre: bool
) -> tuple[Scaling, Targets | None]:
    """Take the means, the scales and the targets' correlations in one pass over X."""
    w = weights / weights.sum()
    U, finite = jnp.zeros((len(w), 0), w.dtype), jnp.array(True)
    if y is not None:
        U, y_mean, y_scale = standardise_targets(y.reshape(len(y), -1), w, centre, remainder)
        finite = jnp.isfinite(y).all() & jnp.isfinite(y_scale)

    shift = matrix.typical_row(weights) if centre else jnp.zeros(matrix.shape[1], w.dtype)
    products, mean, size = matrix.moments(w, U, shift)
    assert shift.shape == mean.shape == size.shape == matrix.shape[1:]
    offset = mean if centre else jnp.zeros_like(size)
    scaling = Scaling(
        shift=shift,
        offset=offset,
        inverse_scale=inverse_scale(shift, offset, size),
        total_weight=weights.sum(),
        max_rank=jnp.sum(weights > 0, dtype=jnp.int32) - int(centre),
        status=first_status(
            (~all_non_negative(weights) | (weights.sum() <= 0), Status.INVALID_INPUT),
            (~(finite & jnp.isfinite(size + mean).all()), Status.NON_FINITE),
            otherwise=Status.RUNNING,
        ),
        fit_intercept=centre,
    )
    if y is None:
        return scaling, None
    correlation = scaling.finish(products, w @ U)
    return scaling, Targets(
        mean=y_mean, scale=y_scale, correlation=correlation, is_vector=y.ndim == 1
    )
