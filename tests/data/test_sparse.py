"""What SciPy can hand over, and what must not happen to it."""

import jax
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from jaxsel import anytime
from jaxsel._core.compiling import compiled
from jaxsel.linalg import as_matrix, shard_rows
from tests.toys import toy

X, y = (toy()[0] + 1) / 2, toy()[1]
to_dense = compiled()(lambda matrix: matrix.take(np.arange(matrix.shape[1], dtype=np.int32)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["array", "matrix"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_every_format_is_centred_implicitly(layout, kind):
    path = jax.device_get(anytime.fit(getattr(scipy.sparse, f"{layout}_{kind}")(X), y))
    assert path.order.tolist() == [0, 2, -1, -1]
    assert_allclose(path.coefficients(), [6, 0, -4, 0], atol=1e-12)
    assert_allclose(path.intercept[-1], 4)


@pytest.mark.parametrize("make", [scipy.sparse.csr_array, scipy.sparse.csc_array])
def test_unsorted_and_duplicate_indices_and_stored_zeros_are_read_and_left_alone(make):
    arrays = [2.0, 1, 0, 3, 5, -5, 7], [2, 0, 1, 2, 1, 1, 0], [0, 4, 6, 7]
    messy = make(arrays, shape=(3, 3))
    dense = np.array([[1, 0, 5], [0, 0, 0], [7, 0, 0]])
    assert_array_equal(to_dense(as_matrix(messy)), dense if messy.format == "csr" else dense.T)
    assert (messy.data.tolist(), messy.indices.tolist(), messy.indptr.tolist()) == arrays


def test_dtypes_follow_the_dense_rules_and_an_empty_matrix_is_zeros():
    for given, used in [(bool, np.float64), (np.uint8, np.float64), (np.float32, np.float32)]:
        assert as_matrix(scipy.sparse.csr_array(X.astype(given))).dtype == used
    assert not np.any(to_dense(as_matrix(scipy.sparse.csr_array((300, 300)))))
    with pytest.raises(TypeError, match="real numbers"):
        as_matrix(scipy.sparse.csr_array(1j * X))
    with pytest.raises(ValueError, match="must have shape"):
        as_matrix(scipy.sparse.coo_array(y))


@pytest.mark.slow
def test_a_matrix_passes_through_jit_vmap_and_grad():
    def first_slope(y, matrix):
        return anytime.fit(matrix, y, max_steps=2).coefficients()[0]

    slopes, gradients = compiled()(jax.vmap(jax.value_and_grad(first_slope), (0, None)))(
        np.stack([y, -y]), as_matrix(scipy.sparse.csr_array(X))
    )
    assert_allclose(slopes, [6, -6])
    assert_allclose(gradients, [toy()[0][:, 0] / 4] * 2, atol=1e-12)


@pytest.mark.exhaustive
def test_a_matrix_whose_dense_copy_would_take_320_gb_is_fitted():
    rng, n = np.random.default_rng(0), 200_000
    rows, columns = rng.integers(n, size=2 * n), np.arange(2 * n) // 2
    wide = scipy.sparse.csc_array((rng.normal(size=2 * n), (rows, columns)), shape=(n, n))
    path = anytime.fit(wide, wide[:, [7, 150_001]] @ np.array([3.0, -2]) + 1, max_steps=2)
    assert_allclose(path.coefficients()[np.array([7, 150_001])], [3, -2])


def test_sparse_rows_and_mismatched_targets_cannot_be_sharded():
    mesh = jax.make_mesh((1,), ("rows",))
    with pytest.raises(ValueError, match="must be a dense matrix"):
        shard_rows(scipy.sparse.csr_array(X), y, mesh=mesh)
    with pytest.raises(ValueError, match="each of the 8 rows of X"):
        shard_rows(X, y[:7], mesh=mesh)
