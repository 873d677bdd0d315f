"""What one instance should read next, when some values are known whatever their place."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.compiling import compiled
from jaxsel._core.types import Array
from jaxsel.etana.plan import UNKNOWN
from jaxsel.etana.policy import Decision, Policy
from jaxsel.etana.reading import Reading
from jaxsel.etana.stopping.rule import should_stop
from jaxsel.etana.stopping.sweep import RiskRule


@compiled()
def advise(
    policy: Policy,
    values: Array,
    bought: Array,
    following: Array,
    unpaid: Array | None,
    lower_price: Array | None,
) -> tuple[jax.Array, Decision]:
    """Return the stage that the rule wants, or -1, and the answer for now, as a batch of one.

    ``values`` (K,) are `UNKNOWN` where they are not known. ``bought`` marks the known places
    of the order, and ``following`` is the first stage that is not known. The adaptive rule weighs
    the ``unpaid`` price of each set-up. Any other was solved for an instance that has only followed
    the order, so it would stop too soon where values in hand have paid a set-up. Given that
    ``lower_price`` of the stage, reading also goes on if the stage alone is worth it.
    """
    plan, stage = policy.plan, jnp.asarray(following)
    if plan.price_list is not None:
        plan = plan.replace(price_list=plan.price_list.replace(setup_costs=unpaid))

    values, stages = jnp.asarray(values), jnp.arange(len(values), dtype=jnp.int32)
    state = plan.model.initial_state()
    if not policy.rule.follows_order:
        # The kernel model's belief depends a little on the order, so begin as `predict` would.
        def read_on(own: tuple[Reading, jax.Array]) -> tuple[Reading, jax.Array]:
            return policy.observe_wanted(own[0], own[1][None]), own[1].at[own[0].stage].set(UNKNOWN)

        def is_known(own: tuple[Reading, jax.Array]) -> jax.Array:
            stage = own[0].stage[0]
            return (stage >= 0) & ((plan.step[stage] < 0) | jnp.asarray(bought)[plan.step[stage]])

        reading, values = lax.while_loop(is_known, read_on, (policy.start(1), values))
        state = reading.state

    def observe(state: object, at: jax.Array) -> tuple[object, None]:
        return plan.update(state, at, values[at][None]), None

    state = lax.scan(observe, state, stages)[0]
    decision = policy.decision(policy.start(1).replace(state=state))
    belief = jnp.asarray(decision.proba)[0]
    if isinstance(policy.rule, RiskRule) and not policy.rule.follows_order:
        # Its thresholds count the features that it chose. Were others counted, a weak one in hand
        # would use up the only read that is worth making.
        stops = policy.rule.stops_after(plan, reading.n_features, belief[None])
        return jnp.where(stops, -1, reading.stage)[0], decision
    wanted = policy.rule.choose(plan, stage, state, jnp.where(bought, 0, -1)[None])[0]
    if lower_price is not None:
        one_ahead = lower_price * plan.cost_scale + plan.risk_after(stage, belief)
        wanted = jnp.where(should_stop(one_ahead, plan.risk(belief)), wanted, stage)
    return wanted, decision
