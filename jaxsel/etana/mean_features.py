"""Scaling the costs until new rows read no more than a given number of features on average."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.branching import first_status, select
from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import safe_divide, take_padded, weighted_mean
from jaxsel._core.sizes import padded_rows
from jaxsel._core.status import Status
from jaxsel._core.types import Array, Scalar
from jaxsel._data.folds import N_FOLDS
from jaxsel._models.etana.plan import Plan
from jaxsel.etana.folds import ENOUGH_ROWS, Deal, over_folds
from jaxsel.etana.policy import Policy
from jaxsel.etana.problem import Problem
from jaxsel.etana.rows import LabelledRows, Sample
from jaxsel.etana.stopping.solver import Solver
from jaxsel.etana.stopping.sweep import Courses

Trial: TypeAlias = Sample | Courses  # rows on which a rule can be tried
# With a target, a policy comes with the mean number of features that its training rows read.
Solved: TypeAlias = tuple[Policy, jax.Array | None]

HALVINGS = 12
_COST_RANGE = 1e6  # searched below the costs at which nothing is worth reading


def _mean_read(policy: Policy, trial: Trial) -> jax.Array:
    """Return the mean number of features that some rows read."""
    weights = jnp.asarray(trial.weights)
    if isinstance(trial, Sample):
        take = functools.partial(take_padded, trial.values, axis=1)
        counts = policy.read_all(take, len(weights)).n_features
    else:
        counts = trial.stops_at(policy.plan, policy.rule)
    # Taken from the most, so that rounding cannot put rows that all read k above a target of k.
    most = jnp.max(jnp.where(weights > 0, counts, 0))
    return most - weighted_mean(most - counts, weights)


def meet_target(
    solver: Solver, plan: Plan, status: jax.Array, trial: Trial, target: Scalar
) -> Solved:
    """Bisect for the least factor on the costs at which rows read no more than the target."""
    status = first_status((~jnp.greater(target, 0), Status.INVALID_INPUT), otherwise=status)
    # All rows read the first feature or none do. A price that stopped the last few from reading a
    # second could stop them all from reading the first, although the target allows for that one.
    costs = jnp.where((plan.step == 0) & jnp.greater_equal(target, 1), 0, plan.costs)

    @jax.jit  # so that asking for its shapes, and then running it, trace it once
    def solved_at(log_scale: jax.Array) -> tuple[Policy, jax.Array]:
        scaled = plan.replace(cost_scale=jnp.exp(log_scale))
        policy = Policy.of(scaled, solver.solve(scaled.replace(costs=costs), trial), status)
        return policy, _mean_read(policy, trial)

    def halve(state: tuple, is_first: jax.Array) -> tuple[tuple, None]:
        low, high, kept = state
        middle = jnp.where(is_first, high, (low + high) / 2)
        solved = solved_at(middle)
        fits = is_first | (solved[1] <= target)
        return select(fits, (low, middle, solved), (middle, high, kept)), None

    cheapest = jnp.min(jnp.where(plan.opens, plan.costs, jnp.inf))
    high = jnp.where(plan.opens.any(), jnp.log(plan.misclassification.max() / cheapest), 0)
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(solved_at, high))
    start = high - jnp.log(_COST_RANGE), high, blank
    return lax.scan(halve, start, jnp.arange(HALVINGS + 1) == 0)[0][2]


def target_for_new_rows(
    problem: Problem, rows: LabelledRows, fit: Callable[[LabelledRows], Solved], target: Scalar
) -> jax.Array:
    """Return the target for the training rows under which new rows meet the given one.

    Features were chosen because they settle the training rows, so those decide sooner than others
    will. Leaving a row out of the counts does not undo that, so the whole fit is repeated on folds.
    They measure by what factor new rows read more, and the allowance beyond the first feature is
    divided by it.
    """

    def reads(fold: Array) -> tuple[jax.Array | None, jax.Array]:
        training, held_out = _split(rows, fold)
        policy, own = fit(training)
        return own, _held_out_reads(policy, held_out, problem.limits.trial_rows)

    n_folds = min(-(-N_FOLDS * ENOUGH_ROWS // padded_rows(len(rows.labels))), N_FOLDS)
    return _lowered(target, over_folds(reads, n_folds)[:n_folds])


@compiled()
def _split(rows: LabelledRows, fold: Array) -> tuple[LabelledRows, LabelledRows]:
    """Return the observations outside a fold, and those in it."""
    held = Deal.in_order(rows).held(fold)
    training = rows.replace(weights=rows.weights * (1 - held))
    return training, rows.replace(weights=rows.weights * held)


@compiled("n_sampled")
def _held_out_reads(policy: Policy, rows: LabelledRows, n_sampled: int | None) -> jax.Array:
    policy, rows = lax.stop_gradient((policy, rows))
    return _mean_read(policy, rows.shared().sample(policy.plan.columns, n_sampled))


@compiled()
def _lowered(target: Scalar, reads: list[tuple[Array, Array]]) -> jax.Array:
    """Shrink what a target allows beyond the first feature, which all rows read or none do."""
    own, held_out = jnp.array(reads).T
    is_counted = jnp.isfinite(held_out)  # a fold of a tiny table may be empty
    own, held_out = (jnp.where(is_counted, x - 1, 0).clip(min=0).sum() for x in (own, held_out))
    share = jnp.where(held_out > own, safe_divide(own, held_out), 1)
    return jnp.minimum(target, 1 + share * (target - 1))
