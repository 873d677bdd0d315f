"""From data to a policy."""

import jax
import numpy as np
import pytest
from sklearn.metrics import log_loss
from sklearn.naive_bayes import CategoricalNB

from jaxsel import Status, etana
from jaxsel.etana import bins
from tests.reference import etana as oracle

PUBLISHED = {"binning": "rounded", "order": "variance", "prior": "uniform"}
GRID = {"solver": "grid", "resolution": 10}
POINTS = {"n_classes": 3, "solver": "points"}


def discrete(seed=0, n_rows=600):
    """Return three unequal classes, and six columns of four values that say less and less."""
    rng = np.random.default_rng(seed)
    y = rng.choice(3, n_rows, p=[0.5, 0.3, 0.2])
    is_signal = rng.random((n_rows, 6)) < np.array([[0.3, 0.6, 0.1, 0.5, 0.4, 0.2]])
    return np.where(is_signal, y[:, None], rng.integers(0, 4, (n_rows, 6))).astype(float), y


def predict(policy, X):
    return jax.device_get(etana.predict(policy, X, trace=True))


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("name", "n_classes", "accuracy", "n_features"),
    [("mll", 3, 1, 5.07), ("madelon", 2, 0.635, 3.32)],
)
def test_published_figures(shared_data, name, n_classes, accuracy, n_features):
    data = shared_data(name)
    policy = etana.fit(
        data["X"], data["y"], n_classes=n_classes, bins=n_classes, **PUBLISHED, **GRID
    )
    decision = predict(policy, data["X_test"])
    assert np.mean(decision.label == data["y_test"]) == pytest.approx(accuracy)
    assert decision.n_features.mean() == pytest.approx(n_features, abs=0.005)
    assert policy.n_steps == data["X"].shape[1]


@pytest.mark.slow
def test_the_order_by_errors_on_mll(shared_data):
    data, options = shared_data("mll"), PUBLISHED | GRID | {"order": "error", "max_features": 300}
    decision = predict(
        etana.fit(data["X"], data["y"], n_classes=3, bins=3, **options), data["X_test"]
    )
    assert np.sum(decision.label == data["y_test"]) == 13 and decision.n_features.sum() == 55


def test_quantile_bins():
    edges_of = jax.jit(bins.bin_edges, static_argnums=(2, 3))

    def sizes(values, weights=1.0):
        values, weights = np.asarray(values, float), np.full(16, weights, float)
        edges = np.unique(edges_of(values, weights, 4, "quantile"))
        seen = ~np.isnan(values)
        return np.bincount(np.searchsorted(edges, values[seen], "right"), weights[seen]).tolist()

    assert sizes(np.arange(16)[::-1] ** 3) == [4, 4, 4, 4]
    assert sizes([0] * 12 + [1, 2, 3, 4]) == [12, 4]  # a common value has a bin to itself
    assert sizes([0] * 13 + [1, 2, 3]) == [13, 1, 1, 1]  # and so has each of a few
    assert sizes([*range(12), *[np.nan] * 4]) == [3, 3, 3, 3]
    assert sizes(range(16), [6, 0, 3, 3, *[1] * 12]) == [6, 6, 6, 6]
    assert sizes([1] * 8 + [np.nextafter(1, 2)] * 8) == [8, 8]
    assert edges_of(np.arange(16) / 150, np.ones(16), 4, "uniform")[1] == pytest.approx(0.05)


@pytest.mark.exhaustive
def test_beliefs_are_naive_bayes_on_the_features_read_and_the_rest_is_ignored():
    (X, y), (new, _) = discrete(), discrete(1)
    policy = etana.fit(X, y, **POINTS)
    decision, order = predict(policy, new), np.asarray(policy.order)
    assert len(set(decision.n_features)) > 2
    np.testing.assert_allclose(decision.cost, 0.01 * decision.n_features)
    for count in set(decision.n_features):
        rows, columns = decision.n_features == count, order[:count]
        peer = CategoricalNB().fit(X[:, columns], y)
        np.testing.assert_allclose(decision.proba[rows], peer.predict_proba(new[rows][:, columns]))
        assert np.all(decision.read[rows, :count] == columns)
        new[np.ix_(rows, order[count:])] = np.inf
    np.testing.assert_array_equal(predict(policy, new).proba, decision.proba)


