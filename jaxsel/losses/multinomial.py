"""Multinomial logistic regression: ``logsumexp(z) - y'z``."""

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.checks import check_count
from jaxsel._core.pytree import static
from jaxsel._core.types import Array
from jaxsel.losses.family import Family
from jaxsel.losses.glm import GLM


class Multinomial(GLM):
    """Multiclass log-loss, for labels from 0 or for rows of class probabilities.

    Parameters
    ----------
    n_classes : int, static
    """

    n_classes: int = static()
    link = "softmax"

    def __post_init__(self) -> None:
        check_count("n_classes", self.n_classes, minimum=2)

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return -jnp.sum(y * jax.nn.log_softmax(z))

    @property
    def _family(self) -> Family:
        def link(mean: jax.Array) -> jax.Array:
            logs = jnp.log(jnp.maximum(mean, epsilon(mean)))
            return logs - logs.mean()

        def accepts(y: Array) -> Array:
            return (y >= 0) & (y <= 1) if y.ndim == 2 else (y >= 0) & (y < n) & (y == y.round())

        def separates(z: jax.Array, y: jax.Array) -> jax.Array:
            return jnp.max(jnp.where(y == 1, z, -jnp.inf)) > jnp.max(jnp.where(y == 1, -jnp.inf, z))

        n, own = self.n_classes, type(self) is Multinomial
        return Family(
            link,
            accepts,
            separates=separates,
            flattens=True,
            self_concordant=own,
            n_classes=n,
            takes_rates=True,
            usual_curvature=(n - 1) / n**2,
            slope=_slope if own else None,
            curvature=_curvature if own else None,
            variances=_variances if own else None,
            bends=_bends if own else None,
        )


def _slope(z: jax.Array, y: jax.Array) -> jax.Array:
    return y.sum() * jax.nn.softmax(z) - y


def _variances(z: jax.Array, y: jax.Array) -> jax.Array:
    p = jax.nn.softmax(z)
    return y.sum() * p * (1 - p)


def _bends(z: jax.Array, y: jax.Array, directions: jax.Array) -> jax.Array:
    """Return each direction's variance under the softmax, rounded down."""
    p = jax.nn.softmax(z)
    second = (1 - 8 * epsilon(z)) * (jnp.square(directions) @ p)
    return y.sum() * jnp.maximum(second - jnp.square(directions @ p), 0)


def _curvature(z: jax.Array, y: jax.Array) -> jax.Array:
    p = jax.nn.softmax(z)
    # The barrier keeps XLA from summing y anew for every entry.
    scaled = jax.lax.optimization_barrier(y.sum() * p)
    return (jnp.eye(len(p), dtype=p.dtype) - p[None]) * scaled[:, None]
