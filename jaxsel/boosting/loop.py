"""L2Boost and SparseL2Boost [1]_, for every base learner.

From the residual ``u = y``, its operator ``A = I`` and ``k = 0`` degrees of freedom, repeat:

1. Choose a candidate H. L2Boost minimises ``|u - H u|^2``, and SparseL2Boost the criterion
   ``C(|u - H u|^2, k + trace(H A))``.
2. Take a small step: ``k += rate trace(H A)``, ``u -= rate H u`` and ``A -= rate H A``.

The loop holds u only as its correlations with the candidates, and leaves A to a `Tracker`. A
learner's constant is carried apart from H; see `jaxsel.boosting.learner`.

References
----------
.. [1] Bühlmann and Yu (2006), "Sparse Boosting".
"""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsel._core.branching import select
from jaxsel._core.driver import Method
from jaxsel._core.numerics import gain_tolerance, safe_divide, set_padded, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._core.tuning import by_device
from jaxsel._core.types import Array, Scalar
from jaxsel._data.views import GramView
from jaxsel.boosting.bernoulli import bernoulli_scores, log_loss
from jaxsel.boosting.criteria import Criterion
from jaxsel.boosting.learner import Basis, with_rows
from jaxsel.boosting.linear import Start, first_correlations, residual_of
from jaxsel.boosting.search import Admission, choice_charge, choice_shares, novelty
from jaxsel.boosting.trackers import Buffers, Move, Tracker
from jaxsel.linalg.routes import fetching_size
from jaxsel.linalg.scores import rounding_error

_NOT_CHOSEN = -2  # the pick before the first choice
# In whole steps. A new term pays its charge at once, and takes a few of those to earn it back.
_PATIENCE = 20
_SCORES_A_NUMBER = 8  # so many scores in a run count as one number in the size of its job


def mse_decrease(size: Scalar, z: jax.Array, shrinkage: jax.Array, mean: Scalar) -> jax.Array:
    """Return ``(|u|^2 - |u - s H u|^2) / n``, given the products ``z = F W u`` and u's mean."""
    assert z.shape == shrinkage.shape
    return jnp.sum(size * (2 - size * shrinkage) * z**2, axis=-1) + size * (2 - size) * mean**2


def df_increase(size: float | jax.Array, trace: jax.Array, constant_trace: jax.Array) -> jax.Array:
    """Return ``s trace(H A)``, which a step adds to the degrees of freedom ``trace(B)`` [1]_."""
    return size * (trace + constant_trace)


def l2boost_selection(root_gain: jax.Array, eligible: jax.Array, error: jax.Array) -> jax.Array:
    """Return ``argmin |u - H u|^2`` [1]_; the first of those that tie within a rounding error.

    ``root_gain`` is the root of a full step's `mse_decrease`, and -1 where not eligible.
    """
    return _first(eligible & (root_gain >= jnp.max(root_gain) - error))


