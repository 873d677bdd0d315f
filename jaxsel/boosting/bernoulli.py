"""The Bernoulli likelihood of a least-squares fit to a class indicator.

Here y and every fit have had 1/2 taken off. The likelihood is no function of the RSS, so a
candidate's score needs its fitted values on all rows.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.branching import when
from jaxsel._core.compiling import compiled
from jaxsel._core.types import Array
from jaxsel._data.views import LazyGram
from jaxsel.boosting.criteria import Criterion

# A score takes a logarithm for each row. Past this many in a step, only a shortlist of candidates
# is scored. That changes answers, so the limit is the same on every device.
MOST_LOGARITHMS = 2**19
_SHORTLIST = 16
_FLOAT32_ERROR = 1e-5  # that is allowed for in a mean, as a share of the size of its terms


def log_loss(fit: jax.Array, y: jax.Array, least: Array) -> jax.Array:
    """Return minus the log-likelihood of each row, whose probability is at least ``least``."""
    return -jnp.log(_likelihood(fit, y, least))


def _likelihood(fit: jax.Array, y: jax.Array, least: Array) -> jax.Array:
    return jnp.clip(0.5 + 2 * y * fit, least, 1 - least)


@compiled()
def for_rare_classes(criterion: Criterion, y: jax.Array, weights: jax.Array) -> Criterion:
    """Adapt the BIC to the share s of the rarer class.

    The n rows hold as much information as ``4 n s (1 - s)`` balanced ones, so the BIC counts those.
    And a line goes below 0 somewhere, which means only "unlikely". Read as "impossible", one event
    there would veto a true term, so no probability is taken to be under s / 10.
    """
    share, n = 0.5 - jnp.abs(weights @ y / weights.sum()), criterion.size.n_rows
    n_balanced = jnp.maximum(4 * share * (1 - share) * n, jnp.minimum(n, 8))
    return criterion.replace(
        size=criterion.size.replace(n_rows=n_balanced),
        least_probability=jnp.maximum(share / 10, criterion.least_probability),
    )


def bernoulli_scores(
    criterion: Criterion,
    view: LazyGram,
    fit: jax.Array,
    fits_after: Callable[[jax.Array], jax.Array],
    *,
    gaussian_scores: jax.Array,
    df: jax.Array,
    charges: jax.Array,
    eligible: jax.Array,
    rank: int,
) -> jax.Array:
    """Return the criterion's rise by a step with each promising candidate; infinity for others.

    Late in a run the rises are small, and the whole criterion would round their differences away.
    ``fits_after`` gives the (k, n) fits after a step with each of k candidates of some ``rank``.
    The other arrays have an entry for every candidate; ``df`` is the rise of that.
    """
    y, weights, least, count = view.y[None], view.rows.weights, criterion.least_probability, len(df)

    def places_of_best(listed: jax.Array, scores: jax.Array, length: int) -> jax.Array:
        lead = jnp.where(eligible[listed], jnp.min(scores) - scores, -jnp.inf)
        return lax.top_k(lead.astype(jnp.float32), length)[1]

    def rises_of(listed: jax.Array, dtype: jnp.dtype) -> jax.Array:
        before, after = _likelihood(fit[None], y, least), _likelihood(fits_after(listed), y, least)
        return -jnp.log1p(((after - before) / before).astype(dtype))

    def exactly(listed: jax.Array) -> jax.Array:
        losses = rises_of(listed, fit.dtype) @ weights
        scores = criterion.of_log_loss(losses, df[listed]) + charges[listed]
        return scores if len(listed) == count else jnp.full_like(df, jnp.inf).at[listed].set(scores)

    listed = jnp.arange(count, dtype=jnp.int32)
    length = max(MOST_LOGARITHMS // (len(fit) * -(-rank // 16)), _SHORTLIST)
    if criterion.searched is not None:  # only the paper's own rule asks for every score
        length = _SHORTLIST
    if length < count:
        listed = places_of_best(listed, gaussian_scores, length)
    if fit.dtype != jnp.float64 or rank > 1 or len(listed) <= 3 * _SHORTLIST:
        return exactly(listed)

    # Logarithms are far cheaper in float32, where they tell which few candidates could be the
    # best. Only if more than those nearly tie are all scored in float64.
    rises = rises_of(listed, jnp.dtype(jnp.float32))
    shares = weights.astype(rises.dtype)
    rough = criterion.of_log_loss((rises @ shares).astype(fit.dtype), df[listed]) + charges[listed]
    few = places_of_best(listed, rough, _SHORTLIST)
    size_of_rises = jnp.max(jnp.abs(rises[few]) @ shares).astype(fit.dtype)
    error = criterion.of_log_loss(_FLOAT32_ERROR * size_of_rises, jnp.zeros_like(size_of_rises))
    many_tie = rough[few[-1]] <= rough[few[0]] + error
    return when(many_tie, lambda _: exactly(listed), exactly(listed[few]))
