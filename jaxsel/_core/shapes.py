"""Reading a kernel's data: its arrays go to the device, and their shapes are checked by chex."""

import functools
import operator
from types import EllipsisType
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.checks import as_array
from jaxsel._core.forks import require_own_runtime
from jaxsel._core.transfer import to_device
from jaxsel._core.types import DTypeLike


def require_shape(
    name: str, array: Any, shape: tuple[int | set[int] | EllipsisType | None, ...], meaning: str
) -> None:
    """Raise ``ValueError`` unless an array has a shape, in which None is any length.

    ``meaning`` says what the axes are, such as "a value for each of the 20 rows of X".
    """
    try:
        chex.assert_shape(array, shape)
    except AssertionError:  # chex would put its own words, which name no argument, before ours
        raise ValueError(f"{name} has shape {np.shape(array)}, but needs {meaning}.") from None


def is_half(dtype: DTypeLike) -> bool:
    """Tell whether a dtype is bfloat16 or float16, which hold data but are never computed in."""
    return dtype in (jnp.bfloat16, jnp.float16)


def as_floats(value: object, name: str, dtype: Any = None, *, keep_half: bool = False) -> jax.Array:
    """Put data on the device, by default in the floating dtype nearest to its own.

    With ``keep_half``, half precision is not made float32: the caller widens a part at a time.
    """
    require_own_runtime()
    array = value if isinstance(value, jax.Array) else as_array(value, name=name)
    if array.dtype.kind in "cOSUM":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}.")
    if dtype is None:
        narrow = jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize <= 4
        dtype = np.float32 if narrow else jax.dtypes.canonicalize_dtype(np.float64)
    if keep_half and is_half(array.dtype) and dtype == np.float32:
        dtype = array.dtype
    if not isinstance(array, np.ndarray):
        return jnp.asarray(array, dtype)
    if array.ndim == 2:
        return to_device(array, dtype)
    # jnp.asarray would compile a program for each shape. The copy is ours for the device to adopt.
    with np.errstate(over="ignore"):  # an overflow becomes infinity, which the kernels report
        return jax.device_put(np.array(array, dtype))


def all_non_negative(*values: jax.Array | None) -> jax.Array:
    """Tell, inside a program, whether all the given values are finite and at least 0."""
    checks = [jnp.all((value >= 0) & (value < jnp.inf)) for value in values if value is not None]
    return functools.reduce(operator.and_, checks) if checks else jnp.array(True)
