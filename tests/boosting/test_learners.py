"""The non-linear learners on new rows, on few distinct values, and past their exact sizes."""

import jax
import numpy as np
import pytest
import scipy.interpolate

from jaxsel import boosting, linalg
from tests.boosting.test_paths import STEPS, assert_follows_the_oracle, fit, problem
from tests.reference.boosting import boost, smoother


def hat_matrix(learner, X):
    basis = jax.device_get(learner.prepare(linalg.gram_view(X, X[:, 0]), np.zeros(4, bool)))
    return (1 + basis.vectors[0].T @ basis.vectors[0]) / len(X)


@pytest.mark.sweep
@pytest.mark.parametrize("learner", [boosting.Spline(), boosting.ThinPlate()])
def test_hat_matrices(learner):
    X, _ = problem()
    hat = hat_matrix(learner, X)
    spectrum = np.linalg.eigvalsh(hat)
    assert spectrum.min() > -1e-12 and spectrum.max() < 1 + 1e-12
    assert np.trace(hat) == pytest.approx(learner.df)
    line = 2 - 3 * X[:, : learner.arity].sum(axis=1)
    np.testing.assert_allclose(hat @ line, line)


@pytest.mark.slow
def test_the_spline_is_scipys_smoothing_spline():
    X, y = problem()
    x, order = X[:, 0], np.argsort(X[:, 0])
    penalty = smoother(X[:, :1], 4)[1] / 12
    expected = scipy.interpolate.make_smoothing_spline(x[order], y[order], lam=penalty)
    path, new = fit(X, y, learner="spline", exclude=[1, 2, 3], learning_rate=1.0), X.copy()
    new[:, 0], new[:, 1:] = np.linspace(x.min(), x.max(), 30), np.nan
    found = boosting.predict(path, new, step=np.arange(STEPS + 1))[1]
    np.testing.assert_allclose(found, expected(new[:, 0]), atol=1e-6)


@pytest.mark.exhaustive
def test_thin_plate_on_new_rows():
    (X, y), (new, _) = problem(), problem(seed=1)
    path = fit(X, y, learner="thin_plate", route="blocks", exclude=[0, 3], learning_rate=1.0)
    Z, Z_new = ((rows - X.mean(axis=0))[:, 1:3] / X.std(axis=0)[1:3] for rows in (X, 2 * new))
    found = boosting.predict(path, 2 * new, step=np.arange(STEPS + 1))[1]
    np.testing.assert_allclose(found, smoother(Z, 5)[2](y, Z_new), atol=1e-8)


@pytest.mark.exhaustive
def test_stumps_cut_at_midpoints():
    X = np.tile(np.repeat([0.0, 1, 3], 10)[:, None], 4)
    path = fit(X, 1.0 * (X[:, 0] == 3), learner="stump", learning_rate=1.0)
    X[:4, 0] = -9, 1.99, 2.01, 9
    found = boosting.predict(path, X, step=np.arange(STEPS + 1))[-1, :4]
    np.testing.assert_allclose(found, [0, 0, 1, 1], atol=1e-12)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("learner", "route"), [("spline", "auto"), ("thin_plate", "blocks"), ("stump", "auto")]
)
def test_few_distinct_values_and_useless_columns(learner, route):
    X, y = problem()
    X = np.column_stack([X[:, 0].round(), X[:, 1] > 1, X[:, 2] > 1, (2 * X[:, 3]).round()])
    assert_follows_the_oracle(X, y, route, learner=learner)
    X[:, 1], X[:, 2] = 7, -3 * X[:, 0]
    path = fit(X, y, learner=learner, route=route)
    picked = set(path.terms.columns[path.slots[: path.n_steps]].ravel())
    assert np.isfinite(path.criterion).all() and 1 not in picked
    assert learner == "thin_plate" or 2 not in picked


@pytest.mark.exhaustive
def test_low_rank_splines_are_close_to_exact():
    X, y = problem(n=200)
    path, exact = fit(X, y, learner="spline"), boost(X, y, learner="spline", n_steps=STEPS)
    assert path.terms.knots.shape[1] == 32
    np.testing.assert_array_equal(path.order, exact.columns[:, 0])
    np.testing.assert_allclose(path.df, exact.df, rtol=1e-3)
    np.testing.assert_allclose(path.rss, exact.rss, rtol=1e-3)


@pytest.mark.slow
def test_stumps_past_max_bins_cut_at_quantiles():
    X, y = problem(n=200)
    cuts = boosting.Stump(max_bins=4).prepare(linalg.gram_view(X, y), np.zeros(4, bool)).cuts
    np.testing.assert_allclose(cuts, np.quantile(X, [0.25, 0.5, 0.75], axis=0, method="midpoint").T)


@pytest.mark.sweep
@pytest.mark.parametrize("learner", [boosting.Spline(), boosting.ThinPlate()])
def test_a_far_value_costs_a_smoother_neither_its_curves_nor_its_line(learner):
    X, _ = problem()
    X[0, 0] = 1e9
    hat = hat_matrix(learner, X)
    assert np.trace(hat) == pytest.approx(learner.df)
    np.testing.assert_allclose(hat @ X[:, 0], X[:, 0], atol=1e-3)


def test_stumps_resolve_a_tail():
    X = np.random.default_rng(0).lognormal(0, 2, size=(8000, 4))
    cuts = boosting.Stump().prepare(linalg.gram_view(X, X[:, 0]), np.zeros(4, bool)).cuts
    beyond = np.unique((X[:, 0, None] > np.asarray(cuts[0])).sum(axis=0))
    assert beyond[0] == 1 and np.all(beyond[1:] <= 2 * beyond[:-1] + 1)
    assert np.diff(beyond).max() < 8000 / 200


def test_too_many_pairs_are_refused_with_the_remedy():
    X = np.random.default_rng(0).normal(size=(30, 50_000))
    with pytest.raises(MemoryError, match=r"1249975000 pairs.*keep fewer columns"):
        boosting.fit(X, X[:, 0], learner="thin_plate")


def test_bad_learner_options_are_named():
    with pytest.raises(ValueError, match="df must be a number above 3"):
        boosting.ThinPlate(df=3)
    with pytest.raises(ValueError, match="n_knots"):
        boosting.Spline(df=6, n_knots=5)
    with pytest.raises(ValueError, match="max_bins"):
        boosting.Stump(max_bins=1)
