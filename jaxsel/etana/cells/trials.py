"""Held-out rows, read under fits in which they had no part, not even in choosing the order."""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.batching import slice_tree
from jaxsel._core.branching import repeat_while
from jaxsel._core.numerics import hashed_uniform, safe_divide
from jaxsel._core.pytree import Record
from jaxsel._core.tuning import by_device
from jaxsel._core.types import State
from jaxsel._data.folds import N_FOLDS
from jaxsel._models.etana.belief import bayes_update, normalise
from jaxsel._models.etana.cells import Cells, calibrated
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.reading import Reader, Reading
from jaxsel._models.etana.rules import RiskRule
from jaxsel._models.loops import fold_where
from jaxsel.etana.cells.calibration import POWERS
from jaxsel.etana.cells.copies import Copies
from jaxsel.etana.folds import ENOUGH_ROWS
from jaxsel.etana.rows import LabelledRows

_TILE = 128  # rows, whose weights a CPU holds in its cache
_OF_EACH_CLASS = 50  # rows that are wanted, beside enough in all


def most_trials(n_rows: int) -> int:
    """Return how many held-out rows are kept. A row with a whole weight may be in every fold."""
    if n_rows > ENOUGH_ROWS:
        return 2 * ENOUGH_ROWS
    return min(-(-N_FOLDS * n_rows // _TILE) * _TILE, ENOUGH_ROWS)


class Trials(Record):
    """The m rows that are held out, sorted by their fold."""

    rows: jax.Array
    folds: jax.Array  # -1 for padding
    halves: jax.Array  # a mask of half of each fold
    labels: jax.Array
    weights: jax.Array  # in which the classes have the prior's shares, and that sum to `size`

    @property
    def size(self) -> jax.Array:
        """Their effective number."""
        return self.weights.sum()

    @classmethod
    def of(cls, rows: LabelledRows, copies: Copies, prior: jax.Array) -> Self:
        """Take as many folds as give enough rows, of every class if it has them."""
        labels, n_rows, n_classes = rows.labels, len(rows.labels), len(prior)
        totals = rows.class_totals
        sizes = safe_divide(
            totals**2, jax.ops.segment_sum(rows.weights * copies.own, labels, n_classes)
        )
        folds = jnp.arange(N_FOLDS, dtype=jnp.int32)
        is_wanted = folds * sizes.sum() < N_FOLDS * ENOUGH_ROWS * 0.999
        is_wanted |= folds * jnp.where(prior > 0, sizes, jnp.inf).min() < N_FOLDS * _OF_EACH_CLASS
        held = jax.vmap(copies.deal.held)(folds) * rows.weights[None] * is_wanted[:, None]

        # Where there are too many, the rows of the larger classes are thinned first.
        luck = hashed_uniform(
            copies.deal.ends[None].astype(jnp.int32) + (folds << 28)[:, None], jnp.float32
        )
        turn = jnp.where(held > 0, luck * sizes[labels][None].astype(jnp.float32), jnp.inf).ravel()
        count = most_trials(n_rows)
        turn = jnp.pad(turn, (0, max(count - len(turn), 0)), constant_values=jnp.inf)
        found, places = lax.top_k(-turn, count)
        places = jnp.sort(jnp.where(found > -jnp.inf, places, held.size))
        fold, row = jnp.divmod(places, n_rows)
        weights = held.ravel().at[places].get(mode="fill", fill_value=0)

        factors = safe_divide(prior, jax.ops.segment_sum(weights, labels[row], n_classes))[
            labels[row]
        ]
        shares = normalise(weights * factors)
        size = safe_divide(1, shares @ (copies.own[row] * factors))
        return cls(
            rows=row,
            folds=jnp.where(weights > 0, fold, -1),
            halves=((copies.deal.ends[row] - 1) // N_FOLDS + fold) % 2 < 1,
            labels=labels[row],
            weights=(shares * size).astype(jnp.float32),
        )

    def over_tiles(
        self, fold: jax.Array, body: Callable[[jax.Array, int, State], State], state: State
    ) -> State:
        """Run ``state = body(start, size, state)`` on each tile that has rows of a fold."""
        size = by_device(cpu=_TILE, accelerator=len(self.rows))
        wanted = (self.folds == fold).reshape(-1, size).any(axis=1)
        return fold_where(wanted, lambda tile, own: body(tile * size, size, own), state)


def brier_scores(model: Cells, slots: jax.Array, trials: Trials, fold: jax.Array) -> jax.Array:
    """Return the (K, powers) Brier score of a fold's rows after each column, given (K, m) slots."""
    powers, n_classes = jnp.array(POWERS[::2], jnp.float32), len(model.prior)

    def add_tile(start: jax.Array, size: int, scores: jax.Array) -> jax.Array:
        own, tile = slice_tree(slots, start, size, axis=1), slice_tree(trials, start, size)
        truth = jax.nn.one_hot(tile.labels, n_classes, dtype=jnp.float32)

        def read(stage: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple:
            weights = bayes_update(
                state[0], model.likelihood[:, stage].take(own[stage], axis=1, mode="clip")
            )
            mass = weights.sum(axis=2)
            proba = jax.vmap(lambda power: calibrated(mass.T, model.prior, power, 0))(powers)
            score = jnp.square(proba - truth[None]).sum(axis=2) @ (
                tile.weights * (tile.folds == fold)
            )
            return weights / mass.sum(axis=0)[None, :, None], state[1].at[stage].add(score)

        before = jnp.tile(model.mass[:, None], (1, size, 1))
        return fold_where((slots != model.missing).any(axis=1), read, (before, scores))[1]

    return trials.over_tiles(fold, add_tile, jnp.zeros((len(slots), len(powers)), jnp.float32))


class Log(Record):
    """What m rows believed, had read and had paid, after each number of features."""

    proba: jax.Array  # (steps + 1, m, N)
    n_read: jax.Array  # (steps + 1, m) values; 0 past the end of a row's course
    bills: jax.Array


def follow(
    plan: Plan[Cells], rule: RiskRule, slots: jax.Array, trials: Trials, fold: jax.Array, log: Log
) -> Log:
    """Let a fold's rows read as far as a rule lets them, and enter their courses in the log."""
    reader, model = Reader(plan=plan, rule=rule), plan.model

    def add_tile(start: jax.Array, size: int, log: Log) -> Log:
        own, rows = slice_tree(slots, start, size, axis=1), jnp.arange(size)

        def entered(reading: Reading, log: Log) -> Log:
            entry = reading.state.belief, model.n_read(reading.state), reading.cost
            place = reading.n_features, rows
            return Log(**{
                name: part.at[place].set(new)
                for (name, part), new in zip(vars(log).items(), entry, strict=True)
            })  # fmt: skip

        def read(state: tuple[Reading, Log]) -> tuple[Reading, Log]:
            before, log = state
            stage = before.stage.max() if rule.follows_order else before.stage
            after = reader.having_read(
                before, stage, model.update(before.state, stage, own[stage, rows])
            )
            return after, entered(after, log)

        first, old = reader.start(size), slice_tree(log, start, size, axis=1)
        _, new = repeat_while(
            lambda state: state[0].undecided.any(), read, (first, entered(first, old))
        )
        is_own = slice_tree(trials.folds, start, size) == fold

        def paste(whole: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
            part = jnp.where(is_own.reshape(1, size, *[1] * (new.ndim - 2)), new, old)
            return lax.dynamic_update_slice_in_dim(whole, part, start, axis=1)

        return jax.tree.map(paste, log, new, old)

    return trials.over_tiles(fold, add_tile, log)
