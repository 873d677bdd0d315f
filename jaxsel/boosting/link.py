"""A logistic regression on the boosted fits, which turns them into log-odds, in NumPy.

Least squares on class indicators finds nearly the direction that a logistic regression would, but
not its scale, and a fit near 0 or 1 is no such certainty. So the scale is fitted afterwards.

References
----------
Platt (1999), "Probabilistic outputs for support vector machines and comparisons to regularized
likelihood methods".
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxsel._models.logistic import logistic_regression

_EARLY_STEPS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24)  # where the scale of the fit changes fast
_ROUGH, _FINE = 1e-7, 1e-20  # gains in the mean loss at which Newton's method stops
_RIDGE = 1e-9
_LEAST_SPREAD = 1e-6  # a fit that varies less is a constant, with rounding


class Links(NamedTuple):
    """Matrices of shape (t + 1, t) that take t fits and a 1 to log-odds; for two classes t is 1."""

    steps: np.ndarray
    matrices: np.ndarray  # one for each of those steps, and a last for the best model


def link_at(links: Links, step: int | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the slopes and the intercepts at a step, interpolated between the fitted ones."""
    steps, matrices = links
    matrix = matrices[-1]
    if step is not None:
        before, share = divmod(float(np.interp(step, steps, np.arange(len(steps)))), 1)
        matrix = (1 - share) * matrices[int(before)] + share * matrices[int(before) + 1]
    return matrix[:-1], matrix[-1]


def fit_links(
    fits_at: Callable[[int | None], np.ndarray],
    classes: np.ndarray,
    weights: np.ndarray,
    factors: np.ndarray | None,
    *,
    last: int,
    best: int | None,
    centre: bool,
) -> Links:
    """Fit a link at a few steps up to the last, and for the best model.

    ``fits_at`` gives the (n, t) fits of the training rows, and ``factors`` is the relative part of
    the weights. ``best`` is None if each class has a best step of its own.
    """
    doubling = 2 ** np.arange(5, max(last, 1).bit_length() + 1)
    steps = np.unique(np.minimum([*_EARLY_STEPS, *doubling, last, best or 0], last))
    total = weights.sum(dtype=float)
    weights, shares = weights / total, (1 if factors is None else factors.astype(float)) / total
    matrices, solution = [], None
    for step in [*steps.tolist(), None]:
        fits = fits_at(step).astype(float)
        mean = weights @ fits if centre else np.full(fits.shape[1], 0.5)
        spread = np.sqrt(weights @ np.square(fits - mean))
        scale = np.where(spread > _LEAST_SPREAD, spread, np.inf)
        Z = np.column_stack([(fits - mean) / scale, np.full(len(fits), float(centre))])
        tolerance = _FINE if step in (best, None, 0) else _ROUGH
        solution = _regression(Z, classes, weights, weights * shares, solution, tolerance)
        slopes = solution[:-1] / scale[:, None]
        matrices.append(np.vstack([slopes, solution[-1] - mean @ slopes]))
    if best is not None:
        matrices[-1] = matrices[steps.tolist().index(best)]
    return Links(steps, np.array(matrices))


def _regression(
    Z: np.ndarray,
    classes: np.ndarray,
    weights: np.ndarray,
    squares: np.ndarray,
    start: np.ndarray | None,
    tolerance: float,
) -> np.ndarray:
    """Minimise the log-loss by Newton's method; the weights' ``squares`` give Kish's sizes."""
    t = Z.shape[1] - 1
    own, held = np.eye(max(t, 2)) > 0, np.bincount(classes, weights, max(t, 2))
    # Each class keeps the doubt that Laplace's rule leaves, so separable classes have a best fit.
    counts = held**2 / np.maximum(np.bincount(classes, squares, len(own)), np.finfo(float).tiny)
    doubt = held / (counts + 2) / (len(own) - 1)
    swapped = np.minimum.outer(doubt, doubt) * ~own  # both ways, so that no class's share changes
    swapped /= np.maximum(held, np.finfo(float).tiny)[:, None]
    targets = (swapped + np.diag(1 - swapped.sum(axis=1)))[classes]
    # A class may draw on the fits of the others, as far as a standard normal prior lets it.
    ridge = np.vstack([_RIDGE + (1 - np.eye(t)) * squares.sum(), np.zeros(t)])
    return logistic_regression(Z, targets, weights, ridge=ridge, tolerance=tolerance, start=start)
