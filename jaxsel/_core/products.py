"""Matrix products that keep their digits in float32 over many rows, and their speed on a CPU.

A product adds its terms one after another. If they are alike, as the squares of a binary column
are, each sum rounds the same way, and m terms lose up to m / 4 epsilons. So the rows are cut into
short chains, which one batched product sums side by side; a reduction, which is a tree, adds those.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.batching import sum_over_tiles
from jaxsel._core.jax_internals import with_batch_size
from jaxsel._core.numerics import with_derivative_of
from jaxsel._core.tuning import block_sizes


def in_chains(A: jax.Array, B: jax.Array, length: int) -> jax.Array:
    """Return ``A @ B`` for (..., k, n) and (..., n, p), summed ``length`` terms at a time."""
    if A.shape[-1] <= length:
        return A @ B
    whole, padding = [(0, 0)] * (A.ndim - 2), (0, -A.shape[-1] % length)
    A, B = jnp.pad(A, [*whole, (0, 0), padding]), jnp.pad(B, [*whole, padding, (0, 0)])
    count = A.shape[-1] // length
    A = A.reshape(*A.shape[:-1], count, length)
    B = B.reshape(*B.shape[:-2], count, length, B.shape[-1])
    return jnp.einsum("...icm,...cmk->...cik", A, B).sum(axis=-3)


def transposed(A: jax.Array) -> jax.Array:
    """Return A' as a copy. Folded into a product as its left side, it doubles a CPU's time."""
    return A.T if 1 in A.shape else lax.optimization_barrier(A.T)


def column_squares(rows: jax.Array) -> jax.Array:
    """Return each column's sum of squares. A CPU's reduction down many rows is far slower."""
    return jnp.square(rows[0]) if len(rows) == 1 else jnp.einsum("kp,kp->p", rows, rows)


def is_long(n_rows: int) -> bool:
    """Tell whether a sum over that many rows must be cut into chains."""
    return n_rows > block_sizes().longest_chain


def long_product(A: jax.Array, B: jax.Array) -> jax.Array:
    """Return ``A @ B`` in the device's chains, with bounded memory for the chains' sums."""
    if not is_long(A.shape[-1]):
        return A @ B
    if A.ndim == 1:
        return long_product(A[None], B)[0]
    product = with_batch_size(_bounded_product)(*lax.stop_gradient((A, B)))
    return with_derivative_of(jnp.matmul, product, A, B)


def _bounded_product(batch_size: int, A: jax.Array, B: jax.Array) -> jax.Array:
    n, longest = A.shape[-1], block_sizes().longest_chain
    room = block_sizes().batch_elements // 4
    n_chains = max(room // max(batch_size * (A.size // n) * B.shape[-1], 1), 1)
    # Chains that divide the rows need no padding, and so no copy of B.
    length = next((m for m in range(longest, longest // 2, -1) if n % m == 0), None)
    if length and n <= n_chains * length:
        return in_chains(A, B, length)

    def term(is_new: jax.Array, A: jax.Array, B: jax.Array) -> jax.Array:
        A, B = jnp.moveaxis(A, 0, -1), jnp.moveaxis(B, 0, -2)
        return in_chains(jnp.where(jnp.broadcast_to(is_new > 0, A.shape), A, 0), B, longest)

    rows = jnp.ones(n, A.dtype), jnp.moveaxis(A, -1, 0), jnp.moveaxis(B, -2, 0)
    return sum_over_tiles(
        term, *rows, size=min(n_chains * longest, max(room * n // max(B.size, 1), 1))
    )
