"""Choosing from the shapes how the residual operator is followed."""

from typing import Any

import jax
import numpy as np

from jaxsel._core.memory import require_memory
from jaxsel._core.sizes import Bounded
from jaxsel._data.views import GramView, LazyGram
from jaxsel.boosting.learner import Basis, rows_of
from jaxsel.boosting.linear import Columns
from jaxsel.boosting.trackers import GramTracker, RowsTracker, Tracker
from jaxsel.linalg.routes import take_route

ROUTES = ("auto", "gram", "blocks", "rows")

_SMALL_BUFFER = 2**24
_STEPS_PER_NEW_CANDIDATE = 8  # a guess, which affects only the time

# Where no number of steps is given: the first run, and the bounds on the later, longer ones.
FIRST_STEPS = Bounded(value=np.array(1000, np.int32), bound=1024)
_GROWTH, MOST_STEPS = 8, 64_000
_MOST_STORED = 2**27  # numbers in the steps' maps
_MOST_READ = 2**36  # cells, by all steps together


def longer(limit: Bounded, view: GramView, basis: Basis) -> Bounded | None:
    """Return the length of the next run, or None if that would take too long."""
    (count, r), steps = basis.shrinkage.shape, _GROWTH * int(limit.value)
    cells = count * r * min(count * r, view.shape[0])
    is_affordable = steps * r * r <= _MOST_STORED and steps * cells <= _MOST_READ
    if steps > MOST_STEPS or not (is_affordable or limit is FIRST_STEPS):
        return None
    return Bounded(value=np.array(steps, np.int32), bound=_GROWTH * limit.bound)


def plan(view: GramView, basis: Basis, n_steps: int, route: str) -> tuple[Basis, Tracker[Any]]:
    """Return the tracker, and the basis with its whole Gram matrix if that is worth storing."""
    (count, r), n = basis.shrinkage.shape, view.shape[0]
    capacity = max(min(n_steps, count), 1)
    vectors, is_linear = capacity * r, isinstance(basis, Columns)
    job, remedy = f"Boosting {count} candidates for {n_steps} steps", "lower n_steps"

    if route == "auto" and isinstance(view, LazyGram):
        data = sum(leaf.size for leaf in jax.tree.leaves(view.rows.matrix if is_linear else basis))
        outgrows_data = vectors * count * r > max(data * min(r, 4), _SMALL_BUFFER)
        route = "rows" if vectors >= 4 * n or outgrows_data else "auto"
    dtype = basis.shrinkage.dtype
    if route == "rows":
        require_memory(3.0 * min(vectors, n) * n + 8.0 * n_steps * r * r, dtype, job, remedy)
        return basis, RowsTracker(capacity=capacity, weights=rows_of(view, "route='rows'").weights)

    require_memory(
        1.5 * vectors * (count * r + vectors) + 8.0 * n_steps * r * r, dtype, job, remedy
    )
    if not isinstance(basis, Columns):
        return basis, GramTracker(capacity=capacity, fetches=True)
    routed = take_route(view, route, n_steps // _STEPS_PER_NEW_CANDIDATE)
    tracker = GramTracker(capacity=capacity, fetches=isinstance(routed, LazyGram))
    if routed is view:
        return basis, tracker
    return basis.replace(view=routed, rows=rows_of(view)), tracker
