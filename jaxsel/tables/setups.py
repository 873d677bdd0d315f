"""The user's names for set-ups and their prices, turned into a price list."""

from collections.abc import Hashable, Iterator

import numpy as np

from jaxsel._models.prices import Prices, check_prices
from jaxsel.tables.features import Features, as_mask, listed_entries
from jaxsel.tables.names import Keyed, as_dict, nearest
from jaxsel.tables.types import Columns, Label, SetupCosts, Setups


def read_prices(
    features: Features, costs: np.ndarray, setups: Setups | None, setup_costs: SetupCosts | None
) -> Prices:
    """Return the price list, given one cost a group."""
    # A Series of set-ups may repeat a name, once for each of its features.
    lists = _keyed("setups", setups)
    needed = {name: lists[name] for name in lists.keys()}  # noqa: SIM118
    prices = as_dict("setup_costs", _keyed("setup_costs", setup_costs))
    for name in [name for name in prices if name not in needed][:1]:
        raise ValueError(f"setup_costs has {name!r}, which is not in setups{nearest(name, needed)}")
    needs, amounts = np.zeros((len(costs), len(needed)), bool), np.zeros(len(needed), costs.dtype)
    for setup, (name, listed) in enumerate(needed.items()):
        if name not in prices:
            raise ValueError(f"the set-up {name!r} has no price in setup_costs.")
        amounts[setup] = _amount(name, prices[name])
        needs[_groups_that_need(name, listed, features), setup] = True
    is_free = np.bincount(features.of_column, features.always, len(costs)) > 0
    return check_prices(costs, needs, amounts, len(costs), costs.dtype).given(is_free)


def _keyed(argument: str, given: object) -> Keyed:
    if given is not None and not isinstance(given, Keyed):
        raise ValueError(f"{argument} must be a mapping from the set-ups' names, not {given!r}.")
    return {} if given is None else given


def _groups_that_need(name: Label, listed: Columns, features: Features) -> list[int]:
    """Read one set-up's list of features, or its mask of columns."""
    if isinstance(listed, Iterator):  # a fit reads the list more than once
        raise ValueError(f"setups[{name!r}] must be a list of features, not an iterator.")
    mask = as_mask(f"setups[{name!r}]", listed, features.column_names, len(features.of_column))
    if mask is not None:
        return features.of_column[mask].tolist()
    number, entries = features.group_numbers(), listed_entries(listed)
    for entry in entries:
        # A bool would pass for the label 0 or 1.
        if isinstance(entry, bool) or not isinstance(entry, Hashable) or entry not in number:
            hint = nearest(entry, number)
            raise ValueError(f"the set-up {name!r} lists {entry!r}, which is no feature{hint}")
    return [number[entry] for entry in entries]


def _amount(name: Label, price: object) -> float:
    try:
        amount = float(price)  # type: ignore[arg-type]
    except (TypeError, ValueError):
        amount = np.nan
    if not 0 <= amount < np.inf:
        raise ValueError(f"setup_costs[{name!r}] is {price}; it must be finite and at least 0.")
    return amount
