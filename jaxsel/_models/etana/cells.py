"""A belief over cells of training rows, under which features may depend on each other.

The paper keeps a belief over the classes, and multiplies it by a likelihood for each value read.
Here the same product runs over the C cells into which each of the N classes is cut, so a class is
a mixture of naive Bayes models. With one cell a class it is the paper's.

Arrays of weights have shape (N, m, C), for m instances.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxsel._core.arrays import namespace, with_rank
from jaxsel._core.pytree import Record
from jaxsel._core.types import AnyArray
from jaxsel._models.etana.belief import bayes_update, bin_of, normalise
from jaxsel._models.loops import fold_where, map_arrays, only_if, over_rows


class Slots(Record):
    """How the values of K columns map to S slots: see `jaxsel.etana.cells.slots`."""

    edges: AnyArray  # (K, W - 1)
    of_bin: AnyArray  # (K, W + 1) the slot of each bin, and of a missing value


class Evidence(Record):
    """What m instances have read. Their weights follow from it, and are too many to keep."""

    slots: AnyArray  # (m, K), with the code of a missing value for what is not read
    belief: AnyArray  # (m, N)


def calibrated(belief: AnyArray, prior: AnyArray, power: AnyArray, doubt: AnyArray) -> AnyArray:
    """Return ``(1 - e) q + e p`` of (..., N) beliefs pi, with q proportional to ``p (pi / p)^t``.

    The ``power`` t weighs the evidence, and the ``doubt`` e keeps some of the prior p.
    """
    xp, prior = namespace(belief), with_rank(prior, belief.ndim)
    ratio = belief / xp.where(prior > 0, prior, 1)
    ratio = ratio / ratio.max(axis=-1, keepdims=True)
    return (1 - doubt) * normalise(prior * ratio**power) + doubt * prior


class Cells(Record):
    """A `BeliefModel` that holds a smoothed histogram for each cell and each of K columns."""

    slots: Slots
    likelihood: AnyArray  # (N, K, S, C) the chance of each slot in each cell
    mass: AnyArray  # (N, C) before anything is read; 0 for a cell that is not in use
    prior: AnyArray
    bandwidth: AnyArray  # of the kernel that smoothed them; infinite for naive Bayes
    calibration: AnyArray  # (values read + 1, 2) the power and the doubt of `calibrated`

    stages_at_a_time = 1

    @property
    def work(self) -> int:
        """The size of job to compile for: some hundred instances pass over all cells."""
        return self.mass.size * 1024

    @property
    def missing(self) -> int:
        """The slot of a missing value that is no evidence."""
        return self.likelihood.shape[2] - 1

    def initial_state(self) -> Evidence:
        slots = namespace(self.prior).full((1, self.likelihood.shape[1]), self.missing, np.int8)
        return Evidence(slots=slots, belief=self.prior[None])

    def outcome(self, stage: AnyArray, values: AnyArray) -> AnyArray:
        return self.slots.of_bin[stage, bin_of(values, with_rank(self.slots.edges[stage], 2))]

    def update(self, state: Evidence, stage: AnyArray, outcomes: AnyArray) -> Evidence:
        xp, tells = namespace(outcomes), (outcomes != self.missing)[:, None]
        is_read = xp.arange(state.slots.shape[1])[None] == stage.reshape(-1, 1)
        slots = xp.where(is_read & tells, outcomes[:, None].astype(np.int8), state.slots)
        state = state.replace(slots=slots)

        def believe(belief: AnyArray) -> AnyArray:
            return xp.where(tells, self.map_weights(self._belief, state), belief)

        return state.replace(belief=only_if(tells.any(), believe, state.belief))

    def probabilities(self, state: Evidence) -> AnyArray:
        return state.belief

    def at_stages(self, stages: AnyArray) -> Self:
        slots = map_arrays(lambda part: part[stages], self.slots)
        return self.replace(slots=slots, likelihood=self.likelihood.take(stages, axis=1))

    def n_read(self, state: Evidence) -> AnyArray:
        """Return how many values each instance has as evidence."""
        return (state.slots != self.missing).sum(axis=1, dtype=np.int32)

    def map_weights(self, function: Callable[[Any, Evidence], Any], state: Evidence) -> AnyArray:
        """Join ``function(likelihoods, state)`` over tiles of instances, along its leading axis.

        The likelihoods are those of all that an instance has read, over the largest of them.
        """

        def of_tile(_: AnyArray, tile: Evidence) -> AnyArray:
            return function(self._joint_likelihood(tile), tile)

        return over_rows(of_tile, state.belief, state, row_size=self.mass.size)

    def _joint_likelihood(self, state: Evidence) -> AnyArray:
        xp, (n_classes, n_cells) = namespace(state.slots), self.mass.shape

        def read(stage: AnyArray, weights: AnyArray) -> AnyArray:
            # The slot of what is not read is as likely in one cell as in another.
            own = self.likelihood[:, stage].take(state.slots[:, stage], axis=1, mode="clip")
            weights = bayes_update(weights, own)
            return weights * (1 / weights.max(axis=2, keepdims=True).max(axis=0, keepdims=True))

        in_use = (self.mass > 0).astype(self.mass.dtype)[:, None]
        start = xp.broadcast_to(in_use, (n_classes, len(state.slots), n_cells))
        return fold_where((state.slots != self.missing).any(axis=0), read, start)

    def mass_by_class(self, likelihoods: AnyArray) -> AnyArray:
        """Return the (m, N) sums of each class's cells."""
        return (likelihoods @ self.mass[:, :, None])[..., 0].T

    def _belief(self, likelihoods: AnyArray, state: Evidence) -> AnyArray:
        own = self.calibration[self.n_read(state)]
        return calibrated(self.mass_by_class(likelihoods), self.prior, own[:, :1], own[:, 1:])
