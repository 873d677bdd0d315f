"""Classifiers that decide, for each instance, how many features to read."""

from __future__ import annotations

import copy
import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Self

import jax
import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import check_random_state

from jaxsel import etana
from jaxsel._core.checks import check_count, check_scalar
from jaxsel._core.notices import each_once, warn
from jaxsel._core.sizes import padded_rows
from jaxsel._core.types import ArrayLike, DTypeLike
from jaxsel._data.chunks import Block, Chunk
from jaxsel._models.etana.adaptive import AdaptiveRule
from jaxsel._models.etana.cells import Cells
from jaxsel._models.etana.rules import GridRule, PointRule
from jaxsel.estimators._inputs.stream import sample_stream
from jaxsel.estimators.base import AtBudget, Selector, parameters, score_at_budget
from jaxsel.estimators.device import kernel_weighting, precision, progress_bar, rows_of, run_kernel
from jaxsel.estimators.padding import Padding
from jaxsel.estimators.plan import FitPlan
from jaxsel.etana import Policy
from jaxsel.etana.chunks import CheckedChunks
from jaxsel.etana.policy import cut, for_table
from jaxsel.etana.problem import MODELS, Problem, check_model, check_problem
from jaxsel.etana.rows import FEWEST_ROWS
from jaxsel.etana.stopping.recursion import check_solver
from jaxsel.etana.stopping.thresholds import check_training
from jaxsel.prefixes import models
from jaxsel.prefixes.beliefs import fit_clone_beliefs
from jaxsel.serving.policy import PolicyPredictor
from jaxsel.tables.targets import by_class
from jaxsel.tables.training import Data, TableOptions
from jaxsel.tables.types import (
    ByLabel,
    ClassWeight,
    Columns,
    Grouping,
    Label,
    PathTable,
    Seed,
    SetupCosts,
    Setups,
    TableLike,
)


