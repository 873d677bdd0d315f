"""Sparse coding against scikit-learn's OMP and SciPy's non-negative least squares."""

import jax
import numpy as np
import pytest
from scipy.optimize import nnls
from sklearn.datasets import load_sample_image
from sklearn.linear_model import orthogonal_mp

from jaxsel import Status, anytime
from jaxsel.anytime import pursuit, sparse_code

pytestmark = pytest.mark.xdist_group("sparse-code")
both_routes = pytest.mark.parametrize("route", ["gram", "residuals"])


def problem(n=24, p=60, batch=40, seed=0):
    rng = np.random.default_rng(seed)
    D = rng.normal(size=(n, p)) + 0.7 * rng.normal(size=(n, 1))
    return D / np.linalg.norm(D, axis=0), rng.normal(size=(batch, n))


@pytest.mark.sweep
@both_routes
def test_equals_scikit_learn_whatever_the_units(route):
    D, Y = problem()
    expected, norms = orthogonal_mp(D, Y.T, n_nonzero_coefs=8).T, np.geomspace(1e-170, 1e170, 60)
    codes = sparse_code(D, Y, max_atoms=8, route=route)
    np.testing.assert_allclose(codes.dense(), expected, atol=1e-11)
    np.testing.assert_allclose(codes.residual, Y - expected @ D.T, atol=1e-11)
    assert (codes.status == Status.SIZE_REACHED).all()
    scaled = sparse_code(D * norms, Y * 1e-30, max_atoms=8, route=route)
    np.testing.assert_allclose(np.asarray(scaled.dense()) * norms * 1e30, expected, atol=1e-11)


@pytest.mark.slow
@pytest.mark.sweep
@both_routes
def test_each_signal_stops_at_its_own_tolerance(route):
    (D, Y), tol = problem(), np.linspace(1, 8, 40)
    tol[0] = 1e3
    codes = sparse_code(D, Y, max_atoms=20, tol=tol, route=route)
    expected = [orthogonal_mp(D, y, tol=own) for y, own in zip(Y[1:], tol[1:], strict=True)]
    np.testing.assert_allclose(codes.dense(), [np.zeros(60), *expected], atol=1e-11)
    assert (codes.status == Status.THRESHOLD).all() and len(
        set((codes.atoms >= 0).sum(1).tolist())
    ) > 4


@pytest.mark.slow
@pytest.mark.sweep
@both_routes
def test_positive_values_are_the_non_negative_fit(route):
    rng = np.random.default_rng(0)
    D, Y = rng.random((24, 16)) ** 2, rng.random((40, 24)) ** 2
    D[:, 0] = D[:, 1:].mean(axis=1) + 0.05 * D[:, 0]  # the best alone, and often of no use later
    whole = sparse_code(D, Y, max_atoms=16, positive=True, route=route)
    np.testing.assert_allclose(whole.dense(), [nnls(D, y)[0] for y in Y], atol=1e-10)
    first = np.argmax(Y @ D / np.linalg.norm(D, axis=0), axis=1)
    assert (whole.atoms[:, 0] != first).any()  # so some atoms had to leave again
    few = sparse_code(D, Y, max_atoms=4, positive=True, route=route)
    for y, atoms, values in zip(Y, np.asarray(few.atoms), np.asarray(few.values), strict=True):
        np.testing.assert_allclose(values[atoms >= 0], nnls(D[:, atoms[atoms >= 0]], y)[0])
    assert ((few.atoms >= 0).sum(axis=1) == (whole.atoms >= 0).sum(axis=1).clip(max=4)).all()


@pytest.mark.exhaustive
@both_routes
@pytest.mark.parametrize("positive", [False, True])
def test_float32_finds_faint_atoms_and_keeps_the_residuals_digits(route, positive):
    D = problem(n=64, p=128)[0].astype(np.float32)
    faint = np.float32([1e-2, 1e-3, 1e-4])
    Y = D[:, 5] + faint[:, None] * D[:, 77]
    codes = sparse_code(D, Y, max_atoms=4, positive=positive, route=route)
    assert codes.values.dtype == np.float32 and codes.atoms.tolist() == [[5, 77, -1, -1]] * 3
    np.testing.assert_allclose(codes.values[:, 1], faint, rtol=2e-3)
    assert (codes.status == Status.NO_GAIN).all()
    left = sparse_code(D, Y, max_atoms=4, tol=1e-3, positive=positive, route=route).residual
    exact = np.linalg.lstsq(D[:, [5]].astype(float), Y.T.astype(float))[1]
    np.testing.assert_allclose(np.square(left).sum(axis=1), exact, rtol=2e-3)


@pytest.mark.sweep
@both_routes
def test_useless_atoms_and_bad_signals_spoil_nothing(route):
    D, Y = problem()
    D[:, 3:] = np.tile(D[:, :3], 19) * (np.arange(57) % 2)
    Y[0], Y[1, 2] = 0, np.nan
    codes = sparse_code(D, Y, max_atoms=8, route=route)
    assert codes.status.tolist() == [Status.NO_GAIN, Status.NON_FINITE] + [Status.NO_GAIN] * 38
    assert (codes.atoms[:2] == -1).all() and ((codes.atoms[2:] >= 0).sum(axis=1) == 3).all()
    fit = np.linalg.lstsq(D[:, :3], Y[2:].T)[0].T @ D[:, :3].T
    np.testing.assert_allclose(codes.residual[2:], Y[2:] - fit, atol=1e-12)


