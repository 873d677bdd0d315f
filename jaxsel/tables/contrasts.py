"""The rows of a table of coefficients: what each compares, in the user's own columns and units."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxsel.tables.curves import along
from jaxsel.tables.features import column_mask
from jaxsel.tables.levels import Levels, level_codes
from jaxsel.tables.names import as_dict, nearest
from jaxsel.tables.table import Table
from jaxsel.tables.types import Label

INTERCEPT, GAP, OTHER = "(intercept)", "(missing)", "(other)"
_CURVE_MIDDLE, _CURVE_POINTS = 32, [8, 20, 44, 56]  # among the positions of its basis


class Contrast(NamedTuple):
    """One level of a feature against another; with no level, one more unit of it."""

    feature: Label
    level: Label
    reference: Label
    change: np.ndarray  # in the kernel's columns of that feature


class Contrasts(NamedTuple):
    """Rows that compare, and the matrix that gives their values from ``[intercept, coef]``."""

    feature: list[Label]
    level: list[Label]
    reference: list[Label]
    matrix: np.ndarray


def contrasts_of(
    table: Table, support: np.ndarray, reference: Mapping[Label, Label] | None
) -> Contrasts:
    """Return the intercept and then each row of a mask of input columns, over their kernel columns.

    The intercept is that of a row whose numbers are 0, and whose categories and curves are at their
    references.
    """
    source, chosen = table.source[support[table.source]], _references(table, reference)
    found, rows = [Contrast(INTERCEPT, None, None, source)], [np.eye(1, 1 + len(source))[0]]
    for j in np.flatnonzero(support).tolist():
        places, describe = 1 + np.flatnonzero(source == j), _of_numbers
        if j in table.encoding.levels:
            describe = _of_category
        elif _is_bent(table, j):
            describe = _of_curve
        base, *own = describe(table, j, chosen.get(j))
        rows[0][places] = base.change
        for contrast in own:
            found.append(contrast)
            rows.append(np.zeros(1 + len(source)))
            rows[-1][places] = contrast.change
    feature, level, against, _ = map(list, zip(*found, strict=True))
    return Contrasts(feature, level, against, np.array(rows))


def _references(table: Table, given: Mapping[Label, Label] | None) -> dict[int, Label]:
    chosen, encoding = {}, table.encoding
    for key, level in as_dict("reference", {} if given is None else given).items():
        column = int(column_mask("reference", [key], encoding, {}, table.source).argmax())
        chosen[column] = level
        if column not in encoding.levels and not _is_bent(table, column):
            raise ValueError(
                f"reference names {encoding.describe(column)}, which is a number: its coefficient "
                "is for one more unit, from any value."
            )
    return chosen


def _is_bent(table: Table, column: int) -> bool:
    if (curves := table.curves) is None or not curves.widths[column]:
        return False
    has_line = curves.slopes is not None and not np.isnan(curves.slopes[column, 0])
    return bool(curves.widths[column] > 1 or not has_line)


def _name(table: Table, column: int) -> Label:
    return column if table.encoding.names is None else table.encoding.names[column]


def _expanded(table: Table, column: int, code: float) -> np.ndarray:
    """Return the kernel's columns of an input column that holds one code."""
    own = np.flatnonzero(table.source == column)
    return table.expand_some(np.full((1, len(own)), code), own)[0].astype(float)


# Each of the next three yields the reference itself, and then the rows.


def _of_numbers(table: Table, column: int, reference: Label) -> Iterator[Contrast]:
    name, identity = _name(table, column), np.eye(np.sum(table.source == column))
    zero, one = 0.0, 1.0
    if table.curves is not None and table.curves.widths[column]:
        ends = table.curves.quantiles[column]
        zero, one = along(np.zeros(1), ends)[0], 1 / (ends[-1] - ends[0])
    yield Contrast(name, None, None, zero * identity[0])
    yield Contrast(name, _range_of(table, column), None, one * identity[0])
    if column in table.encoding.flagged:  # a gap is filled with the mean, and then flagged
        yield Contrast(name, GAP, "(mean)", identity[-1])


def _range_of(table: Table, column: int) -> str | None:
    """Say where a slope ends, if the column's tail was clipped in training."""
    if (limits := table.encoding.limits) is None or not limits.counts[1, column]:
        return None
    ends = zip(("from", "up to"), limits.bounds[1:3, column], strict=True)
    return " ".join(f"{words} {end:.4g}" for words, end in ends if np.isfinite(end))


def _of_category(table: Table, column: int, reference: Label) -> Iterator[Contrast]:
    encoding = table.encoding
    kept = encoding.levels[column]
    codes = {level: float(kept.index(level)) for level in encoding.declared.get(column, kept)}
    if column in encoding.pooled:
        codes[OTHER] = len(kept)
    unknown = [
        level for level, code in codes.items() if code in encoding.weightless.get(column, ())
    ]
    if reference is None:
        reference = next((level for level in codes if level not in unknown), GAP)
    elif reference not in codes:
        if not (code := level_codes([reference], Levels(kept, pooled=False))[0]) >= 0:
            where, hint = encoding.describe(column), nearest(reference, codes)
            raise ValueError(f"reference holds {reference!r}, which is no level of {where}{hint}")
        reference = kept[int(code)]
    if column in encoding.flagged or reference == GAP:
        codes[GAP] = np.nan
    values = {level: _expanded(table, column, code) for level, code in codes.items()}
    values |= {level: np.nan * values[level] for level in unknown}
    yield from _against(_name(table, column), values, reference)


def _of_curve(table: Table, column: int, reference: Label) -> Iterator[Contrast]:
    """Read a curve at a few round values across its range, against one in the middle."""
    assert table.curves is not None
    quantiles, is_flagged = table.curves.quantiles[column], column in table.encoding.flagged
    digits = 1 - int(np.floor(np.log10(np.ptp(quantiles[_CURVE_POINTS]) or np.ptp(quantiles))))
    middle, *points = np.round(quantiles[[_CURVE_MIDDLE, *_CURVE_POINTS]], digits).tolist()
    reference = middle if reference is None else float(reference)  # type: ignore[arg-type]
    values: dict[Label, np.ndarray] = {}
    for point in sorted({reference, middle, *points}):
        basis = table.curves.basis(column, np.array([point]))[0]
        values[point] = np.pad(basis, (0, int(is_flagged)))
    if is_flagged:
        values[GAP] = _expanded(table, column, np.nan)
    yield from _against(_name(table, column), values, reference)


def _against(name: Label, values: dict[Label, np.ndarray], reference: Label) -> Iterator[Contrast]:
    yield Contrast(name, reference, None, base := values.pop(reference))
    for level, own in values.items():
        yield Contrast(name, level, reference, own - base)
