"""What a linear objective takes from its data: its first intercept, and its default ridge."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logit

from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import safe_divide
from jaxsel._data.weighting import Sample
from jaxsel.losses.linear import LinearObjective
from jaxsel.losses.tails import Rarity, Tails
from jaxsel.solvers.descent import Map
from jaxsel.solvers.newton import implicit, newton, solve_curvature

_AMPLE_ROWS = 10  # for each column
_PRIOR_ROWS = 0.5  # a normal prior of variance 2 on the standardised weights of a logistic model


def completed(
    objective: LinearObjective, sample: Sample, offset: jax.Array | None = None
) -> LinearObjective:
    """Give an objective its offset, in the user's shape, and what its loss needs of the rows."""
    loss = objective.loss
    if offset is not None or not loss.is_rowwise:
        loss, offset = _on_rows(objective, sample, offset)
        objective = objective.replace(loss=loss, offset=offset)
    has_formula = loss.is_rowwise and not loss._inherits("best_intercept")
    is_known = loss.has_baseline or (has_formula and offset is None)
    if objective.rows.scaling.fit_intercept and not is_known:
        return objective.replace(intercept=_find_intercept(objective))
    return objective


@compiled()
def _on_rows(
    objective: LinearObjective, sample: Sample, offset: jax.Array | None
) -> tuple[object, jax.Array | None]:
    w = objective.rows.weights
    counts = safe_divide(lax.stop_gradient(w), sample.row_shares)
    # Counts are whole unless they are declared otherwise, and a tie must not come of rounding.
    counts = jnp.where(jnp.abs(counts - counts.round()) < 1e-4, counts.round(), counts)
    if offset is not None:
        offset = jnp.where(w[None] > 0, offset.reshape(len(w), -1).T, 0)
    return objective.loss.on_rows(objective.y, w, counts), offset


@compiled()
def _find_intercept(objective: LinearObjective) -> jax.Array:
    """Minimise a loss over the intercept, starting from the best of the usual links."""

    def value_of(objective: LinearObjective) -> Map:
        y, w = objective.y, objective.rows.weights
        return lambda intercept: objective.loss.weighted_loss(objective.everywhere(intercept), y, w)

    frozen = lax.stop_gradient(objective)
    w = frozen.rows.weights
    value, mean = value_of(frozen), jnp.resize(frozen.y @ w, frozen.shape[1:])
    guesses = jnp.stack([mean, jnp.log(mean), logit(mean), 1 / mean, -1 / mean, 0 * mean])
    if not frozen.loss._inherits("best_intercept"):
        guesses = jnp.vstack([frozen.loss.best_intercept(frozen.y @ w), guesses])
    if frozen.offset is not None:  # the second shift is exact for counts over an exposure
        shifts = frozen.offset @ w, jax.nn.logsumexp(frozen.offset, axis=1, b=w[None])
        guesses = jnp.vstack([guesses - shift[None] for shift in shifts])
    values = jax.vmap(value)(guesses)
    usable = jnp.isfinite(values) & jnp.isfinite(guesses).all(axis=1)
    guess, moving = guesses[jnp.argmin(jnp.where(usable, values, jnp.inf))], mean == mean
    best = newton(value, jax.hessian(value), guess, moving, 0.0).params

    def solve(_: Map, vector: jax.Array) -> jax.Array:
        return solve_curvature(jax.hessian(value)(best), moving, vector)

    best = implicit(value_of(objective), solve, best, moving)
    return best - best.mean() if objective.loss.ignores_shift else best


def with_default_ridge(
    objective: LinearObjective, sample: Sample, tails: Tails | None, rarity: Rarity
) -> LinearObjective:
    """Make the ridge relative to the curvature of the model without features.

    It then shrinks alike in any unit of y and at any rarity of events. It acts on the bulk of
    a heavy-tailed column, and on the few rows that a rare one moves.
    """
    ridge, prior = _default_ridge(objective, sample.effective_size)
    adapted = objective.replace(ridge=ridge, tails=tails, ridge_is_default=True)
    # Standardised, a word of two documents in thousands could move those two by fifty, and so
    # explain away any rows that are classed badly. So the prior is on its effect in those rows
    # (Gelman, Jakulin, Pittau and Su, 2008): for equal classes and the whole prior, that effect has
    # a standard deviation near 2. Large counts leave no such doubt about an effect.
    return adapted.replace(rarity=rarity, prior=prior) if objective.loss.has_classes else adapted


@compiled()
def _default_ridge(objective: LinearObjective, n: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the ridge, and the part of it that is a prior."""
    # With few rows for each column, some columns all but separate any classes by chance (Cover,
    # 1965). The fit would then be far too sure of itself, so the weights get a prior as well.
    n_columns = objective.rows.scaling.varies.sum().astype(n.dtype)
    crowding = jnp.clip(safe_divide(_AMPLE_ROWS * n_columns, n) - 1, 0, 1)
    prior = safe_divide(_PRIOR_ROWS * crowding, n)
    unit = in_its_unit(objective, 1 / objective.loss.usual_curvature)
    return (objective.ridge + prior) * unit, prior * unit


@compiled()
def in_its_unit(objective: LinearObjective, ridge: jax.Array | float) -> jax.Array:
    """Return a ridge times the curvature of the model without features."""
    z, w = objective.everywhere(objective.start()), objective.rows.weights
    curvature = objective.loss.curvatures(z, objective.y, w).mean(axis=0) @ w
    # Unusable data have a status of their own, which a ridge of NaN would hide.
    return ridge * jnp.where(curvature > 0, curvature, 0)
