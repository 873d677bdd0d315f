"""A spline basis for each numeric column, on which a linear model is an additive one.

A column is first mapped to [0, 1] by its weighted quantiles, which tames skew and outliers, and
keeps a curve level beyond the training range. The basis is of quadratic I-splines, the running
sums of B-splines. A ridge on their weights is one on the differences of neighbouring B-splines'
weights, so it smooths a curve where on B-splines it would only shrink it.

References
----------
Ramsay (1988), "Monotone Regression Splines in Action".
Eilers and Marx (1996), "Flexible Smoothing with B-splines and Penalties".
"""

import dataclasses
import functools
from typing import Self

import numpy as np
from scipy.interpolate import BSpline

from jaxsel._core.memory import require_memory
from jaxsel.estimators._inputs.encoding import Encoding
from jaxsel.estimators._inputs.types import Codes

_WIDEST = 8  # basis functions a column
# A model holds no more columns than there are rows, so wide bases would end a small table's order.
_ROWS_A_FUNCTION = 12
_POSITIONS = np.linspace(0, 1, 65)
# A value that many rows share, such as 0, must leave room on the curve for the others.
_LARGEST_SHARE = 1 / 16
_LARGEST_VALUE = 1e290  # so that no slope between two quantiles overflows
_RIDGE_ROWS = 4.0  # more would suit noisy curves, but shrinks the categories of a small table too


def smoothing_ridge(sample_size: float) -> float:
    """Return the default ridge: a fixed prior on the curves, which more rows outweigh."""
    return _RIDGE_ROWS / sample_size


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curves:
    """The bases of p input columns."""

    widths: np.ndarray  # (p,), with 0 for a category, or a constant or excluded column
    quantiles: np.ndarray  # (p, positions): the value at each of the evenly spaced positions
    fill: np.ndarray  # (p, widest): each basis function's mean, or NaN if gaps are not taken

    @classmethod
    def learn(
        cls, encoding: Encoding, codes: Codes, weights: np.ndarray, sample_size: float
    ) -> Self:
        """Lay a basis over each numeric column. One with d values gets at most d - 1 functions."""
        if not isinstance(codes, np.ndarray):
            raise TypeError(
                "a curve's basis is dense, so only model='linear' takes sparse X; "
                "convert it with X.toarray() if that fits."
            )
        p = encoding.n_columns
        numeric = np.setdiff1d(np.flatnonzero(encoding.n_levels == 0), encoding.ignored)
        _require_room(codes, numeric)
        encoding.require_finite(codes)  # the quantile transform would hide infinity from a kernel
        new = cls(
            widths=np.zeros(p, int),
            quantiles=np.zeros((p, len(_POSITIONS))),
            fill=np.full((p, _WIDEST), np.nan),
        )
        widest = int(np.clip(sample_size // _ROWS_A_FUNCTION, 1, _WIDEST))
        for column in numeric:
            x = codes[:, column].astype(float).clip(-_LARGEST_VALUE, _LARGEST_VALUE)
            rows = (weights > 0) & ~np.isnan(x)
            values, inverse = np.unique(x[rows], return_inverse=True)
            mass = np.bincount(inverse, weights[rows])
            if len(values) < 2:
                continue
            width = new.widths[column] = min(len(values) - 1, widest)
            new.quantiles[column] = np.interp(_POSITIONS, _positions_of(mass), values)
            if encoding.takes_gaps:
                new.fill[column, :width] = mass @ new.basis(column, values) / mass.sum()
        return new

    def basis(self, column: int, values: np.ndarray) -> np.ndarray:
        """Return a column's (m, width) basis at some values; each function rises from 0 to 1."""
        width = int(self.widths[column])
        basis = _splines(width)(np.interp(values, self.quantiles[column], _POSITIONS))
        basis[np.isnan(values)] = self.fill[column, :width]
        return basis.astype(values.dtype, copy=False)


def _positions_of(mass: np.ndarray) -> np.ndarray:
    """Place a column's sorted values in [0, 1], given the weight of each."""
    mass = np.minimum(mass, _LARGEST_SHARE * mass.sum())
    middle = np.concatenate([[0], np.cumsum(mass[1:] + mass[:-1])])
    rank = middle / middle[-1]
    # Ranks alone squeeze the tails, where even a straight line then bends too sharply to follow.
    return (rank + np.arccos(1 - 2 * rank) / np.pi) / 2


@functools.cache
def _splines(width: int) -> BSpline:
    degree = min(width, 2)
    knots = np.pad(np.linspace(0, 1, width + 2 - degree), degree, mode="edge")
    return BSpline(knots, np.tri(width + 1, width, -1), degree)


def _require_room(codes: np.ndarray, numeric: np.ndarray) -> None:
    """Refuse a table whose bases cannot fit, by the distinct values in a few of its rows."""
    few = np.sort(codes[:: -(-len(codes) // 32), numeric], axis=0)
    width = np.sum(few[1:] > few[:-1], axis=0).clip(1, _WIDEST).sum()
    require_memory(
        2.0 * len(codes) * width,  # on the host, and on the device
        codes.dtype,
        f"A spline basis for {len(numeric)} columns of {len(codes)} rows",
        "fit on fewer rows or columns, or set model='linear'",
    )
