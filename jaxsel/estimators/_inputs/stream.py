"""Reading training rows in chunks."""

import collections
import dataclasses
from collections.abc import Iterable, Iterator

import numpy as np
from sklearn.base import BaseEstimator

from jaxsel._core.types import ArrayLike
from jaxsel._data.chunks import Block, Chunk, first_rows, read_chunks, reservoir_sample
from jaxsel._data.weighting import Tally
from jaxsel.estimators._inputs.table import (
    as_data,
    describe_inputs,
    read_first,
    read_targets,
    weighed,
)
from jaxsel.tables import targets, wild
from jaxsel.tables.containers import shape_of
from jaxsel.tables.learning import limits_of, with_means, without_wild_targets
from jaxsel.tables.levels import UNSEEN
from jaxsel.tables.table import Table
from jaxsel.tables.training import Data, TableOptions
from jaxsel.tables.types import TableLike

_MOST_UNSEEN = 0.05  # of a stream's rows, whose level is read as a gap because it came late


def read_stream(
    estimator: BaseEstimator,
    options: TableOptions,
    chunks: Iterable[Chunk],
    classes: ArrayLike | None = None,
) -> Iterator[Data]:
    """Read chunks of training rows. The first with any weight fixes the estimator's table.

    Only wild values are found in each chunk anew, as a column may drift far from where it began.
    No one chunk tells the classes' shares, so ``class_weight`` must be a mapping.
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
            data = read_first(estimator, options, X, y, sample_weight, classes, pool=False)
        else:
            codes = table.read(estimator, X)
            weights = targets.read_weights(sample_weight, codes.shape[0], table.dtype)
            values = read_targets(estimator, y, len(weights))
            data = as_data(estimator, options, table, codes, values, weights)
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
        data = weighed(data, options, needs_size=False)
        if options.outliers == "auto" and data.weights.any():
            data = without_wild_targets(data)
            dropped.extend(first_row + row for row in data.table.dropped_rows)
            own = limits_of(data, fits_lines=False)
            limits = limits or wild.LimitsOfChunks(encoding.n_columns)
            limits.add(own, float(data.weights.sum()))
            tamed = dataclasses.replace(encoding, limits=own).tamed(data.stored)
            data = dataclasses.replace(data, stored=tamed).with_table(dropped_rows=())
        if table is None:
            if options.missing == "indicator" and not options.coded:  # any column may have gaps
                flagged = np.flatnonzero(~data.table.features.exclude).tolist()
                encoding = dataclasses.replace(encoding, flagged=tuple(flagged))
            data = with_means(data, encoding)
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


def sample_stream(
    estimator: BaseEstimator,
    options: TableOptions,
    chunks: Iterable[Chunk],
    classes: ArrayLike | None,
    size: int,
) -> tuple[Data, Iterator[Block]]:
    """Return a sample of a classifier's chunks, and all of them as X, y, weights and factors.

    An iterator can be read only once, so its first rows are the sample.
    """

    def read() -> Iterator[Block]:
        for data in read_stream(estimator, options, chunks, classes):
            factors = np.ones_like(data.weights) if data.factors is None else data.factors
            yield data.table.matrix(data.codes), np.asarray(data.y), data.weights, factors

    if isinstance(chunks, Iterator):
        (X, y, weights, factors), stream = first_rows(read(), size)
    else:
        (X, y, weights, factors), stream = reservoir_sample(read(), size), read()
    if len(np.unique(y[weights > 0])) < 2:
        raise ValueError(
            f"the sample of {len(y)} rows holds only one class; raise sample_size, "
            "shuffle the chunks, or pass a list, which is sampled throughout."
        )
    table = estimator.table_
    return Data(table=table, stored=X, y=y, weights=weights, factors=factors, is_chunk=True), stream
