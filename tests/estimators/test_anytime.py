import importlib
import itertools

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.linear_model import LinearRegression, LogisticRegression

from jaxsel import AnytimeClassifier, AnytimeRegressor, anytime
from tests.reference import anytime as reference
from tests.toys import H, toy

X, y = toy()
FRAME = pd.DataFrame(X, columns=list("abcd"))


def rss(model, X, y):
    return [np.sum((y - prediction) ** 2) for prediction in model.staged_predict(X)]


def test_toy():
    model = AnytimeRegressor().fit(X, y)
    assert model.order_.tolist() == [0, 2] and model.intercept_ == pytest.approx(5)
    np.testing.assert_allclose(model.coef_, [3, 0, -2, 0], atol=1e-12)
    np.testing.assert_allclose(rss(model, X, y), [106, 34, 2])
    assert "no remaining feature" in model.stop_reason_
    assert model.predict(X, budget=0).tolist() == [5] * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "x_unit", "y_unit", "shift"),
    [("f8", 1e-13, 1, 0), ("f4", 1, 1e-6, 0), ("f4", 1, 1, 1e4), ("f4", 1e25, 1e10, 0)],
)
def test_units(dtype, x_unit, y_unit, shift):
    model = AnytimeRegressor().fit((X * x_unit + shift).astype(dtype), y * y_unit)
    assert model.order_.tolist() == [0, 2] and model.coef_.dtype == dtype
    np.testing.assert_allclose(model.coef_ * x_unit / y_unit, [3, 0, -2, 0], atol=1e-3)


@pytest.mark.slow
def test_a_small_column_is_not_passed_over():
    model = AnytimeRegressor(max_steps=2).fit(X * [1e-3, 1, 1, 1], y + 0.1 * X[:, 1])
    assert model.order_.tolist() == [0, 2] and model.coef_[0] == pytest.approx(3000)


def test_ones_come_first_without_an_intercept():
    model = AnytimeRegressor(fit_intercept=False).fit(H[:, :4], y)
    assert model.order_.tolist() == [0, 1, 3] and model.intercept_ == 0
    assert model.coef_[0] == pytest.approx(5)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("costs", "ridge"), [(1, 0), ([1, 1, 100], 0), ([1, 1, 100], 0.1)])
def test_a_duplicate_is_never_bought(costs, ridge):
    model = AnytimeRegressor(costs=costs, ridge=ridge).fit(X[:, [0, 0, 2]], y)
    assert model.order_.tolist() == [0, 2]


@pytest.mark.slow
def test_column_order():
    for order in itertools.permutations(range(4)):
        assert np.take(order, AnytimeRegressor().fit(X[:, order], y).order_).tolist() == [0, 2]


@pytest.mark.slow
def test_more_steps_than_rank_or_columns():
    rng = np.random.default_rng(0)
    wide, target = rng.normal(size=(5, 50)), rng.normal(size=5)
    model = AnytimeRegressor(max_steps=10).fit(wide, target)
    assert len(model.order_) == 4 and rss(model, wide, target)[-1] < 1e-20
    with pytest.warns(UserWarning, match="clipped to 4"):
        AnytimeRegressor(max_steps=9).fit(X, y)


@pytest.mark.slow
def test_a_singular_group_is_charged_once():
    levels, target = np.eye(4)[[0, 0, 1, 1, 2, 2]], [1, 1, 2, 2, 3, 3]
    model = AnytimeRegressor(groups=["g"] * 4, costs=7).fit(levels, target)
    assert model.cumulative_cost_.tolist() == [0, 7]
    np.testing.assert_allclose(model.predict(levels), target)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("groups", "costs", "first"),
    [
        (list("baba"), [5, 2], "b"),
        ([("x", 1), 7, ("x", 1), 7], {7: 5, ("x", 1): 2}, ("x", 1)),
        ({"z": ["c", 0], "y": ["b", "d"]}, [2, 5], "z"),
        (pd.Series(list("qpqp"), list("dcba")), pd.Series({"q": 5, "p": 2}), "p"),
    ],
)
def test_ways_to_give_scattered_groups(groups, costs, first):
    model = AnytimeRegressor(groups=groups, costs=costs).fit(FRAME, y)
    assert model.order_.tolist() == [first] and model.cumulative_cost_.tolist() == [0, 2]
    assert rss(model, FRAME, y)[1] == pytest.approx(2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"costs": [1, -1, 1, 1]}, r"costs\['b'\] is -1.*always"),
        ({"costs": {"a": 1, "b": 1, "c": np.nan, "d": 1}}, r"costs\['c'\] is nan"),
        ({"costs": {"a": 1}}, "no entry for 'b'"),
        ({"costs": {"e": 1}}, "entry for 'e'"),
        ({"costs": "dear"}, "costs must be numbers"),
        ({"groups": [0, 0, 1, 1], "costs": [1, 1, 1]}, "2 groups"),
        ({"groups": [0, 1]}, "2 labels"),
        ({"groups": [0, 1, None, 1]}, r"groups\[2\]"),
        ({"groups": {"g": ["a", "b"], "h": ["b", "c", "d"]}}, "column 'b' is in both"),
        ({"groups": {"g": ["a", "b", "c"]}, "costs": {"g": 1}}, "costs has no entry for 'd'"),
        ({"groups": {"g": []}}, "empty"),
        ({"always": ["e"]}, "always holds 'e'"),
        ({"budget": -1}, "budget must be"),
        ({"missing": "drop"}, "missing must be"),
        ({"dtype": "int8"}, "dtype must be"),
    ],
)
def test_bad_parameters(options, message):
    with pytest.raises(ValueError, match=message):
        AnytimeRegressor(**options).fit(FRAME, y)


