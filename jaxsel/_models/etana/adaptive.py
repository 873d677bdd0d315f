"""An order of each instance's own: next comes the most information for the price."""

import numpy as np

from jaxsel._core.arrays import epsilon, namespace, with_rank
from jaxsel._core.pytree import static
from jaxsel._core.types import AnyArray
from jaxsel._models.bundles import narrowed_to_bundle, shares_together
from jaxsel._models.etana.belief import bayes_update, entropy_terms
from jaxsel._models.etana.cells import Cells, Evidence
from jaxsel._models.etana.naive_bayes import NaiveBayes, with_gaps
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.rules import RiskRule, StoppingRule, should_stop
from jaxsel._models.loops import map_where, only_if, over_rows, segment_sum

# The weight of the greedy order's own gains, which decide where no feature tells much alone.
_FIXED_ORDER = 0.1


def _best_buy(
    plan: Plan, share: AnyArray, bought: AnyArray, room: AnyArray | int
) -> tuple[AnyArray, AnyArray]:
    """Return the place in the order that each row should buy, and the best rate that is on offer.

    ``share`` (m, steps) is how much of a row's entropy each feature would remove, and a rate is
    that for one unit of cost. With set-ups, it may be the rate of a bundle that the feature leads.
    """
    xp, on_offer = namespace(share), (plan.order >= 0)[None] & ~bought
    if plan.price_list is None:
        rate = xp.where(on_offer, share / plan.costs[plan.first_stage][None], 0)
        best_rate = rate.max(axis=1)
    else:
        on_offer, best_rate = narrowed_to_bundle(
            plan.price_list, bought, share, on_offer, shares_together(share), room
        )
        rate = xp.where(on_offer, share / plan.price_list.marginal(bought), 0)
    ties = rate >= rate.max(axis=1, keepdims=True) * (1 - 1024 * epsilon(rate))
    return ties.argmax(axis=1), best_rate


def _size_of_bundles(plan: Plan) -> int:
    """Return how many numbers `_best_buy` needs for one row's bundles."""
    return 0 if plan.price_list is None else len(plan.order) * len(plan.price_list.setup_costs) ** 2


def pays_alone(
    plan: Plan[NaiveBayes], stage: AnyArray, price: AnyArray, belief: AnyArray
) -> AnyArray:
    """Tell whether one more column, and then an answer, costs (m, N) beliefs less than stopping."""
    joint = bayes_update(belief[:, None], with_rank(plan.model.chances(stage), 3))
    one_ahead = price * plan.cost_scale + plan.risk(joint).sum(axis=1)
    return ~should_stop(one_ahead, plan.risk(belief))


class AdaptiveRule(StoppingRule):
    """Naive Bayes's, which goes on while either of two estimates says that reading pays.

    One looks a single column ahead. The other prices the removal of all doubt: the belief's entropy
    at the best rate of information for the price, against the risk that would go with it.
    """

    conditional_entropy: AnyArray  # (K, N) of each column given each class, if it is not missing
    max_features: AnyArray | int
    may_have_groups: bool = static(default=True)  # if not, every feature is one stage

    follows_order = False

    def stops(self, plan: Plan, stage: AnyArray, belief: AnyArray) -> AnyArray:
        bought = (plan.first_stage >= 0) & (plan.first_stage < stage)
        return self._choose(plan, belief, bought[None].repeat(len(belief), axis=0)) < 0

    def choose(self, plan: Plan, stage: AnyArray, state: AnyArray, bought_at: AnyArray) -> AnyArray:
        return self._choose(plan, plan.model.probabilities(state), bought_at >= 0)

    def _choose(self, plan: Plan[NaiveBayes], belief: AnyArray, bought: AnyArray) -> AnyArray:
        def of_tile(belief: AnyArray, bought: AnyArray) -> AnyArray:
            room = self.max_features - bought.sum(axis=1)
            best, rate = _best_buy(plan, self._share_of_entropy(plan, belief), bought, room)
            stage = plan.first_stage[best]
            price = plan.charge(stage, bought - np.int32(1))
            pays = (plan.risk(belief) * rate > plan.cost_scale) | pays_alone(
                plan, stage, price, belief
            )
            return namespace(belief).where(pays & (rate > 0) & (room > 0), stage, -1)

        size = 2 * plan.model.likelihood.size // plan.n_classes + _size_of_bundles(plan)
        return over_rows(of_tile, belief, bought, row_size=size)

    def _share_of_entropy(self, plan: Plan[NaiveBayes], belief: AnyArray) -> AnyArray:
        """Return the (m, steps) share of each belief's entropy that a feature would remove."""
        xp, gaps = namespace(belief), plan.model.gap_chances
        chances = belief[None] @ with_gaps(plan.model.likelihood, gaps).transpose(1, 2, 0)
        # The mutual information of a column and the class: H(value) - H(value | class).
        of_gap = entropy_terms(gaps) + entropy_terms(1 - gaps)
        given_class = of_gap + (1 - gaps) * self.conditional_entropy[: len(gaps)]
        information = sum(entropy_terms(chances)) - belief @ given_class.T
        entropy = entropy_terms(belief).sum(axis=1, keepdims=True)
        informs = (information > 32 * epsilon(belief)) & (entropy > 0)
        share = xp.where(informs, xp.minimum(information / entropy, 1), 0)
        if not self.may_have_groups:
            return share[:, plan.first_stage]
        # Each column of a feature removes its share of what the others have left.
        log_left = xp.log1p(-xp.minimum(share, 1 - epsilon(share)))
        return -xp.expm1(segment_sum(log_left.T, plan.step, len(plan.order)).T)


