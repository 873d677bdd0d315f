"""Cutting each class's rows into cells, none of which stands for fewer than five rows.

Cells never overlap. Were one cell part of another, their difference could disclose a single row.
"""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.branching import repeat_while
from jaxsel._core.numerics import safe_divide
from jaxsel._core.pytree import Record
from jaxsel._models.loops import fold_where
from jaxsel.etana.bins import cut_gain
from jaxsel.etana.rows import FEWEST_ROWS, is_enough

_LEVELS = 12
_LEAVES, _LEAST_GAIN = 64, 4.0  # of the decision tree, and in the log-likelihood for a cut of it
_TIE = 1e-3  # scores within this share of the best tie with it, whatever the rounding


class Points(Record):
    """The n rows that are to be cut, in the K columns that may be cut on."""

    slots: jax.Array  # (K, n)
    scores: jax.Array  # (K, S) the position of each slot; all 0 for a column that is padding
    labels: jax.Array
    weights: jax.Array
    own: jax.Array  # see `jaxsel.etana.cells.copies`

    @property
    def sizes(self) -> jax.Array:
        """The (n, 2) terms whose sums give the effective size of a set of rows."""
        return jnp.stack([self.weights, self.weights * self.own], axis=1)


class Partition(Record):
    """The cell of each row, numbered across the (N, C) cells of all classes."""

    cells: jax.Array
    in_use: jax.Array  # (N, C)
    least: jax.Array  # (N C,) weight that a cell must have, for its class's cells to suffice

    @classmethod
    def by_class(cls, points: Points, n_classes: int, most: int) -> Self:
        """Return one cell a class, with room for the most that a class may have."""
        width = max(min(most, len(points.labels) // FEWEST_ROWS), 1)
        totals = jax.ops.segment_sum(points.weights, points.labels, n_classes)
        in_use = jnp.zeros((n_classes, width), bool).at[:, 0].set(True)
        least = jnp.repeat(totals / most * (1 - _TIE), width)
        return cls(cells=points.labels * width, in_use=in_use, least=least)

    def mass(self, weights: jax.Array) -> jax.Array:
        """Return the (N, C) weight of each cell."""
        return jax.ops.segment_sum(weights, self.cells, self.in_use.size).reshape(self.in_use.shape)

    def admits(self, sizes: jax.Array) -> jax.Array:
        """Tell which parts of each cell could be cells, from (N C, parts, 2) `Points.sizes`."""
        weight = sizes[..., 0]
        return is_enough(safe_divide(weight**2, sizes[..., 1])) & (weight >= self.least[:, None])

    def split(self, points: Points, side: jax.Array) -> Self:
        """Give the rows of one side a new cell, wherever both sides are large enough."""
        halves = jax.ops.segment_sum(points.sizes, 2 * self.cells + side, 2 * self.in_use.size)
        splits = self.admits(halves.reshape(-1, 2, 2)).all(axis=1).reshape(self.in_use.shape)
        used, width = self.in_use.sum(axis=1, keepdims=True, dtype=jnp.int32), splits.shape[1]
        place = used + jnp.cumsum(splits, axis=1, dtype=jnp.int32) - 1
        new = place + width * jnp.arange(len(place), dtype=jnp.int32)[:, None]
        moves = side & (splits & (place < width)).ravel()[self.cells]
        return self.replace(
            cells=jnp.where(moves, new.ravel()[self.cells], self.cells),
            in_use=jnp.arange(width)[None] <= place[:, -1:],
        )


def along_class_borders(partition: Partition, points: Points) -> Partition:
    """Grow a decision tree by the entropy, and let each class's cells follow its cuts."""
    n_classes, n_slots = len(partition.in_use), points.scores.shape[1]
    weights = points.weights * safe_divide(*points.sizes.sum(axis=0))  # in effective rows
    rows, leaves = jnp.arange(len(weights)), jnp.arange(_LEAVES, dtype=jnp.int32)

    def grow(state: tuple) -> tuple:
        partition, leaf, n_leaves, level, _ = state

        def try_column(column: jax.Array, best: tuple) -> tuple:
            place = (leaf * n_slots + points.slots[column]) * n_classes + points.labels
            counts = jax.ops.segment_sum(weights, place, _LEAVES * n_slots * n_classes)
            below = jnp.cumsum(counts.reshape(_LEAVES, n_slots, n_classes), axis=1)
            gain = cut_gain(jnp.zeros_like(below), below, below[:, -1:])
            is_valid = is_enough(jnp.minimum(below.sum(axis=2), (below[:, -1:] - below).sum(2)))
            cut = _first_largest(gain := jnp.where(is_valid, gain, 0))
            found = gain[leaves, cut], jnp.full_like(cut, column), cut
            wins = found[0] > best[0] * (1 + _TIE)
            return tuple(jnp.where(wins, new, old) for new, old in zip(found, best, strict=True))

        least = jnp.full(_LEAVES, _LEAST_GAIN, weights.dtype), 0 * leaves, 0 * leaves
        gain, column, cut = fold_where(points.scores.any(axis=1), try_column, least)
        new = n_leaves + jnp.cumsum(gain > _LEAST_GAIN, dtype=jnp.int32) - 1
        splits = (gain > _LEAST_GAIN) & (new < _LEAVES)
        side = splits[leaf] & (points.slots[column[leaf], rows] > cut[leaf])
        leaf = jnp.where(side, new[leaf], leaf)
        return partition.split(points, side), leaf, new[-1] + 1, level + 1, splits.any()

    start = partition, jnp.zeros_like(points.labels), jnp.int32(1), jnp.int32(0), jnp.array(True)
    return repeat_while(lambda state: state[4] & (state[3] < _LEVELS), grow, start)[0]


def into_compact_cells(partition: Partition, points: Points) -> Partition:
    """Cut each cell across the column in which it is widest, as a k-d tree does, while any can be.

    A cut is the one that leaves the least variance in that column.
    """
    n_cells, (n_columns, n_slots) = partition.in_use.size, points.scores.shape
    z, rows = (
        jnp.take_along_axis(points.scores, points.slots, axis=1).T,
        jnp.arange(len(points.own)),
    )
    moments = jnp.hstack([points.sizes, *(points.weights[:, None] * z**k for k in (1, 2))])

    def cut_once(state: tuple) -> tuple:
        partition, is_tied, level, _ = state
        sums = jax.ops.segment_sum(moments, partition.cells, n_cells)
        mean, square = jnp.split(safe_divide(sums[:, 2:], sums[:, :1]), 2, axis=1)
        variance = jnp.where(is_tied | (square - mean**2 < _TIE), 0, square - mean**2)
        column = _first_largest(variance)

        slots = points.slots[column[partition.cells], rows]
        sizes = jax.ops.segment_sum(
            points.sizes, partition.cells * n_slots + slots, n_cells * n_slots
        ).reshape(n_cells, n_slots, 2)
        centred = points.scores[column] - jnp.take_along_axis(mean, column[:, None], axis=1)
        below, offset = jnp.cumsum(sizes, axis=1), jnp.cumsum(sizes[..., 0] * centred, axis=1)
        above = below[:, -1:] - below
        between = safe_divide(offset**2, below[..., 0] * above[..., 0])
        is_open = partition.admits(sums[:, None, :2] / 2)[:, 0] & variance.any(axis=1)
        is_valid = partition.admits(below) & partition.admits(above) & is_open[:, None]
        cut, has_cut = _first_largest(jnp.where(is_valid, between, 0)), is_valid.any(axis=1)

        side = has_cut[partition.cells] & (slots > cut[partition.cells])
        # Where too many rows share a slot, the next widest column gets its turn.
        is_tied |= (is_open & ~has_cut)[:, None] & (jnp.arange(n_columns)[None] == column[:, None])
        return partition.split(points, side), is_tied, level + 1, is_open.any()

    start = partition, jnp.zeros((n_cells, n_columns), bool), jnp.int32(0), jnp.array(True)
    return repeat_while(lambda state: state[3] & (state[2] < _LEVELS), cut_once, start)[0]


def _first_largest(scores: jax.Array) -> jax.Array:
    is_best = scores >= scores.max(axis=1, keepdims=True) * (1 - _TIE)
    return jnp.argmax(is_best, axis=1).astype(jnp.int32)
