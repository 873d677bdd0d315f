"""FoBa with prices and budgets, against enumeration and bills added up by hand."""

import itertools

import jax
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

import jaxsel
from jaxsel import FoBaClassifier, FoBaRegressor, PathCV, StabilitySelection, Status, foba
from tests.clinic import LABELS, PRICES, REAL, X, bill


def problem(seed, p=13, n=120):
    """Draw correlated columns and prices from 1 to 100. Odd seeds have set-ups."""
    rng = np.random.default_rng(seed)
    data = (
        rng.normal(size=(n, p)) + rng.normal(size=(n, 3)) @ rng.normal(size=(3, p)) * rng.random()
    )
    y = data @ (rng.normal(size=p) * (rng.random(p) < 0.7)) + rng.normal(size=n)
    costs, needs = 10 ** rng.uniform(0, 2, p), (rng.random((p, 3)) < 0.3) & bool(seed % 2)
    setup_costs = 10 ** rng.uniform(0.5, 2, 3)
    budget = rng.uniform(0.1, 0.6) * (costs.sum() + needs.any(axis=0) @ setup_costs)
    return data, y, {"costs": costs, "setups": needs, "setup_costs": setup_costs, "budget": budget}


def bills(masks, prices):
    return masks @ prices["costs"] + (masks @ prices["setups"]) @ prices["setup_costs"]


def maximal_subsets(prices):
    """Return the subsets within the budget to which nothing can be added."""
    p = len(prices["costs"])
    masks = np.array(list(itertools.product([False, True], repeat=p)))
    fits, numbers = bills(masks, prices) <= prices["budget"], np.arange(2**p)
    grows = [fits[numbers | 1 << j] & (numbers >> j & 1 == 0) for j in range(p)]
    return masks[fits & ~np.any(grows, axis=0)]


def explained(data, y, mask):
    data, y = data[:, mask] - data[:, mask].mean(axis=0), y - y.mean()
    return y @ data @ np.linalg.solve(data.T @ data, data.T @ y)


def shares_of_the_best(seeds):
    for data, y, prices in map(problem, seeds):
        chosen = np.asarray(foba.fit(data, y, **prices).support)
        assert bills(chosen, prices) <= prices["budget"]
        best = max(explained(data, y, mask) for mask in maximal_subsets(prices))
        yield explained(data, y, chosen) / best if best else 1.0


def logistic_shares_of_the_best(seeds, p=7):
    for data, y, prices in (problem(seed, p) for seed in seeds):
        y = y + 2 * np.random.default_rng(0).logistic(size=len(y)) > 0

        def gain(mask, data=data, y=y):
            if not mask.any():
                return 0.0
            proba = LogisticRegression(C=1e4).fit(data[:, mask], y).predict_proba(data[:, mask])
            return log_loss(y, np.full(len(y), y.mean())) - log_loss(y, proba)

        chosen = np.asarray(foba.fit(data, y, loss="logistic", **prices).support)
        assert bills(chosen, prices) <= prices["budget"]
        best = max(map(gain, maximal_subsets(prices)))
        yield gain(chosen) / best if best else 1.0


@pytest.mark.slow
def test_least_squares_is_within_two_percent_of_enumeration():
    assert np.mean(np.array(list(shares_of_the_best(range(100)))) >= 0.98) >= 0.95


@pytest.mark.exhaustive
def test_logistic_is_within_two_percent_of_enumeration():
    assert min(logistic_shares_of_the_best(range(8))) >= 0.98


@pytest.mark.exhaustive
def test_vmap_over_prices_and_budgets_equals_a_loop():
    X, y, prices = problem(1)
    costs, budgets = prices["costs"] * np.array([[1], [2], [1], [1]]), np.array([60, 200, 0, -1.0])

    def fit(costs, budget):
        return foba.fit(X, y, **prices | {"costs": costs, "budget": budget})

    paths = jax.jit(jax.vmap(fit))(costs, budgets)
    for i in range(3):
        np.testing.assert_array_equal(paths.support[i], fit(costs[i], budgets[i]).support)
    assert paths.status[3] == Status.INVALID_INPUT


@pytest.mark.exhaustive
@pytest.mark.parametrize("budget", [2, 14, 27, 29.5, 33, 100])
def test_the_estimator_finds_the_best_subset_at_its_true_bill(budget):
    model = FoBaRegressor(**PRICES, budget=budget, criterion=None).fit(X, REAL)
    masks = map(np.array, itertools.product([False, True], repeat=6))
    masks = [mask for mask in masks if bill(X.columns[mask]) <= budget]
    best = max(masks, key=lambda mask: explained(X.to_numpy(), REAL, mask))
    np.testing.assert_array_equal(model.support_, best)
    table = model.path_table()
    bought = [table["feature"][1 : step + 1] for step in table["step"]]
    assert table["cost"].tolist() == [bill(names) for names in bought]
    assert table["loss"][-1] == pytest.approx(np.mean((model.predict(X) - REAL) ** 2) / 2)
    for own in model.frontier():
        names = own.get_feature_names_out()
        assert own.mean_cost(X) == bill(names) <= budget
        np.testing.assert_array_equal(
            own.predict(X[names] if len(names) else X), model.predict(X, size=own.max_features)
        )


