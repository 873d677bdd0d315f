"""Prediction that reads one feature at a time, and pays for each.

A model supplies a `RowReader`, which knows nothing of money. `Acquisition` keeps the bills and the
budgets around it, for a batch or for one case.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, Protocol, Self

import numpy as np

from jaxsel._core.checks import check_count
from jaxsel._core.types import ArrayLike
from jaxsel._models.prices import Prices, check_budget, rounded_down, with_slack
from jaxsel.serving.predictor import Ordered
from jaxsel.tables.cases import known_columns, read_values
from jaxsel.tables.features import Features
from jaxsel.tables.types import Label, TableLike

Fetch = Callable[[Label, np.ndarray], TableLike]


class RowReader(Protocol):
    """A model's state for a batch of rows whose values arrive bit by bit."""

    def wanted(self, rows: np.ndarray) -> np.ndarray:
        """Return the input column that each of some rows wants next, or -1 if it has decided."""

    def observe(self, rows: np.ndarray, columns: np.ndarray, codes: np.ndarray) -> None:
        """Take (rows, columns) codes, not yet checked. One case may bring any columns at any time.

        In a batch, they are always the whole feature that these rows wanted.
        """

    def answer(self, method: str) -> np.ndarray:
        """Return what "predict" or "predict_proba" gives for all rows, from what is known."""


class Request(NamedTuple):
    """A feature that some rows want, and can afford."""

    group: int
    free_part: bool  # whether only the group's columns in `always` are wanted
    rows: np.ndarray


class Acquisition:
    """The bills of a batch of rows. A row stops before a feature that would exceed its budget."""

    def __init__(
        self,
        reader: RowReader,
        features: Features,
        prices: Prices,
        n_rows: int,
        budget: ArrayLike | None,
    ) -> None:
        self.reader, self._features, self._prices = reader, features, prices
        dtype = prices.costs.dtype
        self._limit = np.broadcast_to(with_slack(check_budget(budget, n_rows, dtype)), n_rows)
        self.spent, self.n_features = np.zeros(n_rows, dtype), np.zeros(n_rows, np.int32)
        self.purchases: list[Request] = []
        self._unpaid = np.tile(prices.setup_costs, (n_rows, 1))  # each row's price of each set-up
        self._in_hand: set[int] = set()  # the groups that one case has paid for, or came with

    def requests(self) -> Iterator[Request]:
        """Yield what to get, the most wanted first; `give` each before taking the next."""
        waiting: dict[tuple[int, bool], np.ndarray] = {}
        rows = np.arange(len(self.spent))
        while True:
            for group, free_part, own in self.affordable(rows):
                earlier = waiting.get((group, free_part))
                waiting[group, free_part] = own if earlier is None else np.union1d(earlier, own)
            if not waiting:
                return
            key = max(waiting, key=lambda key: len(waiting[key]))
            yield Request(*key, rows := waiting.pop(key))

    def affordable(self, rows: np.ndarray) -> Iterator[Request]:
        """Yield each feature that some of these rows want next, with those who can pay for it."""
        wanted = self.reader.wanted(rows)
        for column in np.flatnonzero(np.bincount(wanted + 1)[1:]).tolist():
            group, free_part = int(self._features.of_column[column]), self._features.always[column]
            request = Request(group, bool(free_part), own := rows[wanted == column])
            price = self._price(request)
            bills = rounded_down(self.spent[own] + price, self.n_features[own])
            # One case may have bought more than its budget, and still gets what is free.
            if len(own := own[(bills <= self._limit[own]) | (price == 0)]):
                yield request._replace(rows=own)

    def give(self, request: Request, columns: np.ndarray, codes: np.ndarray) -> None:
        """Hand over the (rows, columns) codes that were requested, and charge for them."""
        self.reader.observe(request.rows, columns, codes)
        if not request.free_part:
            self._charge(request)

    def give_case(self, columns: np.ndarray, codes: np.ndarray, *, is_bought: bool) -> None:
        """Hand over any (1, columns) codes of one case, which it has bought or came with."""
        features, row = self._features, np.zeros(1, int)
        self.reader.observe(row, columns, codes)
        # A group is paid for whole, so any of its priced columns shows that it has been.
        is_priced = ~(features.always[columns] | features.exclude[columns])
        for group in set(features.of_column[columns[is_priced]].tolist()) - self._in_hand:
            if is_bought:
                self._charge(Request(group, False, row))
            self._in_hand.add(group)
            self._unpaid[0, self._prices.needs[group]] = 0

    def _price(self, request: Request) -> np.ndarray | float:
        if request.free_part or request.group in self._in_hand:
            return 0.0
        (setups,) = np.nonzero(self._prices.needs[request.group])
        unpaid = self._unpaid[request.rows[:, None], setups].sum(axis=1) if len(setups) else 0
        return np.asarray(self._prices.costs[request.group] + unpaid)

    def _charge(self, request: Request) -> None:
        self.spent[request.rows] += self._price(request)
        self.n_features[request.rows] += 1
        self._unpaid[request.rows[:, None], np.flatnonzero(self._prices.needs[request.group])] = 0
        self.purchases.append(request)


