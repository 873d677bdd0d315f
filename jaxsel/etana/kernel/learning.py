"""Fitting the kernel model: store a sample of rows, order the features, and follow the rows."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import repeat_while
from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Progress, run
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import safe_divide, set_padded, take_padded
from jaxsel._models.etana.adaptive import KernelAdaptiveRule
from jaxsel._models.etana.belief import bin_of, normalise
from jaxsel._models.etana.kernel import Slots
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.reading import Reader, Reading
from jaxsel._models.etana.rules import RiskRule
from jaxsel.etana.candidates import ColumnTables, Learnt, candidates_of, lay_out
from jaxsel.etana.kernel.leave_one_out import LeaveOneOut, find_copies
from jaxsel.etana.kernel.order import JudgedRows, KernelOrder
from jaxsel.etana.kernel.slots import BINS, learn_slots
from jaxsel.etana.problem import Problem
from jaxsel.etana.ranking import fingerprints
from jaxsel.etana.rows import LabelledRows, by_class, even_sample
from jaxsel.etana.stopping.sweep import Courses

STORED_ROWS = 8192  # the time to predict grows with them
_MOST_JUDGED, _MOST_SCREENED = 4096, 1024


def learn_kernel_model(problem: Problem, rows: LabelledRows, progress: Progress | None) -> Learnt:
    """Order the features with their bandwidths, and let left-out rows read that order."""
    n_columns = problem.most_stages(problem.limits.n_candidates.bound)
    require_memory(
        (8.0 * min(rows.matrix.shape[0], STORED_ROWS) + 4 * n_columns) * n_columns,
        problem.dtype,
        f"A kernel model with {n_columns} candidate columns",
        "lower n_candidates, or use smaller groups",
    )
    tables, columns, search = _prepare(problem, rows)
    picks, gains, model = run(search, progress=progress)
    return _follow(problem, tables, columns, picks, gains, model, search.judged)


@compiled(work=lambda problem, rows: 2**20)
def _prepare(problem: Problem, rows: LabelledRows) -> tuple[ColumnTables, jax.Array, KernelOrder]:
    problem, rows = lax.stop_gradient((problem, rows))
    tables, candidates = candidates_of(problem, rows)
    rows, n_classes = rows.shared(), problem.n_classes
    sample = rows.sample(candidates.columns, STORED_ROWS)
    labels, weights = sample.labels, sample.weights
    if len(rows.labels) > STORED_ROWS:
        weights = normalise(weights) * jnp.minimum(rows.weights.sum(), STORED_ROWS)
    is_real = (candidates.columns >= 0)[None] & (weights > 0)[:, None]
    values = jnp.where(is_real, sample.values, jnp.nan)

    levels = jnp.zeros_like(problem.always, jnp.int32) if problem.levels is None else problem.levels
    mass, width = by_class(labels, weights, n_classes), max(problem.width, BINS)

    def column(own: tuple[jax.Array, ...]) -> tuple[Slots, jax.Array, jax.Array, jax.Array]:
        slots, log_kernels = learn_slots(own[0], mass, own[1], own[2], width)
        stored = slots.of_bin[bin_of(own[0], slots.edges[None])]
        shares = normalise(jax.ops.segment_sum(weights, stored, log_kernels.shape[1]))
        return slots, log_kernels, stored.astype(jnp.int8), shares

    by_column = values.T, take_padded(levels, candidates.columns), candidates.model.gaps_tell
    slots, log_kernels, stored, shares = map_in_batches(column, by_column, item_size=16 * mass.size)
    # The copies that each row would have if the columns were independent.
    by_chance = weights.sum() * jnp.take_along_axis(shares, stored, axis=1).prod(axis=0)
    pattern, log_kept = find_copies(
        sample.replace(values=values, weights=weights), by_chance, n_classes
    )
    # Classes weigh as the prior says, which need not be as they occur.
    factors = safe_divide(candidates.prior, normalise(mass.sum(axis=0)))
    model = LeaveOneOut(
        slots=slots,
        log_kernels=jnp.zeros_like(log_kernels[:, 0]),
        stored=stored,
        labels=labels,
        weights=weights * factors[labels],
        prior=candidates.prior,
        pattern=pattern,
        log_kept=log_kept,
    )
    judged = _judged_rows(labels, model.weights, n_classes, _MOST_JUDGED)
    limit = problem.limits.n_steps
    return tables, candidates.columns, KernelOrder(
        model=model,
        log_kernels=log_kernels,
        place=candidates.step,
        usable=jnp.sum(shares[:, :-1] > 0, axis=1) > 1,
        n_levels=take_padded(levels, candidates.columns),
        fingerprint=fingerprints(stored, weights > 0),
        judged=judged,
        size=safe_divide(jnp.square(model.weights.sum()), model.weights @ factors[labels]),
        screen=_judged_rows(labels[judged.rows], judged.shares, n_classes, _MOST_SCREENED),
        prices=problem.prices_of(candidates.order),
        max_steps=limit.replace(value=jnp.minimum(limit.value, jnp.sum(candidates.order >= 0))),
        is_given=problem.order == "given",
    )  # fmt: skip


def _judged_rows(labels: jax.Array, weights: jax.Array, n_classes: int, most: int) -> JudgedRows:
    rows = jnp.arange(len(labels), dtype=jnp.int32)
    if len(rows) > most:
        rows, weights = even_sample(labels, weights, n_classes, most)
    return JudgedRows(rows=rows.astype(jnp.int32), shares=normalise(weights))


@compiled()
def _follow(
    problem: Problem,
    tables: ColumnTables,
    columns: jax.Array,
    picks: jax.Array,
    gains: jax.Array,
    model: LeaveOneOut,
    judged: JudgedRows,
) -> Learnt:
    """Lay the order out, and let the judged rows read all of it, each without itself."""
    problem = lax.stop_gradient(problem)
    laid_out, status = lay_out(problem, tables, take_padded(tables.best, picks, fill=-1), gains)
    stages = jnp.arange(len(columns), dtype=jnp.int32)
    stage_of = set_padded(jnp.full(laid_out.n_columns, -1, jnp.int32), columns, stages)
    model = model.at_stages(take_padded(stage_of, laid_out.columns, fill=-1))
    plan: Plan = laid_out.replace(model=model)

    rule = KernelAdaptiveRule if problem.order == "adaptive" else RiskRule
    is_allowed = jnp.arange(len(picks)) < problem.limits.max_features.value
    never = jnp.where(is_allowed, -jnp.inf, jnp.inf).astype(gains.dtype)
    reader = Reader(plan=plan, rule=rule(thresholds=never))
    rows = jnp.arange(len(judged.rows))

    def read(state: tuple[Reading, jax.Array, jax.Array]) -> tuple[Reading, jax.Array, jax.Array]:
        before, proba, bills = state
        stage = before.stage.max() if reader.rule.follows_order else before.stage
        evidence = model.update(before.state, stage, model.stored[stage, judged.rows])
        after = reader.having_read(before, stage, evidence)
        place = after.n_features, rows
        return after, proba.at[place].set(after.state.belief), bills.at[place].set(after.cost)

    start = reader.start_from(model.unread(judged.rows))
    proba = jnp.tile(start.state.belief[None], (len(picks) + 1, 1, 1))
    _, proba, bills = repeat_while(
        lambda state: state[0].undecided.any(), read, (start, proba, jnp.zeros_like(proba[..., 0]))
    )
    courses = Courses(
        proba=proba,
        costs=jnp.diff(bills, axis=0).clip(min=0),
        labels=model.labels[judged.rows],
        weights=judged.shares,
    )
    return Learnt(plan.replace(model=model.for_new_rows()), status, courses)
