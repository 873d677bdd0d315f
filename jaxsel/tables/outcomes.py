"""The targets as the quick tests of `screening` should see them, which all fit by least squares."""

import numpy as np

from jaxsel._models.survival import RiskSets
from jaxsel.tables.training import Data

_FAR = 3.0  # interquartile ranges beyond the quartiles: Tukey's outer fences


def outcomes(data: Data) -> np.ndarray:
    """Return a regression's (n, t) targets, less what the loss or the offset accounts for."""
    assert data.y is not None
    y, weights, options = data.y.reshape(len(data.y), -1), data.weights, data.options
    if options.is_survival:
        return _martingale_residuals(data)[:, None]
    if options.is_robust:
        low, high = np.quantile(y, [0.25, 0.75], axis=0, weights=weights, method="inverted_cdf")
        reach = np.where(high > low, _FAR * (high - low), np.inf)
        return y.clip(low - reach, high + reach)
    if (exposure := exposures(data)) is None:
        return y
    return y - exposure * (weights @ y) / (weights @ exposure)


def exposures(data: Data) -> np.ndarray | None:
    """Return what an offset multiplies each of the (n, t) means by, up to a factor; or None."""
    if data.offset is None or data.options.link != "log":
        return None
    offset = data.offset.reshape(len(data.offset), -1).astype(float)
    return np.exp((offset - offset[data.weights > 0].max(axis=0)).clip(-700, 0))


def _martingale_residuals(data: Data) -> np.ndarray:
    """Return each row's event less the number expected of it, under a model without features."""
    assert data.y is not None
    (event, time), z = data.y.T, np.zeros(len(data.y)) if data.offset is None else data.offset
    sets = RiskSets(data.y, data.weights, data.counts)
    logs = np.append(-np.inf, sets.log_hazard(z))[np.searchsorted(sets.times, time, side="right")]
    return np.where(data.weights > 0, event - np.exp(np.where(data.weights > 0, logs + z, 0)), 0)
