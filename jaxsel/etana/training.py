"""The steps of every fit: learn a model along an order, then solve for when to stop reading it."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.checks import check_scalar
from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Progress
from jaxsel._core.jax_internals import is_outermost
from jaxsel._core.types import Scalar
from jaxsel._data.chunks import Block
from jaxsel._models.etana.plan import Plan
from jaxsel.etana.candidates import Learnt
from jaxsel.etana.cells.learning import learn_cells
from jaxsel.etana.mean_features import HALVINGS, Solved, meet_target, target_for_new_rows
from jaxsel.etana.naive_bayes.learning import learn_naive_bayes
from jaxsel.etana.policy import Policy
from jaxsel.etana.problem import Problem
from jaxsel.etana.rows import LabelledRows, require_sample_room
from jaxsel.etana.stopping.recursion import EitherSolver, settled
from jaxsel.etana.stopping.solver import Solver
from jaxsel.etana.stopping.sweep import Courses, SweepSolver

# The function that learns each `BeliefModel`, along with its order.
LEARNERS = {"naive_bayes": learn_naive_bayes, "kernel": learn_cells, "auto": learn_cells}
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
    target, learn, size = mean_features, LEARNERS[problem.model], problem.limits.trial_rows
    if target is not None:
        target = check_scalar("mean_features", target, problem.dtype, positive=True)
    needs_sample = not isinstance(solver, SweepSolver) and (target is not None or solver.needs_rows)
    if needs_sample:
        require_sample_room(rows, size, problem.n_stages)

    def solved(learnt: Learnt, rows: LabelledRows, target: Scalar | None) -> Solved:
        tried = (rows, target, size) if needs_sample else (None, target)
        return solve(solver, learnt.plan, learnt.status, *tried)

    def fit_fold(training: LabelledRows) -> Solved:
        return solved(learn(problem, training, None, None), training, target)

    learnt = learn(problem, rows, chunks, progress)
    if learnt.courses is not None:  # they are those of new rows already
        return _swept(solver, learnt, target)
    if target is not None:
        policy, _ = solved(learnt, rows, target_for_new_rows(problem, rows, fit_fold, target))
        return policy.replace(rule=settled(policy.rule)) if is_outermost() else policy
    if isinstance(solver, EitherSolver) and is_outermost():  # then only one need be compiled
        solver = solver.grid if solver.suits_grid(jax.device_get(learnt.plan)) else solver.points
    return solved(learnt, rows, None)[0]


@compiled(work=lambda *_: 2**20)
def _swept(solver: Solver, learnt: Learnt, target: Scalar | None) -> Policy:
    """Return the policy of a model's courses, with their loss and that of its rival's.

    A rule flatters the rows that made it, so each half of them is judged by the other half's.
    """
    assert learnt.courses is not None and learnt.halves is not None
    both = [own for own in (learnt.courses, learnt.rival) if own is not None]
    stacked, weights = jax.tree.map(lambda *own: jnp.stack(own), *both), learnt.courses.weights
    # The first sweep makes the rule from all rows. Then each model has one for each half.
    turns = [(0, jnp.ones_like(learnt.halves))]
    turns += [(k, half) for k in range(len(both)) for half in (learnt.halves, ~learnt.halves)]

    def sweep(turn: tuple[jax.Array, jax.Array]) -> tuple[Policy, jax.Array]:
        model, is_swept = turn
        courses = jax.tree.map(lambda part: part[model], stacked)
        own = courses.replace(weights=weights * is_swept)
        policy = solve(solver, learnt.plan, learnt.status, own, target)[0]
        losses = courses.losses(policy.plan, policy.rule, priced=target is None)
        return policy.replace(plan=policy.plan.replace(model=None)), losses @ (weights * ~is_swept)

    policies, totals = lax.map(sweep, jax.tree.map(lambda *own: jnp.array(own), *turns))
    policy = jax.tree.map(lambda part: part[0], policies)
    losses = totals[1:].reshape(-1, 2).sum(axis=1) / weights.sum()
    return policy.replace(plan=policy.plan.replace(model=learnt.plan.model), losses=losses)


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
