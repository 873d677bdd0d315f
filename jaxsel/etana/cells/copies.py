"""Which rows are copies of each other, and folds that keep those together.

A row that is judged by its own copy, or by the rest of its own whole weight, is always right. And
five copies disclose as much as one. But a table of a few discrete columns has equal rows by
chance, and they are all that it can learn from. So equal rows count as one only where independent
columns would not have given another, and they are no large part of their class.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.batching import in_blocks
from jaxsel._core.numerics import coarsen, hash_integers, safe_divide, take_padded
from jaxsel._core.pytree import Record
from jaxsel._data.matrix import Matrix
from jaxsel._models.etana.belief import bin_of, normalise
from jaxsel._models.etana.plan import Plan
from jaxsel.etana.candidates import ColumnTables
from jaxsel.etana.devices import everywhere, map_rows
from jaxsel.etana.folds import Deal
from jaxsel.etana.rows import LabelledRows

_LARGE_PART = 0.2
_COLUMNS_AT_A_TIME = 8


class Copies(Record):
    """How n rows belong together."""

    own: jax.Array  # the weight that is the same observation as each row, itself included
    deal: Deal


def find_copies(rows: LabelledRows, tables: ColumnTables, candidates: Plan) -> Copies:
    """Compare the rows in the candidates' columns.

    The deal follows a hash of the rows' bins, with the columns ranked by their evidence. So neither
    the order of the rows or columns nor their units have any part in it.
    """
    columns, edges = candidates.columns, candidates.model.edges
    counts, rows = take_padded(tables.counts, columns), rows.shared()
    shares = normalise(counts.sum(axis=2))
    counted = (columns >= 0) & (jnp.sum(shares > 0, axis=1) > 1)
    evidence = jnp.where(counted, coarsen(tables.evidence[columns].astype(jnp.float32)), -jnp.inf)
    rank = jnp.sum(evidence[None] > evidence[:, None], axis=1, dtype=jnp.int32)
    by_column = jnp.where(counted, columns, -1), edges, jnp.log(shares.clip(min=1e-30)), rank
    *keys, log_chance = everywhere(rows.matrix, *map_rows(_hashes, rows.matrix, by_column))

    labels = jnp.where(rows.weights > 0, rows.labels, len(rows.class_factors))
    *keys, order = lax.sort((labels, *keys, jnp.arange(len(labels), dtype=jnp.int32)), num_keys=4)
    is_first = jnp.stack([key != jnp.roll(key, 1) for key in keys]).any(axis=0).at[0].set(True)
    pattern, weights = jnp.cumsum(is_first, dtype=jnp.int32) - 1, rows.weights[order]
    together = jax.ops.segment_sum(weights, pattern, len(order))[pattern]
    is_one = (jnp.log(rows.counts.sum()) + log_chance[order] < 0) & (weights > 0)
    is_one &= together < _LARGE_PART * rows.class_totals[rows.labels[order]] * 0.999

    sizes = jnp.where(is_one, 1, rows.counts[order])
    ends = jnp.cumsum(jnp.where(is_one & ~is_first, 0, sizes))
    own = jnp.where(is_one, together, safe_divide(weights, sizes))
    own, ends, sizes = (jnp.zeros_like(part).at[order].set(part) for part in (own, ends, sizes))
    return Copies(own=own, deal=Deal(ends=ends, sizes=sizes))


def _hashes(matrix: Matrix, by_column: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """Return a hash of each row's bins, two of its bits, and the log-chance of those bins."""

    def add(totals: tuple, block: list[jax.Array]) -> tuple[tuple, None]:
        columns, edges, log_shares, rank = block
        values = matrix.take(columns - 1).T.astype(edges.dtype)
        bins = bin_of(values, edges[:, None])
        values = jnp.where(jnp.isnan(values), jnp.inf, jnp.where(values == 0, 0, values))
        words = lax.bitcast_convert_type(values, jnp.uint32).reshape(*values.shape, -1)
        salt = hash_integers(columns)[:, None]
        bits = hash_integers(hash_integers(words[..., 0] ^ salt) + words[..., -1])
        terms = (
            hash_integers(bins.astype(jnp.uint32) ^ hash_integers(rank)[:, None]),
            bits,
            hash_integers(bits ^ salt),
            jnp.take_along_axis(log_shares, bins, axis=1),
        )
        return tuple(
            total + jnp.where((columns > 0)[:, None], term, 0).sum(axis=0, dtype=total.dtype)
            for total, term in zip(totals, terms, strict=True)
        ), None

    columns, *others = by_column
    blocks = [in_blocks(part, _COLUMNS_AT_A_TIME) for part in (columns + 1, *others)]
    zeros = jnp.zeros_like(matrix.take(columns[:1])[:, 0], others[1].dtype)
    return lax.scan(add, (*[zeros.astype(jnp.uint32)] * 3, zeros), blocks)[0]
