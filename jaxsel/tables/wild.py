"""Choosing what to do with a column's extreme values: keep them, clip them, or read them as gaps.

By default a stray value (see `fences`) becomes a gap, and a long unbroken tail is kept. Another
treatment replaces the default only if it predicts the target better by a clear margin, both alone
and beside the other columns.

The margin is 10 in deviance, and for classes a logistic model must agree. The tests use at most
4096 rows, and each column's extremes. For a model of straight lines there are two more choices. A
tail that runs over six interquartile ranges beyond the quartiles may be clipped or read as gaps,
and a repeated value just off a short scale, such as 9 beside 0 and 1, may become a gap.
"""

import dataclasses

import numpy as np
from scipy.special import softmax

from jaxsel._core.arrays import is_sparse
from jaxsel._models.logistic import by_class, logistic_regression
from jaxsel.tables.containers import is_resident, take_columns
from jaxsel.tables.fences import (
    FAR,
    FENCE,
    FEWEST_OBSERVATIONS,
    GLANCED_ROWS,
    REPEATS,
    UNBOUNDED,
    are_a_population,
    below_lone_maximum,
    bulk_of,
    column_ends,
    column_moments,
    far_reaching,
    fences_from,
    fences_of,
    fences_without_strays,
)
from jaxsel.tables.limits import Limits, in_blocks, within
from jaxsel.tables.screening import MARGIN, Subsample, deviances, known_mean, standardised

# How far beyond the quartiles, in interquartile ranges, a long tail may be clipped or made a gap.
_CLIPS, _CUTS = (1.5, 6, 24), (6, 24, 96)
_TRENDING = 0.95  # the share of a column's steps from row to row that go one way, as in a date
_MOST_COMPANIONS = 128  # other columns in the fit that confirms a treatment


def learn_limits(
    rows: Subsample, numeric: np.ndarray, *, fits_lines: bool = True, gaps_tell: bool = False
) -> Limits:
    """Choose the treatment of the columns in a mask.

    A real tail is clipped or cut only for a model that ``fits_lines``, as a curve can bend to it.
    If ``gaps_tell``, a gap has an effect of its own, so a code that predicts y may become one.
    """
    with np.errstate(all="ignore"):  # gaps and infinity pass through, and the fit reports them
        bottom, top = column_ends(rows)
        centre, variance = column_moments(rows.take(rows.draw()))
        bounds = fences_from(bottom, top, centre, variance, rows.n_observations)
        bounds[:, ~numeric] = UNBOUNDED
        limits = Limits(bounds=bounds, centre=centre, counts=np.zeros((2, len(top)), int))
        if rows.n_observations < FEWEST_OBSERVATIONS:
            return limits
        few = rows.codes[rows.draw(GLANCED_ROWS)]
        few = few.on_host() if is_resident(few) else few
        suspects = far_reaching(few, numeric & np.isfinite(top - bottom), bottom, top)
        if len(suspects):
            if is_sparse(rows.codes):
                rows = dataclasses.replace(rows, codes=rows.codes.tocsc())
            # With more such columns than rows, some treatment would predict y by chance alone.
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
    rows: Subsample,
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
        bounds, room = UNBOUNDED.repeat(len(low), axis=1), FENCE * (last - first)
        fences = np.array([np.minimum(low, first) - room, np.maximum(high, last) + room])
        bounds[[0, 3]] = np.where(np.isnan(fences), bounds[[0, 3]], fences)
        return Limits(
            bounds=bounds, centre=np.asarray(self._total / self._weight), counts=self._counts
        )


