"""Runs that end early, go on from a shorter one, or lack room, against one plain run."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsel import SparseBoostClassifier, SparseBoostRegressor, boosting


def curves(n, p, seed=0, noise=0.7):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, np.sin(2 * X[:, 0]) + X[:, 1] ** 2 / 2 + noise * rng.normal(size=n)


def assert_begins(whole, part):
    count = int(part.n_steps)
    assert_array_equal(part.order[:count], whole.order[:count])
    assert_allclose(part.criterion[: count + 1], whole.criterion[: count + 1], rtol=1e-8)
    assert part.best_step == whole.best_step


@pytest.mark.sweep
@pytest.mark.parametrize("kind", [SparseBoostRegressor, SparseBoostClassifier])
def test_a_run_that_ends_early_has_the_best_step_of_a_whole_one(kind):
    X, y = curves(200, 6)
    y = y if kind is SparseBoostRegressor else y > 0.5
    early, whole = (kind(learner="stump", method="l2", n_steps=n).fit(X, y) for n in (None, 1000))
    assert early.path_.n_steps < whole.path_.n_steps
    assert_begins(whole.path_, early.path_)
    assert_allclose(early.predict(X), whole.predict(X))
    assert_array_equal(early.predict(X, step=1000), early.predict(X, step=int(early.path_.n_steps)))


@pytest.mark.slow
def test_going_on_from_the_first_run_equals_starting_again():
    X, y = curves(150, 3, noise=0.2)
    options = {"learner": boosting.Spline(n_knots=12), "n_steps": None, "learning_rate": 0.02}
    early = boosting.fit(X, y, stop_early=True, **options)
    assert 1000 < early.best_step < early.n_steps < 8000
    assert_begins(boosting.fit(X, y, **options), early)


@pytest.mark.slow
@pytest.mark.parametrize("n_signals", [1, 30])
def test_too_little_room_at_first_changes_no_step(n_signals):
    X = np.random.default_rng(0).normal(size=(150, 30))
    y = np.sin(X[:, :n_signals]).sum(axis=1)
    options = {"learner": boosting.Spline(n_knots=8), "n_steps": 150, "method": "l2"}
    path = boosting.fit(X, y, **options)
    # At first there is room for eight candidates.
    assert (len(np.unique(path.order)) > 8) == (n_signals > 8)
    assert_begins(boosting.fit(X, y, route="rows", **options), path)


@pytest.mark.exhaustive
@pytest.mark.parametrize("frequency", [2, 8])
def test_fewer_knots_at_first_predict_as_well(frequency):
    rng = np.random.default_rng(1)
    X = rng.uniform(-2, 2, size=(1600, 3))
    y = np.sin(frequency * X[:, 0]) + 0.3 * rng.normal(size=len(X))
    scores = [
        SparseBoostRegressor(learner=learner).fit(X[:400], y[:400]).score(X[400:], y[400:])
        for learner in ("spline", boosting.Spline(n_knots=32))
    ]
    assert scores[0] > scores[1] - 0.005 > 0.7


@pytest.mark.exhaustive
def test_a_longer_run_goes_on_in_the_room_of_the_first():
    X, y = curves(600, 6, noise=0.3)
    options = {"learner": "stump", "n_steps": None, "learning_rate": 0.02}
    early = boosting.fit(X, y, stop_early=True, **options)
    assert early.best_step > 1000
    assert_begins(boosting.fit(X, y, **options), early)
