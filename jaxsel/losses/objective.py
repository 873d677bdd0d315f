"""The mathematics that a selection loop asks of a loss.

A `Loss` bound to data is an `Objective`, which needs only ``shape`` and ``value``. On a few
columns it is a `Restriction`, whose methods all follow from ``value`` unless overridden.

A loss that is not a function of a linear predictor takes up to three classes:

- The `Loss` holds the user's options. Write ``bind``, which checks the data and returns the
  objective, and ``row_losses``, for held-out rows. Override ``default_ridge``, and ``arrange`` for
  the shape of a path's ``params``, where they apply.
- The `Objective` is the loss on data. Override ``start`` if some parameters are in every model,
  ``model`` to undo any scaling, and ``on`` to return a restriction of your own. ``limits``,
  ``default_groups`` and ``tuning`` are optional too.
- The `Restriction` needs ``evidence`` if a criterion is to choose a size. It may give closed forms,
  such as ``hessian``, ``gradient``, ``column_gains`` and ``removal_costs``; tests of its own, in
  ``independent`` and ``status_of``; and a solver of its own, in ``resumed``.
"""

from __future__ import annotations

from typing import Any, ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.batching import map_in_batches
from jaxsel._core.numerics import set_padded, weighted_mean
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike, Scalar
from jaxsel._data.matrix import MatrixLike
from jaxsel._data.weighting import Sample
from jaxsel._models.linear import Model
from jaxsel.selection.evidence import Evidence
from jaxsel.solvers.descent import Map, Solution
from jaxsel.solvers.lbfgs import PAIRS
from jaxsel.solvers.newton import newton

PerRow: TypeAlias = ArrayLike | None  # targets or weights, as the user gives them


class Loss(Record):
    """A kind of loss, before it has met any data."""

    is_least_squares: ClassVar[bool] = False  # whether a Cholesky factor minimises it
    takes_rates: ClassVar[bool] = False  # whether targets that are not whole are counts per weight
    takes_budget: ClassVar[bool] = True  # whether FoBa may search its subsets under a budget

    @property
    def default_ridge(self) -> float:
        """The ridge to use when none is given. Unless overridden, a `Family` adapts it to data."""
        return 1e-4

    def bind(
        self, X: MatrixLike, y: PerRow, weights: PerRow, ridge: Scalar, fit_intercept: bool
    ) -> Objective:
        """Return the objective on these data."""
        raise NotImplementedError

    def row_losses(self, model: Model, X: MatrixLike, y: jax.Array) -> jax.Array:
        """Return a model's loss on each row, without the penalty."""
        raise NotImplementedError

    def mean_loss(self, model: Model, X: MatrixLike, y: jax.Array, weights: jax.Array) -> jax.Array:
        """Return a model's weighted mean loss on some rows, without the penalty."""
        return weighted_mean(self.row_losses(model, X, y), weights)

    def count_rows(self, X: Any) -> int:
        """Return the number of rows, each of which has one weight."""
        return int(np.shape(X)[0])

    def arrange(self, weights: jax.Array, free: jax.Array) -> jax.Array:
        """Give the weights of all columns the shape in which users know them."""
        return weights


class Limits(NamedTuple):
    """What the data allow a fit."""

    usable: jax.Array  # the mask of columns that can change the objective
    max_rank: jax.Array | int  # the most columns that can be independent
    status: jax.Array | int = Status.RUNNING  # any other marks unusable data
    magnitude: Scalar = 0.0  # of the terms that cancel in the value: it sets the rounding error


class SolverTuning(NamedTuple):
    """Costs that choose a solver and its batch sizes. They are static, and change no minimiser."""

    evaluation_size: int  # the elements that one evaluation works on
    line_size: int  # the same when one column moves alone
    newton_limit: int = 128  # the most parameters for which Newton steps beat L-BFGS
    keeps_pairs: bool = True  # whether one refit's (s, y) pairs suit the next: no preconditioner
    n_pairs: int = PAIRS  # that L-BFGS remembers; each costs time at every step
    removal_batches: int = 1  # scales how many backward scores are computed together
    n_rows: int = 0  # the length of a column, if refits gather the columns


