"""Tables of coefficients, and their intervals after selection."""

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning

import jaxsel
from jaxsel import AnytimeRegressor, FoBaClassifier, FoBaRegressor, PathCV, SampleSplitting

rng = np.random.default_rng(0)
N = 240
X = pd.DataFrame(
    {
        "dose": 500 + 100 * rng.normal(size=N),
        "stage": pd.Categorical(rng.choice(["low", "mid", "high"], N), ["low", "mid", "high"]),
        "town": rng.choice(list("abc"), N),
        "noise": rng.normal(size=N),
    }
)
Z = (X["dose"] / 100 - 6 + X["stage"].cat.codes - 2 * (X["town"] == "b")).to_numpy()
Y = Z + rng.normal(size=N) * (1 + (X["dose"] > 550).to_numpy())
TERMS = ["Intercept", "dose", "stage[T.mid]", "stage[T.high]", "town[T.b]", "town[T.c]"]


def test_levels_stand_against_the_first_declared_or_a_chosen_one():
    model = FoBaRegressor().fit(X, Y)
    table = pd.DataFrame(model.coefficient_table())
    assert list(table) == ["feature", "level", "reference", "coefficient"]
    assert table["reference"].tolist()[2:] == ["low", "low", "a", "a"]
    peer = smf.ols("y ~ dose + stage + town", X.assign(y=Y)).fit().params
    np.testing.assert_allclose(table["coefficient"], peer[TERMS])
    other = model.coefficient_table(reference={"town": "b"})
    shift = peer["town[T.b]"] * np.array([1, 0, 0, 0, -2, -1])
    np.testing.assert_allclose(other["coefficient"], peer[TERMS] + shift)
    for wrong, words in ({"town": "bb"}, "did you mean 'b'"), ({"dose": 1}, "is a number"):
        with pytest.raises(ValueError, match=words):
            model.coefficient_table(reference=wrong)


@pytest.mark.slow
def test_classes_stand_against_the_first():
    y = np.digitize(Y, [-1.5, 0.5])
    table = FoBaClassifier(ridge=0).fit(X[["dose"]], y).coefficient_table()
    peer = sm.MNLogit(y, sm.add_constant(X["dose"].to_numpy())).fit(disp=0)
    assert table["class"].tolist() == [1, 1, 2, 2]
    np.testing.assert_allclose(table["ratio"], np.exp(peer.params.T.ravel()), rtol=1e-5)


@pytest.mark.exhaustive
def test_rows_of_gaps_lines_and_curves_are_differences_of_predictions():
    gaps = X.assign(noise=X["noise"].where(X["noise"] < 1.5), town=X["town"].where(X.index > 30))
    y = Z + 2 * np.cos(2 * X["noise"]) + np.random.default_rng(1).normal(size=N) / 9
    model = AnytimeRegressor(model="additive", missing="indicator").fit(gaps, y)
    table = model.coefficient_table(reference={"noise": 0})
    base = {"dose": 500.0, "stage": "low", "town": "a", "noise": 0.0}
    assert table["level"].count("(missing)") == 2 and table["feature"].count("noise") > 4
    assert table["feature"].count("dose") == 1
    at_base = model.predict(pd.DataFrame([base]))[0]
    assert table["coefficient"][0] + 500 * table["coefficient"][1] == pytest.approx(at_base)
    for feature, level, _, value in list(zip(*table.values(), strict=True))[1:]:
        cell = {None: 501.0, "(missing)": np.nan}.get(level, level)
        assert model.predict(pd.DataFrame([base | {feature: cell}]))[0] - at_base == pytest.approx(
            value
        )


@pytest.mark.exhaustive
def test_the_estimating_rows_give_the_larger_of_the_plain_error_and_hc3():
    split = SampleSplitting(PathCV(FoBaRegressor(exclude=["noise"])), random_state=0).fit(X, Y)
    table, rows = split.coefficient_table(confidence=0.9), split.selection_rows_ == 0
    assert rows.sum() == N / 2 and split.selected_features_.tolist() == ["dose", "stage", "town"]
    peer = smf.ols("y ~ dose + stage + town", X.assign(y=Y)[rows]).fit()
    error = np.maximum(peer.bse, peer.HC3_se)[TERMS]
    np.testing.assert_allclose(table["coefficient"], peer.params[TERMS])
    np.testing.assert_allclose(table["standard_error"], error, rtol=1e-6)
    t = scipy.stats.t(peer.df_resid)
    np.testing.assert_allclose(table["upper"], peer.params[TERMS] + t.ppf(0.95) * error, rtol=1e-6)
    np.testing.assert_allclose(table["p_value"], 2 * t.sf(abs(peer.params[TERMS]) / error), 1e-4)


