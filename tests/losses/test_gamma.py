"""The Gamma loss, from the kernels to a served file, against scikit-learn's GammaRegressor."""

import subprocess
import sys

import jax
import numpy as np
import pytest
from sklearn.linear_model import GammaRegressor
from sklearn.metrics import mean_gamma_deviance
from sklearn.model_selection import KFold

import jaxsel
from jaxsel import AnytimeRegressor, FoBaRegressor, PathCV, Status, anytime, foba, losses

TRUE = [1, 4, 9]
ESTIMATORS = pytest.mark.parametrize("kind", [AnytimeRegressor, FoBaRegressor])


def amounts(seed=0, shape=3.0, effect=1.0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(500, 20))
    mean = 250 * np.exp(effect * X[:, TRUE] @ [0.6, -0.5, 0.4])
    return X, rng.gamma(shape, mean / shape)


def peer(X, y, weights=None):
    return GammaRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, y, weights)


def selected(family, X, y, **options):
    path = family.fit(X, y, loss="gamma", rule="auto", criterion="ebic", **options)
    assert path.status == Status.CRITERION
    if family is foba:
        return path.params, path.intercept, path.value
    return path.coefficients(), path.intercept[-1], path.loss[-1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [anytime, foba])
def test_a_kernel_finds_the_features_and_the_peers_fit(family):
    (X, y), weights = amounts(), np.random.default_rng(1).integers(1, 3, 500) / 3
    coef, intercept, loss = selected(family, X, y, ridge=0.0, weights=weights)
    expected = peer(X[:, TRUE], y, weights)
    assert np.flatnonzero(coef).tolist() == TRUE
    np.testing.assert_allclose(np.asarray(coef)[TRUE], expected.coef_, rtol=1e-6)
    assert intercept == pytest.approx(expected.intercept_)
    deviance = mean_gamma_deviance(y, expected.predict(X[:, TRUE]), sample_weight=weights)
    assert loss == pytest.approx(deviance / 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_unit_of_y_changes_only_the_intercept(dtype):
    X, y = amounts(shape=0.5)
    X, units = X.astype(dtype), [1e-12, 1 / y.mean(), 1e12]
    first, *others = (foba.fit(X, y * unit, loss="gamma") for unit in [1, *units])
    for unit, path in zip(units, others, strict=True):
        assert path.status == first.status and path.order.tolist() == first.order.tolist()
        np.testing.assert_allclose(path.params, first.params, atol=1e-4)
        np.testing.assert_allclose(path.criterion[:5], first.criterion[:5], atol=0.05)
        assert path.intercept - first.intercept == pytest.approx(np.log(unit), abs=1e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [anytime, foba])
def test_the_evidence_follows_the_dispersion(family):
    # A dispersion taken to be 1 would buy noise in the first case, and miss effects in the second.
    noise = [selected(family, *amounts(seed, shape=0.2, effect=0))[0] for seed in range(10)]
    assert np.count_nonzero(noise) <= 1
    faint = selected(family, *amounts(shape=400, effect=0.05))[0]
    assert np.flatnonzero(faint).tolist() == TRUE


@pytest.mark.exhaustive
@pytest.mark.parametrize("amount", [0.0, -2.0])
def test_an_amount_that_is_not_positive_is_refused(amount):
    X, y = amounts()
    y[7] = amount
    for fit in (AnytimeRegressor(loss="gamma").fit, FoBaRegressor(loss=losses.Gamma()).fit):
        with pytest.raises(ValueError, match=f"y holds {amount}.*Gamma.*numbers above 0"):
            fit(X, y)
    assert foba.fit(X, jax.numpy.asarray(y), loss="gamma").status == Status.INVALID_INPUT


@pytest.mark.slow
@pytest.mark.sweep
@ESTIMATORS
def test_an_estimator_predicts_the_peers_means_also_from_a_file_without_jax(kind, tmp_path):
    X, y = amounts()
    model = kind(loss="gamma", ridge=0.0, outliers="keep").fit(X, y)
    support = model.get_support()
    assert support[TRUE].all() and support.sum() <= len(TRUE) + 1
    expected = peer(X[:, support], y).predict(X[:, support])
    np.testing.assert_allclose(model.predict(X), expected, rtol=1e-6)

    jaxsel.save(model, tmp_path / "model.npz")
    copy = jaxsel.load(tmp_path / "model.npz")
    assert copy.path_.family == losses.Gamma()
    np.testing.assert_array_equal(copy.predict(X), model.predict(X))

    np.save(tmp_path / "X.npy", X)
    serve = f"""
import sys, numpy as np, jaxsel.serving
served = jaxsel.serving.load(r"{tmp_path / "model.npz"}")
np.save(r"{tmp_path / "means.npy"}", served.predict(np.load(r"{tmp_path / "X.npy"}")))
assert "jax" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", serve], check=True)
    np.testing.assert_allclose(np.load(tmp_path / "means.npy"), expected, rtol=1e-6)


@pytest.mark.exhaustive
@ESTIMATORS
def test_cross_validation_scores_half_the_deviance(kind):
    (X, y), folds = amounts(), KFold(3)
    estimator = kind(loss="gamma", ridge=0.0, outliers="keep")
    search = PathCV(estimator, cv=folds, choose="one_se").fit(X, y)
    assert search.get_support(indices=True).tolist() == TRUE
    expected = [
        mean_gamma_deviance(y[test], peer(X[train][:, TRUE], y[train]).predict(X[test][:, TRUE]))
        for train, test in folds.split(X)
    ]
    np.testing.assert_allclose(2 * search.losses_[:, search.best_index_], expected, rtol=1e-6)
