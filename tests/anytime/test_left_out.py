"""The loss on rows left out, against a fit without each of them."""

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression

from jaxsel.anytime.second_pass import optimism
from jaxsel.fitters.binding import fitter_for
from jaxsel.fitters.refit import empty_fit, refit
from jaxsel.losses import Logistic, Multinomial

N, P, RIDGE = 60, 6, 0.01


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("n_classes", "tolerance"), [(2, 0.1), (3, 0.25)])
@pytest.mark.parametrize("weighting", ["counts", "relative"])
def test_optimism_is_what_leaving_out_each_observation_shows(n_classes, tolerance, weighting):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(N, P)), rng.integers(1, 4, N).astype(float)
    y = np.argmax(1.5 * X[:, :n_classes] + rng.gumbel(size=(N, n_classes)), axis=1)
    fitter = fitter_for(
        Logistic() if n_classes == 2 else Multinomial(n_classes=n_classes),
        X,
        y,
        weights=weights,
        weighting=weighting,
        criterion="fdr",
        ridge=RIDGE,
        fit_intercept=True,
        rule="omp",
    )
    columns = jnp.arange(P, dtype=jnp.int32)
    objective, sample = fitter.objective, fitter.sample
    fit = refit(objective, empty_fit(objective, P), columns, 1.0)
    restriction = objective.as_fitted(columns, fit.kept)

    Z = X / np.sqrt(np.diag(np.cov(X.T, aweights=weights, ddof=0)))

    def losses(left_out):
        peer = LogisticRegression(C=1 / (RIDGE * weights.sum()), tol=1e-9, max_iter=1000)
        return -peer.fit(Z, y, weights - left_out).predict_log_proba(Z)[np.arange(N), y]

    observations = np.diag(np.ones(N) if weighting == "counts" else weights)
    rises = np.diag([losses(one) for one in observations]) - losses(0)
    expected = np.average(rises, weights=weights)
    assert optimism(restriction, fit, sample) == pytest.approx(expected, rel=tolerance)
