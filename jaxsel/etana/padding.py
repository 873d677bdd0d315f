"""A problem in a size class, and a policy at other sizes. All of it runs on the host.

Whatever sizes decide (the grid, the beliefs, the samples, the random draws) is settled for the
real problem first, so padding changes no answer.
"""

import jax
import numpy as np

from jaxsel._core.sizes import Bounded, SizeClass, power_of_two, resize, round_up
from jaxsel._core.types import Array
from jaxsel._models.prices import Prices
from jaxsel.etana.models.kernel import KernelModel
from jaxsel.etana.models.naive_bayes import NaiveBayes
from jaxsel.etana.ordering.adaptive import AdaptiveRule, AdaptiveSolver
from jaxsel.etana.policy import Policy
from jaxsel.etana.problem import Problem
from jaxsel.etana.stopping.grid import GridRule
from jaxsel.etana.stopping.point_based import PointRule
from jaxsel.etana.stopping.rule import Solver, StoppingRule
from jaxsel.etana.stopping.solvers import EitherRule
from jaxsel.etana.stopping.sweep import RiskRule
from jaxsel.etana.stopping.thresholds import JointTraining, PublishedTraining, ThresholdRule
from jaxsel.linalg.groups import group_layout, lay_out

_FEWEST_STAGES = 32
_FEWEST_STORED = 256
_FEWEST_TRAINED_STAGES = 8  # SPSA cannot skip padding, as the recursion does


def can_pad(problem: Problem) -> bool:
    """Tell whether a problem may be padded: `AdaptiveRule` tells groups by their shapes."""
    return problem.model == "kernel" or problem.order != "adaptive" or problem.groups.are_columns


def padded(problem: Problem, solver: Solver, sizes: SizeClass) -> tuple[Problem, Solver]:
    """Add columns that are excluded, and put every limit under a bound that others share."""
    p, is_trained = sizes.columns, isinstance(solver, JointTraining | PublishedTraining)
    groups = group_layout(None, p)
    if not problem.groups.are_columns:
        groups = lay_out(np.asarray(problem.groups.of_column), sizes)

    def loosened(limit: Bounded, small: int = _FEWEST_STAGES) -> Bounded:
        return limit.replace(bound=min(sizes.length(limit.bound, small), groups.count))

    n_candidates, levels, given = (
        loosened(problem.n_candidates),
        problem.levels,
        problem.given_order,
    )
    if is_trained:
        solver = solver.replace(n_stages=np.array(problem.n_stages, np.int32))
    elif isinstance(solver, AdaptiveSolver) and solver.max_features == problem.groups.count:
        solver = solver.replace(max_features=groups.count)
    n_setups = len(problem.prices.setup_costs)
    return problem.replace(
        groups=groups,
        prices=_resized_prices(
            problem.prices, groups.count, n_setups and power_of_two(n_setups, least=4)
        ),
        always=resize(problem.always, p),
        exclude=resize(problem.exclude, p, fill=True),
        levels=None if levels is None else resize(levels, p),
        given_order=None if given is None else resize(given, n_candidates.bound, fill=-1),
        width=problem.width if levels is None else sizes.length(problem.width, small=16),
        n_free=problem.n_free and min(sizes.length(problem.n_free, small=8), p),
        n_candidates=n_candidates,
        n_steps=loosened(problem.n_steps, _FEWEST_TRAINED_STAGES if is_trained else _FEWEST_STAGES),
        max_features=problem.max_features.replace(bound=groups.count),
    ), solver


def trimmed(policy: Policy, problem: Problem) -> Policy:
    """Return a NumPy policy in the shapes of the problem as it was before `padded`."""
    if isinstance(policy.rule, AdaptiveRule):
        policy = _with_cap(policy, problem.max_features.bound)
    plan, sizes = policy.plan, (problem.n_steps.bound, problem.n_stages, problem.width)
    if isinstance(model := plan.model, KernelModel):  # it keeps no row and no column to spare
        rows = np.flatnonzero(model.weights)
        plan = plan.replace(model=_with_rows(model, rows, model.weights[rows]))
        sizes = max(int(policy.n_steps), 1), max(int(np.sum(plan.columns >= 0)), 1), 0
    if plan.price_list is not None:
        n_setups = len(problem.prices.setup_costs)
        plan = plan.replace(price_list=_resized_prices(plan.price_list, sizes[0], n_setups))
    return _resized(policy.replace(plan=plan), *sizes, n_columns=len(problem.always))


def _with_rows(model: KernelModel, rows: np.ndarray, weights: Array) -> KernelModel:
    return model.replace(stored=model.stored[:, rows], labels=model.labels[rows], weights=weights)


