"""The paper's model: binned features that are independent given the class."""

from typing import Self

import numpy as np

from jaxsel._core.arrays import namespace, with_rank
from jaxsel._core.pytree import Record
from jaxsel._core.types import AnyArray
from jaxsel._models.etana.belief import UNKNOWN, bayes_update, bin_of


class NaiveBayes(Record):
    """A `BeliefModel` whose state is the (m, N) logarithm of the belief, up to a constant.

    Attributes
    ----------
    edges : Array of shape (K, W - 1)
        Of each stage's W bins. Equal edges enclose no bin.
    likelihood : Array of shape (K, W, N)
        The probability of each bin, given each class and a value that is not missing.
    missing : Array of shape (K,)
        The share of missing values. ``gap_chances`` has it for each class.
    prior : Array of shape (N,)
    """

    edges: AnyArray
    likelihood: AnyArray
    missing: AnyArray
    prior: AnyArray
    missing_by_class: AnyArray | None = None  # (K, N); None if no gap is evidence

    stages_at_a_time = 8

    @property
    def gap_chances(self) -> AnyArray:
        """The (K, N) chance that each class has a gap at each stage."""
        if self.missing_by_class is None:
            return self.missing[:, None].repeat(len(self.prior), axis=1)
        return self.missing_by_class

    @property
    def gaps_tell(self) -> AnyArray:
        """The (K,) mask of the stages at which a gap is evidence."""
        return (self.gap_chances != self.gap_chances[:, :1]).any(axis=1)

    def chances(self, stage: AnyArray) -> AnyArray:
        """Return ``P(v | i)`` as (..., W + 1, N), for a stage's bins and then for a gap."""
        return with_gaps(self.likelihood[stage], self.gap_chances[stage])

    def initial_state(self) -> AnyArray:
        return namespace(self.prior).log(self.prior)[None]

    def outcome(self, stage: AnyArray, values: AnyArray) -> AnyArray:
        return bin_of(values, with_rank(self.edges[stage], 2))

    def update(self, state: AnyArray, stage: AnyArray, outcomes: AnyArray) -> AnyArray:
        if stage.ndim:
            evidence = log_table(with_gaps(self.likelihood, self.gap_chances))[stage, outcomes]
        else:
            evidence = log_table(self.chances(stage))[outcomes]
        state = bayes_update(state, evidence, log=True)
        return state - state.max(axis=1, keepdims=True)

    def states_along(self, state: AnyArray, stages: AnyArray, values: AnyArray) -> AnyArray:
        """Return the (s, m, N) states after each of s stages in turn, given their (s, m) values.

        Evidence adds up, so they need no loop.
        """
        xp, table = namespace(values), log_table(self.chances(stages))
        first = table.shape[1] * xp.arange(len(stages), dtype=np.int32)[:, None]
        outcomes = first + bin_of(values, self.edges[stages][:, None])
        # Classes come first, since NumPy is slow to reduce along a short last axis.
        evidence = table.reshape(-1, table.shape[2]).T.take(outcomes, axis=1, mode="clip")
        evidence *= (values != UNKNOWN)[None]
        total = evidence.cumsum(axis=1) if len(stages) > 1 else evidence
        states = bayes_update(state.T[:, None], total, log=True)
        return (states - states.max(axis=0, keepdims=True)).transpose(1, 2, 0)

    def probabilities(self, state: AnyArray) -> AnyArray:
        mass = namespace(state).exp(state)  # which `update` keeps from overflow and underflow
        return mass / mass.sum(axis=-1, keepdims=True)

    def at_stages(self, stages: AnyArray) -> Self:
        return self.replace(
            edges=self.edges[stages],
            likelihood=self.likelihood[stages],
            missing=self.missing[stages],
            missing_by_class=self.gap_chances[stages],
        )


def with_gaps(likelihood: AnyArray, gap_chances: AnyArray) -> AnyArray:
    """Turn (..., W, N) likelihoods of bins into (..., W + 1, N) of all outcomes, the last a gap."""
    absent = gap_chances[..., None, :]
    return namespace(likelihood, absent).concatenate([(1 - absent) * likelihood, absent], axis=-2)


def log_table(chances: AnyArray) -> AnyArray:
    """Return the logarithms of likelihoods. An outcome that cannot occur is no evidence."""
    xp = namespace(chances)
    return xp.log(xp.where(chances > 0, chances, 1))
