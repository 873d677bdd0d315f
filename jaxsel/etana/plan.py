"""What can be read, in which order and at what price, and what each answer means."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxsel._core.numerics import epsilon, safe_divide, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel.etana.bins import bin_of


class Plan(Record):
    """A naive Bayes model whose columns are laid out as stages, in the order of reading.

    A *feature* is a group of columns, and takes consecutive stages. Its cost is charged at the
    first of them, and reading can stop only there. The free columns of ``always`` come first.

    Attributes
    ----------
    order : Array of shape (steps,)
        Group numbers, padded with -1.
    scores : Array of shape (steps,)
        What each was ranked by, before dividing by its cost.
    columns : Array of shape (K,)
        The column of each stage, padded with -1.
    costs : Array of shape (K,)
    edges : Array of shape (K, W - 1)
        Equal edges enclose no bin.
    likelihood : Array of shape (K, W, N)
        The probability of each bin, given each class and a value that is not missing.
    missing : Array of shape (K,)
        The share of missing values.
    prior : Array of shape (N,)
    misclassification : Array of shape (N, N)
    cost_scale : Array of shape ()
        The factor on the costs under which the mean number of features meets its target, or 1.
    """

    order: jax.Array
    scores: jax.Array
    columns: jax.Array
    costs: jax.Array
    edges: jax.Array
    likelihood: jax.Array
    missing: jax.Array
    prior: jax.Array
    misclassification: jax.Array
    cost_scale: jax.Array
    step: jax.Array  # (K,) the place in `order` of each stage's feature; -1 if free or padding
    opens: jax.Array  # (K,) whether a stage is the first of its feature
    first_stage: jax.Array  # (steps,) of each feature, padded with -1
    n_columns: int = static()

    @property
    def n_classes(self) -> int:
        """The number of classes."""
        return self.prior.shape[-1]

    @property
    def prices(self) -> jax.Array:
        """The costs that a stopping rule weighs. Padding is never worth its price."""
        never = 2 * self.misclassification.max()
        return jnp.where(self.columns >= 0, self.costs * self.cost_scale, never)

    @property
    def least_price(self) -> jax.Array:
        """A belief with no more risk than this stops under any sensible rule."""
        return jnp.min(jnp.where(self.opens, self.prices, self.misclassification.max()))

    def risk(self, belief: jax.Array) -> jax.Array:
        """Return the expected cost of the best answer to beliefs of shape (..., N)."""
        return jnp.min(belief @ self.misclassification, axis=-1)

    def answer(self, belief: jax.Array) -> jax.Array:
        """Return the label of least expected cost; the lowest, if several tie."""
        risks = belief @ self.misclassification
        least = risks.min(axis=-1, keepdims=True) * (1 + 8 * epsilon(risks))
        return jnp.argmax(risks <= least, axis=-1).astype(jnp.int32)

    def outweighs(self, going_on: jax.Array, risk: jax.Array) -> jax.Array:
        """Tell whether going on costs at least as much as stopping, to within rounding."""
        return going_on >= risk * (1 - 16 * epsilon(risk))

    def outcomes(self, stage: Any) -> jax.Array:
        """Return the (..., W + 1, N) probabilities of a stage's bins, and of a missing value."""
        likelihood, missing = self.likelihood[stage], self.missing[stage][..., None, None]
        gap = jnp.broadcast_to(missing, (*likelihood.shape[:-2], 1, self.n_classes))
        return jnp.concatenate([(1 - missing) * likelihood, gap], axis=-2)

    def evidence(self, stage: jax.Array, values: jax.Array) -> jax.Array:
        """Return the (m, N) log-likelihoods of m values, at one stage or at a stage each."""

        def of_value(stage: jax.Array, value: jax.Array) -> jax.Array:
            return log_likelihoods(self.likelihood[stage], bin_of(value, self.edges[stage]))

        return jax.vmap(of_value, (0 if jnp.ndim(stage) else None, 0))(stage, values)

    def continues(self, stage: jax.Array) -> jax.Array:
        """Tell whether a stage is read without a choice, being free or already paid for."""
        return (stage < len(self.columns)) & (self.columns[stage] >= 0) & ~self.opens[stage]

    def offers(self, stage: jax.Array) -> jax.Array:
        """Tell whether a feature can be bought at a stage."""
        return (stage < len(self.columns)) & self.opens[stage]

    def stage_of(self, step: Any) -> jax.Array:
        """Return the stage at which a place in the order begins, or K past its end."""
        stage = take_padded(self.first_stage, jnp.where(step < len(self.order), step, -1), fill=-1)
        return jnp.where(stage >= 0, stage, len(self.columns))


def log_likelihoods(likelihood: jax.Array, codes: jax.Array) -> jax.Array:
    """Look bins up in a (W, N) table. The code W, a missing value, is no evidence."""
    table = jnp.log(jnp.where(likelihood > 0, likelihood, 1))
    return jnp.pad(table, ((0, 1), (0, 0)))[codes]


def normalise(mass: jax.Array) -> jax.Array:
    """Scale the last axis to sum to 1."""
    return safe_divide(mass, mass.sum(axis=-1, keepdims=True))
