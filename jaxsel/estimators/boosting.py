"""Estimators that boost, and stop by an information criterion."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Self

import jax
import numpy as np
from scipy.special import softmax
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.utils.validation import check_is_fitted

from jaxsel import boosting
from jaxsel._core.checks import check_count, check_scalar
from jaxsel._core.resident import Resident
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike, DTypeLike
from jaxsel._models.logistic import by_class
from jaxsel.boosting.fitting import check_learner, check_rate
from jaxsel.boosting.learner import Learner
from jaxsel.boosting.link import Links, fit_links, link_at
from jaxsel.boosting.narrowing import coefficients_at, columns_in_use, effects_by_name, on_columns
from jaxsel.boosting.padding import affordable, trimmed
from jaxsel.boosting.planning import FIRST_STEPS, MOST_STEPS
from jaxsel.boosting.probabilities import nearest_probabilities
from jaxsel.estimators.base import Selector, accuracy, fit_chunks_by_moments, parameters, r2
from jaxsel.estimators.device import by_rows, kernel_weighting
from jaxsel.estimators.padding import Padding
from jaxsel.estimators.plan import FitPlan
from jaxsel.tables.training import Data, TableOptions
from jaxsel.tables.types import ClassWeight, Codes, Columns, Label, PathTable, TableLike

_STAGES_AT_A_TIME = 32
_LATER_POINTS = 100  # that are compared past the first steps of an open-ended run


def _checked_step(step: int | None, last: int) -> int | None:
    if step is not None and check_count("step", step) > last:
        raise ValueError(f"step must be at most n_steps={last}, not {step}.")
    return None if step is None else int(step)


@parameters
class BoostedSelector(Selector[boosting.Path]):
    """A selector whose ``path_`` is a run of boosting."""

    method: str = "sparse"
    learner: str | Learner = "linear"
    criterion: str | None = "auto"
    n_steps: int | None = None
    learning_rate: float = 0.1
    step: int | None = None
    gamma: float | None = None
    full_step: bool = True
    fit_intercept: bool = True
    always: Columns = None
    exclude: Columns = None
    missing: str = "error"
    outliers: str = "auto"
    weighting: str = "auto"
    dtype: DTypeLike | None = None
    verbose: bool = False

    def _table_options(self) -> TableOptions:
        stops_itself = self.criterion is not None and self.step is None
        return TableOptions(
            always=self.always,
            exclude=self.exclude,
            missing=self.missing,
            outliers=self.outliers,
            fits_lines=self._is_linear,
            weighting=self.weighting,
            dtype=self.dtype,
            needs_size=self.method != "l2" or stops_itself,
        )

    @property
    def _is_linear(self) -> bool:
        return self.learner == "linear" or isinstance(self.learner, boosting.Linear)

    def _steps_to_compare(self, path: boosting.Path) -> np.ndarray:
        last = path.order.shape[-1] if self.step is None else self.step
        every = min(last, int(FIRST_STEPS.value)) if self.n_steps is None else last
        later = np.geomspace(every or 1, last or 1, _LATER_POINTS).round().astype(int)
        return np.union1d(np.arange(every + 1), later[later <= last])

    def plan_fit(self, data: Data) -> FitPlan[boosting.Path]:
        table = data.table
        learner, shape = check_learner(self.learner), (len(data.weights), len(table.source))
        n_steps = None if self.n_steps is None else check_count("n_steps", self.n_steps)
        sizes = data.sizes
        _checked_step(self.step, MOST_STEPS if n_steps is None else n_steps)
        if sizes is not None:
            scores_rows = self.method != "l2" and self.criterion in ("auto", "aic", "bic", None)
            sizes = affordable(sizes, shape, learner, bernoulli=table.n_classes > 0 and scores_rows)
        limit = None if n_steps is None else Bounded.exactly(n_steps)
        if sizes is not None and limit is not None:
            limit = limit.replace(bound=sizes.length(limit.bound, small=1024))
        padding = Padding(table, sizes)
        fixed = padding.options()
        trim = functools.partial(
            trimmed,
            learner=learner,
            shape=shape,
            n_steps=n_steps,
            n_always=int(fixed["always"].value.sum()),
        )
        kernel = functools.partial(
            boosting.fit,
            method=self.method,
            learner=learner,
            n_steps=limit,
            learning_rate=check_rate(self.learning_rate, table.dtype),
            criterion=self.criterion,
            gamma=None if self.gamma is None else check_scalar("gamma", self.gamma, table.dtype),
            full_step=self.full_step,
            binary=table.n_classes > 0,
            weighting=kernel_weighting(data, sizes, self.weighting),
            categories=padding.categories(),
            fit_intercept=self.fit_intercept,
            always=fixed["always"],
            exclude=fixed["exclude"],
        )
        return FitPlan(
            kernel=kernel,
            parameter="step",
            points=self._steps_to_compare,
            takes_moments=self._is_linear and not table.n_classes,
            is_plain_least_squares=self._is_linear and not table.n_classes,
            takes_indicators=table.n_classes > 0,
            may_grow=n_steps is None,
            sizes=sizes,
            trim=(lambda path: path) if sizes is None else trim,
        )

    def _report(self, statuses: ArrayLike, data: Data | None = None) -> None:
        if self.step is not None:  # the criterion's choice is then not used
            statuses = np.where(np.less(statuses, Status.NON_FINITE), Status.SIZE_REACHED, statuses)
        super()._report(statuses, data)

    def _unpack(self, result: boosting.Path) -> None:
        self.path_, count = result, result.n_steps.max() + 1
        self.criterion_ = self.criterion
        self.best_step_ = result.best_step if result.best_step.ndim else int(result.best_step)
        self.method_ = np.where(result.sparse, "sparse", "l2").tolist()
        self.criterion_path_, self.df_path_ = result.criterion[..., :count], result.df[..., :count]
        self._move_to(_checked_step(self.step, result.order.shape[-1]))

    def _move_to(self, step: int | None) -> None:
        """Set the attributes that describe one model of the path."""
        self._step, result = step, self.path_
        self.support_ = self.table_.support_of(columns_in_use(result, step))
        if result.is_linear:
            coef, intercept = coefficients_at(result, step)
            self.coef_, self.intercept_ = coef, intercept[()]

    @property
    def coef_names_(self) -> np.ndarray:
        """The name of each column of ``coef_``; a category has one for each level."""
        return self.table_.encoding.expanded_names()

    def _narrowed(
        self, codes: Codes | Resident, step: int | None
    ) -> tuple[boosting.Path, np.ndarray, np.ndarray]:
        """Return the path on the columns that a step uses, those columns, and their values."""
        columns = columns_in_use(self.path_, step)
        return on_columns(self.path_, columns), columns, self.table_.take(codes, columns)

    def _step_for(self, step: int | None) -> int | None:
        check_is_fitted(self)
        return _checked_step(self._step if step is None else step, self.path_.order.shape[-1])

    def _fit_on(self, codes: Codes | Resident, step: int | None) -> np.ndarray:
        path, _, values = self._narrowed(codes, step)
        predict = functools.partial(boosting.predict, path, step=step)
        return by_rows(predict, values, width=path.n_features)

    def _scores_at(self, X: TableLike, step: int | None) -> np.ndarray:
        step = self._step_for(step)
        return self._scores(self._fit_on(self._read_checked(X), step), step)

    def _scores(self, fit: np.ndarray, step: int | None) -> np.ndarray:
        return fit

    def _staged_scores(self, X: TableLike) -> Iterator[np.ndarray]:
        check_is_fitted(self)
        last = int(self.path_.n_steps.max())
        path, _, values = self._narrowed(self._read_checked(X), last)

        def stages(steps: np.ndarray, X: np.ndarray) -> np.ndarray:
            return np.asarray(boosting.predict(path, X, step=steps)).swapaxes(0, 1)

        for first in range(0, last + 1, _STAGES_AT_A_TIME):
            steps = np.minimum(first + np.arange(_STAGES_AT_A_TIME), last)
            fits = by_rows(functools.partial(stages, steps), values, width=path.n_features)
            yield from map(self._scores, fits.swapaxes(0, 1), range(first, last + 1))

    def _output(self, scores: np.ndarray) -> np.ndarray:
        return scores

    def predict(self, X: TableLike, *, step: int | None = None) -> np.ndarray:
        """Predict with the model at a step.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)
        step : int, optional
            By default the one that the model was fitted with, or else the best.

        Returns
        -------
        ndarray of shape (m,)
        """
        return self._output(self._scores_at(X, step))

    def staged_predict(self, X: TableLike) -> Iterator[np.ndarray]:
        """Yield the prediction at every step that was taken, from step 0."""
        return map(self._output, self._staged_scores(X))

    def at_point(self, point: float) -> Self:
        """Return a copy that predicts with the model at another step."""
        check_is_fitted(self)
        other = copy.copy(self).set_params(step=self._step_for(int(point)))
        other._move_to(other.step)
        return other

    def mean_cost(self, X: TableLike) -> float:
        """Return the number of features in the model, beside those in ``always``."""
        return float(np.sum(self.support_ & ~self.table_.features.always))

    def frontier(self) -> list[Self]:
        """Return this model alone."""
        return [self]

    def effects(self, X: TableLike, *, step: int | None = None) -> dict[Label, np.ndarray]:
        """Return each selected term's effect on some rows, to plot against its columns.

        The arguments are `predict`'s. With a constant, the effects add up to the prediction (for
        a classifier, to the decision function).

        Returns
        -------
        dict
            From a column's name or index, or a pair of them, to an ndarray of shape (m,), or
            (m, classes) for more than two classes.
        """
        step = self._step_for(step)
        path, columns, values = self._narrowed(self._read_checked(X), step)
        places = []

        def by_term(X: np.ndarray) -> np.ndarray:
            place, effects = map(np.asarray, path.effects(X, step))
            places.append(place.reshape(-1, *place.shape[-2:]))
            return effects.reshape(-1, *effects.shape[-2:]).transpose(2, 0, 1)

        effects = by_rows(by_term, values, width=path.n_features)
        totals = effects_by_name(places[0], effects, lambda own: self._term_name(columns[own]))
        totals = {name: self._scaled(own, step) for name, own in totals.items()}
        return totals if path.order.ndim == 2 else {name: e[:, 0] for name, e in totals.items()}

    def _scaled(self, effect: np.ndarray, step: int | None) -> np.ndarray:
        return effect

    def _term_name(self, columns: np.ndarray) -> Label:
        sources = dict.fromkeys(self.table_.source[columns[columns >= 0]])
        names = tuple(map(self.table_.features.name, sources))
        return names[0] if len(names) == 1 else names

    def path_table(self) -> PathTable:
        """Return the path as columns for a data frame.

        Returns
        -------
        dict
            For each ``step``: the ``feature`` (or pair) picked, the ``cost`` (the number of
            features picked so far), ``df``, ``rss`` and the ``criterion``. With more than two
            classes the paths follow one another, under a column ``class``.
        """
        check_is_fitted(self)
        if self.path_.order.ndim == 1:
            return self._table_of(self.path_)
        tables = []
        for target, label in enumerate(self.classes_.tolist()):
            table = self._table_of(jax.tree.map(lambda leaf, t=target: leaf[t], self.path_))
            tables.append(table | {"class": [label] * len(table["step"])})
        return {key: [entry for table in tables for entry in table[key]] for key in tables[0]}

    def _table_of(self, path: boosting.Path) -> PathTable:
        count, picked = int(path.n_steps) + 1, path.terms.columns[path.slots[: path.n_steps]]
        seen, costs = set(np.flatnonzero(self.table_.features.always)), [0]
        for columns in picked:
            new = set(self.table_.source[columns[columns >= 0]]) - seen
            seen |= new
            costs.append(costs[-1] + len(new))
        return {
            "step": np.arange(count),
            "feature": [None, *map(self._term_name, picked)],
            "cost": np.array(costs),
            "df": path.df[:count],
            "rss": path.rss[:count],
            "criterion": path.criterion[:count],
        }


class SparseBoostRegressor(RegressorMixin, BoostedSelector):
    """Boosting under squared error that picks few terms and stops by itself.

    Parameters
    ----------
    method : {"sparse", "l2", "best"}
        SparseL2Boost, L2Boost, or whichever of the two reaches the smaller criterion.
    learner : {"linear", "spline", "thin_plate", "stump"}
        Or a `jaxsel.boosting.Spline`, ``ThinPlate`` or ``Stump`` with options of its own.
    criterion : {"auto", "gmdl", "aicc", "aic", "bic", "fpe", None}
        "auto" is "gmdl" with a charge for the choice of the terms. None stops at the last step.
    n_steps : int, optional
        The most steps. A best step that equals it brings a ``ConvergenceWarning``. By default the
        run goes on until the criterion turns or levels off.
    learning_rate : float in (0, 1]
    step : int, optional
        Fixes the model behind ``coef_``, ``support_`` and ``predict`` in place of the best step.
    gamma : float, optional
    full_step : bool
        See `jaxsel.boosting.fit` for both.
    fit_intercept : bool
    always, exclude : list or mask, optional
        Column indices or names: fitted by least squares at step 0, or never in.
    missing, outliers, weighting : as in `FoBaRegressor`
    dtype : {"float32", "float64"}, optional
        By default that of X.
    verbose : bool
        Whether to show a progress bar.

    Attributes
    ----------
    best_step_ : int
    criterion_path_, df_path_ : ndarrays of shape (steps taken + 1,)
    criterion_ : str or None
        The criterion that the model was fitted with.
    method_ : {"sparse", "l2"}
    coef_ : ndarray of shape (p,)
        For the linear learner only, like ``intercept_``.
    support_ : boolean ndarray of shape (p,)
    path_ : `jaxsel.boosting.Path`
    stop_reason_ : str

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 8))
    >>> model = SparseBoostRegressor().fit(X, 3 * X[:, 2] + rng.normal(size=100))
    >>> model.get_support(indices=True).tolist()
    [2]
    """

    fit_chunks = fit_chunks_by_moments
    score = r2


@parameters
class SparseBoostClassifier(ClassifierMixin, BoostedSelector):
    """The same boosting on class indicators, each class against the rest if there are over two.

    A logistic regression on the boosted fits then turns them into log-odds.

    The parameters and attributes are those of `SparseBoostRegressor`, but for these. With more
    than two classes, ``best_step_``, ``method_`` and the paths have a leading axis over them.

    Parameters
    ----------
    criterion : {"auto", "bic", "aic", "gmdl", "aicc", "fpe", None}
        "bic" and "aic" use the Bernoulli likelihood. "auto" is "bic", adapted to rare classes and
        with a charge for the choice of the terms.
    fit_intercept : bool
        Whether the probability starts from the class's share; otherwise it starts from 1/2.
    class_weight : mapping or "balanced", optional
        Multiplies the weights of each class's rows, as in scikit-learn.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
    coef_ : ndarray of shape (1, p) or (classes, p)
        Of the decision function, for the linear learner only.
    intercept_ : ndarray of shape (1,) or (classes,)

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> SparseBoostClassifier().fit(X, y).predict(X[[0, 100, 170]]).tolist()
    [0, 1, 2]
    """

    class_weight: ClassWeight = None

    score = accuracy

    def _table_options(self) -> TableOptions:
        options = super()._table_options()
        return dataclasses.replace(options, class_weight=self.class_weight, fits_indicators=True)

    def _accept(self, result: boosting.Path, data: Data | None = None) -> None:
        super()._accept(result, data)
        assert data is not None and data.y is not None
        rows = data if data.weights.all() else data.take(np.flatnonzero(data.weights))
        n = len(rows.weights)
        fit_at: Callable[..., Array] = functools.partial(self._fit_on, rows.stored)
        if isinstance(rows.stored, Resident):  # only the fits leave the device
            fit_at = functools.partial(
                boosting.predict, result, rows.table.matrix(rows.stored).padded(n, None)
            )
        steps, matrices = fit_links(
            lambda step: np.asarray(fit_at(step=step)).reshape(n, -1),
            np.asarray(rows.y),
            rows.weights,
            rows.factors,
            last=int(result.n_steps.max()),
            best=None if result.best_step.ndim else int(result.best_step),
            centre=self.fit_intercept,
        )
        self._link_steps, self._link_matrices = steps, matrices.astype(result.rss.dtype)
        self._move_to(self._step)

    def _link(self, step: int | None) -> tuple[np.ndarray, np.ndarray]:
        """Return the slopes and the intercepts that take the fit at a step to its scores."""
        if "_link_steps" in vars(self):
            return link_at(Links(self._link_steps, self._link_matrices), step)
        t, dtype = np.size(self.best_step_), self.path_.rss.dtype
        return np.eye(t, dtype=dtype), np.full(t, -0.5, dtype)

    def _move_to(self, step: int | None) -> None:
        super()._move_to(step)
        if self.path_.is_linear:
            slopes, intercepts = self._link(step)
            self.coef_ = slopes.T @ np.atleast_2d(self.coef_)
            self.intercept_ = np.atleast_1d(self.intercept_) @ slopes + intercepts

    def _scores(self, fit: np.ndarray, step: int | None) -> np.ndarray:
        slopes, intercepts = self._link(step)
        return (fit.reshape(len(fit), -1) @ slopes + intercepts).reshape(fit.shape)

    def _scaled(self, effect: np.ndarray, step: int | None) -> np.ndarray:
        return effect @ self._link(step)[0]

    def _output(self, scores: np.ndarray) -> np.ndarray:
        return self.classes_[by_class(scores.reshape(len(scores), -1)).argmax(axis=1)]

    def _probabilities(self, scores: np.ndarray) -> np.ndarray:
        if "_link_steps" not in vars(self):
            return nearest_probabilities(scores + 0.5)
        least = np.finfo(scores.dtype).eps
        return softmax(by_class(scores.reshape(len(scores), -1)), axis=1).clip(least, 1 - least)

    def decision_function(self, X: TableLike, *, step: int | None = None) -> np.ndarray:
        """Return the (m,) log-odds, or (m, classes) scores; the arguments are `predict`'s."""
        return self._scores_at(X, step)

    def predict_proba(self, X: TableLike, *, step: int | None = None) -> np.ndarray:
        """Return the (m, classes) probabilities; the arguments are `predict`'s."""
        return self._probabilities(self._scores_at(X, step))

    def staged_predict_proba(self, X: TableLike) -> Iterator[np.ndarray]:
        """Yield the probabilities at every step that was taken, from step 0."""
        return map(self._probabilities, self._staged_scores(X))
