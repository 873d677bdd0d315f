"""Running an estimator's kernel on many weightings of the same rows, in one compiled program.

Refits of a small table, and all refits on an accelerator, advance in lockstep and share each pass
over X. On a CPU the batches are dealt out to threads, and the halves of a large dense table run one
by one, each on a copy of its rows.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import MetaEstimatorMixin, clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRequest

from jaxsel._core.batching import batch_size, map_in_batches
from jaxsel._core.compiling import compiled
from jaxsel._core.notices import warn
from jaxsel._core.pytree import Record, static
from jaxsel._core.sizes import Bounded, round_up
from jaxsel._core.status import Status
from jaxsel._core.threads import across_cores, n_threads, one_blas_thread
from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import Array, ArrayLike, PyTree
from jaxsel._data.dense import Dense
from jaxsel._data.matrix import Matrix, as_matrix
from jaxsel._data.rows import Rows
from jaxsel.estimators import conventions
from jaxsel.estimators._inputs.table import describe_inputs
from jaxsel.estimators.base import Estimator
from jaxsel.estimators.device import can_widen, precision, progress_bar
from jaxsel.estimators.linear import LinearSelector
from jaxsel.estimators.plan import FitPlan
from jaxsel.model_selection.protocol import Path, PathEstimator
from jaxsel.tables.training import Data
from jaxsel.tables.types import TableLike

Item = TypeVar("Item")
Summary = TypeVar("Summary")

_REFITS_A_CALL = 32
_MOST_REFITS, _MOST_LISTED_ROWS = 100_000, 2**27
_MOST_COPIED = 0.6  # of the rows


class Kernel(Record):
    """A kernel with its options, as a pytree: equal options share one compiled program."""

    function: Callable[..., Path] = static()
    options: tuple[tuple[str, Hashable], ...] = static()
    arrays: dict[str, PyTree]

    @classmethod
    def of(cls, kernel: "functools.partial[Path]") -> Self:
        """Make real arrays, masks, layouts, limits and keys data, and the rest static."""
        given = kernel.keywords.items()
        arrays = {k: v for k, v in given if _is_data(v)}
        options = tuple((k, _frozen(v)) for k, v in given if k not in arrays)
        return cls(function=kernel.func, options=options, arrays=arrays)

    def on(self, rows: jax.Array) -> Self:
        """Return the kernel for some of the rows."""
        own = {k: v[rows] if k == "weighting" else v for k, v in self.arrays.items()}
        return self.replace(arrays=own)

    def runs_like(self, other: Self) -> bool:
        """Tell whether another kernel of the same estimator has the same options and limits."""
        return self._static_parts_and_limits() == other._static_parts_and_limits()

    def _static_parts_and_limits(self) -> tuple[object, list[object]]:
        parts = jax.tree.leaves(self, is_leaf=lambda part: isinstance(part, Bounded))
        limits = [np.asarray(part.value).tolist() for part in parts if isinstance(part, Bounded)]
        return jax.tree.structure(self), limits

    def __call__(self, rows: Rows) -> Path:
        given = dict(self.options) | self.arrays | rows.offsets
        return self.function(rows.X, rows.y, weights=rows.weights, **given)


def require_few_refits(count: int, n_rows: int, argument: str) -> None:
    """Refuse more refits than could be listed or run, such as the folds of ``LeavePOut(5)``."""
    if count > (most := min(max(_MOST_LISTED_ROWS // n_rows, 1000), _MOST_REFITS)):
        raise ValueError(f"{argument} asks for over {most} refits of {n_rows} rows; use fewer.")


def _is_data(option: object) -> bool:
    return isinstance(option, jax.Array | Record) or (
        isinstance(option, np.ndarray) and option.dtype.kind in "fb"
    )


def _frozen(option: object) -> Hashable:
    option = option.tolist() if isinstance(option, np.ndarray) else option
    return tuple(map(_frozen, option)) if isinstance(option, list) else option


@compiled("summarise", "n_rows")
def _refit_all(
    kernel: Kernel,
    rows: Rows,
    weights: tuple[Array, ...],
    summarise: Callable[..., Summary],
    n_rows: int,
) -> tuple[jax.Array, Summary]:
    """Refit under each weighting; if ``n_rows`` is not 0, on a copy of the rows with weight."""

    def refit(own: tuple[jax.Array, ...]) -> tuple[jax.Array, Summary]:
        training = weighted = rows.replace(weights=own[0])
        fit = kernel
        if n_rows:
            kept = jnp.argsort(own[0] == 0, stable=True)[:n_rows]
            training, fit = jax.tree.map(lambda values: values[kept], training), kernel.on(kept)
        path = fit(training)
        return path.status, summarise(path, weighted, *own[1:])

    return map_in_batches(refit, weights, item_size=_refit_size(rows.X, n_rows))


def _refit_size(matrix: Matrix, n_copied_rows: int) -> int:
    """Return roughly how many numbers a refit works on, beside those that all refits share."""
    return 32 * sum(matrix.shape) + n_copied_rows * matrix.shape[1]


def _rows_to_copy(matrix: Matrix, weights: Iterable[np.ndarray]) -> int:
    """Return a length that holds any weighting's rows, if copying those out pays; else 0."""
    n, p = matrix.shape
    # Where many refits run together, they share each pass over X instead.
    if not isinstance(matrix, Dense) or n * p <= block_sizes().batch_elements:
        return 0
    needed = round_up(max(int(np.count_nonzero(own)) for own in weights), 16)
    return needed if needed <= _MOST_COPIED * n else 0


