import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from jaxsel import FoBaClassifier, FoBaRegressor
from tests.reference import foba as reference
from tests.toys import H, toy


def rss(model, X, y, **options):
    return np.sum((model.predict(X, **options) - y) ** 2)


@pytest.mark.slow
def test_toy_in_any_units():
    X, y = toy()
    model = FoBaRegressor(max_features=2).fit(X, y)
    assert model.order_.tolist() == [0, 2] and model.intercept_ == pytest.approx(5)
    np.testing.assert_allclose(model.coef_, [3, 0, -2, 0])
    np.testing.assert_allclose([rss(model, X, y, size=k) for k in (0, 1, 2, 9)], [106, 34, 2, 2])
    scaled = FoBaRegressor(max_features=2).fit(X * [1e-3, 1, 1e-13, 1], y + 0.1 * X[:, 1])
    np.testing.assert_allclose(scaled.coef_, [3000, 0, -2e13, 0])
    sparse = FoBaRegressor(max_features=2).fit(scipy.sparse.csc_array((X + 1) / 2), y)
    np.testing.assert_allclose([*sparse.coef_, sparse.intercept_], [6, 0, -4, 0, 4])


@pytest.mark.slow
def test_sizes_beyond_the_columns_or_the_rank():
    with pytest.warns(UserWarning, match="clipped to 4"):
        assert FoBaRegressor(max_features=9).fit(*toy()).order_.tolist() == [0, 2]
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(5, 50)), rng.normal(size=5)
    model = FoBaRegressor(max_features=10).fit(X, y)
    assert len(model.order_) <= 4 and rss(model, X, y) < 1e-20


def test_an_early_mistake_is_undone_and_told():
    frame = pd.DataFrame({"a": H[:, 1], "b": H[:, 2], "both": H[:, 1] + H[:, 2] + 0.5 * H[:, 3]})
    y = H[:, 1] + H[:, 2]
    model = FoBaRegressor(max_features=2).fit(frame, y)
    assert model.history_ == [("add", "both"), ("add", "a"), ("add", "b"), ("remove", "both")]
    assert model.get_feature_names_out().tolist() == ["a", "b"] and rss(model, frame, y) < 1e-20
    table = model.path_table()
    assert table["cost"].tolist() == [0, 1, 2, 3, 2] and table["action"][-1] == "remove"
    assert 16 * table["loss"][2] == pytest.approx(1.6)


@pytest.mark.slow
def test_groups_by_name_from_chunks():
    X, y = toy()
    model = FoBaRegressor(max_features=1, groups=list("baba"))
    model.fit_chunks([(X[:3], y[:3]), (X[3:], y[3:])])
    assert model.order_.tolist() == ["b"] and rss(model, X, y) == pytest.approx(2)
    with pytest.raises(ValueError, match="loss='squared'"):
        FoBaRegressor(loss="poisson").fit_chunks([(X, y)])


@pytest.mark.slow
def test_poisson_equals_scikit_learn_on_the_chosen_columns():
    X, signal, rng = reference.misleading(0, 200, 10)
    Z, y = reference.standardise(X, None)[0], reference.targets("poisson", signal, rng)
    model = FoBaRegressor(ridge=1e-4, loss="poisson").fit(X, y)
    assert model.get_support(indices=True).tolist() == [0, 1, 2, 3]
    peer = PoissonRegressor(alpha=1e-4, solver="newton-cholesky", tol=1e-12).fit(Z[:, :4], y)
    np.testing.assert_allclose(model.predict(X), peer.predict(Z[:, :4]), rtol=1e-6)


@pytest.mark.slow
def test_multiclass_equals_scikit_learn_on_the_chosen_columns():
    X, signal, rng = reference.misleading(0, 200, 10)
    y = np.array([3, 7, 9])[reference.targets("multinomial", signal, rng)]
    model = FoBaClassifier(ridge=1e-4).fit(X, y)
    Z = reference.standardise(X, None)[0][:, model.support_]
    peer = LogisticRegression(C=1e4 / 200, solver="newton-cg", tol=1e-12).fit(Z, y)
    assert model.get_support(indices=True).tolist() == [0, 1, 2, 3]
    np.testing.assert_allclose(model.predict_proba(X), peer.predict_proba(Z), atol=1e-6)
    np.testing.assert_allclose(model.decision_function(X), X @ model.coef_.T + model.intercept_)
    assert model.predict(X).tolist() == peer.predict(Z).tolist()


@pytest.mark.exhaustive
def test_separable_classes_end_with_a_warning():
    X, y = [[-2], [-1], [1], [2]], [0, 0, 1, 1]
    with pytest.warns(ConvergenceWarning, match="separable"):
        model = FoBaClassifier(ridge=0).fit(X, y)
    assert np.isfinite(model.coef_).all() and model.predict(X).tolist() == y
    assert FoBaClassifier().fit(X, y).predict(X).tolist() == y
