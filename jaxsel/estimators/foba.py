"""Estimators that select features by forward-backward greedy steps."""

from __future__ import annotations

import copy
import dataclasses
import functools
import itertools
import operator
from collections.abc import Collection, Iterator
from typing import Self, cast

import jax
import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin

from jaxsel import foba
from jaxsel._core.checks import check_count, check_option, check_scalar, clip_size
from jaxsel._core.notices import warn
from jaxsel._core.sizes import Bounded, SizeClass, resize
from jaxsel._core.types import ArrayLike, DTypeLike
from jaxsel._models.linear import Model
from jaxsel._models.paths import Subsets
from jaxsel._models.prices import Prices, check_budget, with_slack
from jaxsel.estimators import linear
from jaxsel.estimators.base import Selector, fit_chunks_by_moments, parameters, score_of
from jaxsel.estimators.device import kernel_weighting
from jaxsel.estimators.padding import Padding
from jaxsel.estimators.plan import FitPlan
from jaxsel.selection.criteria import CRITERIA
from jaxsel.serving.linear import (
    FoBaClassPredictor,
    FoBaPredictor,
    FoBaRegressionPredictor,
    SubsetPredictor,
    model_of_size,
)
from jaxsel.tables.table import Table
from jaxsel.tables.training import Data, TableOptions
from jaxsel.tables.types import (
    ByLabel,
    ClassWeight,
    Columns,
    Grouping,
    Label,
    PathTable,
    SetupCosts,
    Setups,
    TableLike,
)

# All limits up to this share a program, unless X has so many cells that empty slots take time.
_FEW_FEATURES = 8
_FEW_CELLS = 2**19


def sizes_reached(path: foba.Path) -> np.ndarray:
    """Return the sizes for which a path holds a model of its own."""
    largest = np.ptp(np.cumsum([0, *np.asarray(path.actions)]))  # a run starts or ends empty
    return np.arange(min(largest + 1, len(path.loss)))


@parameters
class FoBaOptions:
    """The parameters of every FoBa estimator."""

    max_features: int | None = None
    rule: str = "gradient"
    backward: bool = True
    tol: float | None = None
    weighting: str = "auto"
    dtype: DTypeLike | None = None
    verbose: bool = False


class FoBaSearch(FoBaOptions, SubsetPredictor):
    """What every FoBa estimator makes of its path."""

    def _kernel(self, n_groups: int, sizes: SizeClass | None) -> functools.partial[foba.Path]:
        """Return the kernel with its limits as data, so that other limits share its program."""
        limit = tol = None
        if self.max_features is not None:
            bound = count = clip_size("max_features", self.max_features, n_groups, "features")
            if sizes is not None:
                is_few = count <= _FEW_FEATURES and sizes.rows * sizes.columns <= _FEW_CELLS
                bound = _FEW_FEATURES if is_few else sizes.length(count)
            limit = Bounded(value=np.array(count, np.int32), bound=bound)
        if self.tol is not None:
            tol = check_scalar("tol", self.tol, float, positive=True)
        return functools.partial(
            foba.fit, max_features=limit, rule=self.rule, backward=self.backward, tol=tol
        )

    def _up_to_limit(self, path: foba.Path, n_groups: int) -> foba.Path:
        """Take from a path the sizes past ``max_features``, for which its program had room."""
        count = 1 + min(n_groups if self.max_features is None else self.max_features, n_groups)
        if isinstance(models := path.models, Subsets):
            models = models.replace(kept=models.kept[:count], ridges=models.ridges[:count])
        else:
            models = jax.tree.map(lambda part: part[:count], models)
        return path.replace(
            loss=path.loss[:count],
            criterion=path.criterion[:count],
            models=models,
            chosen=np.minimum(path.chosen, count - 1, dtype=np.int32),
        )

    @property
    def _uses_criterion(self) -> bool:
        return self.max_features is None and self.tol is None

    @property
    def history_(self) -> list[tuple[str, Label]]:
        """Every move, as ``("add", feature)`` or ``("remove", feature)``.

        The features in ``always`` are in before the first move, and are not listed.
        """
        path = self.path_
        moves = zip(path.actions[: path.n_steps], path.moved, strict=False)
        return [("add" if action > 0 else "remove", self._name(group)) for action, group in moves]

    def _visited(self) -> list[frozenset[int]]:
        """Return the groups in the model before the first move, and after each."""
        path = self.path_
        groups = path.moved[: path.n_steps].tolist()
        first_actions = dict(reversed([*zip(groups, path.actions, strict=False)]))
        start = frozenset(group for group, action in first_actions.items() if action < 0)
        return list(itertools.accumulate(({own} for own in groups), operator.xor, initial=start))

    def _bill(self, groups: Collection[int]) -> float:
        """Return what some groups cost together."""
        return len(groups)

    def path_table(self) -> PathTable:
        """Return the history as columns for a data frame. It runs on past the chosen model.

        Under a budget it holds only the adds that build the chosen model. In a graph that grew in
        rounds, all moves of one round show the loss after that round.

        Returns
        -------
        dict
            For each ``step``: the ``action``, the ``feature`` moved, the model's bill as its
            ``cost`` (without prices, 1 a feature), the training ``loss`` with the ridge, the
            ``criterion`` (lower is better; NaN if there is none), and whether it was ``chosen``.
        """
        self._require_fitted()
        actions, features = zip((None, None), *self.history_, strict=True)
        path, count, models = self.path_, len(actions), self._visited()
        is_chosen = np.array([own == set(path.order[: path.size].tolist()) for own in models])
        return {
            "step": np.arange(count),
            "action": list(actions),
            "feature": list(features),
            "cost": np.array([*map(self._bill, models)]),
            "loss": path.values[:count],
            "criterion": linear.criteria(path.criteria, count),
            "chosen": is_chosen & (is_chosen.cumsum() == 1),  # a search may come back to it
        }


