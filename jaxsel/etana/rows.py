"""The training rows, and a bounded sample of them."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.branching import first_status
from jaxsel._core.checks import as_array, check_weights
from jaxsel._core.compiling import compiled
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import coarsen, hashed_uniform, safe_divide
from jaxsel._core.pytree import Record
from jaxsel._core.shapes import all_non_negative, require_shape
from jaxsel._core.status import Status
from jaxsel._core.types import AnyArray, Array, ArrayLike
from jaxsel._data.matrix import Matrix, MatrixLike, as_matrix
from jaxsel._data.weighting import Weighting, check_sample
from jaxsel._models.etana.belief import normalise
from jaxsel.etana.devices import everywhere, submatrix

# No model keeps a summary of fewer rows than this, so that none can be read back from it.
FEWEST_ROWS = 5


def is_enough(size: AnyArray) -> AnyArray:
    """Tell whether effective numbers of rows reach `FEWEST_ROWS`, to within rounding."""
    return size >= FEWEST_ROWS - 1e-3


class Sample(Record):
    """A bounded number of training rows, holding a few columns."""

    values: jax.Array  # (m, K)
    labels: jax.Array
    weights: jax.Array


class LabelledRows(Record):
    """Training data, with each row's weight split into evidence and a factor for its class.

    Likelihoods are estimated within a class, so each class's ``weights`` are scaled to sum to its
    effective number of observations. The factor that this takes out shapes only the prior and the
    quantiles. So class weights add no evidence, and no scale of relative weights changes anything.
    """

    matrix: Matrix
    labels: jax.Array
    weights: jax.Array
    counts: jax.Array  # the observations that each row stands for
    class_factors: Array  # (N,) of which the largest is 1
    status: Array  # RUNNING, or what is wrong with the weights that were given
    # (N,) the classes whose rows are counted. By default, those that have enough of them.
    is_learnt: jax.Array | None = None

    def shared(self) -> Self:
        """Give every device all the labels and weights."""
        labels, weights, counts = everywhere(self.matrix, self.labels, self.weights, self.counts)
        return self.replace(labels=labels, weights=weights, counts=counts)

    @property
    def class_totals(self) -> jax.Array:
        """The effective number of observations in each class."""
        n_classes = len(self.class_factors)
        return self.weights @ jax.nn.one_hot(self.labels, n_classes, dtype=self.weights.dtype)

    def are_valid(self) -> jax.Array:
        """Tell whether labels and weights are in range."""
        in_range = jnp.all((self.labels >= 0) & (self.labels < len(self.class_factors)))
        return in_range & all_non_negative(self.weights) & (self.weights.sum() > 0)

    def sample(self, columns: jax.Array, size: int | None) -> Sample:
        """Return some columns of all rows or, if there are over ``size``, of an `even_sample`."""
        chosen, labels, weights = None, self.labels, self.weights
        if size is not None and size < len(labels):
            chosen, weights = even_sample(labels, weights, len(self.class_factors), size)
            labels = labels[chosen]
        values = submatrix(self.matrix, chosen, columns)
        return Sample(values=values, labels=labels, weights=weights)


def by_class(labels: jax.Array, weights: jax.Array, n_classes: int) -> jax.Array:
    """Return each row's weight under its own class, of shape (n, N)."""
    is_own = labels[:, None] == jnp.arange(n_classes, dtype=jnp.int32)[None]
    return jnp.where(is_own, weights[:, None], 0)


def check_rows(
    X: MatrixLike, y: ArrayLike, weights: ArrayLike | None, weighting: Weighting, n_classes: int
) -> LabelledRows:
    """Require one class number and one weight for each row."""
    matrix = as_matrix(X)
    labels = check_labels(y, matrix.shape[0], n_classes)
    given = check_weights(weights, len(labels), matrix.dtype)
    parts = given, given, np.ones(n_classes, matrix.dtype), np.array(Status.RUNNING, np.int32)
    if not (isinstance(weighting, str) and weighting == "counts"):
        sample = check_sample(weights, weighting, len(labels), matrix.dtype)
        if sample.shares is not None:
            parts = _split_weights(labels, given, sample.shares, sample.status, n_classes)
    weights, counts, class_factors, status = parts
    return LabelledRows(
        matrix=matrix,
        labels=labels,
        weights=weights,
        counts=counts,
        class_factors=class_factors,
        status=status,
    )


@compiled("n_classes")
def _split_weights(
    labels: jax.Array, weights: jax.Array, shares: jax.Array, status: jax.Array, n_classes: int
) -> tuple[Any, ...]:
    """Return the last four fields of `LabelledRows`, given the share of each row's observations.

    Kish's effective size of a class is its weight over the weighted mean of those shares. The last
    digits are dropped, as they depend on the scale and would break ties between quantiles.
    """
    weights, shares = lax.stop_gradient((weights, shares))
    status = first_status((~all_non_negative(weights), Status.INVALID_INPUT), otherwise=status)
    weights = normalise(weights)
    mass = by_class(labels, weights, n_classes)
    unit = safe_divide(shares @ mass, mass.sum(axis=0))
    counts = coarsen(safe_divide(weights, shares))
    factors = coarsen(
        safe_divide(shares, by_class(labels, jnp.ones_like(shares), n_classes) @ unit)
    )
    return counts * factors, counts, coarsen(safe_divide(unit, unit.max())), status


def check_labels(y: ArrayLike, n_rows: int, n_classes: int) -> jax.Array:
    """Return class numbers as integers."""
    labels = y if isinstance(y, jax.Array) else as_array(y)
    require_shape("y", labels, (n_rows,), f"a class for each of the {n_rows} rows")
    if labels.dtype.kind not in "biuf":
        raise TypeError(f"y must hold class numbers, not {labels.dtype}.")
    if isinstance(labels, np.ndarray):
        for row in np.flatnonzero(~np.isin(labels, np.arange(n_classes)))[:1]:
            raise ValueError(f"y[{row}] is {labels[row]}; classes run from 0 to {n_classes - 1}.")
    elif labels.dtype.kind == "f":
        labels = jnp.where(labels == jnp.floor(labels), labels, -1)
    return labels.astype(np.int32)


def even_sample(
    labels: jax.Array, weights: jax.Array, n_classes: int, size: int
) -> tuple[jax.Array, jax.Array]:
    """Return a fixed sample of rows that is even over the classes, and weights that undo that."""
    class_total = (weights @ jax.nn.one_hot(labels, n_classes, dtype=weights.dtype))[labels]
    below = jnp.cumsum(safe_divide(weights, class_total))
    stratum = jnp.arange(size, dtype=jnp.int32)
    position = (stratum + hashed_uniform(stratum, below.dtype)) / size * below[-1]
    chosen = jnp.minimum(jnp.searchsorted(below, position), len(labels) - 1)
    return chosen, jnp.where(weights[chosen] > 0, class_total[chosen], 0)


def require_sample_room(rows: LabelledRows, size: int | None, n_stages: int) -> None:
    """Refuse to hold beliefs for more rows and columns than fit."""
    n_rows = size or rows.matrix.shape[0]
    require_memory(
        3.0 * n_rows * n_stages * len(rows.class_factors),
        rows.matrix.dtype,
        f"Following {n_rows} rows through {n_stages} columns",
        "lower max_features or n_candidates",
    )