@parameters
class PolicyClassifier(ClassifierMixin, AtBudget, PolicyPredictor, Selector[Policy]):
    """What ETANA and F-ETANA share: all but the stopping rule."""

    costs: ByLabel = 0.01
    setups: Setups | None = None
    setup_costs: SetupCosts | None = None
    misclassification: ArrayLike | Mapping[Label, ByLabel] | None = None
    bins: int | None = 8
    binning: str = "auto"
    groups: Grouping | None = None
    order: str | Iterable[Label] = "greedy"
    prior: str | ByLabel = "empirical"
    class_weight: ClassWeight = None
    max_features: int | None = None
    mean_features: float | None = None
    n_candidates: int = 200
    always: Columns = None
    exclude: Columns = None
    outliers: str = "auto"
    weighting: str = "auto"
    dtype: DTypeLike | None = None
    verbose: bool = False

    _fewest_steps = 32  # that an order is padded to, in the smallest size class

    def _kernel(self, real: Problem) -> functools.partial[Policy]:
        """Return the public kernel, with its stopping rule's options settled for the real sizes."""
        raise NotImplementedError

    def _table_options(self) -> TableOptions:
        # Add-one smoothing adds a weight of 1 to every bin, so the number of rows matters.
        return dataclasses.replace(super()._table_options(), coded=True, needs_size=True)

    def plan_fit(self, data: Data) -> FitPlan[Policy]:
        return self._fit_plan_of(data, "naive_bayes")

    def _real_problem(self, data: Data, model: str) -> Problem:
        table, order, n_rows = data.table, self.order, len(data.weights)
        if isinstance(order, Iterable) and not isinstance(order, str):
            order = table.numbers_of("order", order)
        prices = table.prices(self.costs, self.setups, self.setup_costs)
        return check_problem(
            (n_rows if data.is_sparse else padded_rows(n_rows), len(table.source)),
            jax.dtypes.canonicalize_dtype(table.dtype),
            model=model,
            n_classes=table.n_classes,
            costs=prices.costs,
            setups=prices.needs,
            setup_costs=prices.setup_costs,
            misclassification=by_class("misclassification", self.misclassification, table.classes),
            bins=self.bins,
            binning=self.binning,
            order=order,
            prior=by_class("prior", self.prior, table.classes),
            max_features=self.max_features,
            n_candidates=self.n_candidates,
            levels=table.encoding.n_levels if table.encoding.levels else None,
            **table.kernel_options(),
        )

    def _fit_plan_of(self, data: Data, model: str) -> FitPlan[Policy]:
        real, sizes, target = self._real_problem(data, model), data.sizes, self.mean_features
        if target is not None:
            target = check_scalar("mean_features", target, real.dtype, positive=True)
        padding = Padding(data.table, sizes)
        return FitPlan(
            kernel=functools.partial(
                self._kernel(real),
                groups=padding.groups,
                **padding.fixed(),
                **padding.prices(real.prices),
                **real.padded_arguments(sizes, padding.n_groups, self._fewest_steps),
                mean_features=target,
                weighting=kernel_weighting(data, sizes),
            ),
            parameter="max_features",
            points=lambda policy: np.arange(1, max(int(policy.n_steps), 1) + 1),
            sizes=sizes,
            trim=lambda policy: for_table(policy, len(real.always)),
            fold_losses=None if target is None else _fold_losses,
        )

    @property
    def path_(self) -> Policy:
        """``policy_``, under the name that every estimator gives its kernel's result."""
        return self.policy_

    def _accept(self, result: Policy, data: Data | None = None) -> None:
        self._report(result.status, data)
        plan = result.plan
        if (rare := np.flatnonzero(~np.asarray(plan.is_learnt) & (plan.prior > 0))).size:
            warn(
                f"the classes {self.table_.label(rare).tolist()} have fewer than {FEWEST_ROWS} "
                "rows each, copies aside, so only their share of the rows is learnt: more would "
                "disclose those rows. Merge them with others, or add rows."
            )
        self._unpack(result)

    def _unpack(self, result: Policy) -> None:
        self._prices = self.table_.prices(self.costs, self.setups, self.setup_costs)
        self._follow(result)
        if not self.support_.any():
            cause = self._why_nothing_is_read()
            warn(f"the policy reads no feature: {cause}.")

    def _why_nothing_is_read(self) -> str:
        if not len(self.order_):
            return "no feature tells the classes apart better than chance would"
        if self.mean_features is not None and self.mean_features >= 1:
            return "no rule was found that saves errors within mean_features; raise it"
        plan = self.policy_.plan
        risk = np.min(plan.prior @ plan.misclassification)
        return (
            f"answering at once costs {risk:.2g} a row in the units of misclassification (by "
            "default, 1 for an error), and no feature saves its own cost; lower the costs, raise "
            "those of errors, or set mean_features to 1 or more"
        )

    def _follow(self, policy: Policy) -> None:
        plan, count = policy.plan, np.count_nonzero(policy.plan.order >= 0)
        self.policy_ = policy
        self.order_ = self.table_.features.labels[plan.order[:count]]
        self.cumulative_cost_ = np.pad(np.cumsum(plan.costs[plan.first_stage[:count]]), (1, 0))
        self.support_ = self._within_reach(None)

    def at_point(self, point: float) -> Self:
        """Return a copy that stops after ``point`` features at the latest, by the same rule.

        `jaxsel.PathCV` compares these copies by the cost of their errors and features or, under
        ``mean_features``, by that of their errors alone.
        """
        self._require_fitted()
        count = check_count("max_features", point, 1)
        other = copy.copy(self).set_params(max_features=count)
        other._follow(cut(self.policy_, count, keeps_choice=not _is(self.order, "auto")))
        vars(other).pop("model_losses_", None)  # they are those of the whole policy
        return other

    def mean_cost(self, X: TableLike) -> float:
        """Return the mean bill for deciding the rows of X."""
        return float(self.decide(X).cost.mean())

    def frontier(self) -> Iterator[Self]:
        """Yield the model itself: a policy is solved for one balance of cost against error."""
        yield self

    def path_table(self) -> PathTable:
        """Return the order as columns for a data frame.

        Returns
        -------
        dict
            For each ``step``: the ``feature``, the cumulative ``cost``, and the ``score`` that
            ranked it. That is the fall in the log-loss, or under the orders "variance" and
            "error", their own score; ``criterion`` repeats it. The ``chosen`` step is the last that
            any row may reach.
        """
        self._require_fitted()
        plan, count = self.policy_.plan, len(self.order_)
        scores = np.pad(plan.scores[:count], (1, 0))
        return {
            "step": np.arange(count + 1),
            "feature": [None, *map(self.table_.features.name, plan.order[:count])],
            "cost": self.cumulative_cost_,
            "score": scores,
            "criterion": scores.copy(),
            "chosen": np.arange(count + 1) == self.policy_.depth,
        }

    @each_once()
    def fit_chunks(
        self,
        chunks: Iterable[Chunk],
        *,
        classes: ArrayLike | None = None,
        sample_size: int = 50_000,
    ) -> Self:
        """Fit from more rows than memory holds.

        A sample decides the bins, the order, the cells, and in which columns a gap is evidence.
        The prior and the classes' histograms count every row. A classifier of your own learns from
        the sample alone. The first chunk fixes the columns and the levels of categories.

        Parameters
        ----------
        chunks : iterable of ``(X, y)`` or ``(X, y, sample_weight)``
            An iterator, such as a generator, is read once and its first rows are the sample, so it
            should not be sorted. Anything else is read twice, and sampled uniformly.
        classes : array, optional
            All the labels, if the first chunk lacks some.
        sample_size : int
            The rows that are held in memory.

        Returns
        -------
        self
        """
        size = check_count("sample_size", sample_size, 2)
        with self._refitted() as new:
            sample, stream = sample_stream(new, new._table_options(), chunks, classes, size)
            with precision(sample.table.dtype):
                new._fit_stream(sample, stream)
        return self

    def _fit_stream(self, sample: Data, stream: Iterator[Block]) -> None:
        kernel = functools.partial(self.plan_fit(sample).kernel, chunks=CheckedChunks(stream))
        policy = run_kernel(self, kernel, rows_of(sample))
        self._accept(for_table(policy, policy.plan.n_columns))

    score = score_at_budget


