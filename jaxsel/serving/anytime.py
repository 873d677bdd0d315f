"""Predicting with the longest prefix of an order that a budget affords."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Self

import numpy as np

from jaxsel._core.types import Array, ArrayLike
from jaxsel._models.linear import Model, check_offset, linear_predictor, require_same_offset
from jaxsel._models.paths import prefix_coef
from jaxsel._models.prices import check_budget, with_slack
from jaxsel.serving.linear import ForSurvival, LinearPredictor
from jaxsel.serving.predictor import beside
from jaxsel.serving.sequential import RowReader, Sequential, one_budget
from jaxsel.tables.types import Codes, Label, Resident, TableLike

if TYPE_CHECKING:
    from jaxsel import anytime


class AnytimePredictor(LinearPredictor, Sequential):
    """An order of features, and the model of every prefix."""

    path_: anytime.Path
    cumulative_cost_: np.ndarray

    def predict(
        self, X: TableLike, *, budget: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Array:
        """Predict with the longest prefix of the order that the budget affords.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)
            Under a budget, columns that are not paid for may hold anything, NaN included, and a
            frame need not have them.
        budget : float or array of shape (m,), optional
            By default the one that the model was fitted with.
        offset : float or array of shape (m,), optional
            Needed if the fit had one, and refused if not. ``GridSearchCV.predict`` cannot pass it
            on, so call its ``best_estimator_``.

        Returns
        -------
        array of shape (m,), or (m, t) for several targets
        """
        return self._with_offset(offset)._predict("predict", X, budget)

    def staged_predict(self, X: TableLike, *, offset: ArrayLike | None = None) -> Iterator[Array]:
        """Yield the prediction of every prefix, from the one that has bought nothing."""
        return self._with_offset(offset)._stages("predict", X)

    def effects(self, X: TableLike, *, budget: float | None = None) -> dict[Label, Array]:
        """Return the effect of each column in use on some rows, to plot against that column.

        The arguments are `predict`'s, with one budget for all rows. With a constant and any
        offset, the effects add up to the linear predictor: the prediction, its logarithm, or the
        decision function.

        Returns
        -------
        dict
            From a column's name or index to an array of shape (m,), or (m, t) for several
            targets or more than two classes.
        """
        one_budget(budget)
        codes, table = self._read_paid(X, budget), self.table_
        model, names = self._model(int(self._steps_at(budget, 1))), table.encoding.names
        centred = table.take(codes, np.asarray(model.columns)) - model.centre
        source, effects = table.source[model.columns], {}
        for j in dict.fromkeys(source.tolist()):
            effect = centred[:, source == j] @ model.coef[source == j]
            effects[j if names is None else names[j]] = beside(codes, effect)
        return effects

    def _predict(self, method: str, X: TableLike, budget: ArrayLike | None) -> Array:
        codes = self._read_paid(X, budget)
        steps = self._steps_at(budget, codes.shape[0])
        if steps.ndim == 0:
            return self._at_step(method, int(steps), codes)

        def at_step(step: int, rows: np.ndarray) -> Array:
            return self._for_rows(rows, len(steps))._at_step(method, step, codes[rows])

        return beside(codes, _by_step(steps, at_step))

    def _for_rows(self, rows: np.ndarray, n_rows: int) -> Self:
        """Return the model for some of the rows that its offset is for."""
        if self._offset is None:
            return self
        shape = n_rows, *self.path_.centred_intercept.shape[1:]
        return self._with_offset(check_offset(self._offset, shape)[rows])

    def _stages(self, method: str, X: TableLike) -> Iterator[Array]:
        codes = self._read(X)
        for step in range(len(self.cumulative_cost_)):
            yield self._at_step(method, step, codes)

    def _read_paid(self, X: TableLike, budget: ArrayLike | None) -> Codes | Resident:
        self._require_fitted()
        if budget is None:
            read = self._columns_read(int(self._steps_at(None, 1)))
            return self._read_checked(X, checked_later=read)
        return self._read(X, self._within_reach(budget))

    def _within_reach(self, budget: ArrayLike) -> np.ndarray:
        return self._paid_for(int(self._steps_at(budget, np.size(budget)).max()))  # type: ignore[arg-type]

    def _steps_at(self, budget: ArrayLike | None, n_rows: int) -> np.ndarray:
        spent = self.cumulative_cost_
        budget = check_budget(self._budget if budget is None else budget, n_rows, spent.dtype)
        return np.asarray(np.searchsorted(spent[1:], with_slack(budget), side="right"))

    def _paid_for(self, step: int) -> np.ndarray:
        return self.table_.features.support_of(np.asarray(self.path_.order)[:step])

    def _model(self, step: int) -> Model:
        path, width = self.path_, self.path_.n_columns[step]
        return Model(
            columns=path.columns[:width],
            coef=prefix_coef(path, step)[:width],
            centre=path.centre[:width],
            free=path.centred_intercept[step],
        )

    def _columns_read(self, step: int) -> np.ndarray:
        """Return the input columns whose codes a prefix's model takes; some may come twice."""
        return self.table_.source[self.path_.columns[: self.path_.n_columns[step]]]

    def _at_step(self, method: str, step: int, codes: Codes | Resident) -> Array:
        """Call a prefix's model on the codes of all columns."""
        return self._apply(method, self._model(step), codes)

    def _so_far(self, method: str, step: int, codes: np.ndarray, known: np.ndarray) -> Array:
        """Call a prefix's model on the codes of `_columns_read`, of which a mask are known."""
        model, table = self._model(step), self.table_
        # Until a free column arrives, its mean stands in for it.
        values = np.tile(np.asarray(model.centre, table.dtype), (len(codes), 1))
        values[:, known] = table.expand_some(codes[:, known], np.asarray(model.columns)[known])
        return self._from_scores(method, linear_predictor(model, values))

    def _start(self, n_rows: int) -> RowReader:
        require_same_offset(self._has_offset, self._offset)  # before anything is paid for
        self._for_rows(np.arange(n_rows), n_rows)
        return _PrefixReader(self, n_rows)


