"""What FoBa's two searches share: their options, their result, and the refit of a subset."""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxsel._core.branching import first_status
from jaxsel._core.numerics import set_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.shapes import all_non_negative
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._core.types import PyTree, State
from jaxsel._models.prices import Prices
from jaxsel.fitters.protocol import Refit
from jaxsel.fitters.search import Search
from jaxsel.selection.categories import AIC_PRICE
from jaxsel.selection.criteria import Criterion
from jaxsel.selection.evidence import Evidence
from jaxsel.selection.scores import Scores

MOVES_PER_SLOT = 10


class History(Record):
    """Every add (1) and removal (-1) so far, with its group, and the fit after it."""

    actions: jax.Array
    moved: jax.Array
    values: jax.Array  # these two begin before the first move, and repeat the latest
    criteria: jax.Array | None
    n_steps: jax.Array

    def after(
        self, action: jax.Array, group: jax.Array, value: jax.Array, criterion: jax.Array
    ) -> Self:
        """Note the move of a group, or of several padded with -1. The action 0 notes only a fit."""
        steps = self.n_steps + jnp.arange(group.size, dtype=jnp.int32).reshape(group.shape)
        steps = jnp.where((action != 0) & (group >= 0), steps, -1)
        later = jnp.arange(len(self.values), dtype=jnp.int32) >= self.n_steps + (action != 0)
        return self.replace(
            actions=set_padded(self.actions, steps, action),
            moved=set_padded(self.moved, steps, group),
            values=jnp.where(later, value, self.values),
            criteria=None if self.criteria is None else jnp.where(later, criterion, self.criteria),
            n_steps=self.n_steps + size_of(steps),
        )


class Best(Record):
    """A model for each size, with at most that many groups."""

    slots: jax.Array
    snapshot: Any  # the fitter's
    criterion: jax.Array


class Result(Record):
    """The latest fit of a search, and all that it has recorded."""

    slots: jax.Array  # the fit's groups in order of arrival, padded with -1
    value: jax.Array
    rank: jax.Array
    status: jax.Array
    history: History
    best: Best

    @property
    def size(self) -> jax.Array:
        return size_of(self.slots)


class Subset(NamedTuple):
    """A subset that has just been fitted."""

    fit: Refit
    evidence: Evidence | None
    scores: Scores  # weighed against that evidence
    worth_adding: jax.Array  # the mask of useful groups whose score reaches ``tol``


