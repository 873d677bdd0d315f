"""The objective of a loss of a linear predictor, on the rows view of X."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import SharedData
from jaxsel._core.branching import first_status, select, when
from jaxsel._core.compiling import compiled
from jaxsel._core.memory import has_memory
from jaxsel._core.numerics import safe_divide, take_padded
from jaxsel._core.products import transposed
from jaxsel._core.pytree import static
from jaxsel._core.shapes import all_non_negative
from jaxsel._core.status import Status
from jaxsel._core.types import Scalar
from jaxsel._data.dense import ByColumns, Dense
from jaxsel._data.views import RowsView
from jaxsel._data.weighting import Sample
from jaxsel._models.linear import Model
from jaxsel.losses.design import Curvature, Design, pairs, standardised
from jaxsel.losses.objective import Limits, Objective, Restriction, SolverTuning, join
from jaxsel.losses.tails import Rarity, Tails
from jaxsel.selection.evidence import Evidence, effective_size
from jaxsel.solvers.descent import Map, Solution
from jaxsel.solvers.lbfgs import lbfgs, no_pairs
from jaxsel.solvers.newton import inverse_root

# A converged Newton step hardly moves any predictor. Where the loss only flattens out towards
# infinity, every step moves some by about 1.
_ESCAPING_STEP = 0.3
_MOST_DRIFT = 32  # the factor by which an earlier Hessian may be too large
_MOST_NEWTON_PREDICTORS = 32  # its Hessian takes a (t, t) matrix for each row
_RARE_PRIOR = 0.5  # of the prior on a weight, for what a rare indicator does to its few rows
_LEAST_VARIANCE = 0.01  # of a row in Pearson's statistic, as a share of the mean variance
_COPIES = 4  # of X, that half the memory must hold for a batch to make one
_FEW_PAIRS = 16  # of L-BFGS, where it stands in for Newton's method
_TRIALS = 8  # of L-BFGS with such a Hessian, which so needs room for no more pairs


class LinearObjective(Objective, SharedData):
    """The weighted mean loss of ``offset + intercept + Z weights``, with a ridge on the weights."""

    loss: Any  # a `jaxsel.losses.Family`
    rows: RowsView
    given: jax.Array  # the targets, as the user gave them
    ridge: jax.Array
    tails: Tails | None = None  # with them, the ridge acts on the bulk of each column
    rarity: Rarity | None = None
    prior: jax.Array | None = None  # the part of the ridge that grows with a column's rarity
    offset: jax.Array | None = None  # (t, n), and 0 for a row without weight
    signs: jax.Array | None = None  # (p,)
    intercept: jax.Array | None = None  # of the model without features, if it was searched for
    ridge_is_default: bool = static(default=False)

    @property
    def y(self) -> jax.Array:
        """The (c, n) targets that the loss takes."""
        return self.loss.encode(self.given)

    @property
    def shape(self) -> tuple[int, int]:
        return self.rows.shape[1], math.prod(self.loss.predictor_shape(self.given))

    @property
    def dtype(self) -> jnp.dtype:
        return self.given.dtype

    def start(self) -> jax.Array:
        if not self.rows.scaling.fit_intercept:
            return jnp.zeros(self.shape[1], self.dtype)
        if self.intercept is None:
            return self.loss.best_intercept(self.y @ self.rows.weights)
        return self.intercept

    def for_batch(self, batched: Self) -> tuple[Self, Self]:
        """Let the fits of a ``vmap`` share one shifted copy of a dense X.

        If X takes over an eighth of the memory, or is in half precision, there is no copy, and each
        step shifts X as it reads.
        """
        X, shift, flags = self.rows.matrix, self.rows.scaling.shift, batched.rows
        is_shared = not any(jax.tree.leaves((flags.matrix, flags.scaling.shift)))
        if type(X) is not Dense or X.values.dtype != X.dtype or not is_shared:
            return self, batched
        if not has_memory(_COPIES * X.values.size, X.dtype):
            return self, batched
        copy = ByColumns(values=X.values, shifted=transposed(X.values - shift[None]), shift=shift)
        return (
            self.replace(rows=self.rows.replace(matrix=copy)),
            batched.replace(rows=flags.replace(matrix=jax.tree.map(lambda _: False, copy))),
        )

    def everywhere(self, intercept: jax.Array) -> jax.Array:
        """Return the (t, n) predictors of a model without features."""
        z = jnp.broadcast_to(intercept[:, None], (len(intercept), len(self.given)))
        return (
            z if self.offset is None else jnp.where(self.rows.weights[None] > 0, z, 0) + self.offset
        )

    @property
    def first_slopes(self) -> jax.Array:
        """The (t, n) slopes of the model without features: the targets, as residuals."""
        w = self.rows.weights
        return jnp.where(w[None] > 0, self.loss.slopes(self.everywhere(self.start()), self.y, w), 0)

    def on(
        self, columns: jax.Array, kept: Design | None = None, tile: int = 1
    ) -> "LinearRestriction":
        if kept is None:
            is_plain = self.shape[1] == 1 and self.loss.is_rowwise and self.signs is None
            design = Design.of(self.rows, columns).keeping_roots(self.rows.weights, is_plain)
        else:
            design = kept.moved_to(self.rows, columns, tile)
        return LinearRestriction(self, design, tile)

    def as_fitted(self, columns: jax.Array, kept: Design) -> "LinearRestriction":
        return LinearRestriction(self, kept)

    def model(self, columns: jax.Array, weights: jax.Array, free: jax.Array) -> Model:
        scaling = self.rows.scaling.take(columns)
        coef = weights * scaling.inverse_scale[:, None]
        free = jnp.zeros_like(free) if self.loss.has_baseline else free
        if not self.loss.predictor_shape(self.given):
            coef, free = coef[:, 0], free[0]
        return Model(columns=columns, coef=coef, centre=scaling.mean, free=free)

    @property
    def limits(self) -> Limits:
        return self._limits()

    @compiled()  # a step asks many times, and so it is traced once
    def _limits(self) -> Limits:
        scaling = self.rows.scaling
        valid = self.loss.accepts(self.given).all() & all_non_negative(self.ridge)
        if self.signs is not None:
            valid &= (self.signs == jnp.sign(self.signs)).all()
        is_finite = jnp.isfinite(self.given).all()
        is_finite &= self.offset is None or jnp.isfinite(self.offset).all()
        status = first_status(
            (~is_finite, Status.NON_FINITE),
            (~valid, Status.INVALID_INPUT),
            otherwise=scaling.status,
        )
        magnitude = self.loss.cancelling_size(self.y @ self.rows.weights)
        return Limits(scaling.varies, scaling.max_rank, status, magnitude)

    def signs_of(self, columns: jax.Array) -> jax.Array | None:
        return None if self.signs is None else take_padded(self.signs, columns)

    def ridges(self, columns: jax.Array) -> jax.Array:
        """Return the ridge of each of some columns."""
        own = self.ridge
        if self.rarity is not None and self.prior is not None:
            own += _RARE_PRIOR * self.prior * self.rarity.of(self.rows, columns)
        return own * self.bulk_variances(columns)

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
        return self.shape[1] - self.loss.ignores_shift

    @property
    def tuning(self) -> SolverTuning:
        n, t = self.rows.shape[0], self.shape[1]
        limit = 512 if t <= _MOST_NEWTON_PREDICTORS else 0
        tuning = SolverTuning(
            64 * n * t, 8 * n * t, newton_limit=limit, keeps_pairs=False, n_rows=n
        )
        # Where rows depend on one another, each column of a Hessian costs as much as a gradient.
        # Their curvatures still precondition L-BFGS so well that it takes few steps.
        return (
            tuning if self.loss.is_rowwise else tuning._replace(newton_limit=0, n_pairs=_FEW_PAIRS)
        )


class LinearRestriction(Restriction):
    """The same on gathered columns: theta is the (1 + k, t) weights of ``[1, Z]``, flattened."""

    objective: LinearObjective
    kept: Design

    def __init__(self, objective: LinearObjective, design: Design, tile: int = 1) -> None:
        super().__init__(objective, design.columns)
        self.w, self.y, self.tile = objective.rows.weights, objective.y, tile
        self.kept, self.design, self.family = design, design.values, objective.loss
        self.n_predictors = objective.shape[1]
        # Of the intercept and then of each column. They are gathered here, outside a solver's loop.
        self.variances = jnp.pad(objective.bulk_variances(self.columns), (1, 0), constant_values=1)
        self.ridges = jnp.pad(objective.ridges(self.columns), (1, 0))
        if (signs := objective.signs_of(self.columns)) is not None:
            self.signs = jnp.repeat(jnp.pad(signs, (1, 0)), self.n_predictors)

    def predictor(self, theta: jax.Array) -> jax.Array:
        """Return the (t, n) linear predictors."""
        offset = self.objective.offset
        return self._moved_by(theta) if offset is None else self._moved_by(theta) + offset

    def _moved_by(self, step: jax.Array) -> jax.Array:
        return transposed(step.reshape(len(self.design), -1)) @ self.design

    def in_use(self, theta: jax.Array, columns: jax.Array) -> jax.Array:
        """Return the mask of a fit's columns that are there, and that no sign holds at zero."""
        return (columns >= 0) & ~self.split(self.held(theta))[0].all(axis=1)

    def mean_loss(self, z: jax.Array) -> jax.Array:
        """Return the loss of some linear predictors, without the ridge."""
        return self.family.weighted_loss(z, self.y, self.w)

    def _shift_penalty(self, theta: jax.Array, variances: jax.Array) -> jax.Array | float:
        """Penalise the shift that a softmax ignores. This term is zero at every minimiser."""
        if not self.family.ignores_shift:
            return 0.0
        shifts = theta.reshape(-1, self.n_predictors).mean(axis=1)
        # On the scale of a column's bulk, or it would drown the curvature that those rows give.
        return variances @ jnp.square(shifts) / 2

    def value(self, theta: jax.Array) -> jax.Array:
        penalty = self.penalty(theta) + self._shift_penalty(theta, self.variances)
        return self.mean_loss(self.predictor(theta)) + penalty

    def value_and_gradient(self, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        weights = theta.reshape(len(self.design), -1)
        gradient = self.design @ (self.slopes(theta) * self.w[None]).T
        gradient += self.ridges[:, None] * weights
        if self.family.ignores_shift:
            gradient += (self.variances * weights.mean(axis=1))[:, None] / weights.shape[1]
        return self.value(theta), gradient.ravel()

    def penalty(self, theta: jax.Array) -> jax.Array:
        """Return the ridge's term."""
        weights = self.split(theta)[0]
        return jnp.sum(self.ridges[1:, None] * jnp.square(weights)) / 2

    def row_curvatures(self, theta: jax.Array) -> jax.Array:
        """Return the (t, n) second derivatives of the rows' losses; 0 for a row without weight."""
        return safe_divide(self._weighted_curvatures(theta), self.w[None])

    def mean_curvature(self, theta: jax.Array) -> jax.Array:
        return self._weighted_curvatures(theta).sum() / self.objective.free_predictors

    def _weighted_curvatures(self, theta: jax.Array) -> jax.Array:
        return self.family.curvatures(self.predictor(theta), self.y, self.w) * self.w[None]

    def hessian(self, theta: jax.Array) -> jax.Array:
        k, t = len(self.design), self.n_predictors
        if (by_row := self.family.hessians(self.predictor(theta), self.y, self.w)) is None:
            return super().hessian(theta)
        curvature = by_row * self.w[None, None]
        if t == 1:
            return self.kept.products(curvature[0])[0] + jnp.diag(self.ridges)
        first, second, number = pairs(t)
        blocks = self.kept.products(curvature[first, second])[number]
        hessian = blocks.transpose(2, 0, 3, 1).reshape(k * t, k * t)
        hessian += jnp.kron(jnp.diag(self.ridges), jnp.eye(t, dtype=theta.dtype))
        if self.family.ignores_shift:
            shift = jnp.full((t, t), t**-2.0, theta.dtype)
            hessian += jnp.kron(jnp.diag(self.variances), shift)
        return hessian

    def resumed(
        self, start: jax.Array, moving: jax.Array, magnitude: Scalar
    ) -> tuple[Solution, Design] | None:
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
        is_near = jnp.all(
            earlier.weights <= _MOST_DRIFT * self._weighted_curvatures(quick.params)[0]
        )
        is_done = quick.converged & is_near & jnp.all((root.inverse_pivots > 0) | (labels < 0))

        def by_newton(known: tuple[Solution, Curvature]) -> tuple[Solution, Curvature]:
            found = self.by_newton(quick.params, moving, magnitude)
            matrix = inverse_root(self.hessian(found.params), labels >= 0).T
            weights = self._weighted_curvatures(found.params)[0]
            renewed = Curvature(weights=weights, root=root.replace(matrix=matrix))
            return select(is_done, known, (found, renewed))

        solution, curvature = when(~is_done, by_newton, (quick, earlier.replace(root=root)))
        return solution, self.kept.replace(curvature=curvature)

    def hessian_root(self, theta: jax.Array, present: jax.Array) -> jax.Array:
        """Return P with ``P'P`` near one predictor's inverse Hessian, in the present columns."""
        if self.kept.curvature is not None:
            return self.kept.curvature.root.matrix
        return self.root_under(self._typical_curvature(theta), present).T

    def root_under(self, curvatures: jax.Array, present: jax.Array) -> jax.Array:
        """Return P with ``P P'`` the inverse Hessian of one predictor, given its rows' weights."""
        moving = jnp.pad(present, (1, 0), constant_values=self.objective.rows.scaling.fit_intercept)
        return inverse_root(self.kept.products(curvatures[None])[0] + jnp.diag(self.ridges), moving)

    def leverage(
        self, theta: jax.Array, columns: jax.Array, sample: Sample
    ) -> tuple[jax.Array, jax.Array]:
        """Return the two factors of each row's leverage: ``q = s z' inv(H) z``, and curvature.

        Here s is the share of the weight that one observation of the row holds. Several predictors
        share one H, that of their mean curvature.
        """
        curvatures = self.row_curvatures(theta).sum(axis=0) / self.objective.free_predictors
        root = self.root_under(curvatures * self.w, self.in_use(theta, columns))
        return sample.row_shares * jnp.square(root.T @ self.design).sum(axis=0), curvatures

    def _typical_curvature(self, theta: jax.Array) -> jax.Array:
        return self._weighted_curvatures(theta).sum(axis=0) / self.n_predictors

    def preconditioner(self, theta: jax.Array, moving: jax.Array) -> Map:
        t = self.n_predictors
        root = self.root_under(self._typical_curvature(theta), moving[t::t])

        def precondition(direction: jax.Array) -> jax.Array:
            change = root @ direction.reshape(-1, t)
            if self.family.ignores_shift:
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

    def status_of(self, solution: Solution) -> jax.Array:
        if self.objective.ridge_is_default:  # it is positive, so there is a minimum
            return super().status_of(solution)
        escaping = jnp.abs(self._moved_by(solution.step)).max() > _ESCAPING_STEP
        is_perfect = self.family.separates(self._moved_by(solution.params), self.y) | (self.w == 0)
        unbounded = is_perfect.all() | (escaping & self.family.flattens)
        return first_status(
            ((self.objective.ridge == 0) & unbounded & (self.columns >= 0).any(), Status.SEPARABLE),
            otherwise=super().status_of(solution),
        )

    def slopes(self, theta: jax.Array) -> jax.Array:
        """Return the (t, n) derivatives of the rows' losses; 0 for a row without weight."""
        slopes = self.family.slopes(self.predictor(theta), self.y, self.w)
        return jnp.where(self.w[None] > 0, slopes, 0)

    def slope_size(self, theta: jax.Array) -> jax.Array:
        """Return the root mean square of the residuals, which bounds every column's gradient."""
        return jnp.sqrt(jnp.square(self.slopes(theta)).sum(axis=0) @ self.w)

    def gradient(self, theta: jax.Array) -> jax.Array:
        return self.objective.rows.correlate(self.slopes(theta).T)

    def removal_bounds(self, theta: jax.Array) -> jax.Array:
        if not self.family.is_self_concordant:
            return super().removal_bounds(theta)
        # Along a move d of the predictors, curvature decays no faster than exp(-range of d). That
        # leaves a rise of at least d'Hd / (2 + range of d) in each row.
        weights, Z = self.split(theta)[0], self.design[1:]
        reach = jnp.maximum(weights.max(axis=1), 0) - jnp.minimum(weights.min(axis=1), 0)
        damped = jnp.square(Z) / (2 + jnp.abs(Z) * reach[:, None])
        along = self.family.curvatures_along(self.predictor(theta), self.y, self.w, weights)
        return (damped * along) @ self.w

    def along(self, theta: jax.Array, columns: jax.Array) -> Map:
        z, Z = self.predictor(theta), standardised(self.objective.rows, columns)

        def value(new: jax.Array) -> jax.Array:
            moved = z + new.reshape(len(columns), -1).T @ Z
            shift = self._shift_penalty(new, self.objective.bulk_variances(columns))
            penalty = self.objective.penalty(columns, new) + shift
            return self.mean_loss(moved) + penalty

        return value

    @property
    def is_binary(self) -> jax.Array:
        """Whether every target is a yes or a no, to a loss that may take it for that."""
        return (self.family.is_likelihood is None) & (
            (self.y == 0) | (jnp.abs(self.y) == 1) | (self.w == 0)[None]
        ).all()

    def evidence(
        self, theta: jax.Array, value: jax.Array, columns: jax.Array, sample: Sample
    ) -> Evidence:
        """Weigh a fit by its rows' slopes r and curvatures h, as y may vary more than it should.

        The dispersion is ``sum(w r^2) / sum(w h)``, and 1 for a true likelihood. A few rows can
        rule that sum, and be fitted too well; so under a canonical link, where h is the variance,
        the noise is at least that of Pearson's ``mean(r^2 / h)``.
        """
        w = self.w
        t = self.objective.free_predictors
        rank = jnp.sum(columns >= 0).astype(value.dtype)
        squares = jnp.where(w[None] == 0, 0, jnp.square(self.slopes(theta)))
        size = effective_size(sample, w, squares.sum(axis=0), rank)
        curvature = self.mean_curvature(theta)
        variance = jnp.maximum(self.row_curvatures(theta), _LEAST_VARIANCE * curvature)
        pearson = safe_divide(squares, variance).mean(axis=0) @ w
        estimate = jnp.maximum(
            safe_divide(squares.sum(axis=0) @ w / t, curvature * size),
            jnp.where(self._is_canonical(theta), safe_divide(pearson, sample.n), 0),
        )
        # The residuals are smaller than the errors, by the parameters that were fitted to them.
        estimate *= sample.n / jnp.maximum(sample.n - rank - 1, 1)
        is_exact, n = self.is_binary | bool(self.family.is_likelihood), self.family.count(sample.n)
        return Evidence(
            loss=value - self.penalty(theta),
            noise=jnp.where(is_exact | (curvature <= 0), safe_divide(1, size), estimate),
            n=n,
            effective_size=size,
            n_predictors=t,
            most_columns=n / 2,
            columns=columns,
            varies=self.objective.rows.scaling.varies,
        )

    def _is_canonical(self, theta: jax.Array) -> jax.Array | bool:
        """Tell whether every row's slope is its mean less its target."""
        if self.family.is_canonical is not None or len(self.y) != self.n_predictors:
            return bool(self.family.is_canonical)
        mean = jax.vmap(self.family.mean, in_axes=1, out_axes=1)(self.predictor(theta))
        slack = epsilon(mean) ** 0.5 * (jnp.abs(mean) + jnp.abs(self.y))
        return ((jnp.abs(mean - self.y - self.slopes(theta)) <= slack) | (self.w == 0)[None]).all()
