"""Binding a loss to data, with the defaults that depend on those data."""

from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.checks import as_array, check_flag
from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import safe_divide
from jaxsel._core.types import Array, Scalar
from jaxsel._data.matrix import MatrixLike
from jaxsel._data.weighting import Sample, Weighting, check_sample
from jaxsel.losses.batches import are_batches
from jaxsel.losses.linear import LinearObjective
from jaxsel.losses.objective import Loss, Objective, PerRow
from jaxsel.losses.tails import Tails, find_tails

_AMPLE_ROWS = 10  # for each column
_PRIOR_ROWS = 0.5  # a normal prior of variance 2 on the standardised weights of a logistic model


def bind_with_defaults(
    loss: Loss,
    X: MatrixLike,
    y: PerRow,
    weights: PerRow,
    *,
    weighting: Weighting,
    needs_size: bool,
    ridge: Scalar | None,
    fit_intercept: bool,
    rule: str,
) -> tuple[Objective, Sample, Tails | None]:
    """Return the objective, its sample, and the heavy tails that the rule must allow for, if any.

    A linear model's default ridge is relative to the curvature of the model without features, so
    it shrinks alike in any unit of y and at any rarity of events. It acts on the bulk of a
    heavy-tailed column. A loss that names its own ``default_ridge`` gets just that.
    """
    given = loss.default_ridge if ridge is None else ridge
    objective = loss.bind(X, y, weights, given, check_flag("fit_intercept", fit_intercept))
    adapts = ridge is None and type(loss).default_ridge is Loss.default_ridge
    takes_rates = isinstance(objective, LinearObjective) and objective.loss._family.takes_rates
    sample = check_sample(
        weights,
        weighting,
        objective.rows.shape[0] if isinstance(objective, LinearObjective) else _n_rows(X),
        objective.dtype,
        are_exposures=takes_rates and _are_rates(y, weights, weighting),
        needs_size=needs_size,
    )
    if not isinstance(objective, LinearObjective) or not (adapts or rule == "auto"):
        return objective, sample, None
    tails = find_tails(objective.rows)
    if adapts:
        objective = objective.replace(
            ridge=_default_ridge(objective, sample.effective_size),
            tails=tails,
            ridge_is_default=True,
        )
    return objective, sample, tails if rule == "auto" else None


def _n_rows(X: MatrixLike) -> int:
    return sum(map(len, X)) if are_batches(X) else int(np.shape(X)[0])  # type: ignore[arg-type]


def _are_rates(y: PerRow, weights: PerRow, weighting: Weighting) -> Array | bool:
    """Tell whether some targets are not whole, so that their weights are exposures."""
    if weights is None or not isinstance(weighting, str) or weighting != "auto":
        return False
    targets, weights = (own if _spans_hosts(own) else as_array(own) for own in (y, weights))
    if targets.dtype.kind != "f":
        return False
    is_fraction = (targets != targets.round()).reshape(len(targets), -1).any(axis=1)
    return (is_fraction & (weights > 0)).any()


def _spans_hosts(value: object) -> TypeGuard[jax.Array]:
    return isinstance(value, jax.Array) and not is_traced(value) and not value.is_fully_addressable


@compiled()
def _default_ridge(objective: LinearObjective, n: jax.Array) -> jax.Array:
    # With few rows for each column, some columns all but separate any classes by chance (Cover,
    # 1965). The fit would then be far too sure of itself, so the weights get a prior as well.
    n_columns = objective.rows.scaling.varies.sum().astype(n.dtype)
    crowding = jnp.clip(safe_divide(_AMPLE_ROWS * n_columns, n) - 1, 0, 1)
    prior = safe_divide(_PRIOR_ROWS * crowding, n)
    free, y = objective.start(), objective.y
    second = jax.vmap(objective.row_variances, (None, 0))(free, y)
    curvature = objective.rows.weights @ second.mean(axis=1)
    # Unusable data have a status of their own, which a ridge of NaN would hide.
    curvature = jnp.where(curvature > 0, curvature, 0)
    return (objective.ridge + prior) * curvature / objective.loss._family.usual_curvature
