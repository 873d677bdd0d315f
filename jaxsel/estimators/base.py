"""What every estimator shares: an all-or-nothing fit, its status, and selecting columns."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Self, TypeVar, dataclass_transform

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxsel._core.memory import require_memory
from jaxsel._core.notices import each_once, warn
from jaxsel._core.sizes import SizeClass
from jaxsel._core.status import Status
from jaxsel._core.types import ArrayLike
from jaxsel._data.chunks import Chunk
from jaxsel._data.matrix import MatrixLike
from jaxsel._data.moments import moments
from jaxsel.estimators import conventions, digits
from jaxsel.estimators._inputs.containers import kept_columns, take_columns
from jaxsel.estimators._inputs.reading import describe_inputs, read_stream, read_training
from jaxsel.estimators._inputs.table import Data, Table, TableOptions
from jaxsel.estimators._inputs.types import Codes, Label, TableLike
from jaxsel.estimators.device import Reported, Verbose, beside, kernel_inputs, precision, run_kernel

Class = TypeVar("Class")
Result = TypeVar("Result", bound=Reported)


@dataclass_transform(kw_only_default=True, eq_default=False)
def parameters(kind: type[Class]) -> type[Class]:
    """Write scikit-learn's keyword-only constructor from a class's annotated attributes."""
    return dataclasses.dataclass(kw_only=True, eq=False, repr=False)(kind)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitPlan(Generic[Result]):
    """What an estimator will run on a table, and how to walk along the resulting path."""

    kernel: "functools.partial[Result]"  # called as (X, y, weights=, progress=)
    parameter: str  # of the estimator, which picks a point on the path
    points: Callable[[Result], np.ndarray]  # its values that are worth comparing, smallest first
    size_parameter: str | None = None  # which ends the path after a number of features
    takes_moments: bool = False  # whether `jaxsel.linalg.Moments` will do in place of the rows
    takes_indicators: bool = False  # whether classes come as columns of 0 and 1, not as numbers
    selects_columns: bool = True  # and not, say, pairs of them
    budgeted: bool = False  # whether columns that are not selected may hold anything
    may_grow: bool = False  # whether the kernel goes on past its cap, unless it is under `vmap`
    sizes: SizeClass | None = None  # that X is padded to; without it, only some rows are added
    trim: Callable[[Result], Result] = lambda result: result  # takes the padding off, on the host
    extend: Callable[[Result], Result] = lambda result: result  # may give a longer path instead
    # Where the kernel's result is not the whole model, each fold gets an estimator of its own.
    # This gives the mean loss of such a fitted estimator at some points, on held-out data.
    fold_losses: Callable[[Any, Data, np.ndarray], np.ndarray] | None = None

    def inputs(self, data: Data) -> tuple[MatrixLike, np.ndarray | None, np.ndarray]:
        """Return the kernel's X, y and weights."""
        if self.takes_indicators and data.y is not None:
            count, n = data.table.n_classes, len(data.y)
            job = f"Fitting {count} classes to {n} rows"
            require_memory(
                count * (8.0 * n + 40.0 * count), float, job, "merge classes", on_host=True
            )
            y = data.y if count == 2 else data.y[:, None] == np.arange(count)
            data = dataclasses.replace(data, y=y.astype(data.table.dtype))
        return kernel_inputs(data, self.sizes)

    def run(self, estimator: Verbose, data: Data) -> Result:
        """Return the path of all the rows."""
        return self.extend(self.trim(run_kernel(estimator, self.kernel, *self.inputs(data))))

    @property
    def is_plain_least_squares(self) -> bool:
        """Whether a finished fit leaves a residual that no column explains: a ridge does not."""
        return self.takes_moments and not self.kernel.keywords.get("ridge")


