"""The forward-backward loop, which knows nothing of the loss."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxsel._core.checks import all_non_negative
from jaxsel._core.driver import Method
from jaxsel._core.numerics import safe_divide, set_padded
from jaxsel._core.pytree import Record, select, static
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status, first_status
from jaxsel.foba.buffers import STEPS_PER_SLOT, largest_model, pasted
from jaxsel.foba.pruning import Start
from jaxsel.foba.ratios import best_buy
from jaxsel.foba.steps import backward_test, extended_bic, stopping_test
from jaxsel.linalg.candidates import Candidates
from jaxsel.linalg.categories import AIC_PRICE
from jaxsel.linalg.prices import Prices
from jaxsel.linalg.scores import first_best
from jaxsel.losses.objective import Likelihood, Model

# The criterion ends a run this many sizes past its best, or at twice that size if later.
_PATIENCE = 10

State = TypeVar("State")
Snapshot = TypeVar("Snapshot")


class FitStatistics(NamedTuple):
    """What the loop needs to know of a fit. Values are in the fitter's own unit."""

    value: jax.Array
    noise: jax.Array  # differences of values below this are rounding
    rank: jax.Array
    status: jax.Array
    snapshot: Any
    likelihood: Likelihood | None
    varies: jax.Array  # the mask of columns that are not constant
    columns: jax.Array  # of the model, padded with -1
    # If there are categories: the share of the residual that each group explains, and the rows.
    explained: jax.Array | None
    sample_size: jax.Array | None
    forward_scores: jax.Array  # of each group, as a gradient norm or as the root of a gain
    score_error: jax.Array
    useful: jax.Array  # the mask of groups whose score is more than rounding
    # Of the group in each slot, given a threshold above which they may be infinite.
    backward_scores: Callable[[jax.Array], jax.Array]
    # To weigh against prices: each group's gain, up to one factor, and the rise of the loss without
    # the group in each slot. They allow for a refit where that is cheap.
    stakes: Callable[[], tuple[jax.Array, jax.Array]]


class Fitter(Record, Generic[State, Snapshot]):
    """Keeps the best fit on a changing set of groups."""

    candidates: Candidates
    rule: str = static()

    @property
    def unit(self) -> jax.Array | float:
        """The factor that takes scores, and the roots of values, to the user's units."""
        return 1.0

    @property
    @abstractmethod
    def scratch_size(self) -> int: ...

    @abstractmethod
    def prepared(self, n_slots: int, route: str) -> Self:
        """Return a fitter for models of that size, or refuse one that cannot fit in memory."""

    @abstractmethod
    def start(self, n_slots: int) -> tuple[State, jax.Array]:
        """Return the state before any fit, and the status of the data."""

    def started_at(self, state: State, start: Start) -> State:
        """Return a state whose first refit sets out from given parameters."""
        raise NotImplementedError

    @abstractmethod
    def snapshot(self, state: State) -> Snapshot:
        """Return the part of a state that is needed to rebuild its model."""

    @abstractmethod
    def update(
        self, state: State, slots: jax.Array, may_add: jax.Array
    ) -> tuple[State, FitStatistics]:
        """Refit on the groups in the slots. Unless the search ``may_add``, rough scores will do."""

    def reviewed(self, search: "Search", method: "FoBa") -> "Search":
        """Return a finished search, with a status that says so if rounding ended it."""
        return search

    @abstractmethod
    def models(self, snapshots: Snapshot) -> tuple[Model, jax.Array]:
        """Turn stacked snapshots into differentiable models and their values."""


class Best(Record):
    """For each size, the last model with at most that many groups.

    While `FoBa` runs, the slots and the snapshot of size s lie in row ``Search.best_rows[s]``.
    """

    slots: jax.Array
    snapshot: Any
    criterion: jax.Array


class Search(Record):
    """Where the search stands."""

    slots: jax.Array  # the chosen groups in order of arrival, padded with -1
    gains: jax.Array  # by size: the gain of the latest add that reached it
    value: jax.Array
    rank: jax.Array
    action: jax.Array  # the planned move; 0 fits the first model
    group: jax.Array
    redundant: jax.Array  # the mask of groups found to depend on the chosen ones
    largest_size: jax.Array  # the largest at which a backward loop has ended
    status: jax.Array
    # Every add (1) and removal (-1) so far, with its group and the value after it.
    actions: jax.Array
    moved: jax.Array
    values: jax.Array
    n_steps: jax.Array
    best: Best
    best_rows: jax.Array  # 0, 1, 2, ... before and after a run

    @property
    def size(self) -> jax.Array:
        return jnp.sum(self.slots >= 0, dtype=jnp.int32)


