"""How programs are compiled, kept and let go."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel._core import compiling
from jaxsel._core.compiling import Store, compiled
from jaxsel._core.pytree import Record
from jaxsel._core.sizes import size_class


@compiled("power")
def raised(x, power, shift=0.0):
    return jnp.cumsum(x**power) + shift


def test_the_least_used_program_goes_and_the_users_stay(compilations, monkeypatch):
    monkeypatch.setattr(compiling, "PROGRAMS", Store(capacity=3))
    own = jax.jit(lambda x: raised(x, 2))
    own(np.ones(2))
    for size in (1, 2, 3, 1, 4):
        np.testing.assert_array_equal(raised(np.ones(size), 2), np.arange(size) + 1)
    compilations.clear()
    own(np.ones(2)), raised(np.ones(1), 2), raised(np.ones(3), 2), raised(np.ones(4), 2)
    assert compilations == []
    raised(np.ones(2), 2)
    assert compilations == ["jit(raised)"]


@pytest.mark.exhaustive
def test_a_program_that_was_let_go_is_freed(monkeypatch):
    monkeypatch.setattr(compiling, "PROGRAMS", Store(capacity=2))

    def n_live():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    for size in (1, 2):
        raised(np.ones(size), 3)
    before = n_live()
    for size in range(3, 9):
        raised(np.ones(size), 3)
    assert n_live() == before


def test_a_number_is_data_unless_it_is_static(compilations):
    raised(np.ones(5), 2, 1.0)
    compilations.clear()
    assert raised(np.ones(5), 2, 7.0).tolist()[0] == 8 and compilations == []
    assert raised(2 * np.ones(5), 3, 7.0).tolist()[0] == 15 and len(compilations) == 1


def test_only_large_jobs_are_optimised(monkeypatch):
    levels = []
    monkeypatch.setattr(compiling, "cpu_options", lambda level: levels.append(level))
    compiled()(lambda x: x)(np.ones(10))
    compiled()(lambda x: x)(np.ones(10**6))
    compiled(work=lambda x: 10**6)(lambda x: x)(np.ones(10))

    class Job(Record):
        @property
        def work(self):
            return compiling.LONG_JOB

    compiled()(lambda x, jobs: x)(np.ones(10), [Job()])
    assert levels == [0, 1, 1, 2]


@pytest.mark.parametrize("p", [1, 10, 33, 100, 999, 20_000])
def test_a_class_holds_its_problem_and_adds_little_to_a_large_one(p):
    for n in (1, 57, 1025, 5000, 10**6):
        sizes = size_class(n, p)
        assert sizes.rows >= n and sizes.columns >= p and sizes.length(77) >= 77
        if n * p > 2**18:
            assert sizes.columns <= 1.04 * p and sizes.rows <= max(1.125 * n, 256)
