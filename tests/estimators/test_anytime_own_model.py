"""Anytime prediction with a scikit-learn model, against that model fitted by hand."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.dummy import DummyRegressor
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LinearRegression, LogisticRegression, RidgeClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxsel
from jaxsel import AnytimeClassifier, AnytimeRegressor, PathCV, StabilitySelection, plot

pytestmark = pytest.mark.xdist_group("additive")

_rng = np.random.default_rng(0)
X, NEW = (pd.DataFrame(_rng.uniform(-1, 1, (n, 4)), columns=list("abcd")) for n in (300, 40))
Y = (6 * X["d"] ** 2 * (1 + X["b"]) + X["c"] + _rng.normal(0, 0.3, 300)).to_numpy()
LABELS = np.where(Y > 1.5, "high", "low")
TREE = DecisionTreeRegressor(max_depth=4, random_state=0)
CLASS_TREE = DecisionTreeClassifier(max_depth=3, random_state=0)


def by_hand(model, columns, y, method="predict", **weights):
    columns = sorted(columns)
    fitted = clone(model).fit(X.to_numpy()[:, columns], y, **weights)
    return getattr(fitted, method)(NEW.to_numpy()[:, columns])


@pytest.mark.exhaustive
def test_each_prefix_of_the_additive_order_has_a_clone():
    options, weights = {"costs": [1, 1, 2, 30]}, np.resize([1.0, 2, 3], 300)
    model = AnytimeRegressor(model=TREE, **options).fit(X, Y, weights)
    additive = AnytimeRegressor(model="additive", **options).fit(X, Y, weights)
    assert model.order_.tolist() == additive.order_.tolist()
    first, *stages = model.staged_predict(NEW)
    np.testing.assert_allclose(first, np.average(Y, weights=weights))
    for step, found in enumerate(stages, 1):
        expected = by_hand(TREE, model.order_[:step], Y, sample_weight=weights)
        np.testing.assert_allclose(found, expected)
        paid = NEW.iloc[:, sorted(model.order_[:step])]
        np.testing.assert_array_equal(
            model.predict(paid, budget=model.cumulative_cost_[step]), found
        )
    assert not hasattr(TREE, "tree_") and not hasattr(model, "coef_")


@pytest.mark.exhaustive
def test_every_way_of_asking_gives_the_same_clone():
    model = AnytimeClassifier(model=CLASS_TREE, always=["c"], criterion=None).fit(X, LABELS)
    prefixes = [[2, *model.order_[:step]] for step in range(4)]
    stages = np.array([by_hand(CLASS_TREE, own, LABELS, "predict_proba") for own in prefixes])
    np.testing.assert_allclose([*model.staged_predict_proba(NEW)], stages)
    budgets = np.arange(40) % 4
    expected = stages[budgets, np.arange(40)]
    np.testing.assert_allclose(model.predict_proba(NEW, budget=budgets), expected)
    found = model.predict_on_demand(lambda j, rows: NEW.iloc[rows, j], 40, budget=budgets)
    assert found.tolist() == model.classes_[expected.argmax(axis=1)].tolist()

    decision = model.next_decision({})  # not even the free column is known
    assert decision.feature == "c" and decision.proba[0] == pytest.approx(np.mean(Y > 1.5))
    decision = model.next_decision(NEW.loc[0, ["c", "d"]])
    assert (decision.feature, decision.spent) == ("b", 1)
    np.testing.assert_allclose(decision.proba, stages[1, 0])


@pytest.mark.exhaustive
def test_a_clone_sees_levels_as_indicators_and_gaps_as_means():
    rows = X.assign(a=np.resize(["red", "green", "blue"], 300), b=X["b"].where(X.index % 5 > 0))
    targets = np.column_stack([Y + 2 * (rows["a"] == "red"), -Y])
    model = AnytimeRegressor(model=LinearRegression(), missing="mean").fit(rows, targets)
    numbers = pd.get_dummies(rows.fillna({"b": rows["b"].mean()}))
    expected = LinearRegression().fit(numbers, targets).predict(numbers)
    np.testing.assert_allclose(model.predict(rows), expected)


@pytest.mark.slow
def test_the_methods_are_those_that_the_model_can_lend():
    model = AnytimeClassifier(model=RidgeClassifier(), budget=2).fit(X, LABELS)
    assert model.predict(NEW).tolist() == by_hand(RidgeClassifier(), [1, 3], LABELS).tolist()
    assert model.next_decision({}).proba is None
    for name in ("predict_proba", "staged_predict_proba", "decision_function", "effects"):
        assert not hasattr(model, name)
    for draw in (plot.coefficient_path, lambda model: plot.term_effects(model, X)):
        with pytest.raises(TypeError, match="this plot needs"):
            draw(model)


@pytest.mark.slow
def test_the_methods_are_those_of_the_fit_until_the_next():
    own = AnytimeClassifier(model=CLASS_TREE).fit(X, LABELS).set_params(model="additive")
    assert not hasattr(own, "decision_function") and not hasattr(own, "effects")
    assert hasattr(own.fit(X, LABELS).set_params(model=RidgeClassifier()), "predict_proba")
    assert own.decision_function(NEW).shape == (len(NEW),)


@pytest.mark.exhaustive
def test_cross_validation_judges_the_clones():
    inner, cv = AnytimeClassifier(model=LogisticRegression(), max_steps=2), KFold(2)
    search = PathCV(inner, cv=cv, scoring="accuracy").fit(X, LABELS)
    for fold, (train, test) in enumerate(cv.split(X)):
        for step, columns in ((1, ["d"]), (2, ["b", "d"])):
            peer = LogisticRegression().fit(X.loc[train, columns], LABELS[train])
            rows, labels = X.loc[test, columns], LABELS[test]
            assert search.scores_[fold, step] == peer.score(rows, labels)
            expected = log_loss(labels, peer.predict_proba(rows))
            assert search.losses_[fold, step] == pytest.approx(expected)
    search = PathCV(AnytimeRegressor(model=TREE), cv=3, choose="one_se").fit(X, Y)
    assert search.get_feature_names_out().tolist() == ["b", "d"]
    np.testing.assert_allclose(search.predict(NEW), by_hand(TREE, [1, 3], Y))


@pytest.mark.slow
def test_stability_counts_the_additive_order():
    inner = AnytimeRegressor(model=TREE)
    stable = StabilitySelection(inner, max_features=2, n_subsamples=6, random_state=0).fit(X, Y)
    assert stable.frequency_.tolist() == [0, 1, 0, 1]


@pytest.mark.exhaustive
def test_it_pickles_and_save_says_so(tmp_path):
    model = AnytimeRegressor(model=TREE).fit(X, Y)
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(copy.predict(NEW, budget=2), model.predict(NEW, budget=2))
    with pytest.raises(TypeError, match=r"DecisionTreeRegressor.*use pickle"):
        jaxsel.save(model, tmp_path / "model.npz")
    assert not list(tmp_path.iterdir())
    with pytest.raises(TypeError, match=r"DecisionTreeRegressor.*use pickle"):
        jaxsel.save(PathCV(model, cv=3).fit(X, Y), io.BytesIO())
    jaxsel.save(model.set_params(model="additive").fit(X, Y), tmp_path / "model.npz")


@pytest.mark.exhaustive
def test_the_progress_bar_counts_the_clones(capsys):
    AnytimeRegressor(model=TREE, verbose=True).fit(X, Y)
    assert "6/6" in capsys.readouterr().err  # one for each prefix, and one for no column at all


@pytest.mark.parametrize("wrong", [CLASS_TREE, DecisionTreeRegressor, None, len])
def test_a_wrong_model_is_named(wrong):
    with pytest.raises(ValueError, match="an instance of a scikit-learn regressor"):
        AnytimeRegressor(model=wrong).fit(X, Y)


@pytest.mark.exhaustive
def test_a_model_that_cannot_be_fitted_leaves_nothing():
    with pytest.raises(ValueError, match="KNeighborsRegressor takes no sample_weight"):
        AnytimeRegressor(model=KNeighborsRegressor()).fit(X, Y, np.resize([1, 2], 300))
    model = AnytimeRegressor(model=DecisionTreeRegressor(max_depth=-1))
    with pytest.raises(ValueError, match="max_depth"):
        model.fit(X, Y)
    with pytest.raises(NotFittedError):
        model.predict(NEW)


def test_a_loss_by_which_the_model_would_not_be_judged_is_refused():
    model = AnytimeRegressor(model=DummyRegressor(), loss="gamma")
    with pytest.raises(ValueError, match="another loss needs"):
        model.fit(np.eye(4), [1.0, 2, 3, 4])
