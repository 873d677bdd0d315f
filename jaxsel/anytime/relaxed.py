"""An ordering whose choices are soft, so that gradients reach unselected features and costs.

Each group has a gate m between 0 and 1. A step spreads one purchase over the groups, by a softmax
of their log scores, and opens their gates. A gate acts as the ridge that shrinks a lone column's
weight by s = 1 - sqrt(1 - m). That column then explains m times what it could: with s = m it would
explain more than was paid for, and gradients would drive the scores towards ties.

If each step drew one group by those shares, a gate would be the chance that its group is bought.
The bill is the expected one: a set-up is paid with the chance that some draw has needed it.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.branching import first_status
from jaxsel._core.checks import check_limit, check_option, check_scalar
from jaxsel._core.compiling import compiled
from jaxsel._core.lapack import cholesky, solve_triangular
from jaxsel._core.memory import require_memory
from jaxsel._core.meshes import kernel
from jaxsel._core.numerics import safe_divide, safe_sqrt, set_padded, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.shapes import all_non_negative
from jaxsel._core.status import Status
from jaxsel._core.types import ArrayLike, Scalar
from jaxsel._data.dense import Dense
from jaxsel._data.scaling import standardise_targets
from jaxsel._data.views import DataLike, GramView, LazyGram, gram_view
from jaxsel._models.linear import Model
from jaxsel._models.prices import with_slack
from jaxsel.anytime.ordering import Ordering, inverse_root_cost
from jaxsel.anytime.path import Path
from jaxsel.fitters.rounding import least_gain
from jaxsel.fitters.scores import gradient_gains
from jaxsel.fitters.solutions import Snapshot, nested_in_units
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.scores import Blocks, first_best, group_whiteners
from jaxsel.linalg.whitening import whiten
from jaxsel.losses.distributions import Squared
from jaxsel.selection.bundles import Overlaps, bundled_costs, column_overlaps
from jaxsel.selection.candidates import Candidates, check_candidates

_Arrays = tuple[jax.Array, ...]


class RelaxedPath(Path):
    """A `Path` whose models use every column to some degree.

    ``order`` holds the favourite of each step, and ``cumulative_cost`` the expected bill under the
    gates. `predict` blends the prefixes around a budget, and so reads all columns.

    Attributes
    ----------
    gates : Array of shape (steps + 1, g)
        How much of each group has been bought, from 0 to 1.
    """

    gates: jax.Array
    temperature: jax.Array

    def model_at(self, budget: ArrayLike) -> Model:
        """Return a blend of the prefixes, in which those over the budget fade out smoothly."""
        spent = jnp.asarray(self.cumulative_cost)
        budget = with_slack(jnp.asarray(budget, spent.dtype))
        over = spent > budget
        excess = safe_divide(spent, jnp.where(over, budget, 1)) - 1
        fading = jnp.where(budget > 0, jnp.exp(-jnp.square(excess / self.temperature)), 0)
        share = -jnp.diff(jnp.where(over, fading, 1), append=0)
        return self.model(0).replace(coef=jnp.tensordot(share, self.coef, 1))


@kernel
def fit_relaxed(
    X: DataLike,
    y: ArrayLike | None = None,
    *,
    temperature: Scalar,
    groups: ArrayLike | None = None,
    costs: ArrayLike | None = None,
    setups: ArrayLike | None = None,
    setup_costs: ArrayLike | None = None,
    rule: str = "fr",
    max_steps: int | None = None,
    ridge: Scalar = 0.0,
    fit_intercept: bool = True,
    weights: ArrayLike | None = None,
    always: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    cost_exponent: Scalar = 1.0,
) -> RelaxedPath:
    """Fit a least-squares path that is differentiable through its choices.

    Gradients reach every column of X, y, ``costs``, ``setup_costs``, ``weights``, ``ridge`` and
    ``temperature``; which groups form a bundle behind a set-up is held fixed.
    As the temperature falls the path tends to that of `fit`, except that exact ties stay split,
    and that under a ridge a copy of a bought column may be bought. A step takes
    O(p min(n, p)^2) operations.

    Parameters
    ----------
    X : array of shape (n, p)
    y : array of shape (n,) or (n, t)
    temperature : float
        A group's share of a purchase goes as its gain per unit cost to the power of
        ``1 / temperature``. It has no unit: 1 is very soft, and 0.01 nearly hard.
    rule : {"fr", "omp", "no_whiten", "single"}, static
    groups, costs, setups, setup_costs
        As in `fit`.
    max_steps, ridge, fit_intercept, weights, always, exclude, cost_exponent
        As in `fit`.

    Returns
    -------
    RelaxedPath

    Examples
    --------
    >>> import numpy as np
    >>> X = np.random.default_rng(0).normal(size=(100, 3))
    >>> y = X @ np.array([3.0, 2.0, 0.0])
    >>> def loss(costs):
    ...     return fit_relaxed(X, y, temperature=0.5, costs=costs, max_steps=1).loss[1]
    >>> (jax.grad(loss)(np.ones(3)) > 0).tolist()  # only the best column should get cheaper
    [True, False, False]
    """
    check_option("rule", rule, ("fr", "omp", "no_whiten", "single"))
    view = gram_view(X, y, weights=weights, fit_intercept=fit_intercept)
    (n, p), dtype = view.shape, view.targets.mean.dtype
    if isinstance(view, LazyGram) and n < p and not isinstance(view.rows.matrix, Dense):
        raise TypeError("with more columns than rows, fit_relaxed needs X dense, on one device.")
    candidates = check_candidates(groups, always, exclude, p).priced(
        costs, setups, setup_costs, dtype
    )
    g = candidates.groups.count
    n_steps = check_limit(
        "max_steps", min(n, g) if max_steps is None else max_steps, g, "groups"
    ).bound
    size = p * (8.0 * min(n, p) + n_steps * len(view.targets.mean))
    require_memory(size, dtype, f"A relaxed path over {p} columns", "use fewer columns")
    temperature = check_scalar("temperature", temperature, dtype, positive=True)
    exponent = check_scalar("cost_exponent", cost_exponent, dtype)
    ridge = check_scalar("ridge", ridge, dtype)
    return _relax(view, candidates, ridge, temperature, exponent, rule, n_steps)


class _GatedFit(Record):
    weights: jax.Array  # (p, t), standardised
    gradient: jax.Array  # (p, t)
    unexplained: jax.Array  # the columns, less what the gated model explains of them
    explained: jax.Array


def _square_root(view: GramView) -> tuple[jax.Array, jax.Array]:
    """Return R and u of min(n, p) rows, with R'R the Gram matrix and R'u the correlations."""
    n, p = view.shape
    if isinstance(view, LazyGram) and n < p:
        rows, centre = view.rows, view.scaling.fit_intercept
        U = standardise_targets(view.y.reshape(n, -1), rows.weights, centre)[0]
        root = safe_sqrt(rows.weights)[:, None]
        return root * rows.take(jnp.arange(p)), root * U
    gram = view.rows.gram() if isinstance(view, LazyGram) else view.columns(jnp.arange(p))
    both = whiten(gram, jnp.hstack([gram, view.targets.correlation.T]))[0]
    return both[:, :p], both[:, p:]


def _gated_fit(R: jax.Array, u: jax.Array, s: jax.Array, ridge: jax.Array) -> _GatedFit:
    """Solve for ridges of (1 - s) / s in the dual form, where a shut gate is a plain zero."""
    jitter = epsilon(R) ** 0.5
    variance = (s / ((ridge + jitter) * s + (1 - s)))[:, None]
    factor = cholesky(jnp.eye(len(R), dtype=R.dtype) + R @ (variance * R.T))
    A, a = solve_triangular(factor, R, lower=True), solve_triangular(factor, u, lower=True)
    # The jitter keeps the factor finite at open gates; one refinement takes its bias back out.
    pull = jitter * variance * (A.T @ a)
    correlation = A.T @ (a - A @ (variance * pull))
    weights = variance * (correlation + pull)
    gradient = correlation - ridge * weights
    return _GatedFit(
        weights=weights,
        gradient=gradient,
        unexplained=A,
        explained=jnp.sum(weights * (R.T @ u + gradient)),
    )


def _blocks(groups: Groups, columns: jax.Array) -> list[jax.Array]:
    return [jnp.einsum("gsr,gtr->gst", part, part) for part in groups.split(columns.T)]


def _gains(
    rule: str, candidates: Candidates, fit: _GatedFit, whiteners: Blocks, ridge: jax.Array
) -> jax.Array:
    groups, optional = candidates.groups, candidates.optional
    gradient = jnp.where(optional[:, None], fit.gradient, 0)
    if rule != "fr":
        return gradient_gains(rule, groups, whiteners, gradient.T)
    gains = []
    parts = _blocks(groups, fit.unexplained), groups.split(gradient), groups.split(optional)
    for block, r, keep in zip(*parts, strict=True):
        curvature = block + ridge * jnp.eye(block.shape[-1], dtype=block.dtype)[None]
        gains.append(jnp.square(whiten(curvature, r, keep=keep)[0]).sum(axis=(1, 2)))
    return groups.merge(gains)


def _overlaps(
    candidates: Candidates, fit: _GatedFit, ridge: jax.Array, members: jax.Array
) -> Overlaps:
    def given_model(columns: jax.Array) -> jax.Array:
        part = take_padded(fit.unexplained, columns, axis=1)
        identity = jnp.eye(columns.shape[1], dtype=part.dtype)[None]
        return jnp.einsum("rbi,rbj->bij", part, part) + ridge * identity

    gradient = jnp.where(candidates.optional[:, None], fit.gradient, 0)
    return column_overlaps(candidates.groups, gradient.T, given_model, members)


@compiled("rule", "n_slots")
def _relax(
    view: GramView,
    candidates: Candidates,
    ridge: jax.Array,
    temperature: jax.Array,
    cost_exponent: jax.Array,
    rule: str,
    n_slots: int,
) -> RelaxedPath:
    groups, prices, (R, u) = candidates.groups, candidates.prices, _square_root(view)
    valid = candidates.are_valid & all_non_negative(cost_exponent, ridge)
    status = first_status((~valid, Status.INVALID_INPUT), otherwise=view.scaling.status)
    ordering = Ordering.start(n_slots, n_slots, candidates.choosable, status)
    whiteners: Blocks = ()
    if rule == "omp":
        whiteners = group_whiteners(groups, _blocks(groups, R), candidates.optional)

    @jax.checkpoint
    def step(state: _Arrays, _: None) -> tuple[_Arrays, _Arrays]:
        closed, remaining, unpaid = state
        shrinkage = groups.spread(1 - safe_sqrt(closed))
        fit = _gated_fit(R, u, jnp.where(candidates.optional, shrinkage, candidates.always), ridge)
        gain = _gains(rule, candidates, fit, whiteners, ridge)
        least = least_gain(1 - fit.explained)
        eligible = ordering.remaining & (closed > epsilon(gain)) & (gain > least)
        costs = jnp.asarray(prices.costs)
        if prices.has_setups:
            # What rounding leaves of a paid set-up must not hold a bundle together.
            owed = jnp.where(unpaid > epsilon(unpaid) ** 0.5, unpaid * prices.setup_costs, 0)
            costs = bundled_costs(
                prices.replace(setup_costs=owed),
                jnp.where(eligible, gain, 0),
                functools.partial(_overlaps, candidates, fit, ridge),
            )
        log_score = jnp.log(jnp.where(eligible, gain, 1))
        log_score += 2 * jnp.log(inverse_root_cost(costs, cost_exponent))
        logits = log_score / temperature + jnp.log(jnp.where(eligible, closed, 1))
        lowest = jnp.finfo(gain.dtype).min
        share = jnp.where(eligible, jax.nn.softmax(jnp.where(eligible, logits, lowest)), 0)
        favourite = first_best(logits, 0.0, eligible & remaining)
        still_unpaid = unpaid * jnp.maximum(1 - share @ prices.needs.astype(share.dtype), 0)
        after = closed * (1 - share), set_padded(remaining, favourite, False), still_unpaid
        return after, (1 - closed, 1 - unpaid, fit.weights, fit.explained, favourite)

    start = jnp.ones_like(prices.costs), ordering.remaining, jnp.ones_like(prices.setup_costs)
    gates, paid, weights, explained, order = lax.scan(step, start, length=n_slots + 1)[1]
    p, order = view.shape[1], order[:-1]
    columns, n_steps = jnp.arange(p, dtype=jnp.int32), jnp.sum(order >= 0, dtype=jnp.int32)
    fits = Snapshot(columns=columns, weights=weights, value=(1 - explained) / 2)
    models = nested_in_units(fits, jnp.full(len(gates), p, jnp.int32), view.scaling, view.targets)
    ordering = ordering.replace(remaining=set_padded(ordering.remaining, order, False)).ended(
        (~(temperature > 0), Status.INVALID_INPUT), (n_steps < n_slots, Status.NO_GAIN)
    )
    return RelaxedPath(
        order=order,
        n_steps=n_steps,
        status=ordering.last_status,
        cumulative_cost=gates @ prices.costs + paid @ prices.setup_costs,
        forced=ordering.forced,
        n_features=p,
        family=Squared(),
        gates=gates,
        temperature=temperature,
        **vars(models),
    )
