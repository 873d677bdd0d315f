"""The backward recursion at a few hundred beliefs, whatever the number of classes.

The cost of going on is the least of many linear functions of the belief, one for each way to
continue. Each stage keeps the function that is least at each of its beliefs. What is kept is an
upper bound everywhere, and exact where the beliefs cover those that can be reached.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.pytree import static
from jaxsel.etana.plan import Plan
from jaxsel.etana.rules import Rule, Solver
from jaxsel.etana.simulate import restart, scattered_beliefs, simulate_beliefs


class PointRule(Rule):
    """For each stage, linear functions whose least is the cost of going on."""

    functions: jax.Array  # (K, N, points)

    def going_on(self, stage: jax.Array, belief: jax.Array) -> jax.Array:
        """Return the expected cost of reading a stage, and doing the best afterwards."""
        return jnp.min(belief @ self.functions[stage], axis=-1)

    def stops(self, plan: Plan, stage: jax.Array, belief: jax.Array) -> jax.Array:
        return plan.outweighs(self.going_on(stage, belief), plan.risk(belief))

    def stops_everywhere(self, plan: Plan) -> jax.Array:
        return self.functions.min(axis=(1, 2)) >= plan.misclassification.max()


class PointSolver(Solver):
    """Backs up one linear function at each belief of a simulation."""

    n_beliefs: int = static()

    def solve(self, plan: Plan) -> PointRule:
        # Real rows also hold beliefs that the model does not foresee.
        scattered = scattered_beliefs(plan, self.n_beliefs // 4)
        beliefs, prices = simulate_beliefs(plan, self.n_beliefs - len(scattered)), plan.prices
        n_stages = jnp.sum(plan.columns >= 0, dtype=jnp.int32)

        def back_up(done: jax.Array, functions: jax.Array) -> jax.Array:
            stage = n_stages - 1 - done
            outcomes = plan.outcomes(stage)
            options = jnp.concatenate([plan.misclassification, functions[stage + 1]], axis=1)
            belief = jnp.concatenate([restart(plan, stage, beliefs[stage]), scattered])
            best = options.T[_first_least((outcomes[:, None] * belief[None]) @ options)]
            function = prices[stage] + sum(outcomes[:, None] * best)
            # Closing a stage that no belief would buy shows that nothing after it is ever read.
            stops = plan.outweighs(jnp.sum(function * belief, axis=1), plan.risk(belief))
            closed = plan.opens[stage] & stops.all()
            return functions.at[stage].set(jnp.where(closed, never[0], function.T))

        shape = (len(prices) + 1, plan.n_classes, self.n_beliefs)
        never = jnp.full(shape, 2 * plan.misclassification.max())
        # The greedy order often ends early, and a stage is far dearer than a wait for the host.
        return PointRule(functions=lax.fori_loop(jnp.int32(0), n_stages, back_up, never)[:-1])


def _first_least(values: jax.Array) -> jax.Array:
    """Return ``argmin`` over the last axis, by two reductions that a CPU vectorises."""
    index = lax.broadcasted_iota(values.dtype, values.shape, values.ndim - 1)
    is_least = values == values.min(axis=-1, keepdims=True)
    return jnp.where(is_least, index, values.shape[-1] - 1).min(axis=-1).astype(jnp.int32)
