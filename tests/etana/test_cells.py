"""ETANA's belief over cells, on tables with known answers."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from jaxsel import ETANAClassifier, PathCV, StabilitySelection, etana
from tests import clinic

pytestmark = pytest.mark.xdist_group("cells")
both_orders = pytest.mark.parametrize("order", ["greedy", "adaptive"])


def kernel(**options):
    return ETANAClassifier(model="kernel", **options)


def ring(seed=0, n=600, p=6):
    X = np.random.default_rng(seed).normal(size=(n, p))
    return X, (np.hypot(X[:, 1] - X[:, 4], X[:, 2]) > 1.4).astype(int)


@pytest.mark.exhaustive
@both_orders
def test_sees_what_naive_bayes_cannot(order):
    (X, y), (new, truth) = ring(), ring(1)
    model = kernel(order=order).fit(X, y)
    assert set(model.order_[:3]) == {1, 2, 4} and (model.model_, model.solver_) == (
        "kernel",
        "sweep",
    )
    assert (
        model.score(new, truth)
        > 0.87
        > 0.8
        > ETANAClassifier(model="naive_bayes").fit(X, y).score(new, truth)
    )


@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["numbers", "bits", "words"])
def test_finds_an_exclusive_or(kind):
    X = np.random.default_rng(0).normal(size=(900, 5))
    y = (X[:, 1] > 0) ^ (X[:, 3] > 0)
    X = {"numbers": X, "bits": 1.0 * (X > 0), "words": pd.DataFrame(np.where(X > 0, "y", "n"))}[
        kind
    ]
    model = ETANAClassifier().fit(X[:600], y[:600])
    # A middle bin holds a tenth of the rows, and may lie across 0 in each of the two numbers.
    least = 0.85 if kind == "numbers" else 0.99
    assert model.model_ == "kernel" and model.score(X[600:], y[600:]) > least
    assert model.decide(X[600:]).n_features.mean() < 2.3


@pytest.mark.exhaustive
def test_a_wide_category_is_read_if_it_matters_and_not_otherwise():
    for seed in range(8):
        rng = np.random.default_rng(seed)
        X, shop = pd.DataFrame(rng.normal(size=(240, 2)), columns=["a", "b"]), np.arange(240) % 60
        signal = 2 * X["a"] - 1.5 * X["b"] + rng.normal(size=240)
        X["shop"] = pd.Categorical(shop)
        assert not kernel().fit(X, signal > 0).support_[2]
        assert kernel().fit(X, signal + 12 * (shop % 2) > 6).support_[2]


def test_a_sharp_threshold_gets_an_edge():
    X = np.random.default_rng(0).normal(size=(1000, 3))
    model = kernel().fit(X, X[:, 1] > 0.37)
    assert model.predict([[0, 0.35, 0], [0, 0.39, 0]]).tolist() == [False, True]


def test_copies_do_not_vouch_for_each_other():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 8)), rng.integers(2, size=200)
    X[:, 0] += 2 * y
    repeated = ETANAClassifier().fit(X.repeat(3, axis=0), y.repeat(3))
    weighted = ETANAClassifier().fit(X, y, np.full(200, 3))
    np.testing.assert_allclose(repeated.predict_proba(X), weighted.predict_proba(X))
    # With its copies in, every row would be told from the noise. The least error there is, is 0.16.
    assert repeated.path_table()["score"][2:].sum() < 0.05
    assert min(repeated.model_losses_.values()) > 0.12


@pytest.mark.exhaustive
@both_orders
def test_every_way_of_predicting_agrees_and_charges_the_true_bill(order):
    X, y = clinic.X.assign(bmi=pd.cut(clinic.X["bmi"], 3, labels=list("abc"))), clinic.LABELS
    X["T3"] = X["T3"].where(np.arange(300) % 7 > 0)
    errors = [[0, 400], [300, 0]]
    model = kernel(order=order, misclassification=errors, **clinic.PRICES).fit(X, y)
    decision = model.decide(X, trace=True)
    assert len(set(decision.read)) > 1
    np.testing.assert_allclose(decision.cost, [clinic.bill(own) for own in decision.read])
    fetched = model.predict_on_demand(lambda column, rows: X.iloc[rows, column], len(X))
    np.testing.assert_array_equal(fetched, decision.label)
    np.testing.assert_allclose(model.predict_proba(X, budget=1000), decision.proba)
    assert model.decide(X, budget=28).cost.max() <= 28 < decision.cost.max()
    assert model.at_point(1).decide(X).n_features.max() == 1
    for row in range(15):
        known = {}
        while (step := model.next_decision(known)).feature is not None:
            known[step.feature] = X.loc[row, step.feature]
        assert tuple(known) == decision.read[row] and step.spent == decision.cost[row]
        np.testing.assert_allclose(step.proba, decision.proba[row])


@pytest.mark.exhaustive
def test_looks_past_a_dear_set_up():
    X = np.random.default_rng(0).normal(size=(900, 4))
    y = X @ [1, 1, 1, 0.8] > 0
    prices = {"setups": {"draw": [0, 1, 2]}, "setup_costs": {"draw": 0.02}}
    model = kernel(costs=[0.001, 0.001, 0.001, 0.011], **prices).fit(X, y)
    assert model.order_[0] != 3
    assert kernel(costs=[0.021, 0.021, 0.021, 0.011]).fit(X, y).order_[0] == 3


@pytest.mark.exhaustive
@both_orders
def test_a_group_is_paid_for_once_and_its_noise_is_ignored(order):
    (X, y), (new, truth) = ring(), ring(1)
    model = kernel(groups=[0, 0, 7, 8, 0, 9], always=[2], order=order).fit(X, y)
    decision = model.decide(new)
    assert model.order_[0] == 0 and model.support_[2]
    assert np.mean(decision.label == truth) > 0.85 and decision.n_features.mean() < 1.1
    new[:, 0] = 0
    np.testing.assert_array_equal(model.predict_proba(new), decision.proba)


@pytest.mark.exhaustive
def test_a_given_order_and_limits():
    X, y = ring()
    assert kernel(order=[4, 0, 1]).fit(X, y).order_.tolist() == [4, 0, 1]
    assert kernel(order="adaptive", max_features=2).fit(X, y).decide(X).n_features.max() == 2
    assert 1.3 < kernel(mean_features=1.8).fit(X, y).decide(ring(1)[0]).n_features.mean() < 2


@pytest.mark.exhaustive
def test_each_instance_reads_the_column_that_its_first_points_to():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.integers(3, size=1600), rng.normal(size=(1600, 3))])
    y = 2 * X[:, 0] + (X[np.arange(1600), 1 + X[:, 0].astype(int)] > 0)
    own, fixed = (
        kernel(order=order).fit(X[:1000], y[:1000]).decide(X[1000:], trace=True)
        for order in ("adaptive", "greedy")
    )
    assert [read[:2] for read in own.read] == [(0, 1 + k) for k in X[1000:, 0]]
    assert own.n_features.mean() < 2.3 < 2.8 < fixed.n_features.mean()


@pytest.mark.exhaustive
def test_priors_and_penalties_shift_the_answers():
    X, y = ring()
    shifted = kernel(prior=[0.9, 0.1]).fit(X, y)
    np.testing.assert_allclose(shifted.predict_proba(X[:1], budget=0), [[0.9, 0.1]])
    wary = kernel(misclassification=[[0, 9], [1, 0]]).fit(X, y)
    plain = kernel().fit(X, y).predict(ring(1)[0]).mean()
    assert max(model.predict(ring(1)[0]).mean() for model in (shifted, wary)) < plain - 0.05


@pytest.mark.exhaustive
def test_a_large_table_is_sampled_without_losing_a_rare_class():
    X = np.random.default_rng(0).normal(size=(40_000, 3))
    model = kernel(costs=1e-4).fit(X, X[:, 2] > 2.9)
    assert model.order_[0] == 2
    assert model.predict([[0, 0, 2.8], [0, 0, 3.0]]).tolist() == [False, True]
    assert model.predict_proba(X[:1], budget=0)[0, 1] == pytest.approx(np.mean(X[:, 2] > 2.9))


@pytest.mark.exhaustive
def test_sparse_rows_chunks_and_the_kernel_give_the_estimators_answer():
    X, y = ring()
    X[abs(X) < 0.3] = 0
    expected = kernel().fit(X, y).predict_proba(X)
    sparse = scipy.sparse.csr_array(X)
    np.testing.assert_allclose(kernel().fit(sparse, y).predict_proba(sparse), expected)
    chunked = kernel().fit_chunks([(X[:300], y[:300]), (X[300:], y[300:])])
    np.testing.assert_allclose(chunked.predict_proba(X), expected)
    policy = etana.fit(X, y, n_classes=2, model="kernel")
    np.testing.assert_allclose(etana.predict(policy, X).proba, expected)


@pytest.mark.parametrize(
    "option",
    [{"bins": 4}, {"binning": "uniform"}, {"solver": "grid"}, {"resolution": 10}, {"n_beliefs": 9}],
)
def test_options_of_naive_bayes_are_refused_by_name(option):
    with pytest.raises(ValueError, match=f"^{next(iter(option))} applies only to model='naive"):
        kernel(**option).fit(*ring())


def test_other_mistakes_are_named():
    with pytest.raises(ValueError, match="order='variance' applies only"):
        kernel(order="variance").fit(*ring())
    with pytest.raises(ValueError, match=r"model must be one of .*'kernal'"):
        ETANAClassifier(model="kernal").fit(*ring())


@pytest.mark.sweep
@pytest.mark.parametrize(
    "option",
    [
        *({"bins": 8}, {"binning": "quantile"}, {"order": "variance"}, {"order": "error"}),
        *({"solver": "points"}, {"resolution": 10}, {"n_beliefs": 32}),
    ],
)
def test_options_of_the_papers_model_imply_it(option):
    X, y = ring()
    implied, named = (
        ETANAClassifier(**option, **model).fit(X, y) for model in ({}, {"model": "naive_bayes"})
    )
    assert implied.model_ == "naive_bayes" and implied.solver_ in ("grid", "points")
    np.testing.assert_array_equal(implied.predict_proba(X), named.predict_proba(X))


@pytest.mark.exhaustive
def test_the_default_is_as_fine_as_the_data_call_for():
    X, y = ring()
    model = ETANAClassifier().fit(X, y)
    assert model.model_losses_["kernel"] < model.model_losses_["naive_bayes"] - 0.05
    np.testing.assert_array_equal(model.predict_proba(X), kernel().fit(X, y).predict_proba(X))
    X = np.random.default_rng(0).normal(size=(300, 8)) + 0.8 * y[:300, None]
    assert model.fit(X, y[:300]).model_ == "naive_bayes"
    assert model.policy_.plan.model.mass.shape == (2, 1)


def test_a_cap_limits_the_columns_too_unless_the_adaptive_order_is_asked_for():
    X, y = ring()
    assert ETANAClassifier(max_features=2).fit(X, y).support_.sum() == 2
    model = ETANAClassifier().fit(X, y).at_point(2)
    assert set().union(*model.decide(X, trace=True).read) == set(model.order_)
    assert model.support_.sum() == 2 and not hasattr(model, "model_losses_")
    assert ETANAClassifier(order="adaptive", max_features=2).fit(X, y).support_.sum() > 2


@pytest.mark.slow
def test_oversampling_a_class_is_as_good_as_weighting_it():
    errors = []
    for seed in range(3):
        X, y = np.random.default_rng(seed).normal(size=(2504, 8)), np.arange(2504) % 2
        y[:504] = np.arange(504) < 24
        X[:, :4] += 0.8 * y[:, None]
        repeated = ETANAClassifier().fit(X[:504], y[:504], 1 + 19 * y[:504])
        weighted = ETANAClassifier(class_weight="balanced").fit(X[:504], y[:504])
        errors.append([1 - model.score(X[504:], y[504:]) for model in (repeated, weighted)])
    assert np.ptp(np.mean(errors, axis=0)) < 0.03


def logistic_table(seed, n):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 1)) + rng.normal(size=(n, 30))  # which naive Bayes counts many times
    return X, X[:, :4].sum(axis=1) / 3 + X[:, 4] * X[:, 5] / 3 > rng.logistic(size=n)


@pytest.mark.exhaustive
@pytest.mark.parametrize("n_rows", [150, 1000])
def test_new_rows_bear_out_the_probabilities_and_the_reported_cost(n_rows):
    new, truth = logistic_table(99, 5000)
    gaps, told, met = [], [], []
    for seed in range(12):
        model = ETANAClassifier().fit(*logistic_table(seed, n_rows))
        decision = model.decide(new)
        sureness, is_right = decision.proba.max(axis=1), decision.label == truth
        parts = np.array_split(np.argsort(sureness), 4)
        gaps.append([np.mean(sureness[rows] - is_right[rows]) for rows in parts])
        told.append(model.model_losses_[model.model_])
        met.append(np.mean(~is_right + decision.cost))
    assert abs(np.mean(gaps, axis=0)).max() < 1 / np.sqrt(n_rows)
    assert np.mean(told) == pytest.approx(np.mean(met), abs=0.5 / np.sqrt(n_rows))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:the policy reads no feature")
def test_the_best_of_many_noise_columns_earn_no_trust():
    told, sureness = [], []
    for seed in range(5):
        X, y = np.random.default_rng(seed).normal(size=(260, 2000)), np.arange(60) % 2
        model = ETANAClassifier().fit(X[:60], y)
        told.append(model.model_losses_[model.model_])
        sureness.append(model.predict_proba(X[60:]).max(axis=1).mean())
    assert np.mean(told) > 0.42 and np.mean(sureness) < 0.62


def test_cross_validation_equals_a_plain_loop():
    X, y = ring()
    train, test = np.arange(400), np.arange(400, 600)
    search = PathCV(ETANAClassifier(), cv=[(train, test)]).fit(X, y)
    fitted = ETANAClassifier().fit(X[train], y[train])
    for point, loss in zip(search.points_, search.losses_[0], strict=True):
        decision = fitted.at_point(point).decide(X[test])
        assert loss == pytest.approx(np.mean((decision.label != y[test]) + decision.cost))


def test_cross_validation_of_auto_looks_past_the_end_of_naive_bayess_order():
    X = np.random.default_rng(0).normal(size=(600, 6))
    X[:, [1, 4]] = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (150, 1))
    y, folds = X[:, 1] != X[:, 4], [(np.arange(400), np.arange(400, 600))]
    search = PathCV(ETANAClassifier(model="auto", exclude=[0, 2, 3]), cv=folds).fit(X, y)
    assert search.best_params_ == {"max_features": 2} and search.score(X, y) == 1


@pytest.mark.slow
def test_a_weak_feature_in_hand_does_not_use_up_an_adaptive_read():
    X, y = ring()
    X[:, 0] += 2.5 * y
    model = kernel(order="adaptive", mean_features=1).fit(X, y)
    assert set(model.decide(X, trace=True).read) == {(0,)} and 2 in model.order_
    assert model.next_decision({2: 1.0}).feature == 0
    assert model.next_decision({2: 1.0, 0: 3.0}).feature is None


@pytest.mark.slow
@pytest.mark.parametrize("model", ["naive_bayes", "kernel"])
def test_the_warning_that_nothing_is_read_points_at_the_caller(model):
    with pytest.warns(UserWarning, match="lower the costs") as caught:
        ETANAClassifier(model=model, costs=5).fit(*ring())
    assert caught[0].filename == __file__


@pytest.mark.slow
def test_a_limit_too_low_for_a_pair_is_named():
    X = np.zeros((600, 6))
    X[:, [1, 4]] = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (150, 1))
    with pytest.warns(UserWarning, match="within mean_features; raise it"):
        kernel(mean_features=1).fit(X, X[:, 1] != X[:, 4])


@pytest.mark.exhaustive
def test_stability_selection():
    stable = StabilitySelection(kernel(), max_features=3, n_subsamples=4, random_state=0)
    assert stable.fit(*ring()).get_support(indices=True).tolist() == [1, 2, 4]
