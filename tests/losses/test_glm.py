"""Generalised linear models on tables with wild values, odd units and overdispersed counts."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
import scipy.sparse
from scipy.special import expit
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.utils.class_weight import compute_sample_weight

from jaxsel import (
    AnytimeClassifier,
    FoBaClassifier,
    FoBaRegressor,
    PathCV,
    Status,
    anytime,
    foba,
    losses,
)
from jaxsel._data.views import rows_view
from jaxsel.losses.tails import find_tails

N, P = 2000, 20


def table(seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(N, P)), rng


def chosen(model):
    return model.get_support(indices=True).tolist()


def spoilt(kind):
    X, rng = table()
    if kind == "lognormal":
        X = np.exp(2.5 * X)
    z = 3 * X[:, 1] + X[:, 2] if kind == "wild" else 3 * X[:, 1] - 3 * X[:, 2]
    y = (z + rng.logistic(size=N) > 0).astype(int)
    if kind == "wild":
        X[X[:, 1].argmax(), 1] = 99999
    return X, y


def plain_logistic(X, y):
    return LogisticRegression(C=1e6, tol=1e-8, max_iter=1000).fit(X, y)


class TestWildValues:
    @pytest.mark.exhaustive
    @pytest.mark.parametrize("kind", ["wild", "lognormal"])
    @pytest.mark.parametrize(
        "model", [FoBaClassifier(), AnytimeClassifier(budget=2)], ids=["foba", "anytime"]
    )
    def test_they_do_not_hide_their_column(self, model, kind):
        X, y = spoilt(kind)
        assert chosen(model.fit(X, y)) == [1, 2]
        tame = X[:, 1] != 99999  # that row is fitted perfectly, and so moves no weight
        expected = plain_logistic(X[tame, 1:3], y[tame])
        np.testing.assert_allclose(model.coef_[:, 1:3], expected.coef_, rtol=0.2)
        assert model.score(X, y) > expected.score(X[:, 1:3], y) - 0.01

    @pytest.mark.exhaustive
    def test_nor_from_cross_validation(self):
        X, y = spoilt("wild")
        model = PathCV(FoBaClassifier(max_features=3), cv=3).fit(X, y)
        assert {1, 2} <= set(chosen(model)) and model.score(X, y) > 0.83

    @pytest.mark.exhaustive
    def test_nor_among_three_classes_in_float32(self):
        X, rng = table()
        y = np.digitize(3 * X[:, 1] + X[:, 2] + rng.logistic(size=N), [-1.5, 1.5])
        expected = plain_logistic(X[:, 1:3], y).score(X[:, 1:3], y)
        X[X[:, 1].argmax(), 1] = 99999
        model = FoBaClassifier(max_features=2, dtype="float32").fit(X, y)
        assert chosen(model) == [1, 2] and model.score(X, y) > expected - 0.01

    @pytest.mark.exhaustive
    def test_nor_does_one_that_contradicts_its_class(self):
        X, y = spoilt("wild")
        y[X[:, 1].argmax()] = 0
        assert chosen(FoBaClassifier().fit(X, y)) == [1, 2]
        assert chosen(FoBaClassifier(outliers="keep").fit(X, y)) == [2]

    @pytest.mark.exhaustive
    def test_they_reach_the_shortlist_of_a_large_table(self):
        X, y = spoilt("wild")
        X = np.hstack([X, table(1)[0]])
        assert AnytimeClassifier(max_steps=2).fit(X, y).order_.tolist() == [1, 2]

    @pytest.mark.exhaustive
    def test_explicit_settings_keep_their_meaning(self):
        X, y = spoilt("wild")
        model = FoBaClassifier(rule="gradient", ridge=1e-4, always=[1, 2], max_features=0)
        model.set_params(outliers="keep").fit(X, y)
        scale = X[:, 1:3].std(axis=0)
        expected = LogisticRegression(C=1 / (1e-4 * N), tol=1e-10).fit(X[:, 1:3] / scale, y)
        np.testing.assert_allclose(model.coef_[0, 1:3] * scale, expected.coef_[0], rtol=1e-3)

    @pytest.mark.exhaustive
    def test_only_heavy_tails_are_marked_in_any_unit_and_format(self):
        X, rng = table()
        X[:, 0] = rng.random(N) < 0.01
        X[:, 1] *= rng.random(N) < 0.02
        X[:, 2], X[0, 3], X[:, 4] = rng.exponential(size=N), 1e5, np.exp(2.5 * X[:, 4])
        counts = rng.integers(1, 4, N)
        tails, rarity = find_tails(rows := rows_view(X, weights=counts))
        rarity = rarity.of(rows, np.arange(P))
        shares = counts @ (X[:, :2] != 0) / counts.sum()
        np.testing.assert_allclose(rarity, np.r_[1 / shares - 1 / 0.12, np.zeros(P - 2)])
        assert np.flatnonzero(tails.heavy).tolist() == [3, 4]
        for same in (
            rows_view(7 * X.repeat(counts, axis=0) + 40),
            rows_view(scipy.sparse.csr_array(X), weights=counts),
        ):
            again, as_rare = find_tails(same)
            np.testing.assert_allclose(again.spread, tails.spread, rtol=1e-6)
            np.testing.assert_allclose(as_rare.of(same, np.arange(P)), rarity, rtol=1e-6)

    @pytest.mark.exhaustive
    @pytest.mark.parametrize("centred", [True, False])
    @pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
    def test_the_clipped_gradient_is_that_of_a_clipped_table(self, layout, centred):
        X, rng = table()
        X[:, 3:5] = np.exp(2.5 * X[:, 3:5]) * (rng.random((N, 2)) < [0.4, 1])
        counts, slopes = rng.integers(0, 4, N), rng.normal(0.3, size=(2, N))
        rows = rows_view(layout(X), weights=counts, fit_intercept=centred)
        tails, w = jax.device_get(find_tails(rows)[0]), counts / counts.sum()
        heavy = np.flatnonzero(tails.heavy)
        assert heavy.tolist() == [3, 4]
        U = np.clip((X[:, heavy] - tails.centre[heavy]) / tails.reach[heavy], -1, 1)
        U -= centred * (w @ U)
        expected = np.zeros((2, P))
        expected[:, heavy] = slopes * w @ U / np.sqrt(w @ U**2)
        found = jax.jit(type(tails).clipped_gradient)(tails, rows, slopes)
        np.testing.assert_allclose(found, expected, atol=1e-12)

    @pytest.mark.exhaustive
    def test_a_skewed_test_is_bought_early(self, shared_data):
        data = shared_data("thyroid")
        X, y = data["X"], data["y"]
        model = AnytimeClassifier(costs=data["costs"], budget=42)
        model.fit(X, y, sample_weight=compute_sample_weight("balanced", y))
        proba = model.predict_proba(data["X_test"])
        assert roc_auc_score(data["y_test"], proba, multi_class="ovr") > 0.96


class OwnPoisson(losses.GLM):
    def row_loss(self, z, y):
        return jnp.sum(jnp.exp(z) - y * z)

    def mean(self, z):
        return jnp.exp(z)


class TestCounts:
    @pytest.mark.exhaustive
    @pytest.mark.parametrize("unit", [1, 1e5])
    def test_rare_rates_keep_their_slopes(self, unit):
        X, rng = table()
        people = rng.integers(10_000, 200_000, N)
        y = rng.poisson(people * 2e-5 * np.exp(0.5 * X[:, 0] - 0.3 * X[:, 1])) / people
        expected = PoissonRegressor(alpha=0, tol=1e-10).fit(X[:, :2], y * 1e5, people).coef_
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*weight")
            model = FoBaRegressor(loss="poisson").fit(X, y * unit, sample_weight=people)
        assert chosen(model) == [0, 1]
        np.testing.assert_allclose(model.coef_[:2], expected, rtol=1e-3)
        path = anytime.fit(X, y * unit, loss="poisson", rule="auto", weights=people, max_steps=2)
        np.testing.assert_allclose(path.coef[-1], expected, rtol=1e-3)

    @pytest.mark.exhaustive
    @pytest.mark.parametrize("unit", [0.001, 1, 100])
    def test_the_unit_changes_no_selection(self, unit):
        X, rng = table()
        y = rng.poisson(np.exp(0.5 * X[:, 4])) * float(unit)
        assert chosen(FoBaRegressor(loss="poisson").fit(X, y)) == [4]

    @pytest.mark.exhaustive
    @pytest.mark.parametrize("seed", range(3))
    def test_nor_does_overdispersion(self, seed):
        X, rng = table(seed)
        y = rng.negative_binomial(1, expit(-2 - X[:, :3] @ [0.6, -0.5, 0.4]))
        assert chosen(FoBaRegressor(loss="poisson").fit(X, y)) == [0, 1, 2]

    @pytest.mark.exhaustive
    @pytest.mark.parametrize("level", [0.01, 50, 5000])
    def test_a_users_link_gives_what_the_built_in_one_does(self, level):
        X, rng = table()
        y = rng.poisson(level * np.exp(X[:, 0] - 0.8 * X[:, 1]))
        own, built_in = (FoBaRegressor(loss=loss).fit(X, y) for loss in (OwnPoisson(), "poisson"))
        assert chosen(own) == chosen(built_in) == [0, 1]
        np.testing.assert_allclose(own.predict(X), built_in.predict(X), rtol=1e-6)

    @pytest.mark.exhaustive
    def test_the_default_ridge_is_differentiated_too(self):
        X, rng = table()
        y = rng.poisson(np.exp(0.5 * X[:, 4])) + 0.5

        def slope(unit):
            return foba.fit(X, y * unit, loss=OwnPoisson(), max_features=1).params[4]

        assert abs(jax.grad(slope)(1.0)) < 1e-9


@pytest.mark.exhaustive
def test_the_default_ridge_guards_against_separating_wide_data(shared_data):
    data = shared_data("west_breast")
    X, y, train = data["X"], data["y"], np.arange(49) % 4 > 0
    sure = FoBaClassifier(max_features=5, ridge=1e-4).fit(X[train], y[train])
    mended = FoBaClassifier(max_features=5).fit(X[train], y[train])
    before, after = (log_loss(y[~train], m.predict_proba(X[~train])) for m in (sure, mended))
    assert after < before


@pytest.mark.exhaustive
@pytest.mark.parametrize("layout", [np.asarray, scipy.sparse.csr_array])
def test_rare_words_do_not_explain_away_the_rows_that_fit_badly(layout):
    rng = np.random.default_rng(0)
    X = (rng.random((6000, 1500)) < np.r_[np.full(5, 0.3), np.full(1495, 0.004)]).astype(float)
    y = X[:, :5] @ [3, -3, 3, -3, 2] + rng.logistic(size=len(X)) > 0
    model = FoBaClassifier(max_features=25).fit(layout(X[:600]), y[:600])
    unshrunk = LogisticRegression(C=1e3, max_iter=1000).fit(X[:600, chosen(model)], y[:600])
    assert chosen(model)[:5] == [0, 1, 2, 3, 4]
    assert np.abs(model.coef_[0, 5:]).max() < 4 < np.abs(unshrunk.coef_[0, 5:]).mean()
    truth = LogisticRegression().fit(X[:600, :5], y[:600]).predict_proba(X[600:, :5])
    assert log_loss(y[600:], model.predict_proba(X[600:])) < 1.15 * log_loss(y[600:], truth)


@pytest.mark.exhaustive
def test_the_prior_of_a_rare_column_follows_the_weights_and_holds_for_soft_labels():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 100))
    X[:, 0] = np.arange(300) < 6
    y, w = 1.0 * (X[:, 1] + 8 * X[:, 0] + rng.logistic(size=300) > 0), rng.uniform(0.5, 1.5, 300)

    def effect(w, y=y):
        return foba.fit(X, y, weights=w, loss="logistic", max_features=1, always=[0]).params[0]

    slopes = jax.grad(effect)(w)
    for row in (0, 100):
        step = 1e-4 * (np.arange(300) == row)
        by_difference = (effect(w + step) - effect(w - step)) / 2e-4
        np.testing.assert_allclose(slopes[row], by_difference, atol=1e-3)  # n is held fixed
    np.testing.assert_allclose(effect(w, y.clip(1e-3, 1 - 1e-3)), effect(w), rtol=0.02)


@pytest.mark.exhaustive
def test_a_row_without_weight_may_hold_any_count():
    X, rng = table()
    X, y = X.astype("f4"), rng.poisson(np.exp(X[:, :3] @ [0.5, 0.4, 0.3])).astype("f4")
    y[0], weights = 1e20, (np.arange(N) > 0).astype("f4")
    path = anytime.fit(X, y, loss="poisson", weights=weights, max_steps=3)
    assert path.order.tolist() == [0, 1, 2]


def huber(params, X, y):
    return optax.huber_loss(X @ params, y).mean()


@pytest.mark.parametrize(("scale", "noise"), [(1e3, 1), (1e3, 1e3), (1e6, 1), (1e6, 1e5)])
def test_a_robust_loss_converges_at_any_scale(scale, noise):
    X, rng = table()
    y = scale * X[:, :3] @ [3, -2, 1] + noise * rng.normal(size=N)
    best = foba.minimize(huber, P, args=(X, y), max_features=3)
    assert np.flatnonzero(best.support).tolist() == [0, 1, 2]
    assert not Status(int(best.status)).is_warning
    start = np.linalg.lstsq(X[:, :3], y)[0]
    expected = scipy.optimize.least_squares(lambda b: X[:, :3] @ b - y, start, loss="huber")
    assert best.value <= expected.cost / N * (1 + 1e-8)
