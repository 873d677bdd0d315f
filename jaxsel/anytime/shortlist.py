"""The candidates whose estimated gains are replaced by exact ones, a refit at a time."""

import functools
from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.pytree import Record
from jaxsel.anytime.scores import Scores
from jaxsel.linalg.scores import difference_error
from jaxsel.losses.shortlist import SHORTLIST, next_to_check
from jaxsel.selection.criteria import Charges


class Shortlist(Record):
    """The (g,) scores for the next choice, and which of them still deserve a refit."""

    scores: Scores
    retained: jax.Array  # the share of a gain that is left once its categories have paid
    worth: jax.Array  # turns a gain into a merit; 0 for a group that cannot be chosen
    merit: jax.Array
    doubtful: jax.Array
    heavy: jax.Array  # whose estimate may be many times too low
    checked: jax.Array

    @classmethod
    def empty(cls, n_groups: int, dtype: jnp.dtype, has_charges: bool) -> Self:
        """Return a shortlist with nothing to check."""
        zeros, none = jnp.zeros(n_groups, dtype), jnp.zeros(n_groups, bool)
        scores = Scores(gain=zeros, useful=none, error=zeros)
        if has_charges:
            charges = Charges(fair=zeros, clear=zeros, noise=zeros[0])
            scores = scores.replace(fall=zeros, charges=charges, separates=none[0])
        return cls(
            scores=scores,
            retained=zeros,
            worth=zeros,
            merit=zeros,
            doubtful=none,
            heavy=none,
            checked=none,
        )

    @property
    def next_group(self) -> jax.Array:
        """The next group to check, or -1: the close rivals, then the heavy-tailed."""
        best_of = functools.partial(next_to_check, self.merit, self.checked, self.worth > 0)
        rival = best_of(self.doubtful)
        return jnp.where(rival >= 0, rival, best_of(self.heavy, most=2 * SHORTLIST, share=0))

    def with_gain(self, group: jax.Array, gain: jax.Array, magnitude: jax.Array) -> Self:
        """Take note of a group's exact gain, a share of ``magnitude``; -1 changes nothing."""
        is_group = jnp.arange(len(self.merit), dtype=jnp.int32) == group
        old, error = self.scores, difference_error(jnp.sqrt(gain), 1.0) * jnp.sqrt(self.retained)
        return self.replace(
            scores=old.replace(
                gain=jnp.where(is_group, gain * self.retained, old.gain),
                useful=old.useful & (~is_group | (gain > 0)),
                error=jnp.where(is_group, error, old.error),
                fall=None if old.fall is None else jnp.where(is_group, gain * magnitude, old.fall),
            ),
            merit=jnp.where(is_group, gain * self.worth, self.merit),
            checked=self.checked | is_group,
        )