class Estimator(SelectorMixin, BaseEstimator):
    """Keeps the columns in its ``support_``. A fit either completes or changes nothing."""

    table_: Table
    support_: np.ndarray
    stop_reason_: str
    _budgeted = False
    _fitted_names: frozenset[str] = frozenset()

    @property
    def classes_(self) -> np.ndarray:
        """A classifier's labels. Assigning others, in the same order, renames its answers."""
        if self.table_.classes is None:
            raise AttributeError(f"{type(self).__name__} has no classes_.")
        return self.table_.classes

    @classes_.setter
    def classes_(self, labels: ArrayLike) -> None:
        self.table_ = dataclasses.replace(self.table_, classes=np.asarray(labels))

    @property
    def outliers_(self) -> dict[Label, dict[str, float]]:
        """What was done with each column that held wild values in training, by name or index.

        ``gaps`` counts the cells outside ``low`` and ``high``, which are read as missing, and
        ``clipped`` those that were moved to ``floor`` or ``ceiling``. New rows are read likewise.
        """
        return self.table_.outliers()

    @property
    def dropped_rows_(self) -> np.ndarray:
        """The training rows that were left out because their target is a wild value."""
        return np.array(self.table_.dropped_rows, int)

    def transform(self, X: TableLike) -> TableLike:
        """Keep the selected columns, as they are.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)

        Returns
        -------
        array, sparse matrix or frame of shape (m, selected)
        """
        self._read_checked(X := self._completed(X))
        if not self.support_.any():
            warn("No features were selected, so the result has no columns.")
        return kept_columns(X, np.flatnonzero(self.support_), conventions.output_kind(self))

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.support_

    def _read(self, X: TableLike) -> Codes:
        """Return the codes of new rows, not yet checked for gaps."""
        check_is_fitted(self)
        return self.table_.read(self, X)

    def _completed(self, X: TableLike) -> TableLike:
        """Under a budget, take a frame that holds only the columns paid for."""
        check_is_fitted(self)
        return self.table_.completed(X, self.support_) if self._budgeted else X

    def _read_checked(self, X: TableLike, *, checked_later: ArrayLike = ()) -> Codes:
        """Return the codes of new rows. Under a budget, only the columns paid for are checked.

        The caller may name some of those that it will gather and check itself.
        """
        codes = self._read(self._completed(X))
        if self._budgeted:
            paid = np.setdiff1d(np.flatnonzero(self.support_), checked_later)
            self.table_.require_finite(take_columns(codes, paid), paid)
        else:
            self.table_.require_finite(codes)
        return codes

    @contextlib.contextmanager
    def _refitted(self) -> Iterator[Self]:
        """Give an unfitted twin, and take over its fit if the block ends without an error.

        Only what the last fit set is dropped: all else is the user's, or scikit-learn's.
        """
        twin = type(self)(**self.get_params(deep=False))
        unfitted = set(vars(twin))
        yield twin
        fitted = {k: v for k, v in vars(twin).items() if k not in unfitted}
        stale = self._fitted_names | {"_budgeted"}  # which a copy at a budget gains after its fit
        kept = {k: v for k, v in vars(self).items() if k not in stale}
        self.__dict__ = kept | fitted | {"_fitted_names": frozenset(fitted)}

    def _report(self, statuses: ArrayLike, data: Data | None = None) -> None:
        """Set ``stop_reason_`` from the gravest of some statuses, and warn or raise for it."""
        message = self._explain(status := Status(int(np.max(statuses))))
        if status.is_error:
            if data is not None:  # kernels notice NaN for free, so X is searched only to name it
                data.table.require_finite(data.stored)
            raise ValueError(f"{type(self).__name__} cannot be fitted: {message}.")
        if status.is_warning:
            warn(f"{message}.", ConvergenceWarning)
        self.stop_reason_ = message

    def _explain(self, status: Status) -> str:
        """Return a status's message, with only the remedies that this estimator offers."""
        return status.message_for({name.split("__")[-1] for name in self.get_params()})

    def __sklearn_is_fitted__(self) -> bool:
        return "stop_reason_" in vars(self)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