@pytest.mark.exhaustive
def test_missing_values_are_left_out_of_the_counts_and_paid_for():
    X, y = discrete()
    X[::3, 1] = np.nan
    policy = etana.fit(X, y, **POINTS)
    stage = policy.order.tolist().index(1)
    likelihood = np.asarray(policy.plan.model.likelihood[stage])
    np.testing.assert_allclose(likelihood[likelihood[:, 0] > 0], oracle.smoothed(X[:, 1], y, 4, 3))
    decision = predict(policy, np.full_like(X, np.nan))
    np.testing.assert_allclose(decision.proba[0], np.bincount(y) / 600)
    assert decision.n_features[0] > 1 and decision.cost[0] > 0.01


@pytest.mark.exhaustive
def test_the_greedy_order_is_forward_selection_by_log_loss_for_the_cost():
    X, y = discrete()
    X[:, 2] = X[:, 1]
    costs, rows = np.array([1, 3, 2, 1, 1, 0.5]) / 100, np.arange(600)
    evidence = np.empty((6, 600, 3))
    for j, row in np.ndindex(6, 600):  # each row is left out of its own likelihoods
        others = rows != row
        evidence[j, row] = oracle.smoothed(X[others, j], y[others], 4, 3)[int(X[row, j])]

    def loss(columns):
        joint = np.bincount(y)[None] * evidence[columns].prod(axis=0)
        return log_loss(y, joint / joint.sum(axis=1, keepdims=True))

    order, gains, left = [], [], {0, 2, 3, 4, 5}  # the dearer copy has nothing to add
    while left:
        gain = {j: loss(order) - loss([*order, j]) for j in left}
        best = max(gain, key=lambda j: gain[j] / costs[j])
        order, gains, left = [*order, best], [*gains, gain[best]], left - {best}
    policy = etana.fit(X, y, costs=costs, **POINTS)
    assert policy.order.tolist() == [*order, -1] and policy.status == Status.NO_GAIN
    np.testing.assert_allclose(policy.plan.scores[:5], gains)
    np.testing.assert_allclose(policy.cumulative_cost[1:6], np.cumsum(costs[order]))


@pytest.mark.slow
def test_a_constant_column_comes_last_and_is_no_evidence():
    X, y = discrete()
    X[:, 0] = 3
    policy = etana.fit(X, y, n_classes=3, order="variance", bins=4, binning="uniform", **GRID)
    variances = [oracle.smoothed(X[:, j], y, 4, 3).var(axis=1).sum() for j in range(1, 6)]
    assert policy.order.tolist() == [*(np.argsort(variances)[::-1] + 1), 0]
    assert np.ptp(policy.plan.model.likelihood[-1], axis=1).max() == 0


@pytest.mark.exhaustive
def test_losses_along_the_path_are_those_of_rows_cut_off_there():
    (X, y), (new, truth) = discrete(), discrete(1)
    policy, weights = etana.fit(X, y, **POINTS), np.arange(600.0)
    losses, reads = policy.mean_losses(new, truth, weights), predict(policy, new).n_features
    order = np.asarray(policy.order)
    for cap in range(7):
        unread = np.argsort(order)[None] >= np.minimum(reads, cap)[:, None]
        label = predict(policy, np.where(unread, np.nan, new)).label
        total = (label != truth) + 0.01 * np.minimum(reads, cap)
        assert losses[cap] == pytest.approx(np.average(total, weights=weights))
    assert np.flatnonzero(policy.first_selected(2)).tolist() == sorted(order[:2])


