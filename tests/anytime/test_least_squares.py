import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import orthogonal_mp

from jaxsel import Status, anytime
from tests.reference import anytime as reference
from tests.toys import toy

GROUPS = np.array([3, 0, 1, 3, 2, 4, 3, 1, 5, 3, 4])
seeds = st.integers(0, 2**16)


def draw(seed, n=40, p=11):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) @ (np.eye(p) + 0.3 * rng.normal(size=(p, p))) + rng.normal(size=p)
    return X, X @ rng.normal(size=p) + rng.normal(size=n), rng.uniform(0.5, 4, 6), rng


def whitened(X):
    X = X - X.mean(axis=0)
    for g in range(6):
        X[:, GROUPS == g] = np.linalg.qr(X[:, GROUPS == g])[0]
    return X


def orthogonal(X):
    return np.linalg.qr(X - X.mean(axis=0))[0]


def order_of(X, y, costs, rule, **options):
    return anytime.fit(X, y, groups=GROUPS, costs=costs, rule=rule, **options).order.tolist()


def assert_equals_oracle(path, problem, picks, prefixes, X):
    assert path.order[: path.n_steps].tolist() == picks
    np.testing.assert_allclose(path.loss[: len(prefixes)], [problem.loss(c) for c in prefixes])
    for budget, columns in zip(path.cumulative_cost, prefixes, strict=False):
        found = anytime.predict(path, X, budget=budget).reshape(len(X), -1)
        np.testing.assert_allclose(found, problem.predict(columns, X), atol=1e-8)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("rule", ["fr", "omp", "doubling", "no_whiten", "single"])
@given(seed=seeds, exponent=st.sampled_from([0.0, 1.0]))
def test_every_rule_equals_the_oracle(rule, seed, exponent):
    X, y, costs, rng = draw(seed)
    weights = rng.integers(0, 4, 40).astype(float)
    path = anytime.fit(
        X, y, groups=GROUPS, costs=costs, rule=rule, weights=weights, cost_exponent=exponent
    )
    problem = reference.Problem(X, y, weights=weights)
    expected = reference.order(problem, GROUPS, costs, rule, cost_exponent=exponent)
    assert_equals_oracle(path, problem, *expected, X)
    assert path.status == Status.COMPLETE and np.all(np.diff(path.loss) <= 0)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("rule", "route", "centre"), [("fr", "blocks", True), ("omp", "gram", False)]
)
@given(seed=seeds)
def test_ridge_targets_and_fixed_columns_equal_the_oracle(rule, route, centre, seed):
    X, y, costs, rng = draw(seed)
    Y = np.column_stack([y, X @ rng.normal(size=11)])
    fixed, model = {"always": [0, 7], "exclude": [3, 8]}, {"ridge": 0.1, "fit_intercept": centre}
    path = anytime.fit(X, Y, groups=GROUPS, costs=costs, rule=rule, route=route, **fixed, **model)
    problem = reference.Problem(X, Y, **model)
    assert_equals_oracle(path, problem, *reference.order(problem, GROUPS, costs, rule, **fixed), X)


@pytest.mark.slow
def test_drafting_on_wide_data_equals_scikit_learn():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 2500))
    X = (X - X.mean(axis=0)) / X.std(axis=0)
    y = X[:, :30] @ rng.normal(size=30) + rng.normal(size=150)
    expected = orthogonal_mp(X, y - y.mean(), n_nonzero_coefs=70)
    for rule in ("omp", "single"):
        path = anytime.fit(X, y, rule=rule, max_steps=70)
        np.testing.assert_allclose(path.coefficients(), expected, atol=1e-9)


@pytest.mark.exhaustive
def test_a_wide_group_among_single_columns_on_both_routes():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 220))
    groups = rng.permutation(np.append(np.zeros(150, int), np.arange(1, 71)))
    y, costs = X @ rng.normal(size=220), np.append(250.0, np.ones(70))
    problem = reference.Problem(X, y)
    gram, blocks = (
        anytime.fit(X, y, groups=groups, costs=costs, max_steps=40, route=route)
        for route in ("gram", "blocks")
    )
    assert gram.order.tolist() == blocks.order.tolist() and 0 in gram.order
    columns = list(np.flatnonzero(np.isin(groups, gram.order)))
    np.testing.assert_allclose(anytime.predict(blocks, X), problem.predict(columns, X)[:, 0])


@pytest.mark.slow
def test_a_wide_group_does_not_pad_the_others():
    groups = np.append(np.zeros(500, int), np.arange(1, 2001))
    shapes = [jax.ShapeDtypeStruct(shape, float) for shape in ((600, 2500), (600,))]
    fit = jax.jit(lambda X, y: anytime.fit(X, y, groups=groups, max_steps=5).order)
    assert fit.lower(*shapes).compile().memory_analysis().temp_size_in_bytes < 100e6


@pytest.mark.slow
def test_vmap_gives_each_target_its_own_order():
    X, _, costs, rng = draw(0)
    Y = rng.normal(size=(3, 40))
    orders = jax.vmap(lambda y: anytime.fit(X, y, groups=GROUPS, costs=costs).order)(Y)
    expected = [reference.order(reference.Problem(X, y), GROUPS, costs, "fr")[0] for y in Y]
    assert orders.tolist() == expected


