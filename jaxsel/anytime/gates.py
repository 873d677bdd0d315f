"""The model in which each group is bought to some degree, and what buying the rest would gain.

A gate that is open by m acts as the ridge that shrinks a lone column's weight by
``s = 1 - sqrt(1 - m)``: that is ``h (1 - s) / s``, for the curvature h of the loss without
features. The column then explains m times what it could. With s = m it would explain more than was
paid for, and gradients would drive the scores towards ties.
"""

import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import first_status
from jaxsel._core.compiling import full_precision
from jaxsel._core.lapack import cholesky, solve_triangular
from jaxsel._core.numerics import gain_tolerance, safe_divide, safe_sqrt, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._data.scaling import standardise_targets
from jaxsel._data.views import GramView, LazyGram
from jaxsel._models.linear import Model
from jaxsel.fitters.refit import followed, moving_entries
from jaxsel.fitters.rounding import least_gain
from jaxsel.fitters.scores import gradient_gains
from jaxsel.fitters.solutions import Snapshot, in_units
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.scores import Blocks, group_blocks, group_whiteners
from jaxsel.linalg.whitening import whiten
from jaxsel.losses.design import Design
from jaxsel.losses.linear import LinearObjective, LinearRestriction
from jaxsel.losses.objective import join
from jaxsel.selection.bundles import OverlapsOf, column_overlaps
from jaxsel.selection.candidates import Candidates
from jaxsel.solvers.descent import Solution
from jaxsel.solvers.lbfgs import lbfgs, no_pairs

_PAIRS = 32  # a trial starts close to its answer, and needs few


class Gated(NamedTuple):
    """A fit under some gates."""

    model: Model
    value: jax.Array  # the loss and the ridge, without the gates' terms
    gains: jax.Array  # of the groups, in any unit
    least_gain: jax.Array  # that is more than rounding
    overlaps: OverlapsOf
    status: jax.Array | int
    start: jax.Array | None  # for the next fit


def _shrinkage(candidates: Candidates, closed: jax.Array) -> jax.Array:
    """Return each column's s, given 1 - m for each group."""
    shrinkage = candidates.groups.spread(1 - safe_sqrt(closed))
    return jnp.where(candidates.optional, shrinkage, candidates.always)


class GatedSquares:
    """Least squares under gates, in closed form."""

    start = None

    def __init__(self, view: GramView, ridge: jax.Array, candidates: Candidates, rule: str) -> None:
        self.view, self.ridge, self.candidates, self.rule = view, ridge, candidates, rule
        self.R, self.u = _square_root(view)
        self.whiteners: Blocks = ()
        if rule == "omp":
            groups = candidates.groups
            self.whiteners = group_whiteners(groups, _blocks(groups, self.R), candidates.optional)

    def fit(self, closed: jax.Array, start: jax.Array | None) -> Gated:
        """Solve in the dual form, where a shut gate is a plain zero."""
        R, u, ridge, s = self.R, self.u, self.ridge, _shrinkage(self.candidates, closed)
        jitter = epsilon(R) ** 0.5
        variance = (s / ((ridge + jitter) * s + (1 - s)))[:, None]
        factor = cholesky(jnp.eye(len(R), dtype=R.dtype) + R @ (variance * R.T))
        A, a = solve_triangular(factor, R, lower=True), solve_triangular(factor, u, lower=True)
        # The jitter keeps the factor finite at open gates; one refinement takes its bias back out.
        pull = jitter * variance * (A.T @ a)
        correlation = A.T @ (a - A @ (variance * pull))
        weights = variance * (correlation + pull)
        gradient = correlation - ridge * weights
        left = 1 - jnp.sum(weights * (R.T @ u + gradient))
        gradient = jnp.where(self.candidates.optional[:, None], gradient, 0)

        def given_model(columns: jax.Array) -> jax.Array:
            part = take_padded(A, columns, axis=1)
            identity = jnp.eye(columns.shape[1], dtype=part.dtype)[None]
            return jnp.einsum("rbi,rbj->bij", part, part) + ridge * identity

        columns = jnp.arange(len(s), dtype=jnp.int32)
        snapshot = Snapshot(columns=columns, weights=weights, value=left / 2)
        model, value = in_units(snapshot, self.view.scaling, self.view.targets)
        groups = self.candidates.groups
        overlaps = functools.partial(column_overlaps, groups, gradient.T, given_model)
        gains = self._gains(gradient, A)
        return Gated(model, value, gains, least_gain(left), overlaps, Status.RUNNING, None)

    def _gains(self, gradient: jax.Array, unexplained: jax.Array) -> jax.Array:
        groups, optional = self.candidates.groups, self.candidates.optional
        if self.rule != "fr":
            return gradient_gains(self.rule, groups, self.whiteners, gradient.T)
        gains = []
        parts = _blocks(groups, unexplained), groups.split(gradient), groups.split(optional)
        for block, r, keep in zip(*parts, strict=True):
            curvature = block + self.ridge * jnp.eye(block.shape[-1], dtype=block.dtype)[None]
            gains.append(jnp.square(whiten(curvature, r, keep=keep)[0]).sum(axis=(1, 2)))
        return groups.merge(gains)


