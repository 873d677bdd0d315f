"""The base of the losses of a linear predictor, and least squares."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.checks import check_scalar
from jaxsel._core.types import Scalar
from jaxsel._data.matrix import MatrixLike, as_matrix, check_targets
from jaxsel._data.views import rows_view
from jaxsel._models.linear import Model, inverse_link, linear_predictor
from jaxsel.losses.family import Family
from jaxsel.losses.linear import LinearObjective, best_intercept
from jaxsel.losses.objective import Loss, Objective, PerRow


class GLM(Loss):
    """A loss that depends on a row only through its linear predictor.

    Subclass it and write `row_loss`; derivatives come from JAX. Annotated class attributes
    become keyword arguments, and may be traced.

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

    link: ClassVar[str] = "identity"  # which gives `mean`, in kernels and in serving alike

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        """Return one row's loss, smooth and convex in z; both arguments have shape (t,).

        A criterion takes it for a negative log-likelihood, up to a factor that it estimates.
        """
        raise NotImplementedError

    def mean(self, z: jax.Array) -> jax.Array:
        """Turn linear predictors into predicted means or probabilities."""
        return inverse_link(self.link, z)

    @property
    def _family(self) -> Family:
        """What is known of the loss beyond its formula."""
        return Family()

    def bind(
        self, X: MatrixLike, y: PerRow, weights: PerRow, ridge: Scalar, fit_intercept: bool
    ) -> Objective:
        if type(self).row_loss is GLM.row_loss:
            raise TypeError(f"{type(self).__name__} must define row_loss(self, z, y).")
        matrix = as_matrix(X)
        if not is_traced(y) and not isinstance(y, jax.Array) and y is not None:
            known = np.asarray(y, float)
            for value in known[np.isfinite(known) & ~self._family.accepts(known)][:1]:
                raise ValueError(f"y holds {value}, which is no valid target for {self}.")
        y = check_targets(y, matrix)
        rows = rows_view(matrix, weights=weights, fit_intercept=fit_intercept)
        ridge = check_scalar("ridge", ridge, y.dtype)
        objective = LinearObjective(loss=self, rows=rows, given=y, ridge=ridge)
        if self._family.link is None and fit_intercept:
            return objective.replace(intercept=best_intercept(objective))
        return objective

    def row_losses(self, model: Model, X: MatrixLike, y: jax.Array) -> jax.Array:
        z = linear_predictor(model, as_matrix(X).take(model.columns))
        return self._losses(z, y)

    def _losses(self, z: jax.Array, y: jax.Array) -> jax.Array:
        y = self._family.encode(y)
        return jax.vmap(self.row_loss)(z.reshape(len(z), -1), y.reshape(len(y), -1))


class Squared(GLM):
    """Least squares, ``|z - y|^2 / 2``. Kernels solve it in closed form, from the Gram matrix."""

    @property
    def default_ridge(self) -> float:
        return 0.0

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.square(z - y).sum() / 2
