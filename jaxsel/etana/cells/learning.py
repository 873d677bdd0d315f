"""From data to cells along an order: fit them, and let folds settle all that a fit would flatter.

The folds repeat the whole fit. Their held-out rows choose the fineness, calibrate the beliefs, and
give the courses from which the stopping rule is made.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Progress
from jaxsel._core.jax_internals import is_outermost
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import safe_divide
from jaxsel._core.types import Array
from jaxsel._data.chunks import Block
from jaxsel._data.folds import N_FOLDS
from jaxsel._models.etana.adaptive import CellRule
from jaxsel._models.etana.belief import bin_of
from jaxsel._models.etana.cells import calibrated
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.rules import RiskRule
from jaxsel._models.loops import fold_where
from jaxsel.etana.candidates import Learnt
from jaxsel.etana.cells.calibration import calibration_of
from jaxsel.etana.cells.copies import Copies, find_copies
from jaxsel.etana.cells.fit import (
    COUNTED_ROWS,
    Counted,
    Start,
    cells_a_class,
    fit_cells,
    in_float32,
    most_columns,
    start_of,
)
from jaxsel.etana.cells.histograms import Column
from jaxsel.etana.cells.slots import MOST_SLOTS, counts_by_slot
from jaxsel.etana.cells.trials import Log, Trials, brier_scores, follow, most_trials
from jaxsel.etana.chunks import Stream, count_stream
from jaxsel.etana.devices import submatrix
from jaxsel.etana.folds import over_folds
from jaxsel.etana.problem import Problem
from jaxsel.etana.rows import LabelledRows, is_enough
from jaxsel.etana.stopping.sweep import Courses

# From naive Bayes to the finest. The coarsest of those that tie wins.
BANDWIDTHS = (np.inf, 0.5, 0.3, 0.17)
# With m held-out rows, the sweep charges a row m / (m + this) of its error, and for the rest its
# calibrated risk.
_EVEN_TRUST = 1000


def learn_cells(
    problem: Problem, rows: LabelledRows, chunks: Iterable[Block] | None, progress: Progress | None
) -> Learnt:
    """Fit the cells to all rows and to folds, and return them with the held-out rows' courses."""
    _require_room(problem, rows)
    rows = _with_learnt_classes(rows)
    start = start_of(problem, rows)
    rows, copies, trials, has_copies = _hold_out(problem, rows, start)
    if not is_outermost() or has_copies:  # they had a say in the bins and the screening
        start = start_of(problem, rows)
    plan, status = fit_cells(
        problem, rows, start, copies.own, np.array(-1, np.int32), _part(progress, 0)
    )
    n_steps, n_folds = _extent(plan, trials)

    def fit_fold(fold: Array) -> tuple[Plan, jax.Array]:
        training = _without(rows, copies, fold)
        own = start_of(problem, training)
        plan, _ = fit_cells(problem, training, own, copies.own, n_steps, _part(progress, fold + 1))
        return _with_trial_slots(plan, rows, trials)

    folds = over_folds(fit_fold, n_folds)
    if chunks is not None:
        stream = count_stream(problem, plan.columns, plan.model.slots.edges, chunks, copies.units)
        plan, status = _recounted(problem, plan, status, stream)
    return _judge(problem, plan, status, folds, trials)


def _require_room(problem: Problem, rows: LabelledRows) -> None:
    n_rows, n_classes, limits = rows.matrix.shape[0], problem.n_classes, problem.limits
    n_candidates = problem.most_stages(limits.n_candidates.bound)
    n_slots = min(problem.width, MOST_SLOTS) + 2
    tables = n_slots * n_classes * min(cells_a_class(n_classes), n_rows)
    require_memory(
        n_candidates * (3.0 * min(n_rows, COUNTED_ROWS) + 4 * n_candidates + 2 * n_slots**2)
        + 3.0 * N_FOLDS * tables * most_columns(problem).bound
        + 6.0 * n_classes * most_trials(n_rows) * limits.n_steps.bound,
        problem.dtype,
        f"Fitting cells of {n_classes} classes to {n_candidates} candidate columns",
        "lower n_candidates or max_features, use smaller groups, or set model='naive_bayes'",
    )


def _part(progress: Progress | None, number: Array | int) -> Progress | None:
    """Report on one fit as a part of all."""
    if progress is None:
        return None
    return lambda done, total: progress(
        int(number) * 100 + 100 * done // max(total, 1), 100 * (N_FOLDS + 1)
    )


@compiled()
def _hold_out(
    problem: Problem, rows: LabelledRows, start: Start
) -> tuple[LabelledRows, Copies, Trials, jax.Array]:
    """Return the rows with copies counted once, those that folds hold out, and if any changed."""
    problem, rows = lax.stop_gradient((problem, rows))
    copies = find_copies(problem, rows, start.tables, start.candidates)
    rows = copies.once_each(rows)
    trials = Trials.of(rows.shared(), copies, start.tables.prior)
    return rows, copies, trials, jnp.any(copies.units > 1.001)


@compiled()
def _extent(plan: Plan, trials: Trials) -> tuple[jax.Array, jax.Array]:
    """Return the length of the order, which the folds' orders get too, and the number of folds."""
    return jnp.sum(plan.order >= 0, dtype=jnp.int32), trials.folds.max() + 1


@compiled()
def _with_learnt_classes(rows: LabelledRows) -> LabelledRows:
    """Give the rows the structure that a fold's have, so that all share their programs."""
    return rows.replace(is_learnt=is_enough(rows.class_totals))


