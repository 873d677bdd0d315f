"""Drafts spare a wide fit most of its passes over X, and change no answer."""

import jax
import numpy as np
import pytest

from jaxsel import anytime, device_settings, foba
from jaxsel.fitters.drafts import Draft

N, P = 900, 8192


@pytest.fixture
def lookups(monkeypatch):
    """Note of each gradient that is asked for whether a draft held it."""
    found, gradient = [], Draft.gradient

    def noting(self, rows, slopes):
        jax.debug.callback(lambda step: found.append(step >= 0), self._find(slopes, rows.weights))
        return gradient(self, rows, slopes)

    monkeypatch.setattr(Draft, "gradient", noting)
    return found


def problem(loss, dtype):
    """Return a table with eight clear effects, and a decoy that is picked first and then spare."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(N, P))
    X[:, 8] = X[:, :3].sum(axis=1) + rng.normal(size=len(X))
    z = X[:, :8] @ np.linspace(1.5, 1, 8)
    y = rng.poisson(np.exp(z / 4)) if loss == "poisson" else z + rng.logistic(size=N) > 0
    return X.astype(dtype), y.astype(dtype), rng


def with_and_without(fit):
    for width in (8, 4):  # the second leaves no room for a draft
        with device_settings(tile_elements=2**15, fetch_columns=width):
            path = jax.device_get(fit())
        yield path


@pytest.mark.exhaustive
@pytest.mark.parametrize(("loss", "dtype"), [("logistic", "float64"), ("poisson", "float32")])
def test_foba_makes_the_same_moves(loss, dtype, lookups):
    X, y, _ = problem(loss, dtype)
    options = {"loss": loss, "max_features": 8, "weights": np.arange(N) > 0}
    y[0] = 1e20 if loss == "poisson" else 0  # a fill value, in the row without weight
    drafted, plain = with_and_without(lambda: foba.fit(X, y, **options))
    assert sum(lookups) >= 4
    assert (plain.actions < 0).any()
    np.testing.assert_array_equal(drafted.moved, plain.moved)
    np.testing.assert_array_equal(drafted.actions, plain.actions)
    assert np.flatnonzero(drafted.support).tolist() == list(range(8))


@pytest.mark.slow
def test_an_order_by_prices_and_weights_is_the_same(lookups):
    X, y, rng = problem("logistic", "float64")
    options = {"costs": rng.uniform(1, 2, P), "weights": rng.integers(0, 3, len(X))}
    drafted, plain = with_and_without(
        lambda: anytime.fit(X, y, loss="logistic", rule="omp", max_steps=12, **options)
    )
    assert sum(lookups) >= 4
    np.testing.assert_array_equal(drafted.order, plain.order)
    np.testing.assert_allclose(drafted.loss, plain.loss, rtol=1e-10)
