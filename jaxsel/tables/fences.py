"""Finding the values of a column that are not measurements, such as 99999 for "unknown".

A column's *fences* lie several times its range beyond its ends, and further if its tail is heavy.
A value outside the fences that the other values set is *stray*, in training or at prediction.

References
----------
Tukey (1977), "Exploratory Data Analysis", on fences.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from jaxsel.tables.containers import is_resident, take_columns
from jaxsel.tables.limits import in_blocks
from jaxsel.tables.screening import Subsample, known_mean
from jaxsel.tables.types import Codes

FEWEST_OBSERVATIONS = 20  # fewer say nothing about the values to come
FENCE = 5  # the least distance from a column's end to its fence, in multiples of its range
# A heavy tail's distance is this number to the power of its leverage: 11 at 0.1, 1300 at 0.3.
_HEAVY_FENCE = np.exp(24.0)
_WIDEST_BREAK = 100  # the most of that distance, for a value among the training rows
FAR = 6  # interquartile ranges beyond the quartiles: 8.8 standard deviations of a normal column
_SUSPECT = 4  # the same, for a first look at a few rows, whose quartiles are rough
_SUSPECT_IF_FLAT = 24  # and for a column that is nearly all one value
GLANCED_ROWS = 128  # in that first look
REPEATS = 5  # rows with one and the same far value, which a real tail would hardly give
# More strays than this, in share and in distinct values, are a second population.
_MOST_STRAY_SHARE, _MOST_CODES = 0.05, 10
_MOST_ROUNDS = 32

UNBOUNDED = np.array([[-np.inf], [-np.inf], [np.inf], [np.inf]])


def strays_of(column: np.ndarray, rows: Subsample) -> np.ndarray:
    """Return the mask of an (n, 1) column's strays, however many they are."""
    own = dataclasses.replace(rows, codes=column, y=None)
    if rows.n_observations < FEWEST_OBSERVATIONS:
        return np.zeros(len(column), bool)
    with np.errstate(all="ignore"):
        bottom, top = column_ends(own)
        if not len(far_reaching(column[own.draw(GLANCED_ROWS)], top > bottom, bottom, top)):
            return np.zeros(len(column), bool)
        own = own.take(np.flatnonzero(own.weights))
        Z = own.columns(np.zeros(1, int))
        bounds = fences_without_strays(Z, bulk_of(Z, own.shares), own)
    return ((column < bounds[0]) | (column > bounds[3]))[:, 0] & (rows.weights > 0)


def are_a_population(share: np.ndarray, n_values: np.ndarray) -> np.ndarray:
    """Tell whether strays are too many, and too varied, to be codes or slips."""
    return (share > _MOST_STRAY_SHARE) & (n_values > _MOST_CODES)


def fences_from(
    bottom: np.ndarray,
    top: np.ndarray,
    mean: np.ndarray,
    variance: np.ndarray,
    n: float | np.ndarray,
    widest: float = np.inf,
) -> np.ndarray:
    """Return the (4, k) bounds that keep some values, and what may plausibly follow them.

    The share of the variance that the furthest row holds, its leverage, is near 0 for many rows
    with light tails. It nears 1 for heavy tails, for nearly constant columns and for few rows,
    which are just the cases in which a new value may well dwarf all earlier ones.
    """
    leverage = np.fmin(np.maximum(top - mean, mean - bottom) ** 2 / (n * variance), 1)
    room = (top - bottom) * np.clip(_HEAVY_FENCE**leverage, FENCE, widest)
    bounds = UNBOUNDED.repeat(len(top), axis=1)
    is_set = (room > 0) & np.isfinite(room) & (n >= FEWEST_OBSERVATIONS)
    bounds[0, is_set], bounds[3, is_set] = (bottom - room)[is_set], (top + room)[is_set]
    return bounds


