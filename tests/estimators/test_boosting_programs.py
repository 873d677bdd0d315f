"""Boosting estimators share their programs, and padding changes none of their answers."""

import jax
import numpy as np
import pandas as pd
import pytest

from jaxsel import PathCV, SparseBoostClassifier, SparseBoostRegressor, boosting
from jaxsel._core.sizes import padded_rows

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def table(n, p):
    rng = np.random.default_rng(n + p)
    X = rng.normal(size=(n, p))
    return X, 2 * X[:, 0] + np.sin(2 * X[:, -1]) + 0.5 * rng.normal(size=n)


def assert_same_path(found, expected):
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for own, other in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(own, np.asarray(other), rtol=1e-7, atol=1e-9, strict=True)


def test_small_tables_share_the_programs_of_a_fit_and_a_prediction(compilations):
    X, y = table(200, 10)
    SparseBoostRegressor().fit(X, y).predict(X[:50])
    compilations.clear()
    for n, p, n_steps, rate in [(30, 3, 7, 1), (1024, 32, 1024, 0.05), (500, 17, 300, 0.3)]:
        X, y = table(n, p)
        SparseBoostRegressor(n_steps=n_steps, learning_rate=rate).fit(X, y).predict(X[:20])
    assert compilations == []


def test_other_rows_do_not_compile_the_loop_again(compilations):
    SparseBoostRegressor().fit(*table(1100, 40))
    compilations.clear()
    SparseBoostRegressor().fit(*table(2500, 44))
    assert not [name for name in compilations if "run" in name or "advance" in name]


def test_cross_validation_shares_its_programs(compilations):
    PathCV(SparseBoostRegressor(n_steps=40)).fit(*table(200, 10))
    compilations.clear()
    PathCV(SparseBoostRegressor(n_steps=55, learning_rate=0.3)).fit(*table(330, 21))
    assert compilations == []


@pytest.mark.parametrize(
    ("n", "p", "options"),
    [
        (1024, 32, {"n_steps": 1024}),
        (90, 5, {"n_steps": 3, "always": [1, 3], "exclude": [2]}),
        (1025, 33, {"n_steps": 70, "method": "best"}),
    ],
)
def test_the_linear_path_is_the_kernels(n, p, options):
    X, y = table(n, p)
    model = SparseBoostRegressor(**options).fit(X, y)
    with jax.enable_x64(True):
        path = boosting.fit(X, y, criterion="auto", **options)
        assert_same_path(model.path_, path)
        np.testing.assert_allclose(model.coef_, path.coefficients(), atol=1e-10)
        np.testing.assert_allclose(model.intercept_, path.intercept_at(), atol=1e-10)
        np.testing.assert_allclose(model.predict(X), boosting.predict(path, X), atol=1e-10)


def test_categories_and_classes_are_the_kernels():
    X, y = table(150, 3)
    level = np.arange(150) % 4
    labels = np.digitize(y + 2 * (level == 1), [-0.5, 1.5])
    frame = pd.DataFrame(X, columns=list("abc")).assign(d=pd.Categorical(level))
    model = SparseBoostClassifier(n_steps=60).fit(frame, labels)
    X, categories = np.hstack([X, np.eye(4)[level]]), [-1, -1, -1, 0, 0, 0, 0]
    with jax.enable_x64(True):
        path = boosting.fit(
            X, np.eye(3)[labels], n_steps=60, criterion="auto", binary=True, categories=categories
        )
        assert_same_path(model.path_, path)


@pytest.mark.parametrize(("learner", "n"), [("spline", 100), ("stump", 100), ("stump", 300)])
def test_knots_and_cuts_are_those_of_the_real_size(learner, n):
    X, y = table(n, 5)
    model = SparseBoostRegressor(learner=learner, criterion="gmdl", n_steps=21).fit(X, y)
    rows = np.arange(padded_rows(n))
    with jax.enable_x64(True):
        path = boosting.fit(X[rows % n], y[rows % n], weights=rows < n, learner=learner, n_steps=21)
        np.testing.assert_allclose(model.predict(X), boosting.predict(path, X), atol=1e-6)
    assert jax.tree.map(np.shape, model.path_) == jax.tree.map(np.shape, path)
    np.testing.assert_array_equal(model.path_.order, path.order)