@pytest.mark.exhaustive
def test_gradients_are_those_of_least_squares_on_the_atoms():
    D, Y = problem()
    codes = sparse_code(D, Y, max_atoms=8)
    found = jax.grad(lambda *a: (sparse_code(*a, max_atoms=8).residual ** 2).sum(), (0, 1))(D, Y)
    np.testing.assert_allclose(found[0], -2 * codes.residual.T @ codes.dense(), atol=1e-9)
    np.testing.assert_allclose(found[1], 2 * codes.residual, atol=1e-9)


def coherent_problem():
    """Atoms and signals that are nearly constant, as raw patches of an image are."""
    rng = np.random.default_rng(0)
    return np.float32(1 + 0.01 * rng.normal(size=(12, 40))), np.float32(rng.normal(size=(300, 12)))


@pytest.mark.slow
@pytest.mark.sweep
@both_routes
def test_no_more_atoms_than_a_signal_has_entries(route):
    image = load_sample_image("china.jpg").mean(axis=2, dtype=np.float32)
    corners = np.random.default_rng(0).integers(0, 400, (168, 2))
    patches = np.stack([image[i : i + 8, j : j + 8].ravel() for i, j in corners])
    codes = sparse_code(patches[24:].T, patches[:24], max_atoms=80, route=route)
    assert (codes.atoms >= 0).sum(axis=1).max() == 64 and (codes.status == Status.NO_GAIN).all()


@pytest.mark.slow
@pytest.mark.parametrize("unit", [1, 1e20, 1e-25])
def test_float32_gradients_on_coherent_atoms_whatever_their_units(unit):
    D, Y = coherent_problem()
    D *= np.float32(unit)

    def total(Y):
        # The last atoms are chosen at the rounding floor, so another program may pick others.
        codes = sparse_code(D, Y, max_atoms=16)
        return (codes.values * unit).sum(), codes

    found, codes = jax.grad(total, has_aux=True)(Y)
    for own, atoms in zip(np.asarray(found), np.asarray(codes.atoms), strict=True):
        inverse = np.linalg.pinv(D[:, atoms[atoms >= 0]].astype(float) / unit)
        np.testing.assert_allclose(own, inverse.sum(axis=0), atol=1e-5 * abs(inverse).max())


@pytest.mark.slow
def test_many_tiles_of_signals():
    D, Y = problem(batch=1500)
    expected = orthogonal_mp(D, Y[-200:].T, n_nonzero_coefs=8).T
    np.testing.assert_allclose(sparse_code(D, Y, max_atoms=8).dense()[-200:], expected, atol=1e-11)


def test_a_large_dictionary_gets_no_square_array():
    shapes = [jax.ShapeDtypeStruct(shape, np.float32) for shape in ((768, 16384), (4096, 768))]
    text = jax.jit(lambda D, Y: sparse_code(D, Y, max_atoms=16)).lower(*shapes).as_text()
    assert "16384x16384" not in text and "4096x16384" not in text


def test_a_vmap_over_targets_shares_one_gram_matrix():
    def program(batch):
        def orders(D, Y):
            return jax.vmap(lambda y: anytime.fit(D, y, rule="omp", max_steps=4).order)(Y)

        return str(jax.make_jaxpr(orders)(np.ones((64, 700)), np.ones((batch, 64))))

    assert "[700,700]" in program(100) and "[700,700]" not in program(2)


def test_mistakes_are_named():
    D, Y = problem()
    for arguments, options, words in [
        ((D, Y.T), {}, r"Y has shape .* but needs shape \(signals, 24\)"),
        ((D, Y[0, 1:]), {}, "a signal in each row"),
        ((D[0], Y), {}, "D has shape"),
        ((D, Y), {"tol": -1}, "tol must be non-negative"),
        ((D, Y), {"tol": [1, 2]}, "one for each signal"),
        ((D, Y), {"max_atoms": 0}, "max_atoms must be"),
    ]:
        with pytest.raises(ValueError, match=words):
            sparse_code(*arguments, **{"max_atoms": 2} | options)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("route", ["gram", "residuals"])
def test_leading_axes_and_exclusions_equal_coding_each_signal_on_the_rest(route, monkeypatch):
    monkeypatch.setattr(pursuit, "_SMALL_DICTIONARY", 0)  # read in place, as a vocabulary is
    rng = np.random.default_rng(0)
    D, Y = rng.normal(size=(12, 31)), rng.normal(size=(2, 3, 12))
    masks = rng.random((2, 3, 31)) < 0.5
    for exclude in (masks, masks[:, :1], masks[0, 0]):
        codes = anytime.sparse_code(D, Y, max_atoms=4, exclude=exclude, route=route)
        assert codes.status.shape == (2, 3) and codes.dense().shape == (2, 3, 31)
        for index in np.ndindex(2, 3):
            allowed = ~np.broadcast_to(exclude, masks.shape)[index]
            norms = np.linalg.norm(D, axis=0)[allowed]
            expected = np.zeros(31)
            expected[allowed] = (
                orthogonal_mp(D[:, allowed] / norms, Y[index], n_nonzero_coefs=4) / norms
            )
            np.testing.assert_allclose(codes.dense()[index], expected, atol=1e-9)
    one = anytime.sparse_code(D, Y[0, 0], max_atoms=4, exclude=np.flatnonzero(exclude), route=route)
    np.testing.assert_allclose(one.dense(), codes.dense()[0, 0], atol=1e-9)
    with pytest.raises(ValueError, match="exclude must be a boolean mask"):
        anytime.sparse_code(D, Y, max_atoms=4, exclude=masks[0])
