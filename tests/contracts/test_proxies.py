"""Where many columns carry one signal, the defaults keep enough of them to average out noise."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.linear_model import LassoCV

import jaxsel
from jaxsel import anytime
from jaxsel.anytime import fitting
from jaxsel.selection.criteria import clear_deviance, discoveries
from tests.contracts.estimators import Row, over

N, P, PROXIES = 80, 500, 50
PREDICTORS = [
    Row(f"{family}{kind}")
    for family in ("Anytime", "SparseBoost")
    for kind in ("Regressor", "Classifier")
]


def proxies_of(seed, y):
    """Return columns of which the first few are the target, each with noise of its own."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(len(y), P))
    X[:, :PROXIES] += y.reshape(len(y), -1) @ rng.normal(size=(y[0].size, PROXIES))
    return X


@pytest.mark.exhaustive
@pytest.mark.parametrize("n_classes", [2, 3])
@over([row for row in PREDICTORS if row.classifies])
def test_many_proxies_tell_classes_apart_nearly_as_well_as_knowing_them(make, n_classes):
    gaps = []
    for seed in range(4):
        y = np.arange(N + 1000) % n_classes
        X = proxies_of(seed, 0.7 * np.eye(n_classes)[y])
        model = make().fit(X[:N], y[:N])
        told = LinearDiscriminantAnalysis("lsqr", "auto").fit(X[:N, :PROXIES], y[:N])
        gaps.append(told.score(X[N:, :PROXIES], y[N:]) - model.score(X[N:], y[N:]))
        assert model.support_[PROXIES:].sum() <= 3
    assert np.mean(gaps) < 0.05


@pytest.mark.exhaustive
@over([row for row in PREDICTORS if not row.classifies])
def test_many_proxies_of_an_amount_predict_about_as_well_as_the_lasso(make):
    gaps = []
    for seed in range(4):
        y = np.random.default_rng([seed, 1]).normal(size=N + 1000)
        X = proxies_of(seed, 0.5 * y)
        lasso, model = (own.fit(X[:N], y[:N]) for own in (LassoCV(eps=0.02), make()))
        gaps.append(lasso.score(X[N:], y[N:]) - model.score(X[N:], y[N:]))
    assert np.mean(gaps) < 0.04


@pytest.mark.exhaustive
@over(PREDICTORS[:2])
def test_echoes_of_a_cause_are_not_bought(make):
    sizes = []
    for seed in range(6):
        rng = np.random.default_rng([seed, 1])
        cause = rng.normal(size=N)
        X, y = proxies_of(seed, cause), 6 * cause + rng.logistic(size=N)
        X[:, 0] = cause
        sizes.append(make().fit(X, y > 0 if make.classifies else y).support_.sum())
    assert np.median(sizes) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_sparse_truth_among_equally_correlated_columns_stays_sparse(class_weight):
    sizes = []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        X = np.sqrt(0.5) * (rng.normal(size=(150, 200)) + rng.normal(size=(150, 1)))
        y = X[:, :3] @ [6, 4, 4] + rng.logistic(size=150) > (8 if class_weight else 0)
        sizes.append(jaxsel.AnytimeClassifier(class_weight=class_weight).fit(X, y).support_.sum())
    assert np.sum(np.greater(sizes, 4)) <= (2 if class_weight else 0)  # few cases mislead at times


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_skewed", [False, True])
@pytest.mark.parametrize("counts", [(52, 9, 9, 4, 6), (34, 34, 4, 4, 4)], ids=str)
def test_noise_does_not_pass_for_proxies_of_uneven_classes(counts, is_skewed):
    y, sizes = np.repeat(np.arange(5), counts), []
    for seed in range(6):
        X = np.random.default_rng(seed).normal(size=(N, P))
        model = jaxsel.AnytimeClassifier().fit(np.exp(X) if is_skewed else X, y)
        sizes.append(model.support_.sum())
    assert np.mean(sizes) <= 0.5