class Objective(Record):
    """A smooth convex function of (p, t) selectable weights and a few free parameters.

    A row of the weights, called a column after the linear case, is selected as a whole.
    """

    @property
    def shape(self) -> tuple[int, int]:
        """The shape (p, t) of the weights."""
        raise NotImplementedError

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the parameters."""
        return next(leaf.dtype for leaf in jax.tree.leaves(self) if leaf.dtype.kind == "f")

    def start(self) -> jax.Array:
        """Return a first guess at the free parameters, as a vector."""
        return jnp.zeros(0, self.dtype)

    def value(self, weights: jax.Array, free: jax.Array) -> jax.Array:
        """Return the objective, penalty included."""
        raise NotImplementedError

    def on(self, columns: jax.Array, kept: Any = None, tile: int = 1) -> Restriction:
        """Hold all other columns at zero. At most ``tile`` are read at once to update ``kept``."""
        return Restriction(self, columns)

    def as_fitted(self, columns: jax.Array, kept: Any) -> Restriction:
        """Return the restriction of a finished refit, from what that has ``kept``."""
        return self.on(columns)

    def model(self, columns: jax.Array, weights: jax.Array, free: jax.Array) -> Model:
        """Put a solution into the user's units."""
        coef = weights[:, 0]
        return Model(columns=columns, coef=coef, centre=jnp.zeros_like(coef), free=free)

    def signs_of(self, columns: jax.Array) -> jax.Array | None:
        """Return the signs that some columns' weights must have, if any column has one."""
        return None

    def default_groups(self) -> Array | None:
        """Return the group labels of the columns, where the loss implies some."""
        return None

    @property
    def limits(self) -> Limits:
        return Limits(usable=jnp.ones(self.shape[0], bool), max_rank=self.shape[0])

    @property
    def tuning(self) -> SolverTuning:
        size = max(leaf.size for leaf in jax.tree.leaves(self))
        return SolverTuning(evaluation_size=size, line_size=size)


