"""The componentwise linear learner, which sees X only through the engine's views."""

from typing import ClassVar, Self

import jax
import jax.numpy as jnp

from jaxsel._core.compiling import compiled
from jaxsel.boosting.learner import Basis, Learner, Terms, rows_of
from jaxsel.linalg.scaling import Scaling
from jaxsel.linalg.views import GramView, LazyGram, RowsView


class Linear(Learner):
    """A straight line in one column: the learner that ``"linear"`` names."""

    def prepare(self, view: GramView, exclude: jax.Array) -> "Columns":
        shrinkage, eligible = _offer(view.scaling, exclude)
        return Columns(shrinkage=shrinkage, eligible=eligible, view=view)


class Lines(Terms):
    """Centred columns."""

    centre: jax.Array

    def features(self, x: jax.Array) -> jax.Array:
        return x - self.centre[None, :, None]


class Columns(Basis):
    """Each standardised column is a candidate."""

    fits_constant: ClassVar[bool] = False

    view: GramView
    rows: RowsView | None = None  # kept beside a stored Gram matrix

    @property
    def fetch_count(self) -> int:
        return min(self._rows.matrix.fetch_columns, len(self.eligible))

    @property
    def _rows(self) -> RowsView:
        return rows_of(self.view) if self.rows is None else self.rows

    def take(self, candidates: jax.Array) -> jax.Array:
        return self._rows.take(candidates).T[:, None]

    def correlate(self, vectors: jax.Array) -> jax.Array:
        return self._rows.correlate(vectors.T)

    def gram_rows(self, candidates: jax.Array) -> jax.Array:
        return self.view.columns(candidates)

    def describe(self, candidates: jax.Array) -> tuple[Lines, jax.Array]:
        scaling = self.view.scaling.take(candidates)
        lines = Lines(columns=candidates[:, None], centre=scaling.mean)
        return lines, scaling.inverse_scale[:, None, None]

    def restrict(self, view: GramView, candidates: jax.Array) -> Self:
        return self.replace(
            shrinkage=self.shrinkage[candidates],
            eligible=candidates >= 0,
            view=view.restrict(candidates),
            rows=view.rows.restrict(candidates) if isinstance(view, LazyGram) else None,
        )


@compiled()
def _offer(scaling: Scaling, exclude: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.ones_like(scaling.shift)[:, None], scaling.varies & ~exclude
