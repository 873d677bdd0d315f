"""The forward-backward loop, which knows nothing of the loss."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from jaxsel._core.branching import first_status, select
from jaxsel._core.driver import Method
from jaxsel._core.numerics import safe_divide, set_padded, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.shapes import all_non_negative
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._models.linear import Model
from jaxsel._models.prices import Prices
from jaxsel.foba.buffers import STEPS_PER_SLOT, largest_model, pasted
from jaxsel.foba.pruning import Start
from jaxsel.foba.ratios import best_buy
from jaxsel.foba.steps import backward_test, stopping_test
from jaxsel.linalg.scores import first_best
from jaxsel.selection.candidates import Candidates
from jaxsel.selection.categories import AIC_PRICE
from jaxsel.selection.criteria import PATIENCE, Charges, Criterion
from jaxsel.selection.evidence import Deviance, Evidence

State = TypeVar("State")
Snapshot = TypeVar("Snapshot")


class FitStatistics(NamedTuple):
    """What the loop needs to know of a fit. Values are in the fitter's own unit."""

    value: jax.Array
    noise: jax.Array  # differences of values below this are rounding
    least_gain: jax.Array  # the same for a fit and the one that an add made it from
    rank: jax.Array
    status: jax.Array
    snapshot: Any
    evidence: Evidence | None  # if the fitter `weighs_evidence`, and the loss is a likelihood
    varies: jax.Array  # the mask of columns that are not constant
    columns: jax.Array  # of the model, padded with -1
    explained: jax.Array | None  # if there are categories: each group's share of the residual
    forward_scores: jax.Array  # of each group, as a gradient norm or as the root of a gain
    score_error: jax.Array
    tested_scores: jax.Array  # what ``tol`` is compared with
    useful: jax.Array  # the mask of groups whose score is more than rounding
    # Of the group in each slot, given a threshold above which they may be infinite.
    backward_scores: Callable[[jax.Array], jax.Array]
    # To weigh against prices: the fall of the loss with each group, and its rise without the group
    # in each slot. They allow for a refit where that is cheap.
    gains: jax.Array
    rises: Callable[[], jax.Array]


