import numpy as np
import pandas as pd
import pytest
from sklearn.naive_bayes import CategoricalNB

from jaxsel import ETANAClassifier, FETANAClassifier

NAMES = list("abcdef")
GROUPS = {"ac": ["a", "c"], "b": ["b"], "def": ["f", "d", "e"]}


def table(seed=0, n_rows=1000):
    rng = np.random.default_rng(seed)
    y = rng.integers(0, 2, n_rows)
    is_signal = rng.random((n_rows, 6)) < np.array([[0.3, 0.6, 0.2, 0.5, 0.4, 0.2]])
    X = np.where(is_signal, y[:, None], rng.integers(0, 4, (n_rows, 6)))
    return pd.DataFrame(X.astype(float), columns=NAMES), np.array(["ham", "spam"])[y]


@pytest.mark.exhaustive
@pytest.mark.parametrize("order", ["greedy", "adaptive"])
def test_groups_are_paid_once_and_fetched_only_for_undecided_rows(order):
    (X, y), (new, _) = table(), table(1, 60)
    costs = {"ac": 0.02, "b": 0.01, "def": 0.03}
    model = ETANAClassifier(
        model="naive_bayes", groups=GROUPS, costs=costs, always=["e"], order=order
    ).fit(X, y)
    decision, asked = model.decide(new, trace=True), [[] for _ in range(60)]
    columns = GROUPS | {("always", "def"): ["e"]}
    assert len(set(decision.n_features)) > 1

    def fetch(label, rows):
        for row in rows:
            asked[row].append(label)
        return new.iloc[rows][columns[label]]

    assert model.predict_on_demand(fetch, 60).tolist() == decision.label.tolist()
    for row, read in enumerate(decision.read):
        assert asked[row] == [("always", "def"), *read] and decision.n_features[row] == len(read)
        assert decision.cost[row] == pytest.approx(sum(costs[label] for label in read))
        seen = sorted({"e", *(name for label in read for name in GROUPS[label])})
        peer = CategoricalNB().fit(X[seen], y).predict_proba(new.iloc[[row]][seen])
        np.testing.assert_allclose(decision.proba[row], peer[0])

    for row in range(5):
        known = {}
        while (step := model.next_decision(known)).feature is not None:
            known[step.feature] = new.iloc[row][columns[step.feature]].tolist()
        assert list(known) == asked[row] and step.prediction == decision.label[row]

    asked = [[] for _ in range(60)]
    model.predict_on_demand(fetch, 60, budget=0.035)
    assert 0 < max(sum(costs.get(label, 0) for label in own) for own in asked) <= 0.035


@pytest.mark.exhaustive
def test_a_long_order_is_read_in_blocks_and_only_read_values_are_checked():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 1000)
    X = rng.normal(0.35 * y[:, None], 1, (1000, 50))
    order = rng.permutation(50)
    model = ETANAClassifier(order=order, costs=0.001, max_features=40).fit(X, y)
    decision = model.decide(X)
    assert model.order_.tolist() == order[:40].tolist()
    assert decision.n_features.min() < 16 and 32 < decision.n_features.max() <= 40
    on_demand = model.predict_on_demand(lambda column, rows: X[rows, column], 1000)
    assert on_demand.tolist() == decision.label.tolist()
    X[np.argsort(order)[None] >= decision.n_features[:, None]] = np.inf
    np.testing.assert_array_equal(model.predict_proba(X), decision.proba)
    X[5, order[0]] = np.inf
    with pytest.raises(ValueError, match=f"infinity.*column {order[0]}"):
        model.predict(X)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    "make", [ETANAClassifier, lambda **k: FETANAClassifier(random_state=0, **k)]
)
def test_a_rare_class_that_is_dear_to_miss_is_found(make):
    X, _ = table()
    y = np.where(np.arange(1000) % 100 == 0, "ill", "well")
    X["d"] = 1.0 * (y == "ill")
    M = pd.DataFrame([[0, 1], [50, 0]], index=["well", "ill"], columns=["well", "ill"])
    model = make(misclassification=M).fit(X, y)
    assert model.order_[0] == 3 and model.predict(X).tolist() == y.tolist()


def test_auto_leaves_the_grid_for_a_prior_that_it_cannot_resolve():
    X, y = table()
    assert ETANAClassifier(model="naive_bayes").fit(X, y).solver_ == "grid"
    y = np.arange(1000) == 0  # a class with one row
    X["d"] = 1.0 * y
    weights = np.where(y, 5, 20)
    model = ETANAClassifier(
        model="naive_bayes", misclassification=[[0, 1], [2000, 0]], weighting="counts"
    ).fit(X, y, weights)
    assert model.solver_ == "points" and model.predict(X).tolist() == y.tolist()
    with pytest.warns(UserWarning, match="reads no feature|fewer than 5 rows"):
        assert np.isfinite(ETANAClassifier(model="naive_bayes").fit(X, y).predict_proba(X)).all()


