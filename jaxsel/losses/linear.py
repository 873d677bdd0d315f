"""The objective of a generalised linear model, on the rows view of X."""

import math
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.scipy.special import logit

from jaxsel._core.branching import first_status, select, when
from jaxsel._core.compiling import compiled, full_precision
from jaxsel._core.numerics import safe_divide, take_padded
from jaxsel._core.products import transposed
from jaxsel._core.pytree import static
from jaxsel._core.shapes import all_non_negative
from jaxsel._core.status import Status
from jaxsel._core.types import Scalar
from jaxsel._data.views import RowsView
from jaxsel._models.linear import Model
from jaxsel.losses.design import Curvature, Design, pairs, standardised
from jaxsel.losses.family import Family, RowFunction
from jaxsel.losses.objective import Limits, Objective, Restriction, SolverTuning, join
from jaxsel.losses.tails import Tails
from jaxsel.solvers.descent import Map, Solution
from jaxsel.solvers.lbfgs import lbfgs, no_pairs
from jaxsel.solvers.newton import implicit, inverse_root, newton, solve_curvature

# A converged Newton step hardly moves any predictor. Where the loss only flattens out towards
# infinity, every step moves some by about 1.
_ESCAPING_STEP = 0.3
_MOST_DRIFT = 32  # the factor by which an earlier Hessian may be too large
_MOST_NEWTON_PREDICTORS = 32  # its Hessian takes a (t, t) matrix for each row
_TRIALS = 8  # of L-BFGS with such a Hessian, which so needs room for no more pairs


@full_precision
class RowLoss(Protocol):
    """What the objective needs of a `GLM`."""

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array: ...

    def mean(self, z: jax.Array) -> jax.Array: ...

    @property
    def _family(self) -> Family: ...


class LinearObjective(Objective):
    """The weighted mean loss of ``intercept + Z weights``, with a ridge on the weights."""

    loss: RowLoss
    rows: RowsView
    given: jax.Array
    ridge: jax.Array
    tails: Tails | None = None  # with them, the ridge acts on the bulk of each column
    intercept: jax.Array | None = None  # of the model without features, if no link gives it
    ridge_is_default: bool = static(default=False)

    @property
    def y(self) -> jax.Array:
        return self.loss._family.encode(self.given).reshape(len(self.given), -1)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[1], self.loss._family.n_classes or math.prod(self.given.shape[1:])

    @property
    def dtype(self) -> jnp.dtype:
        return self.given.dtype

    @property
    def row_slope(self) -> RowFunction:
        """The first derivative of one row's loss."""
        return self.loss._family.slope or jax.grad(self.loss.row_loss)

    @property
    def row_curvature(self) -> RowFunction:
        """The second derivative of one row's loss."""
        return self.loss._family.curvature or jax.hessian(self.loss.row_loss)

    @property
    def row_variances(self) -> RowFunction:
        """The diagonal of `row_curvature`."""
        return self.loss._family.variances or (lambda z, y: jnp.diagonal(self.row_curvature(z, y)))

    def start(self) -> jax.Array:
        link = self.loss._family.link
        if link is not None and self.rows.scaling.fit_intercept:
            return link(self.rows.weights @ self.y)
        return jnp.zeros(self.shape[1], self.dtype) if self.intercept is None else self.intercept

    def on(
        self, columns: jax.Array, kept: Design | None = None, tile: int = 1
    ) -> "LinearRestriction":
        if kept is None:
            design = Design.of(self.rows, columns).keeping_roots(self.rows.weights, self.shape[1])
        else:
            design = kept.moved_to(self.rows, columns, tile)
        return LinearRestriction(self, design, tile)

    def model(self, columns: jax.Array, weights: jax.Array, free: jax.Array) -> Model:
        scaling = self.rows.scaling.take(columns)
        coef = weights * scaling.inverse_scale[:, None]
        if self.given.ndim == 1 and self.loss._family.n_classes is None:
            coef, free = coef[:, 0], free[0]
        return Model(columns=columns, coef=coef, centre=scaling.mean, free=free)

    @property
    def limits(self) -> Limits:
        return self._limits()

    @compiled()  # a step asks many times, and so it is traced once
    def _limits(self) -> Limits:
        family, scaling = self.loss._family, self.rows.scaling
        valid = family.accepts(self.given).all() & all_non_negative(self.ridge)
        status = first_status(
            (~jnp.isfinite(self.given).all(), Status.NON_FINITE),
            (~valid, Status.INVALID_INPUT),
            otherwise=scaling.status,
        )
        magnitude = family.magnitude(self.rows.weights @ self.y)
        return Limits(scaling.varies, scaling.max_rank, status, magnitude)

    def ridges(self, columns: jax.Array) -> jax.Array:
        """Return the ridge of each of some columns."""
        return self.ridge * self.bulk_variances(columns)

    def bulk_variances(self, columns: jax.Array) -> jax.Array:
        """Return the variance that the ridge ascribes to each of some standardised columns."""
        if self.tails is None:
            return jnp.ones(len(columns), self.dtype)
        return jnp.square(take_padded(self.tails.ridge_scale, columns, fill=1))

    def penalty(self, columns: jax.Array, weights: jax.Array) -> jax.Array:
        """Return the ridge's term for the weights of some columns."""
        return self.ridges(columns) @ jnp.square(weights).reshape(len(columns), -1).sum(axis=1) / 2

    @property
    def free_predictors(self) -> int:
        """The number of linear predictors, less the one that a softmax ignores."""
        return self.shape[1] - bool(self.loss._family.n_classes)

    @property
    def tuning(self) -> SolverTuning:
        n, t = self.rows.shape[0], self.shape[1]
        limit = 512 if t <= _MOST_NEWTON_PREDICTORS else 0
        return SolverTuning(64 * n * t, 8 * n * t, newton_limit=limit, keeps_pairs=False, n_rows=n)


