"""Cox's partial likelihood, with Efron's treatment of ties.

Rows are sorted once, from the latest time back, so that each risk set is a running sum. For a
time at which d events fall, let R be the sum of ``w exp(z)`` over those at risk, and q the share
of it that survives. Each of those events then costs

    log R + mean(log(1 - l (1 - q) / d) for l in range(d)) - z.

References
----------
Cox (1972), "Regression Models and Life-Tables".
Efron (1977), "The Efficiency of Cox's Likelihood Function for Censored Data".
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.numerics import safe_divide, take_padded
from jaxsel._core.types import Array, Scalar
from jaxsel._data.matrix import MatrixLike
from jaxsel._models.survival import read_survival, require_events
from jaxsel.losses.family import Family
from jaxsel.losses.objective import Objective, PerRow

# Stirling's series, from its highest power down. It has 13 digits from an argument of 9.
_STIRLING, _SHIFT = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12), 8
_RECURRENCE = np.append(np.ones(_SHIFT), 0.5)  # a logarithm for each step, and Stirling's half
_SMALL, _TERMS = 0.05, 12


class Cox(Family):
    """Minus the log partial likelihood for one unit of weight, with Efron's treatment of ties.

    y is a structured array of (event, time), as in scikit-survival, or two such columns. The event
    is false for a row that was censored at its time. The linear predictor is a log hazard ratio
    against the mean row, so there is no intercept. A criterion counts events, not rows.

    Notes
    -----
    A weight that is a count stands for so many tied rows. Risk sets span all rows, so devices that
    share the rows exchange the linear predictor at every step of a refit.

    An estimator's survival curves also treat ties by Efron's method. They are steps at its
    ``event_times_``, and end at the longest time in training. If those times and the models of the
    path would make over about 4 million hazards, it keeps evenly spaced ranks of the times, and at
    least 4096.
    """

    valid_targets = "an event of 0 or 1, and then a time of at least 0"
    has_baseline = flattens = is_likelihood = True
    is_canonical = False

    def read(self, y: PerRow) -> PerRow:
        return y if y is None or isinstance(y, jax.Array) else read_survival(y)

    def bind(
        self, X: MatrixLike, y: PerRow, weights: PerRow, ridge: Scalar, fit_intercept: bool
    ) -> Objective:
        if isinstance(y := self.read(y), np.ndarray):
            require_events(y, np.ones(len(y)))
        return super().bind(X, y, weights, ridge, fit_intercept)

    def accepts(self, y: Array) -> Array:
        return ((y[:, :1] == 0) | (y[:, :1] == 1)) & (y >= 0)

    def encode(self, y: jax.Array) -> jax.Array:
        if y.shape[1:] != (2,):
            raise ValueError(f"y has shape {y.shape}, but needs the two columns (event, time).")
        return y.T

    def on_rows(self, y: jax.Array, w: jax.Array, counts: jax.Array) -> Cox:
        is_event, place = (y[0] == 1) & (w > 0), jnp.arange(len(w), dtype=jnp.int32)
        time, is_event, order = lax.sort((-lax.stop_gradient(y[1]), is_event, place), num_keys=2)
        ends_a_time = jnp.append(time[1:] != time[:-1], True)
        last = lax.cummin(jnp.where(ends_a_time, place, len(w)), reverse=True)
        # Within a time the censored come first, so the survivors end just before its first event.
        is_boundary = ~is_event | ends_a_time
        before = jnp.append(jnp.int32(-1), lax.cummax(jnp.where(is_boundary, place, -1))[:-1])
        events = jnp.cumsum(jnp.where(is_event, counts[order], 0))
        return _CoxOnRows(
            order=order,
            is_event=is_event,
            last=last,
            before=before,
            n_tied=jnp.maximum(events[last] - take_padded(events, before), 1),
            n_events=events[-1],
            n=counts.sum(),
        )

    def weighted_loss(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        return self.on_rows(y, w, (w > 0).astype(w.dtype)).weighted_loss(z, y, w)

    def curvatures(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        """Return each row's expected number of events, which bounds its second derivative."""
        return jnp.maximum(self.slopes(z, y, w) + y[:1] * (w > 0)[None], 0)

    def best_intercept(self, mean: jax.Array) -> jax.Array:
        return jnp.zeros(1, mean.dtype)

    def cancelling_size(self, mean: jax.Array) -> jax.Array:
        return mean[0]


