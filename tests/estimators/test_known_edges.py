"""Edges that are always in a graph, or never. Most fits force three, and so share programs."""

import io
import itertools
import math

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import jaxsel
from jaxsel import FoBaCovariance, PathCV, Status, foba
from tests.estimators.test_covariance import observed_log_densities, walks_with_gaps

WALKS = np.random.default_rng(0).normal(size=(500, 5)).cumsum(axis=1)
FRAME = pd.DataFrame(WALKS, columns=list("abcde"))
# One edge of the true chain and two beside it, and then another of the chain.
KNOWN = {"always": [("e", "a"), ("a", "b"), ("d", "a")], "exclude": [("d", "c")]}
FORCED, BARRED = [[0, 1], [0, 3], [0, 4]], [2, 3]


def by_scaling(X, edges):
    """The oracle: a graph's precision of greatest likelihood, by iterative proportional scaling."""
    S = np.cov(X.T, bias=True)
    precision = np.diag(1 / np.diag(S))
    for edge in list(edges) * 300:
        block = np.ix_(edge, edge)
        precision[block] += np.linalg.inv(S[block]) - np.linalg.inv(np.linalg.inv(precision)[block])
    return precision


def deviance(X, edges):
    return -len(X) * np.linalg.slogdet(by_scaling(X, edges))[1]


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("rule", "size"), [("auto", None), ("gradient", 2), ("objective", 2)])
def test_the_fit_is_the_likeliest_on_a_graph_that_obeys_both_lists(rule, size):
    model = FoBaCovariance(rule=rule, max_features=size, **KNOWN).fit(FRAME)
    edges = model.edges_.tolist()
    assert edges[:3] == FORCED and BARRED not in edges and size in (None, len(edges) - 3)
    assert model.selected_features_.tolist() == [tuple(FRAME.columns[own]) for own in edges]
    # With no absolute tolerance, this asks for exact zeros off the graph.
    np.testing.assert_allclose(model.precision_, by_scaling(WALKS, edges), rtol=1e-5)
    table = pd.DataFrame(model.path_table())
    assert table["cost"][table["chosen"]].tolist() == [len(edges) - 3]
    assert not {("a", "b"), ("a", "d"), ("a", "e"), ("c", "d")} & set(table["feature"])


@pytest.mark.slow
def test_the_criterion_charges_only_for_a_choice_among_the_six_free_edges():
    model = FoBaCovariance(**KNOWN).fit(FRAME)
    table, k = model.path_table(), len(model.edges_) - 3
    expected = deviance(WALKS, model.edges_) - deviance(WALKS, FORCED)
    expected += k * math.log(500) + 2 * math.log(math.comb(6, k))
    assert table["criterion"][table["chosen"]] - table["criterion"][0] == pytest.approx(expected)


@pytest.mark.slow
def test_another_models_edges_give_its_graph_also_through_a_file():
    first = FoBaCovariance(rule="gradient", max_features=0, **KNOWN).fit(FRAME)
    names = first.selected_features_
    for given in (first.edges_, names, set(map(frozenset, names)), pd.Series(names)):
        model = FoBaCovariance(rule="gradient", max_features=0, always=given, exclude=(2, "d"))
        jaxsel.save(model.fit(FRAME), file := io.BytesIO())
        loaded, served = (own.load(io.BytesIO(file.getvalue())) for own in (jaxsel, jaxsel.serving))
        for copy in (served, loaded, jaxsel.load(io.BytesIO(file.getvalue())).fit(FRAME)):
            assert copy.edges_.tolist() == FORCED and copy.support_.tolist() == [1, 1, 0, 1, 1]
            assert copy.selected_features_.tolist() == names.tolist()
            np.testing.assert_array_equal(copy.score_samples(FRAME), first.score_samples(FRAME))


