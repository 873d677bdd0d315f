"""The fitter for any smooth objective, which refits by Newton's method or L-BFGS.

The solver is most of a compiled program. So a refit that only checks a candidate's gain goes
through the same call as the refit of the model itself, in another turn of a loop.
"""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import any_in_batch, first_status, repeat_while, select, when
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import gain_tolerance, safe_divide, set_padded, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.status import Status
from jaxsel._data.weighting import Sample
from jaxsel.fitters import scores as rules
from jaxsel.fitters.drafts import Draft, draft_length
from jaxsel.fitters.lookahead import beyond_the_model, rises_without
from jaxsel.fitters.protocol import Advance, Fitter, NestedModels, Outlook, Refit, SizedModels
from jaxsel.fitters.refit import Fit, empty_fit, models_of, refit
from jaxsel.fitters.rounding import is_lost_in_rounding
from jaxsel.fitters.shortlist import CONTENDING_SHARE, Shortlist
from jaxsel.linalg.scores import (
    Blocks,
    difference_error,
    group_blocks,
    group_whiteners,
    rounding_error,
)
from jaxsel.linalg.span import tile_width
from jaxsel.losses.linear import LinearObjective, LinearRestriction
from jaxsel.losses.objective import Objective, Restriction
from jaxsel.losses.tails import Tails
from jaxsel.selection.bundles import Overlaps, column_overlaps
from jaxsel.selection.criteria import clear_deviance
from jaxsel.selection.evidence import Evidence
from jaxsel.selection.scores import Scores

_TIE_EPSILONS = 64
_REMOVALS_TRIED = 4


class State(Record):
    """The latest fit, and the sizes that set the scale of rounding errors."""

    fit: Fit
    magnitude: jax.Array  # of the value
    gradient_size: jax.Array  # an order's first residual; for any subsets, the largest score met
    whiteners: Blocks
    blocks: Blocks = ()  # of the Gram matrix, if there are signs
    draft: Draft | None = None
    # Only for any subsets, under the rule "stepwise".
    latest_scores: jax.Array | None = None
    # Only for an order.
    order: jax.Array | None = None  # of the fit
    prefixes: Fit | None = None
    shrinkage: jax.Array | None = None


