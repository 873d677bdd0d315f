"""Taking least-squares fits of class indicators, which can leave [0, 1], for probabilities."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.types import Array

LEAST_PROBABILITY = 1e-6


def log_loss(fit: jax.Array, y: jax.Array, least: Array) -> jax.Array:
    """Return minus the Bernoulli log-likelihood, where both arguments have had 1/2 taken off."""
    return -jnp.log(_likelihood(fit, y, least))


def rough_log_loss_rise(
    before: jax.Array, after: jax.Array, y: jax.Array, least: Array
) -> jax.Array:
    """Return the change in `log_loss` between two fits, in float32, where a logarithm is cheap."""
    old = _likelihood(before, y, least)
    return -jnp.log1p(((_likelihood(after, y, least) - old) / old).astype(jnp.float32))


def _likelihood(fit: jax.Array, y: jax.Array, least: Array) -> jax.Array:
    return jnp.clip(0.5 + 2 * y * fit, least, 1 - least)


def nearest_probabilities(fit: np.ndarray) -> np.ndarray:
    """Project (m,) or (m, classes) fits onto the simplex, in NumPy; for two classes this clips.

    The projection is ``max(fit - t, 0)`` for the t that makes a row sum to 1, so it keeps the
    likeliest class. Models that were stored without a `link` answer so.
    """
    fit = np.column_stack([1 - fit, fit]) if fit.ndim == 1 else fit
    fit = fit - fit.max(axis=1, keepdims=True)
    counts = np.arange(1, fit.shape[1] + 1, dtype=fit.dtype)
    t = np.max((np.cumsum(-np.sort(-fit), axis=1) - 1) / counts, axis=1, keepdims=True)
    shares = np.clip(fit - t, LEAST_PROBABILITY, 1 - LEAST_PROBABILITY)
    return shares / shares.sum(axis=1, keepdims=True)
