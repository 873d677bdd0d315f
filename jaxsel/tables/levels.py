"""The one rule for text, which is learnt from the columns of a frame.

A column of text is levels if it is declared a category, or if at most half of its distinct values
look like amounts, or at most 20 do. In a table of under 40 rows, that 20 falls to half the rows,
but not below 5. Postcodes are levels too: digits with leading zeros, or of one width of four or
more. The latter need five rows to a value, and are refused with fewer. Any other column is numbers
if each value is a plain number or marks a gap, and is refused if not.

Spellings that differ only in outer spaces are one level. So are those that differ only in case,
unless the column is declared a category or the spellings differ in y. A level that was text in
training may come as a number later, and the reverse.

Among more than 20 levels, those that occur once are pooled as ``(other)``, and so are those beyond
the commonest 1024. That pool also takes any level that training did not see.
"""

import collections
import numbers
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsel.tables.containers import Series, is_gap
from jaxsel.tables.types import Label

UNSEEN = -1  # the code of a level that training did not meet

# Up to this many distinct values, one coefficient for each fits well whatever they stand for.
_FEW_VALUES = 20
_MOST_LEVELS = 1024
_MOST_POOLED = 0.2  # of the rows, in levels that recur but are beyond the most
_ID_SHARE = 0.9  # of the rows that have a value of their own
# What exports write for a missing number, in lower case.
_MARKERS = re.compile(r"[?.*_\-\u2013\u2014]*|#?n[/.]?a\.?|nan|nil|null|none|missing|unknown|\\n")
# What an amount looks like, where "k17", "shop 12" and "E11.9" are names.
_AMOUNT = re.compile(
    r"""(?! \W* \d+ [-/)\ ]+ \d+ [-/] \d )  # three groups are a date or a telephone number
    (?: (\W* | [A-Z]{3}\  | R\$\ ?) \d+ (\W+\d+)* (\D+ (\d{1,2}\D*)?)?  # $1,200  <0.5  5 ft 11
      | \d+ ([.,]\d+)? \ \S+  # 66 mL/min/1.73m2
      | \d+[a-z]+ (\ \d+[a-z]+)+  # 6h 40m 8s
      | (\D*\s\W? | [A-Z]{3}) \d+[.,]\d+ \D*  # about 2.5  USD66.69
    )""",
    re.VERBOSE,
)

# Tells, of two masks of rows, whether the first stands out among the second.
Differ = Callable[[np.ndarray, np.ndarray], bool]


class Levels(NamedTuple):
    """The levels that get a code of their own, and whether all others share one more."""

    kept: tuple[Label, ...]
    pooled: bool


def in_order(labels: Iterable[Any]) -> list[Label]:
    """Sort labels, by their text if they cannot be compared."""
    try:
        return sorted(labels)
    except TypeError:
        return sorted(labels, key=repr)


def marks_a_gap(entry: object) -> bool:
    """Tell whether a cell holds text, such as "?" or "N/A", that stands for a missing number."""
    return isinstance(entry, str) and bool(_MARKERS.fullmatch(entry.strip().lower()))


def learn_levels(
    series: Series, weights: np.ndarray, where: str, *, pool: bool, differ: Differ | None
) -> Levels | None:
    """Return the levels of a categorical column, or None for a numeric one.

    Without ``pool``, the rows are only the start of the data, so a level seen once may be common,
    and one that is declared may be yet to come.
    """
    import narwhals.stable.v2 as nw

    if series.dtype.is_temporal() or series.dtype.is_nested():
        raise TypeError(
            f"{where} has type {series.dtype}; turn it into numbers or categories, or leave it out."
        )
    if series.dtype.is_numeric() or series.dtype == nw.Boolean:
        return None
    counts: dict[Label, int] = collections.defaultdict(int)
    # Count rows, not weights: an identifier occurs in one row, however much that row weighs.
    entries = series.to_list()
    for entry, has_weight in zip(entries, (weights > 0).tolist(), strict=True):
        if not is_gap(entry):
            counts[entry] += has_weight
    if series.dtype not in (nw.Categorical, nw.Enum):
        if _holds_numbers(counts, where):
            return None
        alike = spelt_alike(entries, weights, differ)
        return _common_levels(counts, where, pool, _folded if alike else _stripped)
    if not pool and (declared := declared_levels(series, in_order)):
        return Levels(declared, pooled=False)
    return _common_levels(counts, where, pool, _stripped)


def declared_levels(
    series: Series, arranged: Callable[[list[Label]], list[Label]] = list
) -> tuple[Label, ...]:
    """Return the levels that a column's type lists, by default in its own order; or none."""
    import narwhals.stable.v2 as nw

    # The categories of polars are those of all its columns; only an Enum declares its own.
    is_own = series.dtype == nw.Categorical and not series.implementation.is_polars()
    declared = series.cat.get_categories().to_list() if is_own or series.dtype == nw.Enum else []
    is_short = len(declared) <= _MOST_LEVELS
    return tuple(dict.fromkeys(map(_storable, arranged(declared)))) if is_short else ()


def _as_number(entry: object) -> float | None:
    try:
        return float(entry)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        return None


