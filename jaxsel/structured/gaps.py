"""The Gaussian likelihood of the cells that were observed, in NumPy.

Given a row's observed cells, its gaps M are Gaussian with the covariance ``C = inv(Theta_MM)``.
Filling them with their conditional means, and adding C to the products, gives the covariance S
that complete rows are expected to have. The gradient of the likelihood is that of complete rows
with this S. So where it is zero, a fit to S is also the fit to what was observed.

References
----------
Little and Rubin (2002), "Statistical Analysis with Missing Data", on the multivariate normal.
"""

import dataclasses
import functools
from typing import NamedTuple, Self

import numpy as np
import scipy.linalg

from jaxsel._models.gaussian import Gaussian, conditionals, filled

_MOST_ITERATIONS, _MOST_HALVINGS = 100, 30
_STEERING_PATTERNS = 64  # of gaps, whose information is enough to aim a step


class Expected(NamedTuple):
    """The moments that complete rows are expected to have."""

    loss: float  # minus twice the mean log-density of the observed cells
    shift: np.ndarray  # of the mean, from the model's
    products: np.ndarray  # about the model's mean
    unknown: np.ndarray  # the mean of C


@dataclasses.dataclass(frozen=True)
class Observed:
    """Standardised rows of positive weight, with NaN for gaps, and 0 for a constant column."""

    Z: np.ndarray
    weights: np.ndarray  # which sum to 1
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def of(cls, X: np.ndarray, weights: np.ndarray) -> Self:
        """Standardise each column by its observed cells."""
        X, w = X[weights > 0].astype(float), weights[weights > 0] / weights.sum(dtype=float)
        seen = ~np.isnan(X)
        share = np.maximum(w @ seen, np.finfo(float).tiny)
        first = np.nan_to_num(np.fmin.reduce(X))  # taking it off makes a constant exactly zero
        mean = first + w @ np.nan_to_num(X - first) / share
        scale = np.sqrt(w @ np.nan_to_num(X - mean) ** 2 / share)
        return cls((X - mean) / np.where(scale > 0, scale, 1), w / w.sum(), mean, scale)

    def columns(self, columns: np.ndarray) -> Self:
        """Return some of the columns."""
        return type(self)(self.Z[:, columns], self.weights, self.mean[columns], self.scale[columns])

    def correlations(self, columns: np.ndarray) -> tuple[np.ndarray, int]:
        """Return those of some columns over the rows that hold them all, and how many those are."""
        Z = self.Z[:, columns]
        if not (rows := ~np.isnan(Z).any(axis=1)).any():
            return np.zeros((len(columns),) * 2), 0
        return self.of(Z[rows], self.weights[rows]).filled_correlations(), int(rows.sum())

    def filled_correlations(self) -> np.ndarray:
        """Return the correlations with means in the gaps, which are too weak."""
        Z = np.nan_to_num(self.Z) * np.sqrt(self.weights)[:, None]
        Z /= np.maximum(np.linalg.norm(Z, axis=0), np.finfo(float).tiny)
        return Z.T @ Z

    def expected(self, model: Gaussian) -> Expected:
        """Take the E-step of the EM algorithm."""
        densities, Z, unknown = filled(model, self.Z, w := self.weights)
        return Expected(-2 * w @ densities, w @ Z, (Z.T * w) @ Z + unknown, unknown)

    @functools.cached_property
    def _patterns(self) -> tuple[np.ndarray, np.ndarray]:
        """The distinct masks of a row's gaps, and the weight of each."""
        gaps, pattern = np.unique(np.isnan(self.Z), axis=0, return_inverse=True)
        return gaps, np.bincount(pattern, self.weights)

    def information(self, model: Gaussian, edges: np.ndarray, *, rough: bool = False) -> np.ndarray:
        """Return the loss's expected Hessian in the diagonal and the edges.

        A row's filled cells have the covariance ``V = W - C``, for ``W = inv(Theta)``. It adds
        ``V_ik V_jl + V_il V_jk`` for the entries ij and kl. Only the term with two C needs a loop.
        """
        (gaps, shares), floor = self._patterns, 1e-9
        if rough and len(gaps) > _STEERING_PATTERNS:
            levels = (np.arange(_STEERING_PATTERNS) + 0.5) / _STEERING_PATTERNS
            some, counts = np.unique(np.searchsorted(shares.cumsum(), levels), return_counts=True)
            gaps, shares, floor = gaps[some], counts / _STEERING_PATTERNS, 0.2 / _STEERING_PATTERNS
        W, (i, j) = np.linalg.inv(model.precision), _entries(len(model.mean), edges)
        total, unknown, place = np.zeros((len(i),) * 2), np.zeros_like(W), np.zeros(len(W), int)
        for block in conditionals(model.precision, gaps):
            for row, M, C in zip(*block, strict=True):
                (own,), place[M] = np.nonzero(gaps[row, i] & gaps[row, j]), np.arange(len(M))
                total[own[:, None], own] += shares[row] * _paired(C, place[i[own]], place[j[own]])
                unknown[M[:, None], M] += shares[row] * C
        total += _paired(W - unknown, i, j) - _paired(unknown, i, j)
        copies = np.where(i == j, 1, 2)
        # A trace of what complete rows would tell keeps it invertible where these tell nothing.
        return np.outer(copies, copies) / 2 * (total + floor * _paired(W, i, j))

    def fit(self, start: Gaussian, edges: np.ndarray, tolerance: float) -> Gaussian:
        """Maximise the likelihood on a graph by Fisher scoring, until a step gains too little."""
        i, j = _entries(len(start.mean), edges)
        on_graph = np.zeros_like(start.precision, bool)
        on_graph[i, j] = on_graph[j, i] = True
        # The diagonal takes over the entries off the graph, so the start stays positive definite.
        lost = np.abs(start.precision * ~on_graph).sum(axis=1)
        model = Gaussian(start.mean, start.precision * on_graph + np.diag(lost))
        now = self.expected(model)
        for _ in range(_MOST_ITERATIONS):
            W, change = np.linalg.inv(model.precision), np.zeros_like(model.precision)
            gradient = np.where(i == j, 1, 2) * (now.products - W)[i, j]
            step = np.linalg.solve(self.information(model, edges, rough=True), gradient)
            change[i, j] = change[j, i] = -step
            shift = W @ scipy.linalg.lstsq(W - now.unknown, now.shift)[0]
            gain = gradient @ step + 2 * now.shift @ model.precision @ shift
            if gain < tolerance:
                break
            for size in 0.5 ** np.arange(_MOST_HALVINGS):
                trial = Gaussian(model.mean + size * shift, model.precision + size * change)
                if np.linalg.eigvalsh(trial.precision)[0] > 0:
                    after = self.expected(trial)
                    if after.loss < now.loss - size * gain / 4:
                        model, now = trial, after
                        break
            else:
                break
        return model


def _entries(p: int, edges: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the row and the column of each parameter: the diagonal, then the (k, 2) edges."""
    return np.append(np.arange(p), edges[:, 0]), np.append(np.arange(p), edges[:, 1])


def _paired(V: np.ndarray, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    across = V[i[:, None], j]
    return V[i[:, None], i] * V[j[:, None], j] + across * across.T
