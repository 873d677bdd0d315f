"""The Gaussian log-determinant loss, whose columns are the edges of a graph."""

from __future__ import annotations

import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import epsilon, is_traced
from jaxsel._core.branching import first_status, select, when
from jaxsel._core.compiling import compiled
from jaxsel._core.lapack import cholesky, solve_triangular
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import dependence_tolerance, diagonal, masked_rsqrt, take_padded
from jaxsel._core.products import transposed
from jaxsel._core.status import Status
from jaxsel._core.types import Array, DTypeLike, Scalar
from jaxsel._data.matrix import MatrixLike, as_matrix, map_rows
from jaxsel._data.scaling import Scaling
from jaxsel._data.views import RowsView, rows_view
from jaxsel._data.weighting import Sample
from jaxsel._models.gaussian import pair_of
from jaxsel._models.linear import Model
from jaxsel.losses.objective import (
    Limits,
    Loss,
    Objective,
    PerRow,
    Restriction,
    SolverTuning,
    join,
)
from jaxsel.selection.evidence import Evidence, likelihood_evidence
from jaxsel.solvers.anderson import anderson
from jaxsel.solvers.descent import Map, Point, Solution
from jaxsel.solvers.newton_cg import newton_cg

# For so many, the whole Hessian is quick to factor; and for one derivative, still possible.
_FEW_PARAMETERS, _MOST_PARAMETERS = 128, 4096


