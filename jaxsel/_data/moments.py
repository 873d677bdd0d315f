"""All that least squares needs of the rows, in a form that adds up over chunks."""

from __future__ import annotations

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.arrays import epsilon, is_traced
from jaxsel._core.branching import first_status, select
from jaxsel._core.checks import check_option, check_plain, check_weights
from jaxsel._core.compiling import compiled
from jaxsel._core.memory import require_memory
from jaxsel._core.notices import naming
from jaxsel._core.numerics import safe_divide, safe_sqrt
from jaxsel._core.products import long_product
from jaxsel._core.pytree import static
from jaxsel._core.shapes import all_non_negative, as_floats, is_half
from jaxsel._core.sizes import padded_rows
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike, DTypeLike
from jaxsel._data.matrix import Matrix, MatrixLike, as_matrix, check_targets, rounding_remainder
from jaxsel._data.rows import Rows
from jaxsel._data.scaling import Scaling, inverse_scale
from jaxsel._data.views import RowsView, StoredGram, Summary, Targets, rows_view
from jaxsel._data.weighting import WEIGHTINGS, Sample, Tally, Weighting, summary_sample

_Pair = tuple[jax.Array, jax.Array]
_MOST_ROWS = 2**30 - 1  # the count only bounds the rank, so it may stop short of overflow


class Moments(Summary):
    """Weighted means and centred products of the columns of X and y, made by `moments`.

    For least squares, `jaxsel.anytime.fit`, `jaxsel.foba.fit` and `jaxsel.boosting.fit` take it in
    place of X, y and the weights. Its size does not depend on the rows.

    Attributes
    ----------
    total_weight : Array of shape ()
    n_chunks : Array of shape ()
    status : Array of shape ()
        ``Status.RUNNING`` unless a traced chunk was unusable; kernels pass it on.
    n_features : int
    """

    # Compensated sums: each is a pair (rounded value, rounding error), so errors do not build up.
    weight: _Pair
    centre: _Pair
    scatter: _Pair  # of the centred columns, each divided by its unit
    unit: jax.Array  # powers of two that keep the squares in range; 0 for a column of zeros
    n_rows: jax.Array
    tally: Tally
    concentration: jax.Array  # the sum of the squared shares of the weight: one over Kish's size
    n_chunks: jax.Array
    status: jax.Array
    n_features: int = static()
    is_vector: bool = static()

    @property
    def total_weight(self) -> jax.Array:
        """The sum of the weights; without weights, the number of rows."""
        return self.weight[0]

    @property
    def mean(self) -> jax.Array:
        """The (p + t,) means of the columns of X, then of y."""
        return self.centre[0]

    @property
    def covariance(self) -> jax.Array:
        """Their (p + t, p + t) covariance, with the total weight as the divisor."""
        return _rescale(safe_divide(self.scatter[0], self.total_weight), _divisor_of(self.unit))

    def merge(self, other: Moments) -> Moments:
        """Return the moments of both sets of rows, of which either may have no weight.

        Parts may be merged in any order, and under ``jit``, ``vmap`` and ``grad``.
        """
        if _layout(self) != _layout(other):
            raise ValueError(f"cannot merge moments of {_layout(self)} and of {_layout(other)}.")
        return _merge(self, other)

    def add(self, X: MatrixLike, y: ArrayLike, weights: ArrayLike | None = None) -> Moments:
        """Return the moments with one more chunk of rows, given as to `moments`.

        A chunk of another width, or with NaN or infinity, raises an error that gives its number,
        counted from 0. These moments do not change, so the stream can go on without that chunk.
        Under ``jit``, a bad value becomes the ``status`` of the fit instead.
        """
        return _merge(self, _checked_chunk(X, y, weights, self))

    def gram_view(self, fit_intercept: bool) -> StoredGram:
        return _standardise(self, fit_intercept)

    def sample(self, weighting: Weighting, *, needs_size: bool = True) -> Sample:
        if not isinstance(weighting, str):
            raise ValueError(f"with moments, weighting must be one of {WEIGHTINGS}.")
        check_option("weighting", weighting, WEIGHTINGS)
        rule = weighting == "auto", weighting == "counts", needs_size
        return summary_sample(self.total_weight, self.concentration, self.tally, *rule)


