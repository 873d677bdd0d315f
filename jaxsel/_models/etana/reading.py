"""Reading features for a batch of rows: the steps that every kind of prediction shares."""

from __future__ import annotations

from typing import Any

import numpy as np

from jaxsel._core.arrays import namespace
from jaxsel._core.pytree import Record
from jaxsel._core.types import AnyArray
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.rules import StoppingRule
from jaxsel._models.loops import map_arrays, only_if, select_rows


class Decision(Record):
    """What a policy answers for m rows.

    Attributes
    ----------
    label : Array of shape (m,)
        The answer of least expected cost.
    proba : Array of shape (m, N)
        The belief at which each row stopped.
    n_features : Array of shape (m,)
        The features paid for; a group counts once.
    cost : Array of shape (m,)
        Their bill, with each set-up counted once.
    read : Array of shape (m, steps), or None
        On request, their group numbers in the order of reading, padded with -1.
    """

    label: AnyArray
    proba: AnyArray
    n_features: AnyArray
    cost: AnyArray
    read: AnyArray | None = None


class Reading(Record):
    """How far each of m rows has come."""

    stage: AnyArray  # the one that it wants next; -1 once it has decided
    state: Any  # the belief model's own
    n_features: AnyArray
    cost: AnyArray
    bought_at: AnyArray  # (m, steps) when it bought each feature, or -1; (m, 0) in a fixed order

    @property
    def undecided(self) -> AnyArray:
        """Which rows want more."""
        return self.stage >= 0


class Reader(Record):
    """A plan, and the rule that says how much of it each row reads."""

    plan: Plan
    rule: StoppingRule

    def start(self, n_rows: int) -> Reading:
        """Return the state of rows that have read nothing."""
        one_row = self.start_from(self.plan.model.initial_state())
        return map_arrays(lambda part: part.repeat(n_rows, axis=0), one_row)

    def start_from(self, state: Any) -> Reading:
        """Let rows choose their first stage, given the belief model's state."""
        belief = self.plan.model.probabilities(state)
        xp, n_places = namespace(belief), 0 if self.rule.follows_order else len(self.plan.order)
        zeros = xp.zeros(len(belief), np.int32)
        bought_at = xp.full((len(belief), n_places), -1, np.int32)
        return Reading(
            stage=self._next_stage(xp.int32(0), state, bought_at, zeros == 0),
            state=state,
            n_features=zeros,
            cost=zeros.astype(belief.dtype),
            bought_at=bought_at,
        )

    def observe(self, reading: Reading, stage: AnyArray, values: AnyArray) -> Reading:
        """Give a value to each row that wants this stage: one for all rows, or one a row."""
        return self.having_read(reading, stage, self.plan.update(reading.state, stage, values))

    def having_read(self, reading: Reading, stage: AnyArray, updated: Any) -> Reading:
        """Give the rows that wanted a stage their new state, and charge them for it."""
        plan, xp, bought_at = self.plan, namespace(reading.stage), reading.bought_at
        reads = reading.undecided & (reading.stage == stage)
        state, buys = select_rows(reads, updated, reading.state), reads & plan.opens[stage]
        cost = reading.cost + xp.where(buys, plan.charge(stage, bought_at), 0)
        if not self.rule.follows_order:
            place = xp.where(buys, plan.step[stage], -1)[:, None]
            is_bought = xp.arange(len(plan.order), dtype=np.int32)[None] == place
            bought_at = xp.where(is_bought, reading.n_features[:, None], bought_at)
        following = self._next_stage(stage + 1, state, bought_at, reads)
        return Reading(
            stage=xp.where(reads, following, reading.stage),
            state=state,
            n_features=reading.n_features + buys,
            cost=cost,
            bought_at=bought_at,
        )

    def _next_stage(
        self, following: AnyArray, state: Any, bought_at: AnyArray, moves: AnyArray
    ) -> AnyArray:
        """Return the stage that each moving row wants: the rest of its feature, or a choice."""
        xp, continues = namespace(moves), self.plan.continues(following)

        def choose(_: AnyArray) -> AnyArray:
            return self.rule.choose(self.plan, following, state, bought_at)

        choice = xp.full(len(moves), -1, np.int32)
        if self._skips_needless_choices:
            choice = only_if((moves & ~continues).any(), choose, choice)
        else:
            choice = choose(choice)
        return xp.where(continues, following, choice)

    @property
    def _skips_needless_choices(self) -> bool:
        """A choice among all features is slow, and most stages of a group need none."""
        return not self.rule.follows_order

    def observe_wanted(self, reading: Reading, values: AnyArray) -> Reading:
        """Give each undecided row the value that it wants, out of (m, K) values."""
        stage = reading.stage.max() if self.rule.follows_order else reading.stage
        wanted = namespace(values).take_along_axis(values, reading.stage.clip(0)[:, None], axis=1)
        return self.observe(reading, stage, wanted[:, 0])

    def features_read(self, reading: Reading) -> AnyArray:
        """Return each row's groups in the order in which it read them, padded with -1."""
        order, xp = self.plan.order, namespace(reading.stage)
        place = xp.arange(len(order), dtype=np.int32)[None]
        is_read = place < reading.n_features[:, None]
        if not self.rule.follows_order:
            place = xp.argsort(
                xp.where(reading.bought_at < 0, len(order), reading.bought_at), axis=1
            )
        return xp.where(is_read, order[place], -1)
