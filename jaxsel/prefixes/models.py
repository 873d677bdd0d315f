"""A scikit-learn estimator of the user's own, with a clone fitted on each prefix of an order."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyClassifier, DummyRegressor
from sklearn.utils import get_tags
from sklearn.utils.validation import has_fit_parameter

from jaxsel._core.driver import Progress
from jaxsel._core.types import Result
from jaxsel.tables.containers import take_columns
from jaxsel.tables.table import Table
from jaxsel.tables.training import Data
from jaxsel.tables.types import Codes

# Trees and neighbours answer 0, and one such miss must not outweigh a whole fold.
_LEAST_PROBABILITY = 1e-3


def check_model(model: object, data: Data, names: Sequence[str] = ()) -> None:
    """Refuse a ``model`` that is neither one of some names nor an estimator fit for the data."""
    if isinstance(model, str) and model in names:
        return
    kind = "classifier" if data.table.n_classes else "regressor"
    is_estimator = hasattr(model, "__sklearn_tags__") and not isinstance(model, type)
    if not is_estimator or get_tags(model).estimator_type != kind:
        options = f"one of {tuple(names)} or " if names else ""
        raise ValueError(
            f"model must be {options}an instance of a scikit-learn {kind}, not {model!r}."
        )
    if _is_weighted(data) and not has_fit_parameter(model, "sample_weight"):
        raise ValueError(
            f"the fit of {type(model).__name__} takes no sample_weight; choose another model, "
            "or give the rows and the classes no weights."
        )


def _is_weighted(data: Data) -> bool:
    return not np.isin(data.weights, (0, 1)).all()


@dataclasses.dataclass(frozen=True, kw_only=True)
class PrefixModels:
    """A fitted clone for each prefix. It sees a dense array, with a column for each level."""

    template: BaseEstimator  # unfitted
    models: tuple[BaseEstimator, ...]
    columns: tuple[np.ndarray, ...]  # the input columns that each reads
    means: tuple[np.ndarray, ...]  # of the columns that each sees, for a model that takes no NaN
    classes: np.ndarray | None  # as the clones know them; the table's may be renamed
    target_shape: tuple[int, ...]  # of one row's y

    @classmethod
    def fit(
        cls,
        model: BaseEstimator,
        data: Data,
        columns: Sequence[np.ndarray],
        progress: Progress | None = None,
    ) -> Self:
        """Fit a clone on each list of input columns, and on the rows that have weight."""
        check_model(model, data)
        assert data.y is not None
        table, rows = data.table, np.flatnonzero(data.weights)
        # Clones get the user's labels, since their parameters may name them.
        y = table.label(data.y[rows]) if table.n_classes else data.y[rows]
        weights = {"sample_weight": data.weights[rows]} if _is_weighted(data) else {}
        dummy = DummyClassifier() if table.n_classes else DummyRegressor()
        has_one_class = table.n_classes and np.all(y == y[0])  # as a small fold may

        def fitted(X: np.ndarray) -> BaseEstimator:
            return clone(dummy if has_one_class or not X.shape[1] else model).fit(X, y, **weights)

        prefixes, models, means = tuple(np.asarray(own, int) for own in columns), [], []
        for own in prefixes:
            X = _as_numbers(table, take_columns(data.codes, own)[rows], own)
            means.append(_known_means(X, data.weights[rows]))
            models.append(_despite_gaps(fitted, X, means[-1]))
            if progress is not None:
                progress(len(models), len(prefixes))
        return cls(
            template=clone(model),
            models=tuple(models),
            columns=prefixes,
            means=tuple(means),
            classes=table.classes,
            target_shape=y.shape[1:],
        )

    def predict(self, step: int, table: Table, codes: Codes) -> np.ndarray:
        """Return one prefix's labels or values, from codes of which only its columns are read."""
        return self.answer("predict", step, table, take_columns(codes, self.columns[step]))

    def predict_proba(self, step: int, table: Table, codes: Codes) -> np.ndarray:
        """Return one prefix's (m, classes) probabilities; a class that it never saw has 0."""
        return self.answer("predict_proba", step, table, take_columns(codes, self.columns[step]))

    def mean_loss(self, step: int, data: Data) -> float:
        """Return half the mean squared error, or the log-loss; without probabilities, the error."""
        assert data.y is not None
        table, y = data.table, data.y
        if self.classes is None:
            errors = (self.predict(step, table, data.codes) - y).reshape(len(y), -1)
            losses = np.square(errors).sum(axis=1) / 2
        elif hasattr(self.template, "predict_proba"):
            proba = self.predict_proba(step, table, data.codes)[np.arange(len(y)), y]
            losses = -np.log(np.maximum(proba, _LEAST_PROBABILITY))
        else:
            losses = self.predict(step, table, data.codes) != table.label(y)
        return float(np.average(losses, weights=data.weights))

    def answer(self, method: str, step: int, table: Table, codes: np.ndarray) -> np.ndarray:
        """Call ``predict`` or ``predict_proba``, given the codes of the prefix's columns alone."""
        model, X = self.models[step], _as_numbers(table, codes, self.columns[step])
        found = np.asarray(_despite_gaps(getattr(model, method), X, self.means[step]))
        if self.classes is None:
            return found.astype(table.dtype).reshape(len(codes), *self.target_shape)
        if method == "predict":
            return table.label(np.searchsorted(self.classes, found.ravel()))
        proba = np.zeros((len(codes), len(self.classes)), table.dtype)
        proba[:, np.searchsorted(self.classes, model.classes_)] = found
        return proba


def _known_means(X: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the mean of each column's known values, or 0 if it has none."""
    known = ~np.isnan(X)
    totals = weights @ known
    shares = weights[:, None] / np.where(totals > 0, totals, 1)
    return (np.where(known, X, 0) * shares).sum(axis=0).astype(X.dtype)


def _despite_gaps(call: Callable[[np.ndarray], Result], X: np.ndarray, means: np.ndarray) -> Result:
    """Call a model on X, and if it refuses the gaps, on X with the means in their place.

    Only trying can tell: a pipeline's ``allow_nan`` tag is false even if it begins with an imputer.
    """
    try:
        return call(X)
    except ValueError:
        if not np.isnan(X).any():
            raise
    return call(np.where(np.isnan(X), means, X))


def _as_numbers(table: Table, codes: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Check the codes of some input columns, and give each level of a category a column."""
    encoding = table.encoding
    encoding.require_finite(codes, columns)
    first, end = (np.searchsorted(encoding.source, columns, side) for side in ("left", "right"))
    place = np.repeat(np.arange(len(columns)), end - first)
    level = np.arange(len(place)) - np.searchsorted(place, place)
    return encoding.expand_some(codes[:, place], first[place] + level)
