"""Rounding sizes up, so that nearby shapes share one compiled program."""

import dataclasses
from typing import Self

import numpy as np

from jaxsel._core.pytree import Record, static
from jaxsel._core.types import Array

_SMALL_ROWS, _SMALL_COLUMNS = 1024, 32
_MEDIUM_CELLS = 2**18


def power_of_two(size: int, least: int = 1) -> int:
    """Return the first power of two that reaches the size."""
    return max(least, 1 << max(int(size) - 1, 0).bit_length())


def round_up(size: int, sizes_per_doubling: int = 4) -> int:
    """Return the next of a few evenly spaced sizes between two powers of two."""
    step = max(power_of_two(size) // (2 * sizes_per_doubling), 1)
    return -(-int(size) // step) * step


def padded_rows(n_rows: int) -> int:
    """Return the number of rows to compile for: past 256, at most an eighth more."""
    return power_of_two(n_rows, least=64) if n_rows <= 256 else round_up(n_rows, 8)


def by_length(lengths: np.ndarray, allowance: int) -> list[np.ndarray]:
    """Sort items into a few buckets, the shortest first, each to be padded to its longest.

    Each bucket is compiled apart, so it reaches down as far as an allowance of padding goes, and
    at least to half its width. So there are at most log2(longest) + 2 of them.
    """
    order = np.argsort(lengths, kind="stable")
    ordered, end = np.asarray(lengths, np.int64)[order], len(order)
    buckets: list[np.ndarray] = []
    while end:
        padding = np.cumsum(round_up(max(int(ordered[end - 1]), 1)) - ordered[:end][::-1])
        first = end - int(np.searchsorted(padding, allowance, side="right"))
        first = min(first, int(np.searchsorted(ordered, ordered[end - 1] // 2)))
        buckets.insert(0, np.sort(order[first:end]))
        end = first
    return buckets


def resize(values: Array, length: int, *, axis: int = 0, fill: float = 0) -> np.ndarray:
    """Cut one axis to a length, or fill it up to that, on the host."""
    kept = np.asarray(values)[(slice(None),) * axis + (slice(length),)]
    widths = [(0, length - size if i == axis else 0) for i, size in enumerate(kept.shape)]
    return np.pad(kept, widths, constant_values=fill)


class Bounded(Record):
    """An argument that is data, with a static bound that sets the shapes in its place.

    For a limit such as ``max_steps``, the bound is the length of the buffers. For a mask, it is
    the most entries that can be true. Whoever makes one has checked the value.
    """

    value: Array
    bound: int = static()

    @classmethod
    def exactly(cls, count: int) -> Self:
        """Return a limit that is its own bound."""
        return cls(value=np.array(count, np.int32), bound=int(count))


@dataclasses.dataclass(frozen=True, kw_only=True)
class SizeClass:
    """The shape that a problem is padded to. The smaller it is, the more padding it can afford."""

    rows: int
    columns: int
    sizes_per_doubling: int  # of its other lengths
    is_small: bool = False

    def length(self, count: int, small: int = _SMALL_COLUMNS) -> int:
        """Round up a number of steps, groups or levels; in the small class, to ``small``."""
        return max(round_up(count, self.sizes_per_doubling), small if self.is_small else 0)


def size_class(n_rows: int, n_columns: int) -> SizeClass:
    """Return the shape to pad a table to. The larger the table, the finer the classes.

    All tables of up to 1024 rows and 32 columns share one. Up to 2^18 cells, each axis has two
    sizes for each doubling. A larger table gains at most 3% more columns, and the rows of
    `padded_rows`.
    """
    if n_rows <= _SMALL_ROWS and n_columns <= _SMALL_COLUMNS:
        return SizeClass(
            rows=_SMALL_ROWS, columns=_SMALL_COLUMNS, sizes_per_doubling=1, is_small=True
        )
    if n_rows * n_columns <= _MEDIUM_CELLS:
        rows, columns = max(round_up(n_rows, 2), 64), max(round_up(n_columns, 2), 16)
        return SizeClass(rows=rows, columns=columns, sizes_per_doubling=2)
    return SizeClass(
        rows=padded_rows(n_rows), columns=round_up(n_columns, 32), sizes_per_doubling=16
    )
