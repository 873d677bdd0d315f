"""Choosing each curve's basis from the data: how many functions, where, and whether a line.

A rough additive least-squares fit, by backfitting, gives each column its partial residual. The
column gets the basis that fits this best under the AIC. Bases are compared on binned values, so
trying one costs nothing per row.

References
----------
Hastie and Tibshirani (1990), "Generalized Additive Models", on backfitting.
"""

import dataclasses
import functools
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np

from jaxsel._core.memory import require_memory
from jaxsel.tables.curves import POSITIONS, Curves, along, splines
from jaxsel.tables.encoding import Encoding
from jaxsel.tables.limits import in_blocks
from jaxsel.tables.screening import MARGIN, Subsample, deviances, standardised

_BEND, _USUAL, _FINE = 3, 8, (12, 16, 24, 32, 48, 64)  # numbers of basis functions
# A model holds no more columns than there are rows, so on a small table a few wide bases would
# leave no room for the other features.
_ROWS_A_FUNCTION, _ROWS_A_FINE_FUNCTION = 12, 5
# A value that many rows share, such as 0, must leave room on the curve for the others.
_LARGEST_SHARE = 1 / 16
_LARGEST_VALUE = 1e290  # so that no slope between two quantiles overflows
_BINS = 512
_SWEEPS = 3
_MOST_REPEATS = 4  # beyond that, rows are alike because the columns have few values
_MOST_ROWS, _FEWEST_ROWS, _MOST_CELLS, _MOST_LINES = 20_000, 2000, 2**22, 256
_LEAST_NOISE = 1e-10  # of y's variance; below it, fits tie and the simplest wins


class _Shape(NamedTuple):
    width: int
    is_even: bool  # or placed by quantiles
    has_line: bool


_LINE = _Shape(1, is_even=True, has_line=True)


