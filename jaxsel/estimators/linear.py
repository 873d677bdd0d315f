"""What the estimators of linear models share: their losses, and scikit-learn's coefficients."""

import contextlib
import dataclasses

import numpy as np
from sklearn.utils import Tags

from jaxsel._core.types import Array
from jaxsel._models.linear import Model
from jaxsel.estimators.base import Selector, parameters
from jaxsel.estimators.device import precision
from jaxsel.losses import GLM, Logistic, Multinomial
from jaxsel.losses.named import as_loss
from jaxsel.losses.objective import Loss
from jaxsel.serving.linear import LinearPredictor
from jaxsel.tables.table import Table
from jaxsel.tables.training import TableOptions

_OWN_MEAN = "own"


@parameters
class AnyLoss(LinearPredictor, Selector):
    """A regressor that takes any generalised linear model's loss."""

    loss: str | GLM = "squared"

    def _loss(self, table: Table | None = None) -> GLM:
        loss = None if self.loss in ("multinomial", "crf") else as_loss(self.loss, None)
        if not isinstance(loss, GLM):
            raise ValueError(f"loss must be that of a regression, not {self.loss!r}.")
        return loss

    def _mean(self, scores: Array) -> Array:
        if self._link != _OWN_MEAN:
            return super()._mean(scores)
        with precision(scores.dtype):  # a loss of the user's own is written in JAX
            means = self.path_.family.mean(scores.reshape(len(scores), -1)).reshape(scores.shape)  # type: ignore[attr-defined]
        return np.array(means) if isinstance(scores, np.ndarray) else means

    def _loss_says(self, fact: str) -> bool:
        """Return a flag of the loss. A wrong ``loss`` has none, and is refused by the fit."""
        with contextlib.suppress(ValueError):
            return getattr(self._loss(), fact)
        return False

    def _table_options(self) -> TableOptions:
        return dataclasses.replace(
            super()._table_options(), takes_rates=self._loss_says("takes_rates")
        )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self._loss_says("positive_only")
        return tags


def criteria(values: Array | None, count: int) -> np.ndarray:
    """Return the first values of a path's criterion; NaN if none judged it."""
    return np.full(count, np.nan) if values is None else np.asarray(values)[:count]


def link_of(loss: Loss) -> str:
    """Return the name of the link that gives a loss's means, unless it has a method of its own."""
    assert isinstance(loss, GLM)
    return loss.link if type(loss).mean is GLM.mean else _OWN_MEAN


def class_loss(n_classes: int) -> GLM:
    """Return the log-loss for a number of classes."""
    return Logistic() if n_classes == 2 else Multinomial(n_classes=n_classes)


def coefficients(model: Model, table: Table) -> tuple[np.ndarray, np.ndarray]:
    """Return ``coef_`` and ``intercept_``."""
    coef = np.asarray(model.dense(len(table.source)))
    intercept = np.asarray(model.free) - model.centre @ model.coef
    if table.classes is None:
        return coef.T, intercept
    return np.atleast_2d(coef.T), np.atleast_1d(intercept)