def moments(X: MatrixLike, y: ArrayLike, *, weights: ArrayLike | None = None) -> Moments:
    """Summarise a first chunk of rows; ``add`` and ``merge`` take in the others.

    Differentiable in all three arguments.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, p)
        Its floating dtype is kept for all later chunks.
    y : array of shape (n,) or (n, t)
    weights : array of shape (n,), optional
        They may all be zero.

    Returns
    -------
    Moments

    Examples
    --------
    >>> import numpy as np
    >>> X = np.array([[1.0], [3.0], [8.0]])
    >>> both = moments(X[:2], 2 * X[:2, 0]).add(X[2:], 2 * X[2:, 0])
    >>> both.mean.round(3).tolist(), int(both.total_weight)
    ([4.0, 8.0], 3)
    """
    return _checked_chunk(X, y, weights, None)


def _layout(moments: Moments) -> str:
    n_targets = moments.unit.shape[-1] - moments.n_features
    targets = "a vector y" if moments.is_vector else f"{n_targets} columns of y"
    return f"{moments.n_features} {moments.unit.dtype} columns with {targets}"


def _checked_chunk(X: object, y: object, weights: object, earlier: Moments | None) -> Moments:
    count = 0 if earlier is None else earlier.n_chunks
    with naming("the next chunk" if is_traced(count) else f"chunk {int(count)}"):
        chunk = _summarise(*_on_device(X, y, weights, earlier))
        if earlier is not None and _layout(chunk) != _layout(earlier):
            raise ValueError(f"it has {_layout(chunk)}, but earlier ones {_layout(earlier)}.")
        if not is_traced(chunk.status) and int(chunk.status) != Status.RUNNING:
            raise ValueError(_fault(chunk))
    return chunk


def _fault(chunk: Moments) -> str:
    if int(chunk.status) == Status.INVALID_INPUT:
        return "weights must be finite and at least 0."
    column = int(np.argmin(np.isfinite(np.diag(np.asarray(chunk.scatter[0])))))
    return f"{f'column {column}' if column < chunk.n_features else 'y'} holds NaN or infinity."


def _on_device(
    X: Any, y: Any, weights: Any, earlier: Moments | None
) -> tuple[Matrix, jax.Array, jax.Array, Array | None]:
    for name, value in {"X": X, "y": y, "weights": weights}.items():
        check_plain(name, value)
    dtype = None if earlier is None else earlier.unit.dtype
    on_host = isinstance(X, np.ndarray) and isinstance(y, np.ndarray)
    well_formed = on_host and X.ndim == 2 and X.size > 0 and y.shape[:1] == X.shape[:1]
    if well_formed and not isinstance(weights, jax.Array):
        # Rows of no weight fill the chunk up, so that ragged chunks share a few programs.
        dtype = as_floats(X[:1], "X", dtype).dtype
        rows = Rows(X=np.asarray(X), y=y, weights=_row_weights(weights, len(X), dtype))
        rows = rows.resize(padded_rows(len(X)), dtype=X.dtype if is_half(X.dtype) else dtype)
        X, y, weights = rows.X, rows.y, rows.weights
    matrix = as_matrix(X, dtype=dtype)
    n, p = matrix.shape
    if earlier is not None and p != earlier.n_features:
        raise ValueError(f"X has {p} columns, but earlier chunks had {earlier.n_features}.")
    require_memory(8.0 * p * p, matrix.dtype, f"The moments of {p} columns", "fit on X itself")
    rounded, weights = check_targets(y, matrix), _row_weights(weights, n, matrix.dtype)
    weights = as_floats(weights, "weights", matrix.dtype)
    return matrix, rounded, weights, rounding_remainder(y, matrix.dtype)


def _row_weights(weights: Any, n_rows: int, dtype: DTypeLike) -> Any:
    """Check weights as a fit does, except that a chunk may have none at all."""
    on_host = weights is not None and not isinstance(weights, jax.Array)
    if on_host and np.shape(weights) == (n_rows,) and not np.any(weights):
        return np.zeros(n_rows, dtype)
    return check_weights(weights, n_rows, dtype)


