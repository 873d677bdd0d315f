"""Telling NumPy's arrays from JAX's and SciPy's, without importing either library.

A library that no one has imported cannot have made the value in question.
"""

import importlib
import sys
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from jaxsel._core.types import Array, SparseMatrix

if TYPE_CHECKING:
    import jax


def loaded(name: str) -> ModuleType | None:
    """Return a library if it has been imported, waiting for a thread that is still importing it."""
    return importlib.import_module(name) if name in sys.modules else None


def is_jax_array(value: object) -> TypeGuard["jax.Array"]:
    """Tell whether a value is an array on a device, or a traced one."""
    jax = None if isinstance(value, np.ndarray | np.generic) else loaded("jax")
    return jax is not None and isinstance(value, jax.Array)


def is_traced(value: object) -> bool:
    """Tell whether any part of a value is unknown until the program runs."""
    jax = None if isinstance(value, np.ndarray) else loaded("jax")
    return jax is not None and any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(value))


def is_sparse(value: object) -> TypeGuard[SparseMatrix]:
    """Tell whether a value is one of SciPy's sparse matrices."""
    sparse = loaded("scipy.sparse")
    return sparse is not None and sparse.issparse(value)


def namespace(*arrays: object) -> Any:
    """Return ``jax.numpy`` if any of the arrays is JAX's, and otherwise ``numpy``."""
    return loaded("jax.numpy") if any(map(is_jax_array, arrays)) else np


def epsilon(array: Array) -> float:
    """Return the machine epsilon of an array's dtype."""
    return float(namespace(array).finfo(array.dtype).eps)


def with_rank(values: Array, ndim: int) -> Array:
    """Add leading axes, since JAX may be set to refuse silent broadcasting between ranks."""
    return values.reshape((1,) * (ndim - values.ndim) + values.shape)
