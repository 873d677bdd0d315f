"""The one loop that runs every method."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable
from typing import Generic

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import is_traced
from jaxsel._core.batching import in_bounded_batches
from jaxsel._core.branching import loop_while, repeat, repeat_while
from jaxsel._core.compiling import compiled
from jaxsel._core.jax_internals import is_outermost
from jaxsel._core.pytree import Record
from jaxsel._core.tuning import by_device
from jaxsel._core.types import PyTree, State

Progress = Callable[[int, int], None]

_QUICK_SECONDS = 0.1  # after a call as short as this, more chunks pass before the next report


class Method(Record, Generic[State]):
    """A problem's data, with the ``init`` and ``step`` that solve it.

    Steps run in scans of fixed length, which an accelerator executes without asking the host and
    which ``vmap`` batches without copying the state. So a step must change nothing when the state
    is not `ready` for one.
    """

    def init(self) -> State:
        """Return the state before the first step."""
        raise NotImplementedError

    def step(self, state: State) -> State:
        """Take one step, or none if the state is not `ready`."""
        raise NotImplementedError

    def running(self, state: State) -> jax.Array:
        """Tell whether there is work left."""
        raise NotImplementedError

    def progress(self, state: State) -> tuple[jax.Array, jax.Array | int]:
        """Return the work done and its expected total."""
        raise NotImplementedError

    def finish(self, state: State) -> PyTree:
        """Turn the last state into the result."""
        return state

    @property
    def may_stall(self) -> bool:
        """Whether a step can find that it lacks something, which `refill` must then get."""
        return False

    def ready(self, state: State) -> jax.Array:
        """Tell whether a step would do any work."""
        return self.running(state)

    def refill(self, state: State) -> State:
        """Make a stalled state ready."""
        return state

    @property
    def chunk_steps(self) -> int:
        """The number of steps in one scan."""
        if self.may_stall:  # a stalled step is wasted, and so are those after it in its scan
            return by_device(cpu=2, accelerator=16)
        return by_device(cpu=32, accelerator=64)

    @property
    def most_steps(self) -> int | None:
        """A bound on the number of steps, where one is known."""
        return None

    @property
    def scratch_size(self) -> int:
        """How many numbers a step's temporaries hold, beside the state."""
        return 0

    @property
    def work(self) -> int:
        """Roughly how many numbers a long run computes, which sets only the compiler's effort."""
        return 0


def run(method: Method, *, progress: Progress | None = None) -> PyTree:
    """Run a method until it stops. No derivative flows through the loop.

    Parameters
    ----------
    method : Method
    progress : callable, optional
        Called with the work done and its total a few times a second. The steps are then
        launched from Python, so Ctrl-C works in between. Not for use under ``jit`` or ``vmap``.

    Returns
    -------
    The method's result.
    """
    if progress is None:
        if is_outermost():
            return _run_whole(method)
        state_size = sum(leaf.size for leaf in jax.tree.leaves(jax.eval_shape(_init, method)))
        return in_bounded_batches(_run_whole, method, item_size=state_size + method.scratch_size)
    if is_traced(method):
        raise ValueError("progress needs the loop on the host; drop it under jit, vmap or grad.")
    if _fits_one_chunk(method):
        return _run_whole(method)
    state, running, n_chunks = _init(method), True, 1
    while running:
        start = time.monotonic()
        state, report = _advance_and_report(method, state, n_chunks)
        running, done, total = jax.device_get(report)
        quick = time.monotonic() - start < _QUICK_SECONDS
        n_chunks = 4 * n_chunks if quick else max(n_chunks // 2, 1)
        progress(int(done), int(total))
    return _finish(method, state)


def _fits_one_chunk(method: Method) -> bool:
    bound = method.most_steps
    return not method.may_stall and bound is not None and bound <= method.chunk_steps


def _advance(method: Method[State], state: State) -> State:
    length, bound = method.chunk_steps, method.most_steps
    if bound:  # chunks of one length, which waste the fewest steps past the end
        length = math.ceil(bound / math.ceil(bound / length))
    if not method.may_stall:
        return repeat(method.step, state, length)
    chunk = functools.partial(repeat, method.step, times=length)
    return repeat_while(method.ready, chunk, method.refill(state))


@compiled()
def _run_whole(method: Method) -> PyTree:
    # Under a caller's jit, costs and masks are constants, which XLA would spend long folding.
    method = lax.optimization_barrier(method)
    if _fits_one_chunk(method):
        return method.finish(repeat(method.step, method.init(), method.most_steps or 0))
    advance = functools.partial(_advance, method)
    return method.finish(repeat_while(method.running, advance, method.init()))


@compiled()
def _init(method: Method[State]) -> State:
    return method.init()


@compiled(donate="state")
def _advance_and_report(
    method: Method[State], state: State, n_chunks: int
) -> tuple[State, tuple[jax.Array, ...]]:
    state, _ = loop_while(
        lambda turn: method.running(turn[0]) & (turn[1] < n_chunks),
        lambda turn: (_advance(method, turn[0]), turn[1] + 1),
        (state, 0),
    )
    return state, (method.running(state), *map(jnp.asarray, method.progress(state)))


@compiled()
def _finish(method: Method[State], state: State) -> PyTree:
    return method.finish(state)
