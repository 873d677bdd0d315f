"""X held as one array."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.batching import (
    in_blocks,
    map_over_tiles,
    slice_tree,
    stack_over_tiles,
    sum_over_tiles,
)
from jaxsel._core.branching import any_in_batch
from jaxsel._core.numerics import set_padded, take_padded, tied_to_index
from jaxsel._core.products import is_long, long_product, transposed
from jaxsel._core.pytree import Record
from jaxsel._core.shapes import is_half
from jaxsel._core.tuning import block_sizes, by_device
from jaxsel._core.types import PyTree, Result, Returning
from jaxsel._data.scaling import Scaling, ranged_root, ranged_squares

LARGE_TILES = 64  # a matrix of so many tiles outgrows every cache
_MOST_HALVINGS = 3
_NARROWEST_HALF = 192
_THINNEST_TILE = 64
# A CPU product adds its terms one after another, so in float32 a long tile loses digits. A tile of
# few columns therefore gets no more rows than one of this many.
_LEAST_BREADTH = 512
_Blocks: TypeAlias = "jax.Array | tuple[_Blocks, jax.Array, _Blocks]"


class OneArray(Record):
    """What `Dense` has in common with a matrix spread over devices."""

    values: jax.Array

    @property
    def shape(self) -> tuple[int, int]:
        return self.values.shape[0], self.values.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(np.float32) if is_half(self.values.dtype) else self.values.dtype

    @property
    def fetch_columns(self) -> int:
        (n, p), sizes = self.shape, block_sizes()
        # Far beyond the cache, a pass along wide rows waits for memory more than for arithmetic.
        is_streamed = p >= n and n * p >= LARGE_TILES * sizes.tile_elements
        return sizes.fetch_columns * (2 if is_streamed else 1)


class Dense(OneArray):
    """A `Matrix` held as one array."""

    def typical_row(self, weights: jax.Array) -> jax.Array:
        # A median of a few rows costs no pass over X, ignores outliers, and makes a constant
        # column exactly zero.
        values, rows = tied_to_index(lax.stop_gradient(self.values), spread_rows(weights))
        return median_of_nine(values[rows].astype(self.dtype))

    def take(self, columns: jax.Array) -> jax.Array:
        return take_padded(self.values, columns, axis=1).astype(self.dtype)

    def restrict(self, columns: jax.Array) -> "Dense":
        return Dense(values=self.take(columns))

    def correlate(self, weights: jax.Array, vectors: jax.Array, scaling: Scaling) -> jax.Array:
        def products(w: jax.Array, V: jax.Array, S: jax.Array) -> jax.Array:
            return long_product(transposed(V * w[:, None]), S)

        # On a GPU the branch below waits for the host, which pays only if it saves a large shifted
        # copy of X. A product with one vector makes no copy: it shifts as it reads.
        is_copied = vectors.shape[1] > 1 and self.values.size > block_sizes().tile_elements
        if is_half(self.values.dtype) or not (block_sizes().branches or is_copied):
            return self._reduce(products, weights, vectors, scaling.shift)
        # Shifting takes nearly as long as the product, and small means cost no digits.
        return lax.cond(
            any_in_batch(jnp.any(jnp.abs(scaling.mean) * scaling.inverse_scale > 2)),
            lambda: self._reduce(products, weights, vectors, scaling.shift),
            lambda: (
                products(weights, vectors, self.values)
                - jnp.outer(weights @ vectors, scaling.shift)
            ),
        )

    def moments(
        self, weights: jax.Array, vectors: jax.Array, shift: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        products, mean, *squares = self.power_sums(weights, vectors, shift)
        return products, mean, ranged_root(*squares)

    def power_sums(
        self, weights: jax.Array, vectors: jax.Array, shift: jax.Array
    ) -> list[jax.Array]:
        """Return the parts of `moments` that add up over rows."""

        def term(w: jax.Array, V: jax.Array, S: jax.Array) -> list[jax.Array]:
            sums = [long_product(w, power) for power in (S, *ranged_squares(S))]
            return [long_product(V.T * w[None], S), *sums]

        # Three arrays of a tile's size are alive at once, so a CPU's cache needs smaller tiles.
        room = block_sizes().tile_elements // by_device(cpu=4, accelerator=1)
        size = room // max(self.shape[1], _LEAST_BREADTH // 4)
        least = min(max(vectors.shape[1], 16), _LEAST_BREADTH)  # many targets make a large sum
        return self._reduce(term, weights, vectors, shift, max(size, least) if size >= 4 else 0)

    def mean_deviations(self, weights: jax.Array, centre: jax.Array) -> jax.Array:
        """Return the weighted sum of ``|x - centre|`` down each column."""
        return self._reduce(lambda w, _, S: w @ jnp.abs(S), weights, weights[:, None], centre)

    def gram(self, weights: jax.Array, scaling: Scaling) -> jax.Array:
        p = self.shape[1]

        def term(w: jax.Array, X: jax.Array) -> _Blocks:
            return _upper_blocks(scaling.apply(X.astype(self.dtype)), w, _MOST_HALVINGS)

        size = max(block_sizes().gram_tile_elements // p, 4 * _THINNEST_TILE)
        size = _tile_rows(p) if p < _LEAST_BREADTH else size
        return _mirror(sum_over_tiles(term, weights, self.values, size=size))

    def blocks(self, weights: jax.Array, scaling: Scaling, index: jax.Array) -> jax.Array:
        scaling = scaling.take(index)

        def term(w: jax.Array, X: jax.Array) -> jax.Array:
            Z = scaling.apply(take_padded(X, index, axis=1).astype(self.dtype))
            weighted = Z * w[:, None, None]
            if is_long(len(w)):
                return long_product(weighted.transpose(1, 2, 0), Z.transpose(1, 0, 2))
            return jnp.einsum("ngs,ngt->gst", weighted, Z)

        return sum_over_tiles(term, weights, self.values, size=_tile_rows(index.size))

    def map_columns(
        self, function: Returning[Result], mass: jax.Array, *per_column: PyTree, entry_size: int = 1
    ) -> Result:
        def columns(start: jax.Array, size: int) -> Result:
            values = slice_tree(self.values, start, size, axis=1).T.astype(self.dtype)
            entries = slice_tree(per_column, start, size)
            return jax.vmap(lambda x, own: function(x, mass, *own))(values, entries)

        n, p = self.shape
        return stack_over_tiles(columns, p, size=columns_at_a_time(n, mass, entry_size))

    def update_columns(
        self,
        function: Returning[Result],
        mass: jax.Array,
        wanted: jax.Array,
        results: Result,
        *per_column: PyTree,
    ) -> Result:
        """Do as `map_columns` in the wanted columns, at a cost in proportion to their number.

        The others keep their ``results``, or under a vmap may get new ones too.
        """
        n, p = self.shape
        size = min(columns_at_a_time(n, mass, by_device(cpu=16, accelerator=1)), p)
        wanted = any_in_batch(wanted)
        listed = in_blocks(jnp.flatnonzero(wanted, size=p, fill_value=-1), size, fill=-1)
        count = wanted.sum(dtype=jnp.int32)

        def update(turn: tuple[jax.Array, Result]) -> tuple[jax.Array, Result]:
            tile, results = turn
            columns = listed[tile]
            entries = jax.tree.map(lambda leaf: leaf[columns], per_column)
            new = jax.vmap(lambda x, own: function(x, mass, *own))(self.take(columns).T, entries)
            return tile + 1, jax.tree.map(lambda a, b: set_padded(a, columns, b), results, new)

        # Not packed with the results: under a vmap, all elements must share the tile that is read.
        first = jnp.int32(0), results
        return lax.while_loop(lambda turn: turn[0] * size < count, update, first)[1]

    def _reduce(
        self, term: Returning[Result], w: jax.Array, V: jax.Array, shift: jax.Array, rows: int = 0
    ) -> Result:
        """Sum ``term(w, V, X - shift)`` down each column, by tiles of ``rows`` or the long axis."""
        (n, p), X = self.shape, self.values
        if rows or n >= p:
            size = rows or _tile_rows(p)
            return sum_over_tiles(
                lambda w, V, X: term(w, V, X.astype(self.dtype) - shift[None]), w, V, X, size=size
            )
        return map_over_tiles(
            lambda X, s: term(w, V, X.astype(self.dtype) - s[None]), X, shift, size=_tile_length(n)
        )


class ByColumns(Dense):
    """`Dense`, with a copy that is already shifted, and holds each column in one stretch.

    Otherwise a product with one vector spends most of its time on the shift, and a few columns take
    a read from every row. Many fits of one X repay the copy.
    """

    shifted: jax.Array  # (p, n)
    shift: jax.Array  # that of every `Scaling` that it is used with

    def take(self, columns: jax.Array) -> jax.Array:
        shift = take_padded(self.shift, columns)[..., None]
        return jnp.moveaxis(take_padded(self.shifted, columns) + shift, -1, 0)

    def correlate(self, weights: jax.Array, vectors: jax.Array, scaling: Scaling) -> jax.Array:
        return long_product((vectors * weights[:, None]).T, self.shifted.T)


def _upper_blocks(Z: jax.Array, w: jax.Array, halvings: int) -> _Blocks:
    """Return ``Z'WZ`` as nested (left, corner, right) blocks: XLA has no symmetric product."""

    def product(A: jax.Array, B: jax.Array) -> jax.Array:
        return long_product(transposed(A * w[:, None]), B)

    half = Z.shape[1] // 2
    if halvings == 0 or half < _NARROWEST_HALF:
        return product(Z, Z)
    A, B = Z[:, :half], Z[:, half:]
    return _upper_blocks(A, w, halvings - 1), product(A, B), _upper_blocks(B, w, halvings - 1)


