"""Finding the values of a table that are not measurements, such as 99999 for "unknown".

A column's *fences* lie several times its range beyond its ends, and further if its tail is heavy.
A value outside the fences that the other values set is *stray*, in training or at prediction, and
is presumed to be a gap. A tail that runs on without such a break is presumed to be real. The
target can overturn either presumption, in favour of keeping, clipping or gaps, but only by a
margin, and only if that still holds beside the other columns.
"""

import dataclasses
from typing import NamedTuple, Self

import numpy as np
from scipy.special import softmax

from jaxsel._core.arrays import is_sparse
from jaxsel._models.logistic import by_class, logistic_regression
from jaxsel.tables.containers import is_resident, take_columns
from jaxsel.tables.evidence import MARGIN, Sample, deviances, known_mean, standardised
from jaxsel.tables.limits import Limits, in_blocks, within
from jaxsel.tables.types import Codes

_FEWEST_OBSERVATIONS = 20  # fewer say nothing about the values to come
_FENCE = 5  # ranges beyond the ends of a column
# The same for a heavy tail is this number to the power of the leverage: 11 at 0.1, 1300 at 0.3.
_HEAVY_FENCE = np.exp(24.0)
_WIDEST_BREAK = 100  # ranges; a training value beyond that is presumed stray, whatever the tail
_FAR = 6  # interquartile ranges beyond the quartiles: 8.8 standard deviations of a normal column
_SUSPECT = 4  # the same, for a first look at a few rows, whose quartiles are rough
_CLIPS, _CUTS = (1.5, 6, 24), (6, 24, 96)  # where, in that unit, a far tail may be clipped or cut
REPEATS = 5  # rows with one and the same far value, which a real tail would hardly give
# More strays than this, in share and in distinct values, are a second population.
_MOST_STRAY_SHARE, _MOST_CODES = 0.05, 10
_TRENDING = 0.95  # of a column's steps from row to row, that go one way
_MOST_ROUNDS = 32
_GLANCED_ROWS = 128
_MOST_COMPANIONS = 128


def learn_limits(
    rows: Sample, numeric: np.ndarray, *, fits_lines: bool = True, gaps_tell: bool = False
) -> Limits:
    """Choose the treatment of the columns in a mask.

    A real tail can mislead only a model that ``fits_lines``. Where ``gaps_tell``, a gap has an
    effect of its own, so nothing is lost by making one of a code that predicts y.
    """
    with np.errstate(all="ignore"):  # gaps and infinity pass through, and the fit reports them
        bottom, top = _ends(rows)
        centre, variance = _moments(rows.take(rows.draw()))
        bounds = _fences(bottom, top, centre, variance, rows.n_observations)
        bounds[:, ~numeric] = _UNBOUNDED
        limits = Limits(bounds=bounds, centre=centre, counts=np.zeros((2, len(top)), int))
        if rows.n_observations < _FEWEST_OBSERVATIONS:
            return limits
        few = rows.codes[rows.draw(_GLANCED_ROWS)]
        few = few.on_host() if is_resident(few) else few
        suspects = _suspects(few, numeric & np.isfinite(top - bottom), bottom, top)
        if len(suspects):
            if is_sparse(rows.codes):
                rows = dataclasses.replace(rows, codes=rows.codes.tocsc())
            # With more long tails than rows, y cannot vouch for any of them.
            cuts_tails = fits_lines and len(suspects) <= rows.n_observations
            _choose(limits, rows, suspects, np.flatnonzero(numeric), cuts_tails, gaps_tell)
        if isinstance(few, np.ndarray):  # a column that moves one way, as a date does, will go on
            falls, rises = (f(few[1:], few[:-1]).mean(0) > _TRENDING for f in (np.less, np.greater))
            bounds[0, falls & (bottom >= bounds[0])] = -np.inf
            bounds[3, rises & (top <= bounds[3])] = np.inf
        is_cut = (bottom < bounds[:2].max(axis=0)) | (top > bounds[2:].min(axis=0))
        for own in in_blocks(np.flatnonzero(is_cut), len(rows.weights)):
            Z = take_columns(rows.codes, own)[rows.weights > 0]
            treated = within(Z, bounds[:, own])
            limits.counts[:, own] = np.sum(
                [np.isnan(treated) > np.isnan(Z), abs(treated - Z) > 0], 1
            )
    return limits


