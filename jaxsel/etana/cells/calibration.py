"""Making beliefs as sure as held-out rows bear out, after each number of values read."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._models.etana.cells import calibrated
from jaxsel._models.loops import fold_where

POWERS = (0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 1.0, 1.2, 1.4, 1.7, 2.0)
_DOUBTS = (0.0002, 0.001, 0.003, 0.01, 0.03, 0.06, 0.12, 0.25, 0.5)
_NEIGHBOUR = 0.4  # the weight of the rows that have read one value more, or one less


def calibration_of(
    proba: jax.Array,
    n_read: jax.Array,
    labels: jax.Array,
    weights: jax.Array,
    prior: jax.Array,
    length: int,
) -> jax.Array:
    """Return the (length, 2) posterior mean of the power and the doubt of `calibrated`.

    ``proba`` (steps, m, N) holds beliefs that rest on ``n_read`` (steps, m) values each; 0 marks
    one that does not count. The weights sum to the effective number of rows.
    """
    powers, doubts = jnp.array(POWERS, proba.dtype), jnp.array(_DOUBTS, proba.dtype)

    def add(step: jax.Array, total: jax.Array) -> jax.Array:
        def chance(power: jax.Array) -> jax.Array:
            tempered = calibrated(proba[step], prior, power, 0)
            return jnp.take_along_axis(tempered, labels[:, None], axis=1)

        doubt = doubts[None, None]
        mixed = (1 - doubt) * jax.vmap(chance)(powers) + doubt * prior[labels][None, :, None]
        by_count = jax.nn.one_hot(n_read[step], length, dtype=proba.dtype) * weights[:, None]
        return total + jnp.einsum("mk,tme->kte", by_count, jnp.log(mixed + 1e-30))

    zeros = jnp.zeros((length, len(powers), len(doubts)), proba.dtype)
    fit = fold_where(n_read.any(axis=1), add, zeros).at[0].set(0)
    counts = jnp.arange(length, dtype=proba.dtype)
    fit = jnp.tensordot(_NEIGHBOUR ** abs(counts[:, None] - counts[None]), fit, 1)
    # Few rows cannot tell a low power from much doubt. The prior favours a power of 1 and no doubt.
    log_prior = -jnp.square(jnp.log(powers))[:, None] - 15 * doubts[None]
    posterior = jax.nn.softmax(fit + log_prior[None], axis=(1, 2))
    means = jnp.stack([posterior.sum(axis=2) @ powers, posterior.sum(axis=1) @ doubts], axis=1)
    return lax.reduce_precision(means, 8, 4)  # the other digits are noise, and rounding
