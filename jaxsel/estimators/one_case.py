"""Serving one case: from the values known so far, what to get next and what to answer now."""

import dataclasses
import json
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, cast

import numpy as np

from jaxsel._models.prices import Prices, with_slack
from jaxsel.tables.containers import as_frame, shape_of, unmasked
from jaxsel.tables.names import Keyed, as_dict, nearest
from jaxsel.tables.table import Table
from jaxsel.tables.types import Label, TableLike


@dataclasses.dataclass(frozen=True, kw_only=True)
class NextDecision:
    """Where one case stands.

    Attributes
    ----------
    feature : label or None
        The name of the feature to get next; None when nothing more is needed or affordable.
    prediction
        The answer from what is known.
    proba : ndarray of shape (classes,), or None for a regression
    spent : float
        The bill, set-ups included, for the known features that were asked for.
    """

    feature: Label
    prediction: object
    proba: np.ndarray | None
    spent: float

    def to_dict(self) -> dict[str, object]:
        """Return the fields as plain values that ``json.dumps`` takes; a date becomes text."""

        def plain(value: object) -> object:
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
                return value.tolist()
            return str(value)

        return json.loads(json.dumps(vars(self), default=plain))


class Case(NamedTuple):
    """The codes of one row's input columns, and the mask of those that are known."""

    codes: np.ndarray
    known: np.ndarray


class Advice(NamedTuple):
    """What a model makes of a case, whatever the budget."""

    group: int | None  # that it wants next
    free_part: bool  # whether it wants only the group's columns in `always`
    prediction: object
    proba: np.ndarray | None


def unknown_keys(
    values: Mapping[Label, object], keys: Mapping[Label, np.ndarray], argument: str = "known"
) -> Iterator[str]:
    """Describe each key of a case that is no feature."""
    if not hasattr(values, "keys"):
        raise TypeError(f"{argument} must map labels to values, not be a {type(values).__name__}.")
    for key in as_dict(argument, values):
        if key not in keys:
            yield f"{argument} holds {key!r}, which is no feature{nearest(key, keys)}"


def decide_case(
    table: Table,
    prices: Prices,
    advise: Callable[[Case], Advice],
    *,
    in_hand: Mapping[Label, object],
    known: Mapping[Label, object],
    budget: np.ndarray,
) -> NextDecision:
    """Take what is in hand, then go through the known values and charge for those asked for."""
    features, keys = table.features, table.features.columns_by_key
    for message in [*unknown_keys(in_hand, keys, "in_hand"), *unknown_keys(known, keys)]:
        raise ValueError(message)
    case = Case(np.full(len(features.of_column), np.nan, table.dtype), features.exclude.copy())
    is_paid, spent = np.zeros(len(features.labels), bool), np.zeros((), table.dtype)

    def take(key: Label, value: object) -> None:
        columns = keys[key]
        case.codes[columns] = read_values(table, value, key, columns, n_rows=None)[0]
        case.known[columns] = True
        # A group is paid for whole, so any of its priced columns shows that it has been.
        is_paid[features.of_column[columns[~features.always[columns]]]] = True

    def price_of(advice: Advice) -> np.ndarray | float:
        if advice.group is None or advice.free_part or is_paid[advice.group]:
            return 0.0
        return np.asarray(prices.marginal(is_paid))[advice.group]

    def is_affordable(advice: Advice) -> bool:
        return advice.group is not None and bool(spent + price_of(advice) <= with_slack(budget))

    for key in in_hand.keys():  # noqa: SIM118
        take(key, in_hand[key])
    advice = advise(case)
    for key in known.keys():  # noqa: SIM118
        price = price_of(advice) if is_affordable(advice) else 0.0
        take(key, known[key])
        if advice.group is not None and is_paid[advice.group]:
            spent = spent + price
        advice = advise(case)

    feature = None
    if advice.group is not None and is_affordable(advice):
        label = features.request(advice.group, advice.free_part)[0]
        feature = label if features.grouped else features.name(advice.group)
    return NextDecision(
        feature=feature, prediction=advice.prediction, proba=advice.proba, spent=float(spent)
    )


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
