"""What is most worth buying, and least worth keeping, for its price."""

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.types import Array
from jaxsel._models.prices import Prices
from jaxsel.linalg.scores import first_best

_LONGEST_BUNDLE = 16
_TIE_EPSILONS = 64


def best_buy(
    gains: jax.Array,
    eligible: jax.Array,
    prices: Prices,
    bought: jax.Array,
    room: jax.Array | float,
) -> jax.Array:
    """Return the group of most gain per marginal cost among those that fit in the room; else -1.

    The leader of a bundle is judged by the whole bundle, if that is better.

    References
    ----------
    Khuller, Moss and Naor (1999), "The budgeted maximum coverage problem", the greedy step.
    """
    marginal = jnp.asarray(prices.marginal(bought))
    eligible = eligible & (marginal <= room)
    ratios = gains / marginal
    if prices.has_setups:
        left = prices.given(bought)

        def bundle(needs: Array, price: Array) -> tuple[jax.Array, jax.Array]:
            beyond = jnp.maximum(marginal - price, left.costs)
            return _best_bundle(gains, beyond, eligible & needs & (price > 0), left, room)

        leaders, shared = jax.vmap(bundle, (1, 0))(left.needs, left.setup_costs)
        ratios = ratios.at[leaders].max(shared)
    return first_best(ratios, _TIE_EPSILONS * epsilon(ratios) * ratios, eligible)


def _best_bundle(
    gains: jax.Array, costs: jax.Array, members: jax.Array, prices: Prices, room: jax.Array | float
) -> tuple[jax.Array, jax.Array]:
    """Rank a set-up's groups as if it were paid; return the first, and the best prefix's ratio.

    A prefix is charged its true bill, and its gains are taken to add up.
    """
    ranked = jnp.where(members, gains / costs, -1)
    order = jax.lax.top_k(ranked, min(len(gains), _LONGEST_BUNDLE))[1]
    bills = jnp.cumsum(prices.charges(order))
    ratios = jnp.cumsum(gains[order]) / bills
    return order[0], jnp.where(members[order] & (bills <= room), ratios, 0).max()


def fair_shares(prices: Prices, bought: jax.Array) -> jax.Array:
    """Return each bought group's part of the bill, with a set-up split among those that need it."""
    users = jnp.sum(prices.needs & bought[:, None], axis=0).astype(prices.costs.dtype)
    each = prices.setup_costs / jnp.maximum(users, 1)
    return jnp.asarray(prices.costs) + jnp.where(prices.needs, each[None], 0).sum(axis=1)
