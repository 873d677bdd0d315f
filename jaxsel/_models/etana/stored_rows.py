"""The cells of a file in format 2, each of which is one training row. No fit makes these.

Such a file must answer as it did, so its own smoothing and its own choice of feature stay.
"""

import functools
from typing import Self

import numpy as np

from jaxsel._core.arrays import namespace, with_rank
from jaxsel._core.types import AnyArray
from jaxsel._models.etana.adaptive import CellRule
from jaxsel._models.etana.belief import entropy_terms
from jaxsel._models.etana.cells import Cells, Evidence
from jaxsel._models.etana.plan import Plan

_SMOOTHING = 0.3  # the weight of the belief so far, where the nearest row has 1


class RowCells(Cells):
    """Cells whose belief is ``(mass + 0.3 pi) / (total mass + 0.3)``, given the last one, pi."""

    stored: AnyArray  # (N, K, C) the slot of each row

    def at_stages(self, stages: AnyArray) -> Self:
        return super().at_stages(stages).replace(stored=self.stored.take(stages, axis=1))

    def _belief(self, likelihoods: AnyArray, state: Evidence) -> AnyArray:
        mass = self.mass_by_class(likelihoods)
        return (mass + _SMOOTHING * state.belief) / (mass.sum(axis=1, keepdims=True) + _SMOOTHING)


class RowRule(CellRule):
    """Reads what most lowers the log-loss of the rows near an instance, each without itself."""

    def _shares(self, plan: Plan, state: Evidence) -> AnyArray:
        model, xp = plan.model, namespace(state.belief)
        slots = with_rank(xp.arange(model.missing + 1)[:, None], 4)
        is_in_slot = (model.stored[:, :, None] == slots).astype(model.mass.dtype)
        gains = model.map_weights(functools.partial(_gains, model, is_in_slot), state)
        entropy = entropy_terms(state.belief).sum(axis=1, keepdims=True)
        return xp.maximum(gains, 0) / xp.where(entropy > 0, entropy, np.inf)


def _gains(model: Cells, is_in_slot: AnyArray, likelihoods: AnyArray, state: Evidence) -> AnyArray:
    xp, mass = namespace(likelihoods), likelihoods * model.mass[:, None]
    total = mass.sum(axis=(0, 2))
    own = with_rank((mass * likelihoods).sum(axis=(0, 2)) / total, 4)

    def log_likelihood(judged: AnyArray, near: AnyArray) -> AnyArray:
        others, rest = xp.maximum(near - own, 0), near.sum(axis=0, keepdims=True) - near
        belief = state.belief.T[:, None, None]
        chance = (others + _SMOOTHING * belief) / (others + rest + _SMOOTHING)
        return (judged * xp.log(xp.maximum(chance, np.finfo(np.float32).tiny))).sum(axis=(0, 2))

    by_slot, near = (table @ mass.mT[:, None] for table in (is_in_slot, model.likelihood))
    pooled = by_slot.sum(axis=2, keepdims=True)
    return ((log_likelihood(by_slot, near) - log_likelihood(pooled, pooled)) / total[None]).T
