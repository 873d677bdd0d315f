"""The few candidates whose estimated gains are replaced by exact ones, a refit at a time.

A step refits at most four doubtful groups whose merit is near the best. FoBa doubts only the
heavy-tailed groups. An anytime order also doubts close rivals, and then goes on to the groups that
the gradient underrates, up to eight refits in all: those with heavy tails, and those that cost more
than the leader. Neither refits a group whose gain looks like noise.
"""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.pytree import Record
from jaxsel.linalg.scores import difference_error, first_best
from jaxsel.selection.criteria import Charges
from jaxsel.selection.scores import Scores

CONTENDING_SHARE = 0.25  # of the best merit, below which an estimate is not worth checking
_MOST_TRIALS = 4


class Shortlist(Record):
    """The scores of g groups for the next choice, and which of them still deserve a refit."""

    scores: Scores  # estimates, and exact where `checked`
    unit: jax.Array  # the score of a gain of 1
    hoped_gain: jax.Array  # which allows for heavy tails, so it may lie far above the estimate
    worth: jax.Array  # turns a gain into a merit; 0 for a group that cannot be chosen
    doubtful: jax.Array  # the mask of groups to check if their merit is near the best
    underrated: jax.Array | None  # the mask of those to check however small their merit seems
    checked: jax.Array
    on_trial: jax.Array  # the group to check next, or -1

    @classmethod
    def empty(cls, n_groups: int, dtype: jnp.dtype, *, has_charges: bool = False) -> Self:
        """Return a shortlist with nothing to check."""
        zeros, none = jnp.zeros(n_groups, dtype), jnp.zeros(n_groups, bool)
        charges = Charges(fair=zeros, clear=zeros, noise=zeros[0]) if has_charges else None
        return cls(
            scores=Scores.of(zeros, zeros, none, zeros).replace(charges=charges),
            unit=zeros[0],
            hoped_gain=zeros,
            worth=zeros,
            doubtful=none,
            underrated=None,
            checked=none,
            on_trial=jnp.int32(-1),
        )

    @property
    def merit(self) -> jax.Array:
        """What ranks the groups for a trial."""
        return self.hoped_gain * self.worth

    def after_trial(self, gain: jax.Array, magnitude: jax.Array) -> Self:
        """Note the exact gain of the group on trial, if any, in a loss of some magnitude."""
        was_tried = jnp.arange(len(self.worth), dtype=jnp.int32) == self.on_trial
        old, root = self.scores, jnp.sqrt(gain)
        unit = self.unit * jnp.sqrt(old.retained)
        scores = old.replace(
            score=jnp.where(was_tried, unit * root, old.score),
            error=jnp.where(was_tried, unit * difference_error(root, magnitude), old.error),
            useful=old.useful & (~was_tried | (gain > 0)),
            gain=jnp.where(was_tried, gain, old.gain),
            tested=jnp.where(was_tried, unit * root, old.tested),
        )
        hoped_gain = jnp.where(was_tried, gain, self.hoped_gain)
        return self.replace(scores=scores, hoped_gain=hoped_gain, checked=self.checked | was_tried)

    def with_next_trial(self) -> Self:
        """Pick the next group to check: first the close rivals, and then the underrated."""
        merit, waiting = self.merit, (self.worth > 0) & ~self.checked

        def best_of(wanted: jax.Array, most_trials: int) -> jax.Array:
            left = wanted & waiting & (self.checked.sum() < most_trials)
            return first_best(merit, 0, left)

        group = best_of(self.doubtful & (merit >= CONTENDING_SHARE * merit.max()), _MOST_TRIALS)
        if self.underrated is not None:
            group = jnp.where(group >= 0, group, best_of(self.underrated, 2 * _MOST_TRIALS))
        return self.replace(on_trial=group)
