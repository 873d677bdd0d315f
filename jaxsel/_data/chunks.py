"""Streams of ``(X, y)`` or ``(X, y, weights)``, for more rows than memory holds.

They are read once, so what a fit must know beforehand comes from a sample of bounded size.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias, TypeVar

import numpy as np
import scipy.sparse

from jaxsel._core.notices import naming
from jaxsel._core.types import ArrayLike
from jaxsel._data.matrix import MatrixLike

Chunk: TypeAlias = Sequence[MatrixLike | None]
# Arrays with the same rows, such as (X, y, weights). Each is a NumPy array or a CSR matrix.
Block: TypeAlias = tuple[Any, ...]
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


def first_rows(blocks: Iterator[Block], size: int) -> tuple[Block, Iterator[Block]]:
    """Return the first rows of a stream that can be read only once, and the whole stream."""
    head: list[Block] = []
    count = 0
    while count < size and (block := next(blocks, None)) is not None:
        count += block[0].shape[0]
        # A generator may refill the buffers that it has handed over.
        head.append(tuple(part.copy() for part in block) if count < size else block)
    last = _take(head[-1], slice(size - count + head[-1][0].shape[0]))
    return _join([*head[:-1], last]), itertools.chain(head, blocks)


def reservoir_sample(blocks: Iterator[Block], size: int) -> Block:
    """Return a uniform sample of a stream, in its order: the rows that draw the lowest numbers."""
    rng, parts, draws, cutoff = np.random.default_rng(0), [], np.empty(0), 1.0
    for block in itertools.chain(blocks, [None]):
        if block is not None:
            own = rng.random(block[0].shape[0])
            passes = np.flatnonzero(own < cutoff)
            parts.append(_take(block, passes))
            draws = np.concatenate([draws, own[passes]])
        if block is None or len(draws) > 1.5 * size:
            kept = np.sort(np.argsort(draws)[:size])
            parts, draws = [_take(_join(parts), kept)], draws[kept]
            cutoff = draws.max()
    return parts[0]


def _take(block: Block, rows: np.ndarray | slice) -> Block:
    return tuple(part[rows] for part in block)


def _join(blocks: Sequence[Block]) -> Block:
    return tuple(
        scipy.sparse.vstack(parts, format="csr")
        if any(map(scipy.sparse.issparse, parts))
        else np.concatenate(parts)
        for parts in zip(*blocks, strict=True)
    )
