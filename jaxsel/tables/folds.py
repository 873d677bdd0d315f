"""A fold's own encoding, so that nothing of its held-out rows reaches its model."""

import dataclasses

import numpy as np

from jaxsel.tables.containers import is_resident
from jaxsel.tables.learning import learn_values
from jaxsel.tables.levels import UNSEEN, levels_of_part
from jaxsel.tables.training import Data


def depends_on_rows(data: Data, parts: list[np.ndarray]) -> bool:
    """Tell whether any part of the rows might be encoded otherwise than all of them are."""
    table, encoding, codes = data.table, data.table.encoding, data.stored
    if table.curves is not None or table.outliers():
        return True
    if encoding.fill is not None:
        if is_resident(codes):
            has_gaps = not codes.summary().are_finite.all()
        else:
            has_gaps = bool(np.isnan(codes if isinstance(codes, np.ndarray) else codes.data).any())
        if has_gaps:
            return True
    return any(
        not np.array_equal(_new_codes(data, column, rows), np.arange(encoding.n_levels[column]))
        for column in encoding.levels
        if column not in encoding.stepped
        for rows in parts
    )


def with_own_encoding(data: Data, rows: np.ndarray) -> Data:
    """Return all the rows, with weight on some alone, and encoded as a fit to those would."""
    old, codes = data.table.encoding, data.stored
    levels, pooled = {}, []
    if old.levels:
        codes = data.codes.copy()
    for column, names in old.levels.items():
        if column in old.stepped:  # its levels are declared, not learnt
            levels[column] = names
            continue
        new = _new_codes(data, column, rows)
        is_kept = levels_of_part(_counts(data, column, rows), is_pooled=column in old.pooled)[0]
        levels[column] = tuple(name for name, kept in zip(names, is_kept, strict=False) if kept)
        pooled += [column] * int(len(levels[column]) in new)
        assert isinstance(codes, np.ndarray)
        known = codes[:, column] >= 0
        codes[known, column] = new[codes[known, column].astype(int)]
    # A level that only the held-out rows have is no mistake of the user's: it is read as a gap.
    encoding = dataclasses.replace(old, levels=levels, pooled=(*pooled,), declared={})
    encoding = dataclasses.replace(encoding, takes_gaps=True, fill=None, flagged=(), limits=None)
    part = weighted_to(dataclasses.replace(data, stored=codes), rows)
    part = learn_values(part.with_table(encoding=encoding, curves=None))
    if (limits := part.table.encoding.limits) is None or old.limits is None:
        return part
    # Held-out rows go to the kernel with the others, so they are treated now as new rows would be.
    stored = limits.apply_to_table(codes, old.limits.treated, as_nan=True)
    return dataclasses.replace(part, stored=stored)


def weighted_to(data: Data, rows: np.ndarray) -> Data:
    """Return all the rows, of which only some have weight: once for each time they are listed."""
    counts = np.bincount(rows, minlength=len(data.weights)).astype(data.weights.dtype)
    given = None if data.sample_weights is None else counts * data.sample_weights
    return dataclasses.replace(data, weights=counts * data.weights, sample_weights=given)


def _counts(data: Data, column: int, rows: np.ndarray) -> np.ndarray:
    codes = data.codes[rows[data.weights[rows] > 0], column]
    n_levels = data.table.encoding.n_levels[column]
    return np.bincount(codes[codes >= 0].astype(int), minlength=n_levels)


def _new_codes(data: Data, column: int, rows: np.ndarray) -> np.ndarray:
    """Return the code that each of a category's codes has for some of the rows."""
    is_pooled = column in data.table.encoding.pooled
    is_kept, pools = levels_of_part(_counts(data, column, rows), is_pooled=is_pooled)
    return np.where(is_kept, np.cumsum(is_kept) - 1, is_kept.sum() if pools else UNSEEN)
