"""X held as the non-zero entries of each column."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.batching import map_in_batches, stack_over_tiles
from jaxsel._core.numerics import set_padded, take_padded
from jaxsel._core.products import in_chains, long_product
from jaxsel._core.pytree import Record, static
from jaxsel._core.shapes import as_floats
from jaxsel._core.sizes import by_length, round_up
from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import DTypeLike, PyTree, Result, Returning, SparseMatrix
from jaxsel._data.dense import Dense, columns_at_a_time, median_of_nine, spread_rows
from jaxsel._data.scaling import Scaling, ranged_root, ranged_squares

# Unlike a dense pass, a sparse one costs nearly in proportion to the columns that it yields.
_FETCH_COLUMNS = 1
_GRAM_ROWS = 16
_WIDEST_DENSE_GROUP = 64
_LONGEST_CHAIN = 256
_FREE_PADDING = 2**16


class Sparse(Record):
    """A `Matrix` of compressed columns.

    A column that is more than half full stores every row. Only such a column can have a mean that
    dwarfs its spread, so only these are shifted, and the zeros of the others stay zeros.

    Columns of similar length share a bucket, where they are read as one padded array. A sum down a
    column is then a plain product, which rounds less than a scatter and is the same on each run.
    """

    values: jax.Array
    rows: jax.Array
    start: jax.Array  # (p + 1,) where each column begins in `values` and `rows`
    buckets: tuple[jax.Array, ...]  # column indices
    position: jax.Array  # of each column, when the buckets are laid end to end
    widths: tuple[int, ...] = static()  # the most entries of a column in each bucket
    n_rows: int = static()

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_rows, self.position.shape[-1]

    @property
    def dtype(self) -> np.dtype:
        return self.values.dtype

    @property
    def fetch_columns(self) -> int:
        return _FETCH_COLUMNS

    def typical_row(self, weights: jax.Array) -> jax.Array:
        shift, longest = jnp.zeros(self.shape[1], self.dtype), self.buckets[-1]
        if self.widths[-1] < self.n_rows:
            return shift
        first = self.start[longest]
        sample = lax.stop_gradient(self.values)[spread_rows(weights)[:, None] + first[None]]
        is_full = self.start[longest + 1] - first == self.n_rows
        return set_padded(shift, jnp.where(is_full, longest, -1), median_of_nine(sample))

    def take(self, columns: jax.Array) -> jax.Array:
        def dense(column: jax.Array) -> jax.Array:
            rows, values = self._entries(column, self.widths[-1])
            return jnp.zeros(self.n_rows, self.dtype).at[rows].add(values, mode="drop")

        return jax.vmap(dense)(columns).T

    def restrict(self, columns: jax.Array) -> Dense:
        return Dense(values=self.take(columns))

    def correlate(self, weights: jax.Array, vectors: jax.Array, scaling: Scaling) -> jax.Array:
        weighted = _with_empty_row(vectors * weights[:, None])

        def products(rows: jax.Array, values: jax.Array, shift: jax.Array) -> jax.Array:
            return in_chains((values - shift)[None], _look_up(weighted, rows), _LONGEST_CHAIN)[0]

        return self._map(products, weighted, scaling.shift).T

    def moments(
        self, weights: jax.Array, vectors: jax.Array, shift: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        weighted = _with_empty_row(jnp.column_stack([weights, vectors * weights[:, None]]))

        def sums(rows: jax.Array, values: jax.Array, shift: jax.Array) -> list[jax.Array]:
            own, shifted = _look_up(weighted, rows), values - shift
            products = in_chains(
                jnp.stack([shifted, *ranged_squares(shifted)]), own, _LONGEST_CHAIN
            )
            return [products[0], ranged_root(products[1, 0], products[2, 0])]

        products, size = self._map(sums, weighted, shift)
        return products[:, 1:].T, products[:, 0], size

    def gram(self, weights: jax.Array, scaling: Scaling) -> jax.Array:
        def gram_rows(first: jax.Array, size: int) -> jax.Array:
            return self._gram_rows(weights, scaling, first + jnp.arange(size, dtype=jnp.int32))

        gram = stack_over_tiles(gram_rows, self.shape[1], size=_GRAM_ROWS)
        return (gram + gram.T) / 2

    def blocks(self, weights: jax.Array, scaling: Scaling, index: jax.Array) -> jax.Array:
        def block(columns: jax.Array) -> jax.Array:
            Z = scaling.take(columns).apply(self.take(columns))
            return long_product(Z.T * weights[None], Z)

        def wide_block(columns: jax.Array) -> jax.Array:
            def block_rows(first: jax.Array, size: int) -> jax.Array:
                few = lax.dynamic_slice_in_dim(columns, first, size)
                return take_padded(self._gram_rows(weights, scaling, few), columns, axis=1)

            whole = stack_over_tiles(block_rows, len(columns), size=_GRAM_ROWS)
            return (whole + whole.T) / 2

        # A wide group, such as the levels of a category, is never made dense as a whole.
        size = self.n_rows * index.shape[1]
        if index.shape[1] > _WIDEST_DENSE_GROUP and size > block_sizes().tile_elements:
            return lax.map(wide_block, index)
        return map_in_batches(block, index, item_size=size)

    def _gram_rows(self, weights: jax.Array, scaling: Scaling, columns: jax.Array) -> jax.Array:
        Z = scaling.take(columns).apply(self.take(columns))
        return scaling.finish(self.correlate(weights, Z, scaling), weights @ Z)

    def map_columns(
        self, function: Returning[Result], mass: jax.Array, *per_column: PyTree, entry_size: int = 1
    ) -> Result:
        total, n_nonzero = mass.sum(axis=0), (mass != 0).sum(axis=0)
        padded = _with_empty_row(mass)

        def column(rows: jax.Array, values: jax.Array, *entries: PyTree) -> Result:
            own = _look_up(padded, rows)
            # Counting rows tells when the rest is exactly nothing, which a difference cannot.
            has_rest = (own != 0).sum(axis=0) < n_nonzero
            rest = jnp.where(has_rest, jnp.maximum(total - own.sum(axis=0), 0), 0)
            return function(jnp.pad(values, (0, 1)), jnp.vstack([own, rest[None]]), *entries)

        return self._map(column, mass, *per_column, entry_size=entry_size, spare=1)

    def _entries(self, column: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
        """Return a column's rows and values, continued by zeros in the row past the last."""
        first = self.start[jnp.maximum(column, 0)]
        stored = jnp.arange(width, dtype=jnp.int32) < self.start[column + 1] - first
        rows, values = (lax.dynamic_slice_in_dim(a, first, width) for a in (self.rows, self.values))
        return jnp.where(stored, rows, self.n_rows), jnp.where(stored, values, 0)

    def _map(
        self,
        function: Returning[Result],
        by_row: jax.Array,
        *per_column: PyTree,
        entry_size: int = 1,
        spare: int = 0,
    ) -> Result:
        """Stack ``function(rows, values, *entries)``, which looks up ``by_row``, of all columns."""

        def over_bucket(bucket: jax.Array, width: int) -> Result:
            def one(column: jax.Array) -> Result:
                entries = jax.tree.map(lambda leaf: jnp.asarray(leaf)[column], per_column)
                return function(*self._entries(column, width), *entries)

            return stack_over_tiles(
                lambda first, size: jax.vmap(one)(lax.dynamic_slice_in_dim(bucket, first, size)),
                len(bucket),
                size=columns_at_a_time(width + spare, by_row, entry_size),
            )

        parts = map(over_bucket, self.buckets, self.widths)
        return jax.tree.map(lambda *part: jnp.concatenate(part)[self.position], *parts)