def fences_of(Z: np.ndarray, rows: Subsample, widest: float = np.inf) -> np.ndarray:
    """Return the fences of dense columns, in which NaN marks what to leave out."""
    mean = known_mean(Z, shares := rows.shares)
    variance, n = known_mean((Z - mean) ** 2, shares), rows.n_observations * (shares @ ~np.isnan(Z))
    return fences_from(np.fmin.reduce(Z), np.fmax.reduce(Z), mean, variance, n * (1 + 1e-9), widest)


def column_ends(rows: Subsample) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's least and greatest value."""
    codes = rows.codes
    if is_resident(codes):
        summary = codes.summary(rows.weights)
        return summary.bottom.astype(float), summary.top.astype(float)
    if isinstance(codes, np.ndarray):
        where = True if rows.weights.all() else rows.weights[:, None] > 0
        bottom, top = (f.reduce(codes, where=where, initial=np.nan) for f in (np.fmin, np.fmax))
    else:
        codes = codes if rows.weights.all() else codes[np.flatnonzero(rows.weights)]
        bottom, top = (f(axis=0).toarray().ravel() for f in (codes.nanmin, codes.nanmax))
    return bottom.astype(float), top.astype(float)


def column_moments(rows: Subsample) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and variance, without its gaps."""
    codes, shares, (n, p) = rows.codes, rows.shares, rows.codes.shape
    if is_resident(codes):
        summary = codes.summary(rows.weights)
        return summary.mean.astype(float), summary.variance.astype(float)
    mean, variance = np.zeros((2, p))
    if isinstance(codes, np.ndarray):
        for own in in_blocks(np.arange(p), n):
            Z = codes[:, own[0] : own[-1] + 1].astype(float)
            mean[own] = known_mean(Z, shares)
            variance[own] = known_mean(np.square(Z - mean[own], out=Z), shares)
        return mean, variance
    cells = codes.tocoo()
    share, is_known = shares[cells.row], ~np.isnan(cells.data)

    def average(values: np.ndarray) -> np.ndarray:
        total = np.bincount(cells.col, share * np.where(is_known, values, 0), p)
        return total / (1 - np.bincount(cells.col, share * ~is_known, p))

    mean = np.nan_to_num(average(cells.data))
    zeros = (1 - average(np.ones(len(share)))).clip(0) * mean**2
    return mean, average((cells.data - mean[cells.col]) ** 2) + zeros


class _Bulk(NamedTuple):
    """The quartiles of some columns, and the unit in which a value's distance from them counts."""

    low: np.ndarray
    high: np.ndarray
    width: np.ndarray

    @classmethod
    def of(cls, low: np.ndarray, high: np.ndarray, Z: np.ndarray) -> Self:
        """Where the quartiles are one value, the unit is the lower quartile of distances from it.

        Each distance counts once, so that 0, 1 and 99 give 1 however common 99 is.
        """
        width, (flat,) = high - low, np.nonzero(high == low)
        away = np.sort(np.abs(Z[:, flat] - low[flat]), axis=0)
        rank = np.cumsum(np.diff(away, axis=0, prepend=0) > 0, axis=0)
        width[flat] = away[np.argmax(4 * rank >= rank[-1], axis=0), np.arange(len(flat))]
        return cls(low, high, width)

    def reach(self, widths: float | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.low - widths * self.width, self.high + widths * self.width


def far_reaching(
    few: Codes, numeric: np.ndarray, bottom: np.ndarray, top: np.ndarray
) -> np.ndarray:
    """Return the columns whose ends lie far from the quartiles of a few rows.

    Cells at either end are left out of the quartiles: there a code, or 0, may fill many rows. A
    column that is nearly all one value, as a word's counts are, must reach much further.
    """
    if not isinstance(few, np.ndarray):
        few = few.tocsc()
        numeric = numeric & ((np.diff(few.indptr) > 0) | ((bottom < 0) & (top > 0)))
    found = [np.zeros(0, int)]
    for own in in_blocks(np.flatnonzero(numeric), few.shape[0]):
        Z = take_columns(few, own)
        is_inner = (bottom[own] < Z) & (top[own] > Z)
        ordered, count = np.sort(np.where(is_inner, Z, np.inf), axis=0), is_inner.sum(axis=0)
        low, high = np.take_along_axis(ordered, np.outer([1, 3], count) // 4, axis=0).astype(float)
        bulk = _Bulk.of(low, high, np.vstack([Z, bottom[own], top[own]]))
        least, most = bulk.reach(
            np.where((high == low) | (10 * count < len(Z)), _SUSPECT_IF_FLAT, _SUSPECT)
        )
        is_far = (count > 0) & ((bottom[own] < least) | (top[own] > most))
        (repeat,) = np.nonzero((count > 0) & (count + 2 < len(Z)) & ~is_far)
        for side in (Z[:, repeat], -Z[:, repeat]):
            is_far[repeat] |= below_lone_maximum(side, 2) < np.inf
        found.append(own[is_far])
    return np.concatenate(found)


def bulk_of(Z: np.ndarray, shares: np.ndarray) -> _Bulk:
    """Return the quartiles of the cells between the ends, stretched to hold the median of all."""
    order = np.argsort(Z, axis=0)
    ordered, bottom, top = np.take_along_axis(Z, order, 0), np.fmin.reduce(Z), np.fmax.reduce(Z)

    def quantiles(counted: np.ndarray, *levels: float) -> list[np.ndarray]:
        below = np.cumsum(shares[order] * counted, axis=0)
        places = [np.argmax(below >= (level - 1e-9) * below[-1], axis=0) for level in levels]
        return list(np.take_along_axis(ordered, np.array(places), axis=0))

    low, high = quantiles((ordered > bottom) & (ordered < top), 0.25, 0.75)
    middle = quantiles(~np.isnan(ordered), 0.5 - 1e-6, 0.5 + 1e-6)
    return _Bulk.of(np.minimum(low, middle[0]), np.maximum(high, middle[1]), Z)


def _below_code(Z: np.ndarray, bulk: _Bulk) -> np.ndarray:
    """Return a bound below each column's greatest value if that is a code; else infinity."""
    top = np.fmax.reduce(Z)
    following = np.fmax.reduce(np.where(top > Z, Z, np.nan))
    is_apart = (top - following > following - bulk.low) & (top > bulk.reach(FAR)[1])
    return np.where(is_apart & ((top == Z).sum(axis=0) >= REPEATS), top / 2 + following / 2, np.inf)


def below_lone_maximum(Z: np.ndarray, repeats: int) -> np.ndarray:
    """Return a bound below each column's greatest value if that repeats, and is off the scale.

    So is 9 beside 0 and 1, or beside 1 to 5. It is too near to presume a code, so y must tell.
    """
    top, bottom = np.fmax.reduce(Z), np.fmin.reduce(Z)
    rest = np.sort(np.where(top > Z, Z, np.nan), axis=0)
    following, step = np.fmax.reduce(rest), np.fmax.reduce(np.diff(rest, axis=0))
    count = (top == Z).sum(axis=0)
    is_apart = (step > 0) & (top - following > np.maximum(2 * step, (following - bottom) / 4))
    is_lone = is_apart & (count >= repeats) & (3 * count < len(Z))
    return np.where(is_lone, top / 2 + following / 2, np.inf)


def fences_without_strays(Z: np.ndarray, bulk: _Bulk, rows: Subsample) -> np.ndarray:
    """Return the fences reached by starting from the bulk, and taking in all within them."""
    before = -_below_code(-Z, _Bulk(-bulk.high, -bulk.low, bulk.width)), _below_code(Z, bulk)
    low, high = bulk.reach(FAR)
    inside = (low <= Z) & (high >= Z)
    for _ in range(_MOST_ROUNDS):
        bounds = fences_of(np.where(inside, Z, np.nan), rows, _WIDEST_BREAK)
        bounds[0], bounds[3] = np.maximum(bounds[0], before[0]), np.minimum(bounds[3], before[1])
        if not (arrivals := (bounds[0] <= Z) & (bounds[3] >= Z) & ~inside).any():
            break
        inside |= arrivals
    return bounds
