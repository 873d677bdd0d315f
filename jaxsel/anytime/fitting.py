"""The public entry to anytime ordering."""

from __future__ import annotations

from jaxsel._core.branching import first_status
from jaxsel._core.checks import check_limit, check_option, check_scalar
from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Progress
from jaxsel._core.jax_internals import is_outermost
from jaxsel._core.meshes import kernel
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._core.types import ArrayLike, Scalar
from jaxsel._data.views import DataLike
from jaxsel._data.weighting import Weighting
from jaxsel.anytime.loop import Anytime, Result, stopped_itself
from jaxsel.anytime.path import Path
from jaxsel.fitters.binding import Smoothing, fitter_for
from jaxsel.fitters.protocol import Fitter
from jaxsel.fitters.search import run_search
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.routes import ROUTES
from jaxsel.losses.family import Family
from jaxsel.losses.named import as_loss
from jaxsel.selection.categories import Categories

RULES = ("auto", "fr", "omp", "doubling", "no_whiten", "single")
_FIRST_ROOM = 64  # steps
# Steps that bring this few parameters each are cheap, and a search looks up to 100 of them ahead.
_FEW_PARAMETERS, _FIRST_ROOM_FOR_FEW = 2, 256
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
    loss: str | Family = "squared",
    max_steps: int | Bounded | None = None,
    ridge: Scalar | Smoothing | None = None,
    fit_intercept: bool = True,
    weights: ArrayLike | None = None,
    weighting: Weighting = "auto",
    offset: ArrayLike | None = None,
    signs: ArrayLike | None = None,
    always: ArrayLike | Bounded | None = None,
    exclude: ArrayLike | None = None,
    cost_exponent: Scalar = 1.0,
    first_cost: Scalar = 0.0,
    route: str = "auto",
    progress: Progress | None = None,
) -> Path:
    """Order groups of columns by gain per unit cost, and fit a model for every prefix.

    The result is differentiable in X, y, ``weights``, ``offset`` and ``ridge``, with the order held
    fixed.

    Parameters
    ----------
    X : array of shape (n, p)
        Also a sparse matrix or, for least squares, `jaxsel.linalg.Moments`. For half precision and
        a y with a huge mean, see `jaxsel.foba.fit`.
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
        behind the same unpaid set-ups, by their joint gain over their joint cost. If a bundle wins,
        its best group is bought.
    setup_costs : array of shape (s,), optional
        The price of each set-up.
    rule : {"fr", "auto", "omp", "doubling", "no_whiten", "single"}, static
        A group's gain is the fall in the loss after a refit ("fr"), the gradient's squared
        projection on it ("omp"), or the sum ("no_whiten") or largest ("single") of its squared
        gradients. "doubling" is "fr" among the groups that would add to the bill at most what is
        already spent; if there is none, it takes the cheapest. "auto" is "fr" for least squares.
        For another loss it estimates every gain, and refits at most eight candidates in a step. A
        group that adds nothing is never bought.
    criterion : {None, "fdr", "ebic"}, static
        With one, prices choose only among the groups that the evidence supports, and the order
        ends at the prefix of least criterion. "fdr" seeks the best prediction, and "ebic" the true
        features. None orders every group that lowers the training loss.
    loss : str or `jaxsel.losses.Family`, static
        "squared", "huber", "logistic", "multinomial", "poisson", "gamma", "tweedie" or "cox", or an
        instance of a loss. Beyond least squares, "fr" and "doubling" refit once for each candidate,
        so "auto" and "omp" are far cheaper.
    max_steps : int, static, optional
        The most groups in the order; by default the smaller of n and g. Under a criterion and
        outside a transformation such as ``jit``, the path's arrays may be shorter than this.
    ridge : float, optional
        Adds ``ridge / 2`` times the squared standardised weights to the mean loss. By default 0
        for least squares. For another loss it is about 1e-4, adapted to the data as
        `jaxsel.losses.Family` describes.
    fit_intercept : bool, static
        Whether the models have an intercept.
    weights : array of shape (n,), optional
        The weight of each row.
    weighting : {"auto", "counts", "relative"}, static, or array of shape (n,)
        What the weights mean as evidence: see `jaxsel.foba.fit`.
    offset : array of shape (n,) or (n, t), optional
        Added to the linear predictor, as the logarithm of an exposure is under a log link.
    signs : array of shape (p,), optional
        +1 or -1 for a column whose coefficient must have that sign, or be zero; 0 for a free one.
        Least squares is then refitted as other losses are, and needs the rows of X.
    always, exclude : masks of shape (p,), or static indices, optional
        Columns that are in from step 0 for free, and those that never enter.
    cost_exponent : float
        Gains are divided by this power of the cost; 0 is cost-blind.
    first_cost : float
        The most that the first group may cost under "doubling"; the cheapest always qualifies.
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
    Prediction".

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> y = X @ np.array([3.0, 1.0, 0.0])
    >>> fit(X, y).order.tolist(), fit(X, y, costs=np.array([50.0, 1, 50])).order.tolist()
    ([0, 1, -1], [1, 0, -1])
    """
    check_option("rule", rule, RULES)
    check_option("route", route, ROUTES)
    family = as_loss(loss, y)
    if not isinstance(family, Family):
        raise ValueError(f"anytime ordering needs a loss of a linear predictor, not {family}.")
    fitter = fitter_for(
        family,
        X,
        y,
        rule={"auto": "shortlist", "doubling": "fr"}.get(rule, rule),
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
    candidates = fitter.candidates.priced(costs, setups, setup_costs, fitter.dtype)
    n_groups = candidates.groups.count
    max_steps = min(fitter.n_rows, n_groups) if max_steps is None else max_steps
    limit = check_limit("max_steps", max_steps, n_groups, "groups")
    search = Anytime(
        fitter=fitter.replace(candidates=candidates),
        limit=limit.value,
        cost_exponent=check_scalar("cost_exponent", cost_exponent, fitter.dtype),
        first_cost=check_scalar("first_cost", first_cost, fitter.dtype),
        doubles=rule == "doubling",
    )
    rooms = _rooms(fitter, limit.bound)
    result, search, is_at_floor = run_search(
        search, rooms, route=route, remedy=_REMEDY, progress=progress
    )
    path = _path_of(result, search.fitter, family, is_at_floor)
    return path.replace(has_offset=offset is not None)


def _rooms(fitter: Fitter, most: int) -> list[int]:
    """Return the numbers of steps to make room for: doubling, and all once that would be over half.

    Without a criterion all are used. Under a transformation, no status can be read in between.
    """
    if fitter.candidates.criterion is None or not is_outermost():
        return [most]
    n_parameters = fitter.refitted_predictors * fitter.candidates.capacity(most)
    rooms = [_FIRST_ROOM_FOR_FEW if n_parameters <= _FEW_PARAMETERS * most else _FIRST_ROOM]
    while 2 * rooms[-1] <= most:
        rooms.append(2 * rooms[-1])
    return [*rooms[:-1], most]


@compiled("is_at_floor")
def _path_of(result: Result, fitter: Fitter, family: Family, is_at_floor: bool) -> Path:
    """Solve for the model of every prefix; derivatives hold the choices fixed."""
    ordering, status, candidates = result.ordering, result.status, fitter.candidates
    if is_at_floor:
        is_hidden = fitter.hides_a_column(result.prefixes, stopped_itself(status))
        status = first_status((is_hidden, Status.ROUNDING), otherwise=status)
    return Path(
        order=ordering.order,
        n_steps=ordering.n_steps,
        status=status,
        cumulative_cost=candidates.prices.cumulative(ordering.order),
        criterion=result.criterion,
        forced=ordering.forced,
        n_features=len(candidates.always),
        family=family,
        **vars(fitter.prefix_models(result.prefixes)),
    )