def _choose(
    limits: Limits,
    rows: Sample,
    suspects: np.ndarray,
    numeric: np.ndarray,
    cuts_tails: bool,
    gaps_tell: bool,
) -> None:
    """Fill in the bounds and the centres of the columns that have far values."""
    drawn, bounds = rows.draw(), limits.bounds
    if len(drawn) < np.count_nonzero(rows.weights):  # the wildest rows must be among them
        for own in in_blocks(suspects, len(rows.weights)):
            Z = np.where(rows.weights[:, None] > 0, take_columns(rows.codes, own), np.nan)
            drawn = np.union1d(drawn, [np.nanargmin(Z, axis=0), np.nanargmax(Z, axis=0)])
    sample = rows.take(drawn)
    rivals: dict[int, np.ndarray] = {}
    for own in in_blocks(suspects, len(drawn)):
        Z = sample.columns(own)
        bounds[:, own], *others = _treatments(Z, sample, cuts_tails, gaps_tell)
        if sample.y is not None:
            rivals |= _best_rivals(Z, own, bounds[:, own], others, sample)
    for column in _confirmed(rivals, bounds, numeric, sample):
        bounds[:, column] = rivals[column]
    for own in in_blocks(suspects, len(drawn)):
        limits.centre[own] = known_mean(within(sample.columns(own), bounds[:, own]), sample.shares)


def strays_of(column: np.ndarray, rows: Sample) -> np.ndarray:
    """Return the mask of an (n, 1) column's strays, however many they are."""
    own = dataclasses.replace(rows, codes=column, y=None)
    if rows.n_observations < _FEWEST_OBSERVATIONS:
        return np.zeros(len(column), bool)
    with np.errstate(all="ignore"):
        bottom, top = _ends(own)
        if not len(_suspects(column[own.draw(_GLANCED_ROWS)], top > bottom, bottom, top)):
            return np.zeros(len(column), bool)
        own = own.take(np.flatnonzero(own.weights))
        Z = own.columns(np.zeros(1, int))
        bounds = _without_strays(Z, _bulk(Z, own.shares), own)
    return ((column < bounds[0]) | (column > bounds[3]))[:, 0] & (rows.weights > 0)


def are_a_population(share: np.ndarray, n_values: np.ndarray) -> np.ndarray:
    """Tell whether strays are too many, and too varied, to be codes or slips."""
    return (share > _MOST_STRAY_SHARE) & (n_values > _MOST_CODES)


class LimitsOfChunks:
    """Limits that hold for all of a stream, in which each chunk was treated by its own."""

    def __init__(self, n_columns: int) -> None:
        self._fences, self._centres = np.full((2, 2, n_columns), np.nan)
        self._counts, self._total, self._weight = np.zeros((2, n_columns), int), 0.0, 0.0

    def add(self, limits: Limits, weight: float) -> None:
        fences = np.where(np.isinf(limits.bounds[[0, 3]]), np.nan, limits.bounds[[0, 3]])
        for hull, new in ((self._fences, fences), (self._centres, [limits.centre] * 2)):
            hull[:] = np.fmin(hull[0], new[0]), np.fmax(hull[1], new[1])
        self._counts += limits.counts
        self._total, self._weight = self._total + weight * limits.centre, self._weight + weight

    def joined(self) -> Limits:
        """Return fences around all the chunks', with more room for a column that drifts."""
        (low, high), (first, last) = self._fences, self._centres
        bounds, room = _UNBOUNDED.repeat(len(low), axis=1), _FENCE * (last - first)
        fences = np.array([np.minimum(low, first) - room, np.maximum(high, last) + room])
        bounds[[0, 3]] = np.where(np.isnan(fences), bounds[[0, 3]], fences)
        return Limits(
            bounds=bounds, centre=np.asarray(self._total / self._weight), counts=self._counts
        )


# ---- Fences ----

_UNBOUNDED = np.array([[-np.inf], [-np.inf], [np.inf], [np.inf]])


def _fences(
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
    room = (top - bottom) * np.clip(_HEAVY_FENCE**leverage, _FENCE, widest)
    bounds = _UNBOUNDED.repeat(len(top), axis=1)
    is_set = (room > 0) & np.isfinite(room) & (n >= _FEWEST_OBSERVATIONS)
    bounds[0, is_set], bounds[3, is_set] = (bottom - room)[is_set], (top + room)[is_set]
    return bounds


def _fences_of(Z: np.ndarray, rows: Sample, widest: float = np.inf) -> np.ndarray:
    """Return the fences of dense columns, in which NaN marks what to leave out."""
    mean = known_mean(Z, shares := rows.shares)
    variance, n = known_mean((Z - mean) ** 2, shares), rows.n_observations * (shares @ ~np.isnan(Z))
    return _fences(np.fmin.reduce(Z), np.fmax.reduce(Z), mean, variance, n * (1 + 1e-9), widest)


def _ends(rows: Sample) -> tuple[np.ndarray, np.ndarray]:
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


def _moments(rows: Sample) -> tuple[np.ndarray, np.ndarray]:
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


# ---- What might be done with a column ----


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


def _suspects(few: Codes, numeric: np.ndarray, bottom: np.ndarray, top: np.ndarray) -> np.ndarray:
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
            np.where((high == low) | (10 * count < len(Z)), _CUTS[1], _SUSPECT)
        )
        is_far = (count > 0) & ((bottom[own] < least) | (top[own] > most))
        (repeat,) = np.nonzero((count > 0) & (count + 2 < len(Z)) & ~is_far)
        for side in (Z[:, repeat], -Z[:, repeat]):
            is_far[repeat] |= _before_a_lone_end(side, 2) < np.inf
        found.append(own[is_far])
    return np.concatenate(found)