@compiled()
def best_intercept(objective: LinearObjective) -> jax.Array:
    """Minimise a loss of unknown link over the intercept, from the best of the usual links."""

    def value_of(objective: LinearObjective) -> Map:
        losses = jax.vmap(objective.loss.row_loss, (None, 0))
        return lambda z: losses(z, objective.y) @ objective.rows.weights

    frozen = lax.stop_gradient(objective)
    value, mean = value_of(frozen), frozen.rows.weights @ frozen.y
    guesses = jnp.stack([mean, jnp.log(mean), logit(mean), 1 / mean, -1 / mean, 0 * mean])
    values = jax.vmap(value)(guesses)
    usable = jnp.isfinite(values) & jnp.isfinite(guesses).all(axis=1)
    guess, moving = guesses[jnp.argmin(jnp.where(usable, values, jnp.inf))], mean == mean
    best = newton(value, jax.hessian(value), guess, moving, 0.0).params

    def solve(_: Map, vector: jax.Array) -> jax.Array:
        return solve_curvature(jax.hessian(value)(best), moving, vector)

    return implicit(value_of(objective), solve, best, moving)


@compiled()  # a step needs the value in many places, and so it is traced once
def _row_losses(loss: RowLoss, z: jax.Array, y: jax.Array) -> jax.Array:
    return jax.vmap(loss.row_loss, in_axes=(1, 0))(z, y)