class SubsetSearch(Search[State]):
    """A search that adds and removes groups. Each step fits one subset, and picks the next."""

    tol: jax.Array | None
    removal_share: jax.Array
    backward: bool = static()
    max_features: Bounded | None
    max_steps: int | None = static()

    @property
    def by_criterion(self) -> bool:
        """Whether a criterion chooses among the best models of each size."""
        return False

    @property
    def most_groups(self) -> jax.Array:
        """The size of the largest subset that may be the answer."""
        limit = self.max_features
        return jnp.asarray(self.n_slots if limit is None else limit.value, jnp.int32)

    @property
    def chunk_steps(self) -> int:
        return 1

    @property
    def work(self) -> int:
        # A model may have far more slots than X has columns, as the edges of a graph do. Its
        # Hessian and the factor of that then outweigh the data, and are worth optimised code.
        return 2 * self.n_slots**2

    def chosen(self, result: Result) -> jax.Array:
        """Return the index of the answer among the best models of each size."""
        if not self.by_criterion:
            return self.most_groups
        allowed = jnp.arange(len(result.best.criterion), dtype=jnp.int32) <= self.most_groups
        return jnp.argmin(jnp.where(allowed, result.best.criterion, jnp.inf)).astype(jnp.int32)

    def in_order(self, slots: jax.Array) -> jax.Array:
        """Return the groups of a subset in order of arrival."""
        return slots

    def empty(self) -> tuple[PyTree, Result]:
        """Return the fitter's state and the records before the first fit."""
        fit, status = self.fitter.start(self.n_slots)
        slots, zero = jnp.full(self.n_slots, -1, jnp.int32), jnp.zeros((), self.fitter.dtype)
        n_sizes = 1 + (self.n_slots if self.max_features is None else self.max_features.bound)
        n_moves = MOVES_PER_SLOT * self.n_slots if self.max_steps is None else self.max_steps
        valid = self.candidates.are_valid & all_non_negative(self.tol, self.removal_share)
        valid &= self.removal_share < 1
        best = Best(slots=slots, snapshot=self.fitter.snapshot(fit), criterion=zero)
        values = jnp.zeros(n_moves + 1, zero.dtype)
        return fit, Result(
            slots=slots,
            value=zero,
            rank=jnp.int32(0),
            status=first_status((~valid, Status.INVALID_INPUT), otherwise=status),
            history=History(
                actions=jnp.zeros(n_moves, jnp.int32),
                moved=jnp.full(n_moves, -1, jnp.int32),
                values=values,
                criteria=None if self.candidates.criterion is None else values,
                n_steps=jnp.int32(0),
            ),
            best=jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (n_sizes, *leaf.shape)), best),
        )

    def refit(self, state: PyTree, slots: jax.Array, may_add: jax.Array) -> tuple[PyTree, Subset]:
        """Fit the groups in the slots, and weigh the scores of the others."""
        candidates, (state, fit) = self.candidates, self.fitter.refit(state, slots, may_add)
        evidence = self.fitter.evidence(state) if candidates.need_evidence else None
        scores = self.weighed(fit.scores, evidence)
        worth_adding = scores.useful
        if self.tol is not None:
            worth_adding &= ~stopping_test(
                scores.tested * self.fitter.unit, self.tol, self.fitter.rule
            )
        return state, Subset(fit, evidence, scores, worth_adding)

    def weighed(self, scores: Scores, evidence: Evidence | None) -> Scores:
        """Make a category pay for its width, at the price that will judge the model."""
        candidates = self.candidates
        price = candidates.criterion_at(evidence).price if candidates.criterion else AIC_PRICE
        return candidates.weighed(scores, evidence, None, price)

    def full_slots(self, empty: Subset) -> jax.Array:
        """List all groups, the strongest alone first: a fitter leaves out the later dependents."""
        choosable = self.candidates.choosable
        ranked = jnp.argsort(jnp.where(choosable, -empty.scores.score, jnp.inf)).astype(jnp.int32)
        return jnp.where(choosable[ranked], ranked, -1)

    def criterion_at(self, subset: Subset) -> Criterion:
        """Return the criterion at a subset."""
        return self.candidates.criterion_at(subset.evidence)

    def with_rounding(self, state: PyTree, result: Result) -> Result:
        """Say so if a search that ended by itself may have ended for want of digits."""
        by_itself = (result.status == Status.NO_GAIN) | (result.status == Status.CRITERION)
        if self.max_features is not None and not self.by_criterion:
            by_itself &= result.size < self.max_features.value
        is_lost = by_itself & self.fitter.is_lost_in_rounding(state)
        return result.replace(
            status=first_status((is_lost, Status.ROUNDING), otherwise=result.status)
        )


def stopping_test(score: jax.Array, tol: jax.Array, rule: str) -> jax.Array:
    """Tell whether a gradient is below epsilon, or a gain, whose root is the score, below delta.

    References
    ----------
    Liu, Fujimaki and Ye (2014), the stopping conditions of FoBa-gdt and FoBa-obj.
    """
    return score < (jnp.sqrt(tol) if rule == "objective" else tol)


def size_of(slots: jax.Array) -> jax.Array:
    """Return the number of groups in some slots."""
    return jnp.sum(slots >= 0, dtype=jnp.int32)


def after_move(slots: jax.Array, action: jax.Array | int, group: jax.Array) -> jax.Array:
    """Return the slots after a group is added (1) or removed (-1)."""
    added = set_padded(slots, jnp.where(action > 0, size_of(slots), -1), group)
    position = jnp.arange(len(slots), dtype=jnp.int32)
    leaving = jnp.max(jnp.where(slots == group, position, 0), initial=0)
    closed_up = jnp.where(position >= leaving, jnp.append(slots, jnp.int32(-1))[1:], slots)
    return jnp.where(action < 0, closed_up, added)


def fair_shares(prices: Prices, bought: jax.Array) -> jax.Array:
    """Return each bought group's part of the bill, with a set-up split among those that need it."""
    users = jnp.sum(prices.needs & bought[:, None], axis=0).astype(prices.costs.dtype)
    each = prices.setup_costs / jnp.maximum(users, 1)
    return jnp.asarray(prices.costs) + jnp.where(prices.needs, each[None], 0).sum(axis=1)
