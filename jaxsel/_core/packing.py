"""Carrying the small parts of a loop's state in one buffer.

A GPU launches one operation to write each array of the state, however small, and often another to
copy it. Joined end to end, dozens of counters, flags and short vectors are written by one.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.tuning import by_device
from jaxsel._core.types import PyTree, State

_PLAIN = [np.dtype(name) for name in ("bool", "int32", "int64", "float32", "float64")]


def is_small(shape: tuple[int, ...]) -> bool:
    """Tell whether an array is cheaper to write anew with the others than to update in place.

    A step changes all of a vector, but only one row of a matrix, so that must be far smaller.
    """
    size, limit = math.prod(shape), by_device(cpu=0, accelerator=2**16)
    return 0 < size <= (limit if size == max(shape, default=1) else limit // 16)


def packing(state: State) -> tuple[Callable[[State], PyTree], Callable[[PyTree], State]]:
    """Return functions that pack and unpack states like this one. No derivative flows through."""
    leaves, structure = jax.tree.flatten(state)
    kinds = [jax.typeof(leaf) for leaf in leaves]
    small = [i for i, kind in enumerate(kinds) if is_small(kind.shape) and kind.dtype in _PLAIN]
    if not small:
        return lambda state: state, lambda state: state

    def pack(state: State) -> PyTree:
        parts = dict(enumerate(jax.tree.leaves(state)))
        words = [_to_words(jnp.asarray(parts.pop(i), kinds[i].dtype)) for i in small]
        return jnp.concatenate(words), parts

    def unpack(packed: PyTree) -> State:
        (words, parts), start = packed, 0
        for i in small:
            end = start + kinds[i].size * _words_each(kinds[i].dtype)
            parts = parts | {i: _from_words(words[start:end], kinds[i].shape, kinds[i].dtype)}
            start = end
        return jax.tree.unflatten(structure, [parts[i] for i in range(len(kinds))])

    return pack, unpack


def _words_each(dtype: np.dtype) -> int:
    return max(dtype.itemsize // 4, 1)


def _to_words(values: jax.Array) -> jax.Array:
    if values.dtype == bool:
        return values.astype(jnp.int32).ravel()
    return lax.bitcast_convert_type(values, jnp.int32).ravel()


def _from_words(words: jax.Array, shape: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    if dtype.kind == "b":
        return words.reshape(shape) != 0
    pairs = (2,) if _words_each(dtype) == 2 else ()
    return lax.bitcast_convert_type(words.reshape((*shape, *pairs)), dtype)
