"""How much an anytime predictor explains, averaged over budgets."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.checks import as_array, check_option, check_scalar
from jaxsel._core.devices import following_arguments
from jaxsel._core.numerics import safe_divide
from jaxsel._core.shapes import as_floats, require_shape
from jaxsel._core.types import ArrayLike, Scalar
from jaxsel.anytime.path import Path


@following_arguments
def timeliness(
    costs: ArrayLike, losses: ArrayLike, *, stop_cost: Scalar | None = None, curve: str = "linear"
) -> jax.Array:
    """Return the mean share of the first loss that is explained, over budgets up to a limit.

    That is ``integral(1 - L(b) / L(0), b = 0..B) / B``, for the loss L at budget b and the limit B.
    Differentiable in the costs and the losses.

    Parameters
    ----------
    costs : array of shape (steps + 1,)
        Cumulative, from 0.
    losses : array of shape (steps + 1,)
        Usually on held-out rows. A curve that ends before the limit is continued flat.
    stop_cost : float, optional
        The limit; by default the last cost. Methods are comparable only at one shared limit.
    curve : {"linear", "step"}, static
        "step" is what an interrupted predictor delivers. "linear" joins the points by straight
        lines, which credits a group before it has arrived.

    Returns
    -------
    Array of shape ()

    References
    ----------
    Hu, Grubb, Bagnell and Hebert (2016), "Efficient Feature Group Sequencing for Anytime Linear
    Prediction", which uses the linear curve.

    Examples
    --------
    >>> round(float(timeliness([0, 1, 3], [1, 0.5, 0.3], stop_cost=2, curve="step")), 3)
    0.25
    """
    check_option("curve", curve, ("linear", "step"))
    costs, losses = _check_curve(costs, losses)
    limit = costs[-1]
    if stop_cost is not None:
        limit = check_scalar("stop_cost", stop_cost, costs.dtype, positive=True)
    explained = 1 - losses / losses[0]
    widths = jnp.diff(jnp.append(jnp.minimum(costs, limit), limit))
    area = jnp.sum(widths * explained)
    if curve == "linear":
        slopes = safe_divide(jnp.diff(explained), jnp.diff(costs))
        area += jnp.sum(slopes * widths[:-1] ** 2) / 2
    return safe_divide(area, limit)


@following_arguments
def stopping_cost(path: Path, *, share: Scalar = 0.98) -> jax.Array:
    """Return the cost of the last prefix that explains at most a share of what the path does.

    Parameters
    ----------
    path : Path
    share : float

    Returns
    -------
    Array of shape ()
        At least the cost of the first group.
    """
    loss = jnp.asarray(path.loss)
    explained = loss[0] - loss
    step = jnp.sum(explained <= check_scalar("share", share, loss.dtype) * explained[-1]) - 1
    return jnp.asarray(path.cumulative_cost)[jnp.maximum(step, 1)]


@following_arguments
def oracle_curve(costs: ArrayLike, losses: ArrayLike) -> tuple[jax.Array, jax.Array]:
    """Sort a curve's steps by gain per unit cost: a bound that no predictor need attain.

    Parameters
    ----------
    costs, losses : as in `timeliness`

    Returns
    -------
    costs, losses : Arrays of shape (steps + 1,)
    """
    costs, losses = _check_curve(costs, losses)
    prices, changes = jnp.diff(costs), jnp.diff(losses)
    order = jnp.argsort(safe_divide(changes, prices))
    spent, changed = (jnp.pad(jnp.cumsum(steps[order]), (1, 0)) for steps in (prices, changes))
    return spent, losses[0] + changed


def _check_curve(costs: ArrayLike, losses: ArrayLike) -> tuple[jax.Array, jax.Array]:
    costs, losses = as_array(costs, name="costs"), as_floats(losses, "losses")
    require_shape("costs", costs, (max(costs.size, 1),), "a vector of at least one cost")
    require_shape("losses", losses, costs.shape, f"one loss for each of the {len(costs)} costs")
    if not is_traced(costs) and (np.asarray(costs)[0] != 0 or not np.all(np.diff(costs) >= 0)):
        raise ValueError("costs must be cumulative: they start at 0 and never fall.")
    return as_floats(costs, "costs", losses.dtype), losses
