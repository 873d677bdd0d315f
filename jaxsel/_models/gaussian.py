"""A Gaussian graphical model: how its edges are numbered, and its density of observed cells.

Given a row's observed cells, its gaps M are Gaussian with the covariance ``C = inv(Theta_MM)``.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jaxsel._core.types import Array

_BLOCK_ELEMENTS = 2**20


class Gaussian(NamedTuple):
    """A mean, and a precision matrix."""

    mean: np.ndarray
    precision: np.ndarray


def _counts(gaps: np.ndarray) -> np.ndarray:
    """Return the number of gaps in each row, in a time that follows the gaps."""
    return np.bincount(np.flatnonzero(gaps) // max(gaps.shape[1], 1), minlength=len(gaps))


def conditionals(precision: np.ndarray, gaps: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield blocks of rows with equally many gaps: the rows, their (r, m) gaps, and each C."""
    counts = _counts(gaps)
    for count in np.unique(counts[counts > 0]):
        rows = np.flatnonzero(counts == count)
        for block in np.array_split(rows, -(-len(rows) * count**2 // _BLOCK_ELEMENTS)):
            M = np.nonzero(gaps[block])[1].reshape(len(block), count)
            yield block, M, np.linalg.inv(precision[M[:, :, None], M[:, None]])


def filled(model: Gaussian, X: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return each row's log-density, the centred and filled rows, and the weighted sum of C."""
    gaps, precision, p = np.isnan(X), model.precision, X.shape[1]
    Z = X - model.mean
    Z[gaps] = 0
    pull, unknown = Z @ precision, np.zeros(p * p)
    log_det = np.full(len(X), 2 * np.log(np.diag(np.linalg.cholesky(precision))).sum())
    for rows, M, C in conditionals(precision, gaps):
        Z[rows[:, None], M] = -np.einsum("rab,rb->ra", C, pull[rows[:, None], M])
        log_det[rows] += np.linalg.slogdet(C)[1]
        cells = (M[:, :, None] * p + M[:, None]).ravel()
        unknown += np.bincount(cells, (C * weights[rows, None, None]).ravel(), p * p)
    constant = (p - _counts(gaps)) * math.log(2 * math.pi)
    return (log_det - np.einsum("ij,ij->i", Z, pull) - constant) / 2, Z, unknown.reshape(p, p)


def log_densities(model: Gaussian, X: np.ndarray) -> np.ndarray:
    """Return the log-density of each row's observed cells, in the columns that have a precision."""
    (live,) = np.nonzero(np.diag(model.precision))
    precision = model.precision[np.ix_(live, live)].astype(float)
    X = X if len(live) == X.shape[1] else X[:, live]
    return filled(Gaussian(model.mean[live].astype(float), precision), X, np.zeros(len(X)))[0]


def pair_of(edge: Array | int, p: int) -> np.ndarray:
    """Return the two columns that each edge joins, along a new last axis."""
    ends = np.cumsum(np.arange(p - 1, 0, -1))
    first = np.searchsorted(ends, edge, side="right")
    return np.stack([first, edge - ends[first] + p], axis=-1)
