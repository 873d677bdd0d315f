"""Stopping rules on known models, against enumeration of all outcomes."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxsel import Status, etana
from jaxsel._core.compiling import compiled
from jaxsel._models.etana.naive_bayes import NaiveBayes
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.rules import ThresholdRule, nearest_point
from jaxsel.etana.stopping.grid import GridSolver, grid_counts, grid_size
from jaxsel.etana.stopping.point_based import PointSolver
from jaxsel.etana.stopping.solver import AdaptiveSolver
from jaxsel.etana.stopping.thresholds import JointTraining
from tests.reference import etana as oracle


def grid(n_classes, resolution):
    return GridSolver(counts=grid_counts(n_classes, resolution), resolution=resolution)


POINTS = PointSolver(n_beliefs=384)
BOTH = pytest.mark.parametrize("solver", [grid(3, 200), POINTS], ids=["grid", "points"])


def plan_of(likelihood, costs, prior, M, missing=0.0, dtype=float):
    """Return the plan in which column k holds the bin number of feature k."""
    K, V, _ = likelihood.shape
    stages = np.arange(K, dtype=np.int32)
    return Plan(
        order=stages,
        scores=np.zeros(K, dtype),
        columns=stages,
        costs=np.full(K, costs, dtype),
        model=NaiveBayes(
            edges=np.tile(np.arange(V - 1, dtype=dtype) + 0.5, (K, 1)),
            likelihood=likelihood.astype(dtype),
            missing=np.full(K, missing, dtype),
            prior=np.asarray(prior, dtype),
        ),
        misclassification=np.asarray(M, dtype),
        cost_scale=np.ones((), dtype),
        step=stages,
        opens=np.ones(K, bool),
        first_stage=stages,
        n_columns=K,
    )


def with_model(plan, **changes):
    return plan.replace(model=plan.model.replace(**changes))


def random_plan(seed):
    rng = np.random.default_rng(seed)
    likelihood = rng.dirichlet(np.ones(3), (4, 3)).transpose(0, 2, 1)
    M = rng.uniform(0.5, 2, (3, 3)) * (1 - np.eye(3))
    return plan_of(likelihood, rng.uniform(0.01, 0.05, 4), rng.dirichlet(np.full(3, 8)), M)


@compiled()
def solve(solver, plan):
    return etana.Policy.of(plan, solver.solve(plan), jnp.int32(Status.COMPLETE))


def expected(policy):
    """Return the exact mean number of features, cost of errors and total cost."""
    plan = jax.device_get(policy.plan)
    codes, joint = oracle.all_outcomes(plan.model.likelihood, plan.prior[None])
    decision = jax.device_get(etana.predict(policy, codes))
    errors = np.sum(joint * plan.misclassification.T[decision.label])
    chance = joint.sum(axis=1)
    return chance @ decision.n_features, errors, errors + chance @ decision.cost


def optimum(plan):
    return oracle.value(plan.prior, plan.model.likelihood, plan.costs, plan.misclassification)


@pytest.mark.parametrize(("n_classes", "size"), [(2, 11), (3, 66), (5, 1001)])
def test_the_grid_is_enumerated_and_rounded_to(n_classes, size):
    counts = grid_counts(n_classes, 10).T
    assert len(counts) == size and grid_size(11, 10) == 184756
    assert sorted(map(tuple, counts.tolist())) == oracle.compositions(n_classes, 10)
    beliefs = np.random.default_rng(0).dirichlet(np.ones(n_classes), 200)
    beliefs = np.vstack([counts / 10, np.full(n_classes, 1 / n_classes), beliefs])
    index = np.asarray(jax.jit(lambda b: nearest_point(list(b.T), 10))(beliefs))
    assert index[:size].tolist() == list(range(size))
    assert list(map(tuple, counts[index].tolist())) == [oracle.nearest(b, 10) for b in beliefs]


@pytest.mark.parametrize("seed", range(3))
def test_the_table_is_that_of_the_plain_recursion(seed):
    plan, counts = random_plan(seed), grid_counts(3, 10).T
    policy = solve(grid(3, 10), plan)
    tables = oracle.grid_stops(plan.model.likelihood, plan.costs, plan.misclassification, 10)
    for step, table in enumerate(tables):
        stops = np.asarray(policy.stops(step, counts / 10))
        assert stops.tolist() == [table[tuple(m)] for m in counts.tolist()]
        assert stops[counts.max(axis=1) == 10].all() and not stops.all()
    assert policy.stops(4, counts / 10).all()
    assert np.all(policy.rule.value <= (counts / 10 @ plan.misclassification).min(axis=1) + 1e-15)


def test_the_grid_approaches_the_exact_recursion():
    plan, coarse = random_plan(0), grid_counts(3, 10).T
    model = plan.model.likelihood, plan.costs, plan.misclassification
    exact, errors = [oracle.value(m / 10, *model) for m in coarse], []
    for resolution in (10, 200):
        index = {tuple(m): i for i, m in enumerate(grid_counts(3, resolution).T.tolist())}
        value = np.asarray(solve(grid(3, resolution), plan).rule.value)
        found = value[[index[tuple(m)] for m in (coarse * resolution // 10).tolist()]]
        errors.append(np.abs(found - exact).max())
    assert errors[1] < min(errors[0] / 5, 0.003)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(5))
def test_both_solvers_reach_the_optimum_and_no_rule_beats_it(seed):
    plan = random_plan(seed)
    best, points = optimum(plan), solve(POINTS, plan)
    assert expected(points)[2] == pytest.approx(best, abs=1e-12)
    assert best - 1e-12 <= expected(solve(grid(3, 200), plan))[2] <= best + 1e-3
    rng = np.random.default_rng(seed)
    lengths = [np.where(np.arange(4) < k, 1.0, -1)[None, :, None] for k in range(5)]
    for theta in [*(np.tile(t, (3, 1, 3)) for t in lengths), *rng.normal(1, 1, (5, 3, 4, 3))]:
        assert expected(points.replace(rule=ThresholdRule(theta=theta)))[2] >= best - 1e-12


def test_the_points_bound_the_exact_cost_and_stopping_regions_are_convex():
    plan = random_plan(1)
    policy, beliefs = solve(POINTS, plan), np.random.default_rng(0).dirichlet(np.ones(3), 200)
    model = plan.model.likelihood[1:], plan.costs[1:], plan.misclassification
    exact = np.array([oracle.going_on(belief, *model) for belief in beliefs])
    bound = (beliefs @ np.asarray(policy.rule.alpha_vectors[1])).min(axis=1)
    assert np.all(bound >= exact - 1e-12) and np.median(bound - exact) < 0.005
    stops, answer = np.asarray(policy.stops(1, beliefs)), (beliefs @ model[2]).argmin(axis=1)
    region = beliefs[stops & (answer == np.bincount(answer[stops]).argmax())]
    assert len(region) > 3 and policy.stops(1, (region[:, None] + region[None]) / 2).all()


@pytest.mark.sweep
@pytest.mark.parametrize("solver", [grid(2, 1000), POINTS], ids=["grid", "points"])
def test_three_votes_that_are_each_right_four_times_in_five(solver):
    likelihood = np.tile([[0.8, 0.2], [0.2, 0.8]], (3, 1, 1))
    plan = plan_of(likelihood, 0.01, [0.5, 0.5], 1 - np.eye(2))
    assert optimum(plan) == pytest.approx(0.1272)
    assert expected(solve(solver, plan)) == pytest.approx((2.32, 0.104, 0.1272))


@pytest.mark.slow
@pytest.mark.parametrize("solver", [grid(3, 10), POINTS, AdaptiveSolver(max_features=4)])
def test_dear_or_useless_features_are_not_read(solver):
    plan = with_model(random_plan(0), prior=np.full(3, 1 / 3)).replace(
        misclassification=1 - np.eye(3)
    )
    perfect = np.tile(np.eye(3), (4, 1, 1))
    useless = np.tile(plan.model.likelihood[:, :, :1], (1, 1, 3))
    for likelihood, cost in [(perfect, 2 / 3), (useless, 1e-9)]:
        policy = solve(
            solver, with_model(plan, likelihood=likelihood).replace(costs=np.full(4, cost))
        )
        assert expected(policy)[0] == 0 and policy.depth == 0


@pytest.mark.slow
@BOTH
def test_only_the_ratio_of_costs_matters_and_dearer_features_are_read_less(solver):
    plan = random_plan(2)
    scaled = plan.replace(costs=plan.costs * 1e-9, misclassification=plan.misclassification * 1e-9)
    assert expected(solve(solver, scaled))[0] == expected(solve(solver, plan))[0]
    costs = np.geomspace(1e-3, 1, 8)
    reads = [expected(solve(solver, plan.replace(costs=np.full(4, c))))[0] for c in costs]
    assert np.all(np.diff(reads) <= 1e-12) and reads[0] > 2 and reads[-1] == 0


@BOTH
def test_the_chance_of_a_missing_value_is_planned_for(solver):
    plan = with_model(random_plan(3), missing=np.array([0.9, 0.5, 0.0, 0.3]))
    gap = np.tile(plan.model.missing[:, None, None], (1, 1, 3))
    outcomes = np.concatenate([(1 - gap) * plan.model.likelihood, gap], axis=1)
    codes, joint = oracle.all_outcomes(outcomes, plan.prior[None])
    decision = jax.device_get(
        etana.predict(solve(solver, plan), np.where(codes == 3, np.nan, codes))
    )
    total = np.sum(joint * (plan.misclassification.T[decision.label] + decision.cost[:, None]))
    assert total == pytest.approx(optimum(with_model(plan, likelihood=outcomes)), abs=1e-3)


@pytest.mark.slow
def test_the_adaptive_order_reads_the_most_information_for_the_cost():
    plan = random_plan(4).replace(costs=np.array([1.0, 1.1, 1.2, 1.3]) / 1000)
    codes, _ = oracle.all_outcomes(plan.model.likelihood, plan.prior[None])
    policy = solve(AdaptiveSolver(max_features=4), plan)
    decision = jax.device_get(etana.predict(policy, codes, trace=True))
    assert len({tuple(read[:3]) for read in decision.read.tolist()}) > 1
    for row, read, proba in zip(codes, decision.read, decision.proba, strict=True):
        belief, left = plan.prior, set(range(4))
        for k in read[read >= 0]:
            rates = {
                j: oracle.information(belief, plan.model.likelihood[j]) / plan.costs[j]
                for j in left
            }
            assert k == max(rates, key=rates.get)
            belief, left = belief * plan.model.likelihood[k, row[k]], left - {k}
            belief /= belief.sum()
        np.testing.assert_allclose(proba, belief)


@pytest.mark.slow
def test_joint_training_comes_near_the_optimum():
    for seed in range(5):
        plan = random_plan(seed)
        solver = JointTraining(key=jax.random.key(seed), n_paths=4096, n_iterations=100)
        assert expected(solve(solver, plan))[2] <= 1.03 * optimum(plan)


def test_a_thousand_stages_of_thresholds_that_never_fire_are_naive_bayes_in_float32():
    rng = np.random.default_rng(0)
    likelihood = rng.dirichlet(np.full(8, 2000), (1000, 3)).transpose(0, 2, 1)
    likelihood[:100, 0], likelihood[100:200, 0] = [0.5, 0.01, 0.01], [0.01, 0.5, 0.5]
    codes = rng.integers(0, 8, (20, 1000)) * (np.arange(1000) >= 200)  # misled, then put right
    plan = plan_of(likelihood, 0.01, [0.2, 0.3, 0.5], 1 - np.eye(3), dtype=np.float32)
    rule = ThresholdRule(theta=np.ones((3, 1000, 3), np.float32))
    with jax.enable_x64(False):
        policy = etana.Policy(plan=plan, rule=rule, status=np.int32(1), depth=np.int32(1000))
        decision = jax.device_get(etana.predict(policy, codes))
    log_joint = np.log(likelihood[np.arange(1000), codes]).sum(axis=1) + np.log(plan.prior)
    belief = np.exp(log_joint - log_joint.max(axis=1, keepdims=True))
    assert decision.proba.dtype == np.float32 and np.all(decision.n_features == 1000)
    np.testing.assert_allclose(decision.proba, belief / belief.sum(axis=1)[:, None], atol=2e-3)


def test_spsa_ends_at_the_first_small_gradient():
    def search(tol):
        return etana.spsa(
            lambda x, key: jnp.sum(x**2),
            jnp.ones(1),
            key=jax.random.key(0),
            n_iterations=20,
            optimizer=optax.sgd(0.25),
            perturbation=optax.constant_schedule(0.5),
            tol=tol,
        )[0]

    # In one dimension the gradient is exact: 2, 1, 0.5, 0.25, and each step halves x.
    assert search(0.3) == 2.0**-4 and search(None) == 2.0**-20


def test_rounding_does_not_decide_between_two_grid_points():
    beliefs = np.array([119, 382.5, 144.5]) + np.outer([0, 2e-13, -2e-13], [0, 1, -1])
    assert len(set(nearest_point(list(beliefs.T), 646))) == 1
