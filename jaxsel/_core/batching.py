"""Loops over tiles of an axis, so that no large temporary is ever whole in memory."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.compiling import of_leaves
from jaxsel._core.forks import require_own_runtime
from jaxsel._core.jax_internals import is_outermost, with_vmap_rule
from jaxsel._core.meshes import SpreadRows, on_own_rows
from jaxsel._core.numerics import tied_to_index
from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import Arguments, PyTree, Result, Returning, State


class _Tiles:
    """An axis cut into the fewest tiles of at most ``most`` entries.

    All have one size, so that a loop's body is compiled once. The last one slides back to fit,
    and so may overlap the one before it.
    """

    def __init__(self, length: int, most: int) -> None:
        self.length, self.count = length, max(-(-length // max(most, 1)), 1)
        self.size = -(-length // self.count)

    def start(self, tile: jax.Array) -> jax.Array:
        return jnp.minimum(tile * self.size, self.length - self.size)

    def is_new(self, tile: jax.Array) -> jax.Array:
        """Return the mask of a tile's entries that no earlier tile holds."""
        return self.start(tile) + jnp.arange(self.size, dtype=jnp.int32) >= tile * self.size

    def cut(self, tree: State, tile: jax.Array, axis: int) -> State:
        return slice_tree(tree, self.start(tile), self.size, axis)

    def paste_columns(self, tree: State, parts: State, tile: jax.Array) -> State:
        start = self.start(tile)
        return jax.tree.map(
            lambda a, part: lax.dynamic_update_slice_in_dim(a, part, start, a.ndim - 1), tree, parts
        )

    def fold(self, step: Callable[[State, jax.Array], State], state: State) -> State:
        tiles = jnp.arange(self.count, dtype=jnp.int32)
        return lax.scan(lambda state, tile: (step(state, tile), None), state, tiles)[0]


def slice_tree(tree: State, start: jax.Array, size: int, axis: int = 0) -> State:
    """Cut the same stretch from one axis of every array."""
    tree, start = tied_to_index(tree, start)
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, start, size, axis % a.ndim), tree)


def sum_over_tiles(
    term: Returning[Result], weights: jax.Array, *arrays: PyTree, size: int
) -> Result:
    """Sum ``term(weights, *arrays)``, which is linear in the weights, over tiles of rows."""
    tiles = _Tiles(len(weights), size)
    if tiles.count == 1:
        return term(weights, *arrays)

    def tile_term(tile: jax.Array) -> Result:
        own_weights, *parts = tiles.cut([weights, *arrays], tile, 0)
        return term(jnp.where(tiles.is_new(tile), own_weights, 0), *parts)

    # A slice past the end would not raise.
    prefixes = {leaf.shape[: weights.ndim] for leaf in jax.tree.leaves(arrays)}
    assert prefixes <= {weights.shape}, "the weights' shape is not the arrays' shape prefix"
    zero = jax.tree.map(jnp.zeros_like, jax.eval_shape(tile_term, jnp.int32(0)))
    return tiles.fold(lambda total, tile: jax.tree.map(jnp.add, total, tile_term(tile)), zero)


def map_over_tiles(function: Returning[Result], *arrays: jax.Array, size: int) -> Result:
    """Apply a function that treats columns apart, a tile of columns (the last axis) at a time."""
    tiles = _Tiles(arrays[0].shape[-1], size)
    if tiles.count == 1:
        return function(*arrays)

    def part(tile: jax.Array) -> Result:
        return function(*tiles.cut(arrays, tile, -1))

    shapes = jax.eval_shape(part, jnp.int32(0))
    empty = jax.tree.map(lambda a: jnp.zeros((*a.shape[:-1], tiles.length), a.dtype), shapes)
    return tiles.fold(lambda whole, tile: tiles.paste_columns(whole, part(tile), tile), empty)


def update_over_tiles(function: Callable[[State], State], tree: State, *, size: int) -> State:
    """Replace arrays by a function of them that treats columns apart, with no second copy."""
    tiles = _Tiles(jax.tree.leaves(tree)[0].shape[-1], size)
    if tiles.count == 1:
        return function(tree)

    def update(tree: State, tile: jax.Array) -> State:
        old, is_new = tiles.cut(tree, tile, -1), tiles.is_new(tile)
        new = jax.tree.map(
            lambda a, b: jnp.where(jnp.broadcast_to(is_new, a.shape), a, b), function(old), old
        )
        # Without the barrier XLA reads the old values while it writes, and so copies them first.
        return tiles.paste_columns(tree, lax.optimization_barrier(new), tile)

    return tiles.fold(update, tree)


