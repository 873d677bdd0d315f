"""Reading features for a batch of rows: the steps that every kind of prediction shares."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.branching import any_in_batch, repeat_while, select, when
from jaxsel._core.numerics import take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.tuning import block_sizes
from jaxsel.etana.plan import Plan
from jaxsel.etana.stopping.rule import StoppingRule

Take = Callable[[jax.Array], jax.Array]  # from stages, padded with -1, to their (m, stages) values

# Where one update costs more than a look at the rows, so many fill any device. In a larger block a
# few stragglers would pay for all the rest.
_COSTLY_ROWS = 4096


class Reading(Record):
    """How far each of m rows has come."""

    stage: jax.Array  # the one that it wants next; -1 once it has decided
    state: Any  # the belief model's own
    n_features: jax.Array
    cost: jax.Array
    bought_at: jax.Array  # (m, steps) when it bought each feature, or -1; (m, 0) in a fixed order

    @property
    def undecided(self) -> jax.Array:
        """Which rows want more."""
        return self.stage >= 0


class Reader(Record):
    """A plan, and the rule that says how much of it each row reads."""

    plan: Plan
    rule: StoppingRule

    @property
    def _is_costly(self) -> bool:
        return self.plan.model.stages_at_a_time == 1

    def start(self, n_rows: int) -> Reading:
        """Return the state of rows that have read nothing."""
        one_row = self.start_from(self.plan.model.initial_state())
        return jax.tree.map(lambda part: jnp.repeat(part, n_rows, axis=0), one_row)

    def start_from(self, state: Any) -> Reading:
        """Let rows choose their first stage, given the belief model's state."""
        zeros = jnp.zeros(len(self.plan.model.probabilities(state)), jnp.int32)
        n_places = 0 if self.rule.follows_order else len(self.plan.order)
        reading = Reading(
            stage=zeros,
            state=state,
            n_features=zeros,
            cost=zeros.astype(self.plan.prior.dtype),
            bought_at=jnp.full((len(zeros), n_places), -1, jnp.int32),
        )
        return self._move_on(reading, jnp.int32(0))

    def observe(self, reading: Reading, stage: jax.Array, values: jax.Array) -> Reading:
        """Give a value to each row that wants this stage: one for all rows, or one a row."""
        assert values.shape == reading.stage.shape
        return self.having_read(reading, stage, self.plan.update(reading.state, stage, values))

    def having_read(self, reading: Reading, stage: jax.Array, updated: Any) -> Reading:
        """Give the rows that wanted a stage their new state, and charge them for it."""
        plan, reads = self.plan, reading.undecided & (reading.stage == stage)
        buys = reads & plan.opens[stage]
        place = jnp.where(buys, plan.step[stage], -1)[:, None]
        is_bought = lax.broadcasted_iota(jnp.int32, reading.bought_at.shape, 1) == place
        reading = Reading(
            stage=reading.stage,
            state=jax.vmap(select)(reads, updated, reading.state),
            n_features=reading.n_features + buys,
            cost=reading.cost + jnp.where(buys, plan.charge(stage, reading.bought_at), 0),
            bought_at=jnp.where(is_bought, reading.n_features[:, None], reading.bought_at),
        )
        return self._move_on(reading, stage + 1, reads)

    def _move_on(
        self, reading: Reading, following: jax.Array, moves: jax.Array | bool = True
    ) -> Reading:
        continues = self.plan.continues(following)

        def choose(_: jax.Array) -> jax.Array:
            return self.rule.choose(self.plan, following, reading.state, reading.bought_at)

        if self.rule.follows_order or not (block_sizes().branches or self._is_costly):
            choice = choose(reading.stage)
        else:  # a choice among all features is slow, and most stages of a group need none
            choice = when(jnp.any(moves & ~continues), choose, reading.stage)
        stage = jnp.where(continues, following, choice)
        return reading.replace(stage=jnp.where(moves, stage, reading.stage))

    def read_all(self, take: Take, n_rows: int) -> Reading:
        """Read until the last row has decided."""
        return self.read_on(self.start(n_rows), take, jnp.int32(0), len(self.plan.columns))

    def read_on(
        self, reading: Reading, take: Take, first: jax.Array, end: jax.Array | int
    ) -> Reading:
        """Read from the stage that all undecided rows want, up to but not including another."""
        if block_sizes().branches:
            return self._read_on(reading, take, first, end)
        # A loop for each alternative leaves no branch in a stage. All but one end at once.
        for applies, rule in self.rule.alternatives():
            reader = self.replace(rule=rule)
            reading = reader._read_on(reading, take, first, jnp.where(applies, end, first))
        return reading

    def _read_on(
        self, reading: Reading, take: Take, first: jax.Array, end: jax.Array | int
    ) -> Reading:
        n_stages, size = len(self.plan.columns), block_sizes().undecided_rows
        size = min(size, _COSTLY_ROWS) if self._is_costly else size
        count = min(self.plan.model.stages_at_a_time, n_stages)
        offsets = jnp.arange(count, dtype=jnp.int32)
        pool = None if self.rule.follows_order else take(jnp.arange(n_stages, dtype=jnp.int32))

        def read_chunk(state: tuple[jax.Array, Reading]) -> tuple[jax.Array, Reading]:
            first, reading = state
            stages = jnp.where(first + offsets < jnp.minimum(end, n_stages), first + offsets, -1)
            values = take(stages) if pool is None else pool

            def read_rows(reading: Reading, values: jax.Array) -> Reading:
                def read(reading: Reading, offset: jax.Array) -> tuple[Reading, None]:
                    if pool is None:
                        return self.observe(reading, stages[offset], values[:, offset]), None
                    return self.observe_wanted(reading, values), None

                return lax.scan(read, reading, offsets)[0]

            return first + count, _on_undecided(read_rows, reading, values, size)

        def is_wanted(state: tuple[jax.Array, Reading]) -> jax.Array:
            return (state[0] < end) & state[1].undecided.any()

        return repeat_while(is_wanted, read_chunk, (first, reading))[1]

    def observe_wanted(self, reading: Reading, values: jax.Array) -> Reading:
        """Give each undecided row the value that it wants, out of (m, K) values."""
        stage = reading.stage.max() if self.rule.follows_order else reading.stage
        wanted = jnp.take_along_axis(values, jnp.maximum(reading.stage, 0)[:, None], axis=1)
        return self.observe(reading, stage, wanted[:, 0])

    def features_read(self, reading: Reading) -> jax.Array:
        """Return each row's groups in the order in which it read them, padded with -1."""
        order = self.plan.order
        place = jnp.arange(len(order), dtype=jnp.int32)[None]
        is_read = place < reading.n_features[:, None]
        if not self.rule.follows_order:
            place = jnp.argsort(
                jnp.where(reading.bought_at < 0, len(order), reading.bought_at), axis=1
            )
        return take_padded(order, jnp.where(is_read, place, -1), fill=-1)


def _on_undecided(
    function: Callable[[Reading, jax.Array], Reading],
    reading: Reading,
    values: jax.Array,
    size: int,
) -> Reading:
    """Apply a function to blocks of undecided rows, so that the others cost almost nothing."""
    n_rows = len(values)
    if n_rows <= 2 * size:
        return function(reading, values)
    undecided = any_in_batch(reading.undecided)
    place = jnp.cumsum(undecided, dtype=jnp.int32) - 1
    queue = jnp.full(n_rows + size, n_rows, jnp.int32)
    queue = queue.at[jnp.where(undecided, place, len(queue))].set(
        jnp.arange(n_rows, dtype=jnp.int32), mode="drop"
    )

    def one_block(block: jax.Array, reading: Reading) -> Reading:
        rows = lax.dynamic_slice_in_dim(queue, block * size, size)
        new = function(*jax.tree.map(lambda part: part[rows], (reading, values)))
        return jax.tree.map(lambda old, part: old.at[rows].set(part, mode="drop"), reading, new)

    return lax.fori_loop(jnp.int32(0), place[-1] // size + 1, one_block, reading)
