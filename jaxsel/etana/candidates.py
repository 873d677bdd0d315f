"""How every model begins: count the columns, rank the features, and lay some out as stages."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.branching import first_status, select
from jaxsel._core.numerics import safe_divide, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._models.etana.belief import FEW_BINS
from jaxsel._models.etana.naive_bayes import NaiveBayes
from jaxsel._models.etana.plan import Plan
from jaxsel.etana import bins, gaps, ranking, screening
from jaxsel.etana.problem import Problem
from jaxsel.etana.rows import LabelledRows, by_class, is_enough
from jaxsel.etana.stopping.sweep import Courses

_SCORES = {"variance": ranking.variance_score, "error": ranking.error_score}


class Learnt(NamedTuple):
    """What fitting a belief model gives. A stopping rule is then solved for it."""

    plan: Plan
    status: jax.Array  # why its order ends
    # A model whose beliefs cannot be simulated is stopped by a sweep over those of held-out rows.
    courses: Courses | None = None
    halves: jax.Array | None = None  # a mask of half of those rows, with their copies
    rival: Courses | None = None  # the same under the fineness that was not chosen


class ColumnTables(Record):
    """The bins and counts of all p columns, and the best features by their own scores."""

    edges: jax.Array
    counts: jax.Array
    gaps_tell: jax.Array
    evidence: jax.Array  # that each column tells the classes apart, as -log p
    tells_alone: jax.Array  # whether that is more than chance explains
    class_totals: jax.Array  # of the observations
    is_learnt: jax.Array  # the classes that are counted; any other has only its prior
    prior: jax.Array
    best: jax.Array
    scores: jax.Array
    status: jax.Array


def tabulate(problem: Problem, rows: LabelledRows, count: Bounded) -> ColumnTables:
    """Bin and count every column, and list the ``count`` features that are best on their own."""
    mass, rows = by_class(rows.labels, rows.weights, problem.n_classes), rows.shared()
    class_totals = rows.class_totals
    prior = problem.class_prior(class_totals * rows.class_factors)
    is_learnt = is_enough(class_totals) if rows.is_learnt is None else rows.is_learnt
    mass, is_paper = mass * is_learnt[None], problem.model == "naive_bayes"
    score = _SCORES.get(problem.order, ranking.gain_score)
    at: np.ndarray = np.arange(1, problem.bins)
    if not is_paper:  # bins are narrower in the tails, where rare classes tend to lie
        at = (1 - np.cos(np.pi * at / problem.bins)) / 2 * problem.bins

    def column(values: jax.Array, mass: jax.Array, n_levels: jax.Array | None) -> tuple:
        infinite = jnp.any(jnp.isinf(values) & mass.any(axis=1))
        # The few values of a class that has mostly gaps would be disclosed as a few rows are.
        is_gap = jnp.isnan(values)[:, None]
        seen, gaps_of = (jnp.where(own, mass, 0).sum(axis=0) for own in (~is_gap, is_gap))
        mass *= is_gap | (is_enough(seen) | (gaps_of == 0))[None]
        weights = mass @ rows.class_factors
        if problem.binning == "auto":
            edges = bins.edges_by_class(values, mass, jnp.asarray(rows.class_factors), at)
        else:
            edges = bins.bin_edges(values, weights, problem.bins, problem.binning)
        if n_levels is not None:
            edges = bins.with_levels(edges, n_levels, problem.width)
        counts = bins.count_bins(values, mass, edges)
        tells = gaps.gaps_tell(counts)
        is_numeric, is_noise = True if n_levels is None else n_levels == 0, None
        worth = score(counts, edges, prior, tells)
        if n_levels is not None and is_paper:
            charged = ranking.charged_score(problem, worth, counts)
            worth = jnp.where((n_levels > 0) & ~tells, charged, worth)
            # Merge the levels of a category that chance explains. Were it only ranked low, the
            # stopping rule would still read on for the sake of its false evidence.
            is_noise = (n_levels > 0) & ranking.is_chance(counts)
            edges, counts = select(is_noise, bins.as_one_bin(edges, counts), (edges, counts))
            is_noise &= ~tells
        evidence = -screening.log_p_value(counts[:-1], is_numeric)
        if not is_paper:
            # A few rows in many bins make a gain mostly noise, which a test allows for.
            by_row = safe_divide(evidence.clip(min=0), counts.sum())
            worth = jnp.where(tells, jnp.maximum(worth, by_row), by_row)
        varies = bins.varies(counts[:-1]) | tells
        return edges, counts, tells, worth, varies, is_noise, evidence, infinite

    edges, counts, tells, worth, varies, is_noise, evidence, infinite = rows.matrix.map_columns(
        column, mass, problem.levels, entry_size=min(problem.width, FEW_BINS)
    )
    p_values = jnp.where(tells, 0, jnp.exp(-evidence))
    passes = screening.discoveries(p_values, varies & ~problem.always & ~problem.exclude)
    if is_paper and problem.order in ("greedy", "adaptive"):
        is_noise = ~passes if is_noise is None else is_noise | ~passes
    best, worth = ranking.rank_features(problem, worth, varies, is_noise, count)
    status = first_status(
        (rows.status != Status.RUNNING, rows.status),
        (~(problem.is_valid() & rows.are_valid()), Status.INVALID_INPUT),
        (jnp.any(infinite & ~problem.exclude), Status.NON_FINITE),
        otherwise=Status.RUNNING,
    )
    return ColumnTables(
        edges=edges,
        counts=counts,
        gaps_tell=gaps.once_each(problem, rows, tells, best),
        evidence=evidence,
        tells_alone=passes | (problem.always & (p_values < 0.01)),
        class_totals=class_totals,
        is_learnt=is_learnt,
        prior=prior,
        best=best,
        scores=take_padded(worth, best),
        status=status,
    )


def lay_out(
    problem: Problem, tables: ColumnTables, order: jax.Array, worth: jax.Array
) -> tuple[Plan[NaiveBayes], jax.Array]:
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

    return plan_of(problem, tables, order, worth, columns, step)


def plan_of(
    problem: Problem,
    tables: ColumnTables,
    order: jax.Array,
    worth: jax.Array,
    columns: jax.Array,
    step: jax.Array,
) -> tuple[Plan[NaiveBayes], jax.Array]:
    """Return some stages under naive Bayes, and the `Status` that says why their order ends."""
    groups, n_steps = problem.groups, len(order)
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
        model=bins.naive_bayes_of(edges, counts, tables.prior, tells),
        misclassification=problem.misclassification,
        cost_scale=jnp.ones((), edges.dtype),
        step=step,
        opens=opens,
        first_stage=jnp.full_like(order, -1).at[jnp.where(opens, step, n_steps)].set(stages),
        n_columns=len(problem.always),
        is_learnt=tables.is_learnt,
        price_list=problem.prices_of(order) if prices_vary else None,
    )
    n_available = groups.max(~problem.always & ~problem.exclude).sum()
    status = first_status(
        (tables.status != Status.RUNNING, tables.status),
        (jnp.sum(order >= 0) == n_available, Status.COMPLETE),
        (jnp.sum(order >= 0) == problem.limits.n_steps.value, Status.SIZE_REACHED),
        otherwise=Status.COMPLETE if problem.order == "given" else Status.NO_GAIN,
    )
    return plan, status


def candidates_of(problem: Problem, rows: LabelledRows) -> tuple[ColumnTables, Plan]:
    """Lay out the features that are best on their own, or those of a given order."""
    tables = tabulate(problem, rows, problem.limits.n_candidates)
    if problem.given_order is None:  # in the order of their numbers, so that the lowest wins a tie
        tables = tables.replace(best=jnp.sort(tables.best.astype(jnp.uint32)).astype(jnp.int32))
    return tables, lay_out(problem, tables, tables.best, tables.scores)[0]
