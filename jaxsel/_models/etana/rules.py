"""When to stop reading an order that all instances share. `jaxsel.etana.stopping` solves these."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from jaxsel._core.arrays import epsilon, namespace
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import AnyArray
from jaxsel._models.etana.plan import Plan
from jaxsel._models.loops import over_rows


class StoppingRule(Record):
    """Decides, after each feature, whether to answer or to read another."""

    follows_order: ClassVar[bool] = True  # all rows read the same stages, as far as each one goes

    def stops(self, plan: Plan, stage: AnyArray, belief: AnyArray) -> AnyArray:
        """Tell which of (m, N) beliefs stop, having read all that comes before one stage.

        The rules of the grid, the points and the thresholds also take s stages, with (s, m, N).
        """
        raise NotImplementedError

    def stops_everywhere(self, plan: Plan) -> AnyArray:
        """Return a mask of stages at which every belief is known to stop."""
        return np.zeros(len(plan.opens), bool)

    def choose(self, plan: Plan, stage: AnyArray, state: Any, bought_at: AnyArray) -> AnyArray:
        """Return the stage that each row reads next, or -1, given the belief model's state.

        ``bought_at`` (m, steps) is negative for the features that a row has not bought. It is kept
        only for a rule that does not follow the order.
        """
        belief = plan.model.probabilities(state)
        stops = self.stops(plan, plan.clipped(stage), belief)
        return namespace(belief).where(plan.offers(stage) & ~stops, stage, -1)


def should_stop(continuation: AnyArray, risk: AnyArray) -> AnyArray:
    """Tell whether ``g(pi) <= A_k(pi)`` to within rounding: the optimal rule, where a tie stops."""
    return continuation >= risk * (1 - 16 * epsilon(risk))


class GridRule(StoppingRule):
    """One bit for each stage and grid point. A belief does as its nearest point does."""

    table: AnyArray
    value: AnyArray  # the expected cost from the first stage, at each point
    resolution: int = static()

    def stops(self, plan: Plan, stage: AnyArray, belief: AnyArray) -> AnyArray:
        return self.table[stage, nearest_point(list(belief.T), self.resolution)].T

    def stops_everywhere(self, plan: Plan) -> AnyArray:
        return self.table.all(axis=1)


@functools.lru_cache(maxsize=16)
def grid_places(n_classes: int, resolution: int) -> np.ndarray:
    """Return what the i-th partial sum of a point's counts adds to its index."""
    sums = range(resolution + 1)
    table = [[math.comb(total + i, i + 1) for total in sums] for i in range(n_classes - 1)]
    return np.array(table, np.int32)


def nearest_point(mass: Sequence[AnyArray], resolution: int) -> AnyArray:
    """Return the index of the grid point nearest to a belief, given in proportion.

    Coordinates are rounded down, and the units left over go to the largest remainders.
    """
    xp = namespace(mass[0])
    total: AnyArray = sum(mass[1:], mass[0])
    scaled = [part * (resolution / xp.where(total > 0, total, 1)) for part in mass]
    floors = [xp.floor(part) for part in scaled]
    # Beliefs are ratios of counts, so remainders often tie. They are compared to half their digits,
    # or NumPy and XLA, which round differently, would break a tie differently.
    steps = 2 ** round(-math.log2(epsilon(total)) / 2)
    remainders = [xp.round((own - low) * steps) for own, low in zip(scaled, floors, strict=True)]
    rank = [xp.zeros_like(total) for _ in mass]
    for i, j in itertools.combinations(range(len(mass)), 2):
        later_wins = (remainders[j] > remainders[i]).astype(total.dtype)
        rank[i], rank[j] = rank[i] + later_wins, rank[j] + (1 - later_wins)

    spare = resolution - sum(floors[1:], floors[0])
    counts = [floor + (place < spare) for floor, place in zip(floors, rank, strict=True)]
    first, *sums = (part.astype(np.int32) for part in itertools.accumulate(counts[:-1]))
    places = grid_places(len(mass), resolution)[1:]
    return sum((xp.asarray(row)[total] for row, total in zip(places, sums, strict=True)), first)


class PointRule(StoppingRule):
    """For each stage, alpha vectors whose least product with a belief is its continuation cost."""

    alpha_vectors: AnyArray  # (K, N, points)

    def stops(self, plan: Plan, stage: AnyArray, belief: AnyArray) -> AnyArray:
        alphas = self.alpha_vectors[stage]

        def continuation(by_row: AnyArray) -> AnyArray:
            return (by_row.swapaxes(0, -2) @ alphas).min(axis=-1).T

        least = over_rows(continuation, belief.swapaxes(0, -2), row_size=alphas[..., 0, :].size)
        return should_stop(least.T, plan.risk(belief))

    def stops_everywhere(self, plan: Plan) -> AnyArray:
        return self.alpha_vectors.min(axis=(1, 2)) >= plan.misclassification.max()


def threshold_rule(theta: AnyArray, belief: AnyArray) -> AnyArray:
    """Tell which of (m, N) beliefs stop: those with ``theta[j] . pi < 0`` for some class j.

    References
    ----------
    Liyanage, Zois and Chelmis (2020), F-ETANA.
    """
    return (theta @ belief.mT < 0).any(axis=-2)


class ThresholdRule(StoppingRule):
    """A `threshold_rule` for each stage."""

    theta: AnyArray  # (N, K, N)

    def stops(self, plan: Plan, stage: AnyArray, belief: AnyArray) -> AnyArray:
        return threshold_rule(self.theta.swapaxes(0, 1)[stage], belief)

    def stops_everywhere(self, plan: Plan) -> AnyArray:
        return (self.theta < 0).all(axis=2).any(axis=0)


class RiskRule(StoppingRule):
    """Stops an instance whose risk is at most the threshold for the features that it has read."""

    thresholds: AnyArray  # (steps,)

    def stops_after(self, plan: Plan, count: AnyArray, belief: AnyArray) -> AnyArray:
        """Tell which of (m, N) beliefs stop, after one number of features or a number each."""
        return plan.risk(belief) <= self.thresholds.take(count, mode="clip")

    def stops(self, plan: Plan, stage: AnyArray, belief: AnyArray) -> AnyArray:
        return self.stops_after(plan, plan.step[stage], belief)

    def stops_everywhere(self, plan: Plan) -> AnyArray:
        return (plan.step >= 0) & (self.thresholds[plan.step] == np.inf)
