"""Reading training rows, whole or in chunks, and learning their table on the way."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import get_tags

from jaxsel._core.checks import check_option
from jaxsel._core.notices import warn
from jaxsel._core.types import ArrayLike
from jaxsel._data.chunks import Chunk, read_chunks
from jaxsel._data.weighting import Tally, relative_factors
from jaxsel.estimators._inputs import targets, wild
from jaxsel.estimators._inputs.containers import as_frame, as_table, shape_of
from jaxsel.estimators._inputs.encoding import Encoding, check_dtype
from jaxsel.estimators._inputs.evidence import Rows, differ_in
from jaxsel.estimators._inputs.features import (
    Features,
)
from jaxsel.estimators._inputs.levels import UNSEEN, Differ
from jaxsel.estimators._inputs.limits import Limits
from jaxsel.estimators._inputs.resident import Resident, can_stay
from jaxsel.estimators._inputs.shapes import learn_curves
from jaxsel.estimators._inputs.table import Data, Table, TableOptions
from jaxsel.estimators._inputs.types import (
    Codes,
    TableLike,
)
from jaxsel.estimators._inputs.wild_targets import wild_targets

_MOST_UNSEEN = 0.05  # of a stream's rows, whose level is read as a gap because it came late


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
        table = dataclasses.replace(table, classes=(found := targets.learn_classes(labels)))
        if classes is None:
            targets.require_repeats(found, weights)
    elif encoding.dtype == np.float32 and targets.needs_float64(values[weights > 0]):
        if options.dtype is None:
            encoding = dataclasses.replace(encoding, dtype=np.dtype(np.float64))
        else:
            message = "y varies too little beside its size for float32, which rounds predictions"
            warn(f"{message}; centre y, or set dtype='float64'.")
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
