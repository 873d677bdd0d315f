"""One description of the user's table, learnt from the training rows and kept by the model."""

import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator

import jax
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import get_tags
from sklearn.utils.validation import validate_data

from jaxsel._core.checks import check_option
from jaxsel._core.memory import to_device
from jaxsel._core.sizes import SizeClass, size_class
from jaxsel._core.types import Array, ArrayLike, DTypeLike, SparseMatrix
from jaxsel._data.chunks import Chunk, read_chunks
from jaxsel._data.weighting import Tally, relative_factors
from jaxsel.estimators._inputs import targets
from jaxsel.estimators._inputs.containers import as_frame, as_table, shape_of, take_columns
from jaxsel.estimators._inputs.curves import Curves
from jaxsel.estimators._inputs.encoding import Encoding, check_dtype
from jaxsel.estimators._inputs.features import Features, KernelOptions, Keyed, warn_if_also_a_label
from jaxsel.estimators._inputs.levels import UNSEEN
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
from jaxsel.linalg.prices import Prices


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
    weighting: str = "auto"
    needs_size: bool = False  # whether the fit depends on the number of observations
    takes_rates: bool = False  # whether fractional targets are rates, weighted by their exposures


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """The columns, features and classes of the training data."""

    encoding: Encoding
    features: Features
    classes: np.ndarray | None = None
    # Whether the kernel takes categories as codes and gaps as NaN, where the others need numbers.
    coded: bool = False
    curves: Curves | None = None  # whose bases the kernel takes in place of numeric columns

    @property
    def dtype(self) -> np.dtype:
        """The dtype in which the model computes."""
        return self.encoding.dtype

    @functools.cached_property
    def source(self) -> np.ndarray:
        """The input column behind each of the kernel's."""
        columns = np.arange(self.encoding.n_columns)
        if self.curves is not None:
            return columns.repeat(np.maximum(self.encoding.n_levels + self.curves.widths, 1))
        return columns if self.coded else self.encoding.source

    @property
    def in_curve(self) -> np.ndarray:
        """The mask of the kernel's columns that are the basis functions of a curve."""
        widths = np.zeros(self.encoding.n_columns) if self.curves is None else self.curves.widths
        return (widths > 0)[self.source]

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
        level = np.where(self.in_curve[columns], 0, place)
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
        if self.encoding.levels or not can_stay(X):
            return self.read(estimator, X)
        validate_data(estimator, X, reset=False, skip_check_array=True)
        return Resident.of(X, self.dtype, self.encoding.ignored)

    def require_finite(self, codes: Codes | Resident, columns: ArrayLike | None = None) -> None:
        """Refuse infinity in some input columns, and gaps unless the model takes them."""
        self.encoding.require_finite(codes, columns)

    def matrix(self, codes: Codes) -> Codes:
        """Return the kernel's X."""
        if self.coded:
            return self.unseen_as_gaps(codes, self.source) if self.encoding.levels else codes
        plain = self.encoding.expand(codes)
        if self.curves is None:
            return plain
        edges = np.searchsorted(self.encoding.source, np.arange(self.encoding.n_columns + 1))
        parts = [
            self.curves.basis(j, codes[:, j]) if width else plain[:, edges[j] : edges[j + 1]]
            for j, width in enumerate(self.curves.widths)
        ]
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
        for column in np.unique(source[self.in_curve[columns]]):
            (own,) = np.nonzero(source == column)
            values[:, own] = self.curves.basis(column, codes[:, own[0]])[:, place[own]]
        return values

    def unseen_as_gaps(self, codes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Turn the levels that training did not see into NaN, in the codes of some columns."""
        if not self.encoding.levels:
            return codes
        is_category = np.isin(columns, list(self.encoding.levels))
        return np.where(is_category[None] & (codes == UNSEEN), np.nan, codes)

    def support_of(self, columns: np.ndarray) -> np.ndarray:
        """Return the mask of input columns behind some of the kernel's; -1 is padding."""
        support = np.zeros(self.encoding.n_columns, bool)
        support[self.source[columns[columns >= 0]]] = True
        return support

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
            fill = None if table.coded else table.encoding.fill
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
        y, factors = (None if own is None else own[rows] for own in (self.y, self.factors))
        return dataclasses.replace(
            self, stored=self.stored[rows], y=y, weights=self.weights[rows], factors=factors
        )


def learn_table(
    X: TableLike, options: TableOptions, weights: np.ndarray, *, pool: bool = True
) -> Table:
    """Learn the columns and the features of a frame, an array or a sparse matrix."""
    check_option("missing", options.missing, ("error", "mean"))
    outline = Encoding.outline(X)
    features = Features.resolve(outline, options.groups, options.always, options.exclude)
    outline = dataclasses.replace(
        outline,
        ignored=tuple(np.flatnonzero(features.exclude).tolist()),
        takes_gaps=options.coded or options.missing == "mean",
    )
    encoding = outline.learn(X, weights, check_dtype(options.dtype), pool=pool)
    return Table(encoding=encoding, features=features, coded=options.coded)


def read_training(
    estimator: BaseEstimator,
    options: TableOptions,
    X: TableLike,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
) -> Data:
    """Learn the table and the classes, and return the rows as numbers."""
    data = _read_first(estimator, options, X, y, sample_weight)
    # The charge on a category's levels, or on a curve, is set against the sample size too.
    needs_size = options.needs_size or options.curved or data.table.categories is not None
    data = _weighed(data, options, needs_size=needs_size)
    if not options.curved:
        return data
    curves = Curves.learn(data.table.encoding, data.codes, data.weights, data.sample_size)
    return dataclasses.replace(data, table=dataclasses.replace(data.table, curves=curves))


def read_stream(
    estimator: BaseEstimator,
    options: TableOptions,
    chunks: Iterable[Chunk],
    classes: ArrayLike | None = None,
) -> Iterator[Data]:
    """Read chunks of training rows. The first with any weight fixes the estimator's table."""
    if isinstance(options.class_weight, str):
        raise ValueError(
            "class_weight='balanced' needs all rows at once; give a weight for each class."
        )
    if options.curved:
        raise ValueError(
            "curves are placed by the quantiles of all rows, so fit_chunks needs model='linear'; "
            "call fit on a sample."
        )
    table: Table | None = None

    def read(X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None) -> Data | None:
        nonlocal table
        shape = shape_of(X)[:1]
        is_weightless = np.shape(sample_weight) == shape and not np.any(sample_weight)  # type: ignore[arg-type]
        if shape == (0,) or is_weightless:
            return None
        if table is None:
            data = _read_first(estimator, options, X, y, sample_weight, classes, pool=False)
            describe_inputs(estimator, table := data.table)
        else:
            codes = table.read_chunk(estimator, X)
            weights = targets.read_weights(sample_weight, codes.shape[0], table.dtype)
            values = targets.read_targets(estimator, y, len(weights))
            data = _as_data(estimator, table, codes, values, weights)
        table.require_finite(data.stored)
        return dataclasses.replace(data, is_chunk=True)

    tally = Tally.of(np.zeros(0))
    for data in filter(None, read_chunks(chunks, read)):
        tally = tally.plus(Tally.of(data.weights.astype(float)))
        yield _weighed(data, options, needs_size=False)
    if not tally.n_rows:
        raise ValueError("no chunk holds a row of positive weight.")
    if options.needs_size and options.weighting == "auto":
        tally.require_clear()


def _weighed(data: Data, options: TableOptions, *, needs_size: bool) -> Data:
    """Settle what the sample weights mean, and multiply the class weights into them."""
    y, weights, classes = data.y, data.weights, data.table.classes
    are_rates = options.takes_rates and y is not None and np.any((y != y.round())[weights > 0])
    factors = relative_factors(
        weights, options.weighting, are_exposures=bool(are_rates), needs_size=needs_size
    )
    if options.class_weight is not None and classes is not None and y is not None:
        by_row = targets.class_weights(options.class_weight, classes, y, weights)[y]
        weights, factors = weights * by_row, by_row if factors is None else factors * by_row
    return dataclasses.replace(data, weights=weights, factors=factors)


def _read_first(
    estimator: BaseEstimator,
    options: TableOptions,
    X: TableLike,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    classes: ArrayLike | None = None,
    *,
    pool: bool = True,
) -> Data:
    frame = as_frame(X)
    if options.curved or not can_stay(X):  # curves are laid out on the host
        X = as_table(X) if frame is None or 0 in frame.shape else X
    weights = targets.read_weights(sample_weight, shape_of(X)[0], np.float64)
    table = learn_table(X, options, weights, pool=pool)
    values, encoding = targets.read_targets(estimator, y, len(weights)), table.encoding
    if is_classifier(estimator):
        labels = values[weights > 0] if classes is None else np.asarray(classes)
        table = dataclasses.replace(table, classes=targets.learn_classes(labels))
    elif encoding.dtype == np.float32 and targets.needs_float64(values[weights > 0]):
        if options.dtype is None:
            encoding = dataclasses.replace(encoding, dtype=np.dtype(np.float64))
        else:
            message = "y varies too little beside its size for float32, which rounds predictions"
            warnings.warn(f"{message}; centre y, or set dtype='float64'.", stacklevel=5)
    codes = Resident.of(X, encoding.dtype, encoding.ignored) if can_stay(X) else encoding.read(X)
    weights = targets.read_weights(weights, len(weights), encoding.dtype)
    if options.missing == "mean":
        encoding.require_finite(codes)
        encoding = encoding.with_means(codes, weights)
    return _as_data(
        estimator, dataclasses.replace(table, encoding=encoding), codes, values, weights
    )


def describe_inputs(estimator: BaseEstimator, table: Table) -> None:
    """Give an estimator its table, and the attributes by which scikit-learn knows its inputs."""
    estimator.table_, estimator.n_features_in_ = table, table.encoding.n_columns
    if table.encoding.names is not None:
        estimator.feature_names_in_ = np.array(table.encoding.names, object)


def _as_data(
    estimator: BaseEstimator,
    table: Table,
    codes: Codes | Resident,
    y: np.ndarray,
    weights: np.ndarray,
) -> Data:
    if table.classes is not None:
        y = targets.class_numbers(table.classes, y, weights)
    elif table.dtype == np.float32 and not targets.needs_float64(y):
        y = y.astype(np.float32)  # any other y is centred by the kernel before it is rounded
    has_targets = get_tags(estimator).target_tags.required
    return Data(table=table, stored=codes, y=y if has_targets else None, weights=weights)
