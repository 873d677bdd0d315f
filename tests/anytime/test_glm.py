"""Anytime ordering beyond least squares."""

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from jaxsel import Status, anytime, losses
from tests.reference import foba as reference

N, P = 200, 10
GROUPS, COSTS = np.array([0, 1, 1, 2, 3, 3, 0, 3, 4, 4]), np.array([1, 3, 1.5, 0.5, 4])


def slow_ordering(kind, X, y, rule, ridge):
    Z = reference.standardise(X, None)[0]
    loss, t = reference.linear(kind, Z, y, np.ones(N), ridge)
    owner, order = np.append(-1, GROUPS).repeat(t), []

    def fit(groups):
        return reference.minimise(loss, np.zeros(len(owner)), np.isin(owner, [-1, *groups]))

    def gain(g):
        if rule == "fr":
            return loss(fits[-1])[0] - loss(fit([*order, g]))[0]
        r, own = loss(fits[-1])[1][owner == g].reshape(-1, t), Z[:, g == GROUPS]
        return np.trace(r.T @ np.linalg.pinv(own.T @ own / N) @ r)

    fits = [fit([])]
    while len(order) < len(COSTS):
        order.append(max(set(range(5)) - set(order), key=lambda g: gain(g) / COSTS[g]))
        fits.append(fit(order))
    predictors = [B[0] + Z @ B[1:] for B in (params.reshape(-1, t) for params in fits)]
    return order, [loss(params)[0] for params in fits], predictors


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("kind", "rule"), [("logistic", "fr"), ("multinomial", "omp")])
def test_paths_equal_the_oracle(kind, rule):
    for seed in range(3):
        X, signal, rng = reference.misleading(seed, N, P)
        y = reference.targets(kind, signal, rng)
        path = anytime.fit(X, y, groups=GROUPS, costs=COSTS, loss=kind, rule=rule, ridge=1e-3)
        order, values, predictors = slow_ordering(kind, X, y, rule, 1e-3)
        assert path.order.tolist() == order and path.status == Status.COMPLETE
        np.testing.assert_allclose(path.loss, values, rtol=1e-9)
        for budget, expected in zip(np.asarray(path.cumulative_cost), predictors, strict=True):
            found = anytime.predict(path, X, budget=budget)
            np.testing.assert_allclose(found.reshape(N, -1), expected, atol=1e-5)
        chances = path.family.mean(anytime.predict(path, X, budget=0))[0]
        np.testing.assert_allclose(chances, (np.bincount(y) / N)[-chances.size :])


class Parabola(losses.GLM):
    def row_loss(self, z, y):
        return jnp.sum((z - y) ** 2) / 2


@pytest.mark.exhaustive
def test_a_quadratic_loss_gives_the_least_squares_path():
    X, signal, rng = reference.misleading(0, N, P)
    X[:, 2], X[:, 7] = 2 * X[:, 1], 3
    Y = np.column_stack([signal, X[:, 4]]) + rng.normal(size=(N, 2))
    options = {"groups": GROUPS, "costs": COSTS, "rule": "omp", "ridge": 0.01}
    found, expected = anytime.fit(X, Y, loss=Parabola(), **options), anytime.fit(X, Y, **options)
    assert found.order.tolist() == expected.order.tolist()
    np.testing.assert_allclose(found.loss, expected.loss)
    np.testing.assert_allclose(found.coefficients(), expected.coefficients(), atol=1e-9)


def test_models_too_large_for_newton_steps_equal_scikit_learns():
    rng = np.random.default_rng(0)
    Z = reference.standardise(rng.normal(size=(N, 60)).cumsum(axis=1), None)[0]
    y = np.argmax(Z[:, ::6] + rng.gumbel(size=(N, 10)), axis=1)
    groups = np.arange(60) // 30
    path = anytime.fit(Z, y, groups=groups, loss="multinomial", rule="omp", ridge=0.01)
    peer = LogisticRegression(C=100 / N, solver="newton-cg", tol=1e-10).fit(Z, y)
    assert path.status == Status.COMPLETE
    np.testing.assert_allclose(path.coefficients(), peer.coef_.T, atol=2e-5)
