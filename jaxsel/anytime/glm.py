"""Ordering groups for a generalised linear model, with a refit after every step."""

import functools
from typing import cast

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import first_status, select, when
from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Method
from jaxsel._core.numerics import gain_tolerance, safe_divide, set_padded
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel._data.weighting import Sample
from jaxsel._models.prices import Prices
from jaxsel.anytime.ordering import OrderingState, Problem
from jaxsel.anytime.path import Path
from jaxsel.anytime.proxies import add_to_the_model
from jaxsel.anytime.scores import Scores, no_whiten_gain
from jaxsel.anytime.shortlist import Shortlist
from jaxsel.fitters.rounding import is_lost_in_rounding
from jaxsel.linalg.scores import (
    Blocks,
    difference_error,
    group_blocks,
    group_whiteners,
    rounding_error,
)
from jaxsel.linalg.span import tile_width
from jaxsel.losses.dispersion import glm_evidence, is_binary, whitened_gradient
from jaxsel.losses.glm import GLM
from jaxsel.losses.left_out import optimism
from jaxsel.losses.linear import LinearObjective, LinearRestriction
from jaxsel.losses.lookahead import beyond_the_model
from jaxsel.losses.refit import Fit, empty_fit, models_of, refit
from jaxsel.losses.shortlist import CONTENDING_SHARE
from jaxsel.losses.tails import Tails, bounded_gradient
from jaxsel.selection.bundles import Overlaps, column_overlaps
from jaxsel.selection.evidence import Evidence


class State(Record):
    """Where the ordering stands."""

    ordering: OrderingState
    planned: OrderingState  # with the next group, which counts only if its refit gains
    probe: jax.Array  # that group, if its refit only checks a gain for the shortlist; else -1
    shortlist: Shortlist | None
    fit: Fit
    fits: Fit  # of every prefix
    started: jax.Array
    useless: jax.Array
    magnitude: jax.Array
    gradient_size: jax.Array
    whiteners: tuple[jax.Array | None, ...]