class Selector(Estimator, Generic[Result]):
    """Fits one kernel to a table, as a `jaxsel.model_selection.protocol.PathEstimator`.

    A subclass writes `_table_options`, `plan_fit` and `_unpack`.
    """

    verbose: bool = False

    @each_once()
    def fit(
        self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Select features and fit the model.

        Parameters
        ----------
        X : array, sparse matrix, or pandas or polars frame of shape (n, p)
        y : array of shape (n,), or (n, t) where several targets are accepted
        sample_weight : array of shape (n,), optional
            A whole weight equals repeating the row; see the estimator's ``weighting``.

        Returns
        -------
        self
        """
        return self.fit_read(self.read_training(X, y, sample_weight))

    def read_training(
        self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Data:
        """Return the arguments of `fit` as numbers, with their table; nothing is fitted."""
        return read_training(self, self._table_options(), X, y, sample_weight)

    def plan_fit(self, data: Data) -> FitPlan[Result]:
        """Return the kernel that the parameters call for on some data."""
        raise NotImplementedError

    def fit_read(self, data: Data, result: Result | None = None) -> Self:
        """Fit to what `read_training` returned, or take over the planned kernel's result on it."""
        with self._refitted() as new, beside(data), precision(data.table.dtype):
            describe_inputs(new, data.table)
            if result is None:
                result = new._run(data)
            result = new._reviewed(result, data)
            hit_floor = np.any(result.status == Status.ROUNDING)
            if hit_floor and digits.can_widen(data, new._table_options().dtype):
                with precision(np.float64):
                    result = digits.narrowed(new._run(digits.widened(data)))
            new._accept(result, data)
        return self

    def _run(self, data: Data) -> Result:
        return self.plan_fit(data).run(self, data)

    def _reviewed(self, result: Result, data: Data) -> Result:
        """Mark a float32 least-squares fit that stopped itself only because of rounding."""
        stopped_itself = np.isin(result.status, (Status.NO_GAIN, Status.CRITERION)).all()
        if data.table.dtype != np.float32 or not stopped_itself:
            return result
        plan = self.plan_fit(data)
        if not plan.is_plain_least_squares or plan.budgeted:
            return result
        self._unpack(result)
        if "coef_" not in vars(self) or not digits.hides_a_feature(self.coef_, data):
            return result
        marked = np.full_like(result.status, Status.ROUNDING)
        return jax.tree.map(lambda leaf: marked if leaf is result.status else leaf, result)

    def _table_options(self) -> TableOptions:
        raise NotImplementedError

    def _accept(self, result: Result, data: Data | None = None) -> None:
        self._report(result.status, data)
        self._unpack(result)
        if data is not None and "coef_" in vars(self):
            digits.warn_of_dependent_columns(self.coef_, data)

    def _unpack(self, result: Result) -> None:
        """Set the fitted attributes from a kernel's result, whose leaves are NumPy arrays."""
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags, options = super().__sklearn_tags__(), self._table_options()
        tags.input_tags.allow_nan = options.takes_gaps
        return tags


def accuracy(
    self: Estimator, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None
) -> float:
    """Return the accuracy of `predict`. Labels may differ from the classes in case and spaces."""
    answers = self.predict(X)
    return conventions.accuracy_score(self.table_.respelt(y), answers, sample_weight=sample_weight)


def r2(
    self: Estimator, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None
) -> float:
    """Return the coefficient of determination of `predict`."""
    return conventions.r2_score(y, self.predict(X), sample_weight=sample_weight)


Fitted = TypeVar("Fitted", bound=Selector)


@each_once()
def fit_chunks_by_moments(self: Fitted, chunks: Iterable[Chunk]) -> Fitted:
    """Fit from more rows than memory holds, in one pass that keeps only their moments.

    The first chunk fixes the columns, the levels of categories, and the means that fill gaps.

    Parameters
    ----------
    chunks : iterable of ``(X, y)`` or ``(X, y, sample_weight)``

    Returns
    -------
    self

    Raises
    ------
    ValueError
        For a bad chunk, which it names. The error's ``moments`` are those of the chunks
        before it, and any least-squares kernel takes them in place of X and y.
    """
    with self._refitted() as new:
        total = sample = None
        try:
            for data in read_stream(new, new._table_options(), chunks):
                if total is None and not (plan := new.plan_fit(data)).takes_moments:
                    raise ValueError(
                        "fit_chunks keeps only moments, so it needs loss='squared' or "
                        "learner='linear'."
                    )
                with beside(data), precision(data.table.dtype):
                    X, y, weights = kernel_inputs(data)
                    assert y is not None
                    if isinstance(X, jax.Array) and X.committed:  # chunks may lie on any device
                        total = jax.device_put(total, X.sharding)
                    total = (moments if total is None else total.add)(X, y, weights=weights)
                sample = digits.sample_of(data, sample)
        except ValueError as error:
            error.moments = total  # type: ignore[attr-defined]
            raise
        assert total is not None and sample is not None
        with precision(new.table_.dtype):
            result = run_kernel(new, plan.kernel, total, None, None)
            new._accept(new._reviewed(plan.trim(result), sample), sample)
    return self
