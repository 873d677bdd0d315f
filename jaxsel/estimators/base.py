"""What every estimator shares: an all-or-nothing fit, its status, and selecting columns."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator
from typing import Generic, Self, TypeVar, cast, dataclass_transform

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxsel._core.forks import require_own_runtime
from jaxsel._core.notices import each_once, warn
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike
from jaxsel._data.chunks import Chunk
from jaxsel._data.moments import moments
from jaxsel._data.rows import Rows
from jaxsel._models.survival import concordance, read_survival
from jaxsel.estimators import conventions
from jaxsel.estimators._inputs.stream import read_stream
from jaxsel.estimators._inputs.table import describe_inputs, read_training
from jaxsel.estimators.device import (
    can_widen,
    narrowed,
    on_device_of_rows,
    precision,
    rows_of,
    run_kernel,
)
from jaxsel.estimators.plan import FitPlan, Result
from jaxsel.linalg import audit
from jaxsel.serving.predictor import Predictor
from jaxsel.serving.sequential import Sequential
from jaxsel.tables.targets import read_weights
from jaxsel.tables.training import Data, TableOptions
from jaxsel.tables.types import TableLike

Class = TypeVar("Class")


@dataclass_transform(kw_only_default=True, eq_default=False)
def parameters(kind: type[Class]) -> type[Class]:
    """Write scikit-learn's keyword-only constructor from a class's annotated attributes."""
    return dataclasses.dataclass(kw_only=True, eq=False, repr=False)(kind)


class Estimator(Predictor, SelectorMixin, BaseEstimator):
    """Keeps the columns in its ``support_``. A fit either completes or changes nothing."""

    stop_reason_: str
    _fitted_names: frozenset[str] = frozenset()

    @property
    def classes_(self) -> np.ndarray:
        """A classifier's labels. Assigning others, in the same order, renames its answers."""
        return super().classes_

    @classes_.setter
    def classes_(self, labels: ArrayLike) -> None:
        self.table_ = dataclasses.replace(self.table_, classes=np.asarray(labels))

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
        return self._selected(X, conventions.output_kind(self))

    def _get_support_mask(self) -> np.ndarray:
        self._require_fitted()
        return self.support_

    def _require_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            check_is_fitted(self)  # for its error

    @contextlib.contextmanager
    def _refitted(self) -> Iterator[Self]:
        """Give an unfitted twin, and take over its fit if the block ends without an error.

        Only what the last fit set is dropped: all else is the user's, or scikit-learn's.
        """
        require_own_runtime()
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
    """Fits one kernel to a table, as a ``jaxsel.model_selection.protocol.PathEstimator``.

    A subclass writes ``plan_fit`` and ``_unpack``, and may add to ``_table_options``.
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
        with self._refitted() as new, on_device_of_rows(data), precision(data.table.dtype):
            describe_inputs(new, data.table)
            if result is None:
                result = new._run(data)
            result = new._reviewed(result, data)
            hit_floor = np.any(result.status == Status.ROUNDING)
            if hit_floor and can_widen(data):
                with precision(np.float64):
                    result = narrowed(new._run(data.widened()))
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
        if "coef_" not in vars(self) or not audit.hides_a_feature(self.coef_, data):
            return result
        marked = np.full_like(result.status, Status.ROUNDING)
        return jax.tree.map(lambda leaf: marked if leaf is result.status else leaf, result)

    def _table_options(self) -> TableOptions:
        """Return how to read the table. A parameter with the name of an option sets that option."""
        names = {field.name for field in dataclasses.fields(TableOptions)} & vars(self).keys()
        return TableOptions(**{name: getattr(self, name) for name in names})

    def _accept(self, result: Result, data: Data | None = None) -> None:
        self._report(result.status, data)
        self._unpack(result)
        if data is not None and "coef_" in vars(self):
            audit.warn_of_dependent_columns(self.coef_, data)

    def _unpack(self, result: Result) -> None:
        """Set the fitted attributes from a kernel's result, whose leaves are NumPy arrays."""
        raise NotImplementedError

    def __sklearn_tags__(self) -> Tags:
        tags, options = super().__sklearn_tags__(), self._table_options()
        tags.input_tags.allow_nan = options.takes_gaps
        return tags


class AtBudget(Sequential):
    """A ``transform`` that scikit-learn does not wrap, so its column names follow the budget."""

    def transform(self, X: TableLike, *, budget: float | None = None) -> TableLike:
        """Keep the columns that a budget pays for, as they are.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)
            Under a budget, a frame need hold only those columns.
        budget : float, optional
            By default the one that the model was fitted with, if any.

        Returns
        -------
        array, sparse matrix or frame of shape (m, selected)
        """
        return Estimator.transform(cast(Estimator, self._at_budget(budget)), X)


def score_of_predict(
    self: Estimator, X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None = None
) -> float:
    """Return the accuracy of `predict`, or for a regression its R²."""
    return score_of(self, self.predict(X), y, sample_weight)


def score_at_budget(
    self: Estimator,
    X: TableLike,
    y: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    budget: ArrayLike | None = None,
) -> float:
    """Return the accuracy of `predict` at a budget, or for a regression its R²."""
    return score_of(self, self.predict(X, budget=budget), y, sample_weight)


def score_of(model: Estimator, answers: Array, y: ArrayLike, weights: ArrayLike | None) -> float:
    """Score some answers. True labels may differ from the classes in case and spaces."""
    if model.table_.is_survival:
        if len(y := read_survival(y)) != len(answers):
            raise ValueError(f"y has {len(y)} rows, but X has {len(answers)}.")
        return concordance(y, np.asarray(answers), read_weights(weights, len(y), float))
    if model.table_.classes is None:
        return conventions.r2_score(y, answers, sample_weight=weights)
    return conventions.accuracy_score(model.table_.respelt(y), answers, sample_weight=weights)


Fitted = TypeVar("Fitted", bound=Selector)


@each_once()
def fit_chunks_by_moments(self: Fitted, chunks: Iterable[Chunk]) -> Fitted:
    """Fit from more rows than memory holds, in one pass that keeps only their moments.

    It needs least squares with straight lines, and takes neither an offset nor signs.

    The first chunk fixes the columns, the means that fill gaps, and the levels of any category
    whose type does not declare them. Levels that occur only once in it are kept, unless the column
    looks like an identifier. A level that comes later is read as a gap, which needs ``missing``,
    and the stream is refused once over 5% of its rows have such levels. Wild values are judged in
    each chunk by its own rows, so a column may drift.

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
                    needed = (
                        "loss='squared' and no signs"
                        if hasattr(self, "loss")
                        else "learner='linear'"
                    )
                    raise ValueError(f"fit_chunks keeps only moments, so it needs {needed}.")
                with on_device_of_rows(data), precision(data.table.dtype):
                    rows = rows_of(data)
                    # Chunks may lie on any device.
                    if isinstance(X := rows.X, jax.Array) and X.committed:
                        total = jax.device_put(total, X.sharding)
                    total = (moments if total is None else total.add)(
                        X, rows.y, weights=rows.weights
                    )
                sample = data.sample(sample)
        except ValueError as error:
            error.moments = total  # type: ignore[attr-defined]
            raise
        assert total is not None and sample is not None
        with precision(new.table_.dtype):
            result = run_kernel(new, plan.kernel, Rows(X=total, y=None, weights=None))
            new._accept(new._reviewed(plan.trim(result), sample), sample)
    return self
