"""Anytime ordering under shared set-ups, against slow oracles and the two simpler rules."""

import itertools

import jax
import numpy as np
import pytest

from jaxsel import AnytimeClassifier, AnytimeRegressor, PathCV, Status, anytime
from tests import clinic

N, P = 400, 8
# Two open features; three behind one set-up, two behind that and another, one behind the other.
NEEDS = np.array([[0, 0], [0, 0], [1, 0], [1, 0], [1, 0], [1, 1], [1, 1], [0, 1]], bool)
PRICES = {"costs": np.array([6.0, 7, 1, 1, 1, 1, 1, 3]), "setups": NEEDS, "setup_costs": [10.0, 2]}
SLOPES = np.array([1, 1, 1.1, 1, 0.95, 1.05, 0.9, 0.3])


def table(seed, slopes=SLOPES, orthogonal=False):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N, P))
    if orthogonal:
        X = np.linalg.qr(X - X.mean(axis=0))[0] * N**0.5
    return X.astype("float32"), (X @ slopes + 0.5 * rng.normal(size=N)).astype("float32")


def random_prices(seed):
    rng = np.random.default_rng(seed)
    return {"costs": rng.uniform(1, 5, P), "setups": NEEDS, "setup_costs": rng.uniform(0, 25, 2)}


def bill(chosen, costs, setups, setup_costs):
    return costs[list(chosen)].sum() + setups[list(chosen)].any(axis=0) @ np.array(setup_costs)


def bills(order, prices):
    return np.array([bill(order[:step], **prices) for step in range(len(order) + 1)])


def unexplained(X, y, chosen):
    design = np.column_stack([np.ones(N), X[:, list(chosen)]])
    return np.mean((y - design @ np.linalg.lstsq(design, y)[0]) ** 2) / y.var()


def rate(X, y, order, added, prices):
    after = [*order, *added]
    gain = unexplained(X, y, order) - unexplained(X, y, after)
    return gain / (bill(after, **prices) - bill(order, **prices))


def myopic_order(X, y, prices):
    order = []
    while rest := [j for j in range(P) if j not in order]:
        order.append(max(rest, key=lambda j: rate(X, y, order, [j], prices)))
    return order


def enumerated_order(X, y, prices):
    """Find the subset of best rate by trying all, and buy its best member per own cost."""
    order, own = [], prices | {"setup_costs": [0, 0]}
    while rest := [j for j in range(P) if j not in order]:
        subsets = (s for size in range(len(rest)) for s in itertools.combinations(rest, size + 1))
        possible = [s for s in subsets if is_one_bundle(order, s)]
        best = max(possible, key=lambda added: rate(X, y, order, added, prices))
        order.append(max(best, key=lambda j: rate(X, y, order, [j], own)))
    return order


def is_one_bundle(order, added):
    unpaid = NEEDS & ~NEEDS[order].any(axis=0)
    together = unpaid[list(added)].any(axis=0)
    return len(added) == 1 or (
        unpaid[list(added)].any(axis=1).all() and together.tolist() in unpaid.tolist()
    )


def area(X, y, order, prices):
    """Return the mean explained share over all budgets, as a step curve at the true bill."""
    explained = [1 - unexplained(X, y, order[:step]) for step in range(len(order))]
    return np.diff(bills(order, prices)) @ explained / bill(range(P), **prices)


def order_of(path):
    return path.order[: path.n_steps].tolist()


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{}, {"rule": "omp", "route": "blocks"}])
def test_additive_gains_give_the_order_of_enumeration(options):
    for seed in range(8):
        (X, y), prices = table(seed, orthogonal=True), random_prices(seed)
        path = anytime.fit(X, y, **prices, **options)
        assert order_of(path) == enumerated_order(X, y, prices)
        np.testing.assert_allclose(path.cumulative_cost, bills(order_of(path), prices), rtol=1e-6)


def test_bundles_beat_list_prices_and_marginal_prices():
    listed = PRICES["costs"] + NEEDS @ PRICES["setup_costs"]
    for seed in range(5):
        X, y = table(seed)
        rivals = order_of(anytime.fit(X, y, costs=listed)), myopic_order(X, y, PRICES)
        ours = area(X, y, order_of(anytime.fit(X, y, **PRICES)), PRICES)
        assert ours > max(area(X, y, order, PRICES) for order in rivals)


@pytest.mark.exhaustive
def test_a_classifier_looks_past_a_set_up_but_not_for_near_copies():
    X, y = table(0)
    path = anytime.fit(X, y > 0, loss="logistic", rule="auto", **PRICES)
    assert NEEDS[path.order[0], 0]
    np.testing.assert_allclose(path.cumulative_cost, bills(order_of(path), PRICES))
    X, y = near_copies()
    assert anytime.fit(X, y > 0, loss="logistic", rule="auto", **PRICES).order[0] in (0, 1)


