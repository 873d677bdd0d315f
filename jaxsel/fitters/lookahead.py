"""What adding or removing a group would do after a refit, told without running the refit.

Among correlated columns the others take over most of a column's work. So its gradient says little
of what it would gain, and zeroing its weight says little of what its loss would cost.
"""

import jax
import jax.numpy as jnp

from jaxsel._core.batching import map_in_batches
from jaxsel._core.numerics import (
    dependence_tolerance,
    safe_divide,
    set_padded,
    take_padded,
)
from jaxsel.fitters.refit import Fit
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.surgeon import compensations, rises_after_refit
from jaxsel.linalg.whitening import whiten
from jaxsel.losses.design import standardised
from jaxsel.losses.linear import LinearRestriction
from jaxsel.solvers.signs import allowed_gradient, with_signs

_SHORTLISTED_COLUMNS = 64


def beyond_the_model(
    restriction: LinearRestriction,
    fit: Fit,
    groups: Groups,
    gradient: jax.Array,
    squares: jax.Array,
    earlier: jax.Array,
) -> jax.Array:
    """Correct the groups' (g,) ``squares`` of the gradient for what the model already explains.

    That gives ``r' inv(T) r``, for r a group's part of the (t, p) gradient and T its Gram matrix
    after projecting out the model: forward regression's gain, were all rows equally curved. Only a
    shortlist is corrected, and other groups only for their ridge. It holds the best by those and by
    their ``earlier`` scores, as a rival of the last winner has just lost nearly all its gradient.
    """
    objective, dtype = restriction.objective, gradient.dtype
    room = min(_SHORTLISTED_COLUMNS, gradient.shape[1])
    every = jnp.arange(gradient.shape[1], dtype=jnp.int32)
    ridges = safe_divide(objective.ridges(every), restriction.mean_curvature(fit.theta))
    squares *= groups.max(1 / (1 + ridges))
    earlier = jnp.square(safe_divide(earlier, earlier.max()))
    priority = jnp.maximum(safe_divide(squares, squares.max()), earlier)
    listed = groups.best_within(jnp.where(squares > 0, priority, 0), room)
    columns = groups.columns_in(listed, room)
    r = take_padded(gradient, columns, axis=1).T
    columns = jnp.where((r != 0).any(axis=1), columns, -1)

    Z, weighted, explained = beside_the_model(restriction, fit, columns)
    ridges = ridges[columns]
    group = take_padded(groups.of_column, columns, fill=-1)
    signs = objective.signs_of(columns)
    if groups.widest == 1:
        r = r if signs is None else allowed_gradient(r, signs)
        left = jnp.square(Z) @ restriction.w - jnp.square(explained).sum(axis=0)
        is_new = left > dependence_tolerance(left)
        gains = safe_divide(jnp.square(r).sum(axis=1), jnp.where(is_new, left + ridges, 0))
    else:
        left = jnp.where(group[:, None] == group[None], weighted @ Z.T - explained.T @ explained, 0)
        is_new = whiten(left, r[:, :0])[1] > 0
        left += jnp.diag(ridges)
        if signs is not None:
            is_signed = ((group[:, None] == group[None]) & (signs != 0)[None]).any(axis=1)
            among_new = jnp.where(is_new[:, None] & is_new[None], left, 0)
            r = jnp.where(is_signed[:, None], allowed_gradient(r, signs, among_new), r)
        gains = jnp.square(whiten(left, r, keep=is_new)[0]).sum(axis=1)
    by_group = (listed[:, None] == group[None]).astype(dtype) @ gains
    return set_padded(squares, listed, jnp.nan_to_num(by_group))


def beside_the_model(
    restriction: LinearRestriction, fit: Fit, columns: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return s standardised columns, plain and weighted, and their (k, s) parts in the model."""
    Z, design = standardised(restriction.objective.rows, columns), restriction.kept
    weighted = Z * restriction.w[None]
    return Z, weighted, design.gram_root(fit.columns >= 0) @ (design.values @ weighted.T)[1:]


def rises_without(
    restriction: LinearRestriction, fit: Fit, members: jax.Array, singly: bool, most: int
) -> jax.Array:
    """Bound from above how far the objective rises, after a refit, without each of some groups.

    ``members`` is the (s, k) mask of their columns. The other weights take a Newton step to make
    up for the loss, and the objective is taken there. Only the ``most`` groups of least expected
    rise are tried, and the others get infinity.
    """
    weights, t = fit.theta.reshape(len(restriction.design), -1), restriction.n_predictors
    in_use = restriction.in_use(fit.theta, fit.columns)
    members = jnp.pad(members & in_use[None], ((0, 0), (1, 0)))  # the intercept always stays
    root = restriction.hessian_root(fit.theta, in_use)
    inverse = root.T @ root
    expected = rises_after_refit(inverse, weights, members, singly)
    expected = jnp.where(members.any(axis=1), expected, jnp.inf)
    tried = jnp.argsort(expected)[:most]
    pulls = compensations(inverse, weights, members, singly)

    def value_without(own: jax.Array) -> jax.Array:
        moved = weights - inverse @ jnp.where(own[:, None], pulls, 0)
        theta, signs = jnp.where(own[:, None], 0, moved).ravel(), restriction.signs
        return restriction.value(theta if signs is None else with_signs(theta, signs))

    size = restriction.objective.tuning.line_size // 16 + len(weights) * t
    rises = map_in_batches(value_without, members[tried], item_size=size) - fit.value
    rises = jnp.where(jnp.isnan(rises), jnp.inf, rises)
    rises = jnp.full_like(expected, jnp.inf).at[tried].set(rises)
    return jnp.where(members.any(axis=1), rises, 0)
