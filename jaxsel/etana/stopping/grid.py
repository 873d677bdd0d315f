"""The backward recursion on a grid over the simplex.

Beliefs are handled as lists of N arrays: N is small here, and XLA vectorises over the points.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.pytree import Record, static
from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import Array
from jaxsel._models.etana.belief import bayes_update
from jaxsel._models.etana.naive_bayes import NaiveBayes
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.rules import GridRule, grid_places, nearest_point, should_stop
from jaxsel.etana.stopping.solver import Solver


def grid_size(n_classes: int, resolution: int) -> int:
    """Return the number of beliefs that are multiples of ``1 / resolution``."""
    return math.comb(resolution + n_classes - 1, n_classes - 1)


@functools.lru_cache(maxsize=4)
def grid_counts(n_classes: int, resolution: int) -> np.ndarray:
    """Return the (N, points) non-negative integers that sum to the resolution, by index."""
    rest = np.arange(grid_size(n_classes, resolution), dtype=np.int32)
    partial_sums = np.zeros((n_classes + 1, len(rest)), np.int32)
    partial_sums[-1] = resolution
    for i, places in reversed(list(enumerate(grid_places(n_classes, resolution)))):
        partial_sums[i + 1] = np.searchsorted(places, rest, side="right") - 1
        rest -= places[partial_sums[i + 1]]
    return np.diff(partial_sums, axis=0)


class Transitions(Record):
    """Where each outcome of a stage takes each point, and how likely it is."""

    chance: jax.Array
    successor: jax.Array


def bellman_backup(
    value: jax.Array, risk: jax.Array, price: jax.Array, to: Transitions
) -> tuple[jax.Array, jax.Array]:
    """Return ``J_k = min(g, A_k)`` from ``J_{k+1}``, and the mask of points that stop.

    The continuation cost is ``A_k(pi) = c_{k+1} + sum_v P(v | pi) J_{k+1}(pi_v)``, with ``pi_v``
    the grid point nearest to the belief after v. A gap is one of the outcomes.

    References
    ----------
    Liyanage, Zois and Chelmis (2020), Theorem 2.
    """
    continuation = price + sum(to.chance * value.at[to.successor].get(mode="clip"))
    return jnp.minimum(risk, continuation), should_stop(continuation, risk)


class GridSolver(Solver):
    """Runs the backward recursion from ``J_K = g``, at every grid point."""

    counts: Array
    resolution: int = static()

    def operations(self, plan: Plan) -> int:
        return 8 * plan.model.likelihood.size * self.counts.shape[1]

    def blank(self, plan: Plan) -> GridRule:
        """Return zeros in the shapes of the rule."""
        value = jnp.zeros(self.counts.shape[1], plan.prior.dtype)
        table = jnp.zeros((len(plan.columns), len(value)), bool)
        return GridRule(table=table, value=value, resolution=self.resolution)

    def solve(self, plan: Plan[NaiveBayes], rows: Any = None) -> GridRule:
        points = jnp.asarray(self.counts, plan.prior.dtype) / self.resolution
        risk, prices = plan.risk(points.T), plan.prices
        n_stages, n_bins, _ = plan.model.likelihood.shape

        def transitions(likelihood: jax.Array) -> Transitions:
            joint = [
                bayes_update(pi[None, None], likelihood[..., i, None])
                for i, pi in enumerate(points)
            ]
            successor = nearest_point(joint, self.resolution)
            return Transitions(chance=sum(joint[1:], joint[0]), successor=successor)

        # The transitions do not depend on J, so they are found for a block of stages at once.
        size = min(max(block_sizes().tile_elements // (16 * n_bins * len(risk)), 1), n_stages)
        # A loop of traced length skips the padding, where every belief stops.
        n_blocks = -(-jnp.sum(plan.columns >= 0, dtype=jnp.int32) // size)

        def back_up_block(done: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple:
            (value, table), number = state, n_blocks - 1 - done
            stages = number * size + jnp.arange(size, dtype=jnp.int32)
            block_prices = jnp.where(stages < n_stages, prices[stages], jnp.inf)
            block = block_prices, transitions(plan.model.chances(stages))
            value, stops = lax.scan(
                lambda J, own: bellman_backup(J, risk, *own), value, block, reverse=True
            )
            return value, lax.dynamic_update_index_in_dim(table, stops, number, 0)

        table = jnp.ones((-(-n_stages // size), size, len(risk)), bool)
        value, table = lax.fori_loop(jnp.int32(0), n_blocks, back_up_block, (risk, table))
        table = table.reshape(-1, len(risk))[:n_stages]
        return GridRule(table=table, value=value, resolution=self.resolution)
