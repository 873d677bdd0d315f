"""How a fit uses a CPU's cores, beyond what XLA does within each operation."""

import contextlib
import functools
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
from joblib import cpu_count
from threadpoolctl import ThreadpoolController

from jaxsel._core.compiling import with_present_settings
from jaxsel._core.jax_internals import settings_for_a_thread
from jaxsel._core.tuning import available_bytes, by_device
from jaxsel._core.types import Result

Item = TypeVar("Item")

# Of the data of all calls that run at once. On larger data each operation fills the cores itself.
_MOST_SHARED_BYTES, _MOST_SHARE_OF_MEMORY = 2**27, 1 / 32
_LIMITING = threading.Lock()
_libraries = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS, unless a fit that overlaps this one has.

    XLA calls LAPACK for a fit's many small factorisations. After each, OpenBLAS's threads would
    spin for a while on the cores that XLA's own threads then wait for.

    The limit may be the whole process's, so that NumPy in another thread has it too. Only the
    thread that set it can lift it, so a fit that outlasts that one goes on without the limit.
    """
    with contextlib.ExitStack() as undo:
        if _LIMITING.acquire(blocking=False):
            undo.callback(_LIMITING.release)
            undo.enter_context(_libraries().select(user_api="blas").limit(limits=1))
        yield


def n_threads(n_bytes: int) -> int:
    """Return how many calls that each work on so many bytes should run at once.

    joblib's count of cores heeds a container's quota, and ``LOKY_MAX_CPU_COUNT``.
    """
    room = min(_MOST_SHARED_BYTES, available_bytes() * _MOST_SHARE_OF_MEMORY)
    return by_device(cpu=min(cpu_count(), max(int(room // n_bytes), 1)), accelerator=1)


def across_cores(
    call: Callable[[Item], Result], items: Sequence[Item], threads: int
) -> Generator[Result, None, None]:
    """Yield, in order, what one compiled program gives for each item.

    Small steps keep only one core busy, and JAX runs the calls of one thread one after another.
    """
    # The first call compiles here, so that errors and warnings are the caller's, and runs on.
    first = call(items[0])

    @with_present_settings
    def result_of(number: int) -> Result:
        return jax.block_until_ready(call(items[number]) if number else first)

    with ThreadPoolExecutor(threads, initializer=settings_for_a_thread()) as pool:
        yield from pool.map(result_of, range(len(items)))
