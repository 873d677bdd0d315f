"""When a gap in a column is evidence, as where a test is ordered only for those who seem ill."""

import jax
import jax.numpy as jnp

from jaxsel._core.numerics import safe_divide
from jaxsel.etana.models.bins import cut_gain

_ALIKE = 0.5  # the correlation above which two columns are taken to go missing for one reason


def gaps_tell(counts: jax.Array) -> jax.Array:
    """Tell from (W + 1, N) counts whether the classes differ in how often the column is missing.

    The deviance must exceed ``log n + 2 (N - 1)``, which chance does for a few columns in 1000.
    """
    totals = counts.sum(axis=0)
    deviance = 2 * cut_gain(jnp.zeros_like(totals), counts[-1], totals)
    return deviance > jnp.log(jnp.maximum(totals.sum(), 2)) + 2 * (jnp.sum(totals > 0) - 1)


def missing_share(counts: jax.Array) -> jax.Array:
    """Return the share of rows in which the column is missing."""
    return safe_divide(counts[-1].sum(), counts.sum())


def gap_chances(counts: jax.Array, tells: jax.Array) -> jax.Array:
    """Return the (N,) chance of a gap in each class, which is the same in all unless gaps tell.

    Smoothing adds two rows, as add-one would, but at the overall share: a rare class must not seem
    to have many gaps because it has few rows.
    """
    share = missing_share(counts)
    return jnp.where(tells, (counts[-1] + 2 * share) / (counts.sum(axis=0) + 2), share)


def repeat_earlier_gaps(is_gap: jax.Array, mass: jax.Array) -> jax.Array:
    """Mark the columns of an (n, K) mask that, within a class, go missing with an earlier one.

    A panel of tests is ordered as a whole, and naive Bayes would count that fact once for each.
    ``mass`` (n, N) holds each row's weight under its class.
    """
    gaps = is_gap.astype(mass.dtype)
    means = safe_divide(mass.T @ gaps, mass.sum(axis=0)[:, None])
    residuals = gaps - (mass > 0).astype(mass.dtype) @ means
    covariance = (residuals * mass.sum(axis=1, keepdims=True)).T @ residuals
    spread = jnp.sqrt(jnp.diag(covariance))
    # The second term keeps rounding out, where the class alone decides the gaps.
    are_alike = abs(covariance) > _ALIKE * spread[:, None] * spread[None] + 1e-6 * mass.sum()
    return jnp.tril(are_alike, -1).any(axis=1)
