"""Prediction as on an accelerator: the same answers, and no wait for the host within a stage."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.hlo import instructions
from jaxsel import device_settings, etana
from jaxsel._models.etana.rules import PointRule, ThresholdRule
from jaxsel.etana.stopping.recursion import EitherRule
from jaxsel.etana.stopping.solver import AdaptiveSolver
from tests.etana.test_rules import grid, plan_of

STAGES = 20
rng = np.random.default_rng(0)
PLAN = plan_of(rng.dirichlet([8] * 3, (STAGES, 2)).swapaxes(1, 2), 0.002, [0.5] * 2, 1 - np.eye(2))
X = rng.integers(0, 3, (300, STAGES)).astype(float)


def either(on_grid):
    on_a_grid = jax.jit(grid(2, 50).solve)(PLAN)
    points = PointRule(alpha_vectors=rng.uniform(0.1, 0.3, (STAGES, 2, 4)))
    return EitherRule(on_grid=np.array(on_grid), grid=on_a_grid, points=points)


RULES = {
    "either": lambda: either(True),
    "thresholds": lambda: ThresholdRule(theta=np.tile(0.8 - np.eye(2)[:, None], (1, STAGES, 1))),
    "adaptive": lambda: AdaptiveSolver(max_features=STAGES).solve(PLAN),
}


def policy_of(rule):
    return etana.Policy(plan=PLAN, rule=rule, status=np.int32(1), depth=np.int32(STAGES))


def assert_same(found, expected):
    assert len(np.unique(expected.n_features)) > 3
    np.testing.assert_array_equal(found.n_features, expected.n_features)
    np.testing.assert_allclose(found.proba, expected.proba, rtol=1e-12)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("name", RULES)
def test_the_host_is_asked_only_between_chunks_of_stages_and_blocks_of_rows(name):
    policy = policy_of(RULES[name]())
    with device_settings(like="accelerator", batch_elements=2**17, tile_elements=100):
        program = jax.jit(etana.predict).lower(policy, X).compile()
    waits = {
        (each.kind, each.depth)
        for each in instructions(program.as_text())
        if each.depth and each.kind in ("while", "conditional") and each.known_turns is None
    }
    assert waits == {("while", 1)}
    assert_same(program(policy, X), etana.predict(policy, X))


def test_each_policy_of_a_batch_follows_the_rule_of_its_own_solver():
    policies = [policy_of(either(on_grid)) for on_grid in (True, False)]
    batch = jax.tree.map(lambda *parts: jnp.stack(parts), *policies)
    with device_settings(branches=False):
        found = jax.vmap(etana.predict, (0, None))(batch, X)
    for i, policy in enumerate(policies):
        assert_same(jax.tree.map(lambda part, i=i: part[i], found), etana.predict(policy, X))
