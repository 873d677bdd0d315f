"""A plain fit to given columns, and the covariance of its coefficients.

For the Hessian H of the mean loss, and the change u in its gradient with each row's weight, the
sandwich is ``inv(H) sum(w s u u' / (1 - h)^2) inv(H)``. Here s is the share of the weight that one
observation of the row holds, and h its leverage. For a Cox model, u is the score residual.

References
----------
MacKinnon and White (1985), "Some heteroskedasticity-consistent covariance matrix estimators with
improved finite sample properties": HC3.
Lin and Wei (1989), "The Robust Inference for the Cox Proportional Hazards Model".
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.compiling import compiled
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import safe_divide
from jaxsel._core.status import Status
from jaxsel._data.rows import Rows
from jaxsel._data.weighting import Sample, Weighting, check_sample
from jaxsel._models.estimates import Estimates
from jaxsel.fitters.refit import empty_fit, moving_entries, refit
from jaxsel.losses.defaults import completed
from jaxsel.losses.family import Family
from jaxsel.losses.linear import LinearObjective

_MOST_LEVERAGE = 0.99


class _Fitted(NamedTuple):
    """A minimiser, with what its covariances are made of."""

    theta: jax.Array
    moving: jax.Array
    hessian: jax.Array
    meat: jax.Array  # the middle of the sandwich
    gram: jax.Array
    noise: jax.Array
    df: jax.Array
    status: jax.Array


def estimate(
    rows: Rows, n_columns: int, loss: Family, weighting: Weighting, fit_intercept: bool
) -> tuple[Estimates, Status]:
    """Fit the first few columns of dense rows with no ridge. Any others must be zero."""
    objective = loss.bind(rows.X, rows.y, rows.weights, 0.0, fit_intercept)
    assert isinstance(objective, LinearObjective)
    (n, _), (k, t) = objective.rows.shape, objective.shape
    job = f"Estimating {n_columns} columns"
    require_memory(8.0 * (n + k * t) * k * t * t, objective.dtype, job, "select fewer")
    sample = check_sample(rows.weights, weighting, n, objective.dtype)
    offset = None if rows.offset is None else jax.device_put(rows.offset)
    found = jax.device_get(_fit(completed(objective, sample, offset), sample))
    scaling = jax.device_get(objective.rows.scaling)
    if (status := Status(int(found.status))).is_error:
        raise ValueError(f"the coefficients cannot be estimated: {status.message}.")

    inverse_root = np.zeros((len(found.moving), found.moving.sum()))
    inverse_root[found.moving] = _root(found.hessian[np.ix_(found.moving, found.moving)], -1)
    sandwich = inverse_root @ _root(inverse_root.T @ found.meat @ inverse_root, 1)
    n_unseen = n_columns - found.moving[t::t].sum()
    inverse_scale = scaling.inverse_scale[:n_columns].astype(float)

    def by_column(values: np.ndarray) -> np.ndarray:
        return values.reshape(1 + k, t, *values.shape[1:])[: 1 + n_columns].astype(float)

    return Estimates(
        coef=by_column(np.where(found.moving, found.theta, 0)),
        centre=np.asarray(scaling.mean[:n_columns], float),
        scale=1 / np.where(inverse_scale > 0, inverse_scale, 1),
        sandwich_root=by_column(sandwich),
        model_root=by_column(inverse_root * np.sqrt(found.noise)),
        unseen=np.linalg.eigh(found.gram[:n_columns, :n_columns])[1][:, :n_unseen],
        df=float(found.df),
    ), status


def _root(matrix: np.ndarray, power: int) -> np.ndarray:
    """Return R with ``R R'`` a symmetric matrix (1) or its inverse (-1).

    A direction without curvature gets a huge variance, where a pseudo-inverse would give it none.
    """
    tiny, eps = np.finfo(matrix.dtype).tiny ** 0.5, np.finfo(matrix.dtype).eps
    scale = np.sqrt(np.maximum(np.diag(matrix), tiny))
    spectrum, axes = np.linalg.eigh(matrix / np.outer(scale, scale))
    return scale[:, None] ** power * axes * np.maximum(spectrum, eps)[None] ** (power / 2)


@compiled()
def _fit(objective: LinearObjective, sample: Sample) -> _Fitted:
    (k, t), loss, limits = objective.shape, objective.loss, objective.limits
    start, every = empty_fit(objective, k), jnp.arange(k, dtype=jnp.int32)
    fit = refit(objective, start, every, jnp.maximum(jnp.abs(start.value), limits.magnitude), k)
    Q, theta = objective.as_fitted(fit.columns, fit.kept), fit.theta
    has_intercept = objective.rows.scaling.fit_intercept and not loss.has_baseline
    moving = moving_entries(objective, fit.columns, len(theta)).at[:t].set(has_intercept)

    def by_weight(theta: jax.Array) -> jax.Array:
        return jax.grad(loss.weighted_loss, 2)(Q.predictor(theta), Q.y, Q.w)

    leverage = jnp.multiply(*Q.leverage(theta, fit.columns, sample))
    size = safe_divide(jnp.sqrt(Q.w * sample.row_shares), 1 - leverage.clip(max=_MOST_LEVERAGE))
    influence = jnp.where(Q.w[:, None] > 0, jax.jacfwd(by_weight)(theta) * size[:, None], 0)
    evidence = Q.evidence(theta, fit.value, fit.columns, sample)
    return _Fitted(
        theta=theta,
        moving=moving,
        hessian=Q.hessian(theta),
        meat=influence.T @ influence,
        gram=fit.kept.gram,
        noise=evidence.noise,
        df=evidence.n * sample.effective_size / sample.n - evidence.rank - has_intercept,
        status=jnp.maximum(start.status, fit.status),
    )
