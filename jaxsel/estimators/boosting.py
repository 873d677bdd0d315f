"""Estimators that boost, and stop by an information criterion."""

from __future__ import annotations

import copy
import dataclasses
import functools
import operator
from typing import Self

import numpy as np
from sklearn.base import ClassifierMixin, RegressorMixin

from jaxsel import boosting
from jaxsel._core.checks import check_count, check_scalar
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._core.types import ArrayLike, DTypeLike
from jaxsel._models.loops import map_arrays
from jaxsel.boosting.fitting import check_learner, check_rate, size_class_for
from jaxsel.boosting.learner import Learner
from jaxsel.boosting.link import fit_links
from jaxsel.boosting.stopping import FIRST_STEPS, MOST_STEPS
from jaxsel.estimators.base import Selector, fit_chunks_by_moments, parameters, score_of_predict
from jaxsel.estimators.device import kernel_weighting
from jaxsel.estimators.padding import Padding
from jaxsel.estimators.plan import FitPlan
from jaxsel.serving.boosted import BoostedClassPredictor, BoostedPredictor, check_step
from jaxsel.tables.training import Data, TableOptions
from jaxsel.tables.types import ClassWeight, Columns, PathTable, TableLike

_LATER_POINTS = 100  # that are compared past the first steps of an open-ended run


@parameters
class BoostedSelector(BoostedPredictor, Selector[boosting.Path]):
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
        return dataclasses.replace(
            super()._table_options(),
            fits_lines=self._is_linear,
            needs_size=self.method != "l2" or stops_itself,
        )

    @property
    def _is_linear(self) -> bool:
        return self.learner == "linear" or isinstance(self.learner, boosting.Linear)

    def _last_step_of(self, path: boosting.Path) -> int:
        """Return the most steps that a run was allowed, which its padded arrays do not show."""
        open_ended = max(FIRST_STEPS.value, path.n_steps.max())
        return int(open_ended if self.n_steps is None else self.n_steps)

    def _steps_to_compare(self, path: boosting.Path) -> np.ndarray:
        last = self._last_step_of(path) if self.step is None else self.step
        every = min(last, int(FIRST_STEPS.value)) if self.n_steps is None else last
        later = np.geomspace(every or 1, last or 1, _LATER_POINTS).round().astype(int)
        return np.union1d(np.arange(every + 1), later[later <= last])

    def plan_fit(self, data: Data) -> FitPlan[boosting.Path]:
        table, learner, sizes, limit = data.table, check_learner(self.learner), data.sizes, None
        if sizes is not None:
            scores_rows = self.method != "l2" and self.criterion in ("auto", "aic", "bic", None)
            shape, bernoulli = (len(data.weights), len(table.source)), table.n_classes > 0
            sizes = size_class_for(sizes, shape, learner, bernoulli=bernoulli and scores_rows)
        if self.n_steps is not None:
            limit = Bounded.exactly(check_count("n_steps", self.n_steps))
            if sizes is not None:
                limit = limit.replace(bound=sizes.length(limit.bound, small=FIRST_STEPS.bound))
        check_step(self.step, MOST_STEPS if limit is None else int(limit.value))
        padding = Padding(table, sizes)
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
            **padding.fixed(),
        )
        return FitPlan(
            kernel=kernel,
            parameter="step",
            points=self._steps_to_compare,
            takes_moments=self._is_linear and not table.n_classes,
            is_plain_least_squares=self._is_linear and not table.n_classes,
            takes_indicators=table.n_classes > 0,
            may_grow=limit is None,
            sizes=sizes,
            trim=lambda path: path.replace(n_features=len(table.source)),
        )

    @property
    def _stops_early(self) -> bool:
        """Whether steps far past the best are not wanted. Those of lines cost next to nothing."""
        return self.n_steps is None and self.step is None and not self._is_linear

    def _run(self, data: Data) -> boosting.Path:
        # Not part of the plan: model selection judges the steps itself, and so needs them all.
        plan = self.plan_fit(data)
        kernel = functools.partial(plan.kernel, stop_early=self._stops_early)
        return dataclasses.replace(plan, kernel=kernel).run(self, data)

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
        self._last_step = self._last_step_of(result)
        self._move_to(self.step)

    def at_point(self, point: float) -> Self:
        """Return a copy that predicts with the model at another step."""
        self._require_fitted()
        other = copy.copy(self).set_params(step=int(point))
        other._move_to(other.step)
        return other

    def mean_cost(self, X: TableLike) -> float:
        """Return the number of features in the model, beside those in ``always``."""
        return float(np.sum(self.support_ & ~self.table_.features.always))

    def frontier(self) -> list[Self]:
        """Return this model alone."""
        return [self]

    def path_table(self) -> PathTable:
        """Return the path as columns for a data frame.

        Returns
        -------
        dict
            For each ``step``: the ``feature`` (or pair) picked, the ``cost`` (the number of
            features picked so far), ``df``, ``rss``, the ``criterion``, and whether it is the
            ``chosen`` one. With more than two classes the paths follow one another, under a
            column ``class``.
        """
        self._require_fitted()
        if not self.path_.n_steps.ndim:
            return self._table_of(self.path_)
        tables = []
        for target, label in enumerate(self.classes_.tolist()):
            table = self._table_of(map_arrays(operator.itemgetter(target), self.path_))
            tables.append(table | {"class": [label] * len(table["step"])})
        return {key: [entry for table in tables for entry in table[key]] for key in tables[0]}

    def _table_of(self, path: boosting.Path) -> PathTable:
        steps = np.arange(int(path.n_steps) + 1)
        picked = path.terms.columns[: path.slots.max(initial=-1) + 1]
        names = [*map(self._term_name, picked)]
        return {
            "step": steps,
            "feature": [None, *(names[slot] for slot in path.slots[: path.n_steps])],
            "cost": np.searchsorted(np.sort(self._arrivals(path)), steps, side="right"),
            "df": path.df[steps],
            "rss": path.rss[steps],
            "criterion": path.criterion[steps],
            "chosen": steps == min(path.best_step if self._step is None else self._step, steps[-1]),
        }


