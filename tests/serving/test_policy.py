"""A policy on NumPy arrays answers as the compiled kernel does, however the rows come."""

import functools

import jax
import numpy as np
import pytest
import scipy.sparse

from jaxsel import ETANAClassifier, FETANAClassifier, etana
from jaxsel.serving import policy_reading

SET_UP = {"costs": 0.003, "setups": {"draw": [0, 2, 3]}, "setup_costs": {"draw": 0.01}}
MODELS = {
    "grid": ETANAClassifier(solver="grid", groups=list("aabcde"), always=[1]),
    "points": ETANAClassifier(solver="points", **SET_UP),
    "thresholds": FETANAClassifier(random_state=0),
    "adaptive": ETANAClassifier(model="naive_bayes", order="adaptive", **SET_UP),
    "kernel": ETANAClassifier(model="kernel", order="greedy", costs=0.003),
    "default": ETANAClassifier(**SET_UP),
}
every_model = pytest.mark.parametrize("name", MODELS)
pytestmark = pytest.mark.xdist_group("served-policies")


def table(seed, n):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=n)
    X = rng.normal(size=(n, 6)) + np.cos(np.outer(y + 1, np.arange(1, 7)))
    return np.where(rng.random(X.shape) < 0.05, np.nan, X), y


NEW = table(1, 1500)[0]


@functools.cache
def fitted(name):
    return MODELS[name].fit(*table(0, 500))


@pytest.mark.exhaustive
@every_model
def test_one_row_a_few_and_many_get_the_kernels_answers(name, monkeypatch):
    monkeypatch.setattr(policy_reading, "_ROWS_AT_A_TIME", 1100)
    model = fitted(name)
    expected = jax.device_get(etana.predict(model.path_, NEW))
    assert len(set(expected.n_features)) > 2
    for rows in (NEW[:1], NEW[:10], NEW[:300], NEW, scipy.sparse.csr_array(NEW)):
        found, count = model.decide(rows), rows.shape[0]
        np.testing.assert_array_equal(found.n_features, expected.n_features[:count])
        np.testing.assert_array_equal(found.label, expected.label[:count])
        np.testing.assert_allclose(found.cost, expected.cost[:count], rtol=1e-12)
        np.testing.assert_allclose(found.proba, expected.proba[:count], atol=1e-12)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("name", [name for name in MODELS if name != "grid"])
def test_rows_that_share_a_state_keep_their_own_budgets(name):
    model, asked = fitted(name), [[] for _ in NEW]
    budgets = np.random.default_rng(0).choice(model.cumulative_cost_, len(NEW))

    def fetch(column, rows):
        for row in rows:
            asked[row].append(column)
        return NEW[rows, column]

    decision = model.decide(NEW, budget=budgets, trace=True)
    labels = model.predict_on_demand(fetch, len(NEW), budget=budgets)
    assert (
        [*map(tuple, asked)]
        == decision.read.tolist()
        != model.decide(NEW, trace=True).read.tolist()
    )
    np.testing.assert_array_equal(labels, decision.label)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("name", ["points", "adaptive", "kernel"])
def test_infinity_is_refused_only_where_a_row_reads_it(name):
    model, rows = fitted(name), NEW[:50].copy()
    decision = model.decide(rows, trace=True)
    for row, read in zip(rows, decision.read, strict=True):
        row[np.setdiff1d(range(6), read)] = np.inf
    np.testing.assert_array_equal(model.predict_proba(rows), decision.proba)
    rows[7, column := decision.read[7][-1]] = -np.inf
    with pytest.raises(ValueError, match=f"infinity.*column {column}"):
        model.predict(rows)


@pytest.mark.exhaustive
def test_renamed_classes_and_a_new_fit_are_noticed():
    model = ETANAClassifier(solver="points", **SET_UP).fit(*table(0, 500))
    before = model.predict_on_demand(lambda column, rows: NEW[rows, column], 50)
    model.classes_ = [10, 11, 12]
    after = model.predict_on_demand(lambda column, rows: NEW[rows, column], 50)
    np.testing.assert_array_equal(after, before + 10)
    X, y = table(0, 500)
    assert np.mean(model.fit(X, (y + 1) % 3).predict(NEW[:50]) == (before + 1) % 3) > 0.9
