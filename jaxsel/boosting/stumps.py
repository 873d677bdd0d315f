"""The stump learner: one cut in one column, scored by histograms."""

from __future__ import annotations

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.batching import map_in_batches
from jaxsel._core.checks import check_count
from jaxsel._core.compiling import compiled
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import masked_rsqrt, take_padded
from jaxsel._core.pytree import static
from jaxsel._core.tuning import block_sizes, by_device
from jaxsel._data.quantiles import cuts_after_quantiles
from jaxsel._data.views import GramView, RowsView
from jaxsel._models.terms import Steps
from jaxsel.boosting.learner import Basis, Learner, rows_of, weights_of

_FEWEST_FOR_TAILS, _TAIL_SHARE = 32, 1 / 8  # of the bins
_BLOCK = 16  # of bins
_DEEPEST = 2.0**16  # the outermost cut leaves about one in this many rows beyond it


class Stump(Learner):
    """The mean on each side of a cut in one column: the learner that ``"stump"`` names.

    Parameters
    ----------
    max_bins : int, static
        A column with at most this many distinct values offers every midpoint between them.
        Any other offers the midpoints next to its weighted quantiles. With 32 bins or more, an
        eighth of the cuts go to the tails, where they lie closer and closer together.
    """

    max_bins: int = static(default=256)

    def __post_init__(self) -> None:
        check_count("max_bins", self.max_bins, minimum=2)

    def n_bins(self, n_rows: int) -> int:
        """Return the number of bins of each column, which is one more than its cuts."""
        return max(min(self.max_bins, n_rows), 2)

    def prepare(self, view: GramView, exclude: jax.Array) -> Cuts:
        rows = rows_of(view, "the stump learner")
        n, p = rows.shape
        job, remedy = f"Stumps on {n} rows and {p} columns", "use fewer columns or learner='linear'"
        require_memory(6.0 * n * p, rows.matrix.dtype, job, remedy)
        return _find_cuts(rows, exclude, self.n_bins(n))