class SmoothFitter(Fitter[State]):
    """A `Fitter` for an `Objective`. All rules but the two of FoBa need a linear predictor."""

    objective: Objective
    sample: Sample | None = None  # of a loss that has rows
    tails: Tails | None = None  # of the columns that the gradient is not trusted to score
    draft_length: int = static(default=0)

    @property
    def dtype(self) -> jnp.dtype:
        return self.objective.dtype

    @property
    def n_rows(self) -> int:
        return self.objective.tuning.n_rows

    @property
    def refitted_predictors(self) -> int:
        return self.objective.shape[1]

    @property
    def _signs(self) -> jax.Array | None:
        return self.objective.signs if isinstance(self.objective, LinearObjective) else None

    def scratch_size(self, n_slots: int) -> int:
        tuning = self.objective.tuning
        if self.is_nested:
            return 4 * tuning.n_rows * self.candidates.capacity(n_slots)
        return 4 * tuning.evaluation_size

    def prepared(self, n_slots: int, route: str, remedy: str) -> Self:
        capacity, n = self.candidates.capacity(n_slots), self.objective.tuning.n_rows
        t = self.objective.shape[1]
        n_elements = capacity * (4.0 * capacity + 6.0 * n + 4.0 * n_slots * t) + 12.0 * n * t
        job = f"Refitting {capacity} columns" + (f" for {t} classes or targets" if t > 1 else "")
        require_memory(n_elements, self.dtype, job, remedy)
        if self.rule in ("fr", "objective", "shortlist"):  # trials, not gradients, make their picks
            return self
        return self.replace(draft_length=draft_length(self.objective, self.candidates, n_slots))

    def start(self, n_slots: int) -> tuple[State, jax.Array]:
        candidates, groups, limits = self.candidates, self.candidates.groups, self.objective.limits
        fit = empty_fit(self.objective, candidates.capacity(n_slots))
        magnitude = jnp.maximum(jnp.abs(fit.value), limits.magnitude)
        state = State(
            fit=fit, magnitude=magnitude, gradient_size=jnp.zeros_like(magnitude), whiteners=()
        )
        if self.draft_length:
            state = state.replace(
                draft=Draft.empty(self.linear(state).objective, self.draft_length)
            )
        blocks: Blocks = ()
        if self.rule in rules.WHITENING_RULES or candidates.have_curves or self._signs is not None:
            blocks = group_blocks(self.linear(state).objective.rows, groups)
            state = state.replace(blocks=() if self._signs is None else blocks)
            state = state.replace(whiteners=group_whiteners(groups, blocks, candidates.optional))
        if self.rule == "stepwise":
            state = state.replace(latest_scores=jnp.zeros(groups.count, self.dtype))
        if self.is_nested:
            Q = self.linear(state)
            state = state.replace(
                gradient_size=Q.slope_size(fit.theta),
                order=jnp.full(n_slots, -1, jnp.int32),
                prefixes=jax.tree.map(lambda own: own[None].repeat(n_slots + 1, 0), fit.bare()),
            )
            if candidates.criterion is not None and blocks:
                ridge = safe_divide(Q.objective.ridge, Q.mean_curvature(fit.theta))
                state = state.replace(shrinkage=candidates.shrinkage(limits.usable, blocks, ridge))
        return state, fit.status if self.sample is None else self.sample.checked(fit.status)

    def started_at(self, state: State, params: jax.Array, chosen: jax.Array) -> State:
        """Return a state whose first refit sets out from the (p,) parameters of a function."""
        columns = self.candidates.model_columns(chosen)
        fit = state.fit.replace(columns=columns, theta=take_padded(params, columns))
        return state.replace(fit=fit)

    def _restriction(self, state: State) -> Restriction:
        return self.objective.as_fitted(state.fit.columns, state.fit.kept)

    def linear(self, state: State) -> LinearRestriction:
        """Return the objective on the model's columns, if it is that of a linear predictor."""
        restriction = self._restriction(state)
        assert isinstance(restriction, LinearRestriction)
        return restriction

    def usable(self, state: State) -> jax.Array:
        """Return the mask of columns that could raise the model's rank."""
        limits = self.objective.limits
        return limits.usable & self.candidates.optional & (state.fit.rank < limits.max_rank)

    def _solve(self, state: State, chosen: jax.Array, on_trial: jax.Array | None = None) -> Fit:
        """Minimise over the chosen groups, and one more that is on trial unless it is -1."""
        if on_trial is not None:
            chosen = set_padded(chosen, jnp.sum(chosen >= 0, dtype=jnp.int32), on_trial)
        columns, tile = self.candidates.model_columns(chosen), tile_width(self.candidates.groups)
        return refit(self.objective, state.fit, columns, state.magnitude, tile)

    def _gain(self, state: State, trial: Fit) -> jax.Array:
        """Return how far a fit of higher rank lies below the state's, if beyond rounding; or 0."""
        gain, least = state.fit.value - trial.value, gain_tolerance(trial.value) * state.magnitude
        return jnp.where((trial.rank > state.fit.rank) & (gain > least), gain, 0)

    def evidence(self, state: State) -> Evidence:
        assert self.sample is not None
        fit = state.fit
        evidence = self._restriction(state).evidence(fit.theta, fit.value, fit.columns, self.sample)
        return evidence.replace(shrinkage=state.shrinkage)

    def is_lost_in_rounding(self, state: State) -> jax.Array | bool:
        if not isinstance(self.objective, LinearObjective):
            return False
        return is_lost_in_rounding(self.evidence(state), state.magnitude)

    def gain_by_luck(self, state: State, n_columns: jax.Array | int) -> jax.Array:
        """Return a gain that noise seldom gives even the best of all groups, at some width."""
        fit, candidates = self.evidence(state), self.candidates
        n_groups = candidates.groups.max(fit.varies & candidates.optional).sum().astype(self.dtype)
        return clear_deviance(n_columns * fit.n_predictors, n_groups) * fit.noise / 2

    def foresee(self, state: State, outlook: Outlook) -> State:
        if state.draft is None:
            return state
        draft = state.draft.renewed(
            self.linear(state),
            state.fit,
            state.magnitude,
            self.candidates,
            outlook,
            luck=self.gain_by_luck(state, 1),
            refitting=self.rule == "stepwise",
        )
        return state.replace(draft=draft)

    # Forward scores.

    def allowed(self, state: State, gradient: jax.Array) -> jax.Array:
        """Return the part of a (t, p) gradient that the signs, if any, let each group follow."""
        if self._signs is None:
            return gradient
        groups, usable = self.candidates.groups, self.usable(state)
        return rules.in_allowed_direction(groups, state.blocks, usable, self._signs, gradient)

    def _gradient(self, state: State) -> tuple[jax.Array, jax.Array]:
        gradient, size = self._whole_gradient(state)
        return self.allowed(state, gradient), size

    def _whole_gradient(self, state: State) -> tuple[jax.Array, jax.Array]:
        """Return the usable columns' gradient, and its unit, which keeps squares in range."""
        if state.draft is None:
            gradient = self._restriction(state).gradient(state.fit.theta)
        else:
            Q = self.linear(state)
            gradient = state.draft.gradient(Q.objective.rows, Q.slopes(state.fit.theta))
        size = state.gradient_size if self.is_nested else jnp.abs(gradient).max()
        return jnp.where(self.usable(state)[None], safe_divide(gradient, size), 0), size

    def _score_of_unit_gain(self, state: State) -> jax.Array:
        """Return ``sqrt(2 h)`` for the curvature h, since a gradient g promises ``g^2 / 2h``."""
        unit = jnp.sqrt(2 * self._restriction(state).mean_curvature(state.fit.theta))
        if self.is_nested:  # with no curvature, the first residual is taken to gain the whole loss
            whole = safe_divide(state.gradient_size, jnp.sqrt(state.magnitude))
            unit = jnp.where(unit > 0, unit, whole)
        return jnp.where(unit > 0, unit, 2**0.5)

    def _by_gradient(self, state: State, gradient: jax.Array, size: jax.Array) -> Scores:
        candidates, groups = self.candidates, self.candidates.groups
        root = jnp.sqrt(rules.gradient_gains(self.rule, groups, state.whiteners, gradient))
        gain = jnp.square(size * root / self._score_of_unit_gain(state))
        useful = root > 100 * epsilon(root)
        scores = Scores.of(size * root, size * rounding_error(root, 4.0), useful, gain)
        if self.rule == "stepwise":
            scores = scores.replace(
                tested=size * jnp.sqrt(rules.squared_gradients(groups, gradient))
            )
        return (
            self.with_explained(scores, state, gradient, size) if candidates.categories else scores
        )

    def with_explained(
        self, scores: Scores, state: State, gradient: jax.Array, size: jax.Array | float = 1.0
    ) -> Scores:
        """Add the share of the residual that each group explains, given a gradient in some unit."""
        gradient *= safe_divide(size, self.linear(state).slope_size(state.fit.theta))
        explained = rules.explained_by(self.candidates, state.whiteners, gradient)
        return scores.replace(explained=explained)

    def _by_refits(self, state: State, outside: jax.Array) -> jax.Array:
        """Return each group's gain after a refit of its own."""
        wanted, order = self.candidates.groups.max(self.usable(state)) & outside, state.order
        assert order is not None

        def gain_of(group: jax.Array) -> jax.Array:
            def by_a_refit(_: jax.Array) -> jax.Array:
                trial = self._solve(state, order, jnp.where(wanted[group], group, -1))
                return self._gain(state, trial)

            return when(wanted[group], by_a_refit, jnp.zeros_like(state.magnitude))

        groups = jnp.arange(len(wanted), dtype=jnp.int32)
        return map_in_batches(gain_of, groups, item_size=16 * self.scratch_size(len(order)))

    def forward_scores(self, state: State, outside: jax.Array) -> Scores:
        if self.rule == "stepwise":
            assert state.latest_scores is not None
            return self.shortlist(state, outside, state.latest_scores).scores
        if self.rule == "fr":
            gain = self._by_refits(state, outside)
        elif self.rule == "objective":
            Q, groups = self._restriction(state), self.candidates.groups
            gain = rules.objective_gains(Q, state.fit.theta, groups, self.usable(state))
        else:
            return self._by_gradient(state, *self._gradient(state))
        root = jnp.sqrt(gain)
        scores = Scores.of(root, difference_error(root, state.magnitude), gain > 0, gain)
        if self.candidates.categories is None:
            return scores
        return self.with_explained(scores, state, *self._gradient(state))

    def shortlist(self, state: State, outside: jax.Array, earlier: jax.Array) -> Shortlist:
        """Estimate each group's gain after a refit, and doubt those that have heavy tails.

        ``earlier`` holds the scores at the model before this one.
        """
        groups, Q, fit = self.candidates.groups, self.linear(state), state.fit
        (gradient, size), unit = self._whole_gradient(state), self._score_of_unit_gain(state)
        scores = self._by_gradient(state, self.allowed(state, gradient), size)
        squares = jnp.where(outside, jnp.square(safe_divide(scores.score, size)), 0)
        score = size * jnp.sqrt(beyond_the_model(Q, fit, groups, gradient, squares, earlier))
        hoped, is_heavy = score, jnp.zeros_like(outside)
        if self.tails is not None:
            # This raises only the hope: what the clipping alone favours must not win unchecked.
            clipped = self.tails.clipped_gradient(Q.objective.rows, Q.slopes(fit.theta))
            clipped = self.allowed(state, jnp.where(self.usable(state)[None], clipped / unit, 0))
            hoped = jnp.maximum(score, unit * jnp.sqrt(rules.squared_gradients(groups, clipped)))
            is_heavy = groups.max(self.tails.heavy & self.usable(state))
        return Shortlist.empty(groups.count, self.dtype).replace(
            scores=scores.replace(score=score, gain=jnp.square(score / unit)),
            unit=unit,
            hoped_gain=jnp.square(hoped / unit),
            worth=outside.astype(self.dtype),
            doubtful=is_heavy,
        )

    # Any subsets.

    def refit(self, state: State, chosen: jax.Array, may_add: jax.Array) -> tuple[State, Refit]:
        outside = ~self.candidates.mask(chosen)
        if self.tails is None:
            state = _with_fit(state, self._solve(state, chosen))
            scores = self.forward_scores(state, outside)
        else:
            state, scores = self._refit_with_trials(state, chosen, outside, may_add)

        if self.rule == "objective":
            is_finite = jnp.isfinite(self._gradient(state)[1])
        else:
            # A function has no residual to measure its gradient by, so ties follow the top score.
            score, is_finite = scores.score, jnp.isfinite(scores.tested).all()
            top = jnp.maximum(state.gradient_size, score.max())
            error = jnp.minimum(_TIE_EPSILONS * epsilon(score) * top, score / 2)
            scores = scores.replace(error=error, useful=score > 0)
            latest = None if state.latest_scores is None else score
            state = state.replace(gradient_size=top, latest_scores=latest)
        fit, rounding = state.fit, gain_tolerance(state.magnitude) * state.magnitude
        status = first_status((~is_finite, Status.NON_FINITE), otherwise=fit.status)
        return state, Refit(fit.value, fit.rank, status, rounding, rounding, scores)

    def _refit_with_trials(
        self, state: State, chosen: jax.Array, outside: jax.Array, may_add: jax.Array
    ) -> tuple[State, Scores]:
        """Refit, and then check the best heavy-tailed groups by a refit on top of that."""
        earlier = state.latest_scores
        assert earlier is not None

        def begin(_: Fit, __: Shortlist, fit: Fit) -> tuple[Fit, Shortlist]:
            fitted = _with_fit(state, fit)
            shortlist = self.shortlist(fitted, outside, earlier)
            at_best = shortlist.hoped_gain / CONTENDING_SHARE
            matters = may_add & self.evidence(fitted).matters(at_best)
            return fit, shortlist.replace(doubtful=shortlist.doubtful & matters)

        def note(fit: Fit, shortlist: Shortlist, trial: Fit) -> tuple[Fit, Shortlist]:
            gain = jnp.nan_to_num(jnp.maximum(fit.value - trial.value, 0))
            return fit, shortlist.after_trial(gain, state.magnitude)

        def turn(own: tuple[Fit, Shortlist, jax.Array]) -> tuple[Fit, Shortlist, jax.Array]:
            fit, shortlist, has_begun = own
            trial = self._solve(_with_fit(state, fit), chosen, shortlist.on_trial)
            # A packed flag is batched, and a branch on one would copy X for each element.
            has_begun = any_in_batch(has_begun)
            fit, shortlist = jax.lax.cond(has_begun, note, begin, fit, shortlist, trial)
            return fit, shortlist.with_next_trial(), jnp.array(True)

        first = state.fit, Shortlist.empty(len(outside), self.dtype), jnp.array(False)
        fit, shortlist, _ = repeat_while(lambda own: ~own[2] | (own[1].on_trial >= 0), turn, first)
        return _with_fit(state, fit), shortlist.scores

    def backward_scores(self, state: State, chosen: jax.Array, ceiling: jax.Array) -> jax.Array:
        fit, singly = state.fit, self.candidates.groups.widest == 1
        members = self.candidates.membership(chosen, fit.columns)
        if self.rule == "stepwise":
            return rises_without(self.linear(state), fit, members, singly, _REMOVALS_TRIED)
        Q = self._restriction(state)
        return rules.rises_without_refit(Q, fit.theta, fit.value, members, singly, ceiling)

    def removal_costs(self, state: State, chosen: jax.Array) -> jax.Array:
        fit, singly = state.fit, self.candidates.groups.widest == 1
        members = self.candidates.membership(chosen, fit.columns)
        if self.rule == "stepwise":
            return rises_without(self.linear(state), fit, members, singly, len(chosen))
        return self._restriction(state).values_without(fit.theta, members) - fit.value

    def snapshot(self, state: State) -> Fit:
        return state.fit.bare()

    def models(self, snapshots: Fit, chosen: jax.Array) -> SizedModels:
        return SizedModels.stacked(*models_of(self.objective, snapshots), chosen)

    # An order. An advance is one refit.

    def advance(
        self, state: State, order: jax.Array, is_behind: jax.Array, on_trial: jax.Array | None
    ) -> tuple[State, Advance]:
        assert state.order is not None
        trial, n_steps = self._solve(state, order, on_trial), jnp.sum(order >= 0)
        gain = self._gain(state, trial)
        # The first fit has nothing to gain on, and an order that is cut gives up gains on purpose.
        is_kept = is_behind & ((gain > 0) | (n_steps <= jnp.sum(state.order >= 0)))
        is_later = is_kept & (jnp.arange(len(order) + 1) >= n_steps)
        state = state.replace(
            # The trial's design serves the fit before it too, whose new weights are just zero.
            fit=select(is_kept, trial, state.fit.replace(kept=trial.kept)),
            order=jnp.where(is_kept, order, state.order),
            prefixes=jax.vmap(select, (0, None, 0))(is_later, trial.bare(), state.prefixes),
        )
        return state, Advance(is_behind, is_behind & ~is_kept, gain, trial.status)

    def overlaps(self, state: State, members: jax.Array) -> Overlaps:
        """Judge overlap by plain correlation, as no factor of the model is at hand."""
        blocks = self.linear(state).objective.rows.blocks
        return column_overlaps(self.candidates.groups, self._gradient(state)[0], blocks, members)

    def prefixes(self, state: State, n_steps: jax.Array) -> Fit:
        assert state.prefixes is not None
        steps = jnp.arange(len(state.prefixes.value), dtype=jnp.int32).clip(max=n_steps)
        return jax.tree.map(lambda leaf: leaf[steps], state.prefixes)

    def prefix_models(self, prefixes: Fit) -> NestedModels:
        models, values = models_of(self.objective, prefixes, nested=True)
        absent_last = jnp.argsort(prefixes.columns[-1] < 0, stable=True)
        return NestedModels(
            columns=prefixes.columns[-1, absent_last],
            n_columns=prefixes.rank,
            prefixes=models.coef[:, absent_last],
            centre=models.centre[-1, absent_last],
            centred_intercept=models.free,
            loss=values,
        )


def _with_fit(state: State, fit: Fit) -> State:
    return state.replace(fit=fit, magnitude=jnp.maximum(state.magnitude, jnp.abs(fit.value)))
