"""The evidence of a generalised linear model, whose targets may vary more than its loss implies."""

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.numerics import safe_divide
from jaxsel._data.weighting import Sample
from jaxsel.linalg.whitening import whiten
from jaxsel.losses.linear import LinearRestriction
from jaxsel.losses.refit import Fit
from jaxsel.selection.evidence import Evidence, effective_size

_LEAST_VARIANCE = 0.01  # of a row in Pearson's statistic, as a share of the mean variance


def is_binary(restriction: LinearRestriction) -> jax.Array:
    """Tell whether every target is a yes or a no."""
    y = restriction.y
    return ((y == 0) | (jnp.abs(y) == 1) | (restriction.w == 0)[:, None]).all()


def whitened_gradient(
    gradient: jax.Array, restriction: LinearRestriction, theta: jax.Array, sample: Sample
) -> jax.Array:
    """Turn a (t, p) gradient so that each entry of a useless column has the variance 1 / n.

    One level of noise for all predictors overrates large classes, and under class weights small
    ones. The covariance of such a column's gradient is ``sum(w s r r')``, for the rows' slopes r.
    """
    size, w = restriction.slope_size(theta), restriction.w
    slopes = jnp.where(w[None] > 0, safe_divide(restriction.slopes(theta), size), 0)
    covariance = (slopes * (w * sample.row_shares * sample.n)[None]) @ slopes.T
    unit = safe_divide(1, jnp.sqrt(jnp.diagonal(covariance)))[:, None]
    return whiten(unit * covariance * unit.T, unit * safe_divide(gradient, size))[0]


def glm_evidence(restriction: LinearRestriction, fit: Fit, sample: Sample) -> Evidence:
    """Weigh a fit by the slopes r and curvatures h of its rows' losses.

    The dispersion is ``sum(w r^2) / sum(w h)``, and 1 for yes-or-no targets. A few rows can rule
    that sum, and be fitted too well; so under a canonical link, where h is the variance, the noise
    is at least that of Pearson's ``mean(r^2 / h)``.
    """
    theta, w, y = fit.theta, restriction.w, restriction.y.T
    t, absent, rank = (
        restriction.objective.free_predictors,
        (w == 0)[None],
        fit.rank.astype(w.dtype),
    )
    slopes, curvature = restriction.slopes(theta), restriction.mean_curvature(theta)
    squares = jnp.where(absent, 0, jnp.square(slopes))
    size = effective_size(sample, w, squares.sum(axis=0), rank)

    variance = jnp.maximum(restriction.row_curvatures(theta), _LEAST_VARIANCE * curvature)
    pearson = safe_divide(squares, variance).mean(axis=0) @ w
    mean = restriction.means(theta)
    slack = epsilon(y) ** 0.5 * (jnp.abs(mean) + jnp.abs(y))
    canonical = ((jnp.abs(mean - y - slopes) <= slack) | absent).all()
    estimate = jnp.maximum(
        safe_divide(squares.sum(axis=0) @ w / t, curvature * size),
        jnp.where(canonical, safe_divide(pearson, sample.n), 0),
    )
    # The residuals are smaller than the errors, by the parameters that were fitted to them.
    estimate *= sample.n / jnp.maximum(sample.n - rank - 1, 1)
    return Evidence(
        loss=fit.value - restriction.penalty(theta),
        noise=jnp.where(is_binary(restriction) | (curvature <= 0), safe_divide(1, size), estimate),
        n=sample.n,
        effective_size=size,
        rank=rank,
        n_predictors=t,
        most_columns=sample.n / 2,
    )
