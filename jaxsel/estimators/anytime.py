"""Estimators that order feature groups by gain per unit cost."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from jaxsel import anytime
from jaxsel._core.checks import check_count
from jaxsel.anytime.path import check_budget, with_slack
from jaxsel.estimators.encoding import take_columns
from jaxsel.estimators.linear import (
    LeastSquaresChunks,
    LinearSelector,
    predictor_from,
    probabilities,
)
from jaxsel.estimators.on_demand import Dialogue, OnDemand, Turn
from jaxsel.losses.glm import GLM, Squared
from jaxsel.losses.objective import Model

# A path is cut at the budget only if the models of all its prefixes would hold more numbers.
_LARGEST_SPARE_PATH = 2**22


class _Anytime(OnDemand, LinearSelector):
    _path_parameter = "budget"
    _size_parameter = "max_steps"

    def __init__(
        self,
        *,
        groups: Any = None,
        costs: Any = None,
        rule: str = "fr",
        cost_exponent: float = 1.0,
        budget: float | None = None,
        max_steps: int | None = None,
        ridge: float = 0.0,
        fit_intercept: bool = True,
        always: Any = None,
        exclude: Any = None,
        missing: str = "error",
        dtype: Any = None,
        verbose: bool = False,
    ) -> None:
        self.groups = groups
        self.costs = costs
        self.rule = rule
        self.cost_exponent = cost_exponent
        self.budget = budget
        self.max_steps = max_steps
        self.ridge = ridge
        self.fit_intercept = fit_intercept
        self.always = always
        self.exclude = exclude
        self.missing = missing
        self.dtype = dtype
        self.verbose = verbose

    def _loss(self) -> GLM:
        return Squared()

    def _output(self, predictor: np.ndarray) -> np.ndarray:
        return predictor

    def _kernel(self) -> "functools.partial[anytime.Path]":
        costs = self._features.costs(self.costs, self._encoding.dtype)
        return functools.partial(
            anytime.fit,
            costs=costs,
            rule=self.rule,
            loss=self._loss(),
            max_steps=self._steps_to_fit(costs),
            ridge=self.ridge,
            fit_intercept=self.fit_intercept,
            cost_exponent=self.cost_exponent,
            **self._features.kernel_options(self._encoding.source),
        )

    def _steps_to_fit(self, costs: np.ndarray) -> int | None:
        if self.budget is None:
            return self.max_steps
        if np.ndim(self.budget):
            raise ValueError("budget must be one number; predict takes one a row.")
        budget = with_slack(check_budget(self.budget, 1, costs.dtype))
        if self.max_steps is not None:
            return check_count("max_steps", self.max_steps)
        if len(costs) * len(self._encoding.source) <= _LARGEST_SPARE_PATH:
            return None
        return int(np.searchsorted(np.cumsum(np.sort(costs), dtype=float), budget * 1.001, "right"))

    def _unpack(self, result: anytime.Path) -> None:
        self.path_ = result
        self.order_ = self._features.labels[result.order[: result.n_steps]]
        self.cumulative_cost_ = result.cumulative_cost[: result.n_steps + 1]
        step = int(self._steps_at(None, 1))
        self._set_coefficients(self._model(step))
        features = self._features
        bought = np.isin(features.of_column, result.order[:step])
        self.support_ = (bought & ~features.exclude) | features.always

    def _path_points(self, result: anytime.Path) -> np.ndarray:
        points = np.asarray(result.cumulative_cost)[: result.n_steps + 1]
        if self.budget is None:
            return points
        return points[points <= with_slack(np.asarray(self.budget, points.dtype))]

    def _steps_at(self, budget: Any, n_rows: int) -> np.ndarray:
        spent = self.cumulative_cost_
        budget = check_budget(self.budget if budget is None else budget, n_rows, spent.dtype)
        return np.searchsorted(spent[1:], with_slack(budget), side="right")

    def _model(self, step: int) -> Model:
        path, width = self.path_, self.path_.n_columns[step]
        return Model(
            columns=path.columns[:width],
            coef=path.coef[step, :width],
            centre=path.centre[:width],
            free=path.level[step],
        )

    def _check_rows(self, codes: Any) -> None:
        if self.budget is None:
            return super()._check_rows(codes)
        paid = np.flatnonzero(self.support_)
        return self._require_finite(take_columns(codes, paid), paid)

    def _predictor_at(self, X: Any, budget: Any) -> np.ndarray:
        codes = self._read(X)
        if budget is None and self.budget is None:
            self._require_finite(codes)
        steps = self._steps_at(budget, codes.shape[0])
        if steps.ndim == 0:
            return self._predictor(self._model(int(steps)), codes)
        predictor = np.empty((len(steps), *self.path_.level.shape[1:]), self.path_.level.dtype)
        for step in np.unique(steps):
            predictor[steps == step] = self._predictor(self._model(step), codes[steps == step])
        return predictor

    def predict(self, X: Any, *, budget: Any = None) -> np.ndarray:
        """Predict with the longest prefix of the order that the budget affords.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)
            Under a budget, columns that are not paid for may hold anything, NaN included.
        budget : float or array of shape (m,), optional
            By default the constructor's.

        Returns
        -------
        ndarray of shape (m,), or (m, t) for several targets
        """
        return self._output(self._predictor_at(X, budget))

    def _staged_predictors(self, X: Any) -> Iterator[np.ndarray]:
        codes = self._read(X)
        for step in range(len(self.order_) + 1):
            yield self._predictor(self._model(step), codes)

    def staged_predict(self, X: Any) -> Iterator[np.ndarray]:
        """Yield the prediction of every prefix, from the one that has bought nothing."""
        return map(self._output, self._staged_predictors(X))

    def path_table(self) -> dict[str, Any]:
        """Return the path as columns for a data frame.

        Returns
        -------
        dict
            For each ``step``: the ``feature`` bought, the cumulative ``cost`` and the training
            ``loss`` (half the mean squared error, or the log-loss, with the ridge).
        """
        check_is_fitted(self, "support_")
        count = len(self.cumulative_cost_)
        return {
            "step": np.arange(count),
            "feature": [None, *map(self._features.name, self.path_.order[: count - 1])],
            "cost": self.cumulative_cost_,
            "loss": self.path_.loss[:count],
        }

    def _dialogue(self, n_rows: int, budget: Any) -> Dialogue:
        features, encoding = self._features, self._encoding
        last_steps = np.broadcast_to(self._steps_at(budget, n_rows), n_rows)
        widest = self._model(last_steps.max())
        source = encoding.source[widest.columns]
        # Until a free column arrives, its mean stands in for it.
        values = np.tile(widest.centre.astype(encoding.dtype), (n_rows, 1))

        def predict(step: int) -> np.ndarray:
            steps = np.minimum(last_steps, step)
            predictor = np.empty((n_rows, *widest.free.shape), widest.coef.dtype)
            for own in np.unique(steps):
                model, rows = self._model(own), steps == own
                predictor[rows] = predictor_from(model, values[rows, : len(model.columns)])
            return self._output(predictor)

        free = np.unique(features.of_column[source[features.always[source]]])
        purchases = enumerate(self.path_.order[: last_steps.max()], start=1)
        for step, group in [*((0, group) for group in free), *purchases]:
            rows, before = np.flatnonzero(last_steps >= step), max(step - 1, 0)
            codes, columns = yield Turn(
                prediction=functools.partial(predict, before),
                group=int(group),
                rows=rows,
                free_part=step == 0,
            )
            slots, given = np.nonzero(source[:, None] == columns[None])
            self._require_finite(codes[:, given], columns[given])
            values[np.ix_(rows, slots)] = encoding.expand_some(
                codes[:, given], widest.columns[slots]
            )
        yield Turn(prediction=functools.partial(predict, last_steps.max()))


class AnytimeRegressor(MultiOutputMixin, RegressorMixin, LeastSquaresChunks, _Anytime):
    """Order feature groups by gain per unit cost, with a least-squares model for every budget.

    Parameters
    ----------
    groups : sequence or mapping, optional
        One label a column, or a mapping from a name to column indices or names. By default each
        column is a group. A category is one column.
    costs : float, mapping, Series or array, optional
        By label, or in the order of the sorted labels (of a mapping's keys). By default all 1.
    rule : {"fr", "omp", "doubling", "no_whiten", "single"}
        How a group's gain is measured: see `jaxsel.anytime.fit`.
    cost_exponent : float
        Gains are divided by this power of the cost; 0 is cost-blind.
    budget : float, optional
        Fixes the prefix behind ``coef_``, ``support_``, ``transform`` and ``score``. The path goes
        on past it, unless groups times columns exceed 2**22.
    max_steps : int, optional
    ridge : float
        Adds ``ridge / 2`` times the squared standardised weights to the mean loss.
    fit_intercept : bool
    always, exclude : list or mask, optional
        Column indices, column names or group names: in from the start for free, or never in.
    missing : {"error", "mean"}
        "mean" fills gaps, and levels not seen in training, with the training mean.
    dtype : {"float32", "float64"}, optional
        By default that of X.
    verbose : bool
        Whether to show a progress bar.

    Attributes
    ----------
    order_ : ndarray of shape (steps,)
        Group labels, or column indices without ``groups``.
    cumulative_cost_ : ndarray of shape (steps + 1,)
    coef_ : ndarray of shape (p,) or (t, p)
        A category takes one entry a level: see ``coef_names_``.
    intercept_ : float or ndarray of shape (t,)
    support_ : boolean ndarray of shape (p,)
        The input columns that are paid for or free.
    path_ : `jaxsel.anytime.Path`
    stop_reason_ : str

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> groups = {"desk": [0, 1], "exam": [2, 3], "blood": range(4, 10)}
    >>> model = AnytimeRegressor(groups=groups, costs={"desk": 1, "exam": 5, "blood": 30}).fit(X, y)
    >>> model.order_.tolist(), model.cumulative_cost_.tolist()
    (['exam', 'desk', 'blood'], [0.0, 5.0, 6.0, 36.0])
    """


class AnytimeClassifier(ClassifierMixin, _Anytime):
    """Order feature groups by gain per unit cost, with a logistic model for every budget.

    More than two classes get a multinomial model. The parameters and attributes are those of
    `AnytimeRegressor`, but for these.

    Parameters
    ----------
    rule : {"omp", "fr", "doubling", "no_whiten", "single"}
        "fr" and "doubling" refit once for each candidate, so they take far longer.
    ridge : float
        Above 0 by default, so that separable classes have a best model.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
    coef_ : ndarray of shape (1, p) or (classes, p)
    intercept_ : ndarray of shape (1,) or (classes,)

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = AnytimeClassifier(costs=[1, 1, 5, 5]).fit(X, y)
    >>> model.predict_proba(X[:1], budget=0).round(2).tolist()
    [[0.33, 0.33, 0.33]]
    """

    def __init__(
        self,
        *,
        groups: Any = None,
        costs: Any = None,
        rule: str = "omp",
        cost_exponent: float = 1.0,
        budget: float | None = None,
        max_steps: int | None = None,
        ridge: float = 1e-4,
        fit_intercept: bool = True,
        always: Any = None,
        exclude: Any = None,
        missing: str = "error",
        dtype: Any = None,
        verbose: bool = False,
    ) -> None:
        super().__init__(
            groups=groups,
            costs=costs,
            rule=rule,
            cost_exponent=cost_exponent,
            budget=budget,
            max_steps=max_steps,
            ridge=ridge,
            fit_intercept=fit_intercept,
            always=always,
            exclude=exclude,
            missing=missing,
            dtype=dtype,
            verbose=verbose,
        )

    def _loss(self) -> GLM:
        return self._class_loss()

    def _output(self, predictor: np.ndarray) -> np.ndarray:
        return self._labels(predictor)

    def decision_function(self, X: Any, *, budget: Any = None) -> np.ndarray:
        """Return the (m,) log-odds or (m, classes) scores; the arguments are `predict`'s."""
        return self._predictor_at(X, budget)

    def predict_proba(self, X: Any, *, budget: Any = None) -> np.ndarray:
        """Return (m, classes) probabilities; the arguments are `predict`'s."""
        return probabilities(self._predictor_at(X, budget))

    def staged_predict_proba(self, X: Any) -> Iterator[np.ndarray]:
        """Yield the probabilities of every prefix, from the one that has bought nothing."""
        return map(probabilities, self._staged_predictors(X))
