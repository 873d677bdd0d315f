"""Two exact ways to follow the residual operator ``A = (I - rate H_m) ... (I - rate H_1)``.

The loop needs from it only ``trace(H A)``: for the pick, and under sparse selection for every
candidate. Picked candidates get slots in order of arrival. On a CPU, work is done only on
those in use. An accelerator takes them all at once, which spares it a loop of unknown length.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.batching import slice_tree
from jaxsel._core.branching import repeat_while
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import set_padded, take_padded
from jaxsel._core.products import transposed
from jaxsel._core.pytree import Record, static
from jaxsel._core.sizes import power_of_two
from jaxsel._core.tuning import block_sizes
from jaxsel._data.views import GramView, LazyGram
from jaxsel.boosting.learner import Basis, StoredBasis, rows_of
from jaxsel.boosting.linear import Columns
from jaxsel.linalg.routes import ColumnCache, take_route

ROUTES = ("auto", "gram", "blocks", "rows")
_FEW_SLOTS = 8
_SMALL_BUFFER = 2**24  # numbers, which Gram rows may take however small the data are
_STEPS_PER_NEW_CANDIDATE = 8  # a guess, which affects only the time


def trace_update(traces: jax.Array, rate: jax.Array, row: jax.Array, reach: jax.Array) -> jax.Array:
    """Return ``trace(H_c A) - rate trace(H_c H A)`` for every candidate c, after a step with H.

    With ``H = F'F W``, the last trace sums the products of ``row = F W F_c'`` and
    ``reach = F W A F_c'``, both of shape (r, candidates * r).

    References
    ----------
    Bühlmann and Yu (2006), "Sparse Boosting": the recursion ``I - B_m = (I - nu H)(I - B_(m-1))``.
    """
    r = len(row)
    assert row.shape == reach.shape == (r, len(traces) * r)
    products, ones = row * reach, jnp.ones(r, row.dtype)
    return traces - rate * (products[0] if r == 1 else (ones @ products).reshape(-1, r) @ ones)


class Move(Record):
    """One step. A step that must change nothing has rate 0."""

    pick: jax.Array
    slot: jax.Array
    is_new: jax.Array
    active: jax.Array  # the candidate in each slot, the pick included
    n_active: jax.Array
    correlation: jax.Array  # of the pick with the residual
    rate: jax.Array


class Change(Record):
    """What a step does."""

    overlap: jax.Array  # every candidate's products with the pick's fit
    trace: jax.Array  # of the pick, before the step
    traces: jax.Array | None  # of every candidate, after it


class Buffers(Record):
    """A in some factored form."""

    cache: ColumnCache | None = None  # Gram rows that were fetched ahead of their picks


OwnBuffers = TypeVar("OwnBuffers", bound=Buffers)


class Tracker(Record, Generic[OwnBuffers]):
    """The static plan for following A; `start` returns the buffers."""

    capacity: int = static()
    fetches: bool = static(default=False)  # whether a pick may have to wait for its Gram rows
    may_fill: bool = static(default=False)  # whether a run could need more slots, and so ends

    def start(self, basis: Basis) -> OwnBuffers:
        """Return the buffers for A = I."""
        raise NotImplementedError

    def advance(
        self, basis: Basis, buffers: OwnBuffers, move: Move, traces: jax.Array | None
    ) -> tuple[OwnBuffers, Change]:
        """Apply a step, ``A <- (I - rate H) A`` (Buhlmann and Yu, 2006)."""
        raise NotImplementedError


class GramBuffers(Buffers):
    """``A = I - F' mixing F W`` over the active F, with their Gram rows."""

    rows: jax.Array
    mixing: jax.Array


