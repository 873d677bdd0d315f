"""Reading an estimator's training rows, and learning their table on the way."""

import dataclasses

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import get_tags

from jaxsel._core.notices import warn
from jaxsel._core.resident import Resident, can_stay
from jaxsel._core.types import ArrayLike
from jaxsel._data.matrix import rounding_remainder
from jaxsel._data.weighting import relative_factors
from jaxsel._models.linear import check_offset
from jaxsel._models.survival import read_survival, require_events
from jaxsel.estimators.conventions import check_array, column_or_1d, type_of_target
from jaxsel.tables import targets
from jaxsel.tables.containers import as_frame, as_table, is_gap, shape_of, unmasked
from jaxsel.tables.learning import (
    learn_table,
    learn_values,
    without_wild_targets,
)
from jaxsel.tables.screening import differ_in
from jaxsel.tables.table import Table
from jaxsel.tables.training import Data, TableOptions
from jaxsel.tables.types import (
    Codes,
    TableLike,
)


def read_training(
    estimator: BaseEstimator,
    options: TableOptions,
    X: TableLike,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    offset: ArrayLike | None = None,
) -> Data:
    """Learn the table and the classes, and return the rows as numbers."""
    data = read_first(estimator, options, X, y, sample_weight, offset=offset)
    # The charge on a category's levels, or on a curve, is set against the sample size too.
    needs_size = options.needs_size or options.curved or data.table.categories is not None
    return learn_values(without_wild_targets(weighed(data, options, needs_size=needs_size)))


def weighed(data: Data, options: TableOptions, *, needs_size: bool) -> Data:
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


def read_first(
    estimator: BaseEstimator,
    options: TableOptions,
    X: TableLike,
    y: ArrayLike | None,
    sample_weight: ArrayLike | None,
    classes: ArrayLike | None = None,
    *,
    pool: bool = True,
    offset: ArrayLike | None = None,
) -> Data:
    """Learn the columns and the classes from some rows, and return those as numbers."""
    frame = as_frame(X)
    # Curves and flags are laid out on the host.
    if options.curved or options.missing == "indicator" or not can_stay(X):
        X = as_table(X) if frame is None or 0 in frame.shape else X
    weights = targets.read_weights(sample_weight, shape_of(X)[0], np.float64)
    values = read_targets(estimator, y, len(weights), is_survival=options.is_survival)
    if options.is_survival:
        require_events(values, weights)
    if offset is not None and options.of_residuals:  # before y is rounded to the table's dtype
        values = values - check_offset(offset, values.shape)

    def differ(marked: np.ndarray, among: np.ndarray) -> bool:
        outcomes = values.reshape(len(values), -1)
        if is_classifier(estimator):
            outcomes = outcomes == np.unique(values[among])[None]
        return differ_in(outcomes, weights)(marked, among)

    table = learn_table(X, options, weights, pool=pool, differ=differ)
    encoding = table.encoding
    if is_classifier(estimator):
        labels = values[weights > 0] if classes is None else np.asarray(classes)
        table = dataclasses.replace(table, classes=(found := _learn_classes(labels)))
        if classes is None:
            targets.require_repeats(found, weights)
    elif encoding.dtype == np.float32 and _needs_float64(values[weights > 0]):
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
    data = as_data(estimator, options, table, codes, values, weights)
    if offset is not None and not options.of_residuals:
        data = dataclasses.replace(data, offset=_read_offset(offset, data))
    return dataclasses.replace(data, has_offset=offset is not None)


def _read_offset(offset: ArrayLike, data: Data) -> np.ndarray:
    assert data.y is not None
    n, table = len(data.y), data.table
    shape = (n,) if table.is_survival else data.y.shape
    is_softmax = table.n_classes > 2
    shape = (n, table.n_classes) if is_softmax else shape
    return np.array(check_offset(np.asarray(unmasked(offset)), shape, is_softmax=is_softmax))


def describe_inputs(estimator: BaseEstimator, table: Table) -> None:
    """Give an estimator its table, and the attributes by which scikit-learn knows its inputs."""
    estimator.table_, estimator.n_features_in_ = table, table.encoding.n_columns
    if table.encoding.names is not None:
        estimator.feature_names_in_ = np.array(table.encoding.names, object)


def as_data(
    estimator: BaseEstimator,
    options: TableOptions,
    table: Table,
    codes: Codes | Resident,
    y: np.ndarray,
    weights: np.ndarray,
) -> Data:
    """Put rows together, with class numbers in place of labels."""
    if table.classes is not None:
        y = targets.class_numbers(table.classes, y, weights)
    elif table.dtype == np.float32 and not (table.is_survival or _needs_float64(y)):
        y = y.astype(np.float32)  # any other y is centred by the kernel before it is rounded
    given = y if get_tags(estimator).target_tags.required else None
    return Data(table=table, stored=codes, y=given, weights=weights, options=options)


def read_targets(
    estimator: BaseEstimator, y: ArrayLike | None, n_rows: int, *, is_survival: bool = False
) -> np.ndarray:
    """Return y in the shape that an estimator's tags ask for; zeros if it takes none."""
    name, tags = type(estimator).__name__, get_tags(estimator).target_tags
    if not tags.required:
        return np.zeros(n_rows)
    if y is None:
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    cells = np.asarray(y := read_survival(y) if is_survival else unmasked(y))
    if cells.dtype.names:
        raise ValueError(
            "y is a structured array; for events and times, a regressor needs loss='cox'."
        )
    if cells.dtype == object and cells.ndim:
        for row in [row for row, cell in np.ndenumerate(cells) if is_gap(cell)][:1]:
            raise ValueError(f"y contains NaN or another missing value, in row {row[0]}.")
    kind = None if is_classifier(estimator) else np.float64
    values = check_array(y, ensure_2d=False, dtype=kind, input_name="y", estimator=estimator)
    if len(values) != n_rows:
        raise ValueError(f"y has {len(values)} rows, but X has {n_rows}.")
    return values if tags.multi_output or is_survival else column_or_1d(values, warn=True)


def _needs_float64(y: np.ndarray) -> bool:
    """Tell whether float32 would blur real targets, as it does timestamps."""
    is_too_large = np.abs(y).max() > np.finfo(np.float32).max
    return is_too_large or rounding_remainder(y, np.float32) is not None


def _learn_classes(labels: np.ndarray) -> np.ndarray:
    """Return the sorted classes."""
    if (kind := type_of_target(labels, input_name="y")) not in ("binary", "multiclass"):
        raise ValueError(
            f"Unknown label type: {kind}. A classifier needs classes, such as whole numbers or "
            "text; for a regression target, use a regressor."
        )
    classes = np.unique(labels)
    if len(classes) < 2:
        raise ValueError(
            f"y holds only one class, {classes.tolist()[0]!r}; at least two are needed."
        )
    return classes
