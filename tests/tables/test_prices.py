"""The price list against bills added up by hand, and what is said of a wrong one."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel import AnytimeRegressor
from tests.clinic import PRICES, REAL, X, bill

TABLE = AnytimeRegressor().read_training(X, REAL).table


def test_bills_and_marginal_prices_of_every_subset():
    prices, masks = TABLE.prices(**PRICES), np.array([*itertools.product([False, True], repeat=6)])
    for own in (prices, jax.device_put(prices)):
        assert own.bill(masks).tolist() == [bill(X.columns[mask]) for mask in masks]
        for mask, marginal in zip(masks, np.asarray(own.marginal(masks)), strict=True):
            expected = [bill([name], in_hand=X.columns[mask]) for name in X.columns]
            assert marginal.tolist() == expected


def test_an_order_is_charged_each_set_up_once():
    assert TABLE.prices(**PRICES).charges(np.array([3, 5, 2, 0, -1])).tolist() == [22, 16, 3, 1, 0]


def test_a_set_up_may_be_a_mask_of_the_columns():
    draw, visit = (X.columns.isin(names) for names in PRICES["setups"].values())
    masks = {"draw": draw, "visit": pd.Series(visit, X.columns)[::-1]}
    found = TABLE.prices(**PRICES | {"setups": masks})
    np.testing.assert_array_equal(found.needs, TABLE.prices(**PRICES).needs)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["columns", "one series", "masks", "masks by name"])
def test_set_ups_cut_from_a_sheet_mean_the_same_once_stored(form, tmp_path):
    sheet = pd.DataFrame(
        [(name, own) for name, listed in PRICES["setups"].items() for own in listed],
        columns=["setup", "feature"],
    )
    masks = {name: X.columns.isin(listed) for name, listed in PRICES["setups"].items()}
    setups = {
        "columns": {name: rows["feature"] for name, rows in sheet.groupby("setup")},
        "one series": sheet.set_index("setup")["feature"],
        "masks": {name: pd.Series(mask) for name, mask in masks.items()},
        "masks by name": {name: pd.Series(mask, X.columns)[::-1] for name, mask in masks.items()},
    }[form]
    jaxsel.save(AnytimeRegressor(**PRICES | {"setups": setups}).fit(X, REAL), tmp_path / "m.npz")
    stored = jaxsel.load(tmp_path / "m.npz").setups
    found = TABLE.prices(**PRICES | {"setups": stored})
    np.testing.assert_array_equal(found.needs, TABLE.prices(**PRICES).needs)


def test_what_is_always_in_has_paid_for_its_set_ups():
    table = AnytimeRegressor(always=["T3"]).read_training(X, REAL).table
    assert table.prices(**PRICES).marginal(np.zeros(6, bool))[[2, 4]].tolist() == [7, 2.5]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"setups": {"draw": ["tsh"], "visit": []}}, "'draw' lists 'tsh'.*did you mean 'TSH'"),
        ({"setup_costs": {"draw": 1}}, "'visit' has no price"),
        ({"setup_costs": None}, "'draw' has no price"),
        ({"setup_costs": {"draw": -1, "visit": 1}}, r"setup_costs\['draw'\] is -1"),
        ({"setup_costs": {"draw": np.nan, "visit": 1}}, r"setup_costs\['draw'\] is nan"),
        ({"setup_costs": {"draw": 1, "visit": 1, "Draw": 2}}, "has 'Draw', which is not in setups"),
        ({"setups": [["TSH"]]}, "setups must be a mapping"),
        ({"setups": {"draw": [["TSH"]], "visit": []}}, r"'draw' lists \['TSH'\]"),
        ({"setups": {"draw": ["TSH", True], "visit": []}}, "'draw' lists True"),
        ({"setups": {"draw": [True, False], "visit": []}}, r"setups\['draw'\]"),
        ({"setups": {"draw": iter(["TSH"]), "visit": []}}, "'draw'.*not an iterator"),
        ({"setup_costs": pd.Series(1, ["draw", "draw", "visit"])}, "several entries for 'draw'"),
    ],
)
def test_a_wrong_set_up_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        TABLE.prices(**PRICES | change)
