"""Gradients of the whole path, for the learner and the forms of replay that the contracts miss."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel import boosting
from tests.boosting.test_paths import problem


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((30, 4), {"route": "blocks", "always": [3]}),
        ((12, 40), {"route": "rows", "fit_intercept": False}),
        ((30, 4), {"route": "blocks", "learner": boosting.ThinPlate(n_knots=10)}),
        ((30, 4), {"route": "blocks", "learner": boosting.Spline(n_knots=10)}),
    ],
    ids=["on-gram", "on-rows", "thin-plate", "stretched-spline"],
)
def test_fit_and_criterion_against_finite_differences(shape, options):
    def score(X, y, weights, rate):
        X = jnp.exp(2 * X) if isinstance(options.get("learner"), boosting.Spline) else X
        path = boosting.fit(
            X, y, weights=weights, learning_rate=rate, n_steps=70, method="l2", **options
        )
        return jnp.sin(boosting.predict(path, X, step=68)).sum() + path.criterion[69] + path.df[30]

    rng = np.random.default_rng(0)
    point = [*problem(*shape), rng.uniform(1, 2, shape[0]), np.float64(0.1)]
    function = jax.jit(jax.value_and_grad(score, (0, 1, 2, 3)))
    for index, found in enumerate(function(*point)[1]):
        assert np.abs(found).max() > 1e-3
        direction = rng.normal(size=np.shape(point[index]))
        above, below = (
            function(*point[:index], point[index] + step * direction, *point[index + 1 :])[0]
            for step in (1e-6, -1e-6)
        )
        assert np.vdot(found, direction) == pytest.approx(float(above - below) / 2e-6, rel=1e-5)