class GramTracker(Tracker[GramBuffers]):
    """Works on Gram rows, each computed once, so that a step never reads X."""

    def _tiles(self, basis: Basis) -> tuple[int, int, int]:
        """Return the slots in a tile of each buffer, and in all."""
        r = basis.shrinkage.shape[1]
        room = block_sizes().tile_elements  # of which a square tile takes at most 1/32
        side = power_of_two(math.isqrt(room // 128) + 1) if r == 1 else 8
        height = _tile_height(r * basis.shrinkage.size, fewest=_FEW_SLOTS if r == 1 else 4)
        return height, side, _padded(self.capacity, height, side)

    def start(self, basis: Basis) -> GramBuffers:
        (count, r), dtype = basis.shrinkage.shape, basis.shrinkage.dtype
        slots, cache = self._tiles(basis)[2], None
        if self.fetches:
            cache = ColumnCache(
                columns=jnp.full(basis.fetch_count, -1, jnp.int32),
                rows=jnp.zeros((basis.fetch_count, r, count * r), dtype),
                batch=basis.fetch_count,
            )
        return GramBuffers(
            rows=jnp.zeros((slots, r, count * r), dtype),
            mixing=jnp.zeros((slots, r, slots * r), dtype),
            cache=cache,
        )

    def advance(
        self, basis: Basis, buffers: GramBuffers, move: Move, traces: jax.Array | None
    ) -> tuple[GramBuffers, Change]:
        (count, r), (height, side, slots) = basis.shrinkage.shape, self._tiles(basis)
        pick, cache = move.pick[None], buffers.cache
        fresh = basis.gram_rows(pick) if cache is None else cache.read(pick)[0]
        rows = set_padded(buffers.rows, jnp.where(move.is_new, move.slot, -1), fresh)
        row = rows[move.slot]

        active = jnp.pad(move.active, (0, slots - self.capacity), constant_values=-1)
        near = take_padded(row.reshape(r, count, r), active, axis=1).reshape(r, slots * r)
        own = jnp.arange(slots * r)[None] == move.slot * r + jnp.arange(r)[:, None]
        # The pick's F W A, as a combination of the active F W.
        combination = own.astype(row.dtype) - _corner_product(
            near, buffers.mixing, move.n_active, side
        )
        if traces is not None:
            parts = combination.T.reshape(slots, r, r), rows
            reach = _sum_over_active(_combine_slots, parts, move.n_active, height)
            traces = trace_update(traces, move.rate, row, reach)
        mixing = buffers.mixing.at[move.slot].add(move.rate * combination)
        overlap = _combine(move.correlation, row)
        change = Change(overlap=overlap, trace=jnp.sum(combination * near), traces=traces)
        return buffers.replace(rows=rows, mixing=mixing), change


class RowsBuffers(Buffers):
    """``W A = (I - left' right) W``; where rows are fewer than slots, ``W A = right W``."""

    left: jax.Array | None
    right: jax.Array
    hats: jax.Array | None


class RowsTracker(Tracker[RowsBuffers]):
    """Reads X at every step, and so holds nothing as wide as the candidates."""

    weights: jax.Array

    def start(self, basis: Basis) -> RowsBuffers:
        (count, r), n, dtype = basis.shrinkage.shape, len(self.weights), self.weights.dtype
        if n > self.capacity * r:
            empty = jnp.zeros((_padded(self.capacity, _tile_height(r * n)), r, n), dtype)
            return RowsBuffers(left=empty, right=empty, hats=None)
        hats = None
        if n <= 2 * r:  # whole hat matrices are then hardly larger than their factors
            F = basis.take_all()
            hats = jnp.einsum("cra,crb->cab", F, F * self.weights[None, None]).reshape(count, -1)
        return RowsBuffers(left=None, right=jnp.eye(n, dtype=dtype), hats=hats)

    def advance(
        self, basis: Basis, buffers: RowsBuffers, move: Move, traces: jax.Array | None
    ) -> tuple[RowsBuffers, Change]:
        F = basis.take(move.pick[None])[0]
        (r, n), weighted, left = F.shape, F * self.weights[None], buffers.left
        if left is None:
            V = F @ buffers.right
            right = buffers.right - transposed(move.rate * weighted) @ V
        else:
            left = set_padded(left, jnp.where(move.is_new, move.slot, -1), weighted)
            V = F - _sum_over_active(
                lambda left, right: (F @ left.reshape(-1, n).T) @ right.reshape(-1, n),
                (left, buffers.right),
                move.n_active,
                _tile_height(r * n),
            )
            right = buffers.right.at[move.slot].add(move.rate * V)

        if traces is not None and buffers.hats is None:
            row, reach = jnp.split(basis.correlate(jnp.vstack([F, V])), 2)
            overlap = _combine(move.correlation, row)
            traces = trace_update(traces, move.rate, row, reach)
        else:
            overlap = basis.correlate(_combine(move.correlation, F)[None])[0]
            traces = None if traces is None else buffers.hats @ right.ravel()  # type: ignore[operator]
        change = Change(overlap=overlap, trace=jnp.sum(V * weighted), traces=traces)
        return buffers.replace(left=left, right=right), change


def choose_tracker(
    view: GramView, basis: Basis, n_steps: int, route: str
) -> tuple[Basis, Tracker[Any]]:
    """Return the tracker for a route, and the basis with its Gram matrix if that is to be stored.

    "auto" keeps Gram rows unless they would outgrow the data, or outnumber the rows of X fourfold.
    """
    (count, r), n, dtype = basis.shrinkage.shape, view.shape[0], basis.shrinkage.dtype
    capacity = max(min(n_steps, count), 1)
    vectors, is_linear = capacity * r, isinstance(basis, Columns)
    if route == "auto" and isinstance(view, LazyGram):
        data = sum(leaf.size for leaf in jax.tree.leaves(view.rows.matrix if is_linear else basis))
        outgrows_data = vectors * count * r > max(data * min(r, 4), _SMALL_BUFFER)
        route = "rows" if vectors >= 4 * n or outgrows_data else "auto"

    held = 3.0 * min(vectors, n) * n if route == "rows" else 1.5 * vectors * (count * r + vectors)
    job = f"Boosting {count} candidates for {n_steps} steps"
    require_memory(held + 8.0 * n_steps * r * r, dtype, job, "lower n_steps")
    if route == "rows":
        return basis, RowsTracker(capacity=capacity, weights=rows_of(view, "route='rows'").weights)
    if not is_linear:
        return basis, GramTracker(capacity=capacity, fetches=True)
    routed = take_route(view, route, n_steps // _STEPS_PER_NEW_CANDIDATE)
    if routed is not view:
        basis = basis.replace(view=routed, rows=rows_of(view))
    return basis, GramTracker(capacity=capacity, fetches=isinstance(routed, LazyGram))


def short_tracker(basis: Basis, n_rows: int, tracker: Tracker[Any]) -> Tracker[Any] | None:
    """Return a tracker with room for vectors that number up to half the rows, if that is less.

    With room for all that the steps could reach, a run reads a stored basis whole at every step,
    or updates an operator of n x n.
    """
    slots = power_of_two(n_rows // basis.shrinkage.shape[1] + 1) // 4
    if not _FEW_SLOTS <= slots < tracker.capacity:
        return None
    if isinstance(basis, StoredBasis):
        return GramTracker(capacity=slots, fetches=True, may_fill=True)
    is_square = isinstance(tracker, RowsTracker) and tracker.capacity >= n_rows
    return tracker.replace(capacity=slots, may_fill=True) if is_square else None


def _combine(coefficients: jax.Array, rows: jax.Array) -> jax.Array:
    return coefficients[0] * rows[0] if len(rows) == 1 else coefficients @ rows


def _combine_slots(coefficients: jax.Array, rows: jax.Array) -> jax.Array:
    """Return the (r, width) sum of products of (slots, r, r) coefficients with their rows."""
    slots, r, width = rows.shape
    if r == 1 and slots <= _FEW_SLOTS:  # XLA copies a tile before a product, but not before a sum
        return functools.reduce(jnp.add, (coefficients[i] * rows[i] for i in range(slots)))
    return transposed(coefficients.reshape(-1, r)) @ rows.reshape(-1, width)


def _tile_height(slot_size: int, fewest: int = 4) -> int:
    """Return the largest power of two of slots that fits an eighth of ``tile_elements``.

    A few slots go together for the sake of a wider product, unless one alone outgrows a tile.
    """
    room = block_sizes().tile_elements
    return power_of_two(room // 16 // slot_size + 1, least=fewest if slot_size <= room else 1)


def _padded(capacity: int, *tiles: int) -> int:
    """Round up to a multiple of every tile (all powers of two) that does not cover the whole."""
    unit = max((tile for tile in tiles if tile < capacity), default=1)
    return -(-capacity // unit) * unit


def _sum_over_active(
    term: Callable[..., jax.Array], arrays: tuple[jax.Array, ...], n_active: jax.Array, tile: int
) -> jax.Array:
    """Sum a term over the tiles of slots in use, whose number is traced; the rest are zeros."""
    if tile >= len(arrays[0]) or not block_sizes().branches:
        return term(*arrays)

    def tile_term(start: jax.Array) -> jax.Array:
        return term(*slice_tree(arrays, start, tile))

    zero = jnp.zeros_like(jax.eval_shape(tile_term, jnp.int32(0)))
    return repeat_while(
        lambda turn: turn[0] < n_active,
        lambda turn: (turn[0] + tile, turn[1] + tile_term(turn[0])),
        (jnp.int32(0), zero),
    )[1]


def _corner_product(
    thin: jax.Array, square: jax.Array, n_active: jax.Array, side: int
) -> jax.Array:
    """Multiply by a (slots, r, slots * r) matrix that is zero outside the active corner."""
    slots, r, _ = square.shape
    square = square.reshape(slots * r, slots * r)
    if side >= slots or not block_sizes().branches:
        return thin @ square
    width = side * r

    def add(turn: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # Tiles are visited in shells around the corner, so the order suits any n_active.
        index, product = turn
        shell = jnp.sqrt(index.astype(jnp.float32) + 0.5).astype(jnp.int32)
        along = index - shell * shell
        top = jnp.minimum(along, shell) * width
        start = jnp.minimum(2 * shell - along, shell) * width
        block = lax.dynamic_slice(square, (top, start), (width, width))
        part = lax.dynamic_slice_in_dim(thin, top, width, axis=1) @ block
        part += lax.dynamic_slice_in_dim(product, start, width, axis=1)
        return index + 1, lax.dynamic_update_slice_in_dim(product, part, start, axis=1)

    n_tiles, first = (-(-n_active // side)) ** 2, (jnp.int32(0), jnp.zeros_like(thin))
    return repeat_while(lambda turn: turn[0] < n_tiles, add, first)[1]
