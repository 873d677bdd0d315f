"""Losses of a linear predictor: of all rows together (`Family`), or of each apart (`GLM`)."""

from __future__ import annotations

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.checks import check_scalar
from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import safe_divide, weighted_mean
from jaxsel._core.types import Array, Scalar
from jaxsel._data.matrix import MatrixLike, as_matrix, check_targets
from jaxsel._data.views import rows_view
from jaxsel._data.weighting import Tally
from jaxsel._models.linear import Model, inverse_link, linear_predictor, with_offset
from jaxsel.losses.linear import LinearObjective
from jaxsel.losses.objective import Loss, Objective, PerRow

# What a class knows from the formula of its loss. A subclass with another formula loses these.
_CLOSED_FORMS = ["slopes", "curvatures", "hessians", "curvatures_along"]
_CLOSED_FORMS += ["is_least_squares", "is_self_concordant", "is_canonical", "of_residuals"]


class Family(Loss):
    """A loss of the whole linear predictor, in which the rows may depend on one another.

    Subclass it and write `weighted_loss` and `curvatures`. If the loss is a sum over rows, subclass
    `GLM` instead, which needs only the loss of one row. Both work in anytime ordering and in FoBa.
    Annotated class attributes become keyword arguments, and may be traced.

    Rows run along the last axis. The predictors z have shape (t, n), where t is 1 unless
    `predictor_shape` says otherwise. The targets y have shape (c, n), with a row for each of the
    user's columns. The weights w have shape (n,) and sum to 1; a row of no weight must not count.

    Notes
    -----
    All other methods are optional, and so are these class attributes, which are set without an
    annotation:

    ``link``
        How predictors become means: "identity" (the default), "log", "logit" or "softmax".
    ``valid_targets``
        What `accepts` tests, in words for the error.
    ``takes_rates``
        True if targets that are not whole are counts per unit of weight. Their weights are then
        read as exposures.
    ``flattens``
        True if the loss may have no minimum. With `separates`, this lets a fit report
        ``SEPARABLE``.
    ``is_likelihood``
        True if there is no dispersion to estimate, and False if there always is one. By default
        there is none just when the targets are yes or no.

    **The default ridge** is 1e-4 for equal classes, or for counts with a mean of 1. Otherwise it
    follows the curvature of the model without features. With under ten rows for each column it
    grows by a prior, which reaches ``0.5 / n`` at five rows, for n effective rows. For a loss that
    has `separates`, that prior is tighter on a column that is one value in over 88% of the rows, be
    it a word, a level or a flag in ``always``. On a heavy-tailed column, the default ridge acts on
    a robust standard deviation in place of the plain one. Derivatives hold that deviation and n
    fixed. A subclass that overrides `default_ridge` gets just that number.

    **Refits** of a loss that is not a `GLM`, or of one with room for over 512 parameters, may use
    L-BFGS. Their coefficients then have about half the digits of the dtype.

    Examples
    --------
    The multinomial logit of a choice among the rows, whose counts are y:

    >>> import jax
    >>> class Choice(Family):
    ...     def weighted_loss(self, z, y, w):
    ...         return (y[0] @ w) * jax.nn.logsumexp(z[0], b=w) - (y[0] * z[0]) @ w
    ...
    ...     def curvatures(self, z, y, w):
    ...         return (y[0] @ w) * jax.numpy.exp(z - jax.nn.logsumexp(z[0], b=w))
    >>> from jaxsel import foba
    >>> X = np.random.default_rng(0).normal(size=(50, 3))
    >>> counts = np.round(5 * np.exp(X[:, 1]))
    >>> foba.fit(X, counts, loss=Choice(), max_features=1, fit_intercept=False).support.tolist()
    [False, True, False]
    """

    link: ClassVar[str] = "identity"  # which gives `mean`, in kernels and in serving alike
    valid_targets: ClassVar[str] = "any number"  # in words, what `accepts` tests
    positive_only: ClassVar[bool] = False  # whether it refuses negative targets
    flattens: ClassVar[bool] = False  # whether the loss can fall for ever as a predictor grows
    ignores_shift: ClassVar[bool] = False  # a number added to all predictors of a row, as a softmax
    is_self_concordant: ClassVar[bool] = False  # whether the third derivative is at most the second
    is_canonical: ClassVar[bool | None] = None  # whether the slope is mean - y; None to find out
    # Whether it has no dispersion to estimate; None if that holds just for yes-or-no targets.
    is_likelihood: ClassVar[bool | None] = None
    is_rowwise: ClassVar[bool] = False  # whether it is a sum over rows
    is_robust: ClassVar[bool] = False  # whether a wild target does little harm
    of_residuals: ClassVar[bool] = False  # whether it depends on ``y - z`` alone
    has_baseline: ClassVar[bool] = False  # which takes up any constant, in place of an intercept

    def weighted_loss(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        """Return the loss for one unit of weight, smooth and convex in z.

        A criterion takes it for a negative log-likelihood, up to a factor that it estimates.
        """
        raise NotImplementedError

    def curvatures(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        """Return the (t, n) second derivative in each entry of z, over the weight of its row.

        They weigh the evidence, and guide the search and the solver, so a close bound will do.
        """
        raise NotImplementedError

    def slopes(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        """Return the (t, n) derivative in each entry of z, over the weight of its row."""
        return safe_divide(jax.grad(self.weighted_loss)(z, y, w), w[None])

    def hessians(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array | None:
        """Return each row's (t, t, n) second derivatives; None if rows depend on one another."""
        return None

    def curvatures_along(
        self, z: jax.Array, y: jax.Array, w: jax.Array, directions: jax.Array
    ) -> jax.Array:
        """Return each row's (k, n) second derivative along (k, t) directions, or a lower bound.

        Only a self-concordant loss is asked. By default its predictors do not interact.
        """
        return jnp.square(directions) @ self.curvatures(z, y, w)

    def mean(self, z: jax.Array) -> jax.Array:
        """Turn linear predictors into predicted means or probabilities."""
        return inverse_link(self.link, z)

    def read(self, y: PerRow) -> PerRow:
        """Turn the user's targets into an array of numbers, where they are not one."""
        return y

    def on_rows(self, y: jax.Array, w: jax.Array, counts: jax.Array) -> Family:
        """Return the loss with whatever it need work out only once for some rows.

        ``counts`` holds the number of observations that each row stands for.
        """
        return self

    def count(self, n: jax.Array) -> jax.Array:
        """Return the sample size that a criterion should take n observations for."""
        return n

    def accepts(self, y: Array) -> Array:
        """Return the mask of valid entries among the user's targets, in NumPy or in JAX."""
        return y == y

    def predictor_shape(self, y: Array) -> tuple[int, ...]:
        """Return the shape of one row's prediction, given the user's targets: () or (t,)."""
        return ()

    def encode(self, y: jax.Array) -> jax.Array:
        """Turn the user's targets into those that the loss takes, of shape (c, n)."""
        return y.reshape(len(y), -1).T

    def best_intercept(self, mean: jax.Array) -> jax.Array:
        """Return the (t,) intercept of the model without features, given the targets' mean.

        Unless this is overridden, the intercept is found by minimising the loss.
        """
        raise NotImplementedError

    def cancelling_size(self, mean: jax.Array) -> Scalar:
        """Return the size of the terms that cancel in the loss, which sets its rounding error."""
        return 0.0

    def separates(self, z: jax.Array, y: jax.Array) -> jax.Array:
        """Return the (n,) mask of rows whose loss would fall for ever, were z scaled up."""
        return jnp.zeros(z.shape[1], bool)

    @property
    def usual_curvature(self) -> float:
        """The second derivative at which the default ridge is 1e-4."""
        return 1.0

    @property
    def has_classes(self) -> bool:
        """Whether the targets are classes, as they are if the loss can tell when they separate."""
        return not self._inherits("separates")

    def mean_loss_of(
        self, z: jax.Array, y: jax.Array, weights: jax.Array, offset: PerRow = None
    ) -> jax.Array:
        """Return the weighted mean loss of predictors, in the shapes in which users know them."""
        z = with_offset(z, offset).reshape(len(z), -1).T
        y, w = self.encode(jnp.asarray(self.read(y), z.dtype)), weights / weights.sum()
        counts = jnp.where(Tally.of(weights).are_counts, weights, weights > 0)
        return self._mean_loss(jnp.where(w[None] > 0, z, 0), y, w, counts)

    def _mean_loss(self, z: jax.Array, y: jax.Array, w: jax.Array, counts: jax.Array) -> jax.Array:
        return self.on_rows(y, w, counts).weighted_loss(z, y, w)

    def mean_loss(
        self, model: Model, X: MatrixLike, y: jax.Array, weights: jax.Array, offset: PerRow = None
    ) -> jax.Array:
        z = linear_predictor(model, as_matrix(X).take(model.columns))
        return self.mean_loss_of(z, y, weights, offset)

    def bind(
        self, X: MatrixLike, y: PerRow, weights: PerRow, ridge: Scalar, fit_intercept: bool
    ) -> Objective:
        for name, parameters in self._required().items():
            if self._inherits(name):
                raise TypeError(f"{type(self).__name__} must define {name}(self, {parameters}).")
        matrix, y = as_matrix(X), self.read(y)
        if not is_traced(y) and not isinstance(y, jax.Array) and y is not None:
            known = np.asarray(y, float)
            for value in known[np.isfinite(known) & ~self.accepts(known)][:1]:
                raise ValueError(
                    f"y holds {value}, which is no valid target for {self}: "
                    f"it takes {self.valid_targets}."
                )
        y = check_targets(y, matrix)
        rows = rows_view(matrix, weights=weights, fit_intercept=fit_intercept or self.has_baseline)
        ridge = check_scalar("ridge", ridge, y.dtype)
        return LinearObjective(loss=self, rows=rows, given=y, ridge=ridge)

    def _required(self) -> dict[str, str]:
        """Return the methods that a subclass must write, with their parameters."""
        return {"weighted_loss": "z, y, w", "curvatures": "z, y, w"}

    def _inherits(self, name: str) -> bool:
        """Tell whether a method is still the stub that first declared it."""
        return sum(name in vars(base) for base in type(self).__mro__) == 1


class GLM(Family):
    """A loss that depends on a row only through its linear predictor.

    Subclass it and write `row_loss`; derivatives come from JAX. Annotated class attributes
    become keyword arguments, and may be traced. No link is needed, since the first intercept is
    found by minimising the loss. `Family` lists what else a subclass may set.

    A subclass without `row_loss` raises a ``TypeError`` when it is fitted. One that overrides the
    `row_loss` of another loss inherits none of that loss's closed forms, such as `slopes`.

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> class PseudoHuber(GLM):
    ...     width: float = 1.0
    ...
    ...     def row_loss(self, z, y):
    ...         return jnp.sum(jnp.hypot(z - y, self.width) - self.width)
    >>> float(PseudoHuber(width=3.0).row_loss(jnp.array([4.0]), jnp.array([0.0])))
    2.0
    """

    is_rowwise = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()

        def depth(name: str) -> int:
            return next(i for i, base in enumerate(cls.__mro__) if name in vars(base))

        for name in _CLOSED_FORMS:
            if depth(name) > depth("row_loss"):
                setattr(cls, name, getattr(GLM, name))

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        """Return one row's loss, smooth and convex in z; both arguments have shape (t,).

        A criterion takes it for a negative log-likelihood, up to a factor that it estimates.
        """
        raise NotImplementedError

    def weighted_loss(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        return _row_losses(self, z, y) @ w

    def slopes(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        return jax.vmap(jax.grad(self.row_loss), 1, -1)(z, y)

    def hessians(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        return jax.vmap(jax.hessian(self.row_loss), 1, -1)(z, y)

    def curvatures(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.diagonal(self.hessians(z, y, w)).T

    def predictor_shape(self, y: Array) -> tuple[int, ...]:
        return y.shape[1:]

    def row_losses(self, model: Model, X: MatrixLike, y: jax.Array) -> jax.Array:
        z = linear_predictor(model, as_matrix(X).take(model.columns))
        return _row_losses(self, z.reshape(len(z), -1).T, self.encode(y))

    def _mean_loss(self, z: jax.Array, y: jax.Array, w: jax.Array, counts: jax.Array) -> jax.Array:
        return weighted_mean(_row_losses(self, z, y), w)

    def _required(self) -> dict[str, str]:
        return {"row_loss": "z, y"}


@compiled()  # a step needs the value in many places, and so it is traced once
def _row_losses(loss: GLM, z: jax.Array, y: jax.Array) -> jax.Array:
    return jax.vmap(loss.row_loss, in_axes=(1, 0))(z, y.T)
