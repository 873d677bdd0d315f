"""Telling whether rounding, and not the data, ended a run.

Least squares works on the Gram matrix, where the residual is ``1 - explained``. Once nearly all of
y is explained, that difference has few digits left, and a column that matters shows no gain.

A gain under 10 epsilons of the residual counts as nothing. Once the residual is under 1000 epsilons
of y's variance, so does a gain under 10 epsilons of that variance. A criterion sees no residual
under 100 epsilons, and takes a column of noise to gain at least a quarter of one.

Other losses have a floor too, at 10 epsilons of the loss without features; large counts reach it.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.batching import sum_over_tiles
from jaxsel._core.numerics import gain_tolerance, resolution, rounding_floor, set_padded
from jaxsel._data.views import LazyGram
from jaxsel.selection.evidence import Evidence

_COLUMNS_AT_A_TIME = 32  # so that a sparse X is never dense as a whole


def least_gain(unexplained: jax.Array) -> jax.Array:
    """Return the share of y under which a gain of least squares counts as nothing.

    It is relative to what is left, so a good fit can still see the gains that noise would bring,
    which a criterion must. Only at the floor may all that is left be rounding.
    """
    at_floor = unexplained < rounding_floor(unexplained)
    return gain_tolerance(unexplained) * jnp.where(at_floor, 1, unexplained)


def is_lost_in_rounding(fit: Evidence, magnitude: jax.Array) -> jax.Array:
    """Tell whether float32 may hide a gain that BIC would accept, in a loss of some magnitude."""
    is_hidden = 2 * gain_tolerance(magnitude) * magnitude > fit.noise * jnp.log(fit.n)
    return is_hidden & (fit.noise > 0) & (magnitude.dtype == np.float32)


def may_be_at_floor(unexplained: jax.Array) -> bool:
    """Tell whether a run with these shares of y unexplained needs `hides_a_column`.

    Outside a transformation the shares are known, so an ordinary fit never compiles that check.
    Inside one it is spared in float64, whose floor measured data does not reach.
    """
    if is_traced(unexplained):
        return unexplained.dtype == np.float32
    return bool(np.min(np.asarray(unexplained)) < rounding_floor(unexplained))


def residuals_of(view: LazyGram, columns: jax.Array, weights: jax.Array) -> jax.Array:
    """Return the (n, t) residuals of a standardised model, taken from the rows."""

    def fitted(once: jax.Array, columns: jax.Array, weights: jax.Array) -> jax.Array:
        return view.rows.take(columns) @ (once[:, None] * weights)

    once = (columns >= 0).astype(weights.dtype)
    fit = sum_over_tiles(fitted, once, columns, weights, size=_COLUMNS_AT_A_TIME)
    return view.standardised_targets()[0] - fit


def hides_a_column(
    view: LazyGram, columns: jax.Array, weights: jax.Array, optional: jax.Array, n: jax.Array
) -> jax.Array:
    """Tell whether a model of (k, t) standardised weights lacks a column that matters.

    Its residual is taken afresh from the rows, where small values keep their digits, and tested
    against each ``optional`` column, on the evidence of an effective number n of observations.
    """
    residual = residuals_of(view, columns, weights)
    gains = jnp.square(view.rows.correlate(residual)).sum(axis=0)
    chosen = set_padded(jnp.zeros(len(gains), bool), columns, True)
    best = jnp.where(optional & ~chosen, gains, 0).max()
    # The chosen columns would gain nothing but for rounding, so they show how large it is.
    blur = resolution(weights) * jnp.abs(weights).sum()
    rounding = 16 * jnp.where(chosen, gains, 0).max() + blur**2
    variance = view.rows.weights @ jnp.square(residual).sum(axis=1)
    tried = jnp.maximum(view.scaling.varies.sum(dtype=n.dtype), 1)  # padding does not count
    return best > rounding + 2 * jnp.log(n * tried) / n * variance  # past what luck gives
