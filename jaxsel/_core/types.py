"""Names for the kinds of value that cross the package."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NewType, ParamSpec, TypeAlias, TypeVar

import numpy as np
import numpy.typing

if TYPE_CHECKING:
    import jax
    import scipy.sparse

    # Whatever a user may pass for an array, lists included.
    ArrayLike: TypeAlias = jax.Array | numpy.typing.ArrayLike
    # A checked argument: a NumPy array while its values are known, and otherwise traced.
    Array: TypeAlias = jax.Array | np.ndarray
    SparseMatrix: TypeAlias = scipy.sparse.sparray | scipy.sparse.spmatrix
else:  # only their names, so that serving imports neither library
    ArrayLike, Array, SparseMatrix = (
        NewType(name, object) for name in ("ArrayLike", "Array", "SparseMatrix")
    )

DTypeLike: TypeAlias = numpy.typing.DTypeLike
# One number, which may be traced.
Scalar: TypeAlias = float | Array
# An array in code that is written over `namespace`, which a type checker cannot follow.
AnyArray: TypeAlias = Any
PyTree: TypeAlias = Any  # any nesting of containers and records, with arrays as leaves
Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
State = TypeVar("State")
Held = TypeVar("Held", bound=Array)  # for a result from the same library as an argument
Returning: TypeAlias = Callable[..., Result]  # a function of any arguments
