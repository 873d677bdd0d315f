"""An ordering whose choices are soft, so that gradients reach unselected features and costs.

Each group has a gate m between 0 and 1. A step spreads one purchase over the groups, by a softmax
of their log scores, and opens their gates. `jaxsel.anytime.gates` fits the model under them.

If each step drew one group by those shares, a gate would be the chance that its group is bought.
The bill is the expected one: a set-up is paid with the chance that some draw has needed it.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.branching import first_status
from jaxsel._core.checks import check_limit, check_option, check_scalar
from jaxsel._core.compiling import compiled
from jaxsel._core.memory import require_memory
from jaxsel._core.meshes import kernel
from jaxsel._core.numerics import safe_divide, set_padded
from jaxsel._core.shapes import all_non_negative
from jaxsel._core.status import Status
from jaxsel._core.types import ArrayLike, PyTree, Scalar
from jaxsel._data.dense import Dense
from jaxsel._data.views import DataLike, LazyGram
from jaxsel._models.linear import Model
from jaxsel._models.prices import with_slack
from jaxsel.anytime.gates import GatedSmooth, GatedSquares
from jaxsel.anytime.ordering import Ordering, inverse_root_cost
from jaxsel.anytime.path import Path
from jaxsel.fitters.binding import fitter_for
from jaxsel.fitters.gram import GramFitter
from jaxsel.fitters.protocol import Fitter
from jaxsel.fitters.smooth import SmoothFitter
from jaxsel.linalg.scores import first_best
from jaxsel.losses.family import Family
from jaxsel.losses.linear import LinearObjective
from jaxsel.losses.named import as_loss
from jaxsel.selection.bundles import bundled_costs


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
        coef, free = (
            jnp.tensordot(share, own, 1)
            for own in (jnp.asarray(self.prefixes), self.centred_intercept)
        )
        return self.model(0).replace(coef=coef, free=free)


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
    loss: str | Family = "squared",
    max_steps: int | None = None,
    ridge: Scalar | None = None,
    fit_intercept: bool = True,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    always: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    cost_exponent: Scalar = 1.0,
) -> RelaxedPath:
    """Fit a path that is differentiable through its choices.

    Each group has a gate between 0 and 1. A step shares one purchase among the groups, and opens
    each gate by that share of what is still closed. A gate of m is charged m times its group's
    cost, and lets a lone column explain m times what it could.

    Gradients reach every column of X, y, ``costs``, ``setup_costs``, ``weights``, ``ridge`` and
    ``temperature``; which groups form a bundle behind a set-up is held fixed. They are exact for
    the relaxed path, and biased for the hard one of `fit`. A warm path is optimistic: it buys
    fractions of features, and prefixes that are a little over a budget still count.

    As the temperature falls the path tends to that of `fit`, except that exact ties stay split,
    and that under a ridge a copy of a bought column may be bought. A step of least squares takes
    O(p min(n, p)^2) operations. Any other loss refits all p columns, and under "fr" does so once
    more for each group.

    Parameters
    ----------
    X : array of shape (n, p)
    y : array of shape (n,) or (n, t)
    temperature : float
        A group's share of a purchase goes as its gain per unit cost to the power of
        ``1 / temperature``. It has no unit: 1 is very soft, and 0.01 nearly hard.
    rule : {"fr", "omp", "no_whiten", "single"}, static
    loss, groups, costs, setups, setup_costs
        As in `fit`.
    max_steps, ridge, fit_intercept, weights, offset, always, exclude, cost_exponent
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
    family = as_loss(loss, y)
    if not isinstance(family, Family):
        raise ValueError(f"anytime ordering needs a loss of a linear predictor, not {family}.")
    fitter = fitter_for(
        family,
        X,
        y,
        rule=rule,
        ridge=ridge,
        fit_intercept=fit_intercept,
        weights=weights,
        offset=offset,
        groups=groups,
        always=always,
        exclude=exclude,
    )
    dtype, n, p = fitter.dtype, fitter.n_rows, len(fitter.candidates.always)
    candidates = fitter.candidates.priced(costs, setups, setup_costs, dtype)
    g = candidates.groups.count
    max_steps = min(n, g) if max_steps is None else max_steps
    n_steps = check_limit("max_steps", max_steps, g, "groups").bound
    if isinstance(fitter, GramFitter):
        view = fitter.view
        if isinstance(view, LazyGram) and n < p and not isinstance(view.rows.matrix, Dense):
            raise TypeError(
                "with more columns than rows, fit_relaxed needs X dense, on one device."
            )
        size = p * (8.0 * min(n, p) + n_steps * len(view.targets.mean))
    else:
        t = fitter.refitted_predictors
        size = p * (8.0 * (n + p) + (n_steps + g) * t) + 12.0 * n * t
    require_memory(size, dtype, f"A relaxed path over {p} columns", "use fewer columns")
    temperature = check_scalar("temperature", temperature, dtype, positive=True)
    exponent = check_scalar("cost_exponent", cost_exponent, dtype)
    path = _relax(fitter.replace(candidates=candidates), family, temperature, exponent, n_steps)
    return path.replace(has_offset=offset is not None)


