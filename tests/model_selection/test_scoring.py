"""The user's own measure: class weights, scorers, frontiers, and the most stable features."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import get_scorer, make_scorer, r2_score, recall_score
from sklearn.model_selection import StratifiedKFold
from sklearn.utils.class_weight import compute_sample_weight

import jaxsel
from jaxsel import AnytimeClassifier, AnytimeRegressor, PathCV, StabilitySelection, plot
from tests.clinic import LABELS, PRICES, REAL, X
from tests.contracts.estimators import ESTIMATORS, over

RECALL = make_scorer(recall_score, pos_label="sick")


@pytest.mark.exhaustive
@over([row for row in ESTIMATORS if row.classifies])
@pytest.mark.filterwarnings("ignore:.*cap on steps")
@pytest.mark.parametrize("class_weight", ["balanced", {"sick": 3}])
def test_class_weights_are_scikit_learns_row_weights_taken_as_relative(make, class_weight):
    weights = compute_sample_weight(class_weight, LABELS)
    expected = make(weighting="relative").fit(X, LABELS, weights)
    found = make(class_weight=class_weight).fit(X, LABELS)
    np.testing.assert_allclose(found.predict_proba(X), expected.predict_proba(X), atol=1e-9)


@pytest.mark.parametrize("wrong", ["even", {"Sick": 2}, {"sick": -1}, [1, 2]])
def test_a_wrong_class_weight_is_named(wrong):
    with pytest.raises(ValueError, match="class_weight"):
        AnytimeClassifier(class_weight=wrong).fit(X, LABELS)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:.*of the budget", "ignore:.*cap on steps")
@pytest.mark.parametrize(
    ("inner", "y", "scoring"),
    [
        (AnytimeClassifier(**PRICES), LABELS, "roc_auc"),
        (AnytimeRegressor(**PRICES), REAL, "neg_mean_absolute_error"),
        (jaxsel.FoBaClassifier(max_features=3), LABELS, RECALL),
        (jaxsel.SparseBoostRegressor(n_steps=4, learning_rate=0.5), REAL, "r2"),
    ],
    ids=["anytime", "pooled", "foba", "boosting"],
)
def test_scores_equal_a_plain_loop_of_fits(inner, y, scoring):
    folds, weights = list(StratifiedKFold(3).split(X, LABELS)), 1.0 + np.arange(300) % 2
    search = PathCV(inner, cv=folds, scoring=scoring).fit(X, y, weights)
    (name,) = search.best_params_

    def score(point, train, test):
        model = (
            clone(inner).set_params(**{name: point}).fit(X.iloc[train], y[train], weights[train])
        )
        return get_scorer(scoring)(model, X.iloc[test], y[test], sample_weight=weights[test])

    expected = np.array([[score(p, *fold) for p in search.points_.tolist()] for fold in folds])
    np.testing.assert_allclose(search.scores_, expected, atol=1e-6)
    table = search.path_table()
    np.testing.assert_allclose(
        table["score_standard_error"], expected.std(0, ddof=1) / 3**0.5, atol=1e-6
    )
    assert search.best_index_ == expected.mean(axis=0).round(9).argmax()
    assert search.score(X, y) == get_scorer(scoring)(search.best_estimator_, X, y)


@pytest.mark.exhaustive
def test_the_frontier_is_drawn_with_its_errors():
    from matplotlib.figure import Figure

    search, ax = (
        PathCV(AnytimeClassifier(**PRICES), scoring="roc_auc").fit(X, LABELS),
        Figure().subplots(),
    )
    table = search.path_table()
    plot.score_against_cost(search, ax=ax)
    np.testing.assert_array_equal(ax.lines[0].get_data(), [table["cost"], table["score"]])
    assert table["cost"][-1] == 45.5 and ax.get_ylabel() == "roc_auc" and len(ax.collections) == 1

    model = search.best_estimator_
    recalls = plot.score_against_cost(model, X, LABELS, scoring=RECALL, ax=ax).lines[1].get_ydata()
    assert recalls.tolist() == [
        recall_score(LABELS, p, pos_label="sick") for p in model.staged_predict(X)
    ]
    with pytest.raises(TypeError, match="needs a PathCV with scoring"):
        plot.score_against_cost(model, ax=ax)


@pytest.mark.exhaustive
def test_the_frontier_runs_from_left_to_right_though_a_larger_model_is_cheaper():
    from matplotlib.figure import Figure

    y, costs = X @ [1, 1, 0, 0, 0, 1.2], dict.fromkeys(X, 9) | {"age": 1, "bmi": 1, "scan": 2.5}
    search = PathCV(jaxsel.FoBaRegressor(costs=costs, budget=2.5), scoring="r2").fit(X, y)
    table, ax = search.path_table(), plot.score_against_cost(search, ax=Figure().subplots())
    assert table["cost"].tolist() == [0, 2.5, 2]
    np.testing.assert_array_equal(ax.lines[0].get_data(), [[0, 2, 2.5], table["score"][[0, 2, 1]]])


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("scoring", "message"),
    [(r2_score, "make_scorer"), (lambda model, X, y: {"r2": 1.0}, "scoring must give one number")],
)
def test_a_scorer_of_the_wrong_kind_is_explained(scoring, message):
    with pytest.raises(ValueError, match=message):
        PathCV(AnytimeRegressor(**PRICES), scoring=scoring).fit(X, REAL)


@pytest.mark.slow
def test_the_most_stable_features_on_request_and_a_warning_for_none():
    options = {"n_subsamples": 20, "random_state": 0}
    model = StabilitySelection(AnytimeRegressor(), n_features_to_select=3, **options).fit(X, REAL)
    assert model.get_feature_names_out().tolist() == ["TSH", "T3", "TT4"]
    assert model.threshold_ == np.sort(model.frequency_)[-3]
    with pytest.warns(UserWarning, match="no feature is kept.*n_features_to_select"):
        StabilitySelection(AnytimeRegressor(), **options).fit(
            X, np.random.default_rng(1).normal(size=300)
        )
