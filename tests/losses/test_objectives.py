"""Each shortcut against the plain route that it replaces."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel import Status, foba, losses
from jaxsel.fitters.refit import empty_fit, refit
from jaxsel.fitters.scores import objective_gains, rises_without_refit
from jaxsel.linalg.groups import group_layout
from jaxsel.losses.objective import Restriction
from tests.reference import foba as reference

COLUMNS = np.array([9, 0, -1, 2], np.int32)


def bound(kind):
    X, signal, rng = reference.misleading(0, 200, 10)
    if kind == "log_det":
        return losses.LogDet().bind(X[:, [0, 1, 2, 8, 9]], None, None, 0, True)
    loss = losses.Multinomial(n_classes=3) if kind == "multinomial" else losses.Poisson()
    return loss.bind(X, reference.targets(kind, signal, rng), None, 1e-3, True)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["multinomial", "poisson", "log_det"])
def test_closed_forms_equal_the_numerical_route(kind):
    @jax.jit
    def both_ways(objective):
        fit = refit(objective, empty_fit(objective, 4), jnp.asarray(COLUMNS), 1.0)
        own = objective.as_fitted(fit.columns, fit.kept)
        theta, (weights, free) = fit.theta, own.split(fit.theta)
        hessians = own.hessian(theta), jax.hessian(own.value)(theta)
        zeroed = jnp.eye(4, dtype=bool)
        exact = jax.vmap(
            lambda row: own.value(jnp.append(free, jnp.where(row[:, None], 0, weights)))
        )(zeroed)
        rises = rises_without_refit(own, theta, fit.value, zeroed, True, jnp.inf), exact - fit.value
        gains = None
        if kind == "log_det":
            arguments = theta, group_layout(None, 10), jnp.ones(10, bool).at[COLUMNS].set(False)
            gains = [
                objective_gains(Q, *arguments) for Q in (own, Restriction(objective, own.columns))
            ]
        return hessians, rises, own.removal_bounds(theta), gains, jax.grad(own.value)(theta)

    objective = bound(kind)
    hessians, (rises, exact), floors, gains, slope = jax.device_get(both_ways(objective))
    real = COLUMNS >= 0
    moving = np.append(np.ones(len(objective.start()), bool), real.repeat(objective.shape[1]))
    np.testing.assert_allclose(slope, 0, atol=1e-8)
    np.testing.assert_allclose(*(h[moving][:, moving] for h in hessians), atol=1e-10)
    assert rises[real].min() == pytest.approx(exact[real].min())
    np.testing.assert_allclose(rises[np.isfinite(rises)], exact[np.isfinite(rises)], atol=1e-10)
    if gains is None:
        assert (floors[real] > 0).all() and (floors[real] <= exact[real]).all()
    else:
        outside = np.setdiff1d(np.arange(10), COLUMNS)
        np.testing.assert_allclose(gains[0][outside], gains[1][outside], atol=1e-10)


def test_crf_gradient_equals_finite_differences_and_padding_changes_nothing():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(3, 8, 2)), rng.integers(0, 3, (3, 8))
    y[np.arange(8) >= np.array([[0], [1], [3]])] = -1
    U, V, loss = rng.normal(size=(6, 1)), rng.normal(size=9), losses.ChainCRF(n_labels=3)
    short, long = (loss.bind(X[:, :T], y[:, :T], None, 0.1, False) for T in (3, 8))
    value = jax.jit(short.value)
    found, (in_U, in_V), _ = jax.jit(long.expansion)(U, V)
    assert found == pytest.approx(float(value(U, V)), rel=1e-12)
    dU, dV = 1e-6 * rng.normal(size=(6, 1)), 1e-6 * rng.normal(size=9)
    expected = float(value(U + dU, V + dV) - value(U - dU, V - dV)) / 2
    assert np.vdot(in_U, dU) + in_V @ dV == pytest.approx(expected, rel=1e-6)
    with pytest.raises(ValueError, match="not all sequences may be empty"):
        loss.bind(X, 0 * y - 1, None, 0.1, False)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("ridge", "status"), [(0.0, Status.SEPARABLE), (0.01, Status.SIZE_REACHED)]
)
def test_a_crf_whose_input_gives_away_the_label_is_separable_without_a_ridge(ridge, status):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, (4, 10))
    X = np.stack([2.0 * y - 1, rng.normal(size=y.shape)], axis=-1)
    path = foba.fit(X, y, loss="crf", ridge=ridge, max_features=2)
    assert path.status == status
    assert (losses.viterbi(X @ path.params, path.transitions) == y).all()
