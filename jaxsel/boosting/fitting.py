"""The public entry to boosting."""

from __future__ import annotations

import dataclasses

import jax
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.checks import (
    as_array,
    check_always_and_exclude,
    check_count,
    check_flag,
    check_option,
    check_scalar,
)
from jaxsel._core.driver import Progress
from jaxsel._core.jax_internals import is_outermost
from jaxsel._core.meshes import kernel
from jaxsel._core.sizes import Bounded, SizeClass, padded_rows, power_of_two, round_up
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike, DTypeLike, Scalar
from jaxsel._data.views import DataLike, gram_view, sample_of
from jaxsel._data.weighting import Weighting
from jaxsel._models.boosted import LEAST_PROBABILITY
from jaxsel.boosting.bernoulli import MOST_LOGARITHMS
from jaxsel.boosting.criteria import CRITERIA, Criterion, size_of
from jaxsel.boosting.learner import Learner
from jaxsel.boosting.linear import Linear
from jaxsel.boosting.path import Path
from jaxsel.boosting.runs import Runs
from jaxsel.boosting.smoothers import Spline, ThinPlate
from jaxsel.boosting.stopping import FIRST_STEPS
from jaxsel.boosting.stumps import Stump
from jaxsel.boosting.trackers import ROUTES
from jaxsel.selection.categories import Categories, check_categories

_LEARNERS = {"linear": Linear(), "spline": Spline(), "thin_plate": ThinPlate(), "stump": Stump()}
_IS_SPARSE = {"sparse": (True,), "l2": (False,), "best": (True, False)}


