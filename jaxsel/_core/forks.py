"""What a forked process inherits and cannot use: JAX's runtime, and locks that a thread held.

A fork copies only the calling thread. Work sent to a runtime whose threads are gone waits for ever.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator

_inherits_runtime = False
_checking = threading.RLock()


def _after_fork() -> None:
    global _inherits_runtime, _checking
    # JAX's own way to ask would take a lock. `tests/serving/` fails if this name should change.
    _inherits_runtime = bool(getattr(sys.modules.get("jax._src.xla_bridge"), "_backends", None))
    _checking = threading.RLock()


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(after_in_child=_after_fork)


def require_own_runtime() -> None:
    """Refuse to use a device in a process that was forked after JAX had started."""
    if _inherits_runtime:
        raise RuntimeError(
            "this process was forked after JAX had started, and JAX would hang in it. Fitted "
            "estimators still predict on NumPy arrays and frames. To fit, start workers with "
            "multiprocessing.get_context('spawn') or 'forkserver', or fork before JAX first runs."
        )


@contextlib.contextmanager
def one_thread_at_a_time() -> Iterator[None]:
    """Guard calls that swap the process's warning filters, as pandas's and scikit-learn's do.

    Two that overlap would leave their filters behind.
    """
    with _checking:
        yield
