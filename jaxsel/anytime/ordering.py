"""An order of groups, and the paper's choice of the next one.

References
----------
Hu, Grubb, Bagnell and Hebert (2016), "Efficient Feature Group Sequencing for Anytime Linear
Prediction".
"""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.branching import first_status
from jaxsel._core.numerics import set_padded
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._core.types import Array
from jaxsel._models.prices import with_slack
from jaxsel.linalg.scores import first_best
from jaxsel.selection.scores import Scores


class Ordering(Record):
    """The groups selected so far."""

    order: jax.Array  # padded with -1
    forced: jax.Array  # the mask of steps at which Doubling could afford nothing
    n_steps: jax.Array
    limit: jax.Array  # on that number; it may lie above or below the length of the arrays
    remaining: jax.Array  # the mask of groups that could still be selected
    status: jax.Array

    @classmethod
    def start(
        cls, n_slots: int, limit: Array | int, choosable: jax.Array, status: jax.Array
    ) -> Self:
        """Return the empty order."""
        return cls(
            order=jnp.full(n_slots, -1, jnp.int32),
            forced=jnp.zeros(n_slots, bool),
            n_steps=jnp.int32(0),
            limit=jnp.asarray(limit, jnp.int32),
            remaining=choosable,
            status=status,
        )

    @property
    def is_running(self) -> jax.Array:
        return self.status == Status.RUNNING

    def ended(self, *cases: tuple[jax.Array, jax.Array | int]) -> Self:
        """End a running order with the status of the first case that holds, if any does."""
        status = first_status(*cases, otherwise=Status.RUNNING)
        return self.replace(status=jnp.where(self.is_running, status, self.status))

    def appended(self, group: jax.Array, is_forced: jax.Array) -> Self:
        """Return the order with one more group, unless that is -1."""
        slot = jnp.where(group >= 0, self.n_steps, -1)
        return self.replace(
            order=set_padded(self.order, slot, group),
            forced=set_padded(self.forced, slot, is_forced),
            n_steps=self.n_steps + (group >= 0).astype(jnp.int32),
            remaining=set_padded(self.remaining, group, False),
        )

    def cut(self, n_steps: jax.Array) -> Self:
        """Return a prefix of the order."""
        stays = jnp.arange(len(self.order), dtype=jnp.int32) < n_steps
        return self.replace(
            order=jnp.where(stays, self.order, -1),
            forced=self.forced & stays,
            n_steps=n_steps,
            remaining=set_padded(self.remaining, jnp.where(stays, -1, self.order), True),
        )

    @property
    def last_status(self) -> jax.Array:
        """The status that says why an order which no criterion has cut ends where it does."""
        return first_status(
            (self.status >= Status.STEP_CAP, self.status),
            (~self.remaining.any(), Status.COMPLETE),
            (self.is_running, Status.SIZE_REACHED),
            otherwise=self.status,
        )


def inverse_root_cost(costs: jax.Array, exponent: jax.Array) -> jax.Array:
    """Return ``c(g)^(-exponent / 2)``, relative to the cheapest group so as not to overflow."""
    return (costs.min() / costs) ** (exponent / 2)


def best_gain_per_cost(
    scores: Scores, costs: jax.Array, exponent: jax.Array, eligible: jax.Array
) -> jax.Array:
    """Return the greedy choice, ``argmax gain(g) / c(g)`` over the eligible groups, or -1.

    Square roots are compared, as their rounding error is known; a tie goes to the first group.
    """
    factor = inverse_root_cost(costs, exponent)
    return first_best(scores.score * factor, scores.error * factor, eligible)


def doubling_constraint(
    costs: jax.Array, limit: jax.Array, eligible: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Keep the groups with ``c(g) <= c(S)``, the limit, so that the total at most doubles.

    The paper assumes that one exists. If none does, keep the cheapest; the flag then says so.
    """
    cheapest = jnp.min(jnp.where(eligible, costs, jnp.inf))
    allowed = costs <= with_slack(jnp.maximum(limit, cheapest))
    return eligible & allowed, cheapest > with_slack(limit)