def _square_root(view: GramView) -> tuple[jax.Array, jax.Array]:
    """Return R and u of min(n, p) rows, with R'R the Gram matrix and R'u the correlations."""
    n, p = view.shape
    if isinstance(view, LazyGram) and n < p:
        rows, centre = view.rows, view.scaling.fit_intercept
        U = standardise_targets(view.y.reshape(n, -1), rows.weights, centre)[0]
        root = safe_sqrt(rows.weights)[:, None]
        return root * rows.take(jnp.arange(p)), root * U
    gram = view.rows.gram() if isinstance(view, LazyGram) else view.columns(jnp.arange(p))
    both = whiten(gram, jnp.hstack([gram, view.targets.correlation.T]))[0]
    return both[:, :p], both[:, p:]


def _blocks(groups: Groups, columns: jax.Array) -> list[jax.Array]:
    return [jnp.einsum("gsr,gtr->gst", part, part) for part in groups.split(columns.T)]


class _Problem(Record):
    """A smooth objective on all columns, with one more ridge for each."""

    objective: LinearObjective
    design: Design
    ridges: jax.Array

    @property
    def restriction(self) -> LinearRestriction:
        restriction = LinearRestriction(self.objective, self.design)
        restriction.ridges += jnp.pad(self.ridges, (1, 0))
        return restriction

    def moving(self, theta: jax.Array) -> jax.Array:
        return moving_entries(self.objective, self.design.columns, len(theta))

    def solved(self, start: jax.Array, magnitude: jax.Array, *, is_trial: bool) -> Solution:
        """Minimise, with no derivative. Trials from one start share their Hessian's product."""
        own, start, magnitude = lax.stop_gradient((self, start, magnitude))
        Q, moving = own.restriction, own.moving(start)
        if len(start) <= own.objective.tuning.newton_limit and not is_trial:
            return Q.by_newton(start, moving, magnitude)
        precondition, pairs = Q.preconditioner(start, moving), no_pairs(start, _PAIRS)
        return lbfgs(Q.expansion, precondition, start, moving, magnitude, pairs)

    def followed(self, theta: jax.Array) -> jax.Array:
        """Give a minimiser its derivative."""
        frozen = lax.stop_gradient(self).restriction
        return followed(self.restriction, frozen, theta, self.moving(theta))

    def opened(self, columns: jax.Array) -> Self:
        return self.replace(ridges=jnp.where(columns, 0, self.ridges))


@jax.custom_jvp
def _minimum(problem: _Problem, theta: jax.Array) -> jax.Array:
    """Return the value at a minimiser, whose own change matters only to a second derivative."""
    return problem.restriction.value(theta)


