"""What must change no selection, swept over the table with seeded draws."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.contracts.estimators import ESTIMATORS, RESAMPLERS, over

pytestmark = pytest.mark.filterwarnings("ignore:.*cap on steps")
seeds = st.integers(0, 2**16)


def problem(make, seed):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(240, 2)), columns=["a", "b"])
    y = (2 * X["a"] - 1.5 * X["b"] + rng.normal(size=240)).to_numpy()
    return X, y > 0 if make.classifies else y, rng


def selection(model):
    return model.get_feature_names_out().tolist()


@pytest.mark.slow
@pytest.mark.sweep
@over(ESTIMATORS)
@pytest.mark.parametrize("width", [4, 60, 240])
@settings(max_examples=3)
@given(seed=seeds)
def test_a_noise_category_of_any_width(make, width, seed):
    X, y, rng = problem(make, seed)
    noisy = X.assign(noise=[f"k{k}" for k in rng.permutation(240) % width])
    model = make().fit(noisy, y)
    # An order goes on to whatever is left, so there the category must only come last.
    is_order = make.name.startswith(("Anytime", "ETANA", "FETANA")) and width < 10
    found = sorted(X.columns[model.order_[:2]]) if is_order else selection(model)
    assert found == selection(make().fit(X, y)) == ["a", "b"]


@pytest.mark.sweep
@over(ESTIMATORS + RESAMPLERS)
@settings(max_examples=4)
@given(seed=seeds, kind=st.sampled_from(["id", "date", "gaps", "y"]))
def test_an_excluded_column_of_any_kind(make, seed, kind):
    X, y, _ = problem(make, seed)
    columns = {
        "id": [f"row {k}" for k in range(240)],
        "date": pd.date_range("2020-01-01", periods=240),
        "gaps": np.resize([np.nan, np.inf, 1], 240),
        "y": y,
    }
    model, plain = (
        make(exclude=["extra"]).fit(wide := X.assign(extra=columns[kind]), y),
        make().fit(X, y),
    )
    np.testing.assert_array_equal(model.transform(wide), plain.transform(X))
    if make.predicts and not make.random:
        np.testing.assert_allclose(model.predict(wide) * 1.0, plain.predict(X) * 1.0, atol=1e-8)


@pytest.mark.sweep
@over(ESTIMATORS + RESAMPLERS)
@settings(max_examples=4)
@given(seed=seeds, offset=st.sampled_from([293, -1e4, 1.7e9]), unit=st.sampled_from([1e-6, 1e5]))
def test_an_offset_and_the_unit_of_y(make, seed, offset, unit):
    X, y, rng = problem(make, seed)
    X = X.assign(c=rng.normal(size=240))
    moved = make().fit(X + offset, y if make.classifies else unit * (y + offset))
    assert selection(moved) == selection(make().fit(X, y))
