"""One description of the user's table, learnt from the training rows and kept by the model."""

import collections
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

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
from jaxsel.estimators._inputs import targets, wild
from jaxsel.estimators._inputs.containers import as_frame, as_table, shape_of, take_columns
from jaxsel.estimators._inputs.curves import Curves
from jaxsel.estimators._inputs.encoding import Encoding, check_dtype
from jaxsel.estimators._inputs.evidence import Rows, differ_in
from jaxsel.estimators._inputs.features import (
    Features,
    KernelOptions,
    Keyed,
    warn_if_also_a_label,
)
from jaxsel.estimators._inputs.levels import UNSEEN, Differ
from jaxsel.estimators._inputs.limits import Limits
from jaxsel.estimators._inputs.resident import Resident, can_stay
from jaxsel.estimators._inputs.setups import read_prices
from jaxsel.estimators._inputs.shapes import learn_curves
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
from jaxsel.estimators._inputs.wild_targets import wild_targets
from jaxsel.linalg.prices import Prices

_MOST_UNSEEN = 0.05  # of a stream's rows, whose level is read as a gap because it came late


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


def learn_table(
    X: TableLike,
    options: TableOptions,
    weights: np.ndarray,
    *,
    pool: bool = True,
    differ: Differ | None = None,
) -> Table:
    """Learn the columns and the features of a frame, an array or a sparse matrix."""
    check_option("missing", options.missing, ("error", "mean", "indicator"))
    check_option("outliers", options.outliers, ("auto", "keep"))
    outline = Encoding.outline(X)
    features = Features.resolve(outline, options.groups, options.always, options.exclude)
    outline = dataclasses.replace(
        outline,
        ignored=tuple(np.flatnonzero(features.exclude).tolist()),
        takes_gaps=options.takes_gaps,
    )
    encoding = outline.learn(X, weights, check_dtype(options.dtype), pool=pool, differ=differ)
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
    return learn_values(_without_wild_targets(_weighed(data, options, needs_size=needs_size)))


def learn_values(data: Data) -> Data:
    """Learn what depends on the values in the rows: limits, flags, means and curves."""
    options, encoding = data.options, data.table.encoding
    if options.outliers == "auto":
        fits_lines = options.fits_lines and not (options.coded or options.curved)
        limits = _limits_of(data, fits_lines=fits_lines)
        encoding = dataclasses.replace(encoding, limits=limits)
    if options.missing == "indicator" and not options.coded:
        encoding = encoding.with_flags(data.codes, data.weights)
    data = _with_means(data, encoding)
    if not options.curved:
        return data
    return data.with_table(curves=learn_curves(data.table.encoding, _as_rows(data)))


def _with_means(data: Data, encoding: Encoding) -> Data:
    if encoding.takes_gaps and not data.options.coded:
        encoding.require_finite(data.stored)
        weights = data.weights if data.sample_weights is None else data.sample_weights
        encoding = encoding.with_means(data.stored, weights)
    return data.with_table(encoding=encoding)


def _as_rows(data: Data) -> Rows:
    y, weights, counted = data.y, data.weights, data.weights > 0
    if y is not None and data.options.fits_indicators:
        y = (y[:, None] == np.arange(data.table.n_classes))[:, int(data.table.n_classes == 2) :]
    elif y is not None and not data.table.n_classes:
        y = y.reshape(len(y), -1)
    counts = weights[counted] / (1 if data.factors is None else data.factors[counted])
    return Rows(
        codes=data.stored,
        weights=weights,
        y=y,
        n_observations=max(float(counts.sum(dtype=float).round(3)), len(counts)),
        sample_size=data.sample_size,
    )


def _limits_of(data: Data, *, fits_lines: bool) -> Limits:
    numeric = ~data.table.features.exclude
    numeric[list(data.table.encoding.levels)] = False
    gaps_tell = data.options.missing == "indicator"
    return wild.learn_limits(_as_rows(data), numeric, fits_lines=fits_lines, gaps_tell=gaps_tell)


def _without_wild_targets(data: Data) -> Data:
    """Take the weight off the rows whose target is no measurement."""
    if data.y is None or data.table.n_classes or data.options.outliers == "keep":
        return data
    rows = _as_rows(data)
    if data.options.takes_rates and data.factors is not None:  # a short exposure gives any rate
        rows = dataclasses.replace(rows, y=rows.y * data.factors[:, None])
    encoding = data.table.encoding
    found = wild_targets(rows, encoding.n_levels > 0, ~data.table.features.exclude)
    if not len(found):
        return data
    y, weights = data.y.copy(), data.weights.copy()
    weights[found] = 0
    y[found] = y[weights.argmax()]  # a loss may refuse -999 even in a row without weight
    data = dataclasses.replace(data, y=y, weights=weights)
    return data.with_table(dropped_rows=tuple(found.tolist()))


