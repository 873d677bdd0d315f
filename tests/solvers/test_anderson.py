"""Anderson's acceleration, on iterations whose fixed points are known."""

import jax.numpy as jnp
import numpy as np
import pytest

from jaxsel.solvers.anderson import anderson
from jaxsel.solvers.descent import Point


def iterate(step_at, start, tolerance=1e-24):
    def visit(x):
        step = step_at(x)
        return Point(x, value=0 * x[0], step=step, decrement=step @ step, memory=())

    return anderson(visit, jnp.asarray(start), (), tolerance)


@pytest.mark.parametrize("largest", [1.5, 2.5], ids=["converging", "diverging"])
def test_it_solves_a_linear_system_even_where_plain_steps_would_not(largest):
    rng = np.random.default_rng(0)
    Q = np.linalg.qr(rng.normal(size=(30, 30)))[0]
    A, b = Q * np.linspace(0.5, largest, 30) @ Q.T, rng.normal(size=30)
    last, converged = iterate(lambda x: b - A @ x, np.zeros(30))
    assert converged
    np.testing.assert_allclose(last.params, np.linalg.solve(A, b), atol=1e-11)


def test_it_finds_where_the_cosine_equals_its_argument():
    last, converged = iterate(lambda x: jnp.cos(x) - x, [1.0, 0.5, 0.7])
    assert converged
    np.testing.assert_allclose(last.params, 0.7390851332151607, atol=1e-11)


@pytest.mark.parametrize(
    "step_at",
    [jnp.ones_like, jnp.log, lambda x: jnp.full_like(x, 1e200)],
    ids=["no fixed point", "NaN", "overflow"],
)
def test_it_gives_up(step_at):
    assert not iterate(step_at, [0.5, 0.1])[1]
