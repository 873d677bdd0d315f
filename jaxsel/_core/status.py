"""Why a kernel stopped."""

import enum

import jax
import jax.numpy as jnp


class Status(enum.IntEnum):
    """The ``status`` of a kernel's result.

    A compiled kernel cannot raise, so it reports. ``Status(int(result.status))`` gives the
    member, and its ``message`` the cause and the remedy. Codes from 10 to 19 mark a usable result
    that deserves a warning; from 20 on the result must not be used.
    """

    RUNNING = 0
    COMPLETE = 1
    NO_GAIN = 2
    SIZE_REACHED = 3
    THRESHOLD = 4
    CRITERION = 5
    STEP_CAP = 10
    NOT_CONVERGED = 11
    SEPARABLE = 12
    SINGULAR = 13
    BUFFER_FULL = 14
    NON_FINITE = 20
    INVALID_INPUT = 21

    @property
    def message(self) -> str:
        """The cause in words, with the remedy where one is needed."""
        return _MESSAGES[self]

    @property
    def is_warning(self) -> bool:
        """Whether the result is usable but may not be the one asked for."""
        return Status.STEP_CAP <= self < Status.NON_FINITE

    @property
    def is_error(self) -> bool:
        """Whether the result must not be used."""
        return self >= Status.NON_FINITE


_MESSAGES = {
    Status.RUNNING: "the run has not finished",
    Status.COMPLETE: "the run went through everything on offer",
    Status.NO_GAIN: "no remaining feature improves the fit",
    Status.SIZE_REACHED: "the requested size was reached",
    Status.THRESHOLD: "every remaining score is below tol",
    Status.CRITERION: "the information criterion chose the model",
    Status.STEP_CAP: "the run reached its cap on steps before its stopping rule; raise the cap",
    Status.NOT_CONVERGED: (
        "a refit did not converge: the loss may have no minimum on the selected features, or "
        "be NaN near it; add or raise a ridge, select fewer features, or use float64"
    ),
    Status.SEPARABLE: (
        "the selected features make the targets separable, so the loss has no minimum and the "
        "weights are as large as the solver left them; use a ridge above 0"
    ),
    Status.SINGULAR: (
        "the covariance is singular on the next edge, so the likelihood has no maximum and the "
        "run ended before it; drop duplicate columns, or select fewer edges"
    ),
    Status.BUFFER_FULL: "the model outgrew its buffer before the stopping rule; raise buffer_size",
    Status.NON_FINITE: "the data, the loss or its gradient holds NaN or infinity",
    Status.INVALID_INPUT: (
        "an argument is out of range: costs must be positive, ridge and weights non-negative, "
        "some weight positive, targets valid for the loss, and always and exclude disjoint"
    ),
}


def first_status(
    *cases: tuple[jax.Array | bool, jax.Array | int], otherwise: jax.Array | int
) -> jax.Array:
    """Return the status of the first case whose condition holds."""
    status = jnp.asarray(otherwise, jnp.int32)
    for condition, code in reversed(cases):
        status = jnp.where(condition, jnp.asarray(code, jnp.int32), status)
    return status
