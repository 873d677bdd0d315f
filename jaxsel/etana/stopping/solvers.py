"""Choosing between the grid and the points."""

import bisect
from types import ModuleType
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.checks import check_count, check_option
from jaxsel._core.memory import require_memory
from jaxsel._core.pytree import static
from jaxsel.etana.models.bins import FEW_BINS
from jaxsel.etana.plan import Plan
from jaxsel.etana.problem import Problem
from jaxsel.etana.stopping.grid import GridRule, GridSolver, grid_counts, grid_size
from jaxsel.etana.stopping.point_based import PointRule, PointSolver
from jaxsel.etana.stopping.rule import Solver, StoppingRule

SOLVERS = ("auto", "grid", "points")

_CHEAP_GRID = 2**23  # stages x bins x points
_COARSEST, _FINE, _FINEST = 10, 64, 1000  # resolutions


class EitherRule(StoppingRule):
    """The rule of whichever solver suited the prior; the other is blank."""

    on_grid: jax.Array
    grid: GridRule
    points: PointRule

    def chosen(self) -> StoppingRule:
        """Return the rule that is not blank. Not for use under a transformation."""
        return self.grid if self.on_grid else self.points

    def alternatives(self) -> list[tuple[jax.Array | bool, StoppingRule]]:
        return [(self.on_grid, self.grid), (~self.on_grid, self.points)]

    def stops(self, plan: Plan, stage: jax.Array, belief: jax.Array) -> jax.Array:
        return lax.cond(
            self.on_grid,
            lambda: self.grid.stops(plan, stage, belief),
            lambda: self.points.stops(plan, stage, belief),
        )

    def stops_everywhere(self, plan: Plan) -> jax.Array:
        return jnp.where(
            self.on_grid, self.grid.stops_everywhere(plan), self.points.stops_everywhere(plan)
        )


def solver_name(rule: StoppingRule) -> str:
    """Name the solver that made one of ETANA's rules."""
    if isinstance(rule, EitherRule):
        rule = rule.chosen()
    return {GridRule: "grid", PointRule: "points"}.get(type(rule), "adaptive")


class EitherSolver(Solver):
    """Takes the grid if it is fine enough for the prior and the costs, which may be traced."""

    grid: GridSolver
    points: PointSolver
    resolution_is_given: bool = static()
    on_grid: bool | None = static(default=None)  # if it is known, only that solver is compiled

    def settled(self, plan: Plan) -> Self:
        """Make the choice on the host, for a plan that is not traced."""
        return self.replace(on_grid=bool(self._suits_grid(jax.device_get(plan), np)))

    def operations(self, plan: Plan) -> int:
        grid, points = self.grid.operations(plan), self.points.operations(plan)
        return {True: grid, False: points, None: max(grid, points)}[self.on_grid]

    def _suits_grid(self, plan: Plan, xp: ModuleType) -> jax.Array:
        cell = 1 / self.grid.resolution
        rarest = xp.where(plan.prior > 0, plan.prior, 1).min()
        if self.resolution_is_given:
            return rarest >= 2 * cell
        # A belief within half a cell of a corner always stops, however cheap the features.
        hidden_risk = plan.misclassification.max() * cell / 2
        too_cheap = (plan.costs > 0) & (plan.costs * plan.cost_scale < hidden_risk)
        return (rarest >= 8 * cell) & ~too_cheap.any()

    def solve(self, plan: Plan) -> EitherRule:
        def by_grid() -> tuple[GridRule, PointRule]:
            return self.grid.solve(plan), self.points.blank(plan)

        def by_points() -> tuple[GridRule, PointRule]:
            return self.grid.blank(plan), self.points.solve(plan)

        if self.on_grid is None:
            on_grid = self._suits_grid(plan, jnp)
            grid, points = lax.cond(on_grid, by_grid, by_points)
        else:
            on_grid = jnp.array(self.on_grid)
            grid, points = by_grid() if self.on_grid else by_points()
        return EitherRule(on_grid=on_grid, grid=grid, points=points)


def choose_solver(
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
