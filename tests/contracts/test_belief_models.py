"""What holds for every ETANA model, whatever the weights, the gaps, the tails and the noise."""

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats

from jaxsel import ETANAClassifier, PathCV, Status, etana
from jaxsel.etana.screening import log_p_value
from tests.contracts.estimators import ESTIMATORS, Row, over

POLICIES = [row for row in ESTIMATORS if "ETANA" in row.name]
NAIVE_BAYES = [row for row in POLICIES if row.id != "ETANAClassifier"]
SEEDS, N = range(3), 1000


def table(seed, p=6):
    """Return a generator, 4000 rows of which the first N are for training, and their classes."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(4 * N, p))
    return rng, X, 1 * (X[:, :3] @ [1.5, -1, 0.8] > rng.logistic(size=4 * N))


def with_a_test_for_the_ill(seed, columns=(4,)):
    rng, X, _ = table(seed)
    ill = rng.random(len(X)) < 0.4
    X[np.ix_(rng.random(len(X)) < np.where(ill, 0.1, 0.9), columns)] = np.nan
    return X, 1 * ill


def assert_same_decisions(models, X):
    first, *others = (model.decide(X) for model in models)
    assert first.n_features.mean() >= 1
    for other in others:
        np.testing.assert_array_equal(other.n_features, first.n_features)
        np.testing.assert_allclose(other.proba, first.proba, atol=1e-6)


@pytest.mark.exhaustive
@over(POLICIES)
def test_no_scale_of_weights_changes_a_decision(make):
    for seed in SEEDS:
        rng, X, y = table(seed)
        X, y, w = X[:900], y[:900], rng.dirichlet(np.full(900, 3.0))
        assert_same_decisions([make().fit(X, y, w * c) for c in (1, 1e-9, 1e6)], X)
        assert_same_decisions([make().fit(X, y), make().fit(X, y, np.full(900, 1 / 900))], X)
        by_class = [make(class_weight={0: c, 1: 3 * c}).fit(X, y) for c in (1, 0.01, 700)]
        assert_same_decisions(by_class, X)


@pytest.mark.slow
def test_no_scale_of_weights_changes_the_model_that_is_chosen():
    rng, X, y = table(0)
    w = rng.lognormal(size=N)
    small, large = (ETANAClassifier(model="auto").fit(X[:N], y[:N], w * c) for c in (1e-4, 1e4))
    assert small.model_losses_ == pytest.approx(large.model_losses_)
    assert_same_decisions([small, large], X[:N])


@pytest.mark.exhaustive
def test_relative_weights_are_worth_their_effective_size_in_kernels_and_chunks():
    rng, X, y = table(0)
    X, y, w = 1.0 * (X[:N] > 0), y[:N], rng.lognormal(-9, 1, N)
    counts = np.array([[w[(X[:, 0] == v) & (y == i)].sum() for i in (0, 1)] for v in (0, 1)])
    counts *= np.bincount(y, w) / np.bincount(y, w**2)
    chunks = [(X[:300], y[:300], w[:300]), (X[300:], y[300:], w[300:])]

    def fit(weights, **options):
        return etana.fit(
            X, y, n_classes=2, model="naive_bayes", weights=weights, solver="points", **options
        )

    traced = jax.jit(fit)
    streamed = ETANAClassifier(model="naive_bayes").fit_chunks(chunks).policy_
    for policy in (fit(w), traced(w), fit(w, chunks=chunks), streamed):
        likelihood = np.asarray(policy.plan.model.likelihood[0])
        expected = (counts + 1) / (counts + 1).sum(axis=0)
        np.testing.assert_allclose(likelihood[likelihood[:, 0] > 0], expected)
        np.testing.assert_allclose(policy.plan.prior, np.bincount(y, w) / w.sum())

    large = np.ceil(1e6 * w)
    with pytest.raises(ValueError, match="weighting"):
        fit(large)
    assert traced(large).status == Status.AMBIGUOUS_WEIGHTS
    assert fit(large, weighting="relative").order[0] == 0


@pytest.mark.slow
@pytest.mark.sweep
@over([*POLICIES, Row("ETANAClassifier", {"order": "adaptive"})])
def test_gaps_that_tell_are_evidence_in_a_batch_and_for_one_case(make):
    for seed in SEEDS:
        X, y = with_a_test_for_the_ill(seed)
        X[:, 4] *= seed > 0  # a ticked box has one value, or none
        model = make().fit(X[:N], y[:N])
        assert model.score(X[N:], y[N:]) > 0.88
        assert model.next_decision({}).feature == 4
        np.testing.assert_allclose(model.next_decision({}).proba[1], y[:N].mean())
        assert model.next_decision({4: np.nan}).proba[1] == pytest.approx(0.04 / 0.58, abs=0.04)
        assert model.next_decision({4: 0.0}).proba[1] > 0.7


@pytest.mark.exhaustive
@pytest.mark.parametrize("order", ["greedy", "variance", "error"])
def test_the_gaps_of_a_category_tell_but_a_new_level_does_not(order):
    X, y = with_a_test_for_the_ill(0)
    levels = pd.cut(X[:N, 4], [-9, -1, 0, 1, 9], labels=list("abcd"))
    frame = pd.DataFrame({"x": X[:N, 0], "test": levels})
    model = ETANAClassifier(order=order, max_features=1).fit(frame, y[:N])
    assert model.score(frame, y[:N]) > 0.88
    new = pd.DataFrame({"x": [0.0, 0.0], "test": ["z", None]})
    np.testing.assert_allclose(model.predict_proba(new)[:, 1], [y[:N].mean(), 0.07], atol=0.03)


@pytest.mark.sweep
@pytest.mark.parametrize("groups", [None, [0, 1, 2, 2, 2, 2]])
def test_a_panel_that_is_missing_as_a_whole_counts_once(groups):
    X, y = with_a_test_for_the_ill(0, columns=(2, 3, 4, 5))
    X[:, 2:] += y[:, None]
    model = ETANAClassifier(groups=groups, costs=1e-4, exclude=[0, 1]).fit(X[:N], y[:N])
    assert model.support_[2:].all()
    gap = np.isnan(X[:N, 2])
    assert model.predict_proba(X[:N][gap])[:, 1] == pytest.approx(y[:N][gap].mean(), abs=0.005)


@pytest.mark.slow
@pytest.mark.sweep
@over(POLICIES)
def test_other_gaps_change_no_belief(make):
    for seed in SEEDS:
        rng, X, y = table(seed)
        X[rng.random(len(X)) < 0.3, 0] = np.nan
        proba = make().fit(X[:N], y[:N]).predict_proba(np.full((1, 6), np.nan))
        np.testing.assert_allclose(proba[0, 1], y[:N].mean())


@pytest.mark.exhaustive
@over(NAIVE_BAYES)
def test_a_class_in_a_tail_is_found_on_any_spread(make):
    for seed, spread in enumerate([np.positive, lambda x: np.exp(-2 * x), lambda x: x.clip(1.5)]):
        _, X, _ = table(seed)
        y = 1 * (X[:, 0] > 2.05) + 2 * (X[:, 1] < -2)
        X, y = X[y < 3], y[y < 3]
        X[:, 0] = spread(X[:, 0])
        label = make(costs=0.001).fit(X[:N], y[:N]).predict(X[N:])
        assert all(np.mean(label[y[N:] == i] == i) > 0.8 for i in range(3))


@pytest.mark.exhaustive
def test_sparse_rows_get_the_same_edges_and_columns_without_a_sharp_change_keep_quantiles():
    _, X, _ = table(0)
    X, y = X[:N].clip(0), X[:N, 0] > 2
    dense, sparse, plain = (
        ETANAClassifier(model="naive_bayes", order=range(6), costs=1e-4, binning=binning)
        .fit(own, y)
        .policy_.plan.model.edges[:6]
        for own, binning in [(X, "auto"), (scipy.sparse.csr_array(X), "auto"), (X, "quantile")]
    )
    np.testing.assert_array_equal(dense, sparse)
    np.testing.assert_array_equal(dense[1:], plain[1:])
    assert (X[~y, 0].max() + X[y, 0].min()) / 2 in dense[0]


@pytest.mark.exhaustive
@over(NAIVE_BAYES)
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_noise_columns_cost_little(make, class_weight):
    losses = []
    for seed in SEEDS:
        rng, X, y = table(seed, p=120)
        y = y * (rng.random(len(y)) < 0.3) if class_weight else y
        weights = 1 / np.bincount(y)[y]
        for exclude in (None, list(range(3, 120))):
            model = make(class_weight=class_weight, exclude=exclude).fit(X[:N], y[:N])
            found = model.decide(X)
            losses.append(np.average(((found.label != y) + found.cost)[N:], weights=weights[N:]))
            assert model.support_[0] and model.support_[3:].sum() <= 4
    assert np.mean(losses[::2]) < np.mean(losses[1::2]) + 0.02


def test_the_p_values_of_screening_are_near_scipys():
    counts = np.array([[30.0, 18], [22, 25], [14, 31], [25, 26]])
    p_of = jax.jit(lambda *given: jax.numpy.exp(log_p_value(*given)))
    assert p_of(counts, False) == pytest.approx(scipy.stats.chi2_contingency(counts)[1], rel=0.05)
    counts = np.array([[30.0, 18], [26, 22], [22, 26], [18, 30]])
    ranks = [np.repeat(np.arange(4), own.astype(int)) for own in counts.T]
    assert p_of(counts, True) == pytest.approx(2 * scipy.stats.f_oneway(*ranks)[1], rel=0.05)


@pytest.mark.exhaustive
@over(POLICIES)
@pytest.mark.parametrize("target", [1.5, 4])
def test_a_bound_on_the_mean_number_of_features_holds_on_new_rows(make, target):
    reads = []
    for seed in SEEDS:
        rng, X, _ = table(seed, p=30)
        y = X[:, :20].sum(axis=1) + rng.normal(size=len(X)) > 0
        model = make(mean_features=target).fit(X[:200], y[:200])
        reads.append(model.decide(X[-N:]).n_features.mean())
    assert min(reads) >= 1 and 0.6 * target < np.mean(reads) < 1.05 * target


@pytest.mark.exhaustive
@over(NAIVE_BAYES)
def test_no_unit_of_cost_changes_the_point_that_cross_validation_picks(make):
    _, X, y = table(0)
    X, y, errors = X[:N], y[:N], 1 - np.eye(2)
    bounded = [PathCV(make(costs=c, mean_features=2.5), cv=3).fit(X, y) for c in (1e-3, 10)]
    priced = [
        PathCV(make(costs=c / 100, misclassification=c * errors), cv=3).fit(X, y) for c in (1, 512)
    ]
    for first, second in (bounded, priced):
        assert first.best_params_ == second.best_params_ != {"max_features": 1}
