"""Checking a finished linear fit against some of its rows, in float64 on the host.

It may have lost a feature to rounding, or given no weight to one that was forced in.
"""

import numpy as np

from jaxsel._core.notices import warn
from jaxsel._core.numerics import resolution, rounding_floor
from jaxsel._core.resident import Resident
from jaxsel.tables.training import Data

_COLUMNS_AT_A_TIME = 2048
_NEARLY_NOTHING = 1e-3  # of a column's variance
_MOST_NAMED = 5


def hides_a_feature(coef: np.ndarray, data: Data) -> bool:
    """Tell whether a float32 least-squares model stopped at the rounding floor with more to gain.

    It serves where no kernel could look at its residual, as after a fit from moments. A sample of
    the rows is taken in float64.
    """
    if (table := data.table).dtype != np.float32:
        return False
    data = data.sample()
    assert data.y is not None
    coef, n = np.atleast_2d(coef).T, len(data.weights)
    used = np.flatnonzero(coef.any(axis=1))
    if not 0 < 2 * len(used) < n:  # so many columns could fit any rows
        return False
    w = data.weights.astype(float) / data.weights.sum(dtype=float)

    def centred(values: np.ndarray) -> np.ndarray:
        return (values - w @ values) * np.sqrt(w)[:, None]

    codes, y = data.stored, centred(data.y.reshape(n, -1))
    if isinstance(codes, Resident):  # a fit far above the floor can be seen so on the device
        rough = y - centred(table.matrix(codes).centred_product(coef))
        if np.square(rough).sum() >= 2 * rounding_floor(data.weights) * np.square(y).sum():
            return False
    X = centred(table.take(codes, used))
    residual = y - X @ coef[used]
    left, total = np.square(residual).sum(), np.square(y).sum()
    if left >= rounding_floor(data.weights) * total:
        return False
    beyond_reach = np.square(y - X @ np.linalg.lstsq(X, y)[0]).sum()
    if beyond_reach <= resolution(data.weights) ** 2 * total:  # these columns give y exactly
        return False

    def gain(columns: np.ndarray) -> float:
        Z = centred(table.take(codes, columns))
        squares = np.maximum(np.square(Z).sum(axis=0), np.finfo(float).tiny)
        return float(np.max(np.square(Z.T @ residual).sum(axis=1) / squares))

    allowed = np.flatnonzero(~table.features.exclude[table.source])
    best = max(map(gain, np.array_split(allowed, -(-len(allowed) // _COLUMNS_AT_A_TIME))))
    by_luck = 2 * np.log(n * len(allowed)) * np.square(w).sum() * left
    return bool(best > by_luck + resolution(data.weights) ** 2 * total)


def warn_of_dependent_columns(coef: np.ndarray, data: Data) -> None:
    """Name the columns in ``always`` that got no weight because the others there explain them.

    A category counts only if it lost every level, since one level is always redundant.
    """
    table, has_weight = data.table, np.atleast_2d(coef).any(axis=0)
    suspects = table.features.always & ~table.support_of(np.flatnonzero(has_weight))
    if not suspects.any():
        return
    codes = data.sample().stored
    dropped = np.flatnonzero(suspects[table.source])
    kept = np.flatnonzero(has_weight & table.features.always[table.source])
    # A column may also have no weight because it is constant, or because 0 is its best weight.
    Z, basis = (table.take(codes, columns).astype(float) for columns in (dropped, kept))
    varies, Z, basis = np.ptp(Z, axis=0) > 0, Z - Z.mean(axis=0), basis - basis.mean(axis=0)
    basis /= np.maximum(np.linalg.norm(basis, axis=0), np.finfo(float).tiny)
    left = np.square(Z - basis @ np.linalg.lstsq(basis, Z)[0]).sum(axis=0)
    explained = varies & (left < _NEARLY_NOTHING * np.square(Z).sum(axis=0))
    if names := [
        table.encoding.describe(int(j)) for j in np.unique(table.source[dropped[explained]])
    ]:
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        remedy = ", or set dtype='float64'" if table.dtype == np.float32 else ""
        warn(
            f"no weight went to {', '.join(names[:_MOST_NAMED])}{more} in always, which the others "
            f"there explain to the precision of {table.dtype}; drop what is redundant, or centre "
            f"columns before taking powers and products{remedy}."
        )