def near_copies():
    X, y = table(1, np.array([1, 1, 1, 0, 0, 0, 0, 0]))
    X[:, 3:7] = X[:, 2:3] + 0.1 * X[:, 3:7]
    return X, y


def test_near_copies_count_once():
    assert set(order_of(anytime.fit(*near_copies(), **PRICES))[:2]) == {0, 1}


def test_free_set_ups_and_a_blind_rule_change_no_order():
    X, y = table(2)
    free = anytime.fit(X, y, **PRICES | {"setup_costs": [0.0, 0]})
    jax.tree.map(np.testing.assert_array_equal, free, anytime.fit(X, y, costs=PRICES["costs"]))
    assert order_of(anytime.fit(X, y, **PRICES, cost_exponent=0)) == order_of(anytime.fit(X, y))


def test_doubling_at_most_doubles_the_true_bill():
    for seed in range(8):
        prices = random_prices(seed)
        path = anytime.fit(*table(seed), **prices, rule="doubling")
        order, spent = order_of(path), bills(order_of(path), prices)
        for step in range(1, P):
            cheapest = min(bill([*order[:step], j], **prices) for j in order[step:])
            assert path.forced[step] == (cheapest > 2 * spent[step])
            assert spent[step + 1] <= max(2 * spent[step], cheapest) + 1e-9


@pytest.mark.slow
def test_a_group_that_is_partly_always_in_has_paid_and_an_excluded_one_has_not():
    prices = {"costs": np.ones(4), "setups": NEEDS[[0, 2, 5, 7]], "setup_costs": [10.0, 2]}
    X, y = table(3)
    path = anytime.fit(X, y, groups=np.arange(P) // 2, always=[2], exclude=[6, 7], **prices)
    assert path.cumulative_cost[-1] == 3 + 2


@pytest.mark.slow
def test_prices_may_be_traced_and_a_wrong_one_is_flagged():
    X, y = table(0)

    def whole_bill(setup_costs):
        path = anytime.fit(X, y, **PRICES | {"setup_costs": setup_costs})
        return path.cumulative_cost[-1], path.status

    slopes, status = jax.vmap(jax.grad(whole_bill, has_aux=True))(np.array([[10.0, 2], [-1, 2]]))
    assert slopes[0].tolist() == [1, 1]
    assert status.tolist() == [Status.COMPLETE, Status.INVALID_INPUT]


@pytest.mark.slow
def test_a_cold_relaxed_path_is_the_hard_one():
    for seed in range(4):
        (X, y), prices = table(seed), random_prices(seed)
        hard = anytime.fit(X, y, **prices)
        soft = anytime.fit_relaxed(X, y, temperature=1e-4, **prices)
        assert order_of(soft) == order_of(hard)
        np.testing.assert_allclose(soft.cumulative_cost, hard.cumulative_cost, rtol=1e-3)


@pytest.mark.exhaustive
def test_the_relaxed_bill_is_that_of_the_draws_and_has_their_gradient():
    X, y = table(0)
    path = anytime.fit_relaxed(X, y, temperature=1.0, **PRICES)
    closed = 1 - np.asarray(path.gates, float)
    first, second = 1 - closed[1], 1 - closed[2] / closed[1]
    pairs = itertools.product(range(P), repeat=2)
    expected = sum(first[i] * second[j] * bill({i, j}, **PRICES) for i, j in pairs)
    assert path.cumulative_cost[2] == pytest.approx(expected, rel=1e-4)

    def loss(setup_costs):
        prices = PRICES | {"setup_costs": setup_costs}
        return anytime.fit_relaxed(X, y, temperature=1.0, **prices).loss[2]

    at = np.array(PRICES["setup_costs"])
    differences = [(loss(at + step) - loss(at - step)) / 0.2 for step in 0.1 * np.eye(2)]
    np.testing.assert_allclose(jax.grad(loss)(at), differences, rtol=0.03)


@pytest.mark.exhaustive
def test_estimators_chunks_and_searches_report_the_true_bill():
    X, y = clinic.X, clinic.REAL
    whole = AnytimeRegressor(**clinic.PRICES).fit(X, y)
    chunks = [(X[:100], y[:100]), (X[100:], y[100:])]
    chunked = AnytimeRegressor(**clinic.PRICES).fit_chunks(chunks)
    np.testing.assert_array_equal(chunked.order_, whole.order_)
    for model in (whole, chunked, AnytimeClassifier(**clinic.PRICES).fit(X, clinic.LABELS)):
        names = X.columns[model.order_]
        assert model.cumulative_cost_.tolist() == [clinic.bill(names[:k]) for k in range(7)]
    search = PathCV(AnytimeRegressor(**clinic.PRICES), cv=3, scoring="r2").fit(X, y)
    assert search.path_table()["cost"][-1] == clinic.bill(X.columns)
