"""Control flow that stays cheap under ``vmap``.

With a predicate that differs between batch elements, ``cond`` computes both branches and
``while_loop`` copies its whole state on every turn. Asking instead whether *any* element wants the
work keeps real branches and loops; the work must then change nothing for the others.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.jax_internals import with_vmap_rule
from jaxsel._core.packing import packing
from jaxsel._core.types import Array, State

# Returns a mask as it is; under vmap, its union over the batch.
any_in_batch: Callable[[jax.Array], jax.Array] = with_vmap_rule(
    lambda mask: mask, lambda _, masks: any_in_batch(masks.any(axis=0)), batched_result=False
)


def repeat_while(
    wanted: Callable[[State], jax.Array], body: Callable[[State], State], state: State
) -> State:
    """Run a body, which must be harmless where it is not wanted, until no element wants it."""
    return loop_while(lambda state: any_in_batch(wanted(state)), body, state)


def loop_while(
    wanted: Callable[[State], jax.Array], body: Callable[[State], State], state: State
) -> State:
    """Run ``lax.while_loop`` on a packed state."""
    pack, unpack = packing(state)
    return unpack(
        lax.while_loop(
            lambda own: wanted(unpack(own)), lambda own: pack(body(unpack(own))), pack(state)
        )
    )


def repeat(body: Callable[[State], State], state: State, times: int) -> State:
    """Run a body a known number of times, which a GPU does without asking the host."""
    if times == 1:
        return body(state)
    pack, unpack = packing(state)
    return unpack(
        lax.scan(lambda own, _: (pack(body(unpack(own))), None), pack(state), length=times)[0]
    )


def when(wanted: jax.Array, body: Callable[[State], State], state: State) -> State:
    """Run such a body once if any element wants it. Unlike ``cond``, it never copies the state."""
    start: tuple[jax.Array | bool, State] = any_in_batch(wanted), state
    return lax.while_loop(lambda turn: turn[0], lambda turn: (False, body(turn[1])), start)[1]


def select(condition: jax.Array, if_true: State, if_false: State) -> State:
    """Choose between two pytrees without a branch."""
    return jax.tree.map(lambda a, b: a if a is b else jnp.where(condition, a, b), if_true, if_false)


def first_status(*cases: tuple[Array | bool, Array | int], otherwise: jax.Array | int) -> jax.Array:
    """Return the status of the first case whose condition holds."""
    status = jnp.asarray(otherwise, jnp.int32)
    for condition, code in reversed(cases):
        status = jnp.where(condition, jnp.asarray(code, jnp.int32), status)
    return status
