"""Both views of dense and of sparse storage, against an explicitly standardised matrix."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from jaxsel import device_settings
from jaxsel._core.compiling import compiled
from jaxsel._core.status import Status
from jaxsel.linalg import as_matrix, gram_view, rows_view
from jaxsel.linalg.routes import take_route

COLUMNS = np.array([4, -1, 0, 2], np.int32)
BLOCKS = np.array([[0, 3, 5], [4, 1, -1]], np.int32)


@pytest.fixture(autouse=True, params=["cpu", "accelerator"])
def _block_sizes(request):
    """Run with both kinds of block sizes, in so little memory that an accelerator tiles too."""
    with device_settings(like=request.param, memory_bytes=2**29):
        yield


def problem(n, p):
    """Return columns from empty to full, the first with a huge mean and the second constant."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, p)) * (rng.random((n, p)) < rng.random(p) ** 6)
    X[:, 0], X[:, 1], X[:, 2] = 1e6 + rng.normal(size=n), 3, 0
    X[:, 4] = (5 + rng.normal(size=n)) * (rng.random(n) < 0.8)
    return X, rng.normal(size=(n, 2)) + X[:, 4:5], rng.integers(0, 3, n).astype(float)


def standardised(X, w, centre):
    C = X - np.average(X, axis=0, weights=w) * centre
    scale = np.sqrt(w @ C**2)
    return C / np.where(scale > 1e-9, scale, np.inf)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("store", "n", "p", "centre"),
    [
        (np.asarray, 5501, 401, True),  # in tiles of rows, with a halved Gram product
        (np.asarray, 41, 13001, False),  # in tiles of columns
        (scipy.sparse.csr_array, 601, 501, True),  # in several buckets
        (scipy.sparse.csr_array, 30, 6, False),
    ],
)
def test_views_equal_products_of_the_standardised_matrix(store, n, p, centre):
    X, Y, weights = problem(n, p)

    @compiled()
    def read(matrix, Y, weights):
        view = gram_view(matrix, Y, weights=weights, fit_intercept=centre)
        return {
            "take": view.rows.take(COLUMNS),
            "columns": view.columns(COLUMNS),
            "blocks": view.blocks(BLOCKS),
            "correlate": view.rows.correlate(Y),
            "targets": view.targets.correlation * view.targets.scale,
            "few": view.restrict(COLUMNS).gram,
            "gram": view.store().gram if p < 1000 else None,
            "rank": view.scaling.max_rank,
        }

    got, w = read(as_matrix(store(X)), Y, weights), weights / weights.sum()
    Z = np.pad(standardised(X, w, centre), ((0, 0), (0, 1)))  # the padding -1 reads the zeros
    expected = {
        "take": Z[:, COLUMNS],
        "columns": (Z[:, COLUMNS].T * w) @ Z[:, :p],
        "blocks": [(Z[:, block].T * w) @ Z[:, block] for block in BLOCKS],
        "correlate": (Y.T * w) @ Z[:, :p],
        "targets": ((Y - centre * (w @ Y)).T * w) @ Z[:, :p],
        "few": (Z[:, COLUMNS].T * w) @ Z[:, COLUMNS],
        "rank": np.count_nonzero(weights) - centre,
    }
    if p < 1000:
        expected["gram"] = (Z[:, :p].T * w) @ Z[:, :p]
    for name, value in expected.items():
        assert_allclose(got[name], value, atol=1e-8, err_msg=name)


@pytest.mark.sweep
@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.csc_array])
def test_mapping_over_columns_sees_the_mass_of_every_value(store):
    X, _, weights = problem(601, 501)
    X[7, 3] = np.nan
    mass, cuts = np.eye(3)[np.arange(601) % 3] * weights[:, None] / 7, np.linspace(-1, 1, 501)

    def count(values, mass, cut):
        return {"below": (values <= cut) @ mass, "zero": (values == 0) @ mass}

    got = compiled()(lambda X, mass: X.map_columns(count, mass, jnp.asarray(cuts), entry_size=16))(
        as_matrix(store(X)), mass
    )
    assert_allclose(got["below"], (cuts >= X).T @ mass, atol=1e-12)
    assert_allclose(got["zero"], (X == 0).T @ mass, atol=1e-12)
    assert_array_equal(got["zero"] > 0, (X == 0).T @ mass > 0)


@pytest.mark.sweep
@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.csr_array])
def test_float32_keeps_its_digits_in_any_unit_and_with_large_means(store):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20000, 5)) * [1e-25, 1e25, 1, 1, 1] + [0, 0, 1e4, 0, 1e4]
    X[:, 3], X[0, 4] = X[:, 3] > 0.5, 0
    X = X.astype(np.float32)
    with jax.enable_x64(False):
        gram = rows_view(store(X)).gram()
    assert gram.dtype == np.float32
    assert_allclose(gram, np.corrcoef(X.astype(float).T), atol=1e-5)


@pytest.mark.parametrize("store", [np.asarray, scipy.sparse.csr_array])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_becomes_a_status(store, value):
    X = problem(30, 6)[0]
    X[3, 5] = value
    assert rows_view(store(X)).scaling.status == Status.NON_FINITE


def test_a_vmap_over_targets_forms_one_gram_matrix():
    def gram(X, y):
        return take_route(gram_view(X, y), "gram", 1).gram

    shared = jax.vmap(gram, in_axes=(None, 0), out_axes=None)  # raises if it differs by lane
    assert jax.eval_shape(shared, np.ones((30, 6)), np.ones((4, 30))).shape == (6, 6)


@pytest.mark.slow
def test_only_the_wanted_columns_are_updated():
    X = np.random.default_rng(0).normal(size=(10, 50))
    wanted, mass = np.arange(50) % 7 == 3, jnp.ones((10, 1))
    with device_settings(tile_elements=480):
        found = as_matrix(X).update_columns(
            lambda x, mass, add: x @ mass[:, 0] + add, mass, wanted, jnp.zeros(50), jnp.arange(50)
        )
    assert_allclose(found[wanted], (X.sum(axis=0) + np.arange(50))[wanted])
    assert_array_equal(found[~wanted], 0)
