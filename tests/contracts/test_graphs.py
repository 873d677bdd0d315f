"""Neither gaps, exact relations nor the scale of the weights change which edges a graph has."""

import itertools
import re
import warnings

import numpy as np
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning

from jaxsel import FoBaCovariance

pytestmark = pytest.mark.xdist_group("graphs")


def chain(seed, n=1000, p=10, correlation=0.8):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    for j in range(1, p):
        X[:, j] = correlation * X[:, j - 1] + np.sqrt(1 - correlation**2) * X[:, j]
    return rng, X


def assert_is_the_chain(model, columns):
    """Chance may add one edge, as it does to complete rows."""
    found, true = (
        set(map(frozenset, model.edges_.tolist())),
        itertools.pairwise(columns),
    )
    assert (true := set(map(frozenset, true))) <= found and len(found - true) <= 1


GAPS = {
    "a fifth": lambda X: 0.2,
    "half": lambda X: 0.5,
    "most of one column": lambda X: 0.9 * (np.arange(10) == 4),
    "where the first is high": lambda X: np.where(X[:, :1] > 0, 0.6, 0.05) * (np.arange(10) > 0),
    "two surveys": lambda X: np.tile([np.arange(10) < 3, np.arange(10) > 6], (500, 1)),
}


@pytest.mark.parametrize(("seed", "correlation"), [(0, 0.5), (1, 0.8), (2, 0.98)])
@pytest.mark.parametrize("gaps", GAPS)
def test_gaps_invent_no_edge(gaps, seed, correlation):
    rng, X = chain(seed, correlation=correlation)
    X = np.where(rng.random(X.shape) < GAPS[gaps](X), np.nan, X * rng.lognormal(0, 3, 10))
    assert_is_the_chain(FoBaCovariance(missing="mean").fit(X), range(10))


@pytest.mark.parametrize("form", [np.float32, scipy.sparse.csr_array])
def test_gaps_in_any_container(form):
    rng, X = chain(3)
    X = form(np.where(rng.random(X.shape) < 0.2, np.nan, X))
    model = FoBaCovariance(missing="mean").fit(X)
    assert_is_the_chain(model, range(10))
    assert model.precision_.dtype == model.score_samples(X).dtype == X.dtype


RELATIONS = {"total": [1, 0, 0, 1, 0, 0, 1], "difference": [0, 0, 1, -1], "remainder": [-1] * 9}


@pytest.mark.parametrize(("dtype", "gaps"), [(float, 0), (np.float32, 0), (float, 0.1)])
@pytest.mark.parametrize("place", [0, 9])
@pytest.mark.parametrize("relation", RELATIONS)
def test_an_exact_relation_is_named_and_the_rest_is_found(relation, place, dtype, gaps):
    rng, X = chain(place, p=9)
    parts = RELATIONS[relation]
    X = np.insert(X, place, 100 + X[:, : len(parts)] @ parts, axis=1).astype(dtype)
    X[rng.random(X.shape) < gaps] = np.nan
    others = np.delete(np.arange(10), place)
    names = ", ".join(f"column {j}" for j in others[np.flatnonzero(parts)])
    with pytest.warns(
        ConvergenceWarning, match=f"^column {place} is a weighted sum of {names}, up"
    ):
        model = FoBaCovariance(missing="mean").fit(X)
    assert_is_the_chain(model, others.tolist())
    assert np.isfinite(model.score(X))


@pytest.mark.parametrize("decimals", range(1, 8))
def test_a_total_that_was_rounded_loses_no_edge(decimals):
    X = chain(decimals, p=9)[1]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "column 9 is a weighted sum")
        model = FoBaCovariance().fit(np.column_stack([X, X[:, 0] + X[:, 4]]).round(decimals))
    assert np.diag(model.precision_, 1)[:8].all()


@pytest.mark.exhaustive
def test_with_more_columns_than_rows_only_true_relations_are_named():
    _, X = chain(0, n=40, p=45, correlation=0.9)
    X[:, 44] = X[:, 5] + X[:, 30]
    with pytest.warns(ConvergenceWarning, match="^[^;]* is a weighted sum of [^;]*, up") as said:
        model = FoBaCovariance().fit(X)
    assert set(re.findall(r"column (\d+)", str(said[0].message))) == {"5", "30", "44"}
    assert np.count_nonzero(np.diag(model.precision_, 1)) >= 41


@pytest.mark.slow
@pytest.mark.parametrize("gaps", [0, 0.2])
@pytest.mark.parametrize("seed", range(2))
def test_no_scale_of_relative_weights_changes_the_graph(seed, gaps):
    rng, X = chain(seed)
    X[rng.random(X.shape) < gaps], weights = np.nan, rng.lognormal(0, 1, 1000)
    scales = 1 / weights.sum(), 1, 1e4
    models = [FoBaCovariance(missing="mean").fit(X, sample_weight=c * weights) for c in scales]
    for model in models:
        assert_is_the_chain(model, range(10))
        np.testing.assert_allclose(model.precision_, models[0].precision_, rtol=1e-5)
    with pytest.raises(ValueError, match="weighting="):
        FoBaCovariance(missing="mean").fit(X, sample_weight=np.ceil(1e3 * weights))
