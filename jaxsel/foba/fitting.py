"""The public entries to FoBa."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.branching import first_status
from jaxsel._core.checks import (
    check_count,
    check_flag,
    check_limit,
    check_option,
    check_ridge,
    check_scalar,
)
from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Progress, run
from jaxsel._core.meshes import kernel
from jaxsel._core.numerics import set_padded
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike, DTypeLike, PyTree, Scalar
from jaxsel._data.views import DataLike, gram_view, sample_of
from jaxsel._data.weighting import Weighting
from jaxsel._models.prices import Prices, check_budget, check_prices
from jaxsel.foba.budget import WithinBudget
from jaxsel.foba.buffers import FIRST_BUFFER, GROWTH, largest_model
from jaxsel.foba.functions import Function, Layout, check_function
from jaxsel.foba.least_squares import LeastSquaresFitter
from jaxsel.foba.loop import Fitter, FoBa, Search
from jaxsel.foba.path import Path
from jaxsel.foba.pruning import Pruning
from jaxsel.foba.smooth import SmoothFitter
from jaxsel.linalg.routes import ROUTES
from jaxsel.losses.defaults import bind_with_defaults
from jaxsel.losses.glm import Squared
from jaxsel.losses.linear import LinearObjective
from jaxsel.losses.log_det import LogDet
from jaxsel.losses.named import as_loss
from jaxsel.losses.objective import Loss
from jaxsel.selection.candidates import Candidates, check_candidates
from jaxsel.selection.criteria import CRITERIA
from jaxsel.selection.evidence import Residuals

RULES = ("auto", "gradient", "objective")


class _Options(NamedTuple):
    """The arguments of `fit` and `minimize` that steer the search, not yet checked."""

    max_features: int | Bounded | None
    backward: bool
    tol: Scalar | None
    removal_share: Scalar
    max_steps: int | None
    buffer_size: int | None
    progress: Progress | None
    costs: ArrayLike | None = None
    setups: ArrayLike | None = None
    setup_costs: ArrayLike | None = None
    budget: Scalar | None = None
    start: Array | None = None
    criterion: str | None = None


@kernel
def fit(
    X: DataLike,
    y: ArrayLike | None = None,
    *,
    loss: str | Loss = "squared",
    max_features: int | Bounded | None = None,
    rule: str = "auto",
    criterion: str | None = "auto",
    backward: bool = True,
    tol: Scalar | None = None,
    ridge: Scalar | None = None,
    groups: ArrayLike | None = None,
    categories: ArrayLike | None = None,
    costs: ArrayLike | None = None,
    setups: ArrayLike | None = None,
    setup_costs: ArrayLike | None = None,
    budget: Scalar | None = None,
    fit_intercept: bool = True,
    weights: ArrayLike | None = None,
    weighting: Weighting = "auto",
    always: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    removal_share: Scalar = 0.5,
    max_steps: int | None = None,
    buffer_size: int | None = None,
    route: str = "auto",
    progress: Progress | None = None,
) -> Path:
    """Select features by greedy adds, undoing those that later ones make needless.

    After each add and refit, the feature whose removal raises the loss least is removed, for as
    long as that rise is under ``removal_share`` of the gain that brought the model to its size.
    The run ends at ``max_features`` or ``tol``; given neither, the extended BIC picks the size.
    With a ``budget``, restarts and exchanges seek the subset of least loss that it pays for.

    The result is differentiable in X, y, ``weights`` and ``ridge`` with the choices held fixed.

    Parameters
    ----------
    X : array of shape (n, p)
        Also a sparse matrix or, for least squares, `jaxsel.linalg.Moments`. For a CRF, see
        `jaxsel.losses.ChainCRF`.
    y : array of shape (n,) or (n, t)
    loss : str or loss, static
        "squared", "logistic", "multinomial", "poisson", "log_det", "crf", or an instance of a
        class of `jaxsel.losses`.
    max_features : int, static, optional
        The run goes on to twice this size, and returns the last model of at most this size.
    rule : {"auto", "gradient", "objective"}, static
        "auto" judges adds and removals by the loss after a refit: exactly for least squares, by
        an estimate for another `jaxsel.losses.GLM`, and for any other loss it is "gradient". The
        paper's rules add the feature with the largest gradient, or the one that lowers the loss
        most when it alone is moved, and judge a removal with no refit.
    criterion : {"auto", "ebic", "fdr", None}, static
        What chooses the model: see `jaxsel.selection.criteria`. None is the least training loss.
        "auto" is "ebic" if there is no ``max_features``, ``tol`` or ``budget``, and else None.
    backward : bool, static
        False gives forward selection.
    tol : float, optional
        Stop when the best score, of the mean loss on standardised columns, is below this. Under
        "auto" that score is the gradient.
    ridge : float, optional
        Adds ``ridge / 2`` times the squared standardised weights to the mean loss. By default 0
        for least squares and the log-determinant, and 1e-4 for a CRF. A GLM's default is 1e-4
        adapted to the unit of y, the rarity of events, the tails of the columns and their number
        beside the rows.
    groups : array of shape (p,), static, optional
        Labels of columns that come and go together.
    categories : integer array of shape (p,), static, optional
        For an indicator of a level, a label of its category, which must lie within one group; -1
        for any other column. A category's gain is charged for its degrees of freedom.
    costs : float or array of shape (g,), optional
        The price of each group. Forward steps then go by gain per marginal cost.
    setups : boolean array of shape (g, s), optional
        Which groups need each set-up. The first to need one pays for it.
    setup_costs : array of shape (s,), optional
    budget : float, optional
        A bound on the bill; without ``costs``, on the number of groups. Then
        ``max_features`` is a second bound, and ``max_steps`` caps the refits. The path holds the
        best subset found of each size, and its moves are the adds that build the chosen one.
    fit_intercept : bool, static
    weights : array of shape (n,), optional
    weighting : {"auto", "counts", "relative"}, static, or array of shape (n,)
        Whether a weight is a number of rows, or a relative factor whose scale is no evidence.
        "auto" takes whole weights for counts, and others, or the exposures of rates, for relative.
        Whole weights that are nearly all large may be either, and a criterion refuses them. An
        array holds the relative factor in each weight; what is left of the weight is a count.
    always, exclude : masks of shape (p,), or static indices, optional
        Features that are always in, uncounted, and those that never enter.
    removal_share : float
        In [0, 1).
    max_steps : int, static, optional
        A cap on adds and removals; by default ten for each feature of the largest model.
    buffer_size : int, static, optional
        Without ``max_features``, the largest model that there is room for. By default 48 under a
        transformation, and as large as needed outside one.
    route : {"auto", "gram", "blocks"}, static
        Whether least squares forms the whole Gram matrix or fetches its columns.
    progress : callable, optional
        See `jaxsel.linalg.run`.

    Returns
    -------
    Path

    Examples
    --------
    The third column is the best alone, and is removed once the other two are in.

    >>> import numpy as np
    >>> X = np.array([[1, 0, 2 / 3], [0, 1, 2 / 3], [0, 0, 1 / 3]])
    >>> path = fit(X, np.array([3.0, 2, 0]), max_features=2, fit_intercept=False)
    >>> path.moved[:4].tolist(), path.actions[:4].tolist(), path.support.tolist()
    ([2, 0, 1, 2], [1, 1, 1, -1], [True, True, False])
    """
    check_option("rule", rule, RULES)
    check_option("route", route, ROUTES)
    loss = as_loss(loss, y)
    options = _Options(max_features, backward, tol, removal_share, max_steps, buffer_size, progress)
    options = options._replace(costs=costs, setups=setups, setup_costs=setup_costs, budget=budget)
    check_option("criterion", criterion, ("auto", *CRITERIA, None))
    if criterion == "auto":
        criterion = "ebic" if max_features is None and tol is None and budget is None else None
    options = options._replace(criterion=criterion)
    needs_size = criterion is not None
    weighs_evidence = needs_size or categories is not None
    if budget is not None and isinstance(loss, LogDet):
        raise ValueError("a budget is not available for the log-determinant; use max_features.")
    if type(loss) is not Squared:
        objective, sample, tails = bind_with_defaults(
            loss,
            X,
            y,
            weights,
            weighting=weighting,
            needs_size=needs_size,
            ridge=ridge,
            fit_intercept=fit_intercept,
            rule=rule,
        )
        groups = objective.default_groups() if groups is None else groups
        candidates = check_candidates(groups, always, exclude, objective.shape[0], categories)
        smooth = SmoothFitter(
            objective=objective,
            candidates=candidates,
            rule=rule if isinstance(objective, LinearObjective) else _published(rule),
            weighs_evidence=weighs_evidence,
            sample=sample,
            tails=tails,
        )
        return _select(smooth, loss, objective.dtype, route, options)

    view = gram_view(X, y, weights=weights, fit_intercept=fit_intercept)
    dtype = view.targets.mean.dtype
    candidates = check_candidates(groups, always, exclude, view.shape[1], categories)
    ridge = check_ridge(loss.default_ridge if ridge is None else ridge, dtype)
    sample = sample_of(X, view, weights, weighting, needs_size)
    fitter = LeastSquaresFitter(
        view=view,
        ridge=ridge,
        residuals=Residuals.of(view, sample, weighs_evidence),
        candidates=candidates,
        rule=rule,
        weighs_evidence=weighs_evidence,
    )
    return _select(fitter, loss, dtype, route, options)


def minimize(
    fun: Callable[..., jax.Array],
    n_params: int | PyTree,
    *,
    args: tuple[PyTree, ...] = (),
    max_features: int | None = None,
    tol: Scalar | None = None,
    rule: str = "gradient",
    backward: bool = True,
    groups: PyTree = None,
    always: PyTree = None,
    exclude: PyTree = None,
    removal_share: Scalar = 0.5,
    max_steps: int | None = None,
    buffer_size: int | None = None,
    progress: Progress | None = None,
) -> Path:
    """Minimise a smooth function over parameters of which few are not zero.

    The result is differentiable in ``args``, and in what ``fun`` closes over, with the choices held
    fixed. If the function is not convex, each refit finds a local minimum.

    Parameters
    ----------
    fun : callable, static
        ``fun(params, *args)`` returns a scalar, finite at zero and twice differentiable by JAX.
        Each new function object compiles anew, so pass data through ``args``.
    n_params : int, static, or pytree of arrays
        The length of a vector that starts from zero; or the parameters to start from. A start with
        more than ``max_features`` groups that are not zero is pruned to that size by backward
        steps. With ``tol``, it also loses the groups that would score under that. If room is left,
        the search goes on from there. Half-precision parameters become float32.
    args : tuple of pytrees
        Arrays and numbers are data. All else is static, as are the flags and integers inside a
        module. A vector of ``n_params`` takes the floating dtype of these, but at least float32.
    max_features, tol : as in `fit`
        At least one is needed.
    rule : {"gradient", "objective"}, static
        The gradient rule depends on the units of the parameters; the objective rule does not.
    groups, always, exclude : as in `fit`, or pytrees, optional
        Labels and boolean masks in the structure of the parameters. An entry is broadcast over
        its array or subtree. Equal labels make one group, also across arrays.
    backward, removal_share, max_steps, buffer_size, progress : as in `fit`

    Returns
    -------
    Path
        With ``params`` and ``support`` in the structure of the parameters, ``value`` and
        ``status``. Its moves and models begin where pruning ends; smaller sizes are empty.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> def distance(params, target):
    ...     return jnp.sum((params - target) ** 2)
    >>> best = minimize(distance, 3, args=(jnp.array([0.1, 3.0, -2.0]),), max_features=2)
    >>> best.params.round(3).tolist()
    [0.0, 3.0, -2.0]
    """
    check_option("rule", rule, RULES)
    if max_features is None and tol is None:
        raise ValueError("minimize needs max_features or tol: fun is not a known likelihood.")
    objective, layout, start = check_function(fun, n_params, args)
    labels, *masks = map(layout.vector, ("groups", "always", "exclude"), (groups, always, exclude))
    options = _Options(max_features, backward, tol, removal_share, max_steps, buffer_size, progress)
    path = _minimize(objective, labels, masks, _published(rule), options._replace(start=start))
    if layout == Layout.of(objective.zeros):
        return path
    return path.replace(params=layout.tree(path.params), support=layout.tree(path.support))


@kernel
def _minimize(
    objective: Function, groups: PyTree, masks: list[PyTree], rule: str, options: _Options
) -> Path:
    candidates = check_candidates(groups, masks[0], masks[1], len(objective.zeros))
    fitter = SmoothFitter(objective=objective, candidates=candidates, rule=rule)
    return _select(fitter, Loss(), objective.dtype, "auto", options)


def _published(rule: str) -> str:
    """Return the rule for a loss that has no linear predictor."""
    return "gradient" if rule == "auto" else rule


def _prices(options: _Options, candidates: Candidates, dtype: DTypeLike) -> Prices | None:
    """Return the price list, if there is one, with the set-ups of ``always`` features paid."""
    listed = options.costs, options.setups, options.setup_costs
    if all(own is None for own in (*listed, options.budget)):
        return None
    prices = check_prices(*listed, candidates.groups.count, dtype)
    return _given_always(prices, candidates) if prices.has_setups else prices


@compiled()
def _given_always(prices: Prices, candidates: Candidates) -> Prices:
    return prices.given(candidates.groups.max(candidates.always))


def _select(fitter: Fitter, loss: Loss, dtype: DTypeLike, route: str, options: _Options) -> Path:
    """Run the loop, and go on with more room if the model outgrows a buffer that may grow."""
    n_groups, backward = fitter.candidates.groups.count, check_flag("backward", options.backward)
    tol, buffer_size, cap = options.tol, options.buffer_size, options.max_steps
    removal_share = check_scalar("removal_share", options.removal_share, dtype)
    if not is_traced(removal_share) and removal_share >= 1:
        raise ValueError(f"removal_share must be below 1, not {removal_share}.")
    prices, budget = _prices(options, fitter.candidates, dtype), None
    if options.budget is not None:
        if np.ndim(options.budget):
            raise ValueError("budget must be one number; for several, use jax.vmap.")
        budget = check_budget(options.budget, 1, dtype)
    max_features = None
    if options.max_features is not None:
        max_features = check_limit("max_features", options.max_features, n_groups, "features")
        n_slots = largest_model(max_features.bound, backward)
    elif buffer_size is not None:
        n_slots = check_count("buffer_size", buffer_size, 1)
    else:
        n_slots = FIRST_BUFFER

    tol = None if tol is None else check_scalar("tol", tol, dtype, positive=True)
    start = None
    if options.start is not None:
        assert isinstance(fitter, SmoothFitter)
        n_slots = min(n_slots, n_groups)
        pruning = Pruning(
            objective=fitter.objective,
            candidates=fitter.candidates,
            params=jnp.asarray(options.start),
            tol=tol if backward else None,
            rule=fitter.rule,
            size=n_slots if max_features is None else max_features.bound,
            n_slots=n_slots,
        )
        start = run(pruning, progress=options.progress)

    prepared, earlier, is_open = fitter, None, buffer_size is None and max_features is None
    while True:
        n_slots = min(n_slots, n_groups)
        prepared = prepared.prepared(n_slots, route)
        method = FoBa(
            fitter=prepared,
            tol=tol,
            removal_share=removal_share,
            backward=backward,
            max_features=max_features,
            max_steps=None if cap is None else check_count("max_steps", cap),
            n_slots=n_slots,
            may_grow=is_open and n_slots < n_groups and not is_traced((prepared, prices, budget)),
            earlier=earlier,
            start=start if earlier is None else None,
            prices=prices,
            budgeted=budget is not None,
            criterion=options.criterion,
        )
        if prices is None or budget is None:
            _, search = earlier = run(method, progress=options.progress)
        else:
            within = WithinBudget(foba=method, prices=prices, budget=budget)
            _, search = run(within, progress=options.progress)
        if not method.may_grow or is_traced(search) or int(search.status) != Status.BUFFER_FULL:
            method = method.replace(fitter=fitter, earlier=None)
            return _path_of(fitter.reviewed(search, method), method, loss)
        n_slots *= GROWTH


@compiled()
def _path_of(search: Search, method: FoBa, loss: Loss) -> Path:
    fitter, best, chosen = method.fitter, search.best, method.chosen(search)
    models, values = fitter.models(best.snapshot)
    model = jax.tree.map(lambda leaf: leaf[chosen], models)
    size, p = jnp.sum(best.slots[chosen] >= 0, dtype=jnp.int32), len(fitter.candidates.always)
    # The search runs on past the chosen model, so its status need not explain that model's size.
    ended_well = search.status < Status.STEP_CAP
    unbounded = (search.status == Status.SEPARABLE) | (search.status == Status.SINGULAR)
    # A singular edge is never added, and a separating feature is.
    went_beyond = search.size + (search.status == Status.SINGULAR) > size
    is_full = method.max_features is not None and (size == chosen) & (size > 0)
    status = first_status(
        (ended_well & method.by_criterion, Status.CRITERION),
        (ended_well & (size < search.size), Status.SIZE_REACHED),
        (unbounded & went_beyond & is_full, Status.SIZE_REACHED),
        otherwise=search.status,
    )
    return Path(
        params=loss.arrange(model.dense(p), model.free),
        support=set_padded(jnp.zeros(p, bool), model.columns, True),
        value=values[chosen],
        size=size,
        order=best.slots[chosen],
        status=status,
        n_steps=search.n_steps,
        actions=search.actions,
        moved=search.moved,
        values=search.values * jax.lax.stop_gradient(fitter.unit) ** 2,
        loss=values,
        criterion=best.criterion,
        models=models,
        chosen=chosen,
        family=loss,
    )
