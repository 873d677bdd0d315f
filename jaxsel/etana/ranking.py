"""What a column is worth on its own, from its (W + 1, N) counts, and the ranking by that."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.numerics import coarsen, hash_integers, safe_divide, take_padded
from jaxsel._core.sizes import Bounded
from jaxsel._core.types import Array
from jaxsel._models.bundles import added_up, best_bundle
from jaxsel._models.etana.naive_bayes import with_gaps
from jaxsel._models.prices import Prices
from jaxsel.etana.bins import gap_chances, likelihoods
from jaxsel.etana.problem import Problem
from jaxsel.selection.categories import AIC_PRICE, category_penalty


def _outcomes(counts: jax.Array, edges: jax.Array, tells: jax.Array) -> jax.Array:
    """Return the (W + 1, N) likelihoods that the published scores see: gaps only if they tell."""
    return with_gaps(likelihoods(counts, edges), jnp.where(tells, gap_chances(counts, tells), 0))


def variance_score(
    counts: jax.Array, edges: jax.Array, prior: jax.Array, tells: jax.Array
) -> jax.Array:
    """Return ``sum_v Var_i P(v | i)``, by which the authors' code (IDIASLab/ETANA) ranks."""
    return jnp.var(_outcomes(counts, edges, tells), axis=1).sum()


def error_score(
    counts: jax.Array, edges: jax.Array, prior: jax.Array, tells: jax.Array
) -> jax.Array:
    """Return the type I and II errors, ``sum_i P(d != i | class i) + P(d = i | another class)``.

    The paper names no classifier d; here it is the most probable class given this column.

    References
    ----------
    Liyanage, Zois and Chelmis (2020), the ordering of features.
    """
    likelihood = _outcomes(counts, edges, tells)
    joint = likelihood * prior[None]
    answers = jax.nn.one_hot(jnp.argmax(coarsen(joint), axis=1), len(prior), dtype=prior.dtype)
    misses = (1 - answers) * likelihood
    false_alarms = safe_divide(answers * (joint.sum(axis=1)[:, None] - joint), 1 - prior[None])
    return jnp.sum(misses + false_alarms)


def gain_score(
    counts: jax.Array, edges: jax.Array, prior: jax.Array, tells: jax.Array
) -> jax.Array:
    """Return the fall in log-loss from this column alone: the mean of ``log(P(v | i) / P(v))``."""
    gaps = gap_chances(counts, tells)
    likelihood = with_gaps(likelihoods(counts, edges), gaps)
    share = with_gaps(safe_divide(counts[:-1], counts[:-1].sum(axis=0)[None]), gaps) * prior[None]
    ratio = safe_divide(likelihood, (likelihood * prior[None]).sum(axis=1)[:, None])
    return jnp.sum(share * jnp.log(jnp.where(share > 0, ratio, 1)))


