"""Getting Gram columns cheaply: all at once, or in blocks of those likely to be wanted."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.batching import in_bounded_batches
from jaxsel._core.checks import check_option
from jaxsel._core.jax_internals import vmap_size
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import set_padded, take_padded
from jaxsel._core.products import transposed
from jaxsel._core.pytree import Record, static
from jaxsel._core.status import Status
from jaxsel._core.tuning import block_sizes, by_device
from jaxsel._core.types import PyTree
from jaxsel._data.views import GramView, LazyGram, RowsView
from jaxsel.linalg.cholesky import PartialCholesky, cholesky_add, cholesky_start
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.span import Span

ROUTES = ("auto", "gram", "blocks")

# The symmetric product costs as much as fetching about 0.6 p columns, and a run fetches two to
# three times the columns that it uses.
_COLUMNS_PER_USE = 4
_LARGEST_SHARED_GRAM = 8192
WORKING_SET = 256  # the best so many columns, on which a draft guesses the next picks


def take_route(view: GramView, route: str, n_wanted: int) -> GramView:
    """Store the whole Gram matrix if asked to, or if that beats fetching ``n_wanted`` columns."""
    check_option("route", route, ROUTES)
    if not isinstance(view, LazyGram):
        return view
    n, p = view.shape
    if route == "auto":
        # Under a vmap over targets, all fits share one Gram matrix, but each fetches for itself.
        own_rows = max(map(vmap_size, jax.tree.leaves((view.rows.matrix, view.rows.row_weights))))
        n_fits = max(vmap_size(view.y) // own_rows, 1)
        cheaper = p <= _COLUMNS_PER_USE * n_fits * max(n_wanted, block_sizes().fetch_columns)
        is_small = p <= max(2 * n, 256) or (n_fits > 1 and p <= _LARGEST_SHARED_GRAM)
        route = "gram" if cheaper and is_small else "blocks"
    if route == "blocks":
        return view
    remedy = "use route='blocks'"
    require_memory(3.0 * p * p, view.y.dtype, f"The Gram matrix of {p} columns", remedy)
    item_size = p * p + 3 * min(n * p, block_sizes().gram_tile_elements)
    # The status also depends on y, and would make a vmap over targets form one matrix for each.
    rows = view.rows.replace(scaling=view.scaling.replace(status=np.int32(Status.RUNNING)))
    return view.with_gram(in_bounded_batches(RowsView.gram, rows, item_size=item_size))


def fetching_size(view: GramView) -> int:
    """Return how many numbers the temporaries of a fetch of Gram columns hold."""
    return 3 * view.shape[0] * view.rows.matrix.fetch_columns if isinstance(view, LazyGram) else 0


class ColumnCache(Record):
    """The Gram rows of a few columns: the latest batch, then the best of the earlier ones."""

    columns: jax.Array
    rows: jax.Array
    batch: int = static()

    def holds(self, columns: jax.Array) -> jax.Array:
        """Tell whether all the given columns, padding aside, are here."""
        return jnp.all((columns < 0) | (columns[:, None] == self.columns[None]).any(axis=1))

    def read(self, columns: jax.Array) -> jax.Array:
        """Return the Gram rows of columns that are here."""
        return self.rows[jnp.argmax(columns[:, None] == self.columns[None], axis=1)]


def empty_cache(view: GramView, tile: int = 1) -> ColumnCache | None:
    """Return a cache with room for a few tiles of columns, or None if the view needs none."""
    if not isinstance(view, LazyGram):
        return None
    p, cheap = view.shape[1], view.rows.matrix.fetch_columns
    size = min(max(cheap, min(6 * tile, 4 * cheap, 128) if tile > 1 else 1, tile), p)
    room = 2 * size if cheap > 1 and 2 * size <= p else size
    return ColumnCache(
        columns=jnp.full(room, -1, jnp.int32), rows=jnp.zeros((room, p), view.y.dtype), batch=size
    )


def fetch(
    view: GramView, cache: ColumnCache, priority: jax.Array, needed: jax.Array
) -> ColumnCache:
    """Refill a cache with the needed columns and those of highest priority, in one pass over X."""
    priority = jnp.nan_to_num(priority).astype(jnp.float32)  # the only dtype with a fast top_k
    priority = jnp.minimum(priority, jnp.finfo(jnp.float32).max)
    priority = priority.at[needed].set(jnp.inf, mode="drop", wrap_negative_indices=False)
    held = take_padded(priority, cache.columns, fill=-jnp.inf)
    kept = lax.top_k(held, len(held) - cache.batch)[1]
    columns = lax.top_k(set_padded(priority, cache.columns[kept], -jnp.inf), cache.batch)[1]
    return cache.replace(
        columns=jnp.concatenate([columns, cache.columns[kept]]),
        rows=jnp.concatenate([view.columns(columns), cache.rows[kept]]),
    )


def fetch_for_greedy(
    view: GramView,
    cache: ColumnCache,
    span: Span,
    groups: Groups,
    value: jax.Array,
    needed: jax.Array,
    *,
    refitting: bool,
) -> ColumnCache:
    """Refill a cache with the needed columns and those that a greedy run should want next.

    ``value`` turns a column's gain into its score, and is 0 for columns that cannot be picked.
    """
    is_wide = by_device(cpu=view.shape[1] >= 8 * WORKING_SET, accelerator=False)
    # A draft pays only where one pass yields many columns, which it does not on sparse data.
    if groups.widest == 1 and is_wide and cache.batch >= block_sizes().fetch_columns:
        guesses = _draft(view, span.fit, value, len(cache.columns), refitting=refitting)
        soonest_first = jnp.arange(len(guesses), 0, -1, dtype=value.dtype)
        return fetch(view, cache, set_padded(jnp.zeros_like(value), guesses, soonest_first), needed)
    squares = jnp.square(span.fit.correlation).sum(axis=0)
    gains = span.column_gains(value > 0) if refitting else squares
    return fetch(view, cache, groups.spread(groups.sum(gains * value)), needed)


def _draft(
    view: GramView, factor: PartialCholesky, value: jax.Array, n_steps: int, *, refitting: bool
) -> jax.Array:
    """Guess the next picks by running the greedy rule on the best few columns alone.

    A column scores ``value * correlation^2``, over its remaining norm if ``refitting``. A wrong
    guess only costs time: the true rule still runs on all columns.
    """

    def scores(factor: PartialCholesky, value: jax.Array) -> jax.Array:
        score = value * jnp.square(factor.correlation).sum(axis=0)
        return score / jnp.maximum(factor.remaining, 1e-4) if refitting else score

    first_scores = scores(factor, value).astype(jnp.float32)
    shortlist = lax.top_k(first_scores, WORKING_SET)[1]
    explained = factor.rows[:, shortlist]
    gram = view.blocks(shortlist[None])[0] - transposed(explained) @ explained

    def step(state: tuple[PartialCholesky, jax.Array], _: None) -> tuple[PyTree, jax.Array]:
        small, value = state
        pick = jnp.argmax(scores(small, value))
        return (cholesky_add(small, pick[None], gram[pick][None])[0], value.at[pick].set(0)), pick

    small = cholesky_start(
        factor.correlation[:, shortlist], jnp.diag(gram), capacity=n_steps, ridge=factor.ridge
    )
    picks = lax.scan(step, (small, value[shortlist]), length=n_steps)[1]
    return take_padded(shortlist, picks)
