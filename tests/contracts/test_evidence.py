"""No scale of weights or of y changes a choice, and no weighting makes noise look like signal."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone

import jaxsel
from jaxsel import Status, anytime, foba
from tests.contracts.estimators import ESTIMATORS, over

N, P = 600, 24
SELECTING = [row for row in ESTIMATORS if row.name.startswith(("Anytime", "FoBa"))]
CLASSIFIERS = [row for row in SELECTING if row.classifies]


def table(seed, classifies=False, n=N):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, P))
    signal = X[:, :3] @ [1.5, -1.2, 1]
    return rng, X, signal + rng.logistic(size=n) > 0 if classifies else signal + rng.normal(size=n)


def extra(model):
    return int(model.get_support()[3:].sum())


@pytest.mark.sweep
@over(SELECTING)
def test_relative_weights_have_no_scale_and_let_no_noise_in(make):
    extras = []
    for seed in range(4):
        rng, X, y = table(seed, make.classifies)
        weights = rng.lognormal(0, 1, N)
        first, *others = (make().fit(X, y, weights * c) for c in (1, 1 / weights.sum(), 1e4))
        for other in others:
            np.testing.assert_array_equal(other.order_, first.order_)
            np.testing.assert_allclose(other.predict(X) * 1.0, first.predict(X) * 1.0, atol=1e-6)
        assert first.get_support()[:3].all()
        extras.append(extra(first))
    assert np.mean(extras) <= 1.5


@pytest.mark.exhaustive
@over(CLASSIFIERS)
def test_class_weights_have_no_scale(make):
    for seed in range(2):
        _, X, y = table(seed, True)
        fits = [make(class_weight={False: c, True: 3 * c}).fit(X, y) for c in (0.001, 1, 1000)]
        assert len({tuple(fit.order_) for fit in fits}) == 1 and fits[0].get_support()[:3].all()


@pytest.mark.exhaustive
@over(CLASSIFIERS)
def test_balancing_a_rare_class_finds_nothing_in_noise(make):
    sizes = []
    for seed in range(8):
        rng, X, _ = table(seed)
        sizes.append(make(class_weight="balanced").fit(X, rng.random(N) < 0.04).support_.sum())
    assert np.mean(sizes) <= 0.75


@pytest.mark.sweep
@over([row for row in SELECTING if "model" not in row.options])
def test_weights_of_a_case_control_study_lose_no_evidence(make):
    for seed in range(3):
        _, X, y = table(seed, True)
        model = make().fit(X, y if make.classifies else y * 1.0, np.where(y, 0.01, 1.5))
        assert model.get_support()[:3].all() and extra(model) <= 3


@pytest.mark.sweep
@over(SELECTING)
def test_whole_weights_that_are_all_large_must_be_explained(make):
    rng, X, y = table(0, make.classifies)
    weights = np.ceil(rng.lognormal(6, 0.5, N))
    with pytest.raises(ValueError, match="weighting='counts' or weighting='relative'"):
        make().fit(X, y, weights)
    relative = make(weighting="relative").fit(X, y, weights)
    np.testing.assert_array_equal(relative.order_, make().fit(X, y, weights / 7.3).order_)
    assert extra(relative) <= 2
    if "model" not in make.options:  # curves would take minutes to learn so many copies by heart
        assert extra(make(weighting="counts").fit(X, y, weights)) > 2


@pytest.mark.slow
def test_precision_weights_lose_no_evidence():
    for seed in range(4):
        rng, X, _ = table(seed)
        spread = rng.lognormal(0, 1, N)
        y = 0.12 * X[:, :3].sum(axis=1) + spread * rng.normal(size=N)
        model = jaxsel.FoBaRegressor().fit(X, y, spread**-2)
        assert model.get_support(indices=True).tolist() == [0, 1, 2]


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", range(4))
def test_rates_choose_alike_in_any_unit_of_exposure(seed):
    rng = np.random.default_rng(seed)
    cells = pd.DataFrame(itertools.product("abcd", "efgh", "ijkl"), columns=["u", "v", "w"])
    years = np.ceil(rng.lognormal(5.5, 1, 64))
    rate = 0.1 * np.repeat([2, 1.5, 1.2, 1], 16) * np.tile(np.repeat([1, 1.2, 1.5, 2], 4), 4)
    claims = rng.poisson(rate * years)
    for unit in (0.001, 1, 365):
        model = jaxsel.FoBaRegressor(loss="poisson").fit(cells, claims / years / unit, years * unit)
        assert model.get_support(indices=True).tolist() == [0, 1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_kernels_read_traced_weights_by_the_same_rule(loss):
    rng, X, y = table(0, loss == "logistic")
    relative, counts = rng.lognormal(0, 1, N), rng.integers(0, 4, N).astype(float)
    stacked = np.stack([relative / relative.sum(), relative * 1e3, counts, counts + 100])
    for fit in (
        lambda weights: foba.fit(X, y, loss=loss, weights=weights, buffer_size=16),
        lambda weights: anytime.fit(X, y, loss=loss, weights=weights, rule="auto", criterion="fdr"),
    ):
        paths = jax.vmap(fit)(stacked)
        np.testing.assert_array_equal(paths.order[:3], [fit(w).order for w in stacked[[0, 0, 2]]])
        assert paths.status.tolist() == [Status.CRITERION] * 3 + [Status.AMBIGUOUS_WEIGHTS]


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", [jaxsel.FoBaRegressor(), jaxsel.AnytimeRegressor()], ids=repr)
def test_chunks_are_weighed_together(model):
    rng, X, y = table(1)

    def fitted(weights):
        chunks = zip(*(np.array_split(own, 3) for own in (X, y, weights)), strict=True)
        return clone(model).fit_chunks(chunks)

    weights = rng.lognormal(0, 0.7, N)
    first, second = fitted(weights / weights.sum()), fitted(weights * 1e3)
    assert first.order_.tolist() == second.order_.tolist()
    assert first.get_support()[:3].all() and extra(first) <= 2
    counts = np.r_[np.full(N // 3, 9.0), rng.integers(1, 3, N - N // 3)]  # a chunk alone is unclear
    assert fitted(counts).order_.tolist() == clone(model).fit(X, y, counts).order_.tolist()


@pytest.mark.exhaustive
def test_the_weights_of_sequences_have_no_scale():
    rng = np.random.default_rng(0)
    labels = [np.cumsum(rng.random(32) < 0.2) % 2 for _ in range(12)]
    inputs = [rng.normal(size=(32, 4)) + np.outer(own, [0, 0, 2, 0]) for own in labels]
    for scale in (1e-3, 1e3):
        weights = scale * np.linspace(0.51, 1.5037, 12)
        model = jaxsel.FoBaCRF(select="input").fit(inputs, labels, weights)
        assert model.get_support(indices=True).tolist() == [2]