def cut(policy: Policy, count: int) -> Policy:
    """Return a NumPy policy that stops after some features at the latest. Its shapes stay."""
    if isinstance(policy.rule, AdaptiveRule):
        return _with_cap(policy, min(count, int(policy.rule.max_features)))
    plan = policy.plan
    if isinstance(rule := policy.rule, RiskRule) and not rule.follows_order:
        thresholds = resize(rule.thresholds[:count], len(plan.order), fill=np.inf)
        return policy.replace(rule=rule.replace(thresholds=thresholds))
    has_step, has_stage = np.arange(len(plan.order)) < count, plan.step < count
    plan = plan.replace(
        order=np.where(has_step, plan.order, -1),
        scores=plan.scores * has_step,
        first_stage=np.where(has_step, plan.first_stage, -1),
        columns=np.where(has_stage, plan.columns, -1),
        step=np.where(has_stage, plan.step, -1),
        costs=plan.costs * has_stage,
        opens=plan.opens & has_stage,
    )
    return policy.replace(plan=plan, depth=np.array(min(int(policy.depth), count), np.int32))


def _with_cap(policy: Policy, count: int) -> Policy:
    return policy.replace(rule=policy.rule.replace(max_features=np.array(count, np.int32)))


def _resized_prices(prices: Prices, n_groups: int, n_setups: int) -> Prices:
    """Cut or pad a price list. Added set-ups are free, and no group needs them."""
    return Prices(
        costs=resize(prices.costs, n_groups, fill=float(prices.costs.max())),
        needs=resize(resize(prices.needs, n_groups), n_setups, axis=1),
        setup_costs=resize(prices.setup_costs, n_setups),
    )


def for_reading(policy: Policy) -> Policy:
    """Return a NumPy policy that reads stages as this one does, in shapes that others share."""
    plan, rule = policy.plan, policy.rule
    if isinstance(rule, EitherRule):
        policy = policy.replace(rule=rule.chosen())
    if isinstance(model := plan.model, KernelModel):
        count = round_up(max(len(model.labels), _FEWEST_STORED))
        model = _with_rows(
            model, resize(np.arange(len(model.labels)), count), resize(model.weights, count)
        )
        policy = policy.replace(plan=plan.replace(model=model))
        if not rule.follows_order:  # a row's state has a place for each feature
            return policy
        length = power_of_two(len(plan.columns), least=_FEWEST_STAGES)
        return _resized(policy, length, length, 0, n_columns=0)
    is_known = type(policy.rule) in (GridRule, PointRule, ThresholdRule)
    if not (is_known and isinstance(plan.model, NaiveBayes)):
        return policy
    length = max(round_up(max(len(plan.columns), len(plan.order)), 2), _FEWEST_STAGES)
    width = round_up(plan.likelihood.shape[1], 2)
    return _resized(policy, length, length, width, n_columns=0)


def _resized(policy: Policy, n_steps: int, n_stages: int, width: int, *, n_columns: int) -> Policy:
    plan, model, rule = policy.plan, policy.plan.model, policy.rule
    if isinstance(model, KernelModel) and isinstance(rule, RiskRule):
        by_stage = model.slots, model.log_kernels, model.stored
        slots, log_kernels, stored = jax.tree.map(lambda part: resize(part, n_stages), by_stage)
        model = model.replace(slots=slots, log_kernels=log_kernels, stored=stored)
        rule = rule.replace(thresholds=resize(rule.thresholds, n_steps, fill=np.inf))
    else:
        model, rule = _with_bins(plan.naive_bayes, n_stages, width), _with_stages(rule, n_stages)
    plan = plan.replace(
        order=resize(plan.order, n_steps, fill=-1),
        scores=resize(plan.scores, n_steps),
        columns=resize(plan.columns, n_stages, fill=-1),
        costs=resize(plan.costs, n_stages),
        model=model,
        step=resize(plan.step, n_stages, fill=-1),
        opens=resize(plan.opens, n_stages),
        first_stage=resize(plan.first_stage, n_steps, fill=-1),
        n_columns=n_columns,
    )
    return policy.replace(plan=plan, rule=rule)


def _with_bins(model: NaiveBayes, n_stages: int, width: int) -> NaiveBayes:
    # Bins come and go just before the last one, where equal edges enclose none.
    edges = np.take(model.edges, np.arange(width - 1), axis=1, mode="clip")
    inner = resize(model.likelihood[:, :-1], width - 1, axis=1)
    return model.replace(
        edges=resize(edges, n_stages),
        likelihood=resize(np.concatenate([inner, model.likelihood[:, -1:]], axis=1), n_stages),
        missing=resize(model.missing, n_stages),
        missing_by_class=resize(model.gap_chances, n_stages),
    )


def _with_stages(rule: StoppingRule, count: int) -> StoppingRule:
    """Cut or pad a rule. What it holds for a stage that is not on offer is never used."""
    if isinstance(rule, EitherRule):
        grid, points = _with_stages(rule.grid, count), _with_stages(rule.points, count)
        return rule.replace(grid=grid, points=points)
    name, axis = _BY_STAGE[type(rule)]
    values: Array = getattr(rule, name)
    return rule.replace(**{name: resize(values, count, axis=axis)})


# The field of each rule that has an entry for every stage, and along which axis.
_BY_STAGE: dict[type[StoppingRule], tuple[str, int]] = {
    GridRule: ("table", 0),
    PointRule: ("alpha_vectors", 0),
    ThresholdRule: ("theta", 1),
    AdaptiveRule: ("conditional_entropy", 0),
}