def _with_empty_row(by_row: jax.Array) -> jax.Array:
    return jnp.pad(by_row, ((0, 1), (0, 0)))


def _look_up(by_row: jax.Array, rows: jax.Array) -> jax.Array:
    return by_row.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def from_scipy(X: SparseMatrix, dtype: DTypeLike | None = None) -> Sparse:
    """Lay out a SciPy sparse matrix, which is left as it is. Duplicate entries add up."""
    dtype = as_floats(np.zeros(0, X.dtype), "X", dtype).dtype
    columns = X.tocsc(copy=True)
    columns.sum_duplicates()
    columns.eliminate_zeros()
    n_rows = X.shape[0]
    values, rows, start = _fill_long_columns(columns)
    buckets, widths, position = _bucket(np.diff(start), n_rows)
    # A window read from the last column must stay inside; rounded sizes share programs.
    size = round_up(max(len(values), min(n_rows * X.shape[1], _FREE_PADDING)) + widths[-1])
    if size >= 2**31:
        raise ValueError(f"X has {len(values)} stored entries, but the limit is about 2 billion.")
    with np.errstate(over="ignore"):  # an overflow becomes infinity, which the kernels report
        values = np.pad(values.astype(dtype, copy=False), (0, size - len(values)))
    return Sparse(
        values=jax.device_put(values),
        rows=_indices(np.pad(rows, (0, size - len(rows)))),
        start=_indices(start),
        buckets=tuple(map(_indices, buckets)),
        position=_indices(position),
        widths=widths,
        n_rows=n_rows,
    )


def _indices(values: np.ndarray) -> jax.Array:
    return jax.device_put(values.astype(np.int32, copy=False))


def _fill_long_columns(columns: SparseMatrix) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return CSC arrays in which the columns that are over half full store their zeros too."""
    n_rows, counts = columns.shape[0], np.diff(columns.indptr)
    is_long = 2 * counts.astype(np.int64) > n_rows
    if not is_long.any():
        return columns.data, columns.indices, columns.indptr
    lengths = np.where(is_long, n_rows, counts)
    start = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    filled = np.repeat(is_long, lengths)
    kept = np.repeat(~is_long, counts)
    values, rows = np.empty(start[-1], columns.dtype), np.empty(start[-1], np.int32)
    values[~filled], rows[~filled] = columns.data[kept], columns.indices[kept]
    values[filled] = columns[:, is_long].toarray(order="F").ravel(order="F")
    rows[filled] = np.tile(np.arange(n_rows, dtype=np.int32), is_long.sum())
    return values, rows, start


def _bucket(counts: np.ndarray, n_rows: int) -> tuple[list, tuple[int, ...], np.ndarray]:
    """Sort columns into a few buckets: return those, their widths, and each column's position."""
    if n_rows * len(counts) <= _FREE_PADDING:
        return [np.arange(len(counts))], (n_rows,), np.arange(len(counts))
    buckets = by_length(counts, allowance=max(int(counts.sum()) // 4, _FREE_PADDING))
    widths = [min(round_up(max(int(counts[own].max()), 1)), n_rows) for own in buckets]
    position = np.empty(len(counts), np.int64)
    # Repeating a bucket's last column up to a round length lets similar data share programs.
    offset = 0
    for number, bucket in enumerate(buckets):
        position[bucket] = offset + np.arange(len(bucket))
        buckets[number] = np.pad(bucket, (0, round_up(len(bucket)) - len(bucket)), "edge")
        offset += len(buckets[number])
    return buckets, tuple(widths), position
