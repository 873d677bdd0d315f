"""One description of the user's table, learnt from the training rows and kept by the model."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import cast

import numpy as np

from jaxsel._core.arrays import is_sparse, namespace
from jaxsel._core.types import Array, ArrayLike, PyTree
from jaxsel._models.prices import Prices
from jaxsel.tables import targets
from jaxsel.tables.containers import are_records, as_frame, is_resident, take_columns
from jaxsel.tables.curves import Curves
from jaxsel.tables.encoding import Encoding, Stored, on_device
from jaxsel.tables.features import (
    Features,
    KernelOptions,
    warn_if_also_a_label,
)
from jaxsel.tables.levels import UNSEEN
from jaxsel.tables.limits import within
from jaxsel.tables.names import Keyed, require_names
from jaxsel.tables.setups import read_prices
from jaxsel.tables.types import (
    ByLabel,
    Codes,
    Label,
    Resident,
    SetupCosts,
    Setups,
    TableLike,
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Table:
    """The columns, features and classes of the training data."""

    encoding: Encoding
    features: Features
    classes: np.ndarray | None = None
    # Whether the kernel takes categories as codes and gaps as NaN, where the others need numbers.
    coded: bool = False
    curves: Curves | None = None  # whose bases the kernel takes in place of numeric columns
    dropped_rows: tuple[int, ...] = ()  # of the training rows, for their wild targets
    signs: np.ndarray | None = None  # of the input columns
    is_survival: bool = False  # whether y holds (event, time)

    @property
    def dtype(self) -> np.dtype:
        """The dtype in which the model computes."""
        return self.encoding.dtype

    @functools.cached_property
    def source(self) -> np.ndarray:
        """The input column behind each of the kernel's."""
        columns, source = np.arange(self.encoding.n_columns), self.encoding.source
        if self.curves is not None:
            return columns.repeat(np.bincount(source) + np.maximum(self.curves.widths - 1, 0))
        return columns if self.coded else source

    @functools.cached_property
    def in_curve(self) -> np.ndarray:
        """The mask of the kernel's columns that are the basis functions of a curve."""
        widths = np.zeros(self.encoding.n_columns) if self.curves is None else self.curves.widths
        place = np.arange(len(self.source)) - np.searchsorted(self.source, self.source)
        return place < widths[self.source]

    @property
    def n_classes(self) -> int:
        """The number of classes; 0 for a regression."""
        return 0 if self.classes is None else len(self.classes)

    @property
    def categories(self) -> np.ndarray | None:
        """A kernel's ``categories``, curves among them. Two levels count as one numeric column."""
        is_charged = self.encoding.n_levels > 2
        if self.curves is not None:
            is_charged |= self.curves.widths > 1
        return np.where(is_charged[self.source], self.source, -1) if is_charged.any() else None

    @property
    def lacks_constant(self) -> np.ndarray | None:
        """The mask of the kernel's columns in bases that, unlike indicators, do not add up to 1."""
        if self.curves is None and not self.encoding.stepped:
            return None
        return self.in_curve | np.isin(self.source, self.encoding.stepped)

    def kernel_signs(self) -> np.ndarray | None:
        """Return a kernel's ``signs``. The flag of a gap is free, and so is a first level."""
        if self.signs is None:
            return None
        plain, place = self._places(np.arange(len(self.source)))
        is_first = (place == 0) & np.isin(self.source, self.encoding.stepped)
        is_free = self.encoding.is_flag[plain] | is_first
        return np.where(is_free, 0, self.signs[self.source]).astype(self.dtype)

    def column_names(self) -> np.ndarray:
        """Name the kernel's columns: ``colour=red`` for a level, ``age[0]`` in a curve's basis."""
        plain, place = self._places(np.arange(len(self.source)))
        names, curved = self.encoding.expanded_names()[plain], self.in_curve
        names[curved] += np.array([f"[{k}]" for k in place[curved]], object)
        return names

    def _places(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the encoding's column under some of the kernel's, and their places in a basis."""
        source = self.source[columns]
        place = columns - np.searchsorted(self.source, source)
        spare = 0 if self.curves is None else np.maximum(self.curves.widths[source] - 1, 0)
        level = np.maximum(place - spare, 0)
        return np.searchsorted(self.encoding.source, source) + level, place

    def kernel_options(self) -> KernelOptions:
        """Return a kernel's ``groups``, ``always`` and ``exclude``."""
        return self.features.kernel_options(self.source)

    def costs(self, costs: ByLabel | None) -> np.ndarray:
        """Return one cost a group."""
        if isinstance(costs, Keyed) and not self.features.grouped:
            warn_if_also_a_label("costs", costs.keys(), self.encoding)
        return self.features.costs(costs, self.dtype)

    def prices(
        self, costs: ByLabel | None, setups: Setups | None, setup_costs: SetupCosts | None
    ) -> Prices:
        """Return the price list, in NumPy arrays."""
        return read_prices(self.features, self.costs(costs), setups, setup_costs)

    def completed(self, X: TableLike, needed: np.ndarray) -> TableLike:
        """Give a frame that holds only some of the columns the others, as gaps."""
        frame, names = as_frame(X), self.encoding.names or ()
        if are_records(X) and names:
            gaps = dict.fromkeys(np.array(names)[~needed].tolist())
            return [gaps | dict(record) for record in X]
        if frame is None or not set(frame.columns) < set(names):
            return X
        absent = [name for name in names if name not in frame.columns]
        if lacking := [name for name in np.array(names)[needed].tolist() if name in absent]:
            raise ValueError(f"X lacks {lacking}; the feature names paid for must all be there.")
        import narwhals.stable.v2 as nw

        gap = nw.lit(np.nan, nw.Float32 if self.dtype == np.float32 else nw.Float64)
        return frame.with_columns(gap.alias(name) for name in absent).select(names).to_native()

    def in_columns(self, X: TableLike) -> TableLike:
        """Turn records into an array with the columns of training; leave any other X as it is."""
        if not are_records(X):
            return X
        if (names := self.encoding.names) is None:
            raise ValueError("X holds records, but the model was fitted without names of columns.")
        needed = {name for name, own in zip(names, self.features.exclude, strict=True) if not own}
        for row, record in enumerate(X):
            if lacking := sorted(needed - record.keys()):
                raise ValueError(f"row {row} of X lacks {lacking[:5]}; for a gap, give None.")
        cells = (record.get(name) for record in X for name in names)
        return np.fromiter(cells, object).reshape(len(X), len(names))

    def numbers_of(self, argument: str, listed: Iterable[Label]) -> np.ndarray:
        """Return the numbers of some groups, given their labels or names."""
        entries = list(listed)
        if not self.features.grouped:
            warn_if_also_a_label(argument, entries, self.encoding)
        return self.features.numbers_of(argument, entries)

    def read(self, model: object, X: TableLike) -> Codes | Resident:
        """Return the codes of a model's new rows, not yet checked for gaps.

        The names to expect are the model's ``feature_names_in_``, which a user may have changed.
        """
        encoding, name = self.encoding, type(model).__name__
        if isinstance(X, Mapping) and not is_sparse(X):
            raise TypeError(
                "X is a mapping; give rows as an array, a data frame or a list of mappings, or "
                "one case to next_decision if the model has it."
            )
        if are_records(X):
            X = self.in_columns(X)
        else:  # wrong names come first, as they explain the errors that they cause
            require_names(X, getattr(model, "feature_names_in_", None), name)
        resident = None if encoding.levels else on_device(X, encoding)
        codes = encoding.read(X) if resident is None else resident
        if codes.shape[1] != encoding.n_columns:
            raise ValueError(
                f"X has {codes.shape[1]} features, but {name} is expecting {encoding.n_columns} "
                "features as input."
            )
        return codes

    def require_finite(self, codes: Codes | Resident, columns: ArrayLike | None = None) -> None:
        """Refuse infinity in some input columns, and gaps unless the model takes them."""
        self.encoding.require_finite(codes, columns)

    def matrix(self, codes: Stored) -> Stored:
        """Return the kernel's X for training rows, on the device if they are there."""
        if not is_resident(codes):
            return cast(Stored, self._matrix_on_host(codes))
        if self._is_laid_out_on_host:
            return cast(Stored, self._matrix_on_host(codes.on_host()))
        fill = None if self.coded else self.encoding.fill
        return dataclasses.replace(self.encoding.tamed(codes), fill=fill)

    @property
    def _is_laid_out_on_host(self) -> bool:
        return self.curves is not None or bool(self.encoding.flagged)

    def _matrix_on_host(self, codes: Codes) -> Codes:
        if self.coded:
            codes = self.encoding.tamed(codes)
            return self.unseen_as_gaps(codes, self.source) if self.encoding.levels else codes
        plain = self.encoding.expand(codes)
        if self.curves is None:
            return plain
        edges = np.searchsorted(self.encoding.source, np.arange(self.encoding.n_columns + 1))
        parts = []
        for j, width in enumerate(self.curves.widths):
            if width:
                parts.append(self._basis(j, codes[:, j]))
            parts.append(plain[:, edges[j] + (width > 0) : edges[j + 1]])
        if isinstance(plain, np.ndarray):
            return np.hstack(parts)
        import scipy.sparse

        return scipy.sparse.hstack([*map(scipy.sparse.csr_array, parts)], format="csr")

    def take(self, codes: Codes | Resident, columns: np.ndarray) -> np.ndarray:
        """Return a few of the kernel's columns, dense and checked."""
        return self.expand_some(take_columns(codes, self.source[columns]), columns)

    def evaluate(
        self, function: Callable[..., Array], model: PyTree, codes: Codes | Resident, columns: Array
    ) -> Array:
        """Return ``function(model, values)`` for a few of the kernel's columns, where the rows are.

        The function must be written over the array namespace, and the model must be a pytree.
        """
        encoding, columns = self.encoding, np.asarray(columns)
        if not is_resident(codes):
            return function(model, self.take(codes, columns))
        if self._is_laid_out_on_host or not len(columns):
            return codes.beside(np.asarray(function(model, self.take(codes, columns))))
        self.require_finite(own := codes.columns(columns), columns)
        fill = None if encoding.fill is None else encoding.fill[columns]
        limits = encoding.limits and encoding.limits.of_columns(columns, as_nan=encoding.takes_gaps)
        return own.evaluate(_on_treated(function), model, limits, fill)

    def expand_some(self, codes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return a few of the kernel's columns, checked, given the codes of each one's source."""
        source = self.source[columns]
        self.require_finite(codes, source)
        if self.curves is None:
            return self.encoding.expand_some(codes, columns)
        plain, place = self._places(columns)
        values = self.encoding.expand_some(codes, plain).copy()
        curved = self.in_curve[columns]
        for column in np.unique(source[curved]):
            (own,) = np.nonzero(curved & (source == column))
            values[:, own] = self._basis(column, codes[:, own[0]])[:, place[own]]
        return values

    def _basis(self, column: int, codes: np.ndarray) -> np.ndarray:
        assert self.curves is not None
        values = self.encoding.tamed_some(codes[:, None], np.array([column]), as_nan=True)
        return self.curves.basis(column, values[:, 0])

    def unseen_as_gaps(self, codes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Turn what is unlike anything in training into NaN, in the codes of some columns.

        That is a new level, or a wild value.
        """
        codes = self.encoding.tamed_some(codes, columns)
        if not self.encoding.levels:
            return codes
        is_category = np.isin(columns, list(self.encoding.levels))
        return np.where(is_category[None] & (codes == UNSEEN), np.nan, codes)

    def outliers(self) -> dict[Label, dict[str, float]]:
        """Describe the treatment of each column that held wild values in training."""
        limits, names = self.encoding.limits, self.encoding.names
        if limits is None:
            return {}
        keys = "gaps", "clipped", "low", "floor", "ceiling", "high"
        return {
            j if names is None else names[j]: dict(
                zip(keys, limits.counts[:, j].tolist() + limits.bounds[:, j].tolist(), strict=True)
            )
            for j in limits.treated.tolist()
        }

    def support_of(self, columns: np.ndarray) -> np.ndarray:
        """Return the mask of input columns behind some of the kernel's; -1 is padding."""
        support = np.zeros(self.encoding.n_columns, bool)
        support[self.source[columns[columns >= 0]]] = True
        return support

    def respelt(self, y: ArrayLike) -> ArrayLike:
        """Return true labels in the spelling of the classes, to compare them with answers."""
        assert self.classes is not None
        return targets.respelt(self.classes, y)

    def label(self, numbers: Array) -> np.ndarray:
        """Turn class numbers into the user's labels."""
        assert self.classes is not None
        return self.classes[numbers]


@functools.cache  # so that equal functions share a compiled program
def _on_treated(function: Callable[..., Array]) -> Callable[..., Array]:
    """Return the function of raw codes, whose wild values and gaps are yet to be treated."""

    def of_codes(
        model: PyTree, limits: tuple[Array, Array] | None, fill: Array | None, codes: Array
    ) -> Array:
        xp = namespace(codes)
        values = codes if limits is None else within(codes, *limits)
        values = values if fill is None else xp.where(xp.isnan(values), fill[None], values)
        return function(model, values)

    return of_codes