def test_a_policy_that_reads_nothing_says_why_and_the_support_ends_where_reading_does():
    X, y = table()
    with pytest.warns(UserWarning, match="units of misclassification"):
        model = ETANAClassifier(model="naive_bayes", costs=5).fit(X, y)
    assert not model.support_.any() and not model.decide(X).n_features.any()
    assert model.next_decision({}).feature is None
    model = ETANAClassifier(model="naive_bayes", costs=[0.01, 0.01, 0.01, 0.01, 0.01, 0.6]).fit(
        X, y
    )
    assert model.path_table()["feature"][-1] == "f"
    assert model.get_feature_names_out().tolist() == NAMES[:5]
    assert model.selected_features_.tolist() == model.feature_order_[:-1].tolist()
    assert np.flatnonzero(model.path_table()["chosen"]).tolist() == [5]
    assert model.path_ is model.policy_


@pytest.mark.exhaustive
def test_values_outside_the_range_and_new_levels():
    model = ETANAClassifier(model="naive_bayes").fit([[0], [1]] * 6, [0, 1] * 6)
    np.testing.assert_allclose(model.predict_proba([[-5], [99]]), np.array([[7, 1], [1, 7]]) / 8)

    letters = pd.DataFrame({"letter": list("abcdefghijkl") * 4})
    y = np.arange(48) % 2
    model = ETANAClassifier(model="naive_bayes", prior={1: 0.6, 0: 0.4}).fit(letters, y)
    assert model.predict(letters).tolist() == y.tolist()  # twelve levels, though bins is 8
    decision = model.decide(pd.DataFrame({"letter": ["z", None]}))
    np.testing.assert_allclose(decision.proba, [[0.4, 0.6]] * 2)
    assert decision.n_features.tolist() == [1, 1]


@pytest.mark.slow
def test_chunks_are_all_counted():
    X, y = table(n_rows=5000)
    by_class = np.argsort(y, kind="stable")

    def chunks(rows):
        return [(X.iloc[part], y[part]) for part in np.array_split(rows, 7)]

    for stream in (iter(chunks(np.arange(5000))), chunks(by_class)):
        model = ETANAClassifier(model="naive_bayes").fit_chunks(
            stream, classes=["ham", "spam"], sample_size=1000
        )
        decision = model.decide(X)
        assert model.order_[0] == 1
        for count in set(decision.n_features):
            rows, read = decision.n_features == count, X.iloc[:, model.order_[:count]]
            peer = CategoricalNB().fit(read, y)
            np.testing.assert_allclose(decision.proba[rows], peer.predict_proba(read[rows]))

    with pytest.raises(ValueError, match="only one class"):
        model.fit_chunks(iter(chunks(by_class)), classes=["ham", "spam"], sample_size=1000)
    X.iloc[4999, 2] = np.inf
    with pytest.raises(ValueError, match=r"^chunk 6: .*column 'c'"):
        model.fit_chunks(iter(chunks(np.arange(5000))), sample_size=1000)


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "solver"), [("auto", "sweep"), ("naive_bayes", "points")])
def test_twenty_classes(kind, solver):
    rng = np.random.default_rng(0)
    y, centres = np.arange(2000) % 20, rng.normal(0, 2, (20, 12))
    X = rng.normal(centres[y])
    model = ETANAClassifier(model=kind).fit(X[:1000], y[:1000])
    decision = model.decide(X[1000:])
    assert model.solver_ == solver
    assert np.mean(decision.label == y[1000:]) > 0.9 and decision.n_features.mean() < 9


@pytest.mark.exhaustive
def test_sparse_text(shared_data):
    data = shared_data("dexter")
    model = ETANAClassifier().fit(data["X"], data["y"])
    decision = model.decide(data["X_test"])
    assert np.mean(decision.label == data["y_test"]) > 0.8 and decision.n_features.mean() < 15
    np.testing.assert_array_equal(model.predict_proba(data["X_test"].toarray()), decision.proba)


@pytest.mark.exhaustive
def test_cells_come_from_a_sample_and_the_classes_histograms_from_all_chunks():
    X, y = table(n_rows=5000)
    order = np.argsort((np.arange(5000) >= 600) * (1 + (y == "ham")), kind="stable")[:3000]
    chunks = ((X.iloc[part], y[part]) for part in np.array_split(order, 10))
    model = ETANAClassifier().fit_chunks(chunks, sample_size=600)
    share = np.mean(y[order] == "spam")
    assert model.next_decision({}).proba[1] == pytest.approx(share) and share > 0.7
    assert model.predict_proba(X.iloc[order])[:, 1].mean() == pytest.approx(share, abs=0.03)