class _NeedsFloat64(Exception):
    """Rounding ended a refit, and the whole fit may start again with more digits."""


class MetaSelector(MetaEstimatorMixin, Estimator):
    """A selector that takes the data that another does."""

    estimator: Any

    def get_metadata_routing(self) -> MetadataRequest:
        """Return scikit-learn's requests: what is not set here, the estimator decides."""
        request = super().get_metadata_routing()
        conventions.adopt_request(request, "fit", self.estimator, "fit")
        return request

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        tags.input_tags, tags.target_tags = inner.input_tags, inner.target_tags
        return tags


class Resampler(MetaSelector):
    """A selector that refits another on weighted copies of its rows."""

    estimator: PathEstimator
    verbose: bool

    def _unfitted(self) -> PathEstimator:
        if not isinstance(self.estimator, PathEstimator):
            raise TypeError(
                f"{type(self).__name__} needs a jaxsel estimator of tables, "
                f"not {type(self.estimator).__name__}; for others, use GridSearchCV."
            )
        return clone(self.estimator)

    def _read_training(
        self, X: TableLike, y: ArrayLike | None, weights: ArrayLike | None, offset: ArrayLike | None
    ) -> Data:
        inner = self._unfitted()
        if offset is None:
            return inner.read_training(X, y, weights)
        if not isinstance(inner, LinearSelector):
            raise TypeError(f"{type(inner).__name__} takes no offset; anytime and FoBa models do.")
        return inner.read_training(X, y, weights, offset)

    def _fit_to(self, data: Data, fit: Callable[[Self, Data], None]) -> Self:
        """Become an unfitted twin after ``fit(twin, data)``; in float64 if float32 falls short."""
        try:
            with self._refitted() as new, precision(data.table.dtype):
                describe_inputs(new, data.table)
                fit(new, data)
        except _NeedsFloat64:
            return self._fit_to(data.widened(), fit)
        return self

    def _resample(
        self,
        plan: FitPlan[Path],
        data: Data,
        items: Sequence[Item],
        weights_of: Callable[[Item], Iterable[np.ndarray]],
        summarise: Callable[..., Summary],
    ) -> Iterator[Summary]:
        """Yield ``summarise(path, rows, *other weights)``, stacked, for batches of the items.

        ``weights_of(item)`` gives the weights to train with, and then any others.
        """
        kernel, rows = Kernel.of(plan.kernel), plan.rows(data)
        matrix, padding = as_matrix(rows.X), (0, len(rows.weights) - len(data.weights))
        rows = rows.replace(X=matrix, weights=None)
        n_rows = _rows_to_copy(matrix, (next(iter(weights_of(item))) for item in items))
        most = min(batch_size(_refit_size(matrix, n_rows)), _REFITS_A_CALL)
        size = -(-len(items) // -(-len(items) // most))

        def refit(start: int) -> tuple[jax.Array, Summary]:
            batch = [
                [np.pad(w, padding) for w in weights_of(item)]
                for item in items[start : start + size]
            ]
            weights = np.array(batch + batch[-1:] * (size - len(batch)), matrix.dtype)
            return _refit_all(kernel, rows, tuple(weights.swapaxes(0, 1)), summarise, n_rows)

        starts, gravest = range(0, len(items), size), Status.RUNNING.value
        threads = n_threads(sum(leaf.nbytes for leaf in jax.tree.leaves(matrix)))
        calls = across_cores(refit, starts, threads)
        with progress_bar(self) as progress, one_blas_thread(), contextlib.closing(calls):
            for start, results in zip(starts, map(jax.device_get, calls), strict=True):
                count = min(size, len(items) - start)
                statuses, summary = jax.tree.map(operator.itemgetter(slice(count)), results)
                gravest = max(gravest, statuses.max())
                if Status(gravest).is_error:
                    break
                if progress is not None:
                    progress(start + count, len(items))
                yield summary
        self._review(Status(gravest), data)

    def _review(self, gravest: Status, data: Data) -> None:
        """Raise or warn for the gravest status of the refits; reaching a path's end is no fault."""
        if gravest.is_error:
            self._report(gravest, data)
        if gravest == Status.ROUNDING and can_widen(data):
            raise _NeedsFloat64
        if gravest > Status.STEP_CAP:
            warn(f"in a refit, {self._explain(gravest)}.", ConvergenceWarning)
