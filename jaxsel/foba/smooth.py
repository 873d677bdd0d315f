"""FoBa's fits for any smooth objective."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.branching import first_status, repeat_while
from jaxsel._core.numerics import gain_tolerance, safe_divide, set_padded, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._data.weighting import Sample
from jaxsel._models.linear import Model
from jaxsel.fitters.rounding import is_lost_in_rounding
from jaxsel.foba.loop import FitStatistics, Fitter
from jaxsel.foba.pruning import Start
from jaxsel.foba.steps import backward_scores, gradient_scores, objective_scores
from jaxsel.linalg.scores import (
    Blocks,
    difference_error,
    group_blocks,
    group_whiteners,
    projection_scores,
)
from jaxsel.linalg.span import tile_width
from jaxsel.losses.dispersion import glm_evidence
from jaxsel.losses.linear import LinearObjective, LinearRestriction
from jaxsel.losses.lookahead import beyond_the_model, rises_without
from jaxsel.losses.objective import Objective, Restriction
from jaxsel.losses.refit import Fit, empty_fit, models_of, refit, require_room
from jaxsel.losses.shortlist import next_to_check
from jaxsel.losses.tails import Tails
from jaxsel.selection.evidence import Evidence, likelihood_evidence

_TIE_EPSILONS = 64
_REMOVALS_TRIED = 4


class State(Record):
    """The latest fit, and the largest values met, which set the scale of rounding errors."""

    fit: Fit
    magnitude: jax.Array
    top_score: jax.Array  # unless the rule is "objective"
    # Under the rule "auto": the latest scores, and what makes each group's columns orthonormal.
    scores: jax.Array | None
    whiteners: Blocks


class _Trials(Record):
    """A fit and its gradient scores, while heavy-tailed groups are tried on top of it."""

    fit: Fit
    gradient: jax.Array
    scores: jax.Array
    squares: jax.Array  # of the scores in `unit`: hoped for, or exact where `checked`
    checked: jax.Array
    doubtful: jax.Array
    unit: jax.Array  # keeps the squares in range
    curvature: jax.Array
    group: jax.Array  # the next to try, or -1
    started: jax.Array


class SmoothFitter(Fitter[State, Fit]):
    """A `Fitter` that refits by Newton steps or L-BFGS."""

    objective: Objective
    sample: Sample | None = None  # of a loss that has rows
    tails: Tails | None = None  # of the columns that the gradient is not trusted to score

    @property
    def scratch_size(self) -> int:
        return 4 * self.objective.tuning.evaluation_size

    def prepared(self, n_slots: int, route: str) -> Self:
        capacity = self.candidates.capacity(n_slots)
        require_room(self.objective, capacity, n_slots, "lower max_features")
        return self

    def start(self, n_slots: int) -> tuple[State, jax.Array]:
        fit = empty_fit(self.objective, self.candidates.capacity(n_slots))
        magnitude = jnp.maximum(jnp.abs(fit.value), self.objective.limits.magnitude)
        state = State(
            fit=fit,
            magnitude=magnitude,
            top_score=jnp.zeros_like(magnitude),
            scores=None,
            whiteners=(),
        )
        if self.rule == "auto":
            assert isinstance(self.objective, LinearObjective)
            groups, optional = self.candidates.groups, self.candidates.optional
            whiteners = group_whiteners(groups, group_blocks(self.objective.rows, groups), optional)
            state = state.replace(
                scores=jnp.zeros(groups.count, magnitude.dtype), whiteners=whiteners
            )
        return state, fit.status if self.sample is None else self.sample.checked(fit.status)

    def started_at(self, state: State, start: Start) -> State:
        columns = self.candidates.model_columns(start.slots)
        fit = state.fit.replace(columns=columns, theta=take_padded(start.params, columns))
        return state.replace(fit=fit)

    def snapshot(self, state: State) -> Fit:
        return state.fit.bare()

    def update(
        self, state: State, slots: jax.Array, may_add: jax.Array
    ) -> tuple[State, FitStatistics]:
        objective, candidates, groups = self.objective, self.candidates, self.candidates.groups
        if self.tails is None:
            fit, restriction = self._refit(state.fit, slots, state.magnitude)
            gradient = restriction.gradient(fit.theta)
            scores = self._scores(state, fit, slots, gradient)
            tested = gradient_scores(gradient, groups, self._usable(fit))
        else:
            trials = self._refit_with_trials(self.tails, state, slots, may_add)
            fit, gradient, restriction = trials.fit, trials.gradient, self._on(trials.fit)
            exact = trials.unit * jnp.sqrt(trials.squares)
            scores = jnp.where(trials.checked, exact, trials.scores)
            tested = gradient_scores(gradient, groups, self._usable(fit))
            tested = jnp.where(trials.checked, exact, tested)
        magnitude, usable = jnp.maximum(state.magnitude, jnp.abs(fit.value)), self._usable(fit)

        if self.rule == "objective":
            gains = objective_scores(restriction, fit.theta, groups, usable)
            scores = tested = jnp.sqrt(gains)
            top_score, error = state.top_score, difference_error(scores, magnitude)
        else:
            gains = _gains(restriction, fit, scores)
            top_score = jnp.maximum(state.top_score, scores.max())
            error = jnp.minimum(_TIE_EPSILONS * epsilon(scores) * top_score, scores / 2)

        explained = None
        if candidates.categories is not None:
            if not isinstance(restriction, LinearRestriction):
                raise ValueError("categories need a loss of a linear predictor.")
            root = gradient_scores(gradient, groups, usable)
            explained = jnp.square(safe_divide(root, restriction.slope_size(fit.theta)))

        members, singly = candidates.membership(slots, fit.columns), groups.widest == 1

        def rises() -> jax.Array:
            if self.rule == "auto":
                return rises_without(self._on(fit), fit, members, singly, len(slots))
            return restriction.values_without(fit.theta, members) - fit.value

        def removal_scores(ceiling: jax.Array) -> jax.Array:
            if self.rule == "auto":
                return rises_without(self._on(fit), fit, members, singly, _REMOVALS_TRIED)
            return backward_scores(restriction, fit.theta, fit.value, members, singly, ceiling)

        noise = gain_tolerance(magnitude) * magnitude
        stats = FitStatistics(
            value=fit.value,
            noise=noise,
            least_gain=noise,
            rank=fit.rank,
            status=first_status(
                (~jnp.isfinite(gradient).all(), Status.NON_FINITE), otherwise=fit.status
            ),
            snapshot=fit.bare(),
            evidence=self._evidence(restriction, fit) if self.weighs_evidence else None,
            varies=objective.limits.usable,
            columns=fit.columns,
            explained=explained,
            forward_scores=scores,
            score_error=error,
            tested_scores=tested,
            useful=scores > 0,
            backward_scores=removal_scores,
            gains=gains,
            rises=rises,
        )
        latest = None if state.scores is None else scores
        state = state.replace(fit=fit, magnitude=magnitude, top_score=top_score, scores=latest)
        return state, stats

    def _scores(self, state: State, fit: Fit, slots: jax.Array, gradient: jax.Array) -> jax.Array:
        """Return each group's gradient norm; under "auto", that of what it adds to the model."""
        groups, usable = self.candidates.groups, self._usable(fit)
        if state.scores is None:
            return gradient_scores(gradient, groups, usable)
        peak = jnp.abs(gradient).max()  # keeps the squares in range
        gradient = jnp.where(usable[None], safe_divide(gradient, peak), 0)
        squares = set_padded(projection_scores(groups, state.whiteners, gradient), slots, 0)
        earlier = jnp.square(safe_divide(state.scores, state.scores.max()))
        return peak * jnp.sqrt(
            beyond_the_model(self._on(fit), fit, groups, gradient, squares, earlier)
        )

    def _evidence(self, restriction: Restriction, fit: Fit) -> Evidence | None:
        if self.sample is None:
            return None
        if isinstance(restriction, LinearRestriction):
            return glm_evidence(restriction, fit, self.sample)
        if (own := restriction.likelihood(fit.value, fit.theta)) is None:
            return None
        return likelihood_evidence(
            self.sample, own.deviance, own.n_observations, own.most_columns, fit.rank
        )

    def is_lost_in_rounding(self, state: State) -> jax.Array | bool:
        if self.sample is None or not isinstance(self.objective, LinearObjective):
            return False
        fit = glm_evidence(self._on(state.fit), state.fit, self.sample)
        return is_lost_in_rounding(fit, state.magnitude)

    def _refit(self, fit: Fit, slots: jax.Array, magnitude: jax.Array) -> tuple[Fit, Restriction]:
        columns, tile = self.candidates.model_columns(slots), tile_width(self.candidates.groups)
        return refit(self.objective, fit, columns, magnitude, tile)

    def _usable(self, fit: Fit) -> jax.Array:
        limits = self.objective.limits
        return limits.usable & self.candidates.optional & (fit.rank < limits.max_rank)

    def _on(self, fit: Fit) -> LinearRestriction:
        assert isinstance(self.objective, LinearObjective)
        return LinearRestriction(self.objective, fit.kept)

    def _refit_with_trials(
        self, tails: Tails, state: State, slots: jax.Array, may_add: jax.Array
    ) -> _Trials:
        """Return the new fit, with scores that allow for heavy tails.

        The best heavy-tailed groups are refitted, and each gets the gradient that its gain is
        worth. Those trials share a loop with the fit itself, so the solver is compiled only once.
        """
        groups, size = self.candidates.groups, jnp.sum(slots >= 0)
        unchosen = set_padded(jnp.ones(groups.count, state.magnitude.dtype), slots, 0)

        def begin(trials: _Trials, fit: Fit) -> _Trials:
            restriction, usable = self._on(fit), self._usable(fit)
            gradient, slopes = restriction.gradient(fit.theta), restriction.slopes(fit.theta)
            scores = self._scores(state, fit, slots, gradient)
            clipped = tails.clipped_gradient(restriction.objective.rows, slopes)
            hopes = jnp.maximum(scores, gradient_scores(clipped, groups, usable))
            unit = hopes.max()
            return trials.replace(
                fit=fit,
                gradient=gradient,
                scores=scores,
                squares=jnp.square(safe_divide(hopes, unit)),
                doubtful=groups.max(tails.heavy & usable) & may_add & (unit > 0),
                unit=unit,
                curvature=restriction.mean_curvature(fit.theta),
            )

        def note(trials: _Trials, trial: Fit) -> _Trials:
            gain, unit = jnp.maximum(trials.fit.value - trial.value, 0), trials.unit
            square = jnp.nan_to_num(2 * (trials.curvature / unit) * (gain / unit))
            return trials.replace(
                squares=set_padded(trials.squares, trials.group, square),
                checked=set_padded(trials.checked, trials.group, True),
            )

        def turn(trials: _Trials) -> _Trials:
            magnitude = jnp.maximum(state.magnitude, jnp.abs(trials.fit.value))
            fit, _ = self._refit(trials.fit, set_padded(slots, size, trials.group), magnitude)
            trials = jax.lax.cond(trials.started, note, begin, trials, fit)
            group = next_to_check(trials.squares, trials.checked, unchosen, trials.doubtful)
            return trials.replace(group=group, started=jnp.array(True))

        zeros, none = jnp.zeros_like(unchosen), jnp.zeros(groups.count, bool)
        trials = _Trials(
            fit=state.fit,
            gradient=jnp.zeros(self.objective.shape[::-1], zeros.dtype),
            scores=zeros,
            squares=zeros,
            checked=none,
            doubtful=none,
            unit=zeros[0],
            curvature=zeros[0],
            group=jnp.int32(-1),
            started=jnp.array(False),
        )
        return repeat_while(lambda trials: ~trials.started | (trials.group >= 0), turn, trials)

    def models(self, snapshots: Fit) -> tuple[Model, jax.Array]:
        return models_of(self.objective, snapshots)


def _gains(restriction: Restriction, fit: Fit, scores: jax.Array) -> jax.Array:
    """Return ``g^2 / 2h`` for gradient norms g. An unknown curvature h is taken as 1."""
    if not isinstance(restriction, LinearRestriction):
        return jnp.square(scores) / 2
    curvature = restriction.mean_curvature(fit.theta)
    return scores * (scores / jnp.where(curvature > 0, curvature, 1)) / 2
