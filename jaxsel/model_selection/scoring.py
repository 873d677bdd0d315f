"""Judging every point of a fold's path by one of scikit-learn's scorers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np
from sklearn import config_context
from sklearn.metrics import check_scoring, get_scorer
from sklearn.utils import _safe_indexing, indexable  # both are in scikit-learn's public reference

from jaxsel._core.notices import warn
from jaxsel._core.types import ArrayLike
from jaxsel.estimators import conventions
from jaxsel.model_selection.protocol import CostedPredictor
from jaxsel.serving.predictor import Predictor
from jaxsel.tables.types import TableLike

Scoring: TypeAlias = str | Callable[..., float]


@dataclasses.dataclass(frozen=True)
class FoldScorer:
    """A scorer, with the rows as the user gave them, which is how it expects them."""

    scorer: Callable[..., float]
    X: TableLike
    y: object
    sample_weight: np.ndarray | None
    offset: np.ndarray | None

    def __call__(
        self, model: CostedPredictor, test: np.ndarray, points: np.ndarray
    ) -> tuple[list[float], list[float]]:
        """Return the score and the mean cost of each point of a fold's model, on held-out rows."""
        X, y = _rows(self.X, self.y, test)
        weights, offset = (_of_rows(own, test) for own in (self.sample_weight, self.offset))
        models = [model.at_point(point) for point in points.tolist()]
        scores = [_one_number(self.scorer(own, X, y, weights, offset)) for own in models]
        return scores, [own.mean_cost(X) for own in models]


def _rows(X: TableLike, y: object, rows: np.ndarray) -> tuple[TableLike, object]:
    X, y = (own if own is None else _safe_indexing(own, rows) for own in indexable(X, y))
    return X, y


def _of_rows(values: ArrayLike | None, rows: np.ndarray) -> ArrayLike | None:
    return np.asarray(values)[rows] if np.ndim(values) else values  # type: ignore[arg-type]


def _one_number(score: object) -> float:
    if isinstance(score, Mapping) or np.size(score) != 1:  # type: ignore[arg-type]
        raise ValueError(f"scoring must give one number, not {score!r}.")
    return float(np.asarray(score).item())


def _concordance(
    model: Any, X: TableLike, y: object, sample_weight: ArrayLike | None = None
) -> float:
    if not model.table_.is_survival:
        raise ValueError("scoring='concordance' needs loss='cox'.")
    return model.score(X, y, sample_weight)


def read_scorer(scoring: Scoring) -> Callable[..., float]:
    """Return ``score(model, X, y, weights, offset)``. A bare metric is refused with advice."""
    scorer = (
        _concordance if scoring == "concordance" else check_scoring(scoring=get_scorer(scoring))
    )

    def score(
        model: Predictor,
        X: TableLike,
        y: object,
        weights: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> float:
        given = {} if weights is None else {"sample_weight": weights}
        if given and not conventions.takes_weights(scorer):
            warn(f"the score {scoring!r} takes no sample_weight; each row with weight counts once.")
            rows = np.flatnonzero(np.asarray(weights))
            given, (X, y), offset = {}, _rows(X, y, rows), _of_rows(offset, rows)
        # A scorer calls predict(X), and has no way to hand over an offset.
        model = model if offset is None else model._with_offset(offset)
        with config_context(array_api_dispatch=False):  # predictions are NumPy's, whatever y is
            return scorer(model, X, y, **given)

    return score


def mean_and_error(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean of (folds, points) values and its standard error; NaN is left out."""
    count = np.sum(~np.isnan(values), axis=0).astype(values.dtype)
    with np.errstate(invalid="ignore", over="ignore", divide="ignore"):
        mean = np.nansum(values, axis=0) / count
        variance = np.nansum((values - mean) ** 2, axis=0) / count
        return mean, np.sqrt(variance / np.maximum(count - 1, 1))
