"""FoBa's fits for least squares, by adding to and removing from a Cholesky factor."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import any_in_batch, first_status, repeat_while, when
from jaxsel._core.compiling import compiled
from jaxsel._core.lapack import solve_triangular
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import (
    first_few,
    gain_tolerance,
    safe_divide,
    set_padded,
    take_padded,
    with_derivative_of,
)
from jaxsel._core.pytree import Record
from jaxsel._core.shapes import all_non_negative
from jaxsel._core.status import Status
from jaxsel._data.scaling import Scaling
from jaxsel._data.views import GramView, LazyGram, StoredGram, Targets
from jaxsel._models.linear import Model
from jaxsel.fitters.rounding import least_gain, may_be_at_floor, status_at_floor
from jaxsel.foba.loop import FitStatistics, Fitter, FoBa, Search
from jaxsel.linalg import routes
from jaxsel.linalg.cholesky import PartialCholesky, left_by
from jaxsel.linalg.scores import group_blocks, group_whiteners, projection_scores, rounding_error
from jaxsel.linalg.span import Span, factorise, tile_width, with_ridge
from jaxsel.linalg.surgeon import rises_after_refit
from jaxsel.losses.objective import positions_in
from jaxsel.selection.evidence import Residuals


class State(Record):
    """The factor, with what scoring and adding need."""

    span: Span
    cache: routes.ColumnCache | None
    whiteners: tuple[jax.Array | None, ...]
    inverse: jax.Array | None  # of the model's Gram matrix, under the rule "auto"


class Snapshot(Record):
    """A model in standardised units."""

    columns: jax.Array
    weights: jax.Array
    value: jax.Array


class LeastSquaresFitter(Fitter[State, Snapshot]):
    """A `Fitter` in closed form. Its values are for targets of unit variance."""

    view: GramView
    ridge: jax.Array | None
    residuals: Residuals

    @property
    def unit(self) -> jax.Array:
        return self.view.targets.scale

    @property
    def scratch_size(self) -> int:
        return routes.fetching_size(self.view)

    def prepared(self, n_slots: int, route: str) -> Self:
        (n, p), mean = self.view.shape, self.view.targets.mean
        capacity = min(self.candidates.capacity(n_slots), n, p)
        size = capacity * (2.0 * p + 3.0 * n_slots * len(mean))
        job = f"A model of {capacity} of {p} columns"
        require_memory(size, mean.dtype, job, "lower max_features")
        return self.replace(view=routes.take_route(self.view, route, capacity))

    def start(self, n_slots: int) -> tuple[State, jax.Array]:
        groups = self.candidates.groups
        whiteners: tuple[jax.Array | None, ...] = ()
        if self.rule == "objective":
            blocks = with_ridge(group_blocks(self.view, groups), self.ridge)
            whiteners = group_whiteners(groups, blocks, self.candidates.optional)
        capacity = min(self.candidates.capacity(n_slots), *self.view.shape)
        refits, dtype = self.rule == "auto", self.view.targets.mean.dtype
        state = State(
            span=Span.start(
                self.view, capacity, self.ridge, group_blocks(self.view, groups) if refits else ()
            ),
            inverse=jnp.zeros((capacity, capacity), dtype) if refits else None,
            cache=routes.empty_cache(self.view, tile_width(groups)),
            whiteners=whiteners,
        )
        return state, first_status(
            (~all_non_negative(self.ridge), Status.INVALID_INPUT),
            otherwise=self.residuals.sample.checked(self.view.scaling.status),
        )

    def snapshot(self, state: State) -> Snapshot:
        fit = state.span.fit
        return Snapshot(columns=fit.columns, weights=fit.coefficients(), value=_value(fit.solved))

    def update(
        self, state: State, slots: jax.Array, may_add: jax.Array
    ) -> tuple[State, FitStatistics]:
        wanted = self.candidates.model_columns(slots)
        held = state.span.fit.columns
        leaving = (held >= 0) & ~(held[:, None] == wanted[None]).any(axis=1)

        def without(own: tuple[Span, jax.Array | None]) -> tuple[Span, jax.Array | None]:
            span = own[0].remove(leaving, self.candidates.groups)
            return span, None if own[1] is None else _inverse(span.fit)

        span, inverse = when(leaving.any(), without, (state.span, state.inverse))
        # A removal can make a column count that was dependent when its group came in.
        absent = ~(wanted[:, None] == held[None]).any(axis=1)
        waiting = jnp.where(absent & take_padded(span.independent, wanted, fill=False), wanted, -1)
        work = state.replace(span=span, inverse=inverse), waiting
        state, _ = repeat_while(lambda work: (work[1] >= 0).any(), self._add_tile, work)
        return state, self._statistics(state, slots)

    def _add_tile(self, work: tuple[State, jax.Array]) -> tuple[State, jax.Array]:
        (state, waiting), groups = work, self.candidates.groups
        position = first_few(waiting >= 0, tile_width(groups))
        columns, span, cache = take_padded(waiting, position, fill=-1), state.span, state.cache
        if cache is None:
            gram_rows = self.view.columns(columns)
        else:
            value = (span.independent & self.candidates.optional).astype(cache.rows.dtype)

            def refill(cache: routes.ColumnCache) -> routes.ColumnCache:
                return routes.fetch_for_greedy(
                    self.view, cache, span, groups, value, columns, refitting=self.rule == "auto"
                )

            cache = when(~cache.holds(columns), refill, cache)
            gram_rows = cache.read(columns)
        span = span.add(columns, gram_rows, groups, self.view.scaling.max_rank)
        inverse = state.inverse
        if inverse is not None:
            inverse += _inverse(span.fit, state.span.fit.rank, len(columns))
        return state.replace(span=span, cache=cache, inverse=inverse), set_padded(
            waiting, position, -1
        )

    def _statistics(self, state: State, slots: jax.Array) -> FitStatistics:
        span, fit, groups = state.span, state.span.fit, self.candidates.groups
        snapshot = self.snapshot(state)
        ridge, least = fit.ridge, least_gain(2 * snapshot.value) / 2
        has_room = fit.rank < self.view.scaling.max_rank
        usable = self.candidates.optional & span.independent & has_room

        # For a unit column x and residual r, the gradient is -x'r and the gain is (x'r)^2 / 2.
        r = jnp.where(self.candidates.optional[None], fit.correlation, 0)
        squares, magnification = groups.sum(jnp.square(r).sum(axis=0)), jnp.ones_like(ridge)
        tested, gains = jnp.sqrt(squares), groups.sum(span.column_gains(usable)) / 2
        useful = groups.max(span.column_gains(usable)) > 2 * least
        if self.rule == "auto":
            squares, magnification = span.group_gains(groups, usable)
            scores, gains = jnp.sqrt(squares), squares / 2
        elif self.rule == "gradient":
            scores = tested
        else:
            alone = groups.merge([jnp.full(len(b), b.shape[1] == 1) for b in groups.buckets])
            projections = projection_scores(groups, state.whiteners, r)
            scores = tested = jnp.sqrt(projections / jnp.where(alone, 2 + 2 * ridge, 2))

        weights, members = snapshot.weights, self.candidates.membership(slots, fit.columns)

        def rises() -> jax.Array:
            inverse = _inverse(fit) if state.inverse is None else state.inverse
            return rises_after_refit(inverse, weights, members, groups.widest == 1)

        def rises_without_refit() -> jax.Array:
            # Zeroing weights b raises the loss by |R b|^2 / 2, for the Cholesky factor R.
            if groups.widest == 1:
                alone = jnp.square(weights).sum(axis=1) * (1 + ridge) / 2
                return jnp.where(members, alone[None], 0).sum(axis=1)
            parts = jnp.where(members[:, :, None], weights[None], 0)
            return jnp.square(jnp.einsum("jk,skt->sjt", fit.triangle, parts)).sum(axis=(1, 2)) / 2

        unexplained, evidence = span.unexplained(weights), None
        if self.weighs_evidence:
            evidence = self.residuals.evidence(fit.columns, weights, unexplained)
        return FitStatistics(
            value=snapshot.value,
            noise=jnp.asarray(gain_tolerance(ridge) / 2, ridge.dtype),
            least_gain=least,
            rank=fit.rank,
            status=jnp.int32(Status.RUNNING),
            snapshot=snapshot,
            evidence=evidence,
            varies=self.view.scaling.varies,
            columns=fit.columns,
            explained=safe_divide(squares, jnp.maximum(unexplained, 0)),
            forward_scores=scores,
            score_error=rounding_error(scores, magnification),
            tested_scores=tested,
            useful=useful,
            backward_scores=lambda _: rises() if self.rule == "auto" else rises_without_refit(),
            gains=gains,
            rises=rises,
        )

    def reviewed(self, search: Search, method: FoBa) -> Search:
        if not (isinstance(self.view, LazyGram) and may_be_at_floor(search.value)):
            return search
        status = _status_at_floor(search, self.view, method)
        return search.replace(status=status)

    def models(self, snapshots: Snapshot) -> tuple[Model, jax.Array]:
        view = self.view
        report = jax.vmap(lambda one: _model(one, view.scaling.take(one.columns), view.targets))
        return with_derivative_of(_refit, report(snapshots), view, self.ridge, snapshots.columns)


@compiled()
def _status_at_floor(search: Search, view: LazyGram, method: FoBa) -> jax.Array:
    best, chosen, fitter = search.best, method.chosen(search), method.fitter
    assert isinstance(fitter, LeastSquaresFitter)
    if method.criterion is not None:
        stopped_itself = search.status < Status.STEP_CAP
    else:
        stopped_itself = (search.status == Status.NO_GAIN) & (search.size < chosen)
    model = jax.tree.map(lambda leaf: leaf[chosen], best.snapshot)
    return status_at_floor(
        search.status,
        view,
        model.columns,
        model.weights,
        n=fitter.residuals.sample.effective_size,
        unexplained=2 * model.value,
        optional=fitter.candidates.optional,
        stopped_itself=stopped_itself,
    )


def _refit(view: GramView, ridge: jax.Array | None, columns: jax.Array) -> tuple[Model, jax.Array]:
    """Fit each row of columns afresh, in a way that can be differentiated."""

    def one(few: StoredGram, columns: jax.Array) -> tuple[Model, jax.Array]:
        triangle, solved = factorise(few, columns >= 0, ridge)
        weights = solve_triangular(triangle, solved)
        snapshot = Snapshot(columns=columns, weights=weights, value=_value(solved))
        return _model(snapshot, few.scaling, few.targets)

    (n, p), capacity = view.shape, columns.shape[1]
    used = set_padded(jnp.zeros(p, bool), columns.ravel(), True)

    def together() -> tuple[Model, jax.Array]:
        union = first_few(used, capacity)
        shared = view.restrict(union)
        return jax.vmap(lambda own: one(shared.restrict(positions_in(union, own)), own))(columns)

    @jax.checkpoint
    def apart() -> tuple[Model, jax.Array]:
        return map_in_batches(
            lambda own: one(view.restrict(own), own), columns, item_size=n * capacity
        )

    # The models of a path share most of their columns, so one read of X nearly always serves all.
    return jax.lax.cond(any_in_batch(used.sum() > capacity), apart, together)


def _inverse(
    fit: PartialCholesky, first: jax.Array | int = 0, count: int | None = None
) -> jax.Array:
    """Return what some columns of the factor R add to ``inv(R'R)``; by default, all of them.

    New columns of R leave the earlier ones of ``inv(R)`` as they are, so their terms just add up.
    """
    position = jnp.arange(len(fit.columns), dtype=jnp.int32)
    wanted = first + position[:count]
    units = (position[:, None] == wanted[None]) & (wanted[None] < fit.rank)
    columns = solve_triangular(fit.triangle, units.astype(fit.rows.dtype))
    return columns @ columns.T


def _value(solved: jax.Array) -> jax.Array:
    return jnp.maximum(left_by(solved), 0) / 2


def _model(snapshot: Snapshot, scaling: Scaling, targets: Targets) -> tuple[Model, jax.Array]:
    coef, intercept = (
        snapshot.weights * (targets.scale * scaling.inverse_scale)[:, None],
        targets.mean,
    )
    if targets.is_vector:
        coef, intercept = coef[:, 0], intercept[0]
    model = Model(columns=snapshot.columns, coef=coef, centre=scaling.mean, free=intercept)
    return model, snapshot.value * targets.scale**2
