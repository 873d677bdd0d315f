"""The inverse Cholesky factor of a matrix whose rows and columns come and go."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.branching import repeat_while
from jaxsel._core.numerics import diagonal, first_few, masked_rsqrt, set_padded, take_padded
from jaxsel._core.pytree import Record
from jaxsel.linalg.whitening import whiten

RowsAt = Callable[[jax.Array], jax.Array]  # gives the rows of A at some slots, padded with -1


class InverseRoot(Record):
    """The lower-triangular P with ``P A P' = I``, so that ``inv(A) = P'P``.

    A slot that is empty, or that those before it explain, has a row and a column of zeros.
    """

    labels: jax.Array  # of what each slot holds; -1 for nothing
    matrix: jax.Array

    @classmethod
    def empty(cls, size: int, dtype: jnp.dtype) -> Self:
        """Return the root of a matrix whose slots are all empty."""
        return cls(labels=jnp.full(size, -1, jnp.int32), matrix=jnp.zeros((size, size), dtype))

    @property
    def inverse_pivots(self) -> jax.Array:
        """One over what the earlier slots leave of each diagonal entry of A; 0 if it is skipped."""
        return jnp.square(diagonal(self.matrix))

    def moved_to(self, labels: jax.Array, rows_at: RowsAt, tile: int) -> Self:
        """Follow A to other labels, ``tile`` slots at a time. A slot takes size^2 operations.

        Bordering A with rows ``[B, D]`` borders P with ``inv(L) [-C P, I]``, where ``C = B P'`` and
        ``L L' = D - C C'``. A row depends on all before it, so all after a change are renewed.
        """
        positions = jnp.arange(len(labels), dtype=jnp.int32)
        first = jnp.min(jnp.where(self.labels != labels, positions, len(labels)))

        def border(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            P, stale = state
            slots = first_few(stale, tile)
            rows = rows_at(slots)
            C = jnp.where(positions[None] < slots[0], rows @ P.T, 0)
            D = take_padded(rows, slots, axis=1)
            present = (take_padded(labels, slots, fill=-1) >= 0) & (diagonal(D) > 0)
            unit = masked_rsqrt(diagonal(D), present)[:, None]
            identity = (slots[:, None] == positions[None]).astype(P.dtype)
            new, _ = whiten(unit * (D - C @ C.T) * unit.T, unit * (identity - C @ P))
            return set_padded(P, slots, new), set_padded(stale, slots, False)

        stale = (positions >= first) & ((labels >= 0) | (self.labels >= 0))
        matrix, _ = repeat_while(lambda state: state[1].any(), border, (self.matrix, stale))
        return self.replace(labels=labels, matrix=matrix)
