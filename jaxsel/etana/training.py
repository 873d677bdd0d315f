"""From a plan to a policy: solving for a rule, at the given costs or for a mean number of reads."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.checks import check_count, check_option, check_scalar
from jaxsel._core.compiling import compiled
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import take_padded, weighted_mean
from jaxsel._core.pytree import Record, select
from jaxsel._core.status import Status, first_status
from jaxsel.etana.adaptive import AdaptiveSolver
from jaxsel.etana.policy import Policy
from jaxsel.etana.problem import Problem, Rows
from jaxsel.etana.rules import Solver
from jaxsel.etana.solvers import choose_solver
from jaxsel.etana.survey import Sample, Survey, require_sample_room, sample_rows
from jaxsel.etana.thresholds import JointTraining, PublishedTraining

TRAININGS = ("joint", "published")

_HALVINGS = 12
_COST_RANGE = 1e6  # searched below the costs at which nothing is worth reading


class Training(Record):
    """How a survey becomes a policy."""

    solver: Solver
    mean_features: jax.Array | None

    def finish(self, found: Survey, rows: Rows) -> Policy:
        """Return the policy. The rows are looked at only where the settings need them."""
        needs_rows = self.mean_features is not None or isinstance(self.solver, PublishedTraining)
        return _finish(self, found, rows if needs_rows else None)


def recursion(
    problem: Problem,
    rows: Rows,
    *,
    mean_features: Any,
    solver: str,
    resolution: Any,
    n_beliefs: Any,
) -> Training:
    """Check the options of ETANA."""
    if problem.order != "adaptive":
        chosen = choose_solver(problem.extent, solver, resolution, n_beliefs)
    elif (solver, resolution, n_beliefs) == ("auto", None, None):
        chosen = AdaptiveSolver(max_features=problem.max_features)
    else:
        raise ValueError(
            "order='adaptive' has a stopping rule of its own; leave solver, resolution and "
            "n_beliefs at their defaults."
        )
    return _training(problem, rows, chosen, mean_features)


def threshold_search(
    problem: Problem,
    rows: Rows,
    *,
    mean_features: Any,
    key: jax.Array,
    training: str,
    n_iterations: Any,
    tol: Any,
) -> Training:
    """Check the options of F-ETANA."""
    check_option("training", training, TRAININGS)
    if problem.order == "adaptive":
        raise ValueError("thresholds need one order for all rows; order='adaptive' is ETANA's.")
    if n_iterations is None:
        n_iterations = 100 if training == "joint" else 100_000
    n_iterations, extent = check_count("n_iterations", n_iterations), problem.extent
    if training == "published":
        require_sample_room(problem, rows, extent.n_stages)
        tol = None if tol is None else float(check_scalar("tol", tol, float))
        later: Any = None  # the sample holds the plan's columns, which are not known yet
        solver: Solver = PublishedTraining(
            key=key, sample=later, n_iterations=n_iterations, tol=tol
        )
        return _training(problem, rows, solver, mean_features)
    if tol is not None:
        raise ValueError("tol applies only to training='published'.")
    path_size = extent.n_stages * extent.n_classes
    n_paths = max(min(2**22 // path_size, 4096), 256, 16 * extent.n_classes)
    require_memory(
        (3.0 + extent.n_classes) * n_paths * path_size,
        extent.dtype,
        f"Training thresholds for {extent.n_stages} columns",
        "set max_features",
    )
    solver = JointTraining(key=key, n_paths=n_paths, n_iterations=n_iterations)
    return _training(problem, rows, solver, mean_features)


def _training(problem: Problem, rows: Rows, solver: Solver, mean_features: Any) -> Training:
    if mean_features is not None:
        mean_features = check_scalar(
            "mean_features", mean_features, rows.matrix.dtype, positive=True
        )
        require_sample_room(problem, rows, problem.extent.n_stages)
    return Training(solver=solver, mean_features=mean_features)


@compiled()
def _finish(training: Training, found: Survey, rows: Rows | None) -> Policy:
    training, rows = lax.stop_gradient((training, rows))
    plan, solver = found.plan, training.solver
    sample = None if rows is None else sample_rows(plan, rows)
    if isinstance(solver, PublishedTraining):
        solver = solver.replace(sample=sample)
    if training.mean_features is None or sample is None:
        return Policy.of(plan, solver.solve(plan), found.status)
    return _meet_target(solver, found, sample, training.mean_features)


def _meet_target(solver: Solver, found: Survey, sample: Sample, target: jax.Array) -> Policy:
    """Bisect for the least factor on the costs at which rows read no more than the target."""
    status = first_status((~(target > 0), Status.INVALID_INPUT), otherwise=found.status)

    def policy_at(log_scale: jax.Array) -> Policy:
        plan = found.plan.replace(cost_scale=jnp.exp(log_scale))
        return Policy.of(plan, solver.solve(plan), status)

    def halve(state: tuple, is_first: jax.Array) -> tuple[tuple, None]:
        low, high, kept = state
        middle = jnp.where(is_first, high, (low + high) / 2)
        policy = policy_at(middle)
        reading = policy.read_all(lambda at: take_padded(sample.values, at, 1), len(sample.labels))
        fits = is_first | (weighted_mean(reading.n_features, sample.weights) <= target)
        return select(fits, (low, middle, policy), (middle, high, kept)), None

    plan = found.plan
    cheapest = jnp.min(jnp.where(plan.opens, plan.costs, jnp.inf))
    high = jnp.where(plan.opens.any(), jnp.log(plan.misclassification.max() / cheapest), 0)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(policy_at, high))
    start = high - jnp.log(_COST_RANGE), high, blank
    return lax.scan(halve, start, jnp.arange(_HALVINGS + 1) == 0)[0][2]
