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
from jaxsel._core.batching import sum_over_tiles
from jaxsel._core.numerics import gain_tolerance, safe_divide
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import Scalar
from jaxsel._data.views import GramView, LazyGram
from jaxsel._data.weighting import Sample

_COLUMNS_AT_A_TIME = 32  # so that a sparse X is never dense as a whole


class Evidence(Record):
    """What the gains from one fitted model are weighed against."""

    loss: jax.Array  # the mean loss, without any ridge
    noise: jax.Array
    n: jax.Array  # observations
    effective_size: jax.Array  # so many observations of equal weight would be as precise
    rank: jax.Array
    n_predictors: int = static()  # the parameters that one column brings
    most_columns: jax.Array  # beyond this rank, the rows cannot tell true features from luck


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


class Residuals(Record):
    """What least squares needs to weigh its gains. The rows are read only for unequal shares."""

    sample: Sample
    view: LazyGram | None

    @classmethod
    def of(cls, view: GramView, sample: Sample, is_weighed: bool) -> Self:
        """Keep the rows of a view if they are needed; without them, any number share a program."""
        if is_weighed and sample.shares is not None and isinstance(view, LazyGram):
            return cls(sample=sample, view=view)
        return cls(sample=sample.replace(shares=None), view=None)

    def evidence(self, columns: jax.Array, weights: jax.Array, unexplained: jax.Array) -> Evidence:
        """Weigh a model of (k, t) standardised weights that leaves a share of y unexplained."""
        rank, t = jnp.sum(columns >= 0).astype(weights.dtype), weights.shape[1]
        row_weights = squares = None
        if self.view is not None:
            row_weights = self.view.rows.weights
            squares = jnp.square(residuals_of(self.view, columns, weights)).sum(axis=1)
        size = effective_size(self.sample, row_weights, squares, rank)
        # Small residuals on the heavy rows can make them better than equal ones, as in a study of
        # cases and controls. That is believed only as far as they are too many to fit by heart.
        kish = self.sample.effective_size
        size = jnp.minimum(size, jnp.maximum(self.sample.n, kish * (kish / (rank + 1))))
        left = jnp.maximum(unexplained, 10 * gain_tolerance(unexplained))
        # A removal rounds the loss anew, and that must not pass for evidence.
        noise = jnp.maximum(safe_divide(left, size), epsilon(left) / 4)
        return Evidence(
            loss=left / 2,
            noise=noise / t,
            n=self.sample.n,
            effective_size=size,
            rank=rank,
            n_predictors=t,
            most_columns=self.sample.n / 2,
        )


def residuals_of(view: LazyGram, columns: jax.Array, weights: jax.Array) -> jax.Array:
    """Return the (n, t) residuals of a standardised model, taken from the rows."""

    def fitted(once: jax.Array, columns: jax.Array, weights: jax.Array) -> jax.Array:
        return view.rows.take(columns) @ (once[:, None] * weights)

    once = (columns >= 0).astype(weights.dtype)
    fit = sum_over_tiles(fitted, once, columns, weights, size=_COLUMNS_AT_A_TIME)
    return view.standardised_targets()[0] - fit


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
    deviance: jax.Array,
    n_observations: jax.Array,
    most_columns: Scalar,
    rank: jax.Array,
) -> Evidence:
    """Weigh a true likelihood, whose deviance and observations count each unit of weight as one."""
    per_row = safe_divide(n_observations, sample.total_weight)  # such as the steps of a sequence
    size = per_row * sample.effective_size
    return Evidence(
        loss=safe_divide(deviance, 2 * n_observations),
        noise=safe_divide(1, size),
        n=per_row * sample.n,
        effective_size=size,
        rank=rank.astype(size.dtype),
        n_predictors=1,
        most_columns=jnp.asarray(most_columns) * safe_divide(sample.n, sample.total_weight),
    )
