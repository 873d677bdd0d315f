"""A CRF's sequences, in batches that are each padded to their own longest."""

from typing import TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.numerics import safe_divide
from jaxsel._core.pytree import Record
from jaxsel._core.types import Array
from jaxsel.losses.chain import Pair, expectations, log_partition_of
from jaxsel.losses.idle import N_POWERS, ShortChain


def are_batches(X: object) -> TypeGuard[tuple[Array, ...]]:
    """Tell whether X is a tuple of (n, T, m) arrays, and not one such array."""
    return isinstance(X, tuple) and len(X) > 0 and np.ndim(X[0]) == 3


class Batch(Record):
    """n sequences of at most T steps. U is (m, L) emission weights, and V (L, L) transitions."""

    inputs: jax.Array  # (T, n, m)
    inside: jax.Array  # (T, n), False in the padding
    short: ShortChain | None  # stands in for these two, where most steps are idle
    shares: jax.Array  # each sequence's weight over the total weight of the steps of all batches

    def log_partitions(self, Us: jax.Array, V: jax.Array) -> jax.Array:
        """Return the weighted log-partition for each of several U, in one pass over time."""
        stacked = Us.transpose(2, 0, 1).reshape(-1, Us.shape[1])

        def emit(x: jax.Array) -> jax.Array:
            return (stacked @ x.T).reshape(len(V), -1)

        chain, table, kinds, lacking = self.short or self, V, None, jnp.zeros((), V.dtype)
        if self.short is not None:  # each set of weights has its own part of the table
            tables, lacking = jax.vmap(self.short.transitions, (0, None), (2, 0))(Us, V)
            table = tables.reshape(*V.shape, -1)
            firsts = N_POWERS * jnp.arange(len(Us), dtype=jnp.int32)
            kinds = lax.collapse(firsts[None, :, None] + self.short.skipped[:, None], 1)
        inside = jnp.tile(chain.inside, (1, len(Us)))
        log_z = log_partition_of(emit, chain.inputs, table, inside, kinds)
        return log_z.reshape(len(Us), -1) @ self.shares + lacking

    def moments(self, U: jax.Array, V: jax.Array) -> tuple[jax.Array, Pair, jax.Array]:
        """Return the log-partition, its gradients in U and V, and its rough curvature in U.

        The gradients are expected counts, and the curvature is the variance of a count.
        """
        short, chain = self.short, self.short or self
        emissions, X = (chain.inputs @ U).swapaxes(1, 2), chain.inputs.reshape(-1, len(U))
        counts, squares = jnp.zeros_like(U), jnp.square(X)
        if short is None:
            log_z, (labels, pairs) = expectations(emissions, V, self.inside, self.shares)
        else:
            table, pull_back, lacking = jax.vjp(short.transitions, U, V, has_aux=True)
            log_z, (labels, by_length) = expectations(
                emissions, table, short.inside, self.shares, short.skipped
            )
            (counts, pairs), log_z = pull_back(by_length), log_z + lacking
            # For the curvature, an idle step is taken to vary like the next one that is kept.
            squares += jnp.outer(short.skipped.astype(X.dtype), jnp.square(short.idle))
        labels = labels.swapaxes(1, 2)
        variance = labels * (1 - labels * safe_divide(1, self.shares)[None, :, None])
        counts += X.T @ labels.reshape(len(X), -1)
        return log_z, (counts, pairs), squares.T @ variance.reshape(len(X), -1)
