"""Kernels on a batch that is spread over devices: each device solves its own problems.

Left to the compiler, devices would agree at every step on whether to go on, and pass each other
the elements of every tile. So a batch is split by ``shard_map``, within which nothing is shared.

A gradient in an argument that the batch shares is summed over the devices. A ``jit`` or a ``grad``
between ``vmap`` and the kernel hides the batch from all but the selection loop, and devices then
exchange data. Without any ``jit``, each call compiles again.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from jaxsel._core.arrays import is_traced
from jaxsel._core.compiling import PROGRAMS, of_leaves
from jaxsel._core.devices import following_arguments
from jaxsel._core.jax_internals import (
    is_outermost,
    relabel_varying,
    varying_axes,
    vmap_size,
    with_vmap_rule,
)
from jaxsel._core.tuning import available_bytes
from jaxsel._core.types import Arguments, PyTree, Result, Returning

_SHARE_TO_COPY = 1 / 16  # of a device's memory, for the arguments that a whole batch shares


class SpreadRows:
    """Marks a pytree whose rows are spread over the devices, which then all work on every fit."""

    @classmethod
    def occur_in(cls, tree: PyTree) -> bool:
        """Tell whether a pytree holds one."""
        nodes = jax.tree.leaves(tree, lambda node: isinstance(node, cls))
        return any(isinstance(node, cls) for node in nodes)


def kernel(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let a public function run inside ``shard_map``, and under a ``vmap`` of a sharded batch."""

    @following_arguments
    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if is_outermost() or SpreadRows.occur_in((args, kwargs)):
            return function(*args, **kwargs)
        on_arrays, arrays = of_leaves(function, args, kwargs, _is_data)

        def by_device(batched: list[bool], *arrays: jax.Array) -> Result:
            together = jax.vmap(on_arrays, [0 if flag else None for flag in batched])
            return on_own_rows(together, arrays, batched)

        if axes := frozenset().union(*map(varying_axes, arrays)):
            return _as_on_one_device(on_arrays, arrays, axes)
        if any(vmap_size(array) > 1 and _mesh_of(array) for array in arrays):
            return with_vmap_rule(on_arrays, by_device, batched_result=True)(*arrays)
        return function(*args, **kwargs)

    return call


def on_own_rows(
    function: Returning[Result], arrays: Sequence[jax.Array], batched: Sequence[bool]
) -> Result:
    """Call a function of a batch; if that is spread over devices, on each one's part of it.

    The batch is the leading axis of the ``batched`` arrays, and of all that the function returns.
    """
    own = [array for array, flag in zip(arrays, batched, strict=True) if flag]
    shared = [array for array, flag in zip(arrays, batched, strict=True) if not flag]
    mesh = next(filter(None, map(_mesh_of, own)), None)
    axes = () if mesh is None else _batch_axes(mesh, own, shared)
    if mesh is None or not axes:
        return function(*arrays)
    specs = tuple(PartitionSpec(axes) if flag else PartitionSpec() for flag in batched)
    options: PyTree = {"in_specs": specs, "out_specs": PartitionSpec(axes), "check_vma": False}

    def mapped(*arrays: jax.Array) -> Result:
        if mesh.explicit_axes:  # an Explicit mesh moves no data unless it is told to
            arrays = jax.sharding.reshard(arrays, tuple(NamedSharding(mesh, s) for s in specs))
        return jax.shard_map(function, mesh=mesh, **options)(*arrays)

    def make() -> Returning[Result]:
        return jax.jit(mapped)

    # Under a transformation the function is a new closure, and not worth keeping.
    return (PROGRAMS.get((function, mesh, specs), make) if is_outermost() else make())(*arrays)


def _is_data(leaf: object) -> bool:
    """Tell whether a leaf may be traced. Known integers, such as labels of groups, may not."""
    return isinstance(leaf, jax.Array) and (
        is_traced(leaf) or jnp.issubdtype(leaf.dtype, jnp.floating)
    )


def _mesh_of(array: jax.Array) -> AbstractMesh | None:
    mesh = jax.typeof(array).sharding.mesh
    return mesh if mesh.size > 1 and not mesh.manual_axes else None


def _batch_axes(
    mesh: AbstractMesh, own: Sequence[jax.Array], shared: Sequence[jax.Array]
) -> tuple[str, ...]:
    """Return the axes of the mesh along which a batch is spread."""
    known = [jax.typeof(a).sharding if is_traced(a) else a.sharding for a in (*own, *shared)]
    specs = [(*k.spec, None) if isinstance(k, NamedSharding) else (None,) for k in known]
    others = [spec[1:] for spec in specs[: len(own)]] + specs[len(own) :]
    if any(map(any, others)):  # the rows of X are spread, and must stay so
        return ()
    if axes := next(filter(None, (spec[0] for spec in specs)), None):
        return (axes,) if isinstance(axes, str) else tuple(axes)
    # Under jit, an Auto mesh does not say which axis is spread. Take it to be the batch, if that
    # divides evenly and each device can afford a copy of the shared arguments.
    is_hidden = bool(mesh.auto_axes) and is_traced(own)
    divides = len(own[0]) % math.prod(mesh.shape[axis] for axis in mesh.auto_axes) == 0
    size = sum(array.size * array.dtype.itemsize for array in shared)
    is_light = size <= _SHARE_TO_COPY * available_bytes()
    return tuple(mesh.auto_axes) if is_hidden and divides and is_light else ()


def _as_on_one_device(
    function: Returning[Result], arrays: Sequence[jax.Array], axes: frozenset[str]
) -> Result:
    """Call a function within the user's ``shard_map``, as if nothing varied between devices.

    JAX tracks what varies, and would refuse every loop whose state starts as a constant. A kernel
    exchanges nothing, so it is enough to say that all of its results vary.
    """

    def local(array: jax.Array) -> jax.Array:
        # The cast makes the gradient of a shared argument a sum over the devices.
        array = lax.pcast(array, tuple(sorted(axes - varying_axes(array))), to="varying")
        return relabel_varying(array, frozenset())

    result = function(*(local(array) if is_traced(array) else array for array in arrays))
    return jax.tree.map(lambda leaf: relabel_varying(leaf, axes), result)
