"""Running kernels on behalf of an estimator: precision, shapes and progress."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

import jax
import numpy as np

from jaxsel._core.devices import on_device_of
from jaxsel._core.driver import Progress
from jaxsel._core.forks import require_own_runtime
from jaxsel._core.notices import warn
from jaxsel._core.resident import Resident
from jaxsel._core.sizes import SizeClass, padded_rows
from jaxsel._core.threads import one_blas_thread
from jaxsel._core.tuning import has_float64
from jaxsel._core.types import DTypeLike
from jaxsel._data.rows import Rows
from jaxsel.tables.training import Data

Tree = TypeVar("Tree")

_LARGE_INPUT = 2**16


class Reported(Protocol):
    """The result of any kernel."""

    @property
    def status(self) -> jax.Array: ...


class Verbose(Protocol):
    """An estimator that may show a progress bar."""

    verbose: bool


def precision(dtype: DTypeLike) -> contextlib.AbstractContextManager[object]:
    """Return the context in which kernels keep a dtype, whatever JAX's global setting."""
    require_own_runtime()
    if dtype == np.float64 and not has_float64():
        _warn_of_no_float64()
    return jax.enable_x64(dtype == np.float64 and has_float64())


@functools.cache  # once: scikit-learn resets Python's own record of the warnings shown
def _warn_of_no_float64() -> None:
    warn("this device has no float64; computing in float32.")


def can_widen(data: Data) -> bool:
    """Tell whether a fit in float32 may be redone in float64, as no dtype was asked for."""
    return data.options.dtype is None and data.table.dtype == np.float32 and has_float64()


def narrowed(result: Tree) -> Tree:
    """Round a result to float32: it was choosing the features that needed more digits."""
    with np.errstate(over="ignore"):  # a loss may overflow, as it does when fitted in float32
        return jax.tree.map(lambda a: a.astype(np.float32) if a.dtype == np.float64 else a, result)


def on_device_of_rows(data: Data) -> contextlib.AbstractContextManager[object]:
    """Return the context whose default device is the one that holds the rows, if any does."""
    return on_device_of(data.stored.values if isinstance(data.stored, Resident) else None)


def rows_of(data: Data, sizes: SizeClass | None = None) -> Rows:
    """Return a kernel's rows, padded to a size class; without one, only some rows are added."""
    rows = Rows(
        X=data.table.matrix(data.stored), y=data.y, weights=data.weights, offset=data.offset
    )
    if sizes is None:
        return rows.resize(padded_rows(len(data.weights)))
    return rows.resize(sizes.rows, sizes.columns)


def kernel_weighting(
    data: Data, sizes: SizeClass | None = None, weighting: str = "auto"
) -> str | np.ndarray:
    """Return a kernel's ``weighting``, for the rows of `rows_of`.

    One chunk cannot settle the estimator's ``weighting``: the moments of all of them do.
    """
    if data.is_chunk:
        return weighting
    if data.factors is None:
        return "counts"
    n_rows = padded_rows(len(data.weights)) if sizes is None else sizes.rows
    return np.pad(data.factors, (0, n_rows - len(data.factors))) if data.is_dense else data.factors


def run_kernel(estimator: Verbose, kernel: Callable[..., Tree], rows: Rows) -> Tree:
    """Call a kernel, under a progress bar if one is wanted, and bring its result to the host."""
    with progress_bar(estimator) as progress, one_blas_thread():
        # Ctrl-C is heard only between compiled calls, and asking for progress splits a fit into
        # several. A small fit soon ends anyway, and would be slowed.
        if progress is None and _size_of(rows.X, rows.y) >= _LARGE_INPUT:
            progress = _silently
        return to_host(
            kernel(rows.X, rows.y, weights=rows.weights, **rows.offsets, progress=progress)
        )


def _size_of(X: object, y: object) -> int:
    """Return the cells of X or, if those are more, of a classifier's scores."""
    cells = sum(getattr(part, "size", 0) for part in (X if isinstance(X, tuple) else [X]))
    if isinstance(y, np.ndarray) and y.dtype.kind == "i":
        return max(cells, y.size * int(y.max()))
    return cells


def _silently(done: int, total: int) -> None:
    """Take a report of progress, and show nothing."""


def to_host(result: Tree) -> Tree:
    """Return a result with NumPy leaves, which keep float64 through pickling."""
    return jax.tree.map(np.array, jax.device_get(result))


@contextlib.contextmanager
def progress_bar(estimator: Verbose) -> Iterator[Progress | None]:
    """Give a kernel's ``progress`` callback, or None for a silent run."""
    if not estimator.verbose:
        yield None
        return
    from tqdm.auto import tqdm

    with tqdm(desc=type(estimator).__name__, unit="step") as bar:

        def show(done: int, total: int) -> None:
            bar.total = max(total, done)
            bar.update(done - bar.n)

        yield show
