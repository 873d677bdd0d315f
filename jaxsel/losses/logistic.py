"""Logistic regression: ``log(1 + exp(z)) - y z``."""

import jax
import jax.numpy as jnp
from jax.scipy.special import logit

from jaxsel._core.arrays import epsilon
from jaxsel.losses.family import Family
from jaxsel.losses.glm import GLM


class Logistic(GLM):
    """Binary log-loss, for targets of 0 and 1 or probabilities between them."""

    link = "logit"

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.sum(
            jax.nn.softplus(jnp.where(y > 0.5, -z, z)) + jnp.where(y > 0.5, 1 - y, -y) * z
        )

    @property
    def _family(self) -> Family:
        own = type(self) is Logistic
        return Family(
            link=lambda mean: logit(jnp.clip(mean, epsilon(mean), 1 - epsilon(mean))),
            accepts=lambda y: (y >= 0) & (y <= 1),
            separates=lambda z, y: jnp.all(jnp.where(z > 0, y == 1, (z < 0) & (y == 0))),
            flattens=True,
            self_concordant=own,
            takes_rates=True,
            usual_curvature=1 / 4,
            slope=_slope if own else None,
            curvature=_curvature if own else None,
        )


def _slope(z: jax.Array, y: jax.Array) -> jax.Array:
    """Return ``sigmoid(z) - y``, from the side on which a well-fitted row keeps its digits."""
    return jnp.where(y > 0.5, (1 - y) - jax.nn.sigmoid(-z), jax.nn.sigmoid(z) - y)


def _curvature(z: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.eye(len(z), dtype=z.dtype) * (jax.nn.sigmoid(z) * jax.nn.sigmoid(-z))[None]
