"""What every estimator shares: reading data, an all-or-nothing fit, and selecting columns."""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Self

import numpy as np
import sklearn
from sklearn.base import BaseEstimator, is_classifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags, check_array, column_or_1d, get_tags
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsel._core.checks import check_option, check_weights
from jaxsel._core.status import Status
from jaxsel.estimators.device import check_dtype, precision, progress_bar, to_host, with_padding
from jaxsel.estimators.encoding import Encoding, take_columns
from jaxsel.estimators.features import Features

_LARGE_INPUT = 2**16


def _silently(done: int, total: int) -> None:
    """Take a report of progress, and show nothing."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data:
    """Training rows as numbers on the host. A classifier's y holds positions in ``classes_``."""

    codes: Any
    y: Any
    weights: np.ndarray


class Estimator(BaseEstimator):
    """An estimator whose fit either completes or changes nothing."""

    stop_reason_: str

    @contextlib.contextmanager
    def _refitted(self) -> Iterator[Self]:
        """Give an unfitted twin, and become it if the block ends without an error."""
        twin = type(self)(**self.get_params(deep=False))
        yield twin
        settings = ("_sklearn_output_config", "_metadata_request", "_parent_callback_ctx")
        self.__dict__ = {k: v for k, v in vars(self).items() if k in settings} | vars(twin)

    def _report(self, codes: Any) -> None:
        """Set ``stop_reason_`` from the gravest of some statuses, and warn or raise for it."""
        status = Status(int(np.max(codes)))
        if status.is_error:
            raise ValueError(f"{type(self).__name__} cannot be fitted: {status.message}.")
        if status.is_warning:
            warnings.warn(f"{status.message}.", ConvergenceWarning, stacklevel=4)
        self.stop_reason_ = status.message


class ColumnFilter(SelectorMixin, Estimator):
    """An estimator that keeps the columns in its ``support_``."""

    support_: np.ndarray

    def transform(self, X: Any) -> Any:
        """Keep the selected columns, as they are.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)

        Returns
        -------
        array, sparse matrix or frame of shape (m, selected)
        """
        self._check_transformable(X)
        with sklearn.config_context(assume_finite=True), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X (has|does not have valid) feature names")
            return super().transform(X)

    def _check_transformable(self, X: Any) -> None:
        raise NotImplementedError

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self, "support_")
        return self.support_