class _CoxOnRows(Cox):
    """The same with the risk sets of some rows. Arrays are in `order`, the latest first."""

    order: jax.Array
    is_event: jax.Array
    last: jax.Array  # the last place in each row's risk set
    before: jax.Array  # for an event, the last place among those who outlive it; or -1
    n_tied: jax.Array  # the events at its time, each row counted as often as it was observed
    n_events: jax.Array
    n: jax.Array

    def accepts(self, y: Array) -> Array:
        return super().accepts(y) & (self.n_events > 0)

    def count(self, n: jax.Array) -> jax.Array:
        return self.n_events

    def weighted_loss(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        z, w = z[0, self.order], w[self.order]
        peak, sums = _running_sums(z, w)
        top, at_risk = peak[self.last], jnp.where(self.is_event, sums[self.last], 1)
        outlive = take_padded(sums, self.before) * jnp.exp(jnp.minimum(peak[self.before] - top, 0))
        is_tied = self.is_event & (self.n_tied > 1)
        ties = _efron(jnp.where(is_tied, outlive / at_risk, 1), self.n_tied)
        each = jnp.log(self.n * at_risk) + (top - z) + jnp.where(is_tied, ties, 0)
        return jnp.where(self.is_event, each, 0) @ w


def _running_sums(z: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the running maximum m of z, and the running sum of ``w exp(z - m)``.

    Under one maximum for all, a row of high risk would round the later risk sets to zero. Sums
    with a unit of their own are joined in log n doublings (Hillis and Steele, 1986).
    """
    n, frozen = len(z), lax.stop_gradient(z)
    peak = lax.cummax(jnp.where(w > 0, frozen, frozen.min()))
    earlier_peaks = jnp.pad(peak, (n, 0), mode="edge")

    def doubled(sums: jax.Array, lag: jax.Array) -> tuple[jax.Array, None]:
        earlier, unit = (
            lax.dynamic_slice_in_dim(own, n - lag, n)
            for own in (jnp.pad(sums, (n, 0)), earlier_peaks)
        )
        return sums + earlier * jnp.exp(unit - peak), None

    lags = 2 ** jnp.arange((n - 1).bit_length(), dtype=jnp.int32)
    return peak, lax.scan(doubled, w * jnp.exp(jnp.where(w > 0, z - peak, 0)), lags)[0]


def _efron(q: jax.Array, d: jax.Array) -> jax.Array:
    """Return the mean of ``log(1 - l u)`` over l in range(d), for ``u = (1 - q) / d``.

    A weight may stand for any number of events, so the sum is taken in closed form, as
    ``log Gamma(x + d) - log Gamma(x) + d log u`` with ``x = 1 + q / u``. Those terms are huge and
    cancel. So x is first raised by the recurrence, and Stirling's series is subtracted by hand.
    """
    u = (1 - q) / d

    inverse = u[None] / (q[None] + np.arange(1, _SHIFT + 2, dtype=q.dtype)[:, None] * u[None])
    r, far = inverse[-1], (_SHIFT + 1) * u  # row k of the inverse is 1 / (x + k)
    ends = jnp.stack([r, u / (1 + far)])
    tails = ends * jnp.polyval(jnp.array(_STIRLING, q.dtype), ends * ends)
    rest = tails[1] - tails[0] - _RECURRENCE.astype(q.dtype) @ jnp.log1p(d[None] * inverse)
    return _log1p_over(d * r) - 1 + jnp.log1p(far) + rest / d


def _log1p_over(x: jax.Array) -> jax.Array:
    """Return ``log(1 + x) / x``, with derivatives that keep their digits near 0."""
    series = jnp.array([1 / k for k in range(_TERMS, 0, -1)], x.dtype)
    is_small = x < _SMALL
    near = jnp.polyval(series, -jnp.where(is_small, x, 0))
    return jnp.where(is_small, near, safe_divide(jnp.log1p(x), jnp.where(is_small, 1, x)))
