"""When a gap in a column is evidence, as where a test is ordered only for those who seem ill."""

import jax
import jax.numpy as jnp

from jaxsel._core.branching import when
from jaxsel._core.numerics import safe_divide, set_padded
from jaxsel.etana.bins import cut_gain
from jaxsel.etana.problem import Problem
from jaxsel.etana.rows import LabelledRows, by_class

_MOST_TELLING, _ROWS_FOR_GAPS = 256, 1024  # columns whose gaps are compared, and on so many rows
_ALIKE = 0.5  # the correlation above which two columns are taken to go missing for one reason


def gaps_tell(counts: jax.Array) -> jax.Array:
    """Tell from (W + 1, N) counts whether the classes differ in how often the column is missing.

    The deviance must exceed ``log n + 2 (N - 1)``, which chance does for a few columns in 1000.
    """
    totals = counts.sum(axis=0)
    deviance = 2 * cut_gain(jnp.zeros_like(totals), counts[-1], totals)
    return deviance > jnp.log(jnp.maximum(totals.sum(), 2)) + 2 * (jnp.sum(totals > 0) - 1)


def _repeat_earlier_gaps(is_gap: jax.Array, mass: jax.Array) -> jax.Array:
    """Mark the columns of an (n, K) mask that, within a class, go missing with an earlier one.

    A panel of tests is ordered as a whole, and naive Bayes would count that fact once for each.
    ``mass`` (n, N) holds each row's weight under its class.
    """
    gaps = is_gap.astype(mass.dtype)
    means = safe_divide(mass.T @ gaps, mass.sum(axis=0)[:, None])
    residuals = gaps - (mass > 0).astype(mass.dtype) @ means
    covariance = (residuals * mass.sum(axis=1, keepdims=True)).T @ residuals
    spread = jnp.sqrt(jnp.diag(covariance))
    # The second term keeps rounding out, where the class alone decides the gaps.
    are_alike = abs(covariance) > _ALIKE * spread[:, None] * spread[None] + 1e-6 * mass.sum()
    return jnp.tril(are_alike, -1).any(axis=1)


def once_each(problem: Problem, rows: LabelledRows, tells: jax.Array, best: jax.Array) -> jax.Array:
    """Of columns whose gaps tell and come together, keep only that of the best-ranked feature."""
    last = len(best)
    rank = set_padded(jnp.full(problem.groups.count, last), best, jnp.arange(last))
    rank = jnp.where(problem.always, -1, problem.groups.spread(rank))
    rank = jnp.where(tells & ~problem.exclude, rank, last)
    columns = jnp.argsort(rank, stable=True)[:_MOST_TELLING].astype(jnp.int32)
    columns = jnp.where(rank[columns] < last, columns, -1)

    def without_repeats(tells: jax.Array) -> jax.Array:
        sample = rows.sample(columns, _ROWS_FOR_GAPS)
        mass = by_class(sample.labels, sample.weights, problem.n_classes)
        repeats = _repeat_earlier_gaps(jnp.isnan(sample.values), mass)
        return set_padded(tells, columns, ~repeats)

    return when(
        jnp.sum(columns >= 0) > 1, without_repeats, set_padded(jnp.zeros_like(tells), columns, True)
    )
