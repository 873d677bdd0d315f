import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsel import anytime, losses
from tests.reference.anytime import Problem
from tests.toys import toy

GROUPS = np.array([3, 0, 1, 3, 2, 4, 3, 1, 5, 3, 4])


def draw(seed, n=40):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 11)) + rng.normal(size=(n, 1))
    return X, X @ rng.normal(size=11) + rng.normal(size=n), rng.uniform(0.5, 4, 6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("rule", "n", "options"),
    [("fr", 40, {}), ("omp", 40, {"always": [0], "exclude": [5]}), ("fr", 10, {"ridge": 0.2})],
)
@given(seed=st.integers(0, 2**16))
def test_a_cold_path_is_the_hard_path(rule, n, options, seed):
    X, y, costs = draw(seed, n)
    options = {"groups": GROUPS, "costs": costs, "rule": rule, "max_steps": 3, **options}
    hard, cold = (
        anytime.fit(X, y, **options),
        anytime.fit_relaxed(X, y, temperature=1e-5, **options),
    )
    assert cold.order.tolist() == hard.order.tolist() and cold.status == hard.status
    np.testing.assert_allclose(cold.loss, hard.loss, rtol=1e-5)
    budgets = np.resize([0, *hard.cumulative_cost, 2.5, np.inf], n)
    np.testing.assert_allclose(
        anytime.predict(cold, X, budget=budgets),
        anytime.predict(hard, X, budget=budgets),
        atol=1e-5,
    )


@pytest.mark.slow
def test_a_warm_path_equals_its_definition():
    X, y, costs = draw(0)
    path = anytime.fit_relaxed(X, y, temperature=0.7, groups=GROUPS, costs=costs, rule="no_whiten")
    problem, gates = Problem(X, y), np.zeros(6)
    for step in range(1, 5):
        root = np.sqrt(1 - np.sqrt(1 - gates[GROUPS]))
        Z = problem.Z * root
        w = root * np.linalg.solve(Z.T @ Z + np.diag(1 - root**2), Z.T @ problem.y[:, 0])
        np.testing.assert_allclose(path.coef[step - 1] * problem.scale, w, atol=1e-6)
        gains = np.bincount(GROUPS, (problem.Z.T @ (problem.y[:, 0] - problem.Z @ w)) ** 2)
        odds = (gains / costs) ** (1 / 0.7) * (1 - gates)
        gates = gates + odds / odds.sum() * (1 - gates)
        np.testing.assert_allclose(path.gates[step], gates, atol=1e-6)


@pytest.mark.exhaustive
def test_gradients_reach_costs_and_unselected_columns():
    X, y, costs = draw(1)

    def error(X, costs, fit, **options):
        path = fit(X, y, groups=GROUPS, costs=costs, max_steps=2, **options)
        return ((anytime.predict(path, X, budget=3.0) - y) ** 2).mean()

    soft = jax.jit(
        jax.value_and_grad(lambda *a: error(*a, anytime.fit_relaxed, temperature=0.5), (0, 1))
    )
    in_X, in_costs = soft(X, costs)[1]
    assert np.all(np.abs(in_X).max(axis=0) > 0)
    moved = [soft(X, costs + 1e-6 * d)[0] - soft(X, costs - 1e-6 * d)[0] for d in np.eye(6)]
    np.testing.assert_allclose(in_costs, np.array(moved) / 2e-6, rtol=1e-4, atol=1e-6)
    assert not jax.grad(error, 1)(X, costs, anytime.fit).any()


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_copies_and_constants_are_not_bought(dtype):
    X, y, _ = draw(2)
    X = np.column_stack([X[:, :2], X[:, 0], np.ones(40)]).astype(dtype)
    path = anytime.fit_relaxed(X, y, temperature=1e-3, costs=np.array([1, 1, 2, 1.0]))
    assert sorted(path.order.tolist()) == [-1, -1, 0, 1] and path.cumulative_cost[-1] == 2


