"""A growing least-squares model in which dependent columns never count, ridge or no ridge."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.numerics import (
    dependence_tolerance,
    masked_rsqrt,
    safe_divide,
    set_padded,
    take_padded,
)
from jaxsel._core.products import column_squares
from jaxsel._core.pytree import Record
from jaxsel._core.types import Scalar
from jaxsel._data.views import GramView
from jaxsel.linalg.cholesky import (
    PartialCholesky,
    cholesky_add,
    cholesky_remove,
    cholesky_start,
    left_after,
    left_by,
)
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.scores import Blocks
from jaxsel.linalg.whitening import whiten, whitened_squares

_WIDEST_TILE = 32


class Span(Record):
    """The factor of a ridge fit, beside that of the Gram matrix without the ridge (``bare``).

    Under a ridge no column is ever dependent, and a copy of a chosen one still shows a gain. So
    dependence is judged on the bare factor, which is left out when there is no ridge.
    """

    fit: PartialCholesky
    bare: PartialCholesky | None
    # Each group's Gram block after projecting out the model, in either factor, where wanted.
    fit_blocks: Blocks = ()
    bare_blocks: Blocks = ()
    # What each of the model's columns explains, which for many targets is slow to add up anew.
    explained: jax.Array | None = None

    @classmethod
    def start(
        cls, view: GramView, capacity: int, ridge: jax.Array | None, blocks: Blocks = ()
    ) -> Self:
        """Return the empty model."""
        correlation, diagonal = view.targets.correlation, view.scaling.varies
        explained = jnp.zeros(capacity, correlation.dtype) if len(correlation) > 1 else None
        if ridge is None:
            fit = cholesky_start(correlation, diagonal, capacity=capacity)
            return cls(fit=fit, bare=None, fit_blocks=blocks, explained=explained)
        return cls(
            fit=cholesky_start(correlation, diagonal, capacity=capacity, ridge=ridge),
            bare=cholesky_start(correlation[:0], diagonal, capacity=capacity),
            fit_blocks=with_ridge(blocks, ridge),
            bare_blocks=blocks,
            explained=explained,
        )

    @property
    def independent(self) -> jax.Array:
        """The mask of columns that the model does not already explain."""
        remaining = (self.bare or self.fit).remaining
        return remaining > dependence_tolerance(remaining)

    def add(
        self, columns: jax.Array, gram_rows: jax.Array, groups: Groups, max_rank: jax.Array
    ) -> Self:
        """Add those of the columns that are independent."""
        bare, bare_blocks = None, self.bare_blocks
        if self.bare is not None:
            bare, added, rows = cholesky_add(self.bare, columns, gram_rows, max_rank=max_rank)
            bare_blocks = project_out(self.bare_blocks, rows, groups)
            columns = jnp.where(added, columns, -1)
        fit, _, rows = cholesky_add(self.fit, columns, gram_rows, max_rank=max_rank)
        fit_blocks = project_out(self.fit_blocks, rows, groups)
        new = self.replace(fit=fit, bare=bare, fit_blocks=fit_blocks, bare_blocks=bare_blocks)
        return new._noting(self.fit.rank + jnp.arange(len(columns), dtype=jnp.int32))

    def _noting(self, places: jax.Array) -> Self:
        if self.explained is None:
            return self
        squares = jnp.square(take_padded(self.fit.solved, places)).sum(axis=1)
        return self.replace(explained=set_padded(self.explained, places, squares))

    @property
    def left(self) -> jax.Array:
        """The share of y that is left, with the ridge's term."""
        return left_by(self.fit.solved) if self.explained is None else left_after(self.explained)

    def remove(self, remove: jax.Array, groups: Groups) -> Self:
        """Remove the columns at the masked positions."""

        def without(factor: PartialCholesky, blocks: Blocks) -> tuple[PartialCholesky, Blocks]:
            smaller = cholesky_remove(factor, remove)
            whole = project_out(blocks, factor.rows, groups, sign=-1)
            return smaller, project_out(whole, smaller.rows, groups)

        fit, fit_blocks = without(self.fit, self.fit_blocks)
        bare, bare_blocks = (
            (None, ()) if self.bare is None else without(self.bare, self.bare_blocks)
        )
        new = self.replace(fit=fit, bare=bare, fit_blocks=fit_blocks, bare_blocks=bare_blocks)
        return new._noting(jnp.arange(len(remove), dtype=jnp.int32))

    def unexplained(self, weights: jax.Array) -> jax.Array:
        """Return the share of y that is left by the model's weights, without the ridge's term."""
        left = self.left
        return left if self.bare is None else left - self.fit.ridge * jnp.square(weights).sum()

    def column_gains(self, usable: jax.Array) -> jax.Array:
        """Return what each column alone would explain after a refit."""
        remaining = jnp.where(usable, self.fit.remaining, 0)
        return safe_divide(column_squares(self.fit.correlation), remaining)

    def group_gains(self, groups: Groups, usable: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return what each group would explain after a refit, and how it magnifies rounding.

        The gain is ``r' inv(T) r``, for T the group's Schur complement given the model.
        """
        gains, magnifications = [], []
        squares = column_squares(self.fit.correlation)
        parts = map(groups.split, (self.fit.correlation.T, squares, self.fit.remaining, usable))
        for bucket, (r, own, remaining, keep) in enumerate(zip(*parts, strict=True)):
            block = self.fit_blocks[bucket]
            if block is None:
                # A lone column needs only the length of its correlations with many targets.
                block = remaining[:, :, None]
                r = r if r.shape[-1] == 1 else jnp.sqrt(own)[:, :, None]
            elif self.bare is not None:
                bare_block = self.bare_blocks[bucket]
                assert bare_block is not None
                keep = whiten(bare_block, r[..., :0], keep=keep)[1] > 0
            gain, pivot = whitened_squares(block, r, keep)
            gains.append(gain)
            magnifications.append(masked_rsqrt(pivot, pivot > 0))
        return groups.merge(gains), groups.merge(magnifications)


def tile_width(groups: Groups) -> int:
    """Return how many columns of a group are added at a time."""
    return min(groups.widest, _WIDEST_TILE)


def with_ridge(blocks: Blocks, ridge: jax.Array | None) -> Blocks:
    """Add a ridge to the diagonal of each group's block."""
    if ridge is None:
        return blocks
    return tuple(
        None if b is None else b + ridge * jnp.eye(b.shape[-1], dtype=b.dtype)[None] for b in blocks
    )


def project_out(blocks: Blocks, rows: jax.Array, groups: Groups, sign: Scalar = 1) -> Blocks:
    """Take from each group's block the products of some rows; for the sign -1, add them."""
    return tuple(
        None if block is None else block - sign * jnp.einsum("gsk,gtk->gst", part, part)
        for block, part in zip(blocks, groups.split(rows.T), strict=False)
    )
