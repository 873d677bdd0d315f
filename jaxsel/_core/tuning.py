"""Every choice that depends on the kind of device. They change an answer by rounding alone."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import numbers
from collections.abc import Iterator
from typing import Any

import jax

from jaxsel._core.devices import device_bytes
from jaxsel._core.jax_internals import default_device
from jaxsel._core.memory import host_bytes
from jaxsel._core.types import Result


@dataclasses.dataclass(frozen=True, kw_only=True)
class BlockSizes:
    """How much work to take at a time. A method derives any size of its own from these."""

    tile_elements: int  # of a tile of X, or of any other temporary that a loop builds in parts
    batch_elements: int  # of working memory, over the vmap elements that run together
    fetch_columns: int  # Gram columns that a pass over X yields almost for free
    longest_chain: int  # of terms that a product adds one after another, within a tile
    longest_scan: int  # of cheap steps, past which a scan is cut into parallel stretches
    branches: bool  # whether a branch, at which a GPU waits for the host, is worth a small saving

    @property
    def gram_tile_elements(self) -> int:
        """The size of a tile for a Gram matrix, which on a CPU is worth leaving the cache for."""
        return self.tile_elements * by_device(cpu=4, accelerator=1)


# A CPU's tiles must stay in cache. An accelerator wants few large launches, and few predicates
# sent to the host; its sizes are reasoned from that, not measured.
_KINDS = {
    "cpu": BlockSizes(
        tile_elements=2**19,
        batch_elements=2**19,
        fetch_columns=32,
        longest_chain=2**62,
        longest_scan=2**30,
        branches=True,
    ),
    "accelerator": BlockSizes(
        tile_elements=2**26,
        batch_elements=2**31,  # as many as int32 can index
        fetch_columns=64,
        longest_chain=256,
        longest_scan=64,
        branches=False,
    ),
}
_MOST_OPERATIONS = {"cpu": 1e13, "accelerator": 1e15}
# The most of the memory that each size may take. A batch's size is a rough count, and the data may
# take half; of a tile, several copies are alive at once.
_SHARES = {"batch_elements": 1 / 6, "tile_elements": 1 / 64}

Settings = frozenset[tuple[str, Any]]
# Unlike a plain thread-local value, this is part of the key of every jit, the user's included.
SETTINGS = jax.make_user_context(default_value=frozenset())


@contextlib.contextmanager
def device_settings(
    *,
    like: str | None = None,
    memory_bytes: float | None = None,
    most_operations: float | None = None,
    **sizes: int,
) -> Iterator[None]:
    """Return a context that overrides the limits on memory and work, and the block sizes.

    It holds for the current thread, so ``n_jobs`` workers do not inherit it, and it keeps what an
    enclosing one set. Put it outside ``jit`` and ``grad``. Each setting compiles programs of its
    own.

    Parameters
    ----------
    like : {"cpu", "accelerator"}, optional
        Whose block sizes to start from. By default, those of the device that holds X.
    memory_bytes : float, optional
        The memory to plan for. Blocks shrink to fit, and a job whose arrays would take over half
        of it raises ``MemoryError``. A search that a criterion ends is checked again each time that
        it outgrows its arrays. On a CPU the default is the host's memory, or the limit of the
        process's cgroup if that is lower. On an accelerator it is what JAX may allocate, usually
        75% of the card, even if other processes share the card.
    most_operations : float, optional
        `jaxsel.FoBaCovariance`, and FoBa with ``start="full"``, raise ``ValueError`` if they
        foresee more arithmetic than this. By default it is 1e13 on a CPU and 1e15 on an
        accelerator.
    **sizes : int
        Any of the block sizes below. Their names may change between releases.

    Returns
    -------
    context manager

    Notes
    -----
    A CPU's block sizes keep its work in cache. An accelerator's aim at few, large operations.

    ================== ================================================== ====== ===========
    Size               What it bounds                                     CPU    Accelerator
    ================== ================================================== ====== ===========
    ``batch_elements`` Working memory of the fits that run together       2¹⁹    2³¹
    ``tile_elements``  A tile of X, or any temporary built in parts       2¹⁹    2²⁶
    ``longest_chain``  Terms that a product adds one after another        a tile 256
    ``fetch_columns``  Gram columns from one pass over X                  32     64
    ``longest_scan``   Steps of a CRF's chain that run one after another  all    64
    ``branches``       Whether a step may branch to skip work             True   False
    ================== ================================================== ====== ===========

    Unless you set them, ``batch_elements`` is cut down to a sixth of the memory and
    ``tile_elements`` to 1/64 of it, each rounded down to a power of two. With ``jax_enable_x64``,
    an element counts as 8 bytes. A wide X of 64 tiles or more yields twice ``fetch_columns``. All
    other sizes follow from these, or from the kind of device.

    Block sizes, and so the card and the memory limit, change an answer by rounding alone. That
    changes a selection only where two candidates all but tie, or a score lies at a threshold. The
    rest of that path may then differ.

    Examples
    --------
    >>> import numpy as np
    >>> from jaxsel import anytime
    >>> with device_settings(like="accelerator", memory_bytes=8e9, fetch_columns=128):
    ...     path = anytime.fit(np.eye(4), np.array([0.0, 0.0, 5.0, 0.0]), max_steps=1)
    >>> path.order.tolist()
    [2]
    """
    given: dict[str, object] = {name: _checked(name, size) for name, size in sizes.items()}
    if like is not None:
        if like not in list(_KINDS):
            raise ValueError(f"like must be one of {list(_KINDS)}, not {like!r}.")
        given["like"] = like
    for name, limit in {"memory_bytes": memory_bytes, "most_operations": most_operations}.items():
        if limit is not None:
            if not (isinstance(limit, numbers.Real) and 1 <= float(limit) < math.inf):
                raise ValueError(f"{name} must be a positive number, not {limit!r}.")
            given[name] = int(limit)
    with SETTINGS(frozenset((dict(SETTINGS.value) | given).items())):
        yield


def _checked(name: str, size: int) -> int:
    defaults = dataclasses.asdict(_KINDS["cpu"])
    if name not in defaults:
        raise TypeError(f"{name!r} is not a block size; these are {list(defaults)}.")
    if isinstance(defaults[name], bool):
        if size not in (True, False):
            raise ValueError(f"{name} must be True or False, not {size!r}.")
        return bool(size)
    if not isinstance(size, numbers.Integral) or size < 1:
        raise ValueError(f"{name} must be an integer of at least 1, not {size!r}.")
    return int(size)


def available_bytes(*, on_host: bool = False) -> int:
    """Return the memory to plan for."""
    given = dict(SETTINGS.value).get("memory_bytes")
    return given or (host_bytes() if on_host else device_bytes(default_device()))


def require_time(operations: float, job: str, remedy: str) -> None:
    """Raise ``ValueError`` for a job whose arithmetic grows so fast that it would seem to hang."""
    most = dict(SETTINGS.value).get("most_operations") or _MOST_OPERATIONS[_device_kind()]
    if operations > most:
        raise ValueError(
            f"{job} needs about {operations:.1e} operations, over the limit of {most:.1e}; "
            f"{remedy}. To wait for it, raise most_operations in jaxsel.device_settings."
        )


def _device_kind() -> str:
    return "cpu" if default_device().platform == "cpu" else "accelerator"


def has_float64() -> bool:
    """Tell whether the default device computes in float64."""
    return default_device().platform in ("cpu", "gpu", "cuda", "rocm")


def by_device(*, cpu: Result, accelerator: Result) -> Result:
    """Return the value for the kind of device that the block sizes are for."""
    return cpu if dict(SETTINGS.value).get("like", _device_kind()) == "cpu" else accelerator


def block_sizes() -> BlockSizes:
    """Return the block sizes for the default device, which within a kernel is that of X."""
    room = available_bytes() // jax.dtypes.canonicalize_dtype(float).itemsize
    return _block_sizes(_device_kind(), room, SETTINGS.value)


@functools.lru_cache(maxsize=64)
def _block_sizes(kind: str, room: int, settings: Settings) -> BlockSizes:
    given = dict(settings)
    sizes = dataclasses.asdict(_KINDS[given.get("like", kind)])
    for name, share in _SHARES.items():
        # A power of two, so that cards of nearly one size get the same programs and rounding.
        sizes[name] = min(sizes[name], 2 ** int(math.log2(max(share * room, 1))))
    return BlockSizes(**{name: given.get(name, size) for name, size in sizes.items()})