@pytest.mark.slow
def test_fixed_columns_need_no_group_or_price():
    model = AnytimeRegressor(groups={"g": ["c", "d"]}, costs={"g": 3}, always="a", exclude=["b"])
    assert model.fit(FRAME, y).order_.tolist() == ["g"]
    np.testing.assert_allclose(rss(model, FRAME, y), [34, 2])


@pytest.mark.slow
def test_the_constructors_budget_fixes_the_model():
    model, gappy = AnytimeRegressor(budget=1).fit(X, y), X * [1, np.nan, np.nan, np.nan]
    assert model.support_.tolist() == [True, False, False, False] and model.coef_[2] == 0
    assert model.score(gappy, y) == pytest.approx(1 - 34 / 106)
    np.testing.assert_array_equal(model.transform(gappy), X[:, :1])
    np.testing.assert_allclose(model.predict(X[:3], budget=[0, 1, 2]), [5, 2, 10])
    with pytest.raises(ValueError, match="NaN in column 2"):
        model.predict(gappy, budget=2)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_categories_and_gaps_equal_a_model_encoded_by_hand(library):
    library = importlib.import_module(library)
    colour = ["red", "blue", None, "green", "red", "blue", "green", "red"]
    size = [1.0, None, 2.5, 4.0, 3.0, 0.5, 2.0, 7.0]
    frame = library.DataFrame({"colour": colour, "size": size})
    by_hand = pd.get_dummies(pd.Series(colour), dtype=float).assign(size=size).astype(float)
    by_hand.iloc[2, :3] = np.nan
    by_hand = by_hand.fillna(by_hand.mean())

    model = AnytimeRegressor(missing="mean", criterion=None).fit(frame, y)
    assert model.coef_names_.tolist() == ["colour=blue", "colour=green", "colour=red", "size"]
    np.testing.assert_allclose(
        model.predict(frame), LinearRegression().fit(by_hand, y).predict(by_hand)
    )
    unseen = library.DataFrame({"colour": ["pink"], "size": [2.5]})
    np.testing.assert_allclose(model.predict(unseen), model.predict(frame[2:3]))
    with pytest.raises(ValueError, match="NaN in column 'size'"):
        AnytimeRegressor().fit(frame, y)
    with pytest.raises(ValueError, match="not seen in training in column 'colour'"):
        AnytimeRegressor().fit(frame[3:], y[3:]).predict(unseen)


@pytest.mark.exhaustive
def test_sparse_gaps_are_filled_with_the_mean():
    gappy = (X + 1) / 2
    gappy[0, 0] = np.nan
    dense, sparse = (
        AnytimeRegressor(missing="mean").fit(data, y)
        for data in (gappy, scipy.sparse.csc_array(gappy))
    )
    np.testing.assert_allclose(sparse.coef_, dense.coef_, atol=1e-10)


@pytest.mark.slow
def test_chunks_equal_one_fit_and_a_bad_chunk_is_named():
    chunks = [(X[:3], y[:3]), (X[3:], y[3:], np.ones(5))]
    model = AnytimeRegressor().fit_chunks(iter(chunks))
    np.testing.assert_allclose(rss(model, X, y), [106, 34, 2])
    for bad, message in ((X[:, :3], "3 features"), (X * [1, np.nan, 1, 1], "NaN in column 1")):
        with pytest.raises(ValueError, match=f"chunk 2: .*{message}") as caught:
            model.fit_chunks([*chunks, (bad, y)])
        assert anytime.fit(caught.value.moments).order.tolist() == [0, 2, -1, -1]


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("n_classes", [2, 3])
def test_the_last_classifier_equals_scikit_learn(n_classes):
    rng = np.random.default_rng(0)
    data = rng.normal(size=(60, 5))
    data = (data - data.mean(axis=0)) / data.std(axis=0)
    labels = np.array([3, 7, 9])[(data[:, :3] + rng.normal(size=(60, 3)))[:, :n_classes].argmax(1)]
    model = AnytimeClassifier(ridge=0.01, criterion=None).fit(data, labels)
    peer = LogisticRegression(C=1 / 0.6, tol=1e-10, max_iter=1000).fit(data, labels)
    np.testing.assert_allclose(model.predict_proba(data), peer.predict_proba(data), atol=1e-5)
    np.testing.assert_allclose(model.coef_, peer.coef_, atol=1e-5)
    frequencies = np.unique(labels, return_counts=True)[1] / 60
    np.testing.assert_allclose(model.predict_proba(data * np.nan, budget=0)[0], frequencies)
    on_demand = model.predict_on_demand(lambda column, rows: data[rows, column], 60)
    np.testing.assert_array_equal(on_demand, peer.predict(data))


@pytest.mark.slow
def test_heart_with_its_prices_and_gaps(shared_data):
    data = shared_data("heart")
    model = AnytimeRegressor(
        groups=data["groups"], costs=data["group_costs"], missing="mean", criterion=None
    )
    filled = np.where(np.isnan(data["X"]), np.nanmean(data["X"], axis=0), data["X"])
    expected, _ = reference.order(
        reference.Problem(filled, data["y"]), data["groups"], data["group_costs"], "fr"
    )
    assert model.fit(data["X"], data["y"]).order_.tolist() == expected
