"""The few places where it matters that the rows of X may lie on several devices.

To bin the columns, devices trade blocks of them. After that, each holds only the candidates'
columns of a bounded sample of the rows.
"""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jaxsel._data.matrix import Matrix
from jaxsel._data.sharded import Sharded

Tree = TypeVar("Tree")


def map_rows(function: Callable[..., Tree], matrix: Matrix, *shared: object) -> Tree:
    """Return ``function(matrix, *shared)``, which treats rows apart; devices exchange nothing."""
    if not isinstance(matrix, Sharded):
        return function(matrix, *shared)
    return matrix.on_shards(function, (), shared, out=PartitionSpec(matrix.axes))


def everywhere(matrix: Matrix, *by_row: jax.Array) -> tuple[jax.Array, ...]:
    """Give every device the whole of some vectors with an entry a row."""
    if not isinstance(matrix, Sharded):
        return by_row

    def gather(_: Matrix, *parts: jax.Array) -> tuple[jax.Array, ...]:
        return lax.all_gather(parts, matrix.axes, tiled=True)

    return matrix.on_shards(gather, by_row, (), out=PartitionSpec())


def submatrix(matrix: Matrix, rows: jax.Array | None, columns: jax.Array) -> jax.Array:
    """Give every device a few columns of some rows, or of all."""
    if not isinstance(matrix, Sharded):
        return matrix.take(columns) if rows is None else matrix.take(columns)[rows]

    def contribute(local: Matrix, rows: jax.Array, columns: jax.Array) -> jax.Array:
        own = rows - lax.axis_index(matrix.axes) * local.shape[0]
        is_own = (own >= 0) & (own < local.shape[0])
        return lax.psum(jnp.where(is_own[:, None], local.take(columns)[own], 0), matrix.axes)

    rows = jnp.arange(matrix.shape[0], dtype=jnp.int32) if rows is None else rows
    return matrix.on_shards(contribute, (), (rows, columns), out=PartitionSpec())
