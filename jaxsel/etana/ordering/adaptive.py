"""An order of each instance's own: next comes the most information for the price."""

import jax
import jax.numpy as jnp
from jax.scipy.special import entr

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import map_in_batches
from jaxsel._core.numerics import safe_divide
from jaxsel._core.pytree import static
from jaxsel._core.types import Array
from jaxsel.etana.models.naive_bayes import with_gaps
from jaxsel.etana.ordering.bundles import narrowed_to_bundle, shares_together
from jaxsel.etana.plan import Plan
from jaxsel.etana.stopping.rule import Solver, StoppingRule, should_stop


class AdaptiveRule(StoppingRule):
    """Goes on while either of two estimates says that reading pays.

    One looks a single column ahead. The other prices the removal of all doubt: the belief's entropy
    at the best rate of information for the price, against the risk that would go with it.
    """

    conditional_entropy: jax.Array  # (K, N) of each column given each class, if it is not missing
    max_features: Array | int

    @property
    def follows_order(self) -> bool:
        return False

    def stops(self, plan: Plan, stage: jax.Array, belief: jax.Array) -> jax.Array:
        bought = (plan.first_stage >= 0) & (plan.first_stage < stage)
        return self._choose_each(plan, belief, jnp.tile(bought[None], (len(belief), 1))) < 0

    def choose(
        self, plan: Plan, stage: jax.Array, state: jax.Array, bought_at: jax.Array
    ) -> jax.Array:
        return self._choose_each(plan, plan.model.probabilities(state), bought_at >= 0)

    def _choose_each(self, plan: Plan, belief: jax.Array, bought: jax.Array) -> jax.Array:
        rows, row_size = (belief, bought), plan.likelihood[..., 0].size
        return map_in_batches(lambda row: self._choose(plan, *row), rows, item_size=4 * row_size)

    def _choose(self, plan: Plan, belief: jax.Array, bought: jax.Array) -> jax.Array:
        prices, entropy = plan.prices[plan.first_stage], entr(belief).sum()
        share = self._share_of_entropy(plan, belief, entropy)
        on_offer, bundle_rate = (plan.order >= 0) & ~bought, None
        if plan.price_list is not None:
            prices = plan.cost_scale * plan.price_list.marginal(bought)
            room = self.max_features - bought.sum()
            on_offer, bundle_rate = narrowed_to_bundle(
                plan.price_list, bought, share, on_offer, shares_together(share), room
            )
        rate = jnp.where(on_offer, share / prices, 0)
        best = jnp.argmax(rate >= rate.max() * (1 - 1024 * epsilon(rate)))
        stage, risk = plan.first_stage[best], plan.risk(belief)

        one_ahead = prices[best] + plan.risk_after(stage, belief)
        best_rate = rate[best] if bundle_rate is None else bundle_rate / plan.cost_scale
        pays = (risk * best_rate > 1) | ~should_stop(one_ahead, risk)
        return jnp.where(pays & (rate[best] > 0) & (bought.sum() < self.max_features), stage, -1)

    def _share_of_entropy(self, plan: Plan, belief: jax.Array, entropy: jax.Array) -> jax.Array:
        """Return the share of a belief's entropy that each feature is expected to remove."""
        gaps = plan.naive_bayes.gap_chances
        chances = jnp.einsum("kvi,i->vk", with_gaps(plan.likelihood, gaps), belief)
        # The mutual information of a column and the class: H(value) - H(value | class).
        given_class = entr(gaps) + entr(1 - gaps) + (1 - gaps) * self.conditional_entropy
        information = sum(entr(chances)) - given_class @ belief
        information = jnp.where(information > 32 * epsilon(belief), information, 0)
        share = jnp.minimum(safe_divide(information, entropy), 1)
        if len(plan.columns) == len(plan.order):
            return share[plan.first_stage]
        # Each column of a feature removes its share of what the others have left.
        return 1 - jax.ops.segment_prod(1 - share, plan.step, len(plan.order))


class AdaptiveSolver(Solver):
    """Makes the adaptive rule, which needs no recursion."""

    max_features: int = static()

    def solve(self, plan: Plan) -> AdaptiveRule:
        return AdaptiveRule(
            conditional_entropy=entr(plan.likelihood).sum(axis=1),
            max_features=jnp.int32(self.max_features),
        )
