"""The direction that the user requires of each column's effect."""

import numbers
from typing import Any

import numpy as np

from jaxsel.tables.containers import as_frame
from jaxsel.tables.encoding import Encoding
from jaxsel.tables.features import Features, column_mask
from jaxsel.tables.names import Keyed, as_dict
from jaxsel.tables.types import TableLike


def read_signs(given: Any, encoding: Encoding, features: Features) -> np.ndarray | None:
    """Return +1, -1 or 0 for each input column; None if all are free."""
    if given is None:
        return None
    signs = np.zeros(encoding.n_columns, np.int8)
    if isinstance(given, Keyed):
        labels = features.labels.tolist()[: features.n_listed] if features.grouped else []
        groups, is_set = {label: g for g, label in enumerate(labels)}, signs != 0
        for key, sign in as_dict("signs", given).items():
            own = column_mask("signs", [key], encoding, groups, features.of_column)
            for column in np.flatnonzero(own & is_set & (signs != _sign(sign, key)))[:1]:
                raise ValueError(f"signs gives {encoding.describe(column)} two different signs.")
            signs[own], is_set = sign, is_set | own
    elif np.shape(given) in ((), signs.shape):
        entries = np.broadcast_to(np.asarray(given, object), signs.shape)
        signs[:] = [_sign(sign, column) for column, sign in enumerate(entries)]
    else:
        raise ValueError(
            f"signs has shape {np.shape(given)}, but there are {len(signs)} columns; give one "
            "sign for each, or a mapping from the names or positions of some."
        )
    signs[features.exclude] = 0
    return signs if signs.any() else None


def _sign(value: object, key: object) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value not in (-1, 0, 1):
        raise ValueError(f"signs[{key!r}] is {value!r}; it must be +1, -1, or 0 for no constraint.")
    return int(float(value))


def ordered_columns(X: TableLike, signs: np.ndarray | None) -> tuple[int, ...]:
    """Return the columns with a sign that are declared to be ordered categories."""
    if signs is None or (frame := as_frame(X)) is None:
        return ()
    import narwhals.stable.v2 as nw

    return tuple(
        j for j in np.flatnonzero(signs).tolist() if nw.is_ordered_categorical(frame[:, j])
    )


def require_order(signs: np.ndarray | None, encoding: Encoding) -> None:
    """Refuse a sign for a category whose levels have no order."""
    for column in encoding.levels:
        if signs is not None and signs[column] and column not in encoding.stepped:
            raise ValueError(
                f"signs gives a direction to {encoding.describe(column)}, an unordered category; "
                "declare the order of its levels (an ordered Categorical in pandas, an Enum in "
                "polars), or give it the sign 0."
            )
