"""ETANA at true bills, against bills added by hand and a recursion over every outcome."""

import functools
import io
import pathlib

import jax
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import StratifiedKFold

import jaxsel
from jaxsel import ETANAClassifier, FETANAClassifier, PathCV, etana
from tests.clinic import LABELS, PRICES, X, bill

PRICED = {**PRICES, "misclassification": [[0, 400], [400, 0]]}
OPTIONS = {**PRICED, "model": "naive_bayes"}
GIVEN = ["age", "T3", "scan", "TSH", "bmi"]
KINDS = ["greedy", "adaptive", "error", "given", "thresholds", "cells"]


@functools.cache
def fitted(kind):
    if kind == "thresholds":
        return FETANAClassifier(**PRICED, random_state=0).fit(X, LABELS)
    if kind == "cells":
        return ETANAClassifier(**PRICED).fit(X, LABELS)
    return ETANAClassifier(**OPTIONS, order=GIVEN if kind == "given" else kind).fit(X, LABELS)


def serve(model, row, in_hand=(), budget=None):
    known, free = {}, {name: row[name] for name in in_hand}
    while (step := model.next_decision(known, budget=budget, in_hand=free)).feature is not None:
        assert step.feature not in free | known
        known[step.feature] = row[step.feature]
    return step, (*free, *known)


def naive_bayes(model, row, names):
    plan = model.policy_.plan
    belief = plan.prior
    for stage, name in enumerate(X.columns[plan.columns[plan.columns >= 0]]):
        if name in names:
            belief = (
                belief * plan.model.likelihood[stage, np.sum(plan.model.edges[stage] <= row[name])]
            )
    return belief / belief.sum()


@pytest.mark.exhaustive
@pytest.mark.parametrize("budget", [None, 30])
@pytest.mark.parametrize("kind", KINDS)
def test_every_way_of_predicting_charges_the_true_bill(kind, budget):
    model, rows = fitted(kind), X.mask(np.random.default_rng(0).random(X.shape) < 0.1)
    names = model.path_table()["feature"][1:]
    assert model.cumulative_cost_.tolist() == [bill(names[:k]) for k in range(len(names) + 1)]
    decision = model.decide(rows, budget=budget, trace=True)
    assert decision.cost.tolist() == [bill(read) for read in decision.read]
    assert 20 < decision.cost.max() <= (budget or np.inf)
    asked = model.predict_on_demand(lambda j, i: rows.iloc[i, j], len(rows), budget=budget)
    np.testing.assert_array_equal(asked, decision.label)
    stream = io.BytesIO()
    jaxsel.save(model, stream)
    stored = jaxsel.load(io.BytesIO(stream.getvalue()))
    for i in range(12):
        step, read = serve(stored, rows.iloc[i], budget=budget)
        assert (read, step.spent) == (decision.read[i], decision.cost[i])
        assert step.prediction == decision.label[i]
        np.testing.assert_allclose(step.proba, decision.proba[i], atol=1e-6)


def test_the_rule_is_the_best_at_what_each_step_adds():
    model = ETANAClassifier(**OPTIONS, order=GIVEN[:3], prior="uniform").fit(X, LABELS)
    plan = model.policy_.plan

    def costs(step, belief):
        risk = 400 * belief.min()
        if step == 3:
            return risk, np.inf
        joints = [joint for joint in belief * plan.model.likelihood[step] if joint.sum()]
        later = sum(joint.sum() * min(costs(step + 1, joint / joint.sum())) for joint in joints)
        return risk, bill(GIVEN[: step + 1]) - bill(GIVEN[:step]) + later

    beliefs = np.linspace([0.02, 0.98], [0.98, 0.02], 25)
    for step in range(3):
        stop, go_on = np.transpose([costs(step, belief) for belief in beliefs])
        clear = abs(stop - go_on) > 0.5
        stops = np.asarray(model.policy_.stops(step, beliefs))
        np.testing.assert_array_equal(stops[clear], (stop < go_on)[clear])
        assert stops.any() and not stops.all()


