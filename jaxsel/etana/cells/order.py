"""The order of the features under cells: next comes the column that gains most for its cost.

A gain is the fall in the leave-one-out log-loss. Before each step the classes are cut into cells
on the columns taken so far. Those cuts do not look at the other classes, which would flatter the
rows that are left out. Every candidate is screened on a sample of rows, and the best few are
scored on more of them. When no gain is clear, a score test looks for a pair of columns that acts as
an exclusive or. A group is judged by its best column, and then adds those of its others that help.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import entr

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import select, when
from jaxsel._core.driver import Method
from jaxsel._core.numerics import coarsen, safe_divide, set_padded, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.sizes import Bounded
from jaxsel._models.bundles import best_bundle, shares_together
from jaxsel._models.etana.cells import calibrated
from jaxsel._models.loops import fold_where, map_where
from jaxsel._models.prices import Prices
from jaxsel.etana.cells.histograms import Column, cell_counts
from jaxsel.etana.cells.leave_one_out import LeftOut
from jaxsel.etana.cells.partition import Partition, Points, into_compact_cells
from jaxsel.linalg.scores import first_best

BANDWIDTH = 0.3
_SHORTLIST = 8
_POWERS, _DOUBT = (0.4, 0.6, 0.8, 1.0), 0.01  # so that no gain comes of undoing overconfidence
_LEAST_GAIN = 1e-3  # as a share of the loss before any feature is bought, or of 1 if that is less
# A gain must be so many standard errors above the least. That of a category of many levels, such as
# a postcode, rests on the luck of a few rows to a level.
_STANDARD_ERRORS, _STANDARD_ERRORS_IF_WIDE = 2.0, 3.0
# A column that tells the classes apart on its own needs no such margin. Among the first features it
# may even fall as far short: a few rows are soon settled, and folds show whether more pays.
_BENEFIT_OF_DOUBT = 10


class JudgedRows(Record):
    """Rows on which gains are measured, each left out in its turn."""

    rows: jax.Array
    shares: jax.Array  # that sum to 1
    size: jax.Array  # their effective number

    def mean_and_error(self, by_row: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the means of (..., m) values, and their standard errors.

        A few rows that all agree do not make a mean exact, so the error has a floor.
        """
        mean = by_row @ self.shares
        variance = jnp.square(by_row - mean[..., None]) @ self.shares
        return mean, jnp.sqrt(safe_divide(variance + safe_divide(0.0025, self.size), self.size))


class OrderState(Record):
    """The order so far. A feature is *open* while more of its columns may be taken, for free."""

    order: jax.Array  # places among the candidates, padded with -1
    gains: jax.Array
    count: jax.Array
    open: jax.Array  # at first -1, for the columns of `always`
    left: jax.Array  # (P,) the columns that can still be taken
    taken: jax.Array  # (K,) those that were, padded with -1
    exhausted: jax.Array