class LogDet(Loss):
    """``trace(S Theta) - log det Theta``, for the correlation matrix S of X; y is None.

    Feature e is pair e of ``numpy.triu_indices(p, 1)``, and sets both symmetric entries of
    the precision matrix Theta. The diagonal is always in. It takes no ridge. A column that
    repeats an earlier one, in any unit, gets no edge: the two together have no density. Nor
    does a constant column, whatever ``always`` says. If the edges in ``always`` make the covariance
    singular, a fit reports ``SINGULAR`` with the empty graph.

    A column that several others determine, as a total beside its parts, can also end a fit with
    ``SINGULAR``. `jaxsel.FoBaCovariance` finds such columns first, and leaves them out.
    """

    takes_budget = False

    @property
    def default_ridge(self) -> float:
        return 0.0

    @staticmethod
    def require_room(p: int, dtype: DTypeLike) -> None:
        """Refuse a graph on too few columns, or on more than memory holds."""
        if p < 2:
            raise ValueError(f"a graph needs at least 2 columns, but X has {p} feature(s).")
        require_memory(16.0 * p * p, dtype, f"A graph on {p} columns", "use fewer columns")

    def bind(
        self, X: MatrixLike, y: PerRow, weights: PerRow, ridge: Scalar, fit_intercept: bool
    ) -> LogDetObjective:
        if y is not None or is_traced(ridge) or ridge != 0:
            raise ValueError("the log-determinant loss takes neither y nor a ridge.")
        matrix = as_matrix(X)
        p = matrix.shape[1]
        self.require_room(p, matrix.dtype)
        rows = rows_view(matrix, weights=weights, fit_intercept=fit_intercept)
        pairs = jax.device_put(pair_of(np.arange(p * (p - 1) // 2), p).astype(np.int32))
        return _bind(rows, pairs)

    def arrange(self, weights: jax.Array, free: jax.Array) -> jax.Array:
        return take_padded(weights, edge_numbers(len(free[0]))) + jnp.diag(free[0])

    def row_losses(self, model: Model, X: MatrixLike, y: jax.Array) -> jax.Array:
        mean = model.free[1]
        p = len(mean)
        precision = self.arrange(model.dense(p * (p - 1) // 2), model.free)
        columns = jnp.arange(p, dtype=jnp.int32)
        return map_rows(lambda rows: row_losses(precision, mean, rows.take(columns)), as_matrix(X))


@compiled()
def row_losses(precision: jax.Array, mean: jax.Array, X: jax.Array) -> jax.Array:
    """Return minus the Gaussian log-density of each row, over the columns that have a precision."""
    centred, diagonal = X - mean[None], jnp.diag(precision)
    squares = jnp.sum((centred @ precision) * centred, axis=1)
    log_det = _log_det_from(cholesky(precision + jnp.diag((diagonal == 0).astype(X.dtype))))
    return (squares - log_det + jnp.sum(diagonal > 0, dtype=X.dtype) * math.log(2 * math.pi)) / 2


@compiled()
def covariance_of(precision: jax.Array) -> jax.Array:
    """Invert a precision matrix over the columns that have a precision."""
    unit = masked_rsqrt(jnp.diag(precision), jnp.diag(precision) > 0)
    identity = jnp.eye(len(unit), dtype=unit.dtype)
    lower = cholesky(jnp.where(identity > 0, 1, unit[:, None] * precision * unit[None]))
    return unit[:, None] * _inverse_from(lower) * unit[None]


@compiled()
def _bind(rows: RowsView, pairs: jax.Array) -> LogDetObjective:
    correlation = jnp.where(jnp.eye(rows.shape[1], dtype=bool), 1, rows.gram())
    scaling = rows.scaling
    is_node = scaling.varies & (_originals(correlation) == jnp.arange(rows.shape[1]))
    usable = is_node[pairs].all(axis=1)
    return LogDetObjective(correlation=correlation, pairs=pairs, usable=usable, scaling=scaling)


def edge_numbers(p: int) -> jax.Array:
    """Return the edge of each cell of a (p, p) matrix, and -1 on the diagonal."""
    # From each cell's place, as a list of all pairs would be written into the program.
    rows, columns = jnp.indices((p, p), jnp.int32)
    i, j = jnp.minimum(rows, columns), jnp.maximum(rows, columns)
    return jnp.where(i < j, i * p - i * (i + 1) // 2 + j - i - 1, -1)


def _originals(correlation: jax.Array) -> jax.Array:
    """Return the first column that each one repeats up to a unit and an offset; often itself."""
    # A margin on the test of `LogDetRestriction.status_of`, so that no pair falls between the two.
    return jnp.argmax(1 - jnp.square(correlation) < 2 * dependence_tolerance(correlation), axis=0)


def _symmetric(weights: jax.Array, diagonal: jax.Array, pairs: Array) -> jax.Array:
    zeros = jnp.zeros((len(diagonal),) * 2, diagonal.dtype)
    upper = zeros.at[pairs[:, 0], pairs[:, 1]].add(weights)
    return upper + upper.T + jnp.diag(diagonal)


def _log_det_from(lower: jax.Array) -> jax.Array:
    """Return the log-determinant of ``L L'``, or NaN if the factorisation failed."""
    return 2 * jnp.log(diagonal(lower)).sum()


def _root_of_inverse(lower: jax.Array) -> jax.Array:
    """Return R with ``R R' = inv(L L')``."""
    return transposed(solve_triangular(lower, jnp.eye(len(lower), dtype=lower.dtype), lower=True))


def _inverse_from(lower: jax.Array) -> jax.Array:
    """Return the inverse of ``L L'``."""
    root = _root_of_inverse(lower)
    return root @ root.T


class LogDetObjective(Objective):
    """The loss on standardised columns; its free parameters are the diagonal."""

    correlation: jax.Array
    pairs: jax.Array
    usable: jax.Array  # the mask of pairs in which neither column is constant or a copy
    scaling: Scaling

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.pairs), 1

    def start(self) -> jax.Array:
        return jnp.ones_like(self.correlation[0])

    def value(self, weights: jax.Array, free: jax.Array) -> jax.Array:
        return self.at(_symmetric(weights[:, 0], free, self.pairs))

    def at(self, precision: jax.Array) -> jax.Array:
        return jnp.vdot(self.correlation, precision) - _log_det_from(cholesky(precision))

    def on(
        self, columns: jax.Array, kept: jax.Array | None = None, tile: int = 1
    ) -> LogDetRestriction:
        if kept is None and len(self.correlation) + len(columns) > _FEW_PARAMETERS:
            kept = jnp.eye(len(self.correlation), dtype=self.dtype)
        return LogDetRestriction(self, columns, kept)

    def as_fitted(self, columns: jax.Array, kept: jax.Array | None) -> LogDetRestriction:
        return (LogDetRestriction if kept is None else _Fitted)(self, columns, kept)

    def model(self, columns: jax.Array, weights: jax.Array, free: jax.Array) -> Model:
        unit = self.scaling.inverse_scale
        coef = weights[:, 0] * unit[take_padded(self.pairs, columns)].prod(axis=1)
        free = jnp.stack([free * unit**2, self.scaling.mean])
        return Model(columns=columns, coef=coef, centre=jnp.zeros_like(coef), free=free)

    @property
    def limits(self) -> Limits:
        return Limits(self.usable, len(self.pairs), self.scaling.status)

    @property
    def tuning(self) -> SolverTuning:
        return super().tuning._replace(newton_limit=_MOST_PARAMETERS, keeps_pairs=False)


class LogDetRestriction(Restriction):
    """Closed forms in ``W = inv(Theta)``. A large graph keeps the W of its latest fit."""

    objective: LogDetObjective

    def __init__(
        self, objective: LogDetObjective, columns: jax.Array, kept: jax.Array | None
    ) -> None:
        super().__init__(objective, columns)
        self.pairs, self.kept = take_padded(objective.pairs, columns), kept

    def _precision(self, theta: jax.Array) -> jax.Array:
        weights, diagonal = self.split(theta)
        return _symmetric(jnp.where(self.columns >= 0, weights[:, 0], 0), diagonal, self.pairs)

    def covariance(self, theta: jax.Array) -> jax.Array:
        """Return W."""
        return _inverse_from(cholesky(self._precision(theta)))

    def resumed(
        self, start: jax.Array, moving: jax.Array, magnitude: Scalar
    ) -> tuple[Solution, jax.Array] | None:
        """Repeat ``Theta += F(S) - F(W)``, for F the `_tree_precision`, until W matches S.

        On a forest one step is exact, and long or weak cycles take several, which `anderson`
        combines. Among short and strong ones these steps fail, and Newton's method takes over.
        """
        if self.kept is None:
            return None
        S = self.objective.correlation
        goal = self._tree_precision(*self._on_graph(S))

        def visit(params: jax.Array) -> Point[jax.Array]:
            value, root = self._value_and_root(params)
            entries = self._square_on_graph(root)
            step = goal - self._tree_precision(*entries)
            return Point(params, value, step, -self._gradient_from(*entries) @ step, memory=root)

        first = start + (goal - self._tree_precision(*self._on_graph(self.kept)))
        # No last Newton step follows, so W itself must have 70% of the digits. On cycles F need
        # not be convex, and the decrement can have either sign.
        last, is_exact = anderson(visit, first, self.kept, tolerance=len(S) * epsilon(S) ** 1.4)
        quick = last.as_solution(is_exact), last.memory

        def by_newton(_: object) -> tuple[Solution, jax.Array]:
            # Those steps move every parameter. Where the Hessian, whose condition is the square of
            # Theta's, loses directions to rounding, Newton's method could not take that back.
            is_resolved = jnp.abs(last.params).max() ** 2 * dependence_tolerance(S) < 0.01
            is_closer = is_resolved & (last.value < self.value(start))
            found = newton_cg(self._expansion, jnp.where(is_closer, last.params, start), magnitude)
            # Where the loss has no minimum, the unchecked last step can leave Theta indefinite.
            # That is a singular graph, and NaN in W would be blamed on the data.
            root = self._value_and_root(found.params)[1]
            found = found.replace(converged=found.converged & jnp.isfinite(root).all())
            return select(is_exact, quick, (found, jnp.where(jnp.isfinite(root), root, 0)))

        solution, root = when(~is_exact, by_newton, quick)
        return solution, root @ root.T

    def _expansion(self, theta: jax.Array) -> tuple[jax.Array, jax.Array, Map, Map]:
        """Return the value, the gradient, the Hessian's product, and a rough inverse of that.

        The Hessian takes a change D to ``W D W`` on the graph. Were every edge in the graph, its
        inverse would be ``Theta D Theta``.
        """
        precision, (i, j) = self._precision(theta), self.pairs.T
        lower, ones = cholesky(precision), jnp.ones(len(precision), theta.dtype)
        W = _inverse_from(lower)
        cells = join(jnp.full((len(i), 1), 2, theta.dtype), ones)  # that each parameter sets

        def between(A: jax.Array, change: jax.Array) -> jax.Array:
            half = A @ self._precision(change)
            # On a CPU, a product with ones is twice as fast as a sum.
            on_edges = jnp.where(self.columns >= 0, (half[i] * A[j]) @ ones, 0)
            return jnp.concatenate([(half * A) @ ones, on_edges])

        return (
            jnp.vdot(self.objective.correlation, precision) - _log_det_from(lower),
            self._gradient_from(*self._on_graph(W)),
            lambda change: cells * between(W, change),
            lambda slope: between(precision, slope / cells),
        )

    def _tree_precision(self, variance: jax.Array, w: jax.Array) -> jax.Array:
        """Return ``sum_e inv(W_ee) - sum_v (degree(v) - 1) / W_vv`` as theta, from W on the graph.

        On a forest, this is the precision matrix whose covariance equals W on the nodes and edges.

        References
        ----------
        Lauritzen (1996), "Graphical Models", on decomposable graphs.
        """
        i, j = self.pairs.T
        odds = w / jnp.where(self.columns >= 0, variance[i] * variance[j] - w**2, 1)
        explained = jnp.ones_like(variance).at[i].add(odds * w).at[j].add(odds * w)
        return jnp.concatenate([explained / variance, -odds])

    def _on_graph(self, W: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return a matrix's entries on the nodes and on the edges."""
        i, j = self.pairs.T
        return diagonal(W), jnp.where(self.columns >= 0, W[i, j], 0)

    def _square_on_graph(self, root: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return ``W = R R'`` on the nodes and on the edges, without forming the rest of it."""
        i, j = self.pairs.T
        w = (root[i] * root[j]) @ jnp.ones_like(root[0])  # on a CPU, twice as fast as a sum
        return jnp.square(root).sum(axis=1), jnp.where(self.columns >= 0, w, 0)

    def _value_and_root(self, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the value, and R with ``R R' = W``."""
        (i, j), (weights, free) = self.pairs.T, self.split(theta)
        weights = jnp.where(self.columns >= 0, weights[:, 0], 0)
        s = self.objective.correlation[i, j]
        lower = cholesky(jnp.diag(free).at[i, j].add(weights).T)  # which reads one triangle
        return free.sum() + 2 * weights @ s - _log_det_from(lower), _root_of_inverse(lower)

    def _gradient_from(self, variance: jax.Array, w: jax.Array) -> jax.Array:
        _, s = self._on_graph(self.objective.correlation)
        return jnp.concatenate([1 - variance, 2 * (s - w)])

    def value(self, theta: jax.Array) -> jax.Array:
        return self.objective.at(self._precision(theta))

    def value_and_gradient(self, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        value, root = self._value_and_root(theta)
        return value, self._gradient_from(*self._square_on_graph(root))

    def hessian(self, theta: jax.Array) -> jax.Array:
        W = self.covariance(theta)
        nodes = jnp.arange(len(W), dtype=jnp.int32)
        i, j = (jnp.concatenate([nodes, ends]) for ends in self.pairs.T)
        entries = jnp.where(i == j, 1, 2).astype(W.dtype)
        return jnp.outer(entries, entries) / 2 * (W[i][:, i] * W[j][:, j] + W[i][:, j] * W[j][:, i])

    def status_of(self, solution: Solution) -> jax.Array:
        # A diagonal entry is one over the variance that a column's neighbours leave unexplained.
        # Rounding can halt its climb to infinity, but its row then shows the exact relation.
        precision = self._precision(solution.params)
        row = precision[worst := jnp.argmax(diagonal(precision))]
        unexplained = row @ self.objective.correlation @ row / row[worst] ** 2
        unexplained = jnp.minimum(unexplained, 1 / row[worst])
        singular = ~solution.converged | (unexplained < dependence_tolerance(row))
        return first_status((singular, Status.SINGULAR), otherwise=Status.RUNNING)

    def evidence(
        self, theta: jax.Array, value: jax.Array, columns: jax.Array, sample: Sample
    ) -> Evidence:
        n, usable = self.objective.scaling.total_weight, self.objective.usable
        return likelihood_evidence(sample, value / 2, n, jnp.inf, columns, usable)

    def _entries(self, theta: jax.Array, pairs: jax.Array) -> tuple[jax.Array, ...]:
        W, (i, j) = self.covariance(theta), pairs.T
        return self.objective.correlation[i, j], W[i, j], W[i, i] * W[j, j]

    def gradient(self, theta: jax.Array) -> jax.Array:
        s, w, _ = self._entries(theta, self.objective.pairs)
        return 2 * (s - w)[None]

    def column_gains(self, theta: jax.Array) -> jax.Array:
        s, w, variances = self._entries(theta, self.objective.pairs)
        d = variances - w**2
        best = 2 * (w - s) / (d + 2 * s * w + jnp.sqrt(d**2 + 4 * s**2 * variances))
        return jnp.maximum(_drop(best, s, w, d), 0)

    def removal_costs(self, theta: jax.Array) -> jax.Array:
        s, w, variances = self._entries(theta, self.pairs)
        return -_drop(-self.split(theta)[0][:, 0], s, w, variances - w**2)


class _Fitted(LogDetRestriction):
    """The same at its minimiser, whose W it keeps: its scores are right for that theta alone."""

    def covariance(self, theta: jax.Array) -> jax.Array:
        return self.kept


def _drop(step: jax.Array, s: jax.Array, w: jax.Array, d: jax.Array) -> jax.Array:
    """Return ``log(1 + 2 t w - t^2 d) - 2 t s``, the fall in the loss when a pair grows by t.

    Here s and w are the pair's entries of S and W, and ``d = W_ii W_jj - w^2``. A step that
    leaves Theta not positive definite gives -inf.
    """
    growth = 2 * step * w - step**2 * d
    return jnp.where(growth > -1, jnp.log1p(growth) - 2 * step * s, -jnp.inf)
