"""By default a feature is bought only if the evidence supports it."""

import itertools

import numpy as np
import pytest
from scipy.special import comb
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.linear_model import LassoCV
from sklearn.metrics import log_loss

import jaxsel
from jaxsel import anytime
from tests.contracts.estimators import ESTIMATORS, Row, over

P = 60
ANYTIME = [row for row in ESTIMATORS if row.name.startswith("Anytime")]
BUDGETED = [Row(name, {"budget": 40}) for name in ("FoBaRegressor", "FoBaClassifier")]
LINEAR = [row for row in ANYTIME + BUDGETED if "model" not in row.options]


def table(seed, make, n, p=P):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return rng, X, targets(rng, make, X[:, :3] @ [2, -1.6, 1.4])


def targets(rng, make, signal):
    if make.classifies:
        return signal + rng.logistic(size=len(signal)) > 0
    return signal + rng.normal(size=len(signal))


@pytest.mark.slow
@pytest.mark.sweep
@over(ANYTIME + BUDGETED)
def test_noise_does_not_spoil_the_prediction(make):
    sizes = []
    for seed in range(3):
        _, X, y = table(seed, make, 2300)
        model = make().fit(X[:300], y[:300])
        told = make(exclude=list(range(3, P))).fit(X[:300], y[:300])
        assert model.score(X[300:], y[300:]) > told.score(X[300:], y[300:]) - 0.03
        sizes.append(model.support_.sum())
    assert np.mean(sizes) <= 4.5


@pytest.mark.sweep
@over(LINEAR)
def test_cheap_noise_does_not_outbid_a_dear_signal(make):
    for seed in range(4):
        _, X, y = table(seed, make, 300)
        model = make(costs=[200] * 3 + [1] * (P - 3), budget=600).fit(X, y)
        assert model.get_support(indices=True).tolist() == [0, 1, 2]


@pytest.mark.sweep
@over(LINEAR)
def test_a_cheap_signal_still_comes_before_a_dear_one(make):
    _, X, y = table(0, make, 300)
    model = make(costs=[200, 200, 1] + [1] * (P - 3), budget=1).fit(X, y)
    assert model.get_support(indices=True).tolist() == [2]


@pytest.mark.sweep
@over(LINEAR)
def test_a_pair_that_matters_only_together_is_found_without_the_noise_before_it(make):
    for seed in range(4):
        rng, X, _ = table(seed, make, 1000, 32)
        X[:, 21] = X[:, 20] + 0.02 * (gap := X[:, 21].copy())
        model = make().fit(X, targets(rng, make, X[:, 0] + 2 * gap))
        assert model.support_[[0, 20, 21]].all() and model.support_.sum() <= 7


@pytest.mark.sweep
@over(LINEAR)
def test_without_a_criterion_everything_is_bought(make):
    _, X, y = table(0, make, 300)
    assert make(criterion=None).fit(X, y).support_.sum() == make.options.get("budget", P)
    with pytest.raises(ValueError, match="criterion must be one of"):
        make(criterion="aic").fit(X, y)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("n_real", "explained"), [(3, 0.8), (15, 0.7), (P, 0.8)])
@pytest.mark.parametrize("model", [jaxsel.AnytimeRegressor(), jaxsel.FoBaRegressor(budget=P)])
def test_the_default_predicts_about_as_well_as_the_lasso(model, n_real, explained):
    gaps = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        X, coef = rng.normal(size=(300, P)), np.r_[rng.normal(size=n_real), np.zeros(P - n_real)]
        coef *= np.sqrt(explained / (coef @ coef))
        y = X @ coef + np.sqrt(1 - explained) * rng.normal(size=300)
        ours, lasso = (np.square(own.fit(X, y).coef_ - coef).sum() for own in (model, LassoCV()))
        gaps.append(ours - lasso)  # in R² on new rows
    assert np.mean(gaps) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_an_order_ends_at_the_least_extended_bic_of_the_papers_order(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(300, P))
    y = X[:, :12] @ np.geomspace(1, 0.05, 12) + rng.normal(size=300)
    whole, cut, k = anytime.fit(X, y), anytime.fit(X, y, criterion="ebic"), np.arange(P + 1)
    size = np.argmin(300 * np.log(whole.loss) + k * np.log(300) + 2 * np.log(comb(P, k)))
    assert cut.order.tolist() == whole.order[:size].tolist() + [-1] * (P - size)
    np.testing.assert_allclose(cut.coefficients(), whole.coefficients(size), atol=1e-12)
    np.testing.assert_allclose(cut.loss, whole.loss[k.clip(max=size)])


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [jaxsel.AnytimeClassifier(), jaxsel.FoBaClassifier()], ids=repr)
def test_classes_that_a_wide_table_separates_give_no_wild_probabilities(model):
    losses = []
    for seed in range(6):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(1040, 200))
        y = 4 * X[:, 0] + 3 * X[:, 1] + rng.logistic(size=1040) > 0
        losses.append(log_loss(y[40:], model.fit(X[:40], y[:40]).predict_proba(X[40:])))
    assert max(losses) < np.log(2) + 0.05 and np.mean(losses) < 0.45


@pytest.mark.exhaustive
@over([Row("FoBaRegressor"), Row("FoBaClassifier")])
def test_the_true_terms_of_a_correlated_library_are_found(make):
    terms = [t for d in (1, 2, 3) for t in itertools.combinations_with_replacement(range(3), d)]
    true = [terms.index(term) for term in [(0,), (1, 1), (0, 2)]]
    for seed in range(3):
        rng = np.random.default_rng(seed)
        state = rng.normal(1, 1, (4000, 3))
        X = np.column_stack([state[:, term].prod(axis=1) for term in terms])
        y = targets(rng, make, X[:, true] @ [4, -2, 3])
        for model in (make(), make(max_features=3)):
            assert model.fit(X, y).get_support(indices=True).tolist() == sorted(true)


@pytest.mark.exhaustive
def test_counts_select_in_float32_what_they_do_in_float64():
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(1000, 8)).astype(np.float32)
        y = rng.poisson(np.exp(8 + X[:, :3] @ [2, 0.002, 0.002])).astype(np.float32)
        model = jaxsel.FoBaRegressor(loss="poisson").fit(X, y)
        assert model.get_support(indices=True).tolist() == [0, 1, 2]
        assert model.coef_.dtype == np.float32


@pytest.mark.exhaustive
def test_a_users_model_keeps_features_that_matter_only_as_a_product():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 6))
    y = X[:, 0] + 2 * np.sign(X[:, 4] * X[:, 5]) + 0.3 * rng.normal(size=2000)
    model = jaxsel.AnytimeRegressor(model=ExtraTreesRegressor(20, random_state=0))
    assert model.fit(X[:1000], y[:1000]).score(X[1000:], y[1000:]) > 0.6
    assert model.fit(X[:1000], X[:1000, 0] + rng.normal(size=1000)).support_.sum() <= 2
