"""A second pass over the markers: groups that are real on their own evidence.

Where many columns carry one signal, as genes or sensors do, the first few leave the others little
to gain on the training rows, and they cannot pay for having been chosen by that gain. Yet together
they average out one another's noise, and predict new rows far better. So they are offered again,
in the order of their own evidence. That order does not chase the residual, so it owes no charge
for the choice, and each prefix is judged by its loss on rows left out of the fit.
"""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.pytree import Record

# In units of deviance: what the pass must gain as a whole, and for each of its purchases.
# The first keeps out markers that only echo the model's own columns; the second ends the pass
# once classes are far apart.
_MARGIN, _LEAST_GAIN = 4.0, 0.05


class Markers(Record):
    """What each group would have gained as the first purchase."""

    gain: jax.Array  # 0 for a group that is no marker
    error: jax.Array  # of rounding, in the root of the gain
    first_step: jax.Array  # the length of the order when the second pass began; -1 before that

    @classmethod
    def unknown(cls, n_groups: int, dtype: jnp.dtype) -> Self:
        """Return the state before any group is scored."""
        zeros = jnp.zeros(n_groups, dtype)
        return cls(gain=zeros, error=zeros, first_step=jnp.int32(-1))

    @property
    def are_on_offer(self) -> jax.Array:
        """Whether the second pass has begun."""
        return self.first_step >= 0

    def penalty(self, n_steps: jax.Array) -> jax.Array:
        """Return the charge for a prefix, beside its loss on rows left out."""
        bought = (n_steps - self.first_step).astype(self.gain.dtype)
        return jnp.where(bought > 0, _MARGIN + _LEAST_GAIN * bought, 0)
