"""Running a search over a fitter, in arrays that grow as it needs them.

A step costs what its arrays have room for, whatever the model holds, and a search that ends by
itself seldom uses much room. So outside a transformation it starts with little. If it reports
``BUFFER_FULL``, its state moves into longer arrays, and it goes on from there.
"""

from collections.abc import Sequence
from typing import Any, TypeVar

import jax

from jaxsel._core.arrays import is_traced
from jaxsel._core.driver import Method, Progress, run
from jaxsel._core.pytree import static
from jaxsel._core.status import Status
from jaxsel._core.types import State
from jaxsel.fitters.protocol import Fitter
from jaxsel.selection.candidates import Candidates


class Search(Method[State]):
    """A greedy search, which chooses among its fitter's candidates.

    Its ``finish`` returns the last state if the search `may_grow`, or else None; and a result that
    has a ``status``, and a ``value`` of the fitter's.
    """

    fitter: Fitter
    n_slots: int = static(default=0)  # the most groups that its arrays hold
    may_grow: bool = static(default=False)
    earlier: Any = None  # the last state of a run that had too few slots

    @property
    def candidates(self) -> Candidates:
        return self.fitter.candidates

    @property
    def scratch_size(self) -> int:
        return self.fitter.scratch_size(self.n_slots)

    def resumed(self, empty: State) -> State:
        """Write each earlier array over the start of its longer counterpart, if it has one."""
        known = dict(jax.tree.leaves_with_path(self.earlier))

        def paste(place: jax.tree_util.KeyPath, leaf: jax.Array) -> jax.Array:
            if place not in known:
                return leaf
            return jax.lax.dynamic_update_slice(leaf, known[place], (0,) * leaf.ndim)

        return jax.tree.map_with_path(paste, empty)


AnySearch = TypeVar("AnySearch", bound=Search)


def run_search(
    search: AnySearch, rooms: Sequence[int], *, route: str, remedy: str, progress: Progress | None
) -> tuple[Any, AnySearch, bool]:
    """Run a search with the first of some numbers of slots, and with the next if it fills those.

    Returns
    -------
    result
    search : Search
        With the last number of slots, and a fitter that can turn the result into models.
    is_at_floor : bool
        Whether that fitter should test if rounding `Fitter.hides_a_column`.
    """
    given, earlier = search.fitter, None
    for outgrown, n_slots in zip([0, *rooms], rooms, strict=False):
        try:
            fitter = search.fitter.prepared(n_slots, route, remedy)
        except MemoryError as error:
            if outgrown:
                error.add_note(f"The search outgrew {outgrown} steps, for which there is memory.")
            raise
        search = search.replace(fitter=fitter, n_slots=n_slots, may_grow=n_slots != rooms[-1])
        earlier, result = run(search.replace(earlier=earlier), progress=progress)
        if not search.may_grow or is_traced(result) or int(result.status) != Status.BUFFER_FULL:
            break
    # Only that test and a derivative need the rows. Without them, any number share a program.
    is_at_floor = given.may_hide_a_column(result.value)
    fitter = given if is_at_floor or is_traced(given) else search.fitter
    return result, search.replace(fitter=fitter, may_grow=False), is_at_floor
