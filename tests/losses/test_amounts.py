"""Offsets, and the losses for amounts that are skewed or have outliers."""

import functools
import io

import numpy as np
import pytest
import scipy.optimize
import scipy.stats
import sklearn
import statsmodels.api as sm
from scipy.special import expit, huber
from sklearn.metrics import mean_poisson_deviance, mean_tweedie_deviance
from sklearn.model_selection import KFold, cross_val_score
from sklearn.pipeline import make_pipeline

import jaxsel
from jaxsel import AnytimeRegressor, FoBaClassifier, FoBaRegressor, PathCV, foba, losses

rng = np.random.default_rng(0)
N = 240
X = rng.normal(size=(N, 6))
OFFSET = X[:, 0] + rng.normal(size=N) / 2  # ignored, it would make the first column look useful
Z = 0.8 * X[:, 1] - 0.7 * X[:, 4] + OFFSET
CLAIMS = rng.poisson(np.exp(Z))
LOG = sm.families.links.Log()
CASES = {
    "squared": (Z + rng.normal(size=N), sm.families.Gaussian()),
    "poisson": (CLAIMS, sm.families.Poisson()),
    "gamma": (rng.gamma(2, 500 * np.exp(Z)), sm.families.Gamma(LOG)),
    losses.Tweedie(1.3): (rng.gamma(3 * CLAIMS, 100), sm.families.Tweedie(LOG, var_power=1.3)),
    "logistic": (rng.random(N) < expit(Z), sm.families.Binomial()),
}


@functools.cache
def counting():
    return AnytimeRegressor(loss="poisson", costs=[1, 1, 1, 1, 2, 1]).fit(X, CLAIMS, offset=OFFSET)


@pytest.mark.sweep
@pytest.mark.parametrize("loss", CASES, ids=str)
def test_coefficients_and_means_are_those_of_statsmodels(loss):
    y, family = CASES[loss]
    model = FoBaClassifier(ridge=0) if loss == "logistic" else FoBaRegressor(loss=loss, ridge=0)
    assert model.fit(X, y, offset=OFFSET).get_support(indices=True).tolist() == [1, 4]
    peer = sm.GLM(1.0 * y, sm.add_constant(X[:, [1, 4]]), family, offset=OFFSET).fit(tol=1e-13)
    np.testing.assert_allclose(model.coefficient_table()["coefficient"], peer.params, rtol=1e-6)
    assert ("ratio" in model.coefficient_table()) == (loss != "squared")
    if loss == "logistic":
        means = model.predict_proba(X, offset=OFFSET)[:, 1]
    else:
        means = model.predict(X, offset=OFFSET)
    np.testing.assert_allclose(means, peer.fittedvalues, rtol=1e-6)
    linear = foba.predict(model.path_, X, offset=OFFSET)
    np.testing.assert_allclose(linear, family.link(peer.fittedvalues), atol=1e-6)


