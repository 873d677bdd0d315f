"""The minimiser of a smooth objective on some columns, started from that on earlier ones.

A refit takes Newton steps if the largest model that the run has room for is within the objective's
`SolverTuning.newton_limit`, and uses L-BFGS beyond that. `Restriction.resumed` may replace both
with a solver that reuses more of the last refit than its weights. Under signs, an active set
repeats the solve.
"""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.sparse.linalg import cg

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import first_status
from jaxsel._core.numerics import take_padded, with_derivative_of
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._core.types import Scalar
from jaxsel._models.linear import Model
from jaxsel.losses.objective import Objective, Restriction, join, positions_in
from jaxsel.solvers.descent import Map, Solution
from jaxsel.solvers.lbfgs import lbfgs, no_pairs
from jaxsel.solvers.newton import implicit, solve_curvature
from jaxsel.solvers.signs import within_signs


class Fit(Record):
    """A minimiser on some columns."""

    columns: jax.Array  # -1 where a column is absent or dependent
    theta: jax.Array
    value: jax.Array
    status: jax.Array
    # What only the next refit needs: the (s, y) pairs of L-BFGS, and `Restriction.kept`.
    pairs: jax.Array | None = None
    kept: Any = None

    def bare(self) -> Self:
        """Return the part that is worth storing."""
        return self.replace(pairs=None, kept=None)

    @property
    def rank(self) -> jax.Array:
        """The number of columns that carry weight."""
        return jnp.sum(self.columns >= 0, axis=-1, dtype=jnp.int32)


def empty_fit(objective: Objective, capacity: int) -> Fit:
    """Return the point from which the first refit starts."""
    free = objective.start()
    theta = join(jnp.zeros((capacity, objective.shape[1]), free.dtype), free)
    nothing = jnp.full(capacity, -1, jnp.int32)
    restriction, tuning = objective.on(nothing), objective.tuning
    remembers = len(theta) > tuning.newton_limit
    return Fit(
        columns=nothing,
        theta=theta,
        value=restriction.value(theta),
        status=jnp.asarray(objective.limits.status, jnp.int32),
        pairs=no_pairs(theta, tuning.n_pairs) if remembers and tuning.keeps_pairs else None,
        kept=restriction.kept,
    )


def refit(
    objective: Objective, previous: Fit, columns: jax.Array, magnitude: Scalar, tile: int = 1
) -> Fit:
    """Minimise over the independent ones of the given columns and the free parameters."""
    limits, tuning = objective.limits, objective.tuning
    usable = take_padded(limits.usable, columns, fill=False)
    restriction = objective.on(jnp.where(usable, columns, -1), previous.kept, tile)
    independent = restriction.independent()
    independent &= jnp.cumsum(independent, dtype=jnp.int32) <= limits.max_rank
    columns = jnp.where(independent, columns, -1)

    source = _positions_before(objective, previous, columns)
    start, pairs, kept = take_padded(previous.theta, source), previous.pairs, restriction.kept
    moving = moving_entries(objective, columns, len(start))
    start = restriction.better_start(start, moving)

    def solve(start: jax.Array, moving: jax.Array) -> Solution:
        if len(start) <= tuning.newton_limit:
            return restriction.by_newton(start, moving, magnitude)
        precondition = restriction.preconditioner(start, moving)
        known = no_pairs(start, tuning.n_pairs) if pairs is None else take_padded(pairs, source, 2)
        return lbfgs(restriction.expansion, precondition, start, moving, magnitude, known)

    def gradient(theta: jax.Array) -> jax.Array:
        return restriction.value_and_gradient(theta)[1]

    if (own := restriction.resumed(start, moving, magnitude)) is not None:
        solution, kept = own
    else:
        solution = within_signs(solve, gradient, start, moving, restriction.signs)
    status = first_status(
        (~jnp.isfinite(solution.value), Status.NON_FINITE),
        otherwise=restriction.status_of(solution),
    )
    fit = Fit(columns=columns, theta=solution.params, value=solution.value, status=status)
    return fit.replace(pairs=None if pairs is None else solution.pairs, kept=kept)