class Selector(ColumnFilter):
    """An estimator of tables. A subclass writes `_kernel` and `_unpack`.

    The parameters ``groups``, ``always``, ``exclude``, ``missing``, ``dtype`` and ``verbose`` are
    handled here, where a subclass has them.
    """

    # The parameter that picks a point on the path, if there is a path: see `_path_points`.
    _path_parameter: ClassVar[str | None] = None
    # The parameter that ends the path after a number of features, if there is one.
    _size_parameter: ClassVar[str | None] = None

    classes_: np.ndarray
    _encoding: Encoding
    _features: Features

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Select features and fit the model.

        Parameters
        ----------
        X : array, sparse matrix, or pandas or polars frame of shape (n, p)
        y : array of shape (n,), or (n, t) where several targets are accepted
        sample_weight : array of shape (n,), optional
            An integer weight equals repeating the row.

        Returns
        -------
        self
        """
        with self._refitted() as new:
            new._fit(new._read_training(X, y, sample_weight))
        return self

    def _fit(self, data: Data) -> None:
        with precision(self._encoding.dtype):
            result = self._run(self._kernel(), *self._kernel_inputs(data))
        self._require_usable(result.status, data)
        self._accept(result)

    def _kernel(self) -> "functools.partial[Any]":
        """Return a kernel with its options, to be called as ``(X, y, weights=, progress=)``."""
        raise NotImplementedError

    def _unpack(self, result: Any) -> None:
        """Set the fitted attributes from a kernel's result, whose leaves are NumPy arrays."""
        raise NotImplementedError

    def _path_points(self, result: Any) -> np.ndarray:
        """Return the values of the path parameter worth comparing, from the empty model up."""
        raise NotImplementedError

    def _matrix(self, codes: Any) -> Any:
        """Return the kernel's X: by default, with one column for each level of a category."""
        return self._encoding.expand(codes)

    def _kernel_inputs(self, data: Data) -> tuple[Any, Any, np.ndarray]:
        return with_padding(self._matrix(data.codes), data.y, data.weights)

    def _run(self, kernel: Any, X: Any, y: Any, weights: Any) -> Any:
        with progress_bar(type(self).__name__, getattr(self, "verbose", False)) as progress:
            # Ctrl-C is heard only between compiled calls, so a long fit is run in chunks.
            if progress is None and getattr(X, "size", 0) >= _LARGE_INPUT:
                progress = _silently
            return to_host(kernel(X, y, weights=weights, progress=progress))

    def _require_usable(self, status: Any, data: Data) -> None:
        # Kernels notice NaN for free, so X is searched only to name the column.
        if np.any(status >= Status.NON_FINITE):
            self._require_finite(data.codes)

    def _accept(self, result: Any) -> None:
        self._report(result.status)
        with precision(self._encoding.dtype):
            self._unpack(result)

    def _read_training(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Data:
        """Learn the columns, the groups and the classes, and return the data as numbers."""
        missing = getattr(self, "missing", "error")
        check_option("missing", missing, ("error", "mean"))
        encoding, codes = Encoding.learn(X, check_dtype(getattr(self, "dtype", None)))
        validate_data(self, X, skip_check_array=True)
        self._encoding = encoding
        given = (getattr(self, name, None) for name in ("groups", "always", "exclude"))
        self._features = Features.resolve(encoding, *given)
        weights = self._read_weights(sample_weight, codes.shape[0])
        y = self._check_targets(y, len(weights))
        if is_classifier(self):
            self._learn_classes(y[weights > 0] if classes is None else np.asarray(classes))
        if missing == "mean":
            encoding.require_finite(codes, gaps=True)
            self._encoding = encoding.with_means(codes, weights)
        return Data(codes=codes, y=self._encode_targets(y, weights), weights=weights)

    def _read_chunks(self, chunks: Iterable[Any], classes: Any = None) -> Iterator[Data]:
        """Read ``(X, y)`` or ``(X, y, sample_weight)`` pairs; the first fixes the columns."""
        number = -1
        for number, chunk in enumerate(chunks):
            try:
                if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3):
                    raise ValueError("it must be (X, y) or (X, y, sample_weight).")
                X, y, weights = (*chunk, None)[:3]
                if number == 0:
                    data = self._read_training(X, y, weights, classes)
                else:
                    codes = self._read_like_training(X)
                    weights = self._read_weights(weights, codes.shape[0])
                    y = self._encode_targets(self._check_targets(y, len(weights)), weights)
                    data = Data(codes=codes, y=y, weights=weights)
                self._require_finite(data.codes)
            except ValueError as error:
                raise ValueError(f"chunk {number}: {error}") from None
            yield data
        if number < 0:
            raise ValueError("chunks is empty; a generator can be read only once.")

    def _read_weights(self, sample_weight: Any, n_rows: int) -> np.ndarray:
        weights = None if sample_weight is None else np.asarray(sample_weight)
        weights = check_weights(weights, n_rows, self._encoding.dtype, "sample_weight")
        if self._uses_criterion and weights.sum() < np.count_nonzero(weights) / 4:
            warnings.warn(
                f"sample_weight sums to {weights.sum():.3g} over {n_rows} rows, and the criterion "
                "takes that sum as the sample size; scale the weights to mean 1.",
                stacklevel=4,
            )
        return weights

    def _check_targets(self, y: Any, n_rows: int) -> Any:
        name, tags = type(self).__name__, get_tags(self).target_tags
        if not tags.required:
            return None
        if y is None:
            raise ValueError(f"{name} requires y to be passed, but the target y is None.")
        dtype = None if is_classifier(self) else self._encoding.dtype
        y = check_array(y, ensure_2d=False, dtype=dtype, input_name="y", estimator=self)
        if len(y) != n_rows:
            raise ValueError(f"y has {len(y)} rows, but X has {n_rows}.")
        return y if tags.multi_output else column_or_1d(y, warn=True)

    def _learn_classes(self, labels: np.ndarray) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The number of unique classes")
            check_classification_targets(labels)
        self.classes_ = np.unique(labels)
        if len(self.classes_) < 2:
            raise ValueError(
                f"y holds only one class, {self.classes_.tolist()[0]!r}; at least two are needed."
            )

    def _encode_targets(self, y: Any, weights: np.ndarray) -> Any:
        if not is_classifier(self):
            return y
        position = np.searchsorted(self.classes_, y).clip(max=len(self.classes_) - 1)
        for label in y[(self.classes_[position] != y) & (weights > 0)][:1].tolist():
            raise ValueError(f"y holds the new class {label!r}; list all of them in classes.")
        return position.astype(np.int32)

    def _read(self, X: Any) -> Any:
        """Return the codes of new rows, not yet checked for gaps."""
        check_is_fitted(self, "support_")
        return self._read_like_training(X)

    def _read_like_training(self, X: Any) -> Any:
        if hasattr(X, "columns"):  # wrong names explain more than what they would cause
            validate_data(self, X, reset=False, skip_check_array=True)
            return self._encoding.read(X)
        codes = self._encoding.read(X)
        validate_data(self, codes, reset=False, skip_check_array=True)
        return codes

    def _require_finite(self, codes: Any, columns: Any = None) -> None:
        """Refuse infinity, and NaN unless this estimator takes gaps."""
        self._encoding.require_finite(codes, columns, gaps=self._takes_gaps)

    @property
    def _takes_gaps(self) -> bool:
        return getattr(self, "missing", "error") == "mean"

    def _take(self, codes: Any, columns: Any) -> np.ndarray:
        """Return a few of the expanded columns, dense and checked."""
        source = self._encoding.source[columns]
        taken = take_columns(codes, source)
        self._require_finite(taken, source)
        return self._encoding.expand_some(taken, columns)

    def _support_of(self, columns: Any) -> np.ndarray:
        """Return the mask of input columns behind some expanded columns, padding aside."""
        support = np.zeros(self._encoding.n_columns, bool)
        support[self._encoding.source[columns[columns >= 0]]] = True
        return support

    @property
    def _needs_only_moments(self) -> bool:
        """Whether the kernel takes `jaxsel.linalg.Moments` in place of the rows."""
        return False

    @property
    def _uses_criterion(self) -> bool:
        """Whether the fit takes the sum of the weights as a sample size."""
        return False

    def _check_transformable(self, X: Any) -> None:
        self._check_rows(self._read(X))

    def _check_rows(self, codes: Any) -> None:
        """Check the values of rows to predict or transform."""
        self._require_finite(codes)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.input_tags.allow_nan = self._takes_gaps
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
