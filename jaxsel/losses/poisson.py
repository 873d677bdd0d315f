"""Poisson regression: ``exp(z) - y z + y log y - y``."""

import jax
import jax.numpy as jnp
from jax.scipy.special import xlogy

from jaxsel._core.arrays import epsilon
from jaxsel.losses.family import Family
from jaxsel.losses.glm import GLM


class Poisson(GLM):
    """Half the Poisson deviance under a log link, for non-negative targets."""

    link = "log"

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.sum(jnp.exp(z) - y * z + xlogy(y, jnp.where(y > 0, y, 1)) - y)

    @property
    def _family(self) -> Family:
        def link(mean: jax.Array) -> jax.Array:
            return jnp.log(jnp.where(mean > 0, mean, epsilon(mean)))

        return Family(
            link=link,
            accepts=lambda y: y >= 0,
            magnitude=lambda mean: jnp.sum(mean * (1 + jnp.abs(link(mean)))),
            flattens=True,
            takes_rates=True,
            self_concordant=type(self) is Poisson,
        )