def _treatments(
    Z: np.ndarray, rows: Subsample, cuts_tails: bool, gaps_tell: bool
) -> list[np.ndarray]:
    """Return (4, k) bounds for dense columns: first the default treatment, and then its rivals."""
    bulk, keep = bulk_of(Z, rows.shares), fences_of(Z, rows)
    presumed = fences_without_strays(Z, bulk, rows)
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
    least, most = bulk.reach(FAR)
    rivals = [
        (keep[0], np.fmin.reduce(rest), np.fmax.reduce(rest), keep[3]),
        *((low, *bulk.reach(widths), high) for widths in _CLIPS),
        (least, floor, ceiling, high),
        (low, floor, ceiling, most),
    ]
    for lower, upper in map(bulk.reach, _CUTS):
        rivals.append((np.maximum(low, lower), floor, ceiling, np.minimum(high, upper)))
    # A rival's bound counts only on a side where training had far values for it to treat.
    bottom, top = np.fmin.reduce(Z), np.fmax.reduce(Z)
    bottom, top = np.where(bottom < least, bottom, np.inf), np.where(top > most, top, -np.inf)
    acts = (np.vstack([own[:2] > bottom, own[2:] < top]) for own in np.array(rivals))
    treatments = [*map(np.where, acts, rivals, [keep] * len(rivals))]
    # For classes, a stray that is clipped predicts as well as one that is kept, and is safer.
    if rows.has_classes:
        keep = np.where((rest == Z).all(axis=0), keep, treatments[0])
    lone = presumed.copy()
    lone[0] = np.maximum(low, -below_lone_maximum(-rest, REPEATS))
    lone[3] = np.minimum(high, below_lone_maximum(rest, REPEATS))
    return [presumed, keep, *treatments, lone]


def _best_rivals(
    Z: np.ndarray,
    columns: np.ndarray,
    presumed: np.ndarray,
    rivals: list[np.ndarray],
    rows: Subsample,
) -> dict[int, np.ndarray]:
    """Return the bounds under which a column alone predicts best, where they win by the margin."""
    Y, plain = rows.outcomes(), within(Z, presumed)
    alone, best = deviances(plain, Y, rows), {}
    # The first rival keeps every value. Its merit may show only beside the other columns, so it
    # goes on to that test unless it clearly loses here.
    to_beat = alone - MARGIN
    for number, bounds in enumerate(rivals):
        treated = within(Z, bounds)
        (differ,) = np.nonzero(((treated != plain) & ~(np.isnan(treated) & np.isnan(plain))).any(0))
        gains = deviances(treated[:, differ], Y, rows)
        for i, gain in zip(*(own[gains > to_beat[differ]] for own in (differ, gains)), strict=True):
            best[int(columns[i])], to_beat[i] = bounds[:, i], gain + 1e-6
        if not number:  # any other rival must clearly beat both the default and keeping
            to_beat = np.maximum(to_beat, alone) + MARGIN
    return best


def _confirmed(
    rivals: dict[int, np.ndarray], bounds: np.ndarray, numeric: np.ndarray, rows: Subsample
) -> list[int]:
    """Return the columns whose rival also wins beside the columns that predict best.

    Alone, x^3 may predict better clipped, although y is exactly x - x^3. So both versions enter
    one least-squares fit, and each is judged by what the fit would lose without it.
    """
    if not rivals:
        return []
    assert rows.y is not None
    Y, shares = rows.outcomes(), rows.shares

    def presumed(columns: np.ndarray, rows: Subsample = rows) -> np.ndarray:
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


def _mend_log_odds(Z: np.ndarray, count: int, rows: Subsample) -> np.ndarray:
    """Tell which of the first columns would improve a logistic fit to the others: Rao's score test.

    Least squares on classes always likes a tail clipped, as probabilities level off. A logistic
    model levels off by itself, and may be right with the whole tail.
    """
    assert rows.y is not None
    weights = rows.shares * rows.sample_size
    # Scaled by their mean size: under a variance that a tail inflates, the ridge would be huge.
    Z = Z / np.maximum(rows.shares @ np.abs(Z), np.finfo(float).tiny)
    new, old = Z[:, :count], np.column_stack([Z[:, count:], np.ones(len(Z))])
    truth = rows.y[:, None] == np.unique(rows.y)
    ridge = np.full((old.shape[1], 1 if truth.shape[1] == 2 else truth.shape[1]), 0.01)
    ridge[-1] = 0  # not on the intercept; elsewhere it keeps the fit to separable classes finite
    coef = logistic_regression(old, truth, weights, ridge=ridge, tolerance=1e-4)
    chances, scores = softmax(by_class(old @ coef), axis=1), np.zeros(count)
    for is_label, chance in zip(truth.T, chances.T, strict=True):
        root = np.sqrt(weights * np.maximum(chance * (1 - chance), 1e-6))[:, None]
        rest = new - old @ np.linalg.lstsq(root * old, root * new)[0]
        slopes = (weights * (is_label - chance)) @ rest
        scores += slopes**2 / np.square(root * rest).sum(axis=0)
    freedom = truth.shape[1] - 1
    return scores * freedom / (freedom + 1) > MARGIN + 2 * (freedom - 1)
