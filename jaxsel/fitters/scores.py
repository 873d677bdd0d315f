"""The scores of the two papers, for any fitter that can give a gradient or an objective.

References
----------
.. [1] Hu, Grubb, Bagnell and Hebert (2016), "Efficient Feature Group Sequencing for Anytime
   Linear Prediction".
.. [2] Liu, Fujimaki and Ye (2014), "Forward-Backward Greedy Algorithms for General Convex Smooth
   Functions over A Cardinality Constraint".
"""

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import repeat_while
from jaxsel._core.numerics import set_padded, take_padded
from jaxsel._core.products import column_squares
from jaxsel._core.tuning import block_sizes, by_device
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.scores import Blocks, projection_scores
from jaxsel.losses.objective import Restriction
from jaxsel.selection.candidates import Candidates
from jaxsel.solvers.descent import Solution
from jaxsel.solvers.newton import newton
from jaxsel.solvers.signs import allowed_gradient, within_signs

WHITENING_RULES = ("omp", "shortlist", "stepwise")


def squared_gradients(groups: Groups, gradient: jax.Array) -> jax.Array:
    """Return ``sum(r_g^2)`` for each group's part of the (t, p) gradient.

    That is the square of FoBa-gdt's score [2]_, and the baseline [1]_ without whitening, which
    overrates a group of similar columns.
    """
    return groups.sum(column_squares(gradient))


def gradient_gains(rule: str, groups: Groups, whiteners: Blocks, gradient: jax.Array) -> jax.Array:
    """Return the squares of a rule's scores, from the (t, p) gradient alone.

    CS-G-OMP's [1]_ is ``r_g' pinv(X_g'X_g / n) r_g``, and its baseline "single" is ``max(r_g^2)``.
    """
    if rule in WHITENING_RULES:
        return projection_scores(groups, whiteners, gradient)
    if rule == "single":
        return groups.max(column_squares(gradient))
    return squared_gradients(groups, gradient)


def in_allowed_direction(
    groups: Groups, blocks: Blocks, usable: jax.Array, signs: jax.Array, gradient: jax.Array
) -> jax.Array:
    """Return the part of a (t, p) gradient that each group could follow alone, given (p,) signs."""
    allowed = allowed_gradient(gradient.T, signs)
    for bucket, block in zip(groups.buckets, blocks, strict=True):
        if block is not None:
            r, own, keep = (take_padded(part, bucket) for part in (gradient.T, signs, usable))
            part = allowed_gradient(r, own, jnp.where(keep[:, None] & keep[..., None], block, 0))
            columns = jnp.where((own != 0).any(axis=1, keepdims=True), bucket, -1)
            allowed = set_padded(allowed, columns.ravel(), part.reshape(columns.size, -1))
    return allowed.T


def explained_by(candidates: Candidates, whiteners: Blocks, gradient: jax.Array) -> jax.Array:
    """Return the squared projection of the residual on each group, for the charge of a category.

    Indicators are nearly orthogonal. A basis is not: its plain sum of squares would overrate a
    trend, and miss a wave.
    """
    if candidates.have_curves:
        return projection_scores(candidates.groups, whiteners, gradient)
    return squared_gradients(candidates.groups, gradient)


def objective_gains(
    Q: Restriction, beta: jax.Array, groups: Groups, usable: jax.Array
) -> jax.Array:
    """Return FoBa-obj's ``Q(beta) - min_a Q(beta + a e_j)`` [2]_ for each group j."""
    if groups.are_columns and (known := Q.column_gains(beta)) is not None:
        return known
    t = Q.objective.shape[1]

    def gain(columns: jax.Array) -> jax.Array:
        value, zero = Q.along(beta, columns), jnp.zeros(len(columns) * t, beta.dtype)
        moving = jnp.repeat(columns >= 0, t)
        signs, magnitude = Q.objective.signs_of(columns), Q.objective.limits.magnitude

        def solve(start: jax.Array, moving: jax.Array) -> Solution:
            return newton(value, jax.hessian(value), start, moving, magnitude)

        signs = None if signs is None else jnp.repeat(signs, t)
        best = within_signs(solve, jax.grad(value), zero, moving, signs)
        return jnp.maximum(value(zero) - best.value, 0)

    columns = jnp.where(usable, jnp.arange(len(usable), dtype=jnp.int32), -1)
    size, buckets = t * Q.objective.tuning.line_size, groups.split(columns + 1)
    return groups.merge([map_in_batches(gain, b - 1, item_size=size * b.shape[1]) for b in buckets])


def rises_without_refit(
    Q: Restriction,
    beta: jax.Array,
    value: jax.Array,
    zeroed: jax.Array,
    singly: bool,
    ceiling: jax.Array,
) -> jax.Array:
    """Return FoBa's ``Q(beta - beta_i e_i) - Q(beta)`` [2]_ for each row i of an (s, k) mask.

    A score that is above the ceiling, or not the least, may be given as infinity: groups are tried
    in order of a lower bound until none can win. ``singly`` promises at most one column a row.
    """
    if singly and (known := Q.removal_costs(beta)) is not None:
        return jnp.where(zeroed, known[None], 0).sum(axis=1)
    if not block_sizes().branches and len(zeroed):  # all at once, in place of a loop
        exact = Q.values_without(beta, zeroed) - value
        return jnp.where(zeroed.any(axis=1), jnp.where(jnp.isnan(exact), jnp.inf, exact), 0)
    batch = min(len(zeroed), Q.objective.tuning.removal_batches * by_device(cpu=2, accelerator=16))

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
