"""Why a kernel stopped."""

import enum
from collections.abc import Container


class Status(enum.IntEnum):
    """The ``status`` of a kernel's result.

    A compiled kernel cannot raise, so it reports. ``Status(int(result.status))`` gives the
    member, and its ``message`` the cause and the remedy. Codes from 10 to 19 mark a usable result
    that deserves a warning; from 20 on the result must not be used.
    """

    _cause: str
    _remedies: dict[str, str]  # by the parameter that each needs, or "" for none

    def __new__(
        cls, code: int, cause: str = "", remedies: dict[str, str] | None = None
    ) -> "Status":
        member = int.__new__(cls, code)
        member._value_, member._cause, member._remedies = code, cause, remedies or {}
        return member

    # fmt: off
    RUNNING = 0, "the fit has not finished"
    COMPLETE = 1, "the fit ran to its end: no candidate feature was left to consider"
    NO_GAIN = 2, "no remaining feature improves the fit"
    SIZE_REACHED = 3, "the requested number of features or steps, or the budget, was reached"
    THRESHOLD = 4, "the score of every feature not yet selected is below tol"
    CRITERION = 5, "the information criterion chose the size of the model"
    STEP_CAP = 10, (
        "the fit reached its cap on steps before its stopping rule was met, so more steps may "
        "give a better model"
    ), {"n_steps": "raise n_steps", "max_steps": "raise max_steps", "tol": "set or raise tol"}
    NOT_CONVERGED = 11, (
        "a refit did not converge: the loss may have no minimum on the selected features, or "
        "be NaN near it"
    ), {"ridge": "add or raise a ridge", "": "select fewer features", "dtype": "use float64"}
    SEPARABLE = 12, (
        "the selected features make the targets separable (they predict them perfectly), so the "
        "loss has no minimum and the size of the coefficients is arbitrary"
    ), {"ridge": "use a ridge above 0"}
    SINGULAR = 13, (
        "the covariance would be singular with the next edge, and the likelihood unbounded, so "
        "the fit stopped before adding it; drop duplicate columns, or select fewer edges"
    )
    BUFFER_FULL = 14, "more features are worth selecting than the fit had room for", {
        "buffer_size": "raise buffer_size", "max_features": "set max_features",
    }
    # No fit ends with this, but a stored model may hold it.
    OVERCONFIDENT = 15, (
        "the classes were separated (predicted perfectly), as they can be by chance with more "
        "columns than rows, so the probabilities may be far too sure; set a ridge, such as "
        "ridge=0.1, or select fewer features"
    )
    ROUNDING = 19, (
        "rounding ended the fit early: a few features explain so much of y that the gains of "
        "others, which matter to the rest, are lost; set dtype='float64' (for a kernel, pass "
        "float64 arrays), or subtract the dominant part from y"
    )
    NON_FINITE = 20, "the data, the loss or its gradient holds NaN or infinity"
    INVALID_INPUT = 21, (
        "an argument is out of range: costs must be positive, ridge and weights non-negative, "
        "some weight positive, targets valid for the loss, and always and exclude disjoint"
    )
    AMBIGUOUS_WEIGHTS = 22, (
        "the weights are whole and nearly all large, so they may be numbers of rows or only "
        "relative, as survey weights are, and the evidence for a feature depends on which; set "
        "weighting='counts' or weighting='relative'"
    )
    # fmt: on

    @property
    def message(self) -> str:
        """The cause in words, with the remedy where one is needed."""
        return self.message_for(self._remedies)

    def message_for(self, parameters: Container[str]) -> str:
        """Return the `message` for a caller that can set only some parameters."""
        remedies = [text for name, text in self._remedies.items() if name in parameters or not name]
        return "; ".join([self._cause, ", or ".join(remedies)] if remedies else [self._cause])

    @property
    def is_warning(self) -> bool:
        """Whether the result is usable but may not be the one asked for."""
        return Status.STEP_CAP <= self < Status.NON_FINITE

    @property
    def is_error(self) -> bool:
        """Whether the result must not be used."""
        return self >= Status.NON_FINITE
