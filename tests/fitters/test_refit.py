"""Refits that set out from what earlier ones kept, against the conditions for a minimum."""

import jax
import numpy as np
import pytest
from scipy.optimize import linprog
from scipy.special import expit

from benchmarks.datasets import grid_precision, grid_rows, synthetic
from jaxsel import (
    AnytimeClassifier,
    FoBaClassifier,
    FoBaRegressor,
    Status,
    anytime,
    device_settings,
    foba,
    losses,
)
from jaxsel._core.numerics import take_padded
from jaxsel.fitters.refit import empty_fit, refit
from jaxsel.losses import log_det
from jaxsel.solvers.descent import Point
from jaxsel.solvers.newton import newton
from jaxsel.solvers.roots import InverseRoot


def logistic_slopes(X, y, coef, intercept, ridge):
    """Return the derivatives in the intercept and in the weights of standard columns in use."""
    residual = expit(X @ coef + intercept) - y
    return np.append(residual.mean(), (residual @ X / len(y) + ridge * coef)[coef != 0])


@pytest.mark.exhaustive
def test_every_prefix_of_a_long_logistic_path_is_a_minimum():
    X, y = synthetic(600, 80, 6, logistic=True)
    path = anytime.fit(X, y, loss="logistic", rule="auto", ridge=1e-3)
    assert path.n_steps == 80
    for step in range(1, 81):
        coef = np.zeros(80)
        coef[np.asarray(path.columns)] = path.coef[step]
        assert np.count_nonzero(coef) == step
        slopes = logistic_slopes(X, y, coef, float(path.centred_intercept[step]), 1e-3)
        np.testing.assert_allclose(slopes, 0, atol=1e-7)


