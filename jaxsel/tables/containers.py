"""Arrays, frames and sparse matrices, and the ways in which each marks a missing value.

narwhals is imported where a frame is met, so that arrays need only NumPy.
"""

from collections.abc import Iterable, Mapping, Sized
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

import numpy as np

from jaxsel._core.arrays import is_jax_array, is_sparse, is_traced, loaded
from jaxsel._core.forks import one_thread_at_a_time
from jaxsel._core.types import DTypeLike
from jaxsel.tables.types import Codes, Records, Resident, TableLike

if TYPE_CHECKING:
    import narwhals.stable.v2 as nw
    from typing_extensions import TypeIs

Frame: TypeAlias = "nw.DataFrame[Any]"
Series: TypeAlias = "nw.Series[Any]"
ColumnType: TypeAlias = "nw.dtypes.DType"
Values = TypeVar("Values")


def is_resident(codes: object) -> "TypeIs[Resident]":
    """Tell whether codes lie on a device."""
    resident = loaded("jaxsel._core.resident")
    return resident is not None and isinstance(codes, resident.Resident)


def as_frame(X: object) -> "Frame | None":
    """Return a data frame of any library as narwhals sees it, and None for anything else."""
    if not hasattr(type(X), "columns") or is_resident(X):
        return None
    import narwhals.stable.v2 as nw

    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"X is a {type(X).__name__}, which holds no rows yet; collect it first.")
    return frame if isinstance(frame, nw.DataFrame) else None


def are_records(X: object) -> "TypeIs[Records]":
    """Tell whether rows are mappings from names to values, as JSON gives them."""
    return isinstance(X, list | tuple) and bool(X) and all(isinstance(row, Mapping) for row in X)


def shape_of(X: TableLike) -> tuple[int, ...]:
    """Return the shape of an array, a frame or nested lists."""
    frame = as_frame(X)
    return np.shape(X) if frame is None else frame.shape  # type: ignore[arg-type]


def unmasked(values: Values) -> Values | np.ndarray:
    """Put NaN in the masked cells of a masked array, or of a list of them."""
    rows = values if isinstance(values, list | tuple) else [values]
    if not any(isinstance(row, np.ma.MaskedArray) for row in rows):
        return values
    array: np.ma.MaskedArray = np.ma.asarray(values)
    if not np.ma.is_masked(array):
        return np.asarray(array)
    return np.ma.filled(array if array.dtype.kind == "f" else array.astype(object), np.nan)


def as_table(X: TableLike, dtype: DTypeLike | None = None) -> Codes:
    """Return a two-dimensional array or a sparse matrix, by default in the dtype that X has.

    The messages hold the phrases by which scikit-learn's checks, and its users, know them.
    """
    if is_jax_array(X) and is_traced(X):
        raise TypeError(
            "estimators do not run under jit, grad or vmap; use the kernels, such as "
            "jaxsel.foba.fit and jaxsel.foba.predict."
        )
    frame, table = as_frame(X), unmasked(X)
    if is_sparse(table):
        table = table if table.format in ("csr", "csc") or table.ndim != 2 else table.tocsr()
    else:
        table = np.asarray(table if frame is None else frame.to_numpy())
    if table.dtype.kind == "c":
        raise ValueError("Complex data not supported: X must hold real numbers.")
    if table.ndim != 2:
        raise ValueError(
            f"Expected 2D array, got {table.ndim}D array instead. Reshape your data: X needs a row "
            "for each case and a column for each feature, so one case is X.reshape(1, -1)."
        )
    for count, noun in zip(table.shape, ("sample", "feature"), strict=True):
        if not count:
            raise ValueError(
                f"Found array with 0 {noun}(s) (shape={table.shape}) while a minimum of 1 is "
                "required."
            )
    with np.errstate(over="ignore"):  # an overflow becomes infinity, which is reported by column
        return table if dtype is None else table.astype(dtype, copy=False)


def as_sequences(given: Iterable[Values] | None, name: str) -> list[Values]:
    """Require a list of sequences."""
    if isinstance(given, Iterable) and not hasattr(given, "columns"):
        sequences = list(given)
        if all(isinstance(own, Sized) for own in sequences):
            return sequences
    raise ValueError(f"{name} must be a list of sequences; for a single one, pass [{name}].")


def take_columns(codes: Codes | Resident, columns: np.ndarray) -> np.ndarray:
    """Return a few columns as a dense array."""
    if is_resident(codes):
        return codes.columns_on_host(columns)
    return codes.take(columns, 1) if isinstance(codes, np.ndarray) else codes[:, columns].toarray()


def is_number(kind: ColumnType) -> bool:
    """Tell whether NumPy holds a frame's column of this type as numbers."""
    import narwhals.stable.v2 as nw

    return kind.is_integer() or kind.is_float() or kind == nw.Boolean


def is_gap(entry: object) -> bool:
    """Tell whether a cell is None, NaN, NaT or ``pandas.NA``."""
    same = entry == entry  # False for NaN, and no truth value at all for pandas.NA
    return entry is None or not (isinstance(same, bool | np.bool_) and same)


def entries_of(series: Series) -> np.ndarray:
    """Return a frame's column as numbers where it holds only those, and otherwise as objects."""
    if is_number(series.dtype) and not series.null_count():
        return series.to_numpy()
    return np.fromiter(series.to_list(), object, len(series))


@one_thread_at_a_time()
def kept_columns(X: TableLike, columns: np.ndarray, output: str) -> TableLike:
    """Return some columns with their values as they are; those left out have no say in the dtype.

    A frame gives a frame if ``output`` names a library. In an array, every gap is NaN.
    """
    frame = as_frame(X)
    if is_jax_array(X) and output == "default":
        return X[:, columns]
    if frame is None:
        table = as_table(X)
        return (table if isinstance(table, np.ndarray) else table.tocsr())[:, columns]
    if not len(columns):
        return np.empty((len(frame), 0))
    kept = frame[:, columns.tolist()]
    if output == "default":
        return np.column_stack([_with_nan(own) for own in kept.iter_columns()])
    if output == frame.implementation.value:
        return kept.to_native()
    import narwhals.stable.v2 as nw

    cells = {str(own.name): _with_none(own) for own in kept.iter_columns()}
    return nw.from_dict(cells, backend=nw.Implementation(output)).to_native()  # type: ignore[arg-type]


def _with_none(series: Series) -> np.ndarray | list[object]:
    entries = entries_of(series)
    return [None if is_gap(own) else own for own in entries] if entries.dtype == object else entries


def _with_nan(series: Series) -> np.ndarray:
    import narwhals.stable.v2 as nw

    if is_number(series.dtype):
        is_exact = series.dtype.is_float() or not series.null_count()
        return (series if is_exact else series.cast(nw.Float64)).to_numpy()
    return np.where(series.is_null().to_numpy(), np.nan, entries_of(series))
