"""What becomes of wild values, in training and at prediction alike. `wild` chooses it."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from jaxsel._core.arrays import namespace
from jaxsel._core.types import Array, Held
from jaxsel.tables.containers import is_resident, take_columns
from jaxsel.tables.types import Codes, Resident

_BLOCK_CELLS = 2**18


def in_blocks(columns: np.ndarray, n_rows: int) -> Iterator[np.ndarray]:
    """Cut a list of columns into parts that are small even as dense arrays."""
    size = max(_BLOCK_CELLS // n_rows, 1)
    return (columns[first : first + size] for first in range(0, len(columns), size))


def within(values: Held, bounds: Array, gap: Array | float = np.nan) -> Held:
    """Apply (4, k) bounds to (m, k) values. Infinity stays, so that it can be refused."""
    xp, (low, floor, ceiling, high) = namespace(values), bounds[:, None]
    is_outside = (values < xp.maximum(low, floor)) | (values > xp.minimum(ceiling, high))
    if xp is np and not is_outside.any():
        return values
    treated = xp.where((values < low) | (values > high), gap, values.clip(floor, ceiling))
    return xp.where(xp.isinf(values), values, treated).astype(values.dtype)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The values that each of p input columns is believed to take."""

    # (4, p): low, floor, ceiling and high. A value outside low and high is a gap. Any other is
    # clipped to the floor and the ceiling, which most columns have at infinity.
    bounds: np.ndarray
    centre: np.ndarray  # (p,): stands in for a wild value where the model takes no gaps
    counts: np.ndarray  # (2, p): the training cells that became gaps, and those that were clipped

    @property
    def treated(self) -> np.ndarray:
        """The columns that held wild values in training."""
        return np.flatnonzero(self.counts.any(axis=0))

    def keeping_order(self, columns: np.ndarray) -> "Limits":
        """Clip a mask of columns at their fences, but those that held codes in training.

        Read as a gap, the highest value would get a middling effect.
        """
        (low, floor, ceiling, high), far = self.bounds, np.full_like(self.bounds[0], np.inf)
        clipped = np.array([-far, np.maximum(low, floor), np.minimum(ceiling, high), far])
        is_clipped = columns & (self.counts[0] == 0)
        return dataclasses.replace(self, bounds=np.where(is_clipped[None], clipped, self.bounds))

    def of_columns(self, columns: np.ndarray, *, as_nan: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the arguments of `within` for some columns."""
        centre = self.centre[None, columns]
        return self.bounds[:, columns], np.full_like(centre, np.nan) if as_nan else centre

    def apply(self, values: np.ndarray, columns: np.ndarray, *, as_nan: bool) -> np.ndarray:
        """Treat the dense values of some columns."""
        return within(values, *self.of_columns(columns, as_nan=as_nan))

    def apply_to_table(
        self, codes: Codes | Resident, columns: np.ndarray, *, as_nan: bool
    ) -> Codes | Resident:
        """Treat some columns of a whole table; without any, copy nothing."""
        if not len(columns):
            return codes
        if is_resident(codes):
            new = self.apply(codes.columns_on_host(columns), columns, as_nan=as_nan)
            return codes.with_columns(columns, new)
        parts = (
            (own, self.apply(take_columns(codes, own), own, as_nan=as_nan))
            for own in in_blocks(columns, codes.shape[0])
        )
        if isinstance(codes, np.ndarray):
            copy = codes.copy()
            for own, values in parts:
                copy[:, own] = values
            return copy
        import scipy.sparse

        others = np.setdiff1d(np.arange(codes.shape[1]), columns)
        blocks = [codes[:, others], *(values for _, values in parts)]
        joined = scipy.sparse.hstack([*map(scipy.sparse.csc_array, blocks)], format="csc")
        return joined[:, np.argsort(np.concatenate([others, columns]))].tocsr()
