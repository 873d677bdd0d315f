"""The public entry to boosting."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.arrays import is_traced
from jaxsel._core.checks import (
    as_array,
    check_always_and_exclude,
    check_count,
    check_flag,
    check_option,
    check_scalar,
)
from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Progress, run
from jaxsel._core.jax_internals import is_outermost
from jaxsel._core.meshes import kernel
from jaxsel._core.numerics import safe_divide
from jaxsel._core.sizes import Bounded, SizeClass, padded_rows, power_of_two, round_up
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike, DTypeLike, Scalar
from jaxsel._data.views import DataLike, GramView, LazyGram, StoredGram, gram_view, sample_of
from jaxsel._data.weighting import Sample, Weighting
from jaxsel._models.boosted import LEAST_PROBABILITY
from jaxsel.boosting.bernoulli import MOST_LOGARITHMS, for_rare_classes
from jaxsel.boosting.criteria import CRITERIA, Criterion, Size, is_uniform, size_of
from jaxsel.boosting.learner import Learner, rows_of, weights_of, with_rows
from jaxsel.boosting.linear import Columns, Linear, Start, start_of
from jaxsel.boosting.loop import Boosting
from jaxsel.boosting.path import Path, predict, stacked
from jaxsel.boosting.search import admission_of
from jaxsel.boosting.smoothers import Spline, ThinPlate
from jaxsel.boosting.stopping import FIRST_STEPS, Stopping, better, longer, path_of
from jaxsel.boosting.stumps import Stump
from jaxsel.boosting.trackers import ROUTES, choose_tracker
from jaxsel.selection.categories import Categories, check_categories
from jaxsel.selection.evidence import effective_size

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
    picks, the best step, the cuts of stumps and the rows that serve as knots held fixed.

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
        None takes 1000 steps, and outside a transformation starts again with eight times as many
        for as long as the criterion is still falling, up to 64,000. Past step 1000 the learning
        rate then rises in proportion to the steps, up to 1.
    learning_rate : float in (0, 1]
    criterion : {"gmdl", "aicc", "aic", "bic", "fpe", "auto", None}, static
        With None the last step is the best, and candidates are scored by "gmdl" (or "bic" if
        ``binary``). "auto" is that same criterion, with a charge for the choice of the terms.
    gamma : float, optional
        "fpe" is ``RSS + gamma df``. By default gamma is twice the model's own variance estimate,
        ``RSS / (n - df)``.
    full_step : bool, static
        Whether sparse selection scores a full step, or the small one that is then taken.
    binary : bool, static
        Whether y holds classes 0 and 1. The fit is then a probability, boosted from 1/2 if there
        is no intercept, and "aic" and "bic" use the Bernoulli likelihood.
    categories : integer array of shape (p,), static, optional
        For a 0/1 indicator of a level, a label of its category; -1 for any other column. No level
        is picked until the residual shows that its category is worth its degrees of freedom.
    fit_intercept : bool, static
        Whether to centre y and the columns. The mean counts for no degree of freedom.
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

    References
    ----------
    Bühlmann and Yu (2006), "Sparse Boosting". `jaxsel.boosting.loop` and
    `jaxsel.boosting.criteria` have the formulas.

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

    # All targets, and all runs of one target, share the candidates and their Gram matrix.
    shared_view = _frozen(view)
    prepared = learner.prepare(shared_view, exclude)
    first_basis, first_tracker = choose_tracker(shared_view, prepared, first.bound, route)
    gram, needs_rows = None, binary or not is_outermost()  # for the likelihood, or a derivative
    if (
        isinstance(first_basis, Columns)
        and isinstance(first_basis.view, StoredGram)
        and not needs_rows
    ):
        # The Gram matrix is all that the run needs, and without the rows any n shares its programs.
        gram, first_basis = first_basis.view.gram, first_basis.replace(rows=None)

    def run_once(view: GramView, limit: Bounded, size: Size) -> Path:
        """Boost one target for a number of steps, by each of the methods."""
        basis, tracker = first_basis, first_tracker
        if limit.bound > first.bound and tracker.capacity < len(basis.eligible):
            basis, tracker = choose_tracker(shared_view, prepared, limit.bound, route)
        if gram is not None and isinstance(view, LazyGram):
            view = view.with_gram(gram)
        frozen = _frozen(view)
        start, admission, searched = _start(frozen, always, max_always), None, basis.eligible
        if layout is not None:
            admission = admission_of(layout, frozen, basis, start, size, binary)
            searched = admission.without_levels(searched)
        rule = plain_criterion.replace(size=size)
        if criterion == "auto":
            if binary:
                rule = for_rare_classes(rule, with_rows(view).y, rows_of(view).row_weights)
            rule = rule.replace(searched=searched)
        stopping = Stopping(
            by_criterion=criterion is not None,
            binary=binary,
            n_steps=limit.value,
            is_open_ended=np.array(n_steps is None),
            weights_status=sample.status,
            masks_agree=~(always & exclude).any(),
        )
        paths = []
        for sparse in _IS_SPARSE[method]:
            loop = Boosting(
                view=frozen,
                basis=basis,
                tracker=tracker,
                start=start,
                criterion=rule,
                sparse=sparse,
                full_step=full_step,
                admission=admission,
                rate=rate,
                steady_steps=first.value,
                n_steps=limit,
            )
            history = run(loop, progress=progress)
            paths.append(path_of(history, view, basis, start, rate, rule, stopping, sparse))
        return better(*paths) if len(paths) == 2 else paths[0]

    def boost(view: GramView) -> Path:
        """Measure the effective size if the weights are relative, and run until a run is done."""
        limit, size = first, plain_criterion.size
        weighs_evidence = needs_size or layout is not None
        if weighs_evidence and sample.shares is not None and isinstance(view, LazyGram):
            pilot = run_once(view, first.replace(value=_pilot_steps(sample, first.value)), size)
            size = _size_after(pilot, sample, view)
        path = run_once(view, limit, size)
        while n_steps is None and is_outermost() and path.status == Status.STEP_CAP:
            if (more := longer(limit, first_basis, view.shape[0])) is None:
                break
            path = run_once(view, limit := more, size)
        return path

    return boost(view) if view.targets.is_vector else _each_target(boost, view, y)


def _each_target(boost: Callable[[GramView], Path], view: GramView, y: ArrayLike | None) -> Path:
    """Boost each column of y on its own, and stack the paths."""
    view = with_rows(view, "boosting several targets")
    rows, centre = view.rows, view.scaling.fit_intercept

    def boost_target(y: Array) -> Path:
        return boost(gram_view(rows.matrix, y, weights=rows.row_weights, fit_intercept=centre))

    if not is_outermost():
        return lax.map(boost_target, view.y.T)
    on_device = isinstance(y, jax.Array) and view.y_remainder is None
    targets = view.y.T if on_device else as_array(y).T  # not yet rounded to the dtype of X
    return stacked([boost_target(y) for y in targets])


@compiled()
def _pilot_steps(sample: Sample, most: Array) -> jax.Array:
    """Return the length of the run that `_size_after` reads; 0 where it could tell nothing."""
    return jnp.where(is_uniform(sample), 0, jnp.minimum(most, FIRST_STEPS.value))


@compiled()
def _size_after(pilot: Path, sample: Sample, view: LazyGram) -> Size:
    """Return the effective size that a first fit's residuals show.

    Weights that are precisions give the heavy rows small residuals, and so count for all their
    rows. Survey or class weights do not.
    """
    assert sample.shares is not None
    weights = weights_of(view)
    shares = sample.shares * safe_divide(weights, lax.stop_gradient(weights))
    moving = sample.replace(shares=shares, effective_size=safe_divide(1, weights @ shares))
    residual = view.y + 0.5 * pilot.binary - predict(pilot, view.rows.matrix)
    squares = jnp.square(safe_divide(residual, view.targets.scale))
    size = effective_size(moving, weights, squares, pilot.df[pilot.best_step])
    size = jnp.where(is_uniform(sample), sample.effective_size, jnp.minimum(size, sample.n))
    return size_of(sample, view.scaling.total_weight, size)


def _frozen(view: GramView) -> GramView:
    return lax.stop_gradient(view) if is_traced(view) else view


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


@compiled("max_always")
def _start(view: GramView, always: jax.Array, max_always: int) -> Start:
    return start_of(view, jnp.flatnonzero(always, size=max_always, fill_value=-1).astype(jnp.int32))


def size_class_for(
    sizes: SizeClass, shape: tuple[int, int], learner: Learner, *, bernoulli: bool
) -> SizeClass | None:
    """Return how far a table may be padded for a learner; None for one that is not built in.

    The knots, the cuts and the Bernoulli shortlist are counted from the rows. Wherever more rows
    could change those counts, the rows are rounded by `padded_rows` alone.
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