class GLMOrdering(Method[State]):
    """The greedy loop of Hu et al. (2016), with the gradient ``r_g = X_g' (y - mean) / n``.

    Each step refits with the group that the step before it chose, and chooses the next. Checking a
    gain is a step like any other, so that the solver, most of the program, is compiled only once.
    """

    objective: LinearObjective
    problem: Problem
    sample: Sample
    tails: Tails | None = None

    @property
    def chunk_steps(self) -> int:
        return 1

    @property
    def scratch_size(self) -> int:
        return 4 * self.objective.rows.shape[0] * self.problem.capacity

    def init(self) -> State:
        objective, problem, groups = self.objective, self.problem, self.problem.groups
        fit = empty_fit(objective, problem.capacity)
        ordering = problem.start(self.sample.checked(fit.status), objective.ridge)
        blocks = whiteners = cast(Blocks, ())
        if problem.whitens or problem.has_curves:
            blocks = group_blocks(objective.rows, groups)
            whiteners = group_whiteners(groups, blocks, problem.candidates.optional)
        restriction = LinearRestriction(objective, fit.kept)
        ridge = safe_divide(objective.ridge, restriction.mean_curvature(fit.theta))
        ordering = problem.with_criterion(ordering, objective.limits.usable, blocks, ridge)
        return State(
            ordering=ordering,
            planned=ordering,
            probe=jnp.full((), -1, jnp.int32),
            shortlist=Shortlist.empty(groups.count, objective.dtype, problem.criterion is not None)
            if problem.rule == "auto"
            else None,
            fit=fit,
            fits=jax.tree.map(
                lambda leaf: jnp.stack([leaf]).repeat(problem.room + 1, axis=0), fit.bare()
            ),
            started=jnp.array(False),
            useless=jnp.zeros(groups.count, bool),
            magnitude=jnp.maximum(jnp.abs(fit.value), objective.limits.magnitude),
            gradient_size=restriction.slope_size(fit.theta),
            whiteners=whiteners,
        )

    def running(self, state: State) -> jax.Array:
        return state.ordering.status == Status.RUNNING

    def progress(self, state: State) -> tuple[jax.Array, jax.Array]:
        return state.ordering.n_steps, jnp.asarray(self.problem.limit.value)

    def finish(self, state: State) -> tuple[OrderingState, Fit]:
        ordering = self.problem.finished(state.ordering)
        steps = jnp.arange(self.problem.room + 1, dtype=jnp.int32).clip(max=ordering.n_steps)
        fits = jax.tree.map(lambda leaf: leaf[steps], state.fits)
        is_lost = is_lost_in_rounding(self._evidence(state, None), state.magnitude)
        stopped_itself = (ordering.status == Status.NO_GAIN) | (ordering.status == Status.CRITERION)
        status = first_status(
            (stopped_itself & is_lost, Status.ROUNDING), otherwise=ordering.status
        )
        return ordering.replace(status=status), fits

    def step(self, state: State) -> State:
        problem, planned = self.problem, state.planned
        trial, restriction = self._refit(state, planned.order)
        gain, useful = self._gains(state.fit, trial, state.magnitude)
        counts = self.running(state) & (state.probe < 0)
        # The first fit has nothing to gain on, and a retreat gives up gains on purpose.
        accepted = counts & (useful | ~state.started | (planned.n_steps <= state.ordering.n_steps))
        steps = jnp.arange(problem.room + 1, dtype=jnp.int32)
        # A group that was useless beside the purchases on probation need not be so without them.
        turns = accepted & planned.is_second_pass & ~state.ordering.is_second_pass
        is_planned = state.ordering.remaining & ~planned.remaining
        state = state.replace(
            ordering=select(accepted, planned, state.ordering),
            # The design serves the fit before it too, whose weights on the new columns are zero.
            fit=select(accepted, trial, state.fit.replace(kept=trial.kept)),
            fits=jax.vmap(select, (0, None, 0))(
                accepted & (steps >= planned.n_steps), trial.bare(), state.fits
            ),
            started=jnp.array(True),
            useless=(state.useless & ~turns) | (counts & ~accepted & is_planned),
        )
        if problem.criterion is not None:
            judged = self._judged(state, restriction, accepted)
            state = state.replace(ordering=select(accepted, judged, state.ordering))
        ordering, can_select = state.ordering, problem.can_select(state.ordering)
        overlaps_of = functools.partial(self._overlaps, state, restriction)
        if state.shortlist is None:
            planned, _ = problem.select_group(
                ordering, self._scores(state, restriction), can_select, overlaps_of
            )
        else:
            # Only a new model needs new estimates, which take a pass over X.
            shortlist = when(
                counts & can_select,
                lambda old: select(counts, self._shortlist(state, restriction), old),
                state.shortlist,
            ).with_gain(state.probe, jnp.where(useful, gain, 0), state.magnitude)
            probe = jnp.where(problem.needs_gains(ordering), shortlist.next_group, -1)
            planned, _ = problem.select_group(
                ordering, shortlist.scores, can_select & (probe < 0), overlaps_of
            )
            probed = (steps[:-1] == ordering.n_steps) & (probe >= 0)
            planned = planned.replace(order=jnp.where(probed, probe, planned.order))
            state = state.replace(shortlist=shortlist, probe=probe)
        status = first_status(
            (~self.running(state), ordering.status),
            (counts & (trial.status != Status.RUNNING), trial.status),
            (~can_select, Status.SIZE_REACHED),
            otherwise=planned.status,
        )
        return state.replace(planned=planned, ordering=ordering.replace(status=status))

    def _judged(
        self, state: State, restriction: LinearRestriction, is_new: jax.Array
    ) -> OrderingState:
        """Hand the criterion a new model, with what only the second pass needs to know of it."""
        ordering = state.ordering.with_proxies(lambda: self._alone(state, restriction), is_new)
        fit, evidence = state.fit, self._evidence(state, restriction)
        rise = jnp.zeros_like(evidence.loss)
        if (proxies := ordering.proxies) is not None:
            begins = is_new & (ordering.n_steps == proxies.first_step)

            def unless_echoes(gains: jax.Array) -> jax.Array:
                left, groups = jnp.where(ordering.remaining, gains, 0), self.problem.groups
                add = add_to_the_model(left, groups, restriction, fit.columns >= 0, evidence)
                return jnp.where(add | ~begins, gains, 0)

            gains = when(begins, unless_echoes, proxies.gain)
            ordering = ordering.replace(proxies=proxies.replace(gain=gains))
            left_out = functools.partial(optimism, restriction, fit, self.sample)
            rise = when(is_new & proxies.are_on_offer, lambda _: left_out(), rise)
        return self.problem.judged(ordering, evidence, fit.columns, rise)

    def _alone(self, state: State, restriction: LinearRestriction) -> Scores:
        """Score each group as the only one, by a test that holds for classes of any sizes.

        A group explains a share R2 of d dimensions of the residual, and Wilks' statistic is
        ``-(n - (t + 3) / 2) d log(1 - R2 / d)`` (Bartlett, 1938).
        """
        problem, fit = self.problem, self._evidence(state, restriction)
        usable, t = self._usable(state), fit.n_predictors
        gradient = bounded_gradient(self.objective.rows, restriction.slopes(state.fit.theta))
        white = whitened_gradient(gradient, restriction, state.fit.theta, self.sample)
        white = jnp.where(usable[None], white, 0)
        score = problem.gradient_gains if problem.whitens else problem.explained
        r2, d = score(white, state.whiteners), problem.groups.sum(usable.astype(white.dtype))
        d = d.clip(1, t)
        wilks = -(fit.n - (t + 3) / 2) * d * jnp.log1p(-jnp.minimum(r2 / d, 1))
        scores = Scores(gain=r2, useful=r2 > 0, error=rounding_error(jnp.sqrt(r2), 4.0))
        return self._charged(scores, wilks * fit.noise / 2, state, restriction, gradient)

    def _refit(self, state: State, order: jax.Array) -> tuple[Fit, LinearRestriction]:
        columns = self.problem.candidates.model_columns(order)
        tile = tile_width(self.problem.groups)
        fit, restriction = refit(self.objective, state.fit, columns, state.magnitude, tile)
        return fit, cast(LinearRestriction, restriction)

    def _gains(self, before: Fit, after: Fit, magnitude: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Return the gain as a share of the initial loss, and whether it is worth anything."""
        gain = safe_divide(jnp.maximum(before.value - after.value, 0), magnitude)
        return gain, (after.rank > before.rank) & (gain > gain_tolerance(gain))

    def _evidence(self, state: State, restriction: LinearRestriction | None) -> Evidence:
        restriction = restriction or LinearRestriction(self.objective, state.fit.kept)
        return glm_evidence(restriction, state.fit, self.sample)

    def _scores(self, state: State, restriction: LinearRestriction) -> Scores:
        problem = self.problem
        if not problem.refits_candidates:
            gradient = restriction.gradient(state.fit.theta)
            scores = self._by_gradient(state, gradient)
            fall = scores.gain * self._gain_of_unit_score(state, restriction) * state.magnitude
            return self._charged(scores, fall, state, restriction, gradient)
        wanted = problem.groups.max(self._usable(state)) & ~state.useless & state.ordering.remaining

        def gain_of(group: jax.Array) -> tuple[jax.Array, jax.Array]:
            added = jnp.where(wanted[group], group, -1)
            order = set_padded(state.ordering.order, state.ordering.n_steps, added)
            return when(
                wanted[group] & problem.can_select(state.ordering),
                lambda _: self._gains(state.fit, self._refit(state, order)[0], state.magnitude),
                (jnp.zeros_like(state.magnitude), jnp.array(False)),
            )

        groups = jnp.arange(problem.groups.count, dtype=jnp.int32)
        gain, useful = map_in_batches(gain_of, groups, item_size=16 * self.scratch_size)
        scores = Scores(gain=gain, useful=useful, error=difference_error(jnp.sqrt(gain), 1.0))
        if not problem.weighs_evidence:
            return scores
        gradient = restriction.gradient(state.fit.theta)
        return self._charged(scores, gain * state.magnitude, state, restriction, gradient)

    def _gain_of_unit_score(self, state: State, restriction: LinearRestriction) -> jax.Array:
        """Return what turns a score by the gradient into a share of the initial loss."""
        curvature = restriction.mean_curvature(state.fit.theta)
        unit = state.gradient_size / (2 * curvature) * (state.gradient_size / state.magnitude)
        return jnp.where((unit > 0) & jnp.isfinite(unit), unit, 1)

    def _shortlist(self, state: State, restriction: LinearRestriction) -> Shortlist:
        """Turn scores by the gradient into gains, and mark those that a refit should check."""
        problem, groups, rows = self.problem, self.problem.groups, self.objective.rows
        theta, optional = state.fit.theta, problem.candidates.optional
        assert state.shortlist is not None
        gradient, remaining = restriction.gradient(theta), state.ordering.remaining
        scores = self._by_gradient(state, gradient)
        estimates = beyond_the_model(
            restriction,
            state.fit,
            groups,
            self._in_units(state, gradient),
            jnp.where(remaining, scores.gain, 0),
            state.shortlist.scores.gain,
        )
        squares, heavy = estimates, jnp.zeros_like(scores.useful)
        if self.tails is not None:
            clipped = self.tails.clipped_gradient(rows, restriction.slopes(theta))
            squares = jnp.maximum(squares, no_whiten_gain(groups, self._in_units(state, clipped)))
            heavy = groups.max(self.tails.heavy & optional)
        unit = self._gain_of_unit_score(state, restriction)
        hoped_fall = squares * unit * state.magnitude

        whole = scores.replace(gain=jnp.ones_like(squares))
        charged = self._charged(whole, hoped_fall, state, restriction, gradient)
        eligible = charged.on_offer(charged.useful & remaining)
        costs = problem.weighed_costs(
            state.ordering,
            jnp.where(eligible, squares * charged.gain, 0),
            functools.partial(self._overlaps, state, restriction),
        )
        worth = jnp.where(eligible, charged.gain * jnp.square(problem.inverse_root_cost(costs)), 0)
        merit = squares * unit * worth

        # A refit is wasted on a clear winner, and on what BIC could not tell from noise.
        fit = self._evidence(state, restriction)
        contested = jnp.sum(merit >= CONTENDING_SHARE * merit.max()) > 1
        evident = 2 * hoped_fall > fit.noise * jnp.log(fit.n) * fit.n_predictors
        # As classes come apart, the gradient underrates a strong group many times over. That only
        # delays it a step, unless it is dearer than the leader: then a budget may never reach it.
        is_dearer = costs > costs[jnp.argmax(merit)]
        heavy |= is_dearer & (merit >= CONTENDING_SHARE**2 * merit.max())
        return Shortlist(
            # Without the clipped gradient: an estimate that only it raised must not win unchecked.
            scores=charged.replace(
                gain=estimates * unit * charged.gain,
                error=charged.error * jnp.sqrt(unit),
                fall=None if charged.fall is None else estimates * unit * state.magnitude,
            ),
            retained=charged.gain,
            worth=worth,
            merit=merit,
            doubtful=evident & (heavy | contested),
            heavy=evident & heavy,
            checked=jnp.zeros_like(evident),
        )

    def _overlaps(
        self, state: State, restriction: LinearRestriction, members: jax.Array
    ) -> Overlaps:
        """Judge overlap by plain correlation, as no factor of the model is at hand."""
        gradient = self._in_units(state, restriction.gradient(state.fit.theta))
        return column_overlaps(self.problem.groups, gradient, self.objective.rows.blocks, members)

    def _usable(self, state: State) -> jax.Array:
        limits = self.objective.limits
        return limits.usable & self.problem.candidates.optional & (state.fit.rank < limits.max_rank)

    def _in_units(self, state: State, gradient: jax.Array) -> jax.Array:
        return jnp.where(self._usable(state)[None], safe_divide(gradient, state.gradient_size), 0)

    def _by_gradient(self, state: State, gradient: jax.Array) -> Scores:
        usable, gradient = self._usable(state), self._in_units(state, gradient)
        gain = self.problem.gradient_gains(gradient, state.whiteners)
        available = self.problem.groups.max(usable) & ~state.useless
        return Scores(
            gain=gain,
            useful=available & (gain > (100 * epsilon(gain)) ** 2),
            error=rounding_error(jnp.sqrt(gain), 4.0),
        )

    def _charged(
        self,
        scores: Scores,
        fall: jax.Array,
        state: State,
        restriction: LinearRestriction,
        gradient: jax.Array,
    ) -> Scores:
        problem, varies = self.problem, self.objective.limits.usable
        if not problem.weighs_evidence:
            return scores
        fit = self._evidence(state, restriction)
        gradient = safe_divide(gradient, restriction.slope_size(state.fit.theta))
        gradient = jnp.where(problem.candidates.optional[None], gradient, 0)
        scores = problem.charged(scores, problem.explained(gradient, state.whiteners), fit, varies)
        scores = state.ordering.with_charges(scores, fall, fit)
        if scores.charges is None:
            return scores
        is_little = fit.loss < jnp.where(scores.useful, scores.charges.clear, jnp.inf).min()
        return scores.replace(separates=is_binary(restriction) & is_little)


@compiled()
def path_of(ordering: OrderingState, fits: Fit, objective: LinearObjective, prices: Prices) -> Path:
    """Return the model of every prefix; derivatives hold the choices fixed."""
    models, values = models_of(objective, fits, nested=True)
    absent_last = jnp.argsort(fits.columns[-1] < 0, stable=True)
    return Path(
        order=ordering.order,
        n_steps=ordering.n_steps,
        status=ordering.status,
        cumulative_cost=prices.cumulative(ordering.order),
        loss=values,
        forced=ordering.forced,
        columns=fits.columns[-1, absent_last],
        n_columns=fits.rank,
        coef=models.coef[:, absent_last],
        centre=models.centre[-1, absent_last],
        centred_intercept=models.free,
        n_features=objective.shape[0],
        family=cast(GLM, objective.loss),
    )
