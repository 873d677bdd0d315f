"""One column's likelihoods: its class's histogram, shared out among the class's cells.

``P(v | cell)`` is in proportion to ``P(v | class) A[v, cell] / A[v, class]``, where A holds counts
that a kernel has smoothed. So each column alone is judged as naive Bayes would judge it, sharp
thresholds included, and the cells add only how columns go together. A wider kernel adds less of
that, and an infinite one nothing.
"""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.numerics import safe_divide
from jaxsel._core.pytree import Record
from jaxsel._models.etana.belief import normalise
from jaxsel.etana.cells.slots import kernel

_CLASS_BANDWIDTHS = (0.01, 0.12, 0.25, 0.5, 1.0, jnp.inf)
_CLASS_FLOOR, CELL_FLOOR = 0.002, 0.01
_ADDED_ROWS = 0.3  # that each class gets, spread as all rows are
_RARE = 1e-10  # the chance, in every cell alike, of a slot that no training row had


class Column(Record):
    """What all the rows say of one column. With a leading axis, of several."""

    counts: jax.Array  # (S, N) without the values that are missing
    missing: jax.Array  # their share
    is_category: jax.Array
    class_kernel: jax.Array  # (S, S)

    @classmethod
    def of(cls, counts: jax.Array, is_category: jax.Array) -> Self:
        """Smooth (S, N) counts by each bandwidth, as far as its leave-one-out likelihood says."""
        missing, counts = safe_divide(counts[-1].sum(), counts.sum()), counts.at[-1].set(0)
        shares, bandwidths = normalise(counts.sum(axis=1)), jnp.array(_CLASS_BANDWIDTHS)
        kernels = jax.vmap(lambda h: kernel(shares, is_category, h, _CLASS_FLOOR))(bandwidths)
        others = kernels @ counts[None] - jnp.diagonal(kernels, axis1=1, axis2=2)[..., None]
        chance = others.clip(min=0) + _ADDED_ROWS * shares[None, :, None]
        fit = jnp.sum(counts[None] * jnp.log(jnp.where(chance > 0, chance, 1)), axis=(1, 2))
        average = jnp.tensordot(jax.nn.softmax(fit), kernels, 1)
        return cls(counts=counts, missing=missing, is_category=is_category, class_kernel=average)

    @property
    def shares(self) -> jax.Array:
        """The (..., S) shares of the slots."""
        return normalise(self.counts.sum(axis=-1))

    def cell_kernel(self, bandwidth: jax.Array | float) -> jax.Array:
        """Return the (S, S) kernel that smooths the cells' counts."""
        return kernel(self.shares, self.is_category, bandwidth, CELL_FLOOR)

    def _class_counts(self) -> jax.Array:
        return self.class_kernel @ self.counts + _ADDED_ROWS * self.shares[:, None]

    def likelihood(self, smoothed: jax.Array) -> jax.Array:
        """Return the (N, S, C) chance of each slot in each cell, from their smoothed counts."""
        share = safe_divide(smoothed, smoothed.sum(axis=2, keepdims=True))
        is_empty = smoothed.sum(axis=1, keepdims=True) == 0
        joint = self._class_counts().T[..., None] * jnp.where(is_empty, 1, share)
        chance = safe_divide(joint, joint.sum(axis=1, keepdims=True)) * (1 - self.missing)
        chance = jnp.where(self.shares[None, :, None] > 0, chance, 0).at[:, -1].set(self.missing)
        return jnp.maximum(chance, _RARE)

    def class_factor(self, slots: jax.Array, labels: jax.Array, own: jax.Array) -> jax.Array:
        """Return what leaving out each of some rows does to ``P(its slot | its class)``."""
        counts = self._class_counts()
        count, total = counts[slots, labels], counts.sum(axis=0)[labels]
        least = _ADDED_ROWS * self.shares[slots]
        rest = jnp.maximum(count - own * jnp.diagonal(self.class_kernel)[slots], least)
        return safe_divide(rest, count) * total / jnp.maximum(total - own, _ADDED_ROWS)


def cell_counts(
    slots: jax.Array, weights: jax.Array, cells: jax.Array, shape: tuple[int, int, int]
) -> jax.Array:
    """Return the (N, S, C) weight of some rows, given their slots and their cells' flat numbers."""
    n_classes, n_slots, n_cells = shape
    place = ((cells // n_cells) * n_slots + slots) * n_cells + cells % n_cells
    return jax.ops.segment_sum(weights, place, n_classes * n_slots * n_cells).reshape(shape)
