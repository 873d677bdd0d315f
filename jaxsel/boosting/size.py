"""How many observations a run's criterion may count on."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import dependence_tolerance, safe_divide
from jaxsel._core.pytree import Record
from jaxsel._core.types import Array
from jaxsel._data.views import GramView, LazyGram
from jaxsel._data.weighting import Sample
from jaxsel.boosting.learner import weights_of
from jaxsel.boosting.path import Path, predict
from jaxsel.selection.evidence import effective_size

_PILOT_STEPS = 1000


class Size(Record):
    """The rows, and the number of equal ones that would be as precise."""

    n: jax.Array
    effective: jax.Array
    status: jax.Array


def first_size(sample: Sample, view: GramView) -> Size:
    """Return Kish's size, which needs no fit."""
    return _size(sample.replace(shares=None), view.scaling.total_weight, sample.effective_size)


@compiled()
def pilot_steps(sample: Sample, most: Array) -> jax.Array:
    """Return the length of the run that `size_after` reads; 0 where it could tell nothing."""
    return jnp.where(_are_uniform(sample), 0, jnp.minimum(most, _PILOT_STEPS))


def _are_uniform(sample: Sample) -> jax.Array:
    """Tell whether every observation has the same share of the weight, as under counts."""
    return sample.effective_size >= sample.n * (1 - dependence_tolerance(sample.n))


@compiled()
def _size(sample: Sample, total: jax.Array, effective: jax.Array) -> Size:
    # Counts pass their derivative on.
    unit = safe_divide(total, lax.stop_gradient(total))
    unit = jnp.where(_are_uniform(sample) & (sample.n == sample.total_weight), unit, 1)
    return Size(n=unit * sample.n, effective=unit * effective, status=sample.status)


@compiled()
def size_after(pilot: Path, sample: Sample, view: LazyGram) -> Size:
    """Return the effective size that a first fit's residuals show.

    Precisions make the heavy rows' residuals small, and survey or class weights do not.
    """
    assert sample.shares is not None
    weights = weights_of(view)
    shares = sample.shares * safe_divide(weights, lax.stop_gradient(weights))
    moving = sample.replace(shares=shares, effective_size=safe_divide(1, weights @ shares))
    residual = view.y + 0.5 * pilot.binary - predict(pilot, view.rows.matrix)
    squares = jnp.square(safe_divide(residual, view.targets.scale))
    size = effective_size(moving, weights, squares, pilot.df[pilot.best_step])
    size = jnp.where(_are_uniform(sample), sample.effective_size, jnp.minimum(size, sample.n))
    return _size(sample, view.scaling.total_weight, size)
