"""A basis for each numeric column, on which a linear model is an additive one.

A column is first mapped to [0, 1], evenly or by its weighted quantiles, which tames skew. The basis
is a straight line, or quadratic I-splines, the running sums of B-splines, or both. A ridge on the
I-splines' weights is one on the differences of neighbouring B-splines' weights, so it smooths a
curve where on B-splines it would only shrink it. Beyond the training range splines are level, and a
line goes on. `shapes` chooses each column's basis.

References
----------
Ramsay (1988), "Monotone Regression Splines in Action".
Eilers and Marx (1996), "Flexible Smoothing with B-splines and Penalties".
"""

import dataclasses

import numpy as np

POSITIONS = np.linspace(0, 1, 65)
_FURTHEST = 1e15  # training ranges, so that no line overflows
_RIDGE_ROWS = 4.0  # more would suit noisy curves, but shrinks the categories of a small table too
_NOISY = 0.25  # the share of y's variance from which the full ridge applies


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curves:
    """The bases of p input columns."""

    widths: np.ndarray  # (p,), with 0 for a category, or a constant or excluded column
    quantiles: np.ndarray  # (p, positions): the value at each of the evenly spaced positions
    fill: np.ndarray  # (p, widest): each basis function's mean, which stands in for a gap
    # (p, widest), or NaN for a basis without a line. The line comes first, and each spline after it
    # has this slope taken off, so that no ridge can spread a straight effect over the splines.
    slopes: np.ndarray | None = None
    noise: float = 1.0  # the share of a real target's variance that curves leave unexplained

    def ridge(self, sample_size: float) -> float:
        """Return the default ridge: a prior on the curves, outweighed by rows that tell much."""
        return _RIDGE_ROWS * min(self.noise / _NOISY, 1) / sample_size

    def basis(self, column: int, values: np.ndarray) -> np.ndarray:
        """Return a column's (m, width) basis at some values; it is 0 at the least in training."""
        width, quantiles = int(self.widths[column]), self.quantiles[column]
        basis = splines(np.interp(values, quantiles, POSITIONS), width)
        if self.slopes is not None and not np.isnan(self.slopes[column, 0]):
            line = along(values, quantiles)[:, None]
            basis = np.hstack([line, basis[:, :-1] - line * self.slopes[column, 1:width]])
        basis[np.isnan(values)] = self.fill[column, :width]
        return basis.astype(values.dtype, copy=False)


def along(values: np.ndarray, quantiles: np.ndarray) -> np.ndarray:
    """Return the line that rises from 0 to 1 over a column's training range."""
    with np.errstate(over="ignore"):
        line = (values.astype(float) - quantiles[0]) / (quantiles[-1] - quantiles[0])
    return line.clip(-_FURTHEST, _FURTHEST)


def splines(positions: np.ndarray, width: int) -> np.ndarray:
    """Return ``width`` I-splines at (m,) positions in [0, 1]. Each rises from 0 to 1.

    A quadratic one is the integral of a hat over three knots a <= b <= c, scaled to an area of 1:
    ``(x - a)^2 / ((b - a)(c - a))`` up to b, and ``1 - (c - x)^2 / ((c - b)(c - a))`` from there.
    """
    x = positions[:, None]
    if width == 1:
        return x.copy()
    knots = np.pad(np.linspace(0, 1, width), 1, mode="edge")
    a, b, c = knots[:-2], knots[1:-1], knots[2:]
    rising = np.square(x.clip(a, b) - a) / np.where(b > a, b - a, 1)
    falling = np.square(c - x.clip(b, c)) / np.where(c > b, c - b, 1)
    return (rising + (c - b) - falling) / (c - a)
