"""Predicting with the linear models of an anytime order, or of a FoBa path."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsel._core.checks import check_count
from jaxsel._core.types import Array, ArrayLike
from jaxsel._models.linear import (
    Model,
    inverse_link,
    likeliest,
    linear_predictor,
    probabilities,
    require_same_offset,
    with_offset,
)
from jaxsel._models.paths import subset_model
from jaxsel._models.survival import Baseline
from jaxsel.serving.coefficients import CoefficientRows
from jaxsel.serving.predictor import Ordered, Predictor, beside
from jaxsel.tables.types import Codes, Label, PathTable, Resident, TableLike

if TYPE_CHECKING:
    from jaxsel import foba


class ForSurvival:
    """A method that only a Cox model has, so that ``hasattr`` tells which a model is."""

    def __init__(self, method: Callable[..., np.ndarray]) -> None:
        self._method = method

    def __get__(self, model: LinearPredictor | None, kind: type) -> Callable[..., np.ndarray]:
        if model is not None and not model._is_survival:
            raise AttributeError(f"{self._method.__name__} needs loss='cox'.")
        return self._method.__get__(model, kind)


class LinearPredictor(Predictor):
    """A model whose answers follow from a linear predictor."""

    _link = "identity"  # of a regression's loss
    _baseline: Baseline  # of a Cox model
    path_: Any
    coef_: np.ndarray
    intercept_: np.ndarray

    @property
    def _has_offset(self) -> bool:
        return getattr(self.path_, "has_offset", False)  # older files do not say

    def _apply(self, method: str, model: Model, codes: Codes | Resident) -> Array:
        """Call a model without padding on the codes of all columns; only its own are read."""
        scores = self.table_.evaluate(linear_predictor, model, codes, model.columns)
        return beside(codes, self._from_scores(method, scores))

    def _from_scores(self, method: str, scores: Array) -> Array:
        require_same_offset(self._has_offset, self._offset)
        scores = with_offset(scores, self._offset)
        if method == "decision_function":
            return scores
        if method == "predict_proba":
            return probabilities(scores)
        return self.table_.label(likeliest(scores)) if self.table_.n_classes else self._mean(scores)

    def _mean(self, scores: Array) -> Array:
        return inverse_link(self._link, scores)

    @property
    def coef_names_(self) -> np.ndarray:
        """The name of each column of ``coef_``; a category or a curve has several."""
        return self.table_.column_names()

    def coefficient_table(self, *, reference: Mapping[Label, Label] | None = None) -> PathTable:
        """Return the chosen model's coefficients, in your units, as columns for a data frame.

        It has no standard errors: the usual ones are too small for features that were chosen on
        the same rows. `jaxsel.SampleSplitting` gives valid ones.

        Parameters
        ----------
        reference : mapping, optional
            From a column to the level that its other levels are compared with. By default that is
            the first that the column's type lists, or else the first in sorted order. A curve is
            read at a few values, which by default are compared with one in its middle.

        Returns
        -------
        dict
            For each ``feature``, the ``coefficient`` of one more unit, or of a ``level`` against
            the ``reference``. If a number's tail was clipped, its ``level`` says where the slope
            ends. The intercept is that of zeros and references. Under a log or a logit link, and
            for a Cox model, ``ratio`` is the exponential: a ratio of means, odds or hazards.
            With several targets there is a ``target`` column. With more than two classes there is
            a ``class`` column, and each class is compared with the first.
        """
        self._require_fitted()
        coef = np.atleast_2d(self.coef_)[:, self.support_[self.table_.source]].astype(float)
        coef = np.column_stack([np.reshape(self.intercept_, -1), coef])
        rows = CoefficientRows(self.table_, self.support_, len(coef), reference)
        return rows.columns(self._link, rows.outputs @ coef @ rows.contrasts.matrix.T)

    @property
    def _is_survival(self) -> bool:
        return self.table_.is_survival

    @property
    def event_times_(self) -> np.ndarray:
        """The times at which a Cox model's survival curves step down.

        They are the distinct times of the training events. If those and the path's models would
        make over 4 million hazards, only some are kept: at least 4096, evenly spaced in rank.
        """
        if not self.table_.is_survival:
            raise AttributeError("event_times_ needs a model that was fitted with loss='cox'.")
        return self._baseline.times


def model_of_size(path: foba.Path, size: int | None) -> Model:
    """Return a path's model of at most that size, without padding; by default the chosen one."""
    index = None if size is None else min(check_count("size", size), len(path.loss) - 1)
    return subset_model(path, index, np.linalg.solve).compact()


class SubsetPredictor(Ordered):
    """A model that FoBa chose, all of whose order is selected."""

    path_: foba.Path

    def _order(self) -> np.ndarray:
        return np.asarray(self.path_.order)[: self.path_.size]

    selected_features_ = Ordered.feature_order_


class FoBaPredictor(LinearPredictor, SubsetPredictor):
    """The chosen model of a FoBa path, and the best one of every smaller size."""

    def _groups_in(self, model: Model) -> np.ndarray:
        """Return the groups that a model has bought, in order of arrival."""
        features, source = self.table_.features, self.table_.source[model.columns]
        groups = features.of_column[source[~features.always[source]]]
        return np.array(list(dict.fromkeys(groups.tolist())), int)

    def _predict(self, method: str, X: TableLike, size: int | None) -> Array:
        self._require_fitted()
        model, paid = model_of_size(self.path_, size), None
        if size is not None:  # a smaller model may pay for columns that the chosen one does not
            paid = self.table_.features.support_of(self._groups_in(model))
        return self._apply(method, model, self._read_checked(X, paid=paid))

    def predict(
        self, X: TableLike, *, size: int | None = None, offset: ArrayLike | None = None
    ) -> Array:
        """Predict the mean of y, the likeliest labels, or a Cox model's log hazard ratios.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)
        size : int, optional
            Use the path's model of at most this many features in place of the chosen one.
        offset : float or array of shape (m,), optional
            Needed if the fit had one, and refused if not. ``GridSearchCV.predict`` cannot pass it
            on, so call its ``best_estimator_``.

        Returns
        -------
        array of shape (m,), or (m, t) for several targets
        """
        return self._with_offset(offset)._predict("predict", X, size)


class FoBaRegressionPredictor(FoBaPredictor):
    """The same for a regression."""

    @ForSurvival
    def predict_survival_function(
        self,
        X: TableLike,
        times: ArrayLike | None = None,
        *,
        size: int | None = None,
        offset: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return each row's chance of outliving some times, under a Cox model.

        Parameters
        ----------
        X, size, offset : as in `predict`
        times : array of shape (k,), optional
            From 0 to the longest time in training; by default ``event_times_``, where the
            curves step down.

        Returns
        -------
        ndarray of shape (m, k)
        """
        scores, path = self._with_offset(offset)._predict("decision_function", X, size), self.path_
        return self._baseline.survival(
            min(path.chosen if size is None else size, len(path.loss) - 1),
            np.asarray(scores),
            times,
        )


class FoBaClassPredictor(FoBaPredictor):
    """The same for classes."""

    def decision_function(
        self, X: TableLike, *, size: int | None = None, offset: ArrayLike | None = None
    ) -> Array:
        """Return the (m,) log-odds or (m, classes) scores; the arguments are `predict`'s."""
        return self._with_offset(offset)._predict("decision_function", X, size)

    def predict_proba(
        self, X: TableLike, *, size: int | None = None, offset: ArrayLike | None = None
    ) -> Array:
        """Return (m, classes) probabilities; the arguments are `predict`'s."""
        return self._with_offset(offset)._predict("predict_proba", X, size)
