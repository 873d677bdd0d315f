"""The criterion that a path reports at each step, against its formula."""

import numpy as np
import pytest
from scipy.special import comb

from jaxsel import anytime, foba

N, P = 120, 10


def problem():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(N, P))
    X[:, 6] = X[:, :2].sum(axis=1) + 0.5 * X[:, 6]  # comes in first, and FoBa removes it later
    return X, X[:, :3] @ [2, 2, 1] + rng.normal(size=N)


def extended_bic(X, y, supports):
    def of(support):
        Z = np.column_stack([np.ones(N), X[:, list(support)]])
        rss, k = np.square(y - Z @ np.linalg.lstsq(Z, y)[0]).sum(), len(support)
        return N * np.log(rss) + k * np.log(N) + 2 * np.log(comb(P, k))

    return np.array([of(support) - of([]) for support in supports])


@pytest.mark.slow
def test_an_order_reports_the_criterion_of_every_prefix():
    X, y = problem()
    path = anytime.fit(X, y, criterion="ebic")
    prefixes = [path.order[: min(step, path.n_steps)].tolist() for step in range(P + 1)]
    np.testing.assert_allclose(path.criterion, extended_bic(X, y, prefixes), atol=1e-7)
    assert anytime.fit(X, y).criterion is None


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("budget", [None, 5])
def test_foba_reports_the_criterion_after_every_move(budget):
    X, y = problem()
    path, supports = foba.fit(X, y, criterion="ebic", budget=budget), [set()]
    for group in path.moved[: path.n_steps].tolist():
        supports.append(supports[-1] ^ {group})
    assert (path.actions < 0).any() == (budget is None) and path.n_steps >= 3
    np.testing.assert_allclose(
        path.criteria[: len(supports)], extended_bic(X, y, supports), atol=1e-7
    )
