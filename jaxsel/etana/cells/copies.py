"""Which rows are copies of each other, and folds that keep those together.

A row that is judged by its own copy, or by the rest of its own whole weight, is always right. And
five copies disclose as much as one. But a table of a few discrete columns has equal rows by
chance, and they are all that it can learn from. So equal rows count as one only where independent
columns would not have given another. In discrete columns, which may be far from independent, they
must also be no large part of their class.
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
from jaxsel.etana.problem import Problem
from jaxsel.etana.rows import LabelledRows, is_enough

_LARGE_PART = 0.2
_FINE = 12  # bins in use, from which a numeric column is a measurement
_COLUMNS_AT_A_TIME = 8


class Copies(Record):
    """How n rows belong together."""

    own: jax.Array  # the weight, after `once_each`, that is one observation with each row
    deal: Deal
    units: jax.Array  # (N,) the weight that an observation of each class had, on average

    def once_each(self, rows: LabelledRows) -> LabelledRows:
        """Scale each class's weights to about its effective size, as relative weights are.

        Which classes are learnt is settled too, so that folds count those that the whole fit does.
        """
        scales = _power_of_two(self.units)
        factors = rows.class_factors * scales
        return rows.replace(
            weights=rows.weights / scales[rows.labels],
            class_factors=factors / _power_of_two(factors.max()),
            is_learnt=is_enough(rows.class_totals / self.units),
        )


def _power_of_two(values: jax.Array) -> jax.Array:
    """Round to a factor that scales exactly, so that rounding breaks no tie between quantiles."""
    return lax.reduce_precision(values, jnp.finfo(values.dtype).nexp, 0)


def find_copies(
    problem: Problem, rows: LabelledRows, tables: ColumnTables, candidates: Plan
) -> Copies:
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
    is_fine = jnp.sum(shares > 0, axis=1) >= _FINE
    if problem.levels is not None:
        is_fine &= problem.levels[columns] == 0
    by_column = (
        jnp.where(counted, columns, -1),
        edges,
        jnp.log(shares.clip(min=1e-30)),
        rank,
        is_fine,
    )
    *keys, n_measured, log_chance = everywhere(
        rows.matrix, *map_rows(_hashes, rows.matrix, by_column)
    )

    labels = jnp.where(rows.weights > 0, rows.labels, len(rows.class_factors))
    *keys, order = lax.sort((labels, *keys, jnp.arange(len(labels), dtype=jnp.int32)), num_keys=4)
    is_first = jnp.stack([key != jnp.roll(key, 1) for key in keys]).any(axis=0).at[0].set(True)
    pattern, weights = jnp.cumsum(is_first, dtype=jnp.int32) - 1, rows.weights[order]
    together = jax.ops.segment_sum(weights, pattern, len(order))[pattern]
    is_one = (jnp.log(rows.counts.sum()) + log_chance[order] < 0) & (weights > 0)
    is_small = together < _LARGE_PART * rows.class_totals[rows.labels[order]] * 0.999
    is_one &= is_small | (n_measured[order] > 0)

    sizes = jnp.where(is_one, 1, rows.counts[order])
    ends = jnp.cumsum(jnp.where(is_one & ~is_first, 0, sizes))
    own = jnp.where(is_one, together, safe_divide(weights, sizes))
    own, ends, sizes = (jnp.zeros_like(part).at[order].set(part) for part in (own, ends, sizes))
    squares = (
        jax.ops.segment_sum(rows.weights * part, rows.labels, problem.n_classes)
        for part in (own, safe_divide(rows.weights, rows.counts))
    )
    units = jnp.maximum(coarsen(safe_divide(*squares)), 1)
    return Copies(
        own=own / _power_of_two(units)[rows.labels], deal=Deal(ends=ends, sizes=sizes), units=units
    )


def _hashes(matrix: Matrix, by_column: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """Return a hash of each row's bins, two of its bits, its measurements, and their log-chance."""

    def add(totals: tuple, block: list[jax.Array]) -> tuple[tuple, None]:
        columns, edges, log_shares, rank, is_fine = block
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
            is_fine[:, None] & jnp.isfinite(values) & (values != 0),
            jnp.take_along_axis(log_shares, bins, axis=1),
        )
        return tuple(
            total + jnp.where((columns > 0)[:, None], term, 0).sum(axis=0, dtype=total.dtype)
            for total, term in zip(totals, terms, strict=True)
        ), None

    columns, *others = by_column
    blocks = [in_blocks(part, _COLUMNS_AT_A_TIME) for part in (columns + 1, *others)]
    zeros = jnp.zeros_like(matrix.take(columns[:1])[:, 0], others[1].dtype)
    return lax.scan(add, (*[zeros.astype(jnp.uint32)] * 4, zeros), blocks)[0]