class AnytimeRegressionPredictor(AnytimePredictor):
    """The same for a regression."""

    @ForSurvival
    def predict_survival_function(
        self,
        X: TableLike,
        times: ArrayLike | None = None,
        *,
        budget: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return each row's chance of outliving some times, under a Cox model.

        Parameters
        ----------
        X, budget, offset : as in `predict`
        times : array of shape (k,), optional
            From 0 to the longest time in training; by default ``event_times_``, where the
            curves step down.

        Returns
        -------
        ndarray of shape (m, k)
        """
        scores = self._with_offset(offset)._predict("decision_function", X, budget)
        return self._baseline.survival(
            self._steps_at(budget, len(scores)), np.asarray(scores), times
        )


class AnytimeClassPredictor(AnytimePredictor):
    """The same for classes."""

    def decision_function(
        self, X: TableLike, *, budget: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Array:
        """Return the (m,) log-odds or (m, classes) scores; the arguments are `predict`'s."""
        return self._with_offset(offset)._predict("decision_function", X, budget)

    def predict_proba(
        self, X: TableLike, *, budget: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> Array:
        """Return (m, classes) probabilities; the arguments are `predict`'s."""
        return self._with_offset(offset)._predict("predict_proba", X, budget)

    def staged_predict_proba(
        self, X: TableLike, *, offset: ArrayLike | None = None
    ) -> Iterator[Array]:
        """Yield the probabilities of every prefix, from the one that has bought nothing."""
        return self._with_offset(offset)._stages("predict_proba", X)


class _PrefixReader:
    """Wants the first feature of the order that is not known, and answers from those before it.

    All rows follow the one order, so they differ only in how far their budgets took them.
    """

    def __init__(self, model: AnytimePredictor, n_rows: int) -> None:
        self._model, self._features = model, model.table_.features
        self._order = np.asarray(model.path_.order)[: len(model.cumulative_cost_) - 1]
        self._known, self._steps = self._features.exclude.copy(), np.zeros(n_rows, int)
        self._codes: dict[int, np.ndarray] = {}  # of all rows, for each column that has come

    def wanted(self, rows: np.ndarray) -> np.ndarray:
        step, features = self._steps[rows[0]], self._features
        lacking = [j for j in self._model._columns_read(step) if not self._known[j]]
        if not lacking and step < len(self._order):
            columns = features.columns_of(self._order[step])
            lacking = sorted(columns[~self._known[columns]], key=lambda j: features.always[j])
        return np.full(len(rows), lacking[0] if lacking else -1)

    def observe(self, rows: np.ndarray, columns: np.ndarray, codes: np.ndarray) -> None:
        for column, values in zip(columns.tolist(), codes.T, strict=True):
            self._codes.setdefault(column, np.zeros(len(self._steps), codes.dtype))[rows] = values
        self._known[columns], step = True, self._steps[rows[0]]
        for group in self._order[step:]:
            if not self._known[self._features.columns_of(group)].all():
                break
            step += 1
        is_read = np.isin(columns, self._model._columns_read(step))
        self._model.table_.require_finite(codes[:, is_read], columns[is_read])
        self._steps[rows] = step

    def answer(self, method: str) -> np.ndarray:
        def with_prefix(step: int, rows: np.ndarray) -> Array:
            columns = self._model._columns_read(step)
            codes = np.zeros((len(rows), len(columns)), self._model.table_.dtype)
            for place in np.flatnonzero(known := self._known[columns]):
                codes[:, place] = self._codes[columns[place]][rows]
            return self._model._for_rows(rows, len(self._steps))._so_far(method, step, codes, known)

        return _by_step(self._steps, with_prefix)


def _by_step(steps: np.ndarray, predict: Callable[[int, np.ndarray], Array]) -> np.ndarray:
    """Give each row the prediction of its own step, from ``predict(step, rows)``."""
    order = np.argsort(steps, kind="stable")
    distinct, starts = np.unique(steps[order], return_index=True)
    parts = map(predict, distinct, np.split(order, starts[1:]))
    return np.concatenate([*parts])[np.argsort(order)]