@pytest.mark.exhaustive
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_the_second_pass_keeps_to_the_limit_and_fits_each_prefix_exactly(loss):
    y = np.arange(N) % 2.0
    X = proxies_of(0, y)
    whole, short = (
        anytime.fit(X, y, loss=loss, rule="auto", criterion="fdr", ridge=0.01, max_steps=most)
        for most in (32, 6)
    )
    assert whole.n_steps > 6 and short.order.tolist() == whole.order[:6].tolist()
    for step in (2, int(whole.n_steps)):
        chosen = np.asarray(whole.order[:step])
        alone = anytime.fit(X[:, chosen], y, loss=loss, rule="omp", ridge=0.01)
        np.testing.assert_allclose(
            whole.coefficients(step)[chosen], alone.coefficients(), rtol=1e-5, atol=1e-7
        )


@pytest.mark.exhaustive
def test_a_cheap_proxy_comes_before_a_dear_one():
    y = np.arange(N) % 2
    X, costs = proxies_of(0, y), np.where(np.arange(P) % 2, 1000.0, 1.0)
    order = jaxsel.AnytimeClassifier(costs=costs).fit(X, y).order_
    assert np.sum(costs[order[:10]] == 1) >= 9  # a dear one with clear evidence may come early


def test_discoveries_are_many_and_few_of_them_false():
    rng, g, real = np.random.default_rng(0), 5000, 500
    deviance = np.square(rng.normal(size=g) + 4 * (np.arange(g) < real))
    clear = clear_deviance(1.0, float(g))
    found = np.asarray(discoveries(jnp.asarray(deviance) - clear))
    passing = [k for k in range(1, g + 1) if np.sum(deviance > clear - 2 * np.log(k)) >= k]
    assert found.sum() == max(passing) > 2 * real * norm.sf(np.sqrt(clear) - 4)
    assert found[real:].sum() < 0.06 * found.sum()
    assert not discoveries(jnp.asarray(deviance[real:]) - clear).any()


@pytest.mark.exhaustive
@pytest.mark.parametrize(("loss", "width"), [("squared", 1), ("logistic", 2), ("multinomial", 1)])
def test_an_order_takes_only_the_room_that_it_needs_and_is_the_same_in_any(
    loss, width, monkeypatch
):
    for name in ("_FIRST_ROOM", "_FIRST_ROOM_FOR_FEW"):  # so that a small problem outgrows it
        monkeypatch.setattr(fitting, name, 8)
    y = np.arange(N) % (3 if loss == "multinomial" else 2)
    X = proxies_of(0, y)
    options = {"loss": loss, "groups": np.arange(P) // width, "max_steps": 128}
    fit = functools.partial(anytime.fit, y=y, rule="auto", criterion="fdr", **options)
    grown, whole = fit(X), jax.jit(fit)(X)
    assert 8 < len(grown.order) <= 64 < len(whole.order)
    assert grown.status == whole.status == jaxsel.Status.CRITERION
    assert grown.order.tolist() == whole.order[: len(grown.order)].tolist()
    np.testing.assert_allclose(grown.coefficients(), whole.coefficients(), rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(grown.criterion, whole.criterion[: len(grown.loss)], rtol=1e-4)
    assert grown.criterion.argmin() == grown.n_steps


@pytest.mark.exhaustive
def test_a_short_order_among_many_candidates_is_stored_short():
    X = np.random.default_rng(0).normal(size=(600, 600))
    model = jaxsel.AnytimeClassifier().fit(X, X[:, :3].argmax(axis=1))
    assert sorted(model.order_) == [0, 1, 2]
    assert model.path_.coef.size < 600 * 600 * 3 / 20


@pytest.mark.exhaustive
def test_an_order_that_outgrows_the_memory_names_a_length_that_fits():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1200, 600))
    y = X.sum(axis=1) + rng.normal(size=1200)
    with jaxsel.device_settings(memory_bytes=10**7), pytest.raises(MemoryError, match="grew 256"):
        anytime.fit(X, y, criterion="fdr", route="blocks")
