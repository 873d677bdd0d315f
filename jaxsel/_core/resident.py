"""Rows that were given as a `jax.Array`, and stay on the device.

Each method is one small program, and brings back at most the rows or columns that it was asked for.

An estimator gives such rows the answer, the dtype and the errors that a NumPy array would get. It
pads a copy on the device, and an X that is split over several devices is first gathered on one. The
host gets y, the weights, a few numbers for each column, and what a check has to look at: a sample
of up to 4096 rows, and any column that seems to hold a wild value.

All the rows go to the host for curves, a scikit-learn model of the user's own,
``missing="indicator"``, a graph with gaps, a CRF, ETANA's ``fit_chunks``, and the held-out
predictions of ``PathCV(scoring=)``.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple, Self, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.compiling import compiled
from jaxsel._core.devices import on_device_of
from jaxsel._core.jax_internals import default_device
from jaxsel._core.numerics import safe_divide
from jaxsel._core.sizes import power_of_two, resize
from jaxsel._core.tuning import has_float64
from jaxsel._core.types import Array, DTypeLike, PyTree

Output = TypeVar("Output")


class ColumnSummary(NamedTuple):
    """Weighted statistics of each column, over the rows with weight; gaps are left out."""

    mean: np.ndarray
    variance: np.ndarray
    top: np.ndarray
    bottom: np.ndarray
    are_finite: np.ndarray


def can_stay(X: object) -> TypeGuard[jax.Array]:
    """Tell whether X is a table of real numbers on a device. Anything else is read on the host."""
    if not isinstance(X, jax.Array) or is_traced(X):
        return False
    is_real = jnp.isdtype(X.dtype, ("bool", "integral", "real floating"))
    return is_real and X.ndim == 2 and X.size > 0 and X.is_fully_addressable


@dataclasses.dataclass(frozen=True, kw_only=True)
class Resident:
    """The user's array, read as if it had been converted to ``dtype``."""

    values: jax.Array
    dtype: np.dtype
    fill: np.ndarray | None = None  # for its gaps, once it is `padded`

    @classmethod
    def of(cls, X: jax.Array, dtype: np.dtype, ignored: tuple[int, ...]) -> Self:
        """Take X, with zeros in the ignored columns if they hold what a kernel would refuse."""
        with on_device_of(X), jax.enable_x64(True):
            if X.devices() != {default_device()} or jax.typeof(X).sharding.mesh.axis_names:
                # Estimators work on one device. Only its own buffer forgets the mesh that X was on.
                X = jax.device_put(X, default_device()).addressable_data(0)
        new, columns = cls(values=X, dtype=dtype), np.array(ignored, int)
        if not ignored or new.summary().are_finite[columns].all():
            return new
        return new.with_columns(columns, np.zeros((1, len(columns))))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def astype(self, dtype: DTypeLike) -> Self:
        """Return the same rows, to be read in another dtype."""
        return dataclasses.replace(self, dtype=np.dtype(dtype))

    def __getitem__(self, rows: np.ndarray) -> Self:
        """Return the rows with these numbers, still on the device."""
        return dataclasses.replace(self, values=self._run(_take, rows.astype(np.int32), axis=0))

    def with_columns(self, columns: np.ndarray, new: np.ndarray) -> Self:
        """Return a copy in which some columns are replaced."""
        changed = self._run(_with_columns, columns, new.astype(self._exact))
        return dataclasses.replace(self, values=changed)

    def padded(self, n_rows: int, n_columns: int | None) -> jax.Array:
        """Return a kernel's X, padded as `to_device` does it, with its gaps filled."""
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        shape = n_rows, *self.shape[1:-1], n_columns or self.shape[-1]
        if self.fill is None and (shape, dtype) == (self.shape, self.values.dtype):
            return self.values
        return self._run(_padded, self.fill, shape=shape, dtype=dtype)

    def summary(self, weights: np.ndarray | None = None) -> ColumnSummary:
        """Return the columns' statistics; by default all rows weigh the same."""
        weights = np.ones(self.shape[0]) if weights is None else weights
        found = self._run(_summary, (weights / weights.sum()).astype(self._exact))
        return ColumnSummary(*jax.device_get(found))

    def centred_product(self, coef: np.ndarray) -> np.ndarray:
        """Return ``(X - X[0]) @ coef``, with the gaps filled."""
        X = self.padded(self.shape[0], None)
        return np.asarray(_centred_product(X, coef.astype(X.dtype)))

    def evaluate(self, function: Callable[..., Array], *args: PyTree) -> jax.Array:
        """Return ``function(*args, X)`` on the device, in the dtype that JAX's setting allows."""
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        return self._run(_evaluate, args, function=function, exact=self._exact, dtype=dtype)

    def beside(self, values: np.ndarray) -> Array:
        """Put answers on the rows' device. Labels that a device cannot hold stay on the host."""
        if values.dtype.kind not in "biuf":
            return values
        held = values.astype(jax.dtypes.canonicalize_dtype(values.dtype))
        if values.dtype.kind != "f" and not np.array_equal(held, values):
            return values
        return jax.device_put(held, self.values.sharding if self.values.committed else None)

    def columns(self, columns: np.ndarray) -> Self:
        """Return some of the columns, still on the device."""
        return dataclasses.replace(self, values=self._run(_take, columns.astype(np.int32), axis=1))

    def first_unusable_row(self, *, takes_gaps: bool) -> np.ndarray:
        """Return the (1, p) first row that holds infinity or a refused gap; without any, row 0."""
        return self._on_host(self._run(_first_unusable_row, takes_gaps, dtype=self._exact))

    def columns_on_host(self, columns: np.ndarray) -> np.ndarray:
        """Copy a few columns to the host."""
        count = max(min(power_of_two(len(columns)), self.shape[1]), len(columns))  # few programs
        index = resize(columns.astype(np.int32), count)
        return self._on_host(self._run(_take, index, axis=1))[:, : len(columns)]

    def on_host(self) -> np.ndarray:
        """Copy all the rows to the host."""
        return self._on_host(self.values)

    def _on_host(self, values: jax.Array) -> np.ndarray:
        with np.errstate(over="ignore"):  # an overflow becomes infinity, which is reported
            return np.asarray(values).astype(self.dtype, copy=False)

    @property
    def _exact(self) -> np.dtype:
        """The dtype for work on the values: ``dtype``, unless the device has no float64."""
        with on_device_of(self.values):
            return self.dtype if has_float64() else np.dtype(np.float32)

    def _run(self, program: Callable[..., Output], *args: object, **options: object) -> Output:
        # Whatever the caller's setting, so that a 64-bit array is not narrowed on its way in.
        with on_device_of(self.values), jax.enable_x64(has_float64()):
            return program(self.values, *args, **options)


