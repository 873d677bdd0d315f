"""ETANA's estimators share their programs, and padding changes none of their answers."""

import jax
import numpy as np
import pandas as pd
import pytest

from jaxsel import ETANAClassifier, FETANAClassifier, PathCV, etana


def table(n, p, n_classes=2):
    rng = np.random.default_rng(n + p)
    y = np.arange(n) % n_classes
    return rng.normal(size=(n, p)) + y[:, None] * rng.uniform(0.3, 1, p), y


def assert_same_answers(model, policy, X, codes=None, rtol=1e-7):
    padded, policy, codes = model.policy_, jax.device_get(policy), X if codes is None else codes
    assert jax.tree.structure(padded) == jax.tree.structure(policy)
    assert np.all(padded.order[len(policy.order) :] == -1)
    # Added bins come just before the last, so the likelihoods are compared through the beliefs.
    parts = ((own.rule, own.plan.replace(model=None), own.depth) for own in (padded, policy))
    for own, other in zip(*map(jax.tree.leaves, parts), strict=True):
        real = own[tuple(map(slice, other.shape))]
        np.testing.assert_allclose(real, other, rtol=rtol, atol=1e-10, strict=True)
    expected = etana.predict(policy, codes)
    for found in (model.decide(X), etana.predict(padded, codes)):
        np.testing.assert_array_equal(found.n_features, expected.n_features)
        np.testing.assert_allclose(found.proba, expected.proba, atol=1e-10)
    assert found.n_features.max() > 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [ETANAClassifier, FETANAClassifier])
def test_small_tables_share_the_programs_of_a_fit_and_a_prediction(kind, compilations):
    X, y = table(200, 10)
    kind(max_features=4).fit(X, y).predict(X)
    compilations.clear()
    for n, p, most, candidates in [(120, 3, 1, 200), (1024, 32, 8, 12), (500, 17, 5, 6)]:
        X, y = table(n, p)
        kind(max_features=most, n_candidates=candidates, costs=0.02).fit(X, y).predict(X[:30])
    assert compilations == []


def test_orders_groups_and_levels_are_data(compilations):
    def fit(n, p, n_levels, order):
        X, y = table(n, p)
        frame = pd.DataFrame(X).assign(last=pd.Categorical(np.arange(n) % n_levels))
        groups = 10 + np.arange(p + 1) // (p // 3)
        ETANAClassifier(model="naive_bayes", order=order, groups=groups, always=[0]).fit(
            frame.rename(columns=str), y
        )

    fit(200, 7, 4, [12, 11])
    compilations.clear()
    fit(310, 13, 11, [11, 13, 12])
    assert compilations == []


@pytest.mark.exhaustive
def test_cross_validation_shares_its_programs(compilations):
    PathCV(ETANAClassifier(model="naive_bayes"), cv=3).fit(*table(200, 10))
    compilations.clear()
    PathCV(ETANAClassifier(model="naive_bayes", max_features=6), cv=3).fit(*table(330, 21))
    assert compilations == []


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((1024, 32, 2), {}),
        ((1025, 33, 2), {"n_candidates": 9, "max_features": 5, "costs": 1e-4}),
        ((300, 7, 3), {"order": [4, 0, 3], "groups": [0, 0, 1, 2, 3, 4, 5], "always": [6]}),
        ((300, 6, 2), {"order": "adaptive", "exclude": [1]}),
        ((300, 6, 2), {"order": "adaptive", "groups": [0, 0, 1, 2, 2, 3]}),
    ],
)
def test_the_policy_is_the_kernels(shape, options):
    X, y = table(*shape)
    model = ETANAClassifier(model="naive_bayes", **options).fit(X, y)
    with jax.enable_x64(True):
        assert_same_answers(
            model, etana.fit(X, y, n_classes=shape[2], model="naive_bayes", **options), X
        )


@pytest.mark.exhaustive
def test_the_cells_are_the_kernels():
    X, y = table(300, 7, 3)
    options = {"groups": [0, 0, 1, 2, 3, 4, 5], "always": [6]}
    model = ETANAClassifier(**options).fit(X, y)
    with jax.enable_x64(True):  # gains and thresholds are found in float32
        assert_same_answers(model, etana.fit(X, y, n_classes=3, **options), X, rtol=1e-5)


@pytest.mark.exhaustive
def test_levels_and_a_mean_number_of_features_are_the_kernels():
    X, y = table(400, 4)
    level = np.digitize(X[:, 0], np.linspace(-1, 2, 10))
    frame = pd.DataFrame(X[:, 1:], columns=list("abc")).assign(d=pd.Categorical(level))
    options = {"solver": "points", "mean_features": 2.5, "order": "variance"}
    model = ETANAClassifier(**options).fit(frame, y)
    codes = np.column_stack([X[:, 1:], level])
    with jax.enable_x64(True):
        policy = etana.fit(codes, y, n_classes=2, levels=[0, 0, 0, 11], **options)
        assert_same_answers(model, policy, frame, codes)


@pytest.mark.exhaustive
@pytest.mark.parametrize("training", ["joint", "published"])
def test_thresholds_get_the_random_draws_of_the_real_size(training):
    X, y = table(300, 5, 3)
    options = {"training": training, "n_iterations": 100, "order": "variance"}
    model = FETANAClassifier(random_state=0, **options).fit(X, y)
    with jax.enable_x64(True):
        key = jax.random.key(np.random.RandomState(0).randint(2**31 - 1))
        assert_same_answers(model, etana.fit_thresholds(X, y, key=key, n_classes=3, **options), X)
