"""The fitter for least squares on most of the columns, which downdates one inverse.

A Cholesky factor is quick to extend, but a removal rotates all of it. Here both moves cost the
same, and a model is only a mask until its coefficients are asked for.

References
----------
Hassibi and Stork (1993), "Second order derivatives for network pruning: Optimal Brain Surgeon".
"""

from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import repeat_while, when
from jaxsel._core.lapack import solve_positive
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import (
    first_few,
    gain_tolerance,
    masked_rsqrt,
    safe_divide,
    set_padded,
    take_padded,
    with_derivative_of,
)
from jaxsel._core.products import column_squares
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._data.views import LazyGram, RowsView, StoredGram
from jaxsel._models.linear import Model
from jaxsel._models.paths import Subsets
from jaxsel.fitters import rounding
from jaxsel.fitters.gram import GramFitter
from jaxsel.fitters.protocol import Refit, SizedModels
from jaxsel.fitters.solutions import Snapshot
from jaxsel.linalg.routes import take_route
from jaxsel.linalg.scores import assured_score, group_blocks, rounding_error
from jaxsel.linalg.span import tile_width
from jaxsel.linalg.sweep import Tableau, least_pivot
from jaxsel.linalg.whitening import whiten
from jaxsel.selection.evidence import Evidence
from jaxsel.selection.scores import Scores

_TIE_EPSILONS = 64
_FEW_MOVES = 1 / 2  # of the columns; more are quicker to take in one factorisation


class State(Record):
    """The tableau, and what every group's move would change."""

    tableau: Tableau
    usable: jax.Array  # the mask of columns that the others of their group do not explain
    changes: jax.Array


class Mask(Record):
    """One model, without its weights."""

    kept: jax.Array
    ridge: jax.Array
    value: jax.Array


