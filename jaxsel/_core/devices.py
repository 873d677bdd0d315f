"""Which device a job runs on, and how much memory that has."""

import contextlib
import functools
from collections.abc import Callable

import jax

from jaxsel._core.forks import require_own_runtime
from jaxsel._core.jax_internals import default_device, devices_of
from jaxsel._core.memory import host_bytes
from jaxsel._core.types import Arguments, PyTree, Result

_UNKNOWN_CARD_BYTES = 2**33


def on_device_of(tree: PyTree) -> contextlib.AbstractContextManager[object]:
    """Return a context whose default device is the one to which JAX will send these arguments."""
    require_own_runtime()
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