class LinearRestriction(Restriction):
    """The same on gathered columns: theta is the (1 + k, t) weights of ``[1, Z]``, flattened."""

    objective: LinearObjective
    kept: Design

    def __init__(self, objective: LinearObjective, design: Design, tile: int = 1) -> None:
        super().__init__(objective, design.columns)
        self.w, self.y, self.tile = objective.rows.weights, objective.y, tile
        self.kept, self.design, self.family = design, design.values, objective.loss._family
        # Of the intercept and then of each column. They are gathered here, outside a solver's loop.
        self.variances = jnp.pad(objective.bulk_variances(self.columns), (1, 0), constant_values=1)
        self.ridges = jnp.pad(objective.ridge * self.variances[1:], (1, 0))

    def predictor(self, theta: jax.Array) -> jax.Array:
        """Return the (t, n) linear predictors."""
        return transposed(theta.reshape(len(self.design), -1)) @ self.design

    def _by_row(self, function: Callable[..., jax.Array], z: jax.Array) -> jax.Array:
        return jax.vmap(function, in_axes=(1, 0), out_axes=-1)(z, self.y)

    def mean_loss(self, z: jax.Array) -> jax.Array:
        """Return the loss of some linear predictors, without the ridge."""
        return _row_losses(self.objective.loss, z, self.y) @ self.w

    def _shift_penalty(self, theta: jax.Array, variances: jax.Array) -> jax.Array | float:
        """Penalise the shift that a softmax ignores. This term is zero at every minimiser."""
        if not self.family.n_classes:
            return 0.0
        shifts = theta.reshape(-1, self.y.shape[1]).mean(axis=1)
        # On the scale of a column's bulk, or it would drown the curvature that those rows give.
        return variances @ jnp.square(shifts) / 2

    def value(self, theta: jax.Array) -> jax.Array:
        penalty = self.penalty(theta) + self._shift_penalty(theta, self.variances)
        return self.mean_loss(self.predictor(theta)) + penalty

    def value_and_gradient(self, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights = theta.reshape(len(self.design), -1)
        gradient = self.design @ (self.slopes(theta) * self.w[None]).T
        gradient += self.ridges[:, None] * weights
        if self.family.n_classes:
            gradient += (self.variances * weights.mean(axis=1))[:, None] / weights.shape[1]
        return self.value(theta), gradient.ravel()

    def penalty(self, theta: jax.Array) -> jax.Array:
        """Return the ridge's term."""
        weights = self.split(theta)[0]
        return jnp.sum(self.ridges[1:, None] * jnp.square(weights)) / 2

    def means(self, theta: jax.Array) -> jax.Array:
        """Return the (t, n) predicted means."""
        return jax.vmap(self.objective.loss.mean, in_axes=1, out_axes=1)(self.predictor(theta))

    def row_curvatures(self, theta: jax.Array) -> jax.Array:
        """Return the (t, n) second derivatives of the rows' losses; 0 for a row without weight."""
        return safe_divide(self._variances(theta), self.w[None])

    def mean_curvature(self, theta: jax.Array) -> jax.Array:
        """Return the mean second derivative h. A gradient g promises a gain of ``g^2 / 2h``."""
        return self._variances(theta).sum() / self.objective.free_predictors

    def _variances(self, theta: jax.Array) -> jax.Array:
        """Return the (t, n) diagonal of `_curvature`."""
        return self._by_row(self.objective.row_variances, self.predictor(theta)) * self.w[None]

    def _curvature(self, theta: jax.Array) -> jax.Array:
        """Return each row's (t, t) second derivative, times its weight."""
        second = self._by_row(self.objective.row_curvature, self.predictor(theta))
        return second * self.w[None, None]

    def _ridges(self) -> jax.Array:
        return jnp.diag(self.ridges)

    def hessian(self, theta: jax.Array) -> jax.Array:
        k, t = len(self.design), self.y.shape[1]
        curvature = self._curvature(theta)
        if t == 1:
            return self.kept.products(curvature[0])[0] + self._ridges()
        first, second, number = pairs(t)
        blocks = self.kept.products(curvature[first, second])[number]
        hessian = blocks.transpose(2, 0, 3, 1).reshape(k * t, k * t)
        hessian += jnp.kron(self._ridges(), jnp.eye(t, dtype=theta.dtype))
        if self.family.n_classes:
            shift = jnp.full((t, t), t**-2.0, theta.dtype)
            hessian += jnp.kron(jnp.diag(self.variances), shift)
        return hessian

    def resumed(
        self, start: jax.Array, moving: jax.Array, magnitude: Scalar
    ) -> tuple[Solution, "LinearRestriction"] | None:
        """Run L-BFGS, preconditioned by an earlier Hessian that is extended to the new columns.

        A column that gains little hardly changes the Hessian, so a few steps of k (n + k)
        operations do. If they do not, Newton's method takes over, and its Hessian is kept instead.
        """
        if (earlier := self.kept.curvature) is None:
            return None
        first_label = 0 if self.objective.rows.scaling.fit_intercept else -1  # the intercept's
        labels = jnp.where(moving, jnp.pad(self.columns, (1, 0), constant_values=first_label), -1)

        def rows_at(places: jax.Array) -> jax.Array:
            own = places[:, None] == jnp.arange(len(labels), dtype=jnp.int32)[None]
            return self.kept.gram_rows(places, earlier.weights) + own * self.ridges[None]

        root = earlier.root.moved_to(labels, rows_at, self.tile)
        P, memory = root.matrix, no_pairs(start, _TRIALS)
        quick = lbfgs(self.expansion, lambda d: d @ P, start, moving, magnitude, memory, _TRIALS)
        quick = quick.with_last_step().replace(pairs=None)
        # Steps are too short where the Hessian has shrunk, and could then pass for the end. A bound
        # on every row's loss of curvature is one on the Hessian's, in any direction.
        is_near = jnp.all(earlier.weights <= _MOST_DRIFT * self._curvature(quick.params)[0, 0])
        is_done = quick.converged & is_near & jnp.all((root.inverse_pivots > 0) | (labels < 0))

        def by_newton(known: tuple[Solution, Curvature]) -> tuple[Solution, Curvature]:
            found = self.by_newton(quick.params, moving, magnitude)
            matrix = inverse_root(self.hessian(found.params), labels >= 0).T
            weights = self._curvature(found.params)[0, 0]
            renewed = Curvature(weights=weights, root=root.replace(matrix=matrix))
            return select(is_done, known, (found, renewed))

        solution, curvature = when(~is_done, by_newton, (quick, earlier.replace(root=root)))
        return solution, LinearRestriction(self.objective, self.kept.replace(curvature=curvature))

    def hessian_root(self, theta: jax.Array, present: jax.Array) -> jax.Array:
        """Return P with ``P'P`` near one predictor's inverse Hessian, in the present columns."""
        if self.kept.curvature is not None:
            return self.kept.curvature.root.matrix
        return self.root_under(self._typical_curvature(theta), present).T

    def root_under(self, curvatures: jax.Array, present: jax.Array) -> jax.Array:
        """Return P with ``P P'`` the inverse Hessian of one predictor, given its rows' weights."""
        moving = jnp.pad(present, (1, 0), constant_values=self.objective.rows.scaling.fit_intercept)
        return inverse_root(self.kept.products(curvatures[None])[0] + self._ridges(), moving)

    def _typical_curvature(self, theta: jax.Array) -> jax.Array:
        return self._variances(theta).sum(axis=0) / self.y.shape[1]

    def preconditioner(self, theta: jax.Array, moving: jax.Array) -> Map:
        t = self.y.shape[1]
        root = self.root_under(self._typical_curvature(theta), moving[t::t])

        def precondition(direction: jax.Array) -> jax.Array:
            change = root @ direction.reshape(-1, t)
            if self.family.n_classes:
                change -= change.mean(axis=1, keepdims=True)
            return change.ravel()

        return precondition

    def better_start(self, theta: jax.Array, moving: jax.Array) -> jax.Array:
        """Give new heavy-tailed columns the Newton step of their bulk, if that lowers the value.

        From zero, a wild row's curvature keeps every step so short that it can pass for the end.
        """
        tails, scaling = self.objective.tails, self.objective.rows.scaling.take(self.columns)
        if tails is None:
            return theta
        weights, free = self.split(theta)
        spread = take_padded(tails.spread, self.columns, fill=1)
        new = (spread < 1) & (weights == 0).all(axis=1) & self.split(moving)[0][:, 0]

        def stepped(theta: jax.Array) -> jax.Array:
            centre = scaling.apply(take_padded(tails.centre, self.columns)[None])[0]
            bulk = jnp.clip(self.design[1:], (centre - spread)[:, None], (centre + spread)[:, None])
            mean = bulk @ self.w * scaling.fit_intercept
            bulk = jnp.where(new[:, None], bulk - mean[:, None], 0)
            curvature = jnp.square(bulk) @ self.w * self.mean_curvature(theta)
            step = -safe_divide(bulk @ (self.slopes(theta) * self.w[None]).T, curvature[:, None])
            trial = join(weights + step, free - mean @ step)
            return jnp.where(self.value(trial) < self.value(theta), trial, theta)

        return when(new.any(), stepped, theta)

    def independent(self) -> jax.Array:
        return self.kept.independent()

    def separates(self, theta: jax.Array) -> jax.Array:
        """Tell whether every row is predicted perfectly."""
        return (self._by_row(self.family.separates, self.predictor(theta)) | (self.w == 0)).all()

    def status_of(self, solution: Solution) -> jax.Array:
        if self.objective.ridge_is_default:  # it is positive, so there is a minimum
            return super().status_of(solution)
        escaping = jnp.abs(self.predictor(solution.step)).max() > _ESCAPING_STEP
        unbounded = self.separates(solution.params) | (escaping & self.family.flattens)
        return first_status(
            ((self.objective.ridge == 0) & unbounded & (self.columns >= 0).any(), Status.SEPARABLE),
            otherwise=super().status_of(solution),
        )

    def slopes(self, theta: jax.Array) -> jax.Array:
        """Return the (t, n) derivatives of the rows' losses."""
        return self._by_row(self.objective.row_slope, self.predictor(theta))

    def slope_size(self, theta: jax.Array) -> jax.Array:
        """Return the root mean square of the residuals, which bounds every column's gradient."""
        return jnp.sqrt(jnp.square(self.slopes(theta)).sum(axis=0) @ self.w)

    def gradient(self, theta: jax.Array) -> jax.Array:
        return self.objective.rows.correlate(self.slopes(theta).T)

    def removal_bounds(self, theta: jax.Array) -> jax.Array:
        if not self.family.self_concordant:
            return super().removal_bounds(theta)
        # Along a move d of the predictors, curvature decays no faster than exp(-range of d). That
        # leaves a rise of at least d'Hd / (2 + range of d) in each row.
        weights, Z = self.split(theta)[0], self.design[1:]
        reach = jnp.maximum(weights.max(axis=1), 0) - jnp.minimum(weights.min(axis=1), 0)
        damped = jnp.square(Z) / (2 + jnp.abs(Z) * reach[:, None])
        if (bends := self.family.bends) is None:  # the predictors do not interact
            return jnp.sum(damped @ self._variances(theta).T * jnp.square(weights), axis=1)
        return (
            damped * self._by_row(lambda z, y: bends(z, y, weights), self.predictor(theta)) @ self.w
        )

    def along(self, theta: jax.Array, columns: jax.Array) -> Map:
        z, Z = self.predictor(theta), standardised(self.objective.rows, columns)

        def value(new: jax.Array) -> jax.Array:
            moved = z + new.reshape(len(columns), -1).T @ Z
            shift = self._shift_penalty(new, self.objective.bulk_variances(columns))
            penalty = self.objective.penalty(columns, new) + shift
            return self.mean_loss(moved) + penalty

        return value
