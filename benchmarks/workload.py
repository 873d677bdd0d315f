"""What a row of the speed table consists of."""

import dataclasses
from collections.abc import Callable
from typing import Any

SIZES = ("small", "table", "accelerator")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Answer:
    """What is compared between implementations, outside the timing."""

    loss: float  # lower is better, and positive
    support: Any = None  # a list of the features chosen


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contender:
    """One implementation. A peer whose `run` raises ImportError is skipped."""

    run: Callable[[], Any]  # the timed call
    answer: Callable[[Any], Answer]  # of what `run` returned
    same_algorithm: bool = False  # so the supports must be equal, not only the losses close
    seconds: Callable[[Any], float] | None = None  # for a peer in another process that times itself


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    """A workload at one shape, with its data. Build it under the dtype's x64 setting."""

    input_bytes: int
    fit: Contender | None  # the estimator, on NumPy input
    kernel: Callable[[], Contender]  # puts the data on the device when called
    peers: dict[str, Contender]
    # What the job cannot avoid: bytes streamed from memory, and operations in matrix products.
    floor_bytes: float
    floor_flops: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
    """A job, at each of `SIZES`. A shape with the keys n and p can be grown along them."""

    name: str
    shapes: dict[str, dict[str, int]]
    build: Callable[..., Case]  # (dtype, **shape); raises FileNotFoundError without its data
    dtype: str = "float64"
    targets: dict[str, float] = dataclasses.field(default_factory=dict)  # "peer" or "peer, kernel"
