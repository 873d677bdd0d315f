"""Boosting estimators share their programs, and padding changes none of their answers."""

import jax
import numpy as np
import pandas as pd
import pytest

from jaxsel import PathCV, SparseBoostClassifier, SparseBoostRegressor, boosting
from jaxsel._core import compiling

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


def table(n, p):
    rng = np.random.default_rng(n + p)
    X = rng.normal(size=(n, p))
    return X, 2 * X[:, 0] + np.sin(2 * X[:, -1]) + 0.5 * rng.normal(size=n)


def assert_same_path(padded, exact):
    """Require the kernel's path on the table as it is, and after it nothing but padding."""
    steps = exact.order.shape[-1]
    np.testing.assert_array_equal(padded.order[..., :steps], exact.order)
    assert np.all(padded.order[..., steps:] == -1)
    for name in ("n_steps", "best_step", "status", "sparse", "n_features"):
        np.testing.assert_array_equal(getattr(padded, name), getattr(exact, name))
    for name in ("df", "rss", "criterion"):
        found = getattr(padded, name)[..., : steps + 1]
        np.testing.assert_allclose(found, getattr(exact, name), rtol=1e-7, atol=1e-9)


@pytest.fixture
def compiled_by(compilations, monkeypatch):
    """Give a function that lists what a call compiles, with no help from earlier tests."""
    monkeypatch.setattr(compiling, "PROGRAMS", compiling.Store(capacity=96))

    def names(function, *arguments):
        compilations.clear()
        function(*arguments)
        return set(compilations)

    return names


def test_small_tables_share_their_programs_and_predicting_needs_none(compiled_by):
    assert compiled_by(SparseBoostRegressor().fit, *table(200, 10))
    for n, p, n_steps, rate in [(30, 3, 7, 1), (1024, 32, 1024, 0.05), (500, 17, 300, 0.3)]:
        X, y = table(n, p)
        model = SparseBoostRegressor(n_steps=n_steps, learning_rate=rate)
        assert not compiled_by(model.fit, X, y) and not compiled_by(model.predict, X[:20])


@pytest.mark.exhaustive
def test_other_rows_compile_only_the_passes_over_them(compiled_by):
    first = compiled_by(SparseBoostRegressor().fit, *table(2500, 40))
    again = compiled_by(SparseBoostRegressor().fit, *table(4000, 44))
    assert "jit(path_of)" in first and again == {"jit(_measure)", "jit(_sample)", "jit(gram)"}


@pytest.mark.exhaustive
def test_cross_validation_shares_its_programs(compiled_by):
    assert compiled_by(PathCV(SparseBoostRegressor(n_steps=40)).fit, *table(200, 10))
    other = PathCV(SparseBoostRegressor(n_steps=55, learning_rate=0.3))
    assert not compiled_by(other.fit, *table(330, 21))


@pytest.mark.sweep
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
        for own in (path, model.path_):
            np.testing.assert_allclose(model.predict(X), boosting.predict(own, X), atol=1e-10)


@pytest.mark.exhaustive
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


@pytest.mark.exhaustive
@pytest.mark.parametrize(("learner", "n"), [("spline", 100), ("stump", 100), ("stump", 300)])
def test_knots_and_cuts_are_those_of_the_real_size(learner, n):
    X, y = table(n, 5)
    model = SparseBoostRegressor(learner=learner, criterion="gmdl", n_steps=21).fit(X, y)
    with jax.enable_x64(True):
        path = boosting.fit(X, y, learner=learner, n_steps=21)
        np.testing.assert_allclose(model.predict(X), boosting.predict(path, X), atol=1e-8)
    np.testing.assert_allclose(model.df_path_, path.df, rtol=1e-8)
