"""Giving an order no more room than it needs.

A step costs what its arrays have room for, whatever the model holds, and a criterion seldom uses
much of the room. So a run starts with little, and starts again with more if it fills that.
"""

from collections.abc import Callable

from jaxsel._core.jax_internals import is_outermost
from jaxsel._core.status import Status
from jaxsel.anytime.ordering import Problem
from jaxsel.anytime.path import Path

_FIRST_ROOM = 64  # steps
# Steps that bring this few parameters each are cheap, and a search scouts up to 100 of them ahead.
_FEW_PARAMETERS, _FIRST_ROOM_FOR_FEW = 2, 256


def with_growing_room(fit: Callable[[Problem], Path], problem: Problem, n_predictors: int) -> Path:
    """Fit with twice the room each time, and with all of it once that would be over half.

    Under a transformation the status cannot be read, so the one run has all the room.
    """
    if problem.criterion is None or not is_outermost():
        return fit(problem)
    are_few = n_predictors * problem.capacity <= _FEW_PARAMETERS * problem.room
    room, outgrown = _FIRST_ROOM_FOR_FEW if are_few else _FIRST_ROOM, 0
    while True:
        room = room if 2 * room <= problem.room else problem.room
        try:
            path = fit(problem.replace(limit=problem.limit.replace(bound=room)))
        except MemoryError as error:
            if outgrown:
                error.add_note(f"The order outgrew {outgrown} steps, for which there is memory.")
            raise
        if room == problem.room or int(path.status) != Status.BUFFER_FULL:
            return path
        room, outgrown = 2 * room, room
