"""A CRF that skips its idle steps, against the recursion over all of them."""

import chex
import jax
import numpy as np
import pytest

from jaxsel import device_settings, losses

LOSS = losses.ChainCRF(n_labels=2)
WEIGHTS = np.array([1.0, 0.5, 2, 0, 1, 1])


def sensors(offset=0.0, rate=0.02):
    """Return sequences in which sensors seldom fire; in the second, none ever does."""
    rng = np.random.default_rng(0)
    X = (rng.random((6, 700, 1)) < rate) * rng.normal(size=(6, 700, 3))
    X[1], X[2, :3], X[2, -2:] = 0, 1, 2
    y = np.cumsum(rng.random((6, 700)) < 0.05, axis=1) % 2
    y[np.arange(700) >= np.array([[610], [673], [700], [400], [1], [0]])] = -1
    return np.where(y[:, :, None] < 0, np.nan, X + offset), y


@jax.jit
def evaluate(objective, U, V):
    value, gradient, _ = objective.expansion(U[0], V)
    return value, gradient, objective.values(U, V)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("longest_scan", [2**30, 8])
def test_values_and_gradients_are_those_of_the_whole_chain(longest_scan):
    rng = np.random.default_rng(1)
    for offset, U_size, V_size in [(0, 1, 1), (0.3, 1, 3), (0.3, 900, 1), (0.3, 300, 900)]:
        objective = LOSS.bind(*sensors(offset), WEIGHTS, 0.01, False)
        assert len(objective.batches[0].short.inputs) < 64
        U, V = U_size * rng.normal(size=(3, 6, 1)), V_size * rng.normal(size=4)
        whole = objective.replace(batches=(objective.batches[0].replace(short=None),))
        expected = evaluate(whole, U, V)
        with device_settings(longest_scan=longest_scan):
            chex.assert_trees_all_close(evaluate(objective, U, V), expected, rtol=1e-10, atol=1e-12)


@pytest.mark.slow
def test_second_derivatives_reach_the_weights_of_sequences():
    X, y = sensors(0.3)
    U, V = np.linspace(-1, 1, 6)[:, None], np.array([1.0, -2, -1, 2])

    def mixed(X):
        def slope(weights):
            return jax.grad(LOSS.bind(X, y, weights, 0.01, False).value)(U, V)

        return jax.jvp(slope, (WEIGHTS,), (WEIGHTS**2,))[1]

    # A traced X is never shortened.
    np.testing.assert_allclose(jax.jit(lambda: mixed(X))(), jax.jit(mixed)(X), rtol=1e-9)


def test_busy_or_small_data_are_left_whole():
    X, y = sensors()
    for data in (sensors(rate=0.4), (X[:1], y[:1])):
        assert LOSS.bind(*data, None, 0.01, False).batches[0].short is None