def sparse_l2boost_selection(
    score: jax.Array, root_gain: jax.Array, traces: jax.Array, eligible: jax.Array, error: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the argmin of the score ``C(|u - H u|^2, k + trace(H A))`` [1]_, in two forms.

    The first is exact, with ties going to the larger gain. The second is the one to take: the
    first candidate with the same gain and trace, so that rounding never decides between copies.
    """
    assert score.shape == root_gain.shape == traces.shape == eligible.shape
    score = jnp.where(eligible, score, jnp.inf)
    contender = jnp.where(score <= jnp.min(score), root_gain, -1)
    best = _first(contender >= jnp.max(contender))
    same_gain = jnp.abs(root_gain - root_gain[best]) <= error
    return best, _first(eligible & same_gain & (jnp.abs(traces - traces[best]) <= 8 * error))


def _first(mask: jax.Array) -> jax.Array:
    index = jnp.arange(len(mask), dtype=jnp.int32)
    return jnp.min(jnp.where(mask, index, len(mask) - 1))


class Updates(Record):
    """What each step does, in the units of the standardised response."""

    multiples: jax.Array  # of the rows of its F
    constant: jax.Array
    mse_decrease: jax.Array
    df_increase: jax.Array


class History(Record):
    """The steps of a run. Each candidate gets the next free slot when it is first picked."""

    n_steps: jax.Array
    n_active: jax.Array
    active: jax.Array  # the candidate in each slot
    choices: jax.Array  # how much of a choice each of those was, for the charge on the search
    slots: jax.Array  # of each step, padded with -1
    table: jax.Array  # the fields of `Updates` side by side, so that a step writes one row

    @property
    def updates(self) -> Updates:
        """The table, by name."""
        constant, mse, df = self.table[:, -3:].T
        return Updates(
            multiples=self.table[:, :-3], constant=constant, mse_decrease=mse, df_increase=df
        )

    def charged_choices(self, searched: jax.Array) -> jax.Array:
        """Return ``choices``, with 0 for candidates that are not in a mask."""
        return self.choices * take_padded(searched, self.active, fill=False)


class State(Record):
    """Where the run stands."""

    history: History
    pick: jax.Array  # of the next step; -1 if there is nothing to gain
    correlation: jax.Array  # F W u, of every candidate with the residual u
    mean: jax.Array  # of the residual, if the learner fits a constant
    mse: jax.Array
    df: jax.Array
    buffers: Buffers  # the tracker's form of A
    traces: jax.Array | None  # trace(H A) of every candidate, under sparse selection
    constant_trace: jax.Array  # what the learner's constant adds to each of those
    fit: jax.Array | None  # on every row, for a Bernoulli criterion
    choice_shares: jax.Array | None  # if the criterion charges for the search
    admitted: jax.Array | None  # the mask of categories whose levels may be picked
    least: tuple[jax.Array, jax.Array] | None  # the criterion at its best step, and that step


class Boosting(Method[State]):
    """A run of boosting. Each turn takes a step with the pick, and then chooses the next."""

    view: GramView
    basis: Basis
    tracker: Tracker[Any]
    start: Start
    criterion: Criterion
    sparse: bool = static()  # whether the criterion scores the candidates; else it is L2Boost
    full_step: bool = static()
    stops_early: bool = static()
    admission: Admission | None
    rate: jax.Array
    steady_steps: Array  # past these the rate rises with the steps, up to 1
    n_steps: Bounded
    may_grow: bool = static()  # whether a longer run may want to go on from the last state
    earlier: State | None = None  # that state

    def init(self) -> State:
        if self.earlier is not None:
            history = self.earlier.history
            more = 0, self.n_steps.bound - len(history.slots)
            slots = jnp.pad(history.slots, more, constant_values=-1)
            table = jnp.pad(history.table, (more, (0, 0)))
            return self.earlier.replace(history=history.replace(slots=slots, table=table))
        basis, start, searched = self.basis, self.start, self.criterion.searched
        correlation, mean = first_correlations(self.view, basis, start)
        traces, fit, shares = basis.shrinkage.sum(axis=1), None, None
        if (self.sparse or self.stops_early) and self.criterion.is_bernoulli:
            fit = with_rows(self.view).y - start.scale * residual_of(self.view, start)
        if searched is not None:
            explained = safe_divide(mse_decrease(1.0, correlation, basis.shrinkage, 0.0), start.mse)
            shares = choice_shares(searched, explained, traces, self.criterion.size.effective)
        return State(
            history=History(
                n_steps=jnp.int32(0),
                n_active=jnp.int32(0),
                active=jnp.full(self.tracker.capacity, -1, jnp.int32),
                choices=jnp.zeros(self.tracker.capacity, mean.dtype),
                slots=jnp.full(self.n_steps.bound, -1, jnp.int32),
                table=jnp.zeros((self.n_steps.bound, correlation.shape[1] + 3), mean.dtype),
            ),
            pick=jnp.int32(_NOT_CHOSEN),  # so that the choice is compiled once, within the loop
            correlation=correlation,
            mean=mean,
            mse=start.mse,
            df=jnp.zeros_like(mean),
            buffers=self.tracker.start(basis),
            traces=traces if self.sparse else None,
            constant_trace=jnp.full_like(mean, basis.fits_constant),
            fit=fit,
            choice_shares=shares,
            admitted=None if self.admission is None else self.admission.at_start,
            least=(jnp.full_like(mean, jnp.inf), jnp.int32(0)) if self.stops_early else None,
        )

    def step(self, state: State) -> State:
        """Take ``u <- u - rate H u`` for the chosen H (Buhlmann and Yu, 2006); choose the next."""
        moves = self.ready(state) & (state.pick >= 0)
        after = self._take_step(state, moves)
        if self.admission is not None and after.admitted is not None:
            earned = self.admission.earned(after.correlation, after.mse)
            after = after.replace(admitted=after.admitted | earned)
        if after.least is not None:
            now = self._criterion_at(after), after.history.n_steps
            after = after.replace(least=select(now[0] < after.least[0], now, after.least))
        needs_pick = moves | (state.pick == _NOT_CHOSEN)
        return after.replace(pick=jnp.where(needs_pick, self._choose(after), state.pick))

    def _choose(self, state: State) -> jax.Array:
        """Return the next pick, or -1 if no candidate gains more than rounding."""
        basis, eligible, traces = self.basis, self._eligible(state), state.traces
        gain = mse_decrease(1.0, state.correlation, basis.shrinkage, state.mean)
        root_gain = jnp.where(eligible, jnp.sqrt(gain), -1)
        tolerance, largest = gain_tolerance(gain) ** 0.5, jnp.max(root_gain)
        error = 2 * basis.rounding * rounding_error(largest)
        if traces is None:
            return jnp.where(largest > tolerance, l2boost_selection(root_gain, eligible, error), -1)
        scores = self._scores(state, traces)
        best, pick = sparse_l2boost_selection(scores, root_gain, traces, eligible, error)
        # A pick that changes nothing would be the pick for ever.
        change = jnp.maximum(root_gain[best], jnp.abs(traces[best] + state.constant_trace))
        return jnp.where((largest > tolerance) & (change > tolerance), pick, -1)

    def _scores(self, state: State, traces: jax.Array) -> jax.Array:
        """Return the criterion after a step with each candidate, up to a constant."""
        basis, criterion, z, fit = self.basis, self.criterion, state.correlation, state.fit
        size = 1.0 if self.full_step else self._rate(state)
        mse = state.mse - mse_decrease(size, z, basis.shrinkage, state.mean)
        more_df = df_increase(size, traces, state.constant_trace)
        charges = size * (2 - size) * self._charges(state, traces)  # in proportion to the gain
        scores = criterion.of_squares(mse, state.df + more_df, self.start) + charges
        if fit is None:
            return scores

        def fits_after(listed: jax.Array) -> jax.Array:
            F, own = basis.take(listed), z[listed]
            steps = F[:, 0] * own if z.shape[1] == 1 else jnp.einsum("kr,krn->kn", own, F)
            return fit[None] + size * self.start.scale * (steps + state.mean)

        return bernoulli_scores(
            criterion,
            with_rows(self.view),
            fit,
            fits_after,
            gaussian_scores=scores,
            df=more_df,
            charges=charges,
            eligible=self._eligible(state),
            rank=z.shape[1],
        )

    def _criterion_at(self, state: State) -> jax.Array:
        """Return the criterion of the present fit, as the path will have it."""
        criterion, searched = self.criterion, self.criterion.searched
        if state.fit is None:
            value = criterion.of_squares(state.mse, state.df, self.start)
        else:
            view = with_rows(self.view)
            losses = log_loss(state.fit, view.y, criterion.least_probability)
            value = criterion.of_log_loss(losses @ view.rows.weights, state.df)
        if searched is None:
            return value
        count = state.history.charged_choices(searched).sum()
        return value + criterion.per_deviance * choice_charge(searched, count)

    def _charges(self, state: State, traces: jax.Array) -> jax.Array:
        """Return what each candidate would add to the criterion's charge for the search."""
        searched, history = self.criterion.searched, state.history
        if searched is None or state.choice_shares is None:
            return jnp.zeros_like(traces)
        count = history.charged_choices(searched).sum()
        price = choice_charge(searched, count + 1) - choice_charge(searched, count)
        choice = novelty(traces, self.basis.shrinkage) * state.choice_shares
        is_new = set_padded(searched, history.active, False)
        return jnp.where(is_new, self.criterion.per_deviance * price * choice, 0)

    def _take_step(self, state: State, moves: jax.Array) -> State:
        """Update u, k and A for the pick, and record the step. Unless ``moves``, the rate is 0."""
        history, pick, fit = state.history, jnp.maximum(state.pick, 0), state.fit
        rate, z = jnp.where(moves, self._rate(state), 0), state.correlation[pick]
        shrinkage = self.basis.shrinkage[pick]

        slots = jnp.arange(len(history.active), dtype=jnp.int32)
        slot = jnp.min(jnp.where(history.active == pick, slots, history.n_active))
        is_new = moves & (slot == history.n_active)
        is_new_slot = is_new & (slots == slot)
        move = Move(
            pick=pick,
            slot=jnp.where(moves, slot, 0),
            is_new=is_new,
            active=jnp.where(is_new_slot, pick, history.active),
            n_active=history.n_active + is_new.astype(jnp.int32),
            correlation=z,
            rate=rate,
        )
        buffers, change = self.tracker.advance(self.basis, state.buffers, move, state.traces)
        fall = mse_decrease(rate, z, shrinkage, state.mean)
        rise = df_increase(rate, change.trace, state.constant_trace)
        if fit is not None:
            fit += rate * self.start.scale * (z @ self.basis.take(pick[None])[0] + state.mean)

        choice = novelty(change.trace, shrinkage)
        if state.choice_shares is not None:
            choice *= state.choice_shares[pick]
        row = jnp.where(moves, history.n_steps, -1)
        entry = jnp.concatenate([rate * z, jnp.stack([rate * state.mean, fall, rise])])
        return state.replace(
            history=History(
                n_steps=history.n_steps + moves.astype(jnp.int32),
                n_active=move.n_active,
                active=move.active,
                choices=jnp.where(is_new_slot, choice, history.choices),
                slots=set_padded(history.slots, row, slot),
                table=set_padded(history.table, row, entry),
            ),
            correlation=state.correlation - rate * change.overlap.reshape(state.correlation.shape),
            mean=(1 - rate) * state.mean,
            mse=state.mse - fall,
            df=state.df + rise,
            buffers=buffers,
            traces=change.traces,
            constant_trace=(1 - rate) * state.constant_trace,
            fit=fit,
        )

    def _rate(self, state: State) -> jax.Array:
        """Return the learning rate, which rises late in a run: among near copies it would crawl."""
        steps = state.history.n_steps.astype(self.rate.dtype) / jnp.maximum(self.steady_steps, 1)
        return jnp.minimum(self.rate * jnp.maximum(steps, 1), 1)

    def _eligible(self, state: State) -> jax.Array:
        if self.admission is None or state.admitted is None:
            return self.basis.eligible
        return self.admission.allows(state.admitted, self.basis.eligible)

    def running(self, state: State) -> jax.Array:
        healthy = self.view.scaling.status == Status.RUNNING
        has_work = (state.pick >= 0) | (state.pick == _NOT_CHOSEN)
        n_steps = state.history.n_steps
        if self.tracker.may_fill:
            has_work &= state.history.n_active < self.tracker.capacity
        if state.least is not None:
            best = state.least[1]
            has_work &= (2 * n_steps <= 3 * best) | ((n_steps - best) * self.rate < _PATIENCE)
        return healthy & has_work & (n_steps < self.n_steps.value)

    def ready(self, state: State) -> jax.Array:
        if state.buffers.cache is None:
            return self.running(state)
        known = jnp.any(state.history.active == state.pick)
        return self.running(state) & (known | state.buffers.cache.holds(state.pick[None]))

    def refill(self, state: State) -> State:
        """Fetch the Gram rows of the pick, and of the unpicked candidates that would gain most."""
        basis, cache, wanted = self.basis, state.buffers.cache, jnp.maximum(state.pick, 0)[None]
        assert cache is not None
        if basis.fetch_count > 1:
            gain = mse_decrease(1.0, state.correlation, basis.shrinkage, 0.0)
            gain = jnp.where(self._eligible(state), gain, -1).astype(jnp.float32)
            priority = set_padded(set_padded(gain, state.history.active, -1), state.pick, jnp.inf)
            wanted = jax.lax.top_k(priority, basis.fetch_count)[1]
        rows = basis.gram_rows(wanted).reshape(cache.rows.shape)
        cache = cache.replace(columns=wanted, rows=rows)
        return state.replace(buffers=state.buffers.replace(cache=cache))

    def progress(self, state: State) -> tuple[jax.Array, jax.Array]:
        return state.history.n_steps, jnp.asarray(self.n_steps.value)

    def finish(self, state: State) -> tuple[State | None, History]:
        return state if self.may_grow else None, state.history

    @property
    def may_stall(self) -> bool:
        return self.tracker.fetches

    @property
    def chunk_steps(self) -> int:
        # Stalls are rare, as most steps pick a candidate again.
        return by_device(cpu=super().chunk_steps, accelerator=96)

    @property
    def most_steps(self) -> int:
        return self.n_steps.bound + 1

    @property
    def scratch_size(self) -> int:
        return 4 * self.basis.shrinkage.size + fetching_size(self.view)

    @property
    def work(self) -> int:
        return self.n_steps.bound * self.basis.shrinkage.size // _SCORES_A_NUMBER