def read_stream(
    estimator: BaseEstimator,
    options: TableOptions,
    chunks: Iterable[Chunk],
    classes: ArrayLike | None = None,
) -> Iterator[Data]:
    """Read chunks of training rows. The first with any weight fixes the estimator's table.

    Only wild values are found in each chunk anew, as a column may drift far from where it began.
    """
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
    tally, n_read = Tally.of(np.zeros(0)), 0
    dropped: list[int] = []
    limits: wild.LimitsOfChunks | None = None
    unseen: collections.Counter[int] = collections.Counter()

    def read(X: TableLike, y: ArrayLike, sample_weight: ArrayLike | None) -> Data | None:
        nonlocal table, tally, n_read, limits
        shape = shape_of(X)[:1]
        first_row, n_read = n_read, n_read + sum(shape)
        is_weightless = np.shape(sample_weight) == shape and not np.any(sample_weight)  # type: ignore[arg-type]
        if shape == (0,) or is_weightless:
            return None
        if table is None:
            data = _read_first(estimator, options, X, y, sample_weight, classes, pool=False)
        else:
            codes = table.read_chunk(estimator, X)
            weights = targets.read_weights(sample_weight, codes.shape[0], table.dtype)
            values = targets.read_targets(estimator, y, len(weights))
            data = _as_data(estimator, options, table, codes, values, weights)
        encoding = data.table.encoding
        encoding.require_finite(data.stored)
        for column in encoding.levels:
            unseen[column] += np.sum((data.codes[:, column] == UNSEEN) & (data.weights > 0))
            if unseen[column] > _MOST_UNSEEN * n_read:
                raise ValueError(
                    f"{encoding.describe(column)} has many rows of levels that the first chunk "
                    "lacks; declare it a category with all its levels, or shuffle the rows."
                )
        tally = tally.plus(Tally.of(data.weights.astype(float)))
        data = _weighed(data, options, needs_size=False)
        if options.outliers == "auto" and data.weights.any():
            data = _without_wild_targets(data)
            dropped.extend(first_row + row for row in data.table.dropped_rows)
            own = _limits_of(data, fits_lines=False)
            limits = limits or wild.LimitsOfChunks(encoding.n_columns)
            limits.add(own, float(data.weights.sum()))
            tamed = dataclasses.replace(encoding, limits=own).tamed(data.stored)
            data = dataclasses.replace(data, stored=tamed).with_table(dropped_rows=())
        if table is None:
            if options.missing == "indicator" and not options.coded:  # any column may have gaps
                flagged = np.flatnonzero(~data.table.features.exclude).tolist()
                encoding = dataclasses.replace(encoding, flagged=tuple(flagged))
            data = _with_means(data, encoding)
            describe_inputs(estimator, table := data.table)
        return dataclasses.replace(data, is_chunk=True)

    yield from filter(None, read_chunks(chunks, read))
    if table is None:
        raise ValueError("no chunk holds a row of positive weight.")
    if options.needs_size and options.weighting == "auto":
        tally.require_clear()
    if limits is not None:
        encoding = dataclasses.replace(table.encoding, limits=limits.joined())
        estimator.table_ = dataclasses.replace(table, encoding=encoding, dropped_rows=(*dropped,))


def _weighed(data: Data, options: TableOptions, *, needs_size: bool) -> Data:
    """Settle what the sample weights mean, and multiply the class weights into them."""
    y, weights, classes = data.y, data.weights, data.table.classes
    are_rates = options.takes_rates and y is not None and np.any((y != y.round())[weights > 0])
    factors = relative_factors(
        weights, options.weighting, are_exposures=bool(are_rates), needs_size=needs_size
    )
    if options.class_weight is not None and classes is not None and y is not None:
        by_row = targets.class_weights(options.class_weight, classes, y, weights)[y]
        data = dataclasses.replace(data, sample_weights=weights)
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
    # Curves and flags are laid out on the host.
    if options.curved or options.missing == "indicator" or not can_stay(X):
        X = as_table(X) if frame is None or 0 in frame.shape else X
    weights = targets.read_weights(sample_weight, shape_of(X)[0], np.float64)
    values = targets.read_targets(estimator, y, len(weights))

    def differ(marked: np.ndarray, among: np.ndarray) -> bool:
        outcomes = values.reshape(len(values), -1)
        if is_classifier(estimator):
            outcomes = outcomes == np.unique(values[among])[None]
        return differ_in(outcomes, weights)(marked, among)

    table = learn_table(X, options, weights, pool=pool, differ=differ)
    encoding = table.encoding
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
    if table.classes is not None and values.dtype.kind in "OUT" and classes is None:
        by_features = differ_in(codes, weights, encoding.n_levels > 0, ~table.features.exclude)
        targets.require_one_spelling(values.tolist(), weights, by_features)
    table = dataclasses.replace(table, encoding=encoding)
    return _as_data(estimator, options, table, codes, values, weights)


def describe_inputs(estimator: BaseEstimator, table: Table) -> None:
    """Give an estimator its table, and the attributes by which scikit-learn knows its inputs."""
    estimator.table_, estimator.n_features_in_ = table, table.encoding.n_columns
    if table.encoding.names is not None:
        estimator.feature_names_in_ = np.array(table.encoding.names, object)


def _as_data(
    estimator: BaseEstimator,
    options: TableOptions,
    table: Table,
    codes: Codes | Resident,
    y: np.ndarray,
    weights: np.ndarray,
) -> Data:
    if table.classes is not None:
        y = targets.class_numbers(table.classes, y, weights)
    elif table.dtype == np.float32 and not targets.needs_float64(y):
        y = y.astype(np.float32)  # any other y is centred by the kernel before it is rounded
    given = y if get_tags(estimator).target_tags.required else None
    return Data(table=table, stored=codes, y=given, weights=weights, options=options)
