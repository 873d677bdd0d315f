"""Moving the host's arrays to the device."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.compiling import compiled
from jaxsel._core.jax_internals import is_outermost
from jaxsel._core.tuning import block_sizes, by_device
from jaxsel._core.types import Array, DTypeLike

_ALIGNMENT = 64


def to_device(
    array: np.ndarray, dtype: DTypeLike, n_rows: int | None = None, n_columns: int | None = None
) -> jax.Array:
    """Copy an array to the default device, padded with columns of zeros and copies of row 0.

    A device reads a buffer after the call has returned, so it is given only buffers of our own. An
    accelerator gets a block of rows at a time, which spares the host a second copy of the whole.
    """
    n_rows = len(array) if n_rows is None else n_rows
    row = (*array.shape[1:-1], n_columns or array.shape[-1])
    block_rows = max(block_sizes().tile_elements // 4 // max(math.prod(row), 1), 1)
    size = by_device(cpu=n_rows, accelerator=block_rows)
    if n_rows <= size or not is_outermost():
        return _send(array, 0, (n_rows, *row), dtype)
    whole = _lengthened(_send(array, 0, (size, *row), dtype), n_rows)
    for start in (*range(size, n_rows - size, size), n_rows - size):
        block = _send(array, start, (size, *row), dtype)
        # Waiting keeps blocks from piling up on the host.
        whole = _pasted(whole.block_until_ready(), block, np.array(start, np.int32))
    return whole


def _send(array: np.ndarray, start: int, shape: tuple[int, ...], dtype: DTypeLike) -> jax.Array:
    """Put the padded rows from ``start`` on the device.

    The CPU device adopts an aligned buffer as it is. Left to make the copy itself, it takes ten
    times as long, since it does not ask for huge pages as NumPy does.
    """
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    raw = np.empty(n_bytes + _ALIGNMENT, np.uint8)
    offset = -raw.ctypes.data % _ALIGNMENT
    aligned = raw[offset : offset + n_bytes].view(dtype).reshape(shape)
    rows, width = array[start : start + shape[0]], array.shape[-1]
    with np.errstate(over="ignore"):  # an overflow becomes infinity, which the kernels report
        aligned[: len(rows), ..., :width] = rows
        aligned[len(rows) :, ..., :width] = array[:1] if len(array) else 0
    aligned[..., width:] = 0
    return jax.device_put(aligned)


@compiled("n_rows")
def _lengthened(block: jax.Array, n_rows: int) -> jax.Array:
    return jnp.pad(block, [(0, n_rows - len(block))] + [(0, 0)] * (block.ndim - 1))


@compiled(donate="whole")
def _pasted(whole: jax.Array, block: jax.Array, start: Array) -> jax.Array:
    return lax.dynamic_update_slice_in_dim(whole, block, start, axis=0)
