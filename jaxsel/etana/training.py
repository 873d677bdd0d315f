"""The steps of every fit: learn a model along an order, then solve for when to stop reading it."""

from collections.abc import Iterable
from typing import Any

import jax
from jax import lax

from jaxsel._core.checks import check_scalar
from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Progress
from jaxsel._core.jax_internals import is_outermost
from jaxsel._core.types import Scalar
from jaxsel._data.chunks import Block
from jaxsel._models.etana.plan import Plan
from jaxsel.etana.candidates import Learnt
from jaxsel.etana.kernel.learning import learn_kernel_model
from jaxsel.etana.mean_features import HALVINGS, Solved, meet_target, target_for_new_rows
from jaxsel.etana.naive_bayes.chunks import recount
from jaxsel.etana.naive_bayes.learning import learn_naive_bayes
from jaxsel.etana.policy import Policy
from jaxsel.etana.problem import Problem
from jaxsel.etana.rows import LabelledRows, require_sample_room
from jaxsel.etana.stopping.recursion import EitherSolver, settled
from jaxsel.etana.stopping.solver import Solver
from jaxsel.etana.stopping.sweep import Courses, SweepSolver

# The function that learns each `BeliefModel`, along with its order.
LEARNERS = {"naive_bayes": learn_naive_bayes, "kernel": learn_kernel_model}
_OPERATIONS_A_NUMBER = 64


def train(
    problem: Problem,
    rows: LabelledRows,
    solver: Solver,
    mean_features: Scalar | None,
    chunks: Iterable[Block] | None,
    progress: Progress | None,
) -> Policy:
    """Return the policy for the given costs, or for a mean number of features on new rows."""
    if problem.model != "naive_bayes" and chunks is not None:
        raise ValueError("chunks applies only to model='naive_bayes'; pass a sample as X.")
    target, learn, size = mean_features, LEARNERS[problem.model], problem.limits.trial_rows
    if target is not None:
        target = check_scalar("mean_features", target, problem.dtype, positive=True)
    needs_sample = not isinstance(solver, SweepSolver) and (target is not None or solver.needs_rows)
    if needs_sample:
        require_sample_room(rows, size, problem.n_stages)

    def solved(learnt: Learnt, rows: LabelledRows, target: Scalar | None) -> Solved:
        if needs_sample:
            return solve(solver, learnt.plan, learnt.status, rows, target, size)
        return solve(solver, learnt.plan, learnt.status, learnt.courses, target)

    def fit_fold(training: LabelledRows) -> Solved:
        return solved(learn(problem, training, None), training, target)

    learnt = learn(problem, rows, progress)
    if chunks is not None:
        learnt = recount(problem, learnt, chunks)
    if target is not None:
        policy, _ = solved(learnt, rows, target_for_new_rows(problem, rows, fit_fold, target))
        return policy.replace(rule=settled(policy.rule)) if is_outermost() else policy
    if isinstance(solver, EitherSolver) and is_outermost():  # then only one need be compiled
        solver = solver.grid if solver.suits_grid(jax.device_get(learnt.plan)) else solver.points
    return solved(learnt, rows, None)[0]


def _work(
    solver: Solver, plan: Plan, status: object, rows: object, target: object, *_: object
) -> int:
    """Return the size of the arguments that would take as long to work through as the solver."""
    return solver.operations(plan) * (1 if target is None else HALVINGS) // _OPERATIONS_A_NUMBER


@compiled("n_sampled", work=_work)
def solve(
    solver: Solver,
    plan: Plan,
    status: jax.Array,
    rows: LabelledRows | Courses | None,
    target: Scalar | None,
    n_sampled: int | None = None,
) -> Solved:
    """Return the policy at the plan's costs, or at those under which some rows meet a target."""
    solver, rows, target = lax.stop_gradient((solver, rows, target))
    trial: Any = rows
    if isinstance(rows, LabelledRows):
        trial = rows.shared().sample(plan.columns, n_sampled)
    if target is None or trial is None:
        return Policy.of(plan, solver.solve(plan, trial), status), None
    return meet_target(solver, plan, status, trial, target)