def _mirror(blocks: _Blocks) -> jax.Array:
    if not isinstance(blocks, tuple):
        return blocks
    left, corner, right = blocks
    return jnp.block([[_mirror(left), corner], [corner.T, _mirror(right)]])


def _tile_length(breadth: int) -> int:
    return max(block_sizes().tile_elements // breadth, _THINNEST_TILE)


def _tile_rows(n_columns: int) -> int:
    return _tile_length(max(n_columns, _LEAST_BREADTH))


def columns_at_a_time(n_values: int, mass: jax.Array, entry_size: int) -> int:
    """Return how many columns of that length `map_columns` has room for."""
    return max(block_sizes().tile_elements // (n_values * max(mass.shape[1], entry_size)), 1)


def spread_rows(weights: jax.Array) -> jax.Array:
    """Return nine rows of positive weight, spread evenly; the same throughout a vmap."""
    seen = jnp.cumsum(any_in_batch(weights > 0), dtype=jnp.int32)
    wanted = jnp.arange(0.5, 9, dtype=jnp.float32) / 9 * seen[-1].astype(jnp.float32)
    return jnp.sum(seen[None] <= wanted.astype(jnp.int32)[:, None], axis=1, dtype=jnp.int32)


def median_of_nine(rows: jax.Array) -> jax.Array:
    """Return the median of three medians of three rows."""

    def median(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        return jnp.maximum(jnp.minimum(a, b), jnp.minimum(jnp.maximum(a, b), c))

    return median(*median(*rows.reshape(3, 3, -1)))