def learn_curves(encoding: Encoding, rows: Subsample, monotone: Container[int] = ()) -> Curves:
    """Lay a basis over each numeric column. One with d values gets at most d - 1 functions.

    For the ``monotone`` columns every function rises, so weights of one sign give a monotone curve.
    """
    codes, p = rows.codes, encoding.n_columns
    if not isinstance(codes, np.ndarray):
        raise TypeError(
            "a curve's basis is dense, so only model='linear' takes sparse X; "
            "convert it with X.toarray() if that fits."
        )
    numeric = np.setdiff1d(np.flatnonzero(encoding.n_levels == 0), encoding.ignored)
    _require_room(codes, numeric)
    encoding.require_finite(codes)  # the quantile transform would hide infinity from a kernel
    codes = encoding.tamed(codes, as_nan=True)

    def distribution(column: int) -> tuple[np.ndarray, np.ndarray]:
        x = codes[:, column].astype(float).clip(-_LARGEST_VALUE, _LARGEST_VALUE)
        counted = (rows.weights > 0) & ~np.isnan(x)
        values, inverse = np.unique(x[counted], return_inverse=True)
        return values, np.bincount(inverse, rows.weights[counted])

    drawn = rows.draw(int(np.clip(_MOST_CELLS // p, _FEWEST_ROWS, _MOST_ROWS)))
    sample, columns = dataclasses.replace(rows, codes=codes).take(drawn), {}
    repeats = _repeats(sample)
    for j in numeric.tolist():
        if len((own := distribution(j))[0]) > 1:
            quantiles = np.interp(POSITIONS, _positions_of(own[1]), own[0])
            columns[j] = _Column(
                codes[drawn, j],
                quantiles,
                len(own[0]),
                sample,
                rows.sample_size,
                repeats,
                j in monotone,
            )
    shapes, noise = _backfit(columns, encoding, sample)

    widest = max([shape.width for shape in shapes.values()], default=1)
    slopes = np.full((p, widest), np.nan)
    new = Curves(
        widths=np.zeros(p, int),
        quantiles=np.zeros((p, len(POSITIONS))),
        fill=np.zeros((p, widest)),
        slopes=slopes,
        noise=noise,
    )
    for j, (width, is_even, has_line) in shapes.items():
        values, mass = distribution(j)
        new.widths[j], new.quantiles[j] = width, columns[j].places(is_even)
        shares, slopes[j] = mass / mass.sum(), 0 if has_line else np.nan
        basis = new.basis(j, values)
        mean = shares @ basis
        if has_line:
            moments = (shares * (basis[:, 0] - mean[0])) @ (basis - mean)
            slopes[j, 1:width] = moments[1:] / moments[0]
            mean -= slopes[j, :width] * mean[0]
        new.fill[j, :width] = mean
    return new


@dataclasses.dataclass(frozen=True)
class _Column:
    """A numeric column in a sample of the rows."""

    values: np.ndarray
    quantiles: np.ndarray
    n_values: int
    sample: Subsample
    sample_size: float  # of all the rows
    repeats: float  # see `_repeats`
    is_monotone: bool  # then splines have no line beside them, whose slope they would lose

    def places(self, is_even: bool) -> np.ndarray:
        """Return the value at each of the evenly spaced positions."""
        first, last = self.quantiles[[0, -1]]
        return np.linspace(first, last, len(POSITIONS)) if is_even else self.quantiles

    def shapes(self, n_outcomes: int) -> Iterator[tuple[_Shape, float]]:
        """Yield the bases to try, each with what it must gain beyond the AIC's charge."""
        most = self.n_values - 1
        usual = int(np.clip(self.sample_size // _ROWS_A_FUNCTION, 1, min(_USUAL, most)))
        finest = min(most, self.sample.sample_size / self.repeats / _ROWS_A_FINE_FUNCTION)
        if self.sample.y is not None and self.sample.y.ndim == 1:
            finest = min(finest, _FINE[-1] / n_outcomes)  # a refit solves for all classes at once
        yield _LINE, 0
        for width in sorted({min(_BEND, usual), usual, *_FINE} - {1}):
            if width <= max(usual, finest):
                charge = MARGIN if width > usual else 0
                yield _Shape(width, is_even=False, has_line=False), charge
                if width >= usual:
                    yield (
                        _Shape(width, is_even=True, has_line=not self.is_monotone),
                        charge + MARGIN / 2,
                    )

    def best(self, Y: np.ndarray) -> tuple[_Shape, float, np.ndarray]:
        """Return the best basis for (m, t) values, its net gain over a line, and its fit."""
        known, n = ~np.isnan(self.values), self.sample.sample_size
        w, x = self.sample.shares * known, np.where(known, self.values, self.quantiles[0])
        Y = Y - w @ Y / max(w.sum(), np.finfo(float).tiny)
        line, total = along(x, self.quantiles), self.sample.shares @ Y**2
        # A subsample shows only its share of the gain on all rows, so up to the usual width a basis
        # pays only that share of the AIC's charge.
        part = n / self.sample_size

        @functools.cache
        def binned(is_even: bool) -> tuple[np.ndarray, np.ndarray]:
            bins = np.rint(np.interp(x, self.places(is_even), POSITIONS) * _BINS).astype(int)
            sums = [np.bincount(bins, own, _BINS + 1) for own in (w, w * line, *(w * Y.T))]
            return bins, np.array(sums).T

        found = []
        for shape, charge in self.shapes(Y.shape[1]):
            sums, S = binned(shape.is_even)[1], _on_bins(shape.width, shape.has_line)
            held = sums[:, 0] > 0
            S_held, sums = S[held], sums[held]
            gram, moments = S_held.T @ (sums[:, :1] * S_held), S_held.T @ sums[:, 2:]
            if shape.has_line:  # which is not binned, so that it can be exact
                across = S_held.T @ sums[:, 1:2]
                gram = np.block([[gram, across], [across.T, np.array([[w @ line**2]])]])
                moments = np.vstack([moments, (w * line) @ Y])
            ridge = np.diag(1e-12 * np.diag(gram) + np.finfo(float).tiny)
            coef = np.linalg.solve(gram + ridge, moments)
            left = np.maximum(total - (coef * moments).sum(axis=0), _LEAST_NOISE)
            # The corrected AIC's factor keeps a fine basis from fitting few rows by heart.
            usual = min(shape.width, _USUAL)
            n_weights = Y.shape[1] * (part * usual + self.repeats * (shape.width - usual))
            charge += 2 * n_weights * n / max(n - shape.width - 2, 1)
            found.append((n * np.log(left).sum() + charge, shape, coef))
        score, shape, coef = min(found, key=lambda own: own[0])
        S = _on_bins(shape.width, shape.has_line)
        fit = (S @ coef[: S.shape[1]])[binned(shape.is_even)[0]]
        fit += line[:, None] * coef[-1] if shape.has_line else 0
        return shape, found[0][0] - score, fit * known[:, None]


@functools.cache
def _on_bins(width: int, has_line: bool) -> np.ndarray:
    """Return the constant and a basis's splines, at each bin."""
    values = splines(np.linspace(0, 1, _BINS + 1), width)
    return np.column_stack([np.ones(_BINS + 1), values[:, : width - has_line]])


def _backfit(
    columns: dict[int, _Column], encoding: Encoding, rows: Subsample
) -> tuple[dict[int, _Shape], float]:
    """Return each column's basis, and the share of a real target that they leave unexplained."""
    assert isinstance(rows.codes, np.ndarray) and rows.y is not None
    Y, root = rows.outcomes(), np.sqrt(rows.shares)[:, None]
    lines, source = _best_lines(encoding, rows, Y)
    alone = {j: column.best(Y / root) for j, column in columns.items()}
    # A curve leaves the residual only if it gains more than the best of all columns would by luck.
    clear = 2 * np.log(max(len(columns), 1)) + MARGIN / 2
    order = sorted(columns, key=lambda j: -alone[j][1])
    bends: dict[int, np.ndarray] = {}  # what each such curve adds to the lines
    shapes: dict[int, _Shape] = {}
    for _ in range(_SWEEPS):
        residual, is_settled = Y - sum(bends.values()), True
        coef = np.linalg.lstsq(lines, residual)[0]
        residual = residual - lines @ coef
        for j in order:
            straight = lines[:, source == j] @ coef[source == j]
            partial = residual + straight + bends.get(j, 0)
            shapes[j], gain, fit = columns[j].best(partial / root)
            if gain > clear or j in bends:
                bends[j], residual, is_settled = root * fit - straight, partial - root * fit, False
        if is_settled:
            break
    for j, (shape, gain, _) in alone.items():
        # Other columns may explain this one's curve. Keep it all the same: a small budget may buy
        # this column without them.
        if shapes[j] == _LINE and gain > clear and (bends or shape.width <= _USUAL):
            shapes[j] = shape._replace(has_line=not columns[j].is_monotone)
    spent = lines.shape[1] + sum(shapes[j].width for j in bends)
    noise = np.square(residual).sum(axis=0).max() / max(1 - spent / rows.sample_size, 1e-3)
    return shapes, float(np.clip(noise, _LEAST_NOISE, 1)) if rows.y.ndim == 2 else 1.0


def _repeats(rows: Subsample) -> float:
    """Return how often a row occurs, on average. A fine basis would learn copies by heart."""
    assert isinstance(rows.codes, np.ndarray) and rows.y is not None
    cells = np.ascontiguousarray(np.column_stack([rows.codes, rows.y]), float)
    number = np.unique(cells.view(f"V{8 * cells.shape[1]}").ravel(), return_inverse=True)[1]
    squares = np.square(np.bincount(number, rows.shares)).sum()
    return float(np.clip(rows.sample_size * squares, 1, _MOST_REPEATS))


def _best_lines(
    encoding: Encoding, rows: Subsample, Y: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return as many of the expanded columns as the rows can fit together, and their sources."""
    offered = np.flatnonzero(~np.isin(encoding.source, encoding.ignored))

    def expanded(own: np.ndarray) -> np.ndarray:
        return encoding.expand_some(rows.columns(encoding.source[own]), own)

    room = int(min(rows.sample_size / 3, _MOST_LINES))
    if len(offered) > room:
        gains = [deviances(expanded(own), Y, rows) for own in in_blocks(offered, len(Y))]
        offered = offered[np.argsort(-np.concatenate(gains), kind="stable")[:room]]
    return standardised(expanded(offered), rows.shares), encoding.source[offered]


def _positions_of(mass: np.ndarray) -> np.ndarray:
    """Place a column's sorted values in [0, 1], given the weight of each."""
    mass = np.minimum(mass, _LARGEST_SHARE * mass.sum())
    middle = np.concatenate([[0], np.cumsum(mass[1:] + mass[:-1])])
    rank = middle / middle[-1]
    # Ranks alone squeeze the tails, where even a gentle curve then bends too sharply to follow.
    return (rank + np.arccos(1 - 2 * rank) / np.pi) / 2


def _require_room(codes: np.ndarray, numeric: np.ndarray) -> None:
    """Refuse a table whose bases may not fit, by the distinct values in a few of its rows."""
    few = np.sort(codes[:: -(-len(codes) // 32), numeric], axis=0)
    width = np.sum(few[1:] > few[:-1], axis=0).clip(1, _USUAL).sum()
    require_memory(
        2.0 * len(codes) * width,  # on the host, and on the device
        codes.dtype,
        f"A spline basis for {len(numeric)} columns of {len(codes)} rows",
        "fit on fewer rows or columns, or set model='linear'",
    )
