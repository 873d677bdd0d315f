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
from jaxsel.etana.devices import submatrix
from jaxsel.etana.models.belief import normalise
from jaxsel.etana.models.copies import Copies
from jaxsel.etana.models.kernel import KernelModel
from jaxsel.etana.models.slots import BINS, Slots, learn_slots
from jaxsel.etana.ordering.bundles import prices_of
from jaxsel.etana.ordering.greedy import fingerprints
from jaxsel.etana.ordering.kernel_adaptive import KernelAdaptiveRule
from jaxsel.etana.ordering.kernel_greedy import Judges, KernelOrder
from jaxsel.etana.plan import Plan
from jaxsel.etana.planning import ColumnTables, candidates_of, lay_out
from jaxsel.etana.problem import STORED_ROWS, Problem
from jaxsel.etana.reading import Reader, Reading
from jaxsel.etana.rows import Rows, by_class, even_sample
from jaxsel.etana.stopping.sweep import RiskRule, SweepSolver

_MOST_JUDGED, _MOST_SCREENED = 4096, 1024


def train_kernel_model(
    problem: Problem, rows: Rows, progress: Progress | None
) -> tuple[Plan, jax.Array, SweepSolver]:
    """Return the plan, the `Status` of its order, and the solver for its stopping rule."""
    n_columns = problem.most_stages(problem.n_candidates.bound)
    require_memory(
        (8.0 * min(rows.matrix.shape[0], STORED_ROWS) + 4 * n_columns) * n_columns,
        problem.dtype,
        f"A kernel model with {n_columns} candidate columns",
        "lower n_candidates, or use smaller groups",
    )
    tables, columns, search = _prepare(problem, rows)
    picks, gains, model = run(search, progress=progress)
    return _follow(problem, tables, columns, picks, gains, model, search.judges)


@compiled(work=lambda problem, rows: 2**20)
def _prepare(problem: Problem, rows: Rows) -> tuple[ColumnTables, jax.Array, KernelOrder]:
    problem, rows = lax.stop_gradient((problem, rows))
    tables, plan = candidates_of(problem, rows)
    rows, n_classes = rows.shared(), problem.n_classes
    chosen, labels, weights = None, rows.labels, rows.weights
    if len(labels) > STORED_ROWS:
        chosen, weights = even_sample(labels, weights, n_classes, STORED_ROWS)
        labels = labels[chosen]
        weights = normalise(weights) * jnp.minimum(rows.weights.sum(), STORED_ROWS)
    values = submatrix(rows.matrix, chosen, plan.columns)
    values = jnp.where((plan.columns >= 0)[None] & (weights > 0)[:, None], values, jnp.nan)

    levels = jnp.zeros_like(problem.always, jnp.int32) if problem.levels is None else problem.levels
    mass, width = by_class(labels, weights, n_classes), max(problem.width, BINS)

    def column(own: tuple[jax.Array, ...]) -> tuple[Slots, jax.Array, jax.Array, jax.Array]:
        slots, log_kernels = learn_slots(own[0], mass, own[1], own[2], width)
        stored = slots.of(own[0])
        shares = normalise(jax.ops.segment_sum(weights, stored, log_kernels.shape[1]))
        return slots, log_kernels, stored.astype(jnp.int8), shares

    by_column = values.T, take_padded(levels, plan.columns), plan.naive_bayes.gaps_tell
    slots, log_kernels, stored, shares = map_in_batches(column, by_column, item_size=16 * mass.size)
    chance = weights.sum() * jnp.take_along_axis(shares, stored, axis=1).prod(axis=0)
    # Classes weigh as the prior says, which need not be as they occur.
    factors = safe_divide(plan.prior, normalise(mass.sum(axis=0)))
    model = KernelModel(
        slots=slots,
        log_kernels=jnp.zeros_like(log_kernels[:, 0]),
        stored=stored,
        labels=labels,
        weights=weights * factors[labels],
        prior=plan.prior,
        copies=Copies.of(values, chance, labels, weights, n_classes),
    )
    judges = _judges(labels, model.weights, n_classes, _MOST_JUDGED)
    limit = problem.n_steps
    return tables, plan.columns, KernelOrder(
        model=model,
        log_kernels=log_kernels,
        place=plan.step,
        usable=jnp.sum(shares[:, :-1] > 0, axis=1) > 1,
        n_levels=take_padded(levels, plan.columns),
        fingerprint=fingerprints(stored, weights > 0),
        judges=judges,
        size=safe_divide(jnp.square(model.weights.sum()), model.weights @ factors[labels]),
        screen=_judges(labels[judges.rows], judges.shares, n_classes, _MOST_SCREENED),
        prices=prices_of(problem.price_list, plan.order),
        max_steps=limit.replace(value=jnp.minimum(limit.value, jnp.sum(plan.order >= 0))),
        is_given=problem.order == "given",
    )  # fmt: skip


def _judges(labels: jax.Array, weights: jax.Array, n_classes: int, most: int) -> Judges:
    rows = jnp.arange(len(labels), dtype=jnp.int32)
    if len(rows) > most:
        rows, weights = even_sample(labels, weights, n_classes, most)
    return Judges(rows=rows.astype(jnp.int32), shares=normalise(weights))


@compiled()
def _follow(
    problem: Problem,
    tables: ColumnTables,
    columns: jax.Array,
    picks: jax.Array,
    gains: jax.Array,
    model: KernelModel,
    judges: Judges,
) -> tuple[Plan, jax.Array, SweepSolver]:
    """Lay the order out, and let the judges read all of it, each without itself."""
    problem = lax.stop_gradient(problem)
    plan, status = lay_out(problem, tables, take_padded(tables.best, picks, fill=-1), gains)
    stages = jnp.arange(len(columns), dtype=jnp.int32)
    stage_of = set_padded(jnp.full(plan.n_columns, -1, jnp.int32), columns, stages)
    model = model.at_stages(take_padded(stage_of, plan.columns, fill=-1))
    plan = plan.replace(model=model)

    rule = KernelAdaptiveRule if problem.order == "adaptive" else RiskRule
    is_allowed = jnp.arange(len(picks)) < problem.max_features.value
    never = jnp.where(is_allowed, -jnp.inf, jnp.inf).astype(gains.dtype)
    reader = Reader(plan=plan, rule=rule(thresholds=never))
    rows = jnp.arange(len(judges.rows))

    def read(state: tuple[Reading, jax.Array, jax.Array]) -> tuple[Reading, jax.Array, jax.Array]:
        before, proba, bills = state
        stage = before.stage.max() if reader.rule.follows_order else before.stage
        evidence = model.given(before.state, stage, model.stored[stage, judges.rows])
        after = reader.having_read(before, stage, evidence)
        place = after.n_features, rows
        return after, proba.at[place].set(after.state.belief), bills.at[place].set(after.cost)

    start = reader.start_from(model.unread(judges.rows))
    proba = jnp.tile(start.state.belief[None], (len(picks) + 1, 1, 1))
    _, proba, bills = repeat_while(
        lambda state: state[0].undecided.any(), read, (start, proba, jnp.zeros_like(proba[..., 0]))
    )
    solver = SweepSolver(
        proba=proba,
        costs=jnp.diff(bills, axis=0).clip(min=0),
        labels=model.labels[judges.rows],
        weights=judges.shares,
        rule=rule,
    )
    return plan.replace(model=model.replace(copies=None)), status, solver
