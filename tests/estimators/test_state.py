"""Names, containers, weights, folds, and what a fitted model remembers."""

import io

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.model_selection import GroupKFold, KFold, cross_validate
from sklearn.pipeline import make_pipeline

import jaxsel
from jaxsel import AnytimeRegressor, ETANAClassifier, FoBaRegressor, PathCV, StabilitySelection
from tests.fitted import ARRAY, BINARY, REAL, X


def through_a_file(model):
    jaxsel.save(model, file := io.BytesIO())
    return jaxsel.load(io.BytesIO(file.getvalue()))


@pytest.mark.slow
def test_an_integer_is_a_position_with_a_warning_where_a_label_differs():
    labelled = pd.DataFrame(ARRAY, columns=range(1, 6))
    with pytest.warns(UserWarning, match="exclude holds 1, which is read as a position"):
        model = AnytimeRegressor(exclude=[1], criterion=None).fit(labelled, REAL)
    assert model.support_.tolist() == [True, False, True, True, True]
    with pytest.raises(ValueError, match="in another order"):
        model.predict(labelled[[2, 1, 3, 4, 5]])
    with pytest.warns(UserWarning, match="always holds 1.*not as the group"):
        model = AnytimeRegressor(groups=[0, 0, 1, 1, 2], always=[1], budget=0).fit(ARRAY, REAL)
    assert model.get_support(indices=True).tolist() == [1]
    with pytest.warns(UserWarning, match="costs holds"):
        AnytimeRegressor(costs=pd.Series(1.0, range(5))).fit(
            labelled.set_axis([4, 3, 2, 1, 0], axis=1), REAL
        )
    assert not AnytimeRegressor(exclude=[1]).fit(pd.DataFrame(ARRAY), REAL).support_[1]


@pytest.mark.slow
def test_a_mask_in_a_series_goes_by_its_names():
    mask = pd.Series([True, False, False, False, False], list("edcba"))
    model = AnytimeRegressor(exclude=mask, criterion=None).fit(X, REAL)
    for own in (model, clone(through_a_file(model)).fit(X, REAL)):
        assert own.get_feature_names_out().tolist() == list("abcd")


def test_a_lazy_frame_is_refused_by_name():
    import polars as pl

    with pytest.raises(TypeError, match=r"LazyFrame.*collect"):
        AnytimeRegressor().fit(pl.DataFrame(ARRAY).lazy(), REAL)


@pytest.mark.slow
def test_masked_cells_are_gaps():
    masked = np.ma.masked_greater(ARRAY, 2)
    with pytest.raises(ValueError, match="NaN in column"):
        AnytimeRegressor().fit(masked, REAL)
    expected = AnytimeRegressor(missing="mean").fit(masked.filled(np.nan), REAL)
    model = AnytimeRegressor(missing="mean").fit(masked, REAL)
    np.testing.assert_array_equal(model.predict(masked), expected.predict(masked.filled(np.nan)))
    with pytest.raises(ValueError, match="NaN"):
        AnytimeRegressor().fit(ARRAY, np.ma.masked_greater(REAL, 2))
    with pytest.raises(ValueError, match="missing value, in row"):
        ETANAClassifier().fit(ARRAY, np.ma.masked_where(REAL > 2, BINARY))
    with pytest.raises(ValueError, match=r"sample_weight\[\d+\] is nan"):
        AnytimeRegressor().fit(ARRAY, REAL, np.ma.masked_where(REAL > 2, np.ones(60)))


@pytest.mark.slow
def test_a_fitted_model_acts_on_what_it_was_fitted_with():
    gappy = X.assign(a=np.nan)
    model = jaxsel.FoBaClassifier(max_features=2).fit(X, BINARY).set_params(missing="mean")
    with pytest.raises(ValueError, match="NaN in column 'a'"):
        model.predict_proba(gappy)
    for model, change in [
        (AnytimeRegressor(budget=1, missing="mean"), {"budget": 0, "missing": "error"}),
        (jaxsel.SparseBoostRegressor(n_steps=200, missing="mean"), {"step": 0, "learner": "stump"}),
    ]:
        before = model.fit(X, REAL).predict(rows := pd.concat([X, gappy]))
        model.set_params(**change)
        np.testing.assert_array_equal(model.predict(rows), before)
        np.testing.assert_array_equal(through_a_file(model).predict(rows), before)