@parameters
class ETANAClassifier(PolicyClassifier):
    """Read features one at a time, and stop each instance when more would not pay.

    The policy minimises the expected cost of the features plus that of the answer, under a model of
    the class given what has been read. NaN is a gap, which is evidence if the classes clearly
    differ in how often they have one.

    Parameters
    ----------
    model : {"auto", "kernel", "naive_bayes"}, or a scikit-learn classifier
        "auto" keeps a belief over cells, which are sets of five or more similar rows in a class, so
        features may depend on each other. Held-out rows choose how finely the cells differ, down to
        naive Bayes, and calibrate the belief. "kernel" is the same, but never naive Bayes.

        "naive_bayes" is the paper's model. ``bins``, ``binning``, ``solver``, ``resolution``,
        ``n_beliefs`` and the orders "variance" and "error" belong to it. Any of them turns "auto"
        into "naive_bayes", and the other models refuse them. A given order of over 64 features also
        turns "auto" into "naive_bayes".

        A classifier of your own is cloned and fitted on each prefix of the cells' order, which all
        rows then follow. It needs ``predict_proba``, and for weights of rows or classes, a ``fit``
        that takes ``sample_weight``. It sees a dense array with a column for each level of a
        category. Gaps and unseen levels are NaN, or the training means if it refuses NaN.
    costs : float, mapping, Series or array
        The price of each feature: by its label, or in the order of the sorted labels. Prices are in
        the units of ``misclassification``: by default, a feature must save one error in a hundred.
    setups : mapping, optional
        From the name of a set-up, such as drawing blood, to the features that need it.
    setup_costs : mapping or Series, optional
        The price of each set-up, which an instance pays once. ``costs`` are the prices beyond it.
    misclassification : array or frame of shape (classes, classes), optional
        The cost of each answer (column) for each true class (row). By default 1 for every error.
        A frame is matched to the classes by its labels.
    bins : int, optional
        The bins of each numeric column under naive Bayes, by default 8. A category has a bin for
        each level, and must gain more if it has many. Cells use 16 bins, or 32 past 2048 rows.
    binning : {"auto", "quantile", "uniform", "rounded"}
        "quantile" gives the bins equal shares of the rows. "auto" starts from those, and moves an
        edge to where the classes clearly change within a bin. The paper's bins have equal widths,
        over a column's range ("uniform") or between integer ends ("rounded"), so a long tail leaves
        most rows in one of them.
    groups : sequence or mapping, optional
        A label for each column, or a mapping from a name to column indices or names. A group is one
        feature, paid for once. A column in no group is one of its own.
    order : {"auto", "greedy", "variance", "error", "adaptive"}, or a sequence of labels or names
        "greedy" adds the feature that most lowers the leave-one-out log-loss for its cost, among
        those that chance does not explain. "variance" and "error" rank each feature alone, as
        published. "adaptive" lets each instance choose among the greedy features. "auto" is
        adaptive under cells, and otherwise greedy.
    prior : {"empirical", "uniform"}, mapping or array
        The probability of each class before anything is read.
    class_weight : mapping or "balanced", optional
        Multiplies the empirical prior, and adds no evidence; any other ``prior`` overrides that.
        Unlike ``misclassification``, it shifts the probabilities. Their effects on the answers
        multiply, so state a preference in only one of them.
    solver : {"auto", "grid", "points"}
        Whether naive Bayes works out when to stop on a grid of beliefs, or at simulated ones. The
        grid grows exponentially with the classes. "auto" takes it where it is small, and fine
        enough for the prior and the costs.
    resolution : int, optional
        The grid's beliefs are multiples of its inverse. The published one is 10. By default it is
        the finest that is cheap, which depends on the length of the order. So with three or four
        classes, another ``max_features`` may compile the recursion again.
    n_beliefs : int, optional
        The beliefs at each stage of the point solver; by default 128 to 512.
    max_features : int, optional
        No instance reads more, and ``order_`` is no longer. But if you set ``order="adaptive"``,
        the order is not cut, and instances choose their features from all of it.
    mean_features : float, optional
        The most features that new rows may read on average, as judged by fits on up to five folds.
        All ``costs`` are scaled to meet it, so only their proportions count. With few rows and many
        columns, naive Bayes tends to read fewer than this allows.
    n_candidates : int
        The greedy order considers this many features: those that are best alone.
    always, exclude : list or mask, optional
        Column indices, column names or group names. Those in ``always`` are read first, for free.
        Those in ``exclude`` are never read.
    outliers : {"auto", "keep"}
        "auto" reads a wild value, such as 99999, as a gap: see ``outliers_``. "keep" takes every
        value as it is.
    weighting : {"auto", "counts", "relative"}
        Whether a sample weight is a number of rows, or counts only beside the others. "auto" takes
        whole weights for counts, and refuses them if nearly all are large.
    dtype : {"float32", "float64"}, optional
        By default that of X. Under cells it is the dtype of the stored likelihoods; the search for
        the order, and the folds, always run in float32.
    verbose : bool
        Whether to show a progress bar.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
    order_ : ndarray of shape (steps,)
        Group labels, or column indices without ``groups``.
    feature_order_, selected_features_ : ndarray
        The same by name, and those that some instance may be asked for.
    cumulative_cost_ : ndarray of shape (steps + 1,)
        The bill for each prefix of the order, set-ups included.
    support_ : boolean ndarray of shape (p,)
        The columns that some instance may be asked for. Under an adaptive order that is all of
        ``order_``, however rarely a feature is read.
    model_ : {"naive_bayes", "kernel", "own"}
    model_losses_ : dict
        Only under cells. It maps ``model_`` to the mean held-out cost of errors and features or,
        with ``mean_features``, of errors alone. With a few rows in each class that is a rough
        estimate. Under "auto" it also holds the model that lost. The choice rests on the Brier
        score, which is steadier, so in a close case the loser's cost may be the lower.
    solver_ : {"grid", "points", "adaptive", "sweep"}
        What made the stopping rule.
    path_, policy_ : `jaxsel.etana.Policy`
        With a classifier of your own it holds no clones, so predict through the estimator.
    stop_reason_ : str
        Why the order ends.

    Notes
    -----
    **Copies.** Under cells, copies of a row count as one observation, and a whole weight is that
    many copies. So oversampling a class only shifts its prior. Equal rows are not taken for copies
    where a few discrete columns would give them by chance.

    **One case at a time.** `next_decision` takes every known feature of ``order_`` as evidence, and
    asks the stopping rule whether to get another. The rule is not solved again for what is in hand.
    With nothing in hand, it reads what `decide` reads. A feature that is given as NaN is a gap, and
    one that is left out is not known yet. A feature outside ``order_`` is no evidence, but its
    set-ups count as paid. A classifier of your own uses only what `decide` would have read.

    **What a model discloses.** It keeps no histogram of fewer than five rows. Relative weights
    count as their effective number, and a class needs five values in a column for its histogram
    there. A cell's rows may have gaps, though, and a bin may hold one row alone. Each edge of a bin
    lies halfway between two training values, or for equal widths, follows from the column's ends. A
    classifier of your own keeps whatever it keeps. A kernel model that was first stored in format 2
    still holds its training rows, so fit it again before you hand it out.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> decision = ETANAClassifier().fit(X[::2], y[::2]).decide(X[1::2])
    >>> bool((decision.label == y[1::2]).mean() > 0.9), bool(decision.n_features.mean() < 3)
    (True, True)
    """

    model: str | BaseEstimator = "auto"
    bins: int | None = None
    order: str | Iterable[Label] = "auto"
    solver: str = "auto"
    resolution: int | None = None
    n_beliefs: int | None = None

    def _kernel(self, real: Problem) -> functools.partial[Policy]:
        solver = check_solver(real, self.solver, self.resolution, self.n_beliefs)
        return functools.partial(etana.fit, model=real.model, solver=solver)

    @property
    def model_(self) -> str:
        """The belief model in use; "naive_bayes" also if held-out rows chose it under "auto"."""
        if self._own is not None:
            return "own"
        model = self.policy_.plan.model
        return "kernel" if isinstance(model, Cells) and model.bandwidth < np.inf else "naive_bayes"

    def plan_fit(self, data: Data) -> FitPlan[Policy]:
        models.check_model(self.model, data, MODELS)
        names = "order", "bins", "binning", "solver", "resolution", "n_beliefs"
        options = {name: getattr(self, name) for name in names}
        if isinstance(self.model, str):
            plan = self._fit_plan_of(data, model := check_model(self.model, **options))
            if model == "naive_bayes":
                return plan
        else:
            if not hasattr(self.model, "predict_proba"):
                raise ValueError(f"model needs predict_proba, which {self.model!r} lacks.")
            if _is(self.order, "adaptive"):
                raise ValueError(
                    "a model of your own needs one order for all rows, not 'adaptive'."
                )
            # Only the order of the cells is used, which no target changes.
            order = "greedy" if _is(self.order, "auto") else self.order
            ordering = copy.copy(self).set_params(order=order, mean_features=None)
            plan = ordering._fit_plan_of(data, check_model("kernel", **options))
        return dataclasses.replace(plan, fold_losses=_fold_losses)

    def _fit_stream(self, sample: Data, stream: Iterator[Block]) -> None:
        if isinstance(self.model, str):
            return super()._fit_stream(sample, stream)
        return self._accept(self._run(sample), sample)

    def _accept(self, result: Policy, data: Data | None = None) -> None:
        if data is not None and not isinstance(self.model, str):
            self._report(result.status, data)  # before any clone is fitted to a failed order
            with progress_bar(self) as progress:
                result, self._own = fit_clone_beliefs(
                    self.model, data, result, self.mean_features, progress
                )
        super()._accept(result, data)
        self.solver_ = _SOLVERS.get(type(result.rule), "sweep")
        if result.losses is not None:
            names = sorted(("naive_bayes", "kernel"), key=lambda name: name != self.model_)
            self.model_losses_ = dict(zip(names, result.losses.tolist(), strict=False))


