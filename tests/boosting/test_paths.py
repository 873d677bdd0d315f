"""Whole paths against explicit hat matrices, and the properties of the method."""

import jax
import numpy as np
import pytest
import scipy.sparse

from jaxsel import Status, boosting, device_settings, linalg
from tests.reference.boosting import boost
from tests.toys import H, toy

STEPS = 40


def problem(n=30, p=4, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + 1
    return X, 2 + np.sin(2 * X[:, 0]) + X[:, 1] * X[:, 2] + 0.3 * rng.normal(size=n)


def fit(X, y=None, **options):
    return jax.device_get(boosting.fit(X, y, **{"n_steps": STEPS} | options))


def assert_follows_the_oracle(X, y, route="auto", **options):
    options = {"n_steps": STEPS} | options
    path, expected = fit(X, y, route=route, **options), boost(X, y, **options)
    np.testing.assert_array_equal(path.terms.columns[path.slots], expected.columns)
    for name in ("df", "rss", "criterion"):
        np.testing.assert_allclose(getattr(path, name), getattr(expected, name), 1e-8, 1e-10)
    fits = boosting.predict(path, X, step=np.arange(len(path.df)))
    np.testing.assert_allclose(fits, expected.fits, atol=1e-8)
    assert path.best_step == expected.criterion.argmin()
    assert np.all(np.diff(path.rss) <= 0)
    return path


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("learner", "route", "trace"),
    [
        ("linear", "gram", 1),
        ("linear", "rows", 1),
        ("stump", "auto", 2),
        ("spline", "auto", 4),
        ("thin_plate", "blocks", 5),
    ],
)
def test_sparse_boosting_with_every_learner(learner, route, trace):
    path = assert_follows_the_oracle(*problem(), route, learner=learner)
    assert path.df[1] == pytest.approx(0.1 * trace)


@pytest.mark.exhaustive
def test_bernoulli_scores_screened_in_float32_pick_as_exact_ones_do():
    X, _ = problem(300, 70)
    labels = (X[:, :25].sum(axis=1) > 25) * 1.0
    path = assert_follows_the_oracle(X, labels, binary=True, criterion="aic", n_steps=200)
    assert len(set(path.order.tolist())) > 16


@pytest.mark.exhaustive
def test_more_near_copies_than_the_screen_keeps_are_scored_exactly():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(300, 70))
    X[:, 20:] = X[:, :1] + 1e-7 * X[:, 20:]
    labels = (2 * X[:, 0] + rng.logistic(size=300) > 0) * 1.0
    assert_follows_the_oracle(X, labels, binary=True, criterion="aic", n_steps=20)


@pytest.mark.slow
def test_traces_summed_over_tiles_of_a_few_slots():
    with device_settings(tile_elements=2**10):
        path = assert_follows_the_oracle(*problem(30, 40), "gram", criterion="aic", n_steps=80)
    assert len(set(path.order.tolist())) > 8


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    "options",
    [
        {"criterion": "aicc", "full_step": False},
        {"criterion": "aic"},
        {"criterion": "bic", "method": "l2", "fit_intercept": False},
        {"criterion": "fpe"},
        {"criterion": "gmdl", "method": "l2", "fit_intercept": False, "learner": "stump"},
    ],
    ids=str,
)
def test_criteria_and_options(options):
    assert_follows_the_oracle(*problem(), **options)


@pytest.mark.exhaustive
@pytest.mark.parametrize("route", ["blocks", "rows"])
def test_exact_when_hundreds_of_columns_become_active(route):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(400, 300)), rng.normal(size=400)
    options = {"criterion": "fpe", "gamma": 0.01, "learning_rate": 0.8, "n_steps": 300}
    path = fit(X, y, route=route, **options)
    Q = X - X.mean(axis=0)
    Q /= np.linalg.norm(Q, axis=0)
    AQ, u, k = Q.copy(), y - y.mean(), 0.0
    for step, j in enumerate(path.order, start=1):
        traces, z = np.einsum("ij,ij->j", Q, AQ), u @ Q
        assert j == np.argmin(0.01 * traces - z**2)
        AQ -= np.outer(0.8 * Q[:, j], Q[:, j] @ AQ)
        u, k = u - 0.8 * z[j] * Q[:, j], k + 0.8 * traces[j]
        assert path.df[step] == pytest.approx(k, rel=1e-10)
    assert len(set(path.order)) > 150


