"""Keeping noise out of the greedy order.

Among hundreds of useless columns, dozens lower even the leave-one-out loss by luck. Naive Bayes
sees a column only through its own counts, so those can tell whether it is worth offering at all.
"""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import log_ndtr, xlogy

from jaxsel._core.numerics import safe_divide
from jaxsel._models.etana.belief import normalise

# The useless columns that may be expected to pass: so many, and this share of all that do.
_FALSE_COUNT, _FALSE_SHARE = 0.2, 0.1


def log_p_value(counts: jax.Array, is_ordered: jax.Array | bool) -> jax.Array:
    """Return the log-chance that a useless column has (W, N) counts so far from independence.

    One test is against any difference between the classes. Bins that are in order also get an
    analysis of variance of their ranks, in Bartlett's form: it needs far fewer rows to see a shift.
    """
    by_bin, by_class, n = counts.sum(axis=1), counts.sum(axis=0), counts.sum()
    bins, classes = (jnp.sum(part > 0, dtype=counts.dtype) for part in (by_bin, by_class))
    shares = normalise(by_bin)
    ratio = safe_divide(counts, shares[:, None] * by_class[None])
    # Where cells are small, each of these two overstates the evidence in its own way.
    deviance = jnp.minimum(2 * xlogy(counts, ratio).sum(), jnp.sum(counts * (ratio - 1)))
    any_difference = _chi_squared_tail(deviance, (bins - 1) * (classes - 1))

    rank = jnp.cumsum(shares) - shares / 2 - 0.5
    between = safe_divide(jnp.square(rank @ counts), by_class).sum()
    explained = safe_divide(between, by_bin @ rank**2).clip(max=0.999)
    shift = _chi_squared_tail(-(n - 1 - classes / 2) * jnp.log1p(-explained), classes - 1)
    either = math.log(2) + jnp.minimum(any_difference, shift)
    return jnp.where(is_ordered & (bins > 2), either, any_difference)


def _chi_squared_tail(x: jax.Array, df: jax.Array) -> jax.Array:
    """Return ``log P(chi^2 > x)`` by Wilson and Hilferty's cube root, which needs no loop."""
    df = jnp.maximum(df, 1)
    variance = 2 / (9 * df)
    return log_ndtr((1 - variance - jnp.cbrt(x.clip(min=0) / df)) / jnp.sqrt(variance))


def discoveries(p_values: jax.Array, tested: jax.Array) -> jax.Array:
    """Mark the k least of m tested p-values, for the largest k with ``m p_(k) <= 0.2 + 0.1 k``.

    That is the rule of Benjamini and Hochberg (1995), so many weak effects vouch for each other.
    The added constant leaves a table of a few columns nearly alone.
    """
    expected = jnp.where(tested, p_values * tested.sum(), jnp.inf)
    ranked, k = jnp.sort(expected), jnp.arange(1, len(tested) + 1, dtype=expected.dtype)
    return expected <= jnp.max(jnp.where(ranked <= _FALSE_COUNT + _FALSE_SHARE * k, ranked, -1))
