"""Reading the values of a few features, as they arrive for one case or for some rows."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from jaxsel.tables.containers import as_frame, shape_of, unmasked
from jaxsel.tables.names import Keyed, as_dict, nearest
from jaxsel.tables.table import Table
from jaxsel.tables.types import Label, TableLike


def known_columns(
    table: Table, values: Mapping[Label, object], argument: str
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the input columns and the (1, columns) codes of each entry of one case."""
    if not hasattr(values, "keys"):
        raise TypeError(f"{argument} must map labels to values, not be a {type(values).__name__}.")
    keys, found = table.features.columns_by_key, []
    for key, value in as_dict(argument, values).items():
        if key not in keys:
            raise ValueError(f"{argument} holds {key!r}, which is no feature{nearest(key, keys)}")
        found.append((keys[key], read_values(table, value, key, keys[key], n_rows=None)))
    return found


def read_values(
    table: Table, values: object, label: Label, columns: np.ndarray, n_rows: int | None
) -> np.ndarray:
    """Return the codes of the values given for some columns, in some rows or in one case."""
    names, given = table.encoding.names, unmasked(values)
    own = [] if names is None else [names[j] for j in columns]
    if (frame := as_frame(given)) is not None:
        given = frame[own].to_native() if set(frame.columns) == set(own) else given
    elif n_rows is None:
        if isinstance(given, Keyed) and set(given.keys()) == set(own):
            given = [given[name] for name in own]
        given = np.asarray(given, object).reshape(1, -1)
    else:
        given = given.toarray() if hasattr(given, "toarray") else given
        is_numeric = isinstance(given, np.ndarray) and given.dtype.kind in "biuf"
        given = np.asarray(given, None if is_numeric else object)
        given = given[:, None] if given.ndim == 1 else given
    rows = cast(TableLike, given)
    if shape_of(rows) != (n_rows or 1, len(columns)):
        raise ValueError(
            f"the values of {label!r} have shape {shape_of(rows)}, "
            f"but {n_rows or 1} rows of {len(columns)} columns were asked for."
        )
    return table.encoding.read_columns(rows, columns)
