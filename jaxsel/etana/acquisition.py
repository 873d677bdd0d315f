"""Prediction driven from the host, which gets values only for the rows that still want them."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Hashable, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse

from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import take_padded
from jaxsel._core.sizes import padded_rows, power_of_two, resize
from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import Array, ArrayLike, SparseMatrix
from jaxsel._models.prices import Prices, check_budget, with_slack
from jaxsel.etana.advice import advise
from jaxsel.etana.models.naive_bayes import NaiveBayes
from jaxsel.etana.padding import for_reading
from jaxsel.etana.plan import UNKNOWN
from jaxsel.etana.policy import Decision, Policy
from jaxsel.etana.reading import Reading

_COLUMNS_AT_A_TIME, _FEWEST_ROWS_AT_A_TIME = 16, 2**14

Batch: TypeAlias = tuple[Reading, Decision]  # how far some rows are, and what they would answer
# Both are called with (rows, k) values, and the k columns of X that they come from.
Recode: TypeAlias = Callable[[np.ndarray, np.ndarray], np.ndarray]
Check: TypeAlias = Callable[[np.ndarray, np.ndarray], None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Request:
    """The feature that some rows want next, and what all rows would answer without it."""

    decision: Decision
    column: int | None = None  # one of the feature's columns; None once every row has decided
    rows: np.ndarray | None = None
    free: bool = False  # whether only the feature's columns in `always` are wanted


class HostReader:
    """Runs a policy of NumPy arrays in compiled steps. Keep it: it holds the policy on the device.

    ``precision`` gives the context of every compiled call, such as ``jax.enable_x64``.
    """

    def __init__(
        self,
        policy: Policy,
        precision: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
    ) -> None:
        self.policy, self._precision = policy, precision
        with precision():
            self._on_device = jax.device_put(for_reading(policy))

    @functools.cached_property
    def _one_row(self) -> Batch:
        with self._precision():
            return jax.device_get(_start(self._on_device))

    @property
    def _width(self) -> int:
        """The number of stages whose values go to the device together."""
        policy = self.policy
        return _COLUMNS_AT_A_TIME if policy.rule.follows_order else len(policy.plan.columns)

    def decide(
        self,
        X: np.ndarray | SparseMatrix,
        *,
        recode: Recode,
        check: Check,
        name: Callable[[int], Hashable] | None = None,
    ) -> Decision:
        """Classify the rows of a dense or CSR matrix, touching only the columns that they reach.

        Values pass through ``recode``. If any is infinite, ``check`` sees those that were read.
        With ``name``, which names a group number, ``read`` holds a tuple of names for each row.
        """
        with self._precision():  # beside its values, a row has its state
            size = block_sizes().prediction_elements // max(2 * self._width, 32)
        size = max(size, _FEWEST_ROWS_AT_A_TIME)
        starts, decisions = range(0, X.shape[0], size), []
        for part in [X] if len(starts) == 1 else (X[i : i + size] for i in starts):
            reading, decision = self._read(part, recode, check)
            decisions.append(decision.replace(read=self._trace(reading, name) if name else None))
        return jax.tree.map(lambda *parts: np.concatenate(parts), *decisions)

    def decide_within(
        self,
        X: np.ndarray | SparseMatrix,
        budget: ArrayLike | None,
        *,
        recode: Recode,
        check: Check,
        name: Callable[[int], Hashable] | None = None,
    ) -> Decision:
        """Classify as `decide` does, but stop a row before it would exceed its budget."""
        requests = self.acquire(X.shape[0], budget=budget, check=check, name=name)
        request = next(requests)
        while request.column is not None:
            column = np.array([request.column])
            values = X[:, column] if isinstance(X, np.ndarray) else X[:, column].toarray()
            request = requests.send({request.column: recode(values[request.rows], column)[:, 0]})
        return request.decision

    def acquire(
        self,
        n_rows: int,
        *,
        budget: ArrayLike | None,
        check: Check,
        name: Callable[[int], Hashable] | None = None,
    ) -> Generator[Request, Mapping[int, np.ndarray], None]:
        """Ask for one feature at a time, until each row has decided or would exceed its budget.

        Answer a request by sending the (rows,) values of each of the feature's columns, by column
        number. ``check`` sees each column as it is read. ``name`` is as in `decide`.
        """
        reading, decision = batch = self._begin(n_rows)
        plan, fetched = self.policy.plan, dict[int, np.ndarray]()
        limit = np.broadcast_to(with_slack(check_budget(budget, n_rows, plan.costs.dtype)), n_rows)
        stages = np.asarray(reading.stage)  # a view, through which rows are stopped
        while True:
            stages[reading.cost + plan.charge(stages, reading.bought_at) > limit] = -1
            wanted = stages[reading.undecided]
            if not len(wanted):
                break
            # A group is finished before another is begun; then the most wanted comes first.
            begun = wanted[~plan.opens[wanted]]
            stage = int(np.bincount(begun if len(begun) else wanted).argmax())
            rows, column = np.flatnonzero(stages == stage), int(plan.columns[stage])
            if plan.opens[stage] or column not in fetched:
                so_far, free = jax.tree.map(np.copy, decision), bool(plan.step[stage] < 0)
                fetched |= yield Request(decision=so_far, column=column, rows=rows, free=free)
            values = fetched.pop(column)
            check(values[:, None], np.array([column]))
            self._observe(batch, rows, stage, values)
        yield Request(decision=decision.replace(read=self._trace(reading, name) if name else None))

    def advise(
        self, values: np.ndarray, known: np.ndarray, prices: Prices, in_hand: np.ndarray
    ) -> Request:
        """Say what one instance wants next, taking all its known values as evidence.

        ``values`` (p,) count only where they are ``known``. ``in_hand`` marks the groups whose
        set-ups are paid.
        """
        plan, follows_order = self.policy.plan, self.policy.rule.follows_order
        is_stage, n_stages = plan.columns >= 0, len(self._on_device.plan.columns)
        lacking = np.flatnonzero(is_stage & ~known[plan.columns])
        bought = (plan.order >= 0) & in_hand[plan.order]
        following = lacking[0] if len(lacking) else n_stages
        by_stage = np.where(is_stage & known[plan.columns], values[plan.columns], UNKNOWN)
        lower_price = None
        looks_ahead = follows_order and prices.has_setups and isinstance(plan.model, NaiveBayes)
        if looks_ahead and len(lacking) and plan.opens[following]:
            step = plan.step[following]
            planned = np.isin(np.arange(len(in_hand)), plan.order[:step])
            price, usual = (prices.marginal(own)[plan.order[step]] for own in (in_hand, planned))
            lower_price = price if price < usual else None
        with self._precision():
            stage, decision = jax.device_get(
                advise(
                    self._on_device,
                    resize(by_stage, n_stages, fill=UNKNOWN),
                    resize(bought, 0 if follows_order else len(self._on_device.plan.order)),
                    np.array(following, np.int32),
                    None if plan.price_list is None else prices.unpaid(in_hand),
                    lower_price,
                )
            )
        # Free columns, and the rest of a group that is paid for, are read without a choice.
        unpriced = lacking[(plan.step[lacking] < 0) | bought[plan.step[lacking]]]
        stage = unpriced[0] if len(unpriced) else stage
        if stage < 0:
            return Request(decision=decision)
        return Request(
            decision=decision, column=int(plan.columns[stage]), free=bool(plan.step[stage] < 0)
        )

    def _begin(self, n_rows: int) -> Batch:
        return jax.tree.map(lambda part: part.repeat(n_rows, axis=0), self._one_row)

    def _observe(self, batch: Batch, rows: np.ndarray, stage: int, values: np.ndarray) -> None:
        self._advance(batch, _read_one, rows, stage, values)

    def _advance(
        self,
        batch: Batch,
        step: Callable[..., Batch],
        rows: np.ndarray,
        stage: int,
        values: np.ndarray,
    ) -> None:
        """Step some rows in place, padded with decided rows so that few sizes are compiled."""
        count = len(rows)
        index = _filled_up(count, padded_rows(count))
        reading = jax.tree.map(lambda part: part[rows[index]], batch[0])
        reading.stage[count:] = -1
        with self._precision():
            new = step(self._on_device, reading, np.int32(stage), values[index])
        for old, part in zip(jax.tree.leaves(batch), jax.tree.leaves(new), strict=True):
            old[rows] = np.asarray(part)[:count]

    def _read(self, X: np.ndarray | SparseMatrix, recode: Recode, check: Check) -> Batch:
        plan, rows, batch = self.policy.plan, np.arange(X.shape[0]), None
        n_stages, width = len(plan.columns), self._width
        for first in range(0, n_stages, width):
            stages = np.arange(first, min(first + width, n_stages))
            columns = np.maximum(plan.columns[stages], 0)
            if scipy.sparse.issparse(X):
                values = X[rows][:, columns].toarray()  # type: ignore[union-attr]
            else:
                values = X[rows[:, None], columns]
            block = recode(values, columns)
            block = block if len(columns) == width else resize(block, width, axis=1)
            if batch is None:
                batch = self._read_first(block)
            else:
                self._advance(batch, _read_block, rows, first, block)
            if np.isinf(values).any():
                check(np.where(self._were_read(batch[0], rows)[:, stages], values, 0), columns)
            if not len(rows := np.flatnonzero(batch[0].undecided)):
                break
        assert batch is not None
        return batch

    def _read_first(self, values: np.ndarray) -> Batch:
        count = len(values)
        length = power_of_two(count, least=256) if count <= 1024 else padded_rows(count)
        with self._precision():
            batch = _start_and_read(
                self._on_device, np.array(count, np.int32), values[_filled_up(count, length)]
            )
        return jax.tree.map(lambda part: np.array(part)[:count], batch)

    def _were_read(self, reading: Reading, rows: np.ndarray) -> jax.Array:
        plan = self.policy.plan
        if self.policy.rule.follows_order:
            bought = plan.step[None] < reading.n_features[rows, None]
        else:
            bought = (plan.step[None] < 0) | (reading.bought_at[rows][:, plan.step] >= 0)
        return bought & (plan.columns[None] >= 0)

    def _trace(self, reading: Reading, name: Callable[[int], Hashable]) -> np.ndarray:
        names = [name(group) for group in self.policy.order.tolist() if group >= 0]
        counts, bought_at = reading.n_features.tolist(), reading.bought_at
        if self.policy.rule.follows_order:
            read = (tuple(names[:count]) for count in counts)
        else:
            places = np.argsort(np.where(bought_at < 0, len(names), bought_at), axis=1)
            pairs = zip(places, counts, strict=True)
            read = (tuple(names[place] for place in own[:count]) for own, count in pairs)
        return np.fromiter(read, object, len(counts))


def _filled_up(count: int, length: int) -> np.ndarray:
    """Number some rows, and repeat the last up to a length. A lone row stays alone."""
    return np.arange(1 if count == 1 else length).clip(max=count - 1)


@compiled()
def _start_and_read(policy: Policy, n_rows: Array, values: jax.Array) -> Batch:
    """Start the first ``n_rows`` rows, and read as `_read_block` does; most need nothing more."""
    reading = policy.start(len(values))
    stage = jnp.where(jnp.arange(len(values)) < n_rows, reading.stage, -1)
    return _read_block(policy, reading.replace(stage=stage), jnp.int32(0), values)


@compiled()
def _start(policy: Policy) -> Batch:
    reading = policy.start(1)
    return reading, policy.decision(reading)


@compiled()
def _read_one(policy: Policy, reading: Reading, stage: jax.Array, values: jax.Array) -> Batch:
    """Give rows their (m,) values at one stage."""
    reading = policy.observe(reading, stage, values.astype(reading.cost.dtype))
    return reading, policy.decision(reading)


# A long order calls this many times over.
@compiled(work=lambda policy, reading, *_: len(policy.plan.columns) * len(reading.stage))
def _read_block(policy: Policy, reading: Reading, first: jax.Array, values: jax.Array) -> Batch:
    """Let rows read as they wish in (m, k) values of the stages from ``first`` on."""
    width, values = values.shape[1], values.astype(reading.cost.dtype)

    def take(stages: jax.Array) -> jax.Array:
        return take_padded(values, jnp.maximum(stages - first, -1), axis=1)

    reading = policy.read_on(reading, take, first, first + width)
    return reading, policy.decision(reading)