@_minimum.defjvp
@full_precision
def _minimum_change(
    primals: tuple[_Problem, jax.Array], tangents: tuple[_Problem, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    theta = primals[0].followed(primals[1])
    return jax.jvp(lambda own: own.restriction.value(theta), primals[:1], tangents[:1])


class GatedSmooth:
    """Any loss of a linear predictor under gates, differentiated through its minimiser."""

    def __init__(self, objective: LinearObjective, candidates: Candidates, rule: str) -> None:
        self.objective, self.candidates, self.rule = objective, candidates, rule
        (p, t), groups, limits = objective.shape, candidates.groups, objective.limits
        self.usable = limits.usable & candidates.optional
        columns = jnp.arange(p, dtype=jnp.int32)
        used = jnp.where(limits.usable & ~candidates.exclude, columns, -1)
        self.design = Design.of(objective.rows, used)
        self.start = join(jnp.zeros((p, t), objective.dtype), objective.start())
        self.plain = LinearRestriction(objective, self.design)
        curvature = self.plain.mean_curvature(self.start)
        self.curvature = jnp.where(curvature > 0, curvature, 1)
        self.magnitude = jnp.maximum(jnp.abs(self.plain.value(self.start)), limits.magnitude)
        self.slope_size = lax.stop_gradient(self.plain.slope_size(self.start))
        self.whiteners: Blocks = ()
        if rule == "omp":
            blocks = group_blocks(objective.rows, groups)
            self.whiteners = group_whiteners(groups, blocks, candidates.optional)

    def fit(self, closed: jax.Array, start: jax.Array | None) -> Gated:
        """Minimise from the last fit. Under "fr", do so again with each group's gate open."""
        assert start is not None
        objective, groups, s = (
            self.objective,
            self.candidates.groups,
            _shrinkage(self.candidates, closed),
        )
        ridges = self.curvature * (1 - s) / (s + epsilon(s))
        problem = _Problem(objective=objective, design=self.design, ridges=ridges)
        solution = problem.solved(start, self.magnitude, is_trial=False)
        theta, known = problem.followed(solution.params), solution.params

        weights, free = self.plain.split(theta)
        gradient = self.plain.split(self.plain.value_and_gradient(theta)[1])[0].T
        gradient = jnp.where(self.usable[None], safe_divide(gradient, self.slope_size), 0)
        if self.rule == "fr":
            gains = _minimum(problem, known) - self._with_each_open(problem, known)
            least = gain_tolerance(gains) * self.magnitude
        else:
            gains = gradient_gains(self.rule, groups, self.whiteners, gradient)
            least = jnp.asarray(100 * epsilon(gains), gains.dtype) ** 2
        status = first_status(
            (~jnp.isfinite(solution.value), Status.NON_FINITE),
            otherwise=lax.stop_gradient(self.plain.status_of(solution)),
        )
        model = objective.model(jnp.arange(len(s), dtype=jnp.int32), weights, free)
        overlaps = functools.partial(column_overlaps, groups, gradient, objective.rows.blocks)
        return Gated(model, self.plain.value(theta), gains, least, overlaps, status, known)

    def _with_each_open(self, problem: _Problem, start: jax.Array) -> jax.Array:
        groups = self.candidates.groups

        def opened(group: jax.Array) -> _Problem:
            return problem.opened(self.usable & (groups.of_column == group))

        def minimiser(group: jax.Array) -> jax.Array:
            return opened(group).solved(start, self.magnitude, is_trial=True).params

        numbers, tuning = jnp.arange(groups.count, dtype=jnp.int32), self.objective.tuning
        size = tuning.line_size + 2 * _PAIRS * len(start) + len(self.usable) ** 2
        minimisers = map_in_batches(minimiser, numbers, item_size=size)
        value = jax.checkpoint(lambda own: _minimum(opened(own[0]), own[1]))
        return map_in_batches(value, (numbers, minimisers), item_size=size)