@pytest.mark.exhaustive
def test_a_target_for_the_mean_number_of_features():
    X, y = discrete()
    for target in (1.7, 2.5, 3.0):
        policy = etana.fit(X, y, mean_features=target, **POINTS)
        decision = predict(policy, X)
        cheaper = etana.fit(X, y, costs=0.0099 * policy.plan.cost_scale, **POINTS)
        assert decision.n_features.mean() <= target < predict(cheaper, X).n_features.mean()
        np.testing.assert_allclose(decision.cost, 0.01 * decision.n_features)


@pytest.mark.exhaustive
def test_many_rows_are_sampled_without_losing_the_order(monkeypatch):
    monkeypatch.setattr("jaxsel.etana.problem._SAMPLE_ELEMENTS", 1)
    X, y = discrete(n_rows=30_000)
    by_class = np.argsort(y)
    assert etana.fit(X[by_class], y[by_class], **POINTS).order.tolist() == [1, 3, 4, 0, 5, 2]


@pytest.mark.exhaustive
@pytest.mark.parametrize("n_classes", [2, 3])
def test_thresholds_cost_little_more_than_the_recursion_for_any_key(n_classes):
    (X, y), (new, truth) = discrete(), discrete(1)
    y, truth = np.minimum(y, n_classes - 1), np.minimum(truth, n_classes - 1)

    def cost(policy):
        decision = predict(policy, new)
        return np.mean((decision.label != truth) + decision.cost)

    # An absent third class shares the compiled programs, and must be harmless.
    costs = [
        cost(etana.fit_thresholds(X, y, key=jax.random.key(seed), n_classes=3))
        for seed in (*range(10), 0)
    ]
    assert max(costs) <= 1.15 * cost(etana.fit(X, y, **POINTS)) and costs[0] == costs[-1]


@pytest.mark.slow
def test_the_published_training_learns_to_stop_on_mll(shared_data):
    data, options = shared_data("mll"), {"training": "published", "n_iterations": 2000, "tol": 1e-5}
    policy = etana.fit_thresholds(
        data["X"], data["y"], key=jax.random.key(0), n_classes=3, bins=3, **PUBLISHED, **options
    )
    decision = predict(policy, data["X_test"])
    assert policy.rule.theta.shape == (3, 5848, 3)
    # Thresholds that never fire read 5848 features, and get 12 of the 15 rows right.
    assert np.sum(decision.label == data["y_test"]) >= 13 and decision.n_features.mean() < 500


@pytest.mark.exhaustive
def test_traced_bad_input_is_reported():
    X, y = discrete()
    policy = etana.fit(X, jax.numpy.asarray(y + 1), **POINTS)
    assert policy.status == Status.INVALID_INPUT and np.isnan(predict(policy, X).proba).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"misclassification": np.ones((2, 3))}, r"misclassification has shape \(2, 3\)"),
        ({"misclassification": np.eye(3) - 1}, r"misclassification\[0, 1\] is -1"),
        ({"misclassification": np.zeros((3, 3))}, "all zeros"),
        ({"costs": [1, 1, 0, 1, 1, 1]}, r"costs\[2\]"),
        ({"prior": [0.5, 0.5]}, "prior has shape"),
        ({"prior": [1, 1, -1]}, "prior is"),
        ({"n_classes": 2}, "classes run from 0 to 1"),
        ({"bins": 1}, "bins must be"),
        ({"binning": "log"}, "binning must be"),
        ({"order": [0, 0]}, "0 more than once"),
        ({"order": [6]}, "order holds 6"),
        ({"order": "adaptive", "solver": "grid"}, "rule of its own"),
        ({"mean_features": 0}, "mean_features must be"),
        ({"levels": [1, 2]}, "levels must hold 6"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        etana.fit(*discrete(), **{"n_classes": 3} | options)


def test_a_grid_too_large_is_refused_before_any_work():
    with jax.no_tracing(True), pytest.raises(MemoryError, match="solver='points'"):
        etana.fit(*discrete(), n_classes=40, solver="grid")