@pytest.mark.exhaustive
@pytest.mark.parametrize("order", ["greedy", "adaptive", "variance", "error"])
def test_bundles_look_past_a_dear_set_up(order):
    # Six like tests: one costs 7 alone, and four on one draw cost 10.4 each alone but 11.6 in all.
    rng = np.random.default_rng(0)
    y = np.arange(300) % 2
    values = np.broadcast_to(rng.normal(size=(150, 2, 1)), (150, 2, 6))
    table = X * 0 + rng.permuted(values, axis=0).reshape(X.shape) + 0.9 * y[:, None]
    options = {
        "costs": [7, 50, 0.4, 0.4, 0.4, 0.4],
        "setups": {"draw": [2, 3, 4, 5]},
        "setup_costs": {"draw": 10},
        "misclassification": OPTIONS["misclassification"],
        "order": order,
    }
    read = ETANAClassifier(**options).fit(table, y).decide(table, trace=True).read
    assert {own[0] for own in read} <= set(X.columns[2:])
    listed = options | {"costs": [7, 50, *[10.4] * 4], "setups": None, "setup_costs": None}
    assert ETANAClassifier(**listed).fit(table, y).order_[0] == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["given", "adaptive"])
def test_values_in_hand_are_free_evidence(kind):
    model, spent = fitted(kind), []
    for _, row in X[:15].iterrows():
        step, read = serve(model, row, in_hand=["bmi", "TT4"] if kind == "given" else ["bmi", "T3"])
        np.testing.assert_allclose(step.proba, naive_bayes(model, row, read), atol=1e-6)
        assert step.spent == bill(read[2:], in_hand=read[:2])
        spent.append(step.spent)
    assert max(spent) > 1


def test_a_set_up_in_hand_makes_a_test_worth_its_price():
    options = OPTIONS | {
        "misclassification": [[0, 40], [40, 0]],
        "order": ["TSH"],
        "prior": "uniform",
    }
    with pytest.warns(UserWarning, match="reads no feature"):
        model = ETANAClassifier(**options).fit(X, LABELS)
    assert model.next_decision({}).feature is None
    step, read = serve(model, X.iloc[0], in_hand=["TT4", "scan"])
    assert (read[2:], step.spent) == (("TSH",), 3)


@pytest.mark.exhaustive
def test_groups_and_free_columns_are_served_as_they_are_decided():
    groups = {"desk": ["age", "bmi"], "panel": ["TSH", "T3"], "TT4": ["TT4"], "scan": ["scan"]}
    model = ETANAClassifier(
        groups=groups,
        always=["TT4"],
        setups={"draw": ["panel", "TT4"], "visit": ["panel", "scan"]},
        setup_costs={"draw": 5, "visit": 0.02},
    ).fit(X, LABELS)
    assert model.cumulative_cost_[-1] == pytest.approx(0.05)
    decision = model.decide(X, trace=True)
    for i in range(8):
        known = {}
        while (step := model.next_decision(known)).feature is not None:
            known[step.feature] = X.iloc[i][groups[step.feature]]
        assert tuple(known) == ("TT4", *decision.read[i])
        assert step.spent == pytest.approx(decision.cost[i])
        np.testing.assert_allclose(step.proba, decision.proba[i], atol=1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["given", "adaptive"])
def test_a_budget_takes_a_frame_of_the_columns_that_it_reaches(kind):
    model = fitted(kind)
    names = ["age", "T3"] if kind == "given" else ["age", "bmi", "T3", "TT4", "scan"]
    names = [name for name in names if name in model.path_table()["feature"]]
    np.testing.assert_array_equal(model.transform(X, budget=25), X[names])
    assert model.score(X[names], LABELS, budget=25) == np.mean(
        model.predict(X, budget=25) == LABELS
    )
    with pytest.raises(ValueError, match="lacks"):
        model.predict(X[["age"]], budget=25)
    budgets = np.resize([0, 25, 99], len(X))
    assert np.all(model.decide(X, budget=budgets).cost <= budgets)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["given", "adaptive"])
