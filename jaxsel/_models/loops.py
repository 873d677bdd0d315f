"""What NumPy and JAX spell differently: loops, which JAX compiles, and scatters.

JAX's side is imported only once one of its arrays has arrived, so serving never loads it.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxsel._core.arrays import is_jax_array, loaded, namespace, with_rank
from jaxsel._core.pytree import Record
from jaxsel._core.types import AnyArray, PyTree, State

_CACHED_ELEMENTS = 2**16  # of a NumPy temporary, so that a few of them stay in the CPU's cache


def map_arrays(function: Callable[..., AnyArray], tree: State, *others: State) -> State:
    """Apply a function to each array of a record, or to a lone one, as ``jax.tree.map`` would."""
    if isinstance(tree, tuple | list | dict):  # only a user's record holds these, and it needs JAX
        return loaded("jax").tree.map(function, tree, *others)  # type: ignore[union-attr]
    if not isinstance(tree, Record):
        return tree if tree is None else function(tree, *others)  # type: ignore[return-value]
    fields = {}
    for field in dataclasses.fields(tree):  # type: ignore[arg-type]
        parts = [getattr(own, field.name) for own in (tree, *others)]
        is_static = field.metadata.get("static")
        fields[field.name] = parts[0] if is_static else map_arrays(function, *parts)
    return type(tree)(**fields)


def over_rows(function: Callable[..., AnyArray], *trees: PyTree, row_size: int) -> AnyArray:
    """Apply a function that treats rows apart to a tile of them at a time, and join its results.

    The first argument is an array. ``row_size`` is how many numbers a row's temporaries hold.
    """
    n_rows = len(trees[0])
    if is_jax_array(trees[0]):
        from jaxsel._core.batching import slice_tree, stack_over_tiles
        from jaxsel._core.tuning import block_sizes

        most = block_sizes().tile_elements // row_size
        return stack_over_tiles(lambda *at: function(*slice_tree(trees, *at)), n_rows, size=most)

    if n_rows <= (size := max(_CACHED_ELEMENTS // row_size, 16)):
        return function(*trees)

    def tile(start: int) -> AnyArray:
        return function(*(map_arrays(lambda a: a[start : start + size], own) for own in trees))

    return np.concatenate([tile(start) for start in range(0, n_rows, size)])


def fold_where(mask: AnyArray, body: Callable[[Any, State], State], state: State) -> State:
    """Run ``state = body(index, state)`` for each true entry of a mask.

    Under ``vmap`` it runs for those of any batch element, and must be harmless to the others.
    """
    if not is_jax_array(mask):
        for index in mask.nonzero()[0]:
            state = body(index, state)
        return state

    from jaxsel._core.branching import any_in_batch

    wanted = any_in_batch(mask)
    indices, count = namespace(mask).argsort(~wanted, stable=True), wanted.sum(dtype=np.int32)
    return _jax().lax.fori_loop(np.int32(0), count, lambda i, own: body(indices[i], own), state)


def only_if(wanted: AnyArray, body: Callable[[State], State], state: State) -> State:
    """Run a body that would otherwise be harmless only if it is wanted, to save its time."""
    if not is_jax_array(wanted):
        return body(state) if wanted else state

    from jaxsel._core.branching import when

    return when(wanted, body, state)


def map_where(
    mask: AnyArray, function: Callable[[AnyArray], AnyArray], items: AnyArray, *, item_size: int
) -> AnyArray:
    """Return ``function(items)``, which treats them apart, where a mask holds, and 0 elsewhere.

    JAX takes a batch at a time, and skips those in which no item is wanted.
    """
    if is_jax_array(mask):
        from jaxsel._core.batching import in_blocks
        from jaxsel._core.tuning import block_sizes

        size = min(max(block_sizes().batch_elements // item_size, 1), len(mask))
        batches, function = in_blocks(items, size), _jax().jit(function)
        part = _jax().eval_shape(function, batches[0])
        found = fold_where(
            in_blocks(mask, size).any(axis=1),
            lambda batch, found: found.at[batch].set(function(batches[batch])),
            namespace(mask).zeros((len(batches), *part.shape), part.dtype),
        ).reshape(-1, *part.shape[1:])[: len(mask)]
    else:
        found = function(items)
    return namespace(mask).where(with_rank(mask, found.ndim).T, found, 0)


def segment_sum(values: AnyArray, segments: AnyArray, count: int) -> AnyArray:
    """Sum the (n, m) rows that share a segment number into (count, m); -1 is in no segment."""
    if is_jax_array(values):
        return _jax().ops.segment_sum(values, segments, count)
    width = values.shape[1]
    cells = (segments.astype(np.intp)[:, None] + 1) * width + np.arange(width)
    totals = np.bincount(cells.ravel(), values.ravel(), (count + 1) * width)
    return totals[width:].reshape(count, width).astype(values.dtype, copy=False)


def select_rows(mask: AnyArray, if_true: State, if_false: State) -> State:
    """Choose, row by row, between two arrays or two records of them."""
    xp = namespace(mask)
    if xp is np and mask.all():
        return if_true
    return map_arrays(lambda a, b: xp.where(with_rank(mask, a.ndim).T, a, b), if_true, if_false)


def largest(values: AnyArray, count: int) -> AnyArray:
    """Return the places of the largest few values along the last axis; the first wins a tie."""
    if is_jax_array(values):
        return _jax().lax.top_k(values, min(count, values.shape[-1]))[1]
    return np.argsort(-values, kind="stable")[..., :count]


def mask_of(places: AnyArray) -> AnyArray:
    """Return the (m, k) mask of the places that each of m rows lists; -1 is padding."""
    xp, (n_rows, width) = namespace(places), places.shape
    mask, cells = xp.zeros((n_rows, width + 1), bool), (xp.arange(n_rows)[:, None], places)
    if xp is not np:
        return mask.at[cells].set(True)[:, :-1]
    mask[cells] = True
    return mask[:, :-1]


def _jax() -> Any:
    return loaded("jax")
