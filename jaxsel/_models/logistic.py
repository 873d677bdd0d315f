"""A small logistic regression in NumPy, for where a kernel would cost a compilation."""

import numpy as np
import scipy.sparse.linalg
from scipy.special import log_softmax, softmax

_MOST_ITERATIONS, _MOST_HALVINGS = 100, 30


def by_class(scores: np.ndarray) -> np.ndarray:
    """Give (m, 1) log-odds a column of zeros for the first class."""
    return np.pad(scores, ((0, 0), (int(scores.shape[1] == 1), 0)))


def logistic_regression(
    Z: np.ndarray,
    targets: np.ndarray,
    weights: np.ndarray,
    *,
    ridge: np.ndarray,
    tolerance: float,
    start: np.ndarray | None = None,
) -> np.ndarray:
    """Fit (n, k) columns to (n, classes) probabilities, by Newton-CG.

    The result has the (k, t) shape of ``ridge``; for two classes t is 1. The fit ends when a step
    promises to gain less than ``tolerance``.
    """
    t, weighted = ridge.shape[1], Z.T * weights

    def loss(matrix: np.ndarray) -> float:
        log_losses = -np.sum(targets * log_softmax(by_class(Z @ matrix), axis=1), axis=1)
        return float(weights @ log_losses + np.sum(ridge * matrix**2) / 2)

    def pulled_back(slopes: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        return (weighted @ slopes[:, -t:] + ridge * matrix).ravel()

    def curvature(flat: np.ndarray) -> np.ndarray:
        change = P * by_class(Z @ (direction := flat.reshape(ridge.shape)))
        return pulled_back(change - P * change.sum(axis=1, keepdims=True), direction)

    matrix = np.zeros(ridge.shape) if start is None else start
    value = loss(matrix)
    hessian = scipy.sparse.linalg.LinearOperator((matrix.size,) * 2, curvature, dtype=float)
    for _ in range(_MOST_ITERATIONS):
        P = softmax(by_class(Z @ matrix), axis=1)
        gradient = pulled_back(P - targets, matrix)
        step = scipy.sparse.linalg.cg(hessian, gradient, rtol=0.05, atol=1e-14, maxiter=200)[0]
        if not gradient @ step > tolerance:
            break
        for length in 0.5 ** np.arange(_MOST_HALVINGS):
            if (new := loss(trial := matrix - length * step.reshape(ridge.shape))) <= value + 1e-14:
                break
        matrix, value = trial, new
    return matrix
