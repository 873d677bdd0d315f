"""What a row weight means, and so how many observations the rows amount to.

A weight w is the product of a count c, the number of observations that the row stands for, and a
relative factor, whose scale means nothing. Survey weights, precisions, exposures and class weights
are such factors.

Under ``weighting="auto"``, weights are counts if all are whole and at least a tenth of them are 5
or less. Other whole weights are ambiguous. Weights are relative if any is fractional, or if y holds
rates or proportions, whose exposures they are. Such a y is known by values that are not whole.

References
----------
Kish (1965), "Survey Sampling", on the effective sample size.
"""

from typing import NamedTuple, Self, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.branching import first_status
from jaxsel._core.checks import check_option, check_weights
from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import safe_divide
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike, DTypeLike

WEIGHTINGS = ("auto", "counts", "relative")
# One of those words, or the (n,) relative factor in each weight: what is left of it is a count.
Weighting: TypeAlias = str | ArrayLike

# A table of frequencies has rare rows too. Survey weights that were rounded have hardly any.
_SMALL_COUNT = 5
_LEAST_SHARE_OF_SMALL = 0.1


class Tally(NamedTuple):
    """What tells counts from relative weights. The tallies of chunks add up."""

    n_rows: Array  # with any weight
    n_small: Array
    n_fractional: Array

    @classmethod
    def of(cls, weights: Array) -> Self:
        """Tally (n,) weights, in NumPy or in JAX."""
        masks = weights > 0, (weights > 0) & (weights <= _SMALL_COUNT), weights != weights.round()
        return cls(*(mask.sum().astype(weights.dtype) for mask in masks))

    def plus(self, other: "Tally") -> Self:
        """Return the tally of both sets of rows."""
        return type(self)(*(a + b for a, b in zip(self, other, strict=True)))

    @property
    def are_counts(self) -> Array:
        """Whether ``weighting="auto"`` takes the weights for counts."""
        return (self.n_fractional == 0) & (self.n_small >= _LEAST_SHARE_OF_SMALL * self.n_rows)

    @property
    def is_ambiguous(self) -> Array:
        """Whether they are whole but nearly all large, and so may be either."""
        return (self.n_fractional == 0) & ~self.are_counts

    def require_clear(self) -> None:
        """Refuse ambiguous weights, on the host."""
        if self.is_ambiguous:
            raise ValueError(f"{Status.AMBIGUOUS_WEIGHTS.message}.")


class Sample(Record):
    """The observations behind weighted rows. No scale of the relative factors changes it."""

    total_weight: jax.Array
    n: jax.Array  # the sum of the counts
    # Kish's (sum of w)^2 / (sum of w^2 / c): so many equal observations give a mean as precise.
    effective_size: jax.Array
    # The (n,) share of the total weight that one observation of each row holds. It is None if all
    # weights are known to be counts, or if the rows are gone.
    shares: jax.Array | None
    status: jax.Array  # RUNNING, or AMBIGUOUS_WEIGHTS

    @property
    def row_shares(self) -> jax.Array:
        """The `shares` of rows that are at hand; under counts, one number for all."""
        return safe_divide(1, self.n) if self.shares is None else self.shares

    def checked(self, status: jax.Array) -> jax.Array:
        """Return the status of the data if that reports a fault, and else that of the weights."""
        return first_status((status != Status.RUNNING, status), otherwise=self.status)


def relative_factors(
    weights: np.ndarray, weighting: str, *, are_exposures: bool = False, needs_size: bool = True
) -> np.ndarray | None:
    """Return the relative factor in each of some weights on the host, or None if they are counts.

    Ambiguous weights are refused if the fit ``needs_size``, the number of observations.
    """
    check_option("weighting", weighting, WEIGHTINGS)
    if weighting == "counts" or np.all((weights == 0) | (weights == 1)):
        return None
    if weighting == "auto" and not are_exposures:
        if (tally := Tally.of(weights)).are_counts:
            return None
        if needs_size:
            tally.require_clear()
    return weights


def check_sample(
    weights: ArrayLike | None,
    weighting: Weighting,
    n_rows: int,
    dtype: DTypeLike,
    *,
    are_exposures: Array | bool = False,
    needs_size: bool = True,
) -> Sample:
    """Return the sample that a kernel's ``weights`` and ``weighting`` describe.

    "auto" takes weights for relative if they ``are_exposures``, as those of rates and proportions
    are. It does the same with ambiguous weights, unless the fit ``needs_size``: then it refuses.
    """
    given = check_weights(weights, n_rows, dtype)
    if not isinstance(weighting, str):
        return _sample(given, check_weights(weighting, n_rows, dtype, "weighting"))
    check_option("weighting", weighting, WEIGHTINGS)
    if weighting == "counts" or weights is None:
        return _sample(given, None)
    if isinstance(given, np.ndarray) and not isinstance(are_exposures, jax.Array):
        options = {"are_exposures": bool(are_exposures), "needs_size": needs_size}
        return _sample(given, relative_factors(given, weighting, **options))
    if weighting == "relative":
        return _sample(given, given)
    return _sample_of(given, are_exposures, needs_size)


@compiled()
def summary_sample(
    total: jax.Array,
    concentration: jax.Array,
    tally: Tally,
    is_auto: bool,
    counts: bool,
    needs_size: bool,
) -> Sample:
    """Return the sample of rows that are gone, given their total weight and ``1 / Kish's size``."""
    total, kish = jax.lax.stop_gradient((total, safe_divide(1, concentration)))
    are_counts = jnp.where(is_auto, tally.are_counts, counts)
    return Sample(
        total_weight=total,
        n=jnp.where(are_counts, total, tally.n_rows),
        effective_size=jnp.where(are_counts, total, kish),
        shares=None,
        status=_status(tally.is_ambiguous & is_auto & needs_size),
    )


def _status(is_ambiguous: Array) -> jax.Array:
    return first_status(
        (jnp.asarray(is_ambiguous), Status.AMBIGUOUS_WEIGHTS), otherwise=Status.RUNNING
    )


@compiled()
def _sample(weights: Array, factors: Array | None) -> Sample:
    weights, factors = jax.lax.stop_gradient((jnp.asarray(weights), factors))
    status = jnp.int32(Status.RUNNING)
    total = weights.sum()
    if factors is None:
        return Sample(total_weight=total, n=total, effective_size=total, shares=None, status=status)
    shares = jnp.where(weights > 0, factors / total, 0)
    return Sample(
        total_weight=total,
        n=safe_divide(weights, jnp.asarray(factors)).sum(),
        effective_size=safe_divide(1, (weights / total) @ shares),
        shares=shares,
        status=status,
    )


@compiled()
def _sample_of(weights: Array, are_exposures: Array | bool, needs_size: bool) -> Sample:
    """Apply the rule of "auto" to weights that the host cannot see."""
    tally, may_count = Tally.of(weights), ~jnp.asarray(are_exposures)
    sample = _sample(weights, jnp.where(tally.are_counts & may_count, 1, weights))
    return sample.replace(status=_status(tally.is_ambiguous & may_count & needs_size))
