"""The user's names for groups, costs and fixed features, turned into numbers."""

import dataclasses
import functools
import numbers
from collections.abc import Iterable, Mapping
from typing import Any, Self, TypedDict

import numpy as np

from jaxsel._core.checks import check_always_and_exclude, check_costs, check_mask
from jaxsel._core.notices import warn
from jaxsel._core.types import DTypeLike
from jaxsel.tables.encoding import Encoding
from jaxsel.tables.levels import in_order
from jaxsel.tables.names import Keyed, as_dict, by_column, nearest
from jaxsel.tables.types import ByLabel, Columns, Grouping, Label


class KernelOptions(TypedDict):
    """The arguments by which every kernel learns how its columns make features."""

    groups: np.ndarray | None
    always: np.ndarray
    exclude: np.ndarray


@dataclasses.dataclass(frozen=True, kw_only=True)
class Features:
    """Input columns in numbered groups. Without ``groups``, group j is column j, labelled j."""

    labels: np.ndarray
    of_column: np.ndarray
    members: np.ndarray  # all columns, by group and then as the user listed them
    always: np.ndarray
    exclude: np.ndarray
    column_names: tuple[str, ...] | None
    n_listed: int  # groups that take a cost; columns outside them, free or excluded, follow
    grouped: bool

    @classmethod
    def resolve(
        cls, encoding: Encoding, groups: Grouping | None, always: Columns, exclude: Columns
    ) -> Self:
        """Check an estimator's parameters against its data."""
        p, names = encoding.n_columns, encoding.names
        labels: np.ndarray | list[Label]
        if groups is None:
            labels = of_column = members = np.arange(p)
        elif isinstance(groups, Mapping):
            labels, of_column, members = _from_mapping(groups, encoding)
        else:
            labels, of_column = _from_labels(groups, encoding)
            members = np.argsort(of_column, kind="stable")

        named = {} if groups is None else {label: g for g, label in enumerate(labels)}
        free = column_mask("always", always, encoding, named, of_column)
        barred = column_mask("exclude", exclude, encoding, named, of_column)
        check_always_and_exclude(free, barred, p)
        # A column that a mapping leaves out is a group of its own.
        is_priced = (of_column < 0) & ~(free | barred)
        outside = np.concatenate([*map(np.flatnonzero, (is_priced, (of_column < 0) & ~is_priced))])
        n_listed = len(labels) + int(is_priced.sum())
        if groups is not None:
            of_column[outside] = len(labels) + np.arange(len(outside))
            own = [int(j) if names is None else names[j] for j in outside]
            labels = label_array([*labels, *(("column", x) if x in named else x for x in own)])
            members = np.concatenate([members, outside])
        return cls(
            labels=np.asarray(labels),
            of_column=of_column,
            members=members,
            always=free,
            exclude=barred,
            column_names=names,
            n_listed=n_listed,
            grouped=groups is not None,
        )

    @property
    def on_offer(self) -> np.ndarray:
        """The mask of the groups that have a column to buy."""
        return np.bincount(self.of_column, ~(self.always | self.exclude), len(self.labels)) > 0

    def columns_of(self, group: int) -> np.ndarray:
        """Return a group's input columns."""
        if not self.grouped:
            return np.array([group])
        return self.members[self.of_column[self.members] == group]

    def label(self, group: int) -> Label:
        """Return a group's label as a plain Python value."""
        return self.labels[group : group + 1].tolist()[0]

    def name(self, group: int) -> Label:
        """Return what people call a group: its label, or a lone column's name."""
        if self.grouped or self.column_names is None:
            return self.label(group)
        return self.column_names[group]

    def request(self, group: int, free_part: bool) -> tuple[Label, np.ndarray]:
        """Return the label under which a group, or its free part, is asked for, and its columns."""
        label, columns = self.label(group), self.columns_of(group)
        if free_part and not (free := self.always[columns]).all():
            return ("always", label), columns[free]
        return label, columns

    @functools.cached_property
    def columns_by_key(self) -> dict[Label, np.ndarray]:
        """The columns that each valid key of one case's values stands for."""
        keys: dict[Label, np.ndarray] = {
            name: np.array([j]) for j, name in enumerate(self.column_names or ())
        }
        with_free_part = np.unique(self.of_column[self.always]).tolist()
        keys.update(self.request(group, True) for group in with_free_part)
        keys.update(self.request(group, False) for group in range(len(self.labels)))
        return keys

    def numbers_of(self, argument: str, listed: Iterable[Label]) -> np.ndarray:
        """Return the numbers of some groups, given their labels or names."""
        groups, entries = range(len(self.labels)), list(listed)
        number = {key: g for g in groups for key in (self.label(g), self.name(g))}
        for entry in [entry for entry in entries if entry not in number][:1]:
            hint = nearest(entry, number)
            raise ValueError(
                f"{argument} holds {entry!r}, which is no feature's label or name{hint}"
            )
        return np.array([number[entry] for entry in entries], int)

    def group_numbers(self) -> dict[Label, int]:
        """Return the group that each column's name and each group's label stands for."""
        by_column = dict(zip(self.column_names or (), self.of_column.tolist(), strict=False))
        return by_column | {label: g for g, label in enumerate(self.labels.tolist())}

    def support_of(self, groups: np.ndarray) -> np.ndarray:
        """Return the mask of the columns that come with some groups, or are always in."""
        return (np.isin(self.of_column, groups) & ~self.exclude) | self.always

    def kernel_options(self, source: np.ndarray) -> KernelOptions:
        """Return a kernel's groups, always and exclude, given the source of its columns."""
        lone = not self.grouped and len(source) == len(self.of_column)
        return {
            "groups": None if lone else self.of_column[source],
            "always": np.flatnonzero(self.always[source]),
            "exclude": np.flatnonzero(self.exclude[source]),
        }

    def costs(self, costs: ByLabel | None, dtype: DTypeLike) -> np.ndarray:
        """Return one cost a group. Groups that cannot be bought need none, and get 1."""
        count, optional = len(self.labels), self.on_offer
        if isinstance(costs, Keyed):
            costs = self._costs_by_label(as_dict("costs", costs), optional)
        try:
            costs = np.asarray(1 if costs is None else costs, dtype)
        except (TypeError, ValueError):
            raise ValueError(f"costs must be numbers, not {costs!r}.") from None
        if costs.shape not in ((), (self.n_listed,)):
            check_costs(costs, self.n_listed, dtype)
        if costs.ndim:
            costs = np.pad(costs, (0, count - self.n_listed))
        names = self.labels if self.grouped else self.column_names
        shown = names.tolist() if isinstance(names, np.ndarray) else names
        return check_costs(np.where(optional, costs, 1), count, dtype, shown)

    def _costs_by_label(self, given: dict[Label, float], optional: np.ndarray) -> list[float]:
        keys = [(self.name(group), self.label(group)) for group in range(len(self.labels))]
        known = dict.fromkeys(key for both in keys for key in both)
        for key in [key for key in given if key not in known][:1]:
            hint = nearest(key, known)
            raise ValueError(f"costs has an entry for {key!r}, which is no group's label{hint}")
        for (name, label), needed in zip(keys, optional, strict=True):
            if needed and name not in given and label not in given:
                raise ValueError(f"costs has no entry for {name!r}.")
            if name != label and name in given and label in given:
                raise ValueError(f"costs has several entries for {name!r}: also as {label!r}.")
        return [given.get(name, given.get(label, 1)) for name, label in keys[: self.n_listed]]


