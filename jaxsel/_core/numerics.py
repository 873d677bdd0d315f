"""Tolerances, and primitives whose gradients stay finite."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.compiling import full_precision
from jaxsel._core.packing import is_small
from jaxsel._core.types import Array, PyTree, Result, Returning, Scalar, State


def dependence_tolerance(array: Array) -> float:
    """Return the share of its squared norm below which a column counts as explained."""
    return 100 * epsilon(array)


def gain_tolerance(array: Array) -> float:
    """Return the share of the initial loss below which a gain counts as nothing."""
    return 10 * epsilon(array)


def rounding_floor(array: Array) -> float:
    """Return the share of the initial loss below which a real gain may pass for rounding."""
    return 1000 * epsilon(array)


def resolution(array: Array) -> float:
    """Return the share of y's spread below which a residual may be nothing but rounding."""
    return 16 * epsilon(array)


def coarsen(scores: jax.Array) -> jax.Array:
    """Drop the last digits, so that scores which differ by rounding alone tie."""
    info = jnp.finfo(scores.dtype)
    return lax.reduce_precision(scores, info.nexp, 3 * info.nmant // 4)


def safe_sqrt(x: jax.Array) -> jax.Array:
    """Return the square root of the positive part."""
    return jnp.where(x <= 0, 0, jnp.sqrt(jnp.where(x <= 0, 1, x)))


def masked_rsqrt(x: jax.Array, mask: jax.Array) -> jax.Array:
    """Return ``1 / sqrt(x)`` where the mask holds and 0 elsewhere."""
    return jnp.where(mask, lax.rsqrt(jnp.where(mask, x, 1)), 0)


def safe_divide(x: jax.Array | float, y: jax.Array) -> jax.Array:
    """Return ``x / y``, or 0 where y is 0."""
    return jnp.where(y == 0, 0, x / jnp.where(y == 0, 1, y))


def diagonal(matrix: jax.Array) -> jax.Array:
    """Return a square matrix's diagonal as a slice, which unlike ``jnp.diag`` needs no index."""
    return lax.slice(matrix.ravel(), (0,), (matrix.size,), (len(matrix) + 1,))


def weighted_mean(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Average a vector; entries without weight may hold anything."""
    return jnp.sum(jnp.where(weights > 0, values, 0) * weights) / weights.sum()


def tied_to_index(values: State, index: jax.Array) -> tuple[State, jax.Array]:
    """Return arrays and an index into them, so that only the part read is ever widened.

    XLA's CPU backend may slice bfloat16 by way of float32, and would then lift that conversion out
    of a loop, as a copy of the whole array. It cannot lift what seems to depend on the index.
    """
    at_risk = any(leaf.dtype == jnp.bfloat16 for leaf in jax.tree.leaves(values))
    return lax.optimization_barrier((values, index)) if at_risk else (values, index)


def take_padded(values: jax.Array, index: jax.Array, axis: int = 0, fill: float = 0) -> jax.Array:
    """Gather along an axis, giving ``fill`` where the index is the padding -1."""
    axis %= values.ndim
    if not values.shape[axis]:
        shape = (*values.shape[:axis], *index.shape, *values.shape[axis + 1 :])
        return jnp.full(shape, fill, values.dtype)
    present = (index >= 0).reshape((1,) * axis + index.shape + (1,) * (values.ndim - axis - 1))
    taken = jnp.take(*tied_to_index(values, index), axis=axis, mode="clip")
    return jnp.where(present, taken, jnp.asarray(fill, values.dtype))


def set_padded(values: jax.Array, index: jax.Array, new: Scalar) -> jax.Array:
    """Scatter along the first axis, skipping the padding -1 and indices past the end."""
    if not len(values):
        return values
    if jnp.size(index) == 1 and is_small(values.shape):  # unlike a scatter, this needs no launch
        is_place = lax.broadcasted_iota(jnp.int32, values.shape, 0) == jnp.reshape(index, ())
        new = jnp.broadcast_to(jnp.asarray(new, values.dtype), values.shape)
        return jnp.where(is_place, new, values)
    return jnp.asarray(values).at[index].set(new, mode="drop", wrap_negative_indices=False)


def first_few(mask: jax.Array, count: int) -> jax.Array:
    """Return the first true positions, padded with -1. It compiles faster than ``flatnonzero``."""
    found, positions = lax.top_k(mask.astype(jnp.float32), min(count, len(mask)))
    return jnp.pad(jnp.where(found > 0, positions, -1), (0, count - len(found)), constant_values=-1)


def hash_integers(index: jax.Array) -> jax.Array:
    """Hash 32-bit integers, with the multipliers of MurmurHash3's finaliser."""
    bits = index.astype(jnp.uint32) + jnp.uint32(1)
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


def hashed_uniform(index: jax.Array, dtype: jnp.dtype) -> jax.Array:
    """Return a fixed, patternless number in (0, 1) for each index, the same in every dtype."""
    return ((hash_integers(index) >> 10).astype(dtype) + 0.5) / 2**22


def with_derivative_of(function: Returning[Result], value: Result, *args: PyTree) -> Result:
    """Return ``value``, a known ``function(*args)``, differentiated as that function.

    A selection gets its coefficients as a by-product of loops that cannot be reversed. This
    attaches the derivative of a plain refit, which then runs only when a derivative is asked for.
    The function must take every traced value, indices too, through ``args``.
    """

    @jax.custom_jvp
    def known(value: Result, args: tuple[PyTree, ...]) -> Result:
        return value

    @known.defjvp
    @full_precision
    def differentiate(primals: PyTree, tangents: PyTree) -> tuple[Result, Result]:
        return known(*primals), jax.jvp(function, primals[1], tangents[1])[1]

    return known(lax.stop_gradient(value), args)
