"""What users pass to an estimator, and get from it."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NewType, TypeAlias

import numpy as np

from jaxsel._core.types import ArrayLike, SparseMatrix

if TYPE_CHECKING:
    from narwhals.stable.v2.typing import IntoDataFrame

    from jaxsel._core.resident import Resident as Resident
else:
    IntoDataFrame, Resident = Any, NewType("Resident", object)

Records: TypeAlias = Sequence[Mapping[str, object]]
TableLike: TypeAlias = ArrayLike | SparseMatrix | IntoDataFrame | Records
# A table as numbers, with one column for each of the user's: see `encoding`.
Codes: TypeAlias = np.ndarray | SparseMatrix
# The name of a column or of a group, or a column's index.
Label: TypeAlias = Hashable
Columns: TypeAlias = Label | Iterable[Label]
Grouping: TypeAlias = Iterable[Label] | Mapping[Label, Columns]
ByLabel: TypeAlias = ArrayLike | Mapping[Label, float]
Signs: TypeAlias = ArrayLike | Mapping[Label, int]
Setups: TypeAlias = Mapping[Label, Columns]
SetupCosts: TypeAlias = Mapping[Label, float]
ClassWeight: TypeAlias = str | Mapping[Label, float] | None
Seed: TypeAlias = int | np.random.RandomState | None
# Columns for a data frame, each an array or a list.
PathTable: TypeAlias = dict[str, Any]
