"""Which rows to leave out because their target is no measurement.

A stray target outweighs all the others under least squares. So it stays only if the features
account for it, or if it is 0 or one of a few fixed amounts. Its row goes if it is a rare slip, or
is spelt like a code: 99, 9997, or a negative number beside amounts. The user must decide about any
other value that repeats, and about varied strays in over 5% of the rows, so those are an error.
"""

import re

import numpy as np

from jaxsel.tables.fences import REPEATS, are_a_population, strays_of
from jaxsel.tables.limits import in_blocks
from jaxsel.tables.screening import Subsample, known_mean, separation

_DETERMINED = 0.9  # the purity from which a feature all but names the rows
_CODE = re.compile(r"9*[6-9]|(\d)\1+")  # such as 9, 98, 997 and 8888
_MOST_TIERS = 20
_MOST_NAMED = 5


def wild_targets(
    rows: Subsample, levels: np.ndarray, offered: np.ndarray, exposures: np.ndarray | None
) -> np.ndarray:
    """Return the rows to leave out. The masks are of the categories, and of the usable columns.

    Given (n, t) exposures, targets are judged by their rates.
    """
    assert rows.y is not None
    is_wild = np.zeros(len(rows.y), bool)
    for target, y in enumerate(rows.y.T.astype(float)):
        rate = y
        if exposures is not None:  # a short one gives any rate, and so counts as a usual one
            rate = y / (own := exposures[:, target]).clip(np.median(own[rows.weights > 0]))
        is_stray = strays_of(rate[:, None], rows) & (y != 0)  # nothing sold is a real outcome
        if is_stray.any() and not _are_real(y, is_stray, rows, levels, offered):
            is_wild |= is_stray
    return np.flatnonzero(is_wild)


def _are_real(
    y: np.ndarray, is_stray: np.ndarray, rows: Subsample, levels: np.ndarray, offered: np.ndarray
) -> bool:
    strays, values = np.flatnonzero(is_stray), np.unique(y[is_stray])
    if np.any(rows.take(strays[:1]).columns(np.flatnonzero(offered)) == y[strays[0]]):
        return False  # the code fills the whole record
    apart = separation(rows, is_stray, levels, offered)
    if apart.is_clear and apart.purity >= _DETERMINED:
        return True
    if _follow_a_line(y, is_stray, rows, offered & ~levels):
        return True
    rest = y[~is_stray & (rows.weights > 0)]
    if all(_looks_like_a_code(value, rest) for value in values):
        return False
    is_one_value = len(values) == 1 and len(strays) >= REPEATS
    if is_one_value and len(np.unique(rest)) < _MOST_TIERS:
        return True  # the highest of a few fixed amounts
    if apart.is_clear and not is_one_value:
        return True
    if not is_one_value and not are_a_population(rows.shares @ is_stray, np.array(len(values))):
        return False
    named = ", ".join(map(str, strays[:_MOST_NAMED])) + ", ..." * (len(strays) > _MOST_NAMED)
    raise ValueError(
        f"y holds {y[strays[0]]:g} or the like in {len(strays)} rows ({named}), far from the "
        f"others, which run from {rest.min():g} to {rest.max():g}, and no feature accounts for "
        "that. If it is a code or another unit, mend or drop those rows; if it is real, set "
        "outliers='keep'."
    )


def _looks_like_a_code(value: float, rest: np.ndarray) -> bool:
    digits = f"{abs(value):.10g}".replace(".", "").lstrip("0")
    return bool(value < 0 <= rest.min() or _CODE.fullmatch(digits))


def _follow_a_line(
    y: np.ndarray, is_stray: np.ndarray, rows: Subsample, numeric: np.ndarray
) -> bool:
    """Tell whether some column's line through the other rows foretells half of the strays' size."""
    drawn = np.union1d(rows.draw(), np.flatnonzero(is_stray))
    rows, y, is_stray = rows.take(drawn), y[drawn], is_stray[drawn]
    shares = rows.shares * ~is_stray / (rows.shares @ ~is_stray)
    with np.errstate(all="ignore"):
        y = y - shares @ y
        for own in in_blocks(np.flatnonzero(numeric), len(drawn)):
            Z = rows.columns(own)
            Z = np.nan_to_num(Z - known_mean(Z, shares))
            slopes = (shares * y) @ Z / (shares @ Z**2)
            errors = np.square(y[is_stray, None] - slopes * Z[is_stray]).sum(axis=0)
            if np.any(errors < np.square(y[is_stray]).sum() / 4):
                return True
    return False
