"""What an estimator hands to its kernel."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from jaxsel._core.memory import require_memory
from jaxsel._core.sizes import SizeClass
from jaxsel._data.rows import Rows
from jaxsel.estimators.device import Reported, Verbose, rows_of, run_kernel
from jaxsel.tables.training import Data

Result = TypeVar("Result", bound=Reported)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FitPlan(Generic[Result]):
    """What an estimator will run on a table, and how to walk along the resulting path.

    The kernel binds its options by keyword, and returns a ``Record`` with fixed shapes and a
    ``status``. Its X may be a ``Matrix``, and rows of no weight may follow the real ones. Model
    selection runs it under ``jit`` and ``vmap``, with a vector of row weights for each refit.
    """

    kernel: "functools.partial[Result]"  # called as (X, y, weights=, progress=)
    parameter: str  # of the estimator, which picks a point on the path
    points: Callable[[Result], np.ndarray]  # its values that are worth comparing, smallest first
    size_parameter: str | None = None  # which ends the path after a number of features
    takes_moments: bool = False  # whether `jaxsel.linalg.Moments` will do in place of the rows
    # Whether a finished fit leaves a residual that no column explains, which a ridge does not.
    is_plain_least_squares: bool = False
    takes_indicators: bool = False  # whether classes come as columns of 0 and 1, not as numbers
    selects_columns: bool = True  # and not, say, pairs of them
    ties_rows: bool = False  # whether a row's loss depends on the other rows
    budgeted: bool = False  # whether columns that are not selected may hold anything
    may_grow: bool = False  # whether the kernel goes on past its cap, unless it is under `vmap`
    sizes: SizeClass | None = None  # that X is padded to; without it, only some rows are added
    trim: Callable[[Result], Result] = lambda result: result  # takes the padding off, on the host
    extend: Callable[[Result], Result] = lambda result: result  # may give a longer path instead
    # Where the kernel's result is not the whole model, each fold gets an estimator of its own.
    # This gives the mean loss of such a fitted estimator at some points, on held-out data.
    fold_losses: Callable[[Any, Data, np.ndarray], np.ndarray] | None = None

    def rows(self, data: Data) -> Rows:
        """Return the kernel's X, y and weights."""
        if self.takes_indicators and data.y is not None:
            count, n = data.table.n_classes, len(data.y)
            job = f"Fitting {count} classes to {n} rows"
            require_memory(
                count * (8.0 * n + 40.0 * count), float, job, "merge classes", on_host=True
            )
            y = data.y if count == 2 else data.y[:, None] == np.arange(count)
            data = dataclasses.replace(data, y=y.astype(data.table.dtype))
        return rows_of(data, self.sizes)

    def run(self, estimator: Verbose, data: Data) -> Result:
        """Return the path of all the rows."""
        return self.extend(self.trim(run_kernel(estimator, self.kernel, self.rows(data))))
