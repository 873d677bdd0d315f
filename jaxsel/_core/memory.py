"""Refusing a job that cannot fit in memory."""

import contextlib
import functools
import pathlib
from collections.abc import Iterator

import numpy as np

from jaxsel._core.arrays import loaded
from jaxsel._core.types import DTypeLike

_ON_ANY_HOST = 2**26  # bytes, for which there is no need to ask the system
# Where Linux mounts each version of cgroups, and the file of the limit, by a line's controllers.
_CGROUP_LIMITS = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


def has_memory(n_elements: float, dtype: DTypeLike, *, on_host: bool = False) -> bool:
    """Tell whether a job's arrays leave room for the data and for temporaries."""
    needed = n_elements * np.dtype(dtype).itemsize
    return needed <= _available_bytes(needed, on_host) / 2


def require_memory(
    n_elements: float, dtype: DTypeLike, job: str, remedy: str, *, on_host: bool = False
) -> None:
    """Raise ``MemoryError`` unless `has_memory`."""
    if not has_memory(n_elements, dtype, on_host=on_host):
        needed = n_elements * np.dtype(dtype).itemsize
        available = _available_bytes(needed, on_host)
        raise MemoryError(
            f"{job} needs about {needed / 1e9:.3g} GB, over half of the "
            f"{'host' if on_host else 'device'}'s {available / 1e9:.3g} GB; {remedy}."
        )


def _available_bytes(needed: float, on_host: bool) -> int:
    # A process that only serves has neither a device nor `device_settings`.
    if tuning := loaded("jaxsel._core.tuning"):
        return tuning.available_bytes(on_host=on_host)
    return _ON_ANY_HOST if 2 * needed <= _ON_ANY_HOST else host_bytes()


@functools.cache
def host_bytes() -> int:
    """Return how much of the host's memory this process may use."""
    import psutil

    return min([psutil.virtual_memory().total, *cgroup_limits(pathlib.Path("/"))])


def cgroup_limits(root: pathlib.Path) -> Iterator[int]:
    """Yield the memory limits of this process's cgroup and of its ancestors, which all bind.

    A container may see its own group as the top one, so a folder that is missing is passed over.
    """
    try:
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for _, controllers, path in (line.split(":", 2) for line in lines):
        own = pathlib.PurePosixPath(path.lstrip("/"))
        for kind in _CGROUP_LIMITS.keys() & controllers.split(","):
            mount, name = _CGROUP_LIMITS[kind]
            for group in (own, *own.parents):
                with contextlib.suppress(ValueError, OSError):  # no limit is written as "max"
                    yield int((root / mount / group / name).read_text())
