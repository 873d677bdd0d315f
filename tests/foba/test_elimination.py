"""Backward elimination, against refitting every candidate from scratch."""

import functools
import io

import jax
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import jaxsel
from jaxsel import FoBaClassifier, FoBaRegressor, Status, foba, linalg
from jaxsel.foba import fitting
from tests.reference.foba import eliminate

GROUPS = np.array([3, 0, 1, 3, 2, 4, 3, 1, 5, 3, 4, 6, 7, 7])


def draw(seed, n=60, p=14, t=3):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 4)) @ rng.normal(size=(4, p)) + 0.5 * rng.normal(size=(n, p)) + 3
    return X, X[:, :5] @ rng.normal(size=(5, t)) + rng.normal(size=(n, t))


def least_squares(X, Y, groups=None, ridge=0.0, always=()):
    groups = np.arange(X.shape[1]) if groups is None else groups
    Z, U = (X - X.mean(axis=0)) / np.where(X.std(axis=0) > 0, X.std(axis=0), 1), Y - Y.mean(axis=0)

    @functools.cache
    def value(subset):
        A = Z[:, np.isin(groups, [*subset]) | np.isin(np.arange(len(groups)), always)]
        A = np.vstack([A, np.sqrt(ridge * len(X)) * np.eye(A.shape[1])])
        B = np.pad(U, ((0, A.shape[1]), (0, 0)))
        return np.square(B - A @ np.linalg.lstsq(A, B)[0]).sum() / (2 * len(X))

    return value


def moves_of(path):
    return [*zip(path.actions.tolist(), path.moved.tolist(), strict=True)][: int(path.n_steps)]


def error(path, X, Y, size=None):
    return float(np.square(foba.predict(path, X, size=size) - Y).sum() / (2 * len(X)))


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("backward", "options"),
    [(False, {}), (True, {}), (True, {"groups": GROUPS, "ridge": 0.01, "always": [0]})],
)
def test_every_move_and_model_is_that_of_brute_force(backward, options):
    g, n_undone = len(set(options.get("groups", range(14)))), 0
    for seed in range(12):
        X, Y = draw(seed)
        path = foba.fit(X, Y, start="full", max_features=g, backward=backward, **options)
        moves, best = eliminate(least_squares(X, Y, **options), g, floating=backward)
        assert moves_of(path) == moves and path.status == Status.COMPLETE
        np.testing.assert_allclose(path.loss, [best[k][0] for k in range(g + 1)], rtol=1e-9)
        if not options:
            found = [error(path, X, Y, k) for k in range(g + 1)]
            np.testing.assert_allclose(found, path.loss, rtol=1e-9)
            np.testing.assert_allclose(path.mean_losses(X, Y, np.ones(60)), found, rtol=1e-9)
        n_undone += len(moves) - g
    assert (n_undone > 0) == backward


@pytest.mark.exhaustive
def test_many_downdates_in_float32_keep_the_losses_of_a_refit():
    rng = np.random.default_rng(0)
    H = np.maximum(rng.normal(size=(900, 12)) @ rng.normal(size=(12, 200)), 0)
    H[:, :10], H[:, 10:20] = 0, H[:, 20:30]  # dead neurons, and twins
    Y = H @ rng.normal(size=(200, 6))
    with jax.enable_x64(False):
        path = foba.fit(linalg.moments(H, Y), start="full", max_features=150)
        kept = [np.flatnonzero(path.first_selected(k)) for k in (150, 60, 5)]
        found = error(path, H, Y)
    exact = foba.fit(H, Y, start="full", max_features=150).loss[np.array([150, 60, 5])]
    refits = [least_squares(H, Y)(frozenset(own.tolist())) for own in kept]
    assert [len(own) for own in kept] == [150, 60, 5] and kept[0].min() >= 10
    assert not np.isin(range(20, 30), kept[0]).any()
    np.testing.assert_allclose(path.loss[np.array([150, 60, 5])], refits, rtol=0.01)
    np.testing.assert_allclose([found, *refits], [refits[0], *exact], rtol=0.05)


@pytest.mark.exhaustive
def test_a_group_is_not_credited_with_what_another_repeats():
    X, Y = draw(3)
    X[:, 2], X[:, 13] = X[:, 0], X[:, 12] + 1  # across groups, and within one
    path = foba.fit(X, Y, start="full", max_features=8, groups=GROUPS, backward=False)
    moves, best = eliminate(least_squares(X, Y, GROUPS), 8, floating=False)
    assert moves_of(path) == moves
    np.testing.assert_allclose(path.loss, [best[k][0] for k in range(9)], rtol=1e-5)


@pytest.mark.slow
def test_useless_columns_stay_out_and_the_first_twin_stays_in():
    X = draw(0)[0]
    X[:, 5], X[:, 9] = 2.0, 3 * X[:, 1]
    Y = X[:, [1, 3]] @ np.array([[1.0, 2, 0], [0, 1, -1]])
    path = foba.fit(X, Y, start="full", max_features=14)
    assert path.order[:3].tolist() == [1, 3, -1] and path.status == Status.NO_GAIN
    assert error(path, X, Y) < 1e-12


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("estimator", [FoBaRegressor, FoBaClassifier])
@pytest.mark.parametrize(("n", "p"), [(400, 20), (120, 150)])
def test_the_default_criterion_finds_the_true_columns(estimator, n, p):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p))
    y = 3 * (X[:, 3] - X[:, -1]) + rng.logistic(size=n)
    model = estimator(start="full").fit(X, y if estimator is FoBaRegressor else y > 0)
    assert model.get_support(indices=True).tolist() == [3, p - 1]