@compiled()
def _without(rows: LabelledRows, copies: Copies, fold: Array) -> LabelledRows:
    return rows.replace(weights=rows.weights * (1 - copies.deal.held(fold)))


@compiled()
def _with_trial_slots(plan: Plan, rows: LabelledRows, trials: Trials) -> tuple[Plan, jax.Array]:
    """Return a fold's plan, and the (K, m) slots that the held-out rows have under it."""
    slots = plan.model.slots
    values = submatrix(lax.stop_gradient(rows.matrix), trials.rows, plan.columns).T
    bins = bin_of(values.astype(slots.edges.dtype), slots.edges[:, None])
    # Only their proportions choose a feature, and those fit any float.
    top = plan.costs.max()
    plan = plan.replace(costs=safe_divide(plan.costs, top), cost_scale=top)
    if (prices := plan.price_list) is not None:
        scaled = {
            name: safe_divide(getattr(prices, name), top) for name in ("costs", "setup_costs")
        }
        plan = plan.replace(price_list=prices.replace(**scaled))
    return in_float32(plan).replace(cost_scale=top), jnp.take_along_axis(slots.of_bin, bins, axis=1)


@compiled()
def _recounted(
    problem: Problem, plan: Plan, status: jax.Array, stream: Stream
) -> tuple[Plan, jax.Array]:
    """Take the classes' histograms and the prior from a stream; the cells are the sample's."""
    sampled: Counted = plan.model

    def column(counts: jax.Array, of_bin: jax.Array, is_category: jax.Array) -> Column:
        return Column.of(counts_by_slot(counts, of_bin), is_category)

    columns = jax.vmap(column)(stream.counts, sampled.slots.of_bin, sampled.columns.is_category)
    model = sampled.replace(columns=columns, prior=problem.class_prior(stream.totals))
    return plan.replace(model=model, is_learnt=stream.is_learnt), stream.status(status)


@compiled(work=lambda *_: 2**27)
def _judge(
    problem: Problem,
    plan: Plan,
    status: jax.Array,
    fits: list[tuple[Plan, jax.Array]],
    trials: Trials,
) -> Learnt:
    """Choose the fineness by the Brier score, then follow and calibrate the held-out rows."""
    folds = jax.tree.map(lambda *parts: jnp.stack(parts), *fits)
    is_held = jnp.arange(N_FOLDS) <= trials.folds.max()
    bandwidths, prior = jnp.array(BANDWIDTHS, jnp.float32), plan.prior.astype(jnp.float32)

    def fit_at(fold: jax.Array, bandwidth: jax.Array) -> tuple[Plan, jax.Array]:
        own, slots = jax.tree.map(lambda part: part[fold], folds)
        return own.replace(model=own.model.replace(prior=prior).at(bandwidth)), slots

    def score(bandwidth: jax.Array) -> jax.Array:
        def add(fold: jax.Array, total: jax.Array) -> jax.Array:
            own, slots = fit_at(fold, bandwidth)
            return total + brier_scores(own.model, slots, trials, fold)

        shape = jax.eval_shape(add, jnp.int32(0), jnp.float32(0))
        return fold_where(is_held, add, jnp.zeros_like(shape)).min(axis=1).sum()

    is_allowed = jnp.arange(len(plan.order)) < problem.limits.max_features.value
    kind = CellRule if problem.order == "adaptive" else RiskRule
    rule = kind(thresholds=jnp.where(is_allowed, -jnp.inf, jnp.inf).astype(jnp.float32))

    def courses_at(bandwidth: jax.Array) -> tuple[jax.Array, Courses]:
        def add(fold: jax.Array, log: Log) -> Log:
            own, slots = fit_at(fold, bandwidth)
            return follow(own, rule, slots, trials, fold, log)

        shape = len(plan.order) + 1, len(trials.rows)
        blank = Log(
            proba=jnp.tile(prior[None, None], (*shape, 1)),
            n_read=jnp.zeros(shape, jnp.int32),
            bills=jnp.zeros(shape, jnp.float32),
        )
        log = fold_where(is_held, add, blank)
        table = calibration_of(
            log.proba, log.n_read, trials.labels, trials.weights, prior, len(plan.columns) + 1
        )
        own = table[log.n_read]
        units = folds[0].cost_scale[trials.folds.clip(min=0)]
        return table, Courses(
            proba=calibrated(log.proba, prior, own[..., :1], own[..., 1:]).astype(units.dtype),
            costs=jnp.diff(log.bills, axis=0).clip(min=0).astype(units.dtype) * units[None],
            labels=trials.labels,
            weights=trials.weights.astype(units.dtype),
            trust=(trials.size / (trials.size + _EVEN_TRUST)).astype(units.dtype),
        )

    scores = lax.map(score, bandwidths)
    is_best = scores[1:] <= scores[1:].min() * (1 + 1e-4)
    fine = 1 + jnp.argmax(is_best)
    rungs = fine[None]
    if problem.model == "auto":  # the one that loses is followed too, to say by how much
        is_coarse = scores[0] <= scores[fine] * (1 + 1e-4)
        rungs = jnp.where(is_coarse, jnp.stack([0, fine]), jnp.stack([fine, 0]))
    tables, courses = lax.map(courses_at, bandwidths[rungs])
    chosen, *rival = (jax.tree.map(lambda part, k=k: part[k], courses) for k in range(len(rungs)))
    model = plan.model.at(jnp.array(BANDWIDTHS, plan.prior.dtype)[rungs[0]])
    model = model.replace(calibration=tables[0].astype(plan.prior.dtype))
    return Learnt(plan.replace(model=model), status, chosen, trials.halves, *rival)