@pytest.mark.slow
def test_bad_arguments():
    X, y, _ = draw(0)
    with pytest.raises(ValueError, match="temperature must be finite and positive"):
        anytime.fit_relaxed(X, y, temperature=0)
    with pytest.raises(ValueError, match="rule must be"):
        anytime.fit_relaxed(X, y, temperature=1, rule="doubling")


def test_splitting_a_purchase_earns_nothing_extra():
    X, y = toy()
    path = anytime.fit_relaxed(X, y, temperature=1.0, max_steps=1)
    np.testing.assert_allclose(path.gates[1], [9 / 13, 0, 4 / 13, 0], atol=1e-7)
    assert 2 * float(path.loss[0] - path.loss[1]) == pytest.approx(9 * 9 / 13 + 4 * 4 / 13)


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(3))
def test_float32_goes_on_through_gains_that_are_small_beside_y(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(3000, 30)) @ rng.normal(size=(30, 200))
    X += 0.1 * rng.normal(size=X.shape)
    y = X[:, :40] @ rng.normal(size=40) + rng.normal(size=3000)
    narrow, wide = (
        anytime.fit_relaxed(X.astype(dtype), y.astype(dtype), max_steps=70, temperature=1e-3)
        for dtype in (np.float32, np.float64)
    )
    assert narrow.n_steps == wide.n_steps == 70
    assert narrow.loss[-1] < 1.05 * wide.loss[-1]


def classes(seed, n_classes):
    X, y, costs = draw(seed, 150)
    return X, np.digitize(y, np.quantile(y, np.linspace(0, 1, n_classes + 1)[1:-1])), costs


LOSSES = [("logistic", 2, "fr"), (losses.Multinomial(n_classes=3), 3, "fr"), ("logistic", 2, "omp")]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("loss", "n_classes", "rule"), LOSSES)
def test_a_path_for_classes_becomes_the_hard_path_as_it_cools(loss, n_classes, rule):
    for seed in range(4):
        X, y, costs = classes(seed, n_classes)
        options = {"groups": GROUPS, "costs": costs, "rule": rule, "loss": loss, "max_steps": 3}
        hard, gaps = anytime.fit(X, y, **options), []
        for temperature in (1.0, 0.1, 1e-6):
            soft = anytime.fit_relaxed(X, y, temperature=temperature, **options)
            gaps.append(np.abs(anytime.predict(soft, X) - anytime.predict(hard, X)).max())
        assert soft.order.tolist() == hard.order.tolist() and soft.status == hard.status
        np.testing.assert_allclose(soft.loss, hard.loss, rtol=1e-6)
        np.testing.assert_allclose(soft.intercept, hard.intercept, atol=1e-4)
        assert gaps[2] < 1e-4 < gaps[0] and gaps[2] <= gaps[1] + 1e-9


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("loss", "n_classes", "rule"), LOSSES[1:])
def test_gradients_for_classes_equal_finite_differences(loss, n_classes, rule):
    X, y, costs = classes(0, n_classes)

    def held_out(X, costs, temperature):
        options = {"groups": GROUPS, "costs": costs, "rule": rule, "loss": loss, "max_steps": 2}
        path = anytime.fit_relaxed(X[:100], y[:100], temperature=temperature, **options)
        z = anytime.predict(path, X[100:], budget=3.0)
        return path.family.mean_loss_of(z, y[100:].astype(float), np.ones(50))

    both, point = jax.jit(jax.value_and_grad(held_out, (0, 1, 2))), [X, costs, np.float64(0.5)]
    for index, found in enumerate(both(*point)[1]):
        step = 1e-4 * np.random.default_rng(index).normal(size=np.shape(found))
        up, down = (
            both(*point[:index], point[index] + own, *point[index + 1 :])[0]
            for own in (step, -step)
        )
        assert np.all(np.abs(found) > 0)
        np.testing.assert_allclose(np.vdot(found, step), (up - down) / 2, rtol=1e-3)
