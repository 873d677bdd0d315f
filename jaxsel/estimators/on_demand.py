"""Prediction that asks for each feature only when it is needed."""

import collections
import dataclasses
import time
from collections.abc import Callable, Generator, Iterator, Mapping

import numpy as np
from sklearn.utils.validation import check_is_fitted

from jaxsel._core.checks import check_count
from jaxsel._core.notices import warn
from jaxsel._core.types import ArrayLike
from jaxsel._models.prices import Prices, check_budget, check_prices
from jaxsel.estimators.one_case import (
    Advice,
    Case,
    NextDecision,
    decide_case,
    read_values,
    unknown_keys,
)
from jaxsel.tables.table import Table
from jaxsel.tables.types import Label, TableLike

Fetch = Callable[[Label, np.ndarray], TableLike]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Turn:
    """What a model wants next, and what it would say if it got nothing more."""

    prediction: Callable[[], np.ndarray]
    group: int | None = None  # None when it is finished
    rows: np.ndarray | None = None
    free_part: bool = False  # whether only the group's columns in `always` are wanted


# It is sent the (rows, columns) codes of what it asked for, with the input columns that they are.
Dialogue = Generator[Turn, tuple[np.ndarray, np.ndarray], None]


class OnDemand:
    """On-demand prediction, for an estimator that writes `_dialogue` and `_advise`."""

    table_: Table
    order_: np.ndarray
    cumulative_cost_: np.ndarray
    _prices: Prices | None = None
    _budget: float | None = None  # that the model was fitted with

    def _dialogue(self, n_rows: int, budget: ArrayLike | None) -> Dialogue:
        raise NotImplementedError

    def _advise(self, case: Case) -> Advice:
        raise NotImplementedError

    def _price_list(self) -> Prices:
        if self._prices is not None:
            return self._prices
        # A file of format 1 has no set-ups, and holds the costs of the features in the order.
        features, dtype = self.table_.features, self.table_.dtype
        costs = np.ones(len(features.labels), dtype)
        costs[features.numbers_of("order", self.order_.tolist())] = np.diff(self.cumulative_cost_)
        return check_prices(costs, None, None, len(costs), dtype)

    def next_decision(
        self,
        known: Mapping[Label, object],
        *,
        budget: float | None = None,
        in_hand: Mapping[Label, object] | None = None,
    ) -> NextDecision:
        """Say what to get next for one case, what to answer now, and what has been spent.

        It keeps no state: add the value that was asked for to ``known``, and call it again.

        Parameters
        ----------
        known : mapping or Series
            From the names of columns or groups to their values, in the order in which they came.
            A value is charged for if it is the one that the values before it called for. Any other
            was in hand already: it costs nothing, nor do its set-ups, and it is never asked for.
        budget : float, optional
            The most that may be spent in all; by default the one that the model was fitted with.
        in_hand : mapping or Series, optional
            Values that the case came with. They are free even if the model would have called for
            them, which ``known`` cannot tell from having been bought.

        Returns
        -------
        record
            With ``feature`` (a name, or None when nothing more is needed or affordable),
            ``prediction``, ``proba`` (None for a regression) and ``spent``. Its ``to_dict()``
            gives them as plain values, for JSON.

        Raises
        ------
        ValueError
            For a key that is no feature; it suggests the nearest name.
        """
        check_is_fitted(self)
        limit = check_budget(self._budget if budget is None else budget, 1, self.table_.dtype)
        return decide_case(
            self.table_,
            self._price_list(),
            self._advise,
            in_hand={} if in_hand is None else in_hand,
            known=known,
            budget=np.asarray(limit),
        )

    def next_feature(
        self, known: Mapping[Label, object], *, budget: ArrayLike | None = None
    ) -> tuple[Label, object]:
        """Say what to get next for one instance, and predict from what is known. Stateless.

        It reads ``known`` in the model's own order, up to the first gap; see `next_decision`.

        Parameters
        ----------
        known : mapping
            From each label asked for so far to its value, or to its values if it is a group of
            several columns. Without ``groups``, a column's name will do as its label.
        budget : float, optional
            The most that may be spent.

        Returns
        -------
        label
            As in ``order_``, or None when nothing more is needed. A group that is only partly in
            ``always`` is first asked for that part alone, as ``("always", label)``.
        prediction
        """
        check_is_fitted(self)
        for message in unknown_keys(known, self.table_.features.columns_by_key):
            warn(message)
        features, dialogue = self.table_.features, self._dialogue(1, budget)
        turn = next(dialogue)
        while turn.group is not None:
            label, columns = self._request(turn)
            names = [label] if features.grouped else [label, features.name(turn.group)]
            found = [name for name in names if name in known.keys()]  # noqa: SIM118
            if not found:
                return label, turn.prediction()[0]
            codes = read_values(self.table_, known[found[0]], label, columns, n_rows=None)
            turn = dialogue.send((codes, columns))
        return None, turn.prediction()[0]

    def predict_on_demand(
        self,
        fetch: Fetch,
        n_rows: int,
        *,
        budget: ArrayLike | None = None,
        deadline: float | None = None,
    ) -> np.ndarray:
        """Predict a batch, getting only the features that are needed, in order.

        Ctrl-C ends the loop and returns the latest prediction.

        Parameters
        ----------
        fetch : callable
            ``fetch(label, rows)`` gets a label as from `next_feature` and the indices of the rows
            that need it. It returns an array or frame of shape (rows, columns of the group).
        n_rows : int
        budget : float or array of shape (n_rows,), optional
        deadline : float, optional
            Seconds from now, after which no further fetch begins.

        Returns
        -------
        ndarray of shape (n_rows,), or (n_rows, t) for several targets
        """
        turns = self._turns(fetch, n_rows, budget, deadline)
        latest = collections.deque([next(turns)], maxlen=1)
        try:
            latest.extend(turns)
        except KeyboardInterrupt:
            turns.close()
        return latest[0].prediction()

    def staged_predict_on_demand(
        self,
        fetch: Fetch,
        n_rows: int,
        *,
        budget: ArrayLike | None = None,
        deadline: float | None = None,
    ) -> Iterator[np.ndarray]:
        """Yield the prediction before the first fetch and after each; stop whenever you like.

        The parameters are those of `predict_on_demand`.
        """
        for turn in self._turns(fetch, n_rows, budget, deadline):
            yield turn.prediction()

    def _turns(
        self, fetch: Fetch, n_rows: int, budget: ArrayLike | None, deadline: float | None
    ) -> Generator[Turn, None, None]:
        check_is_fitted(self)
        if deadline is not None and not deadline >= 0:
            raise ValueError(f"deadline must be at least 0 seconds, not {deadline}.")
        end = time.monotonic() + (np.inf if deadline is None else deadline)
        dialogue = self._dialogue(check_count("n_rows", n_rows, minimum=1), budget)
        turn = next(dialogue)
        yield turn
        while turn.rows is not None and turn.group is not None and time.monotonic() < end:
            label, columns = self._request(turn)
            answer = read_values(
                self.table_, fetch(label, turn.rows.copy()), label, columns, len(turn.rows)
            )
            turn = dialogue.send((answer, columns))
            yield turn

    def _request(self, turn: Turn) -> tuple[Label, np.ndarray]:
        assert turn.group is not None
        return self.table_.features.request(turn.group, turn.free_part)
