"""The greedy order: next comes the feature that most lowers the log-loss for its cost.

Each row is left out of its own likelihoods. With set-ups, a feature may instead come next as the
best member of a bundle, whose gain is the joint fall in the log-loss: see
``jaxsel._models.bundles``.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import entr

from jaxsel._core.arrays import epsilon
from jaxsel._core.branching import select
from jaxsel._core.driver import Method
from jaxsel._core.numerics import safe_divide, set_padded, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.sizes import Bounded
from jaxsel._models.bundles import narrowed_to_bundle
from jaxsel._models.etana.belief import bayes_update, bin_of, normalise
from jaxsel._models.etana.naive_bayes import log_table, with_gaps
from jaxsel._models.etana.plan import Plan
from jaxsel._models.prices import Prices
from jaxsel.etana.bins import likelihoods
from jaxsel.etana.problem import Problem
from jaxsel.etana.ranking import fingerprints
from jaxsel.etana.rows import Sample
from jaxsel.linalg.scores import first_best

_LEAST_GAIN = 1e-5  # as a share of the loss before any feature is bought


class GreedyState(Record):
    """The order so far, and the beliefs of the training rows that have read it."""

    order: jax.Array
    gains: jax.Array
    count: jax.Array
    available: jax.Array
    log_belief: jax.Array  # (N, n)
    exhausted: jax.Array


class GreedyOrder(Method[GreedyState]):
    """Orders C candidates, given the evidence that each holds on each of n rows."""

    ratios: jax.Array  # (N, C, n) likelihoods, over the largest of their row
    own: jax.Array  # (C,) the mean logarithm of those of the rows' own classes
    fingerprint: jax.Array  # (C,) equal for candidates that put every row in the same bins
    prices: Prices
    available: jax.Array
    log_belief: jax.Array
    shares: jax.Array  # (n,) row weights that sum to 1
    first_loss: jax.Array
    max_steps: Bounded

    def init(self) -> GreedyState:
        return GreedyState(
            order=jnp.full(self.max_steps.bound, -1, jnp.int32),
            gains=jnp.zeros(self.max_steps.bound, self.own.dtype),
            count=jnp.int32(0),
            available=self.available,
            log_belief=self.log_belief,
            exhausted=jnp.array(False),
        )

    def step(self, state: GreedyState) -> GreedyState:
        """Add the best gain for its cost: the mean of ``log(P(v | y) / sum_i pi(i) P(v | i))``."""
        belief = jax.nn.softmax(state.log_belief, axis=0)
        chance = sum(ratio * part[None] for ratio, part in zip(self.ratios, belief, strict=True))
        gain = self.own - jnp.log(jnp.maximum(chance, jnp.finfo(belief.dtype).tiny)) @ self.shares
        error = 32 * epsilon(gain) * (1 - self.own)
        helps = state.available & (gain > _LEAST_GAIN * self.first_loss + error)
        price = self.prices.costs
        if self.prices.has_setups:
            bought = set_padded(jnp.zeros_like(helps), state.order, True)

            def together(rankings: jax.Array) -> jax.Array:
                jointly = functools.partial(self._prefix_gains, state.log_belief)
                orders = jnp.where(jnp.arange(len(gain))[None] < room, rankings[0], -1)
                return lax.map(jointly, orders)[None]

            room, price = self.max_steps.value - state.count, self.prices.marginal(bought)
            (helps,), _ = narrowed_to_bundle(
                self.prices, bought[None], gain[None], helps[None], together, room
            )
        best = first_best(gain / price, error / price, helps)
        picked = GreedyState(
            order=set_padded(state.order, state.count, best),
            gains=set_padded(state.gains, state.count, take_padded(gain, best)),
            count=state.count + (best >= 0),
            # Naive Bayes would count the evidence of a copy twice.
            available=state.available & (self.fingerprint != self.fingerprint[best]),
            log_belief=bayes_update(state.log_belief, jnp.log(self.ratios[:, best]), log=True),
            exhausted=best < 0,
        )
        return select(self.running(state), picked, state)

    def _prefix_gains(self, log_belief: jax.Array, order: jax.Array) -> jax.Array:
        """Return the fall in the log-loss from reading each prefix of some candidates."""

        def read(place: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple:
            log_belief, gains = state
            joint = bayes_update(log_belief, jnp.log(self.ratios[:, order[place]]), log=True)
            log_chance = jax.nn.logsumexp(joint, axis=0)
            gain = self.own[order[place]] - log_chance @ self.shares
            return joint - log_chance[None], gains.at[place].set(gain)

        start = jax.nn.log_softmax(log_belief, axis=0), jnp.zeros_like(self.own)
        count = jnp.sum(order >= 0, dtype=jnp.int32)
        return jnp.cumsum(lax.fori_loop(jnp.int32(0), count, read, start)[1])

    def running(self, state: GreedyState) -> jax.Array:
        return (state.count < self.max_steps.value) & ~state.exhausted

    def progress(self, state: GreedyState) -> tuple[jax.Array, jax.Array]:
        return state.count, jnp.asarray(self.max_steps.value)

    def finish(self, state: GreedyState) -> tuple[jax.Array, jax.Array]:
        return state.order, state.gains

    @property
    def chunk_steps(self) -> int:
        return 4  # a step passes over all the evidence, so few may be wasted after the last

    @property
    def scratch_size(self) -> int:
        return self.ratios.size


def greedy_order(
    problem: Problem, candidates: Plan, counts: jax.Array, class_totals: jax.Array, sample: Sample
) -> GreedyOrder:
    """Gather the evidence that each of some laid-out candidates holds on each sampled row."""
    n_candidates = problem.limits.n_candidates.bound
    is_own = sample.labels[None] == jnp.arange(candidates.n_classes, dtype=jnp.int32)[:, None]
    codes = bin_of(sample.values.T, candidates.model.edges[:, None])
    # Leaving each row out of its own likelihoods keeps a column from gaining by overfitting.
    left_out = jax.vmap(functools.partial(likelihoods, own_rows=1))(counts, candidates.model.edges)

    def look_up(likelihood: jax.Array) -> jax.Array:
        tables = log_table(with_gaps(likelihood, candidates.model.gap_chances))
        return jax.vmap(lambda table, own: table[own])(tables, codes)

    evidence = jnp.where(is_own.T[None], look_up(left_out), look_up(candidates.model.likelihood))
    fingerprint = fingerprints(codes, sample.weights > 0)
    free = jnp.zeros_like(evidence[0])
    if problem.n_free or not problem.groups.are_columns:
        slot = jnp.where(
            candidates.step >= 0, candidates.step, n_candidates
        )  # padding holds no evidence
        evidence = jax.ops.segment_sum(evidence, slot, n_candidates + 1)
        evidence, free = evidence[:-1], evidence[-1]
        fingerprint = jax.ops.segment_sum(fingerprint, slot, n_candidates)
    evidence = jnp.moveaxis(evidence - evidence.max(axis=2, keepdims=True), 2, 0)
    evidence = jnp.maximum(evidence, jnp.log(jnp.finfo(jnp.float32).tiny) / 2)

    # Classes weigh as the prior says, which need not be as they occur.
    shares = normalise(sample.weights * safe_divide(candidates.prior, class_totals)[sample.labels])
    return GreedyOrder(
        ratios=jnp.exp(evidence),
        own=jnp.einsum("icn,in->c", evidence, is_own * shares[None]),
        fingerprint=fingerprint,
        prices=problem.prices_of(candidates.order),
        available=candidates.order >= 0,
        log_belief=jnp.log(candidates.prior)[:, None] + free.T,
        shares=shares,
        first_loss=entr(candidates.prior).sum(),
        max_steps=problem.limits.n_steps,
    )
