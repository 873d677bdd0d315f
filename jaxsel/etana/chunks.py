"""Counting a stream of rows into bins that a sample has fixed."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from jaxsel._core.arrays import is_traced
from jaxsel._core.branching import first_status
from jaxsel._core.checks import check_weights
from jaxsel._core.compiling import compiled
from jaxsel._core.sizes import power_of_two
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike
from jaxsel._data.chunks import Chunk, read_chunks
from jaxsel._data.matrix import MatrixLike
from jaxsel._data.sampling import Block
from jaxsel._data.weighting import Tally, Weighting, relative_factors
from jaxsel.etana.models.bins import count_bins
from jaxsel.etana.models.naive_bayes import NaiveBayes
from jaxsel.etana.plan import Plan
from jaxsel.etana.planning import Planned
from jaxsel.etana.problem import Problem
from jaxsel.etana.rows import by_class, check_labels

_BLOCK_ELEMENTS = 2**20


def check_chunks(
    problem: Problem, chunks: Iterable[Chunk], weighting: Weighting
) -> Iterator[Block]:
    """Yield each chunk's X, class numbers and weights, and the relative factors in the weights."""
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


def recount(problem: Problem, plan: Plan, status: jax.Array, blocks: Iterable[Block]) -> Planned:
    """Estimate a plan's likelihoods and prior again, from all that `check_chunks` yields."""
    if is_traced((plan, status)):
        raise ValueError("chunks are read on the host; drop them under jit, vmap or grad.")
    columns, edges = np.asarray(plan.columns), plan.edges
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
            block = [_fill(part, length) for part in (values, labels[rows], weights[rows])]
            counts[:width] += np.asarray(_count(edges, block, n_classes=problem.n_classes))
        totals += np.bincount(labels, weights, problem.n_classes)
        squares += np.bincount(labels, weights.astype(float) * factors, problem.n_classes)
    counts *= totals / np.where(squares > 0, squares, 1)  # to each class's effective size
    return _refit(
        problem, plan, status, counts.astype(edges.dtype), totals.astype(edges.dtype), finite
    )


def _check_chunk(
    problem: Problem, given: MatrixLike, y: ArrayLike, weights: ArrayLike | None
) -> tuple[np.ndarray | scipy.sparse.csr_array, np.ndarray, np.ndarray]:
    X = scipy.sparse.csr_array(given) if scipy.sparse.issparse(given) else np.asarray(given)
    if X.shape[1:] != (len(problem.always),):
        raise ValueError(f"X has shape {X.shape}, but needs {len(problem.always)} columns.")
    if weights is not None and np.shape(weights) == X.shape[:1] and not np.any(weights):
        return X[:0], np.zeros(0, np.int32), np.zeros(0, problem.dtype)  # other chunks may count
    weights = np.asarray(check_weights(weights, X.shape[0], problem.dtype))
    return X, np.asarray(check_labels(np.asarray(y), X.shape[0], problem.n_classes)), weights


def _fill(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])])


@compiled("n_classes")
def _count(edges: jax.Array, block: Sequence[Array], n_classes: int) -> jax.Array:
    values, labels, weights = map(jnp.asarray, block)
    mass = by_class(labels, weights, n_classes)
    return lax.map(lambda own: count_bins(own[0], mass, own[1]), (values, edges[: len(values)]))


@compiled()
def _refit(
    problem: Problem, plan: Plan, status: jax.Array, counts: Any, totals: Any, finite: bool
) -> Planned:
    prior, tells = problem.class_prior(totals), plan.naive_bayes.gaps_tell
    model = NaiveBayes.from_counts(plan.edges, counts, prior, tells)
    status = first_status((jnp.logical_not(finite), Status.NON_FINITE), otherwise=status)
    return plan.replace(model=model), status
