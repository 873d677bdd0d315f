"""Control flow that stays cheap under ``vmap``.

With a predicate that differs between lanes, ``cond`` computes both branches and ``while_loop``
copies its whole state on every turn. Asking instead whether *any* lane wants the work keeps real
branches and loops; the work must then be harmless in the lanes that did not want it.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.compiling import is_outermost
from jaxsel._core.tuning import block_sizes

State = TypeVar("State")
Result = TypeVar("Result")


@jax.custom_batching.custom_vmap
def in_any_lane(mask: jax.Array) -> jax.Array:
    """Return the mask itself; under ``vmap``, its union over the lanes."""
    return mask


@in_any_lane.def_vmap
def _union(n_lanes: int, batched: Any, mask: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_lane(mask.any(axis=0)), False


def repeat_while(
    wanted: Callable[[State], jax.Array], body: Callable[[State], State], state: State
) -> State:
    """Run a body, which must be harmless where it is not wanted, until no lane wants it."""
    return lax.while_loop(lambda state: in_any_lane(wanted(state)), body, state)


def when(wanted: jax.Array, body: Callable[[State], State], state: State) -> State:
    """Run such a body once if any lane wants it. Unlike ``cond``, this never copies the state."""
    once = lax.while_loop(
        lambda turn: turn[0], lambda turn: (False, body(turn[1])), (in_any_lane(wanted), state)
    )
    return once[1]


def in_lane_batches(function: Callable[..., Result], *args: Any, lane_size: int) -> Result:
    """Call a function with no derivative; under ``vmap``, on a few lanes at a time.

    This bounds the memory of a wide ``vmap``, given the elements that one lane works on.
    """
    if is_outermost():
        return function(*args)
    leaves, structure = jax.tree.flatten(lax.stop_gradient(args))

    def on_leaves(*leaves: jax.Array) -> Result:
        return function(*jax.tree.unflatten(structure, leaves))

    def by_batches(n_lanes: int, batched: list[bool], *leaves: jax.Array) -> tuple[Result, Any]:
        def lane(own: list[jax.Array | None]) -> Result:
            return on_leaves(*(a if b is None else b for a, b in zip(leaves, own, strict=True)))

        own = [leaf if flag else None for leaf, flag in zip(leaves, batched, strict=True)]
        results = map_in_batches(lane, own, item_size=lane_size)
        return results, jax.tree.map(lambda _: True, results)

    call = jax.custom_batching.custom_vmap(on_leaves)
    call.def_vmap(by_batches)
    return call(*leaves)


def map_in_batches(function: Callable[[Any], Result], items: Any, *, item_size: int) -> Result:
    """Map over a leading axis, as many items at a time as the device's working memory suits."""
    count = len(jax.tree.leaves(items)[0])
    n_batches = -(-count // max(block_sizes().lane_elements // max(item_size, 1), 1))
    if n_batches <= 1:
        return jax.vmap(function)(items)
    if n_batches == count:
        return lax.map(function, items)
    # Repeating the last item, where lax.map would add a shorter batch, compiles the function once.
    size = -(-count // n_batches)
    index = jnp.minimum(jnp.arange(n_batches * size, dtype=jnp.int32), count - 1)
    results = lax.map(
        lambda batch: jax.vmap(function)(jax.tree.map(lambda item: item[batch], items)),
        index.reshape(n_batches, size),
    )
    return jax.tree.map(lambda part: part.reshape(len(index), *part.shape[2:])[:count], results)
