"""Whole paths against the oracle, on data that forces removals."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel import Status, foba, losses
from tests.reference import foba as reference

N, P = 200, 10
GROUPS = np.array([0, 1, 2, 3, 4, 4, 5, 4, 6, 7])


def moves_of(path):
    return list(zip(path.actions.tolist(), path.moved.tolist(), strict=True))[: int(path.n_steps)]


def assert_follows(path, moves, values):
    assert moves_of(path) == moves
    np.testing.assert_allclose(path.values[: len(values)], values, rtol=1e-9)
    assert not (Status(int(path.status)).is_warning or Status(int(path.status)).is_error)
    return any(action < 0 for action, _ in moves)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "ridge", "options"),
    [
        ("squared", 0, {"route": "gram", "rule": "gradient"}),
        ("squared", 0, {"route": "gram", "rule": "auto"}),
        ("squared", 0.01, {"route": "blocks", "rule": "auto", "groups": GROUPS, "always": [5]}),
        ("squared", 0.01, {"route": "blocks", "rule": "objective", "groups": GROUPS}),
        ("logistic", 1e-4, {"rule": "gradient"}),
        ("logistic", 0.01, {"rule": "objective", "always": [5], "exclude": [6]}),
        ("multinomial", 1e-3, {"groups": GROUPS, "rule": "gradient"}),
        ("poisson", 1e-4, {"rule": "gradient"}),
    ],
)
def test_linear_models(kind, ridge, options):
    removals = 0
    for seed in range(4):
        X, signal, rng = reference.misleading(seed, N, P)
        y, weights = reference.targets(kind, signal, rng), rng.integers(0, 4, N).astype(float)
        path = foba.fit(X, y, loss=kind, max_features=4, ridge=ridge, weights=weights, **options)

        Z, scale = reference.standardise(X, weights)
        loss, t = reference.linear(kind, Z, y, weights, ridge)
        owner = options.get("groups", np.arange(P)).copy()
        owner[options.get("always", [])], owner[options.get("exclude", [])] = -1, -2
        owner, rule = np.append(-1, owner).repeat(t), options["rule"]
        moves, values, params = reference.foba(loss, np.zeros(len(owner)), owner, size=4, rule=rule)

        removals += assert_follows(path, moves, values)
        B = params.reshape(-1, t)
        np.testing.assert_allclose(path.params.reshape(P, t), B[1:] / scale[:, None], atol=1e-6)
        np.testing.assert_array_equal(path.support, B[1:].any(axis=1))
        np.testing.assert_allclose(foba.predict(path, X).reshape(N, t), B[0] + Z @ B[1:], atol=1e-5)
        penalty = ridge / 2 * np.sum(B[1:] ** 2)
        held = path.mean_losses(X, jnp.asarray(y, float), weights) if seed == 0 else None
        assert held is None or held[-1] + penalty == pytest.approx(loss(params)[0])
    assert removals >= 2


@pytest.mark.slow
def test_every_size_on_the_path_is_what_a_run_for_that_size_gives():
    X, signal, rng = reference.misleading(0, N, P)
    y, weights = reference.targets("squared", signal, rng), np.ones(N)
    path = foba.fit(X, y, max_features=4, route="gram")
    loss, _ = reference.linear("squared", reference.standardise(X, weights)[0], y, weights, 0)
    for size in range(5):
        params = reference.foba(loss, np.zeros(P + 1), np.arange(-1, P), size=size, rule="auto")[2]
        np.testing.assert_array_equal(path.first_selected(size), params[1:] != 0)
        assert path.loss[size] == pytest.approx(loss(params)[0])


def _logistic(params, Z, y):
    z = params[0] + Z @ params[1:]
    return jnp.mean(jnp.logaddexp(0, z) - y * z) + 0.005 * params[1:] @ params[1:]


@pytest.mark.sweep
@pytest.mark.parametrize(("rule", "tol"), [("gradient", 0.02), ("objective", 0.002)])
def test_a_users_function_stopped_by_its_threshold(rule, tol):
    removals, owner = 0, np.arange(P + 1)
    owner[0] = -1
    for seed in range(3):
        X, signal, rng = reference.misleading(seed, N, P)
        Z, y = reference.standardise(X, None)[0], reference.targets("logistic", signal, rng)
        path = foba.minimize(_logistic, P + 1, args=(Z, y), tol=tol, rule=rule, always=[0])
        loss, _ = reference.linear("logistic", Z, y, np.ones(N), 0.01)
        moves, values, params = reference.foba(loss, np.zeros(P + 1), owner, tol=tol, rule=rule)
        removals += assert_follows(path, moves, values)
        np.testing.assert_allclose(path.params, params, atol=1e-7)
        assert path.status == Status.THRESHOLD
    assert removals


@pytest.mark.exhaustive
@pytest.mark.parametrize("rule", ["gradient", "objective"])
def test_log_determinant(rule):
    removals, p = 0, 6
    owner = np.concatenate([np.full(p, -1), np.arange(15)])
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(N, p))
        X[:, 1:4] += X[:, :1]
        X[:, 4] += X[:, 1:4].sum(axis=1) / 2
        path = foba.fit(X, loss="log_det", max_features=7, rule=rule)
        loss, start = reference.log_det(np.corrcoef(X.T)), (owner < 0) * 1.0
        moves, values, params = reference.foba(loss, start, owner, size=7, rule=rule)
        removals += assert_follows(path, moves, values)
        expected = reference.symmetric(params, p) / np.outer(X.std(axis=0), X.std(axis=0))
        np.testing.assert_allclose(path.params, expected, atol=1e-7)
    assert removals


@pytest.mark.exhaustive
@pytest.mark.parametrize(("select", "size"), [("weight", 12), ("input", 3)])
def test_crf(select, size):
    """Selecting weights here takes L-BFGS, and selecting inputs takes Newton steps."""
    n, length, m, count = 30, 4, 8, 3
    X, signal, rng = reference.misleading(1, n * length, m)
    X = (X - X.mean(axis=0)).reshape(n, length, m)
    y = reference.targets("multinomial", signal, rng).reshape(n, length)
    y[:3, 2:], y[3] = -1, -1
    loss = losses.ChainCRF(n_labels=count, select=select)
    path = foba.fit(X, y, loss=loss, max_features=size, ridge=0.003)

    scale = np.sqrt(np.mean(X[y >= 0] ** 2, axis=0))
    real = [
        (x[own >= 0] / scale, own[own >= 0]) for x, own in zip(X, y, strict=True) if own[0] >= 0
    ]
    oracle = reference.crf(*zip(*real, strict=True), count, 0.003)
    owner = np.append(np.full(9, -1), np.arange(m * count) // (count if select == "input" else 1))
    moves, values, params = reference.foba(oracle, np.zeros(len(owner)), owner, size=size)
    assert assert_follows(path, moves, values) == (select == "weight")
    np.testing.assert_allclose(path.params, params[9:].reshape(m, -1) / scale[:, None], atol=2e-5)
    np.testing.assert_allclose(path.transitions.ravel(), params[:9], atol=2e-5)
