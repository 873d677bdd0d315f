"""The sweep operator, which moves columns into and out of a least-squares fit in O(p^2) each.

For a Gram matrix G with a unit diagonal, and the kept columns K, the tableau T holds ``-inv(G_KK)``
among those, and among the others their Gram matrix after projecting out K. Beside it, B holds the
kept columns' weights, and the others' products with the residual. So ``B_A' inv(|T_AA|) B_A / 2``
is what columns A would gain if they are out, and what their removal would cost if they are in.

To move A, with the sign s = 1 inwards and -1 outwards, take ``V = T[A]``, set ``V[:, A] = -s I``,
clear the rows and columns of A, and subtract ``V' inv(T_AA) V``.

References
----------
Goodnight (1979), "A tutorial on the SWEEP operator", in the symmetric form of Dempster (1969).
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.branching import repeat_while, select, when
from jaxsel._core.lapack import cholesky, solve_triangular
from jaxsel._core.numerics import diagonal, set_padded, take_padded
from jaxsel._core.products import column_squares, transposed
from jaxsel._core.pytree import Record
from jaxsel.linalg.cholesky import left_by
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.scores import Blocks
from jaxsel.linalg.span import project_out
from jaxsel.linalg.whitening import whiten, whitened_squares

_PENDING = 64  # updates of rank one, which then reach the whole tableau in one product
_GROWTH, _MOST_DAMPINGS = 4, 12
_WEAR = 32  # the factor by which the inverse may shrink before it is taken afresh


def least_pivot(array: jax.Array) -> float:
    """Return the remaining squared norm under which an inverse keeps a third of its digits."""
    return epsilon(array) ** (2 / 3)


class _Trial(NamedTuple):
    """A factorisation under the damping of some level, which at level 0 is none."""

    solved: jax.Array
    level: jax.Array
    damping: jax.Array
    is_sound: jax.Array


class Tableau(Record):
    """T and B for ``G + damping I``. The damping is 0 unless the kept columns are dependent.

    It then makes their weights the shortest that fit, so a column that others can replace costs
    next to nothing, and leaves first.
    """

    kept: jax.Array
    B: jax.Array  # (t, p)
    value: jax.Array  # half the share of the targets that is left, with the damping's term
    damping: jax.Array
    diagonal: jax.Array  # of T
    blocks: Blocks  # of T, for each group
    # T is `base`, cleared where a column `has_moved`, less `pending' diag(signs) pending`.
    base: jax.Array
    has_moved: jax.Array
    pending: jax.Array
    signs: jax.Array
    n_pending: jax.Array
    peak: jax.Array  # the inverse's largest entry so far, which sets the size of rounding errors

    @classmethod
    def of(
        cls, T: jax.Array, B: jax.Array, kept: jax.Array, groups: Groups, value: jax.Array
    ) -> Self:
        """Return a tableau with nothing pending."""
        zero = jnp.zeros((), T.dtype)
        blocks = (T[own[:, :, None], own[:, None]] for own in groups.buckets)
        return cls(
            kept=kept,
            B=B,
            value=value,
            damping=zero,
            diagonal=diagonal(T),
            blocks=tuple(block if block.shape[1] > 1 else None for block in blocks),
            base=T,
            has_moved=jnp.zeros_like(kept),
            pending=jnp.zeros((_PENDING, len(T)), T.dtype),
            signs=jnp.zeros(_PENDING, T.dtype),
            n_pending=jnp.int32(0),
            peak=jnp.max(-diagonal(T)),
        )

    @classmethod
    def afresh(cls, gram: jax.Array, b: jax.Array, kept: jax.Array, groups: Groups) -> Self:
        """Move all the kept columns in at once, under the least damping that keeps some digits."""
        p, least = len(gram), least_pivot(gram)
        identity, both = jnp.eye(p, dtype=gram.dtype), kept[:, None] & kept[None]

        def fails(trial: _Trial) -> jax.Array:
            return ~trial.is_sound & (trial.level < _MOST_DAMPINGS)

        def attempt(trial: _Trial) -> _Trial:
            level = trial.level + fails(trial)  # under a vmap, one that has passed repeats itself
            damping = jnp.where(level > 0, least * _GROWTH**level / 2, 0).astype(gram.dtype)
            lower = cholesky(jnp.where(both, gram + damping * identity, identity))
            V = jnp.hstack([jnp.where(both, -identity, gram), b.T])
            solved = solve_triangular(lower, jnp.where(kept[:, None], V, 0), lower=True)
            is_sound = (jnp.where(kept, column_squares(solved)[:p], 0) <= 1 / least).all()
            return _Trial(solved, level, damping, is_sound & jnp.isfinite(diagonal(lower)).all())

        zero = jnp.zeros((), gram.dtype)
        first = _Trial(
            jnp.zeros((p, p + len(b)), gram.dtype), jnp.int32(-1), zero, jnp.array(False)
        )
        solved, _, damping, _ = repeat_while(fails, attempt, first)
        U, z = solved[:, :p], solved[:, p:]
        cleared = jnp.where(kept[:, None] | kept[None], 0, gram + damping * identity)
        T, B = cleared - transposed(U) @ U, jnp.where(kept[None], 0, b) - transposed(z) @ U
        return cls.of(T, B, kept, groups, left_by(z) / 2).replace(damping=damping)

    @property
    def is_worn(self) -> jax.Array:
        """Whether it should be taken `afresh`, as what is left of the inverse has few digits."""
        now = jnp.max(jnp.where(self.kept, -self.diagonal, 1))
        has_shrunk = (self.peak > _WEAR * now) & (self.peak > least_pivot(now) ** -0.5)
        is_singular = now > _GROWTH / least_pivot(now)
        return has_shrunk | is_singular | ~((self.diagonal < 0) | ~self.kept).all()

    def swept(self, columns: jax.Array, inwards: jax.Array, groups: Groups) -> Self:
        """Move a few columns in, or out. The column -1 is padding."""
        old = self._with_room(len(columns))
        present, sign = columns >= 0, jnp.where(inwards, 1, -1).astype(old.B.dtype)
        own = columns[:, None] == jnp.arange(len(old.kept), dtype=jnp.int32)[None]
        moves, identity = own.any(axis=0), jnp.eye(len(columns), dtype=sign.dtype)
        is_cleared = take_padded(old.has_moved, columns)[:, None] | old.has_moved[None]
        rows = jnp.where(is_cleared, 0, take_padded(old.base, columns))
        ahead = take_padded(old.pending, columns, axis=1) * old.signs[:, None]
        rows -= transposed(ahead) @ old.pending

        whitener, pivots = whiten(sign * take_padded(rows, columns, axis=1), identity, keep=present)
        U = whitener @ jnp.where(moves[None], -sign * own, rows)
        z = whitener @ take_padded(old.B, columns, axis=1).T
        new_diagonal = jnp.where(moves, 0, old.diagonal) - sign * column_squares(U)
        cleared = tuple(
            None if block is None else jnp.where(part[:, :, None] | part[:, None], 0, block)
            for block, part in zip(old.blocks, groups.split(moves), strict=True)
        )
        places = old.n_pending + jnp.arange(len(columns), dtype=jnp.int32)
        is_sound = ((pivots > least_pivot(pivots)) | ~present).all()
        return old.replace(
            kept=jnp.where(moves, inwards, old.kept),
            B=jnp.where(moves[None], 0, old.B) - (sign * z.T) @ U,
            value=old.value - sign * jnp.square(z).sum() / 2,
            diagonal=new_diagonal,
            blocks=project_out(cleared, U, groups, sign),
            has_moved=old.has_moved | moves,
            pending=set_padded(jnp.where(moves[None], 0, old.pending), places, U),
            signs=set_padded(old.signs, places, sign),
            n_pending=old.n_pending + len(columns),
            peak=jnp.where(is_sound, jnp.maximum(old.peak, jnp.max(-new_diagonal)), jnp.inf),
        )

    def _with_room(self, count: int) -> Self:
        def applied(T: jax.Array) -> jax.Array:
            cleared = jnp.where(self.has_moved[:, None] | self.has_moved[None], 0, T)
            signed = transposed(self.pending * self.signs[:, None])
            return jnp.where(is_full, cleared - signed @ self.pending, T)

        is_full = self.n_pending + count > _PENDING
        empty = jnp.zeros_like(self.has_moved), 0 * self.signs, 0 * self.n_pending
        has_moved, signs, n = select(is_full, empty, (self.has_moved, self.signs, self.n_pending))
        base = when(is_full, applied, self.base)
        return self.replace(base=base, has_moved=has_moved, signs=signs, n_pending=n)

    def changes(self, groups: Groups, counted: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return twice the change in the value were each group to move, and its mean pivot.

        Only the ``counted`` columns move, and those of a group are all in or all out.
        """
        signs, squares = jnp.where(self.kept, -1, 1), column_squares(self.B)
        parts = map(groups.split, (self.B.T, squares, signs, self.diagonal, counted))
        changes, pivots = [], []
        for block, B, own, sign, entry, keep in zip(self.blocks, *parts, strict=True):
            if block is None:
                block, B = entry[:, :, None], lax.sqrt(own)[:, :, None]
            change, pivot = whitened_squares(block * sign[:, :, None], B, keep)
            changes.append(change)
            pivots.append(pivot)
        return groups.merge(changes), groups.merge(pivots)
