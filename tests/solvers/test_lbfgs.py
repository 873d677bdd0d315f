"""What jaxsel assumes of optax's L-BFGS state, against the dense BFGS update."""

import jax
import numpy as np

from jaxsel.solvers.lbfgs import direction, no_pairs, pairs_of, state_of


def test_pairs_survive_a_restart_and_give_the_bfgs_step():
    rng = np.random.default_rng(0)
    root, points = rng.normal(size=(8, 5)), rng.normal(size=(6, 5))
    gradients, unit, origin = points @ root.T @ root, rng.uniform(0.5, 2, 5), np.zeros(5)
    pairs, advance = no_pairs(origin), jax.jit(direction)
    for visited in (range(3), range(3, 6)):
        state = state_of(pairs, origin)
        for i in visited:
            step, state = advance(state, points[i], gradients[i], unit)
        pairs = pairs_of(state)

    # No pair spans the restart, from point 2 to point 3.
    expected = np.stack([np.diff(points, axis=0), np.diff(gradients, axis=0)])[:, [0, 1, 3, 4]]
    pairs = np.asarray(pairs)
    np.testing.assert_allclose(pairs[:, pairs[0].any(axis=1)], expected)
    s, y = expected[:, -1]
    inverse = np.diag(unit**2) * (s @ y) / np.sum((y * unit) ** 2)
    for s, y in zip(*expected, strict=True):
        left = np.eye(5) - np.outer(s, y) / (s @ y)
        inverse = left @ inverse @ left.T + np.outer(s, s) / (s @ y)
    np.testing.assert_allclose(step, -inverse @ gradients[-1])