class CellOrder(Method[OrderState]):
    """Orders some candidate features, which have P columns between them. It works in float32."""

    points: Points  # in all P columns
    columns: Column
    kernels: jax.Array  # (P, S, S)
    prior: jax.Array
    place: jax.Array  # (P,) of each column's feature among the candidates; -1 if it is free
    usable: jax.Array  # (P,)
    tells_alone: jax.Array
    is_wide: jax.Array
    fingerprint: jax.Array  # (P,) equal for columns that put every row in the same slots
    judged: JudgedRows
    screen: JudgedRows  # a sample of the judged rows, by their places
    prices: Prices
    min_steps: jax.Array  # taken even if they gain nothing
    max_steps: Bounded
    max_columns: Bounded
    most_cells: int = static()  # of a class
    is_given: bool = static()  # whether the candidates are to be taken as they stand

    def init(self) -> OrderState:
        return OrderState(
            order=jnp.full(self.max_steps.bound, -1, jnp.int32),
            gains=jnp.zeros(self.max_steps.bound, self.prior.dtype),
            count=jnp.int32(0),
            open=jnp.int32(-1),
            left=self.usable,
            taken=jnp.full(self.max_columns.bound, -1, jnp.int32),
            exhausted=jnp.array(False),
        )

    def _still_open(self, state: OrderState) -> jax.Array:
        # Each feature that may yet come is sure of one column.
        spoken_for = jnp.sum(state.taken >= 0) + self.max_steps.value - state.count
        return state.left & (self.place == state.open) & (spoken_for < self.max_columns.value)

    def running(self, state: OrderState) -> jax.Array:
        has_room = state.count < self.max_steps.value
        return self._still_open(state).any() | (has_room & ~state.exhausted)

    def step(self, state: OrderState) -> OrderState:
        inside = self._still_open(state).any()
        offered = state.left & (self.place == state.count if self.is_given else self.place >= 0)
        offered = jnp.where(inside, self._still_open(state), offered)
        partition, left_out = self._left_out(state.taken)
        column, runner_up, gain, is_clear = self._best_column(
            state, partition, left_out, offered, inside
        )
        if self.is_given:  # even a feature that has nothing to offer gets a stage
            first = jnp.argmax(self.place == state.count).astype(jnp.int32)
            runner_up = jnp.where(runner_up < 0, first, runner_up)
        else:
            wanted = ~is_clear & ~inside
            half = when(wanted, lambda _: self._half_of_a_pair(state, left_out, offered), column)
            column = jnp.where(wanted & (half >= 0), half, column)
        is_forced = (column < 0) & ~inside & (state.count < self.min_steps)
        column = jnp.where(is_forced, runner_up, column)

        opens = ~inside & (column >= 0)
        count, opened = state.count + opens, self.place[column]
        spent = jnp.where(column >= 0, self.fingerprint == self.fingerprint[column], offered)
        stepped = OrderState(
            order=set_padded(state.order, jnp.where(opens, state.count, -1), opened),
            gains=set_padded(state.gains, count - 1, state.gains[count - 1] + gain.clip(min=0)),
            count=count,
            open=jnp.where(opens, opened, state.open),
            left=state.left & ~spent,
            taken=set_padded(state.taken, jnp.sum(state.taken >= 0, dtype=jnp.int32), column),
            exhausted=~inside & ~opens,
        )
        return select(self.running(state), stepped, state)

    def points_in(self, taken: jax.Array) -> Points:
        """Return the rows in some of the columns."""
        slots, scores = self.points.slots[taken], take_padded(self.points.scores, taken)
        return self.points.replace(slots=slots.astype(jnp.int32), scores=scores)

    def _left_out(self, taken: jax.Array) -> tuple[Partition, LeftOut]:
        """Cut the classes on the columns taken, and let the judged rows read those."""
        points, rows = self.points_in(taken), self.judged.rows
        whole = Partition.by_class(points, len(self.prior), self.most_cells)
        partition = into_compact_cells(whole, points)
        mass = partition.mass(points.weights)

        def read(stage: jax.Array, before: LeftOut) -> LeftOut:
            return self._after(partition, before, rows, taken[stage])[0]

        start = LeftOut.unread(mass, self.prior, partition.cells[rows], points.own[rows])
        left_out = fold_where(taken >= 0, read, start)
        belief, powers = left_out.belief, jnp.array(_POWERS, mass.dtype)
        tempered = jax.vmap(lambda power: calibrated(belief, self.prior, power, 0))(powers)
        losses = jax.vmap(self._losses, (0, None))(tempered, left_out.labels) @ self.judged.shares
        best = jnp.argmax(losses <= losses.min() * (1 + 1024 * epsilon(losses)))
        return partition, left_out.scaled(safe_divide(tempered[best], belief).T)

    def _after(
        self, partition: Partition, before: LeftOut, rows: jax.Array, column: jax.Array
    ) -> tuple[LeftOut, jax.Array]:
        """Let some rows read a column; the padding -1 is no evidence."""
        (n_classes, n_cells), n_slots = partition.in_use.shape, self.kernels.shape[1]
        slots = self.points.slots[column].astype(jnp.int32)
        shape = n_classes, n_slots, n_cells
        counts = cell_counts(slots, self.points.weights, partition.cells, shape)
        own = jax.tree.map(lambda part: part[column], self.columns)
        read = jnp.where(column >= 0, slots[rows], n_slots - 1)
        return before.after(own, self.kernels[column], counts, read)

    def _losses(self, belief: jax.Array, labels: jax.Array) -> jax.Array:
        chance = jnp.take_along_axis(belief, labels[:, None], axis=1)[:, 0]
        return -jnp.log((1 - _DOUBT) * chance + _DOUBT * self.prior[labels] + 1e-30)

    def _row_gains(
        self, partition: Partition, before: LeftOut, rows: jax.Array, columns: jax.Array
    ) -> jax.Array:
        """Return the (columns, m) fall in each row's log-loss from one more column."""
        losses = self._losses(before.belief, before.labels)

        def gains_of(column: jax.Array) -> jax.Array:
            _, belief = self._after(partition, before, rows, column)
            return losses - self._losses(belief, before.labels)

        return map_where(columns >= 0, jax.vmap(gains_of), columns, item_size=before.weights.size)

    def _best_column(
        self,
        state: OrderState,
        partition: Partition,
        left_out: LeftOut,
        offered: jax.Array,
        inside: jax.Array,
    ) -> tuple[jax.Array, ...]:
        """Return the best buy among the columns that help, and among all; either may be -1.

        Then come the first one's gain, and whether that is beyond doubt.
        """
        columns = jnp.where(offered, jnp.arange(len(offered), dtype=jnp.int32), -1)
        sample, rows = left_out.take(self.screen.rows), self.judged.rows[self.screen.rows]
        rough, error = self.screen.mean_and_error(self._row_gains(partition, sample, rows, columns))
        rough -= jnp.where(self.tells_alone, 0, error)
        price = jnp.where(inside, 1, self._weighed_prices(state, left_out, rough)[self.place])
        merit = jnp.where(offered, coarsen(_rate(rough, price)), -jnp.inf)
        best = jnp.sort(lax.top_k(merit, min(_SHORTLIST, len(merit)))[1])

        by_row = self._row_gains(partition, left_out, self.judged.rows, columns[best])
        gains, errors = self.judged.mean_and_error(by_row)
        is_early = ~inside & (state.count < _BENEFIT_OF_DOUBT)
        bar = jnp.where(self.tells_alone[best], jnp.where(is_early, -1, 0), 1) * _STANDARD_ERRORS
        bar = jnp.where(self.is_wide[best], _STANDARD_ERRORS_IF_WIDE, bar).astype(gains.dtype)
        least = _LEAST_GAIN * jnp.minimum(entr(self.prior).sum(), 1)
        rates = _rate(gains, price[best])
        ties = 1024 * epsilon(rates) * abs(rates)
        pick, runner_up = (
            first_best(rates, ties, offered[best] & allowed)
            for allowed in (gains > least + bar * errors, True)
        )
        found = (take_padded(best, own, fill=-1) for own in (pick, runner_up))
        gain, error = take_padded(gains, pick), take_padded(errors, pick)
        return *found, gain, gain > least + _STANDARD_ERRORS * error

    def _weighed_prices(
        self, state: OrderState, left_out: LeftOut, column_gains: jax.Array
    ) -> jax.Array:
        """Return the candidates' prices; those of the best bundle are as good a buy as it is."""
        bought = set_padded(jnp.zeros(len(self.prices.costs), bool), state.order, True)
        price = jnp.asarray(self.prices.marginal(bought))
        if not self.prices.has_setups:
            return price
        loss = self.judged.shares @ entr(left_out.belief).sum(axis=1)
        share = jax.ops.segment_max(safe_divide(column_gains, loss), self.place, len(price))
        share, room = share.clip(0, 1), self.max_steps.value - state.count
        together, shares = shares_together(share[None]), share[None]
        (members,), (rate,) = best_bundle(
            self.prices, bought[None], shares, shares > 0, together, room
        )
        lead = jnp.max(jnp.where(members, share / price, 0))
        return jnp.where(members & (rate > lead), price * safe_divide(lead, rate), price)

    def _half_of_a_pair(
        self, state: OrderState, left_out: LeftOut, offered: jax.Array
    ) -> jax.Array:
        """Return one of two columns that tell the class only together, as in XOR, or else -1.

        With u the centred indicator of a column's lower half and r the residuals of a class, the
        score test of a pair is ``sum(w r u u')^2 / sum(w (r u u')^2)``, under Bonferroni's bound.
        """
        shares, belief = self.judged.shares, left_out.belief
        slots = self.points.slots[:, self.judged.rows].astype(shares.dtype)
        is_low = slots < (slots @ shares)[:, None]
        u = jnp.where(offered[:, None], is_low - (is_low @ shares)[:, None], 0)
        residuals = jax.nn.one_hot(left_out.labels, belief.shape[1], dtype=u.dtype) - belief

        def scores(r: jax.Array) -> jax.Array:
            spread = jnp.square(u * r[None]) * shares[None] @ jnp.square(u).T
            return jnp.triu(safe_divide(jnp.square(u * (r * shares)[None] @ u.T), spread), 1).max(1)

        score = map_in_batches(scores, residuals.T, item_size=u.size + len(u) ** 2).max(axis=0)
        n_tests = jnp.square(offered.sum(dtype=u.dtype)) * belief.shape[1]
        has_room = state.count + 2 <= self.max_steps.value
        is_evident = has_room & (self.judged.size * score > 2 * jnp.log(100 * n_tests + 1))
        return first_best(score, 1024 * epsilon(score) * score, is_evident)

    def progress(self, state: OrderState) -> tuple[jax.Array, jax.Array]:
        return state.count, jnp.asarray(self.max_steps.value)

    @property
    def chunk_steps(self) -> int:
        return 1

    @property
    def work(self) -> int:
        return self.scratch_size * len(self.usable)

    @property
    def scratch_size(self) -> int:
        return 4 * len(self.prior) * self.most_cells * len(self.judged.rows)


def _rate(gain: jax.Array, price: jax.Array) -> jax.Array:
    """Return the gain for the price. A high price must not make a loss look small."""
    return jnp.where(gain > 0, gain / price, gain)
