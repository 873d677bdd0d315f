"""A linear recursion along a chain, in two levels where one step at a time would be slow.

An accelerator pays for each step's launches, however little they do. So the chain is cut into
about sqrt(T) stretches. All of them find their transfer matrices at once, a short scan across these
gives the state at which each begins, and all are then filled in at once: 3 sqrt(T) steps for T.

A chain is cut only on an accelerator, past 64 steps, and if a few arrays of T n L^2 numbers fit the
working memory. A recursion in logarithms is never cut.
"""

import math
from collections.abc import Callable

import jax
import numpy as np
from jax import lax

from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import PyTree, Result, State

# The derivative of the transfer matrices keeps about so many arrays of their size for each step.
_COPIES = 8


def transfer_memory(n_steps: int, matrix_size: int) -> int:
    """Return the most numbers that two levels can take, or 0 for a chain that is not cut."""
    sizes, needed = block_sizes(), _COPIES * n_steps * matrix_size
    return needed if n_steps > sizes.longest_scan and needed <= sizes.batch_elements else 0


def scan_chain(
    step: Callable[[State, PyTree], tuple[State, Result]],
    start: State,
    xs: PyTree,
    *,
    identity: State,
    transfer: Callable[[State, State], State],
    reverse: bool = False,
) -> Result:
    """Return the stacked outputs of ``lax.scan(step, start, xs)``.

    ``step`` must also take the ``identity``, which holds every basic state side by side. Its steps
    make a transfer matrix of that, and ``transfer(state, matrix)`` does the same steps in one go.
    """
    n_steps = len(jax.tree.leaves(xs)[0])
    if not transfer_memory(n_steps, jax.tree.leaves(identity)[0].size):
        return lax.scan(step, start, xs, reverse=reverse)[1]

    length = math.isqrt(n_steps - 1) + 1
    count = -(-n_steps // length)
    order = np.arange(n_steps, dtype=np.int32)[:: -1 if reverse else 1]
    # The last stretch is filled up with real steps, which cannot put NaN into a derivative.
    times = np.resize(order, (count, length)).T
    stretches, steps = jax.tree.map(lambda x: x[times], xs), jax.vmap(step)
    identities = jax.tree.map(lambda part: lax.broadcast(part, (count,)), identity)
    matrices = lax.scan(lambda own, x: (steps(own, x)[0], None), identities, stretches)[0]
    starts = lax.scan(lambda state, matrix: (transfer(state, matrix), state), start, matrices)[1]
    filled = lax.scan(steps, starts, stretches)[1]
    return jax.tree.map(lambda y: y[order % length, order // length], filled)
