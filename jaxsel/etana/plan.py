"""What can be read, in which order and at what price, and what each answer means."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.branching import select
from jaxsel._core.numerics import take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import Array
from jaxsel._models.prices import Prices
from jaxsel.etana.models.belief import BeliefModel, bayes_answer, bayes_risk, bayes_update
from jaxsel.etana.models.naive_bayes import NaiveBayes

# NaN is a gap, which may be evidence. This stands for a value of which nothing can be said: one
# that has not been asked for, or a level that training did not see. Every dtype holds it exactly.
UNKNOWN = float(np.finfo(np.float32).min)


class Plan(Record):
    """A belief model whose columns are laid out as stages, in the order of reading.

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
        What each stage adds to the bill of an instance that follows the order.
    model : BeliefModel
        What each value says about the class. The next four attributes are its own, and the kernel
        model has only the prior.
    edges : Array of shape (K, W - 1)
        Equal edges enclose no bin.
    likelihood : Array of shape (K, W, N)
        The probability of each bin, given each class and a value that is not missing.
    missing : Array of shape (K,)
        The share of missing values. ``model.gap_chances`` has it for each class.
    prior : Array of shape (N,)
    misclassification : Array of shape (N, N)
    cost_scale : Array of shape ()
        The factor on the costs under which the mean number of features meets its target, or 1.
    price_list : Prices or None
        By place in the order. It is kept only where instances choose their order and there are
        set-ups, so that a feature's price differs between them.
    """

    order: jax.Array
    scores: jax.Array
    columns: jax.Array
    costs: jax.Array
    model: BeliefModel[Any]
    misclassification: jax.Array
    cost_scale: jax.Array
    step: jax.Array  # (K,) the place in `order` of each stage's feature; -1 if free or padding
    opens: jax.Array  # (K,) whether a stage is the first of its feature
    first_stage: jax.Array  # (steps,) of each feature, padded with -1
    n_columns: int = static()
    price_list: Prices | None = None

    @property
    def naive_bayes(self) -> NaiveBayes:
        """The model, for the methods that need features to be independent given the class."""
        if not isinstance(self.model, NaiveBayes):
            raise AttributeError(f"this needs naive Bayes, not {type(self.model).__name__}.")
        return self.model

    edges = property(lambda self: self.naive_bayes.edges)
    likelihood = property(lambda self: self.naive_bayes.likelihood)
    missing = property(lambda self: self.naive_bayes.missing)

    @property
    def prior(self) -> jax.Array:
        return self.model.prior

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
        is_paid = self.opens & (self.costs > 0)
        return jnp.min(jnp.where(is_paid, self.prices, self.misclassification.max()))

    def charge(self, stage: Array, bought_at: Array) -> Array:
        """Return what a stage, or a stage each, adds to rows' bills. It also runs in NumPy."""
        if self.price_list is None:
            return self.costs[stage]
        is_next = self.step[stage].reshape(-1, 1) == np.arange(len(self.order), dtype="int32")[None]
        return self.opens[stage] * (self.price_list.marginal(bought_at >= 0) * is_next).sum(axis=1)

    def update(self, state: Any, stage: jax.Array, values: jax.Array) -> Any:
        """Condition the model's state on (m,) values, but for those that are `UNKNOWN`."""
        return jax.vmap(select)(values == UNKNOWN, state, self.model.update(state, stage, values))

    def risk_after(self, stage: jax.Array, belief: jax.Array) -> jax.Array:
        """Return the risk that one (N,) belief can expect once a stage is read."""
        return self.risk(bayes_update(belief[None], self.naive_bayes.outcomes(stage))).sum()

    def risk(self, belief: jax.Array) -> jax.Array:
        """Return the `bayes_risk` of (..., N) beliefs."""
        return bayes_risk(belief, self.misclassification)

    def answer(self, belief: jax.Array) -> jax.Array:
        """Return the `bayes_answer` of (..., N) beliefs."""
        return bayes_answer(belief, self.misclassification)

    def continues(self, stage: jax.Array) -> jax.Array:
        """Tell whether a stage is read without a choice, being free or already paid for."""
        return (stage < len(self.columns)) & (self.columns[stage] >= 0) & ~self.opens[stage]

    def offers(self, stage: jax.Array) -> jax.Array:
        """Tell whether a feature can be bought at a stage."""
        return (stage < len(self.columns)) & self.opens[stage]

    def stage_of(self, step: int | Array) -> jax.Array:
        """Return the stage at which a place in the order begins, or K past its end."""
        stage = take_padded(self.first_stage, jnp.where(step < len(self.order), step, -1), fill=-1)
        return jnp.where(stage >= 0, stage, len(self.columns))
