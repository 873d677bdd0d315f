"""Scoring all candidate groups at once, and choosing among near ties."""

from __future__ import annotations

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.compiling import full_precision
from jaxsel._core.numerics import safe_divide
from jaxsel._core.products import column_squares
from jaxsel._data.views import GramView, RowsView
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.whitening import whiten

Blocks = tuple[jax.Array | None, ...]  # one for each bucket of groups; None for single columns
_TIE_EPSILONS = 8
_PIVOT_EPSILONS, _HARMLESS_DOUBT = 1000, 1e-3  # a pivot's error, beside a nearly full model


def group_blocks(view: GramView | RowsView, groups: Groups) -> Blocks:
    """Return each group's block of the Gram matrix.

    Parameters
    ----------
    view : GramView or RowsView
    groups : Groups

    Returns
    -------
    tuple of Arrays of shape (groups, width, width)
        One for each bucket; None for that of single columns, whose blocks are the diagonal.
    """
    return tuple(view.blocks(bucket) if bucket.shape[1] > 1 else None for bucket in groups.buckets)


def group_whiteners(groups: Groups, blocks: Sequence[jax.Array | None], keep: jax.Array) -> Blocks:
    """Return matrices that make each group's columns orthonormal, singular groups included.

    Parameters
    ----------
    groups : Groups
    blocks : the result of `group_blocks`
    keep : boolean array of shape (p,)
        The columns that take part.

    Returns
    -------
    tuple of Arrays of shape (groups, width, width)
        One for each bucket; None for single columns.
    """

    def whitener(block: jax.Array, keep: jax.Array) -> jax.Array:
        identity = jnp.broadcast_to(jnp.eye(block.shape[-1], dtype=block.dtype), block.shape)
        return whiten(block, identity, keep=keep)[0]

    return tuple(
        None if block is None else whitener(block, kept)
        for block, kept in zip(blocks, groups.split(keep), strict=True)
    )


@full_precision
def projection_scores(
    groups: Groups, whiteners: Sequence[jax.Array | None], correlation: jax.Array
) -> jax.Array:
    """Return ``r' pinv(G_gg) r`` for every group: the residual's squared projection on it.

    Parameters
    ----------
    groups : Groups
    whiteners : the result of `group_whiteners`
    correlation : array of shape (t, p)
        The columns' products r with the residual. Differentiable.

    Returns
    -------
    Array of shape (g,)
    """
    parts = groups.split(correlation.T), groups.split(column_squares(correlation))
    return groups.merge(
        [
            squares[:, 0] if whitener is None else jnp.square(whitener @ r).sum(axis=(1, 2))
            for whitener, r, squares in zip(whiteners, *parts, strict=True)
        ]
    )


def rounding_error(root_score: jax.Array, amplification: jax.Array | float = 1.0) -> jax.Array:
    """Estimate the error in ``c * amplification``, for c a product of unit vectors.

    The amplification is ``1 / sqrt(d)``, where d, a remaining squared norm, is rounded too.
    """
    return _TIE_EPSILONS * epsilon(root_score) * amplification * (1 + root_score * amplification)


def assured_score(gain: jax.Array, amplification: jax.Array, left: jax.Array) -> jax.Array:
    """Return the roots of gains, lowered where a remaining squared norm has few digits.

    Where little of the columns' span is left, many gain the same. Rounding would then favour one
    that the model all but explains, whose weights would be far off. The harm goes with the
    gain's share of what is ``left`` of y.
    """
    doubt = _PIVOT_EPSILONS * epsilon(gain) * jnp.square(amplification)
    doubt *= safe_divide(gain, jnp.maximum(left, gain))
    return jnp.sqrt(gain) / (1 + jnp.maximum(doubt - _HARMLESS_DOUBT, 0))


def difference_error(root_gain: jax.Array, magnitude: jax.Array | float) -> jax.Array:
    """Estimate the error in the root of a difference between values of some magnitude."""
    return jnp.minimum(safe_divide(2 * epsilon(root_gain) * magnitude, root_gain), root_gain / 2)


def first_best(score: jax.Array, error: jax.Array | float, eligible: jax.Array) -> jax.Array:
    """Return the lowest index whose score could be the largest, given the rounding error.

    Parameters
    ----------
    score : array of shape (g,)
    error : float or array of shape (g,)
    eligible : boolean array of shape (g,)

    Returns
    -------
    Array of shape ()
        -1 if nothing is eligible. A NaN score is never chosen.
    """
    eligible = eligible & ~jnp.isnan(score)
    assured = jnp.max(jnp.where(eligible, score - error, -jnp.inf))
    index = jnp.arange(len(score), dtype=jnp.int32)
    first = jnp.min(jnp.where(eligible & (score + error >= assured), index, len(score)))
    return jnp.where(first < len(score), first, -1)
