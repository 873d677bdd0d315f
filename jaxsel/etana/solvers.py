"""Choosing between the grid and the points."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.checks import check_count, check_option
from jaxsel._core.memory import require_memory
from jaxsel._core.pytree import Record, static
from jaxsel.etana.grid import GridRule, GridSolver, grid_counts, grid_size
from jaxsel.etana.plan import Plan
from jaxsel.etana.points import PointRule, PointSolver
from jaxsel.etana.rules import Rule, Solver

SOLVERS = ("auto", "grid", "points")

_CHEAP_GRID = 2**23  # stages x bins x points
_COARSEST, _FINE, _FINEST = 10, 64, 1000  # resolutions


class EitherRule(Rule):
    """The rule of whichever solver suited the prior; the other is blank."""

    on_grid: jax.Array
    grid: GridRule
    points: PointRule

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


def solver_name(rule: Rule) -> str:
    """Name the solver that made one of ETANA's rules."""
    if isinstance(rule, EitherRule):
        rule = rule.grid if rule.on_grid else rule.points
    return {GridRule: "grid", PointRule: "points"}.get(type(rule), "adaptive")


class EitherSolver(Solver):
    """Takes the grid if it resolves the problem, which only the running program can tell."""

    grid: GridSolver
    points: PointSolver
    resolution_is_given: bool = static()

    def solve(self, plan: Plan) -> EitherRule:
        cell = 1 / self.grid.resolution
        rarest = jnp.min(jnp.where(plan.prior > 0, plan.prior, 1))
        if self.resolution_is_given:
            on_grid = rarest >= 2 * cell
        else:
            # A belief within half a cell of a corner always stops, however cheap the features.
            hidden_risk = plan.misclassification.max() * cell / 2
            on_grid = (rarest >= 8 * cell) & (plan.least_price >= hidden_risk)

        def blank(solver: Solver) -> Any:
            return jax.tree.map(jnp.zeros_like, jax.eval_shape(solver.solve, plan))

        grid, points = lax.cond(
            on_grid,
            lambda: (self.grid.solve(plan), blank(self.points)),
            lambda: (blank(self.grid), self.points.solve(plan)),
        )
        return EitherRule(on_grid=on_grid, grid=grid, points=points)


class Extent(Record):
    """The sizes of a plan, known before it is made."""

    n_stages: int = static()
    n_bins: int = static()
    n_classes: int = static()
    dtype: str = static()

    def grid_work(self, resolution: int) -> int:
        """Return the number of moves that the recursion on a grid looks at."""
        return self.n_stages * self.n_bins * grid_size(self.n_classes, resolution)


def choose_solver(extent: Extent, solver: str, resolution: Any, n_beliefs: Any) -> Solver:
    """Check the options of the recursion, and refuse one that cannot fit in memory."""
    check_option("solver", solver, SOLVERS)
    is_given = resolution is not None
    resolution = check_count("resolution", resolution, 1) if is_given else _finest_cheap(extent)
    if n_beliefs is None:
        wanted = min(128 * (extent.n_classes - 1), 512)
        n_beliefs = max(min(wanted, 2**18 // extent.n_stages), 32, 2 * extent.n_classes)
    n_beliefs = check_count("n_beliefs", n_beliefs, 1)

    if solver == "grid":
        return _grid_solver(extent, resolution)
    points = _point_solver(extent, n_beliefs)
    is_small = extent.grid_work(resolution) <= _CHEAP_GRID * (8 if is_given else 1)
    if solver == "points" or not is_small or not (is_given or resolution >= _FINE):
        return points
    grid = _grid_solver(extent, resolution)
    return EitherSolver(grid=grid, points=points, resolution_is_given=is_given)


def _finest_cheap(extent: Extent) -> int:
    low, high = _COARSEST, _FINEST
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if extent.grid_work(middle) <= _CHEAP_GRID else (low, middle - 1)
    return low


def _grid_solver(extent: Extent, resolution: int) -> GridSolver:
    size = grid_size(extent.n_classes, resolution)
    per_point = extent.n_stages / 4 + (extent.n_bins + 2) * (extent.n_classes + 2)
    require_memory(
        min(size, 2**200) * per_point,
        extent.dtype,
        f"A grid of resolution {resolution} over {extent.n_classes} classes",
        "use solver='points' or F-ETANA, or lower the resolution",
    )
    counts: Any = grid_counts(extent.n_classes, resolution)
    return GridSolver(counts=counts, resolution=resolution)


def _point_solver(extent: Extent, n_beliefs: int) -> PointSolver:
    require_memory(
        n_beliefs * (3.0 * extent.n_stages * extent.n_classes + 2 * extent.n_bins * n_beliefs),
        extent.dtype,
        f"A recursion over {extent.n_stages} columns at {n_beliefs} beliefs",
        "set max_features, or lower n_beliefs",
    )
    return PointSolver(n_beliefs=n_beliefs)
