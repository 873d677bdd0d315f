"""Information criteria; smaller is better, and infinity stands for undefined.

Each takes ``mse = RSS / n`` and the degrees of freedom k, the trace of the boosting operator.
Under relative weights n is the effective size of `jaxsel.selection.evidence`, and the BIC's
``log n`` counts the rows.

References
----------
.. [1] Bühlmann and Yu (2006), "Sparse Boosting".
.. [2] The R package mboost, version 2.9-11.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import dependence_tolerance, safe_divide
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import Array, Scalar
from jaxsel._data.weighting import Sample
from jaxsel.boosting.linear import Start

CRITERIA = ("gmdl", "aicc", "aic", "bic", "fpe")


def gmdl(mse: jax.Array, k: jax.Array, n: jax.Array, initial_mse: jax.Array) -> jax.Array:
    """Return ``log S + (k / n) log F`` [1]_; ``S = RSS / (n - k)``, ``F = (y'y - RSS) / (k S)``."""
    defined, spare = _positive(n - k)
    S = mse * n / spare
    F = (initial_mse - mse) * n / (_positive(k)[1] * S)
    # Below F = 1 the formula falls again, and would reward the most useless candidate.
    informative = (F > 1) & (k > 0)
    value = jnp.log(S) + k / n * jnp.log(jnp.where(informative, F, 1))
    return jnp.where(defined, jnp.where(informative, value, jnp.log(initial_mse)), jnp.inf)


def aicc(mse: jax.Array, k: jax.Array, n: jax.Array) -> jax.Array:
    """Return the corrected AIC [2]_, ``log(RSS / n) + (n + k) / (n - k - 2)``."""
    defined, spare = _positive(n - k - 2)
    return jnp.where(defined, jnp.log(mse) + (n + k) / spare, jnp.inf)


def aic(mse: jax.Array, k: jax.Array, n: jax.Array) -> jax.Array:
    """Return ``n log(RSS / n) + 2 k``: the AIC for an unknown noise variance."""
    return n * jnp.log(mse) + 2.0 * k


def bic(mse: jax.Array, k: jax.Array, n: jax.Array, n_rows: jax.Array) -> jax.Array:
    """Return ``n log(RSS / n) + k log n``: the BIC for an unknown noise variance."""
    return n * jnp.log(mse) + jnp.log(n_rows) * k


def fpe(mse: jax.Array, k: jax.Array, n: jax.Array, gamma_by_n: jax.Array | None) -> jax.Array:
    """Return ``(RSS + gamma k) / n`` [1]_; by default gamma is ``2 RSS / (n - k)``."""
    if gamma_by_n is not None:
        return mse + gamma_by_n * k
    defined, spare = _positive(n - k)
    return jnp.where(defined, mse * (n + k) / spare, jnp.inf)


def bernoulli(mean_log_loss: jax.Array, k: jax.Array, n: jax.Array, penalty: Scalar) -> jax.Array:
    """Return ``-2 log-likelihood + penalty k`` [1]_: the AIC at 2, and the BIC at ``log n``."""
    return 2 * n * mean_log_loss + penalty * k


class Size(Record):
    """The observations, and the number of equally weighted ones that would be as precise."""

    n_rows: jax.Array
    effective: jax.Array


def is_uniform(sample: Sample) -> jax.Array:
    """Tell whether every observation has the same share of the weight, as under counts."""
    return sample.effective_size >= sample.n * (1 - dependence_tolerance(sample.n))


@compiled()
def size_of(sample: Sample, total_weight: jax.Array, effective: jax.Array) -> Size:
    """Return a sample's size. Weights that are counts pass their derivative on to it."""
    one = safe_divide(total_weight, lax.stop_gradient(total_weight))
    one = jnp.where(is_uniform(sample) & (sample.n == sample.total_weight), one, 1)
    return Size(n_rows=one * sample.n, effective=one * effective)


class Criterion(Record):
    """One of the criteria, for the standardised response, so that no choice depends on its unit."""

    name: str = static()
    is_bernoulli: bool = static()
    size: Size
    gamma: jax.Array | None
    least_probability: Array  # that the Bernoulli likelihood gives a class
    searched: jax.Array | None = None  # the mask of candidates that pay for the search, if any do

    @property
    def per_deviance(self) -> jax.Array | float:
        """What a unit of deviance is worth; for "fpe", in the criterion's logarithm."""
        return 1.0 if self.name in ("aic", "bic") else 1 / self.size.effective

    def of_squares(self, mse: jax.Array, df: jax.Array, start: Start) -> jax.Array:
        """Return the criterion for a mean squared residual."""
        n, floor = self.size.effective, dependence_tolerance(mse)
        mse = jnp.maximum(mse, floor)  # keeps the logarithm of a perfect fit finite
        if self.name == "gmdl":
            return gmdl(mse, df, n, jnp.maximum(start.mse, floor))
        if self.name == "bic":
            return bic(mse, df, n, self.size.n_rows)
        if self.name != "fpe":
            return {"aicc": aicc, "aic": aic}[self.name](mse, df, n)
        if self.gamma is None:
            return fpe(mse, df, n, None)
        return fpe(mse, df, n, safe_divide(safe_divide(self.gamma / n, start.scale), start.scale))

    def of_log_loss(self, mean_log_loss: jax.Array, df: jax.Array) -> jax.Array:
        """Return the Bernoulli AIC or BIC."""
        penalty = 2.0 if self.name == "aic" else jnp.log(self.size.n_rows)
        return bernoulli(mean_log_loss, df, self.size.effective, penalty)

    def in_units(self, value: jax.Array, scale: jax.Array) -> jax.Array:
        """Restate the result of `of_squares` for a response of some scale."""
        n = self.size.effective
        if self.name == "fpe":
            finite = value < jnp.inf
            return jnp.where(finite, jnp.where(finite, value, 0) * n * scale**2, jnp.inf)
        return value + 2 * jnp.log(_positive(scale)[1]) * (n if self.name in ("aic", "bic") else 1)


def _positive(value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return where a value is positive, and the value with 1 elsewhere, for finite gradients."""
    return value > 0, jnp.where(value > 0, value, 1)
