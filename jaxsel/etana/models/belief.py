"""What reading asks of a model, and the two equations that hold for every model.

The paper is Liyanage, Zois and Chelmis, "On-the-Fly Joint Feature Selection and Classification"
(2020). Its posterior over the N classes, pi, is called the belief here.
"""

from typing import Protocol, TypeVar

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.numerics import safe_divide

State = TypeVar("State")


class BeliefModel(Protocol[State]):
    """A pytree that follows m instances, in a state whose arrays all have m rows."""

    @property
    def prior(self) -> jax.Array:
        """The (N,) class probabilities before anything is read."""

    @property
    def stages_at_a_time(self) -> int:
        """How many updates are cheaper than a look at which instances have decided."""

    def initial_state(self) -> State:
        """Return the state of one instance that has read nothing."""

    def update(self, state: State, stage: jax.Array, values: jax.Array) -> State:
        """Condition on (m,) values, read at one stage or at a stage each. NaN is missing."""

    def probabilities(self, state: State) -> jax.Array:
        """Return the (m, N) class probabilities."""


def bayes_update(belief: jax.Array, likelihood: jax.Array, *, log: bool = False) -> jax.Array:
    """Return ``pi(i) P(v | i)``: the belief after seeing the value v, times the chance of v.

    With ``log``, arguments and result are logarithms, which a long product cannot underflow.

    References
    ----------
    Liyanage, Zois and Chelmis (2020), Lemma 1.
    """
    return belief + likelihood if log else belief * likelihood


def _expected_costs(belief: jax.Array, misclassification: jax.Array | None) -> jax.Array:
    """Return the cost of each answer. None stands for the 0-1 loss, which needs no matrix."""
    if misclassification is not None:
        return belief @ misclassification
    # The likeliest class's cost is a sum over the others: a difference would lose its digits.
    is_top = jax.nn.one_hot(belief.argmax(axis=-1), belief.shape[-1], dtype=bool)
    others = jnp.where(is_top, 0, belief).sum(axis=-1, keepdims=True)
    return others + (belief.max(axis=-1, keepdims=True) - belief)


def bayes_risk(belief: jax.Array, misclassification: jax.Array | None) -> jax.Array:
    """Return the cost of stopping, ``g(pi) = min_j sum_i M[i, j] pi(i)``, of (..., N) beliefs.

    References
    ----------
    Liyanage, Zois and Chelmis (2020), the optimum classification strategy.
    """
    return jnp.min(_expected_costs(belief, misclassification), axis=-1)


def bayes_answer(belief: jax.Array, misclassification: jax.Array | None) -> jax.Array:
    """Return the label whose expected cost is the `bayes_risk`; the lowest, if several tie."""
    risks = _expected_costs(belief, misclassification)
    least = risks.min(axis=-1, keepdims=True) * (1 + 8 * epsilon(risks))
    return jnp.argmax(risks <= least, axis=-1).astype(jnp.int32)


def normalise(mass: jax.Array) -> jax.Array:
    """Scale the last axis to sum to 1."""
    return safe_divide(mass, mass.sum(axis=-1, keepdims=True))