def test_a_point_cuts_every_row_short(kind):
    whole = fitted(kind).decide(X, trace=True).read
    short = fitted(kind).at_point(2)
    assert short.decide(X, trace=True).read.tolist() == [own[:2] for own in whole]
    assert short.mean_cost(X) == pytest.approx(np.mean([bill(own[:2]) for own in whole]))
    assert serve(short, X.iloc[0])[1] == whole[0][:2]


@pytest.mark.exhaustive
def test_a_search_scores_its_frontier():
    table = PathCV(ETANAClassifier(**OPTIONS), scoring="roc_auc", cv=2).fit(X, LABELS).path_table()
    assert np.all(np.diff(table["cost"]) >= 0) and table["cost"][-1] <= bill(X.columns)
    scores = []
    for train, test in StratifiedKFold(2).split(X, LABELS):
        model = ETANAClassifier(**OPTIONS).fit(X.iloc[train], LABELS[train]).at_point(2)
        scores.append(roc_auc_score(LABELS[test], model.predict_proba(X.iloc[test])[:, 1]))
    assert table["score"][1] == pytest.approx(np.mean(scores))


@pytest.mark.exhaustive
def test_class_weights_are_relative_row_weights():
    weighted = ETANAClassifier(**OPTIONS, class_weight={"sick": 3}).fit(X, LABELS)
    by_row = ETANAClassifier(**OPTIONS, weighting="relative")
    by_row.fit(X, LABELS, np.where(LABELS == "sick", 3, 1))
    np.testing.assert_array_equal(weighted.predict_proba(X), by_row.predict_proba(X))
    balanced = ETANAClassifier(**OPTIONS, class_weight="balanced").fit(X, LABELS)
    np.testing.assert_allclose(balanced.policy_.plan.prior, 0.5, rtol=1e-5)


@pytest.mark.exhaustive
def test_the_kernel_traces_its_prices():
    needs = np.array([[name in own for own in PRICES["setups"].values()] for name in X])

    @jax.jit
    def bills(setups, setup_costs):
        policy = etana.fit(
            X.to_numpy(), LABELS == "sick", n_classes=2, order=np.array([3, 2, 5]), solver="grid",
            costs=np.array([*PRICES["costs"].values()]), setups=setups, setup_costs=setup_costs,
        )  # fmt: skip
        return policy.cumulative_cost, policy.status

    assert bills(needs, np.array([20.0, 4]))[0].tolist() == [0, 22, 29, 41]
    assert bills(needs, np.array([-1.0, 4]))[1] == jaxsel.Status.INVALID_INPUT


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["ETANAClassifier", "ETANAClassifier-adaptive", "FETANAClassifier"]
)
def test_a_file_of_format_1_serves(name):
    model = jaxsel.load(pathlib.Path(__file__).parents[1] / f"storage/stored/v1/{name}.npz")
    names = list(model.feature_names_in_)
    rows = X.iloc[:8, : len(names)].set_axis(names, axis=1)
    decision = model.decide(rows, trace=True)
    for i in range(len(rows)):
        step, read = serve(model, rows.iloc[i])
        assert (read, step.prediction) == (decision.read[i], decision.label[i])
        assert step.spent == pytest.approx(decision.cost[i])


@pytest.mark.exhaustive
def test_a_search_refits_an_adaptive_order_under_the_cap_that_it_chose():
    model = ETANAClassifier(**OPTIONS, order="adaptive")
    search = PathCV(model, cv=2, scoring=lambda own, X, y: -own.mean_cost(X)).fit(X, LABELS)
    assert search.best_params_ == {"max_features": 1}
    assert search.best_estimator_.decide(X).n_features.max() == 1
