"""Point-based value iteration: the backward recursion at a few hundred beliefs, for any N.

The continuation cost is the least of many linear functions of the belief, the alpha vectors: one
for each way to continue. Each stage keeps the one that is least at each of its beliefs. That is an
upper bound everywhere, and exact where the beliefs cover those that can be reached.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.batching import in_blocks
from jaxsel._core.pytree import static
from jaxsel._models.etana.belief import FEW_BINS, bayes_update
from jaxsel._models.etana.naive_bayes import NaiveBayes
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.rules import PointRule, should_stop
from jaxsel.etana.stopping.simulate import restart, scattered_beliefs, simulate_beliefs
from jaxsel.etana.stopping.solver import Solver

_OUTCOMES_AT_A_TIME = 16


class PointSolver(Solver):
    """Backs up one alpha vector at each belief; three in four are simulated from the model."""

    n_beliefs: int = static()

    def operations(self, plan: Plan) -> int:
        return plan.model.likelihood.size // plan.n_classes * self.n_beliefs**2

    def blank(self, plan: Plan) -> PointRule:
        """Return zeros in the shapes of the rule."""
        shape = len(plan.columns), plan.n_classes, self.n_beliefs
        return PointRule(alpha_vectors=jnp.zeros(shape, plan.prior.dtype))

    def solve(self, plan: Plan[NaiveBayes], rows: Any = None) -> PointRule:
        # Real rows also hold beliefs that the model does not foresee.
        scattered = scattered_beliefs(plan, self.n_beliefs // 4)
        beliefs, prices = simulate_beliefs(plan, self.n_beliefs - len(scattered)), plan.prices
        n_stages = jnp.sum(plan.columns >= 0, dtype=jnp.int32)

        def back_up(done: jax.Array, vectors: jax.Array) -> jax.Array:
            stage = n_stages - 1 - done
            options = jnp.concatenate([plan.misclassification, vectors[stage + 1]], axis=1)
            belief = jnp.concatenate([restart(plan, stage, beliefs[stage]), scattered])
            alpha = alpha_backup(options, belief, prices[stage], plan.model.chances(stage))
            # If no belief buys this stage, none may: later stages are then known to go unread.
            stops = should_stop(jnp.sum(alpha * belief, axis=1), plan.risk(belief))
            closed = plan.opens[stage] & stops.all()
            return vectors.at[stage].set(jnp.where(closed, never[0], alpha.T))

        shape = (len(prices) + 1, plan.n_classes, self.n_beliefs)
        never = jnp.full(shape, 2 * plan.misclassification.max())
        # A loop of traced length skips the padding, of which a greedy order often has much.
        return PointRule(alpha_vectors=lax.fori_loop(jnp.int32(0), n_stages, back_up, never)[:-1])


def alpha_backup(
    options: jax.Array, beliefs: jax.Array, price: jax.Array, outcomes: jax.Array
) -> jax.Array:
    """Return ``alpha(i) = c + sum_v P(v | i) alpha_v(i)`` for each of (points, N) beliefs.

    ``alpha_v`` is the column of ``options`` that costs least after v: an answer, or reading on.

    References
    ----------
    Pineau, Gordon and Thrun (2003), "Point-based value iteration".
    """

    def expected(outcomes: jax.Array) -> jax.Array:
        best = options.T[_first_least(bayes_update(beliefs[None], outcomes[:, None]) @ options)]
        return sum(outcomes[:, None] * best)  # type: ignore[return-value]

    if len(outcomes) <= FEW_BINS + 1:
        return price + expected(outcomes)
    # Stages are padded to the widest category, so only the outcomes that can occur are visited.
    possible = outcomes.sum(axis=1) > 0
    blocks = in_blocks(outcomes[jnp.argsort(~possible, stable=True)], _OUTCOMES_AT_A_TIME)
    n_blocks = -(-possible.sum(dtype=jnp.int32) // _OUTCOMES_AT_A_TIME)
    first = jnp.full_like(beliefs, price)
    return lax.fori_loop(
        jnp.int32(0), n_blocks, lambda i, total: total + expected(blocks[i]), first
    )


def _first_least(values: jax.Array) -> jax.Array:
    """Return ``argmin`` over the last axis, by two reductions that a CPU vectorises."""
    index = lax.broadcasted_iota(values.dtype, values.shape, values.ndim - 1)
    is_least = values == values.min(axis=-1, keepdims=True)
    return jnp.where(is_least, index, values.shape[-1] - 1).min(axis=-1).astype(jnp.int32)
