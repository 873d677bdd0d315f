import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone, is_classifier
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit
from sklearn.utils.estimator_checks import check_estimator

import jaxsel
from jaxsel import AnytimeClassifier, AnytimeRegressor, PathCV

rng = np.random.default_rng(0)
X = rng.normal(size=(60, 5)) * [1, 1e3, 1, 1e-3, 1] + 100
y = X[:, 0] - 0.5 * X[:, 2] + rng.normal(size=60)
WEIGHTS = rng.integers(1, 4, 60)
SHUFFLED = ShuffleSplit(3, test_size=0.3, random_state=0)


def plain_loop(estimator, name, points, folds, X, y):
    def loss(point, train, test):
        model = clone(estimator).set_params(**{name: point.item()})
        model.fit(X[train], y[train], sample_weight=WEIGHTS[train])
        if is_classifier(model):
            return log_loss(y[test], model.predict_proba(X[test]), sample_weight=WEIGHTS[test])
        return np.average((model.predict(X[test]) - y[test]) ** 2, weights=WEIGHTS[test]) / 2

    return np.array([[loss(point, *fold) for point in points] for fold in folds])


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning", "ignore:only .* spent")
@pytest.mark.parametrize(
    ("kind", "options", "name", "cv"),
    [
        ("AnytimeRegressor", {"costs": [1, 2, 3, 1.5, 0.7]}, "budget", KFold(7)),
        ("AnytimeRegressor", {"costs": [1, 2, 3, 1.5, 0.7]}, "budget", SHUFFLED),
        ("AnytimeClassifier", {}, "budget", SHUFFLED),
        ("FoBaRegressor", {"max_features": 2}, "max_features", KFold(3)),
        ("SparseBoostRegressor", {"n_steps": 12, "learning_rate": 0.5}, "step", SHUFFLED),
    ],
)
def test_equals_a_plain_loop_of_fits(kind, options, name, cv):
    estimator = getattr(jaxsel, kind)(**options)
    target = y > np.median(y) if is_classifier(estimator) else y
    search = PathCV(estimator, cv=cv).fit(X, target, sample_weight=WEIGHTS)
    expected = plain_loop(estimator, name, search.points_, cv.split(X), X, target)
    np.testing.assert_allclose(search.losses_, expected, rtol=1e-6)
    assert search.points_[0] == 0
    assert search.best_params_ == {name: search.points_[expected.mean(axis=0).argmin()]}
    refit = clone(estimator).set_params(**search.best_params_).fit(X, target, WEIGHTS)
    np.testing.assert_allclose(search.predict(X), refit.predict(X))
    np.testing.assert_array_equal(search.transform(X), refit.transform(X))


@pytest.mark.slow
def test_a_column_that_varies_only_in_the_held_out_rows_is_constant():
    lonely = X.copy()
    lonely[:, 4] = np.where(np.arange(60) < 3, 1e6 * y, 0.1)
    search = PathCV(AnytimeRegressor(), cv=KFold(7)).fit(lonely, y, sample_weight=WEIGHTS)
    expected = plain_loop(
        AnytimeRegressor(), "budget", search.points_, KFold(7).split(X), lonely, y
    )
    np.testing.assert_allclose(search.losses_, expected, rtol=1e-6)


