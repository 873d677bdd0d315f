"""The public entry to anytime ordering."""

from typing import cast

from jaxsel._core.checks import check_option, check_ridge
from jaxsel._core.driver import Progress, run
from jaxsel._core.memory import require_memory
from jaxsel._core.meshes import kernel
from jaxsel._core.sizes import Bounded
from jaxsel._core.types import ArrayLike, DTypeLike, Scalar
from jaxsel._data.views import DataLike, GramView, gram_view, sample_of
from jaxsel._data.weighting import Weighting
from jaxsel.anytime import glm, least_squares
from jaxsel.anytime.ordering import Problem, check_problem
from jaxsel.anytime.path import Path
from jaxsel.anytime.room import with_growing_room
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.routes import ROUTES, take_route
from jaxsel.losses.defaults import bind_with_defaults
from jaxsel.losses.glm import GLM, Squared
from jaxsel.losses.linear import LinearObjective
from jaxsel.losses.named import as_loss
from jaxsel.losses.refit import require_room
from jaxsel.selection.candidates import check_candidates
from jaxsel.selection.categories import Categories
from jaxsel.selection.evidence import Residuals

_REMEDY = "set max_steps (or an estimator's budget)"


@kernel
def fit(
    X: DataLike,
    y: ArrayLike | None = None,
    *,
    groups: ArrayLike | Groups | None = None,
    categories: ArrayLike | Categories | None = None,
    costs: ArrayLike | None = None,
    setups: ArrayLike | None = None,
    setup_costs: ArrayLike | None = None,
    rule: str = "fr",
    criterion: str | None = None,
    loss: str | GLM = "squared",
    max_steps: int | Bounded | None = None,
    ridge: Scalar | None = None,
    fit_intercept: bool = True,
    weights: ArrayLike | None = None,
    weighting: Weighting = "auto",
    always: ArrayLike | Bounded | None = None,
    exclude: ArrayLike | None = None,
    cost_exponent: Scalar = 1.0,
    first_cost: Scalar = 0.0,
    route: str = "auto",
    progress: Progress | None = None,
) -> Path:
    """Order groups of columns by gain per unit cost, and fit a model for every prefix.

    The result is differentiable in X, y, ``weights`` and ``ridge`` with the order held fixed.

    Parameters
    ----------
    X : array of shape (n, p)
        Also a sparse matrix or, for least squares, `jaxsel.linalg.Moments`.
    y : array of shape (n,) or (n, t)
        Several targets share one order; ``vmap`` gives each its own.
    groups : array of shape (p,), static, optional
        A label for each column. Groups are numbered in the order of their sorted labels.
    categories : integer array of shape (p,), static, optional
        For an indicator of a level, a label of its category, which must lie within one group; -1
        for any other column. A category's gain is charged for its degrees of freedom.
    costs : float or array of shape (g,), optional
        The price of each group, once its set-ups are paid.
    setups : boolean array of shape (g, s), optional
        Which set-ups each group needs. The first group to need one pays for it, and those of a
        group with a column in ``always`` count as paid. The choice also weighs bundles of groups
        that share set-ups: see `jaxsel.selection.bundles.bundled_costs`.
    setup_costs : array of shape (s,), optional
    rule : {"fr", "auto", "omp", "doubling", "no_whiten", "single"}, static
        A group's gain is the fall in the loss after a refit ("fr"), the gradient's squared
        projection on it ("omp"), or the sum ("no_whiten") or largest ("single") of its squared
        gradients. "doubling" is "fr" among the groups that cost at most what is already spent.
        "auto" is "fr" for least squares, and else refits only a shortlist.
    criterion : {None, "fdr", "ebic"}, static
        With one, prices choose only among the groups that the evidence supports, and the order
        ends at the prefix of least criterion (`jaxsel.selection.criteria`). None orders them all.
    loss : str or `jaxsel.losses.GLM`, static
        "squared", "logistic", "multinomial" or "poisson". Beyond least squares, "fr" and
        "doubling" refit once for each candidate, so "omp" is far cheaper.
    max_steps : int, static, optional
        By default the smaller of n and g. Under a criterion and outside a transformation, the
        path's arrays may be shorter than this. An order that outgrows them starts again in longer
        ones, and so does ``progress``.
    ridge : float, optional
        Adds ``ridge / 2`` times the squared standardised weights to the mean loss. By default 0
        for least squares, and otherwise 1e-4 adapted to the unit of y, the rarity of events,
        the tails of the columns and their number beside the rows.
    fit_intercept : bool, static
    weights : array of shape (n,), optional
    weighting : {"auto", "counts", "relative"}, static, or array of shape (n,)
        What the weights mean as evidence: see `jaxsel.foba.fit`.
    always, exclude : masks of shape (p,), or static indices, optional
        Columns that are in from step 0 for free, and those that never enter.
    cost_exponent : float
        Gains are divided by this power of the cost; 0 is cost-blind.
    first_cost : float
        The most that Doubling's first group may cost; the cheapest always qualifies.
    route : {"auto", "gram", "blocks"}, static
        Whether least squares forms the whole Gram matrix or fetches its columns. "auto" allows
        for a ``vmap`` over targets, unless a ``jit`` of yours comes between the two.
    progress : callable, optional
        See `jaxsel.linalg.run`.

    Returns
    -------
    Path

    References
    ----------
    Hu, Grubb, Bagnell and Hebert (2016), "Efficient Feature Group Sequencing for Anytime Linear
    Prediction". `jaxsel.anytime.scores` has the formulas.

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> y = X @ np.array([3.0, 1.0, 0.0])
    >>> fit(X, y).order.tolist(), fit(X, y, costs=np.array([50.0, 1, 50])).order.tolist()
    ([0, 1, -1], [1, 0, -1])
    """
    check_option("route", route, ROUTES)
    family = as_loss(loss, y)
    if not isinstance(family, GLM):
        raise ValueError(f"anytime ordering needs a loss of a linear predictor, not {family}.")
    if rule == "auto" and type(family) is Squared:
        rule = "fr"  # which costs least squares no refits

    def problem_for(shape: tuple[int, int], dtype: DTypeLike) -> Problem:
        return check_problem(
            check_candidates(groups, always, exclude, shape[1], categories),
            shape[0],
            dtype,
            costs=costs,
            setups=setups,
            setup_costs=setup_costs,
            rule=rule,
            max_steps=max_steps,
            cost_exponent=cost_exponent,
            first_cost=first_cost,
            criterion=criterion,
        )

    if type(family) is not Squared:
        bound, sample, tails = bind_with_defaults(
            family,
            X,
            y,
            weights,
            weighting=weighting,
            needs_size=criterion is not None,
            ridge=ridge,
            fit_intercept=fit_intercept,
            rule=rule,
        )
        objective = cast(LinearObjective, bound)

        def by_refits(problem: Problem) -> Path:
            require_room(objective, problem.capacity, problem.room, _REMEDY)
            method = glm.GLMOrdering(
                objective=objective, problem=problem, sample=sample, tails=tails
            )
            ordering, fits = run(method, progress=progress)
            return glm.path_of(ordering, fits, objective, problem.prices)

        problem = problem_for(objective.rows.shape, objective.dtype)
        return with_growing_room(by_refits, problem, n_predictors=objective.shape[1])

    view = gram_view(X, y, weights=weights, fit_intercept=fit_intercept)
    (n, p), dtype = view.shape, view.targets.mean.dtype
    ridge = family.default_ridge if ridge is None else ridge
    problem, penalty = problem_for(view.shape, dtype), check_ridge(ridge, dtype)
    sample = sample_of(X, view, weights, weighting, needs_size=criterion is not None)
    routed: GramView = view

    def by_cholesky(problem: Problem) -> Path:
        nonlocal routed  # a Gram matrix is formed at most once
        capacity = min(problem.capacity, n, p)
        n_models = (problem.room + 1) * len(view.targets.mean)
        n_elements = capacity * (p * (1.0 + (penalty is not None)) + 3.0 * n_models)
        job = f"A path of {problem.room} steps over {p} columns"
        require_memory(n_elements, dtype, job, _REMEDY)
        routed = take_route(routed, route, capacity)
        method = least_squares.LeastSquaresOrdering(
            view=routed,
            problem=problem,
            ridge=penalty,
            residuals=Residuals.of(view, sample, problem.weighs_evidence),
            capacity=capacity,
        )
        return least_squares.path_of(run(method, progress=progress), method, view)

    return with_growing_room(by_cholesky, problem, n_predictors=1)  # all targets share one factor