@pytest.mark.slow
def test_a_bundle_is_seen_behind_a_dear_set_up():
    y = X @ [0, 0, 1, 1, 1, 1]
    costs = dict.fromkeys(X, 1) | {"scan": 14}
    prices = {"costs": costs, "setups": {"draw": ["TSH", "T3", "TT4"]}, "setup_costs": {"draw": 20}}
    table = FoBaRegressor(**prices, exclude=["age", "bmi"]).fit(X, y).path_table()
    assert table["cost"].tolist() == [0, 21, 22, 23, 37]


@pytest.mark.slow
def test_cheap_noise_does_not_hide_a_dear_feature_from_the_criterion():
    wide = np.random.default_rng(0).normal(size=(100, 30))
    model = FoBaRegressor(costs=[1e6] + [1] * 28).fit(wide[:, :29], 2 * wide[:, 0] + wide[:, 29])
    assert model.get_support(indices=True).tolist() == [0]


@pytest.mark.exhaustive
def test_limits_of_the_budget():
    with pytest.warns(UserWarning, match="buys nothing: the cheapest feature, 'age', costs 1"):
        empty = FoBaRegressor(**PRICES, budget=0.5).fit(X, REAL)
    np.testing.assert_allclose(empty.predict(X * np.nan), REAL.mean())
    assert FoBaRegressor(budget=2.5).fit(X, REAL).get_feature_names_out().tolist() == ["TSH", "T3"]
    for budget, size in (0.3, 2), (0.2999, 1):
        model = FoBaRegressor(costs=[9, 9, 0.1, 0.2, 9, 9], budget=budget).fit(X, REAL)
        assert model.support_.sum() == size
    for budget in -1, np.nan, [1, 2]:
        with pytest.raises(ValueError, match="budget must be"):
            FoBaRegressor(budget=budget).fit(X, REAL)


def test_always_pays_for_its_set_ups_and_max_features_is_a_second_bound():
    model = FoBaRegressor(**PRICES, budget=5, always=["TSH"], max_features=2).fit(X, REAL)
    assert model.get_feature_names_out().tolist() == ["TSH", "T3", "TT4"]
    assert model.mean_cost(X) == 4.5
    model.set_params(max_features=0).fit(X, REAL)
    assert model.get_feature_names_out().tolist() == ["TSH"]


@pytest.mark.exhaustive
def test_class_weight_is_a_row_weight_and_all_is_stored(tmp_path):
    model = FoBaClassifier(**PRICES, budget=30)
    weighted = clone(model).fit(X, LABELS, sample_weight=np.where(LABELS == "sick", 3, 1))
    model.set_params(class_weight={"sick": 3}).fit(X, LABELS)
    np.testing.assert_allclose(model.coef_, weighted.coef_)
    jaxsel.save(model, tmp_path / "model.npz")
    loaded, paid = jaxsel.load(tmp_path / "model.npz"), X[model.get_feature_names_out()]
    np.testing.assert_array_equal(loaded.predict_proba(paid), model.predict_proba(X))
    assert loaded.mean_cost(X) == bill(paid.columns) <= 30


@pytest.mark.exhaustive
def test_model_selection_keeps_to_the_budget():
    model = FoBaRegressor(**PRICES, budget=30)
    search = PathCV(model, scoring="r2").fit(X, REAL)
    assert 27 <= bill(search.get_feature_names_out()) <= 30
    assert search.path_table()["cost"].max() <= 30
    stable = StabilitySelection(model, n_subsamples=4, random_state=0).fit(X, REAL)
    assert 27 <= bill(stable.get_feature_names_out()) <= 30


@pytest.mark.exhaustive
@pytest.mark.parametrize("missing", ["error", "mean"])
def test_a_smaller_model_reads_the_columns_that_it_pays_for(missing):
    y, costs = X @ [1, 1, 0, 0, 0, 1.2], dict.fromkeys(X, 9) | {"age": 1, "bmi": 1, "scan": 2}
    model = FoBaRegressor(costs=costs, budget=2, missing=missing).fit(X, y)
    assert model.get_feature_names_out().tolist() == ["age", "bmi"]
    np.testing.assert_array_equal(model.predict(X[["scan"]], size=1), model.predict(X, size=1))
    with pytest.raises(ValueError, match=r"X lacks \['scan'\]"):
        model.predict(X[["age", "bmi"]], size=1)
