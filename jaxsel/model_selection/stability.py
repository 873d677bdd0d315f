"""Keeping the features that are chosen on most half-samples."""

from __future__ import annotations

import dataclasses
import math
import numbers
from typing import Self

import jax
import numpy as np
from sklearn.utils import check_random_state

from jaxsel._core.checks import check_count, clip_size
from jaxsel._core.notices import each_once, warn
from jaxsel._core.status import Status
from jaxsel._core.types import ArrayLike
from jaxsel.estimators.base import parameters
from jaxsel.model_selection.protocol import Path, PathEstimator
from jaxsel.model_selection.resampling import Resampler, require_few_refits
from jaxsel.serving.predictor import Selected
from jaxsel.tables.training import Data
from jaxsel.tables.types import PathTable, Seed, TableLike


@parameters
class StabilitySelection(Resampler, Selected):
    """Refit an estimator on complementary half-samples, and keep what it picks often.

    Halves are stratified by class, or by event. A group counts as one feature.

    Parameters
    ----------
    estimator : an anytime, FoBa, boosting or ETANA regressor or classifier
        `FoBaCovariance` selects edges and not columns, so it is refused.
    max_features : int, optional
        Each refit picks the first so many features of its path. By default it is the most that
        keep the bound on false selections within 1, and at least one.
    n_features_to_select : int, optional
        Keep this many of the most frequent features, in place of those that reach ``threshold``.
        Each refit then picks at least as many by default.
    n_subsamples : int
        An even number: each half-sample is followed by its complement.
    threshold : float
        The least frequency to keep; above 0.5. A fit that keeps no feature warns.
    random_state : int or RandomState, optional
        Draws the halves.
    verbose : bool
        Whether to show a progress bar.

    Attributes
    ----------
    frequency_ : ndarray of shape (p,)
        The share of the refits that picked each column.
    false_selection_bound_ : float
        ``q^2 / ((2 threshold - 1) p)``, for q the mean number picked out of p on offer. It bounds
        the expected number of irrelevant features kept, if those are exchangeable and the
        estimator is no worse than guessing (Meinshausen and Buhlmann, 2010). It is infinite
        if ``threshold_`` is not above 0.5.
    threshold_ : float
        The least frequency that is kept.
    support_ : boolean ndarray of shape (p,)
    selected_features_ : ndarray

    Examples
    --------
    >>> import numpy as np
    >>> from jaxsel import AnytimeRegressor
    >>> X = np.random.default_rng(0).normal(size=(100, 8))
    >>> model = StabilitySelection(AnytimeRegressor(), random_state=0).fit(X, X[:, 2] - X[:, 5])
    >>> model.get_support(indices=True).tolist(), model.false_selection_bound_
    ([2, 5], 1.0)
    """

    estimator: PathEstimator = dataclasses.field(kw_only=False)
    max_features: int | None = None
    n_features_to_select: int | None = None
    n_subsamples: int = 100
    threshold: float = 0.75
    random_state: Seed = None
    verbose: bool = False

    @each_once()
    def fit(
        self,
        X: TableLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Count how often each feature is picked. The arguments are the estimator's."""
        if not (isinstance(self.threshold, numbers.Real) and 0.5 < self.threshold <= 1):
            raise ValueError(f"threshold must be above 0.5 and at most 1, not {self.threshold!r}.")
        if check_count("n_subsamples", self.n_subsamples, minimum=2) % 2:
            raise ValueError(f"n_subsamples must be even, to make pairs, not {self.n_subsamples}.")
        data = self._read_training(X, y, sample_weight, offset)
        return self._fit_to(data, lambda new, data: new._count(self._unfitted(), data))

    def _count(self, inner: PathEstimator, data: Data) -> None:
        features, source = data.table.features, data.table.source
        optional = ~(features.always | features.exclude)
        on_offer, margin = len(np.unique(features.of_column[optional])), 2 * self.threshold - 1
        size = min(max(int(math.sqrt(margin * on_offer) + 1e-9), 1), on_offer)
        wanted = self.n_features_to_select
        if wanted is not None:
            wanted = check_count("n_features_to_select", wanted, minimum=1)
            wanted = clip_size("n_features_to_select", wanted, on_offer, "features")
            size = max(size, wanted)
        if self.max_features is not None:
            size = clip_size("max_features", self.max_features, on_offer, "features")
        if not (plan := inner.plan_fit(data)).selects_columns:
            raise TypeError(
                f"StabilitySelection counts columns, but {type(inner).__name__} selects edges; "
                "fit it to half-samples yourself, and count its edges_."
            )
        if plan.size_parameter is not None:
            plan = inner.set_params(**{plan.size_parameter: size}).plan_fit(data)

        halves = complementary_halves(
            data.weights, data.strata, self.n_subsamples, self.random_state
        )
        group = np.where(optional[source], features.of_column[source], -1)
        counts = np.zeros(len(features.labels))
        for masks in self._resample(plan, data, halves, lambda h: [h * data.weights], _First(size)):
            for mask in masks:
                counts[np.unique(group[mask[: len(group)] & (group >= 0)])] += 1
        frequency = counts / self.n_subsamples
        self.frequency_ = np.where(optional, frequency[features.of_column], features.always)
        self.threshold_, kept = self.threshold, np.flatnonzero(frequency >= self.threshold)
        if wanted is not None:
            kept = np.argsort(-frequency, kind="stable")[: min(wanted, np.count_nonzero(frequency))]
            self.threshold_ = float(frequency[kept].min(initial=1))
        margin = (2 * self.threshold_ - 1) * max(on_offer, 1)
        self.false_selection_bound_ = (
            float(frequency.sum() ** 2 / margin) if margin > 0 else math.inf
        )
        self.support_, self._budgeted = features.support_of(kept), plan.budgeted
        if on_offer and len(kept) < (wanted or 1):
            warn(
                f"only {len(kept)} features were ever picked; raise max_features."
                if wanted
                else f"no feature is kept: the highest frequency is {frequency.max():.2f}, under "
                "the threshold; raise max_features, or set n_features_to_select."
            )
        self._report(Status.COMPLETE)

    def path_table(self) -> PathTable:
        """Return each ``feature`` with its ``frequency`` and if ``chosen``, most frequent first."""
        self._require_fitted()
        order, names = np.argsort(-self.frequency_, kind="stable"), self.table_.encoding.names
        return {
            "step": np.arange(len(order)),
            "feature": order.tolist() if names is None else [names[j] for j in order],
            "frequency": self.frequency_[order],
            "chosen": self.support_[order],
        }


def complementary_halves(
    weights: np.ndarray, strata: np.ndarray | None, count: int, random_state: Seed
) -> list[np.ndarray]:
    """Return masks of random halves of the rows that have weight, each before its complement."""
    rng, rows = check_random_state(random_state), np.flatnonzero(weights)
    if len(rows) < 4:
        raise ValueError(f"half-samples need at least 4 rows, but there are {len(rows)} samples.")
    require_few_refits(count, len(weights), "n_subsamples")
    halves = np.zeros((count // 2, 2, len(weights)), bool)
    for first, second in halves:
        dealt = rng.permutation(rows)[: len(rows) // 2 * 2]
        if strata is not None:
            dealt = dealt[np.argsort(strata[dealt], kind="stable")]
        first[dealt[::2]] = second[dealt[1::2]] = True
    return list(halves.reshape(count, -1))


@dataclasses.dataclass(frozen=True)
class _First:
    """The mask of a path's first few features; equal counts share one compiled program."""

    count: int

    def __call__(self, path: Path, rows: object) -> jax.Array:
        return path.first_selected(self.count)
