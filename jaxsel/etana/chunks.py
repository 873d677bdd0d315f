"""Counting a stream of rows into bins that a sample has fixed."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from jax import lax

from jaxsel._core.checks import check_weights, is_traced
from jaxsel._core.compiling import compiled
from jaxsel._core.sizes import power_of_two
from jaxsel._core.status import Status, first_status
from jaxsel.etana.bins import count_bins
from jaxsel.etana.problem import Problem, by_class, check_labels
from jaxsel.etana.survey import Survey, estimates

_BLOCK_ELEMENTS = 2**20


def recount(problem: Problem, found: Survey, chunks: Iterable[Any]) -> Survey:
    """Replace a survey's counts by those of all the chunks."""
    if is_traced(found):
        raise ValueError("chunks are read on the host; drop them under jit, vmap or grad.")
    columns, edges = np.asarray(found.plan.columns), found.plan.edges
    # Blocks have one shape, so that chunks of any length share a program.
    width = min(power_of_two(int(np.count_nonzero(columns >= 0))), len(columns))
    columns, size = columns[:width], max(_BLOCK_ELEMENTS // width, 1)
    counts, totals = np.zeros(found.counts.shape), np.zeros(problem.n_classes)
    finite = True
    for number, chunk in enumerate(chunks):
        try:
            X, labels, weights = _check_chunk(chunk, problem)
        except ValueError as error:
            raise ValueError(f"chunk {number}: {error}") from None
        length = min(size, power_of_two(len(labels), least=256))
        for first in range(0, len(labels), length):
            rows = slice(first, first + length)
            values = X[rows][:, columns.clip(min=0)]
            values = values.toarray() if scipy.sparse.issparse(values) else values
            values = np.where(columns[:, None] >= 0, values.T, np.nan).astype(edges.dtype)
            finite &= not np.any(np.isinf(values) & (weights[rows] > 0)[None])
            block: Any = [_fill(part, length) for part in (values, labels[rows], weights[rows])]
            counts[:width] += np.asarray(_count(edges, block, n_classes=problem.n_classes))
        totals += np.bincount(labels, weights, problem.n_classes)
    if not totals.any():
        raise ValueError("chunks is empty; a generator can be read only once.")
    return _with_counts(
        problem, found, counts.astype(edges.dtype), totals.astype(edges.dtype), finite
    )


def _check_chunk(chunk: Any, problem: Problem) -> tuple[Any, np.ndarray, np.ndarray]:
    if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3):
        raise ValueError("it must be (X, y) or (X, y, weights).")
    X, y, weights = chunk[0], chunk[1], chunk[2] if len(chunk) == 3 else None
    X = X.tocsr() if scipy.sparse.issparse(X) else np.asarray(X)
    if X.shape[1:] != (len(problem.always),):
        raise ValueError(f"X has shape {X.shape}, but needs {len(problem.always)} columns.")
    weights = np.asarray(check_weights(weights, X.shape[0], problem.costs.dtype))
    return X, check_labels(np.asarray(y), X.shape[0], problem.n_classes), weights


def _fill(array: np.ndarray, length: int) -> np.ndarray:
    return np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])])


@compiled("n_classes")
def _count(edges: jax.Array, block: list[jax.Array], n_classes: int) -> jax.Array:
    values, labels, weights = block
    mass = by_class(labels, weights, n_classes)
    return lax.map(lambda own: count_bins(own[0], mass, own[1]), (values, edges[: len(values)]))


@compiled()
def _with_counts(problem: Problem, found: Survey, counts: Any, totals: Any, finite: bool) -> Survey:
    return Survey(
        plan=found.plan.replace(**estimates(problem, found.plan.edges, counts, totals)),
        counts=counts,
        class_totals=totals,
        status=first_status((jnp.logical_not(finite), Status.NON_FINITE), otherwise=found.status),
    )
