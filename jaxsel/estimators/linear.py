"""What the estimators of linear models share: losses, offsets, signs and coefficients."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
from sklearn.utils import Tags

from jaxsel._core.notices import each_once
from jaxsel._core.types import Array, ArrayLike
from jaxsel._models.linear import Model, linear_predictor, with_offset
from jaxsel._models.survival import Baseline, RiskSets
from jaxsel.estimators._inputs.table import read_training
from jaxsel.estimators.base import Selector, parameters
from jaxsel.estimators.device import precision
from jaxsel.losses import Cox, Family, Logistic, Multinomial, Squared
from jaxsel.losses.named import as_loss
from jaxsel.losses.objective import Loss
from jaxsel.serving.linear import LinearPredictor
from jaxsel.tables.table import Table
from jaxsel.tables.training import Data, TableOptions
from jaxsel.tables.types import Signs, TableLike

_OWN_MEAN = "own"
_OFFSET = {"offset": True}
# A path keeps its baseline hazards at every time of an event, unless that takes over so many
# numbers. It then keeps them at evenly spaced ranks of those times.
_MOST_HAZARDS, _FEWEST_TIMES = 2**22, 4096


@parameters
class LinearSelector(LinearPredictor, Selector):
    """A selector whose models are linear predictors: by default those of classes."""

    signs: Signs | None = None
    fit_intercept: bool = True

    # A model cannot do without its offset, so scikit-learn may hand it over unasked.
    __metadata_request__fit = __metadata_request__score = _OFFSET
    __metadata_request__predict = __metadata_request__predict_proba = _OFFSET
    __metadata_request__decision_function = _OFFSET

    @each_once()
    def fit(
        self,
        X: TableLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Select features and fit the model.

        Parameters
        ----------
        X : array, sparse matrix, or pandas or polars frame of shape (n, p)
        y : array of shape (n,), or (n, t) for a regression with several targets
            For the Cox loss, a structured array of (event, time), or two such columns.
        sample_weight : array of shape (n,), optional
            A whole weight equals repeating the row; see the estimator's ``weighting``.
        offset : array of shape (n,), or (n, t) for several targets or over two classes, optional
            Added to the linear predictor, as the logarithm of an exposure is under a log link.
            The model then needs an offset to predict or score. Any other model refuses one.

        Returns
        -------
        self

        Notes
        -----
        With scikit-learn's metadata routing on, `fit`, `predict` and `score` ask for ``offset`` by
        themselves. ``GridSearchCV.predict`` cannot pass one on, so predict with its
        ``best_estimator_``.
        """
        return self.fit_read(self.read_training(X, y, sample_weight, offset))

    def read_training(
        self,
        X: TableLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Data:
        return read_training(self, self._table_options(), X, y, sample_weight, offset)

    def read_sized(
        self, X: TableLike, y: ArrayLike | None, weights: ArrayLike | None, offset: ArrayLike | None
    ) -> Data:
        """Read rows whose number of observations must be known, and lay no curve over them."""
        options = dataclasses.replace(self._table_options(), needs_size=True, curved=False)
        return read_training(self, options, X, y, weights, offset)

    def _loss(self, table: Table) -> Family:
        return Logistic() if table.n_classes == 2 else Multinomial(n_classes=table.n_classes)

    def _is_least_squares(self, table: Table) -> bool:
        """Tell whether the kernel will solve normal equations, which need only moments."""
        return type(self._loss(table)) is Squared and table.signs is None

    def _models(self) -> Iterable[Model]:
        """Give every model on the path, without padding."""
        raise NotImplementedError

    def _accept(self, result: Any, data: Data | None = None) -> None:
        super()._accept(result.replace(has_offset=data is not None and data.has_offset), data)
        if data is not None and data.table.is_survival:
            self._baseline = baseline_of(list(self._models()), data)


@parameters
class AnyLoss(LinearSelector):
    """A regressor that takes any loss of a linear predictor."""

    loss: str | Family = "squared"

    def _loss(self, table: Table | None = None) -> Family:
        loss = None if self.loss in ("multinomial", "crf") else as_loss(self.loss, None)
        if not isinstance(loss, Family):
            raise ValueError(f"loss must be that of a regression, not {self.loss!r}.")
        return loss

    def _mean(self, scores: Array) -> Array:
        if self._link != _OWN_MEAN:
            return super()._mean(scores)
        with precision(scores.dtype):  # a loss of the user's own is written in JAX
            means = self.path_.family.mean(scores.reshape(len(scores), -1)).reshape(scores.shape)  # type: ignore[attr-defined]
        return np.array(means) if isinstance(scores, np.ndarray) else means

    def _known_loss(self) -> Family:
        """Return the loss; for a wrong one, which the fit will refuse, one that tells nothing."""
        with contextlib.suppress(ValueError):
            return self._loss()
        return Family()

    def _table_options(self) -> TableOptions:
        loss = self._known_loss()
        return dataclasses.replace(
            super()._table_options(),
            takes_rates=loss.takes_rates,
            link=link_of(loss),
            of_residuals=loss.of_residuals,
            is_robust=loss.is_robust,
            is_survival=isinstance(loss, Cox),
        )

    @property
    def _is_survival(self) -> bool:
        # Once there is a fit, `set_params` takes effect only at the next.
        return (self.table_ if self.__sklearn_is_fitted__() else self._table_options()).is_survival

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self._known_loss().positive_only
        return tags


def baseline_of(models: list[Model], data: Data) -> Baseline:
    """Return the baseline hazard of each of some Cox models on their training rows."""
    assert data.y is not None
    sets = RiskSets(data.y, data.weights, data.counts)
    n_times = min(len(sets.times), max(_MOST_HAZARDS // len(models), _FEWEST_TIMES))
    kept = np.linspace(0, len(sets.times) - 1, n_times).round().astype(int)
    columns = np.unique(np.concatenate([model.columns for model in models]))
    X, logs = data.table.take(data.stored, columns), []
    for model in models:
        z = linear_predictor(model, X[:, np.searchsorted(columns, model.columns)]).astype(float)
        logs.append(sets.log_hazard(with_offset(z, data.offset))[kept])
    horizon = float(data.y[data.weights > 0, 1].max())
    return Baseline(times=sets.times[kept], log_hazard=np.array(logs), horizon=horizon)


def criteria(values: Array | None, count: int) -> np.ndarray:
    """Return the first values of a path's criterion; NaN if none judged it."""
    return np.full(count, np.nan) if values is None else np.asarray(values)[:count]


def link_of(loss: Loss) -> str:
    """Return the name of the link that gives a loss's means, unless it has a method of its own."""
    assert isinstance(loss, Family)
    return loss.link if type(loss).mean is Family.mean else _OWN_MEAN


def coefficients(model: Model, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Return ``coef_`` and ``intercept_``."""
    coef = np.asarray(model.dense(len(table.source)))
    intercept = np.asarray(model.free) - model.centre @ model.coef
    if table.classes is None:
        return coef.T, intercept
    return np.atleast_2d(coef.T), np.atleast_1d(intercept)
