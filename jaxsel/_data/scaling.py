"""Centring and scaling that keep their digits in any unit."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.numerics import dependence_tolerance, safe_divide, safe_sqrt, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import Array, DTypeLike


class Scaling(Record):
    """How columns were standardised: ``Z = (X - mean) * inverse_scale``.

    Attributes
    ----------
    inverse_scale : Array of shape (p,)
        One over the root mean square about ``mean``; 0 for a constant column.
    total_weight : Array of shape ()
        The sum of the row weights.
    max_rank : Array of shape ()
        Rows of positive weight, less one for the intercept.
    status : Array of shape ()
        ``Status.RUNNING`` unless the data is unusable.
    """

    # The mean is kept in two parts. Products are taken of X - shift, which keeps their digits
    # when means are large. The batch elements of a vmap over weights share the shift, and so share
    # that matrix; each one's own offset is taken off the (k, p) product.
    shift: jax.Array
    offset: jax.Array
    inverse_scale: jax.Array
    total_weight: jax.Array
    max_rank: jax.Array
    status: jax.Array
    fit_intercept: bool = static()

    @property
    def mean(self) -> jax.Array:
        """Weighted column means; zeros without an intercept."""
        return self.shift + self.offset

    @property
    def varies(self) -> jax.Array:
        """The mask of columns that are not constant."""
        return self.inverse_scale > 0

    def apply(self, X: jax.Array) -> jax.Array:
        """Standardise rows."""
        return (X - self.shift[None] - self.offset[None]) * self.inverse_scale[None]

    def finish(self, products: jax.Array, vector_means: jax.Array) -> jax.Array:
        """Turn ``V'W(X - shift)`` into ``V'WZ``."""
        return (products - jnp.outer(vector_means, self.offset)) * self.inverse_scale[None]

    def take(self, columns: jax.Array) -> Self:
        """Return the scaling of some columns; the padding -1 counts as constant."""
        return self.replace(
            shift=take_padded(self.shift, columns),
            offset=take_padded(self.offset, columns),
            inverse_scale=take_padded(self.inverse_scale, columns),
        )


def inverse_scale(shift: jax.Array, offset: jax.Array, size: jax.Array) -> jax.Array:
    """Return one over each column's spread, from the mean and root mean square of X - shift."""
    centred_share = 1 - safe_divide(offset, size) ** 2
    scale = size * safe_sqrt(centred_share)
    above_rounding = scale > epsilon(size) * jnp.abs(shift + offset)
    varies = (centred_share > dependence_tolerance(size)) & above_rounding
    return safe_divide(1, jnp.where(varies, scale, 0))


def standardise_targets(
    y: jax.Array, w: jax.Array, centre: bool, remainder: Array | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return ``(y - mean) / scale``, the mean and one shared scale, for y of shape (n, t).

    The ``remainder`` that y lost when it was rounded is put back once centring has made room.
    """
    mean = jnp.zeros(y.shape[1], y.dtype)
    if centre:
        # One row makes a constant y exactly zero. A product reads it without gathering shards.
        anchor = lax.stop_gradient(jax.nn.one_hot(jnp.argmax(w), len(w), dtype=y.dtype) @ y)
        y = y - anchor[None] if remainder is None else y - anchor[None] + remainder
        offset = w @ y
        y, mean = y - offset[None], anchor + offset
    peak = lax.stop_gradient(jnp.max(jnp.where(w[:, None] > 0, jnp.abs(y), 0)))
    y = safe_divide(y, peak)
    spread = safe_sqrt(jnp.sum(y * w[:, None] * y))
    return safe_divide(y, spread), mean, peak * spread


def _scalings(dtype: DTypeLike) -> tuple[float, float]:
    top = jnp.finfo(dtype).maxexp
    return 2.0 ** (9 * top // 32), 2.0 ** (-3 * top // 8)


def ranged_squares(values: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Square values twice, scaled up and scaled down, so that one of the two is in range."""
    # The barrier stops XLA from squaring first and scaling afterwards.
    up, down = lax.optimization_barrier(
        [jnp.asarray(s, values.dtype) for s in _scalings(values.dtype)]
    )
    ceiling = float(jnp.finfo(values.dtype).max) / 2
    return jnp.minimum(jnp.square(values * up), ceiling), jnp.square(values * down)


def ranged_root(scaled_up: jax.Array, scaled_down: jax.Array) -> jax.Array:
    """Return the root mean square, given the means of both `ranged_squares`."""
    up, down = _scalings(scaled_up.dtype)
    large = safe_sqrt(scaled_down) / down
    return jnp.where(large < 16, safe_sqrt(scaled_up) / up, large)
