"""A second pass over the proxies: groups that are real on their own evidence.

Where many columns carry one signal, as genes or sensors do, the first few leave the others little
to gain on the training rows, and they cannot pay for having been chosen by that gain. Yet together
they average out one another's noise, and predict new rows far better. So they are offered again,
in the order of their own evidence. That order does not chase the residual, so it owes no charge
for the choice, and each prefix is judged by its loss on rows left out of the fit.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.branching import select
from jaxsel._core.numerics import safe_divide, take_padded
from jaxsel._core.pytree import Record
from jaxsel.anytime.scores import Scores
from jaxsel.linalg.groups import Groups
from jaxsel.losses.design import standardised
from jaxsel.losses.linear import LinearRestriction
from jaxsel.selection.evidence import Evidence

# In units of deviance: what the pass must gain as a whole, and for each of its purchases.
# The first allows for luck in the order of the proxies; the second ends the pass once classes are
# far apart.
_MARGIN, _LEAST_GAIN = 4.0, 0.05
_VOTING_COLUMNS = 64
_STANDARD_ERRORS = 3.0


class Proxies(Record):
    """What each group would have gained as the first purchase."""

    gain: jax.Array  # 0 for a group that is no proxy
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

    def found_in(self, scores: Scores) -> Self:
        """Take the groups whose scores, before any purchase, are more than luck."""
        assert scores.charges and scores.fall is not None
        is_proxy = scores.charges.discoveries(scores.fall, scores.useful)
        return self.replace(gain=jnp.where(is_proxy, scores.gain, 0), error=scores.error)

    def are_left_after(self, order: jax.Array, n_steps: jax.Array) -> jax.Array:
        """Tell whether some proxy is missing from a prefix of the order."""
        is_bought = jnp.arange(len(order), dtype=jnp.int32) < n_steps
        return jnp.sum(is_bought & (take_padded(self.gain, order) > 0)) < jnp.sum(self.gain > 0)

    def rescored(self, scores: Scores, best_steps: jax.Array) -> Scores:
        """Put the proxies' own gains in the place of the present ones, during the second pass.

        Once they have proved their worth and the classes are apart, the residual holds no noise to
        fit. It then shows the rows near the border, and the proxies that move those are the best.
        """
        gain, error = self.gain, self.error
        if scores.separates is not None:
            both = gain * scores.gain, error * jnp.sqrt(scores.gain) + scores.error * jnp.sqrt(gain)
            reads_border = scores.separates & (best_steps > self.first_step)
            gain, error = select(reads_border, both, (gain, error))
        gain, error = select(self.are_on_offer, (gain, error), (scores.gain, scores.error))
        return scores.replace(gain=gain, error=error)

    def penalty(self, n_steps: jax.Array) -> jax.Array:
        """Return the charge for a prefix, beside its loss on rows left out."""
        bought = (n_steps - self.first_step).astype(self.gain.dtype)
        return jnp.where(bought > 0, _MARGIN + _LEAST_GAIN * bought, 0)


def add_to_the_model(
    gains: jax.Array,
    groups: Groups,
    restriction: LinearRestriction,
    present: jax.Array,
    evidence: Evidence,
) -> jax.Array:
    """Tell whether the best proxies, by their (g,) own gains, say more than a GLM's columns do.

    A column that only echoes those also looks like a proxy, and near separation a log-loss cannot
    tell the two apart. Least squares can, for all at once. The proxies vote, each weighted by its
    covariance with y; that sum must be correlated with y, given the model's ``present`` columns.
    """
    rows, design, w = restriction.objective.rows, restriction.kept, restriction.w[:, None]
    room = min(max(_VOTING_COLUMNS, groups.widest), rows.shape[1])
    Z = standardised(rows, groups.columns_in(groups.best_within(gains, room), room))
    y = jnp.where(w > 0, restriction.y, 0)
    y -= rows.scaling.fit_intercept * (w * y).sum(axis=0, keepdims=True)
    y = safe_divide(y, jnp.abs(y).max())
    basis = design.gram_root(present) @ design.values[1:]
    vote, y = (v - basis.T @ (basis @ (w * v)) for v in (Z.T @ (Z @ (w * y)), y))
    spreads = jnp.sqrt((w * vote**2).sum(axis=0) * (w * y**2).sum(axis=0))
    z = safe_divide((w * vote * y).sum(axis=0), spreads).max() * jnp.sqrt(evidence.effective_size)
    return z > math.sqrt(_STANDARD_ERRORS**2 + 2 * math.log(evidence.n_predictors))