def _holds_numbers(counts: dict[Label, int], where: str) -> bool:
    """Tell whether an undeclared column is one of measurements, and refuse it if that is unsure."""
    if not any(isinstance(entry, str) for entry in counts):
        return True
    values = [entry for entry in counts if not marks_a_gap(entry)]
    texts = [str(entry).strip() for entry in values]
    others = [str(entry).strip() for entry in values if _as_number(entry) is None]
    n_amounts = len(values) - sum(not _AMOUNT.fullmatch(text) for text in others)
    n_rows = sum(counts.values())
    if n_amounts <= max(len(values) / 2, min(_FEW_VALUES, max(n_rows / 2, 5))):
        return False
    if not others:
        # Postcodes are digits too. They keep their leading zeros, or one width, and they recur.
        are_digits = all(map(str.isdigit, texts))
        if are_digits and any(len(text) > 1 and text[0] == "0" for text in texts):
            return False
        if not (are_digits and len(texts[0]) > 3 and len(set(map(len, texts))) == 1):
            return True
        if n_rows >= 5 * len(values):
            return False
    shown = ", ".join(map(repr, (others or texts)[:3]))
    raise ValueError(
        f"{where} looks numeric, but holds the text {shown}; make it numeric, declare it a "
        "category, or leave it out."
    )


def _storable(level: Label) -> Label:
    """Text serves for any other object, such as the intervals of pandas.cut, and can be saved."""
    return level if isinstance(level, str | numbers.Real | np.bool_) else str(level)


def _stripped(level: Label) -> Label:
    return str(level).strip()


def _folded(level: Label) -> Label:
    return str(level).strip().casefold()


def spelt_alike(
    entries: Sequence[Label], weights: np.ndarray, differ: Differ | None
) -> list[list[Label]]:
    """Return the sets of spellings that mean one thing; none if the rows show that case matters."""
    spellings = collections.defaultdict(list)
    for entry in sorted({entry for entry in entries if isinstance(entry, str)}):
        spellings[_folded(entry)].append(entry)
    alike: list[list[Label]] = [list(own) for own in spellings.values() if len(own) > 1]
    if not alike or differ is None:
        return alike
    number: dict[Label, int] = {}
    codes = np.array([number.setdefault(_stripped(entry), len(number)) for entry in entries])
    codes[weights == 0] = -1
    sets = [np.unique([number[_stripped(entry)] for entry in own]) for own in alike]
    sizes = np.bincount(codes + 1, minlength=len(number) + 1)[1:]
    # Test only the commonest spellings: each further test is one more chance of a false alarm.
    for own in sorted(sets, key=lambda own: sizes[own].max() - sizes[own].sum())[:3]:
        among, seen = np.isin(codes, own), own[sizes[own] > 0]
        if len(seen) > 1 and any(differ(codes == code, among) for code in seen[:4]):
            return []
    return alike


def _common_levels(
    counts: dict[Label, int], where: str, pool: bool, key: Callable[[Label], Label]
) -> Levels:
    spellings: dict[Label, Label] = {}
    merged: dict[Label, int] = collections.defaultdict(int)
    for level in sorted(in_order(counts), key=lambda level: -counts[level]):
        spellings.setdefault(key(_storable(level)), _storable(level))  # the commonest spelling
    for level in in_order(counts):
        merged[spellings[key(_storable(level))]] += counts[level]
    if len(merged) <= _FEW_VALUES:
        return Levels(tuple(merged), pooled=False)

    seen, n_rows = [level for level, count in merged.items() if count > 0], sum(merged.values())
    is_id = len(seen) >= _ID_SHARE * n_rows
    # A level that was seen once would only learn its own row by heart.
    common = [level for level in seen if merged[level] >= 2] if pool or is_id else seen
    common.sort(key=lambda level: -merged[level])
    if sum(merged[level] for level in common[_MOST_LEVELS:]) > _MOST_POOLED * n_rows:
        raise ValueError(
            f"{where} has {len(seen)} levels, and the {_MOST_LEVELS} that a model can hold would "
            "leave many rows out; merge or encode them first, or leave it out."
        )
    kept = set(common[:_MOST_LEVELS])
    return Levels(tuple(level for level in merged if level in kept), len(kept) < len(merged))


def levels_of_part(counts: np.ndarray, *, is_pooled: bool) -> tuple[np.ndarray, bool]:
    """Return the mask of the codes that some of the rows keep, and whether they pool others."""
    n_pooled, own = (counts[-1], np.append(counts[:-1], 0)) if is_pooled else (0, counts)
    is_kept = own >= (1 if np.count_nonzero(own) + n_pooled <= _FEW_VALUES else 2)
    return is_kept, bool(counts[~is_kept].any())


def level_codes(
    entries: Sequence[Label], levels: Levels, *, takes_gaps: bool = False
) -> list[float]:
    """Return each entry's position among the levels; NaN for a gap.

    An entry that is no level is taken for one that it spells otherwise, as 1.0 does "1". Failing
    that, a marker such as "" is a gap, if gaps are taken: readers of files differ on just those.
    """
    exact = {level: code for code, level in enumerate(levels.kept)}
    by_value = {(isinstance(level, str), _as_number(level)): code for level, code in exact.items()}
    by_text = {str(level).strip(): code for level, code in exact.items()}
    folds = collections.Counter(map(_folded, by_text))
    by_fold = {_folded(text): code for text, code in by_text.items() if folds[_folded(text)] == 1}

    def look_up(entry: Label) -> float:
        is_text, number, text = isinstance(entry, str), _as_number(entry), str(entry).strip()
        if number is not None and (not is_text, number) in by_value:
            return by_value[not is_text, number]
        other: float = len(exact) if levels.pooled else UNSEEN
        if takes_gaps and marks_a_gap(entry):
            other = np.nan
        return by_text.get(text, by_fold.get(_folded(text), other))

    known = {
        entry: look_up(entry) for entry in set(entries) if not is_gap(entry) and entry not in exact
    }
    known |= exact
    return [np.nan if is_gap(entry) else known[entry] for entry in entries]
