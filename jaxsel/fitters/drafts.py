"""The gradients of a smooth loss at its next few fits, from one product with X.

On wide data most of a step is the pass over X for the gradient, and a product with many residuals
costs only a few such passes. So a draft runs ahead on a working set of the best columns, and X is
multiplied once by the residuals of all its fits. The search itself still scores every column, which
certifies each guess: it finds its residual here only for as long as it does as the draft did. A
wrong guess costs time, and changes no answer.

References
----------
Tibshirani et al. (2012), "Strong rules for discarding predictors in lasso-type problems", on
solving within a working set and checking the other columns afterwards.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.branching import repeat_while, when
from jaxsel._core.jax_internals import vmap_size
from jaxsel._core.numerics import dependence_tolerance, safe_divide, set_padded, take_padded
from jaxsel._core.products import transposed
from jaxsel._core.pytree import Record
from jaxsel._core.tuning import block_sizes
from jaxsel._data.dense import LARGE_TILES
from jaxsel._data.views import RowsView
from jaxsel.fitters.lookahead import beside_the_model
from jaxsel.fitters.protocol import Outlook
from jaxsel.fitters.refit import Fit, refit
from jaxsel.linalg.routes import WORKING_SET
from jaxsel.linalg.scores import first_best
from jaxsel.losses.linear import LinearObjective, LinearRestriction
from jaxsel.losses.objective import Objective
from jaxsel.selection.candidates import Candidates

_LEAST_SETS = 32  # working sets in the width of X; with fewer, a pass costs less than a draft
_SHORTEST = 8  # of the drafts that there is room for
_PASSES = 0.25  # that a product costs, for each of its residuals
_FORGIVEN = 0.125  # of a pass, at each step: so much may be lost to drafts that go wrong
_SAME_EPSILONS = 16


def draft_length(objective: Objective, candidates: Candidates, n_slots: int) -> int:
    """Return the most steps that a draft should take; 0 where none would pay.

    Under a ``vmap`` the fits share their passes already.
    """
    if not isinstance(objective, LinearObjective) or candidates.groups.widest > 1:
        return 0
    if objective.signs is not None:  # a draft knows nothing of them, and would guess wrongly
        return 0
    (n, p), matrix, sizes = objective.rows.shape, objective.rows.matrix, block_sizes()
    length = min(min(matrix.fetch_columns, sizes.fetch_columns) // objective.shape[1], n_slots)
    is_wide = p >= _LEAST_SETS * WORKING_SET
    is_large = n * p >= LARGE_TILES * sizes.tile_elements  # or it would not repay the compiling
    is_alone = max(map(vmap_size, jax.tree.leaves((objective, candidates)))) == 1
    return length if is_wide and is_large and is_alone and length >= _SHORTEST else 0


class Draft(Record):
    """The m adds that were last guessed, and the residuals and gradients after each."""

    groups: jax.Array  # -1 past the end
    slopes: jax.Array  # (m, t, n); NaN where there is no gradient
    gradients: jax.Array  # (m, t, p)
    debt: jax.Array  # the passes over X that drafts have cost, and have yet to save

    @classmethod
    def empty(cls, objective: LinearObjective, length: int) -> Self:
        """Return a draft of no steps."""
        (n, p), t, dtype = objective.rows.shape, objective.shape[1], objective.dtype
        return cls(
            groups=jnp.full(length, -1, jnp.int32),
            slopes=jnp.full((length, t, n), jnp.nan, dtype),
            gradients=jnp.zeros((length, t, p), dtype),
            debt=jnp.zeros((), dtype),
        )

    def _find(self, slopes: jax.Array, weights: jax.Array) -> jax.Array:
        """Return the step that has these residuals, or -1.

        Columns have unit length, so two gradients differ by no more than their residuals do.
        """
        unit = jnp.abs(slopes).max()  # which keeps the squares in range
        distances = jnp.square((self.slopes - slopes[None]) / unit).sum(axis=1) @ weights
        size = jnp.square(slopes / unit).sum(axis=0) @ weights
        return first_best(-distances, 0, distances <= (_SAME_EPSILONS * epsilon(size)) ** 2 * size)

    def gradient(self, rows: RowsView, slopes: jax.Array) -> jax.Array:
        """Return the (t, p) gradient for (t, n) slopes, by a pass over X unless it is here."""
        step = self._find(slopes, rows.weights)
        return when(step < 0, lambda _: rows.correlate(slopes.T), self.gradients[step])

    def renewed(
        self,
        restriction: LinearRestriction,
        fit: Fit,
        magnitude: jax.Array,
        candidates: Candidates,
        outlook: Outlook,
        *,
        luck: jax.Array,
        refitting: bool,
    ) -> Self:
        """Draft anew, if the search has left this draft and many clear gains are in sight.

        No draft is made while earlier ones have yet to pay for themselves.
        ``luck`` is a gain that noise seldom reaches, and ``refitting`` tells whether the rule
        allows for what the model explains of a column.
        """
        rows, (length, t, n) = restriction.objective.rows, self.slopes.shape
        was_of_use = self._find(restriction.slopes(fit.theta), rows.weights) >= 0
        debt = jnp.maximum(self.debt - jnp.where(was_of_use, 1, _FORGIVEN), 0)
        price = _PASSES * length
        wanted = (outlook.group >= 0) & ~(self.groups == outlook.group).any() & (debt < price)
        wanted &= jnp.sum((outlook.scores.gain > luck) & (outlook.worth > 0)) > price

        def anew(old: Self) -> Self:
            guess = _guess(
                restriction, fit, magnitude, candidates, outlook, luck, length, refitting
            )
            pays = jnp.sum(guess.groups >= 0) > price

            def multiplied(_: jax.Array) -> jax.Array:
                vectors = guess.slopes.reshape(length * t, n).T
                return rows.correlate(vectors).reshape(old.gradients.shape)

            return old.replace(
                groups=guess.groups,
                slopes=jnp.where(pays, guess.slopes, jnp.nan),
                gradients=when(pays, multiplied, old.gradients),
                debt=debt + 1 + pays * price,
            )

        return when(wanted, anew, self.replace(debt=debt))


class _Guess(NamedTuple):
    """Forward selection within a working set of s columns."""

    fit: Fit
    chosen: jax.Array
    unexplained: jax.Array  # (s, s): their Gram matrix, after projecting out the model
    pick: jax.Array  # the place of the column to add next; -1 at the end
    groups: jax.Array
    slopes: jax.Array


def _guess(
    restriction: LinearRestriction,
    fit: Fit,
    magnitude: jax.Array,
    candidates: Candidates,
    outlook: Outlook,
    luck: jax.Array,
    length: int,
    refitting: bool,
) -> _Guess:
    """Make the planned add, and go on while the next ones can be foreseen.

    Once clear gains have run out, the residual is noise that the working set was not chosen by. So
    a draft ends there.
    """
    objective, w, score = restriction.objective, restriction.w, outlook.scores.score
    merit = outlook.worth * jnp.square(safe_divide(score, score.max()))
    listed = candidates.groups.best_within(set_padded(merit, outlook.group, jnp.inf), WORKING_SET)
    columns, worth = (
        candidates.groups.columns_in(listed, WORKING_SET),
        take_padded(outlook.worth, listed),
    )
    Z, weighted, explained = beside_the_model(restriction, fit, columns)

    def add(old: _Guess) -> _Guess:
        step, size = (jnp.sum(own >= 0, dtype=jnp.int32) for own in (old.groups, old.chosen))
        chosen = set_padded(old.chosen, size, listed[old.pick])
        new = refit(objective, old.fit, candidates.model_columns(chosen), magnitude)
        now = objective.as_fitted(new.columns, new.kept)
        slopes, ridges = now.slopes(new.theta), objective.ridges(columns)
        ridges = safe_divide(ridges, now.mean_curvature(new.theta))
        row = old.unexplained[old.pick]
        unexplained = old.unexplained - jnp.outer(row, safe_divide(row, row[old.pick]))
        left, gradient = jnp.diag(unexplained), weighted @ slopes.T
        squares = worth * jnp.square(safe_divide(gradient, jnp.abs(gradient).max())).sum(axis=1)
        squares = safe_divide(squares, left + ridges) if refitting else squares
        has_room = (step + 1 < length) & (size + 1 < len(chosen))
        goes_on = has_room & (old.fit.value - new.value > luck)
        return _Guess(
            fit=new,
            chosen=chosen,
            unexplained=unexplained,
            pick=first_best(squares, 0, goes_on & (left > dependence_tolerance(left))),
            groups=set_padded(old.groups, step, listed[old.pick]),
            slopes=set_padded(old.slopes, step, slopes),
        )

    first = _Guess(
        fit=fit,
        chosen=outlook.chosen,
        unexplained=weighted @ Z.T - transposed(explained) @ explained,
        pick=jnp.int32(0),
        groups=jnp.full(length, -1, jnp.int32),
        slopes=jnp.zeros((length, restriction.n_predictors, len(w)), w.dtype),
    )
    return repeat_while(lambda guess: guess.pick >= 0, add, first)
