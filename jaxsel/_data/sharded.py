"""X with its rows spread over devices: each works on its own, and only sums are exchanged."""

from __future__ import annotations

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxsel._core.arrays import is_sparse, is_traced
from jaxsel._core.batching import stack_over_tiles
from jaxsel._core.branching import any_in_batch
from jaxsel._core.checks import check_plain, check_weights
from jaxsel._core.compiling import compiled
from jaxsel._core.jax_internals import max_over_processes
from jaxsel._core.meshes import SpreadRows
from jaxsel._core.pytree import static
from jaxsel._core.shapes import require_shape
from jaxsel._core.types import ArrayLike, PyTree, Result, Returning
from jaxsel._data.dense import Dense, OneArray, columns_at_a_time
from jaxsel._data.scaling import Scaling, ranged_root


class Sharded(SpreadRows, OneArray):
    """A `Matrix` that is a `Dense` on every device."""

    axes: tuple[str, ...] = static()  # of the mesh, along which the rows are split

    @compiled()
    def typical_row(self, weights: jax.Array) -> jax.Array:
        def of_fullest_shard(local: Dense, w: jax.Array) -> jax.Array:
            counts = lax.all_gather(any_in_batch(w > 0).sum(), self.axes)
            is_fullest = jnp.argmax(counts) == lax.axis_index(self.axes)
            return jnp.where(is_fullest, local.typical_row(w), 0)

        return self._sum(of_fullest_shard, (weights,))

    def take(self, columns: jax.Array) -> jax.Array:
        return self.on_shards(Dense.take, (), (columns,), out=PartitionSpec(self.axes))

    def restrict(self, columns: jax.Array) -> Sharded:
        return self.replace(values=self.take(columns))

    @compiled()
    def correlate(self, weights: jax.Array, vectors: jax.Array, scaling: Scaling) -> jax.Array:
        return self._sum(Dense.correlate, (weights, vectors), scaling)

    @compiled()
    def moments(
        self, weights: jax.Array, vectors: jax.Array, shift: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        products, mean, *squares = self._sum(Dense.power_sums, (weights, vectors), shift)
        return products, mean, ranged_root(*squares)

    @compiled()
    def gram(self, weights: jax.Array, scaling: Scaling) -> jax.Array:
        return self._sum(Dense.gram, (weights,), scaling)

    @compiled()
    def blocks(self, weights: jax.Array, scaling: Scaling, index: jax.Array) -> jax.Array:
        return self._sum(Dense.blocks, (weights,), scaling, index)

    def map_columns(
        self, function: Returning[Result], mass: jax.Array, *per_column: PyTree, entry_size: int = 1
    ) -> Result:
        (n, p), axes = self.shape, self.axes

        def over_columns(local: Dense, mass: jax.Array, per_column: PyTree) -> Result:
            n_shards, mass = lax.axis_size(axes), lax.all_gather(mass, axes, tiled=True)

            def exchange_and_map(start: jax.Array, size: int) -> Result:
                # Each device trades its rows of these columns for all the rows of its share.
                share = -(-size // n_shards)
                columns = start + np.minimum(np.arange(n_shards * share, dtype=np.int32), size - 1)
                values = lax.all_to_all(local.take(columns), axes, 1, 0, tiled=True)
                own = columns.reshape(n_shards, share)[lax.axis_index(axes)]
                entries = jax.tree.map(lambda leaf: jnp.asarray(leaf)[own], per_column)
                results = jax.vmap(lambda x, own: function(x, mass, *own))(values.T, entries)
                return jax.tree.map(lambda r: lax.all_gather(r, axes, tiled=True)[:size], results)

            size = n_shards * columns_at_a_time(n, mass, entry_size)
            return stack_over_tiles(exchange_and_map, p, size=size)

        return self._mapped(over_columns, mass, per_column)

    def map_parts_of_columns(
        self, function: Returning[Result], mass: jax.Array, *per_column: PyTree
    ) -> Result:
        """Do as `map_columns`, but move no rows: the function itself must combine the devices'."""

        def own_rows(local: Dense, mass: jax.Array, per_column: PyTree) -> Result:
            return local.map_columns(function, mass, *per_column)

        return self._mapped(own_rows, mass, per_column)

    @compiled("function")
    def _mapped(self, function: Returning[Result], mass: jax.Array, per_column: PyTree) -> Result:
        return self.on_shards(function, (mass,), (per_column,), out=PartitionSpec())

    def _sum(self, term: Returning[Result], by_row: PyTree, *shared: PyTree) -> Result:
        """Add up ``term(local rows, *by_row, *shared)`` over the devices."""
        return self.on_shards(
            lambda *args: lax.psum(term(*args), self.axes), by_row, shared, out=PartitionSpec()
        )

    def on_shards(
        self, function: Returning[Result], by_row: PyTree, shared: PyTree, *, out: PartitionSpec
    ) -> Result:
        """Run ``function(local rows, *by_row, *shared)`` on each device."""
        rows = PartitionSpec(self.axes)
        return jax.shard_map(
            lambda values, by_row, shared: function(Dense(values=values), *by_row, *shared),
            mesh=_sharding_of(self.values).mesh,
            in_specs=(rows, rows, PartitionSpec()),
            out_specs=out,
            check_vma=False,  # Dense knows nothing of devices, so its loops start from plain zeros
        )(self.values, by_row, shared)


def _sharding_of(values: jax.Array) -> Any:
    return jax.typeof(values).sharding if is_traced(values) else values.sharding


def row_axes(values: jax.Array) -> tuple[str, ...]:
    """Return the mesh axes along which an array's rows are split; none on a single device."""
    sharding = _sharding_of(values)
    if not isinstance(sharding, NamedSharding):
        return ()
    sizes, named = sharding.mesh.shape, sharding.spec[0] if sharding.spec else None
    axes = [named] if isinstance(named, str) else list(named or ())
    if is_traced(values):
        # A tracer hides its layout along Auto axes. Splitting rows that were whole costs nothing,
        # whereas looping over rows that were split would gather them.
        for axis in sharding.mesh.auto_axes:
            if len(values) % math.prod(sizes[a] for a in (*axes, axis)) == 0:
                axes.append(axis)
    return tuple(axes) if math.prod(sizes[axis] for axis in axes) > 1 else ()


def shard_rows(
    X: ArrayLike, y: ArrayLike, *, mesh: Mesh, weights: ArrayLike | None = None
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Spread rows over all devices of a mesh, filling up with rows of no weight.

    With several processes, each passes its own rows, however many it has.

    Parameters
    ----------
    X : array of shape (n, p)
    y : array of shape (n,) or (n, t)
    mesh : jax.sharding.Mesh
        Its axes may be Auto or Explicit.
    weights : array of shape (n,), optional

    Returns
    -------
    X, y, weights : Arrays
        Pass all three to a kernel: without the weights, the filling would count as data.

    Notes
    -----
    Predictions for the returned X include the added rows. On an Explicit mesh, a kernel's results
    are replicated on all devices.

    For most fits the devices exchange only sums. In ETANA they trade a few columns at a time, to
    bin them whole, and each holds the labels and a bounded sample of the candidate columns. Under
    the Cox loss they exchange the linear predictor at every step of a refit.

    Under ``jit``, an Auto mesh does not tell whether the rows or the batch of a ``vmap`` are
    sharded. The batch is taken to be, if the devices divide it and the shared arguments take under
    a sixteenth of a device's memory. To run a batch on sharded rows instead, pass X through
    `as_matrix` outside the ``jit``, or use an Explicit mesh.

    Examples
    --------
    >>> import jax
    >>> mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    >>> X, y, weights = shard_rows(np.ones((7, 2)), np.ones(7), mesh=mesh)
    >>> int(weights.sum())
    7
    """
    if np.ndim(X) != 2 or is_sparse(X):
        raise ValueError(
            f"X must be a dense matrix, not {type(X).__name__} of shape {np.shape(X)}."
        )
    for name, value in {"X": X, "y": y, "weights": weights}.items():
        check_plain(name, value)
    X, y = np.asarray(X), np.asarray(y)
    require_shape("y", y, (len(X), ...), f"a value or a row for each of the {len(X)} rows of X")
    weights = check_weights(weights, len(X), np.float32 if X.dtype == np.float32 else np.float64)
    n_local = len(mesh.local_devices)
    per_device = -(-len(X) // n_local)
    if n_local < mesh.size:
        per_device = max_over_processes(per_device)
    sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))

    def spread(rows: np.ndarray, is_weight: bool = False) -> jax.Array:
        parts = []
        for number, device in enumerate(mesh.local_devices):
            part = rows[number * per_device : (number + 1) * per_device]
            if len(part) < per_device:
                # A copy of a real row is a valid target, and lies within every column's range.
                filling = np.zeros((per_device - len(part), *rows.shape[1:]), rows.dtype)
                filling[:] = 0 if is_weight or not len(rows) else rows[-1]
                part = np.concatenate([part, filling])
            # The device may adopt a buffer, or read it later, so it never gets the user's own.
            parts.append(jax.device_put(np.array(part), device).block_until_ready())
        shape = (per_device * mesh.size, *rows.shape[1:])
        return jax.make_array_from_single_device_arrays(shape, sharding, parts)

    return spread(X), spread(y), spread(np.asarray(weights), is_weight=True)
