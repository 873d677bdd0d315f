"""Folds for a choice made inside a fit, as weights, so that all of them share one program."""

from collections.abc import Iterator

import numpy as np
import scipy.sparse
import scipy.stats

from jaxsel._core.types import SparseMatrix

N_FOLDS = 5
_ROWS_AT_A_TIME = 4096


def held_out_weights(
    X: np.ndarray | SparseMatrix, labels: np.ndarray, weights: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the weight that each fold holds out of every row. Folds are stratified by class.

    Copies of a row stay together, as a model that has seen one knows the others. In a table so
    discrete that equal rows are to be expected, they are spread over the folds like any other rows.
    """
    rows = np.flatnonzero(weights)
    _, first, pattern = np.unique(_keys(X)[rows], return_index=True, return_inverse=True)
    has_copies = np.bincount(pattern, weights[rows]).max() > 1
    if has_copies and _is_discrete(X, rows, weights):
        order, sizes = np.argsort(labels[rows], kind="stable"), weights[rows].astype(float)
        pattern = np.arange(len(rows))
    else:
        order, sizes = np.lexsort((first, labels[rows][first])), np.ones(len(first))
    ends = np.empty(len(order))
    ends[order] = np.cumsum(sizes[order])
    for fold in range(N_FOLDS):
        before, after = (
            x // N_FOLDS + np.clip(x % N_FOLDS - fold, 0, 1) for x in (ends - sizes, ends)
        )
        held = np.zeros_like(weights)
        held[rows] = np.clip((after - before) / sizes, 0, 1)[pattern] * weights[rows]
        if held.any() and (weights - held).any():
            yield held


def _keys(X: np.ndarray | SparseMatrix) -> np.ndarray:
    """Return a number for each row that only its copies share."""
    salt = np.random.default_rng(0).integers(2**63, size=X.shape[1], dtype=np.uint64) * 2 + 1

    def bits(values: np.ndarray) -> np.ndarray:
        whole = np.nan_to_num(values.astype(float) + 0.0, nan=np.inf).view(np.uint64)
        return whole ^ (whole >> 32)

    if scipy.sparse.issparse(X):
        hashed = scipy.sparse.csr_array(X, copy=True)
        hashed.data = bits(hashed.data)
        return hashed @ salt
    starts = range(0, X.shape[0], _ROWS_AT_A_TIME)
    return np.concatenate([bits(X[start : start + _ROWS_AT_A_TIME]) @ salt for start in starts])


def _is_discrete(X: np.ndarray | SparseMatrix, rows: np.ndarray, weights: np.ndarray) -> bool:
    """Tell whether a typical row would have a copy by chance, were the columns independent."""
    room, rows = np.log(weights.sum()), rows[:: len(rows) // _ROWS_AT_A_TIME + 1]
    sample = X[rows] if isinstance(X, np.ndarray) else X[rows].tocsc()
    for j in range(X.shape[1]):
        column = sample[:, j] if isinstance(sample, np.ndarray) else sample[:, [j]].toarray()[:, 0]
        shares = np.bincount(np.unique(column, return_inverse=True)[1], weights[rows])
        if (room := room - scipy.stats.entropy(shares)) < 0:
            return False
    return True