@kernel
def fit(
    X: DataLike,
    y: ArrayLike | None = None,
    *,
    method: str = "sparse",
    learner: str | Learner = "linear",
    n_steps: int | Bounded | None = 1000,
    stop_early: bool = False,
    learning_rate: Scalar = 0.1,
    criterion: str | None = "gmdl",
    gamma: Scalar | None = None,
    full_step: bool = True,
    binary: bool = False,
    categories: ArrayLike | Categories | None = None,
    fit_intercept: bool = True,
    weights: ArrayLike | None = None,
    weighting: Weighting = "auto",
    always: ArrayLike | Bounded | None = None,
    exclude: ArrayLike | None = None,
    route: str = "auto",
    progress: Progress | None = None,
) -> Path:
    """Boost under squared error, and find the step with the least information criterion.

    The result is differentiable in X, y, ``weights``, ``learning_rate`` and ``gamma``, with the
    picks, the best step, the cuts of stumps and the rows that serve as knots held fixed. Through
    splines and thin plates, only first derivatives are exact.

    Parameters
    ----------
    X : array of shape (n, p)
        For the linear learner, also a sparse matrix or `jaxsel.linalg.Moments`.
    y : array of shape (n,) or (n, t)
        Each of several targets gets a run of its own.
    method : {"sparse", "l2", "best"}, static
        L2Boost picks the candidate that lowers the residual most, and SparseL2Boost the one that
        lowers the criterion most. "best" runs both and keeps the smaller criterion.
    learner : {"linear", "spline", "thin_plate", "stump"}, static
        Or a `Spline`, `ThinPlate` or `Stump` with options of its own.
    n_steps : int or None, static
        An integer fixes the length of the run and its learning rate. None takes 1000 steps.
        Outside ``jit``, ``vmap`` and ``grad``, it then goes on to 8000 if the criterion is still
        falling, and likewise to 64,000 unless the problem is too large for that. Past step 1000 the
        learning rate rises in proportion to the steps, up to 1.
    stop_early : bool, static
        Whether a run ends once its criterion has turned. It must then have taken 1.5 times as many
        steps as its best model, and at least ``20 / learning_rate`` more.
    learning_rate : float in (0, 1]
    criterion : {"gmdl", "aicc", "aic", "bic", "fpe", "auto", None}, static
        With None the last step is the best, and candidates are scored by "gmdl" (or "bic" if
        ``binary``). "auto" is that same criterion, plus ``log C(g, m)`` units of deviance for
        choosing m of g candidates; without that, the best of many useless columns gets in. No
        choice depends on the unit of y, unless ``gamma`` is given.
    gamma : float, optional
        "fpe" is ``RSS + gamma df``. By default gamma is twice the model's own variance estimate,
        ``RSS / (n - df)``.
    full_step : bool, static
        Whether sparse selection scores a full step, or the small one that is then taken. A full
        step gives sparser models.
    binary : bool, static
        Whether y holds classes 0 and 1. The fit is then a probability, boosted from 1/2 if there
        is no intercept, and "aic" and "bic" use the Bernoulli likelihood.
    categories : integer array of shape (p,), static, optional
        For a 0/1 indicator of a level, a label of its category; -1 for any other column. No level
        is picked until the residual shows that its category is worth its degrees of freedom. That
        test is the same for every learner, method and criterion. An indicator that is not labelled
        here competes like any other column.
    fit_intercept : bool, static
        Whether to centre y and the columns. The mean counts for no degree of freedom. For the
        paper's form, pass False and add a column of ones to X.
    weights : array of shape (n,), optional
    weighting : {"auto", "counts", "relative"}, static, or array of shape (n,)
        As in `jaxsel.foba.fit`. The sum of counts is the criterion's n. For relative weights, a
        first run measures the effective size from its residuals.
    always, exclude : masks of shape (p,), or static indices, optional
        Columns that are fitted by least squares at step 0, free of charge like the mean, and
        columns that never enter.
    route : {"auto", "gram", "blocks", "rows"}, static
        Whether to form the whole Gram matrix (linear learner only), fetch its rows as candidates
        are first picked, or keep none and read X at every step. The answer is the same.
    progress : callable, optional
        See `jaxsel.linalg.run`.

    Returns
    -------
    Path

    Notes
    -----
    A Bernoulli score needs a candidate's fitted values on every row. So past about 500,000 rows
    times candidates (fewer for splines), sparse selection ranks the candidates by the Gaussian form
    of the criterion, and gives the Bernoulli score only to the best of them, at least 16. Under
    "auto" it always takes 16. The criterion that the path records is exact in every case.

    References
    ----------
    Bühlmann and Yu (2006), "Sparse Boosting". The modules ``jaxsel.boosting.loop`` and
    ``jaxsel.boosting.criteria`` have the formulas.

    Examples
    --------
    >>> import numpy as np
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(100, 8))
    >>> y = 3 * X[:, 2] - 2 * X[:, 5] + 0.5 * rng.normal(size=100)
    >>> np.flatnonzero(fit(X, y).support()).tolist()
    [2, 5]
    """
    check_option("method", method, _IS_SPARSE)
    check_option("criterion", criterion, (*CRITERIA, "auto", None))
    check_option("route", route, ROUTES)
    learner, full_step = check_learner(learner), check_flag("full_step", full_step)
    if isinstance(n_steps, Bounded) or n_steps is None:
        first = n_steps or FIRST_STEPS
    else:
        first = Bounded.exactly(check_count("n_steps", n_steps))
    if gamma is not None and criterion != "fpe":
        raise ValueError(f"gamma belongs to criterion='fpe', not to {criterion!r}.")
    if binary := check_flag("binary", binary):
        y = _less_a_half(y)
    view = gram_view(X, y, weights=weights, fit_intercept=fit_intercept)
    dtype = view.targets.mean.dtype
    always, exclude, max_always = check_always_and_exclude(always, exclude, view.shape[1])
    layout = check_categories(categories, view.shape[1])
    needs_size = criterion is not None or method != "l2"
    sample = sample_of(X, view, weights, weighting, needs_size)
    rate = check_rate(learning_rate, dtype)
    name = criterion if criterion in CRITERIA else "bic" if binary else "gmdl"
    plain_criterion = Criterion(
        name=name,
        is_bernoulli=binary and name in ("aic", "bic"),
        size=size_of(sample.replace(shares=None), view.scaling.total_weight, sample.effective_size),
        gamma=None if gamma is None else check_scalar("gamma", gamma, dtype),
        least_probability=np.array(LEAST_PROBABILITY, dtype),
    )

    runs = Runs(
        sparse=_IS_SPARSE[method],
        first=first,
        is_open_ended=n_steps is None,
        stops_early=check_flag("stop_early", stop_early) and criterion is not None,
        rate=rate,
        criterion=plain_criterion,
        by_criterion=criterion is not None,
        pays_for_search=criterion == "auto",
        full_step=full_step,
        binary=binary,
        categories=layout,
        sample=sample,
        always=Bounded(value=always, bound=max_always),
        exclude=exclude,
        route=route,
        progress=progress,
    )
    if n_steps is None and (coarse := learner.coarse(view.shape[0])) is not None:
        path = runs.of(coarse, view, y, may_grow=False)
        if not is_outermost() or not np.any(np.asarray(path.status) == Status.STEP_CAP):
            return path
    return runs.of(learner, view, y, may_grow=n_steps is None and is_outermost())


