"""Every kernel gives the CPU's answer under an accelerator's block sizes."""

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

from benchmarks.kernels import KERNELS, problem
from jaxsel import anytime, boosting, device_settings, etana, foba, losses
from tests.contracts.test_kernels import every_kernel, gradient, jitted, over

CARD = {"like": "accelerator", "memory_bytes": 80e9}
# So short that the contracts' 48 rows and 8 steps need several chains and stretches.
SHRUNK = CARD | {"longest_chain": 10, "longest_scan": 2}


@pytest.mark.sweep
@every_kernel
def test_the_answer_is_that_of_the_cpus_sizes(kernel):
    with device_settings(like="cpu"):
        expected, expected_status = jitted(kernel)(*problem(kernel.targets))
    with device_settings(**SHRUNK):
        found, status = jitted(kernel)(*problem(kernel.targets))
    assert status == expected_status
    assert_allclose(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.exhaustive
@over([k for k in KERNELS if k.name == "anytime-blocks"])
def test_so_is_the_gradient(kernel):
    point = *problem(kernel.targets), np.float64(0.02)
    with device_settings(like="cpu"):
        expected = gradient(kernel)[0](*point)[1]
    with device_settings(**SHRUNK):
        found = gradient(kernel)[0](*point)[1]
    for ours, theirs in zip(found, expected, strict=True):
        assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7)


def table(n, p, n_used):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) + 0.3 * rng.normal(size=(n, 1))
    return X, X[:, :n_used] @ np.linspace(2, 1, n_used) + 0.5 * rng.normal(size=n)


def wide():  # more steps than a chunk or a fetch holds, on columns enough for a CPU to draft
    X, y = table(700, 2100, 70)
    return anytime.predict(anytime.fit(X, y, max_steps=70, route="blocks"), X)


def sparse():
    X, y = table(600, 200, 20)
    X *= np.abs(X) > 1.5
    return foba.predict(foba.fit(scipy.sparse.csr_array(X), y, max_features=20), X)


def signals():
    D, Y = table(300, 400, 1)[0], np.random.default_rng(1).normal(size=(20, 300))
    return jax.vmap(lambda y: anytime.fit(D, y, max_steps=4).coef)(Y)


def chains():  # of more steps than the longest scan
    X, y = table(600, 6, 3)
    labels = np.digitize(y, [-1, 1]).reshape(4, 150)
    loss = losses.ChainCRF(n_labels=3)
    return foba.fit(X.reshape(4, 150, 6), labels, loss=loss, max_features=3).params


def boosted():
    X, y = table(600, 100, 10)
    return boosting.predict(boosting.fit(X, y, n_steps=100, learning_rate=0.3), X)


def decisions():  # of more rows than a CPU gathers
    X, y = table(1500, 12, 6)
    return etana.predict(etana.fit(X, (y > 0).astype(np.int32), n_classes=2), X).proba


@pytest.mark.exhaustive
@pytest.mark.parametrize("run", [wide, sparse, signals, chains, boosted, decisions])
def test_float32_at_the_true_sizes_agrees_with_float64_at_the_cpus(run):
    with device_settings(like="cpu"):
        expected = np.asarray(run())
    with device_settings(**CARD), jax.enable_x64(False):
        found = np.asarray(run())
    assert found.dtype == np.float32 and np.ptp(expected) > 0
    assert_allclose(found, expected, atol=5e-3 * np.abs(expected).max())
