"""Straight lines: the componentwise linear learner, and the least-squares fit at step 0.

Both see X only through a `GramView`, so X may be sparse, sharded or moments.
"""

from __future__ import annotations

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import masked_rsqrt, safe_divide
from jaxsel._core.pytree import Record
from jaxsel._data.scaling import Scaling
from jaxsel._data.views import GramView, LazyGram, RowsView
from jaxsel._models.terms import Lines
from jaxsel.boosting.learner import Basis, Learner, StoredBasis, rows_of, weights_of, with_rows
from jaxsel.linalg.whitening import whiten


class Linear(Learner):
    """A straight line in one column: the learner that ``"linear"`` names."""

    def prepare(self, view: GramView, exclude: jax.Array) -> Columns:
        shrinkage, eligible = _candidates(view.scaling, exclude)
        return Columns(shrinkage=shrinkage, eligible=eligible, view=view)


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

    def restrict(self, view: GramView, candidates: jax.Array) -> Basis:
        shrinkage, picked = self.shrinkage[candidates], candidates >= 0
        if not isinstance(view, LazyGram):
            return Columns(shrinkage=shrinkage, eligible=picked, view=view.restrict(candidates))
        # The known scaling is held fixed and then corrected by a mean of 0 and a spread of 1,
        # which carry the derivative at the price of two products.
        known, weights = self.view.scaling.take(candidates), weights_of(view)
        Z = known.apply(view.rows.matrix.take(candidates)).T
        mean = Z @ weights if known.fit_intercept else jnp.zeros_like(known.shift)
        inverse_spread = masked_rsqrt(jnp.square(Z) @ weights - mean**2, picked)
        centre = known.mean + safe_divide(mean, known.inverse_scale)
        return StoredColumns(
            shrinkage=shrinkage,
            eligible=picked,
            weights=weights,
            vectors=((Z - mean[:, None]) * inverse_spread[:, None])[:, None],
            terms=Lines(columns=candidates[:, None], centre=centre),
            maps=(known.inverse_scale * inverse_spread)[:, None, None],
        )


class StoredColumns(StoredBasis):
    """A few standardised columns."""

    fits_constant: ClassVar[bool] = False


@compiled()
def _candidates(scaling: Scaling, exclude: jax.Array) -> tuple[jax.Array, jax.Array]:
    return jnp.ones_like(scaling.shift)[:, None], scaling.varies & ~exclude


class Start(Record):
    """The fit at step 0: the mean, and the columns that are always in. Its residual is boosted."""

    mean: jax.Array
    scale: jax.Array
    total_weight: jax.Array
    mse: jax.Array  # of the standardised response
    lines: Lines
    slopes: jax.Array  # of the standardised response on the standardised columns
    coef: jax.Array  # the same in the data's units


def start_of(view: GramView, always: jax.Array) -> Start:
    """Fit the columns that are always in, which are padded with -1."""
    scaling, targets = view.scaling.take(always), view.targets
    slopes, explained = jnp.zeros(0, targets.scale.dtype), jnp.zeros_like(targets.scale)
    if len(always):
        few = view.restrict(always)
        scaling, targets = few.scaling, few.targets
        whitener, _ = whiten(few.gram, jnp.eye(len(always), dtype=few.gram.dtype))
        solved = whitener @ targets.correlation[0]
        slopes, explained = solved @ whitener, solved @ solved
    return Start(
        mean=targets.mean[0],
        scale=targets.scale,
        total_weight=scaling.total_weight,
        mse=jnp.where(targets.scale > 0, jnp.maximum(1 - explained, 0), 0),
        lines=Lines(columns=always[:, None], centre=scaling.mean),
        slopes=slopes,
        coef=slopes * targets.scale * scaling.inverse_scale,
    )


def differentiable_start(view: GramView, always: jax.Array) -> Start:
    """Return `start_of`, with a derivative that touches no other column of X."""
    start = start_of(view, always)
    if len(always) or not isinstance(view, LazyGram):
        return start
    _, mean, scale = view.standardised_targets()
    return start.replace(
        mean=mean[0],
        scale=scale,
        total_weight=view.rows.row_weights.sum(),
        lines=lax.stop_gradient(start.lines),
        coef=start.slopes,  # empty, like the lines
    )


def residual_of(view: GramView, start: Start) -> jax.Array:
    """Return the standardised residual of every row at step 0."""
    view, always = with_rows(view), start.lines.columns[:, 0]
    rows, u = view.rows, view.standardised_targets()[0][:, 0]
    if not len(always):
        return u
    return u - rows.restrict(always).take(jnp.arange(len(always), dtype=jnp.int32)) @ start.slopes


def first_correlations(view: GramView, basis: Basis, start: Start) -> tuple[jax.Array, jax.Array]:
    """Return the products of the residual at step 0 with every candidate and the constant."""
    if not isinstance(basis, Columns):
        u = residual_of(view, start)
        return basis.correlate(u[None]).reshape(basis.shrinkage.shape), u @ rows_of(view).weights
    correlation = view.targets.correlation[0]
    if len(start.slopes):
        correlation -= start.slopes @ view.columns(start.lines.columns[:, 0])
    return correlation[:, None], jnp.zeros_like(start.mean)