@compiled()
def _summarise(
    matrix: Matrix, y: jax.Array, weights: jax.Array, remainder: Array | None = None
) -> Moments:
    total = weights.sum()
    usable = jnp.where(total > 0, weights, 1)
    rows, x_unit = _in_units(matrix, usable)
    Y = y.reshape(len(y), -1)
    if remainder is not None:  # taking off one row's y makes room for what rounding lost
        anchor = Y[jnp.argmax(usable)]
        Y = Y - anchor[None] + remainder
    targets, y_unit = _in_units(as_matrix(Y), usable)
    U, y_centre = targets.scaling.apply(Y), (targets.scaling.shift, targets.scaling.offset)
    if remainder is not None:
        y_centre = anchor, targets.scaling.mean
    cross = rows.correlate(U)
    of_targets = long_product(U.T * rows.weights[None], U)
    scatter = total * jnp.block([[rows.gram(), cross.T], [cross, of_targets]])
    return Moments(
        weight=(total, jnp.zeros_like(total)),
        centre=_two_sum(
            jnp.concatenate([rows.scaling.shift, y_centre[0]]),
            jnp.concatenate([rows.scaling.offset, y_centre[1]]),
        ),
        scatter=(scatter, jnp.zeros_like(scatter)),
        unit=jnp.where(total > 0, jnp.concatenate([x_unit, y_unit]), 0),
        n_rows=jnp.sum(weights > 0, dtype=jnp.int32),
        tally=Tally.of(weights),
        concentration=jnp.square(safe_divide(weights, total)).sum(),
        n_chunks=jnp.ones((), jnp.int32),
        status=first_status(
            (~all_non_negative(weights), Status.INVALID_INPUT),
            otherwise=jnp.maximum(rows.scaling.status, targets.scaling.status),
        ),
        n_features=matrix.shape[1],
        is_vector=y.ndim == 1,
    )


def _in_units(matrix: Matrix, weights: jax.Array) -> tuple[RowsView, jax.Array]:
    """Centre columns and divide them by powers of two. One that is constant here may vary later."""
    rows = rows_view(matrix, weights=weights)
    spread, mean = safe_divide(1, rows.scaling.inverse_scale), rows.scaling.mean
    unit = _unit_of(jnp.maximum(spread, epsilon(mean) * jnp.abs(mean)))
    return rows.replace(scaling=rows.scaling.replace(inverse_scale=1 / _divisor_of(unit))), unit


@compiled()
def _merge(first: Moments, second: Moments) -> Moments:
    """Join two sets of rows with total weights a >= b, means m and scatter matrices S.

    For ``d = m_b - m_a``: ``m = m_a + d b / (a + b)`` and ``S = S_a + S_b + d d' a b / (a + b)``.

    References
    ----------
    Chan, Golub and LeVeque (1979). Updating formulae and a pairwise algorithm for computing
    sample variances. Stanford report CS-TR-79-773.
    """
    swap = second.total_weight > first.total_weight
    heavy, light = select(swap, second, first), select(swap, first, second)
    weight = _add_pairs(heavy.weight, light.weight)
    share = safe_divide(light.total_weight, weight[0])
    gap = (light.centre[0] - heavy.centre[0]) + (light.centre[1] - heavy.centre[1])
    gap_unit = _unit_of(jnp.abs(gap) * safe_sqrt(share))
    unit = jnp.maximum(jnp.maximum(heavy.unit, light.unit), gap_unit)

    scaled_gap = gap / _divisor_of(unit)
    between = jnp.outer(scaled_gap * share, scaled_gap) * heavy.total_weight
    added, lost = _scatter_in(light, unit)
    return first.replace(
        weight=weight,
        centre=_two_sum(heavy.centre[0], heavy.centre[1] + share * gap),
        scatter=_add_pairs(_scatter_in(heavy, unit), (added + between, lost)),
        unit=unit,
        n_rows=jnp.minimum(first.n_rows + second.n_rows, _MOST_ROWS),
        tally=first.tally.plus(second.tally),
        concentration=heavy.concentration * (1 - share) ** 2 + light.concentration * share**2,
        n_chunks=first.n_chunks + second.n_chunks,
        status=jnp.maximum(first.status, second.status),
    )


def block_moments(X: jax.Array, y: jax.Array, weights: jax.Array) -> Moments:
    """Return the moments of each block along the first axis, stacked, in one common unit."""
    parts = lax.map(lambda block: moments(*block[:2], weights=block[2]), (X, y, weights))
    means = parts.centre[0]
    unit = jnp.maximum(parts.unit.max(axis=0), _unit_of(jnp.ptp(means, axis=0)))
    scatter = jax.vmap(_scatter_in, (0, None))(parts, unit)
    return parts.replace(scatter=scatter, unit=jnp.broadcast_to(unit, means.shape))


