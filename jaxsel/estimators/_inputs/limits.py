"""What becomes of wild values, in training and at prediction alike. `wild` chooses it."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import scipy.sparse

from jaxsel.estimators._inputs.containers import take_columns
from jaxsel.estimators._inputs.resident import Resident
from jaxsel.estimators._inputs.types import Codes

_BLOCK_CELLS = 2**18


def in_blocks(columns: np.ndarray, n_rows: int) -> Iterator[np.ndarray]:
    """Cut a list of columns into parts that are small even as dense arrays."""
    size = max(_BLOCK_CELLS // n_rows, 1)
    return (columns[first : first + size] for first in range(0, len(columns), size))


def within(values: np.ndarray, bounds: np.ndarray, gap: np.ndarray | float = np.nan) -> np.ndarray:
    """Apply (4, k) bounds to (m, k) values. Infinity stays, so that it can be refused."""
    low, floor, ceiling, high = bounds
    is_outside = (values < np.maximum(low, floor)) | (values > np.minimum(ceiling, high))
    if not is_outside.any():
        return values
    treated = np.where((values < low) | (values > high), gap, values.clip(floor, ceiling))
    return np.where(np.isinf(values), values, treated).astype(values.dtype, copy=False)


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

    def apply(self, values: np.ndarray, columns: np.ndarray, *, as_nan: bool) -> np.ndarray:
        """Treat the dense values of some columns."""
        return within(values, self.bounds[:, columns], np.nan if as_nan else self.centre[columns])

    def apply_to_table(
        self, codes: Codes | Resident, columns: np.ndarray, *, as_nan: bool
    ) -> Codes | Resident:
        """Treat some columns of a whole table; without any, copy nothing."""
        if not len(columns):
            return codes
        if isinstance(codes, Resident):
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
        others = np.setdiff1d(np.arange(codes.shape[1]), columns)
        blocks = [codes[:, others], *(values for _, values in parts)]
        joined = scipy.sparse.hstack([*map(scipy.sparse.csc_array, blocks)], format="csc")
        return joined[:, np.argsort(np.concatenate([others, columns]))].tocsr()
