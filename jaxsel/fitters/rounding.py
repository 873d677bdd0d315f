"""Telling whether rounding, and not the data, ended a run.

Least squares works on the Gram matrix, where the residual is ``1 - explained``. Once nearly all of
y is explained, that difference has few digits left, and a column that matters shows no gain.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.arrays import is_traced
from jaxsel._core.branching import first_status, when
from jaxsel._core.numerics import gain_tolerance, resolution, rounding_floor, set_padded
from jaxsel._core.status import Status
from jaxsel._data.views import LazyGram
from jaxsel.selection.evidence import Evidence, residuals_of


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
    """Tell whether a run with these shares of y unexplained needs `status_at_floor`.

    Outside a transformation the shares are known, so an ordinary fit never compiles that check.
    Inside one it is spared in float64, whose floor measured data does not reach.
    """
    if is_traced(unexplained):
        return unexplained.dtype == np.float32
    return bool(np.min(np.asarray(unexplained)) < rounding_floor(unexplained))


def status_at_floor(
    status: jax.Array,
    view: LazyGram,
    columns: jax.Array,
    weights: jax.Array,
    *,
    n: jax.Array,
    unexplained: jax.Array,
    optional: jax.Array,
    stopped_itself: jax.Array,
) -> jax.Array:
    """Return ``Status.ROUNDING`` if a run left out a column that matters; else its own status.

    The model has (k, t) standardised ``weights`` on ``columns``. Its residual is taken afresh from
    the rows, where small values keep their digits, and tested against each ``optional`` column,
    on the evidence of an effective number ``n`` of observations.
    """
    view, weights = lax.stop_gradient((view, weights))
    rows, (_, p) = view.rows, view.shape

    def hides_a_column(_: jax.Array) -> jax.Array:
        residual = residuals_of(view, columns, weights)
        gains = jnp.square(rows.correlate(residual)).sum(axis=0)
        chosen = set_padded(jnp.zeros(p, bool), columns, True)
        best = jnp.where(optional & ~chosen, gains, 0).max()
        # The chosen columns would gain nothing but for rounding, so they show how large it is.
        blur = resolution(weights) * jnp.abs(weights).sum()
        rounding = 16 * jnp.where(chosen, gains, 0).max() + blur**2
        variance = rows.weights @ jnp.square(residual).sum(axis=1)
        tried = jnp.maximum(view.scaling.varies.sum(dtype=n.dtype), 1)  # padding does not count
        return best > rounding + 2 * jnp.log(n * tried) / n * variance  # past what luck gives

    suspect = stopped_itself & (unexplained < rounding_floor(unexplained))
    is_hidden = suspect & when(suspect, hides_a_column, jnp.array(False))
    return first_status((is_hidden, Status.ROUNDING), otherwise=status)
