"""The public entry to boosting."""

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
from jaxsel._core.compiling import compiled, is_outermost
from jaxsel._core.driver import Progress, run
from jaxsel._core.meshes import kernel
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike, DTypeLike, Scalar
from jaxsel._data.views import DataLike, GramView, LazyGram, StoredGram, gram_view, sample_of
from jaxsel._data.weighting import Weighting
from jaxsel.boosting.admission import admission_of
from jaxsel.boosting.criteria import CRITERIA
from jaxsel.boosting.learner import Learner, rows_of, with_rows
from jaxsel.boosting.linear import Columns, Linear
from jaxsel.boosting.loop import Boosting
from jaxsel.boosting.narrowing import resized
from jaxsel.boosting.path import Path
from jaxsel.boosting.planning import FIRST_STEPS, ROUTES, longer, plan
from jaxsel.boosting.probabilities import LEAST_PROBABILITY
from jaxsel.boosting.size import Size, first_size, pilot_steps, size_after
from jaxsel.boosting.smoothers import Spline, ThinPlate
from jaxsel.boosting.start import Start, start_of
from jaxsel.boosting.stopping import Options, better, path_of
from jaxsel.boosting.stumps import Stump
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
    Bühlmann and Yu (2006), "Sparse Boosting". `jaxsel.boosting.selection` and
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
    if check_flag("binary", binary):
        y = _less_a_half(y)

    view = gram_view(X, y, weights=weights, fit_intercept=fit_intercept)
    dtype = view.targets.mean.dtype
    always, exclude, max_always = check_always_and_exclude(always, exclude, view.shape[1])
    layout = check_categories(categories, view.shape[1])
    needs_size = criterion is not None or method != "l2"
    sample = sample_of(X, view, weights, weighting, needs_size)
    whole = _frozen(view)
    prepared = learner.prepare(whole, exclude)
    options = Options(
        criterion_name=criterion if criterion in CRITERIA else "bic" if binary else "gmdl",
        stops=criterion is not None,
        binary=bool(binary),
        n_steps=first.value,
        is_open_ended=np.array(n_steps is None),
        searched=None,
        least_probability=np.array(LEAST_PROBABILITY, dtype),
        size=first_size(sample, view),
        rate=check_rate(learning_rate, dtype),
        gamma=None if gamma is None else check_scalar("gamma", gamma, dtype),
        masks_agree=~(always & exclude).any(),
    )
    basis, first_tracker = plan(whole, prepared, first.bound, route)
    gram = None
    needs_rows = binary or not is_outermost()  # for the likelihood, or for a derivative
    if isinstance(basis, Columns) and isinstance(basis.view, StoredGram) and not needs_rows:
        # The Gram matrix is all that the run needs, and without the rows any n shares its programs.
        gram, basis = basis.view.gram, basis.replace(rows=None)

    def boost_for(view: GramView, limit: Bounded, size: Size) -> Path:
        own, tracker = basis, first_tracker
        if limit.bound > first.bound and tracker.capacity < len(basis.eligible):
            own, tracker = plan(whole, prepared, limit.bound, route)
        if gram is not None and isinstance(view, LazyGram):
            view = view.with_gram(gram)
        frozen, paths = _frozen(view), []
        start = _start(frozen, always, max_always)
        admission, searched = None, own.eligible
        if layout is not None:
            admission = admission_of(layout, frozen, own, start, size, options.binary)
            searched = admission.without_levels(searched)
        charged = searched if criterion == "auto" else None
        these = options.replace(n_steps=limit.value, size=size, searched=charged)
        if binary and criterion == "auto":
            these = these.for_rare_classes(with_rows(view).y, rows_of(view).row_weights)
        for sparse in _IS_SPARSE[method]:
            loop = Boosting(
                view=frozen,
                basis=own,
                tracker=tracker,
                start=start,
                criterion=these.criterion(start),
                sparse=sparse,
                admission=admission,
                rate=options.rate,
                steady_steps=first.value,
                full_step=full_step,
                n_steps=limit,
            )
            paths.append(path_of(run(loop, progress=progress), view, own, start, these, sparse))
        return better(*paths) if len(paths) == 2 else paths[0]

    def boost(view: GramView) -> Path:
        limit, size = first, options.size
        weighs_evidence = needs_size or layout is not None
        if weighs_evidence and sample.shares is not None and isinstance(view, LazyGram):
            pilot = first.replace(value=pilot_steps(sample, first.value))
            size = size_after(boost_for(view, pilot, size), sample, view)
        path = boost_for(view, limit, size)
        while n_steps is None and is_outermost() and path.status == Status.STEP_CAP:
            if (more := longer(limit, whole, basis)) is None:
                break
            path = boost_for(view, limit := more, size)
        return path

    if view.targets.is_vector:
        return boost(view)
    rows = rows_of(view, "boosting several targets")

    def boost_target(y: Array) -> Path:
        return boost(
            gram_view(rows.matrix, y, weights=rows.row_weights, fit_intercept=fit_intercept)
        )

    if not is_outermost():
        return lax.map(boost_target, with_rows(view).y.T)
    on_device = isinstance(y, jax.Array) and with_rows(view).y_remainder is None
    targets = with_rows(view).y.T if on_device else as_array(y).T  # not yet rounded
    paths = [boost_target(y) for y in targets]
    if len({len(path.order) for path in paths}) > 1:
        longest = max(paths, key=lambda path: len(path.order))
        lengths = {"n_steps": len(longest.order), "n_terms": len(longest.terms.columns)}
        paths = [resized(path, **lengths, n_always=max_always) for path in paths]
    return _stack(paths)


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


@compiled()
def _stack(paths: list[Path]) -> Path:
    return jax.tree.map(lambda *leaves: jnp.stack(leaves), *paths)
