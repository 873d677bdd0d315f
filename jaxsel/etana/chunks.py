"""Counting a stream of rows into bins that a sample has fixed."""

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from jaxsel._core.arrays import is_traced
from jaxsel._core.branching import first_status
from jaxsel._core.checks import check_weights
from jaxsel._core.compiling import compiled
from jaxsel._core.shapes import require_shape
from jaxsel._core.sizes import power_of_two, resize
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike
from jaxsel._data.chunks import Block, Chunk, read_chunks
from jaxsel._data.matrix import MatrixLike
from jaxsel._data.weighting import Tally, Weighting, relative_factors
from jaxsel.etana.bins import count_bins
from jaxsel.etana.problem import Problem
from jaxsel.etana.rows import by_class, check_labels, is_enough

_BLOCK_ELEMENTS = 2**20


@dataclasses.dataclass(frozen=True)
class CheckedChunks:
    """Chunks that an estimator has read as `check_chunks` would, and that it passes as they are."""

    blocks: Iterable[Block]


def check_chunks(
    problem: Problem, chunks: Iterable[Chunk] | CheckedChunks, weighting: Weighting
) -> Iterator[Block]:
    """Yield each chunk's X, class numbers and weights, and the relative factors in the weights."""
    if isinstance(chunks, CheckedChunks):
        yield from chunks.blocks
        return
    if not isinstance(weighting, str):
        raise ValueError("with chunks, weighting must be 'auto', 'counts' or 'relative'.")
    tally = Tally.of(np.zeros(0))
    for X, labels, weights in read_chunks(chunks, functools.partial(_check_chunk, problem)):
        tally = tally.plus(Tally.of(weights.astype(float)))
        factors = relative_factors(weights, weighting, needs_size=False)
        yield X, labels, weights, np.ones_like(weights) if factors is None else factors
    if not tally.n_rows:
        raise ValueError("the chunks hold no row with a positive weight.")
    if weighting == "auto":
        tally.require_clear()


class Stream(NamedTuple):
    """What all the rows of a stream hold in K columns."""

    counts: Any  # (K, W + 1, N); 0 for a class with too few rows to be summarised
    totals: Any  # (N,) weights
    is_learnt: Array
    is_finite: Array

    def status(self, of_sample: jax.Array) -> jax.Array:
        """Return the status of the whole fit."""
        return first_status((~self.is_finite, Status.NON_FINITE), otherwise=of_sample)


def count_stream(
    problem: Problem,
    columns: Array,
    edges: jax.Array,
    blocks: Iterable[Block],
    units: Array | float = 1.0,
) -> Stream:
    """Count all that `check_chunks` yields into the bins of some columns.

    ``units`` says how many rows of each class are one observation.
    """
    if is_traced(columns):
        raise ValueError("chunks are read on the host; drop them under jit, vmap or grad.")
    columns = np.asarray(columns)
    # Blocks have one shape, so that chunks of any length share a program.
    width = min(power_of_two(int(np.count_nonzero(columns >= 0))), len(columns))
    columns, size = columns[:width], max(_BLOCK_ELEMENTS // width, 1)
    counts = np.zeros((len(edges), problem.width + 1, problem.n_classes))
    (totals, squares), finite = np.zeros((2, problem.n_classes)), True
    for X, labels, weights, factors in blocks:
        length = min(size, power_of_two(len(labels), least=256))
        for first in range(0, len(labels), length):
            rows = slice(first, first + length)
            values: Any = X[rows][:, columns.clip(min=0)]
            values = values.toarray() if scipy.sparse.issparse(values) else values
            values = np.where(columns[:, None] >= 0, values.T, np.nan).astype(edges.dtype)
            finite &= not np.any(np.isinf(values) & (weights[rows] > 0)[None])
            block = [
                resize(own, length, axis=own.ndim - 1)
                for own in (values, labels[rows], weights[rows])
            ]
            counts[:width] += np.asarray(_count(edges, block, n_classes=problem.n_classes))
        totals += np.bincount(labels, weights, problem.n_classes)
        squares += np.bincount(labels, weights.astype(float) * factors, problem.n_classes)
    factors = totals / np.where(squares > 0, squares, 1)  # to each class's effective size
    factors /= np.asarray(units)
    is_learnt = is_enough(totals * factors)
    counts *= factors * is_learnt
    counts[:, :-1] *= is_enough(counts[:, :-1].sum(axis=1, keepdims=True))
    return Stream(
        counts.astype(edges.dtype), totals.astype(edges.dtype), is_learnt, np.array(finite)
    )


def _check_chunk(
    problem: Problem, given: MatrixLike, y: ArrayLike, weights: ArrayLike | None
) -> tuple[np.ndarray | scipy.sparse.csr_array, np.ndarray, np.ndarray]:
    X = scipy.sparse.csr_array(given) if scipy.sparse.issparse(given) else np.asarray(given)
    require_shape("X", X, (None, len(problem.always)), f"{len(problem.always)} columns")
    if weights is not None and np.shape(weights) == X.shape[:1] and not np.any(weights):
        return X[:0], np.zeros(0, np.int32), np.zeros(0, problem.dtype)  # other chunks may count
    weights = np.asarray(check_weights(weights, X.shape[0], problem.dtype))
    return X, np.asarray(check_labels(np.asarray(y), X.shape[0], problem.n_classes)), weights


@compiled("n_classes")
def _count(edges: jax.Array, block: Sequence[Array], n_classes: int) -> jax.Array:
    values, labels, weights = map(jnp.asarray, block)
    mass = by_class(labels, weights, n_classes)
    return lax.map(lambda own: count_bins(own[0], mass, own[1]), (values, edges[: len(values)]))