class FoBa(Method[tuple[State, Search]]):
    """Each step makes the planned move, refits, and plans the next move."""

    fitter: Fitter[State, Any]
    tol: jax.Array | None
    removal_share: jax.Array
    backward: bool = static()
    max_features: Bounded | None
    max_steps: int | None = static()
    n_slots: int = static()
    may_grow: bool = static()  # whether the result includes the fit, for a later run to go on from
    earlier: tuple[State, Search] | None = None  # the end of a run that had too few slots
    start: Start | None = None
    prices: Prices | None = None
    budgeted: bool = static(default=False)  # if so, `jaxsel.foba.budget` takes the steps

    @property
    def by_criterion(self) -> bool:
        return self.max_features is None and self.tol is None and not self.budgeted

    @property
    def size_limit(self) -> jax.Array | int:
        """The size at which the run ends."""
        if self.max_features is None:
            return self.n_slots
        size = self.max_features.value
        limit = jnp.minimum(largest_model(size, self.backward), self.n_slots)
        return limit if self.start is None else jnp.where(self.start.is_pruned, size, limit)

    @property
    def step_limit(self) -> jax.Array | int:
        """The number of moves at which the run ends."""
        if self.max_steps is not None:
            return self.max_steps
        candidates = self.fitter.candidates
        on_offer = candidates.groups.max(candidates.optional).sum(dtype=jnp.int32)
        return STEPS_PER_SLOT * jnp.minimum(self.size_limit, on_offer)

    def chosen(self, search: Search) -> jax.Array:
        """Return the index of the result among the best models of each size."""
        if self.by_criterion:
            return jnp.argmin(search.best.criterion).astype(jnp.int32)
        last = self.n_slots if self.max_features is None else self.max_features.value
        return jnp.asarray(last, jnp.int32)

    @property
    def chunk_steps(self) -> int:
        return 1

    @property
    def scratch_size(self) -> int:
        return self.fitter.scratch_size

    @property
    def work(self) -> int:
        # A model may have far more slots than X has columns, as the edges of a graph do. Its
        # Hessian and the factor of that then outweigh the data, and are worth optimised code.
        return 2 * self.n_slots**2

    def init(self) -> tuple[State, Search]:
        fit, search = self._empty()
        if self.start is not None:
            return self.fitter.started_at(fit, self.start), search.replace(slots=self.start.slots)
        return (fit, search) if self.earlier is None else _resumed(self.earlier, (fit, search))

    def _empty(self) -> tuple[State, Search]:
        fit, status = self.fitter.start(self.n_slots)
        slots, zero = jnp.full(self.n_slots, -1, jnp.int32), jnp.zeros((), jnp.int32)
        dtype = self.removal_share.dtype
        n_sizes = 1 + (self.n_slots if self.max_features is None else self.max_features.bound)
        n_moves = STEPS_PER_SLOT * self.n_slots if self.max_steps is None else self.max_steps
        value = jnp.zeros((), dtype)
        valid = self.fitter.candidates.valid & all_non_negative(self.tol, self.removal_share)
        if self.prices is not None:
            valid &= self.prices.are_valid()
        empty = Best(slots=slots, snapshot=self.fitter.snapshot(fit), criterion=value)
        return fit, Search(
            slots=slots,
            gains=jnp.zeros(self.n_slots + 1, dtype),
            value=value,
            rank=zero,
            action=zero,
            group=zero - 1,
            redundant=jnp.zeros(self.fitter.candidates.groups.count, bool),
            largest_size=zero,
            status=first_status(
                (~(valid & (self.removal_share < 1)), Status.INVALID_INPUT), otherwise=status
            ),
            actions=jnp.zeros(n_moves, jnp.int32),
            moved=jnp.full(n_moves, -1, jnp.int32),
            values=jnp.zeros(n_moves + 1, dtype),
            n_steps=zero,
            best=jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (n_sizes, *leaf.shape)), empty),
            best_rows=jnp.arange(n_sizes, dtype=jnp.int32),
        )

    def running(self, state: tuple[State, Search]) -> jax.Array:
        return state[1].status == Status.RUNNING

    def progress(self, state: tuple[State, Search]) -> tuple[jax.Array, jax.Array | int]:
        return state[1].size, self.size_limit

    def finish(self, state: tuple[State, Search]) -> tuple[State | None, Search]:
        (fit, search), rows = state, state[1].best_rows
        best = jax.tree.map(lambda leaf: leaf[rows], search.best)
        search = search.replace(best=best, best_rows=jnp.arange(len(rows), dtype=jnp.int32))
        return fit if self.may_grow else None, search

    def step(self, state: tuple[State, Search]) -> tuple[State, Search]:
        fit, search = state
        planned = after_move(search.slots, search.action, search.group)
        slots = jnp.where(self.running(state), planned, search.slots)
        fit, stats = self.fitter.update(fit, slots, jnp.sum(slots >= 0) < self.size_limit)

        adding = search.action > 0
        # A dependent group is passed over; any other add that gains nothing ends the run.
        redundant = adding & (stats.rank <= search.rank)
        futile = adding & ~(search.value - stats.value > stats.noise)
        unusable = (stats.status == Status.SINGULAR) | (stats.status >= Status.NON_FINITE)
        accepted = self.running(state) & ~(redundant | futile | unusable)
        search = self._keep_model(search, slots, stats, accepted)
        skipped = search.replace(redundant=set_padded(search.redundant, search.group, True))
        after = select(accepted, self._record(search, slots, stats), skipped)
        after = self._plan(after, self._charged(stats))
        status = first_status(
            (stats.status != Status.RUNNING, stats.status),
            (futile & ~redundant, Status.NO_GAIN),
            otherwise=after.status,
        )
        return fit, select(self.running(state), after.replace(status=status), search)

    def _keep_model(
        self, search: Search, slots: jax.Array, stats: FitStatistics, accepted: jax.Array
    ) -> Search:
        """Make a fit the best of its size and of all larger ones, but write only one copy of it."""
        size, best = jnp.sum(slots >= 0, dtype=jnp.int32), search.best
        # A run with max_features=k ends on reaching size 2k, so the best model of size k is not
        # updated after that. One run then gives the answer for every smaller max_features.
        first = jnp.where(search.action == 0, size, jnp.maximum(size, search.largest_size // 2 + 1))
        updated = accepted & (jnp.arange(len(best.criterion), dtype=jnp.int32) >= first)
        # No smaller size has its model in that row, so nothing that is still needed is lost.
        row = jnp.where(accepted, first, -1)
        best = Best(
            slots=set_padded(best.slots, row, slots),
            snapshot=jax.tree.map(
                lambda rows, new: set_padded(rows, row, new), best.snapshot, stats.snapshot
            ),
            criterion=jnp.where(updated, self._criterion(size, stats), best.criterion),
        )
        return search.replace(best=best, best_rows=jnp.where(updated, first, search.best_rows))

    def _record(self, search: Search, slots: jax.Array, stats: FitStatistics) -> Search:
        size, action = jnp.sum(slots >= 0, dtype=jnp.int32), search.action
        gain = search.value - stats.value
        step = jnp.where(action != 0, search.n_steps, -1)
        later = jnp.arange(len(search.values), dtype=jnp.int32) > step
        return search.replace(
            slots=slots,
            gains=set_padded(search.gains, jnp.where(action > 0, size, -1), gain),
            value=stats.value,
            rank=stats.rank,
            redundant=search.redundant & (action >= 0),
            actions=set_padded(search.actions, step, action),
            moved=set_padded(search.moved, step, search.group),
            values=jnp.where(later, stats.value, search.values),
            n_steps=step + 1,
        )

    def _criterion(self, size: jax.Array, stats: FitStatistics) -> jax.Array:
        if not self.by_criterion:
            return jnp.zeros_like(stats.value)
        if stats.likelihood is None:
            raise ValueError("this loss has no likelihood to choose by: give max_features or tol.")
        candidates, dtype = self.fitter.candidates, stats.value.dtype
        n_groups = candidates.groups.max(stats.varies & candidates.optional).sum()
        counts = (count.astype(dtype) for count in (stats.rank, size, n_groups))
        fit = stats.likelihood
        if candidates.categories is not None:
            saved, n_wide = candidates.categories.rebate(
                stats.columns, stats.varies, fit.n_observations
            )
            deviance = fit.deviance - saved * fit.parameters_per_column
            fit = fit._replace(deviance=deviance, most_columns=fit.most_columns + n_wide)
        return extended_bic(fit, *counts)

    def retained_share(self, stats: FitStatistics) -> jax.Array | None:
        """Weigh each category's gain against its width, at the price that will judge the model."""
        candidates, n = self.fitter.candidates, stats.sample_size
        if candidates.categories is None or stats.explained is None or n is None:
            return None
        counted = stats.varies & candidates.optional
        price = jnp.log(n) if self.by_criterion else AIC_PRICE
        return candidates.categories.retained_share(
            candidates.groups, stats.explained, counted, n, price
        )

    def worth_adding(self, stats: FitStatistics) -> jax.Array:
        """Return the mask of groups whose score is more than rounding, and reaches ``tol``."""
        stats = self._charged(stats)
        if self.tol is None:
            return stats.useful
        scores = stats.forward_scores * self.fitter.unit
        return stats.useful & ~stopping_test(scores, self.tol, self.fitter.rule)

    def _charged(self, stats: FitStatistics) -> FitStatistics:
        if (share := self.retained_share(stats)) is None:
            return stats
        return stats._replace(
            forward_scores=stats.forward_scores * jnp.sqrt(share),
            score_error=stats.score_error * jnp.sqrt(share),
            useful=stats.useful & (share > 0),
        )

    def _plan(self, search: Search, stats: FitStatistics) -> Search:
        size, groups = search.size, self.fitter.candidates.groups
        chosen = set_padded(jnp.zeros(groups.count, bool), search.slots, True)
        removal = self._removal(search, stats) if self.backward else jnp.int32(-1)
        eligible = stats.useful & ~chosen & ~search.redundant
        addition = first_best(stats.forward_scores, stats.score_error, eligible)

        forward = removal < 0
        score = stats.forward_scores[addition] * self.fitter.unit
        below_tol = self.tol is not None and stopping_test(score, self.tol, self.fitter.rule)
        remaining = groups.max(self.fitter.candidates.optional) & ~chosen
        full = Status.BUFFER_FULL if self.max_features is None else Status.SIZE_REACHED
        status = first_status(
            (forward & ~remaining.any(), Status.COMPLETE),
            (forward & self._past_the_best(search), Status.CRITERION),
            (forward & (addition < 0), Status.NO_GAIN),
            (forward & below_tol, Status.THRESHOLD),
            (forward & (size == self.size_limit), full),
            (search.n_steps == self.step_limit, Status.STEP_CAP),
            otherwise=Status.RUNNING,
        )
        if self.prices is not None:
            bargain = self._bargain(search, stats, self.prices, chosen, eligible)
            addition = jnp.where(bargain >= 0, bargain, addition)
        largest = jnp.maximum(search.largest_size, size)
        return search.replace(
            action=jnp.where(forward, 1, -1).astype(jnp.int32),
            group=jnp.where(forward, addition, removal),
            largest_size=jnp.where(forward, largest, search.largest_size),
            status=status,
        )

    def _bargain(
        self,
        search: Search,
        stats: FitStatistics,
        prices: Prices,
        chosen: jax.Array,
        eligible: jax.Array,
    ) -> jax.Array:
        """Return the group of most gain per cost, or -1 if the best at any price is to be added."""
        scores = stats.forward_scores
        if self.tol is not None:
            eligible &= ~stopping_test(scores * self.fitter.unit, self.tol, self.fitter.rule)
        if self.by_criterion:
            # Cheap noise could otherwise use up its patience before a dear feature's turn.
            eligible &= search.size <= self.chosen(search)
        gains = jnp.square(safe_divide(scores, scores.max()))
        return best_buy(gains, eligible, prices, chosen, jnp.inf)

    def _removal(self, search: Search, stats: FitStatistics) -> jax.Array:
        """Return the group that is cheapest to lose, if it is cheap enough; else -1."""
        margin = stats.noise / 4
        threshold = self.removal_share * search.gains[search.size] - margin
        absent = jnp.full(len(search.redundant), jnp.inf, threshold.dtype)
        scores = set_padded(absent, search.slots, stats.backward_scores(threshold))
        return backward_test(scores, threshold, tie=margin)

    def _past_the_best(self, search: Search) -> jax.Array | bool:
        if not self.by_criterion:
            return False
        best = self.chosen(search)
        saturated = search.best.criterion[search.size] == jnp.inf
        return saturated | (search.size >= jnp.maximum(2 * best, best + _PATIENCE))


def _resumed(earlier: tuple[State, Search], empty: tuple[State, Search]) -> tuple[State, Search]:
    """Put the end of a run into longer buffers, as if it had had them all along."""
    before, (fit, search) = earlier[1], pasted(earlier, empty)
    # The latest model is the best so far of every size that there was no room for.
    sizes = jnp.arange(len(search.best.criterion)).clip(max=len(before.best.criterion) - 1)
    return fit, search.replace(
        best=jax.tree.map(lambda leaf: leaf[sizes], search.best),
        values=search.values.at[len(before.values) :].set(before.values[-1]),
        # An add of no group is passed over, so the first step only plans again, now with room.
        group=jnp.int32(-1),
        status=jnp.int32(Status.RUNNING),
    )


def after_move(slots: jax.Array, action: jax.Array | int, group: jax.Array) -> jax.Array:
    """Return the slots after a group is added (1) or removed (-1)."""
    added = set_padded(
        slots, jnp.where(action > 0, jnp.sum(slots >= 0, dtype=jnp.int32), -1), group
    )
    position = jnp.arange(len(slots), dtype=jnp.int32)
    leaving = jnp.max(jnp.where(slots == group, position, 0), initial=0)
    closed_up = jnp.where(position >= leaving, jnp.append(slots, jnp.int32(-1))[1:], slots)
    return jnp.where(action < 0, closed_up, added)
