"""Huber's loss, at the scale that each model's own residuals call for.

For residuals r and a threshold k, the loss is the least over s of ``b s / 2 + s mean(rho(r / s))``,
where rho is ``u^2 / 2`` up to k and straight from there. That is convex in r and s together, and b
makes s the standard deviation of normal errors. A scale taken from y alone would be far too wide
once a model explains most of y.

References
----------
Huber (1964), "Robust Estimation of a Location Parameter": Proposal 2.
Owen (2007), "A robust hybrid of lasso and ridge regression", on this convex form.
"""

from __future__ import annotations

import math
import numbers

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.branching import repeat_while
from jaxsel._core.numerics import safe_divide, safe_sqrt
from jaxsel._core.pytree import static
from jaxsel._core.types import Array
from jaxsel.losses.family import Family

# Of y's spread. At a scale of 0, as for an exact fit, the loss would have a kink.
_LEAST_SCALE = 1e-4
_FAR = 1000  # spreads from the median
_MOST_ROUNDS = 100

_Search = tuple[jax.Array, jax.Array, jax.Array]  # k s, the one before it, and the rounds


class Huber(Family):
    """A squared loss for small residuals and an absolute one for large, so outliers count little.

    The scale that tells them apart is estimated with the coefficients, for each target. The loss
    has the unit of y, and leaves out the constant that a target adds by lying over a thousand
    spreads from the median.

    If most of y is 0, this loss takes all other targets for outliers; use `Tweedie` instead.

    Parameters
    ----------
    threshold : float, static
        In standard deviations of the errors. The default loses 5% of least squares' efficiency
        where they are normal.
    """

    threshold: float = static(default=1.345, kw_only=False)

    of_residuals = is_robust = True
    is_likelihood = is_canonical = False

    def __post_init__(self) -> None:
        if not (isinstance(self.threshold, numbers.Real) and 0 < self.threshold < math.inf):
            raise ValueError(f"threshold must be a positive number, not {self.threshold!r}.")

    def predictor_shape(self, y: Array) -> tuple[int, ...]:
        return y.shape[1:]

    def on_rows(self, y: jax.Array, w: jax.Array, counts: jax.Array) -> Huber:
        median, spread = jax.vmap(_median_and_spread, (0, None))(*lax.stop_gradient((y, w)))
        return _HuberOnRows(threshold=self.threshold, median=median, unit=spread)

    def weighted_loss(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        return self.on_rows(y, w, w).weighted_loss(z, y, w)

    def curvatures(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        return self.on_rows(y, w, w).curvatures(z, y, w)


class _HuberOnRows(Huber):
    """The same with the (t,) median and spread of some targets, which keep numbers in range."""

    median: jax.Array
    unit: jax.Array

    def best_intercept(self, mean: jax.Array) -> jax.Array:
        return self.median  # where the search for it starts

    @property
    def _normal_mean(self) -> float:
        """The b above: the mean of ``min(u^2, k^2)`` for a standard normal u."""
        k = self.threshold
        tails = math.erfc(k / math.sqrt(2))
        return 1 + (k * k - 1) * tails - k * math.sqrt(2 / math.pi) * math.exp(-k * k / 2)

    def _standardised(
        self, z: jax.Array, y: jax.Array, w: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Return the (t, n) residuals over their scale, and that (t, 1) scale.

        It solves ``mean(min(r^2, k^2 s^2)) = b s^2``. Given the rows within k s, that has a closed
        form; starting from all rows, their set only shrinks.
        """
        k, b = self.threshold, self._normal_mean
        r, most = (
            jnp.where(w[None] > 0, z - y, 0) / self.unit[:, None],
            jnp.finfo(z.dtype).max ** 0.25,
        )
        r = r.clip(-most, most)  # so far out, only the sign counts

        def scale_given(r: jax.Array, w: jax.Array, reach: jax.Array) -> jax.Array:
            within = jnp.abs(r) <= reach
            outside = jnp.where(within, 0, k * k) @ w
            variance = safe_divide(jnp.square(jnp.where(within, r, 0)) @ w, b * w.sum() - outside)
            return jnp.maximum(safe_sqrt(variance), _LEAST_SCALE)[:, None]

        frozen = lax.stop_gradient((r, w))

        def narrowed(state: _Search) -> _Search:
            reach = jnp.minimum(state[0], k * scale_given(*frozen, state[0]))
            return reach, state[0], state[2] + 1

        def goes_on(state: _Search) -> jax.Array:
            return (state[0] < state[1]).any() & (state[2] < _MOST_ROUNDS)

        widest = jnp.full((len(r), 1), jnp.finfo(r.dtype).max, r.dtype)
        reach = repeat_while(goes_on, narrowed, (widest, jnp.inf * widest, jnp.int32(0)))[0]
        scale = scale_given(r, w, reach)
        return r / scale, scale * self.unit[:, None]

    def weighted_loss(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        u, scale = self._standardised(z, y, w)
        k, median, reach = self.threshold, self.median[:, None], _FAR * self.unit[:, None]
        slope, near = jnp.clip(u, -k, k), jnp.clip(y, median - reach, median + reach)
        # A far target adds a constant, which would round away every gain. It is left out.
        is_pulled = (jnp.abs(u) > k) & (u * (y - near) < 0)
        rest = jnp.where(is_pulled, slope * (z - near), slope * (z - y) - k * jnp.abs(y - near))
        each = scale * (self._normal_mean - slope**2) / 2 + rest
        return jnp.where(w[None] > 0, each, 0).sum(axis=0) @ w

    def slopes(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.clip(self._standardised(z, y, w)[0], -self.threshold, self.threshold)

    def curvatures(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        u, scale = self._standardised(z, y, w)
        return jnp.where(jnp.abs(u) <= self.threshold, 1 / scale, 0)


def _median_and_spread(y: jax.Array, w: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the median, and the median of the distances from it that are not 0; else 1."""

    def middle(values: jax.Array, w: jax.Array) -> jax.Array:
        values, w = lax.sort((values, w), num_keys=1)
        return values[jnp.argmax(jnp.cumsum(w) >= w.sum() / 2)]

    distance = jnp.abs(y - (median := middle(y, w)))
    spread = middle(distance, jnp.where(distance > 0, w, 0))
    return median, jnp.where(spread > 0, spread, 1)