@parameters
class LinearFoBa(FoBaSearch, FoBaPredictor, linear.LinearSelector, Selector[foba.Path]):
    """FoBa for a loss of a linear predictor."""

    rule: str = "auto"
    criterion: str | None = "auto"
    ridge: float | None = None
    groups: Grouping | None = None
    always: Columns = None
    exclude: Columns = None
    missing: str = "error"
    outliers: str = "auto"
    costs: ByLabel | None = None
    setups: Setups | None = None
    setup_costs: SetupCosts | None = None
    budget: float | None = None
    start: str = "empty"

    _prices = cast(Prices | None, None)  # not annotated, which would make it a parameter

    @property
    def _is_priced(self) -> bool:
        given = self.costs, self.setups, self.setup_costs, self.budget
        return any(own is not None for own in given)

    @property
    def _uses_criterion(self) -> bool:
        return self._criterion is not None

    @property
    def _criterion(self) -> str | None:
        """The kernel's criterion. A size, a tolerance or a paper's rule spends the whole budget."""
        check_option("criterion", self.criterion, ("auto", *CRITERIA, None))
        if self.criterion != "auto":
            return self.criterion
        if not super()._uses_criterion:
            return None
        if self.budget is None:
            return "ebic"
        return "fdr" if self.rule == "auto" else None

    def _table_options(self) -> TableOptions:
        return dataclasses.replace(super()._table_options(), needs_size=self._uses_criterion)

    def plan_fit(self, data: Data) -> FitPlan[foba.Path]:
        table, padding, loss = data.table, Padding(data.table, data.sizes), self._loss(data.table)
        ridge = self.ridge
        # A ridge of zero stays static, which spares least squares a second factor.
        if ridge is not None and (value := check_scalar("ridge", ridge, float)):
            ridge = value
        kernel = functools.partial(
            self._kernel(len(table.features.labels), data.sizes),
            loss=loss,
            start=self.start,
            criterion=self._criterion,
            weighting=kernel_weighting(data, data.sizes, self.weighting),
            categories=padding.categories(),
            ridge=ridge,
            signs=padding.signs(),
            fit_intercept=self.fit_intercept,
            groups=padding.groups,
            **padding.fixed(),
        )
        if self._is_priced:
            prices = table.prices(self.costs, self.setups, self.setup_costs)
            kernel = functools.partial(kernel, **padding.prices(prices))
        if self.budget is not None:
            if np.ndim(self.budget):
                raise ValueError("budget must be one number; fit a model for each budget.")
            kernel = functools.partial(kernel, budget=check_budget(self.budget, 1, table.dtype))
        return FitPlan(
            kernel=kernel,
            parameter="max_features",
            points=sizes_reached,
            size_parameter="max_features",
            takes_moments=self._is_least_squares(table),
            is_plain_least_squares=self._is_least_squares(table) and not ridge,
            ties_rows=not loss.is_rowwise,
            budgeted=self.budget is not None,
            sizes=data.sizes,
            trim=functools.partial(self._trimmed, table),
        )

    def _trimmed(self, table: Table, path: foba.Path) -> foba.Path:
        p = len(table.source)
        path = path.replace(params=path.params[:p], support=path.support[:p])
        return self._up_to_limit(path, len(table.features.labels))

    def _unpack(self, result: foba.Path) -> None:
        self._take_path(result)
        if self._is_priced:
            self._prices = self.table_.prices(self.costs, self.setups, self.setup_costs)
        if self.budget is not None:
            self._budgeted = True
            if not result.size and self.max_features != 0:
                self._warn_of_empty_model(self.budget)

    def _models(self) -> Iterator[Model]:
        return (model_of_size(self.path_, size) for size in range(len(self.path_.loss)))

    def score(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> float:
        """Return the accuracy of `predict`, its R², or a Cox model's concordance."""
        return score_of(self, self.predict(X, offset=offset), y, sample_weight)

    def _take_path(self, result: foba.Path) -> None:
        self.path_, chosen = result, np.asarray(result.order)[: result.size]
        self.order_ = self.table_.features.labels[chosen]
        self._link = linear.link_of(result.family)
        self.coef_, self.intercept_ = linear.coefficients(model_of_size(result, None), self.table_)
        self.support_ = self.table_.features.support_of(chosen)

    def _bill(self, groups: Collection[int]) -> float:
        if self._prices is None:
            return len(groups)
        return float(self._prices.bill(np.isin(np.arange(len(self._prices.costs)), [*groups])))

    def _warn_of_empty_model(self, budget: float) -> None:
        features, prices = self.table_.features, cast(Prices, self._prices)
        on_offer = features.on_offer
        if not on_offer.any():
            return
        alone = np.where(on_offer, prices.marginal(np.zeros_like(on_offer)), np.inf)
        if alone.min() > with_slack(np.asarray(budget, alone.dtype)):
            cheapest = features.name(int(alone.argmin()))
            reason = f"the cheapest feature, {cheapest!r}, costs {alone.min():g}"
            warn(f"the budget of {budget:g} buys nothing: {reason}.")

    def at_point(self, point: float) -> Self:
        """Return a copy whose chosen model is the path's of at most that many features."""
        self._require_fitted()
        path = self.path_
        index = min(check_count("size", point), len(path.loss) - 1)
        other = copy.copy(self).set_params(max_features=point)
        model = model_of_size(path, index)
        groups = self._groups_in(model)
        other._take_path(
            path.replace(
                params=model.dense(len(path.params)),
                support=np.isin(np.arange(len(path.params)), model.columns),
                value=path.loss[index],
                size=np.array(len(groups), np.int32),
                order=resize(groups.astype(np.int32), len(path.order), fill=-1),
                chosen=np.array(index, np.int32),
            )
        )
        return other

    def mean_cost(self, X: TableLike) -> float:
        """Return the bill for the chosen features, which every row shares."""
        self._require_fitted()
        return float(self._bill(self.path_.order[: self.path_.size].tolist()))

    def frontier(self) -> Iterator[Self]:
        """Yield the model of every size on the path, from the cheapest up."""
        self._require_fitted()
        models = map(self.at_point, sizes_reached(self.path_).tolist())
        return iter(sorted(models, key=lambda own: own.mean_cost(())))


@parameters
class FoBaRegressor(
    MultiOutputMixin, RegressorMixin, LinearFoBa, linear.AnyLoss, FoBaRegressionPredictor
):
    """Select a few features for a regression, removing those that later ones make needless.

    Parameters
    ----------
    max_features : int, optional
        The number of features, or of groups, beside those in ``always``. Given neither this nor
        ``tol``, the ``criterion`` chooses it. `jaxsel.foba.fit` says how far a run looks past it.
    loss : str or `jaxsel.losses.Family`
        "squared", "huber", "poisson", "gamma", "tweedie" or "cox", or an instance such as
        ``Tweedie(1.7)``. A Cox model predicts log hazard ratios, and has survival curves.
    rule : {"auto", "gradient", "objective"}
        "auto" judges adds and removals by the loss after a refit, which beyond least squares it
        estimates. The paper's rules add the feature with the largest gradient, or the one that
        lowers the loss most when it alone is moved, and judge a removal with no refit. Beyond least
        squares, "objective" takes a line search for each candidate.
    criterion : {"auto", "ebic", "fdr", None}
        "ebic" seeks the true features, "fdr" the best prediction, and None the least training
        loss. "auto" is "ebic", or under a budget "fdr". It is None if ``max_features`` or ``tol``
        is given, or a budget with a paper's ``rule``.
    start : {"empty", "full"}
        "full" is backward elimination from all features, which suits a model that keeps most. The
        notes of `jaxsel.foba.fit` say how it treats prices and dependent columns.
    backward : bool
        Whether to undo mistakes. False gives forward selection, or from "full" plain elimination.
    tol : float, optional
        Stop when the best score, of the mean loss on standardised columns, is below this.
    ridge : float, optional
        Adds ``ridge / 2`` times the squared standardised weights to the mean loss. By default 0
        for least squares. For another loss it is about 1e-4, adapted to the data as
        `jaxsel.losses.Family` describes.
    groups : sequence or mapping, optional
        Columns that come and go together: a label for each column, or a mapping from a name to
        column indices or names. A category is one column.
    fit_intercept : bool
        Whether the model has an intercept.
    always, exclude : list or mask, optional
        Column indices, column names or group names: in from the start for free, or never in. A
        warning names any column in ``always`` that gets no weight as the others there explain it.
    signs : mapping or sequence, optional
        +1 or -1 for a column whose effect must rise or fall with it, and 0 for a free one: by name
        or position, or one for each column. A category needs an order, as an ordered pandas
        ``Categorical`` or a polars ``Enum`` has; ``coef_`` then holds the steps between its levels.
        The effect that ``missing="indicator"`` gives to gaps is free. A new wild value in a signed
        column is clipped to the column's fences, unless it held wild values in training; it is then
        a gap. With signs, least squares is refitted as other losses are, which is slower.
    missing : {"error", "mean", "indicator"}
        "mean" fills gaps, and levels not seen in training, with the training mean. "indicator"
        also gives a column's gaps an effect of their own.
    outliers : {"auto", "keep"}
        "auto" reads a wild value, such as 99999, as a gap, and clips a tail that misleads the
        model: see ``outliers_`` and ``dropped_rows_``. "keep" takes every value as it is.
    costs : float, mapping, Series or array, optional
        The price of each feature, as in `AnytimeRegressor`. Features are then added by gain per
        cost.
    setups, setup_costs : mapping, optional
        Costs that several features share, as in `AnytimeRegressor`.
    budget : float, optional
        Seek the best subset whose bill is within this; without ``costs``, it counts features.
        Columns that are not paid for may then hold anything, or be absent from a frame.
    weighting : {"auto", "counts", "relative"}
        What a sample weight means as evidence: a number of rows, or a factor of any scale. "auto"
        takes whole weights for counts. If under a tenth of them are 5 or less, they could be either
        kind, and a fit that needs the number of rows refuses them. Under a Poisson or logistic
        loss, "auto" takes the weights of a y that is not whole for exposures, which are relative.
    dtype : {"float32", "float64"}, optional
        By default float32 for a float32 X, unless that would blur y, and otherwise float64. If
        float32 then hides a feature, the fit is repeated in float64, and its results are rounded to
        float32. With ``dtype="float32"``, or on a device without float64, it warns instead.
    verbose : bool
        Whether to show a progress bar.

    Attributes
    ----------
    order_ : ndarray of shape (features,)
        The chosen group labels or column indices, in order of arrival; from "full", sorted.
    feature_order_, selected_features_ : ndarray
        The same by name.
    history_ : list of ("add" or "remove", feature)
    coef_ : ndarray of shape (p,) or (t, p)
        A category takes one entry a level: see ``coef_names_``.
    intercept_ : float or ndarray of shape (t,)
    support_ : boolean ndarray of shape (p,)
    path_ : `jaxsel.foba.Path`
    stop_reason_ : str
        Why the run ended.

    Notes
    -----
    Under a ``budget``, a feature whose score is below ``tol`` is not bought, and ``backward=False``
    leaves out the exchanges. ``predict(X, size=k)`` then uses the best subset of at most k features
    that the search met. That subset is within the budget, but may hold features that the chosen one
    lacks, and X must then have those.

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> FoBaRegressor(max_features=3).fit(X, y).get_feature_names_out().tolist()
    ['bmi', 'bp', 's5']
    """

    fit_chunks = fit_chunks_by_moments
    score = LinearFoBa.score


@parameters
class FoBaClassifier(ClassifierMixin, LinearFoBa, FoBaClassPredictor):
    """Select a few features for a logistic model, removing those that later ones make needless.

    More than two classes get a multinomial model, which chooses each feature for all classes at
    once. The parameters and attributes are those of `FoBaRegressor`, except that there is no
    ``loss``, and that those below differ.

    Parameters
    ----------
    ridge : float, optional
        By default about 1e-4, so that separable classes have a best model. It is less for rare
        classes and heavy-tailed columns, and more for wide tables: see `jaxsel.losses.Family`. On a
        wide table it shrinks a large effect on a few rows a good deal; to estimate such an effect,
        give a number.
    class_weight : mapping or "balanced", optional
        Multiplies the weights of each class's rows, as in scikit-learn. It does not change the
        means that fill gaps.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
    coef_ : ndarray of shape (1, p) or (classes, p)
    intercept_ : ndarray of shape (1,) or (classes,)

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = FoBaClassifier(max_features=2).fit(X, y)
    >>> model.get_support(indices=True).tolist(), round(model.score(X, y), 2)
    ([2, 3], 0.96)
    """

    class_weight: ClassWeight = None

    score = LinearFoBa.score