@pytest.mark.slow
def test_bernoulli_bic_and_swapped_labels():
    X, y = problem()
    labels, options = 1.0 * (y > np.median(y)), {"binary": True, "criterion": "bic"}
    path = assert_follows_the_oracle(X, labels, fit_intercept=False, **options)
    swapped = fit(X, 1 - labels, fit_intercept=False, **options)
    np.testing.assert_allclose(swapped.increments, -path.increments)
    np.testing.assert_allclose(swapped.criterion, path.criterion)


def test_best_is_the_better_of_the_two():
    winners = set()
    for seed in range(6):
        X, y = problem(seed=seed)
        paths = [fit(X, y, method=method) for method in ("sparse", "l2", "best")]
        sparse, dense, best = (path.criterion.min() for path in paths)
        assert best == min(sparse, dense) and paths[2].sparse == (sparse <= dense)
        winners.add(bool(paths[2].sparse))
    assert winners == {True, False}


def test_units_change_no_choice():
    X, y = problem()
    plain, scaled = fit(X, y), fit(X * np.array([[1e-9, 3, 1e7, -1]]), -1e5 * y)
    np.testing.assert_array_equal(scaled.order, plain.order)
    np.testing.assert_allclose(scaled.criterion, plain.criterion + 2 * np.log(1e5))
    assert scaled.best_step == plain.best_step


@pytest.mark.slow
def test_always_is_least_squares_at_step_zero_and_moments_give_the_same_path():
    X, y = problem()
    design = np.column_stack([np.ones(30), X[:, 3]])
    offset = design @ np.linalg.lstsq(design, y)[0]
    expected = boost(X, y - offset, n_steps=STEPS)
    for data in [(X, y), (linalg.moments(X, y),)]:
        path = fit(*data, always=[3])
        np.testing.assert_allclose(path.criterion, expected.criterion)
        fits = boosting.predict(path, X, step=np.arange(STEPS + 1))
        np.testing.assert_allclose(fits, offset + expected.fits)


@pytest.mark.slow
def test_sparse_matrix_on_the_rows_route():
    X, y = problem()
    X[X < 1] = 0
    path = fit(scipy.sparse.csr_array(X), y, route="rows")
    np.testing.assert_allclose(path.criterion, boost(X, y, n_steps=STEPS).criterion)


def test_held_out_losses_and_first_columns():
    (X, y), (X_new, y_new) = problem(), problem(seed=1)
    path, weights = fit(X, y), np.arange(30.0)
    errors = boosting.predict(path, X_new, step=np.arange(STEPS + 1)) - y_new[None]
    losses = jax.jit(boosting.Path.mean_losses)(path, X_new, y_new, weights)
    np.testing.assert_allclose(losses, np.square(errors) @ weights / weights.sum() / 2)
    arrivals = list(dict.fromkeys(path.order.tolist()))
    first = jax.jit(boosting.Path.first_selected, static_argnums=1)(path, 1)
    assert np.flatnonzero(first).tolist() == arrivals[:1]


