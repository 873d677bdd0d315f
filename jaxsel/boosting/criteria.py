"""Information criteria; smaller is better, and infinity stands for undefined.

Each takes ``mse = RSS / n`` and the degrees of freedom k, the trace of the boosting operator.
Under relative weights n is the effective size of `jaxsel.selection.evidence`, and the BIC's
``log n`` counts the rows.

References
----------
.. [1] Bühlmann and Yu (2006), "Sparse Boosting".
.. [2] The R package mboost, version 2.9-11.
.. [3] Chen and Chen (2008), "Extended Bayesian information criteria for model selection with large
   model spaces".
"""

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from jaxsel._core.numerics import dependence_tolerance, safe_divide
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import Array, Scalar
from jaxsel.selection.criteria import clear_deviance, discoveries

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


class Criterion(Record):
    """A criterion for the standardised response, so that no choice depends on its unit."""

    name: str = static()
    is_bernoulli: bool = static()
    n: jax.Array  # the effective size
    n_rows: jax.Array
    scale: jax.Array  # of the response
    initial_mse: jax.Array
    gamma: jax.Array | None
    least_probability: Array
    searched: jax.Array | None  # the mask of candidates that pay for having been chosen

    @property
    def per_deviance(self) -> jax.Array | float:
        """What a unit of deviance is worth; for "fpe", in the criterion's logarithm."""
        return 1.0 if self.name in ("aic", "bic") else 1 / self.n

    def for_choice(self, count: jax.Array) -> jax.Array:
        """Return ``log C(g, count)``: the charge for choosing so many of the g searched candidates.

        The trace pays for fitting a term, but not for finding it, and the best of many useless
        terms beats any criterion above. This is the extended BIC's charge [3]_, at gamma = 1/2.
        """
        assert self.searched is not None
        g = self.searched.sum().astype(self.n.dtype)
        k = jnp.minimum(count, g / 2)  # past half it would fall again
        return self.per_deviance * (gammaln(g + 1) - gammaln(k + 1) - gammaln(g - k + 1))

    def choice_shares(self, gains: jax.Array, df: jax.Array) -> jax.Array:
        """Return how much of a choice each candidate is, given its gain and df at the first step.

        If m of the g candidates are real on their own evidence, to find one of those is a choice
        among only g / m. So many proxies of one signal are kept, and average out their noise.
        """
        assert self.searched is not None
        g = self.searched.sum().astype(self.n.dtype)
        deviance = -self.n * jnp.log1p(-jnp.minimum(safe_divide(gains, self.initial_mse), 1))
        is_real = discoveries(jnp.where(self.searched, deviance - clear_deviance(df, g), -jnp.inf))
        m = jnp.maximum(is_real.sum().astype(g.dtype), 1)
        return jnp.where(is_real, 1 - jnp.log(m) / jnp.log(g + 1), 1)

    def of_squares(self, mse: jax.Array, df: jax.Array) -> jax.Array:
        """Return the criterion for a mean squared residual."""
        n, floor = self.n, dependence_tolerance(mse)  # keeps the logarithm of a perfect fit finite
        mse = jnp.maximum(mse, floor)
        if self.name == "gmdl":
            return gmdl(mse, df, n, jnp.maximum(self.initial_mse, floor))
        if self.name == "bic":
            return bic(mse, df, n, self.n_rows)
        if self.name != "fpe":
            return {"aicc": aicc, "aic": aic}[self.name](mse, df, n)
        if self.gamma is None:
            return fpe(mse, df, n, None)
        return fpe(mse, df, n, safe_divide(safe_divide(self.gamma / n, self.scale), self.scale))

    def of_log_loss(self, mean_log_loss: jax.Array, df: jax.Array) -> jax.Array:
        """Return the Bernoulli AIC or BIC."""
        penalty = 2.0 if self.name == "aic" else jnp.log(self.n_rows)
        return bernoulli(mean_log_loss, df, self.n, penalty)

    def in_units(self, value: jax.Array) -> jax.Array:
        """Restate the result of `of_squares` for the response as it was given."""
        if self.name == "fpe":
            finite = value < jnp.inf
            return jnp.where(finite, jnp.where(finite, value, 0) * self.n * self.scale**2, jnp.inf)
        log_variance = 2 * jnp.log(_positive(self.scale)[1])
        return value + log_variance * (self.n if self.name in ("aic", "bic") else 1)


def _positive(value: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return where a value is positive, and the value with 1 elsewhere, for finite gradients."""
    return value > 0, jnp.where(value > 0, value, 1)
