"""From data to naive Bayes along an order."""

from collections.abc import Iterable

import jax
from jax import lax

from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Progress, run
from jaxsel._core.numerics import take_padded
from jaxsel._data.chunks import Block
from jaxsel.etana.bins import naive_bayes_of
from jaxsel.etana.candidates import ColumnTables, Learnt, candidates_of, lay_out, tabulate
from jaxsel.etana.chunks import Stream, count_stream
from jaxsel.etana.naive_bayes.order import GreedyOrder, greedy_order
from jaxsel.etana.problem import Problem
from jaxsel.etana.rows import LabelledRows, require_sample_room


def learn_naive_bayes(
    problem: Problem, rows: LabelledRows, chunks: Iterable[Block] | None, progress: Progress | None
) -> Learnt:
    """Order the features greedily, or else by their own scores or as given."""
    learnt = _of_rows(problem, rows, progress)
    if chunks is None:
        return learnt
    stream = count_stream(problem, learnt.plan.columns, learnt.plan.model.edges, chunks)
    return _recounted(problem, learnt, stream)


def _of_rows(problem: Problem, rows: LabelledRows, progress: Progress | None) -> Learnt:
    if problem.order not in ("greedy", "adaptive"):
        return _by_scores(problem, rows)
    limits = problem.limits
    require_sample_room(rows, limits.ordering_rows, problem.most_stages(limits.n_candidates.bound))
    tables, search = _prepare(problem, rows)
    return _by_picks(problem, tables, *run(search, progress=progress))


@compiled()
def _by_scores(problem: Problem, rows: LabelledRows) -> Learnt:
    problem, rows = lax.stop_gradient((problem, rows))
    tables = tabulate(problem, rows, problem.limits.n_steps)
    return Learnt(*lay_out(problem, tables, tables.best, tables.scores))


@compiled()
def _prepare(problem: Problem, rows: LabelledRows) -> tuple[ColumnTables, GreedyOrder]:
    problem, rows = lax.stop_gradient((problem, rows))
    tables, candidates = candidates_of(problem, rows)
    counts = take_padded(tables.counts, candidates.columns)
    sample = rows.shared().sample(candidates.columns, problem.limits.ordering_rows)
    return tables, greedy_order(problem, candidates, counts, tables.class_totals, sample)


@compiled()
def _by_picks(problem: Problem, tables: ColumnTables, picks: jax.Array, gains: jax.Array) -> Learnt:
    order = take_padded(tables.best, picks, fill=-1)
    return Learnt(*lay_out(lax.stop_gradient(problem), tables, order, gains))


@compiled()
def _recounted(problem: Problem, learnt: Learnt, stream: Stream) -> Learnt:
    sampled, prior = learnt.plan.model, problem.class_prior(stream.totals)
    model = naive_bayes_of(sampled.edges, stream.counts, prior, sampled.gaps_tell)
    return Learnt(
        learnt.plan.replace(model=model, is_learnt=stream.is_learnt), stream.status(learnt.status)
    )
