"""Additive anytime models, against known curves and against refits on their basis."""

import io

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import BSpline
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

import jaxsel
from jaxsel import AnytimeClassifier, AnytimeRegressor, PathCV, StabilitySelection, plot
from tests.reference import anytime as reference

pytestmark = pytest.mark.xdist_group("additive")
N = 600


def table(seed):
    """Return rows of which no straight line explains much: a bowl, a wave, a trend and noise."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.uniform(-1, 1, (N, 4)), columns=["noise", "wave", "trend", "bowl"])
    parts = {"bowl": 6 * X["bowl"] ** 2, "wave": np.cos(5 * X["wave"]), "trend": X["trend"] / 2}
    return X, (sum(parts.values()) + rng.normal(0, 0.3, N)).to_numpy(), parts


X, Y, PARTS = table(0)
NEW, NEW_Y, _ = table(1)
LABELS = np.where(Y > 2, "high", "low")


def additive(kind=AnytimeRegressor, **options):
    return kind(model="additive", **{"criterion": None} | options)


def basis(model, rows):
    return model.table_.matrix(rows.to_numpy())


@pytest.mark.slow
def test_known_curves_are_found_in_order_of_size():
    model = additive().fit(X, Y)
    assert X.columns[model.order_].tolist() == ["bowl", "wave", "trend", "noise"]
    assert model.cumulative_cost_.tolist() == [0, 1, 2, 3, 4]
    assert model.score(NEW, NEW_Y, budget=3) > 0.96
    assert AnytimeRegressor().fit(X, Y).score(NEW, NEW_Y) < 0.05
    effects = model.effects(X, budget=3)
    assert effects.keys() == PARTS.keys()
    for name, part in PARTS.items():
        assert np.sqrt(np.mean((effects[name] - (part - part.mean())) ** 2)) < 0.12, name
    np.testing.assert_allclose(sum(effects.values()) + Y.mean(), model.predict(X, budget=3))


def test_the_basis_is_the_running_sums_of_quadratic_b_splines():
    x = np.linspace(0, 1, 2001)
    position = (x + np.arccos(1 - 2 * x) / np.pi) / 2
    splines = BSpline.design_matrix(position, np.r_[0, 0, np.linspace(0, 1, 8), 1, 1], 2).toarray()
    y = splines @ (-1.0) ** np.arange(9) + np.random.default_rng(0).normal(0, 0.3, len(x))
    found = additive().read_training(x[:, None], y).table.matrix(x[:, None])
    expected = splines[:, :0:-1].cumsum(axis=1)[:, ::-1]
    # Positions are interpolated from a table, which is coarsest over the outermost rows.
    np.testing.assert_allclose(found[100:-100], expected[100:-100], atol=0.005)
    np.testing.assert_allclose(found[[0, -1]], expected[[0, -1]], atol=1e-12)


SPREADS = {
    "uniform": lambda rng, size: rng.random(size),
    "normal": lambda rng, size: rng.normal(size=size),
    "lognormal": lambda rng, size: rng.lognormal(0, 2, size),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("spread", "effect"),
    [
        ("uniform", lambda x: np.sin(8 * np.pi * x)),
        ("uniform", lambda x: np.sin(18 * np.pi * x)),
        ("normal", lambda x: np.sin(4 * x)),
        ("lognormal", lambda x: np.sin(2 * np.log(x))),
    ],
)
def test_a_wave_is_followed(spread, effect):
    for seed in range(3):
        rng = np.random.default_rng(seed)
        rows = SPREADS[spread](rng, (4000, 2))
        wave = effect(rows[:, 0])
        model = AnytimeRegressor(model="additive")
        model.fit(rows[:2000], wave[:2000] + rng.normal(0, 0.2, 2000))
        assert np.std(model.predict(rows[2000:]) - wave[2000:]) < 0.08


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("spread", SPREADS)
def test_straight_effects_are_held_exactly(spread):
    for seed in range(3):
        rows = SPREADS[spread](np.random.default_rng(seed), (2 * N, 3)).cumsum(axis=1)
        y = rows @ [2, -1, 0]
        found = additive().fit(rows[:N], y[:N]).predict(rows[N:])
        np.testing.assert_allclose(found, y[N:], atol=1e-5 * y.std())


@pytest.mark.exhaustive
@pytest.mark.parametrize("ridge", [None, 0.0, 0.2])
def test_every_prefix_is_the_weighted_ridge_fit_of_its_bases(ridge):
    weights, costs = np.resize([1.0, 3, 0, 2], N), np.array([1.0, 1, 1, 30])
    model = additive(costs=costs, ridge=ridge).fit(X, Y, weights)
    noise = model.table_.curves.noise
    assert noise == pytest.approx(0.3**2 / Y.var(), rel=0.2)
    ridge = 4 / 900 * noise / 0.25 if ridge is None else ridge
    problem = reference.Problem(basis(model, X), Y, weights=weights, ridge=ridge)
    order, prefixes = reference.order(problem, model.table_.source, costs, "fr")
    assert model.order_.tolist() == order and order[0] == 1
    for found, columns in zip(model.staged_predict(NEW), prefixes, strict=True):
        np.testing.assert_allclose(found, problem.predict(columns, basis(model, NEW))[:, 0])
    np.testing.assert_allclose(
        basis(model, NEW) @ model.coef_ + model.intercept_, model.predict(NEW)
    )
    assert model.coef_names_[model.table_.source == 3][:2].tolist() == ["bowl[0]", "bowl[1]"]


@pytest.mark.exhaustive
def test_the_classifier_is_the_logistic_fit_of_its_bases():
    model = additive(AnytimeClassifier).fit(X, LABELS)
    assert X.columns[model.order_[:2]].tolist() == ["bowl", "wave"]
    scaler, columns = StandardScaler().fit(basis(model, X)), np.isin(model.table_.source, (1, 3))
    train, test = (scaler.transform(basis(model, rows))[:, columns] for rows in (X, NEW))
    peer = LogisticRegression(C=1 / 4, solver="newton-cholesky", tol=1e-10).fit(train, LABELS)
    np.testing.assert_allclose(
        model.predict_proba(NEW, budget=2), peer.predict_proba(test), atol=1e-6
    )


@pytest.mark.exhaustive
def test_skew_and_outliers_do_no_harm():
    skewed, new = np.exp(8 * X), np.exp(8 * NEW)
    skewed.loc[:2, "bowl"] = [1e30, -1e12, 9999999]
    plain, model = additive().fit(X, Y), additive().fit(skewed, Y)
    assert model.order_.tolist() == plain.order_.tolist()
    assert model.score(new, NEW_Y) > plain.score(NEW, NEW_Y) - 0.01


@pytest.mark.exhaustive
def test_beyond_the_training_range_a_line_goes_on_and_splines_are_level():
    skewed = X.assign(bowl=np.exp(6 * X["bowl"]))
    model = additive().fit(skewed, Y)
    ends = skewed[:3].assign(trend=[1, 2, 3], bowl=skewed["bowl"].max() * np.array([1, 2, 3]))
    effects = model.effects(ends)
    np.testing.assert_allclose(np.diff(effects["trend"]), 0.5, atol=0.05)
    np.testing.assert_allclose(np.diff(effects["bowl"]), 0, atol=1e-12)
    with pytest.raises(ValueError, match=r"infinity.*'bowl'"):
        model.predict(NEW.assign(bowl=np.inf))
    with pytest.raises(ValueError, match=r"infinity.*'bowl'"):
        additive().fit(X.assign(bowl=X["bowl"].where(X.index > 0, np.inf)), Y)


@pytest.mark.exhaustive
def test_few_values_get_few_functions_and_a_common_one_leaves_room():
    rare = np.where(X["noise"] > 0.6, X["bowl"] + 2, 0)
    rows = pd.DataFrame({"flag": X["wave"] > 0, "grade": np.arange(N) % 3, "one": 1, "rare": rare})
    y = np.array([0, 5, 1])[rows["grade"]] + np.where(rare > 0, 9 * (rare - 2) ** 2, 0)
    model = additive().fit(rows, y)
    *few, curve = np.bincount(model.table_.source).tolist()
    assert few == [1, 2, 1] and curve >= 8
    assert model.score(rows, y, budget=2) > 0.99 and not model.support_[2]


@pytest.mark.exhaustive
def test_few_rows_get_few_functions_and_so_a_long_order():
    rows = np.random.default_rng(0).normal(size=(36, 10))
    model = additive().fit(rows, np.square(rows).sum(axis=1))
    assert np.bincount(model.table_.source).max() <= 3 and len(model.order_) == 10


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("kind", "rule"),
    [(AnytimeRegressor, "fr"), (AnytimeRegressor, "omp"), (AnytimeClassifier, "auto")],
)
def test_a_curve_pays_for_its_degrees_of_freedom(kind, rule):
    """A flag is worth 5 in deviance. Uncharged, one of three noise curves would beat it."""
    wins = 0
    for seed in range(20):
        rng = np.random.default_rng(seed)
        y, rows = np.arange(N) % 2, rng.normal(size=(N, 4))
        rows[:, 3] = y ^ (np.arange(N) < 272)
        wins += additive(kind, rule=rule, ridge=1e-4).fit(rows, y).order_[0] == 3
    assert wins >= 15


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "rule"), [(AnytimeRegressor, "omp"), (AnytimeClassifier, "auto")])
def test_a_wave_is_not_charged_more_than_a_trend(kind, rule):
    y = np.random.default_rng(2).random(N) < 0.5 + 0.17 * np.cos(10 * X["wave"])
    rows = X.assign(trend=y ^ (np.arange(N) < 260))
    assert additive(kind, rule=rule).fit(rows, y * 1).order_[0] == 1


@pytest.mark.exhaustive
def test_groups_prices_and_set_ups_are_those_of_the_users_features():
    model = additive(
        groups={"shape": ["bowl", "wave"], "slope": ["trend"], "junk": ["noise"]},
        costs={"shape": 3, "slope": 1, "junk": 2},
        setups={"visit": ["shape", "slope"]},
        setup_costs={"visit": 4},
        budget=7,
    ).fit(X, Y)
    assert model.order_.tolist() == ["shape", "slope", "junk"]
    assert model.cumulative_cost_.tolist() == [0, 7, 8, 10]
    assert model.get_feature_names_out().tolist() == ["wave", "bowl"]
    np.testing.assert_array_equal(model.predict(NEW[["bowl", "wave"]]), model.predict(NEW))


@pytest.mark.exhaustive
def test_a_gap_gets_the_mean_of_its_curve_beside_a_category():
    colour = np.resize(["red", "green", "blue"], N)
    rows = X.assign(noise=colour, bowl=X["bowl"].where(X.index % 7 > 0))
    y = np.where(X.index % 7 > 0, Y, Y - PARTS["bowl"] + 2) + 3 * (colour == "green")
    with pytest.raises(ValueError, match="NaN in column 'bowl'"):
        additive().fit(rows, y)
    model = additive(missing="mean").fit(rows, y)
    effects = model.effects(rows)
    np.testing.assert_allclose(effects["bowl"][::7], 0, atol=1e-12)
    assert effects["noise"][1] - effects["noise"][0] == pytest.approx(3, abs=0.2)
    assert model.score(rows, y) > 0.96
    jaxsel.save(model, file := io.BytesIO())
    copy = jaxsel.load(io.BytesIO(file.getvalue()))
    np.testing.assert_array_equal(copy.predict(rows), model.predict(rows))


@pytest.mark.exhaustive
def test_every_way_of_asking_gives_the_same_prefix():
    model, rows = additive(AnytimeClassifier, always=["trend"]).fit(X, LABELS), NEW[:40]
    stages, budgets = np.array([*model.staged_predict_proba(rows)]), np.arange(40) % 4
    expected = stages[budgets, np.arange(40)]
    np.testing.assert_allclose(model.predict_proba(rows, budget=budgets), expected)
    found = model.predict_on_demand(lambda j, own: rows.iloc[own, j], 40, budget=budgets)
    assert found.tolist() == model.classes_[expected.argmax(axis=1)].tolist()
    assert model.next_decision({}).feature == "trend"
    decision = model.next_decision(rows.loc[0, ["trend", "bowl"]])
    assert (decision.feature, decision.spent) == ("wave", 1)
    np.testing.assert_allclose(decision.proba, stages[1, 0])


@pytest.mark.exhaustive
def test_cross_validation_and_stability_keep_the_true_curves():
    search = PathCV(additive(), cv=3, choose="one_se").fit(X, Y)
    assert search.get_feature_names_out().tolist() == ["wave", "trend", "bowl"]
    train, test = np.arange(200, N), np.arange(200)
    errors = additive().fit(X.iloc[train], Y[train]).predict(X.iloc[test], budget=1) - Y[test]
    assert search.losses_[0, 1] == pytest.approx(np.mean(errors**2) / 2)
    stable = StabilitySelection(additive(), max_features=2, n_subsamples=6, random_state=0)
    assert stable.fit(X, Y).frequency_.tolist() == [0, 1, 0, 1]


@pytest.mark.exhaustive
def test_effects_are_plotted():
    from matplotlib.figure import Figure

    model = additive(budget=2).fit(X, Y)
    ax = plot.term_effects(model, X[["bowl", "wave"]], term="bowl", ax=Figure().subplots())
    x, effect = ax.lines[0].get_data()
    np.testing.assert_allclose(effect, 6 * (x**2 - np.mean(x**2)), atol=0.5)
    lines = plot.term_effects(model, X, ax=Figure().subplots()).lines
    assert [line.get_label() for line in lines] == ["bowl", "wave"]


def test_what_curves_cannot_do_is_named():
    with pytest.raises(ValueError, match=r"model must be one of \('linear', 'additive'\)"):
        AnytimeRegressor(model="spline").fit(X, Y)
    with pytest.raises(ValueError, match="fit_chunks needs model='linear'"):
        additive().fit_chunks([(X, Y)])
