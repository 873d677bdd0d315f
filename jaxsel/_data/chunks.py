"""Streams of ``(X, y)`` or ``(X, y, weights)``, for more rows than memory holds."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeAlias, TypeVar

from jaxsel._core.notices import naming
from jaxsel._core.types import ArrayLike
from jaxsel._data.matrix import MatrixLike

Chunk: TypeAlias = Sequence[MatrixLike | None]
Checked = TypeVar("Checked")


def read_chunks(
    chunks: Iterable[Chunk], check: Callable[[MatrixLike, ArrayLike, ArrayLike | None], Checked]
) -> Iterator[Checked]:
    """Yield ``check(X, y, weights)`` for each chunk; an error gives the chunk's number, from 0."""
    number = -1
    for number, chunk in enumerate(chunks):
        with naming(f"chunk {number}"):
            if not isinstance(chunk, tuple | list) or len(chunk) not in (2, 3):
                raise ValueError("it must be (X, y) or (X, y, weights).")
            X, y, weights = (*chunk, None)[:3]
            checked = check(X, y, weights)  # type: ignore[arg-type]
        yield checked
    if number < 0:
        raise ValueError("chunks is empty; a generator can be read only once.")