@pytest.mark.exhaustive
def test_row_groups_generators_and_many_folds():
    groups = np.arange(60) % 40
    by_splitter = PathCV(AnytimeRegressor(), cv=GroupKFold(40)).fit(X, y, WEIGHTS, groups=groups)
    folds = list(GroupKFold(40).split(X, groups=groups))
    by_generator = PathCV(AnytimeRegressor(), cv=iter(folds)).fit(X, y, WEIGHTS)
    np.testing.assert_array_equal(by_splitter.losses_, by_generator.losses_)
    expected = plain_loop(AnytimeRegressor(), "budget", by_splitter.points_, folds, X, y)
    np.testing.assert_allclose(by_splitter.losses_, expected, rtol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_class_absent_from_a_fold_gives_finite_losses():
    labels = np.where(np.arange(60) < 2, 2, y > np.median(y))
    assert np.isfinite(PathCV(AnytimeClassifier(), cv=KFold(3)).fit(X, labels).losses_).all()


@pytest.mark.slow
def test_ties_and_noise_favour_the_smaller_model():
    assert PathCV(AnytimeRegressor(), cv=7).fit(X, X[:, 0]).support_.sum() == 1
    noise = np.random.default_rng(1).normal(size=60)
    search = PathCV(AnytimeRegressor(), cv=7, choose="one_se").fit(X, noise)
    assert not search.support_.any() and search.predict(X[:1]) == pytest.approx(noise.mean())


@pytest.mark.slow
def test_one_standard_error_rule():
    search = PathCV(AnytimeRegressor(), cv=7, choose="one_se").fit(X, y)
    mean, error = search.losses_.mean(axis=0), search.losses_.std(axis=0, ddof=1) / np.sqrt(7)
    assert search.best_index_ == np.flatnonzero(mean <= mean.min() + error[mean.argmin()])[0]


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("cv", [7, SHUFFLED])
def test_a_gap_is_named(cv):
    frame = pd.DataFrame(X, columns=list("abcde"))
    frame.loc[4, "c"] = np.nan
    with pytest.raises(ValueError, match="NaN in column 'c'"):
        PathCV(AnytimeRegressor(), cv=cv).fit(frame, y)


def test_bad_arguments():
    with pytest.raises(TypeError, match="GridSearchCV"):
        PathCV(Ridge()).fit(X, y)
    with pytest.raises(ValueError, match="choose must be"):
        PathCV(AnytimeRegressor(), choose="max").fit(X, y)
    with pytest.raises(ValueError, match="fold 0 has no training row"):
        PathCV(AnytimeRegressor(), cv=[([], [1])]).fit(X, y)


@pytest.mark.exhaustive
def test_scikit_learn_conventions():
    with warnings.catch_warnings(), jax.enable_x64(False):
        warnings.simplefilter("ignore")
        check_estimator(PathCV(AnytimeRegressor(), cv=3))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "options"), [("ETANAClassifier", {}), ("FETANAClassifier", {"random_state": 0})]
)
def test_a_policy_is_scored_by_the_cost_of_its_features_and_errors(kind, options):
    estimator = getattr(jaxsel, kind)(misclassification=[[0, 1], [1, 0]], **options)
    labels, folds = y > np.median(y), list(SHUFFLED.split(X))
    search = PathCV(estimator, cv=folds).fit(X, labels)
    assert 1 <= search.policy_.n_steps <= search.best_params_["max_features"]
    compared = 0
    for (train, test), losses in zip(folds, search.losses_, strict=True):
        model = clone(estimator).fit(X, labels, sample_weight=np.isin(np.arange(60), train) * 1.0)
        decision = model.decide(X[test])
        if decision.n_features.max() <= search.points_[-1]:
            expected = np.mean(decision.cost + (decision.label != labels[test]))
            assert losses[-1] == pytest.approx(expected)
            compared += 1
    assert compared


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["FoBaRegressor", "AnytimeRegressor"])
def test_a_fold_is_a_fit_to_its_own_rows_whatever_they_hold(name):
    rng = np.random.default_rng(0)
    shop = np.where(np.arange(240) < 200, np.arange(240) % 25, np.arange(240) // 2)
    X = pd.DataFrame(rng.normal(size=(240, 2)), columns=["a", "b"])
    y = 2 * X["a"] + X["b"] ** 2 + 3 * (shop % 2) + 0.3 * rng.normal(size=240)
    X["shop"] = [f"k{own}" for own in shop]
    X.loc[::7, "a"], X.loc[[3, 100], "b"] = np.nan, [99999, -999]
    options = {"model": "additive", "criterion": None} if "Any" in name else {"max_features": 3}
    inner = getattr(jaxsel, name)(missing="indicator", **options)
    folds = [(np.flatnonzero(X.index % 3 != k), np.flatnonzero(X.index % 3 == k)) for k in range(3)]
    search = PathCV(inner, cv=folds).fit(X, y)
    for losses, (train, test) in zip(search.losses_, folds, strict=True):
        model = clone(inner).fit(X.iloc[train], y.iloc[train])
        errors = [model.at_point(k).predict(X.iloc[test]) - y.iloc[test] for k in search.points_]
        np.testing.assert_allclose(losses, np.mean(np.square(errors), axis=1) / 2)


@pytest.mark.exhaustive
def test_no_unit_changes_the_size_of_a_graph():
    X = np.random.default_rng(0).normal(size=(300, 5)).cumsum(axis=1)
    found = [PathCV(jaxsel.FoBaCovariance(), cv=3).fit(X * unit) for unit in (1, 1e-3, 1e3)]
    assert found[1].losses_.max() < 0 < found[2].losses_.min()
    assert found[0].best_index_ == found[1].best_index_ == found[2].best_index_ >= 4