def _bulk(Z: np.ndarray, shares: np.ndarray) -> _Bulk:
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


def _before_a_code(Z: np.ndarray, bulk: _Bulk) -> np.ndarray:
    """Return a bound below each column's greatest value if that is a code; else infinity."""
    top = np.fmax.reduce(Z)
    following = np.fmax.reduce(np.where(top > Z, Z, np.nan))
    is_apart = (top - following > following - bulk.low) & (top > bulk.reach(_FAR)[1])
    return np.where(is_apart & ((top == Z).sum(axis=0) >= REPEATS), top / 2 + following / 2, np.inf)


def _before_a_lone_end(Z: np.ndarray, repeats: int) -> np.ndarray:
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


def _without_strays(Z: np.ndarray, bulk: _Bulk, rows: Sample) -> np.ndarray:
    """Return the fences reached by starting from the bulk, and taking in all within them."""
    before = -_before_a_code(-Z, _Bulk(-bulk.high, -bulk.low, bulk.width)), _before_a_code(Z, bulk)
    low, high = bulk.reach(_FAR)
    inside = (low <= Z) & (high >= Z)
    for _ in range(_MOST_ROUNDS):
        bounds = _fences_of(np.where(inside, Z, np.nan), rows, _WIDEST_BREAK)
        bounds[0], bounds[3] = np.maximum(bounds[0], before[0]), np.minimum(bounds[3], before[1])
        if not (arrivals := (bounds[0] <= Z) & (bounds[3] >= Z) & ~inside).any():
            break
        inside |= arrivals
    return bounds


def _treatments(Z: np.ndarray, rows: Sample, cuts_tails: bool, gaps_tell: bool) -> list[np.ndarray]:
    """Return (4, k) bounds for dense columns: first what is presumed, and then its rivals."""
    bulk, keep = _bulk(Z, rows.shares), _fences_of(Z, rows)
    presumed = _without_strays(Z, bulk, rows)
    is_stray = (presumed[0] > Z) | (presumed[3] < Z)
    strays = np.sort(np.where(is_stray, Z, np.nan), axis=0)
    n_codes = 1 + (strays[1:] > strays[:-1]).sum(axis=0)
    are_many = are_a_population(rows.shares @ is_stray, n_codes)
    presumed = np.where(are_many | ~is_stray.any(axis=0), keep, presumed)
    if gaps_tell:
        keep = np.where(n_codes == 1, presumed, keep)
    if not cuts_tails:
        return [presumed, keep]
    (low, floor, ceiling, high), rest = presumed, within(Z, presumed)
    least, most = bulk.reach(_FAR)
    rivals = [
        (keep[0], np.fmin.reduce(rest), np.fmax.reduce(rest), keep[3]),
        *((low, *bulk.reach(widths), high) for widths in _CLIPS),
        (least, floor, ceiling, high),
        (low, floor, ceiling, most),
    ]
    for lower, upper in map(bulk.reach, _CUTS):
        rivals.append((np.maximum(low, lower), floor, ceiling, np.minimum(high, upper)))
    # A side on which training showed nothing far to treat stays as it was.
    bottom, top = np.fmin.reduce(Z), np.fmax.reduce(Z)
    bottom, top = np.where(bottom < least, bottom, np.inf), np.where(top > most, top, -np.inf)
    acts = (np.vstack([own[:2] > bottom, own[2:] < top]) for own in np.array(rivals))
    treatments = [*map(np.where, acts, rivals, [keep] * len(rivals))]
    if rows.has_classes:  # a clipped stray tells the class as well, and cannot wreck a line
        keep = np.where((rest == Z).all(axis=0), keep, treatments[0])
    lone = presumed.copy()
    lone[0] = np.maximum(low, -_before_a_lone_end(-rest, REPEATS))
    lone[3] = np.minimum(high, _before_a_lone_end(rest, REPEATS))
    return [presumed, keep, *treatments, lone]


# ---- What the target says ----