def _less_a_half(y: ArrayLike | None) -> Array:
    if y is None:
        raise ValueError("binary=True needs the rows of X and their classes y.")
    labels = y if isinstance(y, jax.Array) else as_array(y)
    if isinstance(labels, np.ndarray):
        for value in labels[(labels != 0) & (labels != 1) & (labels == labels)][:1]:
            raise ValueError(f"y holds {value}, but binary=True needs classes 0 and 1.")
    return (labels if labels.dtype.kind == "f" else labels.astype(np.float32)) - 0.5


def check_learner(learner: str | Learner) -> Learner:
    """Return a learner, given itself or its name."""
    if isinstance(learner, Learner):
        return learner
    check_option("learner", learner, _LEARNERS)
    return _LEARNERS[learner]


def check_rate(learning_rate: Scalar, dtype: DTypeLike) -> jax.Array:
    """Require a learning rate in (0, 1], which may be traced."""
    rate = check_scalar("learning_rate", learning_rate, dtype, positive=True)
    if not is_traced(rate) and rate > 1:
        raise ValueError(f"learning_rate must be at most 1, not {learning_rate}.")
    return rate


def size_class_for(
    sizes: SizeClass, shape: tuple[int, int], learner: Learner, *, bernoulli: bool
) -> SizeClass | None:
    """Return how far a table may be padded for a learner; None for one that is not built in.

    The knots, the cuts and the Bernoulli shortlist are counted from the rows. Wherever more rows
    could change those counts, the rows are rounded by `padded_rows` alone. Splines and stumps pay
    more for padding than lines do, so their size classes are narrower. Thin plates get no added
    columns.
    """
    (n, p), fewest_rows = shape, padded_rows(shape[0])
    if type(learner) is Linear:
        if bernoulli and sizes.is_small:  # every step takes a logarithm for every cell
            return dataclasses.replace(sizes, rows=power_of_two(n, 256), columns=power_of_two(p, 8))
        shortlists = bernoulli and max(sizes.rows, fewest_rows) * sizes.columns > MOST_LOGARITHMS
        return dataclasses.replace(sizes, rows=fewest_rows) if shortlists else sizes
    if type(learner) is Stump:
        points = learner.max_bins
    elif type(learner) is Spline or type(learner) is ThinPlate:
        points = learner.most_knots
    else:
        return None
    counts_rows = bernoulli or n <= points
    return SizeClass(
        rows=fewest_rows if counts_rows else min(round_up(n, 2), sizes.rows),
        columns=p if type(learner) is ThinPlate else min(max(round_up(p, 2), 4), sizes.columns),
        sizes_per_doubling=max(sizes.sizes_per_doubling, 2),
    )
