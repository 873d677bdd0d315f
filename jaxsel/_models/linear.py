"""A model on a few columns, its linear predictor, and the links from that to a mean."""

from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsel._core.arrays import is_jax_array, namespace
from jaxsel._core.checks import as_array
from jaxsel._core.pytree import Record
from jaxsel._core.types import Held

if TYPE_CHECKING:
    import jax


class Model(Record):
    """A fit on a few columns, in the user's units. The column -1 is padding.

    For a linear model the predictor is ``free + (x[columns] - centre) @ coef``, which keeps the
    digits that a large intercept would lose. ``free`` holds the parameters that are in every
    model: an intercept, the transitions of a CRF, or the diagonal of a precision matrix.
    """

    columns: "jax.Array"
    coef: "jax.Array"
    centre: "jax.Array"
    free: "jax.Array"

    def dense(self, n_columns: int) -> "jax.Array":
        """Return the coefficients of all columns."""
        return scattered(self.coef, self.columns, n_columns)

    def compact(self) -> "Model":
        """Return a model of NumPy arrays without its padding."""
        used = np.asarray(self.columns) >= 0
        return self.replace(
            columns=self.columns[used], coef=self.coef[used], centre=self.centre[used]
        )


def scattered(values: Held, index: Any, length: int) -> Held:
    """Return zeros with values at an index, of which -1 and entries past the end are skipped."""
    xp = namespace(values, index)
    zeros: Any = xp.zeros((length + 1, *values.shape[1:]), values.dtype)
    places = xp.where((index < 0) | (index > length), length, index)
    if xp is np:
        zeros[places] = values
        return zeros[:length]
    return zeros.at[places].set(values)[:length]


def linear_predictor(model: Model, values: Held) -> Held:
    """Return a model's predictors, given the (m, k) values of its columns."""
    centred, xp = values - model.centre[None], namespace(values, model.columns)
    if xp is not np or np.any(model.columns < 0):  # padding may hold anything
        centred = xp.where(model.columns[None] >= 0, centred, 0)
    return model.free[None] + centred @ model.coef  # type: ignore[return-value]


def check_offset(offset: Any, shape: tuple[int, ...], *, is_softmax: bool = False) -> Any:
    """Return an offset in the (n,) or (n, t) shape of the linear predictors.

    One number serves all rows, and one for each row all of its targets.
    """
    offset = offset if is_jax_array(offset) else as_array(offset, name="offset")
    xp = namespace(offset)
    if xp is np:
        try:
            offset = offset.astype(float)
        except (TypeError, ValueError) as error:
            raise ValueError(f"offset must hold numbers: {error}.") from None
    if is_softmax and offset.shape != shape:
        raise ValueError(
            f"offset has shape {offset.shape}, but needs {shape}: a number that all classes share "
            "changes no probability."
        )
    if offset.shape not in ((), shape[:1], (shape[0], 1), shape):
        raise ValueError(
            f"offset has shape {offset.shape}, but needs a number for each of the {shape[0]} rows."
        )
    for place in np.argwhere(~np.isfinite(np.atleast_1d(offset)))[:1] if xp is np else ():
        raise ValueError(
            f"offset holds NaN or infinity, in row {place[0]}; if it is the logarithm of an "
            "exposure, drop the rows that have none."
        )
    if offset.shape != shape:
        offset = offset.reshape(-1, *(1,) * (len(shape) - 1))
    return xp.broadcast_to(offset, shape)


def require_same_offset(was_given: bool, offset: object) -> None:
    """Refuse to predict without an offset if there was one in training, and the other way round."""
    if was_given and offset is None:
        raise ValueError(
            "this model was fitted with an offset, so it needs offset= for these rows too; under a "
            "log link, offset=0 gives the mean for one unit of exposure."
        )
    if offset is not None and not was_given:
        raise ValueError("this model was fitted without an offset, so it takes none.")


def with_offset(z: Held, offset: Any) -> Held:
    """Return linear predictors with an offset added, if there is one."""
    return z if offset is None else z + check_offset(offset, z.shape).astype(z.dtype)


def inverse_link(link: str, z: Held) -> Held:
    """Turn linear predictors into means: ``link`` is "identity", "log", "logit" or "softmax"."""
    xp = namespace(z)
    with np.errstate(over="ignore"):
        match link:
            case "identity":
                return z
            case "log":
                return xp.exp(z)
            case "logit":
                return xp.exp(-xp.logaddexp(0, -z))
            case "softmax":
                odds = xp.exp(z - z.max(axis=-1, keepdims=True))
                return odds / odds.sum(axis=-1, keepdims=True)
    raise ValueError(f"there is no link called {link!r}.")


def probabilities(scores: Held) -> Held:
    """Return (m, classes) probabilities from (m, classes) scores, or from (m,) log-odds."""
    if scores.ndim == 2:
        return inverse_link("softmax", scores)
    return inverse_link("logit", namespace(scores).stack([-scores, scores], axis=1))


def likeliest(scores: Held) -> Held:
    """Return the (m,) class numbers that the same scores favour."""
    return scores.argmax(axis=1) if scores.ndim == 2 else (scores > 0).astype(np.int32)  # type: ignore[return-value]
