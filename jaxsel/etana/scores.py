"""What a column is worth on its own, from its (W + 1, N) counts."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.numerics import safe_divide
from jaxsel.etana.bins import likelihoods, missing_share


def variance_score(counts: jax.Array, edges: jax.Array, prior: jax.Array) -> jax.Array:
    """Return the variance of the likelihoods across classes, summed over the bins."""
    return jnp.var(likelihoods(counts, edges), axis=1).sum()


def error_score(counts: jax.Array, edges: jax.Array, prior: jax.Array) -> jax.Array:
    """Return both error rates of each class against the rest, summed over the classes."""
    likelihood = likelihoods(counts, edges)
    joint = likelihood * prior[None]
    answers = jax.nn.one_hot(jnp.argmax(coarsen(joint), axis=1), len(prior), dtype=prior.dtype)
    misses = (1 - answers) * likelihood
    false_alarms = safe_divide(answers * (joint.sum(axis=1)[:, None] - joint), 1 - prior[None])
    return jnp.sum(misses + false_alarms)


def gain_score(counts: jax.Array, edges: jax.Array, prior: jax.Array) -> jax.Array:
    """Return the fall in the training log-loss from reading this column alone."""
    likelihood = likelihoods(counts, edges)
    share = safe_divide(counts[:-1], counts[:-1].sum(axis=0)[None]) * prior[None]
    ratio = safe_divide(likelihood, (likelihood * prior[None]).sum(axis=1)[:, None])
    return (1 - missing_share(counts)) * jnp.sum(share * jnp.log(jnp.where(share > 0, ratio, 1)))


def coarsen(scores: jax.Array) -> jax.Array:
    """Drop the last digits, so that scores which differ by rounding alone tie."""
    info = jnp.finfo(scores.dtype)
    return lax.reduce_precision(scores, info.nexp, 3 * info.nmant // 4)