class Cuts(Basis):
    """Candidate ``j * c + b`` is cut b of the c in column j."""

    rounding: ClassVar[float] = 8.0

    weights: jax.Array
    bins: jax.Array  # of shape (p, n): how many of its column's cuts lie below each value
    cuts: jax.Array  # of shape (p, c)
    left_share: jax.Array  # of shape (p * c,): the weight of the rows at or below each cut
    inverse_norm: jax.Array

    def take(self, candidates: jax.Array) -> jax.Array:
        column, cut = jnp.divmod(candidates, self.cuts.shape[1])
        left = (self.bins[column] <= cut[:, None]).astype(self.cuts.dtype)
        centred = left - self.left_share[candidates][:, None]
        return (centred * take_padded(self.inverse_norm, candidates)[:, None])[:, None]

    def correlate(self, vectors: jax.Array) -> jax.Array:
        centred = vectors - (vectors @ self.weights)[:, None]
        left, _ = _side_sums(self.bins, centred * self.weights[None], self.cuts.shape[1])
        return left * self.inverse_norm[None]

    def describe(self, candidates: jax.Array) -> tuple[Steps, jax.Array]:
        steps = Steps(
            columns=(candidates // self.cuts.shape[1])[:, None],
            cut=take_padded(self.cuts.ravel(), candidates),
            left_share=take_padded(self.left_share, candidates),
        )
        return steps, take_padded(self.inverse_norm, candidates)[:, None, None]

    def restrict(self, view: GramView, candidates: jax.Array) -> Basis:
        column, cut = jnp.divmod(candidates, self.cuts.shape[1])
        bins = (self.bins[column] > cut[:, None]).astype(jnp.int32)
        cuts = take_padded(self.cuts.ravel(), candidates)[:, None]
        return _normalised_cuts(bins, cuts, weights_of(view), candidates >= 0)


@compiled("n_bins")
def _find_cuts(rows: RowsView, exclude: jax.Array, n_bins: int) -> Cuts:
    rows = lax.stop_gradient(rows)
    n, p = rows.shape
    weights = rows.weights
    bins, cuts, distinct = map_in_batches(
        lambda column: _cut_column(rows.matrix.take(column)[:, 0], weights, n_bins),
        jnp.arange(p, dtype=jnp.int32)[:, None],
        item_size=8 * n,
    )
    allowed = distinct & (rows.scaling.varies & ~exclude)[:, None]
    return _normalised_cuts(bins, cuts, rows.weights, allowed.ravel())


def _cut_column(x: jax.Array, weights: jax.Array, n_bins: int) -> tuple[jax.Array, ...]:
    """Return each row's bin, the cuts, and the mask of distinct cuts."""
    values = jnp.where(weights > 0, x, jnp.inf)
    if n_bins >= _FEWEST_FOR_TAILS:
        values, weights = lax.sort((values, weights), num_keys=1)
        weights = jnp.diff(_with_tails(jnp.cumsum(jnp.pad(weights, (1, 0)))))
    cuts, distinct = cuts_after_quantiles(values, weights, n_bins)
    return jnp.searchsorted(cuts, x).astype(jnp.int32), cuts, distinct


def _with_tails(levels: jax.Array) -> jax.Array:
    """Stretch quantile levels near 0 and 1: the outermost bin can hold most of a column's range.

    By default, each cut in a tail is about half as far from the end as the one before.
    """
    levels = jnp.minimum(levels / levels[-1], 1)
    low, high = (jnp.log1p(_DEEPEST * u) / math.log1p(_DEEPEST) for u in (levels, 1 - levels))
    return (1 - _TAIL_SHARE) * levels + _TAIL_SHARE * (low + 1 - high) / 2


def _normalised_cuts(
    bins: jax.Array, cuts: jax.Array, weights: jax.Array, allowed: jax.Array
) -> Cuts:
    left, right = (side[0] for side in _side_sums(bins, weights[None], cuts.shape[1]))
    eligible = allowed & (left * right > 0)
    return Cuts(
        shrinkage=jnp.ones_like(left)[:, None],
        eligible=eligible,
        weights=weights,
        bins=bins,
        cuts=cuts,
        left_share=left / (left + right),
        inverse_norm=masked_rsqrt(left * right, eligible),
    )


def _side_sums(bins: jax.Array, vectors: jax.Array, n_cuts: int) -> tuple[jax.Array, jax.Array]:
    """Sum (t, n) vectors to the left and to the right of every cut."""
    if n_cuts == 1:
        right = bins.astype(vectors.dtype).T
        return vectors @ (1 - right), vectors @ right
    counts = _histograms(bins, vectors, n_cuts + 1)
    left, right = _running_sums(counts)[..., :-1], _running_sums(counts[..., ::-1])[..., -2::-1]
    return left.reshape(len(vectors), -1), right.reshape(len(vectors), -1)


def _histograms(bins: jax.Array, vectors: jax.Array, n_bins: int) -> jax.Array:
    """Return the (t, p, bins) sums of some vectors."""
    if len(vectors) == 2 and by_device(cpu=True, accelerator=False):
        # A CPU adds a complex number as quickly as a real one.
        both = _histograms(bins, lax.complex(vectors[:1], vectors[1:]), n_bins)
        return jnp.concatenate([both.real, both.imag])

    def histogram(bins: jax.Array) -> jax.Array:
        places = jnp.zeros((n_bins, len(vectors)), vectors.dtype).at[bins]
        return places.add(vectors.T, mode="promise_in_bounds", wrap_negative_indices=False).T

    # Taking columns together, a CPU would first write out the place of every cell.
    size = by_device(cpu=block_sizes().batch_elements, accelerator=8 * vectors.size)
    return map_in_batches(histogram, bins, item_size=size).swapaxes(0, 1)


def _running_sums(values: jax.Array) -> jax.Array:
    """Sum along the last axis by two small products: within blocks, and over the blocks before."""
    *shape, length = values.shape
    count = -(-length // _BLOCK)
    padded = jnp.pad(values.reshape(-1, length), ((0, 0), (0, count * _BLOCK - length)))
    within = padded.reshape(-1, _BLOCK) @ np.tri(_BLOCK, dtype=values.dtype).T
    within = within.reshape(-1, count, _BLOCK)
    before = within[:, :, -1] @ np.tri(count, k=-1, dtype=values.dtype).T
    return (within + before[:, :, None]).reshape(*shape, -1)[..., :length]
