"""A user's own function as an objective: parameters in a pytree, and arguments of any kind."""

import contextlib
import dataclasses
import math
import numbers
from collections.abc import Callable, Hashable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.checks import as_array, check_count
from jaxsel._core.jax_internals import hoist_closure, is_outermost
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import Array, PyTree
from jaxsel.losses.objective import Objective


@dataclasses.dataclass(frozen=True)
class Layout:
    """How the arrays of a pytree lie in one vector."""

    structure: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]

    @classmethod
    def of(cls, tree: PyTree) -> Self:
        leaves, structure = jax.tree.flatten(tree)
        return cls(structure, tuple(map(np.shape, leaves)))

    def tree(self, vector: jax.Array) -> PyTree:
        """Cut a vector into the arrays."""
        parts = jnp.split(vector, np.cumsum(list(map(math.prod, self.shapes)))[:-1])
        return self.structure.unflatten(map(jnp.reshape, parts, self.shapes))

    def vector(self, name: str, tree: PyTree) -> PyTree:
        """Join a tree in which an entry may stand for a whole subtree, or lack some axes."""
        if tree is None or (self.structure.num_nodes == 1 and len(self.shapes[0]) == 1):
            return tree  # for one vector, a mask may also be a list of indices
        entries = self._entries(name, tree)
        xp, parts = jnp if is_traced(entries) else np, []
        for path, number in jax.tree.leaves_with_path(self._numbered):
            place, entry, shape = jax.tree_util.keystr(path), entries[number], self.shapes[number]
            if entry is None:
                raise TypeError(f"{name}{place} is None, but every array needs an entry.")
            part = xp.asarray(entry)
            # Joined with the rest, integers would be read as indices into the whole vector.
            if name != "groups" and part.dtype != bool:
                raise TypeError(
                    f"{name}{place} must be True, False or a boolean mask, not {part.dtype}."
                )
            try:
                parts.append(xp.broadcast_to(part, shape).ravel())
            except ValueError:
                raise ValueError(
                    f"{name} must be laid out as the parameters are: {name}{place} has shape "
                    f"{part.shape}, which does not broadcast to {shape}."
                ) from None
        return xp.concatenate(parts)

    def _entries(self, name: str, tree: PyTree) -> list[PyTree]:
        """Return the entry that stands for each array."""
        with contextlib.suppress(ValueError):  # an entry for each array, which may then be a list
            return self.structure.flatten_up_to(tree)
        try:
            return self.structure.flatten_up_to(jax.tree.broadcast(tree, self._numbered))
        except ValueError:
            raise ValueError(
                f"{name} must be laid out as the parameters are, with an entry for every array or "
                f"subtree. They are {self.structure}, and it is {jax.tree.structure(tree)}."
            ) from None

    @property
    def _numbered(self) -> PyTree:
        return self.structure.unflatten(range(len(self.shapes)))


class Arguments(Record):
    """A tuple, split into the arrays and what must be known while tracing, such as a module."""

    arrays: list[jax.Array | None]
    others: tuple[Hashable, ...] = static()
    structure: jax.tree_util.PyTreeDef = static()

    @classmethod
    def of(cls, args: tuple) -> Self:
        # A plain number or range is data. In a module, though, an integer or a flag is a setting.
        args = jax.tree.map(
            lambda own: np.asarray(own) if isinstance(own, int | range) else own,
            args,
            is_leaf=lambda node: not isinstance(node, tuple | list | dict),
        )
        leaves, structure = jax.tree.flatten(args)
        is_data = [isinstance(own, float | complex) or hasattr(own, "__array__") for own in leaves]
        pairs = list(zip(leaves, is_data, strict=True))
        others = tuple(None if flag else leaf for leaf, flag in pairs)
        for leaf in others:
            if not isinstance(leaf, Hashable):
                raise TypeError(
                    f"args holds a {type(leaf).__name__}, which is neither an array nor hashable; "
                    "close over it instead."
                )
        arrays = [jnp.asarray(leaf) if flag else None for leaf, flag in pairs]
        return cls(arrays=arrays, others=others, structure=structure)

    def whole(self) -> tuple:
        pairs = zip(self.arrays, self.others, strict=True)
        return self.structure.unflatten(b if a is None else a for a, b in pairs)


class Function(Objective):
    """``fun(params, *args)``, of the parameters as one vector."""

    zeros: jax.Array
    fun: Callable[..., jax.Array] = static()
    layout: Layout = static()
    args: Arguments

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.zeros), 1

    @property
    def dtype(self) -> jnp.dtype:
        return self.zeros.dtype

    def value(self, weights: jax.Array, free: jax.Array) -> jax.Array:
        value = jnp.asarray(self.fun(self.layout.tree(weights[:, 0]), *self.args.whole()))
        if value.shape != ():
            raise ValueError(f"fun must return a scalar, not an array of shape {value.shape}.")
        return value.astype(weights.dtype)


def check_function(
    fun: Callable[..., jax.Array], start: PyTree, args: tuple
) -> tuple[Function, Layout, Array | None]:
    """Return the objective, the layout of its parameters, and their start unless that is zero."""
    if not isinstance(args, tuple):
        raise TypeError(f"args must be a tuple, not {type(args).__name__}; write args=(value,).")
    arguments = Arguments.of(args)
    if isinstance(start, numbers.Number | str) or not jax.tree.leaves(start):
        sources, start = arguments.arrays, np.zeros(check_count("n_params", start, minimum=1))
    else:
        sources = jax.tree.leaves(start)
        for path, leaf in jax.tree.leaves_with_path(start):
            if not isinstance(leaf, float) and not _is_float(leaf):
                raise TypeError(
                    f"the parameters{jax.tree_util.keystr(path)} must be an array of floats, not "
                    f"{getattr(leaf, 'dtype', type(leaf).__name__)}; pass the rest through args."
                )
    dtype = jnp.promote_types(jnp.result_type(*filter(_is_float, sources), float), jnp.float32)
    layout, xp = Layout.of(start), jnp if is_traced(start) else np
    vector = xp.concatenate([as_array(leaf, dtype).ravel() for leaf in jax.tree.leaves(start)])
    zeros = jax.device_put(np.zeros(len(vector), dtype))
    objective = Function(zeros=zeros, fun=fun, layout=layout, args=arguments)
    return _closed(objective), layout, vector if is_traced(vector) or vector.any() else None


def _is_float(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and jnp.issubdtype(leaf.dtype, jnp.floating)


def _closed(objective: Function) -> Function:
    """Make arguments of the traced values that fun closes over, so that derivatives see them."""
    if is_outermost():
        return objective

    def value(vector: jax.Array) -> jax.Array:
        return objective.value(vector[:, None], vector[:0])

    hoisted = hoist_closure(value, objective.zeros, objective.args.arrays)
    if hoisted is None:
        return objective  # whose program a later call can use again
    (fun, held), zeros = hoisted, objective.zeros
    return Function(zeros=zeros, fun=fun, layout=Layout.of(zeros), args=Arguments.of(held))