@compiled("axis")
def _take(X: jax.Array, index: Array, axis: int) -> jax.Array:
    return jnp.take(X, index, axis=axis, mode="clip")


@compiled("function", "exact", "dtype")
def _evaluate(
    X: jax.Array, args: PyTree, function: Callable[..., jax.Array], exact: np.dtype, dtype: np.dtype
) -> jax.Array:
    return function(*args, X.astype(exact)).astype(dtype)


@compiled()
def _with_columns(X: jax.Array, columns: Array, new: Array) -> jax.Array:
    return X.astype(new.dtype).at[:, columns].set(new)


@compiled("shape", "dtype")
def _padded(X: jax.Array, fill: Array | None, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    n, p, X = len(X), X.shape[-1], X.astype(dtype)
    if fill is not None:
        X = jnp.where(jnp.isnan(X), jnp.broadcast_to(fill.astype(dtype), X.shape), X)
    X = jnp.concatenate([X, jnp.broadcast_to(X[:1], (shape[0] - n, *X.shape[1:]))])
    return jnp.pad(X, [(0, 0)] * (X.ndim - 1) + [(0, shape[-1] - p)])


@compiled()
def _centred_product(X: jax.Array, coef: Array) -> jax.Array:
    return (X - X[:1]) @ coef


@compiled()
def _summary(X: jax.Array, shares: Array) -> tuple[jax.Array, ...]:
    X, counted = X.astype(shares.dtype), shares[:, None] > 0
    present = counted & ~jnp.isnan(X)
    total = jnp.where(present, shares[:, None], 0).sum(axis=0)

    def average(values: jax.Array) -> jax.Array:
        return safe_divide(jnp.where(present, shares[:, None] * values, 0).sum(axis=0), total)

    mean = average(X)
    mean += average(X - mean[None])  # so that a constant column's mean is exactly its value
    return (
        mean,
        average(jnp.square(X - mean[None])),
        jnp.where(present, X, -jnp.inf).max(axis=0),
        jnp.where(present, X, jnp.inf).min(axis=0),
        (jnp.isfinite(X) | ~counted).all(axis=0),
    )


@compiled("takes_gaps", "dtype")
def _first_unusable_row(X: jax.Array, takes_gaps: bool, dtype: np.dtype) -> jax.Array:
    values = X.astype(dtype)
    bad = jnp.isinf(values) if takes_gaps else ~jnp.isfinite(values)
    return X[jnp.argmax(bad.any(axis=1))][None]
