"""What each candidate would gain, as a fitter reports it and as the evidence then weighs it."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.pytree import Record
from jaxsel.selection.criteria import Charges


class Scores(Record):
    """The forward scores of g groups at one fitted model. Every array has the shape (g,)."""

    score: jax.Array  # what ranks the groups: a gradient's norm, or the square root of a gain
    error: jax.Array  # of rounding in the score; scores that are closer than this tie
    useful: jax.Array  # the mask of groups whose score is more than rounding
    gain: jax.Array  # the expected fall of the loss, which is what a criterion's charges are for
    tested: jax.Array  # what a tolerance is compared with
    explained: jax.Array  # the share of the residual; only categories need it
    # `Candidates.weighed` sets these two.
    retained: jax.Array  # the share of the squared score that is left once categories have paid
    charges: Charges | None = None

    @classmethod
    def of(cls, score: jax.Array, error: jax.Array, useful: jax.Array, gain: jax.Array) -> Self:
        """Return scores that a tolerance tests as they are, and that no evidence has weighed."""
        return cls(
            score=score,
            error=error,
            useful=useful,
            gain=gain,
            tested=score,
            explained=jnp.zeros_like(score),
            retained=jnp.ones_like(score),
        )

    def on_offer(self, eligible: jax.Array) -> jax.Array:
        """Return those of some groups that the evidence allows a price to choose among."""
        return eligible if self.charges is None else self.charges.on_offer(self.gain, eligible)
