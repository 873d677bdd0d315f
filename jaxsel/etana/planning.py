"""From data to a plan: count every column, rank the features, and lay them out as stages."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.branching import first_status, select, when
from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Progress, run
from jaxsel._core.numerics import set_padded, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel.etana.devices import submatrix
from jaxsel.etana.models import bins, gaps
from jaxsel.etana.models.naive_bayes import NaiveBayes
from jaxsel.etana.ordering import scores, screening
from jaxsel.etana.ordering.bundles import prices_of
from jaxsel.etana.ordering.greedy import GreedyOrder, greedy_order
from jaxsel.etana.plan import Plan
from jaxsel.etana.problem import Problem
from jaxsel.etana.rows import Rows, by_class, even_sample, require_sample_room, sample_rows

_SCORES = {"variance": scores.variance_score, "error": scores.error_score}
_MOST_TELLING, _ROWS_FOR_GAPS = 256, 1024  # columns whose gaps are compared, and on so many rows

Planned: TypeAlias = tuple[Plan, jax.Array]  # with the `Status` that says why its order ends


class ColumnTables(Record):
    """The bins and counts of all p columns, and the best features by their own scores."""

    edges: jax.Array
    counts: jax.Array
    gaps_tell: jax.Array
    class_totals: jax.Array  # of the observations
    prior: jax.Array
    best: jax.Array
    scores: jax.Array
    status: jax.Array


def make_plan(problem: Problem, rows: Rows, progress: Progress | None = None) -> Planned:
    """Return the plan for a problem."""
    if problem.order not in ("greedy", "adaptive"):
        return _plan_by_scores(problem, rows)
    n_stages = problem.most_stages(problem.n_candidates.bound)
    require_sample_room(problem, rows, problem.ordering_rows, n_stages)
    tables, greedy = _screen(problem, rows)
    return _plan_by_picks(problem, tables, *run(greedy, progress=progress))


@compiled()
def _plan_by_scores(problem: Problem, rows: Rows) -> Planned:
    problem, rows = lax.stop_gradient((problem, rows))
    tables = _tabulate(problem, rows, problem.n_steps)
    return lay_out(problem, tables, tables.best, tables.scores)


@compiled()
def _plan_by_picks(
    problem: Problem, tables: ColumnTables, picks: jax.Array, gains: jax.Array
) -> Planned:
    order = take_padded(tables.best, picks, fill=-1)
    return lay_out(lax.stop_gradient(problem), tables, order, gains)


def _tabulate(problem: Problem, rows: Rows, count: Bounded) -> ColumnTables:
    mass, rows = by_class(rows.labels, rows.weights, problem.n_classes), rows.shared()
    class_totals = rows.class_totals(problem.n_classes)
    prior = problem.class_prior(class_totals * rows.class_factors)
    score = _SCORES.get(problem.order, scores.gain_score)

    def column(values: jax.Array, mass: jax.Array, n_levels: jax.Array | None) -> tuple:
        weights = mass @ rows.class_factors
        if problem.binning == "auto":
            edges = bins.edges_by_class(values, mass, jnp.asarray(rows.class_factors), problem.bins)
        else:
            edges = bins.bin_edges(values, weights, problem.bins, problem.binning)
        if n_levels is not None:
            edges = bins.with_levels(edges, n_levels, problem.width)
        counts = bins.count_bins(values, mass, edges)
        infinite = jnp.any(jnp.isinf(values) & (weights > 0))
        tells = gaps.gaps_tell(counts)
        worth, chance = score(counts, edges, prior, tells), None
        if n_levels is not None:
            charged = scores.charged_score(problem, worth, counts)
            worth = jnp.where((n_levels > 0) & ~tells, charged, worth)
        if n_levels is not None and problem.model == "naive_bayes":
            # A low rank is not enough: a stopping rule would read on for the sake of such evidence.
            chance = (n_levels > 0) & scores.is_chance(counts)
            edges, counts = select(chance, bins.as_one_bin(edges, counts), (edges, counts))
            chance &= ~tells
        p_value = screening.p_value(counts[:-1], True if n_levels is None else n_levels == 0)
        varies = bins.varies(counts[:-1]) | tells
        return edges, counts, tells, worth, varies, chance, jnp.where(tells, 0, p_value), infinite

    edges, counts, tells, worth, varies, chance, p_values, infinite = rows.matrix.map_columns(
        column, mass, problem.levels, entry_size=min(problem.width, bins.FEW_BINS)
    )
    if problem.model == "naive_bayes" and problem.order in ("greedy", "adaptive"):
        is_noise = ~screening.discoveries(p_values, varies & ~problem.always & ~problem.exclude)
        chance = is_noise if chance is None else chance | is_noise
    best, worth = scores.rank_features(problem, worth, varies, chance, count)
    status = first_status(
        (rows.status != Status.RUNNING, rows.status),
        (~(problem.is_valid() & rows.are_valid(problem.n_classes)), Status.INVALID_INPUT),
        (jnp.any(infinite & ~problem.exclude), Status.NON_FINITE),
        otherwise=Status.RUNNING,
    )
    return ColumnTables(
        edges=edges,
        counts=counts,
        gaps_tell=_once_each(problem, rows, tells, best),
        class_totals=class_totals,
        prior=prior,
        best=best,
        scores=take_padded(worth, best),
        status=status,
    )


def _once_each(problem: Problem, rows: Rows, tells: jax.Array, best: jax.Array) -> jax.Array:
    """Of columns whose gaps tell and come together, keep only that of the best-ranked feature."""
    last = len(best)
    rank = set_padded(jnp.full(problem.groups.count, last), best, jnp.arange(last))
    rank = jnp.where(problem.always, -1, problem.groups.spread(rank))
    rank = jnp.where(tells & ~problem.exclude, rank, last)
    columns = jnp.argsort(rank, stable=True)[:_MOST_TELLING].astype(jnp.int32)
    columns = jnp.where(rank[columns] < last, columns, -1)

    def without_repeats(tells: jax.Array) -> jax.Array:
        chosen, labels, weights = None, rows.labels, rows.weights
        if len(labels) > _ROWS_FOR_GAPS:
            chosen, weights = even_sample(labels, weights, problem.n_classes, _ROWS_FOR_GAPS)
            labels = labels[chosen]
        is_gap = jnp.isnan(submatrix(rows.matrix, chosen, columns))
        repeats = gaps.repeat_earlier_gaps(is_gap, by_class(labels, weights, problem.n_classes))
        return set_padded(tells, columns, ~repeats)

    return when(
        jnp.sum(columns >= 0) > 1, without_repeats, set_padded(jnp.zeros_like(tells), columns, True)
    )


def lay_out(problem: Problem, tables: ColumnTables, order: jax.Array, worth: jax.Array) -> Planned:
    """Give the free columns, and then those of each feature in the order, a stage each."""
    groups, n_steps = problem.groups, len(order)
    places = jnp.arange(n_steps, dtype=jnp.int32)
    if groups.are_columns and not problem.n_free:
        columns, step = order, jnp.where(order >= 0, places, -1)
    else:
        place = jnp.full(groups.count, n_steps, jnp.int32)
        place = groups.spread(place.at[jnp.where(order < 0, len(place), order)].set(places))
        place = jnp.where(problem.always, -1, jnp.where(problem.exclude, n_steps, place))
        columns = jnp.argsort(place, stable=True)[: problem.most_stages(n_steps)].astype(jnp.int32)
        columns = jnp.where(place[columns] < n_steps, columns, -1)
        step = take_padded(place, columns, fill=-1)

    opens = (step >= 0) & (step != jnp.pad(step[:-1], (1, 0), constant_values=-1))
    stages = jnp.arange(len(columns), dtype=jnp.int32)
    edges, counts = take_padded(tables.edges, columns), take_padded(tables.counts, columns)
    tells = take_padded(tables.gaps_tell, columns, fill=False)
    has_setups = problem.prices.has_setups
    charges = problem.price_list.charges(order)[step] if has_setups else problem.costs[order[step]]
    prices_vary = has_setups and problem.order == "adaptive"
    plan = Plan(
        order=order,
        scores=worth,
        columns=columns,
        costs=jnp.where(opens, charges, 0),
        model=NaiveBayes.from_counts(edges, counts, tables.prior, tells),
        misclassification=problem.misclassification,
        cost_scale=jnp.ones((), edges.dtype),
        step=step,
        opens=opens,
        first_stage=jnp.full_like(order, -1).at[jnp.where(opens, step, n_steps)].set(stages),
        n_columns=len(problem.always),
        price_list=prices_of(problem.price_list, order) if prices_vary else None,
    )
    n_available = groups.max(~problem.always & ~problem.exclude).sum()
    status = first_status(
        (tables.status != Status.RUNNING, tables.status),
        (jnp.sum(order >= 0) == n_available, Status.COMPLETE),
        (jnp.sum(order >= 0) == problem.n_steps.value, Status.SIZE_REACHED),
        otherwise=Status.COMPLETE if problem.order == "given" else Status.NO_GAIN,
    )
    return plan, status


def candidates_of(problem: Problem, rows: Rows) -> tuple[ColumnTables, Plan]:
    """Lay out the features that are best on their own, or those of a given order."""
    tables = _tabulate(problem, rows, problem.n_candidates)
    if problem.given_order is None:  # in the order of their numbers, so that the lowest wins a tie
        tables = tables.replace(best=jnp.sort(tables.best.astype(jnp.uint32)).astype(jnp.int32))
    return tables, lay_out(problem, tables, tables.best, tables.scores)[0]


@compiled()
def _screen(problem: Problem, rows: Rows) -> tuple[ColumnTables, GreedyOrder]:
    problem, rows = lax.stop_gradient((problem, rows))
    tables, plan = candidates_of(problem, rows)
    counts = take_padded(tables.counts, plan.columns)
    sample = sample_rows(plan, rows, problem.ordering_rows)
    return tables, greedy_order(problem, plan, counts, tables.class_totals, sample)
