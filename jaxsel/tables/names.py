"""The user's mappings from names, and what a wrong name may have meant."""

import difflib
from collections.abc import Iterable
from typing import Any, Protocol, runtime_checkable

from jaxsel._core.notices import warn
from jaxsel.tables.containers import as_frame
from jaxsel.tables.types import Label, TableLike

_MOST_NAMED = 5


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


def require_names(X: TableLike, trained: Iterable[str] | None, model: str) -> None:
    """Refuse a frame with other names than training had, in scikit-learn's words."""
    frame, expected = as_frame(X), None if trained is None else tuple(trained)
    labels = () if frame is None else tuple(frame.columns)
    names = labels if labels and all(isinstance(label, str) for label in labels) else None
    if names == expected:
        return
    if names is None:
        warn(f"X does not have valid feature names, but {model} was fitted with feature names")
    elif expected is None:
        warn(f"X has feature names, but {model} was fitted without feature names")
    else:
        raise ValueError(_difference(names, expected))


def _difference(names: tuple[str, ...], trained: tuple[str, ...]) -> str:
    message = "The feature names should match those that were passed during fit.\n"
    if set(names) == set(trained):
        return f"{message}Feature names must be in the same order as they were in fit.\n"
    for title, found in (
        ("unseen at fit time", set(names) - set(trained)),
        ("seen at fit time, yet now missing", set(trained) - set(names)),
    ):
        if found:
            shown = sorted(found)[:_MOST_NAMED] + ["..."] * (len(found) > _MOST_NAMED)
            message += f"Feature names {title}:\n" + "".join(f"- {name}\n" for name in shown)
    return message
