"""Learning a table from training rows: first its columns, then what depends on their values."""

import dataclasses

import numpy as np

from jaxsel._core.checks import check_option
from jaxsel.tables import wild
from jaxsel.tables.bases import learn_curves
from jaxsel.tables.encoding import Encoding, check_dtype
from jaxsel.tables.features import (
    Features,
)
from jaxsel.tables.levels import Differ
from jaxsel.tables.limits import Limits
from jaxsel.tables.outcomes import exposures, outcomes
from jaxsel.tables.screening import Subsample
from jaxsel.tables.signs import ordered_columns, read_signs, require_order
from jaxsel.tables.table import Table
from jaxsel.tables.training import Data, TableOptions
from jaxsel.tables.types import (
    TableLike,
)
from jaxsel.tables.wild_targets import wild_targets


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
    signs = read_signs(options.signs, outline, features)
    outline = dataclasses.replace(
        outline,
        stepped=ordered_columns(X, signs),
        ignored=tuple(np.flatnonzero(features.exclude).tolist()),
        takes_gaps=options.takes_gaps,
    )
    encoding = outline.learn(X, weights, check_dtype(options.dtype), pool=pool, differ=differ)
    require_order(signs, encoding)
    table = Table(encoding=encoding, features=features, coded=options.coded, signs=signs)
    return dataclasses.replace(table, is_survival=options.is_survival)


def learn_values(data: Data) -> Data:
    """Learn what depends on the values in the rows: limits, flags, means and curves."""
    options, encoding = data.options, data.table.encoding
    if options.outliers == "auto":
        fits_lines = options.fits_lines and not (options.coded or options.curved)
        limits = limits_of(data, fits_lines=fits_lines)
        if data.table.signs is not None:
            limits = limits.keeping_order(data.table.signs != 0)
        encoding = dataclasses.replace(encoding, limits=limits)
    if options.missing == "indicator" and not options.coded:
        encoding = encoding.with_flags(data.codes, data.weights)
    data = with_means(data, encoding.for_rows(data.stored, data.weights))
    if not options.curved:
        return data
    monotone = () if (signs := data.table.signs) is None else np.flatnonzero(signs).tolist()
    return data.with_table(curves=learn_curves(data.table.encoding, _as_sample(data), monotone))


def with_means(data: Data, encoding: Encoding) -> Data:
    """Return the rows under an encoding that fills their gaps, if it takes any.

    The means follow the sample weights, but not the class weights.
    """
    if encoding.takes_gaps and not data.options.coded:
        encoding.require_finite(data.stored)
        weights = data.weights if data.sample_weights is None else data.sample_weights
        encoding = encoding.with_means(data.stored, weights)
    return data.with_table(encoding=encoding)


def _as_sample(data: Data) -> Subsample:
    y, weights, counted = data.y, data.weights, data.weights > 0
    if y is not None and data.options.fits_indicators:
        y = (y[:, None] == np.arange(data.table.n_classes))[:, int(data.table.n_classes == 2) :]
    elif y is not None and not data.table.n_classes:
        y = outcomes(data)
    counts = data.counts[counted]
    return Subsample(
        codes=data.stored,
        weights=weights,
        y=y,
        n_observations=max(float(counts.sum(dtype=float).round(3)), len(counts)),
        sample_size=data.sample_size,
    )


def limits_of(data: Data, *, fits_lines: bool) -> Limits:
    """Choose the treatment of wild values in the numeric columns."""
    numeric = ~data.table.features.exclude
    numeric[list(data.table.encoding.levels)] = False
    gaps_tell = data.options.missing == "indicator"
    return wild.learn_limits(_as_sample(data), numeric, fits_lines=fits_lines, gaps_tell=gaps_tell)


def without_wild_targets(data: Data) -> Data:
    """Take the weight off the rows whose target is no measurement."""
    is_harmless = data.options.is_robust or data.options.is_survival  # a time counts by its rank
    if data.y is None or data.table.n_classes or is_harmless or data.options.outliers == "keep":
        return data
    rows = dataclasses.replace(_as_sample(data), y=data.y.reshape(len(data.y), -1))
    if data.options.takes_rates and data.factors is not None:  # a short exposure gives any rate
        rows = dataclasses.replace(rows, y=rows.y * data.factors[:, None])
    encoding = data.table.encoding
    found = wild_targets(rows, encoding.n_levels > 0, ~data.table.features.exclude, exposures(data))
    if not len(found):
        return data
    y, weights = data.y.copy(), data.weights.copy()
    weights[found] = 0
    y[found] = y[weights.argmax()]  # a loss may refuse -999 even in a row without weight
    data = dataclasses.replace(data, y=y, weights=weights)
    return data.with_table(dropped_rows=tuple(found.tolist()))
