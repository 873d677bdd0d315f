"""The arrays of a fit that have an entry for each row."""

from typing import Any, Self

import jax
import numpy as np

from jaxsel._core.pytree import Record
from jaxsel._core.resident import Resident
from jaxsel._core.sizes import resize
from jaxsel._core.transfer import to_device


class Rows(Record):
    """X, y, the weights and the offset, as one pytree."""

    X: Any  # whatever a kernel takes; before `resize`, also a `Resident`
    y: Any
    weights: Any
    offset: Any = None

    @property
    def offsets(self) -> dict[str, Any]:
        """The argument ``offset``, if there is one: not every kernel takes it."""
        return {} if self.offset is None else {"offset": self.offset}

    def resize(self, n_rows: int, n_columns: int | None = None, dtype: Any = None) -> Self:
        """Return the rows for a size class, with dense X on the device. Sparse X keeps its shape.

        Added rows repeat the first and have no weight, and added columns are zero, so that no
        answer changes.
        """
        if isinstance(self.X, Resident):
            X = self.X.padded(n_rows, n_columns)
        elif isinstance(self.X, np.ndarray):
            dtype = jax.dtypes.canonicalize_dtype(self.X.dtype if dtype is None else dtype)
            X = to_device(self.X, dtype, n_rows, n_columns)
        else:
            return self
        y, added = self.y, n_rows - len(self.weights)
        y = None if y is None else np.concatenate([y, np.repeat(y[:1], added, axis=0)])
        offset = None if self.offset is None else resize(self.offset, n_rows)
        return self.replace(X=X, y=y, weights=resize(self.weights, n_rows), offset=offset)
