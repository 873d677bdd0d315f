"""ETANA around the user's own classifier."""

import io
import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from sklearn.tree import DecisionTreeClassifier

import jaxsel
from jaxsel import ETANAClassifier, PathCV
from jaxsel._data.folds import held_out_weights
from tests import clinic
from tests.etana.test_cells import ring

pytestmark = pytest.mark.xdist_group("kernel-model")


@pytest.mark.exhaustive
def test_each_row_is_answered_by_a_clone_on_what_it_read(capsys):
    (X, y), (new, truth), own = ring(), ring(1), QuadraticDiscriminantAnalysis()
    model = ETANAClassifier(model=own, verbose=True).fit(X, y)
    assert "100%" in capsys.readouterr().err and model.model_ == "own"
    assert model.order_.tolist() == ETANAClassifier(order="greedy").fit(X, y).order_.tolist()
    decision = model.decide(new)
    assert np.mean(decision.label == truth) > 0.92 and len(set(decision.n_features)) > 1
    for count in set(decision.n_features):
        rows, columns = decision.n_features == count, model.order_[:count]
        expected = clone(own).fit(X[:, columns], y).predict_proba(new[rows][:, columns])
        np.testing.assert_allclose(decision.proba[rows], expected, atol=1e-12)


def test_stopping_is_learnt_out_of_fold():
    # On its own rows a full tree is right after one feature, and would never read a second.
    model = ETANAClassifier(model=DecisionTreeClassifier(random_state=0)).fit(*ring())
    assert model.decide(ring(1)[0]).n_features.mean() > 2.5


@pytest.mark.exhaustive
@pytest.mark.parametrize("always", [None, ["age"]])
def test_budgets_serving_and_pickles(always):
    X, y = clinic.X, clinic.LABELS
    options = {"misclassification": [[0, 400], [300, 0]], "always": always, **clinic.PRICES}
    model = pickle.loads(
        pickle.dumps(ETANAClassifier(model=LogisticRegression(), **options).fit(X, y))
    )
    decision = model.decide(X, trace=True)
    np.testing.assert_allclose(decision.cost, [clinic.bill(own) for own in decision.read])
    assert model.decide(X, budget=28).cost.max() <= 28 < decision.cost.max()
    stages = list(model.staged_predict_on_demand(lambda j, rows: X.iloc[rows, j], len(X)))
    np.testing.assert_array_equal(stages[-1], decision.label)
    assert np.mean(stages[0] == y) < np.mean(stages[-1] == y)
    for row in range(8):
        known = {}
        while (step := model.next_decision(known)).feature is not None:
            known[step.feature] = X.loc[row, step.feature]
        assert step.spent == decision.cost[row]
        np.testing.assert_allclose(step.proba, decision.proba[row])
    with pytest.raises(TypeError, match="pickle"):
        jaxsel.save(model, io.BytesIO())


@pytest.mark.exhaustive
def test_mean_features_a_prior_and_cross_validation():
    (X, y), own = ring(), QuadraticDiscriminantAnalysis()
    limited = ETANAClassifier(model=own, mean_features=1.8).fit(X, y)
    assert 1.3 < limited.decide(ring(1)[0]).n_features.mean() < 2
    shifted = ETANAClassifier(model=own, prior=[0.9, 0.1]).fit(X, y)
    np.testing.assert_allclose(shifted.predict_proba(X[:1], budget=0), [[0.9, 0.1]])
    search = PathCV(ETANAClassifier(model=own), cv=2).fit(X, y)
    assert {1, 2, 4} <= set(search.get_support(indices=True)) and search.score(*ring(1)) > 0.92


@pytest.mark.exhaustive
def test_a_mean_of_exactly_one_feature_is_met():
    X, y = ring()
    X[:, 0] += 2 * y
    model = ETANAClassifier(model=LogisticRegression(), mean_features=1, prior=[0.45, 0.55])
    assert model.fit(X, y).decide(X).n_features.mean() == 1


@pytest.mark.sweep
@pytest.mark.parametrize("gaps_in_training", [False, True])
def test_a_model_that_refuses_gaps_gets_means_and_an_imputer_gets_gaps(gaps_in_training):
    X, y = ring()
    X[:, 0] += 3 * y
    new = np.full((1, 6), np.nan)
    if gaps_in_training:
        X[::9, 0] = np.nan
    plain = LogisticRegression()
    imputing = make_pipeline(SimpleImputer(strategy="constant", fill_value=9), plain)
    for own, fill in [(plain, np.nanmean(X[:, 0])), (imputing, 9)]:
        model = ETANAClassifier(model=own, max_features=1).fit(X, y)
        expected = clone(plain).fit(np.nan_to_num(X[:, :1], nan=fill), y).predict_proba([[fill]])
        np.testing.assert_allclose(model.predict_proba(new), expected)


def test_unfit_models_are_refused():
    for options, words in [
        ({"model": LinearRegression()}, "scikit-learn classifier"),
        ({"model": LinearSVC()}, "needs predict_proba"),
        ({"model": LogisticRegression(), "order": "adaptive"}, "one order for all rows"),
    ]:
        with pytest.raises(ValueError, match=words):
            ETANAClassifier(**options).fit(*ring())


def test_folds_share_out_all_weight_and_keep_copies_together():
    X, y = ring(n=100)
    X[3, 0], weights = np.nan, np.tile(np.arange(100.0) % 3, 2)
    held = np.array(list(held_out_weights(np.tile(X, (2, 1)), np.tile(y, 2), weights)))
    np.testing.assert_array_equal(held.sum(axis=0), weights)
    np.testing.assert_array_equal(held[:, :100], held[:, 100:])
    assert np.ptp((held > 0) @ np.tile(y, 2)) <= 2 and (held > 0).sum(axis=0).max() == 1
    bits = np.array([[0.0, 0], [0, 1], [1, 0], [1, 1]])
    held = list(held_out_weights(bits, np.array([0, 1, 1, 0]), np.full(4, 50.0)))
    np.testing.assert_allclose(held, np.full((5, 4), 10))
