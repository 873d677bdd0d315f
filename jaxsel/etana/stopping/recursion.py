"""Choosing ETANA's solver: for naive Bayes along one order, between the grid and the points."""

import bisect
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import namespace
from jaxsel._core.checks import check_count, check_option
from jaxsel._core.memory import require_memory
from jaxsel._core.pytree import static
from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import Array
from jaxsel._models.etana.adaptive import CellRule
from jaxsel._models.etana.belief import FEW_BINS
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.rules import GridRule, PointRule, RiskRule, StoppingRule
from jaxsel.etana.problem import Problem
from jaxsel.etana.stopping.grid import GridSolver, grid_counts, grid_size
from jaxsel.etana.stopping.point_based import PointSolver
from jaxsel.etana.stopping.solver import AdaptiveSolver, Solver
from jaxsel.etana.stopping.sweep import SweepSolver

SOLVERS = ("auto", "grid", "points")

_CHEAP_GRID = 2**23  # stages x bins x points
_COARSEST, _FINE, _FINEST = 10, 64, 1000  # resolutions


class EitherRule(StoppingRule):
    """Both rules, one of them blank, for a traced fit: its result must have one structure.

    Outside a transformation a policy holds the rule that was chosen, and nothing else.
    """

    on_grid: jax.Array
    grid: GridRule
    points: PointRule

    def stops(self, plan: Plan, stage: Array, belief: Array) -> jax.Array:
        grid, points = (
            functools.partial(own.stops, plan, stage, belief) for own in (self.grid, self.points)
        )
        if block_sizes().branches:
            return lax.cond(self.on_grid, grid, points)
        return jnp.where(self.on_grid, grid(), points())

    def stops_everywhere(self, plan: Plan) -> jax.Array:
        return jnp.where(
            self.on_grid, self.grid.stops_everywhere(plan), self.points.stops_everywhere(plan)
        )


def settled(rule: StoppingRule) -> StoppingRule:
    """Return the rule that applies, of one that is not traced."""
    if isinstance(rule, EitherRule):
        return rule.grid if rule.on_grid else rule.points
    return rule


class EitherSolver(Solver):
    """Takes the grid if it is fine enough for the prior and the costs, which may be traced."""

    grid: GridSolver
    points: PointSolver
    resolution_is_given: bool = static()

    def suits_grid(self, plan: Plan) -> Any:
        """Tell whether rounding to the grid loses neither the rarest class nor a small risk.

        A grid that rounds either to zero stops too soon. So every prior must be at least
        ``8 / resolution``, and every cost at least the largest cost of an error over
        ``2 resolution``. If the resolution was given, priors of ``2 / resolution`` suffice.
        """
        cell = 1 / self.grid.resolution
        rarest = namespace(plan.prior).where(plan.prior > 0, plan.prior, 1).min()
        if self.resolution_is_given:
            return rarest >= 2 * cell
        # A belief within half a cell of a corner always stops, however cheap the features.
        hidden_risk = plan.misclassification.max() * cell / 2
        too_cheap = (plan.costs > 0) & (plan.costs * plan.cost_scale < hidden_risk)
        return (rarest >= 8 * cell) & ~too_cheap.any()

    def operations(self, plan: Plan) -> int:
        return max(self.grid.operations(plan), self.points.operations(plan))

    def solve(self, plan: Plan, rows: Any = None) -> EitherRule:
        grid, points = lax.cond(
            on_grid := self.suits_grid(plan),
            lambda: (self.grid.solve(plan), self.points.blank(plan)),
            lambda: (self.grid.blank(plan), self.points.solve(plan)),
        )
        return EitherRule(on_grid=on_grid, grid=grid, points=points)


def check_solver(
    problem: Problem, solver: str | Solver, resolution: int | None, n_beliefs: int | None
) -> Solver:
    """Check the options of ETANA. An estimator that pads has done so for the real sizes."""
    if isinstance(solver, Solver):
        return solver
    if problem.model != "naive_bayes":
        return SweepSolver(rule=CellRule if problem.order == "adaptive" else RiskRule)
    if problem.order != "adaptive":
        return _recursion(problem, solver, resolution, n_beliefs)
    if (solver, resolution, n_beliefs) != ("auto", None, None):
        raise ValueError(
            "order='adaptive' has a stopping rule of its own; leave solver, resolution and "
            "n_beliefs at their defaults."
        )
    has_groups = not problem.groups.are_columns
    return AdaptiveSolver(
        max_features=problem.limits.max_features.value, may_have_groups=has_groups
    )


def _recursion(
    problem: Problem, solver: str, resolution: int | None, n_beliefs: int | None
) -> Solver:
    """Check the options of the recursion, and refuse one that cannot fit in memory."""
    check_option("solver", solver, SOLVERS)
    is_given = resolution is not None
    resolution = check_count("resolution", resolution if is_given else _finest_cheap(problem), 1)
    if n_beliefs is None:
        wanted = min(128 * (problem.n_classes - 1), 512)
        n_beliefs = max(min(wanted, 2**18 // problem.n_stages), 32, 2 * problem.n_classes)
    n_beliefs = check_count("n_beliefs", n_beliefs, 1)

    if solver == "grid":
        return _grid_solver(problem, resolution)
    points = _point_solver(problem, n_beliefs)
    is_small = _grid_work(problem, resolution) <= _CHEAP_GRID * (8 if is_given else 1)
    if solver == "points" or not is_small or not (is_given or resolution >= _FINE):
        return points
    grid = _grid_solver(problem, resolution)
    return EitherSolver(grid=grid, points=points, resolution_is_given=is_given)


def _grid_work(problem: Problem, resolution: int) -> int:
    return problem.n_stages * problem.width * grid_size(problem.n_classes, resolution)


def _finest_cheap(problem: Problem) -> int:
    finer = range(_COARSEST + 1, _FINEST + 1)
    return _COARSEST + bisect.bisect(finer, _CHEAP_GRID, key=lambda r: _grid_work(problem, r))


def _grid_solver(problem: Problem, resolution: int) -> GridSolver:
    size = grid_size(problem.n_classes, resolution)
    per_point = problem.n_stages / 4 + (problem.width + 2) * (problem.n_classes + 2)
    require_memory(
        min(size, 2**200) * per_point,
        problem.dtype,
        f"A grid of resolution {resolution} over {problem.n_classes} classes",
        "use solver='points' or F-ETANA, or lower the resolution",
    )
    return GridSolver(counts=grid_counts(problem.n_classes, resolution), resolution=resolution)


def _point_solver(problem: Problem, n_beliefs: int) -> PointSolver:
    width = min(problem.width, FEW_BINS)
    require_memory(
        n_beliefs * (3.0 * problem.n_stages * problem.n_classes + 2 * width * n_beliefs),
        problem.dtype,
        f"A recursion over {problem.n_stages} columns at {n_beliefs} beliefs",
        "set max_features, or lower n_beliefs",
    )
    return PointSolver(n_beliefs=n_beliefs)
