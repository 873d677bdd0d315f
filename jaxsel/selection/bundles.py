"""Bundles of features that overlap, whose joint gains come from a small forward regression.

`jaxsel._models.bundles` says what a bundle is, and weighs those whose gains are given.

Here the joint gain is an estimate that needs no refit. One column stands for each group, and what
those columns share is counted once, so near-copies add little. A bundle is drawn from the 16
groups of best gain per own cost, among those that the rule may choose.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.numerics import (
    dependence_tolerance,
    masked_rsqrt,
    safe_divide,
    safe_sqrt,
    take_padded,
)
from jaxsel._core.pytree import Record
from jaxsel._models.prices import Prices
from jaxsel.linalg.groups import Groups

LONGEST_BUNDLE = 16
_FEWEST_BUNDLES = 8
_Pair = tuple[jax.Array, jax.Array]


class Overlaps(Record):
    """How far the m members of each of b bundles explain the same thing."""

    gram: jax.Array  # (b, m, m) of one column for each member
    gradient: jax.Array  # (b, m, t) in those columns


# From (b, m) group numbers, padded with -1.
OverlapsOf = Callable[[jax.Array], Overlaps]


def column_overlaps(
    groups: Groups,
    gradient: jax.Array,
    blocks: Callable[[jax.Array], jax.Array],
    members: jax.Array,
) -> Overlaps:
    """Let each group's column of steepest (t, p) gradient stand for it.

    ``blocks`` turns (b, m) columns into their (b, m, m) Gram matrices.
    """
    squares = groups.split(jnp.square(gradient).sum(axis=0))
    steepest = [
        jnp.take_along_axis(bucket, own.argmax(axis=1, keepdims=True), axis=1)[:, 0]
        for bucket, own in zip(groups.buckets, squares, strict=True)
    ]
    columns = take_padded(groups.merge(steepest), members, fill=-1)
    return Overlaps(gram=blocks(columns), gradient=take_padded(gradient.T, columns))


def bundled_costs(prices: Prices, gain: jax.Array, overlaps_of: OverlapsOf) -> jax.Array:
    """Return the costs by which a greedy rule sees the cheap features behind a costly set-up.

    Let U be the unpaid set-ups of some feature. The features that need some of U, and no others,
    are taken greedily by gain per own cost c. Their best prefix B is the bundle, with the rate

    ``rate(U) = max over B of gain(B) / (price(U) + c(B))``.

    Their own costs are all marked up by one factor, so that the best of them shows that rate:

    ``cost(j) = min(marginal(j), c(j) * max over i of (gain(i) / c(i)) / rate(U))``.

    So ``argmax gain / cost`` is the best single feature, or the first of a better bundle.

    Parameters
    ----------
    prices : Prices
        Given what is bought, so that a set-up which is paid has the price 0.
    gain : array of shape (g,)
        0 for a feature that cannot be chosen.
    overlaps_of : callable
        Gives the `Overlaps` by which ``gain(B)`` counts only once what members share.

    Returns
    -------
    Array of shape (g,)
        Differentiable in the prices and gains, with the bundles held fixed.
    """
    costs, marginal = jnp.asarray(prices.costs), prices.marginal(jnp.zeros(len(gain), bool))
    unpaid = jnp.asarray(prices.needs) & (prices.setup_costs > 0)[None]
    unit = costs.min()  # so that no rate overflows
    own_rate = jnp.where(unpaid.any(axis=1), gain * (unit / costs), 0)
    setups = _distinct_rows(unpaid, own_rate)
    is_behind = ~(unpaid[None] & ~setups[:, None]).any(axis=2) & (own_rate > 0)[None]
    rates = jnp.where(is_behind, own_rate[None], 0)
    # float32 is the only dtype with a fast top_k.
    top, members = lax.top_k(rates.astype(jnp.float32), min(len(gain), LONGEST_BUNDLE))
    members = jnp.where(top > 0, members, -1)
    rate = jax.vmap(_best_prefix_rate)(
        take_padded(gain, members),
        take_padded(costs / unit, members, fill=1),
        setups.astype(costs.dtype) @ prices.setup_costs / unit,
        overlaps_of(members),
    )
    markup = safe_divide(rates.max(axis=1), rate)
    shared = jnp.where(is_behind & (rate > 0)[:, None], markup[:, None] * costs[None], jnp.inf)
    return jnp.minimum(marginal, shared.min(axis=0))


def _distinct_rows(unpaid: jax.Array, priority: jax.Array) -> jax.Array:
    """Return the sets of set-ups to weigh: those of the best features, two for each set-up."""

    def take_next(priority: jax.Array, _: None) -> tuple[jax.Array, jax.Array]:
        row = unpaid[jnp.argmax(priority)] & (priority.max() > 0)
        return jnp.where((unpaid == row[None]).all(axis=1), 0, priority), row

    n_groups, n_setups = unpaid.shape
    count = min(n_groups, max(2 * n_setups, _FEWEST_BUNDLES))
    return lax.scan(take_next, lax.stop_gradient(priority), length=count)[1]


def _best_prefix_rate(
    gain: jax.Array, costs: jax.Array, setup_cost: jax.Array, overlaps: Overlaps
) -> jax.Array:
    """Run forward regression among the members of one bundle, and return its best rate."""
    variance, squares = jnp.diag(overlaps.gram), jnp.square(overlaps.gradient).sum(axis=1)
    scale = masked_rsqrt(variance, variance > 0)
    correlation = overlaps.gram * scale[:, None] * scale[None]
    # Each member becomes a column of norm 1 that gains, alone, what the member does.
    r = overlaps.gradient * safe_sqrt(safe_divide(gain, squares))[:, None]

    def add_best(state: _Pair, _: None) -> tuple[_Pair, _Pair]:
        C, r = state
        novel = jnp.where(jnp.diag(C) > dependence_tolerance(C), jnp.diag(C), 0)
        # The gains may be estimates, whose errors a near-copy would magnify. So a member is
        # credited with no more than the novel share of its gain.
        gains = jnp.minimum(safe_divide(jnp.square(r).sum(axis=1), novel), gain * novel)
        best = jnp.argmax(gains / costs)
        slope = safe_divide(C[best], novel[best])[:, None]
        return (C - slope * C[best][None], r - slope * r[best][None]), (gains[best], costs[best])

    gains, paid = lax.scan(add_best, (correlation, r), length=len(gain))[1]
    return jnp.max(jnp.cumsum(gains) / (setup_cost + jnp.cumsum(paid)))
