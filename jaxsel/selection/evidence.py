"""The one measure of evidence: a gain in the loss, over the gain that noise would bring.

With row weights w that sum to 1, and each row's slope r and curvature h of the loss, a useless
parameter lowers twice the mean loss by ``noise = sum(w s r^2) / sum(w h)`` on average. Here s is
the share of the weight that one observation of the row holds. So ``2 gain / noise`` is roughly
chi-squared, whatever the scale of the weights or of y.

References
----------
Rao and Scott (1984), "On chi-squared tests for multiway contingency tables with cell proportions
estimated from survey data", on the design effect.

Wedderburn (1974), "Quasi-likelihood functions, generalized linear models, and the Gauss-Newton
method", on the dispersion.
"""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.numerics import safe_divide
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import Scalar
from jaxsel._data.weighting import Sample


class Evidence(Record):
    """What the gains from one fitted model are weighed against."""

    loss: jax.Array  # the mean loss, without any ridge
    noise: jax.Array
    n: jax.Array  # observations
    effective_size: jax.Array  # so many observations of equal weight would be as precise
    n_predictors: int = static()  # the parameters that one column brings
    most_columns: jax.Array  # beyond this rank, the rows cannot tell true features from luck
    columns: jax.Array  # of the model, padded with -1
    varies: jax.Array  # the mask of all columns that are not constant
    shrinkage: jax.Array | None = None  # the share of a parameter that a ridge leaves each column

    @property
    def rank(self) -> jax.Array:
        """The number of the model's columns, as a float."""
        return jnp.sum(self.columns >= 0).astype(self.n.dtype)

    def matters(self, gain: jax.Array) -> jax.Array:
        """Tell whether BIC could tell a column's gain from noise."""
        return 2 * gain > self.noise * jnp.log(self.n) * self.n_predictors


def effective_size(
    sample: Sample, weights: jax.Array | None, squares: jax.Array | None, rank: Scalar
) -> jax.Array:
    """Return ``sum(w r^2) / sum(w s r^2)``, given each row's weight and squared residual.

    Without residuals this is Kish's size. A fit of some ``rank`` leans towards the heavy rows and
    shrinks their residuals, which the last factor makes up for; it is 1 for equal weights.
    """
    size = sample.effective_size
    if sample.shares is not None and weights is not None and squares is not None:
        mass = jnp.where(weights > 0, weights * squares, 0)
        mean_share = safe_divide(mass, mass.sum()) @ sample.shares
        size = jnp.where(mean_share > 0, safe_divide(1, mean_share), size)
    excess = safe_divide(1, sample.effective_size) - safe_divide(1, sample.n)
    return size / (1 + rank * jnp.maximum(excess, 0))


class Deviance(Record):
    """The integral of ``2 d loss / noise`` along a path of models.

    For equal weights that is ``n log(RSS)`` under least squares, and minus twice the log-likelihood
    for classes. Each step is judged by the two models that it joins, so no largest one is needed.
    """

    total: jax.Array
    loss: jax.Array
    noise: jax.Array  # 0 before the first model

    @classmethod
    def start(cls, dtype: jnp.dtype) -> Self:
        """Return the deviance before the first model, whose own is taken as 0."""
        zero = jnp.zeros((), dtype)
        return cls(total=zero, loss=zero, noise=zero)

    def moved_to(self, fit: Evidence) -> Self:
        """Take a step to another model."""
        noise = jnp.where(fit.noise > 0, fit.noise, self.noise)
        change = safe_divide(2 * (fit.loss - self.loss), noise_between(self.noise, noise))
        return self.replace(total=self.total + change, loss=fit.loss, noise=noise)


def noise_between(first: jax.Array, second: jax.Array) -> jax.Array:
    """Return the logarithmic mean of two noise levels, which is exact for least squares; or 0."""
    low, high = jnp.minimum(first, second), jnp.maximum(first, second)
    excess = safe_divide(high - low, low)
    is_apart = excess > epsilon(excess)
    return low * jnp.where(is_apart, safe_divide(excess, jnp.log1p(excess)), 1)


def likelihood_evidence(
    sample: Sample,
    loss: jax.Array,
    n_observations: jax.Array,
    most_columns: Scalar,
    columns: jax.Array,
    varies: jax.Array,
) -> Evidence:
    """Weigh a true likelihood, whose ``loss`` is minus its logarithm for each observation.

    ``n_observations`` and ``most_columns`` count each unit of weight as one row.
    """
    per_row = safe_divide(n_observations, sample.total_weight)  # such as the steps of a sequence
    size = per_row * sample.effective_size
    return Evidence(
        loss=loss,
        noise=safe_divide(1, size),
        n=per_row * sample.n,
        effective_size=size,
        n_predictors=1,
        most_columns=jnp.asarray(most_columns) * safe_divide(sample.n, sample.total_weight),
        columns=columns,
        varies=varies,
    )
