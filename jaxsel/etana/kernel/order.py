"""The kernel model's order: next comes the column, and its bandwidth, that gains most for its cost.

A gain is the fall in the leave-one-out log-loss. Every candidate is screened on a sample of the
rows, and the best few are scored on more of them.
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
from jaxsel._models.etana.kernel import Evidence, smoothed
from jaxsel._models.prices import Prices
from jaxsel.etana.kernel.leave_one_out import LeaveOneOut
from jaxsel.etana.kernel.slots import BANDWIDTHS
from jaxsel.linalg.scores import first_best
from jaxsel.selection.categories import NARROW_DF

_SHORTLIST = 6
_LEAST_GAIN = 1e-3  # as a share of the loss before any feature is bought
# That a gain must exceed. A category of many levels, such as a postcode, is mostly noise, and its
# gain rests on the luck of a few rows to a level.
_STANDARD_ERRORS, _STANDARD_ERRORS_IF_WIDE = 1.0, 3.0
# For a column that is taken although it gains nothing yet: one that was asked for may be noise,
# while half of a pair is known to matter.
_IF_GIVEN, _IF_PAIRED = BANDWIDTHS.index(0.5), BANDWIDTHS.index(0.25)


class JudgedRows(Record):
    """Stored rows on which gains are measured, each left out in its turn."""

    rows: jax.Array
    shares: jax.Array  # that sum to 1


class OrderState(Record):
    """The order so far. A feature is *open* while more of its columns may be taken, for free."""

    order: jax.Array  # places among the candidates, padded with -1
    gains: jax.Array
    count: jax.Array
    open: jax.Array  # at first -1, for the columns of `always`
    left: jax.Array  # (C,) the columns that can still be taken
    model: LeaveOneOut  # whose kernels are 0 for the columns that are not taken
    evidence: Evidence  # of the judged rows
    exhausted: jax.Array


class KernelOrder(Method[OrderState]):
    """Orders some candidate features, which have C columns between them."""

    model: LeaveOneOut
    log_kernels: jax.Array  # (C, bandwidths, B + 1, B + 1)
    place: jax.Array  # (C,) of each column's feature among the candidates; -1 if it is free
    usable: jax.Array  # (C,)
    n_levels: jax.Array  # (C,) 0 for a numeric column
    fingerprint: jax.Array  # (C,) equal for columns that put every row in the same slots
    judged: JudgedRows
    size: jax.Array  # the effective number of stored rows, once classes weigh as the prior says
    screen: JudgedRows  # a sample of the judged rows, by their places
    prices: Prices
    max_steps: Bounded
    is_given: bool = static()  # whether the candidates are to be taken as they stand

    def init(self) -> OrderState:
        return OrderState(
            order=jnp.full(self.max_steps.bound, -1, jnp.int32),
            gains=jnp.zeros(self.max_steps.bound, self.model.prior.dtype),
            count=jnp.int32(0),
            open=jnp.int32(-1),
            left=self.usable,
            model=self.model,
            evidence=self.model.unread(self.judged.rows),
            exhausted=jnp.array(False),
        )

    def _still_open(self, state: OrderState) -> jax.Array:
        return state.left & (self.place == state.open)

    def running(self, state: OrderState) -> jax.Array:
        has_room = state.count < self.max_steps.value
        return self._still_open(state).any() | (has_room & ~state.exhausted)

    def step(self, state: OrderState) -> OrderState:
        inside = self._still_open(state).any()
        offered = state.left & (self.place == state.count if self.is_given else self.place >= 0)
        offered = jnp.where(inside, self._still_open(state), offered)
        column, bandwidth, gain = self._best_column(state, offered, inside)
        if self.is_given:
            fallback = jnp.where(offered.any(), jnp.argmax(offered), -1).astype(jnp.int32)
            column, opened = jnp.where((column < 0) & ~inside, fallback, column), state.count
        else:
            wanted = (column < 0) & ~inside
            half = when(wanted, lambda _: self._half_of_a_pair(state, offered), column)
            column, bandwidth = select(wanted, (half, jnp.int32(_IF_PAIRED)), (column, bandwidth))
            opened = take_padded(self.place, column, fill=-1)
        opens = ~inside & (opened >= 0)
        log_kernels = set_padded(
            state.model.log_kernels, column, self.log_kernels[column, bandwidth]
        )
        model, count = state.model.replace(log_kernels=log_kernels), state.count + opens
        slots = jnp.where(column >= 0, model.stored[column, self.judged.rows], model.missing)
        spent = jnp.where(column >= 0, self.fingerprint == self.fingerprint[column], offered)
        taken = OrderState(
            order=set_padded(state.order, jnp.where(opens, state.count, -1), opened),
            gains=set_padded(state.gains, count - 1, state.gains[count - 1] + gain),
            count=count,
            open=jnp.where(opens, opened, state.open),
            left=state.left & ~spent,
            model=model,
            evidence=model.update(state.evidence, column, slots),
            exhausted=~inside & ~opens,
        )
        return select(self.running(state), taken, state)

    def _best_column(
        self, state: OrderState, offered: jax.Array, inside: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the column that gains most for its cost or else -1, its bandwidth and its gain."""
        sample = jax.tree.map(lambda part: part[self.screen.rows], state.evidence)
        columns = jnp.where(offered, jnp.arange(len(offered), dtype=jnp.int32), -1)
        rough = self._row_gains(state.model, sample, self.screen, columns, exact=False)
        rough = jnp.where(offered, jnp.tensordot(self.screen.shares, rough, 1).max(axis=1), 0)
        price = jnp.where(inside, 1, self._weighed_prices(state, rough)[self.place])
        # Where the screen sees no gain, a high price must not make a loss look small.
        merit = jnp.where(offered, coarsen(jnp.where(rough > 0, rough / price, rough)), -jnp.inf)
        best = jnp.sort(lax.top_k(merit, min(_SHORTLIST, len(merit)))[1])

        by_row = self._row_gains(
            state.model, state.evidence, self.judged, columns[best], exact=True
        )
        gains = jnp.tensordot(self.judged.shares, by_row, 1)
        variance = jnp.tensordot(self.judged.shares, jnp.square(by_row - gains[None]), 1)
        size = jnp.minimum(self.size, len(by_row) if self._is_sampled else jnp.inf)
        errors, is_wide = jnp.sqrt(variance / size), self.n_levels[best][:, None] > NARROW_DF + 1
        least = jnp.where(is_wide, _STANDARD_ERRORS_IF_WIDE * errors, _STANDARD_ERRORS * errors)
        least = jnp.maximum(least, _LEAST_GAIN * entr(self.model.prior).sum())
        helps = (gains > least) & offered[best][:, None]
        rates = gains / price[best][:, None]
        pick = first_best(rates.ravel(), 1024 * epsilon(rates) * abs(rates.ravel()), helps.ravel())
        return (
            take_padded(best, pick // len(BANDWIDTHS), fill=-1),
            jnp.where(pick >= 0, pick % len(BANDWIDTHS), _IF_GIVEN),
            take_padded(gains.ravel(), pick),
        )

    @property
    def _is_sampled(self) -> bool:
        return len(self.judged.rows) < len(self.model.labels)

    def _row_gains(
        self,
        model: LeaveOneOut,
        evidence: Evidence,
        judged: JudgedRows,
        columns: jax.Array,
        *,
        exact: bool,
    ) -> jax.Array:
        """Return the (m, columns, bandwidths) fall in each row's log-loss from one more column.

        The weights, summed by slot and class, serve every bandwidth. Unless ``exact``, they are
        not scaled to make the largest 1 again, which saves a pass and smooths a little more.
        """

        def of_tile(weights: jax.Array, tile: Evidence) -> tuple[jax.Array, jax.Array]:
            mass, label = weights * model.weights[:, None], model.labels[tile.row]

            def gain(near: jax.Array) -> jax.Array:
                beliefs = smoothed(near, tile.belief[:, None]), tile.belief[:, None]
                after, before = (jnp.take_along_axis(b, label[:, None, None], 2) for b in beliefs)
                tiny = jnp.finfo(jnp.float32).tiny
                return (jnp.log(after + tiny) - jnp.log(before + tiny))[..., 0]

            def gains_of(column: jax.Array) -> jax.Array:
                kernel = jnp.exp(self.log_kernels[column])[:, model.stored[column, tile.row]]
                near = jnp.einsum("hmb,bim->mhi", kernel, model.mass_by_slot(mass, column))
                if exact:
                    largest = jax.ops.segment_max(weights, model.stored[column], model.missing + 1)
                    near = safe_divide(near, (kernel * largest.T[None].clip(0)).max(2).T[..., None])
                return gain(near)

            def if_offered(column: jax.Array) -> jax.Array:
                zeros = jnp.zeros((len(label), len(BANDWIDTHS)), weights.dtype)
                return when(column >= 0, lambda _: gains_of(column), zeros)

            idle = gain(model.mass_by_class(weights)[:, None])
            return lax.map(if_offered, columns).swapaxes(0, 1), idle

        gains, idle = model.map_weights(of_tile, evidence)
        # Every step drops more of the prior, even on noise. A column gets no credit for that.
        gains -= jnp.where(judged.shares @ idle > 0, idle, 0)[:, None]
        is_read = (model.stored[columns][:, evidence.row] != model.missing).T & (columns >= 0)[None]
        return jnp.where(is_read[..., None], gains, 0)

    def _weighed_prices(self, state: OrderState, column_gains: jax.Array) -> jax.Array:
        """Return the candidates' prices; those of the best bundle are as good a buy as it is."""
        bought = set_padded(jnp.zeros(len(self.prices.costs), bool), state.order, True)
        price = jnp.asarray(self.prices.marginal(bought))
        if not self.prices.has_setups:
            return price
        loss = self.judged.shares @ entr(state.evidence.belief).sum(axis=1)
        share = jax.ops.segment_max(safe_divide(column_gains, loss), self.place, len(price))
        share, room = share.clip(0, 1), self.max_steps.value - state.count
        together, shares = shares_together(share[None]), share[None]
        (members,), (rate,) = best_bundle(
            self.prices, bought[None], shares, shares > 0, together, room
        )
        lead = jnp.max(jnp.where(members, share / price, 0))
        return jnp.where(members & (rate > lead), price * safe_divide(lead, rate), price)

    def _half_of_a_pair(self, state: OrderState, offered: jax.Array) -> jax.Array:
        """Return one of two columns that tell the class only together, as in XOR, or else -1.

        With u the centred indicator of a column's lower half and r the residuals of a class, the
        score test of a pair is ``sum(w r u u')^2 / sum(w (r u u')^2)``, under Bonferroni's bound.
        """
        model, rows, shares = self.model, self.judged.rows, self.judged.shares
        slots = model.stored[:, rows].astype(shares.dtype)
        is_low = slots < (slots @ shares)[:, None]
        u = jnp.where(offered[:, None], is_low - (is_low @ shares)[:, None], 0)
        belief = state.evidence.belief
        residuals = jax.nn.one_hot(model.labels[rows], belief.shape[1], dtype=u.dtype) - belief

        def scores(r: jax.Array) -> jax.Array:
            spread = jnp.square(u * r[None]) * shares[None] @ jnp.square(u).T
            return jnp.triu(safe_divide(jnp.square(u * (r * shares)[None] @ u.T), spread), 1).max(1)

        score = map_in_batches(scores, residuals.T, item_size=u.size + len(u) ** 2).max(axis=0)
        size = jnp.minimum(self.size, jnp.sum(shares > 0) if self._is_sampled else jnp.inf)
        n_tests = jnp.square(offered.sum(dtype=u.dtype)) * belief.shape[1]
        has_room = state.count + 2 <= self.max_steps.value
        is_evident = has_room & (size * score > 2 * jnp.log(100 * n_tests + 1))
        return first_best(score, 1024 * epsilon(score) * score, is_evident)

    def progress(self, state: OrderState) -> tuple[jax.Array, jax.Array]:
        return state.count, jnp.asarray(self.max_steps.value)

    def finish(self, state: OrderState) -> tuple[jax.Array, jax.Array, LeaveOneOut]:
        return state.order, state.gains, state.model

    @property
    def chunk_steps(self) -> int:
        return 1

    @property
    def work(self) -> int:
        return self.scratch_size * len(self.usable)

    @property
    def scratch_size(self) -> int:
        return len(self.model.labels) * len(self.judged.rows)
