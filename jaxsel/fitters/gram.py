"""What the fitters for least squares share: the problem, its evidence, and the test of rounding."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.branching import first_status, when
from jaxsel._core.numerics import gain_tolerance, rounding_floor, safe_divide
from jaxsel._core.shapes import all_non_negative
from jaxsel._core.status import Status
from jaxsel._core.types import State
from jaxsel._data.views import GramView, LazyGram
from jaxsel._data.weighting import Sample
from jaxsel.fitters import rounding
from jaxsel.fitters.protocol import Fitter
from jaxsel.fitters.solutions import Prefixes, Snapshot
from jaxsel.selection.evidence import Evidence, effective_size


class GramFitter(Fitter[State]):
    """A `Fitter` in closed form. Its values are for targets of unit variance."""

    view: GramView
    ridge: jax.Array | None  # None if it is known to be 0
    sample: Sample
    # The rows, if the evidence needs their residuals. Without them, any number share a program.
    rows: LazyGram | None

    @property
    def dtype(self) -> jnp.dtype:
        return self.view.targets.mean.dtype

    @property
    def n_rows(self) -> int:
        return self.view.shape[0]

    @property
    def unit(self) -> jax.Array:
        return self.view.targets.scale

    @property
    def status(self) -> jax.Array:
        """The status of the data."""
        return first_status(
            (~all_non_negative(self.ridge), Status.INVALID_INPUT),
            otherwise=self.sample.checked(self.view.scaling.status),
        )

    def _evidence(self, columns: jax.Array, weights: jax.Array, left: jax.Array) -> Evidence:
        """Weigh a model of (k, t) standardised weights, which leaves some share of y."""
        sample, rank, t = self.sample, jnp.sum(columns >= 0, dtype=self.dtype), weights.shape[1]
        row_weights = squares = None
        if self.rows is not None and sample.shares is not None:
            row_weights = self.rows.rows.weights
            squares = jnp.square(rounding.residuals_of(self.rows, columns, weights)).sum(axis=1)
        # Small residuals on the heavy rows can make them better than equal ones, as in a study of
        # cases and controls. That is believed only as far as they are too many to fit by heart.
        size, kish = effective_size(sample, row_weights, squares, rank), sample.effective_size
        size = jnp.minimum(size, jnp.maximum(sample.n, kish * (kish / (rank + 1))))
        left = jnp.maximum(left, 10 * gain_tolerance(size))
        # A removal rounds the loss anew, and that must not pass for evidence.
        noise = jnp.maximum(safe_divide(left, size), epsilon(left) / 4)
        return Evidence(
            loss=left / 2,
            noise=noise / t,
            n=sample.n,
            effective_size=size,
            n_predictors=t,
            most_columns=sample.n / 2,
            columns=columns,
            varies=self.view.scaling.varies,
        )

    @property
    def _with_rows(self) -> LazyGram | None:
        return self.view if isinstance(self.view, LazyGram) else self.rows

    def may_hide_a_column(self, value: jax.Array) -> bool:
        return self._with_rows is not None and rounding.may_be_at_floor(value)

    def _hides_a_column(
        self, model: Callable[[], Snapshot | Prefixes], value: jax.Array, wanted: jax.Array
    ) -> jax.Array:
        def from_the_rows(_: jax.Array) -> jax.Array:
            view, own = lax.stop_gradient((self._with_rows, model()))
            assert view is not None
            optional, n = self.candidates.optional, self.sample.effective_size
            return rounding.hides_a_column(view, own.columns, own.weights, optional, n)

        suspect = wanted & (2 * value < rounding_floor(value))
        return suspect & when(suspect, from_the_rows, jnp.array(False))
