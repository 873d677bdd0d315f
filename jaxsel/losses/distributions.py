"""The built-in generalised linear models. `jaxsel.losses.family` says what each member means."""

from __future__ import annotations

import numbers

import jax
import jax.numpy as jnp
from jax.scipy.special import logit, xlogy

from jaxsel._core.arrays import epsilon
from jaxsel._core.checks import check_count
from jaxsel._core.pytree import static
from jaxsel._core.shapes import require_shape
from jaxsel._core.types import Array
from jaxsel.losses.family import GLM


class Squared(GLM):
    """Least squares, ``|z - y|^2 / 2``. Kernels solve it in closed form, from the Gram matrix."""

    is_least_squares = of_residuals = True
    is_likelihood = False

    @property
    def default_ridge(self) -> float:
        return 0.0

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.square(z - y).sum() / 2

    def best_intercept(self, mean: jax.Array) -> jax.Array:
        return mean


class Logistic(GLM):
    """Binary log-loss, ``log(1 + exp(z)) - y z``, for targets of 0 and 1 or probabilities."""

    link, valid_targets = "logit", "numbers from 0 to 1"
    positive_only = takes_rates = flattens = is_self_concordant = is_canonical = True

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        # Here and in `slopes`, from the side on which a well-fitted row keeps its digits.
        likelier = y > 0.5
        return jnp.sum(
            jax.nn.softplus(jnp.where(likelier, -z, z)) + jnp.where(likelier, 1 - y, -y) * z
        )

    def slopes(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.where(y > 0.5, (1 - y) - jax.nn.sigmoid(-z), jax.nn.sigmoid(z) - y)

    def curvatures(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        return jax.nn.sigmoid(z) * jax.nn.sigmoid(-z)

    def hessians(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        return jnp.eye(len(z), dtype=z.dtype)[:, :, None] * self.curvatures(z, y, w)[None]

    def accepts(self, y: Array) -> Array:
        return (y >= 0) & (y <= 1)

    def best_intercept(self, mean: jax.Array) -> jax.Array:
        return logit(jnp.clip(mean, epsilon(mean), 1 - epsilon(mean)))

    def separates(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.where(z > 0, y == 1, (z < 0) & (y == 0)).all(axis=0)

    @property
    def usual_curvature(self) -> float:
        return 1 / 4  # that of equal classes


class Multinomial(GLM):
    """Multiclass log-loss, ``logsumexp(z) - y'z``, for labels from 0 or rows of probabilities.

    Parameters
    ----------
    n_classes : int, static
    """

    n_classes: int = static()

    link, valid_targets = "softmax", "labels from 0 to n_classes - 1, or rows of probabilities"
    positive_only = takes_rates = flattens = is_self_concordant = ignores_shift = True

    def __post_init__(self) -> None:
        check_count("n_classes", self.n_classes, minimum=2)

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return -jnp.sum(y * jax.nn.log_softmax(z))

    def slopes(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        return y.sum(axis=0, keepdims=True) * jax.nn.softmax(z, axis=0) - y

    # For hundreds of classes, a matrix for each row would fill the memory. So the next two do not
    # take their entries from `hessians`.
    def curvatures(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        p = jax.nn.softmax(z, axis=0)
        return y.sum(axis=0, keepdims=True) * p * (1 - p)

    def curvatures_along(
        self, z: jax.Array, y: jax.Array, w: jax.Array, directions: jax.Array
    ) -> jax.Array:
        """Return each direction's variance under the softmax, rounded down."""
        p = jax.nn.softmax(z, axis=0)
        second = (1 - 8 * epsilon(z)) * (jnp.square(directions) @ p)
        return y.sum(axis=0, keepdims=True) * jnp.maximum(second - jnp.square(directions @ p), 0)

    def hessians(self, z: jax.Array, y: jax.Array, w: jax.Array) -> jax.Array:
        p = jax.nn.softmax(z, axis=0)
        # The barrier keeps XLA from summing y anew for every entry.
        scaled = jax.lax.optimization_barrier(y.sum(axis=0, keepdims=True) * p)
        return (jnp.eye(len(p), dtype=p.dtype)[:, :, None] - p[None]) * scaled[:, None]

    def accepts(self, y: Array) -> Array:
        if y.ndim == 2:
            return (y >= 0) & (y <= 1)
        return (y >= 0) & (y < self.n_classes) & (y == y.round())

    def predictor_shape(self, y: Array) -> tuple[int, ...]:
        return (self.n_classes,)

    def encode(self, y: jax.Array) -> jax.Array:
        if y.ndim == 1:
            return (jnp.arange(self.n_classes, dtype=y.dtype)[:, None] == y[None]).astype(y.dtype)
        require_shape("y", y, (None, self.n_classes), "labels, or a column for each class")
        return y.T

    def best_intercept(self, mean: jax.Array) -> jax.Array:
        logs = jnp.log(jnp.maximum(mean, epsilon(mean)))
        return logs - logs.mean()

    def separates(self, z: jax.Array, y: jax.Array) -> jax.Array:
        own, others = jnp.where(y == 1, z, -jnp.inf), jnp.where(y == 1, -jnp.inf, z)
        return own.max(axis=0) > others.max(axis=0)

    @property
    def usual_curvature(self) -> float:
        return (self.n_classes - 1) / self.n_classes**2  # that of equal classes


class Poisson(GLM):
    """Half the Poisson deviance, ``exp(z) - y z + y log y - y``, for non-negative targets."""

    link, valid_targets = "log", "numbers of at least 0"
    positive_only = takes_rates = flattens = is_self_concordant = is_canonical = True

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        return jnp.sum(jnp.exp(z) - y * z + xlogy(y, jnp.where(y > 0, y, 1)) - y)

    def accepts(self, y: Array) -> Array:
        return y >= 0

    def best_intercept(self, mean: jax.Array) -> jax.Array:
        return jnp.log(jnp.where(mean > 0, mean, epsilon(mean)))

    def cancelling_size(self, mean: jax.Array) -> jax.Array:
        return jnp.sum(mean * (1 + jnp.abs(self.best_intercept(mean))))


class Gamma(GLM):
    """Half the Gamma deviance under a log link, ``y / mean - log(y / mean) - 1``, for y above 0.

    It suits amounts whose spread grows in proportion to their mean. A criterion estimates the
    dispersion from the residuals, and the unit of y changes only the intercept.
    """

    link, valid_targets = "log", "numbers above 0; for amounts that may be 0, use Tweedie"
    positive_only = is_self_concordant = True
    is_canonical = False  # although at a mean of exactly 1 its slope is mean - y
    is_likelihood = False

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        log_ratio = jnp.log(y) - z
        return jnp.sum(jnp.expm1(log_ratio) - log_ratio)

    def accepts(self, y: Array) -> Array:
        return y > 0

    def best_intercept(self, mean: jax.Array) -> jax.Array:
        return jnp.log(mean)


class Tweedie(GLM):
    """Half the Tweedie deviance under a log link, for a variance that goes as ``mean ** power``.

    Between the powers 1 and 2 it is a sum of Gamma amounts whose number is Poisson, such as the
    claims on a policy: often exactly 0, and otherwise skewed. A criterion estimates the dispersion.

    Parameters
    ----------
    power : float, static
        From 1, which is Poisson's loss, to 2, which is Gamma's. Beyond those it is not convex.
    """

    power: float = static(default=1.5, kw_only=False)

    link, valid_targets = "log", "numbers of at least 0, and at a power of 2 above 0"
    positive_only = flattens = is_self_concordant = True
    is_canonical = is_likelihood = False

    def __post_init__(self) -> None:
        if not (isinstance(self.power, numbers.Real) and 1 <= self.power <= 2):
            raise ValueError(f"power must be a number from 1 to 2, not {self.power!r}.")

    def row_loss(self, z: jax.Array, y: jax.Array) -> jax.Array:
        # Written in the logarithm of mean / y, which keeps its digits as the power nears 1 or 2.
        a, b, amount = 2 - float(self.power), 1 - float(self.power), jnp.where(y > 0, y, 1)
        log_ratio = jnp.where(y > 0, z - jnp.log(amount), 0)
        rising, falling = (jnp.expm1(c * log_ratio) / c if c else log_ratio for c in (a, b))
        of_zero = jnp.exp(a * z) / (a or 1)
        return jnp.sum(jnp.where(y > 0, amount**a * (rising - falling), of_zero))

    def accepts(self, y: Array) -> Array:
        return y > 0 if self.power == 2 else y >= 0

    def best_intercept(self, mean: jax.Array) -> jax.Array:
        return jnp.log(jnp.where(mean > 0, mean, epsilon(mean)))