def pool(parts: Moments, included: jax.Array) -> Moments:
    """Return the moments of the included blocks: the scatter within them plus that between them.

    Adding up what is in, where one could subtract what is out, keeps a column that varies only
    outside them exactly constant.
    """
    weights = jnp.where(included, parts.weight[0], 0)
    unit, (rounded, lost) = parts.unit[0], parts.centre
    total, anchor = weights.sum(), rounded[jnp.argmax(weights)]
    gaps = (rounded - anchor[None]) + lost
    offset = safe_divide(weights @ gaps, total)
    deviations = (gaps - offset[None]) / _divisor_of(unit)[None]
    within = jnp.tensordot(included.astype(total.dtype), parts.scatter[0], 1)
    scatter = within + (deviations.T * weights[None]) @ deviations
    return parts.replace(
        weight=(total, jnp.zeros_like(total)),
        centre=_two_sum(anchor, offset),
        scatter=(scatter, jnp.zeros_like(scatter)),
        unit=unit,
        n_rows=jnp.sum(jnp.where(included, parts.n_rows, 0), dtype=jnp.int32),
        tally=jax.tree.map(lambda counts: jnp.where(included, counts, 0).sum(), parts.tally),
        concentration=parts.concentration @ jnp.square(safe_divide(weights, total)),
        n_chunks=jnp.sum(included, dtype=jnp.int32),
        status=parts.status.max(),
    )


@compiled("centre")
def _standardise(moments: Moments, centre: bool) -> StoredGram:
    p, (shift, offset), unit = moments.n_features, moments.centre, moments.unit
    if not centre:
        unit = jnp.maximum(unit, _unit_of(jnp.abs(shift)))
    products = safe_divide(_scatter_in(moments, unit)[0], moments.total_weight)
    divisor = _divisor_of(unit)
    if not centre:
        products += jnp.outer(shift / divisor, shift / divisor)
        shift = offset = jnp.zeros_like(shift)

    size = safe_sqrt(jnp.diag(products)) * divisor
    x_factor = inverse_scale(shift[:p], jnp.zeros_like(shift[:p]), size[:p])
    peak = lax.stop_gradient(size[p:].max())
    y_scale = peak * safe_sqrt(jnp.square(safe_divide(size[p:], peak)).sum())
    factor = jnp.concatenate([divisor[:p] * x_factor, safe_divide(divisor[p:], y_scale)])
    standardised = _rescale(products, factor)
    scaling = Scaling(
        shift=shift[:p],
        offset=offset[:p],
        inverse_scale=x_factor,
        total_weight=moments.total_weight,
        max_rank=moments.n_rows - int(centre),
        status=first_status(
            (moments.status != Status.RUNNING, moments.status),
            (moments.total_weight <= 0, Status.INVALID_INPUT),
            (~jnp.isfinite(size).all(), Status.NON_FINITE),
            otherwise=Status.RUNNING,
        ),
        fit_intercept=centre,
    )
    targets = Targets(
        mean=shift[p:], scale=y_scale, correlation=standardised[p:, :p], is_vector=moments.is_vector
    )
    return StoredGram(gram=standardised[:p, :p], scaling=scaling, targets=targets, n_rows=p + 1)


def _unit_of(size: jax.Array) -> jax.Array:
    """Return the largest power of two that is at most the size, or 0, by clearing its mantissa."""
    size, integer = lax.stop_gradient(size), jnp.dtype(f"int{8 * size.dtype.itemsize}")
    exponent_bits = lax.bitcast_convert_type(jnp.full_like(size, jnp.inf), integer)
    bits = lax.bitcast_convert_type(size, integer) & exponent_bits
    return lax.bitcast_convert_type(bits, size.dtype)


def _divisor_of(unit: jax.Array) -> jax.Array:
    """Return the units, with 1 for a column of zeros."""
    return jnp.where(unit > 0, unit, 1)


def _rescale(products: jax.Array, factor: jax.Array) -> jax.Array:
    return products * factor[:, None] * factor[None]


def _scatter_in(moments: Moments, unit: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Restate the scatter in other units."""
    ratio = _divisor_of(moments.unit) / _divisor_of(unit)
    return _rescale(moments.scatter[0], ratio), _rescale(moments.scatter[1], ratio)


def _two_sum(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the rounded sum, and its exact rounding error: Knuth's TwoSum."""
    total = a + b
    b_part = total - a
    return total, lax.stop_gradient((a - (total - b_part)) + (b - b_part))


def _add_pairs(a: _Pair, b: _Pair) -> _Pair:
    total, lost = _two_sum(a[0], b[0])
    return _two_sum(total, lost + a[1] + b[1])
