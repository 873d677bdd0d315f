"""Predicting with the linear models of an anytime order, or of a FoBa path."""

from typing import TYPE_CHECKING

import numpy as np

from jaxsel._core.checks import check_count
from jaxsel._core.types import Array
from jaxsel._models.linear import Model, inverse_link, likeliest, linear_predictor, probabilities
from jaxsel._models.paths import subset_model
from jaxsel.serving.predictor import Ordered, Predictor, beside
from jaxsel.tables.types import Codes, Resident, TableLike

if TYPE_CHECKING:
    from jaxsel import foba


class LinearPredictor(Predictor):
    """A model whose answers follow from a linear predictor."""

    _link: str  # of a regression's loss

    def _apply(self, method: str, model: Model, codes: Codes | Resident) -> Array:
        """Call a model without padding on the codes of all columns; only its own are read."""
        scores = self.table_.evaluate(linear_predictor, model, codes, model.columns)
        return beside(codes, self._from_scores(method, scores))

    def _from_scores(self, method: str, scores: Array) -> Array:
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


def model_of_size(path: "foba.Path", size: int | None) -> Model:
    """Return a path's model of at most that size, without padding; by default the chosen one."""
    index = None if size is None else min(check_count("size", size), len(path.loss) - 1)
    return subset_model(path, index, np.linalg.solve).compact()


class SubsetPredictor(Ordered):
    """A model that FoBa chose, all of whose order is selected."""

    path_: "foba.Path"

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

    def predict(self, X: TableLike, *, size: int | None = None) -> Array:
        """Predict the mean of y, or the likeliest labels.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)
        size : int, optional
            Use the path's model of at most this many features in place of the chosen one.

        Returns
        -------
        array of shape (m,), or (m, t) for several targets
        """
        return self._predict("predict", X, size)


class FoBaClassPredictor(FoBaPredictor):
    """The same for classes."""

    def decision_function(self, X: TableLike, *, size: int | None = None) -> Array:
        """Return the (m,) log-odds or (m, classes) scores; the arguments are `predict`'s."""
        return self._predict("decision_function", X, size)

    def predict_proba(self, X: TableLike, *, size: int | None = None) -> Array:
        """Return (m, classes) probabilities; the arguments are `predict`'s."""
        return self._predict("predict_proba", X, size)