class Fitter(Record, Generic[State, Snapshot]):
    """Keeps the best fit on a changing set of groups."""

    candidates: Candidates
    rule: str = static()
    weighs_evidence: bool = static(default=False)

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

    def is_lost_in_rounding(self, state: State) -> jax.Array | bool:
        """Tell whether the latest fit's value has too few digits to show a gain that matters."""
        return False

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
    deviance: Deviance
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
    criterion: str | None = static(default=None)

    @property
    def by_criterion(self) -> bool:
        """Whether a criterion chooses among the best models of each size."""
        return self.criterion is not None and not self.budgeted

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
        last = self.n_slots if self.max_features is None else self.max_features.value
        if self.by_criterion:
            allowed = jnp.arange(len(search.best.criterion), dtype=jnp.int32) <= last
            return jnp.argmin(jnp.where(allowed, search.best.criterion, jnp.inf)).astype(jnp.int32)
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
            deviance=Deviance.start(dtype),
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
        search = self.with_rounding(fit, search)
        return fit if self.may_grow else None, search

    def with_rounding(self, fit: State, search: Search) -> Search:
        """Say so if a search that ended by itself may have ended for want of digits."""
        by_itself = (search.status == Status.NO_GAIN) | (search.status == Status.CRITERION)
        if self.max_features is not None and not self.by_criterion:
            by_itself &= search.size < self.max_features.value
        is_lost = by_itself & self.fitter.is_lost_in_rounding(fit)
        return search.replace(
            status=first_status((is_lost, Status.ROUNDING), otherwise=search.status)
        )

    def step(self, state: tuple[State, Search]) -> tuple[State, Search]:
        fit, search = state
        planned = after_move(search.slots, search.action, search.group)
        slots = jnp.where(self.running(state), planned, search.slots)
        fit, stats = self.fitter.update(fit, slots, jnp.sum(slots >= 0) < self.size_limit)

        adding = search.action > 0
        # A dependent group is passed over; any other add that gains nothing ends the run.
        redundant = adding & (stats.rank <= search.rank)
        futile = adding & ~(search.value - stats.value > stats.least_gain)
        unusable = (stats.status == Status.SINGULAR) | (stats.status >= Status.NON_FINITE)
        accepted = self.running(state) & ~(redundant | futile | unusable)
        if self.by_criterion:
            deviance = search.deviance.moved_to(self.evidence(stats))
            search = search.replace(deviance=select(accepted, deviance, search.deviance))
        search = self._keep_model(search, slots, stats, accepted)
        skipped = search.replace(redundant=set_padded(search.redundant, search.group, True))
        after = select(accepted, self._record(search, slots, stats), skipped)
        after = self._plan(after, stats)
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
            criterion=jnp.where(updated, self._criterion(search, size, stats), best.criterion),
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

    def evidence(self, stats: FitStatistics) -> Evidence:
        """Return what a criterion weighs a fit's gains against."""
        if stats.evidence is None:
            raise ValueError("this loss has no likelihood to choose by: give max_features or tol.")
        return stats.evidence

    def penalty(self, stats: FitStatistics, size: jax.Array) -> jax.Array:
        """Return the criterion's charge for a fit of that many groups."""
        return self._judge(stats).penalty(self.evidence(stats), size, stats.columns)

    def charges(self, stats: FitStatistics, size: jax.Array) -> Charges:
        """Return what each group must gain to join that many others."""
        return self._judge(stats).charges(self.evidence(stats), size)

    def _judge(self, stats: FitStatistics) -> Criterion:
        assert self.criterion is not None
        return Criterion.of(self.criterion, self.fitter.candidates, stats.varies)

    def _criterion(self, search: Search, size: jax.Array, stats: FitStatistics) -> jax.Array:
        if not self.by_criterion:
            return jnp.zeros_like(stats.value)
        return search.deviance.total + self.penalty(stats, size)

    def retained_share(self, stats: FitStatistics) -> jax.Array:
        """Weigh each category's gain against its width, at the price that will judge the model."""
        candidates, fit = self.fitter.candidates, stats.evidence
        if candidates.categories is None or stats.explained is None or fit is None:
            return jnp.ones_like(stats.forward_scores)
        counted = stats.varies & candidates.optional
        price = AIC_PRICE if self.criterion is None else self._judge(stats).price(fit)
        return candidates.categories.retained_share(
            candidates.groups, stats.explained, counted, fit.effective_size, price
        )

    def useful(self, stats: FitStatistics) -> jax.Array:
        """Return the mask of groups that gain more than rounding, once categories have paid."""
        return stats.useful & (self.retained_share(stats) > 0)

    def worth_adding(self, stats: FitStatistics) -> jax.Array:
        """Return the mask of useful groups whose score reaches ``tol``."""
        if self.tol is None:
            return self.useful(stats)
        scores = stats.tested_scores * jnp.sqrt(self.retained_share(stats)) * self.fitter.unit
        return self.useful(stats) & ~stopping_test(scores, self.tol, self.fitter.rule)

    def _plan(self, search: Search, stats: FitStatistics) -> Search:
        size, groups = search.size, self.fitter.candidates.groups
        chosen = set_padded(jnp.zeros(groups.count, bool), search.slots, True)
        removal = self._removal(search, stats) if self.backward else jnp.int32(-1)
        is_new = ~chosen & ~search.redundant
        eligible, share = self.worth_adding(stats) & is_new, jnp.sqrt(self.retained_share(stats))
        scores = stats.forward_scores * share
        if self.prices is None:
            addition = first_best(scores, stats.score_error * share, eligible)
        else:
            if self.criterion is not None:
                eligible = self.charges(stats, size).on_offer(stats.gains, eligible)
            merits = jnp.square(safe_divide(scores, scores.max()))
            addition = best_buy(merits, eligible, self.prices, chosen, jnp.inf)

        forward = removal < 0
        remaining = groups.max(self.fitter.candidates.optional) & ~chosen
        full = Status.BUFFER_FULL if self.max_features is None else Status.SIZE_REACHED
        status = first_status(
            (forward & ~remaining.any(), Status.COMPLETE),
            (forward & self._past_the_best(search), Status.CRITERION),
            (forward & ~(self.useful(stats) & is_new).any(), Status.NO_GAIN),
            (forward & (addition < 0), Status.THRESHOLD),
            (forward & (size == self.size_limit), full),
            (search.n_steps == self.step_limit, Status.STEP_CAP),
            otherwise=Status.RUNNING,
        )
        largest = jnp.maximum(search.largest_size, size)
        return search.replace(
            action=jnp.where(forward, 1, -1).astype(jnp.int32),
            group=jnp.where(forward, addition, removal),
            largest_size=jnp.where(forward, largest, search.largest_size),
            status=status,
        )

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
        saturated = take_padded(search.best.criterion, search.size) == jnp.inf
        return saturated | (search.size >= jnp.maximum(2 * best, best + PATIENCE))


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
