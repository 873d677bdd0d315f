"""A graph in rounds: its closed forms against a solver, and its answers against the truth."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize

from benchmarks.datasets import grid_precision
from jaxsel import FoBaCovariance, PathCV, Status, foba, losses
from jaxsel.losses.edges import FittedGraph

P = 40


def with_parents(parents):
    """Return the precision of columns that are each a weighted sum of others, plus noise."""
    causes = np.eye(P)
    for column in range(P):
        for parent, weight in parents(column).items():
            causes[column, parent] = -weight
    return causes.T @ causes


def diamond(column):
    place = column % 5
    return (
        {column - k: 0.5 for k in (1, 2, 3)} if place == 4 else {column - place: 1} if place else {}
    )


GRAPHS = {
    "chain": grid_precision(P, 1),
    "grid": grid_precision(P, 4),
    "star": with_parents(lambda column: {0: 0.8} if column else {}),
    "walk": with_parents(lambda column: {column - 1: 0.99} if column else {}),
    "diamonds": with_parents(diamond),
}


def rows(name, n=4000):
    return (
        np.random.default_rng(1).normal(size=(n, P))
        @ np.linalg.cholesky(np.linalg.inv(GRAPHS[name])).T
    )


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("name", GRAPHS)
def test_few_rounds_find_the_true_graph(name):
    X, truth = rows(name), GRAPHS[name] != 0
    path = foba.fit(X, loss="log_det")
    found = np.asarray(path.params) != 0
    assert path.status == Status.CRITERION
    assert not (truth & ~found).any() and (found & ~truth).sum() <= 4  # two edges, by chance
    assert len(np.unique(path.values)) < 30
    np.testing.assert_allclose(
        np.linalg.inv(path.params)[found], np.cov(X.T, bias=True)[found], 1e-5
    )
    # The moves lead to the answer.
    moves = ({edge} for edge in path.moved[: path.n_steps].tolist())
    assert set(np.flatnonzero(path.support)) in itertools.accumulate(
        moves, set.symmetric_difference
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", GRAPHS)
def test_a_given_size_is_as_good_as_by_the_papers_rule(name):
    X = rows(name, 300)
    ours, theirs = (FoBaCovariance(max_features=50, rule=r).fit(X) for r in ("auto", "gradient"))
    assert len(ours.edges_) == 50
    assert ours.score(X) > theirs.score(X) - 5 / len(X)  # what one edge of noise gains


@pytest.mark.exhaustive
def test_the_closed_form_is_the_best_move_of_an_edge_and_its_two_nodes():
    X = rows("diamonds", 200)[:, :5]
    S, pairs, held = np.corrcoef(X.T), np.transpose(np.triu_indices(5, 1)), np.array([0, 1, 4, 9])
    fitted = foba.fit(X / X.std(axis=0), loss="log_det", always=held, max_features=0).params
    theta = jnp.concatenate([jnp.diag(fitted), fitted[tuple(pairs[held].T)]])
    objective = losses.LogDet().bind(X, None, None, 0, True)
    found = FittedGraph(objective.on(jnp.asarray(held)), theta).edge_changes()

    def loss(change, i, j, is_held):
        moved = np.array(fitted)
        moved[i, j] = moved[j, i] = 0 if is_held else change[2]
        moved[[i, j], [i, j]] += change[:2]
        spectrum = np.linalg.eigvalsh(moved)
        return np.sum(S * moved) - np.log(spectrum).sum() if spectrum[0] > 0 else 1e9

    before = np.sum(S * fitted) - np.linalg.slogdet(fitted)[1]
    for edge, (i, j) in enumerate(pairs):
        options = {"xatol": 1e-8, "fatol": 1e-12}
        best = minimize(loss, [2, 2, 0.1], (i, j, edge in held), "Nelder-Mead", options=options)
        assert float(found[edge]) == pytest.approx(float(abs(best.fun - before)), abs=1e-6)


@pytest.mark.exhaustive
def test_options_hold_in_rounds():
    X, first = rows("grid"), np.arange(P * (P - 1) // 2) < P - 1  # the edges of column 0
    path = foba.fit(X, loss="log_det", max_features=30, exclude=first, always=[100], backward=False)
    assert path.support.sum() == 31 and path.support[100] and not path.support[first].any()
    assert (path.actions >= 0).all() and path.n_steps == 30
    path = foba.fit(X, loss="log_det", tol=0.2)
    slopes = 2 * (np.corrcoef(X.T) - np.linalg.inv(path.params) / np.outer(*[X.std(axis=0)] * 2))
    assert path.status == Status.THRESHOLD and np.abs(slopes).max() < 0.2
    path = foba.fit(X, loss="log_det", max_steps=7)
    assert path.status == Status.STEP_CAP and path.n_steps == path.size == 7


@pytest.mark.exhaustive
def test_a_batch_of_graphs_equals_each_alone():
    batch = np.stack([rows(name, 500) for name in ("chain", "diamonds")])
    together = jax.vmap(lambda X: foba.fit(X, loss="log_det", max_features=45).params)(batch)
    for X, found in zip(batch, together, strict=True):
        np.testing.assert_allclose(found, foba.fit(X, loss="log_det", max_features=45).params, 1e-5)


@pytest.mark.exhaustive
def test_cross_validation_compares_a_graph_of_every_size():
    X = np.random.default_rng(0).multivariate_normal(
        np.zeros(12), np.linalg.inv(grid_precision(12, 1)), size=600
    )
    search = PathCV(FoBaCovariance(max_features=14)).fit(X)
    assert len(np.unique(search.losses_.mean(axis=0))) == 15
    assert sorted(search.best_estimator_.edges_.tolist()) == [[j, j + 1] for j in range(11)]