class Restriction:
    """An objective on a few columns, as a function of one vector ``theta = [free, weights]``."""

    kept: Any = None  # a pytree, of the subclass's choosing, that the next restriction can reuse
    signs: jax.Array | None = None  # that theta must have, with 0 for a free entry

    def __init__(self, objective: Objective, columns: jax.Array) -> None:
        self.objective, self.columns = objective, columns

    def split(self, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the (k, t) weights and the free parameters."""
        k, t = len(self.columns), self.objective.shape[1]
        return theta[len(theta) - k * t :].reshape(k, t), theta[: len(theta) - k * t]

    def expand(self, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the (p, t) weights and the free parameters."""
        weights, free = self.split(theta)
        return set_padded(jnp.zeros(self.objective.shape, theta.dtype), self.columns, weights), free

    def held(self, theta: jax.Array) -> jax.Array:
        """Return the mask of a minimiser's entries that their signs hold at zero."""
        return (theta == 0) & (self.signs is not None and self.signs != 0)

    def value(self, theta: jax.Array) -> jax.Array:
        """Return the objective."""
        return self.objective.value(*self.expand(theta))

    def value_and_gradient(self, theta: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the objective and its gradient in theta."""
        return jax.value_and_grad(self.value)(theta)

    def expansion(self, theta: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Return the value, the gradient, and roughly the diagonal that `preconditioner` leaves."""
        return *self.value_and_gradient(theta), jnp.ones_like(theta)

    def hessian(self, theta: jax.Array) -> jax.Array:
        """Return the second derivatives in theta."""
        slope = jax.linearize(jax.grad(self.value), theta)[1]
        basis = jnp.eye(len(theta), dtype=theta.dtype)
        return map_in_batches(slope, basis, item_size=self.objective.tuning.evaluation_size // 16)

    def preconditioner(self, theta: jax.Array, moving: jax.Array) -> Map:
        """Return a linear map P for which ``P P'`` is roughly the inverse Hessian."""
        return lambda direction: direction

    def evidence(
        self, theta: jax.Array, value: jax.Array, columns: jax.Array, sample: Sample
    ) -> Evidence:
        """Weigh a minimiser, which has that value and whose independent columns are those."""
        raise ValueError("this loss has no likelihood to choose by: give max_features or tol.")

    def mean_curvature(self, theta: jax.Array) -> jax.Array:
        """Return a typical second derivative h, or 1. A gradient g promises ``g^2 / 2h``."""
        return jnp.ones((), theta.dtype)

    def better_start(self, theta: jax.Array, moving: jax.Array) -> jax.Array:
        """Return where a refit should start, given the last fit with zeros for new columns."""
        return theta

    def by_newton(self, start: jax.Array, moving: jax.Array, magnitude: Scalar) -> Solution:
        """Minimise over the moving entries of theta by Newton's method."""
        first_order = self.value_and_gradient
        return newton(
            self.value, self.hessian, start, moving, magnitude, value_and_gradient=first_order
        )

    def resumed(
        self, start: jax.Array, moving: jax.Array, magnitude: Scalar
    ) -> tuple[Solution, Any] | None:
        """Minimise with the help of what is ``kept``; also return what to keep for the next.

        None leaves it to Newton's method or L-BFGS.
        """
        return None

    def independent(self) -> jax.Array:
        """Return the mask of columns that those before them do not explain."""
        return self.columns >= 0

    def status_of(self, solution: Solution) -> jax.Array:
        """Return the status of a refit that ended at this solution."""
        return jnp.where(solution.converged, Status.RUNNING, Status.NOT_CONVERGED).astype(jnp.int32)

    def gradient(self, theta: jax.Array) -> jax.Array:
        """Return the (t, p) gradient in the weights of all columns."""
        return jax.grad(self.objective.value)(*self.expand(theta)).T

    def along(self, theta: jax.Array, columns: jax.Array) -> Map:
        """Return the objective as a function of the flat weights of other columns alone."""
        weights, free = self.expand(theta)
        value, k = self.objective.value, len(columns)
        return lambda new: value(set_padded(weights, columns, new.reshape(k, -1)), free)

    def column_gains(self, theta: jax.Array) -> jax.Array | None:
        """Return how far each of all p columns alone lowers the value, if it has a closed form."""
        return None

    def removal_costs(self, theta: jax.Array) -> jax.Array | None:
        """Return how far zeroing each column raises the value, if it has a closed form."""
        return None

    def values_without(self, theta: jax.Array, zeroed: jax.Array) -> jax.Array:
        """Return the objective when the columns of each (s, k) mask row are zeroed."""
        (weights, free), size = self.split(theta), self.objective.tuning.line_size // 16

        def value_without(zeroed: jax.Array) -> jax.Array:
            return self.value(join(jnp.where(zeroed[:, None], 0, weights), free))

        return map_in_batches(value_without, zeroed, item_size=size)

    def removal_bounds(self, theta: jax.Array) -> jax.Array:
        """Return, at a minimiser, a lower bound on `removal_costs`."""
        return jnp.zeros(len(self.columns), theta.dtype)


def join(weights: jax.Array, free: jax.Array) -> jax.Array:
    """Return the vector on which a `Restriction` acts."""
    assert weights.ndim == 2 and free.ndim == 1
    return jnp.concatenate([free, weights.ravel()])


def positions_in(known: jax.Array, columns: jax.Array) -> jax.Array:
    """Return where each column lies among the known ones, or -1."""
    same = (columns[:, None] == known[None]) & (columns[:, None] >= 0)
    return jnp.max(jnp.where(same, jnp.arange(len(known), dtype=jnp.int32)[None], -1), axis=1)
