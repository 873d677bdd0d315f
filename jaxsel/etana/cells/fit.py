"""One fit of the cells to some rows: the order, and the counts from which any fineness follows."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.batching import map_in_batches
from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Progress, run
from jaxsel._core.numerics import safe_divide, set_padded, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.sizes import Bounded
from jaxsel._core.types import Array, State
from jaxsel._models.etana.belief import bin_of, normalise
from jaxsel._models.etana.cells import Cells, Slots
from jaxsel._models.etana.plan import Plan
from jaxsel.etana.candidates import ColumnTables, candidates_of, plan_of
from jaxsel.etana.cells.histograms import Column, cell_counts
from jaxsel.etana.cells.order import BANDWIDTH, CellOrder, JudgedRows, OrderState
from jaxsel.etana.cells.partition import Partition, Points, along_class_borders, into_compact_cells
from jaxsel.etana.cells.slots import counts_by_slot, normal_scores, slots_of_bins
from jaxsel.etana.devices import submatrix
from jaxsel.etana.problem import Problem
from jaxsel.etana.ranking import fingerprints
from jaxsel.etana.rows import LabelledRows, even_sample
from jaxsel.selection.categories import NARROW_DF

COUNTED_ROWS = 32768  # in the cells. The classes' own histograms count every row.
_MOST_CELLS, _FEWEST_A_CLASS = 512, 8  # over all classes, unless each would have room for fewer
_FEWEST_COLUMNS = 64  # that the groups of an order may have between them
_LARGE_TABLE, _JUDGED, _SCREENED = 4096, 2048, 512  # rows; a large table has twice as many


def cells_a_class(n_classes: int, *, in_search: bool = False) -> int:
    """Return the most cells that a class may have. The search for an order does with half."""
    return max(_MOST_CELLS // (1 + in_search) // n_classes, _FEWEST_A_CLASS)


def most_columns(problem: Problem) -> Bounded:
    """Return the limit on the columns that are taken, those of ``always`` included."""
    steps = problem.limits.n_steps
    value, bound = jnp.asarray(steps.value), steps.bound
    if not problem.groups.are_columns:
        value, bound = jnp.maximum(2 * value, _FEWEST_COLUMNS), max(2 * bound, _FEWEST_COLUMNS)
    bound = min(bound + problem.n_free, problem.most_stages(problem.limits.n_candidates.bound))
    return Bounded(value=value + problem.always.sum(dtype=jnp.int32), bound=bound)


def in_float32(tree: State) -> State:
    """Narrow every floating array. Choices need no more digits, and come twice as fast."""
    return jax.tree.map(
        lambda part: part.astype(jnp.float32) if part.dtype.kind == "f" else part, tree
    )


class Counted(Record):
    """The counts of the cells in the K columns of an order."""

    slots: Slots
    columns: Column
    counts: jax.Array  # (K, N, S, C)
    prior: jax.Array

    def at(self, bandwidth: jax.Array) -> Cells:
        """Return the model of one fineness, not yet calibrated."""

        def likelihood(own: tuple[Column, jax.Array]) -> jax.Array:
            return own[0].likelihood(own[0].cell_kernel(bandwidth)[None] @ own[1])

        mass = self.counts[0].sum(axis=1)
        # A class of which no row is counted has one cell, like all other rows together.
        mass = mass.at[:, 0].set(jnp.where(mass.any(axis=1), mass[:, 0], 1))
        tables = jax.vmap(likelihood)((self.columns, self.counts))
        return Cells(
            slots=self.slots,
            likelihood=tables.swapaxes(0, 1),
            mass=normalise(mass) * self.prior[:, None],
            prior=self.prior,
            bandwidth=jnp.asarray(bandwidth, mass.dtype),
            calibration=jnp.zeros((len(tables) + 1, 2), mass.dtype).at[:, 0].set(1),
        )


class Start(Record):
    """All the columns, counted, and the candidates among them."""

    tables: ColumnTables
    candidates: Plan


@compiled(work=lambda problem, rows: 2**20)
def start_of(problem: Problem, rows: LabelledRows) -> Start:
    """Bin and count every column, and lay out the features that are best on their own."""
    tables, candidates = candidates_of(*lax.stop_gradient((problem, rows)))
    return Start(tables=tables, candidates=candidates)


def fit_cells(
    problem: Problem,
    rows: LabelledRows,
    start: Start,
    own: jax.Array,
    n_steps: Array,
    progress: Progress | None,
) -> tuple[Plan, jax.Array]:
    """Return a plan whose model is `Counted`, and why its order ends.

    ``own`` is that of `Copies`. The order has ``n_steps`` features or, for -1, as many as help.
    """
    search, sample = _prepare(problem, rows, start, own, n_steps)
    return _count(problem, start, search, sample, run(search, progress=progress))


class _Sample(Record):
    """What the search holds in float32, in the dtype of the fit."""

    of_bin: jax.Array
    columns: Column
    weights: jax.Array


@compiled()
def _prepare(
    problem: Problem, rows: LabelledRows, start: Start, own: jax.Array, n_steps: Array
) -> tuple[CellOrder, _Sample]:
    problem, rows = lax.stop_gradient((problem, rows))
    tables, candidates = start.tables, start.candidates
    rows, n_classes = rows.shared(), problem.n_classes
    chosen, labels, weights = None, rows.labels, rows.weights * tables.is_learnt[rows.labels]
    if len(labels) > COUNTED_ROWS:
        chosen, weights, own = _merged_sample(labels, weights, own, n_classes, COUNTED_ROWS)
        labels = labels[chosen]
    values = submatrix(rows.matrix, chosen, candidates.columns).T
    levels = jnp.zeros_like(problem.always, jnp.int32) if problem.levels is None else problem.levels
    levels = take_padded(levels, candidates.columns)

    def column(given: tuple[jax.Array, ...]) -> tuple[jax.Array, Column, jax.Array]:
        values, edges, counts, is_category, gaps_tell = given
        of_bin = slots_of_bins(counts, is_category, gaps_tell)
        is_counted = counts[:-1].any(axis=0)[labels] | jnp.isnan(values)
        slots = of_bin[bin_of(values.astype(edges.dtype), edges[None])]
        counts = counts_by_slot(counts, of_bin)
        slots = jnp.where(is_counted, slots, len(counts) - 1)
        return of_bin, Column.of(counts, is_category), slots.astype(jnp.int8)

    model, counts = candidates.model, take_padded(tables.counts, candidates.columns)
    by_column = values, model.edges, counts, levels > 0, model.gaps_tell
    of_bin, columns, slots = map_in_batches(column, by_column, item_size=16 * len(labels))
    scores = jax.vmap(normal_scores)(columns.shares)
    points = Points(slots=slots, scores=scores, labels=labels, weights=weights, own=own)

    # Classes weigh as the prior says, which need not be as they occur.
    prior = normalise(candidates.prior * tables.is_learnt)
    factors = safe_divide(prior, jax.ops.segment_sum(weights, labels, n_classes))[labels]
    scale = 1 + (len(labels) > _LARGE_TABLE)
    judged, own = _judged(labels, weights * factors, own * factors, n_classes, scale * _JUDGED)
    screen, _ = _judged(labels[judged.rows], judged.shares, own, n_classes, scale * _SCREENED)
    limit, n_candidates = problem.limits.n_steps, jnp.sum(candidates.order >= 0, dtype=jnp.int32)
    most = jnp.minimum(jnp.where(n_steps < 0, limit.value, n_steps), n_candidates)
    prices = problem.prices_of(candidates.order)
    top = jnp.max(prices.costs)  # only their proportions matter, and those fit any float
    search = CellOrder(
        points=points,
        columns=columns,
        kernels=jax.vmap(lambda column: column.cell_kernel(BANDWIDTH))(columns),
        prior=prior,
        place=candidates.step,
        usable=jnp.sum(columns.shares > 0, axis=1) > 1,
        tells_alone=take_padded(tables.tells_alone, candidates.columns, fill=False),
        is_wide=levels > NARROW_DF + 1,
        fingerprint=fingerprints(slots, weights > 0),
        judged=judged,
        screen=screen,
        prices=prices.replace(costs=prices.costs / top, setup_costs=prices.setup_costs / top),
        min_steps=most if problem.order == "given" else jnp.asarray(n_steps),
        max_steps=limit.replace(value=most),
        max_columns=most_columns(problem),
        most_cells=cells_a_class(n_classes, in_search=True),
        is_given=problem.order == "given",
    )
    return in_float32(search), _Sample(of_bin=of_bin, columns=columns, weights=weights)


def _merged_sample(
    labels: jax.Array, weights: jax.Array, own: jax.Array, n_classes: int, size: int
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return an `even_sample` with the weight of all rows. A row that is drawn twice is one row."""
    chosen, drawn = even_sample(labels, weights, n_classes, size)
    totals = (
        jax.ops.segment_sum(*own, n_classes) for own in ((weights, labels), (drawn, labels[chosen]))
    )
    drawn *= safe_divide(*totals)[labels[chosen]]
    return chosen, drawn, jnp.maximum(own, jax.ops.segment_sum(drawn, chosen, len(own)))[chosen]


