"""A logistic regression on the boosted fits, which turns them into log-odds, in NumPy.

Least squares on class indicators finds nearly the direction that a logistic regression would, but
not its scale, and a fit near 0 or 1 is no such certainty. So the scale is fitted afterwards.

References
----------
Platt (1999), "Probabilistic outputs for support vector machines and comparisons to regularized
likelihood methods".
"""

import itertools
from collections.abc import Callable, Iterable

import numpy as np

from jaxsel._core.types import Array
from jaxsel._models.boosted import Links
from jaxsel._models.logistic import logistic_regression
from jaxsel.boosting.path import Path
from jaxsel.tables.training import Data

_EARLY_STEPS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24)  # where the scale of the fit changes fast
_ROUGH, _FINE = 1e-7, 1e-20  # gains in the mean loss at which Newton's method stops
_RIDGE = 1e-9
_LEAST_SPREAD = 1e-6  # a fit that varies less is a constant, with rounding


def fit_links(
    path: Path,
    fits_at: Callable[[np.ndarray | None], Iterable[Array]],
    rows: Data,
    *,
    fit_intercept: bool,
) -> Links:
    """Fit a link at a few steps up to the last, and one for the best model.

    ``fits_at`` gives the (n, t) fits of the training ``rows`` at each of some steps; for None, the
    one with each class at its best step.
    """
    last, best = int(path.n_steps.max()), None if path.best_step.ndim else int(path.best_step)
    doubling = 2 ** np.arange(5, max(last, 1).bit_length() + 1)
    steps = np.unique(np.minimum([*_EARLY_STEPS, *doubling, last, best or 0], last))
    fits = itertools.chain(fits_at(steps), fits_at(None) if best is None else ())
    classes, total = np.asarray(rows.y), rows.weights.sum(dtype=float)
    weights = rows.weights / total
    shares = (1 if rows.factors is None else rows.factors.astype(float)) / total
    matrices, solution = [], None
    for step, given in zip([*steps, None], fits, strict=False):
        fit = np.asarray(given, float)
        mean = weights @ fit if fit_intercept else np.full(fit.shape[1], 0.5)
        spread = np.sqrt(weights @ np.square(fit - mean))
        scale = np.where(spread > _LEAST_SPREAD, spread, np.inf)
        Z = np.column_stack([(fit - mean) / scale, np.full(len(fit), float(fit_intercept))])
        tolerance = _FINE if step in (best, 0) else _ROUGH
        solution = _regression(Z, classes, weights, weights * shares, solution, tolerance)
        slopes = solution[:-1] / scale[:, None]
        matrices.append(np.vstack([slopes, solution[-1] - mean @ slopes]))
    if best is not None:
        matrices.append(matrices[np.searchsorted(steps, best)])
    return Links(steps=steps, matrices=np.array(matrices, path.rss.dtype))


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
    # Labels are smoothed by Laplace's rule of succession, so separable classes have a best fit.
    counts = held**2 / np.maximum(np.bincount(classes, squares, len(own)), np.finfo(float).tiny)
    doubt = held / (counts + 2) / (len(own) - 1)
    swapped = np.minimum.outer(doubt, doubt) * ~own  # both ways, so that no class's share changes
    swapped /= np.maximum(held, np.finfo(float).tiny)[:, None]
    targets = (swapped + np.diag(1 - swapped.sum(axis=1)))[classes]
    # A class may draw on the fits of the others, as far as a standard normal prior lets it.
    ridge = np.vstack([_RIDGE + (1 - np.eye(t)) * squares.sum(), np.zeros(t)])
    return logistic_regression(Z, targets, weights, ridge=ridge, tolerance=tolerance, start=start)