_SOLVERS = {GridRule: "grid", PointRule: "points", AdaptiveRule: "adaptive"}


def _is(option: object, name: str) -> bool:
    return isinstance(option, str) and option == name


def _fold_losses(model: PolicyClassifier, data: Data, points: np.ndarray) -> np.ndarray:
    """Return the mean cost of errors and features on some rows, under each cap on the features.

    Under ``mean_features`` the prices have no unit and every cap keeps the bound: errors decide.
    """
    priced, losses = model.mean_features is None, []
    for point in np.unique(caps := np.minimum(points, max(len(model.order_), 1))).tolist():
        policy = model.at_point(point)._on_host()
        decision = policy.decide(data.codes)
        own = policy.plan.misclassification[data.y, decision.label] + priced * decision.cost
        losses.append(np.average(own, weights=data.weights))
    return np.array(losses)[np.unique(caps, return_inverse=True)[1]]


@parameters
class FETANAClassifier(PolicyClassifier):
    """ETANA with linear thresholds on the belief, trained by SPSA, in place of the recursion.

    The model is always naive Bayes, and all rows follow one order. Beside the parameters below, it
    takes those of `ETANAClassifier`, except ``model``, ``solver``, ``resolution`` and
    ``n_beliefs``. It has the same attributes, except ``model_``, ``model_losses_`` and ``solver_``.

    Parameters
    ----------
    training : {"joint", "published"}
        "joint" starts from a sweep over levels of risk and refines all thresholds together.
        "published" trains each class apart. Its result varies widely with ``random_state``. On an
        order of a few features, or in a few hundred iterations, it may never learn to stop.
    n_iterations : int, optional
        Of SPSA: by default 100, or 100000 for the published training.
    tol : float, optional
        Ends the published training of a class at the first gradient smaller than this.
    random_state : int or RandomState, optional
        Seeds the training.

    Examples
    --------
    >>> from sklearn.datasets import load_breast_cancer
    >>> X, y = load_breast_cancer(return_X_y=True)
    >>> FETANAClassifier(random_state=0).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    True
    """

    training: str = "joint"
    n_iterations: int | None = None
    tol: float | None = None
    random_state: Seed = None

    _fewest_steps = 8  # SPSA cannot skip the padding, as the recursion does

    def _kernel(self, real: Problem) -> functools.partial[Policy]:
        seed = check_random_state(self.random_state).randint(np.iinfo(np.int32).max)
        # What jax.random.key(seed) returns, without the programs that it would compile.
        bits = jax.device_put(np.array([0, seed], np.uint32))
        key = jax.random.wrap_key_data(bits, impl="threefry2x32")
        training = check_training(real, key, self.training, self.n_iterations, self.tol)
        training = training.replace(n_stages=np.array(real.n_stages, np.int32))
        return functools.partial(etana.fit_thresholds, key=key, training=training)
