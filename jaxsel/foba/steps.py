"""The decisions of FoBa, for an objective Q with minimiser beta on the selected set F.

The paper is Liu, Fujimaki and Ye, "Forward-Backward Greedy Algorithms for General Convex Smooth
Functions over A Cardinality Constraint", ICML 2014.
"""

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import repeat_while
from jaxsel._core.numerics import safe_divide, set_padded
from jaxsel._core.tuning import block_sizes
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.scores import first_best
from jaxsel.losses.objective import Restriction
from jaxsel.solvers.newton import newton


def gradient_scores(gradient: jax.Array, groups: Groups, usable: jax.Array) -> jax.Array:
    """Return ``|dQ / d beta_j|``, or its norm over a group, from the (t, p) gradient.

    References
    ----------
    Liu, Fujimaki and Ye (2014), the forward step of FoBa-gdt.
    """
    assert gradient.shape[1:] == (len(usable),)
    peak = jnp.abs(gradient).max()  # keeps the squares in range
    squares = jnp.where(usable, jnp.square(safe_divide(gradient, peak)).sum(axis=0), 0)
    return peak * jnp.sqrt(groups.sum(squares))


def objective_scores(
    Q: Restriction, beta: jax.Array, groups: Groups, usable: jax.Array
) -> jax.Array:
    """Return ``Q(beta) - min_a Q(beta + a e_j)`` for each group j: all else is held fixed.

    References
    ----------
    Liu, Fujimaki and Ye (2014), the forward step of FoBa-obj.
    """
    if groups.are_columns and (known := Q.column_gains(beta)) is not None:
        return known
    t = Q.objective.shape[1]

    def gain(columns: jax.Array) -> jax.Array:
        value, zero = Q.along(beta, columns), jnp.zeros(len(columns) * t, beta.dtype)
        moving = jnp.repeat(columns >= 0, t)
        best = newton(value, jax.hessian(value), zero, moving, Q.objective.limits.magnitude)
        return jnp.maximum(value(zero) - best.value, 0)

    columns = jnp.where(usable, jnp.arange(len(usable), dtype=jnp.int32), -1)
    size, buckets = t * Q.objective.tuning.line_size, groups.split(columns + 1)
    return groups.merge([map_in_batches(gain, b - 1, item_size=size * b.shape[1]) for b in buckets])


def backward_scores(
    Q: Restriction,
    beta: jax.Array,
    value: jax.Array,
    zeroed: jax.Array,
    singly: bool,
    ceiling: jax.Array,
) -> jax.Array:
    """Return ``Q(beta - beta_i e_i) - Q(beta)``, with no refit, for each row i of an (s, k) mask.

    A score that is above the ceiling, or not the least, may be given as infinity: groups are tried
    in order of a lower bound until none can win. ``singly`` promises at most one column a row.

    References
    ----------
    Liu, Fujimaki and Ye (2014), the backward step.
    """
    if singly and (known := Q.removal_costs(beta)) is not None:
        return jnp.where(zeroed, known[None], 0).sum(axis=1)
    if not block_sizes().branches and len(zeroed):  # all at once, in place of a loop
        exact = Q.values_without(beta, zeroed) - value
        return jnp.where(zeroed.any(axis=1), jnp.where(jnp.isnan(exact), jnp.inf, exact), 0)
    batch = min(len(zeroed), Q.objective.tuning.removal_batches * block_sizes().removals_at_once)

    def may_win(state: tuple[jax.Array, jax.Array]) -> jax.Array:
        scores, bounds = state
        return bounds.min() < jnp.minimum(scores.min(), ceiling)

    def try_lowest(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        scores, bounds = state
        lowest, rows = jax.lax.top_k(-bounds, batch)
        rows = jnp.where(lowest > -jnp.inf, rows, -1)
        exact = Q.values_without(beta, zeroed[rows]) - value
        exact = jnp.where(jnp.isnan(exact), jnp.inf, exact)
        return set_padded(scores, rows, exact), set_padded(bounds, rows, jnp.inf)

    scores = jnp.full(len(zeroed), jnp.inf, beta.dtype)
    if batch == 0:
        return scores
    bounds = jnp.where(zeroed, Q.removal_bounds(beta)[None], 0).sum(axis=1) if singly else 0
    # The margin covers ties, and what is left of the gradient.
    bounds = 0.99 * bounds - epsilon(beta) ** 0.5 * jnp.abs(value)
    occupied = zeroed.any(axis=1)
    state = scores, jnp.where(occupied, jnp.nan_to_num(bounds), scores)
    return jnp.where(occupied, repeat_while(may_win, try_lowest, state)[0], 0)


def backward_test(scores: jax.Array, threshold: jax.Array, tie: jax.Array) -> jax.Array:
    """Return the group of least backward score if that is below ``nu delta_k``; else -1.

    The gain ``delta_k`` is that of the last forward step to reach size k. The paper's nu is 1/2.

    References
    ----------
    Liu, Fujimaki and Ye (2014), the test that ends the backward loop.
    """
    return first_best(-scores, tie, scores < threshold)


def stopping_test(score: jax.Array, tol: jax.Array, rule: str) -> jax.Array:
    """Tell whether the best gradient is below epsilon, or the best gain below delta.

    Under the objective rule the loop hands over the gain's square root as the score.

    References
    ----------
    Liu, Fujimaki and Ye (2014), the stopping conditions of FoBa-gdt and FoBa-obj.
    """
    return score < (jnp.sqrt(tol) if rule == "objective" else tol)
