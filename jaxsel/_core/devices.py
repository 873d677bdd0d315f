"""Which device a job runs on, and how much memory that has."""

import contextlib
import functools
import pathlib
from collections.abc import Callable, Iterator
from typing import ParamSpec

import jax
import psutil

from jaxsel._core.jax_internals import default_device, devices_of
from jaxsel._core.types import PyTree, Result

Arguments = ParamSpec("Arguments")

_UNKNOWN_CARD_BYTES = 2**33
# Where Linux mounts each version of cgroups, and the file of the limit, by a line's controllers.
_CGROUP_LIMITS = {
    "": ("sys/fs/cgroup", "memory.max"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes"),
}


def on_device_of(tree: PyTree) -> contextlib.AbstractContextManager[object]:
    """Return a context whose default device is the one to which JAX will send these arguments."""
    held = next(filter(None, map(devices_of, jax.tree.leaves(tree))), ())
    if not held or default_device() in held:
        return contextlib.nullcontext()
    return jax.default_device(min(held, key=lambda device: device.id))


def following_arguments(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a function with the block sizes and the memory of the device that holds its arguments."""

    @functools.wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        with on_device_of((args, kwargs)):
            return function(*args, **kwargs)

    return call


@functools.cache
def device_bytes(device: jax.Device) -> int:  # type: ignore[name-defined]
    """Return how much memory this process may use on a device."""
    if device.platform == "cpu":
        return host_bytes()
    # Some allocators keep no figures. JAX's usual one would take three quarters of the card.
    card = getattr(device, "device_memory_bytes_limit", 0) or _UNKNOWN_CARD_BYTES
    return (device.memory_stats() or {}).get("bytes_limit") or card * 3 // 4


@functools.cache
def host_bytes() -> int:
    """Return how much of the host's memory this process may use."""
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
