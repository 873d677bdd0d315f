"""Looking past a dear set-up, by weighing bundles of the features that share it.

Masks and gains have shape (m, g): each of m instances has bought its own features.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from jaxsel._core.arrays import namespace
from jaxsel._core.types import AnyArray
from jaxsel._models.loops import stack_over
from jaxsel._models.prices import Prices

# From (m, g) orders, padded with -1, to the gain of each of their prefixes.
PrefixGains: TypeAlias = Callable[[AnyArray], AnyArray]


def along(values: AnyArray, order: AnyArray) -> AnyArray:
    """Return each row's values in an order of its own, and 0 for the padding -1."""
    xp = namespace(values, order)
    return xp.where(order >= 0, xp.take_along_axis(values, xp.maximum(order, 0), axis=1), 0)


def shares_together(share: AnyArray) -> PrefixGains:
    """Return the gains of prefixes, where each feature removes its share of the doubt left."""
    return lambda order: 1 - (1 - along(share, order)).cumprod(axis=1)


def best_bundle(
    prices: Prices,
    bought: AnyArray,
    gain: AnyArray,
    eligible: AnyArray,
    prefix_gains: PrefixGains,
    room: AnyArray | int,
) -> tuple[AnyArray, AnyArray]:
    """Return the mask of the bundle with the most gain for its bill, and that rate, or else 0.

    The features behind an unpaid set-up are ranked as if it were paid, and every prefix of at most
    ``room`` of them is a bundle.
    """
    xp = namespace(gain)
    costs, needs, unpaid = xp.asarray(prices.costs), xp.asarray(prices.needs), prices.unpaid(bought)
    places, setups = (xp.arange(count, dtype=np.int32) for count in needs.shape)
    has_room = places[None] < xp.reshape(room, (-1, 1))

    def behind(setup: AnyArray) -> tuple[AnyArray, AnyArray]:
        members = eligible & needs[:, setup][None] & (unpaid[:, setup] > 0)[:, None]
        others = xp.where(setups[None] == setup, 0, unpaid)
        once_paid = costs[None] + others @ needs.T.astype(costs.dtype)
        rank = xp.where(members, -gain / once_paid, np.inf)
        ranked = xp.argsort(rank, axis=1, stable=True)
        is_listed = has_room & (places[None] < members.sum(axis=1, keepdims=True))
        is_needed = needs[ranked].cumsum(axis=1, dtype=np.int32) > 0
        bills = costs[ranked].cumsum(axis=1) + (is_needed * unpaid[:, None]).sum(axis=2)
        rates = xp.where(is_listed, prefix_gains(xp.where(is_listed, ranked, -1)) / bills, 0)
        last = along(ranked, rates.argmax(axis=1, keepdims=True))  # member of the best prefix
        worst = along(rank, last)
        is_in = (rank < worst) | ((rank == worst) & (places[None] <= last))
        return is_in & is_listed[:, :1], rates.max(axis=1)

    masks, rates = stack_over(behind, setups)
    return masks[rates.argmax(axis=0), xp.arange(len(gain))], rates.max(axis=0)


def narrowed_to_bundle(
    prices: Prices,
    bought: AnyArray,
    gain: AnyArray,
    eligible: AnyArray,
    prefix_gains: PrefixGains,
    room: AnyArray | int,
) -> tuple[AnyArray, AnyArray]:
    """Return the features to choose from, and the best gain for the price that is on offer.

    They are those of the `best_bundle`, if that beats every eligible feature on its own.
    """
    xp = namespace(gain)
    alone = xp.where(eligible, gain / prices.marginal(bought), 0).max(axis=1)
    bundle, rate = best_bundle(prices, bought, gain, eligible, prefix_gains, room)
    return xp.where((rate > alone)[:, None], bundle, eligible), xp.maximum(rate, alone)
