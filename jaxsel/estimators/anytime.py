"""Estimators that order feature groups by gain per unit cost."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Self, cast

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if

from jaxsel import anytime
from jaxsel._core.checks import check_count, check_option, check_scalar
from jaxsel._core.notices import warn
from jaxsel._core.sizes import padded_rows
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike, DTypeLike, Scalar
from jaxsel._models.linear import Model
from jaxsel._models.prices import check_budget, with_slack
from jaxsel.estimators import linear
from jaxsel.estimators.base import (
    AtBudget,
    Selector,
    fit_chunks_by_moments,
    parameters,
    score_of,
)
from jaxsel.estimators.device import kernel_weighting, progress_bar
from jaxsel.estimators.padding import Padding
from jaxsel.estimators.plan import FitPlan
from jaxsel.fitters.binding import Smoothing
from jaxsel.losses import Squared
from jaxsel.prefixes.interactions import profits_from_the_rest
from jaxsel.prefixes.models import PrefixModels, check_model
from jaxsel.selection.criteria import CRITERIA
from jaxsel.serving.anytime import (
    AnytimeClassPredictor,
    AnytimePredictor,
    AnytimeRegressionPredictor,
)
from jaxsel.serving.predictor import beside
from jaxsel.serving.sequential import one_budget
from jaxsel.tables.containers import take_columns
from jaxsel.tables.training import Data, TableOptions
from jaxsel.tables.types import (
    ByLabel,
    ClassWeight,
    Codes,
    Columns,
    Grouping,
    PathTable,
    Resident,
    SetupCosts,
    Setups,
    TableLike,
)

# A path is cut at the budget only if the models of all its prefixes would hold more numbers.
_LARGEST_SPARE_PATH = 2**22
_FEW_CLASSES = 4
_MODELS = ("linear", "additive")


def _offers(method: str) -> Callable[[AnytimeSelector], bool]:
    """Return a test of whether the model has a method; a user's own lends only probabilities."""

    def check(self: AnytimeSelector) -> bool:
        model = self.model
        if self.__sklearn_is_fitted__():  # `set_params` takes effect only at the next fit
            model = "built in" if self._clones is None else self._clones.template
        if not isinstance(model, str) and method != "predict_proba":
            name = type(model).__name__
            raise AttributeError(f"{method} needs model='linear' or 'additive', not a {name}.")
        return isinstance(model, str) or bool(getattr(model, method))

    return check


