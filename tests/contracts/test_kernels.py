import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.kernels import KERNELS, problem
from jaxsel import Status
from tests.contracts.tiers import marks_of

_QUICK = {"anytime-gram", "foba-gram", "boosting-linear", "etana-grid"}
_SLOW = {"anytime-blocks", "anytime-logistic", "anytime-relaxed", "anytime-codes", "foba-minimize"}


def over(kernels):
    cases = [pytest.param(k, id=k.name, marks=marks_of(k.name, _QUICK, _SLOW)) for k in kernels]
    return pytest.mark.parametrize("kernel", cases)


every_kernel = over(KERNELS)
every_differentiable_kernel = over([k for k in KERNELS if k.differentiable])


@functools.cache
def jitted(kernel):
    return jax.jit(kernel)


@functools.cache
def gradient(kernel):
    def score(X, y, weights, ridge):
        prediction, _ = kernel(X, y, weights, **({"ridge": ridge} if kernel.ridge else {}))
        return jnp.sum(jnp.sin(prediction + 1))

    moving = (0, 1, 2, 3) if kernel.targets == "real" else (0, 2, 3)
    return jax.jit(jax.value_and_grad(score, moving)), moving


def check_batch(kernel, alone, tolerance):
    """Two fits of a batch equal `alone`, beside a third whose weights are bad."""
    X, y, weights = problem(kernel.targets)
    others, bad = np.where(np.arange(48) % 5 == 1, 0, weights[::-1]), np.append(-1.0, weights[1:])
    found, statuses = jax.jit(jax.vmap(kernel, (None, None, 0)))(
        X, y, np.stack([weights, others, bad])
    )
    expected = [alone(X, y, own)[0] for own in (weights, others)]
    np.testing.assert_allclose(found[:2], expected, rtol=1e-5, atol=tolerance)
    assert statuses[2] == Status.INVALID_INPUT or not kernel.checks_weights


@every_kernel
def test_vmap_over_weights_equals_separate_fits(kernel):
    check_batch(kernel, jitted(kernel), 1e-7)


@pytest.mark.slow
@pytest.mark.sweep
@every_kernel
def test_vmap_in_float32_equals_separate_fits_without_jit(kernel):
    with jax.enable_x64(False):
        check_batch(kernel, kernel, 5e-3)


@every_kernel
def test_new_data_of_the_same_shape_traces_and_compiles_nothing(kernel, compilations):
    # No jit of the test's own surrounds the kernel, so the programs counted are jaxsel's.
    with jax.enable_x64(False):
        first, _ = kernel(*problem(kernel.targets))
        compilations.clear()
        with jax.no_tracing(True):
            second, _ = kernel(*problem(kernel.targets, seed=1))
    assert compilations == []
    assert not np.allclose(first, second)


@every_kernel
def test_float32_without_jit_agrees_with_float64_under_jit(kernel):
    expected, expected_status = jitted(kernel)(*problem(kernel.targets))
    with jax.enable_x64(False):
        found, status = kernel(*problem(kernel.targets))
    assert expected.dtype == np.float64 and not Status(int(expected_status)).is_error
    assert found.dtype == np.float32 and not Status(int(status)).is_error
    if not kernel.random:  # the two dtypes draw different numbers from one key
        np.testing.assert_allclose(found, expected, atol=5e-3 * np.abs(expected).max())


@every_kernel
def test_infinity_is_reported(kernel):
    X, y, weights = problem(kernel.targets)
    X = X.copy()
    X[3, 2] = np.inf
    assert Status(int(jitted(kernel)(X, y, weights)[1])).is_error
    with jax.enable_x64(False):
        assert Status(int(kernel(X, y, weights)[1])).is_error


@over([k for k in KERNELS if k.checks_weights])
def test_negative_traced_weight_is_reported(kernel):
    X, y, weights = problem(kernel.targets)
    assert jitted(kernel)(X, y, np.append(-1.0, weights[1:]))[1] == Status.INVALID_INPUT


@every_kernel
def test_lowers_for_accelerators_at_full_precision(kernel):
    data = [a.astype(np.float32) if a.dtype == float else a for a in problem(kernel.targets)]
    with jax.enable_x64(False):
        if kernel.differentiable:
            traced = gradient(kernel)[0].trace(*data, np.float32(0.01))
        else:
            traced = jitted(kernel).trace(*data)
        text = traced.lower(lowering_platforms=("cuda", "tpu")).as_text()
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert products
    assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []
    assert "callback" not in text and "f64" not in text


@every_differentiable_kernel
def test_gradient_equals_finite_differences(kernel):
    point, rng = [*problem(kernel.targets), np.float64(0.02)], np.random.default_rng(0)
    point[2] = point[2] / 3  # whole weights are counts, which any step would turn into relative
    function, moving = gradient(kernel)
    for index, found in zip(moving, function(*point)[1], strict=True):
        direction = rng.normal(size=np.shape(point[index]))

        def moved(step, index=index, direction=direction):
            return function(*point[:index], point[index] + step * direction, *point[index + 1 :])[0]

        expected = (moved(1e-5) - moved(-1e-5)) / 2e-5
        np.testing.assert_allclose(np.vdot(found, direction), expected, rtol=1e-3, atol=1e-5)


@every_differentiable_kernel
@pytest.mark.parametrize("ridge", [0.0, 0.02])
def test_gradient_is_finite_with_useless_columns_and_an_early_stop(kernel, ridge):
    X, y, weights = problem(kernel.targets)
    X = np.column_stack([X[:, 0], X[:, 0], np.zeros(48), np.full(48, 3.0), *[X[:, 0] * 2] * 3])
    if kernel.name == "foba-log-det":  # here a constant column has no likelihood
        X = problem("real")[0] * 1
        X[:, 6] = X[:, 5]
    value, found = gradient(kernel)[0](X, y, weights * (np.arange(48) != 2), np.float64(ridge))
    assert np.isfinite(value) and all(np.isfinite(part).all() for part in found)