def stack_over_tiles(function: Returning[Result], length: int, *, size: int) -> Result:
    """Join the results of ``function(start, size)`` along their leading axis."""
    tiles = _Tiles(length, size)
    if tiles.count == 1:
        return function(jnp.int32(0), tiles.size)

    def join(parts: jax.Array) -> jax.Array:
        overlap = tiles.count * tiles.size - length
        flat = parts.reshape(length + overlap, *parts.shape[2:])
        return jnp.concatenate([flat[: -tiles.size], parts[-1, overlap:]]) if overlap else flat

    starts = tiles.start(jnp.arange(tiles.count, dtype=jnp.int32))
    return jax.tree.map(join, lax.map(lambda start: function(start, tiles.size), starts))


def batch_size(item_size: int) -> int:
    """Return how many items should advance in lockstep, given the numbers that one works on."""
    return max(block_sizes().batch_elements // max(item_size, 1), 1)


def map_in_batches(function: Returning[Result], items: PyTree, *, item_size: int) -> Result:
    """Map over a leading axis, as many items at a time as the device's working memory suits."""
    count = len(jax.tree.leaves(items)[0])
    most = batch_size(item_size)
    if most == 1:
        return lax.map(function, items)
    if count <= most:
        return jax.vmap(function)(items)
    return stack_over_tiles(
        lambda start, size: jax.vmap(function)(slice_tree(items, start, size)), count, size=most
    )


class SharedData:
    """Marks a pytree that can lay out once what all the elements of a ``vmap`` will read."""

    def for_batch(self, batched: Self) -> tuple[Self, Self]:
        """Return that version and its flags, given flags for the leaves that have a batch axis."""
        raise NotImplementedError


def _laid_out(tree: State, batched: State) -> tuple[State, State]:
    def is_shared(node: object) -> bool:
        return isinstance(node, SharedData)

    nodes, structure = jax.tree.flatten(tree, is_shared)
    pairs = [
        node.for_batch(flags) if isinstance(node, SharedData) else (node, flags)
        for node, flags in zip(nodes, jax.tree.leaves(batched, is_shared), strict=True)
    ]
    new, flags = zip(*pairs, strict=True)
    return jax.tree.unflatten(structure, new), jax.tree.unflatten(structure, flags)


def in_bounded_batches(function: Returning[Result], *args: PyTree, item_size: int) -> Result:
    """Call a function with no derivative; under ``vmap``, on a few batch elements at a time.

    This bounds the memory of a wide ``vmap``, given how many numbers one call works on.
    """
    if is_outermost():
        return function(*args)
    on_leaves, leaves = of_leaves(function, lax.stop_gradient(args), {}, lambda _: True)
    is_spread, structure = SpreadRows.occur_in(args), jax.tree.structure(args)

    def by_batches(batched: list[bool], *leaves: jax.Array) -> Result:
        def on_device(*leaves: jax.Array) -> Result:
            given, flags = _laid_out(
                *(jax.tree.unflatten(structure, own) for own in (leaves, batched))
            )
            on_given, arrays = of_leaves(function, given, {}, lambda _: True)
            element, own = over_elements(on_given, arrays, jax.tree.leaves(flags))
            return map_in_batches(element, own, item_size=item_size)

        return on_device(*leaves) if is_spread else on_own_rows(on_device, leaves, batched)

    return with_vmap_rule(on_leaves, by_batches, batched_result=True)(*leaves)


def over_batch(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let a function of one fit take those that ``vmap`` returned; they share all other arguments.

    The fit is the first argument, and its ``status`` has the shape of the batch.
    """
    first = next(iter(inspect.signature(function).parameters))

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        require_own_runtime()
        fit = args[0] if args else kwargs.get(first)
        if not jnp.ndim(getattr(fit, "status", 0)):
            return function(*args, **kwargs)
        others = {name: own for name, own in kwargs.items() if name != first}
        one: Returning[Result] = call
        return jax.vmap(lambda own: one(own, *args[1:], **others))(fit)

    return call


def over_elements(
    function: Returning[Result], arrays: Sequence[jax.Array], batched: Sequence[bool]
) -> tuple[Returning[Result], PyTree]:
    """Return a function of one batch element, and the pytree of all elements to map it over."""

    def element(own: list[jax.Array | None]) -> Result:
        return function(*(a if b is None else b for a, b in zip(arrays, own, strict=True)))

    return element, [array if flag else None for array, flag in zip(arrays, batched, strict=True)]


def in_blocks(values: jax.Array, size: int, fill: int = 0) -> jax.Array:
    """Split the leading axis into blocks that do not overlap, filling up the last."""
    padding = [(0, -len(values) % size)] + [(0, 0)] * (values.ndim - 1)
    padded = jnp.pad(values, padding, constant_values=fill)
    return padded.reshape(len(padded) // size, size, *values.shape[1:])