def label_array(labels: list[Label]) -> np.ndarray:
    """Hold labels in an array without changing any."""
    if all(type(label) is int for label in labels):
        return np.array(labels, int)
    return np.fromiter(labels, object, len(labels))


def _plain(label: Label) -> Label:
    return label.item() if isinstance(label, np.generic) else label


def _from_labels(groups: Any, encoding: Encoding) -> tuple[list[Label], np.ndarray]:
    groups = by_column("groups", groups, encoding.names)
    if isinstance(groups, str) or not isinstance(groups, Iterable):
        raise ValueError(f"groups must be one label a column, or a mapping, not {groups!r}.")
    given = groups.tolist() if hasattr(groups, "tolist") else [_plain(label) for label in groups]
    if len(given) != encoding.n_columns:
        raise ValueError(
            f"groups has {len(given)} labels, but there are {encoding.n_columns} columns."
        )
    for column, label in enumerate(given):
        if isinstance(label, list | set | np.ndarray):
            raise ValueError("groups must be one label a column, or a mapping of names to columns.")
        if label is None or label != label:
            raise ValueError(f"groups[{column}] is {label}; every column needs a label.")
    labels = in_order(set(given))
    number = {label: g for g, label in enumerate(labels)}
    return labels, np.array([number[label] for label in given])


