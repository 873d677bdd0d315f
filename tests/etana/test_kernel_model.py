"""ETANA's belief over training rows, against a plain loop and on tables with known answers."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.stats import norm

from jaxsel import ETANAClassifier, PathCV, StabilitySelection, etana
from tests import clinic

pytestmark = pytest.mark.xdist_group("kernel-model")
both_orders = pytest.mark.parametrize("order", ["greedy", "adaptive"])


def kernel(**options):
    return ETANAClassifier(model="kernel", **options)


def ring(seed=0, n=600, p=6):
    X = np.random.default_rng(seed).normal(size=(n, p))
    return X, (np.hypot(X[:, 1] - X[:, 4], X[:, 2]) > 1.4).astype(int)


def plain_kernel(column, bandwidth):
    """Return the kernel between the distinct values of a column, each of which has a bin."""
    shares = np.unique(column, return_counts=True)[1] / len(column)
    z = norm.ppf(np.cumsum(shares) - shares / 2)
    return np.exp(-np.square((z[:, None] - z) / bandwidth) / 2) + 0.001


def plain_step(weights, belief, likeness, y):
    weights = weights * likeness
    weights = weights / weights.max(axis=1, keepdims=True)
    mass = weights @ np.eye(belief.shape[1])[y]
    return weights, (mass + 0.3 * belief) / (mass.sum(axis=1, keepdims=True) + 0.3)


def test_order_gains_and_beliefs_equal_a_plain_search():
    X = np.random.default_rng(0).integers(12, size=(300, 6))
    y = np.digitize(X[:, 3] + 0.7 * abs(X[:, 0] - X[:, 5]), [6, 10])
    costs = np.array([1, 1, 1, 2, 1, 1.5]) / 1000
    model = kernel(costs=costs, max_features=3).fit(X, y)

    def log_loss(belief):
        return -np.log(belief[np.arange(300), y]).mean()

    prior, new = np.tile(np.bincount(y) / 300, (300, 1)), X[::-1, ::-1]
    state, on_new, order, gains, staged = (1 - np.eye(300), prior), (1, prior), [], [], [prior]
    for _ in range(3):
        trials = {
            (j, h): plain_step(*state, plain_kernel(X[:, j], h)[np.ix_(X[:, j], X[:, j])], y)
            for j in set(range(6)) - set(order)
            for h in (0.1, 0.25, 0.5, 1, 2)
        }
        idle = min(log_loss(state[1]), log_loss(plain_step(*state, 1, y)[1]))
        gain = {key: idle - log_loss(own[1]) for key, own in trials.items()}
        j, h = max(gain, key=lambda key: gain[key] / costs[key[0]])
        on_new = plain_step(*on_new, plain_kernel(X[:, j], h)[np.ix_(new[:, j], X[:, j])], y)
        state, order, gains = trials[j, h], [*order, j], [*gains, gain[j, h]]
        staged.append(on_new[1])
    assert model.order_.tolist() == order
    np.testing.assert_allclose(model.path_table()["score"][1:], gains, rtol=1e-8)
    decision = model.decide(new)
    assert len(set(decision.n_features)) > 1
    np.testing.assert_allclose(decision.proba, np.array(staged)[decision.n_features, range(300)])


@both_orders
def test_sees_what_naive_bayes_cannot(order):
    (X, y), (new, truth) = ring(), ring(1)
    model = kernel(order=order).fit(X, y)
    assert set(model.order_[:3]) == {1, 2, 4} and (model.model_, model.solver_) == (
        "kernel",
        "sweep",
    )
    assert model.score(new, truth) > 0.87 > 0.8 > ETANAClassifier().fit(X, y).score(new, truth)


@pytest.mark.parametrize("kind", ["numbers", "bits", "words"])
def test_finds_an_exclusive_or(kind):
    X = np.random.default_rng(0).normal(size=(900, 5))
    y = (X[:, 1] > 0) ^ (X[:, 3] > 0)
    X = {"numbers": X, "bits": 1.0 * (X > 0), "words": pd.DataFrame(np.where(X > 0, "y", "n"))}[
        kind
    ]
    model = ETANAClassifier(model="auto").fit(X[:600], y[:600])
    # A middle bin holds a tenth of the rows, and may lie across 0 in each of the two numbers.
    least = 0.85 if kind == "numbers" else 0.99
    assert model.model_ == "kernel" and model.score(X[600:], y[600:]) > least
    assert model.decide(X[600:]).n_features.mean() < 2.3


def test_a_wide_category_is_read_if_it_matters_and_not_otherwise():
    for seed in range(20):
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


@pytest.mark.parametrize("model", ["kernel", "auto"])
def test_copies_do_not_vouch_for_each_other(model):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 8)), rng.integers(2, size=200)
    X[:, 0] += 2 * y
    repeated = ETANAClassifier(model=model).fit(X.repeat(3, axis=0), y.repeat(3))
    weighted = ETANAClassifier(model=model).fit(X, y, np.full(200, 3))
    np.testing.assert_allclose(repeated.predict_proba(X), weighted.predict_proba(X))
    if model == "kernel":  # with its copies in, every row would be told from the noise
        assert repeated.path_table()["score"][2:].sum() < 0.05
    else:  # the least error that can be had is 0.16
        assert min(repeated.model_losses_.values()) > 0.12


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


def test_looks_past_a_dear_set_up():
    X = np.random.default_rng(0).normal(size=(900, 4))
    y = X @ [1, 1, 1, 0.8] > 0
    prices = {"setups": {"draw": [0, 1, 2]}, "setup_costs": {"draw": 0.02}}
    model = kernel(costs=[0.001, 0.001, 0.001, 0.011], **prices).fit(X, y)
    assert model.order_[0] != 3
    assert kernel(costs=[0.021, 0.021, 0.021, 0.011]).fit(X, y).order_[0] == 3


@both_orders
def test_a_group_is_paid_for_once_and_its_noise_is_ignored(order):
    (X, y), (new, truth) = ring(), ring(1)
    model = kernel(groups=[0, 0, 7, 8, 0, 9], always=[2], order=order).fit(X, y)
    decision = model.decide(new)
    assert model.order_[0] == 0 and model.support_[2]
    assert np.mean(decision.label == truth) > 0.85 and decision.n_features.mean() < 1.1
    new[:, 0] = 0
    np.testing.assert_array_equal(model.predict_proba(new), decision.proba)


def test_a_given_order_and_limits():
    X, y = ring()
    assert kernel(order=[4, 0, 1]).fit(X, y).order_.tolist() == [4, 0, 1]
    assert kernel(order="adaptive", max_features=2).fit(X, y).decide(X).n_features.max() == 2
    assert 1.3 < kernel(mean_features=1.8).fit(X, y).decide(ring(1)[0]).n_features.mean() < 2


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


def test_priors_and_penalties_shift_the_answers():
    X, y = ring()
    shifted = kernel(prior=[0.9, 0.1]).fit(X, y)
    np.testing.assert_allclose(shifted.predict_proba(X[:1], budget=0), [[0.9, 0.1]])
    wary = kernel(misclassification=[[0, 9], [1, 0]]).fit(X, y)
    plain = kernel().fit(X, y).predict(ring(1)[0]).mean()
    assert max(model.predict(ring(1)[0]).mean() for model in (shifted, wary)) < plain - 0.05


def test_a_large_table_is_sampled_without_losing_a_rare_class():
    X = np.random.default_rng(0).normal(size=(30_000, 3))
    model = kernel(costs=1e-4).fit(X, X[:, 2] > 2.9)
    assert len(model.policy_.plan.model.labels) == 8192 and model.order_[0] == 2
    assert model.predict([[0, 0, 2.8], [0, 0, 3.0]]).tolist() == [False, True]
    assert model.predict_proba(X[:1], budget=0)[0, 1] == pytest.approx(np.mean(X[:, 2] > 2.9))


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


def test_auto_says_what_it_chose_and_is_that_model():
    X, y = ring()
    model = ETANAClassifier(model="auto", bins=6).fit(X, y)
    assert model.model_losses_["kernel"] < model.model_losses_["naive_bayes"] - 0.05
    np.testing.assert_array_equal(model.predict_proba(X), kernel().fit(X, y).predict_proba(X))
    X, y = np.random.default_rng(0).normal(size=(60, 30)), np.arange(60) % 2
    X += y[:, None]
    assert model.fit(X, y).model_ == "naive_bayes"
    expected = ETANAClassifier(bins=6).fit(X, y).predict_proba(X)
    np.testing.assert_array_equal(model.predict_proba(X), expected)


@pytest.mark.parametrize("model", ["kernel", "auto"])
def test_cross_validation_equals_a_plain_loop(model):
    X, y = ring()
    train, test = np.arange(400), np.arange(400, 600)
    search = PathCV(ETANAClassifier(model=model), cv=[(train, test)]).fit(X, y)
    fitted = ETANAClassifier(model=model).fit(X[train], y[train])
    for point, loss in zip(search.points_, search.losses_[0], strict=True):
        decision = fitted.at_point(point).decide(X[test])
        assert loss == pytest.approx(np.mean((decision.label != y[test]) + decision.cost))


def test_cross_validation_of_auto_looks_past_the_end_of_naive_bayess_order():
    X = np.random.default_rng(0).normal(size=(600, 6))
    X[:, [1, 4]] = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (150, 1))
    y, folds = X[:, 1] != X[:, 4], [(np.arange(400), np.arange(400, 600))]
    search = PathCV(ETANAClassifier(model="auto", exclude=[0, 2, 3]), cv=folds).fit(X, y)
    assert search.best_params_ == {"max_features": 2} and search.score(X, y) == 1


def test_a_weak_feature_in_hand_does_not_use_up_an_adaptive_read():
    X, y = ring()
    X[:, 0] += 2.5 * y
    model = kernel(order="adaptive", mean_features=1).fit(X, y)
    assert set(model.decide(X, trace=True).read) == {(0,)} and 2 in model.order_
    assert model.next_decision({2: 1.0}).feature == 0
    assert model.next_decision({2: 1.0, 0: 3.0}).feature is None


@pytest.mark.parametrize("model", ["naive_bayes", "kernel"])
def test_the_warning_that_nothing_is_read_points_at_the_caller(model):
    with pytest.warns(UserWarning, match="lower the costs") as caught:
        ETANAClassifier(model=model, costs=5).fit(*ring())
    assert caught[0].filename == __file__


def test_a_limit_too_low_for_a_pair_is_named():
    X = np.zeros((600, 6))
    X[:, [1, 4]] = np.tile([[0, 0], [0, 1], [1, 0], [1, 1]], (150, 1))
    with pytest.warns(UserWarning, match="within mean_features; raise it"):
        kernel(mean_features=1).fit(X, X[:, 1] != X[:, 4])


def test_stability_selection():
    stable = StabilitySelection(kernel(), max_features=3, n_subsamples=4, random_state=0)
    assert stable.fit(*ring()).get_support(indices=True).tolist() == [1, 2, 4]
