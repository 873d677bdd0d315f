"""What training rows believe under some cells, each as if it had never been counted."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.numerics import safe_divide
from jaxsel._core.pytree import Record
from jaxsel._models.etana.belief import bayes_update, normalise
from jaxsel.etana.cells.histograms import CELL_FLOOR, Column


class LeftOut(Record):
    """The weights of m rows on the cells. That on a row's own cell is kept apart."""

    weights: jax.Array  # (N, m, C), with 0 for a row's own cell
    on_own_cell: jax.Array  # (m,)
    labels: jax.Array
    cells: jax.Array  # the place of each row's cell within its class
    own: jax.Array  # the weight that is left out with each row

    @classmethod
    def unread(cls, mass: jax.Array, prior: jax.Array, cells: jax.Array, own: jax.Array) -> Self:
        """Start from the (N, C) weight of the cells, given the flat numbers of the rows' own."""
        labels, places = jnp.divmod(cells, mass.shape[1])
        factors = safe_divide(prior, mass.sum(axis=1))
        is_own = jnp.arange(mass.size).reshape(len(mass), 1, -1) == cells[None, :, None]
        return cls(
            weights=jnp.where(is_own, 0, (mass * factors[:, None])[:, None]),
            on_own_cell=(mass[labels, places] - own).clip(min=0) * factors[labels],
            labels=labels,
            cells=places,
            own=own,
        )

    def take(self, rows: jax.Array) -> Self:
        """Return some of the rows."""
        return jax.tree.map(lambda part: part.take(rows, axis=part.ndim // 2, mode="clip"), self)

    @property
    def _is_own_class(self) -> jax.Array:
        return jnp.arange(len(self.weights), dtype=jnp.int32)[:, None] == self.labels[None]

    @property
    def mass(self) -> jax.Array:
        """The (N, m) weights of the classes."""
        # As a product, which a CPU computes several times as fast as the sum.
        others = self.weights @ jnp.ones(self.weights.shape[2], self.weights.dtype)
        return others + self._is_own_class * self.on_own_cell[None]

    @property
    def belief(self) -> jax.Array:
        """The (m, N) probabilities of the classes."""
        return normalise(self.mass.T)

    def scaled(self, factors: jax.Array) -> Self:
        """Multiply each row's weights by a factor for each class, of shape (N, m)."""
        own = jnp.sum(jnp.where(self._is_own_class, factors, 0), axis=0)
        return self.replace(
            weights=self.weights * factors[..., None], on_own_cell=self.on_own_cell * own
        )

    def after(
        self, column: Column, kernel: jax.Array, counts: jax.Array, slots: jax.Array
    ) -> tuple[Self, jax.Array]:
        """Read one more column, given its cells' (N, S, C) counts and each row's own slot.

        Returns the new weights, and the (m, N) belief that they give. That is summed before the
        classes are scaled, so whoever wants only the belief makes one pass over the weights.
        """
        smoothed = kernel[None] @ counts
        likelihood, mass = column.likelihood(smoothed), counts.sum(axis=1)
        is_read, least = slots < len(kernel) - 1, CELL_FLOOR * column.shares[slots]

        def without_row(count: jax.Array, total: jax.Array) -> jax.Array:
            """Return the factor by which the smoothed share of a row's slot falls."""
            rest = (total - self.own).clip(min=0)
            left = jnp.maximum(count - self.own * jnp.diagonal(kernel)[slots], least * rest)
            return jnp.where(is_read, safe_divide(left * total, count * rest), 1)

        at = self.labels, slots, self.cells
        in_cell = without_row(smoothed[at], mass[self.labels, self.cells])
        in_class = without_row(smoothed.sum(axis=2)[at[:2]], mass.sum(axis=1)[self.labels])
        of_class = jnp.where(is_read, column.class_factor(slots, self.labels, self.own), 1)
        factors = jnp.where(self._is_own_class, safe_divide(of_class, in_class)[None], 1)
        read = self.replace(
            weights=bayes_update(self.weights, likelihood.take(slots, axis=1, mode="clip")),
            on_own_cell=bayes_update(self.on_own_cell, likelihood[at] * in_cell),
        )
        by_class = read.mass * factors
        total = by_class.sum(axis=0, keepdims=True)
        return read.scaled(safe_divide(factors, total)), safe_divide(by_class, total).T
