"""Keeping the features that are chosen on most half-samples."""

import dataclasses
import math
import numbers
from typing import Any, Self

import numpy as np
from sklearn.base import is_classifier
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted

from jaxsel._core.checks import check_count, clip_size
from jaxsel._core.status import Status
from jaxsel.estimators.base import Data
from jaxsel.estimators.device import precision
from jaxsel.estimators.resampling import Resampler


class StabilitySelection(Resampler):
    """Refit an estimator on complementary half-samples, and keep what it picks often.

    A classifier's halves are stratified. A group counts as one feature.

    Parameters
    ----------
    estimator : an anytime, FoBa or boosting regressor or classifier
    max_features : int, optional
        How many features each refit picks at most. By default the most for which the bound on
        false selections is 1, and at least one.
    n_subsamples : int
        An even number: each half-sample is followed by its complement.
    threshold : float
        The least frequency to keep; above 0.5.
    random_state : int or RandomState, optional
    verbose : bool

    Attributes
    ----------
    frequency_ : ndarray of shape (p,)
        The share of the refits that picked each column.
    false_selection_bound_ : float
        ``q^2 / ((2 threshold - 1) p)``, for q the mean number picked out of p on offer. It bounds
        the expected number of irrelevant features kept, if those are exchangeable and the
        estimator is no worse than guessing (Meinshausen and Buhlmann, 2010).
    support_ : boolean ndarray of shape (p,)

    Examples
    --------
    >>> import numpy as np
    >>> from jaxsel import AnytimeRegressor
    >>> X = np.random.default_rng(0).normal(size=(100, 8))
    >>> model = StabilitySelection(AnytimeRegressor(), random_state=0).fit(X, X[:, 2] - X[:, 5])
    >>> model.get_support(indices=True).tolist(), model.false_selection_bound_
    ([2, 5], 1.0)
    """

    def __init__(
        self,
        estimator: Any,
        *,
        max_features: int | None = None,
        n_subsamples: int = 100,
        threshold: float = 0.75,
        random_state: Any = None,
        verbose: bool = False,
    ) -> None:
        self.estimator = estimator
        self.max_features = max_features
        self.n_subsamples = n_subsamples
        self.threshold = threshold
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Count how often each feature is picked. The arguments are the estimator's."""
        if not (isinstance(self.threshold, numbers.Real) and 0.5 < self.threshold <= 1):
            raise ValueError(f"threshold must be above 0.5 and at most 1, not {self.threshold!r}.")
        if check_count("n_subsamples", self.n_subsamples, minimum=2) % 2:
            raise ValueError(f"n_subsamples must be even, to make pairs, not {self.n_subsamples}.")
        with self._refitted() as new:
            new._count(new._read_training(X, y, sample_weight))
        return self

    def _count(self, data: Data) -> None:
        reader, features = self._reader, self._reader._features
        optional = ~(features.always | features.exclude)
        on_offer, margin = len(np.unique(features.of_column[optional])), 2 * self.threshold - 1
        size = min(max(int(math.sqrt(margin * on_offer) + 1e-9), 1), on_offer)
        if self.max_features is not None:
            size = clip_size("max_features", self.max_features, on_offer, "features")
        if reader._size_parameter is not None:
            reader.set_params(**{reader._size_parameter: size})

        source, counts = reader._encoding.source, np.zeros(len(features.labels))
        group = np.where(optional[source], features.of_column[source], -1)
        with precision(reader._encoding.dtype):
            halves = self._halves(data)
            for masks in self._resample(data, halves, lambda h: [h * data.weights], _First(size)):
                for mask in masks:
                    counts[np.unique(group[mask & (group >= 0)])] += 1
        frequency = counts / self.n_subsamples
        self.frequency_ = np.where(optional, frequency[features.of_column], features.always)
        self.false_selection_bound_ = float(frequency.sum() ** 2 / (margin * max(on_offer, 1)))
        self.support_ = reader.support_ = self.frequency_ >= self.threshold
        self._report(Status.COMPLETE)

    def _halves(self, data: Data) -> list[np.ndarray]:
        rng, rows = check_random_state(self.random_state), np.flatnonzero(data.weights)
        if len(rows) < 4:
            raise ValueError(
                f"half-samples need at least 4 rows, but there are {len(rows)} samples."
            )
        halves = np.zeros((self.n_subsamples // 2, 2, len(data.weights)), bool)
        for first, second in halves:
            dealt = rng.permutation(rows)[: len(rows) // 2 * 2]
            if is_classifier(self.estimator):
                dealt = dealt[np.argsort(data.y[dealt], kind="stable")]
            first[dealt[::2]] = second[dealt[1::2]] = True
        return list(halves.reshape(self.n_subsamples, -1))

    def path_table(self) -> dict[str, Any]:
        """Return each ``feature`` with its ``frequency``, the most frequent first."""
        check_is_fitted(self, "support_")
        order, names = np.argsort(-self.frequency_, kind="stable"), self._reader._encoding.names
        return {
            "step": np.arange(len(order)),
            "feature": order.tolist() if names is None else [names[j] for j in order],
            "frequency": self.frequency_[order],
        }


@dataclasses.dataclass(frozen=True)
class _First:
    """The mask of a path's first few features; equal counts share one compiled program."""

    count: int

    def __call__(self, path: Any, X: Any, y: Any) -> Any:
        return path.first_selected(self.count)