@parameters
class AnytimeSelector(AtBudget, AnytimePredictor, linear.LinearSelector, Selector[anytime.Path]):
    """A selector whose ``path_`` has a model for every budget."""

    model: str | BaseEstimator = "linear"
    groups: Grouping | None = None
    costs: ByLabel | None = None
    setups: Setups | None = None
    setup_costs: SetupCosts | None = None
    rule: str = "auto"
    criterion: str | None = "auto"
    cost_exponent: float = 1.0
    budget: float | None = None
    max_steps: int | None = None
    ridge: float | None = None
    always: Columns = None
    exclude: Columns = None
    missing: str = "error"
    outliers: str = "auto"
    weighting: str = "auto"
    dtype: DTypeLike | None = None
    verbose: bool = False

    _clones = cast(PrefixModels | None, None)  # not annotated, which would make it a parameter

    @property
    def _criterion(self) -> str | None:
        """The kernel's criterion. A size or a rule from the paper asks for the paper's order."""
        check_option("criterion", self.criterion, ("auto", *CRITERIA, None))
        if self.criterion != "auto":
            return self.criterion
        return "fdr" if self.max_steps is None and self.rule == "auto" else None

    def _table_options(self) -> TableOptions:
        needs_size, curved = self._criterion is not None, self.model != "linear"
        return dataclasses.replace(super()._table_options(), needs_size=needs_size, curved=curved)

    def read_training(
        self,
        X: TableLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Data:
        data = super().read_training(X, y, sample_weight, offset)
        check_model(self.model, data, _MODELS)
        if isinstance(self.model, str):
            return data
        if not data.table.n_classes and type(self._loss(data.table)) is not Squared:
            raise ValueError(
                "a model of your own is judged by squared error, so another loss needs "
                "model='linear' or 'additive'."
            )
        if data.has_offset or data.table.signs is not None:
            raise ValueError(
                "a model of your own would ignore an offset and signs, so they need "
                "model='linear' or 'additive'."
            )
        return data

    def plan_fit(self, data: Data) -> FitPlan[anytime.Path]:
        table = data.table
        prices = table.prices(self.costs, self.setups, self.setup_costs)
        costs = np.asarray(prices.costs)
        one_budget(self.budget)
        budget = with_slack(check_budget(self.budget, 1, table.dtype))
        max_steps = None if self.max_steps is None else check_count("max_steps", self.max_steps)
        is_large = len(costs) * len(table.source) > _LARGEST_SPARE_PATH
        if max_steps is None and self.budget is not None and is_large:
            # Set-ups only add to a bill, so no longer prefix than this can fit.
            max_steps = int(np.sum(np.cumsum(np.sort(costs), dtype=float) <= budget * 1.001))

        def affordable_costs(path: anytime.Path) -> np.ndarray:
            spent = np.asarray(path.cumulative_cost)[: path.n_steps + 1]
            return spent[spent <= budget]

        padding, loss = Padding(table, data.sizes), self._loss(table)
        is_squared = self._is_least_squares(table)
        limit = None
        if max_steps is None and data.sizes is not None:
            max_steps = min(padded_rows(len(data.weights)), len(costs))
        if max_steps is not None:
            # Each spare step gives a refit one more unknown for every class.
            room = 32 if table.n_classes <= _FEW_CLASSES else 4
            limit = padding.limit("max_steps", max_steps, "groups", small=room)
        ridge: Scalar | Smoothing | None = self.ridge
        if ridge is not None:
            ridge = check_scalar("ridge", ridge, table.dtype)
            if not ridge and is_squared:
                ridge = 0.0  # static, as least squares then keeps one factor and not two
        elif table.curves is not None:
            ridge = Smoothing(ridge=np.array(table.curves.ridge(data.sample_size), table.dtype))
        kernel = functools.partial(
            anytime.fit,
            categories=padding.categories(),
            rule=self.rule,
            criterion=self._criterion,
            weighting=kernel_weighting(data, data.sizes, self.weighting),
            loss=loss,
            max_steps=limit,
            ridge=ridge,
            signs=padding.signs(),
            fit_intercept=self.fit_intercept,
            cost_exponent=check_scalar("cost_exponent", self.cost_exponent, table.dtype),
            groups=padding.groups,
            **padding.prices(prices),
            **padding.fixed(),
        )
        return FitPlan(
            kernel=kernel,
            parameter="budget",
            points=affordable_costs,
            size_parameter="max_steps",
            takes_moments=is_squared,
            is_plain_least_squares=is_squared and not ridge,
            ties_rows=not loss.is_rowwise,
            budgeted=self.budget is not None,
            sizes=data.sizes,
            trim=lambda path: path.replace(n_features=len(table.source)),
            extend=functools.partial(self._with_interactions, data=data),
            fold_losses=None if isinstance(self.model, str) else AnytimeSelector._clone_losses,
        )

    def _with_interactions(self, path: anytime.Path, data: Data) -> anytime.Path:
        """Return the order of all features instead, if the user's model clearly needs them."""
        may_see_more = not isinstance(self.model, str) and self.criterion == "auto"
        if may_see_more and self._criterion is not None and not Status(int(path.status)).is_error:
            supported = data.table.features.support_of(np.asarray(path.order)[: path.n_steps])
            if profits_from_the_rest(self.model, data, supported):
                return copy.copy(self).set_params(criterion=None)._run(data)
        return path

    def _accept(self, result: anytime.Path, data: Data | None = None) -> None:
        if isinstance(self.model, str):
            return super()._accept(result, data)
        assert data is not None
        self._report(result.status, data)
        order, features = np.asarray(result.order), data.table.features
        paid = (features.support_of(order[:step]) for step in range(int(result.n_steps) + 1))
        # A clone without any column comes first: it answers until the free columns have arrived.
        columns = [np.zeros(0, int), *map(np.flatnonzero, paid)]
        with progress_bar(self) as progress:
            self._clones = PrefixModels.fit(self.model, data, columns, progress)
        self._unpack(result)

    def _clone_losses(self, data: Data, budgets: np.ndarray) -> np.ndarray:
        """Return the mean loss of the user's model at each budget."""
        assert self._clones is not None
        steps = self._steps_at(budgets, len(budgets)).reshape(-1)
        return np.array([self._clones.mean_loss(step + 1, data) for step in steps])

    def _unpack(self, result: anytime.Path) -> None:
        self.path_, features = result, self.table_.features
        self._prices = self.table_.prices(self.costs, self.setups, self.setup_costs)
        self._link = linear.link_of(result.family)
        self.order_ = features.labels[result.order[: result.n_steps]]
        self.cumulative_cost_ = np.asarray(result.cumulative_cost)[: result.n_steps + 1]
        self._fix_budget(self.budget)
        self._warn_if_mostly_unspent()

    def _models(self) -> Iterator[Model]:
        return map(self._model, range(len(self.cumulative_cost_)))

    def _fix_budget(self, budget: float | None) -> None:
        self._budget, self._budgeted = budget, budget is not None
        step = int(self._steps_at(None, 1))
        if self._clones is None:
            self.coef_, self.intercept_ = linear.coefficients(self._model(step), self.table_)
        self.support_ = self._paid_for(step)

    def _warn_if_mostly_unspent(self) -> None:
        step, budget = int(self._steps_at(None, 1)), self._budget
        if budget is None or step == len(self.order_) or self.cumulative_cost_[step] >= budget / 2:
            return
        later = np.asarray(self.path_.order)[step : len(self.order_)]
        alone = self._prices.marginal(np.zeros(len(self.table_.features.labels), bool))
        if np.any(alone[later] <= budget):
            warn(
                f"only {self.cumulative_cost_[step]:g} of the budget of {budget:g} is spent: it "
                f"cuts one fixed order, and {self.table_.features.name(later[0])!r} comes next and "
                "does not fit. For the best subset within a known budget, use FoBaRegressor or "
                "FoBaClassifier with costs and budget."
            )
        elif step == 0 < budget:
            warn(
                f"the budget of {budget:g} buys nothing: the cheapest feature of the order costs "
                f"{alone[later].min():g}."
            )

    effects = available_if(_offers("effects"))(AnytimePredictor.effects)
    coefficient_table = available_if(_offers("coefficient_table"))(
        AnytimePredictor.coefficient_table
    )

    def score(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        budget: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> float:
        """Return the accuracy of `predict` at a budget, its R², or a Cox model's concordance."""
        return score_of(self, self.predict(X, budget=budget, offset=offset), y, sample_weight)

    def _columns_read(self, step: int) -> np.ndarray:
        clones = self._clones
        return super()._columns_read(step) if clones is None else clones.columns[step + 1]

    def _at_step(self, method: str, step: int, codes: Codes | Resident) -> Array:
        if self._clones is None:
            return super()._at_step(method, step, codes)
        own = take_columns(codes, self._columns_read(step))
        return beside(codes, self._clones.answer(method, step + 1, self.table_, own))

    def _so_far(self, method: str, step: int, codes: np.ndarray, known: np.ndarray) -> Array:
        if self._clones is None:
            return super()._so_far(method, step, codes, known)
        step, codes = (step + 1, codes) if known.all() else (0, codes[:, :0])
        return self._clones.answer(method, step, self.table_, codes)

    def at_point(self, point: float) -> Self:
        """Return a copy that acts as if it had been fitted with another budget."""
        self._require_fitted()
        one_budget(point)
        other = copy.copy(self).set_params(budget=point)
        other._fix_budget(point)
        return other

    def mean_cost(self, X: TableLike) -> float:
        """Return the bill for the features that the budget pays for, which every row shares."""
        return float(self.cumulative_cost_[self._steps_at(None, 1)])

    def frontier(self) -> Iterator[Self]:
        """Yield the model of every prefix."""
        return map(self.at_point, self.cumulative_cost_.tolist())

    def path_table(self) -> PathTable:
        """Return the path as columns for a data frame.

        Returns
        -------
        dict
            For each ``step``: the ``feature`` bought, the cumulative ``cost`` and the training
            ``loss`` (half the mean squared error, or the log-loss, with the ridge). With a model
            of your own, that loss is the additive model's. The ``criterion`` is lower where the
            model is better, and NaN if there is none. The step of the budget is ``chosen``.
        """
        self._require_fitted()
        count = len(self.cumulative_cost_)
        return {
            "step": np.arange(count),
            "feature": [None, *map(self.table_.features.name, self.path_.order[: count - 1])],
            "cost": self.cumulative_cost_,
            "loss": self.path_.loss[:count],
            "criterion": linear.criteria(self.path_.criterion, count),
            "chosen": np.arange(count) == self._steps_at(None, 1),
        }

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = self.model == "linear"
        return tags


@parameters
class AnytimeRegressor(
    MultiOutputMixin, RegressorMixin, AnytimeSelector, linear.AnyLoss, AnytimeRegressionPredictor
):
    """Order feature groups by gain per unit cost, with a regression model for every budget.

    Parameters
    ----------
    model : {"linear", "additive"} or a scikit-learn regressor
        "additive" fits a smooth curve to each numeric column, where "linear" fits a line. Given an
        estimator, the order is the additive model's, and a clone is fitted on each prefix: see the
        notes. Sparse X and `fit_chunks` need "linear", since each spline of a curve takes a dense
        column of memory.
    loss : str or `jaxsel.losses.Family`
        As in `FoBaRegressor`. A model of your own needs "squared".
    groups : sequence or mapping, optional
        Columns that are bought together: a label for each column, or a mapping from a name to
        column indices or names. A column in no group is one of its own. A category is one column.
    costs : float, mapping, Series or array, optional
        The price of each group, by default 1. An array is in the order of the sorted labels or, if
        ``groups`` is a mapping, of its keys.
    setups : mapping, optional
        From the name of a set-up, such as drawing blood, to the features that need it: a list of
        group labels or column names (without ``groups``, positions too), or a mask of the columns.
        A feature may need several set-ups.
    setup_costs : mapping or Series, optional
        The price of each set-up, which is paid once. ``costs`` are then the prices beyond those.
    rule : {"auto", "fr", "omp", "doubling", "no_whiten", "single"}
        How a group's gain is measured: see `jaxsel.anytime.fit`. "auto" is the fall in the loss
        after a refit, as "fr" is.
    criterion : {"auto", "fdr", "ebic", None}
        Under "fdr", prices choose only among the groups that the evidence supports, and the order
        ends where more would predict no better. "ebic" is stricter. None is the paper's order of
        every group that lowers the training loss. "auto" is "fdr", unless ``max_steps`` is given or
        ``rule`` is not "auto"; it is then None.
    cost_exponent : float
        Gains are divided by this power of the cost; 0 is cost-blind.
    budget : float, optional
        Fixes the prefix behind ``coef_``, ``support_``, `predict`, `transform` and `score`. The
        path goes on past it, unless groups times columns exceed ``2**22``. A fit warns if the
        budget buys nothing, or if over half of it is unspent though a later feature would fit.
    max_steps : int, optional
        The most groups in the order.
    ridge : float, optional
        Adds ``ridge / 2`` times the squared standardised weights to the mean loss. For lines, the
        default is that of `FoBaRegressor`. For curves, the ridge penalises the steps between
        neighbouring splines, and shrinks the levels of categories too. It is then 4 over the number
        of rows by default, and less if curves leave under a quarter of y's variance.
    fit_intercept : bool
        Without an intercept, every curve starts from 0 at its column's least value.
    always, exclude : list or mask, optional
        Column indices, column names or group names: in from the start for free, or never in. A
        warning names any column in ``always`` that gets no weight as the others there explain it.
    signs : mapping or sequence, optional
        As in `FoBaRegressor`. Under ``model="additive"``, a column with a sign has a monotone
        curve.
    missing : {"error", "mean", "indicator"}
        "mean" fills gaps, and levels not seen in training, with the training mean. In a curve, a
        gap gets the curve's mean. "indicator" also gives a column's gaps an effect of their own.
    outliers : {"auto", "keep"}
        "auto" reads a wild value, such as 99999, as a gap, and clips a tail that misleads the
        model: see ``outliers_`` and ``dropped_rows_``. "keep" takes every value as it is.
    weighting : {"auto", "counts", "relative"}
        What a sample weight means as evidence: a number of rows, or a factor of any scale. "auto"
        takes whole weights for counts, and refuses them if nearly all are large.
    dtype : {"float32", "float64"}, optional
        As in `FoBaRegressor`.
    verbose : bool
        Whether to show a progress bar.

    Attributes
    ----------
    order_ : ndarray of shape (steps,)
        Group labels, or column indices without ``groups``.
    feature_order_, selected_features_ : ndarray
        The same by name, and those that the budget pays for.
    cumulative_cost_ : ndarray of shape (steps + 1,)
        The bill for each prefix, starting with the empty one.
    coef_ : ndarray of shape (p,) or (t, p)
        A category has an entry for each level, and a curve for each basis function, which
        ``coef_names_`` calls ``bmi[0]``, ``bmi[1]`` and so on. To read a curve, use `effects`.
    intercept_ : float or ndarray of shape (t,)
    support_ : boolean ndarray of shape (p,)
        The input columns that are paid for or free.
    path_ : `jaxsel.anytime.Path`
        Over the columns of ``coef_``. With a model of your own, that of the additive model.
    stop_reason_ : str
        Why the order ends where it does.

    Notes
    -----
    A scikit-learn estimator as ``model`` sees the paid columns in the order of X. With
    ``missing="mean"``, gaps are filled before it sees them. It takes no offset and no signs. The
    result has no ``coef_``, `effects` or `coefficient_table`, and must be stored with pickle.

    The additive model's order does not see interactions. So where ``criterion="auto"`` means "fdr",
    your model is cross-validated on the supported features and on all of them. If it clearly does
    better with all, the fit is repeated with no criterion, and the others come late in the order.

    `PathCV` fits the clones anew on every fold, and judges those. In its log-loss a probability
    counts as at least 0.001, and a classifier without ``predict_proba`` is judged by its error
    rate. `StabilitySelection` describes the additive model.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True)
    >>> groups = {"desk": [0, 1], "exam": [2, 3], "blood": range(4, 10)}
    >>> model = AnytimeRegressor(groups=groups, costs={"desk": 1, "exam": 5, "blood": 30}).fit(X, y)
    >>> model.order_.tolist(), model.cumulative_cost_.tolist()
    (['exam', 'blood', 'desk'], [0.0, 5.0, 35.0, 36.0])
    """

    fit_chunks = fit_chunks_by_moments
    score = AnytimeSelector.score


@parameters
class AnytimeClassifier(ClassifierMixin, AnytimeSelector, AnytimeClassPredictor):
    """Order feature groups by gain per unit cost, with a logistic model for every budget.

    More than two classes get a multinomial model. The parameters and attributes are those of
    `AnytimeRegressor`, except that there is no ``loss``, and that those below differ.

    Parameters
    ----------
    model : {"linear", "additive"} or a scikit-learn classifier
        With an estimator there is no `decision_function`, and `predict_proba` only if it has one.
    rule : {"auto", "omp", "fr", "doubling", "no_whiten", "single"}
        "fr" and "doubling" refit once for each candidate, so they take far longer than "omp".
        "auto" ranks the candidates by their gradients, and refits the close rivals.
    ridge : float, optional
        For lines, the default is that of `FoBaClassifier`. For curves, it is 4 over the number of
        rows.
    class_weight : mapping or "balanced", optional
        As in `FoBaClassifier`.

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

    class_weight: ClassWeight = None

    score = AnytimeSelector.score
    decision_function = available_if(_offers("decision_function"))(
        AnytimeClassPredictor.decision_function
    )
    predict_proba = available_if(_offers("predict_proba"))(AnytimeClassPredictor.predict_proba)
    staged_predict_proba = available_if(_offers("predict_proba"))(
        AnytimeClassPredictor.staged_predict_proba
    )