def test_selection_never_sees_the_estimating_targets():
    split = SampleSplitting(FoBaRegressor(), random_state=0).fit(X, Y)
    coef, other = split.estimator_.coef_, np.where(split.selection_rows_ == 0, X["noise"], Y)
    np.testing.assert_array_equal(split.fit(X, other).estimator_.coef_, coef)


@pytest.mark.slow
def test_a_clipped_tail_is_named_and_is_chosen_by_the_selecting_rows_alone():
    x = np.random.default_rng(2).lognormal(size=(N, 1))
    split = SampleSplitting(FoBaRegressor(always=[0]), random_state=0)
    levelled = np.minimum(x[:, 0], 3) + X["noise"].to_numpy() / 9
    table = split.fit(x, levelled).coefficient_table()
    assert table["level"][1].endswith(f"up to {split.estimator_.outliers_[0]['ceiling']:.4g}")
    straight = x[:, 0] + X["noise"].to_numpy() / 9
    split.fit(x, np.where(split.selection_rows_ > 0, straight, levelled))
    assert split.coefficient_table()["level"] == [None, None]


@pytest.mark.exhaustive
def test_intervals_cover_null_and_real_effects_where_naive_ones_do_not():
    covered, naive = {False: [], True: []}, []
    for seed in range(150):
        own = np.random.default_rng(seed)
        X, truth = own.normal(size=(100, 30)), np.r_[0.4, 0.4, np.zeros(28)]
        y = X @ truth + own.normal(size=100)
        split = SampleSplitting(FoBaRegressor(max_features=4), random_state=seed).fit(X, y)
        table, true = split.coefficient_table(), truth[split.support_]
        for value, lower, upper in zip(true, table["lower"][1:], table["upper"][1:], strict=True):
            covered[value != 0].append(lower < value < upper)
        rows = split.selection_rows_ > 0
        peer = sm.OLS(y[rows], sm.add_constant(X[rows][:, split.support_])).fit()
        naive += list(peer.pvalues[1:][true == 0] > 0.05)
    assert all(0.92 < np.mean(own) < 0.99 for own in covered.values()) and np.mean(naive) < 0.6


@pytest.mark.exhaustive
def test_a_level_that_is_absent_or_without_events_is_not_significant():
    y = np.random.default_rng(1).random(N) < expit(Z)
    split = SampleSplitting(FoBaClassifier(always=["town"]), random_state=0).fit(X, y)
    town = X["town"].to_numpy(object, copy=True)
    town[np.flatnonzero(split.selection_rows_ == 1)[:5]] = "Absent"
    town[np.flatnonzero((split.selection_rows_ == 0) & ~y)[:5]] = "spared"
    with pytest.warns(ConvergenceWarning, match="no bound on an effect of column 'town'"):
        table = pd.DataFrame(split.fit(X.assign(town=town), y).coefficient_table()).set_index(
            "level"
        )
    assert np.isnan(table.loc["Absent", "coefficient"]) and table.loc["b", "p_value"] < 0.05
    assert np.all(table.loc[["Absent", "spared"], "p_value"] > 0.9)
    assert np.all(table.loc[["Absent", "spared"], "ratio_upper"] > 1e6)


@pytest.mark.exhaustive
def test_the_counts_of_a_frequency_table_are_split_within_its_rows():
    cells, counts = np.array([[0.0], [0], [1], [1]]), [600, 400, 300, 700]
    split = SampleSplitting(FoBaClassifier(weighting="counts"), random_state=0)
    table = split.fit(cells, [0, 1, 0, 1], counts).coefficient_table()
    left = counts * (1 - split.selection_rows_)
    assert np.all(np.abs(split.selection_rows_ - 0.5) < 0.1)
    assert table["ratio"][1] == pytest.approx(left[0] * left[3] / left[1] / left[2])
    assert table["standard_error"][1] == pytest.approx(np.sqrt(np.sum(1 / left)), rel=0.01)


@pytest.mark.parametrize(
    ("split", "y", "words"),
    [
        (SampleSplitting(FoBaRegressor(), selection_share=1), Y, "between 0 and 1"),
        (SampleSplitting(FoBaRegressor(), selection_share=0.99, random_state=0), Y, "too few rows"),
        (SampleSplitting(FoBaRegressor()), np.column_stack([Y, Z]), "one target"),
        (SampleSplitting(FoBaClassifier()), np.arange(N) > 0, "cannot be split"),
        (SampleSplitting(jaxsel.SparseBoostRegressor()), Y, "anytime or FoBa"),
    ],
)
def test_what_cannot_be_split_is_named(split, y, words):
    with pytest.raises((ValueError, TypeError), match=words):
        split.fit(X, y)