@pytest.mark.exhaustive
def test_a_kept_hessian_survives_removals_and_longer_buffers():
    X, y = synthetic(3000, 120, 70, logistic=True)
    model = FoBaClassifier(ridge=1e-3, tol=2e-3).fit(X, y)
    assert model.support_.sum() > 64 and (model.path_.actions < 0).any()
    slopes = logistic_slopes(X, y, model.coef_[0], model.intercept_[0], 1e-3)
    np.testing.assert_allclose(slopes, 0, atol=1e-7)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("width", [1, 4], ids=["chain", "grid"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_large_graph_matches_the_sample_on_its_edges(width, dtype):
    X = grid_rows(2000, 60, width, dtype=dtype)
    path = foba.fit(X, loss="log_det", max_features=70)
    assert path.status == Status.SIZE_REACHED
    precision, sample = np.asarray(path.params, float), np.cov(X.T, bias=True)
    assert np.count_nonzero(np.triu(precision, 1)) == 70
    gaps = (np.linalg.inv(precision) - sample)[precision != 0]
    np.testing.assert_allclose(gaps, 0, atol=1e-9 if dtype == np.float64 else 3e-4)


@pytest.mark.exhaustive
def test_a_large_graph_takes_the_steps_of_plain_newton(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 40))
    for first in range(0, 40, 5):  # a sum looks tied to the common cause of its terms
        X[:, first + 1 : first + 4] += X[:, first : first + 1]
        X[:, first + 4] += X[:, first + 1 : first + 4].sum(axis=1) / 2

    found = foba.fit(X, loss="log_det", max_features=60, rule="gradient")
    monkeypatch.setattr(log_det, "_FEW_PARAMETERS", 10**6)
    with device_settings(most_operations=7e13):  # a setting of its own, so that it is traced again
        expected = foba.fit(X, loss="log_det", max_features=60, rule="gradient")
    assert (expected.actions < 0).any()
    np.testing.assert_array_equal(found.moved, expected.moved)
    np.testing.assert_allclose(found.values, expected.values, atol=1e-10)


@pytest.mark.exhaustive
def test_a_grid_is_refitted_without_newton(monkeypatch):
    def fails(_, start, __):
        return Point(start, np.nan, start, 0.0, None).as_solution(False)

    monkeypatch.setattr(log_det, "newton_cg", fails)
    X = grid_rows(2000, 60, 4)
    with device_settings(most_operations=9e13):  # a setting of its own, so that it is traced again
        path = foba.fit(X, loss="log_det", max_features=101)
    assert path.status == Status.SIZE_REACHED
    np.testing.assert_array_equal(path.params != 0, grid_precision(60, 4) != 0)


def test_newton_ends_where_unusable_data_leave_no_magnitude():
    def value(x):
        return jax.numpy.cosh(x - 1).sum()

    found = newton(value, jax.hessian(value), jax.numpy.zeros(2), np.ones(2, bool), np.nan)
    assert found.converged
    np.testing.assert_allclose(found.params, 1)


@pytest.mark.slow
def test_a_design_moved_to_other_columns_equals_one_read_anew():
    X, y = synthetic(300, 100, 5, logistic=True)
    objective, rng = losses.Logistic().bind(X, y, None, 1e-2, True), np.random.default_rng(0)
    fit, step = empty_fit(objective, 64), jax.jit(lambda *a: refit(objective, *a, 1.0, 3))
    for count in (30, 64, 10):
        columns = np.where(np.arange(64) < count, rng.permutation(100)[:64], -1).astype(np.int32)
        fit = step(fit, columns)
        design = np.vstack([np.ones(300), X.T[columns] * (columns >= 0)[:, None]])
        np.testing.assert_allclose(fit.kept.values, design, atol=1e-12)
        kept, present = fit.kept, np.diag(np.append(True, columns >= 0))
        gram = design[1:] @ design[1:].T / 300
        np.testing.assert_allclose(kept.gram, gram, atol=1e-12)
        P = kept.root.matrix
        np.testing.assert_allclose(P @ gram @ P.T, present[1:, 1:], atol=1e-10)
        hessian = design * np.asarray(kept.curvature.weights) @ design.T
        P, ridges = kept.curvature.root.matrix, np.diag(np.append(0, np.full(64, 1e-2)))
        np.testing.assert_allclose(P @ (hessian + ridges) @ P.T, present, atol=1e-10)


@pytest.mark.parametrize("tile", [1, 4])
def test_a_root_follows_additions_removals_and_copies(tile):
    rng = np.random.default_rng(0)
    Z = rng.normal(size=(40, 12)) * rng.uniform(0.01, 100, 12)
    Z[:, 11] = Z[:, 2] - Z[:, 5]

    @jax.jit
    def move(root, labels, A):
        return root.moved_to(labels, lambda slots: take_padded(A, slots), tile)

    root = InverseRoot.empty(7, float)
    for listed in (
        [2, 5, -1, 3, -1, -1, -1],
        [2, 5, -1, 3, 11, 0, 7],
        [2, 3, 11, 0, 7, -1, -1],
        [9, 3, 11, 0, 7, -1, 1],
        [-1] * 7,
    ):
        labels = np.array(listed, np.int32)
        columns = Z[:, labels] * (labels >= 0)[None]
        root = move(root, labels, A := columns.T @ columns)
        own = np.ix_(*[(labels >= 0) & ~((labels == 11) & (5 in listed))] * 2)
        expected = np.zeros((7, 7))
        expected[own] = np.linalg.inv(np.linalg.cholesky(A[own]))
        np.testing.assert_allclose(root.matrix, expected, atol=1e-10)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_long_logistic_path_passes_over_sums_of_its_columns(dtype):
    X, y = synthetic(1500, 70, 6, logistic=True)
    X = np.column_stack([X, X[:, :10] + X[:, 10:20]]).astype(dtype)
    path = anytime.fit(X, y.astype(dtype), loss="logistic", rule="omp")
    chosen = np.asarray(path.order[: path.n_steps])
    assert 64 <= len(chosen) == np.linalg.matrix_rank(X[:, chosen], tol=1e-2)


@pytest.mark.exhaustive
def test_a_kept_hessian_is_dropped_when_a_rare_indicator_loses_its_curvature():
    rng = np.random.default_rng(0)
    rng.normal(size=(1000, 90))
    effects, X = 1.5 * rng.normal(size=90), (rng.random((1000, 90)) < 0.01) * 1.0
    y, model = (
        rng.poisson(np.exp(X @ effects)) * 1.0,
        FoBaRegressor(loss="poisson", rule="gradient", max_features=64),
    )
    expected = model.fit(X, y).coef_
    np.testing.assert_allclose(model.fit(X.astype(np.float32), y).coef_, expected, atol=0.02)


@pytest.mark.exhaustive
def test_refits_of_ten_classes_converge_until_some_are_separated(shared_data):
    data, rows = shared_data("mfeat"), np.random.default_rng(1).permutation(2000)[:400]
    X, y = data["X"][rows, ::9], data["y"][rows]
    with pytest.warns(UserWarning, match="separable"):
        model = AnytimeClassifier(rule="omp", ridge=0.0).fit(X, y)
    Z = np.column_stack([np.ones(len(y)), model.transform(X)])
    # There is no minimum if some weights lower no row's margin over another class, and raise one.
    margins = np.einsum("nkc,nj->nkcj", np.eye(10)[y, None] - np.eye(10)[None], Z / Z.max(axis=0))
    margins = margins.reshape(10 * len(y), -1)
    best = linprog(-margins.sum(axis=0), -margins, np.zeros(len(margins)), bounds=(-1, 1))
    assert -best.fun > 1


@pytest.mark.exhaustive
def test_a_graph_of_nearly_equal_columns_keeps_gaining_in_float32():
    rng = np.random.default_rng(5)
    X = 0.05 * rng.normal(size=(400, 60)) + rng.normal(size=(400, 1))
    options = {"loss": "log_det", "max_features": 90}
    exact = foba.fit(X, rule="gradient", **options)
    for rule in ("gradient", "auto"):
        rough = foba.fit(X.astype(np.float32), rule=rule, **options)
        assert rough.status == Status.SIZE_REACHED
        assert rough.loss[90] < exact.loss[90] + 0.5


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_total_beside_its_parts_ends_a_large_graph(dtype):
    X = np.random.default_rng(0).normal(size=(400, 60))
    X[:, 1:] += 0.7 * X[:, :-1]
    X[:, 9] = X[:, 20] + X[:, 30]
    path = foba.fit(X.astype(dtype), loss="log_det", max_features=90)
    assert path.status == Status.SINGULAR
    assert np.count_nonzero(np.asarray(path.params)[[9, 9, 20], [20, 30, 30]]) == 2
