"""The loss of each row under the fit without it, told from the one fit with all rows.

References
----------
Rahnama Rad and Maleki (2020), "A scalable estimate of the out-of-sample prediction error via
approximate leave-one-out cross-validation".
"""

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._data.weighting import Sample
from jaxsel.losses.linear import LinearRestriction
from jaxsel.losses.refit import Fit


def optimism(restriction: LinearRestriction, fit: Fit, sample: Sample) -> jax.Array:
    """Return how far the mean loss on observations left out lies above the training loss.

    Without an observation of weight s, one Newton step moves its predictor by ``q r / (1 - q h)``.
    Here ``q = s z' inv(H) z``, and r and h are the slope and the curvature of its loss. Several
    predictors share one H, that of their mean curvature.
    """
    theta, t = fit.theta, restriction.objective.free_predictors
    curvatures = restriction.row_curvatures(theta).sum(axis=0) / t
    root = restriction.root_under(curvatures * restriction.w, fit.columns >= 0)
    q = sample.row_shares * jnp.square(root.T @ restriction.design).sum(axis=0)
    reach = q / jnp.maximum(1 - q * curvatures, epsilon(q) ** 0.5)
    z = restriction.predictor(theta)
    moved = z + jnp.where(restriction.w > 0, reach, 0)[None] * restriction.slopes(theta)
    return restriction.mean_loss(moved) - restriction.mean_loss(z)
