"""Choosing a point on a path by cross-validation.

A fold is a vector of row weights over X, and the folds share one compiled program. Those whose
encodings can differ, because of curves, gaps, wild values or rare levels, run one by one instead.
For least squares on disjoint folds of a dense table with no more columns than rows, X is read once:
each fold's moments are the pooled moments of the other folds' rows.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Self, cast

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import is_classifier
from sklearn.model_selection import BaseCrossValidator
from sklearn.utils import Tags, get_tags
from sklearn.utils.metadata_routing import MetadataRequest
from sklearn.utils.metaestimators import available_if

from jaxsel._core.batching import map_in_batches
from jaxsel._core.checks import check_option
from jaxsel._core.compiling import compiled
from jaxsel._core.memory import has_memory
from jaxsel._core.notices import each_once, quiet
from jaxsel._core.resident import Resident
from jaxsel._core.sizes import padded_rows, resize
from jaxsel._core.status import Status
from jaxsel._core.threads import one_blas_thread
from jaxsel._core.types import Array, ArrayLike
from jaxsel._data.matrix import as_matrix
from jaxsel._data.moments import block_moments, pool
from jaxsel._data.rows import Rows
from jaxsel.estimators import conventions
from jaxsel.estimators.base import Estimator, parameters
from jaxsel.estimators.device import progress_bar, to_host
from jaxsel.estimators.plan import FitPlan
from jaxsel.linalg import audit
from jaxsel.model_selection.protocol import CostedPredictor, Path, PathEstimator, SkipsPoints
from jaxsel.model_selection.resampling import Kernel, Resampler, require_few_refits
from jaxsel.model_selection.scoring import FoldScorer, Scoring, mean_and_error, read_scorer
from jaxsel.tables.folds import depends_on_rows, weighted_to, with_own_encoding
from jaxsel.tables.training import Data
from jaxsel.tables.types import Label, PathTable, TableLike

Fold = tuple[np.ndarray, np.ndarray]
Scored = tuple[Path, jax.Array]  # paths, with the held-out loss of each of their models

_MOST_POOLED_ELEMENTS = 2**26
_TIE_EPSILONS = 100


def _inner_has(name: str) -> Callable[[PathCV], bool]:
    return lambda self: hasattr(vars(self).get("best_estimator_", self.estimator), name)


def _of_best(name: str) -> property:
    def get(self: PathCV) -> object:
        self._require_fitted()
        return getattr(self.best_estimator_, name)

    return property(get, doc="That of ``best_estimator_``.")


@parameters
class PathCV(Resampler):
    """Pick the budget, the size or the iteration of an estimator by cross-validation.

    One fit on each fold gives the held-out loss at every point of the path. No unit of X, y or the
    costs changes the choice.

    Parameters
    ----------
    estimator : any jaxsel estimator of one table, so not `FoBaCRF`
        The search is over an anytime model's ``budget``, boosting's ``step``, or else
        ``max_features``. The estimator's ``max_steps``, ``budget``, ``max_features`` or ``n_steps``
        bounds it; without one, it goes as far as a fit on all rows looks. A graph is searched one
        edge at a time.
    cv : int, splitter, or iterable of (train, test) indices
        As in scikit-learn. A number of folds is stratified by class, or by event.
    choose : {"min", "one_se"}
        Take the smallest model whose mean loss is the least, to within rounding, or the smallest
        within one standard error of that.
    scoring : a scikit-learn scorer or its name, optional
        Chooses by the highest mean score, in place of the least loss. It is called at every point
        of every fold, on the rows as you gave them. A Cox model takes "concordance". If a scorer
        takes no ``sample_weight``, it is given the rows that have weight, with a warning.
    verbose : bool
        Whether to show a progress bar.

    Attributes
    ----------
    points_ : ndarray of shape (points,)
        The budgets, sizes or iterations on the path of all rows. They start at the empty model, or
        for ETANA at one feature.
    losses_ : ndarray of shape (folds, points)
        Held-out losses: half the mean squared error, the log-loss, or else half the deviance. For
        the Cox and Huber losses, what a held-out row adds to the loss of the training rows, less
        that at the first point. For ETANA, the cost of the errors and the features.
    scores_ : ndarray of shape (folds, points)
        With ``scoring``, the held-out scores. NaN, where one is undefined, is left out of means.
    costs_ : ndarray of shape (points,)
        With ``scoring``, the budgets, or else the mean cost of a held-out row.
    best_index_ : int
        The position of the chosen point in ``points_``.
    best_params_ : dict
        The estimator's parameter that picks a point, with its chosen value.
    best_estimator_ : estimator
        Fitted on all rows, at the chosen point. It predicts and transforms. Call it directly for
        ``next_decision``, or to pass an anytime model a frame of only the paid columns.
    support_, path_, policy_, order_, feature_order_, selected_features_, stop_reason_
        Those of ``best_estimator_``.

    Notes
    -----
    Each fold learns from its own training rows alone its centres and scales, its levels, the means
    that fill gaps, the treatment of wild values in X, and its curves. A level that only its
    held-out rows have is a gap. Three things are settled once, on all rows: which rows have a wild
    target, which spellings are one level, and the weights of ``class_weight="balanced"``.

    A fold is skipped if it has no held-out weight, or if its training targets are all equal or all
    censored. Held-out rows of a class that its training rows lack are left out, since no model on
    the path could have predicted them.

    With scikit-learn's metadata routing on, ``groups``, ``sample_weight`` and ``offset`` are
    requested as the splitter and the estimator request them.

    Examples
    --------
    >>> import numpy as np
    >>> from jaxsel import AnytimeRegressor
    >>> X = np.random.default_rng(0).normal(size=(100, 8))
    >>> PathCV(AnytimeRegressor()).fit(X, X[:, 2] - X[:, 5]).best_params_
    {'budget': 2.0}
    """

    estimator: PathEstimator = dataclasses.field(kw_only=False)
    cv: int | BaseCrossValidator | Iterable[tuple[ArrayLike, ArrayLike]] = 5
    choose: str = "min"
    scoring: Scoring | None = None
    verbose: bool = False

    @each_once()
    def fit(
        self,
        X: TableLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Cross-validate the whole path, and keep the best point of a fit on all rows.

        Parameters
        ----------
        X, y, sample_weight, offset
            As for the estimator. Weights apply to the held-out losses too.
        groups : array of shape (n,), optional
            Groups of *rows*, for a splitter such as ``GroupKFold``.

        Returns
        -------
        self
        """
        check_option("choose", self.choose, ("min", "one_se"))
        data = self._read_training(X, y, sample_weight, offset)
        folds = self._folds(data, groups)
        scorer = None
        if self.scoring is not None:
            by_row = (None if own is None else np.asarray(own) for own in (sample_weight, offset))
            scorer = FoldScorer(read_scorer(self.scoring), X, y, *by_row)
        return self._fit_to(data, lambda new, data: new._search(data, folds, scorer))

    def _unfitted(self) -> PathEstimator:
        inner = super()._unfitted()
        return inner.with_every_point() if isinstance(inner, SkipsPoints) else inner

    def _search(self, data: Data, folds: list[Fold], scorer: FoldScorer | None) -> None:
        inner = self._unfitted()
        plan = inner.plan_fit(data)
        if scorer is not None and not isinstance(inner, CostedPredictor):
            raise TypeError(f"scoring needs a regressor or a classifier, not {inner!r}.")
        are_own = depends_on_rows(data, [train for train, _ in folds])
        paths: Sequence[Path | None] = [None] * len(folds)
        if together := plan.fold_losses is None and not are_own:
            whole, *paths = self._refit_folds(plan, data, folds, keep=scorer is not None)
        if not together or (plan.may_grow and np.any(whole.status == Status.STEP_CAP)):
            paths = [None] * len(folds)
            whole = plan.run(self, data)
            self._review(Status(int(np.max(whole.status))), data)
            self.points_: np.ndarray = plan.points(whole)
        losses, found, gravest = [], [], Status.RUNNING
        for (train, test), path in self._with_progress(folds, paths):
            part = with_own_encoding(data, train) if are_own else weighted_to(data, train)
            test = test[data.weights[test] > 0]
            if plan.fold_losses is None and path is None:
                path, own = self._refit_alone(part, weighted_to(data, test).weights)
                gravest = max(gravest, Status(int(np.max(path.status))))
                losses.append(own)
            if plan.fold_losses is None and scorer is None:
                continue
            with quiet():  # the fit on all rows gives the warnings
                model = cast(CostedPredictor, self._unfitted().fit_read(part, path))
            if plan.fold_losses is not None:
                rows = dataclasses.replace(part, weights=data.weights).take(test)
                losses.append(plan.fold_losses(model, rows, self.points_))
            if scorer is not None:
                found.append(scorer(model, test, self.points_))
        self._review(gravest, data)
        if losses:
            self.losses_ = np.array(losses)
        if scorer is not None:
            self.scores_, costs = np.array(found, float).swapaxes(0, 1)
            self.costs_ = self.points_ if plan.parameter == "budget" else costs.mean(axis=0)
            if np.isnan(self.scores_).all():
                raise ValueError(
                    f"the score {self.scoring!r} is NaN on every fold; use fewer folds."
                )
        self._keep_best(inner, plan, data, whole)
        # Pooled folds have no rows to check, and losses near the rounding floor count as ties.
        is_bound = np.any(whole.status == Status.SIZE_REACHED) or plan.budgeted
        is_free = self.best_index_ < len(self.points_) - 1 or not is_bound
        coef = getattr(inner, "coef_", None) if plan.is_plain_least_squares and is_free else None
        if coef is not None and audit.hides_a_feature(coef, data):
            self._review(Status.ROUNDING, data)

    def _with_progress(
        self, folds: list[Fold], paths: Sequence[Path | None]
    ) -> Iterator[tuple[Fold, Path | None]]:
        """Yield each fold that has work left, with its path if that has been fitted."""
        if not paths:
            return
        with progress_bar(self) as progress:
            for number, pair in enumerate(zip(folds, paths, strict=True), 1):
                yield pair
                if progress is not None:
                    progress(number, len(folds))

    def _refit_alone(self, part: Data, held_out: np.ndarray) -> tuple[Path, np.ndarray]:
        """Return the path of a fold that has its own columns, and its held-out losses."""
        plan = self._unfitted().plan_fit(part)
        rows = plan.rows(part)
        with one_blas_thread():
            path = plan.kernel(rows.X, rows.y, weights=rows.weights, **rows.offsets, progress=None)
        points = np.resize(self.points_, padded_rows(len(self.points_)))
        held_out = resize(held_out, len(rows.weights))
        losses = _losses_at(
            path, rows.replace(X=as_matrix(rows.X)), held_out, points, _scorer(plan)
        )
        return plan.trim(to_host(path)), np.asarray(losses)[: len(self.points_)]

    def _folds(self, data: Data, groups: ArrayLike | None) -> list[Fold]:
        rows, folds = np.arange(len(data.weights)), []
        X = data.stored.values if isinstance(data.stored, Resident) else data.stored
        is_stratified = is_classifier(self.estimator) or data.table.is_survival
        y = data.strata if is_stratified else data.y
        splits = conventions.splits_of(self.cv, X, y, groups, classifier=is_stratified)
        for number, split in enumerate(splits):
            require_few_refits(number + 1, len(rows), "cv")
            train, test = (rows[np.asarray(part)] if len(part) else rows[:0] for part in split)
            if not data.weights[train].any():
                raise ValueError(f"fold {number} has no training row of positive weight.")
            if data.weights[test].any():
                folds.append((train, test))
        if not folds:
            raise ValueError("cv gave no fold with held-out rows; a generator is read only once.")
        return _informative(folds, data) or folds

    def _refit_folds(
        self, plan: FitPlan[Path], data: Data, folds: list[Fold], *, keep: bool
    ) -> list[Path]:
        """Set the points and the losses; return the path of all rows and, if kept, each fold's."""
        pooled = plan.takes_moments and _can_pool(data, folds)
        refit = self._from_moments if pooled else self._from_weights
        kept: list[Path] = []
        losses = []
        for paths, step_losses in refit(plan, data, folds):
            for number in range(len(step_losses) if keep else int(not kept)):
                kept.append(plan.trim(to_host(jax.tree.map(operator.itemgetter(number), paths))))
            self.points_ = plan.points(kept[0])
            points = np.resize(self.points_, padded_rows(len(self.points_)))
            losses.append(np.asarray(_at_points(paths, step_losses, points)))
        self.losses_ = np.concatenate(losses)[1:, : len(self.points_)]
        return kept

    def _from_weights(self, plan: FitPlan[Path], data: Data, folds: list[Fold]) -> Iterator[Scored]:
        def weights_of(fold: Fold) -> list[np.ndarray]:
            return [np.bincount(rows, minlength=len(data.weights)) * data.weights for rows in fold]

        rows = np.arange(len(data.weights))
        return self._resample(plan, data, [(rows, rows), *folds], weights_of, _scorer(plan))

    def _from_moments(self, plan: FitPlan[Path], data: Data, folds: list[Fold]) -> Iterator[Scored]:
        sizes = np.array([len(test) for _, test in folds])
        length, width = padded_rows(sizes.max()), None if plan.sizes is None else plan.sizes.columns
        if plan.sizes is not None and plan.sizes.is_small:
            length = max(length, padded_rows(plan.sizes.rows // len(folds) + 1))
        rows = np.array([np.resize(test, length) for _, test in folds])
        weights = data.weights[rows] * (np.arange(rows.shape[1])[None] < sizes[:, None])
        X, y = data.table.matrix(data.stored)[rows], np.asarray(data.y)[rows]
        X = Rows(X=X, y=None, weights=weights).resize(len(rows), width).X
        with progress_bar(self) as progress:
            paths, losses = jax.device_get(_refit_pooled(Kernel.of(plan.kernel), X, y, weights))
            if progress is not None:
                progress(len(losses), len(losses))
        self._review(Status(paths.status.max()), data)
        yield paths, losses

    def _keep_best(
        self, inner: PathEstimator, plan: FitPlan[Path], data: Data, whole: Path
    ) -> None:
        mean, error = self._mean_and_error()
        if "scores_" in vars(self):
            mean, error = mean_and_error(-self.scores_)
        least = int(np.nanargmin(mean))
        # Rounding is measured against what the path gains: a unit may add any constant to a loss.
        gain = np.nan_to_num(mean[0] - mean[least], posinf=0)
        slack = np.finfo(mean.dtype).eps * (_TIE_EPSILONS * gain + 4 * abs(mean[least]))
        slack += error[least] if self.choose == "one_se" else 0
        self.best_index_ = int(np.argmax(mean <= mean[least] + slack))
        self.best_params_ = {plan.parameter: self.points_[self.best_index_].item()}

        chosen = inner.set_params(**self.best_params_).plan_fit(data)
        same_run = Kernel.of(chosen.kernel).runs_like(Kernel.of(plan.kernel))
        inner.fit_read(data, whole if same_run else None)
        self.best_estimator_ = cast(Estimator, inner)
        self.support_, self._budgeted = self.best_estimator_.support_, plan.budgeted
        self.stop_reason_ = self.best_estimator_.stop_reason_

    def _mean_and_error(self) -> tuple[np.ndarray, np.ndarray]:
        # A held-out loss can overflow, as a Poisson model's may; such a point is never chosen.
        return mean_and_error(np.nan_to_num(self.losses_, nan=np.inf, posinf=np.inf))

    path_, policy_, order_ = map(_of_best, ("path_", "policy_", "order_"))
    feature_order_, selected_features_ = map(_of_best, ("feature_order_", "selected_features_"))
    event_times_ = _of_best("event_times_")

    def _best_for(self, X: TableLike, offset: ArrayLike | None) -> Estimator:
        # Which gaps are allowed must not depend on the point that happened to be chosen.
        self._read_checked(X)
        best, offset = self.best_estimator_, self._offset if offset is None else offset
        return best if offset is None else best._with_offset(offset)

    @property
    def _has_offset(self) -> bool:
        return self.best_estimator_._has_offset

    def path_table(self) -> dict[str, np.ndarray]:
        """Return each ``point`` with its mean held-out ``loss`` and ``standard_error``.

        With ``scoring``, it also holds the frontier: ``cost``, ``score``, ``score_standard_error``.
        The ``criterion`` is the loss, or minus the score, and one point is ``chosen``.
        """
        self._require_fitted()
        mean, error = self._mean_and_error()
        steps = np.arange(len(mean))
        table = {"step": steps, "point": self.points_, "loss": mean, "standard_error": error}
        table |= {"criterion": mean, "chosen": steps == self.best_index_}
        if "scores_" in vars(self):
            mean, error = mean_and_error(self.scores_)
            table |= {"cost": self.costs_, "score": mean, "score_standard_error": error}
            table["criterion"] = -mean
        return table

    def predict(self, X: TableLike, *, offset: ArrayLike | None = None) -> np.ndarray:
        """Predict at the chosen point."""
        return self._best_for(X, offset).predict(X)

    @available_if(_inner_has("predict_proba"))
    def predict_proba(self, X: TableLike, *, offset: ArrayLike | None = None) -> np.ndarray:
        """Return class probabilities at the chosen point."""
        return self._best_for(X, offset).predict_proba(X)

    @available_if(_inner_has("decision_function"))
    def decision_function(self, X: TableLike, *, offset: ArrayLike | None = None) -> np.ndarray:
        """Return class scores at the chosen point."""
        return self._best_for(X, offset).decision_function(X)

    @available_if(_inner_has("predict_survival_function"))
    def predict_survival_function(
        self, X: TableLike, times: ArrayLike | None = None, *, offset: ArrayLike | None = None
    ) -> np.ndarray:
        """Return a Cox model's survival curves at the chosen point."""
        return self._best_for(X, offset).predict_survival_function(X, times)

    @available_if(_inner_has("coefficient_table"))
    def coefficient_table(self, *, reference: Mapping[Label, Label] | None = None) -> PathTable:
        """Return the coefficients at the chosen point, as the estimator does."""
        self._require_fitted()
        return self.best_estimator_.coefficient_table(reference=reference)

    def score(
        self,
        X: TableLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
    ) -> float:
        """Return the score at the chosen point: that of ``scoring``, or else the estimator's."""
        if self.scoring is None or "scores_" not in vars(self):
            return self._best_for(X, offset).score(X, y, sample_weight)
        return read_scorer(self.scoring)(self._best_for(X, None), X, y, sample_weight, offset)

    def get_metadata_routing(self) -> MetadataRequest:
        """Return scikit-learn's requests: what is not set here, the estimator and ``cv`` decide."""
        request = super().get_metadata_routing()
        for method in ("score", "predict", "predict_proba", "decision_function"):
            conventions.adopt_request(request, method, self.estimator, method)
        conventions.adopt_request(request, "fit", self.cv, "split")
        return request

    def __sklearn_tags__(self) -> Tags:
        tags, inner = super().__sklearn_tags__(), get_tags(self.estimator)
        return dataclasses.replace(
            tags,
            estimator_type=inner.estimator_type,
            classifier_tags=inner.classifier_tags,
            regressor_tags=inner.regressor_tags,
        )


def _informative(folds: list[Fold], data: Data) -> list[Fold]:
    """Leave out what a fold's training rows could not have taught, which favours no size.

    That is a class which they lack, or everything if their targets are all equal or censored. The
    loss there is as large as the solver happens to leave it, and would swamp the other folds.
    """
    if data.y is None:
        return folds
    kept = []
    for train, test in folds:
        taught = data.y[train[data.weights[train] > 0]]
        if data.table.n_classes:
            test = test[np.isin(data.y[test], taught)]
        has_events = not data.table.is_survival or taught[:, 0].any()
        if np.any(taught != taught[:1]) and has_events and data.weights[test].any():
            kept.append((train, test))
    return kept


def _can_pool(data: Data, folds: list[Fold]) -> bool:
    """Tell whether the folds cut dense rows into blocks whose moments are cheap and suffice."""
    n, p = len(data.weights), len(data.table.source)
    cheap = p <= n and len(folds) * p * p <= _MOST_POOLED_ELEMENTS and len(folds) <= 32
    cheap &= has_memory((len(folds) + 8.0) * p * p + n * p, data.table.dtype)
    if not (cheap and data.sizes is not None and data.factors is None):
        return False
    tests = [test for _, test in folds]
    parts = [*map(np.concatenate, folds), np.concatenate(tests)]
    once_each = all(np.all(np.bincount(rows, minlength=n) == 1) for rows in parts)
    return once_each and max(map(len, tests)) * len(folds) <= 2 * n


def _scorer(plan: FitPlan[Path]) -> Callable[[Path, Rows, jax.Array], Scored]:
    return _with_added_losses if plan.ties_rows else _with_losses


def _with_losses(path: Path, rows: Rows, held_out: jax.Array) -> Scored:
    return path, path.mean_losses(rows.X, rows.y, held_out, **rows.offsets)


def _with_added_losses(path: Path, rows: Rows, held_out: jax.Array) -> Scored:
    """Judge held-out rows by what they add to the loss of the training rows.

    Where rows depend on one another, a few on their own say little, and one says nothing (Verweij
    and van Houwelingen, 1993). What no model changes, such as an outlier's loss, is taken off.
    """

    def total(weights: jax.Array) -> jax.Array:
        return weights.sum() * _with_losses(path, rows, weights)[1]

    before, after = jax.lax.map(total, jnp.stack([rows.weights, rows.weights + held_out]))
    added = (after - before) / held_out.sum()
    return path, added - added[0]


@compiled()
def _refit_pooled(kernel: Kernel, X: jax.Array, y: jax.Array, weights: jax.Array) -> Scored:
    """Fit all blocks of rows together, then without each in turn."""
    parts, blocks = block_moments(X, y, weights), jnp.arange(len(X))

    def refit(out: jax.Array) -> Scored:
        path = kernel(Rows(X=pool(parts, blocks != out), y=None, weights=None))
        return _with_losses(path, Rows(X=X[out], y=y[out], weights=None), weights[out])

    return map_in_batches(refit, jnp.arange(-1, len(X)), item_size=4 * X.shape[2] ** 2)


@compiled("score")
def _losses_at(
    path: Path, rows: Rows, held_out: Array, points: Array, score: Callable[..., Scored]
) -> jax.Array:
    return score(path, rows, jnp.asarray(held_out))[1][path.step_at(points)]


@compiled()
def _at_points(paths: Path, losses: jax.Array, points: Array) -> jax.Array:
    return jax.vmap(lambda path, own: own[path.step_at(points)])(paths, losses)
