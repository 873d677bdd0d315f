"""A sharded batch stays where it is, and no batched factorisation can block XLA's threads."""

import pathlib
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from jax.test_util import check_grads

from jaxsel._core import lapack

ROOT = pathlib.Path(__file__).parents[2]


def run(*arguments, seconds=900):
    command = [sys.executable, "-m", "tests.core.worker", *arguments]
    subprocess.run(command, cwd=ROOT, timeout=seconds, check=True)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("family", ["anytime", "foba", "boosting", "etana"])
def test_each_device_fits_its_own_part_of_a_batch(family):
    run("every_kernel", family)


@pytest.mark.exhaustive
def test_many_signals_and_their_gradients_on_four_devices():
    run("signals")


@pytest.mark.exhaustive
def test_a_function_may_close_over_values_within_shard_map():
    run("closures")


@pytest.mark.exhaustive
def test_the_gradient_of_many_fits_comes_to_an_end():
    run("gradient_of_many_fits", seconds=200)


def test_only_one_module_calls_lapack():
    calls = re.compile(
        r"jax\.scipy\.linalg|(jnp|lax)\.linalg\.(?!norm)|from jax\.\w+ import.*linalg"
    )
    found = [file.name for file in ROOT.glob("jaxsel/**/*.py") if calls.search(file.read_text())]
    assert found == ["lapack.py"]


def solved(A, b):
    return lapack.cho_solve(lapack.cholesky(A @ A.T), b)


def test_a_cpu_takes_one_matrix_at_a_time_and_a_gpu_all():
    traced = jax.jit(jax.vmap(jax.vmap(jax.grad(lambda A: solved(A, A[0]).sum())))).trace(
        jnp.ones((2, 3, 5, 5))
    )
    calls = re.findall(r"custom_call @lapack.*", traced.lower().as_text())
    assert calls and not [call for call in calls if "x5x5x" in call]
    on_gpu = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert "stablehlo.while" not in on_gpu


@pytest.mark.exhaustive
def test_solves_and_their_derivatives():
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(3, 5, 5)) + 3 * np.eye(5), rng.normal(size=5)
    expected = [scipy.linalg.solve(own @ own.T, b) for own in A]
    np.testing.assert_allclose(jax.vmap(solved, (0, None))(A, b), expected)
    check_grads(jax.jit(jax.vmap(solved, (0, None))), (A, b), order=2)