def association(counts: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return a category's deviance ``-n log(1 - V^2)``, its degrees of freedom, and n.

    ``V^2`` is Pearson's chi-squared over ``n (N - 1)``: the share of the variance of the class
    indicators that lies between the levels. Chance alone gives a deviance near the df.
    """
    counts = counts[:-1]
    by_level, by_class = counts.sum(axis=1), counts.sum(axis=0)
    levels, classes = (jnp.sum(part > 0, dtype=counts.dtype) for part in (by_level, by_class))
    cells = safe_divide(counts, by_level[:, None]) * safe_divide(counts, by_class[None])
    explained = jnp.clip(safe_divide(cells.sum() - 1, classes - 1), 0, 1)
    return -counts.sum() * jnp.log1p(-explained), levels - 1, counts.sum()


def is_chance(counts: jax.Array) -> jax.Array:
    """Tell whether a category of over two levels fails to earn them, by the corrected AIC."""
    deviance, df, n = association(counts)
    return (df > 1) & (deviance <= category_penalty(df, n, AIC_PRICE))


def charged_score(problem: Problem, score: jax.Array, counts: jax.Array) -> jax.Array:
    """Put the score of a category with more levels than ``bins`` on a numeric column's footing."""
    deviance, df, n = association(counts)
    extra = jnp.maximum(df + 1 - problem.bins, 0)
    share = jnp.maximum(1 - safe_divide(extra, deviance), 0)  # that the extra levels do not explain
    if problem.order == "error":  # a column that says nothing scores N
        return score + (1 - share) * jnp.maximum(problem.n_classes - score, 0)
    if problem.order == "variance":  # the same evidence in twice the bins has half the variance
        levels = safe_divide(1, jnp.square(safe_divide(counts[:-1].sum(axis=1), n)).sum())
        share *= jnp.maximum(levels / problem.bins, 1)
    return share * score


def rank_features(
    problem: Problem,
    worth: jax.Array,
    varies: jax.Array,
    is_noise: jax.Array | None,
    count: Bounded,
) -> tuple[jax.Array, jax.Array]:
    """Return the first few groups, and the scores of all, from those of their columns."""
    groups, optional = problem.groups, ~problem.always & ~problem.exclude
    if is_noise is not None and problem.given_order is None:
        optional &= ~is_noise
    available, informs = groups.max(optional), groups.max(optional & varies)
    if problem.order == "error":  # errors do not add up: a group is as good as its best column
        worst = 2 * problem.n_classes
        worth = jnp.where(optional & varies, worth, worst)
        worth = groups.merge(
            [take_padded(worth, b, fill=worst).min(axis=1) for b in groups.buckets]
        )
        key = worth * problem.costs
    else:
        worth = groups.sum(jnp.where(optional & varies, worth, 0))
        key = -worth / problem.costs

    if problem.given_order is not None:
        given = problem.given_order
        order = given[jnp.argsort(~take_padded(available, given, fill=False), stable=True)]
    else:
        last = jnp.finfo(key.dtype).max
        key = jnp.where(informs, coarsen(key), jnp.where(available, last, jnp.inf))
        order = jnp.argsort(key, stable=True).astype(jnp.int32)
        if problem.prices.has_setups:
            # To rank by the least error times cost is to rank by the most 1 / error for the cost.
            least = epsilon(worth)
            gain = 1 / jnp.maximum(worth, least) if problem.order == "error" else worth
            turn = _turns(problem.price_list, jnp.maximum(gain, 0), informs, count.value)
            order = order[jnp.argsort(turn[order], stable=True)]
    first = order[: count.bound]
    kept = take_padded(available, first, fill=False) & (jnp.arange(len(first)) < count.value)
    return jnp.where(kept, first, -1), worth


def _turns(prices: Prices, gain: jax.Array, eligible: jax.Array, room: Array | int) -> jax.Array:
    """Return the turn in which a greedy order takes each feature, where gains simply add up.

    Prices change only when a set-up is paid, so one round for each is enough. A round takes all the
    features that need nothing more and beat the best bundle, and then the best of that bundle.
    """
    last, places = 2 * len(prices.setup_costs), jnp.arange(len(gain), dtype=jnp.int32)

    summed = added_up(gain[None])

    def one_round(turn: jax.Array, number: jax.Array) -> tuple[jax.Array, None]:
        bought = turn < last
        waiting, price = eligible & ~bought, prices.marginal(bought)
        left = room - bought.sum()
        (bundle,), (rate,) = best_bundle(
            prices, bought[None], gain[None], waiting[None], summed, left
        )
        goes_before = waiting & (price == prices.costs) & (gain / price >= rate)
        leads = bundle & (places == jnp.argmax(jnp.where(bundle, gain / price, -1)))
        return jnp.where(goes_before, number, jnp.where(leads, number + 1, turn)), None

    numbers = jnp.arange(0, last, 2, dtype=jnp.int32)
    return lax.scan(one_round, jnp.full_like(places, last), numbers)[0]


def fingerprints(codes: jax.Array, counted: jax.Array) -> jax.Array:
    """Hash each row of (K, n) bin numbers, looking only at the entries that count."""
    salt = jnp.where(counted, hash_integers(jnp.arange(len(counted), dtype=jnp.int32)), 0)
    return jnp.sum(hash_integers(codes) * salt[None], axis=1, dtype=jnp.uint32)
