"""The few standardised columns that a refit works on, kept from one refit to the next."""

import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import map_in_batches, sum_over_tiles
from jaxsel._core.branching import any_in_batch, repeat_while, when
from jaxsel._core.lapack import cholesky
from jaxsel._core.numerics import diagonal, first_few, set_padded, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.tuning import block_sizes
from jaxsel._data.dense import OneArray
from jaxsel._data.views import RowsView
from jaxsel.linalg.whitening import whiten
from jaxsel.solvers.newton import inverse_root
from jaxsel.solvers.roots import InverseRoot

_NARROWEST_SPLIT = 24
_FEW_COLUMNS = 16  # for which the careful test of dependence is as quick as any
_MANY_COLUMNS = 64  # from which it pays to extend a factor, in place of taking it anew


def standardised(rows: RowsView, columns: jax.Array) -> jax.Array:
    """Return columns of Z in shape (k, n), since arithmetic is vectorised along the last axis."""
    # A row without weight may lie far from the others, where the loss could overflow.
    return jnp.where(rows.weights[None] > 0, rows.take(columns).T, 0)


class Curvature(Record):
    """The rows' (n,) weighted second derivatives at an earlier fit, and the Hessian under them."""

    weights: jax.Array
    root: InverseRoot


class Design(Record):
    """The (1 + k, n) values of ``[1, Z[:, columns]]``, with the Gram matrix of those columns."""

    columns: jax.Array
    values: jax.Array
    gram: jax.Array
    # Only a wide design keeps these: the root of `gram` and, for one predictor, a Hessian.
    root: InverseRoot | None = None
    curvature: Curvature | None = None

    @classmethod
    def of(cls, rows: RowsView, columns: jax.Array) -> Self:
        """Read all the columns from X."""
        Z, w = standardised(rows, columns), rows.weights
        values = jnp.vstack([((w > 0) & rows.scaling.fit_intercept).astype(w.dtype), Z])
        return cls(columns=columns, values=values, gram=(Z * w[None]) @ Z.T)

    def keeping_roots(self, weights: jax.Array, with_hessian: bool) -> Self:
        """Make room for factors that grow with the design, where they pay."""
        k, dtype = len(self.columns), self.values.dtype
        if k < _MANY_COLUMNS or not block_sizes().branches:
            return self
        curvature = Curvature(weights=weights, root=InverseRoot.empty(1 + k, dtype))
        return self.replace(
            root=InverseRoot.empty(k, dtype), curvature=curvature if with_hessian else None
        )

    def moved_to(self, rows: RowsView, columns: jax.Array, tile: int) -> Self:
        """Return the design of other columns, reading the changed slots a tile at a time."""
        if not block_sizes().branches and isinstance(rows.matrix, OneArray):
            return self.of(rows, columns)  # fewer operations than finding what is new

        def read(old: Self) -> Self:
            slots = first_few(old.columns != columns, tile)
            new, places = take_padded(columns, slots, fill=-1), jnp.where(slots < 0, -1, slots + 1)
            Z = standardised(rows, new)
            values = set_padded(old.values, places, Z)
            border = _products_with(values, Z * rows.weights[None])[:, 1:]
            gram = set_padded(set_padded(old.gram, slots, border).T, slots, border)
            return old.replace(
                columns=set_padded(old.columns, slots, new), values=values, gram=gram
            )

        new = repeat_while(lambda design: (design.columns != columns).any(), read, self)
        if new.root is None:
            return new
        rows_at = functools.partial(take_padded, new.gram)
        return new.replace(root=new.root.moved_to(columns, rows_at, tile))

    def independent(self) -> jax.Array:
        """Return the mask of columns that those before them do not explain, after `moved_to`."""

        def carefully(_: object = None) -> jax.Array:
            return whiten(self.gram, self.gram[:, :0])[1] > 0

        if len(self.columns) <= _FEW_COLUMNS:
            return carefully()
        # A plain factorisation is quick, and nearly always shows that none is a close call.
        least = epsilon(self.gram) ** 0.5
        if self.root is not None:
            inverse = self.root.inverse_pivots
            return when(~(inverse < 1 / least).all(), carefully, inverse > 0)
        present = self.columns >= 0
        padded = self.gram + jnp.diag((~present).astype(self.gram.dtype))
        return when(~(jnp.square(diagonal(cholesky(padded))) > least).all(), carefully, present)

    def gram_root(self, present: jax.Array) -> jax.Array:
        """Return P with ``P'P`` the inverse Gram matrix of the independent, ``present`` columns."""
        return inverse_root(self.gram, present).T if self.root is None else self.root.matrix

    def gram_rows(self, places: jax.Array, weights: jax.Array) -> jax.Array:
        """Return some rows of the (1 + k, 1 + k) Gram matrix under (n,) row weights."""
        return _products_with(self.values, take_padded(self.values, places) * weights[None])

    def products(self, weights: jax.Array) -> jax.Array:
        """Return the (s, 1 + k, 1 + k) Gram matrices under (s, n) row weights."""
        size = len(self.values)

        def of_first(width: int) -> jax.Array:
            head, spare = self.values[:width], (0, size - width)
            if width < 2 * len(weights):
                products = _by_pairs(head, weights)
            else:
                products = map_in_batches(
                    lambda w: head @ (head * w[None]).T, weights, item_size=head.size
                )
            return jnp.pad(products, ((0, 0), spare, spare))

        if size < _NARROWEST_SPLIT or not block_sizes().branches:
            return of_first(size)
        # For much of a run the later slots are empty.
        widths = [size // 4, size // 2, 3 * size // 4, size]
        needed = any_in_batch(jnp.stack([(self.columns[w - 1 :] >= 0).any() for w in widths[:-1]]))
        branches = [functools.partial(of_first, width) for width in widths]
        return lax.switch(needed.sum(dtype=jnp.int32), branches)


def _products_with(values: jax.Array, few: jax.Array) -> jax.Array:
    """Return ``few @ values.T``, computed the other way round, which is the fast layout."""
    return lax.optimization_barrier(values @ few.T).T


def pairs(size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row and column of each distinct entry of a symmetric matrix, and their numbers."""
    first, second = (part.astype(np.int32) for part in np.triu_indices(size))
    number = np.zeros((size, size), np.int32)
    number[first, second] = number[second, first] = np.arange(len(first))
    return first, second, number


def _by_pairs(values: jax.Array, weights: jax.Array) -> jax.Array:
    """Multiply each pair of columns once for all weightings, which pays where those are many."""
    first, second, number = pairs(len(values))

    def term(counted: jax.Array, Z: jax.Array, W: jax.Array) -> jax.Array:
        return (Z.T[first] * Z.T[second]) @ (W * counted[:, None])

    size = block_sizes().gram_tile_elements // len(first)
    sums = sum_over_tiles(term, jnp.ones_like(values[0]), values.T, weights.T, size=size)
    return sums.T[:, number]
