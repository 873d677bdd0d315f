"""An order of each instance's own under the kernel model: what best parts the rows near to it."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import entr, xlogy

from jaxsel._core.arrays import epsilon
from jaxsel._core.compiling import LONG_JOB
from jaxsel._core.numerics import safe_divide
from jaxsel.etana.models.kernel import Evidence, KernelModel, smoothed
from jaxsel.etana.ordering.bundles import narrowed_to_bundle, shares_together
from jaxsel.etana.plan import Plan
from jaxsel.etana.stopping.sweep import RiskRule

# The weight of the greedy order's own gains, which decide where few training rows are near.
_FIXED_ORDER = 0.1


class KernelAdaptiveRule(RiskRule):
    """Stops by a threshold for each number of features read, whichever they were."""

    @property
    def follows_order(self) -> bool:
        return False

    @property
    def work(self) -> int:
        """The size of job to compile for: even one instance sums all rows by every column."""
        return LONG_JOB

    def stops_everywhere(self, plan: Plan) -> jax.Array:
        return jnp.zeros_like(plan.opens)

    def choose(
        self, plan: Plan, stage: jax.Array, state: Evidence, bought_at: jax.Array
    ) -> jax.Array:
        model, bought = plan.model, bought_at >= 0
        assert isinstance(model, KernelModel)

        def information(weights: jax.Array, tile: Evidence) -> jax.Array:
            return expected_information(model, weights, tile.belief)

        gains = model.map_weights(information, state).T.clip(min=0)
        gains = jax.ops.segment_sum(gains, plan.step, len(plan.order)).T
        share = safe_divide(gains, entr(state.belief).sum(axis=1, keepdims=True))
        share += _FIXED_ORDER * safe_divide(plan.scores, entr(plan.prior).sum())[None]
        best = jax.vmap(lambda *row: self._best_buy(plan, *row))(share.clip(1e-6, 1), bought)
        count = bought.sum(axis=1)
        goes_on = (count < jnp.sum(plan.order >= 0)) & ~self.stops_after(plan, count, state.belief)
        return jnp.where(goes_on, plan.first_stage[best], -1)

    def _best_buy(self, plan: Plan, share: jax.Array, bought: jax.Array) -> jax.Array:
        prices, on_offer = plan.costs[plan.first_stage], (plan.order >= 0) & ~bought
        if plan.price_list is not None:
            prices, room = jnp.asarray(plan.price_list.marginal(bought)), len(bought)
            on_offer, _ = narrowed_to_bundle(
                plan.price_list, bought, share, on_offer, shares_together(share), room
            )
        rate = jnp.where(on_offer, share / prices, 0)
        return jnp.argmax(rate >= rate.max() * (1 - 1024 * epsilon(rate)))


def expected_information(model: KernelModel, weights: jax.Array, belief: jax.Array) -> jax.Array:
    """Return the (m, K) fall in log-loss that each column gives the rows near each instance.

    Each of those rows is judged without itself, as if it had their typical weight.
    """
    mass = weights * model.weights[:, None]
    total = mass.sum(axis=0)
    own = safe_divide(jnp.sum(mass * weights, axis=0), total)[:, None, None]

    def log_likelihood(judged: jax.Array, near: jax.Array) -> jax.Array:
        others = (near - own).clip(min=0)
        rest = near.sum(axis=2, keepdims=True) - near
        pairs = jnp.stack([others, rest], axis=-1)
        prior = jnp.stack([belief, 1 - belief], axis=-1)[:, None]
        chance = smoothed(pairs, prior)[..., 0].clip(min=jnp.finfo(jnp.float32).tiny)
        return xlogy(judged, chance).sum(axis=(1, 2))

    def of_stage(stage: jax.Array) -> jax.Array:
        by_slot = jnp.moveaxis(model.mass_by_slot(mass, stage), 2, 0)
        near = jnp.einsum("ab,mbi->mai", jnp.exp(model.log_kernels[stage]), by_slot)
        pooled = by_slot.sum(axis=1, keepdims=True)
        return log_likelihood(by_slot, near) - log_likelihood(pooled, pooled)

    gains = lax.map(of_stage, jnp.arange(len(model.stored), dtype=jnp.int32))
    return safe_divide(gains, total[None]).T
