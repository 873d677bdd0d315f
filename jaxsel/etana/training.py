"""The steps of a fit: a plan, then a rule for the given costs or for a mean number of reads."""

import functools
from collections.abc import Callable, Iterable

import jax
from jax import lax

from jaxsel._core.checks import check_count, check_option, check_scalar
from jaxsel._core.compiling import compiled, is_outermost
from jaxsel._core.driver import Progress
from jaxsel._core.memory import require_memory
from jaxsel._core.types import ArrayLike, Scalar
from jaxsel._data.matrix import MatrixLike
from jaxsel._data.sampling import Block
from jaxsel._data.weighting import Weighting
from jaxsel.etana.chunks import recount
from jaxsel.etana.kernel_training import train_kernel_model
from jaxsel.etana.mean_features import HALVINGS, Solved, mean_read, meet_target, target_for_new_rows
from jaxsel.etana.ordering.adaptive import AdaptiveSolver
from jaxsel.etana.plan import Plan
from jaxsel.etana.planning import make_plan
from jaxsel.etana.policy import Policy
from jaxsel.etana.problem import Problem, refuse_for_kernel_model
from jaxsel.etana.rows import Rows, check_rows, require_sample_room, sample_rows
from jaxsel.etana.stopping.rule import Solver
from jaxsel.etana.stopping.solvers import EitherRule, EitherSolver, choose_solver
from jaxsel.etana.stopping.sweep import SweepSolver
from jaxsel.etana.stopping.thresholds import JointTraining, PublishedTraining

TRAININGS = ("joint", "published")

_OPERATIONS_A_NUMBER = 64


def recursion(
    problem: Problem, solver: str, resolution: int | None, n_beliefs: int | None
) -> Solver:
    """Check the options of ETANA."""
    if problem.model == "kernel":
        is_set = {"resolution": resolution is not None, "n_beliefs": n_beliefs is not None}
        refuse_for_kernel_model(solver=solver != "auto", **is_set)
        return Solver()  # the sweep has no settings
    if problem.order != "adaptive":
        return choose_solver(problem, solver, resolution, n_beliefs)
    if (solver, resolution, n_beliefs) != ("auto", None, None):
        raise ValueError(
            "order='adaptive' has a stopping rule of its own; leave solver, resolution and "
            "n_beliefs at their defaults."
        )
    return AdaptiveSolver(max_features=problem.max_features.bound)


def threshold_search(
    problem: Problem,
    key: jax.Array,
    training: str,
    n_iterations: int | None,
    tol: float | None,
) -> Solver:
    """Check the options of F-ETANA."""
    check_option("training", training, TRAININGS)
    if problem.order == "adaptive":
        raise ValueError("thresholds need one order for all rows; order='adaptive' is ETANA's.")
    if n_iterations is None:
        n_iterations = 100 if training == "joint" else 100_000
    n_iterations = check_count("n_iterations", n_iterations)
    if training == "published":
        tol = None if tol is None else float(check_scalar("tol", tol, float))
        return PublishedTraining(key=key, n_iterations=n_iterations, tol=tol)
    if tol is not None:
        raise ValueError("tol applies only to training='published'.")
    path_size = problem.n_stages * problem.n_classes
    n_paths = max(min(2**22 // path_size, 4096), 256, 16 * problem.n_classes)
    require_memory(
        (3.0 + problem.n_classes) * n_paths * path_size,
        problem.dtype,
        f"Training thresholds for {problem.n_stages} columns",
        "set max_features",
    )
    return JointTraining(key=key, n_paths=n_paths, n_iterations=n_iterations)


def train(
    problem: Problem,
    rows: Rows,
    solver: Solver,
    mean_features: Scalar | None,
    chunks: Iterable[Block] | None,
    progress: Progress | None,
) -> Policy:
    """Estimate the model, order the features, and solve for the stopping rule."""
    if problem.model == "kernel" and chunks is not None:
        raise ValueError("chunks applies only to model='naive_bayes'; pass a sample as X.")
    if mean_features is None:
        return _planned(problem, rows, solver, False, chunks, progress)(None)[0]
    target = check_scalar("mean_features", mean_features, problem.dtype, positive=True)
    solve = _planned(problem, rows, solver, True, chunks, progress)

    def fit_fold(training: Rows) -> Solved:
        return _planned(problem, training, solver, True, None, None)(target)

    return solve(target_for_new_rows(problem, rows, fit_fold, target))[0]


def _planned(
    problem: Problem,
    rows: Rows,
    solver: Solver,
    has_target: bool,
    chunks: Iterable[Block] | None,
    progress: Progress | None,
) -> Callable[[Scalar | None], Solved]:
    """Make the plan, and return the function that solves its rule for a target."""
    if problem.model == "kernel":
        return functools.partial(_sweep, *train_kernel_model(problem, rows, progress))
    needs_rows = has_target or isinstance(solver, PublishedTraining)
    if needs_rows:
        require_sample_room(problem, rows, problem.trial_rows, problem.n_stages)
    plan, status = make_plan(problem, rows, progress)
    if chunks is not None:
        plan, status = recount(problem, plan, status, chunks)
    if isinstance(solver, EitherSolver) and not has_target and is_outermost():
        solver = solver.settled(plan)
    own, size = (rows, problem.trial_rows) if needs_rows else (None, None)
    return lambda target: _solve(solver, plan, status, own, target, size)


def fit_problem(
    X: MatrixLike,
    y: ArrayLike,
    *,
    problem: Problem,
    solver: Solver,
    mean_features: Scalar | None = None,
    weights: ArrayLike | None = None,
    weighting: Weighting = "counts",
    chunks: Iterable[Block] | None = None,
    progress: Progress | None = None,
) -> Policy:
    """Fit as `jaxsel.etana.fit` does, given options that are already checked, and may be padded."""
    rows = check_rows(X, y, weights, weighting, problem.n_classes)
    return train(problem, rows, solver, mean_features, chunks, progress)


def swept(plan: Plan, status: jax.Array, solver: SweepSolver, target: Scalar | None) -> Policy:
    """Return the policy that a sweep gives, at the plan's costs or for a mean number of reads."""
    return _sweep(plan, status, solver, target)[0]


@compiled()
def _sweep(plan: Plan, status: jax.Array, solver: SweepSolver, target: Scalar | None) -> Solved:
    if target is None:
        return Policy.of(plan, solver.solve(plan), status), None
    return meet_target(solver, plan, status, target, lambda p: solver.mean_features(p.plan, p.rule))


def _work(
    solver: Solver, plan: Plan, status: object, rows: object, target: object, *_: object
) -> int:
    """Return the size of the arguments that would take as long to work through as the solver."""
    return solver.operations(plan) * (1 if target is None else HALVINGS) // _OPERATIONS_A_NUMBER


@compiled("n_sampled", work=_work)
def _solve(
    solver: Solver,
    plan: Plan,
    status: jax.Array,
    rows: Rows | None,
    target: Scalar | None,
    n_sampled: int | None,
) -> Solved:
    solver, rows, target = lax.stop_gradient((solver, rows, target))
    sample = None if rows is None else sample_rows(plan, rows, n_sampled)
    if isinstance(solver, PublishedTraining):
        solver = solver.replace(sample=sample)
    if target is None or sample is None:
        rule = solver.solve(plan)
        used = rule
        if isinstance(solver, EitherSolver) and isinstance(rule, EitherRule):
            used = {True: rule.grid, False: rule.points, None: rule}[solver.on_grid]
        return Policy.of(plan, used, status).replace(rule=rule), None
    return meet_target(solver, plan, status, target, lambda policy: mean_read(policy, sample))
