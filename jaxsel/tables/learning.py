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
from jaxsel.tables.screening import Subsample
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
    outline = dataclasses.replace(
        outline,
        ignored=tuple(np.flatnonzero(features.exclude).tolist()),
        takes_gaps=options.takes_gaps,
    )
    encoding = outline.learn(X, weights, check_dtype(options.dtype), pool=pool, differ=differ)
    return Table(encoding=encoding, features=features, coded=options.coded)


def learn_values(data: Data) -> Data:
    """Learn what depends on the values in the rows: limits, flags, means and curves."""
    options, encoding = data.options, data.table.encoding
    if options.outliers == "auto":
        fits_lines = options.fits_lines and not (options.coded or options.curved)
        limits = limits_of(data, fits_lines=fits_lines)
        encoding = dataclasses.replace(encoding, limits=limits)
    if options.missing == "indicator" and not options.coded:
        encoding = encoding.with_flags(data.codes, data.weights)
    data = with_means(data, encoding)
    if not options.curved:
        return data
    return data.with_table(curves=learn_curves(data.table.encoding, _as_sample(data)))


def with_means(data: Data, encoding: Encoding) -> Data:
    """Return the rows under an encoding that fills their gaps, if it takes any."""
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
        y = y.reshape(len(y), -1)
    counts = weights[counted] / (1 if data.factors is None else data.factors[counted])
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
    if data.y is None or data.table.n_classes or data.options.outliers == "keep":
        return data
    rows = _as_sample(data)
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
