"""Moments of chunks, against NumPy on all rows at once."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from jaxsel import anytime, boosting, foba
from jaxsel._core.compiling import compiled
from jaxsel._core.status import Status
from jaxsel.linalg import gram_view, moments

rng = np.random.default_rng(0)
X = rng.normal(size=(120, 6)) + np.linspace(0, 3, 120)[:, None]
X[:, 3], X[:, 5] = np.arange(120) >= 50, 2.0  # constant within each chunk, and constant throughout
y = X[:, :4] @ [3, 0, -2, 4] + rng.normal(size=120)
weights = rng.integers(0, 3, 120).astype(float)
CHUNKS = [slice(0, 50), slice(50, 51), slice(51, 100), slice(100, 120)]


def parts(X=X, y=y):
    return [moments(X[rows], y[rows], weights=weights[rows]) for rows in CHUNKS]


def streamed(X=X, y=y):
    a, b, c, d = parts(X, y)
    return a.merge(b).merge(c).merge(d)


def assert_summarises_all_rows(summary):
    both = np.column_stack([X, y])
    assert_allclose(summary.mean, np.average(both, axis=0, weights=weights))
    assert_allclose(summary.covariance, np.cov(both.T, aweights=weights, ddof=0), atol=1e-12)
    assert summary.total_weight == weights.sum()


def test_any_order_of_merging_gives_the_moments_of_all_rows():
    a, b, c, d = parts()
    assert_summarises_all_rows(streamed())
    assert_summarises_all_rows(d.merge(b).merge(c.merge(a)))
    left, right = (jax.tree.map(lambda *x: np.stack(x), *pair) for pair in [(a, b), (c, d)])
    halves = jax.vmap(type(a).merge)(left, right)
    first, second = (jax.tree.map(lambda x, i=i: np.asarray(x)[i], halves) for i in (0, 1))
    assert_summarises_all_rows(first.merge(second))


def test_chunks_may_be_sparse_or_without_weight():
    nothing = moments(1e30 * X[:50], y[:50], weights=np.zeros(50))
    summary = nothing.merge(nothing).add(X[:50], y[:50], weights[:50])
    summary = summary.add(scipy.sparse.coo_array(X[50:]), y[50:], weights[50:]).merge(nothing)
    assert_summarises_all_rows(summary)
    assert gram_view(nothing).scaling.status == Status.INVALID_INPUT


@pytest.mark.parametrize("fit_intercept", [True, False])
def test_anytime_on_moments_is_least_squares_on_the_rows(fit_intercept):
    path = anytime.fit(streamed(), max_steps=4, fit_intercept=fit_intercept)
    assert {0, 2, 3} <= set(path.order.tolist())
    design = np.column_stack([X[:, path.order], np.full(120, float(fit_intercept))])
    root = np.sqrt(weights)
    expected = np.linalg.lstsq(design * root[:, None], y * root)[0]
    assert_allclose([*np.asarray(path.coef)[-1], path.intercept[-1]], expected, atol=1e-10)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "options"), [(foba, {"max_features": 3}), (boosting, {"n_steps": 30})]
)
def test_other_families_predict_as_from_the_rows(family, options):
    whole = family.fit(X, y, weights=weights, **options)
    assert_allclose(family.predict(family.fit(streamed(), **options), X), family.predict(whole, X))


@pytest.mark.exhaustive
def test_the_gradient_passes_through_a_column_that_is_constant_in_every_chunk():
    def slope(X, y):
        first, second = moments(X[:50], y[:50]), moments(X[50:100], y[50:100])
        view = gram_view(first.merge(second))
        return view.targets.correlation[0, 3] * view.targets.scale * view.scaling.inverse_scale[3]

    def plain(X, y):
        x = X[:100, 3] - X[:100, 3].mean()
        return x @ y[:100] / jnp.square(x).sum()

    got, expected = (compiled()(jax.grad(f, (0, 1)))(X, y) for f in (slope, plain))
    assert_allclose(np.column_stack(got), np.column_stack(expected), atol=1e-12)


@pytest.mark.exhaustive
def test_float32_errors_do_not_grow_with_twenty_million_rows_of_large_means_or_odd_units():
    scale, level = np.array([1, 1, 1e-25, 1e25, 1, 1]), np.array([1e4, -1e5, 0, 0, 0, 0])
    rows = (X * scale + level).astype(np.float32)
    heavy = np.full(120, 101, np.float32)
    with jax.enable_x64(False):
        chunks = [moments(rows[part], y[part], weights=heavy[part]) for part in CHUNKS]
        summary = chunks[0]
        for number in range(1, 4 * 1700):
            summary = summary.merge(chunks[number % 4])
        view = gram_view(summary)
    exact = rows[:, :5].astype(float)
    assert view.gram.dtype == np.float32
    assert summary.total_weight == 1700 * 120 * 101
    assert_allclose(np.asarray(view.gram)[:5, :5], np.corrcoef(exact.T), atol=1e-6)
    assert_allclose(np.asarray(view.scaling.inverse_scale), [*1 / exact.std(axis=0), 0], rtol=1e-6)
    assert_allclose(np.asarray(summary.mean)[:5], exact.mean(axis=0), rtol=3e-7)


def spoilt(array, index, value):
    array = array[:9].copy()
    array[index] = value
    return array


@pytest.mark.parametrize(
    ("chunk", "message"),
    [
        ((X[:9, :5], y[:9]), "X has 5 columns, but earlier chunks had 6"),
        ((X[:9], y[:8]), "y has shape"),
        ((X[:9], X[:9, :2]), "2 columns of y"),
        ((X[:0], y[:0]), "both at least 1"),
        ((spoilt(X, (3, 4), np.nan), y[:9]), "column 4 holds NaN"),
        ((spoilt(X, (8, 1), np.inf), y[:9]), "column 1 holds NaN or infinity"),
        ((X[:9], spoilt(y, 0, np.nan)), "y holds NaN"),
        ((X[:9], y[:9], spoilt(weights, 2, -1)), r"weights\[2\] is -1"),
    ],
)
def test_a_bad_chunk_is_named_and_leaves_the_moments_usable(chunk, message):
    summary = streamed()
    with pytest.raises(ValueError, match=f"^chunk 4: .*{message}"):
        summary.add(*chunk)
    assert_summarises_all_rows(summary)


def test_a_bad_traced_chunk_becomes_a_status():
    summary = jax.jit(type(streamed()).add)(streamed(), spoilt(X, (0, 0), np.nan), y[:9])
    assert_array_equal(anytime.fit(summary, max_steps=4).status, Status.NON_FINITE)


def test_moments_are_refused_where_rows_are_needed():
    with pytest.raises(TypeError, match="needs the rows"):
        anytime.fit(streamed(), y > 0, loss="logistic")
    with pytest.raises(ValueError, match="already hold y"):
        anytime.fit(streamed(), y)
    with pytest.raises(ValueError, match="cannot merge"):
        streamed().merge(streamed().replace(is_vector=False))