def _judged(
    labels: jax.Array, shares: jax.Array, own: jax.Array, n_classes: int, most: int
) -> tuple[JudgedRows, jax.Array]:
    """Return all rows or a sample of them, and the share that each one's observation has."""
    rows = jnp.arange(len(labels), dtype=jnp.int32)
    if len(rows) > most:
        # Where few enough rows count, they are all taken.
        first = jnp.argsort(shares == 0, stable=True)[:most]
        rows, shares, own = jax.tree.map(
            lambda few, many: jnp.where(jnp.sum(shares > 0) <= most, few, many),
            (first, shares[first], own[first]),
            _merged_sample(labels, shares, own, n_classes, most),
        )
    judged = JudgedRows(
        rows=rows.astype(jnp.int32), shares=shares, size=safe_divide(1, shares @ own)
    )
    return judged, own


@compiled(work=lambda *_: 2**20)
def _count(
    problem: Problem, start: Start, search: CellOrder, sample: _Sample, found: OrderState
) -> tuple[Plan, jax.Array]:
    """Lay out the columns that were taken, cut the classes on them, and count the cells."""
    problem, taken, n_classes = lax.stop_gradient(problem), found.taken, problem.n_classes
    places = jnp.arange(len(found.order), dtype=jnp.int32)
    step_of = set_padded(jnp.full_like(start.tables.best, -1), found.order, places)
    plan, status = plan_of(
        problem,
        start.tables,
        take_padded(start.tables.best, found.order, fill=-1),
        found.gains.astype(problem.dtype),
        take_padded(start.candidates.columns, taken, fill=-1),
        take_padded(step_of, take_padded(search.place, taken, fill=-1), fill=-1),
    )
    points = search.points_in(taken)
    partition = Partition.by_class(points, n_classes, cells_a_class(n_classes))
    partition = into_compact_cells(along_class_borders(partition, points), points)
    shape = n_classes, points.scores.shape[1], partition.in_use.shape[1]
    # Padding holds no row's values: it is missing in all of them.
    slots = jnp.where((taken >= 0)[:, None], points.slots, shape[1] - 1)
    counted = Counted(
        slots=Slots(
            edges=plan.model.edges, of_bin=take_padded(sample.of_bin, taken, fill=shape[1] - 1)
        ),
        columns=jax.tree.map(lambda part: take_padded(part, taken), sample.columns),
        counts=lax.map(lambda own: cell_counts(own, sample.weights, partition.cells, shape), slots),
        prior=plan.prior,
    )
    return plan.replace(model=counted), status