@pytest.mark.slow
def test_cross_validation_starts_from_the_forced_graph():
    search = PathCV(FoBaCovariance(max_features=2, **KNOWN), cv=2).fit(FRAME)
    covariance = np.linalg.inv(by_scaling(WALKS[250:], FORCED))
    held_out = observed_log_densities(WALKS[:250], WALKS[250:].mean(axis=0), covariance)
    assert search.losses_[0, 0] == pytest.approx(-held_out.mean())
    edges = search.best_estimator_.edges_.tolist()
    assert edges[:3] == FORCED and len(edges) == 5 and BARRED not in edges


@pytest.mark.slow
@pytest.mark.parametrize(("rule", "size"), [("auto", None), ("gradient", 2)])
def test_with_gaps_a_needless_forced_edge_stays_and_is_fitted_to_what_was_observed(rule, size):
    X = walks_with_gaps()
    model = FoBaCovariance(rule=rule, max_features=size, missing="mean", always=FORCED)
    edges = model.set_params(exclude=BARRED).fit(X).edges_.tolist()
    assert edges[:3] == FORCED and size in (None, len(edges) - 3) and model.precision_[2, 3] == 0
    i, j = np.transpose([*edges, *zip(range(5), range(5), strict=True)])

    def loss(change):
        precision = np.zeros((5, 5))
        precision[i, j] = precision[j, i] = model.precision_[i, j] + change / 100
        return -observed_log_densities(X, model.location_, np.linalg.inv(precision)).mean()

    best = minimize(loss, np.zeros(len(i)), options={"maxiter": 5, "gtol": 1e-7})
    assert loss(0 * best.x) - best.fun < 1e-9


@pytest.mark.parametrize(
    ("options", "columns", "message"),
    [
        ({"exclude": [("a", "bb")]}, {}, "exclude holds 'bb', .* did you mean 'b'"),
        ({"always": (0, 5)}, {}, "always holds 5"),
        ({"always": ("b", 1)}, {}, "pairs column 'b' with itself"),
        ({"always": ("a", "b"), "exclude": [(1, 0)]}, {}, r"edge \('a', 'b'\) is in both"),
        ({"exclude": "ab"}, {}, "exclude holds 'ab', which is not a pair"),
        ({"always": [("a", "b"), "c"]}, {}, "holds 'c', which is not a pair"),
        ({"always": [("a", "b", "c")]}, {}, "not a pair"),
        ({"always": {"a": "b", "c": "d"}}, {}, "not a pair"),
        ({"always": iter(FORCED)}, {}, "make it a list"),
        ({"always": pd.DataFrame(FORCED)}, {}, "always is a frame"),
        (KNOWN, {"e": 2.0}, r"edge \('a', 'e'\), but column 'e' is constant"),
        (KNOWN, {"e": 2 * FRAME["c"]}, "column 'e' repeats column 'c'"),
        (KNOWN, {"e": FRAME["e"][1:]}, "NaN in column 'e'"),
        (KNOWN | {"missing": "mean"}, {"a": FRAME["a"][:9], "b": FRAME["b"][7:]}, "fewer than 3"),
    ],
)
def test_bad_edges_are_named(options, columns, message):
    with pytest.raises(ValueError, match=message):
        FoBaCovariance(**options).fit(FRAME.assign(**columns))


@pytest.mark.slow
def test_forced_edges_that_leave_no_likeliest_graph_are_refused():
    triangle = list(itertools.combinations("abc", 2))
    with pytest.raises(ValueError, match="always make the covariance singular"):
        FoBaCovariance(always=triangle).fit(FRAME, sample_weight=np.arange(500) < 3)


@pytest.mark.exhaustive
def test_a_large_singular_graph_is_not_blamed_on_nan():
    is_forced = np.triu_indices(40, 1)[1] < 10
    for X in np.random.default_rng(0).normal(size=(6, 8, 40)):
        path = foba.fit(X, loss="log_det", always=is_forced)
        assert path.status == Status.SINGULAR and not path.support.any()
