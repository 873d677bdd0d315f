"""Sums over many rows under an accelerator's block sizes, against NumPy in float64."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsel import device_settings
from jaxsel._core.products import long_product
from jaxsel.linalg import gram_view

EPSILON = np.finfo(np.float32).eps


@pytest.mark.sweep
@pytest.mark.parametrize("n", [100_000, 100_003])  # the second is prime, so its chains are padded
def test_float32_gram_entries_stay_well_within_the_dependence_tolerance(n):
    rng = np.random.default_rng(0)
    # Columns of two values are the worst: all their squares round the same way.
    X = (rng.random((n, 12)) < np.linspace(0.05, 0.5, 12)).astype(np.float32)
    X[:, :3] = rng.normal(size=(n, 3))
    columns = np.arange(12, dtype=np.int32)

    def read(X):
        view = gram_view(X, X[:, 0])
        return view.store().gram, view.columns(columns), view.blocks(columns[None])[0]

    with device_settings(like="accelerator", memory_bytes=80e9), jax.enable_x64(False):
        for found in jax.jit(read)(X):
            assert_allclose(found, np.corrcoef(X.T.astype(float)), rtol=0, atol=50 * EPSILON)


@pytest.mark.parametrize("room", [64, 2**20])
def test_a_chained_product_maps_and_differentiates_as_a_plain_one(room):
    rng = np.random.default_rng(0)
    A, B = rng.normal(size=(2, 3, 53)), rng.normal(size=(4, 53, 5))
    pairs = jax.vmap(jax.vmap(jax.jit(long_product), (None, 0)), (0, None))
    with device_settings(longest_chain=8, batch_elements=room):
        found, pull_back = jax.vjp(pairs, A, B)
        in_A, in_B = pull_back(found)
    assert_allclose(found, np.einsum("aim,bmk->abik", A, B), atol=1e-12)
    assert_allclose(in_A, np.einsum("abik,bmk->aim", found, B), atol=1e-10)
    assert_allclose(in_B, np.einsum("abik,aim->bmk", found, A), atol=1e-10)


def test_the_sums_of_the_chains_stay_bounded_under_a_wide_vmap():
    shape = functools.partial(jax.ShapeDtypeStruct, dtype=np.float32)
    product = jax.jit(jax.vmap(jax.jit(long_product), (0, None)))
    with device_settings(like="accelerator", batch_elements=2**26):
        program = product.lower(shape((4096, 1, 2**14)), shape((2**14, 1024))).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 2**26  # all at once: 4 * 2**28
