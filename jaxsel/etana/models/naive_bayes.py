"""The paper's model: binned features that are independent given the class."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.compiling import compiled
from jaxsel._core.pytree import Record
from jaxsel.etana.models.belief import bayes_update
from jaxsel.etana.models.bins import bin_of, varies
from jaxsel.etana.models.gaps import gap_chances, missing_share


class NaiveBayes(Record):
    """A `BeliefModel` whose state is the (m, N) logarithm of the belief, up to a constant."""

    edges: jax.Array  # (K, W - 1)
    likelihood: jax.Array  # (K, W, N)
    missing: jax.Array  # (K,) the share of missing values
    prior: jax.Array
    missing_by_class: jax.Array | None = None  # (K, N); None if no gap is evidence

    @classmethod
    def from_counts(
        cls, edges: jax.Array, counts: jax.Array, prior: jax.Array, tells: jax.Array
    ) -> Self:
        """Estimate the model from the counts of each stage, and whether its gaps are evidence."""
        assert counts.shape == (len(edges), edges.shape[1] + 2, len(prior))
        return cls(
            edges=edges,
            likelihood=jax.vmap(likelihoods)(counts, edges),
            missing=jax.vmap(missing_share)(counts),
            prior=prior,
            missing_by_class=jax.vmap(gap_chances)(counts, tells),
        )

    @property
    def gap_chances(self) -> jax.Array:
        """The (K, N) chance that each class has a gap at each stage."""
        if self.missing_by_class is None:
            return self.missing[:, None].repeat(len(self.prior), axis=1)
        return self.missing_by_class

    @property
    def gaps_tell(self) -> jax.Array:
        """The (K,) mask of the stages at which a gap is evidence."""
        return (self.gap_chances != self.gap_chances[:, :1]).any(axis=1)

    @property
    def stages_at_a_time(self) -> int:
        return 8

    def initial_state(self) -> jax.Array:
        return jnp.log(self.prior)[None]

    def update(self, state: jax.Array, stage: jax.Array, values: jax.Array) -> jax.Array:
        state = bayes_update(state, self.evidence(stage, values), log=True)
        return state - state.max(axis=1, keepdims=True)

    def probabilities(self, state: jax.Array) -> jax.Array:
        return jax.nn.softmax(state, axis=-1)

    def outcomes(self, stage: jax.Array) -> jax.Array:
        """Return the (..., W + 1, N) probabilities of a stage's bins, and of a missing value."""
        return with_gaps(self.likelihood[stage], self.gap_chances[stage])

    def evidence(self, stage: jax.Array, values: jax.Array) -> jax.Array:
        """Return the (m, N) log-likelihoods of m values, at one stage or at a stage each."""
        if not jnp.ndim(stage):
            return log_table(self.outcomes(stage))[bin_of(values, self.edges[stage][None])]
        table = log_table(with_gaps(self.likelihood, self.gap_chances))
        return table[stage, bin_of(values, self.edges[stage])]


@compiled("own_rows")  # so that its several uses in a fit share one trace
def likelihoods(counts: jax.Array, edges: jax.Array, *, own_rows: int = 0) -> jax.Array:
    """Return the (W, N) ``P(v | i) = (count[v, i] + 1) / (count[:, i].sum() + V)``, for V bins.

    With ``own_rows=1`` each entry is the one that a training row of that bin and class would have
    had, had it been left out.
    """
    counts = counts[:-1]
    exists = jnp.pad(edges[:-1] < edges[1:], 1, constant_values=True).astype(counts.dtype)
    own = jnp.minimum(counts, own_rows)
    smoothed = (counts - own + exists[:, None]) / (counts.sum(axis=0)[None] - own + exists.sum())
    # Smoothing classes of unequal size would make a constant column look informative.
    return jnp.where(varies(counts), smoothed, (exists / exists.sum())[:, None])


def with_gaps(likelihood: jax.Array, gap_chances: jax.Array) -> jax.Array:
    """Turn (..., W, N) likelihoods of bins into (..., W + 1, N) of all outcomes, the last a gap."""
    absent = gap_chances[..., None, :]
    return jnp.concatenate([(1 - absent) * likelihood, absent], axis=-2)


def log_table(outcomes: jax.Array) -> jax.Array:
    """Return the logarithms of likelihoods. An outcome that cannot occur is no evidence."""
    return jnp.log(jnp.where(outcomes > 0, outcomes, 1))