class SurgeonFitter(GramFitter[State]):
    """A `Fitter` of any subsets under the rule "stepwise".

    The tableau is of ``(G + ridge I) / (1 + ridge)``, whose diagonal is 1.
    """

    view: StoredGram

    @classmethod
    def like(cls, other: GramFitter) -> Self:
        """Form the whole Gram matrix of another fitter's problem."""
        view, p = other.view, other.view.shape[1]
        size = p * (8.0 * p + 6.0 * len(view.targets.mean))
        remedy = "use start='empty', or fewer columns"
        require_memory(size, other.dtype, f"Elimination from {p} columns", remedy)
        rows = view if isinstance(view, LazyGram) else None
        if rows is not None:
            gram = take_route(rows, "gram", p).gram  # type: ignore[attr-defined]
            view = rows.with_gram(with_derivative_of(RowsView.gram, gram, rows.rows))
        return cls(**dict(vars(other), view=view, rows=rows))  # type: ignore[arg-type]

    @property
    def _ridge(self) -> jax.Array:
        return jnp.zeros((), self.dtype) if self.ridge is None else self.ridge

    def _system(self) -> tuple[jax.Array, jax.Array]:
        gram, size = self.view.gram, 1 + self._ridge
        if self.ridge is not None:
            gram = (gram + self.ridge * jnp.eye(len(gram), dtype=self.dtype)) / size
        return gram, self.view.targets.correlation / jnp.sqrt(size)

    def scratch_size(self, n_slots: int) -> int:
        return 4 * self.view.gram.size

    def prepared(self, n_slots: int, route: str, remedy: str) -> Self:
        return self

    def start(self, n_slots: int) -> tuple[State, jax.Array]:
        candidates, groups, varies = (
            self.candidates,
            self.candidates.groups,
            self.view.scaling.varies,
        )
        usable = varies & ~candidates.exclude
        for bucket, block in zip(groups.buckets, group_blocks(self.view, groups), strict=True):
            if block is None:
                continue
            for kind in (candidates.always, candidates.optional):
                keep = take_padded(varies & kind, bucket, fill=False)
                is_dependent = keep & (whiten(block, block[..., :0], keep=keep)[1] == 0)
                usable = set_padded(usable, jnp.where(is_dependent, bucket, -1).ravel(), False)
        half = jnp.asarray(0.5, self.dtype)
        tableau = Tableau.of(*self._system(), jnp.zeros_like(usable), groups, half)
        changes = jnp.zeros(groups.count, self.dtype)
        return State(tableau=tableau, usable=usable, changes=changes), self.status

    def refit(self, state: State, chosen: jax.Array, may_add: jax.Array) -> tuple[State, Refit]:
        candidates, groups = self.candidates, self.candidates.groups
        wanted = state.usable & (candidates.always | groups.spread(candidates.mask(chosen)))
        tile = tile_width(groups)
        are_many = jnp.sum(wanted != state.tableau.kept) > max(_FEW_MOVES * len(wanted), tile)

        def moving(tableau: Tableau) -> jax.Array:
            return (wanted != tableau.kept) & ~are_many

        def move(tableau: Tableau) -> Tableau:
            inwards = ~(moving(tableau) & tableau.kept).any()  # once the removals are done
            columns = first_few(moving(tableau) & (wanted == inwards), tile)
            return tableau.swept(columns, inwards, groups)

        def afresh(_: Tableau) -> Tableau:
            return Tableau.afresh(*self._system(), wanted, groups)

        tableau = repeat_while(lambda own: moving(own).any(), move, state.tableau)
        tableau = when(are_many | tableau.is_worn, afresh, tableau)
        changes, pivots = tableau.changes(groups, state.usable & candidates.optional)
        state = state.replace(tableau=tableau, changes=changes)

        value = self._value(state)
        least_gain = rounding.least_gain(2 * value) / 2
        magnification = masked_rsqrt(jnp.maximum(pivots, least_pivot(pivots)), pivots > 0)
        score = assured_score(changes, magnification, 2 * value)
        useful = (changes > 2 * least_gain) & ~candidates.mask(chosen)
        scores = Scores.of(score, rounding_error(score, magnification), useful, changes / 2)
        gradients = groups.sum(jnp.where(candidates.optional, column_squares(tableau.B), 0))
        return state, Refit(
            value=value,
            rank=tableau.kept.sum(dtype=jnp.int32),
            status=jnp.int32(Status.RUNNING),
            rounding=jnp.asarray(gain_tolerance(value) / 2, self.dtype),
            least_gain=least_gain,
            scores=scores.replace(
                tested=jnp.sqrt(gradients * (1 + self._ridge)),
                explained=jnp.minimum(safe_divide(changes, 2 * value), 1),
            ),
        )

    def _squared_weights(self, state: State) -> jax.Array:
        return jnp.where(state.tableau.kept, column_squares(state.tableau.B), 0).sum()

    def _value(self, state: State) -> jax.Array:
        """Return the objective at the tableau's weights, without the damping's term."""
        tableau = state.tableau
        return jnp.maximum(tableau.value - tableau.damping * self._squared_weights(state) / 2, 0)

    def evidence(self, state: State) -> Evidence:
        tableau, size = state.tableau, 1 + self._ridge
        columns = jnp.where(tableau.kept, jnp.arange(len(tableau.kept), dtype=jnp.int32), -1)
        left = 2 * self._value(state) - self._ridge / size * self._squared_weights(state)
        return self._evidence(columns, tableau.B.T / jnp.sqrt(size), left)

    def backward_scores(self, state: State, chosen: jax.Array, ceiling: jax.Array) -> jax.Array:
        return self.removal_costs(state, chosen)

    def removal_costs(self, state: State, chosen: jax.Array) -> jax.Array:
        tableau, rises = state.tableau, take_padded(state.changes, chosen) / 2
        # Rounding grows with the inverse, and must not decide between copies.
        inverse = self.candidates.groups.max(jnp.where(tableau.kept, -tableau.diagonal, 0))
        error = _TIE_EPSILONS * epsilon(rises) * take_padded(inverse, chosen) * rises
        least = jnp.min(rises, where=chosen >= 0, initial=jnp.inf)
        return jnp.where((chosen >= 0) & (rises - error <= least), least, rises)

    def snapshot(self, state: State) -> Mask:
        ridge = self._ridge + state.tableau.damping * (1 + self._ridge)
        return Mask(kept=state.tableau.kept, ridge=ridge, value=self._value(state))

    def _subsets(self, masks: Mask, n_groups: int) -> Subsets:
        scaling, targets = self.view.scaling, self.view.targets
        correlation, mean = targets.correlation.T * targets.scale, targets.mean
        return Subsets(
            kept=masks.kept,
            ridges=masks.ridge + (self._ridge - lax.stop_gradient(self._ridge)),
            gram=self.view.gram,
            correlation=correlation[:, 0] if targets.is_vector else correlation,
            inverse_scale=scaling.inverse_scale,
            centre=scaling.mean,
            free=mean[0] if targets.is_vector else mean,
            capacity=self.candidates.capacity(n_groups),
        )

    def models(self, snapshots: Mask, chosen: jax.Array) -> SizedModels:
        subsets, unit = self._subsets(snapshots, len(snapshots.value) - 1), self.unit
        sizes = jnp.arange(len(snapshots.value), dtype=jnp.int32)
        values = with_derivative_of(_values, snapshots.value * unit**2, subsets, unit, sizes)
        known = (snapshots.value * unit**2)[chosen][None]
        (value,) = with_derivative_of(_values, known, subsets, unit, chosen[None])
        return SizedModels(subsets, values, subsets.solved(chosen, solve_positive), value)

    def hides_a_column(self, snapshot: Mask, wanted: jax.Array) -> jax.Array:  # type: ignore[override]
        def model() -> Snapshot:
            masks = jax.tree.map(lambda leaf: leaf[None], snapshot)
            subsets = lax.stop_gradient(self._subsets(masks, self.candidates.groups.count))
            found = _standardised(subsets, jnp.int32(0))
            weights = safe_divide(found.coef.reshape(len(found.coef), -1), self.unit)
            return Snapshot(columns=found.columns, weights=weights, value=snapshot.value)

        return self._hides_a_column(model, snapshot.value, wanted)


def _standardised(subsets: Subsets, index: jax.Array) -> Model:
    plain = subsets.replace(inverse_scale=jnp.ones_like(subsets.inverse_scale))
    return plain.solved(index, solve_positive)


def _values(subsets: Subsets, unit: jax.Array, sizes: jax.Array) -> jax.Array:
    """Return the objectives of some of the models, each from a solve of its own."""

    @jax.checkpoint
    def each(subsets: Subsets, unit: jax.Array) -> jax.Array:
        def value(index: jax.Array) -> jax.Array:
            model = _standardised(subsets, index)
            return (unit**2 - jnp.sum(model.coef * subsets.correlation[model.columns])) / 2

        return map_in_batches(jax.checkpoint(value), sizes, item_size=4 * subsets.capacity**2)

    return each(subsets, unit)
