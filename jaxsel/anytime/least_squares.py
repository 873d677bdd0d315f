"""Ordering groups for least squares, on a partial Cholesky factor."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import is_traced
from jaxsel._core.branching import select, when
from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Method
from jaxsel._core.lapack import solve_triangular
from jaxsel._core.numerics import (
    safe_divide,
    set_padded,
    take_padded,
    with_derivative_of,
)
from jaxsel._core.pytree import Record, static
from jaxsel._core.status import Status
from jaxsel._data.scaling import Scaling
from jaxsel._data.views import GramView, LazyGram, Targets
from jaxsel._models.prices import Prices
from jaxsel.anytime.ordering import OrderingState, Problem
from jaxsel.anytime.path import Path
from jaxsel.anytime.scores import Scores, Whiteners, forward_regression_gain
from jaxsel.fitters.rounding import least_gain, may_be_at_floor, status_at_floor
from jaxsel.linalg.cholesky import left_by
from jaxsel.linalg.routes import ColumnCache, empty_cache, fetch_for_greedy, fetching_size
from jaxsel.linalg.scores import group_blocks, group_whiteners, rounding_error
from jaxsel.linalg.span import Span, factorise, tile_width
from jaxsel.losses.glm import Squared
from jaxsel.selection.bundles import Overlaps, column_overlaps
from jaxsel.selection.evidence import Evidence, Residuals


class State(Record):
    """Where the ordering stands."""

    ordering: OrderingState
    span: Span
    n_columns: jax.Array
    # Columns that are selected but not yet in the model are queue[cursor:end].
    queue: jax.Array
    cursor: jax.Array
    end: jax.Array
    whiteners: Whiteners
    cache: ColumnCache | None


class LeastSquaresOrdering(Method[State]):
    """The greedy loop of Hu et al. (2016): select ``argmax gain(g) / c(g)``, then refit.

    A selected group's columns are queued, and each step adds a tile of them to the factor.
    """

    view: GramView
    problem: Problem
    ridge: jax.Array | None
    residuals: Residuals
    capacity: int = static()

    @property
    def tile(self) -> int:
        return tile_width(self.problem.groups)

    @property
    def may_stall(self) -> bool:
        return isinstance(self.view, LazyGram)

    @property
    def most_steps(self) -> int | None:
        if self.problem.criterion is not None:  # it may retreat, and take steps again
            return None
        tiles_a_group = math.ceil(self.problem.groups.widest / self.tile)
        first_tiles = math.ceil(self.problem.candidates.max_always / self.tile)
        return first_tiles + self.problem.room * tiles_a_group

    @property
    def chunk_steps(self) -> int:
        if self.problem.groups.widest == 1:
            return super().chunk_steps
        return -(-super().chunk_steps // 4)  # steps past the end cost more with groups

    @property
    def scratch_size(self) -> int:
        return fetching_size(self.view)

    def init(self) -> State:
        problem, groups = self.problem, self.problem.groups
        whitens = not problem.refits_candidates and (problem.whitens or problem.has_curves)
        blocks = group_blocks(self.view, groups) if problem.refits_candidates or whitens else ()
        always, p = problem.candidates.always_columns, jnp.int32(len(groups.members))
        scaling = self.view.scaling
        ordering = problem.start(self.residuals.sample.checked(scaling.status), self.ridge)
        return State(
            ordering=problem.with_criterion(ordering, scaling.varies, blocks, self.ridge),
            span=Span.start(
                self.view, self.capacity, self.ridge, blocks if problem.refits_candidates else ()
            ),
            n_columns=jnp.zeros(problem.room + 1, jnp.int32),
            queue=jnp.concatenate([groups.members, always]),
            cursor=p,
            end=p + jnp.sum(always >= 0, dtype=jnp.int32),
            whiteners=group_whiteners(groups, blocks, problem.candidates.optional)
            if whitens
            else (),
            cache=empty_cache(self.view, self.tile),
        )

    def step(self, state: State) -> State:
        return self._add_tile(self._select_group(state))

    def running(self, state: State) -> jax.Array:
        queued = (state.cursor < state.end) & (state.ordering.status == Status.RUNNING)
        return queued | self.problem.can_select(state.ordering)

    def ready(self, state: State) -> jax.Array:
        return self.running(state) & self._can_add(state)

    def progress(self, state: State) -> tuple[jax.Array, jax.Array]:
        return state.ordering.n_steps, jnp.asarray(self.problem.limit.value)

    def refill(self, state: State) -> State:
        """Fetch the Gram rows of the queued columns, and of those likely to be selected next."""
        assert state.cache is not None
        # The group that stalled the run has paid its set-ups, so its bundle now looks cheap.
        problem, costs = self.problem, self.problem.marginal_costs(state.ordering)
        value = problem.inverse_root_cost(costs) ** 2
        groups, refitting = problem.groups, problem.refits_candidates
        if problem.rule == "doubling":
            within_reach = 4 * jnp.maximum(state.ordering.spent, costs.min())
            value = jnp.where(costs <= within_reach, value, 0)
        needed = self._queued(state, state.cache.batch)
        # The run stalled on the best column, so the look-ahead must start with it again.
        value = jnp.where(set_padded(self._usable(state), needed, True), groups.spread(value), 0)
        cache = fetch_for_greedy(
            self.view, state.cache, state.span, groups, value, needed, refitting=refitting
        )
        return state.replace(cache=cache)

    def finish(self, state: State) -> "Selection":
        fit, ordering = state.span.fit, state.ordering
        if self.problem.criterion is not None:
            ordering = self._judged(state, self._evidence(state))
        ordering = self.problem.finished(ordering)
        n_columns = lax.cummax(state.n_columns)
        rank = n_columns[ordering.n_steps]
        # The factor of a prefix is a corner of the whole one.
        stays = jnp.arange(self.capacity, dtype=jnp.int32) < rank
        fit = fit.replace(
            columns=jnp.where(stays, fit.columns, -1),
            solved=jnp.where(stays[:, None], fit.solved, 0),
        )
        return Selection(
            ordering=ordering,
            columns=fit.columns,
            n_columns=jnp.minimum(n_columns, rank),
            factor=(fit.triangle, fit.solved),
            unexplained=left_by(fit.solved),
            optional=self.problem.candidates.optional,
            effective_size=self.residuals.sample.effective_size,
        )

    def _usable(self, state: State) -> jax.Array:
        problem, span = self.problem, state.span
        remaining = problem.groups.spread(state.ordering.remaining) & problem.candidates.optional
        return remaining & span.independent & (span.fit.rank < self.view.scaling.max_rank)

    def _evidence(self, state: State) -> Evidence:
        span = state.span
        weights = span.fit.coefficients()  # XLA drops this solve unless a ridge or shares need it
        return self.residuals.evidence(span.fit.columns, weights, span.unexplained(weights))

    def _judged(self, state: State, fit: Evidence) -> OrderingState:
        criterion, columns = state.ordering.criterion, state.span.fit.columns
        if criterion is None:
            return state.ordering
        judged = self.problem.judged(state.ordering, fit, columns, criterion.optimism(fit, columns))
        return select(state.cursor == state.end, judged, state.ordering)

    def _scores(self, state: State, fit: Evidence | None) -> Scores:
        problem, span, usable = self.problem, state.span, self._usable(state)
        if problem.refits_candidates:
            gain, magnification = forward_regression_gain(problem.groups, span, usable)
            assured, projected, error = gain, gain, rounding_error(jnp.sqrt(gain), magnification)
        else:
            gradient = jnp.where(usable[None], span.fit.correlation, 0)
            gain = problem.gradient_gains(gradient, state.whiteners)
            # A column that is nearly explained has a small gradient, yet may gain much.
            assured = jnp.maximum(gain, problem.groups.max(span.column_gains(usable)))
            projected = problem.explained(gradient, state.whiteners)
            error = rounding_error(jnp.sqrt(gain))
        unexplained, varies = left_by(span.fit.solved), self.view.scaling.varies
        scores = Scores(gain=gain, useful=assured > least_gain(unexplained), error=error)
        if fit is None:
            return scores
        scores = problem.charged(scores, safe_divide(projected, unexplained), fit, varies)
        return state.ordering.with_charges(scores, assured / 2, fit)

    def _overlaps(self, state: State, members: jax.Array) -> Overlaps:
        fit = state.span.fit

        def given_model(columns: jax.Array) -> jax.Array:
            explained = take_padded(fit.rows, columns, axis=1)
            ridge = fit.ridge * jnp.eye(columns.shape[1], dtype=fit.rows.dtype)[None]
            return (
                self.view.blocks(columns) + ridge - jnp.einsum("kbi,kbj->bij", explained, explained)
            )

        gradient = jnp.where(self._usable(state)[None], fit.correlation, 0)
        return column_overlaps(self.problem.groups, gradient, given_model, members)

    def _select_group(self, state: State) -> State:
        fit = self._evidence(state) if self.problem.weighs_evidence else None
        if fit is not None:
            state = state.replace(ordering=self._judged(state, fit))
        wanted = self.problem.can_select(state.ordering) & (state.cursor == state.end)
        scores = self._scores(state, fit)
        ordering, pick = self.problem.select_group(
            state.ordering.with_proxies(lambda: scores, wanted),
            scores,
            wanted,
            functools.partial(self._overlaps, state),
        )
        if self.problem.criterion is not None:
            state = self._follow_retreat(state, ordering.n_steps - (pick >= 0))
        start = self.problem.groups.start
        return state.replace(
            ordering=ordering,
            cursor=jnp.where(pick >= 0, start[pick], state.cursor),
            end=jnp.where(pick >= 0, start[pick + 1], state.end),
        )

    def _follow_retreat(self, state: State, n_steps: jax.Array) -> State:
        """Take the columns of all later steps out of the model."""
        steps = jnp.arange(len(state.n_columns), dtype=jnp.int32)
        n_columns = jnp.where(steps <= n_steps, state.n_columns, 0)
        position = jnp.arange(self.capacity, dtype=jnp.int32)
        leaving = (position >= n_columns.max()) & (state.span.fit.columns >= 0)

        def without(span: Span) -> Span:
            return span.remove(leaving, self.problem.groups)

        return state.replace(span=when(leaving.any(), without, state.span), n_columns=n_columns)

    def _queued(self, state: State, count: int) -> jax.Array:
        """Return the next queued columns, with -1 for those that must not enter."""
        position = state.cursor + jnp.arange(count, dtype=jnp.int32)
        columns = take_padded(state.queue, jnp.where(position < state.end, position, -1), fill=-1)
        is_always = position >= len(self.problem.groups.members)
        return jnp.where(is_always | self.problem.candidates.optional[columns], columns, -1)

    def _can_add(self, state: State) -> jax.Array:
        healthy = state.ordering.status == Status.RUNNING
        if state.cache is None:
            return healthy
        return healthy & state.cache.holds(self._queued(state, self.tile))

    def _add_tile(self, state: State) -> State:
        can_add = self._can_add(state)
        columns = jnp.where(can_add, self._queued(state, self.tile), -1)
        gram_rows = self.view.columns(columns) if state.cache is None else state.cache.read(columns)
        span = state.span.add(columns, gram_rows, self.problem.groups, self.view.scaling.max_rank)
        cursor = jnp.where(can_add, jnp.minimum(state.cursor + self.tile, state.end), state.cursor)
        n_columns = set_padded(state.n_columns, state.ordering.n_steps, span.fit.rank)
        return state.replace(span=span, cursor=cursor, n_columns=n_columns)


class Selection(Record):
    """The choices of a run, with the Cholesky factor of the chosen columns."""

    ordering: OrderingState
    columns: jax.Array
    n_columns: jax.Array
    factor: tuple[jax.Array, jax.Array]  # R and z, with R'R the Gram matrix and R'z = X'y / n
    unexplained: jax.Array  # the share of the initial loss that the last model leaves
    optional: jax.Array
    effective_size: jax.Array


def path_of(selection: Selection, method: LeastSquaresOrdering, view: GramView) -> Path:
    """Solve for the model of every prefix; derivatives hold the choices fixed."""
    # Only a derivative needs the rows. Without them, the program serves any number of rows.
    source = view if is_traced(view) else method.view
    path = _path_of(selection, source, method.problem.prices, method.ridge)
    if isinstance(view, LazyGram) and may_be_at_floor(selection.unexplained):
        return path.replace(status=_status_at_floor(selection, view))
    return path


@compiled()
def _status_at_floor(selection: Selection, view: LazyGram) -> jax.Array:
    status = selection.ordering.status
    return status_at_floor(
        status,
        view,
        selection.columns,
        solve_triangular(*selection.factor),
        n=selection.effective_size,
        unexplained=selection.unexplained,
        optional=selection.optional,
        stopped_itself=(status == Status.NO_GAIN) | (status == Status.CRITERION),
    )


@compiled()
def _path_of(selection: Selection, view: GramView, prices: Prices, ridge: jax.Array | None) -> Path:
    columns, ordering, factor = selection.columns, selection.ordering, selection.factor
    known = _solve_prefixes(factor, selection.n_columns, view.scaling.take(columns), view.targets)
    models = with_derivative_of(_refit, known, view, ridge, columns, selection.n_columns)
    return Path(
        order=ordering.order,
        n_steps=ordering.n_steps,
        status=ordering.status,
        cumulative_cost=prices.cumulative(ordering.order),
        forced=ordering.forced,
        columns=columns,
        n_columns=selection.n_columns,
        n_features=view.shape[1],
        family=Squared(),
        coef=models.coef,
        centre=models.centre,
        centred_intercept=models.centred_intercept,
        loss=models.loss,
    )


class PrefixModels(Record):
    """The fields of a `Path` that depend smoothly on the data."""

    coef: jax.Array
    centre: jax.Array
    centred_intercept: jax.Array
    loss: jax.Array


def in_units(
    weights: jax.Array, unexplained: jax.Array, scaling: Scaling, targets: Targets
) -> PrefixModels:
    """Restate (steps + 1, k, t) standardised weights, and ``1 - R^2``, in the data's units."""
    assert weights.shape == (len(unexplained), len(scaling.mean), len(targets.mean))
    coef = weights * (targets.scale * scaling.inverse_scale)[None, :, None]
    mean = jnp.broadcast_to(targets.mean, (len(coef), len(targets.mean)))
    if targets.is_vector:
        coef, mean = coef[..., 0], mean[:, 0]
    loss = targets.scale**2 * unexplained / 2
    return PrefixModels(coef=coef, centre=scaling.mean, centred_intercept=mean, loss=loss)


def _refit(
    view: GramView, ridge: jax.Array | None, columns: jax.Array, n_columns: jax.Array
) -> PrefixModels:
    few = view.restrict(columns)
    return _solve_prefixes(factorise(few, columns >= 0, ridge), n_columns, few.scaling, few.targets)


def _solve_prefixes(
    factor: tuple[jax.Array, jax.Array], n_columns: jax.Array, scaling: Scaling, targets: Targets
) -> PrefixModels:
    """Solve ``R w = z`` for every prefix at once: the factor of a prefix is a corner of R."""
    R, z = factor
    inside = jnp.arange(len(z), dtype=jnp.int32)[:, None] < n_columns[None]
    prefixes = jnp.where(inside[:, :, None], z[:, None], 0)
    weights = solve_triangular(R, prefixes.reshape(len(z), -1)).reshape(prefixes.shape)
    explained = jnp.pad(jnp.cumsum(jnp.square(z).sum(axis=1)), (1, 0))[n_columns]
    return in_units(weights.swapaxes(0, 1), jnp.maximum(1 - explained, 0), scaling, targets)