def _best_rivals(
    Z: np.ndarray, columns: np.ndarray, presumed: np.ndarray, rivals: list[np.ndarray], rows: Sample
) -> dict[int, np.ndarray]:
    """Return the bounds under which a column alone predicts best, where they win by the margin."""
    Y, plain = rows.outcomes(), within(Z, presumed)
    alone, best = deviances(plain, Y, rows), {}
    # Other columns may drown what y says for keeping a stray, so that is heard unless it has lost.
    to_beat = alone - MARGIN
    for number, bounds in enumerate(rivals):
        treated = within(Z, bounds)
        (differ,) = np.nonzero(((treated != plain) & ~(np.isnan(treated) & np.isnan(plain))).any(0))
        gains = deviances(treated[:, differ], Y, rows)
        for i, gain in zip(*(own[gains > to_beat[differ]] for own in (differ, gains)), strict=True):
            best[int(columns[i])], to_beat[i] = bounds[:, i], gain + 1e-6
        if not number:  # all that follow must win by the margin, over keeping too
            to_beat = np.maximum(to_beat, alone) + MARGIN
    return best


def _confirmed(
    rivals: dict[int, np.ndarray], bounds: np.ndarray, numeric: np.ndarray, rows: Sample
) -> list[int]:
    """Return the columns whose rival also wins beside the columns that predict best.

    Alone, x^3 may predict better clipped, although y is exactly x - x^3. So both versions enter
    one least-squares fit, and each is judged by what the fit would lose without it.
    """
    if not rivals:
        return []
    assert rows.y is not None
    Y, shares = rows.outcomes(), rows.shares

    def presumed(columns: np.ndarray, rows: Sample = rows) -> np.ndarray:
        return within(rows.columns(columns), bounds[:, columns])

    few = rows.take(rows.draw())
    blocks, outcomes = in_blocks(numeric, len(few.weights)), few.outcomes()
    alone = np.concatenate([deviances(presumed(own, few), outcomes, few) for own in blocks])
    room = max(int(min(rows.sample_size / 4, _MOST_COMPANIONS / np.sqrt(Y.shape[1]))), 1)
    best, columns, found = numeric[np.argsort(-alone, kind="stable")[:room]], [*rivals], []
    for own in np.array_split(columns, -(-len(columns) // max(room // 2, 1))):
        changed = within(rows.columns(own), np.array([rivals[j] for j in own]).T)
        Z = standardised(
            np.hstack([changed, presumed(np.r_[own, np.setdiff1d(best, own)])]), shares
        )
        inverse = np.linalg.inv(Z.T @ Z + 1e-10 * np.eye(Z.shape[1]))
        coef = inverse @ (Z.T @ Y)
        noise = np.square(Y - Z @ coef).sum(axis=0) / max(rows.sample_size - Z.shape[1], 1)
        lost = (coef**2 / np.maximum(noise, 1e-12)).sum(axis=1) / np.diag(inverse)
        wins = lost[: len(own)] > lost[len(own) : 2 * len(own)] + MARGIN
        if wins.any() and rows.y.ndim == 1:
            wins &= _mend_log_odds(Z / np.sqrt(shares)[:, None], len(own), rows)
        found += own[wins].tolist()
    return found


def _mend_log_odds(Z: np.ndarray, count: int, rows: Sample) -> np.ndarray:
    """Tell which of the first columns would improve a logistic fit to the others: Rao's score test.

    Least squares on classes always likes a tail clipped, as probabilities level off. A logistic
    model levels off by itself, and may be right with the whole tail.
    """
    assert rows.y is not None
    weights = rows.shares * rows.sample_size
    Z = Z / np.maximum(rows.shares @ np.abs(Z), np.finfo(float).tiny)  # a ridge must spare tails
    new, old = Z[:, :count], np.column_stack([Z[:, count:], np.ones(len(Z))])
    truth = rows.y[:, None] == np.unique(rows.y)
    ridge = np.full((old.shape[1], 1 if truth.shape[1] == 2 else truth.shape[1]), 0.01)
    ridge[-1] = 0  # elsewhere it keeps separable classes finite, and then nothing is to mend
    coef = logistic_regression(old, truth, weights, ridge=ridge, tolerance=1e-4)
    chances, scores = softmax(by_class(old @ coef), axis=1), np.zeros(count)
    for is_label, chance in zip(truth.T, chances.T, strict=True):
        root = np.sqrt(weights * np.maximum(chance * (1 - chance), 1e-6))[:, None]
        rest = new - old @ np.linalg.lstsq(root * old, root * new)[0]
        slopes = (weights * (is_label - chance)) @ rest
        scores += slopes**2 / np.square(root * rest).sum(axis=0)
    freedom = truth.shape[1] - 1
    return scores * freedom / (freedom + 1) > MARGIN + 2 * (freedom - 1)
