"""A user's own `Family` or `GLM`, and what a subclass keeps of a built-in one."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

from jaxsel import anytime, foba, losses


class Cox(losses.Family):
    """Breslow's partial likelihood of (event, time), which ties each row to all that outlive it."""

    def weighted_loss(self, z, y, w):
        at_risk = (y[1][None] >= y[1][:, None]) * w[None]
        return (jax.nn.logsumexp(z, axis=1, b=at_risk) - z[0]) @ (y[0] * w)

    def curvatures(self, z, y, w):
        at_risk = y[1][None] >= y[1][:, None]
        hazard = y[0] * w / (at_risk @ (w * jnp.exp(z[0])))
        return jnp.exp(z) * (hazard @ at_risk)[None]


def survival():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 12))
    death, censoring = rng.exponential(np.exp(X[:, 7] - X[:, 2])), rng.exponential(3, 150)
    return X, np.column_stack([death < censoring, np.minimum(death, censoring)])


def partial_likelihood(coef, X, y):
    z, (event, time) = X @ coef, y.T
    terms = [logsumexp(z[time >= time[i]]) - np.log(len(z)) - z[i] for i in np.flatnonzero(event)]
    return sum(terms) / len(z)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [anytime, foba])
def test_a_loss_that_ties_rows_together_is_selected_fitted_and_scored(family):
    X, y = survival()
    options = {"rule": "auto", "criterion": "ebic", "ridge": 0.0, "fit_intercept": False}
    path = family.fit(X, y, loss=Cox(), **options)
    coef = np.asarray(path.params if family is foba else path.coefficients())
    assert np.flatnonzero(coef).tolist() == [2, 7]
    best = minimize(partial_likelihood, np.zeros(2), (X[:, [2, 7]], y), tol=1e-9)
    np.testing.assert_allclose(coef[[2, 7]], best.x, atol=1e-5)
    held_out = path.mean_losses(X[:50], jnp.asarray(y[:50]), jnp.ones(50))[2]
    assert held_out == pytest.approx(partial_likelihood(coef, X[:50], y[:50]))


def test_a_missing_method_is_refused_by_name():
    class Misspelt(losses.GLM):
        def rowloss(self, z, y):
            return jnp.square(z - y).sum()

    class Flat(losses.Family):
        def weighted_loss(self, z, y, w):
            return jnp.square(z - y)[0] @ w

    with pytest.raises(TypeError, match=r"Misspelt must define row_loss\(self, z, y\)"):
        foba.fit(np.eye(3), np.arange(3.0), loss=Misspelt())
    with pytest.raises(TypeError, match=r"Flat must define curvatures\(self, z, y, w\)"):
        foba.fit(np.eye(3), np.arange(3.0), loss=Flat())


class Doubled:
    def row_loss(self, z, y):
        return 2 * super().row_loss(z, y)


@pytest.mark.parametrize("kind", [losses.Squared, losses.Logistic, losses.Multinomial])
def test_closed_forms_are_the_derivatives_and_another_formula_inherits_none(kind):
    class Changed(Doubled, kind):
        pass

    options = {"n_classes": 3} if kind is losses.Multinomial else {}
    own, changed, rng = kind(**options), Changed(**options), np.random.default_rng(0)
    arguments = rng.normal(size=(3, 5)), rng.dirichlet(np.ones(3), 5).T, np.full(5, 0.2)
    for name in ("slopes", "curvatures", "hessians"):
        found, twice = (jax.jit(getattr(loss, name))(*arguments) for loss in (own, changed))
        np.testing.assert_allclose(2 * found, twice, atol=1e-12)
    assert own.is_least_squares or own.is_self_concordant
    assert not (changed.is_least_squares or changed.is_self_concordant)