class CellRule(RiskRule):
    """That of the cells, which reads what would remove the most of a belief's impurity.

    It stops by a threshold for each number of features read, whichever they were.
    """

    follows_order = False
    work = 2**27  # the size of job to compile for: even one instance sums all cells by every slot

    def stops_everywhere(self, plan: Plan) -> AnyArray:
        return namespace(plan.opens).broadcast_to(self.thresholds[0] == np.inf, plan.opens.shape)

    def choose(self, plan: Plan, stage: AnyArray, state: Evidence, bought_at: AnyArray) -> AnyArray:
        bought, xp = bought_at >= 0, namespace(state.belief)
        count = bought.sum(axis=1)
        goes_on = (count < (plan.order >= 0).sum()) & ~self.stops_after(plan, count, state.belief)

        def best_of(share: AnyArray, bought: AnyArray) -> AnyArray:
            return _best_buy(plan, share.clip(1e-6, 1), bought, len(plan.order))[0]

        def first_stage(_: AnyArray) -> AnyArray:
            share = segment_sum(self._shares(plan, state).T, plan.step, len(plan.order)).T
            entropy = xp.maximum(entropy_terms(plan.prior).sum(), 1e-30)
            share += _FIXED_ORDER * plan.scores[None] / entropy
            size = len(plan.order) + _size_of_bundles(plan)
            return plan.first_stage[over_rows(best_of, share, bought, row_size=size)]

        none = xp.full(len(count), -1, np.int32)
        return xp.where(goes_on, only_if(goes_on.any(), first_stage, none), -1)

    def _shares(self, plan: Plan[Cells], state: Evidence) -> AnyArray:
        """Return the (m, K) share of ``1 - sum_i pi(i)^2`` that each column is expected to remove.

        The fall is ``sum_v P(v) |pi_v - pi|^2``, which unlike the entropy's needs no logarithm.
        """
        model, xp = plan.model, namespace(state.belief)
        (n_classes, n_stages, n_slots, n_cells), tiny = model.likelihood.shape, 1e-30

        def of_tile(likelihoods: AnyArray, _: Evidence) -> AnyArray:
            weights = likelihoods * model.mass[:, None]
            by_class = weights.sum(axis=2)
            total = by_class.sum(axis=0, keepdims=True)
            belief = by_class / total

            def fall(stages: AnyArray) -> AnyArray:
                table = model.likelihood if xp is np else model.likelihood[:, stages]
                joint = table.reshape(n_classes, -1, n_cells) @ weights.mT
                chance = joint.sum(axis=0)
                moves = xp.square(joint - belief[:, None] * chance[None]).sum(axis=0)
                return (moves / (chance + tiny)).reshape(len(stages), n_slots, -1).sum(axis=1)

            stages = xp.arange(n_stages, dtype=np.int32)
            falls = map_where(plan.step >= 0, fall, stages, item_size=2 * weights.size)
            impurity = (belief * (1 - belief)).sum(axis=0, keepdims=True)
            return (falls / (total * (impurity + 1e-6))).T

        return model.map_weights(of_tile, state)
