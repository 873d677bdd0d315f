"""The edges that a user puts in a graph or keeps out of it, from pairs of columns."""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple, Self, TypeAlias, cast

import numpy as np

from jaxsel._core.sizes import Bounded
from jaxsel._models.gaussian import pair_of
from jaxsel.tables.containers import as_frame
from jaxsel.tables.features import listed_entries, warn_if_also_a_label
from jaxsel.tables.names import Keyed
from jaxsel.tables.table import Table
from jaxsel.tables.types import Columns, Label

# One pair of columns, by name or position, or any number of them.
Pairs: TypeAlias = Iterable[Columns] | None


class KnownEdges(NamedTuple):
    """Two masks over all pairs of columns, in the kernel's order."""

    always: np.ndarray
    exclude: np.ndarray

    @classmethod
    def resolve(cls, table: Table, always: Pairs, exclude: Pairs) -> Self:
        """Check an estimator's parameters against its columns."""
        known = cls(_mask("always", always, table), _mask("exclude", exclude, table))
        for edge in np.flatnonzero(known.always & known.exclude)[:1]:
            raise ValueError(f"{describe_edge(table, edge)} is in both always and exclude.")
        return known

    def within(self, allowed: np.ndarray) -> Self:
        """Exclude all edges but a mask's, even forced ones."""
        return type(self)(self.always & allowed, self.exclude | ~allowed)

    def kernel_options(self) -> dict[str, Bounded | np.ndarray]:
        """Return both as data. Without its bound, a traced mask would need room for every pair."""
        always = Bounded(value=self.always, bound=int(self.always.sum()))
        return {"always": always, "exclude": self.exclude}


def edges_among(is_node: np.ndarray) -> np.ndarray:
    """Return the mask of the edges that have both ends among some columns."""
    return np.logical_and(*is_node[np.array(np.triu_indices(len(is_node), 1))])


def describe_edge(table: Table, edge: int) -> str:
    """Name an edge for a message."""
    return f"the edge {tuple(map(table.features.name, pair_of(edge, len(table.source))))}"


def _mask(argument: str, given: Pairs, table: Table) -> np.ndarray:
    ends = [end for pair in _pairs(argument, given) for end in pair]
    i, j = table.features.numbers_of(argument, ends).reshape(-1, 2).T
    warn_if_also_a_label(argument, ends, table.encoding)
    for column in i[i == j][:1]:
        raise ValueError(
            f"{argument} pairs {table.encoding.describe(column)} with itself; an edge joins two "
            "columns, and the diagonal is always in."
        )
    is_listed = np.zeros((len(table.source),) * 2, bool)
    is_listed[i, j] = is_listed[j, i] = True
    return is_listed[np.triu_indices(len(is_listed), 1)]


def _pairs(argument: str, given: Pairs) -> list[list[Label]]:
    if isinstance(given, Iterator):  # all but the first to read it would find it empty
        raise ValueError(f"{argument} is an iterator, which can be read only once; make it a list.")
    if as_frame(given) is not None:  # which would be read by columns
        raise ValueError(f"{argument} is a frame; give its rows as pairs, as to_numpy() does.")
    entries = [] if given is None else listed_entries(cast(Columns, given))
    # Two keys of a mapping are not the ends of one edge.
    if _is_pair(entries) and not isinstance(given, Keyed):
        return [entries]
    for entry in [entry for entry in entries if not _is_pair(listed_entries(entry))][:1]:
        raise ValueError(
            f"{argument} holds {entry!r}, which is not a pair of columns; in a graph it takes "
            "edges, such as [('a', 'b'), ('a', 'c')]."
        )
    return [*map(listed_entries, entries)]


def _is_pair(ends: list[Label]) -> bool:
    return len(ends) == 2 and all(
        isinstance(end, str) or (isinstance(end, Hashable) and not isinstance(end, bool | Iterable))
        for end in ends
    )