def _positions_before(objective: Objective, previous: Fit, columns: jax.Array) -> jax.Array:
    """Return where each parameter of a fit on these columns lay in the previous one, or -1."""
    positions = jnp.arange(len(previous.theta), dtype=jnp.int32)
    weights, free = Restriction(objective, columns).split(positions)
    return join(take_padded(weights, positions_in(previous.columns, columns), fill=-1), free)


def models_of(objective: Objective, fits: Fit, *, nested: bool = False) -> tuple[Model, jax.Array]:
    """Put stacked fits into the user's units, and return their values too.

    Derivatives hold the columns fixed and follow the minimiser, not the solver's iterations.
    Nested fits keep each column in one position, so they can share the last one's data.
    """

    def report(objective: Objective, fit: Fit, theta: jax.Array) -> Model:
        return objective.model(fit.columns, *objective.on(fit.columns).split(theta))

    def differentiable(objective: Objective, fits: Fit) -> tuple[Model, jax.Array]:
        shared = objective.on(fits.columns[-1]) if nested else None
        frozen = lax.stop_gradient(objective)

        def one(fit: Fit) -> tuple[Model, jax.Array]:
            restriction = shared or objective.on(fit.columns)
            moving = moving_entries(objective, fit.columns, len(fit.theta))
            moving &= ~restriction.held(fit.theta)
            theta = followed(restriction, frozen.on(fit.columns), fit.theta, moving)
            return report(objective, fit, theta), restriction.value(theta)

        # Running a model's forward pass again costs less than keeping it for every model.
        size = max(objective.tuning.evaluation_size, objective.tuning.n_rows * fits.theta.shape[1])
        return map_in_batches(jax.checkpoint(one), fits, item_size=16 * size)

    known = jax.vmap(lambda fit: report(objective, fit, fit.theta))(fits), fits.value
    return with_derivative_of(differentiable, known, objective, fits)


def followed(
    restriction: Restriction, frozen: Restriction, theta: jax.Array, moving: jax.Array
) -> jax.Array:
    """Give a minimiser its derivative. ``frozen`` is the same restriction, without any."""
    solve = functools.partial(_solve, frozen, lax.stop_gradient(theta), moving)
    return implicit(restriction.value, solve, theta, moving)


def _solve(
    restriction: Restriction, theta: jax.Array, moving: jax.Array, product: Map, vector: jax.Array
) -> jax.Array:
    """Divide by the Hessian at a minimiser, which is the identity where nothing moves."""

    def directly() -> jax.Array:
        return solve_curvature(restriction.hessian(theta), moving, vector)

    def iteratively() -> jax.Array:
        root, diagonal = restriction.preconditioner(theta, moving), restriction.expansion(theta)[2]

        def roughly(residual: jax.Array) -> jax.Array:
            (turned,) = jax.linear_transpose(root, theta)(residual)
            return jnp.where(moving, root(turned / diagonal), 0)

        tolerance = epsilon(vector) ** (2 / 3)
        return cg(product, jnp.where(moving, vector, 0), M=roughly, tol=tolerance)[0]

    # Most models of a path play no part in what is differentiated.
    solve = directly if len(theta) <= restriction.objective.tuning.newton_limit else iteratively
    solved = lax.cond(jnp.any(vector != 0), solve, lambda: vector)
    return jnp.where(moving, solved, vector)


def moving_entries(objective: Objective, columns: jax.Array, size: int) -> jax.Array:
    """Return the mask of a theta's free parameters, and of the weights of columns other than -1."""
    weights = jnp.repeat(columns >= 0, objective.shape[1])
    return jnp.pad(weights, (size - len(weights), 0), constant_values=True)
