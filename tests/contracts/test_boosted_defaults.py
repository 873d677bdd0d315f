"""Default boosting weighs evidence, gives sound probabilities, and runs until it is done."""

import numpy as np
import pytest
from scipy.stats import norm
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import log_loss

from jaxsel import SparseBoostClassifier, SparseBoostRegressor, Status, boosting

pytestmark = pytest.mark.xdist_group("boosted-defaults")
SEEDS = range(4)


def table(seed, n=1000, p=20):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return rng, X, X[:, :3] @ [1.5, -1, 0.8]


@pytest.mark.parametrize("are_precisions", [False, True])
@pytest.mark.parametrize("seed", SEEDS)
def test_no_scale_of_the_weights_or_of_y_changes_the_model(seed, are_precisions):
    rng, X, z = table(seed)
    w = rng.lognormal(0, 1, 1000)
    y = z + rng.normal(size=1000) / np.sqrt(w) ** are_precisions
    model = SparseBoostRegressor().fit(X, y, w / w.sum())
    assert model.support_[:3].all() and model.support_.sum() <= 4
    other = SparseBoostRegressor().fit(X, 1e3 * y, 1e4 * w)
    np.testing.assert_allclose(other.coef_, 1e3 * model.coef_, rtol=1e-6)


@pytest.mark.slow
def test_the_effective_size_is_the_rows_for_precisions_and_kishs_for_a_survey():
    rng, X, z = table(0)
    w, noise = rng.lognormal(0, 1, 1000), rng.normal(size=1000)
    for y, expected in [(z + noise / np.sqrt(w), 1000), (z + noise, w.sum() ** 2 / (w @ w))]:
        path = boosting.fit(X, y, weights=w, criterion="aic", n_steps=200)
        size = path.criterion[0] / np.log(path.rss[0] / w.sum())
        assert size == pytest.approx(expected, rel=0.25)
    rounded = np.ceil(1000 * w)
    with pytest.raises(ValueError, match="weighting="):
        boosting.fit(X, y, weights=rounded, criterion="aic", n_steps=200)


@pytest.mark.exhaustive
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_rare_events_let_no_noise_in(class_weight):
    true, false = [], []
    for seed in SEEDS:
        rng, X, z = table(seed, n=4000)
        rare, noise = (
            SparseBoostClassifier(class_weight=class_weight).fit(X, y).support_
            for y in (z + rng.logistic(size=4000) > 5.5, rng.random(4000) < 0.02)
        )
        true.append(rare[:3].sum())
        false += [rare[3:].sum(), noise.sum()]
    assert min(true) == 3 and sum(false) <= 2


@pytest.mark.slow
def test_no_scale_of_the_class_weights_changes_the_probabilities():
    rng, X, z = table(0)
    y = z + rng.logistic(size=1000) > 0
    models = [SparseBoostClassifier(class_weight={False: c, True: 2 * c}) for c in (0.01, 1, 100)]
    found = [model.fit(X, y).predict_proba(X) for model in models]
    np.testing.assert_allclose(found[1:], found[:-1], rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("cuts", [[0], [3.5], [-1.5, 1.5]], ids=str)
@pytest.mark.parametrize("seed", SEEDS)
def test_probabilities_are_about_as_good_as_a_logistic_regressions(seed, cuts):
    rng, X, z = table(seed, n=5000)
    y = np.digitize(z + rng.logistic(size=5000), cuts)
    own, peer = (
        log_loss(y[1000:], model.fit(X[:1000], y[:1000]).predict_proba(X[1000:]))
        for model in (SparseBoostClassifier(), LogisticRegression())
    )
    assert own < 1.05 * peer


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(2))
def test_a_run_on_spectra_goes_on_until_the_criterion_turns(seed):
    rng = np.random.default_rng(seed)
    shapes = np.cos(np.pi * np.arange(5)[:, None] * np.linspace(0, 1, 30))
    amounts = rng.normal(size=(1200, 5))
    X = (amounts * [1, 0.1, 0.05, 0.03, 0.01]) @ shapes + 1e-4 * rng.normal(size=(1200, 30))
    y = amounts @ [6, 2, 8, 7, 3] + 2 * rng.normal(size=1200)
    model = SparseBoostRegressor().fit(X[:200], y[:200])
    oracle = LinearRegression().fit(amounts[:200], y[:200])
    assert model.best_step_ > 1000 and model.path_.status < Status.STEP_CAP
    assert model.score(X[200:], y[200:]) > oracle.score(amounts[200:], y[200:]) - 0.005


SPREADS = {
    "even": lambda u: u,
    "skewed": lambda u: np.exp(2 * norm.ppf(u)),
    "heavy-tailed": lambda u: np.tan(np.pi * (u - 0.5)),
    "two clusters": lambda u: u + 1e4 * (u > 0.5),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("spread", SPREADS)
def test_curves_follow_a_wave_and_splines_hold_a_line_on_any_spread(spread):
    rng = np.random.default_rng(0)
    U, noise = rng.random((2000, 2)), 0.2 * rng.normal(size=1000)
    X, wave = SPREADS[spread](U), np.sin(6 * np.pi * U[:, 0])
    for learner, most in [("spline", 0.06), ("stump", 0.12)]:
        model = SparseBoostRegressor(learner=learner).fit(X[:1000], wave[:1000] + noise)
        assert np.std(model.predict(X[1000:]) - wave[1000:]) < most
    line = 1 + 2 * X[:, 0]
    model = SparseBoostRegressor(learner="spline").fit(X[:1000], line[:1000])
    assert np.std(model.predict(X[1000:]) - line[1000:]) < 1e-5 * line.std()
