"""The selection scores of cost-sensitive group sequencing, and Doubling's constraint.

Columns are standardised. S is the set of selected groups, ``C = X'X / n + ridge I``, and
``r_g = X_g' (y - X_S w) / n`` is the gradient in group g, given here for all columns as (t, p).

References
----------
.. [1] Hu, Grubb, Bagnell and Hebert (2016), "Efficient Feature Group Sequencing for Anytime
   Linear Prediction".
"""

import jax
import jax.numpy as jnp

from jaxsel._core.pytree import Record
from jaxsel._models.prices import with_slack
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.scores import first_best, projection_scores
from jaxsel.linalg.span import Span
from jaxsel.selection.criteria import Charges

Whiteners = tuple[jax.Array | None, ...]


class Scores(Record):
    """What each group would gain, as a share of the initial loss."""

    gain: jax.Array
    useful: jax.Array
    error: jax.Array  # of rounding, in the root of the gain
    # Under a criterion: how far each group is expected to lower the loss, and how far it must.
    fall: jax.Array | None = None
    charges: Charges | None = None
    separates: jax.Array | None = None  # whether the classes leave less loss than a clear gain

    def on_offer(self, eligible: jax.Array) -> jax.Array:
        """Return those of some groups that the evidence allows a price to choose among."""
        if self.charges is None or self.fall is None:
            return eligible
        return self.charges.on_offer(self.fall, eligible)


def forward_regression_gain(
    groups: Groups, span: Span, usable: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return CS-G-FR's gain [1]_ for least squares, and how much it magnifies rounding.

    ``2 (F(S + g) - F(S)) = r_g' inv(C_gg - C_gS inv(C_SS) C_Sg) r_g``, for the explained
    variance F. The span keeps that Schur complement up to date, so no candidate is refitted.
    """
    return span.group_gains(groups, usable)


def omp_gain(groups: Groups, whiteners: Whiteners, gradient: jax.Array) -> jax.Array:
    """Return CS-G-OMP's gain [1]_, ``r_g' pinv(X_g'X_g / n) r_g``: the whitened gradient's norm."""
    return projection_scores(groups, whiteners, gradient)


def no_whiten_gain(groups: Groups, gradient: jax.Array) -> jax.Array:
    """Return ``sum(r_g^2)``, the baseline [1]_ that overrates groups of similar columns."""
    return groups.sum(jnp.square(gradient).sum(axis=0))


def single_gain(groups: Groups, gradient: jax.Array) -> jax.Array:
    """Return ``max(r_g^2)``, the baseline [1]_ that judges a group by its best column."""
    return groups.max(jnp.square(gradient).sum(axis=0))


def best_gain_per_cost(
    gain: jax.Array, error: jax.Array, inverse_root_cost: jax.Array, eligible: jax.Array
) -> jax.Array:
    """Return the greedy choice [1]_, ``argmax gain(g) / c(g)`` over the eligible groups, or -1.

    Square roots are compared, as ``error`` bounds their rounding; a tie goes to the first group.
    """
    assert gain.shape == inverse_root_cost.shape == eligible.shape
    return first_best(jnp.sqrt(gain) * inverse_root_cost, error * inverse_root_cost, eligible)


def doubling_constraint(
    costs: jax.Array, limit: jax.Array, eligible: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Keep the groups with ``c(g) <= c(S)``, the limit, so that the total at most doubles [1]_.

    The paper assumes that one exists. If none does, keep the cheapest; the flag then says so.
    """
    cheapest = jnp.min(jnp.where(eligible, costs, jnp.inf))
    allowed = costs <= with_slack(jnp.maximum(limit, cheapest))
    return eligible & allowed, cheapest > with_slack(limit)
