"""The public entries to FoBa."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.branching import first_status
from jaxsel._core.checks import check_count, check_flag, check_limit, check_option, check_scalar
from jaxsel._core.compiling import compiled
from jaxsel._core.devices import following_arguments
from jaxsel._core.driver import Progress, run
from jaxsel._core.meshes import kernel
from jaxsel._core.numerics import set_padded
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._core.tuning import require_time
from jaxsel._core.types import Array, ArrayLike, PyTree, Scalar
from jaxsel._data.views import DataLike
from jaxsel._data.weighting import Weighting
from jaxsel._models.prices import check_budget
from jaxsel.fitters.binding import fitter_for
from jaxsel.fitters.gram import GramFitter
from jaxsel.fitters.protocol import Fitter
from jaxsel.fitters.search import run_search
from jaxsel.fitters.smooth import SmoothFitter
from jaxsel.fitters.surgeon import SurgeonFitter
from jaxsel.foba.budget import WithinBudget
from jaxsel.foba.elimination import Elimination
from jaxsel.foba.functions import Function, Layout, check_function
from jaxsel.foba.loop import FoBa, largest_model
from jaxsel.foba.path import Path
from jaxsel.foba.pruning import Pruning
from jaxsel.foba.rounds import InRounds, largest_graph
from jaxsel.foba.subsets import Result, SubsetSearch
from jaxsel.linalg.routes import ROUTES
from jaxsel.losses.family import Family
from jaxsel.losses.log_det import LogDet
from jaxsel.losses.named import as_loss
from jaxsel.losses.objective import Loss
from jaxsel.selection.candidates import check_candidates
from jaxsel.selection.criteria import CRITERIA

RULES = ("auto", "gradient", "objective")
STARTS = ("empty", "full")
_MANY_WEIGHTS = 2**22
_EDGES_A_NODE = 2  # that a graph has room for at first
_FIRST_ROOM, _GROWTH = 48, 4  # slots, where no limit on the size is given


class _Options(NamedTuple):
    """The arguments of `fit` and `minimize` that steer the search, not yet checked."""

    max_features: int | Bounded | None
    backward: bool
    tol: Scalar | None
    removal_share: Scalar
    max_steps: int | None
    buffer_size: int | None
    progress: Progress | None


@kernel
def fit(
    X: DataLike,
    y: ArrayLike | None = None,
    *,
    loss: str | Loss = "squared",
    max_features: int | Bounded | None = None,
    start: str = "empty",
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
    offset: ArrayLike | None = None,
    signs: ArrayLike | None = None,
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

    The result is differentiable in X, y, ``weights``, ``offset`` and ``ridge``, with the choices
    held fixed.

    Parameters
    ----------
    X : array of shape (n, p)
        Also a sparse matrix or, for least squares, `jaxsel.linalg.Moments`. For a CRF, see
        `jaxsel.losses.ChainCRF`. A dense X in half precision gives results in float32, and a
        gradient in its own dtype. The columns that a fit uses are copied as float32.
    y : array of shape (n,) or (n, t)
        Least squares centres a NumPy y before rounding it to the dtype of X, so a huge mean blurs
        only the intercept and the predictions. Any other y is rounded as it is.
    loss : str or loss, static
        "squared", "huber", "logistic", "multinomial", "poisson", "gamma", "tweedie", "cox",
        "log_det" or "crf", or an instance of a class of `jaxsel.losses`.
    max_features : int, static, optional
        The most groups in the model, beside those in ``always``. The run looks past this size, as
        the notes say, and returns the last model of at most this size.
    start : {"empty", "full"}, static
        "full" is backward elimination: from all features, remove the one whose loss costs least,
        and take one back whenever that gives a better model than any so far of its size. One run
        goes down to the empty model, whatever ``max_features``. It needs a loss of a linear
        predictor, and memory for a few p x p arrays.
    rule : {"auto", "gradient", "objective"}, static
        "auto" judges adds and removals by the loss after a refit: exactly for least squares, by
        an estimate for another `jaxsel.losses.Family`, and for the log-determinant in rounds
        of many edges, unless they have groups or prices. For any other loss it is "gradient".
        The paper's rules add the feature with the largest gradient, or the one that lowers the loss
        most when it alone is moved, and judge a removal with no refit.
    criterion : {"auto", "ebic", "fdr", None}, static
        What chooses the model. "ebic", the extended BIC, seeks the true features, "fdr" the best
        prediction, and None the least training loss. "auto" is "ebic" if there is no
        ``max_features``, ``tol`` or ``budget``, and else None.
    backward : bool, static
        Whether to undo mistakes. False gives forward selection, or from "full" plain elimination.
    tol : float, optional
        Stop when the best score, of the mean loss on standardised columns, is below this. Under
        "auto" that score is the gradient.
    ridge : float, optional
        Adds ``ridge / 2`` times the squared standardised weights to the mean loss. By default 0
        for least squares and the log-determinant, and 1e-4 for a CRF. For another loss it is about
        1e-4, adapted to the data as `jaxsel.losses.Family` describes.
    groups : array of shape (p,), static, optional
        Labels of columns that come and go together.
    categories : integer array of shape (p,), static, optional
        For an indicator of a level, a label of its category, which must lie within one group; -1
        for any other column. A category's gain is charged for its degrees of freedom.
    costs : float or array of shape (g,), optional
        The price of each group. Forward steps then go by gain per marginal cost; under a criterion,
        among the groups that the evidence supports.
    setups : boolean array of shape (g, s), optional
        Which groups need each set-up. The first to need one pays for it, and the groups behind a
        set-up are also weighed as a bundle.
    setup_costs : array of shape (s,), optional
        The price of each set-up.
    budget : float, optional
        A bound on the bill; without ``costs``, on the number of groups. Then
        ``max_features`` is a second bound, and ``max_steps`` caps the refits. The path holds the
        best subset found of each size, and its moves are the adds that build the chosen one. The
        log-determinant takes no budget.
    fit_intercept : bool, static
        Whether the model has an intercept.
    weights : array of shape (n,), optional
        The weight of each row.
    weighting : {"auto", "counts", "relative"}, static, or array of shape (n,)
        Whether a weight is a number of rows, or a relative factor whose scale is no evidence.
        "auto" takes whole weights for counts, and others, or the exposures of rates, for relative.
        Whole weights that are nearly all large may be either, and a criterion refuses them. An
        array holds the relative factor in each weight; what is left of the weight is a count.
    offset : array of shape (n,) or (n, t), optional
        Added to the linear predictor, as the logarithm of an exposure is under a log link.
    signs : array of shape (p,), optional
        +1 or -1 for a column whose coefficient must have that sign, or be zero; 0 for a free one.
        Least squares is then refitted as other losses are, and needs the rows of X.
    always, exclude : masks of shape (p,), or static indices, optional
        Features that are always in, uncounted, and those that never enter.
    removal_share : float
        The share of a gain that a removal may cost, in [0, 1). From "full" it only matters whether
        it is 0, which undoes nothing.
    max_steps : int, static, optional
        A cap on adds and removals; by default ten for each feature of the largest model.
    buffer_size : int, static, optional
        Without ``max_features``, the largest model that there is room for. By default it is 48, or
        two edges for each node of a graph in rounds if that is more. A run that needs more compiles
        again with four times the room; under ``jit`` or ``vmap`` it reports ``BUFFER_FULL``.
    route : {"auto", "gram", "blocks"}, static
        Whether least squares forms the whole Gram matrix or fetches its columns.
    progress : callable, optional
        See `jaxsel.linalg.run`.

    Returns
    -------
    Path

    Notes
    -----
    **How far a run looks.** A later removal can improve a smaller model, so a run goes on to twice
    ``max_features``, unless ``backward`` is False. Beyond least squares, the rule "auto" may end it
    three past that size, if the last three adds gained no more than the best of as many useless
    columns would. Under a criterion, a run ends at twice the best size or ten past it, whichever is
    later. A graph in rounds ends one round past its answer.

    **From the full model.** A feature comes back at most three times, and one that adds nothing is
    left out of the answer. With ``tol``, the answer is the least model outside which no score
    reaches it. With over half as many columns as rows, some large subset fits by chance. Under the
    extended BIC each feature must then gain 2 in deviance beyond its charge, and only the sizes
    that a forward run would reach are considered. With ``costs``, the least loss per cost leaves
    first; under a criterion, among the features that the evidence supports least. Under a
    ``budget``, only the first trial starts from all features.

    Under least squares and the rule "auto", a step of elimination takes about p (p + t) operations.
    Dependent columns get the shortest weights that fit, so what others can replace leaves first.
    Any other loss or rule refits at each step, and of dependent columns, the one that is weaker
    alone gets no weight.

    **Rounding.** The status ``ROUNDING`` says that the dtype has too few digits to show a feature
    that matters. Least squares does not check this on moments, nor in float64 under ``jit`` or
    ``vmap``. In float32 it cannot notice an effect of under about 2e-6 of y's spread.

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
    check_option("start", start, STARTS)
    check_option("criterion", criterion, ("auto", *CRITERIA, None))
    if criterion == "auto":
        criterion = "ebic" if max_features is None and tol is None and budget is None else None
    loss = as_loss(loss, y)
    if budget is not None and not loss.takes_budget:
        raise ValueError(f"a budget is not available for {loss}; use max_features.")
    if start == "full" and not isinstance(loss, Family):
        raise ValueError(f"start='full' needs a loss of a linear predictor, not {loss}.")
    if budget is not None and np.ndim(budget):
        raise ValueError("budget must be one number; for several, use jax.vmap.")
    fitter = fitter_for(
        loss,
        X,
        y,
        rule="stepwise" if rule == "auto" else rule,
        criterion=criterion,
        ridge=ridge,
        fit_intercept=fit_intercept,
        weights=weights,
        weighting=weighting,
        offset=offset,
        signs=signs,
        groups=groups,
        categories=categories,
        always=always,
        exclude=exclude,
    )
    if any(own is not None for own in (costs, setups, setup_costs, budget)):
        candidates = fitter.candidates.priced(costs, setups, setup_costs, fitter.dtype)
        fitter = fitter.replace(candidates=candidates)
    options = _Options(max_features, backward, tol, removal_share, max_steps, buffer_size, progress)
    candidates, n_nodes = fitter.candidates, None
    are_plain = candidates.groups.are_columns and candidates.price_list is None
    if rule == "auto" and are_plain and isinstance(loss, LogDet):
        n_nodes = math.isqrt(2 * candidates.groups.count) + 1
    if start == "full":
        fitter = _for_elimination(fitter, max_steps)
    elif max_features is not None:
        fitter = _for_many_targets(fitter, max_features)
    path = _select(
        fitter,
        loss,
        options,
        route=route,
        budget=budget,
        n_nodes=n_nodes,
        from_full=start == "full",
    )
    return path.replace(has_offset=offset is not None)


def _for_many_targets(fitter: Fitter, max_features: int | Bounded) -> Fitter:
    """Keep one inverse instead, where the weights of every size would be many, and outweigh it."""
    if not (isinstance(fitter, GramFitter) and fitter.rule == "stepwise"):
        return fitter
    candidates, (t, p) = fitter.candidates, fitter.view.targets.correlation.shape
    size = getattr(max_features, "bound", max_features)
    size = min(check_count("max_features", size), candidates.groups.count)
    n_weights = size * candidates.capacity(size) * t
    return SurgeonFitter.like(fitter) if n_weights > max(4 * p * p, _MANY_WEIGHTS) else fitter


def _for_elimination(fitter: Fitter, max_steps: int | None) -> Fitter:
    """Return the fitter that suits the full model, or refuse an elimination that cannot end."""
    p, n_groups = len(fitter.candidates.always), fitter.candidates.groups.count
    if max_steps is not None and check_count("max_steps", max_steps) < n_groups:
        raise ValueError(
            f"start='full' takes a step for each of the {n_groups} features, so max_steps cannot "
            f"be {max_steps}; set the size with max_features."
        )
    if isinstance(fitter, GramFitter) and fitter.rule == "stepwise":
        return SurgeonFitter.like(fitter)
    per_step = p * p * (p if isinstance(fitter, GramFitter) else p + fitter.n_rows)
    require_time(
        4.0 * n_groups * per_step * fitter.refitted_predictors,
        f"Elimination from {p} columns, with a refit after each step,",
        "use start='empty', or least squares with rule='auto'",
    )
    return fitter


@following_arguments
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
    fixed. ``fun`` may also close over the values of a ``vmap`` or a ``shard_map``. If the function
    is not convex, each refit finds a local minimum.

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
        its array or subtree. Equal labels make one group, also across arrays. Indices may stand for
        a mask only if the parameters are one vector.
    backward, removal_share, max_steps, buffer_size, progress : as in `fit`

    Returns
    -------
    Path
        With ``params`` and ``support`` in the structure of the parameters, ``value`` and
        ``status``. Its moves and models begin where pruning ends; smaller sizes are empty.

    Notes
    -----
    A function that is NaN at its start gives the status ``NON_FINITE``, and one with no reachable
    minimum gives ``NOT_CONVERGED``. Either ends the run at once.

    Each round of pruning refits, evaluates ``fun`` once for every group, and removes the groups
    whose zeroing costs least: a tenth of the excess, and the last 20 one by one. With ``tol``
    alone, a start is first pruned to ``buffer_size``.

    For a network, zero is no place to start. Pass its trained arrays as ``n_params``, and the rest
    of an Equinox or Flax module through ``args``.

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
    path = _minimize(
        objective, start, labels, masks, "gradient" if rule == "auto" else rule, options
    )
    if layout == Layout.of(objective.zeros):
        return path
    return path.replace(params=layout.tree(path.params), support=layout.tree(path.support))


@kernel
def _minimize(
    objective: Function,
    start: Array | None,
    groups: PyTree,
    masks: list[PyTree],
    rule: str,
    options: _Options,
) -> Path:
    candidates = check_candidates(groups, masks[0], masks[1], len(objective.zeros))
    fitter = SmoothFitter(objective=objective, candidates=candidates, rule=rule)
    return _select(fitter, Loss(), options, params=start)


def _select(
    fitter: Fitter,
    loss: Loss,
    options: _Options,
    *,
    route: str = "auto",
    budget: Scalar | None = None,
    params: Array | None = None,
    n_nodes: int | None = None,
    from_full: bool = False,
) -> Path:
    """Check the options of a search, and run it; given the nodes of a graph, in rounds."""
    dtype, n_groups = fitter.dtype, fitter.candidates.groups.count
    max_features, backward, tol, removal_share, max_steps, buffer_size, progress = options
    backward = check_flag("backward", backward)
    removal_share = check_scalar("removal_share", removal_share, dtype)
    if not is_traced(removal_share) and removal_share >= 1:
        raise ValueError(f"removal_share must be below 1, not {removal_share}.")
    limit = None
    if max_features is not None:
        limit = check_limit("max_features", max_features, n_groups, "features")
        rooms = [largest_model(limit.bound, backward)]
        if n_nodes is not None:
            rooms = [largest_graph(limit.bound, n_nodes, backward)]
    elif buffer_size is not None:
        rooms = [check_count("buffer_size", buffer_size, 1)]
    else:
        rooms = [max(_FIRST_ROOM, _EDGES_A_NODE * (n_nodes or 0))]
        while rooms[-1] < n_groups and not is_traced((fitter, budget)):
            rooms.append(_GROWTH * rooms[-1])
    rooms = [n_groups] if from_full else [min(room, n_groups) for room in rooms]

    shared: PyTree = {
        "fitter": fitter,
        "tol": None if tol is None else check_scalar("tol", tol, dtype, positive=True),
        "removal_share": removal_share,
        "backward": backward,
        "max_features": limit,
        "max_steps": None if max_steps is None else check_count("max_steps", max_steps),
    }
    search: SubsetSearch = FoBa(**shared) if n_nodes is None else InRounds(**shared)
    if budget is not None:
        search = WithinBudget(**shared, budget=check_budget(budget, 1, dtype), from_full=from_full)
    elif from_full:
        search = Elimination(**shared)
    elif params is not None:
        assert isinstance(fitter, SmoothFitter)
        pruning = Pruning(
            objective=fitter.objective,
            candidates=fitter.candidates,
            params=jnp.asarray(params),
            tol=search.tol if backward else None,
            rule=fitter.rule,
            size=rooms[0] if limit is None else limit.bound,
            n_slots=rooms[0],
        )
        search = FoBa(**shared, start=run(pruning, progress=progress))
    remedy = "use start='empty'" if from_full else "lower max_features"
    result, search, is_at_floor = run_search(
        search, rooms, route=route, remedy=remedy, progress=progress
    )
    return _path_of(result, search, loss, is_at_floor)


@compiled("is_at_floor")
def _path_of(result: Result, search: SubsetSearch, loss: Loss, is_at_floor: bool) -> Path:
    """Report the best model of every size; derivatives hold the choices fixed."""
    fitter = search.fitter
    best = result.best
    history = result.history
    chosen = search.chosen(result)
    models, values, model, value = fitter.models(best.snapshot, chosen)
    snapshot = jax.tree.map(lambda leaf: leaf[chosen], best.snapshot)
    size, p = jnp.sum(best.slots[chosen] >= 0, dtype=jnp.int32), len(fitter.candidates.always)

    status = result.status
    if is_at_floor:
        stopped_itself = status < Status.STEP_CAP
        if fitter.candidates.criterion is None:
            stopped_itself = (status == Status.NO_GAIN) & (result.size < chosen)
        is_hidden = fitter.hides_a_column(snapshot, stopped_itself)
        status = first_status((is_hidden, Status.ROUNDING), otherwise=status)
    # The search runs on past the chosen model, so its status need not explain that model's size.
    ended_well = status < Status.STEP_CAP
    unbounded = (status == Status.SEPARABLE) | (status == Status.SINGULAR)
    # A singular edge is never added, and a separating feature is.
    went_beyond = result.size + (status == Status.SINGULAR) > size
    is_full = search.max_features is not None and (size == chosen) & (size > 0)
    status = first_status(
        (ended_well & search.by_criterion, Status.CRITERION),
        (ended_well & (size < result.size), Status.SIZE_REACHED),
        (unbounded & went_beyond & is_full, Status.SIZE_REACHED),
        otherwise=status,
    )
    return Path(
        params=loss.arrange(model.dense(p), model.free),
        support=set_padded(jnp.zeros(p, bool), model.columns, True),
        value=value,
        size=size,
        order=search.in_order(best.slots[chosen]),
        status=status,
        n_steps=history.n_steps,
        actions=history.actions,
        moved=history.moved,
        values=history.values * jax.lax.stop_gradient(fitter.unit) ** 2,
        criteria=history.criteria,
        loss=values,
        criterion=best.criterion,
        models=models,
        chosen=chosen,
        family=loss,
    )
