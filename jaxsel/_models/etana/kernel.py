"""A belief over stored training rows, under which features may depend on each other in any way.

The paper keeps a belief over the classes, and multiplies it by a likelihood for each value read.
Here the same product runs over M training rows, with a kernel for the likelihood. It is the
Nadaraya-Watson classifier on the features that an instance has read so far.

Arrays of weights have shape (M, m): a stored row on the first axis, and an instance on the last.
"""

from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxsel._core.arrays import namespace, with_rank
from jaxsel._core.pytree import Record
from jaxsel._core.types import AnyArray
from jaxsel._models.etana.belief import bayes_update, bin_of
from jaxsel._models.loops import fold_where, map_arrays, only_if, over_rows, segment_sum

SMOOTHING = 0.3  # the weight of the belief so far, where the nearest training row has 1


class Slots(Record):
    """How the values of K columns map to slots: see `jaxsel.etana.kernel.slots`."""

    edges: AnyArray  # (K, W - 1)
    of_bin: AnyArray  # (K, W + 1) the slot of each bin, and of a missing value


class Evidence(Record):
    """What m instances have read. Their weights follow from it, and are too many to keep."""

    slots: AnyArray  # (m, K), with the code of a missing value for what is not read
    belief: AnyArray  # (m, N)
    row: AnyArray  # (m,) which stored row each one is, in training


def smoothed(mass: AnyArray, belief: AnyArray) -> AnyArray:
    """Return ``(mass + 0.3 pi) / (total mass + 0.3)``, from (..., N) weights summed by class."""
    return (mass + SMOOTHING * belief) / (mass.sum(axis=-1, keepdims=True) + SMOOTHING)


class KernelModel(Record):
    """A `BeliefModel` that holds the binned values of M training rows, in K columns."""

    slots: Slots
    log_kernels: AnyArray  # (K, B + 1, B + 1); all 0 for a column that is no evidence
    stored: AnyArray  # (K, M) slots
    labels: AnyArray  # (M,)
    weights: AnyArray  # (M,)
    prior: AnyArray

    stages_at_a_time = 1

    @property
    def work(self) -> int:
        """The size of job to compile for: some hundred instances pass over all stored rows."""
        return len(self.labels) * 256

    @property
    def missing(self) -> int:
        """The slot of a missing value."""
        return self.log_kernels.shape[1] - 1

    def initial_state(self) -> Evidence:
        return self.unread(np.zeros(1, np.int32))

    def unread(self, rows: AnyArray) -> Evidence:
        """Return the state of some stored rows, taken as instances that have read nothing."""
        xp = namespace(self.prior)
        slots = xp.full((len(rows), len(self.stored)), self.missing, np.int8)
        belief = xp.tile(self.prior[None], (len(rows), 1))
        return Evidence(slots=slots, belief=belief, row=xp.asarray(rows))

    def outcome(self, stage: AnyArray, values: AnyArray) -> AnyArray:
        return self.slots.of_bin[stage, bin_of(values, with_rank(self.slots.edges[stage], 2))]

    def update(self, state: Evidence, stage: AnyArray, outcomes: AnyArray) -> Evidence:
        xp = namespace(outcomes)
        counts = (outcomes != self.missing) & self.log_kernels.any(axis=(1, 2))[stage]
        is_read = (xp.arange(len(self.stored))[None] == stage.reshape(-1, 1)) & counts[:, None]
        state = state.replace(
            slots=xp.where(is_read, outcomes[:, None].astype(np.int8), state.slots)
        )

        def believe(belief: AnyArray) -> AnyArray:
            near = self.map_weights(lambda weights, _: self.mass_by_class(weights), state)
            return xp.where(counts[:, None], smoothed(near, belief), belief)

        return state.replace(belief=only_if(counts.any(), believe, state.belief))

    def probabilities(self, state: Evidence) -> AnyArray:
        return state.belief

    def at_stages(self, stages: AnyArray) -> Self:
        """Return the model of some of its stages; the padding -1 is no evidence."""
        xp, is_stage = namespace(stages), stages >= 0
        return self.replace(
            slots=map_arrays(lambda part: part[stages], self.slots),
            log_kernels=xp.where(is_stage[:, None, None], self.log_kernels[stages], 0),
            stored=xp.where(is_stage[:, None], self.stored[stages], 0),
        )

    def map_weights(self, function: Callable[[Any, Evidence], Any], state: Evidence) -> AnyArray:
        """Join ``function(weights, state)`` over tiles of instances, along its leading axis."""

        def of_tile(_: AnyArray, tile: Evidence) -> AnyArray:
            return function(self._weights(tile), tile)

        return over_rows(of_tile, state.row, state, row_size=len(self.labels))

    def log_weights_before_reading(self, state: Evidence) -> AnyArray:
        """Return a column that is 0 for the stored rows, and minus infinity for their padding."""
        xp = namespace(self.weights)
        return xp.where(self.weights > 0, 0, -np.inf).astype(self.weights.dtype)[:, None]

    def _weights(self, state: Evidence) -> AnyArray:
        """Return the (M, m) products of the kernels of what is read, each over its largest."""
        xp = namespace(state.slots)

        def read(stage: AnyArray, log_weights: AnyArray) -> AnyArray:
            by_slot = self.log_kernels[stage].T.take(state.slots[:, stage], axis=1, mode="clip")
            likelihood = by_slot.take(self.stored[stage], axis=0, mode="clip")
            return bayes_update(log_weights, likelihood, log=True)

        shape = len(self.labels), len(state.row)
        start = xp.broadcast_to(self.log_weights_before_reading(state), shape)
        log_weights = fold_where((state.slots != self.missing).any(axis=0), read, start)
        largest = log_weights.max(axis=0, keepdims=True)
        return xp.exp(log_weights - xp.maximum(largest, xp.finfo(largest.dtype).min))

    def mass_by_class(self, weights: AnyArray) -> AnyArray:
        """Return (m, N) weights, summed by the stored rows' class."""
        is_own = self.labels[None] == np.arange(len(self.prior), dtype=np.int32)[:, None]
        return ((is_own * self.weights[None]) @ weights).T

    def mass_by_slot(self, weights: AnyArray, stage: AnyArray) -> AnyArray:
        """Return (B + 1, N, m) weights, summed by the stored rows' class and slot at a stage."""
        n_slots, n_classes = self.missing + 1, len(self.prior)
        cell = self.stored[stage].astype(np.int32) * n_classes + self.labels
        return segment_sum(weights, cell, n_slots * n_classes).reshape(n_slots, n_classes, -1)
