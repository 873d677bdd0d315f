"""Quick tests on a sample of the training rows, by which a table's encoding is chosen."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import numpy as np
from scipy.special import rel_entr

from jaxsel.tables.containers import take_columns
from jaxsel.tables.limits import in_blocks
from jaxsel.tables.types import Codes, Resident

# The gain in deviance that it takes to overrule a default. By chance the gain is chi-squared with
# one degree of freedom, and exceeds this once in 600 times.
MARGIN = 10.0
_FEWEST_ROWS, _MOST_ROWS, _MOST_CELLS = 128, 4096, 2**22


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subsample:
    """Some or all of the training rows, with as much as these tests need to know of them."""

    codes: Codes | Resident
    weights: np.ndarray
    # (n, t) targets, (n,) class numbers, or None.
    y: np.ndarray | None
    n_observations: float  # the sum of the counts in the weights
    sample_size: float  # Kish's

    def take(self, rows: np.ndarray) -> Self:
        """Return some distinct rows that have weight, with their part of the sample."""
        if len(rows) == len(self.weights):
            return self
        part = len(rows) / np.count_nonzero(self.weights)
        return type(self)(
            codes=self.codes[rows],
            weights=self.weights[rows],
            y=None if self.y is None else self.y[rows],
            n_observations=self.n_observations * part,
            sample_size=self.sample_size * part,
        )

    @property
    def shares(self) -> np.ndarray:
        return self.weights.astype(float) / self.weights.sum(dtype=float)

    @property
    def has_classes(self) -> bool:
        """Whether y holds class numbers, or indicators of classes."""
        return self.y is not None and (self.y.ndim == 1 or bool(np.isin(self.y, (0, 1)).all()))

    def columns(self, columns: np.ndarray) -> np.ndarray:
        return take_columns(self.codes, columns).astype(float)

    def draw(self, count: int | None = None) -> np.ndarray:
        """Return the rows with weight, or always the same few; a stride could follow a period."""
        if count is None:
            count = min(max(_MOST_CELLS // self.codes.shape[1], _FEWEST_ROWS), _MOST_ROWS)
        rows = np.flatnonzero(self.weights)
        if len(rows) <= count:
            return rows
        return np.sort(np.random.default_rng(0).choice(rows, count, replace=False))

    def outcomes(self) -> np.ndarray:
        """Return the targets or class indicators, as columns of unit length under the weights."""
        assert self.y is not None
        Y = self.y if self.y.ndim == 2 else self.y[:, None] == np.unique(self.y)[None]
        return standardised(Y[:, 1:] if self.y.ndim == 1 and Y.shape[1] == 2 else Y, self.shares)


def known_mean(Z: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Return the mean of each column's known values, or 0 if it has none."""
    if not np.isnan(mean := shares @ Z).any():
        return mean
    is_known = ~np.isnan(Z)
    return shares @ np.where(is_known, Z, 0) / np.maximum(shares @ is_known, np.finfo(float).tiny)


def standardised(Z: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Centre and weight columns, fill their gaps, and give those that vary a length of 1."""
    tiny = np.finfo(float).tiny
    Z = np.where(np.isinf(Z), np.nan, Z).astype(float, copy=False)
    Z = Z - np.fmin.reduce(Z)  # so that a constant column is exactly 0
    Z /= np.fmax(np.fmax.reduce(Z), tiny)  # and no square overflows
    Z = np.nan_to_num(Z - known_mean(Z, shares), copy=False) * np.sqrt(shares)[:, None]
    return Z / np.maximum(np.linalg.norm(Z, axis=0), tiny)


def deviances(Z: np.ndarray, Y: np.ndarray, rows: Subsample) -> np.ndarray:
    """Return what each column gains alone: -n log(1 - r^2), summed over the outcomes."""
    squares = np.square(Y.T @ standardised(Z, rows.shares)).clip(max=1 - 1e-12)
    return -rows.sample_size * np.log1p(-squares).sum(axis=0)


class Separation(NamedTuple):
    """How well the best cut of a column, or the best level, sets some rows apart."""

    is_clear: bool  # more than chance would
    purity: float  # the share of those rows that it takes, times their share of what it takes


def separation(
    rows: Subsample, marked: np.ndarray, levels: np.ndarray, offered: np.ndarray
) -> Separation:
    """Set marked rows against the others. Each row counts once.

    The last two masks are of the columns that are categories, and of those to look at. If a part
    holds a share q of all rows, the chance that it holds a greater share s of the m marked ones is
    at most ``exp(-m KL(s, q))`` (Hoeffding, 1963). Unlike a chi-squared test, that holds for few.
    """
    drawn = np.union1d(rows.draw(), np.flatnonzero(marked & (rows.weights > 0))[:_MOST_ROWS])
    rows, marked = rows.take(drawn), marked[drawn]
    n, m, deviance, purity = len(marked), int(marked.sum()), 0.0, 0.0
    if not 1 < m < n:  # any one row is the furthest out in something
        return Separation(is_clear=False, purity=0.0)
    for own in in_blocks(np.flatnonzero(offered), n):
        for size, hits, n_parts in _parts(rows.columns(own), marked, levels[own]):
            s, q = np.maximum(hits / m, size / n), size / n
            found = 2 * m * (rel_entr(s, q) + rel_entr(1 - s, 1 - q))
            deviance = max(deviance, found.max(initial=0) - 2 * np.log(n_parts))
            purity = max(purity, np.max(hits**2 / (m * np.maximum(size, 1)), initial=0))
    return Separation(bool(deviance > MARGIN + 2 * np.log(len(offered))), float(purity))


def _parts(
    Z: np.ndarray, marked: np.ndarray, levels: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray, int]]:
    """Yield the sizes of levels or tails, the marked rows in each, and the number of tries."""
    for codes in Z[:, levels].T:
        level = np.unique(codes, return_inverse=True)[1]
        yield np.bincount(level), np.bincount(level, marked), level.max() + 1
    order = np.argsort(Z := np.nan_to_num(Z[:, ~levels], nan=np.inf), axis=0)
    ordered = np.take_along_axis(Z, order, axis=0)
    last, column = np.nonzero(ordered[1:] > ordered[:-1])
    size, hits = last + 1, np.cumsum(marked[order], axis=0)[last, column]
    yield size, hits, 1
    yield len(Z) - size, marked.sum() - hits, 1


def differ_in(
    codes: Codes | Resident,
    weights: np.ndarray,
    levels: np.ndarray | None = None,
    offered: np.ndarray | None = None,
) -> Callable[[np.ndarray, np.ndarray], bool]:
    """Return a test of whether the `separation` of marked rows among some others is clear."""
    every = np.ones(codes.shape[1], bool)
    masks = ~every if levels is None else levels, every if offered is None else offered

    def differ(marked: np.ndarray, among: np.ndarray) -> bool:
        counted = among & (weights > 0)
        n = float(counted.sum())
        rows = Subsample(
            codes=codes, weights=1.0 * counted, y=None, n_observations=n, sample_size=n
        )
        return any(separation(rows, own, *masks).is_clear for own in (marked, ~marked))

    return differ
