"""Clocks, memory, and the machine's own rates."""

import platform
import resource
import statistics
import sys
import time

import jax
import jax.numpy as jnp
import numpy as np


def timed(run):
    """Return the seconds that a call takes to finish, and its result."""
    start = time.perf_counter()
    result = jax.block_until_ready(run())
    return time.perf_counter() - start, result


def warm_time(run, *, repeats=9, patience=8.0, seconds=None):
    """Return the median time of repeated calls, stopping early once patience has run out."""
    times, end = [], time.perf_counter() + patience
    while len(times) < repeats and (not times or time.perf_counter() < end):
        elapsed, result = timed(run)
        times.append(elapsed if seconds is None else seconds(result))
    return statistics.median(times)


def peak_host_bytes():
    """Return the most memory that this process has held."""
    try:  # on Linux, getrusage also counts what the parent held before exec
        with open("/proc/self/status") as status:
            return 1024 * next(int(line.split()[1]) for line in status if line.startswith("VmHWM"))
    except (OSError, StopIteration):
        unit = 1 if sys.platform == "darwin" else 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def rates(dtype):
    """Return the bytes a second of a matrix-vector product, and the flops of a matrix product."""
    on_cpu, product = (
        jax.default_backend() == "cpu",
        jax.jit(jnp.matmul, static_argnames="precision"),
    )
    # The stream must dwarf every cache, and on an accelerator the time of a launch too.
    side, rows = (1536, 2**14) if on_cpu else (8192, 2**17)
    wide, square = jnp.ones((rows, 8192), dtype), jnp.ones((side, side), dtype)

    def best(a, b):
        calls = [lambda: product(a, b, precision="default" if on_cpu else "highest")]
        calls += [lambda: np.asarray(a) @ np.asarray(b)] if on_cpu else []
        return min(timed(call)[0] for call in calls for _ in range(5))

    return wide.nbytes / best(wide[:, 0], wide), 2 * side**3 / best(square, square)


def processor():
    """Return the name of the host's processor."""
    try:
        with open("/proc/cpuinfo") as info:
            return next(line.split(":")[1].strip() for line in info if "model name" in line)
    except (OSError, StopIteration):
        return platform.processor()
