"""Training rows as numbers, and the options by which they were read."""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxsel._core.arrays import is_sparse
from jaxsel._core.sizes import SizeClass, size_class
from jaxsel._core.types import DTypeLike
from jaxsel.tables.containers import is_resident
from jaxsel.tables.table import Table
from jaxsel.tables.types import ClassWeight, Codes, Columns, Grouping, Resident, Signs

_SAMPLED_ROWS = 2048


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptions:
    """How an estimator wants its table read."""

    groups: Grouping | None = None
    always: Columns = None
    exclude: Columns = None
    missing: str = "error"
    dtype: DTypeLike | None = None
    class_weight: ClassWeight = None
    coded: bool = False  # see `Table`
    curved: bool = False  # whether numeric columns enter through a spline basis
    outliers: str = "auto"
    fits_lines: bool = True  # False if the kernel bends, so that a real tail cannot mislead it
    fits_indicators: bool = False  # whether classes are fitted by least squares, not by log-odds
    weighting: str = "auto"
    needs_size: bool = False  # whether the fit depends on the number of observations
    takes_rates: bool = False  # whether fractional targets are rates, weighted by their exposures
    signs: Signs | None = None
    # What a regression's loss makes of its targets: see `jaxsel.losses.Family`.
    link: str = "identity"
    of_residuals: bool = False
    is_robust: bool = False
    is_survival: bool = False

    @property
    def takes_gaps(self) -> bool:
        """Whether X may hold NaN."""
        return self.coded or self.missing != "error"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Data:
    """Training rows as numbers. A classifier's y holds class numbers."""

    table: Table
    stored: Codes | Resident  # the codes, wherever they are; the rest is on the host
    y: np.ndarray | None
    weights: np.ndarray
    # The relative factor in each weight, if they are not all counts: see `jaxsel._data.weighting`.
    factors: np.ndarray | None = None
    # The weights before class weights were multiplied in, if any were.
    sample_weights: np.ndarray | None = None
    # In the shape of the linear predictor. For a loss of residuals it is taken off y instead.
    offset: np.ndarray | None = None
    has_offset: bool = False
    options: TableOptions = TableOptions()  # by which the rows were read
    is_chunk: bool = False

    @property
    def sample_size(self) -> float:
        """Kish's effective number of observations, which for counts is their sum."""
        total = float(self.weights.sum(dtype=float))
        if self.factors is None:
            return total
        return total / float(self.weights / total @ self.factors.astype(float))

    @property
    def counts(self) -> np.ndarray:
        """The number of observations that each row stands for."""
        factors = 1 if self.factors is None else np.where(self.weights > 0, self.factors, 1)
        return self.weights.astype(float) / factors

    @property
    def strata(self) -> np.ndarray:
        """What a split of the rows should share out evenly: classes, events, or all zeros."""
        if self.y is None or not (self.table.n_classes or self.table.is_survival):
            return np.zeros(len(self.weights), int)
        return self.y if self.table.n_classes else self.y[:, 0].astype(int)

    @functools.cached_property
    def codes(self) -> Codes:
        """The codes on the host, for work that can be done only there: this may copy all of X."""
        return self.stored.on_host() if is_resident(self.stored) else self.stored

    @property
    def is_sparse(self) -> bool:
        """Whether X was given as a sparse matrix."""
        return is_sparse(self.stored)

    @property
    def is_dense(self) -> bool:
        """Whether the kernel's X is dense."""
        table = self.table
        return not self.is_sparse and (table.coded or table.encoding.is_dense(len(self.weights)))

    @property
    def sizes(self) -> SizeClass | None:
        """The shape to pad the kernel's X to. Sparse data and chunks keep their columns."""
        shape = len(self.weights), len(self.table.source)
        return size_class(*shape) if self.is_dense and not self.is_chunk else None

    def take(self, rows: np.ndarray) -> "Data":
        """Return some of the rows, under the same table."""
        y, factors, given, offset = (
            None if own is None else own[rows]
            for own in (self.y, self.factors, self.sample_weights, self.offset)
        )
        return dataclasses.replace(
            self,
            stored=self.stored[rows],
            y=y,
            weights=self.weights[rows],
            factors=factors,
            sample_weights=given,
            offset=offset,
        )

    def sample(self, earlier: "Data | None" = None) -> "Data":
        """Return a bounded copy of the rows with weight, after an earlier chunk's sample."""
        room = _SAMPLED_ROWS - (0 if earlier is None else len(earlier.weights))
        if earlier is not None and not room:
            return earlier
        rows = np.flatnonzero(self.weights)
        new = self.take(rows[np.linspace(0, len(rows) - 1, min(room, len(rows))).astype(int)])
        if earlier is None:
            return Data(table=self.table, stored=new.stored, y=new.y, weights=new.weights)
        import scipy.sparse

        parts = [earlier.codes, new.codes]
        if any(map(is_sparse, parts)):
            codes = scipy.sparse.vstack([*map(scipy.sparse.csr_array, parts)])
        else:
            codes = np.vstack(parts)
        y = None if new.y is None or earlier.y is None else np.concatenate([earlier.y, new.y])
        weights = np.concatenate([earlier.weights, new.weights])
        return Data(table=self.table, stored=codes, y=y, weights=weights)

    def widened(self) -> "Data":
        """Return the same rows, to be fitted in float64."""
        encoding = dataclasses.replace(self.table.encoding, dtype=np.dtype(np.float64))
        return dataclasses.replace(
            self.with_table(encoding=encoding),
            stored=self.stored.astype(np.float64),
            weights=self.weights.astype(np.float64),
            factors=None if self.factors is None else self.factors.astype(np.float64),
        )

    def with_table(self, **changes: Any) -> "Data":
        """Return the same rows, with some fields of their table replaced."""
        return dataclasses.replace(self, table=dataclasses.replace(self.table, **changes))
