"""Work that is dealt out to threads, or done in lockstep, gives what it gives alone."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
from numpy.testing import assert_allclose
from sklearn.linear_model import orthogonal_mp

from jaxsel import anytime, device_settings
from jaxsel._core import threads
from jaxsel._core.lapack import solve_triangular
from jaxsel._core.tuning import block_sizes


def test_other_threads_have_the_callers_settings_and_end_with_the_call():
    def settings(item):
        return item, jnp.zeros(()).dtype.name, block_sizes().fetch_columns, jax.debug_nans.value

    before = threading.active_count()
    with jax.enable_x64(False), device_settings(fetch_columns=7), jax.debug_nans(True):
        found = list(threads.across_cores(settings, range(9), 3))
    assert found == [(item, "float32", 7, True) for item in range(9)]
    assert threading.active_count() == before


def test_an_error_in_a_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        list(threads.across_cores(lambda item: 1 / item, [2, 1, 0, 3], 2))


@pytest.mark.slow
def test_signals_that_do_not_divide_among_the_cores_keep_their_order(monkeypatch):
    monkeypatch.setattr(threads, "cpu_count", lambda: 3)
    rng = np.random.default_rng(0)
    D, Y = rng.normal(size=(64, 200)), rng.normal(size=(1100, 64))
    D /= np.linalg.norm(D, axis=0)
    codes = anytime.sparse_code(D, Y, max_atoms=10)
    assert_allclose(codes.dense(), orthogonal_mp(D, Y.T, n_nonzero_coefs=10).T, atol=1e-10)


@pytest.mark.parametrize("lower", [True, False])
def test_small_triangles_in_lockstep_and_their_derivative(lower):
    rng = np.random.default_rng(0)
    A, b = rng.normal(size=(5, 6, 6)) + 4 * np.eye(6), rng.normal(size=(5, 6, 2))
    x, back = jax.vjp(lambda b: jax.vmap(lambda A, b: solve_triangular(A, b, lower=lower))(A, b), b)
    assert_allclose(x, scipy.linalg.solve_triangular(A, b, lower=lower))
    assert_allclose(back(b)[0], scipy.linalg.solve_triangular(A, b, lower=lower, trans="T"))