@dataclasses.dataclass(frozen=True, kw_only=True)
class NextDecision:
    """Where one case stands.

    Attributes
    ----------
    feature : label or None
        The name of the feature to get next; None when nothing more is needed or affordable.
    prediction
        The answer from what is known.
    proba : ndarray of shape (classes,), or None for a regression
    spent : float
        The bill, set-ups included, for the features in ``known``.
    """

    feature: Label
    prediction: object
    proba: np.ndarray | None
    spent: float

    def to_dict(self) -> dict[str, object]:
        """Return the fields as plain values that ``json.dumps`` takes; a date becomes text."""

        def plain(value: object) -> object:
            if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
                return value.tolist()
            return str(value)

        return json.loads(json.dumps(vars(self), default=plain))


def one_budget(budget: ArrayLike | None) -> None:
    """Refuse a budget for each row, where one model must serve them all."""
    if np.ndim(budget):  # type: ignore[arg-type]
        raise ValueError("budget must be one number; predict takes one a row.")


class Sequential(Ordered):
    """A model that asks for features one at a time. A subclass writes the first two methods."""

    _prices: Prices
    _budget: float | None = None  # that the model was fitted with

    def _start(self, n_rows: int) -> RowReader:
        """Return the state of rows of which nothing is known yet."""
        raise NotImplementedError

    def _within_reach(self, budget: ArrayLike) -> np.ndarray:
        """Return the mask of the columns that some row may read, under the largest of budgets."""
        raise NotImplementedError

    def transform(self, X: TableLike, *, budget: float | None = None) -> TableLike:
        """Keep the columns that a budget pays for; by default those of ``support_``."""
        return self._at_budget(budget)._selected(X, "default")

    def _at_budget(self, budget: float | None) -> Self:
        """Return a model that selects what a budget pays for."""
        if budget is None:
            return self
        self._require_fitted()
        one_budget(budget)
        other = copy.copy(self)
        other.support_, other._budgeted = self._within_reach(budget), True
        return other

    def _acquisition(self, n_rows: int, budget: ArrayLike | None) -> Acquisition:
        self._require_fitted()
        budget = self._budget if budget is None else budget
        return Acquisition(self._start(n_rows), self.table_.features, self._prices, n_rows, budget)

    def next_decision(
        self,
        known: Mapping[Label, object],
        *,
        budget: float | None = None,
        in_hand: Mapping[Label, object] | None = None,
        offset: ArrayLike | None = None,
    ) -> NextDecision:
        """Say what to get next for one case, what to answer now, and what has been spent.

        It keeps no state: add the value that was asked for to ``known``, and call it again.

        Parameters
        ----------
        known : mapping or Series
            From the names of columns or groups to the values that have been bought, in any order.
            A group is paid for whole: once one of its priced columns is known, the rest are free.
        budget : float, optional
            The most that may be spent in all; by default the one that the model was fitted with.
        in_hand : mapping or Series, optional
            Values that the case came with. They are free, as are their set-ups, and are never
            asked for.
        offset : float, optional
            For a linear model that was fitted with one.

        Returns
        -------
        `jaxsel.serving.NextDecision`
            It has ``feature`` (a name, or None when nothing more is needed or affordable),
            ``prediction``, ``proba`` (None for a regression) and ``spent``.

        Raises
        ------
        ValueError
            For a key that is no feature; it suggests the nearest name.
        """
        case = self._with_offset(offset)._acquisition(1, budget)
        table, row = self.table_, np.zeros(1, int)
        free = known_columns(table, {} if in_hand is None else in_hand, "in_hand")
        bought = known_columns(table, known, "known")
        for columns, codes in free:
            case.give_case(columns, codes, is_bought=False)
        for columns, codes in bought:
            case.give_case(columns, codes, is_bought=True)
        feature, features = None, table.features
        if request := next(case.affordable(row), None):
            label = features.request(request.group, request.free_part)[0]
            feature = label if features.grouped else features.name(request.group)
        has_proba = hasattr(self, "predict_proba")
        return NextDecision(
            feature=feature,
            prediction=case.reader.answer("predict")[0],
            proba=case.reader.answer("predict_proba")[0] if has_proba else None,
            spent=float(case.spent[0]),
        )

    def predict_on_demand(
        self,
        fetch: Fetch,
        n_rows: int,
        *,
        budget: ArrayLike | None = None,
        deadline: float | None = None,
        offset: ArrayLike | None = None,
    ) -> np.ndarray:
        """Predict a batch, getting only the features that are needed, in order.

        Ctrl-C ends the loop and returns the latest prediction.

        Parameters
        ----------
        fetch : callable
            ``fetch(label, rows)`` gets a label as in ``order_``, and the indices of the rows that
            need it. It returns an array or frame of shape (rows, columns of the group). A group
            that is only partly in ``always`` is first asked for that part, as
            ``("always", label)``.
        n_rows : int
        budget : float or array of shape (n_rows,), optional
        deadline : float, optional
            Seconds from now, after which no further fetch begins.
        offset : float or array of shape (n_rows,), optional
            For a linear model that was fitted with one.

        Returns
        -------
        ndarray of shape (n_rows,), or (n_rows, t) for several targets
        """
        stages = self._with_offset(offset)._fetching(fetch, n_rows, budget, deadline)
        reader = next(stages)
        with contextlib.suppress(KeyboardInterrupt):
            collections.deque(stages, maxlen=0)
        return reader.answer("predict")

    def staged_predict_on_demand(
        self,
        fetch: Fetch,
        n_rows: int,
        *,
        budget: ArrayLike | None = None,
        deadline: float | None = None,
        offset: ArrayLike | None = None,
    ) -> Iterator[np.ndarray]:
        """Yield the prediction before the first fetch and after each; stop whenever you like.

        The parameters are those of `predict_on_demand`.
        """
        for reader in self._with_offset(offset)._fetching(fetch, n_rows, budget, deadline):
            yield reader.answer("predict")

    def _fetching(
        self, fetch: Fetch, n_rows: int, budget: ArrayLike | None, deadline: float | None
    ) -> Iterator[RowReader]:
        """Yield the rows' state before the first fetch, and after each."""
        if deadline is not None and not deadline >= 0:
            raise ValueError(f"deadline must be at least 0 seconds, not {deadline}.")
        end = time.monotonic() + (np.inf if deadline is None else deadline)
        batch = self._acquisition(check_count("n_rows", n_rows, minimum=1), budget)
        yield batch.reader
        for request in batch.requests():
            if time.monotonic() >= end:
                return
            label, columns = self.table_.features.request(request.group, request.free_part)
            values = fetch(label, request.rows.copy())
            codes = read_values(self.table_, values, label, columns, len(request.rows))
            batch.give(request, columns, codes)
            yield batch.reader