def _under_gates(fitter: Fitter) -> tuple[GatedSquares | GatedSmooth, jax.Array]:
    """Return what fits a fitter's problem under gates, and the status of its data."""
    if isinstance(fitter, GramFitter):
        ridge = jnp.zeros((), fitter.dtype) if fitter.ridge is None else fitter.ridge
        return GatedSquares(fitter.view, ridge, fitter.candidates, fitter.rule), fitter.status
    assert isinstance(fitter, SmoothFitter) and isinstance(fitter.objective, LinearObjective)
    gated = GatedSmooth(fitter.objective, fitter.candidates, fitter.rule)
    return gated, jnp.asarray(fitter.objective.limits.status, jnp.int32)


@compiled("n_slots")
def _relax(
    fitter: Fitter, family: Family, temperature: jax.Array, cost_exponent: jax.Array, n_slots: int
) -> RelaxedPath:
    candidates, prices, (gated, status) = (
        fitter.candidates,
        fitter.candidates.prices,
        _under_gates(fitter),
    )
    valid = candidates.are_valid & all_non_negative(cost_exponent) & (temperature > 0)
    status = first_status((~valid, Status.INVALID_INPUT), otherwise=status)
    ordering = Ordering.start(n_slots, n_slots, candidates.choosable, status)

    @jax.checkpoint
    def step(state: PyTree, _: None) -> tuple[PyTree, PyTree]:
        closed, remaining, unpaid, start = state
        fit = gated.fit(closed, start)
        gain = fit.gains
        eligible = ordering.remaining & (closed > epsilon(gain)) & (gain > fit.least_gain)
        costs = jnp.asarray(prices.costs)
        if prices.has_setups:
            # What rounding leaves of a paid set-up must not hold a bundle together.
            owed = jnp.where(unpaid > epsilon(unpaid) ** 0.5, unpaid * prices.setup_costs, 0)
            on_offer = jnp.where(eligible, gain, 0)
            costs = bundled_costs(prices.replace(setup_costs=owed), on_offer, fit.overlaps)
        log_score = jnp.log(jnp.where(eligible, gain, 1))
        log_score += 2 * jnp.log(inverse_root_cost(costs, cost_exponent))
        logits = log_score / temperature + jnp.log(jnp.where(eligible, closed, 1))
        lowest = jnp.finfo(gain.dtype).min
        share = jnp.where(eligible, jax.nn.softmax(jnp.where(eligible, logits, lowest)), 0)
        favourite = first_best(logits, 0.0, eligible & remaining)
        still_unpaid = unpaid * jnp.maximum(1 - share @ prices.needs.astype(share.dtype), 0)
        after = closed * (1 - share), set_padded(remaining, favourite, False), still_unpaid
        found = 1 - closed, 1 - unpaid, fit.model, fit.value, favourite, fit.status
        return (*after, fit.start), found

    start = jnp.ones_like(prices.costs), ordering.remaining, jnp.ones_like(prices.setup_costs)
    found = lax.scan(step, (*start, gated.start), length=n_slots + 1)[1]
    gates, paid, models, values, order, statuses = found
    p, order, gravest = len(candidates.always), order[:-1], statuses.max().astype(jnp.int32)
    n_steps = jnp.sum(order >= 0, dtype=jnp.int32)
    ordering = ordering.replace(remaining=set_padded(ordering.remaining, order, False)).ended(
        (gravest != Status.RUNNING, gravest), (n_steps < n_slots, Status.NO_GAIN)
    )
    return RelaxedPath(
        order=order,
        n_steps=n_steps,
        status=ordering.last_status,
        cumulative_cost=gates @ prices.costs + paid @ prices.setup_costs,
        loss=values,
        forced=ordering.forced,
        columns=models.columns[0],
        n_columns=jnp.full(len(gates), p, jnp.int32),
        prefixes=models.coef,
        centre=models.centre[0],
        centred_intercept=models.free,
        n_features=p,
        family=family,
        gates=gates,
        temperature=temperature,
    )
