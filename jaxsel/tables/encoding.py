"""From arrays, frames and sparse matrices to numbers.

Data is first read as *codes*, with one column for each input column: a number, or a category's
position among its levels. A gap is NaN, and a level not met in training is `UNSEEN`. Linear
models then *expand* each category to one column a level. Codes are what the user gave: wild values
are treated, and gaps filled and flagged, on the way from them to a kernel or a prediction.
"""

import dataclasses
import functools
from typing import Self, TypeVar, cast

import numpy as np

from jaxsel._core.arrays import is_jax_array
from jaxsel._core.forks import one_thread_at_a_time
from jaxsel._core.types import ArrayLike, DTypeLike
from jaxsel.tables import containers
from jaxsel.tables.containers import Frame, as_frame, as_table, is_gap, is_number, is_resident
from jaxsel.tables.levels import (
    UNSEEN,
    Differ,
    Levels,
    declared_levels,
    learn_levels,
    level_codes,
    marks_a_gap,
)
from jaxsel.tables.limits import Limits
from jaxsel.tables.types import Codes, Label, Resident, TableLike

# Past this many cells, a table that is mostly levels is expanded to a sparse matrix.
_MOST_DENSE_CELLS = 2**22
_LEVELS_PER_COLUMN = 8

Stored = TypeVar("Stored", bound=Codes | Resident)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Encoding:
    """What the training data's columns were."""

    n_columns: int
    names: tuple[str, ...] | None
    numbers: tuple[int, ...] | None = None  # the labels of a frame, if they are integers
    dtype: np.dtype
    levels: dict[int, tuple[Label, ...]]
    pooled: tuple[int, ...] = ()  # categories with one more code, for every other level
    # Ordered categories with a sign. A level's column is 1 for it and for all later levels, so that
    # its coefficient is the step up from the level before.
    stepped: tuple[int, ...] = ()
    # The levels in the order that their column's type lists, where that is another.
    declared: dict[int, tuple[Label, ...]] = dataclasses.field(default_factory=dict)
    # The codes of levels that no row with weight held, so that nothing is known of their effect.
    weightless: dict[int, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    ignored: tuple[int, ...] = ()  # excluded columns, which may hold anything
    takes_gaps: bool = False
    fill: np.ndarray | None = None  # for gaps in the expanded columns
    flagged: tuple[int, ...] = ()  # columns whose last expanded column is 1 for a gap, else 0
    limits: Limits | None = None

    @classmethod
    def outline(cls, X: TableLike) -> Self:
        """Return what can be said of training data without a look at its cells."""
        frame = as_frame(X)
        labels = [] if frame is None else list(frame.columns)
        if len({isinstance(label, str) for label in labels}) > 1:
            raise TypeError(
                "only some of the columns of X are named by strings; "
                "convert them all with X.columns = X.columns.astype(str)."
            )
        are_names = bool(labels) and isinstance(labels[0], str)
        return cls(
            n_columns=containers.shape_of(X)[1],
            names=tuple(labels) if are_names else None,
            numbers=_numbers_of(frame),
            dtype=np.dtype(np.float64),
            levels={},
        )

    @one_thread_at_a_time()
    def learn(
        self,
        X: TableLike,
        weights: np.ndarray,
        dtype: DTypeLike | None,
        *,
        pool: bool = True,
        differ: Differ | None = None,
    ) -> Self:
        """Return this outline with the levels of its categories, and the dtype to compute in."""
        frame, found = as_frame(X), {}
        if frame is None:
            is_narrow = getattr(X, "dtype", None) == np.float32
        else:
            kinds = {j: own for j, own in enumerate(frame.schema.values()) if j not in self.ignored}
            is_narrow = _fits_float32(list(kinds.values()))
            found = {
                j: learn_levels(frame[:, j], weights, self.describe(j), pool=pool, differ=differ)
                for j, kind in kinds.items()
                if not is_number(kind)
            }
        levels = {j: own for j, own in found.items() if own is not None}
        declared: dict[int, tuple[Label, ...]] = {}
        for j, own in levels.items():
            listed = declared_levels(cast(Frame, frame)[:, j])
            if j in self.stepped and listed:  # none is pooled, as the pool would have no place
                codes = level_codes(
                    cast(Frame, frame)[:, j].to_list(), Levels(listed, pooled=False)
                )
                held = np.flatnonzero(np.isin(np.arange(len(listed)), codes))
                levels[j] = Levels(tuple(listed[code] for code in held), pooled=False)
            elif (kept := tuple(filter(set(own.kept).__contains__, listed))) != own.kept:
                declared |= {j: kept} if len(kept) == len(own.kept) else {}
        return dataclasses.replace(
            self,
            dtype=np.dtype(dtype or (np.float32 if is_narrow else np.float64)),
            levels={j: own.kept for j, own in levels.items()},
            pooled=tuple(j for j, own in levels.items() if own.pooled),
            stepped=tuple(j for j in self.stepped if declared_levels(cast(Frame, frame)[:, j])),
            declared=declared,
        )

    @one_thread_at_a_time()
    def read(self, X: TableLike) -> Codes:
        """Return the codes of all columns, without a copy where X already holds them."""
        frame = as_frame(X)
        numbers = _numbers_of(frame)
        if numbers and numbers != self.numbers and set(numbers) == set(self.numbers or ()):
            raise ValueError(
                "the columns of X have the labels of training, in another order; reorder them."
            )
        if not self.levels and (frame is None or all(map(is_number, frame.schema.values()))):
            try:
                return self._without_ignored(as_table(X, self.dtype))
            except ValueError:  # text in an array is looked at below, where its column is known
                if (X := as_table(X)).dtype.kind not in "OSU":
                    raise
        shape = containers.shape_of(X)
        if len(shape) != 2 or not shape[0] or shape[1] != self.n_columns:
            raise ValueError(f"X has shape {shape}, but needs rows of {self.n_columns} features.")
        return self.read_columns(X, np.arange(self.n_columns))

    def _without_ignored(self, codes: Codes) -> Codes:
        """Put zeros in the ignored columns if they hold anything that a kernel would refuse."""
        if not self.ignored or codes.shape[1] != self.n_columns:
            return codes
        is_read = ~np.isin(np.arange(self.n_columns), self.ignored)
        if isinstance(codes, np.ndarray):
            are_finite = np.isfinite(codes).all(axis=0)
            return codes if (is_read | are_finite).all() else np.where(is_read[None], codes, 0)
        if not np.isfinite(codes.data).all():
            codes = codes.tocsr(copy=True)
            codes.data[~is_read[codes.indices]] = 0
        return codes

    @one_thread_at_a_time()
    def read_columns(self, values: TableLike, columns: np.ndarray) -> np.ndarray:
        """Return the codes of a table that holds just the given input columns."""
        frame, codes = as_frame(values), np.zeros(containers.shape_of(values), self.dtype)
        if frame is None:
            values = containers.unmasked(values)
            cells = np.asarray(values, None if isinstance(values, np.ndarray) else object)
        for i in np.flatnonzero(~np.isin(columns, self.ignored)).tolist():
            entries = cells[:, i] if frame is None else containers.entries_of(frame[:, i])
            codes[:, i] = self._codes_of(entries, int(columns[i]))
        return codes

    def _codes_of(self, entries: np.ndarray, column: int) -> ArrayLike:
        where = self.describe(column)
        if column in self.levels:
            levels = Levels(self.levels[column], pooled=column in self.pooled)
            return level_codes(entries.tolist(), levels, takes_gaps=self.takes_gaps)
        if entries.dtype.kind not in "biuf":
            cells = entries.tolist()
            marked = list(map(marks_a_gap, cells))
            if any(marked) and not self.takes_gaps:
                raise ValueError(
                    f"{where} must hold numbers, but holds {cells[marked.index(True)]!r}; if that "
                    "marks a missing value, mend it, or set missing='mean'."
                )
            entries = np.fromiter((np.nan if is_gap(x) else x for x in cells), object, len(cells))
            entries[marked] = np.nan
        try:
            with np.errstate(over="ignore"):
                return entries.astype(self.dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where} must hold numbers: {error}.") from None

    def describe(self, column: int) -> str:
        """Name an input column for a message."""
        return f"column {int(column) if self.names is None else self.names[column]!r}"

    def require_finite(
        self,
        codes: Codes | Resident,
        columns: ArrayLike | None = None,
        *,
        remedy: str = "; mend it, or set missing='mean'",
    ) -> None:
        """Raise an error that names the first unusable value, given the codes of some columns."""
        gaps = self.takes_gaps
        if is_resident(codes):
            codes = codes.first_unusable_row(takes_gaps=gaps)
        values = codes if isinstance(codes, np.ndarray) else codes.data
        bad = np.isinf(values) if gaps else ~np.isfinite(values)
        columns = np.arange(self.n_columns) if columns is None else np.asarray(columns)
        if self.levels and not gaps:
            bad |= (codes == UNSEEN) & np.isin(columns, list(self.levels))[None]
        if not bad.any():
            return
        if not isinstance(codes, np.ndarray):
            entries = codes.tocoo()
            first = np.argmax(np.isinf(entries.data) if gaps else ~np.isfinite(entries.data))
            i, value = entries.col[first], entries.data[first]
        else:
            row, i = np.unravel_index(bad.argmax(), bad.shape)
            value = codes[row, i]
        where = self.describe(columns[i])
        if np.isinf(value):
            raise ValueError(
                f"X holds infinity, or a value too large for {self.dtype}, in {where}."
            )
        cause = "NaN" if np.isnan(value) else "a level not seen in training"
        raise ValueError(f"X holds {cause} in {where}{remedy}.")

    @property
    def n_levels(self) -> np.ndarray:
        """The number of levels of each input column; 0 for a numeric one."""
        counts = np.zeros(self.n_columns, int)
        counts[list(self.levels)] = [len(own) for own in self.levels.values()]
        counts[list(self.pooled)] += 1
        return counts

    @functools.cached_property
    def source(self) -> np.ndarray:
        """The input column of each expanded column."""
        widths = np.maximum(self.n_levels, 1)
        widths[list(self.flagged)] += 1
        return np.repeat(np.arange(self.n_columns), widths)

    @functools.cached_property
    def is_flag(self) -> np.ndarray:
        """The mask of the expanded columns that tell of a gap."""
        return np.isin(self.source, self.flagged) & (np.diff(self.source, append=-1) != 0)

    def expanded_names(self) -> np.ndarray:
        """Name the expanded columns, as ``colour=red`` for a level and ``age=(missing)``."""
        names = self.names or [f"x{j}" for j in range(self.n_columns)]
        levels = self.levels | {j: (*self.levels[j], "(other)") for j in self.pooled}
        parts = [
            [f"{name}{'>' * (j in self.stepped)}={level}" for level in levels.get(j, ())] or [name]
            for j, name in enumerate(names)
        ]
        for j in self.flagged:
            parts[j].append(f"{names[j]}=(missing)")
        return np.array([name for part in parts for name in part], object)

    def tamed(self, codes: Stored, *, as_nan: bool = False) -> Stored:
        """Treat the wild values of the training rows; see `tamed_some`."""
        if (limits := self.limits) is None:
            return codes
        as_nan = as_nan or self.takes_gaps
        return cast(Stored, limits.apply_to_table(codes, limits.treated, as_nan=as_nan))

    def tamed_some(
        self, codes: np.ndarray, columns: np.ndarray, *, as_nan: bool = False
    ) -> np.ndarray:
        """Treat the wild values of some columns. Where gaps are refused, theirs get the mean."""
        if self.limits is None:
            return codes
        return self.limits.apply(codes, columns, as_nan=as_nan or self.takes_gaps)

    def for_rows(self, codes: Codes | Resident, weights: np.ndarray) -> Self:
        """Return the encoding that knows which levels these rows give no weight."""
        weightless: dict[int, tuple[int, ...]] = {}
        for j in () if weights.all() else self.levels:
            held = np.isin(np.arange(self.n_levels[j]), cast(np.ndarray, codes)[weights > 0, j])
            weightless |= {} if held.all() else {j: tuple(np.flatnonzero(~held).tolist())}
        return dataclasses.replace(self, weightless=weightless)

    def with_flags(self, codes: Codes, weights: np.ndarray) -> Self:
        """Return the encoding that flags gaps in the columns where these rows have some."""
        codes = self.tamed(codes)
        if isinstance(codes, np.ndarray):
            columns = np.flatnonzero(np.isnan(codes)[weights > 0].any(axis=0))
        else:
            cells = codes.tocoo()
            columns = np.unique(cells.col[np.isnan(cells.data) & (weights[cells.row] > 0)])
        return dataclasses.replace(self, flagged=tuple(columns.tolist()))

    def with_means(self, codes: Codes | Resident, weights: np.ndarray) -> Self:
        """Return the encoding that fills gaps with these rows' means."""
        codes = self.tamed(codes)
        if is_resident(codes):
            return dataclasses.replace(self, fill=codes.summary(weights).mean.astype(self.dtype))
        if not isinstance(codes, np.ndarray):
            gaps, X = codes.copy(), codes.copy()
            gaps.data, X.data = np.isnan(X.data).astype(float), np.nan_to_num(X.data)
            present = weights.sum() - gaps.T @ weights
        else:
            present, X = weights @ ~np.isnan(codes), np.nan_to_num(codes)
        sums = (X.T @ weights.astype(float))[self.source]
        for column, count in ((j, self.n_levels[j]) for j in self.levels):
            known = codes[:, column] >= 0
            totals = np.bincount(codes[known, column].astype(int), weights[known], max(count, 1))
            totals = np.cumsum(totals[::-1])[::-1] if column in self.stepped else totals
            sums[(self.source == column) & ~self.is_flag] = totals
        means = np.where(self.is_flag, 0, sums / np.where(present > 0, present, 1)[self.source])
        return dataclasses.replace(self, fill=means.astype(self.dtype))

    def is_dense(self, n_rows: int) -> bool:
        """Tell whether that many dense rows stay dense when they are expanded."""
        width = len(self.source)
        return n_rows * width <= _MOST_DENSE_CELLS or width < _LEVELS_PER_COLUMN * self.n_columns

    def expand(self, codes: Codes) -> Codes:
        """Return all expanded columns of training rows; sparse if they are, or are many levels."""
        codes = self.tamed(codes)
        if not isinstance(codes, np.ndarray):
            if self.fill is None or not (self.flagged or np.isnan(codes.data).any()):
                return codes
            codes = codes.tocsr()[:, self.source]
            is_gap, is_flag = np.isnan(codes.data), self.is_flag[codes.indices]
            filled = np.where(is_gap, self.fill[codes.indices], codes.data)
            codes.data = np.where(is_flag, is_gap, filled)
            codes.eliminate_zeros()
            return codes.sorted_indices()
        if not self.levels and self.fill is None:
            return codes
        width = len(self.source)

        def expanded(rows: np.ndarray) -> np.ndarray:
            return self._expanded(rows[:, self.source], np.arange(width))

        if self.is_dense(len(codes)):
            return expanded(codes)
        import scipy.sparse

        n_blocks = -(-len(codes) * width // _MOST_DENSE_CELLS)
        blocks = np.array_split(codes, min(n_blocks, len(codes)))
        return scipy.sparse.vstack([scipy.sparse.csr_array(expanded(rows)) for rows in blocks])

    def expand_some(self, codes: np.ndarray, expanded: np.ndarray) -> np.ndarray:
        """Return some expanded columns, given the codes of the `source` of each."""
        return self._expanded(self.tamed_some(codes, self.source[expanded]), expanded)

    def _expanded(self, codes: np.ndarray, expanded: np.ndarray) -> np.ndarray:
        given = codes
        if self.levels:
            source = self.source[expanded]
            level = expanded - np.searchsorted(self.source, source)
            is_on = codes == level[None]
            if self.stepped:
                is_on |= (codes > level[None]) & np.isin(source, self.stepped)[None]
            indicator = np.where(codes >= 0, is_on, np.nan).astype(self.dtype)
            codes = np.where(np.isin(source, list(self.levels))[None], indicator, codes)
        if self.flagged:
            codes = np.where(self.is_flag[expanded][None], np.isnan(given), codes)
        if self.fill is None:
            return codes
        return np.where(np.isnan(codes), self.fill[expanded][None], codes)


def on_device(X: TableLike, encoding: Encoding) -> Resident | None:
    """Return X as codes that stay on its device, or None if it must be read on the host."""
    if not is_jax_array(X):
        return None
    from jaxsel._core import resident

    if not resident.can_stay(X):
        return None
    ignored = encoding.ignored if X.shape[1] == encoding.n_columns else ()
    return resident.Resident.of(X, encoding.dtype, ignored)


def check_dtype(dtype: DTypeLike | None) -> DTypeLike | None:
    """Return the dtype to compute in, or None to follow the input."""
    try:
        valid = dtype is None or np.dtype(dtype) in (np.float32, np.float64)
    except TypeError:
        valid = False
    if not valid:
        raise ValueError(f"dtype must be None, 'float32' or 'float64', not {dtype!r}.")
    return None if dtype is None else np.dtype(dtype).type


def _fits_float32(kinds: list[containers.ColumnType]) -> bool:
    """Tell whether some columns are float32, and no other numbers would lose digits as that."""
    import narwhals.stable.v2 as nw

    numeric = {kind for kind in kinds if kind.is_numeric()}
    return nw.Float32 in numeric and numeric <= {nw.Float32, nw.Int8, nw.UInt8, nw.Int16, nw.UInt16}


def _numbers_of(frame: "Frame | None") -> tuple[int, ...] | None:
    labels: list[Label] = [] if frame is None else list(frame.columns)
    numbers = [int(label) for label in labels if isinstance(label, int | np.integer)]
    return tuple(numbers) if labels and len(numbers) == len(labels) else None
