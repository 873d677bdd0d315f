"""What a stopping rule offers, and how a solver makes one."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.pytree import Record
from jaxsel.etana.plan import Plan


class StoppingRule(Record):
    """Decides, after each feature, whether to answer or to read another."""

    @property
    def follows_order(self) -> bool:
        """Whether all rows read the same stages, as far as each of them goes."""
        return True

    def stops(self, plan: Plan, stage: jax.Array, belief: jax.Array) -> jax.Array:
        """Tell which of (m, N) beliefs stop, having read all that comes before one stage."""
        raise NotImplementedError

    def stops_everywhere(self, plan: Plan) -> jax.Array:
        """Return a mask of stages at which every belief is known to stop."""
        return jnp.zeros_like(plan.opens)

    def alternatives(self) -> list[tuple[jax.Array | bool, "StoppingRule"]]:
        """Return the rules that this one branches between, each with whether it applies."""
        return [(True, self)]

    def choose(self, plan: Plan, stage: jax.Array, state: Any, bought_at: jax.Array) -> jax.Array:
        """Return the stage that each row reads next, or -1, given the belief model's state.

        ``bought_at`` (m, steps) is negative for the features that a row has not bought. It is kept
        only for a rule that does not follow the order.
        """
        belief = plan.model.probabilities(state)
        return jnp.where(plan.offers(stage) & ~self.stops(plan, stage, belief), stage, -1)


class Solver(Record):
    """The settings from which a rule is made."""

    def solve(self, plan: Plan) -> StoppingRule:
        """Return the rule for a plan, at the plan's prices."""
        raise NotImplementedError

    def operations(self, plan: Plan) -> int:
        """Return roughly how much arithmetic that takes, which sets the effort of compiling."""
        return 0


def should_stop(continuation: jax.Array, risk: jax.Array) -> jax.Array:
    """Tell whether ``g(pi) <= A_k(pi)`` to within rounding: the optimal rule, where a tie stops."""
    return continuation >= risk * (1 - 16 * epsilon(risk))
