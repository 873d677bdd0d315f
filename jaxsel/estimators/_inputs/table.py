"""One description of the user's table, learnt from the training rows and kept by the model."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import validate_data

from jaxsel._core.memory import to_device
from jaxsel._core.sizes import SizeClass, size_class
from jaxsel._core.types import Array, ArrayLike, DTypeLike, SparseMatrix
from jaxsel._models.prices import Prices
from jaxsel.estimators._inputs import targets
from jaxsel.estimators._inputs.containers import as_frame, take_columns
from jaxsel.estimators._inputs.curves import Curves
from jaxsel.estimators._inputs.encoding import Encoding
from jaxsel.estimators._inputs.features import (
    Features,
    KernelOptions,
    warn_if_also_a_label,
)
from jaxsel.estimators._inputs.levels import UNSEEN
from jaxsel.estimators._inputs.names import Keyed
from jaxsel.estimators._inputs.resident import Resident, can_stay
from jaxsel.estimators._inputs.setups import read_prices
from jaxsel.estimators._inputs.types import (
    ByLabel,
    ClassWeight,
    Codes,
    Columns,
    Grouping,
    Label,
    SetupCosts,
    Setups,
    TableLike,
)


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

    @property
    def takes_gaps(self) -> bool:
        """Whether X may hold NaN."""
        return self.coded or self.missing != "error"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """The columns, features and classes of the training data."""

    encoding: Encoding
    features: Features
    classes: np.ndarray | None = None
    # Whether the kernel takes categories as codes and gaps as NaN, where the others need numbers.
    coded: bool = False
    curves: Curves | None = None  # whose bases the kernel takes in place of numeric columns
    dropped_rows: tuple[int, ...] = ()  # of the training rows, for their wild targets

    @property
    def dtype(self) -> np.dtype:
        """The dtype in which the model computes."""
        return self.encoding.dtype

    @functools.cached_property
    def source(self) -> np.ndarray:
        """The input column behind each of the kernel's."""
        columns, source = np.arange(self.encoding.n_columns), self.encoding.source
        if self.curves is not None:
            return columns.repeat(np.bincount(source) + np.maximum(self.curves.widths - 1, 0))
        return columns if self.coded else source

    @functools.cached_property
    def in_curve(self) -> np.ndarray:
        """The mask of the kernel's columns that are the basis functions of a curve."""
        widths = np.zeros(self.encoding.n_columns) if self.curves is None else self.curves.widths
        place = np.arange(len(self.source)) - np.searchsorted(self.source, self.source)
        return place < widths[self.source]

    @property
    def n_classes(self) -> int:
        """The number of classes; 0 for a regression."""
        return 0 if self.classes is None else len(self.classes)

    @property
    def categories(self) -> np.ndarray | None:
        """A kernel's ``categories``, curves among them. Two levels count as one numeric column."""
        is_charged = self.encoding.n_levels > 2
        if self.curves is not None:
            is_charged |= self.curves.widths > 1
        return np.where(is_charged[self.source], self.source, -1) if is_charged.any() else None

    def column_names(self) -> np.ndarray:
        """Name the kernel's columns: ``colour=red`` for a level, ``age[0]`` in a curve's basis."""
        plain, place = self._places(np.arange(len(self.source)))
        names, curved = self.encoding.expanded_names()[plain], self.in_curve
        names[curved] += np.array([f"[{k}]" for k in place[curved]], object)
        return names

    def _places(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the encoding's column under some of the kernel's, and their places in a basis."""
        source = self.source[columns]
        place = columns - np.searchsorted(self.source, source)
        spare = 0 if self.curves is None else np.maximum(self.curves.widths[source] - 1, 0)
        level = np.maximum(place - spare, 0)
        return np.searchsorted(self.encoding.source, source) + level, place

    def kernel_options(self) -> KernelOptions:
        """Return a kernel's ``groups``, ``always`` and ``exclude``."""
        return self.features.kernel_options(self.source)

    def costs(self, costs: ByLabel | None) -> np.ndarray:
        """Return one cost a group."""
        if isinstance(costs, Keyed) and not self.features.grouped:
            warn_if_also_a_label("costs", costs.keys(), self.encoding)
        return self.features.costs(costs, self.dtype)

    def prices(
        self, costs: ByLabel | None, setups: Setups | None, setup_costs: SetupCosts | None
    ) -> Prices:
        """Return the price list, in NumPy arrays."""
        return read_prices(self.features, self.costs(costs), setups, setup_costs)

    def completed(self, X: TableLike, needed: np.ndarray) -> TableLike:
        """Give a frame that holds only some of the columns the others, as gaps."""
        frame, names = as_frame(X), self.encoding.names or ()
        if frame is None or not set(frame.columns) < set(names):
            return X
        absent = [name for name in names if name not in frame.columns]
        if lacking := [name for name in np.array(names)[needed].tolist() if name in absent]:
            raise ValueError(f"X lacks {lacking}; the feature names paid for must all be there.")
        import narwhals.stable.v2 as nw

        gap = nw.lit(np.nan, nw.Float32 if self.dtype == np.float32 else nw.Float64)
        return frame.with_columns(gap.alias(name) for name in absent).select(names).to_native()

    def numbers_of(self, argument: str, listed: Iterable[Label]) -> np.ndarray:
        """Return the numbers of some groups, given their labels or names."""
        entries = list(listed)
        if not self.features.grouped:
            warn_if_also_a_label(argument, entries, self.encoding)
        return self.features.numbers_of(argument, entries)

    def read(self, estimator: BaseEstimator, X: TableLike) -> Codes:
        """Return the codes of new rows for a fitted estimator, not yet checked for gaps."""
        if as_frame(X) is not None:  # wrong names explain more than the errors that they cause
            validate_data(estimator, X, reset=False, skip_check_array=True)
            return self.encoding.read(X)
        codes = self.encoding.read(X)
        validate_data(estimator, codes, reset=False, skip_check_array=True)
        return codes

    def read_chunk(self, estimator: BaseEstimator, X: TableLike) -> Codes | Resident:
        """Return the codes of more training rows, on the device if they are there."""
        if self.encoding.levels or self.encoding.flagged or not can_stay(X):
            return self.read(estimator, X)
        validate_data(estimator, X, reset=False, skip_check_array=True)
        return Resident.of(X, self.dtype, self.encoding.ignored)

    def require_finite(self, codes: Codes | Resident, columns: ArrayLike | None = None) -> None:
        """Refuse infinity in some input columns, and gaps unless the model takes them."""
        self.encoding.require_finite(codes, columns)

    def matrix(self, codes: Codes) -> Codes:
        """Return the kernel's X for training rows."""
        if self.coded:
            codes = self.encoding.tamed(codes)
            return self.unseen_as_gaps(codes, self.source) if self.encoding.levels else codes
        plain = self.encoding.expand(codes)
        if self.curves is None:
            return plain
        edges = np.searchsorted(self.encoding.source, np.arange(self.encoding.n_columns + 1))
        parts = []
        for j, width in enumerate(self.curves.widths):
            if width:
                parts.append(self._basis(j, codes[:, j]))
            parts.append(plain[:, edges[j] + (width > 0) : edges[j + 1]])
        if isinstance(plain, np.ndarray):
            return np.hstack(parts)
        return scipy.sparse.hstack([*map(scipy.sparse.csr_array, parts)], format="csr")

    def take(self, codes: Codes | Resident, columns: np.ndarray) -> np.ndarray:
        """Return a few of the kernel's columns, dense and checked."""
        return self.expand_some(take_columns(codes, self.source[columns]), columns)

    def expand_some(self, codes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return a few of the kernel's columns, checked, given the codes of each one's source."""
        source = self.source[columns]
        self.require_finite(codes, source)
        if self.curves is None:
            return self.encoding.expand_some(codes, columns)
        plain, place = self._places(columns)
        values = self.encoding.expand_some(codes, plain).copy()
        curved = self.in_curve[columns]
        for column in np.unique(source[curved]):
            (own,) = np.nonzero(curved & (source == column))
            values[:, own] = self._basis(column, codes[:, own[0]])[:, place[own]]
        return values

    def _basis(self, column: int, codes: np.ndarray) -> np.ndarray:
        assert self.curves is not None
        values = self.encoding.tamed_some(codes[:, None], np.array([column]), as_nan=True)
        return self.curves.basis(column, values[:, 0])

    def unseen_as_gaps(self, codes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Turn what is unlike anything in training into NaN, in the codes of some columns.

        That is a new level, or a wild value.
        """
        codes = self.encoding.tamed_some(codes, columns)
        if not self.encoding.levels:
            return codes
        is_category = np.isin(columns, list(self.encoding.levels))
        return np.where(is_category[None] & (codes == UNSEEN), np.nan, codes)

    def outliers(self) -> dict[Label, dict[str, float]]:
        """Describe the treatment of each column that held wild values in training."""
        limits, names = self.encoding.limits, self.encoding.names
        if limits is None:
            return {}
        keys = "gaps", "clipped", "low", "floor", "ceiling", "high"
        return {
            j if names is None else names[j]: dict(
                zip(keys, limits.counts[:, j].tolist() + limits.bounds[:, j].tolist(), strict=True)
            )
            for j in limits.treated.tolist()
        }

    def support_of(self, columns: np.ndarray) -> np.ndarray:
        """Return the mask of input columns behind some of the kernel's; -1 is padding."""
        support = np.zeros(self.encoding.n_columns, bool)
        support[self.source[columns[columns >= 0]]] = True
        return support

    def respelt(self, y: ArrayLike) -> ArrayLike:
        """Return true labels in the spelling of the classes, to compare them with answers."""
        assert self.classes is not None
        return targets.respelt(self.classes, y)

    def label(self, numbers: Array) -> np.ndarray:
        """Turn class numbers into the user's labels."""
        assert self.classes is not None
        return self.classes[numbers]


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
    options: TableOptions = TableOptions()  # by which the rows were read
    is_chunk: bool = False

    @property
    def sample_size(self) -> float:
        """Kish's effective number of observations, which for counts is their sum."""
        total = float(self.weights.sum(dtype=float))
        if self.factors is None:
            return total
        return total / float(self.weights / total @ self.factors.astype(float))

    @functools.cached_property
    def codes(self) -> Codes:
        """The codes on the host, for work that can be done only there: this may copy all of X."""
        return self.stored.on_host() if isinstance(self.stored, Resident) else self.stored

    @property
    def is_sparse(self) -> bool:
        """Whether X was given as a sparse matrix."""
        return scipy.sparse.issparse(self.stored)

    def kernel_matrix(
        self, n_rows: int, n_columns: int | None, rows: np.ndarray | None = None
    ) -> jax.Array | SparseMatrix:
        """Return the kernel's X, or ``X[rows]``; if it is dense, padded and on the device."""
        table, stored = self.table, self.stored
        if isinstance(stored, Resident):
            fill, stored = (
                None if table.coded else table.encoding.fill,
                table.encoding.tamed(stored),
            )
            return (stored if rows is None else stored[rows]).padded(n_rows, n_columns, fill)
        X = table.matrix(stored) if rows is None else table.matrix(stored)[rows]
        if not isinstance(X, np.ndarray):
            return X
        return to_device(X, jax.dtypes.canonicalize_dtype(X.dtype), n_rows, n_columns)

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
        y, factors, given = (
            None if own is None else own[rows]
            for own in (self.y, self.factors, self.sample_weights)
        )
        return dataclasses.replace(
            self,
            stored=self.stored[rows],
            y=y,
            weights=self.weights[rows],
            factors=factors,
            sample_weights=given,
        )

    def with_table(self, **changes: Any) -> "Data":
        """Return the same rows, with some fields of their table replaced."""
        return dataclasses.replace(self, table=dataclasses.replace(self.table, **changes))
