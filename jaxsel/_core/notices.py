"""How jaxsel warns: at the user's line, once a fit, and without touching the process's filters.

``warnings.catch_warnings`` swaps a list that all threads share, so one thread can make another's
filters permanent. What a fit has said, or keeps quiet about, is held for the current thread here.
"""

import contextlib
import contextvars
import inspect
import warnings
from collections.abc import Iterator

_PASSED_OVER = {"jaxsel", "jax", "sklearn", "contextlib", "functools"}

_SAID = contextvars.ContextVar[set[str] | None]("said", default=None)
_QUIET = contextvars.ContextVar("quiet", default=False)


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the nearest line that is the user's, unless this fit has done so already."""
    said = _SAID.get()
    if _QUIET.get() or (said is not None and message in said):
        return
    if said is not None:
        said.add(message)
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in _PASSED_OVER:
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


@contextlib.contextmanager
def each_once() -> Iterator[None]:
    """Give each warning once, however many inner fits have cause for it. Also a decorator."""
    said = _SAID.get()
    token = _SAID.set(set() if said is None else said)
    try:
        yield
    finally:
        _SAID.reset(token)


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """Give none of jaxsel's own warnings."""
    token = _QUIET.set(True)
    try:
        yield
    finally:
        _QUIET.reset(token)


@contextlib.contextmanager
def naming(place: str) -> Iterator[None]:
    """Start the message of any error about the input with where it was found."""
    try:
        yield
    except (TypeError, ValueError) as error:
        kind = TypeError if isinstance(error, TypeError) else ValueError
        raise kind(f"{place}: {error}") from None
