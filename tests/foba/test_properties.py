"""What holds for any correct FoBa, its guarantees, and its behaviour on bad input."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import comb

from jaxsel import Status, foba
from jaxsel._data.views import gram_view
from jaxsel.fitters.solutions import refit_each
from tests.reference import foba as reference
from tests.toys import H

N, P = 200, 10


def problem(seed):
    X, signal, rng = reference.misleading(seed, N, P)
    return X, reference.targets("squared", signal, rng)


@pytest.mark.slow
def test_worked_case():
    X, y = np.array([[1, 0, 2 / 3], [0, 1, 2 / 3], [0, 0, 1 / 3]]), np.array([3.0, 2, 0])
    path = foba.fit(X, y, max_features=2, fit_intercept=False)
    assert (path.actions * (path.moved + 1))[:5].tolist() == [3, 1, 2, -3, 0]
    np.testing.assert_allclose(3 * path.values[:5], [6.5, 17 / 18, 0.4, 0, 0], atol=1e-12)
    np.testing.assert_allclose(path.params, [3, 2, 0], atol=1e-12)
    forward = foba.fit(X, y, max_features=2, fit_intercept=False, backward=False)
    assert forward.support.tolist() == [True, False, True]
    assert 3 * forward.value == pytest.approx(0.4)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_invariants_of_a_run_stopped_by_its_threshold(seed):
    (X, y), tol = problem(seed), 0.03
    Z, scale = reference.standardise(X, None)
    path = foba.fit(X, y, tol=tol, rule="gradient")
    assert path.status == Status.THRESHOLD

    def fit(chosen):
        weights = np.zeros(P)
        weights[chosen] = np.linalg.lstsq(Z[:, chosen], y - y.mean())[0]
        return weights, Z.T @ (y - y.mean() - Z @ weights) / N

    chosen, gains, values = [], [], np.asarray(path.values)
    for step in range(int(path.n_steps)):
        feature, potential = int(path.moved[step]), values[step] + sum(gains) / 2
        if path.actions[step] > 0:
            gains.append(values[step] - values[step + 1])
            assert gains[-1] >= fit(chosen)[1][feature] ** 2 / 2 - 1e-12
            chosen.append(feature)
            assert fit(chosen)[0][feature] ** 2 / 2 >= gains[-1] - 1e-12
        else:
            chosen.remove(feature)
            gains.pop()
        assert chosen and values[step + 1] + sum(gains) / 2 < potential

    weights, gradient = fit(chosen)
    assert path.order[: len(chosen)].tolist() == chosen and path.size == len(chosen)
    np.testing.assert_allclose(path.params * scale, weights, rtol=1e-9)
    assert np.abs(gradient).max() < tol and min(weights[chosen] ** 2) / 2 >= gains[-1] / 2

    by_objective = foba.fit(X, y, tol=tol**2 / 2, rule="objective")
    np.testing.assert_array_equal(by_objective.moved, path.moved)


@pytest.mark.slow
def test_orthonormal_columns_give_hard_thresholding():
    rng = np.random.default_rng(0)
    X = np.linalg.qr(np.column_stack([np.ones(N), rng.normal(size=(N, P))]))[0][:, 1:] * N**0.5
    y = X @ rng.normal(size=P) + rng.normal(size=N)
    path, products = foba.fit(X, y, tol=0.6), X.T @ y / N
    assert (path.actions >= 0).all() and 0 < path.size < P
    np.testing.assert_allclose(path.params, products * (np.abs(products) > 0.6), atol=1e-12)


@pytest.mark.exhaustive
@pytest.mark.parametrize("rule", ["gradient", "objective"])
def test_guarantees(rule):
    n, p, sparsity, missed = 256, 100, 2, []
    for seed, weak in itertools.product(range(3), (0.05, 0.3, 3.0)):
        rng = np.random.default_rng(seed)
        X = np.linalg.qr(rng.normal(size=(n, p)))[0] + 0.002 * rng.normal(size=(n, p))
        X *= n**0.5 / np.linalg.norm(X, axis=0)  # so the mean loss has L = 1
        y = 5 * X[:, 3] + weak * X[:, 70] + 0.1 * rng.normal(size=n)
        gram, products = X.T @ X / n, X.T @ y / n
        m, most = np.linalg.eigvalsh(gram)[[0, -1]]
        s = sparsity + 1 + int((sparsity + 1) * ((np.sqrt(most / m) + 1) * 2 / m) ** 2)
        assert s <= n

        def loss(params, X=X, y=y):
            return np.mean((X @ params - y) ** 2) / 2

        pairs = np.array(list(itertools.combinations(range(p), sparsity)))
        fits = np.linalg.solve(gram[pairs[:, :, None], pairs[:, None]], products[pairs, None])[
            ..., 0
        ]
        winner, best = np.argmax(np.sum(fits * products[pairs], axis=1)), np.zeros(p)
        best[pairs[winner]] = fits[winner]
        noise = np.abs(gram @ best - products).max()
        if rule == "gradient":
            tol = 1.01 * 8**0.5 * noise / m
            level, distance, excess = 8**0.5 * tol / m, 8 * tol**2 / m**2, tol**2 / m
        else:
            tol = 1.01 * 4 * noise**2 / m**2
            level, distance, excess = 4 * tol**0.5 / m, 16 * tol / m**2, 2 * tol / m

        path = foba.fit(X, y, tol=tol, rule=rule, fit_intercept=False)
        found, params = np.asarray(path.support), np.asarray(path.params)
        absent = (best != 0) & ~found
        count = np.sum(absent & (np.abs(best) < level))
        assert np.sum((params - best) ** 2) <= distance * count + 1e-18
        assert loss(params) - loss(best) <= excess * count + 1e-14
        assert m**2 / 8 * np.sum(found & (best == 0)) <= absent.sum() <= 2 * count
        assert path.size <= s - sparsity
        missed.append(count)
    assert min(missed) == 0 < max(missed)


@pytest.mark.slow
def test_the_extended_bic_picks_the_size():
    X, y = problem(0)
    path = foba.fit(X, y)
    sizes = np.arange(P + 1)
    criterion = N * np.log(path.loss) + sizes * np.log(N) + 2 * np.log(comb(P, sizes))
    np.testing.assert_allclose(np.diff(path.criterion), np.diff(criterion), atol=1e-8)
    assert path.status == Status.CRITERION and np.flatnonzero(path.support).tolist() == [0, 1, 2, 3]


@pytest.mark.exhaustive
def test_the_buffer_grows_unless_it_is_fixed():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 300))
    y = X[:, :52].sum(axis=1) + 0.1 * rng.normal(size=400)
    path = foba.fit(X, y)
    assert path.support[:52].all() and path.status == Status.CRITERION
    assert foba.fit(X, y, buffer_size=48).status == Status.BUFFER_FULL


@pytest.mark.slow
def test_a_cap_on_steps_is_reported():
    path = foba.fit(*problem(0), tol=1e-3, max_steps=2)
    assert path.status == Status.STEP_CAP and path.n_steps == 2


@pytest.mark.exhaustive
def test_gradient_after_an_early_stop():
    X = np.column_stack([H[:, 1:5], np.zeros(8), H[:, 1]])
    gradient = jax.jit(jax.grad(lambda X, y: foba.fit(X, y, max_features=4).params[0], (0, 1)))
    for noise in (0.5, 0):
        in_X, in_y = gradient(X, 5 + 3 * H[:, 1] - 2 * H[:, 3] + noise * H[:, 7])
        np.testing.assert_allclose(in_y, H[:, 1] / 8, atol=1e-12)
        assert np.isfinite(in_X).all()


@pytest.mark.slow
@pytest.mark.parametrize("columns", [[[0, -1], [1, 0]], [[9, -1], [1, 0]]])
def test_models_are_refitted_whether_or_not_they_share_their_columns(columns):
    X, y = problem(0)
    models, _ = jax.jit(refit_each)(gram_view(X, y), None, np.array(columns, np.int32))
    for own, coef in zip(np.array(columns), models.coef, strict=True):
        expected = np.linalg.lstsq((X - X.mean(axis=0))[:, own[own >= 0]], y)[0]
        np.testing.assert_allclose(coef[own >= 0], expected)


def _quadratic(params, curvature, target):
    return params @ curvature @ params / 2 - params @ target


@pytest.mark.exhaustive
def test_many_parameters_are_refitted_and_differentiated_without_a_hessian():
    rng = np.random.default_rng(0)
    root, target = rng.normal(size=(300, 150)), rng.normal(size=150)
    curvature = root.T @ root / 300

    def total(target):
        path = foba.minimize(
            _quadratic, 150, args=(curvature, target), max_features=2, always=np.arange(140)
        )
        return path.params.sum(), path

    gradient, path = jax.jit(jax.grad(total, has_aux=True))(target)
    used = np.asarray(path.support)
    inverse = np.linalg.inv(curvature[used][:, used])
    assert used.sum() == 142 and path.status == Status.SIZE_REACHED and not gradient[~used].any()
    np.testing.assert_allclose(path.params[used], inverse @ target[used], atol=1e-4)
    np.testing.assert_allclose(gradient[used], inverse.sum(axis=0), atol=1e-7)


def _awkward(params, reach, curvature):
    value = curvature * params @ params - params.sum()
    return jnp.where(jnp.abs(params).max() <= reach, value, jnp.nan)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("reach", "curvature", "status", "word"),
    [
        (-1.0, 1.0, Status.NON_FINITE, "NaN"),
        (0.1, 1.0, Status.NOT_CONVERGED, "NaN"),
        (np.inf, 0.0, Status.NOT_CONVERGED, "no minimum"),
    ],
)
def test_a_function_with_no_reachable_minimum_is_reported(reach, curvature, status, word):
    path = foba.minimize(_awkward, 3, args=(reach, curvature), max_features=2)
    assert path.status == status and word in status.message and path.n_steps <= 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rule": "best"}, "rule must be"),
        ({"loss": "hinge"}, "loss must be"),
        ({"max_features": -1}, "max_features"),
        ({"tol": 0}, "tol must be finite and positive"),
        ({"removal_share": 1}, "below 1"),
        ({"ridge": -1}, "ridge"),
        ({"loss": "logistic"}, "no valid target"),
        ({"loss": "poisson"}, "no valid target"),
        ({"loss": "log_det"}, "neither y nor a ridge"),
        ({"loss": "crf"}, r"needs shape \(sequences, steps, inputs\) for a CRF"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        foba.fit(*problem(0), **options)


def test_bad_functions_are_named():
    with pytest.raises(ValueError, match="max_features or tol"):
        foba.minimize(jnp.sum, 3)
    with pytest.raises(ValueError, match="must return a scalar"):
        foba.minimize(jnp.square, 3, max_features=1)
    with pytest.raises(TypeError, match="args must be a tuple"):
        foba.minimize(jnp.dot, 3, args=np.ones(3), max_features=1)