@pytest.mark.parametrize("power", [1, 1 + 1e-9, 1.5, 2])
def test_tweedie_is_half_the_deviance(power):
    y = CLAIMS + (power == 2)
    expected = mean_tweedie_deviance(y, np.exp(Z), power=round(power, 3)) / 2
    assert losses.Tweedie(power).mean_loss_of(Z, y, np.ones(N)) == pytest.approx(expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("load", [jaxsel.load, jaxsel.serving.load])
def test_every_way_to_predict_takes_the_offset_and_refuses_to_go_without(load):
    jaxsel.save(counting(), file := io.BytesIO())
    model, budgets = load(io.BytesIO(file.getvalue())), np.arange(N) % 2 * 99.0
    expected = np.exp(X @ model.coef_ + model.intercept_ + OFFSET)
    on_demand = functools.partial(model.predict_on_demand, lambda j, rows: X[rows, j], N)
    calls = [
        functools.partial(model.predict, X),
        functools.partial(model.predict, X, budget=budgets),
        functools.partial(on_demand, budget=budgets),
        lambda **offset: [*model.staged_predict(X, **offset)][-1],
    ]
    for call in calls:
        np.testing.assert_allclose(call(offset=OFFSET)[1::2], expected[1::2])
        with pytest.raises(ValueError, match="fitted with an offset"):
            call()
    case = model.next_decision(dict(enumerate(X[1])), offset=OFFSET[1])
    assert case.prediction == pytest.approx(expected[1])
    np.testing.assert_allclose(model.predict(X, offset=0), expected / np.exp(OFFSET))


@pytest.mark.exhaustive
def test_folds_and_scorers_get_their_own_offsets():
    inner, folds = FoBaRegressor(loss="poisson", ridge=0, max_features=2), KFold(3)
    search = PathCV(inner, cv=folds, scoring="neg_mean_poisson_deviance")
    search.fit(X, CLAIMS, offset=OFFSET)
    for fold, (train, test) in enumerate(folds.split(X)):
        design = sm.add_constant(X[:, [1, 4]])
        peer = sm.GLM(CLAIMS[train], design[train], CASES["poisson"][1], offset=OFFSET[train]).fit()
        deviance = mean_poisson_deviance(
            CLAIMS[test], peer.predict(design[test], offset=OFFSET[test])
        )
        assert 2 * search.losses_[fold, 2] == pytest.approx(deviance)
        assert -search.scores_[fold, 2] == pytest.approx(deviance)
    expected = -mean_poisson_deviance(CLAIMS, search.predict(X, offset=OFFSET))
    assert search.score(X, CLAIMS, offset=OFFSET) == pytest.approx(expected)


@pytest.mark.exhaustive
def test_scikit_learn_routes_the_offset_unasked():
    y, folds = CASES["squared"][0], [(np.arange(N), np.arange(50))]
    with sklearn.config_context(enable_metadata_routing=True):
        for model in (FoBaRegressor(), PathCV(FoBaRegressor())):
            (score,) = cross_val_score(model, X, y, cv=folds, params={"offset": OFFSET})
            pipeline = make_pipeline(model).fit(X, y, offset=OFFSET)
            residuals = (y - pipeline.predict(X, offset=OFFSET))[:50]
            assert score == pytest.approx(1 - np.mean(residuals**2) / y[:50].var())
    stable = jaxsel.StabilitySelection(FoBaRegressor(), n_subsamples=4, max_features=2)
    assert stable.set_params(random_state=0).fit(
        X, y, offset=OFFSET
    ).selected_features_.tolist() == [1, 4]


def test_a_long_exposure_makes_no_wild_target():
    offset = np.where(np.arange(N) == 7, 12, OFFSET)
    y = np.random.default_rng(1).poisson(np.exp(Z - OFFSET + offset))
    y[3] = 99999
    data = FoBaRegressor(loss="poisson").read_training(X, y, offset=offset)
    assert data.table.dropped_rows == (3,)
    assert FoBaRegressor(loss="poisson").read_training(X, y).table.dropped_rows == (3, 7)


@pytest.mark.exhaustive
def test_huber_is_the_joint_minimum_over_the_scale_in_any_unit():
    y = 50 * (Z - OFFSET) + np.random.default_rng(2).standard_t(2, N)
    y[:12] = 9999
    model = FoBaRegressor(loss="huber", ridge=0).fit(X, y)
    assert model.get_support(indices=True).tolist() == [1, 4] and not len(model.dropped_rows_)
    design, k = sm.add_constant(X[:, [1, 4]]), 1.345
    b = scipy.stats.norm.expect(lambda u: min(u * u, k * k), points=[-k, k], lb=-20, ub=20)

    def equations(params):
        slopes = np.clip((y - design @ params[1:]) / np.exp(params[0]), -k, k)
        return np.append(np.mean(slopes**2) - b, slopes @ design / N)

    log_scale, *expected = scipy.optimize.fsolve(equations, [0, 0, 40, -35], xtol=1e-12)
    np.testing.assert_allclose(model.coefficient_table()["coefficient"], expected, atol=1e-4)
    scale = np.exp(log_scale)
    value = scale * (b / 2 + huber(k, (y - design @ expected) / scale).mean())
    assert model.path_.value == pytest.approx(value)
    np.testing.assert_allclose(model.fit(X, y * 1e-9).coef_[[1, 4]] * 1e9, expected[1:], atol=1e-4)
    filled = model.fit(X, np.where(y == 9999, 9.97e36, y)).coefficient_table()
    np.testing.assert_allclose(filled["coefficient"], expected, atol=1e-4)
    np.testing.assert_allclose(model.fit(X, X[:, 2] + 1).predict(X), X[:, 2] + 1, atol=1e-6)


@pytest.mark.exhaustive
def test_an_outlier_does_not_widen_the_standard_error_of_huber_folds():
    y = np.where(np.arange(N) == 5, 9999, CASES["squared"][0])
    search = PathCV(FoBaRegressor(loss="huber", max_features=3), choose="one_se")
    assert search.fit(X, y, offset=OFFSET).get_support(indices=True).tolist() == [1, 4]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: FoBaRegressor(loss="gamma").fit(X, CLAIMS), "y holds 0.*use Tweedie"),
        (lambda: losses.Tweedie(3), "from 1 to 2"),
        (lambda: losses.Huber(0), "positive"),
        (lambda: FoBaRegressor().fit(X, Z, offset=OFFSET[1:]), "each of the 240 rows"),
        (lambda: FoBaRegressor().fit(X, Z, offset=np.where(Z > 0, 0, -np.inf)), "exposure"),
        (lambda: FoBaClassifier().fit(X, CLAIMS % 3, offset=OFFSET), "all classes share"),
        (lambda: FoBaRegressor().fit(X, Z).predict(X, offset=OFFSET), "without an offset"),
        (lambda: jaxsel.anytime.predict(counting().path_, X), "with an offset"),
        (lambda: foba.fit(X, loss="log_det", offset=OFFSET), "linear predictor"),
    ],
)
def test_bad_input_is_named(call, words):
    with pytest.raises(ValueError, match=words):
        call()
