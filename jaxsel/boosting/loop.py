"""The boosting loop, for every learner and both ways of choosing."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.branching import when
from jaxsel._core.driver import Method
from jaxsel._core.numerics import gain_tolerance, safe_divide, set_padded, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._core.types import Array, Scalar
from jaxsel._data.views import GramView
from jaxsel.boosting.admission import Admission
from jaxsel.boosting.criteria import Criterion
from jaxsel.boosting.learner import Basis, rows_of, with_rows
from jaxsel.boosting.probabilities import log_loss, rough_log_loss_rise
from jaxsel.boosting.selection import (
    df_increase,
    l2boost_selection,
    mse_decrease,
    sparse_l2boost_selection,
)
from jaxsel.boosting.start import Start, first_correlations, residual_of
from jaxsel.boosting.trackers import Buffers, Move, Tracker
from jaxsel.linalg.routes import fetching_size
from jaxsel.linalg.scores import rounding_error

# A Bernoulli score takes a logarithm for each row and candidate. Past this many, only a
# shortlist gets one. It changes answers, so it is the same on every device.
MOST_LOGARITHMS = 2**19
_SHORTEST_LIST = 16
_ROUGHNESS = 1e-5  # the error allowed for in a float32 mean, as a share of its terms' size
_UNPLANNED = -2
_SCORES_A_NUMBER = 8  # past a million scores in a run, optimising the loop pays for itself


class Updates(Record):
    """What each step does, in the units of the standardised response."""

    multiples: jax.Array  # of the rows of its F
    constant: jax.Array
    mse_decrease: jax.Array
    df_increase: jax.Array


class History(Record):
    """The steps of a run."""

    n_steps: jax.Array
    active: jax.Array  # the picked candidates in order of arrival
    novelty: jax.Array  # of each on arrival (see `Boosting._novelty`), times its share of a choice
    slots: jax.Array  # each step's place among them, padded with -1
    table: jax.Array  # the fields of `Updates` side by side, so that a step writes one row

    def choices(self, searched: jax.Array) -> jax.Array:
        """Return how much of a choice each active candidate was, if the mask holds it."""
        return self.novelty * take_padded(searched, self.active, fill=False)

    @property
    def updates(self) -> Updates:
        """The table, by name."""
        constant, mse, df = self.table[:, -3:].T
        return Updates(
            multiples=self.table[:, :-3], constant=constant, mse_decrease=mse, df_increase=df
        )


class State(Record):
    """Where the run stands."""

    history: History
    n_active: jax.Array
    pick: jax.Array  # of the next step; -1 if there is nothing to gain
    correlation: jax.Array  # F W u, of every candidate with the residual u
    traces: jax.Array | None  # trace(H A) of every candidate, under sparse selection
    mean: jax.Array  # of the residual, if the learner fits a constant
    constant_trace: jax.Array
    mse: jax.Array
    df: jax.Array
    fit: jax.Array | None  # on every row, for a Bernoulli criterion
    choice_shares: jax.Array | None  # see `Criterion.choice_shares`
    admitted: jax.Array | None  # the mask of categories whose levels may be picked
    buffers: Buffers


class Boosting(Method[State]):
    """Each step takes the planned pick, and plans the next."""

    view: GramView
    basis: Basis
    tracker: Tracker[Any]
    start: Start
    criterion: Criterion
    sparse: bool = static()  # whether the criterion scores the candidates; else it is L2Boost
    admission: Admission | None = None
    rate: jax.Array
    steady_steps: Array  # past these the rate rises with the steps, up to 1
    full_step: bool = static()
    n_steps: Bounded

    @property
    def may_stall(self) -> bool:
        return self.tracker.fetches

    @property
    def most_steps(self) -> int:
        return self.n_steps.bound + 1

    @property
    def scratch_size(self) -> int:
        return 4 * self.basis.shrinkage.size + fetching_size(self.view)

    @property
    def work(self) -> int:
        return self.n_steps.bound * self.basis.shrinkage.size // _SCORES_A_NUMBER

    def init(self) -> State:
        basis, start, view = self.basis, self.start, self.view
        correlation, mean = first_correlations(view, basis, start)
        fit = shares = None
        if self.sparse and self.criterion.is_bernoulli:
            fit = with_rows(view).y - start.scale * residual_of(view, start)
        if self.criterion.searched is not None:
            gains = mse_decrease(1.0, correlation, basis.shrinkage, 0.0)
            shares = self.criterion.choice_shares(gains, basis.shrinkage.sum(axis=1))
        return State(
            history=History(
                n_steps=jnp.int32(0),
                active=jnp.full(self.tracker.capacity, -1, jnp.int32),
                novelty=jnp.zeros(self.tracker.capacity, mean.dtype),
                slots=jnp.full(self.n_steps.bound, -1, jnp.int32),
                table=jnp.zeros((self.n_steps.bound, correlation.shape[1] + 3), mean.dtype),
            ),
            n_active=jnp.int32(0),
            pick=jnp.int32(_UNPLANNED),
            correlation=correlation,
            traces=basis.shrinkage.sum(axis=1) if self.sparse else None,
            mean=mean,
            constant_trace=jnp.full_like(mean, basis.fits_constant),
            mse=start.mse,
            df=jnp.zeros_like(mean),
            fit=fit,
            choice_shares=shares,
            admitted=None if self.admission is None else self.admission.at_start,
            buffers=self.tracker.start(basis),
        )

    def running(self, state: State) -> jax.Array:
        healthy = self.view.scaling.status == Status.RUNNING
        # The first turn only plans, so that the choice is compiled once.
        has_work = (state.pick >= 0) | (state.pick == _UNPLANNED)
        return healthy & has_work & (state.history.n_steps < self.n_steps.value)

    def ready(self, state: State) -> jax.Array:
        if state.buffers.cache is None:
            return self.running(state)
        known = jnp.any(state.history.active == state.pick)
        return self.running(state) & (known | state.buffers.cache.holds(state.pick[None]))

    def progress(self, state: State) -> tuple[jax.Array, jax.Array]:
        return state.history.n_steps, jnp.asarray(self.n_steps.value)

    def finish(self, state: State) -> History:
        return state.history

    def refill(self, state: State) -> State:
        """Fetch the Gram rows of the pick, and of the unpicked candidates that would gain most."""
        basis, cache, wanted = self.basis, state.buffers.cache, jnp.maximum(state.pick, 0)[None]
        assert cache is not None
        if basis.fetch_count > 1:
            gain = mse_decrease(1.0, state.correlation, basis.shrinkage, 0.0)
            gain = jnp.where(self._eligible(state), gain, -1).astype(jnp.float32)
            priority = set_padded(set_padded(gain, state.history.active, -1), state.pick, jnp.inf)
            wanted = lax.top_k(priority, basis.fetch_count)[1]
        rows = basis.gram_rows(wanted).reshape(cache.rows.shape)
        cache = cache.replace(columns=wanted, rows=rows)
        return state.replace(buffers=state.buffers.replace(cache=cache))

    def step(self, state: State) -> State:
        """Take ``u <- u - rate H u`` for the chosen H (Buhlmann and Yu, 2006); choose the next."""
        live = self.ready(state) & (state.pick >= 0)
        after = self._take(state, live)
        if self.admission is not None and after.admitted is not None:
            earned = self.admission.earned(after.correlation, after.mse)
            after = after.replace(admitted=after.admitted | earned)
        replan = live | (state.pick == _UNPLANNED)
        return after.replace(pick=jnp.where(replan, self._choose(after), state.pick))

    def _rate(self, state: State) -> jax.Array:
        """Small steps are for finding the terms; among near copies they then take for ever."""
        steps = state.history.n_steps.astype(self.rate.dtype) / jnp.maximum(self.steady_steps, 1)
        return jnp.minimum(self.rate * jnp.maximum(steps, 1), 1)

    def _eligible(self, state: State) -> jax.Array:
        if self.admission is None or state.admitted is None:
            return self.basis.eligible
        return self.admission.allows(state.admitted, self.basis.eligible)

    def _take(self, state: State, live: jax.Array) -> State:
        history, pick = state.history, jnp.maximum(state.pick, 0)
        places = jnp.arange(len(history.active), dtype=jnp.int32)
        slot = jnp.min(jnp.where(history.active == pick, places, state.n_active))
        is_new = live & (slot == state.n_active)
        move = Move(
            pick=pick,
            slot=jnp.where(live, slot, 0),
            is_new=is_new,
            active=jnp.where(is_new & (places == slot), pick, history.active),
            n_active=state.n_active + is_new.astype(jnp.int32),
            correlation=state.correlation[pick],
            rate=jnp.where(live, self._rate(state), 0),
        )
        buffers, change = self.tracker.advance(self.basis, state.buffers, move, state.traces)

        rate, z, fit = move.rate, move.correlation, state.fit
        fall = mse_decrease(rate, z, self.basis.shrinkage[pick], state.mean)
        rise = df_increase(rate, change.trace, state.constant_trace)
        novelty = self._novelty(change.trace, self.basis.shrinkage[pick])
        if state.choice_shares is not None:
            novelty *= state.choice_shares[pick]
        if fit is not None:
            fit += rate * self.start.scale * (z @ self.basis.take(pick[None])[0] + state.mean)
        row = jnp.where(live, history.n_steps, -1)
        entry = jnp.concatenate([rate * z, jnp.stack([rate * state.mean, fall, rise])])
        return state.replace(
            history=History(
                n_steps=history.n_steps + live.astype(jnp.int32),
                active=move.active,
                novelty=jnp.where(is_new & (places == slot), novelty, history.novelty),
                slots=set_padded(history.slots, row, slot),
                table=set_padded(history.table, row, entry),
            ),
            n_active=move.n_active,
            correlation=state.correlation - rate * change.overlap.reshape(state.correlation.shape),
            traces=change.traces,
            mean=(1 - rate) * state.mean,
            constant_trace=(1 - rate) * state.constant_trace,
            mse=state.mse - fall,
            df=state.df + rise,
            fit=fit,
            buffers=buffers,
        )

    def _choose(self, state: State) -> jax.Array:
        """Return the next pick, or -1 if no candidate gains more than rounding."""
        basis, eligible, traces = self.basis, self._eligible(state), state.traces
        gain = mse_decrease(1.0, state.correlation, basis.shrinkage, state.mean)
        root_gain = jnp.where(eligible, jnp.sqrt(gain), -1)
        tolerance, largest = gain_tolerance(gain) ** 0.5, jnp.max(root_gain)
        error = 2 * basis.rounding * rounding_error(largest)
        if traces is None:
            return jnp.where(largest > tolerance, l2boost_selection(root_gain, eligible, error), -1)
        score = self._scores(state)
        best, pick = sparse_l2boost_selection(score, root_gain, traces, eligible, error)
        # A pick that changes nothing would be the pick for ever.
        change = jnp.maximum(root_gain[best], jnp.abs(traces[best] + state.constant_trace))
        return jnp.where((largest > tolerance) & (change > tolerance), pick, -1)

    def _scores(self, state: State) -> jax.Array:
        """Return the criterion that each candidate would bring."""
        basis, criterion, z = self.basis, self.criterion, state.correlation
        assert state.traces is not None
        size = 1.0 if self.full_step else self._rate(state)
        mse = state.mse - mse_decrease(size, z, basis.shrinkage, state.mean)
        df = state.df + df_increase(size, state.traces, state.constant_trace)
        score = criterion.of_squares(mse, df)
        charge = size * (2 - size) * self._charges(state)  # as the gain, to the size of the step
        if state.fit is None:
            return score + charge
        return self._bernoulli_scores(state, score + charge, df, charge, size)

    def _charges(self, state: State) -> jax.Array:
        """Return what each candidate would add to the criterion's charge for the choice."""
        criterion, history = self.criterion, state.history
        assert state.traces is not None
        if criterion.searched is None or state.choice_shares is None:
            return jnp.zeros_like(state.traces)
        count = history.choices(criterion.searched).sum()
        price = criterion.for_choice(count + 1) - criterion.for_choice(count)
        is_new = set_padded(criterion.searched, history.active, False)
        choice = self._novelty(state.traces, self.basis.shrinkage) * state.choice_shares
        return jnp.where(is_new, price * choice, 0)

    @staticmethod
    def _novelty(trace: jax.Array, shrinkage: jax.Array) -> jax.Array:
        """Return the share of a candidate's degrees of freedom that the fit has not yet spent.

        A near copy of a term in the model brings a small gain, and is as small a choice.
        """
        return jnp.clip(safe_divide(trace, shrinkage.sum(axis=-1)), 0, 1)

    def _bernoulli_scores(
        self, state: State, by_squares: jax.Array, df: jax.Array, charge: jax.Array, size: Scalar
    ) -> jax.Array:
        """Score the promising candidates by their likelihood, and give the others infinity."""
        fit, criterion, z = state.fit, self.criterion, state.correlation
        assert fit is not None
        y, weights = with_rows(self.view).y[None], rows_of(self.view).weights
        (count, r), eligible = z.shape, self._eligible(state)
        unlisted, least = jnp.full_like(df, jnp.inf), criterion.least_probability

        def places_of_best(listed: jax.Array, scores: jax.Array, length: int) -> jax.Array:
            lead = jnp.where(eligible[listed], jnp.min(scores) - scores, -jnp.inf)
            return lax.top_k(lead.astype(jnp.float32), length)[1]

        def fits_with(listed: jax.Array) -> jax.Array:
            F = self.basis.take(listed)
            steps = F[:, 0] * z[listed] if r == 1 else jnp.einsum("kr,krn->kn", z[listed], F)
            return fit[None] + size * self.start.scale * (steps + state.mean)

        def exactly(listed: jax.Array) -> jax.Array:
            score = criterion.of_log_loss(
                log_loss(fits_with(listed), y, least) @ weights, df[listed]
            )
            score += charge[listed]
            return score if len(listed) == count else unlisted.at[listed].set(score)

        listed = jnp.arange(count, dtype=jnp.int32)
        length = max(MOST_LOGARITHMS // (len(fit) * -(-r // 16)), _SHORTEST_LIST)
        if criterion.searched is not None:  # only the paper's own rule asks for every score
            length = _SHORTEST_LIST
        if length < count:
            listed = places_of_best(listed, by_squares, length)
        if fit.dtype != jnp.float64 or r > 1 or len(listed) <= 3 * _SHORTEST_LIST:
            return exactly(listed)

        # Logarithms in float32 tell which few could be the best, unless more of them nearly tie.
        rises = rough_log_loss_rise(fit[None], fits_with(listed), y, least)
        shares = weights.astype(rises.dtype)
        rough = criterion.of_log_loss((rises @ shares).astype(fit.dtype), df[listed])
        rough += charge[listed]
        few = places_of_best(listed, rough, _SHORTEST_LIST)
        size_of_rises = jnp.max(jnp.abs(rises[few]) @ shares).astype(fit.dtype)
        error = criterion.of_log_loss(_ROUGHNESS * size_of_rises, jnp.zeros_like(size_of_rises))
        is_crowded = rough[few[-1]] <= rough[few[0]] + error
        return when(is_crowded, lambda _: exactly(listed), exactly(listed[few]))
