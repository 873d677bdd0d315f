"""The user's mappings from names, and what a wrong name may have meant."""

import difflib
from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

from jaxsel.estimators._inputs.types import Label


@runtime_checkable
class Keyed(Protocol):
    """A mapping, or a pandas Series."""

    def keys(self) -> Iterable[Label]: ...

    def __getitem__(self, key: Any, /) -> Any: ...


def as_dict(argument: str, given: Keyed) -> dict[Label, Any]:
    """Return a mapping's entries, and refuse a Series that repeats a name."""
    entries: dict[Label, Any] = {}
    for key in given.keys():  # noqa: SIM118 (a Series iterates over its values)
        if key in entries:
            raise ValueError(f"{argument} has several entries for {key!r}; give each name one.")
        entries[key] = given[key]
    return entries


def by_column(argument: str, given: Any, names: tuple[str, ...] | None) -> Any:
    """Put a Series by column name in the columns' order. Return anything else as it is."""
    if not isinstance(given, Keyed) or set(given.keys()).isdisjoint(names or ()):
        return given
    entries, columns = as_dict(argument, given), dict.fromkeys(names or ())
    for key in [key for key in entries if key not in columns][:1]:
        raise ValueError(f"{argument} has {key!r}, which is no column{nearest(key, columns)}")
    for name in [name for name in columns if name not in entries][:1]:
        raise ValueError(f"{argument} has no entry for {name!r}.")
    return [entries[name] for name in columns]


def nearest(wrong: Label, names: Iterable[Label]) -> str:
    """Return "; did you mean ...?" for the name most like a wrong one, whatever its case."""
    by_text = {str(name).lower(): name for name in names}
    found = difflib.get_close_matches(str(wrong).lower(), by_text, n=1, cutoff=0.5)
    return f"; did you mean {by_text[found[0]]!r}?" if found else "."
