"""Whitening and Cholesky updates, against NumPy's dense solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxsel.linalg import cholesky_add, cholesky_remove, cholesky_start, whiten


def unit_columns(n, p, seed=0):
    Z = np.random.default_rng(seed).normal(size=(n, p))
    Z[:, 3] = Z[:, 0] - 2 * Z[:, 1]
    return Z / np.linalg.norm(Z, axis=0)


@pytest.mark.parametrize("size", [5, 37])
def test_whitening_gives_the_pseudo_inverse_form_and_skips_dependent_columns(size):
    Z = unit_columns(60, size)
    gram, r = Z.T @ Z, Z.T @ np.random.default_rng(1).normal(size=(60, 2))
    whitened, pivots = map(np.asarray, whiten(gram, r))
    assert_allclose(whitened.T @ whitened, r.T @ np.linalg.pinv(gram, 1e-10) @ r, atol=1e-10)
    assert_array_equal(np.flatnonzero(pivots == 0), [3])
    independent = np.delete(Z, 3, axis=1)
    assert_allclose(np.delete(pivots, 3), np.diag(np.linalg.qr(independent)[1]) ** 2)


def test_whitening_leaves_out_masked_columns_in_each_member_of_a_batch():
    Z = unit_columns(20, 5)
    gram, r, keep = Z.T @ Z, Z.T @ np.ones((20, 1)), np.array([[1, 0, 1, 1, 0], [0, 1, 0, 0, 0]])
    whitened, _ = whiten(np.stack([gram] * 2), np.stack([r] * 2), keep=keep > 0)
    for z, kept in zip(np.asarray(whitened), keep > 0, strict=True):
        assert_allclose(z.T @ z, r[kept].T @ np.linalg.solve(gram[kept][:, kept], r[kept]))


def test_whitening_has_the_gradient_of_the_quadratic_form_despite_a_dependent_column():
    Z = unit_columns(20, 5)
    gram, r, kept = Z.T @ Z, Z.T @ np.ones((20, 1)), [0, 1, 2, 4]
    gradient = jax.jit(jax.grad(lambda r: jnp.square(whiten(gram, r)[0]).sum()))(r)
    expected = np.zeros_like(r)
    expected[kept] = 2 * np.linalg.solve(gram[kept][:, kept], r[kept])
    assert_allclose(gradient, expected, atol=1e-10)


def assert_is_the_fit(factor, Z, Y, chosen, ridge):
    factor, k = jax.device_get(factor), len(chosen)
    rows = Z[:, chosen].T @ Z
    rows[np.arange(k), chosen] += ridge
    weights = np.linalg.solve(rows[:, chosen], Z[:, chosen].T @ Y)
    assert factor.columns.tolist() == chosen + [-1] * (len(factor.columns) - k)
    assert factor.rank == k
    assert_allclose(
        factor.rows[:k], np.linalg.solve(np.linalg.cholesky(rows[:, chosen]), rows), atol=1e-12
    )
    assert not factor.rows[k:].any()
    assert_allclose(jax.jit(type(factor).coefficients)(factor)[:k], weights, atol=1e-12)
    assert_allclose(factor.correlation, Y.T @ Z - weights.T @ rows, atol=1e-12)
    explained = (rows * np.linalg.solve(rows[:, chosen], rows)).sum(axis=0)
    assert_allclose(factor.remaining, 1 + ridge - explained, atol=1e-12)


def grow(Z, Y, tiles, ridge=0.0, **options):
    factor = cholesky_start(Y.T @ Z, np.ones(Z.shape[1]), capacity=5, ridge=ridge)
    for tile in map(np.array, tiles):
        factor, added, _ = cholesky_add(factor, tile, Z[:, tile].T @ Z, **options)
    return factor, added.tolist()


# The wider matrix is rotated in tiles, of which the last overlaps the one before.
@pytest.mark.sweep
@pytest.mark.parametrize(("p", "ridge"), [(9, 0.0), (9, 0.3), (210_001, 0.0)])
def test_adding_and_removing_equal_a_fresh_fit(p, ridge):
    Z, Y = unit_columns(12, p), np.random.default_rng(2).normal(size=(12, 2))
    factor, _ = grow(Z, Y, [[6, -1, 1], [8, 0, 5]], ridge)
    assert_is_the_fit(factor, Z, Y, [6, 1, 8, 0, 5], ridge)
    factor = cholesky_remove(factor, np.array([True, False, True, False, False]))
    assert_is_the_fit(factor, Z, Y, [1, 0, 5], ridge)


def test_dependent_columns_and_those_past_the_capacity_or_rank_are_not_added():
    Z, Y = unit_columns(12, 9), np.random.default_rng(2).normal(size=(12, 2))
    factor, added = grow(Z, Y, [[0, 1, -1], [4, 3, 2]])
    assert added == [True, False, True]
    assert_is_the_fit(factor, Z, Y, [0, 1, 4, 2], 0)
    assert grow(Z, Y, [[0, 1, 2], [4, 5, 6]])[1] == [True, True, False]
    assert grow(Z, Y, [[0, 1, 2]], max_rank=1)[1] == [True, False, False]
