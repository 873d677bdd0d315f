"""Looking past a dear set-up, by weighing bundles of the features that share it."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.numerics import safe_divide, take_padded
from jaxsel._core.types import Array
from jaxsel._models.prices import Prices

# From an order, padded with -1, to the gain of each of its prefixes.
PrefixGains = Callable[[jax.Array], jax.Array]


def prices_of(prices: Prices, order: jax.Array) -> Prices:
    """Return the price list of an order's features, by their places. Padding needs no set-up."""
    return prices.replace(
        costs=take_padded(jnp.asarray(prices.costs), order, fill=1),
        needs=take_padded(jnp.asarray(prices.needs), order, fill=False),
    )


def shares_together(share: jax.Array) -> PrefixGains:
    """Return the gains of prefixes, where each feature removes its share of the doubt left."""
    return lambda order: 1 - jnp.cumprod(1 - take_padded(share, order))


def best_bundle(
    prices: Prices,
    bought: jax.Array,
    gain: jax.Array,
    eligible: jax.Array,
    prefix_gains: PrefixGains,
    room: Array | int,
) -> tuple[jax.Array, jax.Array]:
    """Return the mask of the bundle with the most gain for its bill, and that rate, or else 0.

    The features behind an unpaid set-up are ranked as if it were paid, and every prefix of at most
    ``room`` of them is a bundle.
    """
    prices, places = prices.given(bought), jnp.arange(len(gain), dtype=jnp.int32)

    def behind(setup: jax.Array) -> tuple[jax.Array, jax.Array]:
        members = eligible & prices.needs[:, setup] & (prices.setup_costs[setup] > 0)
        others = jnp.asarray(prices.setup_costs).at[setup].set(0)
        once_paid = prices.replace(setup_costs=others).marginal(bought)
        ranked = jnp.argsort(jnp.where(members, -gain / once_paid, jnp.inf), stable=True)
        order = jnp.where(members[ranked] & (places < room), ranked, -1).astype(jnp.int32)
        bills = jnp.cumsum(prices.charges(order))
        rates = jnp.where(order >= 0, safe_divide(prefix_gains(order), bills), 0)
        is_in = (order >= 0) & (places <= jnp.argmax(rates))
        return jnp.zeros_like(members).at[ranked].set(is_in), rates.max()

    masks, rates = lax.map(behind, jnp.arange(len(prices.setup_costs), dtype=jnp.int32))
    return masks[jnp.argmax(rates)], rates.max()


def narrowed_to_bundle(
    prices: Prices,
    bought: jax.Array,
    gain: jax.Array,
    eligible: jax.Array,
    prefix_gains: PrefixGains,
    room: Array | int,
) -> tuple[jax.Array, jax.Array]:
    """Return the features to choose from, and the best gain for the price that is on offer.

    They are those of the `best_bundle`, if that beats every eligible feature on its own.
    """
    alone = jnp.max(jnp.where(eligible, gain / prices.marginal(bought), 0))
    bundle, rate = best_bundle(prices, bought, gain, eligible, prefix_gains, room)
    return jnp.where(rate > alone, bundle, eligible), jnp.maximum(rate, alone)


def turns(prices: Prices, gain: jax.Array, eligible: jax.Array, room: Array | int) -> jax.Array:
    """Return the turn in which a greedy order takes each feature, where gains simply add up.

    Prices change only when a set-up is paid, so one round for each is enough. A round takes all the
    features that need nothing more and beat the best bundle, and then the best of that bundle.
    """
    last, places = 2 * len(prices.setup_costs), jnp.arange(len(gain), dtype=jnp.int32)

    def summed(order: jax.Array) -> jax.Array:
        return jnp.cumsum(take_padded(gain, order))

    def one_round(turn: jax.Array, number: jax.Array) -> tuple[jax.Array, None]:
        bought = turn < last
        waiting, price = eligible & ~bought, prices.marginal(bought)
        bundle, rate = best_bundle(prices, bought, gain, waiting, summed, room - bought.sum())
        goes_before = waiting & (price == prices.costs) & (gain / price >= rate)
        leads = bundle & (places == jnp.argmax(jnp.where(bundle, gain / price, -1)))
        return jnp.where(goes_before, number, jnp.where(leads, number + 1, turn)), None

    numbers = jnp.arange(0, last, 2, dtype=jnp.int32)
    return lax.scan(one_round, jnp.full_like(places, last), numbers)[0]
