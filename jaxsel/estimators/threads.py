"""Keeping BLAS to one thread while a kernel runs.

On a CPU, XLA calls LAPACK for factorisations. After each, OpenBLAS's threads spin for a while on
the cores that XLA's own threads then wait for. A fit's factorisations are many and small.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator

from threadpoolctl import ThreadpoolController

_LIMITING = threading.Lock()
_libraries = functools.cache(ThreadpoolController)


@contextlib.contextmanager
def one_blas_thread() -> Iterator[None]:
    """Limit BLAS, unless a fit that overlaps this one has.

    The limit may be the whole process's, and yet only the thread that set it can lift it.
    """
    with contextlib.ExitStack() as undo:
        if _LIMITING.acquire(blocking=False):
            undo.callback(_LIMITING.release)
            undo.enter_context(_libraries().select(user_api="blas").limit(limits=1))
        yield
