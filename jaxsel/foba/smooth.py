"""FoBa's fits for any smooth objective."""

import functools

import jax
import jax.numpy as jnp

from jaxsel._core.numerics import epsilon, gain_tolerance, safe_divide
from jaxsel._core.pytree import Record, static
from jaxsel._core.status import Status, first_status
from jaxsel.foba.loop import Outlook
from jaxsel.linalg.candidates import Candidates
from jaxsel.linalg.scores import difference_error
from jaxsel.linalg.span import tile_width
from jaxsel.losses.objective import Model, Objective
from jaxsel.losses.refit import Fit, empty_fit, models_of, refit

_TIE_EPSILONS = 64


class State(Record):
    """The latest fit, and the largest values met, which set the scale of rounding errors."""

    fit: Fit
    magnitude: jax.Array
    top_score: jax.Array


class SmoothFitter(Record):
    """A `Fitter` that refits by Newton steps or L-BFGS."""

    objective: Objective
    candidates: Candidates
    rule: str = static()

    @property
    def unit(self) -> float:
        return 1.0

    @property
    def usable(self) -> jax.Array:
        return self.objective.usable

    @property
    def n_observations(self) -> jax.Array:
        return self.objective.n_observations

    @property
    def most_parameters(self) -> jax.Array | float:
        return self.objective.most_parameters

    @property
    def parameters_per_column(self) -> int:
        return self.objective.parameters_per_column

    @property
    def scratch_size(self) -> int:
        return 4 * self.objective.evaluation_size

    def start(self, n_slots: int) -> tuple[State, jax.Array]:
        fit = empty_fit(self.objective, self.candidates.capacity(n_slots))
        magnitude = jnp.maximum(jnp.abs(fit.value), self.objective.magnitude)
        return State(fit=fit, magnitude=magnitude, top_score=jnp.zeros_like(fit.value)), fit.status

    def snapshot(self, state: State) -> Fit:
        return state.fit.bare()

    def update(self, state: State, slots: jax.Array, by_criterion: bool) -> tuple[State, Outlook]:
        objective, candidates, groups = self.objective, self.candidates, self.candidates.groups
        fit, restriction = refit(
            objective,
            state.fit,
            candidates.model_columns(slots),
            state.magnitude,
            tile_width(groups),
        )
        magnitude = jnp.maximum(state.magnitude, jnp.abs(fit.value))
        usable = objective.usable & candidates.optional & (fit.rank < objective.max_rank)

        gradient = restriction.gradient(fit.theta)
        if self.rule == "gradient":
            peak = jnp.abs(gradient).max()  # keeps the squares in range
            squares = jnp.where(usable, jnp.square(safe_divide(gradient, peak)).sum(axis=0), 0)
            scores = peak * jnp.sqrt(groups.sum(squares))
        else:
            scores = jnp.sqrt(restriction.gains(fit.theta, groups, usable))
        top_score = jnp.maximum(state.top_score, scores.max())
        if self.rule == "gradient":
            error = jnp.minimum(_TIE_EPSILONS * epsilon(scores) * top_score, scores / 2)
        else:
            error = difference_error(scores, magnitude)

        zeroed = candidates.membership(slots, fit.columns)
        outlook = Outlook(
            value=fit.value,
            noise=gain_tolerance(magnitude) * magnitude,
            rank=fit.rank,
            status=first_status(
                (~jnp.isfinite(gradient).all(), Status.NON_FINITE), otherwise=fit.status
            ),
            snapshot=fit.bare(),
            deviance=objective.deviance(fit.value, *restriction.split(fit.theta))
            if by_criterion
            else fit.value,
            scores=scores,
            score_error=error,
            useful=scores > 0,
            rises=functools.partial(
                restriction.rises, fit.theta, fit.value, zeroed, groups.widest == 1
            ),
        )
        return State(fit=fit, magnitude=magnitude, top_score=top_score), outlook

    def models(self, snapshots: Fit) -> tuple[Model, jax.Array]:
        return models_of(self.objective, snapshots)
