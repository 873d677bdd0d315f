"""A bounded sample of a stream of chunks."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import scipy.sparse

from jaxsel.estimators.base import Data


def first_rows(chunks: Iterator[Data], size: int) -> tuple[Data, Iterator[Data]]:
    """Return the first rows of a stream that can be read only once, and the whole stream."""
    head: list[Data] = []
    count = 0
    while count < size and (chunk := next(chunks, None)) is not None:
        head.append(chunk)
        count += len(chunk.weights)
        if count < size:  # a generator may refill the buffers that it has handed over
            head[-1] = _change(chunk, lambda part: part.copy())
    last = _change(head[-1], lambda part: part[: size - count + len(head[-1].weights)])
    return _join([*head[:-1], last]), itertools.chain(head, chunks)


def random_rows(chunks: Iterator[Data], size: int) -> Data:
    """Return a uniform sample of a stream, in its order: the rows that draw the lowest numbers."""
    rng, parts, draws, bar = np.random.default_rng(0), [], np.empty(0), 1.0
    for chunk in itertools.chain(chunks, [None]):
        if chunk is not None:
            own = rng.random(len(chunk.weights))
            passes = np.flatnonzero(own < bar)
            parts.append(_rows(chunk, passes))
            draws = np.concatenate([draws, own[passes]])
        if chunk is None or len(draws) > 1.5 * size:
            kept = np.sort(np.argsort(draws)[:size])
            parts, draws = [_rows(_join(parts), kept)], draws[kept]
            bar = draws.max()
    return parts[0]


def _rows(data: Data, rows: np.ndarray) -> Data:
    return _change(data, lambda part: part[rows])


def _change(data: Data, function: Callable[[Any], Any]) -> Data:
    return Data(codes=function(data.codes), y=function(data.y), weights=function(data.weights))


def _join(parts: Sequence[Data]) -> Data:
    codes = [part.codes for part in parts]
    sparse = any(map(scipy.sparse.issparse, codes))
    return Data(
        codes=scipy.sparse.vstack(codes, format="csr") if sparse else np.concatenate(codes),
        y=np.concatenate([part.y for part in parts]),
        weights=np.concatenate([part.weights for part in parts]),
    )
