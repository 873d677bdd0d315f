"""Estimators that order feature groups by gain per unit cost."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin

from jaxsel.estimators.anytime_base import AnytimeSelector
from jaxsel.estimators.linear import (
    LeastSquaresChunks,
    probabilities,
)
from jaxsel.losses.glm import GLM


class AnytimeRegressor(MultiOutputMixin, RegressorMixin, LeastSquaresChunks, AnytimeSelector):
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


class AnytimeClassifier(ClassifierMixin, AnytimeSelector):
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