@pytest.mark.slow
def test_a_classifier_eliminates_as_brute_force_does():
    X, Y = draw(1, n=300, p=7, t=1)
    y = Y[:, 0] + 3 * np.random.default_rng(0).logistic(size=300) > np.median(Y)
    Z = (X - X.mean(axis=0)) / X.std(axis=0)

    @functools.cache
    def value(subset):
        def loss(w):
            z = w[0] + Z[:, sorted(subset)] @ w[1:]
            return np.mean(np.logaddexp(0, z) - y * z) + 1e-3 * w[1:] @ w[1:] / 2

        return minimize(loss, np.zeros(len(subset) + 1), tol=1e-9).fun

    options = {"loss": "logistic", "ridge": 1e-3, "max_features": 7, "backward": False}
    path, (moves, best) = (
        foba.fit(X, y, start="full", **options),
        eliminate(value, 7, floating=False),
    )
    assert moves_of(path) == moves
    np.testing.assert_allclose(path.loss, [best[k][0] for k in range(8)], rtol=1e-6)


@pytest.mark.exhaustive
def test_an_estimator_serves_and_stores_every_size_with_prices_and_categories():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, 4)), columns=["dear", "cheap", "weak", "noise"])
    X["cheap"] = 2 * X["dear"]
    X["ward"], X["code"] = rng.choice([*"abc"], 300), rng.choice([*"abcdefghijklmnop"], 300)
    y = X["dear"] + 0.4 * X["weak"] + (X["ward"] == "b") + rng.normal(size=300)
    costs = dict.fromkeys(X, 1) | {"dear": 50}
    model = FoBaRegressor(start="full", costs=costs).fit(X, y)
    assert sorted(model.selected_features_) == ["cheap", "ward", "weak"]
    table = model.path_table()
    assert table["cost"][[0, -1]].tolist() == [55, 0] and table["cost"][table["chosen"]] == 3

    jaxsel.save(model, file := io.BytesIO())
    served = jaxsel.serving.load(io.BytesIO(file.getvalue()))
    for size, own in enumerate(sorted(model.frontier(), key=lambda own: len(own.order_))):
        A = np.column_stack(
            [
                np.ones(300),
                pd.get_dummies(X[["noise", *own.selected_features_]]).to_numpy(float)[:, 1:],
            ]
        )
        expected = A @ np.linalg.lstsq(A, y)[0]
        np.testing.assert_allclose(served.predict(X, size=size), expected, atol=1e-8)
        np.testing.assert_allclose(own.predict(X), expected, atol=1e-8)

    within = FoBaRegressor(start="full", costs=costs, budget=2).fit(X, y)
    assert sorted(within.selected_features_) == ["cheap", "ward"]


def test_tol_keeps_the_least_model_that_no_gradient_would_extend():
    X, Y = draw(2)
    path = foba.fit(X, Y, start="full", tol=0.2)
    Z = (X - X.mean(axis=0)) / X.std(axis=0)

    def largest(size):
        return np.linalg.norm(Z.T @ (Y - foba.predict(path, X, size=size)) / 60, axis=1).max()

    assert path.status == Status.THRESHOLD
    assert largest(path.size) < 0.2 <= min(map(largest, range(path.size)))


@pytest.mark.exhaustive
def test_the_loss_of_any_size_has_its_derivative():
    X, Y = draw(0)
    loss = jax.jit(lambda X, r: foba.fit(X, Y, start="full", max_features=6, ridge=r).loss[3])
    direction = np.random.default_rng(0).normal(size=X.shape)
    in_X, in_ridge = jax.grad(loss, (0, 1))(X, 0.1)
    moved = loss(X + 1e-6 * direction, 0.1 + 1e-6) - loss(X - 1e-6 * direction, 0.1 - 1e-6)
    np.testing.assert_allclose(np.vdot(in_X, direction) + in_ridge, moved / 2e-6, rtol=1e-5)


@pytest.mark.exhaustive
def test_a_forward_search_for_many_targets_keeps_one_inverse_and_the_same_path(monkeypatch):
    X, Y = draw(4, t=40)
    expected = foba.fit(X, Y, max_features=6)
    monkeypatch.setattr(fitting, "_MANY_WEIGHTS", 0)
    path = foba.fit(X, Y, max_features=6)
    assert not hasattr(path.models, "coef") and moves_of(path) == moves_of(expected)
    np.testing.assert_allclose(path.params, expected.params, atol=1e-9)
    np.testing.assert_allclose(path.loss, expected.loss)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start": "all"}, "start must be"),
        ({"start": "full", "max_steps": 3}, "max_steps cannot be 3"),
        ({"start": "full", "loss": "log_det"}, "linear predictor"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        foba.fit(*draw(0), **options)


@pytest.mark.exhaustive
def test_a_large_subset_of_a_wide_table_is_not_believed():
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(60, 150)).astype(np.float32)
        y = X[:, :3] @ [3, 2, 2] + 0.5 * rng.normal(size=60)
        model = FoBaRegressor(start="full").fit(X, y)
        assert (
            model.support_[:3].all()
            and model.support_.sum() <= FoBaRegressor().fit(X, y).support_.sum()
        )