def _from_mapping(
    groups: Mapping[Label, Columns], encoding: Encoding
) -> tuple[list[Label], np.ndarray, np.ndarray]:
    labels, of_column = [_plain(label) for label in groups], np.full(encoding.n_columns, -1)
    position, members = _positions(encoding), []
    for g, (label, listed) in enumerate(groups.items()):
        columns = [
            _column(f"groups[{label!r}]", x, position, encoding) for x in listed_entries(listed)
        ]
        if not columns:
            raise ValueError(f"groups[{label!r}] is empty.")
        for column in columns:
            if of_column[column] >= 0:
                raise ValueError(
                    f"{encoding.describe(column)} is in both {labels[of_column[column]]!r} "
                    f"and {label!r}; groups must not overlap."
                )
            of_column[column] = g
        members += columns
    return labels, of_column, np.array(members, int)


def column_mask(
    argument: str,
    given: Columns,
    encoding: Encoding,
    groups: dict[Label, int],
    of_column: np.ndarray,
) -> np.ndarray:
    """Read a mask, or a list of column indices, column names and group names.

    An integer is a position. If it is also the label of another column or group, that brings a
    warning.
    """
    if (mask := as_mask(argument, given, encoding.names, encoding.n_columns)) is not None:
        return mask
    mask, position = np.zeros(encoding.n_columns, bool), _positions(encoding)
    for entry in [] if given is None else listed_entries(given):
        if not isinstance(entry, numbers.Integral) and entry not in position and entry in groups:
            mask |= of_column == groups[entry]
            continue
        mask[column := _column(argument, entry, position, encoding, groups)] = True
        if entry in groups and np.flatnonzero(of_column == groups[entry]).tolist() != [column]:
            warn(
                f"{argument} holds {entry!r}, which is read as the column at position {column}, "
                "not as the group of that label; for the group, list its columns."
            )
    return mask


def as_mask(
    argument: str, given: Columns, names: tuple[str, ...] | None, n_columns: int
) -> np.ndarray | None:
    """Return a mask of the columns, if booleans are what was given."""
    entries = listed_entries(list(given.values()) if isinstance(given, Mapping) else given)
    if entries and all(isinstance(entry, bool) for entry in entries):
        ordered = listed_entries(by_column(argument, given, names))
        return check_mask(argument, np.array(ordered), n_columns)
    return None


def listed_entries(listed: Columns) -> list[Label]:
    """Return one label, or any collection of them, as a list of plain Python values."""
    if hasattr(listed, "tolist"):
        listed = listed.tolist()
    if isinstance(listed, str) or not isinstance(listed, Iterable):
        return [_plain(listed)]
    return [_plain(entry) for entry in listed]


def _positions(encoding: Encoding) -> dict[Label, int]:
    return {name: j for j, name in enumerate(encoding.names or ())}


def _column(
    argument: str,
    entry: Label,
    position: dict[Label, int],
    encoding: Encoding,
    groups: Iterable[Label] = (),
) -> int:
    if entry in position:
        return position[entry]
    if type(entry) is not int:
        hint = nearest(entry, [*position, *groups])
        raise ValueError(f"{argument} holds {entry!r}, which is no column's name or index{hint}")
    if not 0 <= entry < encoding.n_columns:
        raise ValueError(
            f"{argument} holds {entry}, but indices run from 0 to {encoding.n_columns - 1}."
        )
    warn_if_also_a_label(argument, [entry], encoding)
    return entry


def warn_if_also_a_label(argument: str, entries: Iterable[Label], encoding: Encoding) -> None:
    """Warn of a position that a frame with integer labels gives to another of its columns."""
    labels: dict[Label, Label] = {label: j for j, label in enumerate(encoding.numbers or ())}
    for entry in [entry for entry in entries if labels.get(entry, entry) != entry][:1]:
        warn(
            f"{argument} holds {entry}, which is read as a position, not as the label of a "
            "column; to be clear, name the columns with strings."
        )