@pytest.mark.slow
@given(seed=seeds)
def test_rules_coincide_where_theory_says(seed):
    X, y, costs, rng = draw(seed)
    assert order_of(whitened(X), y, costs, "no_whiten") == order_of(whitened(X), y, costs, "omp")
    assert order_of(X, y, costs, "fr")[0] == order_of(X, y, costs, "omp")[0]
    assert order_of(X, y, np.ones(6), "doubling") == order_of(X, y, np.ones(6), "fr")

    Q = orthogonal(X)
    alone = [reference.Problem(Q, y).explained(np.flatnonzero(GROUPS == g)) for g in range(6)]
    mixed = X @ np.where(GROUPS[:, None] == GROUPS[None], rng.normal(size=(11, 11)), 0)
    for rule in ("fr", "omp"):
        assert order_of(Q, y, costs, rule) == np.argsort(-np.array(alone) / costs).tolist()
        assert order_of(mixed, y, costs * 1e9, rule) == order_of(X, y, costs, rule)


@pytest.mark.slow
def test_copies_fool_only_the_unwhitened_score():
    X, y = toy()
    X, groups = X[:, [0, 2, 2, 2]], np.array([0, 1, 1, 1])  # gains 9 and 4; three copies make 12
    assert anytime.fit(X, y, groups=groups, rule="omp").order.tolist() == [0, 1]
    assert anytime.fit(X, y, groups=groups, rule="no_whiten").order.tolist() == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("rule", ["fr", "omp"])
@given(seed=seeds)
def test_greedy_bounds_against_enumeration(rule, seed):
    X, y, costs, _ = draw(seed)
    X = whitened(X)
    path, problem = (
        anytime.fit(X, y, groups=GROUPS, costs=costs, rule=rule),
        reference.Problem(X, y),
    )
    gamma = np.linalg.eigvalsh(problem.Z.T @ problem.Z)[0]
    K, rivals = (part[1:, None] for part in reference.all_subsets(problem, GROUPS, costs))
    F, spent = np.array(path.loss[0] - path.loss), np.array(path.cumulative_cost)
    assert np.all(rivals - F[:-1] <= K / gamma * np.diff(F) / np.diff(spent) + 1e-9)
    assert np.all(F >= (1 - np.exp(-gamma * spent / K)) * rivals - 1e-9)


@pytest.mark.slow
@given(seed=seeds)
def test_doubling_bound_against_enumeration(seed):
    X, y, _, rng = draw(seed)
    X, costs = orthogonal(X), rng.permutation([1.0, 1, 2, 3, 6, 12])
    path = anytime.fit(X, y, groups=GROUPS, costs=costs, rule="doubling")
    K, rivals = reference.all_subsets(reference.Problem(X, y), GROUPS, costs)
    spent = np.array(path.cumulative_cost)
    assert not path.forced.any() and np.all(spent[2:] <= 2 * spent[1:-1])
    for budget in np.arange(1.5, 60):
        explained = path.loss[0] - path.loss[path.step_at(budget)]
        assert explained >= (1 - np.exp(-1 / 2)) * rivals[K <= budget / 4].max() - 1e-9


@pytest.mark.exhaustive
def test_exponential_example():
    X, price = orthogonal(draw(0, p=8)[0]), np.arange(1.0, 9)
    y = X @ np.exp(price)
    assert anytime.fit(X, y, costs=price).order.tolist() == [7, 6, 5, 4, 3, 2, 1, 0]
    path = anytime.fit(X, y, costs=price, rule="doubling")
    assert (path.order + 1).tolist() == [1, 2, 3, 6, 8, 7, 5, 4]
    assert path.cumulative_cost.tolist() == [0, 1, 3, 6, 12, 20, 27, 32, 36]
    assert np.flatnonzero(path.forced).tolist() == [1]


@pytest.mark.slow
def test_each_row_reads_only_what_its_budget_pays_for():
    X, y = toy()
    path = anytime.fit(X, y, costs=np.array([0.1, 1, 0.2, 1]))
    rows = np.array([[np.nan] * 4, [1, np.nan, np.nan, np.nan], [1, np.nan, 1, np.inf]])
    np.testing.assert_allclose(anytime.predict(path, rows, budget=[0.09, 0.1, 0.3]), [5, 8, 6])


@pytest.mark.exhaustive
@pytest.mark.parametrize("case", ["plain", "zero column", "exact fit"])
def test_gradient_past_the_end(case):
    X, y = toy()
    X[:, 1] *= case != "zero column"
    y = 3 * X[:, 0] if case == "exact fit" else y
    in_X, in_y = jax.grad(lambda *data: anytime.fit(*data).coefficients()[0], (0, 1))(X, y)
    np.testing.assert_allclose(in_y, X[:, 0] / 8, atol=1e-12)
    assert np.isfinite(in_X).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"costs": [1, 0, 1, 1]}, r"costs\[1\] is 0"),
        ({"costs": [1, 1, 1]}, "4 groups"),
        ({"rule": "best"}, "rule must be"),
        ({"route": "fast"}, "route must be"),
        ({"max_steps": 1.5}, "max_steps must be"),
        ({"ridge": -1}, "ridge must be"),
        ({"groups": [0, 1]}, "groups has shape"),
        ({"weights": np.zeros(8)}, "zero for every row"),
        ({"loss": "log_det"}, "linear predictor"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        anytime.fit(*toy(), **options)


def test_a_path_too_large_is_refused_before_it_allocates():
    shapes = [jax.ShapeDtypeStruct(shape, float) for shape in ((10**5, 10**6), (10**5,))]
    with pytest.raises(MemoryError, match="max_steps"):
        jax.eval_shape(anytime.fit, *shapes)
