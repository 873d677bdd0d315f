"""The fitter for least squares, which adds columns to a Cholesky factor and removes them from it.

Columns and targets are standardised. With ``C = X'X / n + ridge I`` and ``b = X'y / n``, the model
on the columns S is ``w = inv(C_SS) b_S``, and its value is ``(1 - b_S' w) / 2``.
"""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.branching import repeat_while, when
from jaxsel._core.lapack import solve_triangular
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import (
    first_few,
    gain_tolerance,
    safe_divide,
    set_padded,
    take_padded,
)
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._data.views import LazyGram
from jaxsel.fitters import rounding
from jaxsel.fitters.gram import GramFitter
from jaxsel.fitters.protocol import Advance, NestedModels, Refit, SizedModels
from jaxsel.fitters.scores import explained_by, gradient_gains, squared_gradients
from jaxsel.fitters.solutions import (
    Prefixes,
    Snapshot,
    holds_a_factor,
    models_of,
    prefix_models_of,
    value_of,
)
from jaxsel.linalg import routes
from jaxsel.linalg.cholesky import PartialCholesky
from jaxsel.linalg.scores import (
    Blocks,
    assured_score,
    group_blocks,
    group_whiteners,
    projection_scores,
    rounding_error,
)
from jaxsel.linalg.span import Span, tile_width, with_ridge
from jaxsel.linalg.surgeon import rises_after_refit
from jaxsel.selection.bundles import Overlaps, column_overlaps
from jaxsel.selection.evidence import Evidence
from jaxsel.selection.scores import Scores


class State(Record):
    """The factor of the model, with what scoring and adding need."""

    span: Span
    cache: routes.ColumnCache | None  # of Gram rows, unless the view holds them all
    whiteners: Blocks
    waiting: jax.Array  # the columns that are chosen but not yet in the factor; -1 for none
    # Only for any subsets.
    weights: jax.Array | None = None
    inverse: jax.Array | None = None  # of the model's Gram matrix, under the rule "stepwise"
    # Only for an order.
    n_columns: jax.Array | None = None  # of each prefix
    shrinkage: jax.Array | None = None


