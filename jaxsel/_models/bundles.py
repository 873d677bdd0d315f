"""Looking past an expensive set-up, by weighing the bundle of features that would share it.

Charged with a whole set-up, no single feature may look worth its price, although several together
are. So the features behind an unpaid set-up are ranked as if it were paid, every prefix of that
ranking is a bundle, and a bundle's rate is its gain over its bill.

Masks and gains have shape (m, g): each of m instances has bought its own features.

References
----------
Sidney (1975), "Decomposition Algorithms for Single-Machine Sequencing with Precedence Relations and
Deferral Costs": with additive gains, the set of best rate goes first.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from jaxsel._core.arrays import namespace
from jaxsel._core.types import AnyArray
from jaxsel._models.loops import largest, mask_of
from jaxsel._models.prices import Prices

# From (m, s, k) rankings of features, padded with -1, to the gain of each of their prefixes.
PrefixGains: TypeAlias = Callable[[AnyArray], AnyArray]


def _as_ranked(values: AnyArray, rankings: AnyArray) -> AnyArray:
    xp = namespace(values, rankings)
    taken = xp.take_along_axis(values[:, None], xp.maximum(rankings, 0), axis=2)
    return xp.where(rankings >= 0, taken, 0)


def added_up(gain: AnyArray) -> PrefixGains:
    """Return the gains of prefixes, where those of the features simply add up."""
    return lambda rankings: _as_ranked(gain, rankings).cumsum(axis=2)


def shares_together(share: AnyArray) -> PrefixGains:
    """Return the gains of prefixes, where each feature removes its share of the doubt left."""
    return lambda rankings: 1 - (1 - _as_ranked(share, rankings)).cumprod(axis=2)


def ranked_bundles(
    prices: Prices,
    bought: AnyArray,
    gain: AnyArray,
    eligible: AnyArray,
    prefix_gains: PrefixGains,
    longest: int,
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Rank the eligible features behind each unpaid set-up by their gain per cost once it is paid.

    Returns
    -------
    rankings, bills, rates : arrays of shape (m, s, longest)
        The features, padded with -1, and each prefix's bill and rate; the padding has the rate 0.
    """
    xp = namespace(gain)
    costs, needs, unpaid = xp.asarray(prices.costs), xp.asarray(prices.needs), prices.unpaid(bought)
    members = eligible[:, None] & needs.T[None] & (unpaid > 0)[:, :, None]
    others = xp.where(xp.eye(needs.shape[1], dtype=bool)[None], 0, unpaid[:, None])
    once_paid = costs[None, None] + others @ needs.T.astype(costs.dtype)
    best = largest(xp.where(members, gain[:, None] / once_paid, -np.inf), longest)
    is_member = xp.take_along_axis(members, best, axis=2)
    is_needed = needs[best].cumsum(axis=2, dtype=np.int32) > 0
    bills = costs[best].cumsum(axis=2) + (is_needed * unpaid[:, None, None]).sum(axis=3)
    rankings = xp.where(is_member, best, -1)
    return rankings, bills, xp.where(is_member, prefix_gains(rankings) / bills, 0)


def best_bundle(
    prices: Prices,
    bought: AnyArray,
    gain: AnyArray,
    eligible: AnyArray,
    prefix_gains: PrefixGains,
    room: AnyArray | int,
) -> tuple[AnyArray, AnyArray]:
    """Return the mask of the best bundle of at most ``room`` features, and its rate, or else 0."""
    xp, (n_rows, n_features) = namespace(gain), gain.shape
    rankings, _, rates = ranked_bundles(prices, bought, gain, eligible, prefix_gains, n_features)
    places = xp.arange(n_features, dtype=np.int32)[None]
    has_room = places < xp.reshape(room, (-1, 1))
    rates = xp.where(has_room[:, None], rates, 0)
    best = xp.arange(n_rows), rates.max(axis=2).argmax(axis=1)
    is_in = has_room & (places <= rates[best].argmax(axis=1, keepdims=True))
    return mask_of(xp.where(is_in, rankings[best], -1)), rates[best].max(axis=1)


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
