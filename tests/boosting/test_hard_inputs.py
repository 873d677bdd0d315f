import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression

from jaxsel import SparseBoostClassifier, SparseBoostRegressor, boosting


def table(levels, n=400):
    """Return columns a, b and a category, y = 2 a + b + noise, and each row's level."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(n, 2)), columns=["a", "b"])
    y, level = 2 * frame.a + frame.b + rng.normal(size=n), rng.permutation(n) % levels
    return frame.assign(code=[f"c{i}" for i in level]), y.to_numpy(), level


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("learner", "method", "levels"),
    [
        ("linear", "sparse", 100),
        ("linear", "l2", 100),
        ("linear", "l2", 200),
        ("linear", "l2", 5),
        ("spline", "l2", 12),
        ("thin_plate", "l2", 5),
        ("stump", "sparse", 12),
    ],
)
def test_a_category_is_kept_only_if_it_matters(learner, method, levels):
    frame, y, level = table(levels)
    model = SparseBoostRegressor(learner=learner, method=method, n_steps=300, step=300)
    assert model.fit(frame, y).get_feature_names_out().tolist() == ["a", "b"]
    # It is small beside a and b, so it shows only once they are fitted.
    effect = np.where(level % 2, 1, -1) * {100: 1.5, 200: 3}.get(levels, 0.4)
    assert model.fit(frame, y + effect).support_.all()


@pytest.mark.exhaustive
def test_a_noise_category_changes_no_prediction():
    frame, y, _ = table(100)
    for model, target in [(SparseBoostRegressor(), y), (SparseBoostClassifier(), y > 2)]:
        expected = model.fit(frame[["a", "b"]], target).coef_.ravel()
        found = model.fit(frame, target).coef_.ravel()
        np.testing.assert_allclose(found, np.pad(expected, (0, 100)), atol=1e-9)


@pytest.mark.exhaustive
def test_a_wide_category_is_fitted_as_well_as_by_least_squares():
    frame, y, level = table(100)
    effect = 2 * np.random.default_rng(1).normal(size=100)[level]
    truth, y = 2 * frame.a + frame.b + effect, y + effect
    dummies = pd.get_dummies(frame)
    oracle = LinearRegression().fit(dummies, y).predict(dummies)
    found = SparseBoostRegressor(learning_rate=0.5).fit(frame, y).predict(frame)
    assert np.mean((found - truth) ** 2) < 1.5 * np.mean((oracle - truth) ** 2)


@pytest.mark.exhaustive
def test_one_level_can_speak_for_its_category_and_weights_repeat_rows():
    frame, y, level = table(40)
    X, y = pd.get_dummies(frame).to_numpy(float), y + 2 * (level == 0)
    weights, categories = 1 + np.arange(400) % 2, np.repeat([-1, 0], [2, 40])

    def coefficients(X, y, weights):
        return boosting.fit(X, y, weights=weights, categories=categories, n_steps=80).coefficients()

    found = jax.vmap(coefficients, (None, None, 0))(X, y, np.stack([weights, weights**0]))
    assert found[1, 2] > 1
    repeated = coefficients(X.repeat(weights, axis=0), y.repeat(weights), None)
    np.testing.assert_allclose(found[0], repeated, atol=1e-9)


@pytest.mark.exhaustive
def test_a_wild_value_does_not_hide_its_column_from_the_classifier():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 2))
    y = 3 * X[:, 0] + X[:, 1] + rng.logistic(size=400) > 0
    spoilt = np.where(X[:, 0].max() == X, 99999, X)
    model = SparseBoostClassifier().fit(spoilt, y)
    assert model.score(spoilt, y) > LogisticRegression().fit(X, y).score(X, y) - 0.02
    filled = np.where(spoilt == X, X, X[spoilt[:, 0] < 99999, 0].mean())
    np.testing.assert_allclose(model.coef_, SparseBoostClassifier().fit(filled, y).coef_)
    assert spoilt.max() == 99999