def test_stability_selection_refuses_edges():
    with pytest.raises(TypeError, match="FoBaCovariance selects edges"):
        StabilitySelection(jaxsel.FoBaCovariance()).fit(ARRAY)


@pytest.mark.slow
def test_levels_of_any_type_survive_a_file():
    days = pd.Categorical(pd.to_datetime(np.resize(["2020-01-01", "2021-06-01"], 60)))
    frame = pd.DataFrame({"a": pd.cut(X["a"], 3), "day": days, "c": X["c"]})
    model = AnytimeRegressor(criterion=None).fit(frame, REAL)
    design = pd.get_dummies(frame).to_numpy(float)
    expected = design @ np.linalg.lstsq(design, REAL)[0]
    np.testing.assert_allclose(through_a_file(model).predict(frame), expected)


@pytest.mark.exhaustive
def test_labelled_priors_and_costs_survive_a_file_and_a_refit():
    labels = ["spam", "ham"]
    matrix = pd.DataFrame([[0, 5], [1, 0]], labels, labels)
    model = ETANAClassifier(prior=pd.Series([0.3, 0.7], labels), misclassification=matrix)
    plan = clone(through_a_file(model.fit(X, BINARY))).fit(X, BINARY).policy_.plan
    assert plan.prior.tolist() == [0.7, 0.3] and plan.misclassification.tolist() == [[0, 1], [5, 0]]


@pytest.mark.slow
@pytest.mark.parametrize("empty", [0, 1])
def test_the_streams_total_weight_decides(empty):
    parts, weights = [slice(30), slice(30, 60)], np.repeat([empty, 1 - empty], 30)
    chunks = [(X[part], REAL[part], weights[part]) for part in parts] + [(X[:0], REAL[:0])]
    expected = FoBaRegressor().fit(X, REAL, weights).coef_
    np.testing.assert_allclose(FoBaRegressor().fit_chunks(chunks).coef_, expected)
    with pytest.raises(ValueError, match="no chunk holds a row of positive weight"):
        FoBaRegressor().fit_chunks(chunks[empty : empty + 1])


def test_a_table_of_frequencies_equals_its_rows():
    counts = np.arange(60) % 30
    expected = FoBaRegressor().fit(ARRAY.repeat(counts, axis=0), REAL.repeat(counts))
    np.testing.assert_allclose(FoBaRegressor().fit(ARRAY, REAL, counts).coef_, expected.coef_)


@pytest.mark.exhaustive
def test_a_fold_with_nothing_to_learn_favours_no_size():
    counts = np.where(np.arange(60) < 12, np.round(np.exp(1 + X["a"])), 0)
    inner, folds = FoBaRegressor(loss="poisson", max_features=2), list(KFold(5).split(X))
    search, without = (PathCV(inner, cv=cv).fit(X, counts) for cv in (5, folds[1:]))
    np.testing.assert_array_equal(search.losses_, without.losses_)


@pytest.mark.exhaustive
def test_metadata_is_routed_to_the_splitter_and_the_estimator():
    groups, weights = np.arange(60) % 6, 1.0 + np.arange(60) % 3
    expected = PathCV(AnytimeRegressor(), cv=GroupKFold(3)).fit(X, REAL, weights, groups).losses_
    with sklearn.config_context(enable_metadata_routing=True):
        inner = AnytimeRegressor().set_fit_request(sample_weight="w")
        pipeline = make_pipeline(PathCV(inner, cv=GroupKFold(3)))
        pipeline.fit(X, REAL, w=weights, groups=groups)
        np.testing.assert_array_equal(pipeline[0].losses_, expected)

        inner.set_score_request(sample_weight="w")
        given = {"w": weights, "groups": groups}
        scores = cross_validate(pipeline[0], X, REAL, cv=GroupKFold(2), params=given)
        assert scores["test_score"].min() > 0.5
        stable = make_pipeline(StabilitySelection(inner, n_subsamples=4, random_state=0))
        assert stable.fit(X, REAL, w=weights)[0].support_[0]
