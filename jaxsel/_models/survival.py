"""Times to an event, in NumPy: reading them, a model's baseline hazard, and its concordance."""

from typing import Any

import numpy as np

from jaxsel._core.checks import check_plain
from jaxsel._core.notices import warn
from jaxsel._core.pytree import Record
from jaxsel._core.types import ArrayLike

_FORM = "a structured array of (event, time), as in scikit-survival, or two such columns"
_NUMBERS = (
    "y must hold a flag and a number in every row, with none missing; turn dates and durations "
    "into numbers, such as days, and words into true for an event."
)


def read_survival(y: Any) -> np.ndarray:
    """Return checked (n, 2) columns of (event, time)."""
    check_plain("y", y)
    try:
        given = np.asarray(y)
    except TypeError:  # a frame whose columns have no common type
        raise ValueError(_NUMBERS) from None
    if names := given.dtype.names:
        parts = sorted((given[name] for name in names), key=lambda part: part.dtype != bool)
    else:
        parts = list(given.T) if given.ndim == 2 else []
    if len(parts) != 2 or parts[0].ndim != 1:
        raise ValueError(f"y has shape {given.shape}, but the Cox loss needs {_FORM}.")
    if any(part.dtype.kind in "mM" for part in parts):
        raise ValueError(_NUMBERS)
    try:
        event, time = (part.astype(float) for part in parts)
    except (TypeError, ValueError):
        raise ValueError(_NUMBERS) from None
    for row in np.flatnonzero(~np.isfinite(event + time))[:1]:
        raise ValueError(f"y holds NaN or infinity, in row {row}.")
    for row in np.flatnonzero((event != 0) & (event != 1))[:1]:
        swapped = "; its columns seem to be swapped" * bool(np.isin(time, (0, 1)).all())
        raise ValueError(
            f"y holds the event {event[row]:g} in row {row}, but its first column must be 1 or "
            f"true for an event and 0 for a censored row, and its second the time{swapped}."
        )
    for row in np.flatnonzero(time < 0)[:1]:
        raise ValueError(f"y holds the negative time {time[row]:g}, in row {row}.")
    return np.column_stack([event, time])


def require_events(y: np.ndarray, weights: np.ndarray) -> None:
    """Refuse rows that are all censored, from which nothing can be learnt."""
    if not np.any(y[:, 0] * weights > 0):
        raise ValueError("y holds no events: every row that has weight is censored.")


class RiskSets:
    """The rows at risk at each of the distinct ``times`` of an event, from the earliest on.

    A row with a count of c stands for c tied rows.
    """

    def __init__(self, y: np.ndarray, weights: np.ndarray, counts: np.ndarray) -> None:
        (kept,) = np.nonzero(weights)
        self.order = kept[np.lexsort((y[kept, 0], -y[kept, 1]))]
        (event, time), self.weights = y[self.order].T, weights[self.order].astype(float)
        (self.events,) = np.nonzero(event)
        times, self.firsts = np.unique(-time[self.events], return_index=True)
        self.times, self.ends = -times[::-1], np.searchsorted(-time, times, side="right") - 1
        self.n_tied = np.maximum(np.add.reduceat(counts[self.order][self.events], self.firsts), 1)

    def log_hazard(self, z: np.ndarray) -> np.ndarray:
        """Return the log cumulative hazard at the `times`, of a row whose linear predictor is 0.

        Each of d tied events adds ``1 / (R - l D / d)``, for the sums R and D of ``exp(z)`` over
        those at risk and those who fail (Efron, 1977). Without ties this is Breslow's estimator.
        """
        from scipy.special import digamma

        logs, d = z[self.order] + np.log(self.weights), self.n_tied
        at_risk = np.logaddexp.accumulate(logs)[self.ends]
        share = np.exp(np.logaddexp.reduceat(logs[self.events], self.firsts) - at_risk)
        m = d / share.clip(1e-6, 1)  # below that share, ties change nothing and the digits are gone
        spread = np.where(d > 1, (digamma(m + 1) - digamma(m - d + 1)) * m / d, 1)
        failing = np.add.reduceat(self.weights[self.events], self.firsts)
        return np.logaddexp.accumulate((np.log(failing * spread) - at_risk)[::-1])


class Baseline(Record):
    """The baseline hazard of each model on a path."""

    times: np.ndarray  # (m,), at which it steps
    log_hazard: np.ndarray  # (models, m), cumulative
    horizon: float  # the longest time for which any row was followed

    def survival(self, model: ArrayLike, z: np.ndarray, times: ArrayLike | None) -> np.ndarray:
        """Return ``exp(-H(t) exp(z))``, for (n,) predictors z, and one model or one for each."""
        at = self.times if times is None else np.atleast_1d(np.asarray(times, float))
        if at.ndim != 1 or not np.all((at >= 0) & (at <= self.horizon)):
            raise ValueError(
                f"times must be a list of numbers from 0 to {self.horizon:g}, the longest time "
                "for which a training row was followed."
            )
        steps = np.searchsorted(self.times, at, side="right") - 1
        logs = np.where(steps >= 0, self.log_hazard[:, steps], -np.inf)[np.atleast_1d(model)]
        with np.errstate(over="ignore"):
            return np.exp(-np.exp(logs + z[:, None])).astype(z.dtype)


def concordance(y: np.ndarray, risk: np.ndarray, weights: np.ndarray) -> float:
    """Return Harrell's C: the share of comparable pairs in which the riskier row failed first.

    A pair is comparable if one row failed while the other lived on, or was censored just then. A
    tie in risk counts half. Pairs are counted a binary digit of the risk's rank at a time, which
    takes log n sorts.
    """
    order = np.lexsort((y[:, 0], -y[:, 1]))  # so that a row is compared with those before it
    (event, time), w = y[order].T, weights[order].astype(float)
    rank = np.unique(risk[order], return_inverse=True)[1]
    turn = np.cumsum(np.append(True, (time[1:] != time[:-1]) | (event[1:] != event[:-1])))

    def pairs(kind: np.ndarray, failing: np.ndarray, others: np.ndarray) -> float:
        """Weigh the pairs of an event and a row that outlived it, within each kind of row."""
        by_kind = np.argsort(kind, kind="stable")
        keys, step = (kind * (len(w) + 1) + turn)[by_kind], len(w) + 1
        sums = np.append(0, np.cumsum((w * others)[by_kind]))
        before = (
            sums[np.searchsorted(keys, keys)] - sums[np.searchsorted(keys, keys // step * step)]
        )
        return float((w * event * failing)[by_kind] @ before)

    every = np.ones(len(w))
    if not (comparable := pairs(0 * rank, every, every)):
        warn("concordance is undefined, as no event in y is outlived by another row.")
        return np.nan
    digits = ((rank >> k + 1, rank >> k & 1) for k in range(int(rank.max()).bit_length()))
    agreeing = sum(pairs(higher, digit, 1 - digit) for higher, digit in digits)
    return (agreeing + pairs(rank, every, every) / 2) / comparable