class LeastSquaresFitter(GramFitter[State]):
    """A `GramFitter` for models that hold few of the columns, or that only grow."""

    @property
    def _refits(self) -> bool:
        return self.rule in ("fr", "stepwise")

    def _capacity(self, n_slots: int) -> int:
        return min(self.candidates.capacity(n_slots), *self.view.shape)

    def scratch_size(self, n_slots: int) -> int:
        return routes.fetching_size(self.view)

    def prepared(self, n_slots: int, route: str, remedy: str) -> Self:
        capacity, p = self._capacity(n_slots), self.view.shape[1]
        t = len(self.view.targets.mean)
        is_factored = self.is_nested and holds_a_factor(n_slots, capacity, t)
        models = capacity + t if is_factored else (n_slots + 1) * t
        n_elements = capacity * (p * (1.0 + (self.ridge is not None)) + 3.0 * models) + 3.0 * p * t
        job = f"A path of {n_slots} steps over {p} columns"
        require_memory(n_elements, self.dtype, job, remedy)
        return self.replace(view=routes.take_route(self.view, route, capacity))

    def start(self, n_slots: int) -> tuple[State, jax.Array]:
        candidates, groups, scaling = self.candidates, self.candidates.groups, self.view.scaling
        whitens = not self._refits and (self.rule in ("omp", "objective") or candidates.have_curves)
        blocks = group_blocks(self.view, groups) if self._refits or whitens else ()
        ridged = with_ridge(blocks, self.ridge) if self.rule == "objective" else blocks
        capacity, always = self._capacity(n_slots), candidates.always_columns
        state = State(
            span=Span.start(self.view, capacity, self.ridge, blocks if self._refits else ()),
            cache=routes.empty_cache(self.view, tile_width(groups)),
            whiteners=group_whiteners(groups, ridged, candidates.optional) if whitens else (),
            waiting=jnp.pad(always, (0, max(groups.widest - len(always), 0)), constant_values=-1),
        )
        if self.is_nested:
            state = state.replace(n_columns=jnp.zeros(n_slots + 1, jnp.int32))
            if candidates.criterion is not None and self.ridge is not None and blocks:
                shrinkage = candidates.shrinkage(scaling.varies, blocks, self.ridge)
                state = state.replace(shrinkage=shrinkage)
        else:
            inverse = jnp.zeros((capacity, capacity), self.dtype) if self._refits else None
            state = state.replace(weights=state.span.fit.solved, inverse=inverse)
        return state, self.status

    def _weights(self, state: State) -> jax.Array:
        # An order solves for them here, and XLA drops that unless a ridge or the rows need them.
        return state.span.fit.coefficients() if state.weights is None else state.weights

    def _usable(self, state: State) -> jax.Array:
        """Return the mask of columns that could raise the model's rank."""
        has_room = state.span.fit.rank < self.view.scaling.max_rank
        return self.candidates.optional & state.span.independent & has_room

    def forward_scores(self, state: State, outside: jax.Array) -> Scores:
        candidates, groups, span = self.candidates, self.candidates.groups, state.span
        usable = self._usable(state) & groups.spread(outside)
        # A column that is nearly explained has a small gradient, yet may gain much after a refit.
        by_column, left = span.column_gains(usable), span.left
        assured, magnification = groups.max(by_column), jnp.ones_like(left)
        counted = usable if self.is_nested else candidates.optional
        gradient = jnp.where(counted[None], span.fit.correlation, 0)

        if self._refits:
            squares, magnification = span.group_gains(groups, usable)
            explained = twice_gain = squares
        else:
            squares = self._without_refit(state, gradient)
            explained = explained_by(candidates, state.whiteners, gradient)
            twice_gain = jnp.maximum(squares, assured) if self.is_nested else groups.sum(by_column)

        score = assured_score(squares, magnification, left) if self._refits else jnp.sqrt(squares)
        useful = (twice_gain if self.is_nested else assured) > rounding.least_gain(left)
        scores = Scores.of(score, rounding_error(score, magnification), useful, twice_gain / 2)
        if self.rule == "stepwise":
            scores = scores.replace(tested=jnp.sqrt(squared_gradients(groups, gradient)))
        if candidates.categories is None:
            return scores
        if not self.is_nested:  # an order's residual includes the ridge's term, and FoBa's does not
            left = jnp.maximum(span.unexplained(self._weights(state)), 0)
        return scores.replace(explained=safe_divide(explained, left))

    def _without_refit(self, state: State, gradient: jax.Array) -> jax.Array:
        """Return the squared scores of a rule that holds the model's weights fixed."""
        groups = self.candidates.groups
        if self.rule != "objective":
            return gradient_gains(self.rule, groups, state.whiteners, gradient)
        # Moving a group alone gains r' inv(G + ridge I) r / 2. A lone column has no whitener.
        is_lone = groups.merge([jnp.full(len(own), own.shape[1] == 1) for own in groups.buckets])
        curvature = jnp.where(is_lone, 1 + state.span.fit.ridge, 1)
        return projection_scores(groups, state.whiteners, gradient) / (2 * curvature)

    def evidence(self, state: State) -> Evidence:
        weights = self._weights(state)
        found = self._evidence(state.span.fit.columns, weights, state.span.unexplained(weights))
        return found.replace(shrinkage=state.shrinkage)

    # Changing the factor.

    def _next_tile(self, state: State) -> tuple[jax.Array, jax.Array]:
        return _first_waiting(state.waiting, tile_width(self.candidates.groups))

    def can_advance(self, state: State) -> jax.Array | bool:
        return state.cache is None or state.cache.holds(self._next_tile(state)[0])

    def _add_tile(self, state: State) -> State:
        """Add the first few waiting columns, if their Gram rows are at hand."""
        columns, waiting = self._next_tile(state)
        if state.cache is None:
            gram_rows = self.view.columns(columns)
        else:
            is_held = state.cache.holds(columns)
            columns = jnp.where(is_held, columns, -1)
            waiting = jnp.where(is_held, waiting, state.waiting)
            gram_rows = state.cache.read(columns)
        old, inverse = state.span, state.inverse
        span = old.add(columns, gram_rows, self.candidates.groups, self.view.scaling.max_rank)
        if inverse is not None:
            inverse += _inverse(span.fit, old.fit.rank, len(columns))
        return state.replace(span=span, inverse=inverse, waiting=waiting)

    def _remove(self, state: State, leaving: jax.Array) -> State:
        """Remove the columns at the masked positions of the factor."""

        def without(own: tuple[Span, jax.Array | None]) -> tuple[Span, jax.Array | None]:
            span = own[0].remove(leaving, self.candidates.groups)
            return span, None if own[1] is None else _inverse(span.fit)

        span, inverse = when(leaving.any(), without, (state.span, state.inverse))
        return state.replace(span=span, inverse=inverse)

    def _fetched(self, state: State, worth: jax.Array, needed: jax.Array) -> routes.ColumnCache:
        assert state.cache is not None
        groups, span = self.candidates.groups, state.span
        return routes.fetch_for_greedy(
            self.view, state.cache, span, groups, worth, needed, refitting=self._refits
        )

    # Any subsets.

    def refit(self, state: State, chosen: jax.Array, may_add: jax.Array) -> tuple[State, Refit]:
        wanted, held = self.candidates.model_columns(chosen), state.span.fit.columns
        is_match = held[:, None] == wanted[None]
        state = self._remove(state, (held >= 0) & ~is_match.any(axis=1))
        # A removal can make a column count that was dependent when its group came in.
        is_new = ~is_match.any(axis=0) & take_padded(state.span.independent, wanted, fill=False)

        def fetch_and_add(state: State) -> State:
            if state.cache is not None:
                worth = (state.span.independent & self.candidates.optional).astype(self.dtype)
                needed = self._next_tile(state)[0]

                def fetched(cache: routes.ColumnCache) -> routes.ColumnCache:
                    return self._fetched(state.replace(cache=cache), worth, needed)

                state = state.replace(cache=when(~state.cache.holds(needed), fetched, state.cache))
            return self._add_tile(state)

        queued = state.replace(waiting=jnp.where(is_new, wanted, -1))
        fitted = repeat_while(lambda state: (state.waiting >= 0).any(), fetch_and_add, queued)
        state = fitted.replace(waiting=state.waiting, weights=fitted.span.fit.coefficients())
        value = value_of(state.span.fit.solved)
        return state, Refit(
            value=value,
            rank=state.span.fit.rank,
            status=jnp.int32(Status.RUNNING),
            rounding=jnp.asarray(gain_tolerance(value) / 2, self.dtype),
            least_gain=rounding.least_gain(2 * value) / 2,
            scores=self.forward_scores(state, ~self.candidates.mask(chosen)),
        )

    def backward_scores(self, state: State, chosen: jax.Array, ceiling: jax.Array) -> jax.Array:
        if self._refits:
            return self.removal_costs(state, chosen)
        # Zeroing the weights b raises the value by |R b|^2 / 2, for the Cholesky factor R.
        fit, weights = state.span.fit, self._weights(state)
        members = self.candidates.membership(chosen, fit.columns)
        if self.candidates.groups.widest == 1:
            alone = jnp.square(weights).sum(axis=1) * (1 + fit.ridge) / 2
            return jnp.where(members, alone[None], 0).sum(axis=1)
        parts = jnp.where(members[:, :, None], weights[None], 0)
        return jnp.square(jnp.einsum("jk,skt->sjt", fit.triangle, parts)).sum(axis=(1, 2)) / 2

    def removal_costs(self, state: State, chosen: jax.Array) -> jax.Array:
        fit, singly = state.span.fit, self.candidates.groups.widest == 1
        inverse = _inverse(fit) if state.inverse is None else state.inverse
        members = self.candidates.membership(chosen, fit.columns)
        return rises_after_refit(inverse, self._weights(state), members, singly)

    def snapshot(self, state: State) -> Snapshot:
        fit = state.span.fit
        value = value_of(fit.solved)
        return Snapshot(columns=fit.columns, weights=self._weights(state), value=value)

    def models(self, snapshots: Snapshot, chosen: jax.Array) -> SizedModels:
        return SizedModels.stacked(*models_of(snapshots, self.view, self.ridge), chosen)

    # An order. An advance adds one tile of columns and holds no loop, so that an accelerator can
    # run many in a row without asking the host.

    def extend(self, state: State, n_kept: jax.Array | None, group: jax.Array) -> State:
        if n_kept is not None:
            assert state.n_columns is not None
            steps = jnp.arange(len(state.n_columns), dtype=jnp.int32)
            n_columns = jnp.where(steps <= n_kept, state.n_columns, 0)
            columns = state.span.fit.columns
            is_later = jnp.arange(len(columns), dtype=jnp.int32) >= n_columns.max()
            state = self._remove(state, is_later & (columns >= 0)).replace(n_columns=n_columns)
        new = self.candidates.optional_columns(group[None])
        new = jnp.pad(new, (0, len(state.waiting) - len(new)), constant_values=-1)
        return state.replace(waiting=jnp.where(group >= 0, new, state.waiting))

    def advance(
        self, state: State, order: jax.Array, is_behind: jax.Array, on_trial: jax.Array | None
    ) -> tuple[State, Advance]:
        state, n_steps = self._add_tile(state), jnp.sum(order >= 0, dtype=jnp.int32)
        assert state.n_columns is not None
        state = state.replace(n_columns=set_padded(state.n_columns, n_steps, state.span.fit.rank))
        return state, Advance(is_behind & (state.waiting < 0).all(), None, None, Status.RUNNING)

    def most_advances(self, n_slots: int) -> int:
        groups, tile = self.candidates.groups, tile_width(self.candidates.groups)
        for_always = max(math.ceil(self.candidates.max_always / tile), 1)
        return for_always + n_slots * math.ceil(groups.widest / tile)

    @property
    def may_stall(self) -> bool:
        return isinstance(self.view, LazyGram)

    def refill(self, state: State, worth: jax.Array) -> State:
        assert state.cache is not None
        needed = _first_waiting(state.waiting, state.cache.batch)[0]
        worth = jnp.where(self._usable(state), self.candidates.groups.spread(worth), 0)
        return state.replace(cache=self._fetched(state, worth, needed))

    def overlaps(self, state: State, members: jax.Array) -> Overlaps:
        fit = state.span.fit

        def given_model(columns: jax.Array) -> jax.Array:
            explained = take_padded(fit.rows, columns, axis=1)
            blocks = self.view.blocks(columns) - jnp.einsum("kbi,kbj->bij", explained, explained)
            return blocks + fit.ridge * jnp.eye(columns.shape[1], dtype=self.dtype)[None]

        gradient = jnp.where(self._usable(state)[None], fit.correlation, 0)
        return column_overlaps(self.candidates.groups, gradient, given_model, members)

    def prefixes(self, state: State, n_steps: jax.Array) -> Prefixes:
        assert state.n_columns is not None
        fit, n_columns = state.span.fit, lax.cummax(state.n_columns)
        # The factor of a prefix is a corner of the whole one.
        stays = jnp.arange(len(fit.columns), dtype=jnp.int32) < n_columns[n_steps]
        fit = fit.replace(
            columns=jnp.where(stays, fit.columns, -1),
            solved=jnp.where(stays[:, None], fit.solved, 0),
        )
        return Prefixes(
            columns=fit.columns,
            n_columns=jnp.minimum(n_columns, n_columns[n_steps]),
            triangle=fit.triangle,
            solved=fit.solved,
            value=value_of(fit.solved),
        )

    def prefix_models(self, prefixes: Prefixes) -> NestedModels:
        return prefix_models_of(prefixes, self.view, self.ridge)

    def hides_a_column(self, snapshot: Snapshot | Prefixes, wanted: jax.Array) -> jax.Array:
        return self._hides_a_column(lambda: snapshot, snapshot.value, wanted)


def _first_waiting(waiting: jax.Array, count: int) -> tuple[jax.Array, jax.Array]:
    """Return at most that many of the waiting columns, and the list without them."""
    if len(waiting) <= count:
        return waiting, jnp.full_like(waiting, -1)
    places = first_few(waiting >= 0, count)
    return take_padded(waiting, places, fill=-1), set_padded(waiting, places, -1)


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