class TestOrthonormalDesign:
    """Both theorems of Buhlmann and Yu, in their exact forms, with X'X = I."""

    X, Z, rate = H[:, 1:5] / np.sqrt(8), np.array([3.0, -1.7, 0.9, 0.3]), 0.3

    def run(self, **options):
        return fit(self.X, self.X @ self.Z + 0.2 * H[:, 7], learning_rate=self.rate, **options)

    def count(self, x):
        return np.maximum(0, np.ceil(np.log(x) / np.log(1 - self.rate))).astype(int)

    @pytest.mark.parametrize("threshold", [0.11, 0.5, 1.3])
    def test_l2_boosting_is_soft_thresholding(self, threshold):
        counts = self.count(threshold / np.abs(self.Z))
        path = self.run(method="l2")
        coef = np.asarray(path.coefficients(counts.sum()))
        np.testing.assert_allclose(coef, (1 - 0.7**counts) * self.Z, atol=1e-12)
        assert path.df[counts.sum()] == pytest.approx(np.sum(1 - 0.7**counts))
        soft = np.sign(self.Z) * np.maximum(np.abs(self.Z) - threshold, 0)
        assert np.abs(coef - soft).max() <= threshold * self.rate / (1 - self.rate)

    @pytest.mark.parametrize("gamma", [0.1, 0.6, 2.0])
    def test_small_step_fpe_is_the_garrote(self, gamma):
        counts = self.count(gamma / ((2 - self.rate) * self.Z**2))
        path = self.run(criterion="fpe", gamma=gamma, full_step=False)
        coef = np.asarray(path.coefficients())
        assert path.best_step == counts.sum()
        np.testing.assert_allclose(coef, (1 - 0.7**counts) * self.Z, atol=1e-12)
        garrote = np.maximum(1 - gamma / 2 / self.Z**2, 0) * self.Z
        assert np.all(np.abs((coef - garrote) * self.Z) <= gamma / 2 * self.rate / (1 - self.rate))


def test_fpe_without_a_penalty_is_l2_boosting():
    X, y = problem()
    free = fit(X, y, criterion="fpe", gamma=0.0)
    np.testing.assert_array_equal(free.order, fit(X, y, method="l2").order)


def test_l2_boosting_ends_at_least_squares_and_says_so():
    X, y = problem()
    path = fit(X, y, method="l2", learning_rate=1.0)
    expected = np.linalg.lstsq(np.column_stack([X, np.ones(30)]), y)[0]
    np.testing.assert_allclose(
        np.append(path.coefficients(STEPS), path.intercept_at(STEPS)), expected, atol=1e-6
    )
    assert path.n_steps < STEPS and path.order[-1] == -1 and path.df[-1] == path.df[path.n_steps]


def test_a_weak_column_is_not_preferred_under_gmdl():
    X, y = toy()
    path = fit(X, y + 0.01 * X[:, 1])
    assert path.order[0] == 0 and np.flatnonzero(path.support()).tolist() == [0, 2]


def test_ones_come_first_without_an_intercept():
    X, y = toy()
    X[:, 3] = 1
    assert fit(X, y, fit_intercept=False, method="l2").order[0] == 3


def test_statuses():
    X, y = problem()
    assert fit(X, y, learning_rate=0.01).status == Status.STEP_CAP
    assert fit(X, y, learning_rate=0.5).status == Status.CRITERION
    assert fit(X, np.ones(30)).status == Status.NO_GAIN
    last = fit(X, y, criterion=None)
    assert (last.status, last.best_step) == (Status.SIZE_REACHED, STEPS)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"method": "l1"}, "method must be one of"),
        ({"learner": "tree"}, "learner must be one of"),
        ({"criterion": "cp"}, "criterion must be one of"),
        ({"learning_rate": 0}, "learning_rate must be finite and positive"),
        ({"learning_rate": 1.5}, "learning_rate must be at most 1"),
        ({"n_steps": -1}, "n_steps must be"),
        ({"gamma": 2.0}, "gamma belongs to"),
        ({"binary": True}, "needs classes 0 and 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        fit(*problem(), **options)


def test_bad_steps_are_refused():
    X, y = problem()
    for step in (-1, STEPS + 1, 2.5):
        with pytest.raises(ValueError, match="step must be"):
            boosting.predict(fit(X, y), X, step=step)