class SparseBoostRegressor(RegressorMixin, BoostedSelector):
    """Boosting under squared error that picks few terms and stops by itself.

    Parameters
    ----------
    method : {"sparse", "l2", "best"}
        "sparse" (SparseL2Boost) picks the term that lowers the criterion most, and "l2" (L2Boost)
        the one that lowers the residual most. "best" runs both, and keeps the smaller criterion.
    learner : {"linear", "spline", "thin_plate", "stump"}
        Or a `jaxsel.boosting.Spline`, `jaxsel.boosting.ThinPlate` or `jaxsel.boosting.Stump` with
        options of its own.
    criterion : {"auto", "gmdl", "aicc", "aic", "bic", "fpe", None}
        "auto" is "gmdl" with a charge for the choice of the terms. None stops at the last step.
    n_steps : int, optional
        The most steps. By default the run goes on until the criterion turns or levels off, as
        `jaxsel.boosting.fit` describes. Unless this or ``step`` is given, any learner but the
        linear one also runs with that function's ``stop_early``. If the criterion is still falling
        at the end of a run, the fit gives a ``ConvergenceWarning``.
    learning_rate : float in (0, 1]
        The share of a term's fit that each step adds to the model.
    step : int, optional
        Fixes the model behind ``coef_``, ``support_`` and ``predict`` in place of the best step.
    gamma, full_step, fit_intercept
        As in `jaxsel.boosting.fit`.
    always, exclude : list or mask, optional
        Column indices or names. Those in ``always`` are fitted by least squares at step 0, and
        count for no degree of freedom. Those in ``exclude`` never enter.
    missing, outliers, weighting
        As in `FoBaRegressor`.
    dtype : {"float32", "float64"}, optional
        By default that of X.
    verbose : bool
        Whether to show a progress bar.

    Attributes
    ----------
    best_step_ : int
        The step with the least criterion.
    criterion_path_, df_path_ : ndarrays of shape (steps taken + 1,)
        The criterion and the degrees of freedom at each step, from step 0.
    criterion_ : str or None
        The criterion that the model was fitted with.
    method_ : {"sparse", "l2"}
        The method whose run was kept.
    coef_ : ndarray of shape (p,)
        For the linear learner only, like ``intercept_``.
    order_ : ndarray
        Column indices, in the order in which the whole run first picks them.
    feature_order_, selected_features_ : ndarray
        The same by name, and those that the chosen model reads.
    support_ : boolean ndarray of shape (p,)
    path_ : `jaxsel.boosting.Path`
        Its arrays may be longer than the run. They are padded so that another ``n_steps``,
        ``learning_rate`` or table of like size seldom compiles anything new.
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
    score = score_of_predict


@parameters
class SparseBoostClassifier(ClassifierMixin, BoostedSelector, BoostedClassPredictor):
    """Sparse boosting of class indicators, each class against the rest if there are over two.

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

    Notes
    -----
    The logistic regression is fitted at the best step and at about 15 others, and is interpolated
    between them. With more than two classes, one class's score may draw on the fits of the others.
    For the least-squares fits themselves, pass ``path_`` to `jaxsel.boosting.predict`.

    Examples
    --------
    >>> from sklearn.datasets import load_wine
    >>> X, y = load_wine(return_X_y=True)
    >>> SparseBoostClassifier().fit(X, y).predict(X[[0, 100, 170]]).tolist()
    [0, 1, 2]
    """

    class_weight: ClassWeight = None

    score = score_of_predict

    def _table_options(self) -> TableOptions:
        options = super()._table_options()
        return dataclasses.replace(options, fits_indicators=True)

    def _accept(self, result: boosting.Path, data: Data | None = None) -> None:
        super()._accept(result, data)
        assert data is not None and data.y is not None
        rows = data if data.weights.all() else data.take(np.flatnonzero(data.weights))
        fits_at = functools.partial(self._stages, rows.stored)
        self._links = fit_links(result, fits_at, rows, fit_intercept=self.fit_intercept)
        self._move_to(self._step)
