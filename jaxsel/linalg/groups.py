"""Ragged, scattered groups of columns, laid out for batched work."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.numerics import take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.shapes import require_shape
from jaxsel._core.sizes import SizeClass

_FEW_GROUPS, _NARROW = 32, 64


class Groups(Record):
    """A partition of p columns into g groups, numbered in the order of their sorted labels.

    Groups whose widths round up to the same power of two share a bucket, and only they are padded
    to one width.

    Attributes
    ----------
    of_column : Array of shape (p,)
        The group of each column.
    buckets : tuple of Arrays of shape (groups in the bucket, width)
        Column indices, padded with -1.
    """

    of_column: jax.Array
    buckets: tuple[jax.Array, ...]
    members: jax.Array  # all columns, sorted by group
    start: jax.Array  # (g + 1,) where each group begins in `members`
    bucketed_position: jax.Array  # of each group, when the buckets are laid end to end
    are_columns: bool = static()  # group j is column j, so nothing needs gathering

    @property
    def count(self) -> int:
        """The number of groups."""
        return len(self.start) - 1

    @property
    def widest(self) -> int:
        """The number of columns in the widest group."""
        return self.buckets[-1].shape[1]

    def most_columns(self, n_groups: int) -> int:
        """Return a bound on the number of columns in any ``n_groups`` groups."""
        total = 0
        for bucket in reversed(self.buckets):
            taken = min(n_groups, len(bucket))
            total, n_groups = total + taken * bucket.shape[1], n_groups - taken
        return min(total, len(self.of_column))

    def split(self, values: jax.Array) -> list[jax.Array]:
        """Turn values of shape (p, ...) into one (groups, width, ...) array a bucket."""
        if self.are_columns:
            return [values[:, None]]
        return [take_padded(values, bucket) for bucket in self.buckets]

    def merge(self, values: Sequence[jax.Array]) -> jax.Array:
        """Turn one (groups, ...) array a bucket into values of shape (g, ...)."""
        if len(values) == 1:
            return values[0]
        return jnp.concatenate(list(values))[self.bucketed_position]

    def sum(self, values: jax.Array) -> jax.Array:
        """Sum (p,) values within each group."""
        return self.merge([part.sum(axis=1) for part in self.split(values)])

    def max(self, values: jax.Array) -> jax.Array:
        """Return the largest of each group's non-negative values, or whether any is true."""
        return self.merge([part.max(axis=1) for part in self.split(values)])

    def spread(self, values: jax.Array) -> jax.Array:
        """Give each column the value of its group."""
        return values if self.are_columns else values[self.of_column]

    def best_within(self, scores: jax.Array, size: int) -> jax.Array:
        """List the groups of highest positive score that fit in ``size`` columns; then -1."""
        widths = jnp.diff(self.start)
        scores = jnp.where(widths <= size, scores, 0).astype(jnp.float32)
        top, listed = jax.lax.top_k(scores, min(size, self.count))
        return jnp.where((top > 0) & (jnp.cumsum(widths[listed]) <= size), listed, -1)

    def columns_in(self, chosen: jax.Array, size: int) -> jax.Array:
        """Return the columns of several groups end to end; -1 is padding on both sides."""
        if self.are_columns:
            return jnp.pad(chosen, (0, size), constant_values=-1)[:size]
        widths = take_padded(jnp.diff(self.start), chosen)
        ends, position = jnp.cumsum(widths), jnp.arange(size, dtype=jnp.int32)
        slot = jnp.sum(ends[None] <= position[:, None], axis=1, dtype=jnp.int32)
        first = take_padded(self.start, chosen) - (ends - widths)
        return jnp.where(
            position < widths.sum(), self.members[jnp.append(first, 0)[slot] + position], -1
        )


def group_layout(groups: object, n_columns: int) -> Groups:
    """Lay out groups of columns.

    Parameters
    ----------
    groups : static sequence of ``n_columns`` sortable labels, or None for a group a column
    n_columns : int

    Returns
    -------
    Groups
    """
    if isinstance(groups, Groups):
        return groups
    if is_traced(groups):
        raise TypeError("groups is static: pass a NumPy array, or a tuple as a static argument.")
    labels = np.arange(n_columns) if groups is None else np.asarray(groups)
    require_shape("groups", labels, (n_columns,), f"a label for each of the {n_columns} columns")
    for column in np.flatnonzero(labels != labels)[:1]:
        raise ValueError(f"groups[{column}] is NaN; every column needs a label.")
    return lay_out(np.unique(labels, return_inverse=True)[1])


def lay_out(of_column: np.ndarray, sizes: SizeClass | None = None) -> Groups:
    """Lay out numbered groups. Given a size class, their shapes depend on little else.

    Empty groups then follow the real ones. The added columns are in no bucket: exclude them.
    """
    widths, p = np.bincount(of_column), len(of_column)
    members = np.argsort(of_column, kind="stable")
    # A few narrow groups share one bucket, so that their widths call for no other program.
    are_few = sizes is not None and len(widths) <= _FEW_GROUPS and widths.max() <= _NARROW
    bucket_of = np.zeros_like(widths) if are_few else np.ceil(np.log2(widths)).astype(int)
    bucket_of = np.unique(bucket_of, return_inverse=True)[1]
    counts = np.bincount(bucket_of)
    breadths = [int(widths[bucket_of == number].max()) for number in range(len(counts))]
    if sizes is not None:
        spare = [sizes.length(count) - count for count in counts]
        bucket_of = np.concatenate([bucket_of, np.repeat(np.arange(len(counts)), spare)])
        widths = np.pad(widths, (0, sum(spare)))
        breadths = [sizes.length(own, small=8 if own <= 8 else sizes.columns) for own in breadths]
        members = np.concatenate([members, np.arange(p, sizes.columns)])
        of_column = np.pad(of_column, (0, sizes.columns - p), constant_values=len(widths) - 1)

    start, buckets = np.concatenate([[0], np.cumsum(widths)]), []
    for number, breadth in enumerate(breadths):
        inside, place = bucket_of == number, np.arange(breadth)
        columns = members.take(start[:-1][inside, None] + place, mode="clip")
        buckets.append(np.where(place < widths[inside, None], columns, -1))

    def on_device(index: np.ndarray) -> jax.Array:
        return jax.device_put(index.astype(np.int32))

    return Groups(
        of_column=on_device(of_column),
        buckets=tuple(map(on_device, buckets)),
        members=on_device(members),
        start=on_device(start),
        bucketed_position=on_device(np.argsort(np.argsort(bucket_of, kind="stable"))),
        are_columns=sizes is None and np.array_equal(of_column, np.arange(p)),
    )
