"""Running an ETANA policy on NumPy arrays: over a table, or over values that arrive bit by bit.

The beliefs and the rules are those of `jaxsel._models.etana`, as in the compiled kernel.
"""

from typing import Any

import numpy as np

from jaxsel._core.types import ArrayLike
from jaxsel._models.etana.adaptive import CellRule, pays_alone
from jaxsel._models.etana.belief import UNKNOWN, BeliefModel
from jaxsel._models.etana.naive_bayes import NaiveBayes
from jaxsel._models.etana.reading import Decision, Reader, Reading
from jaxsel._models.loops import map_arrays
from jaxsel._models.prices import Prices, check_budget, rounded_down, with_slack
from jaxsel.tables.containers import is_resident, take_columns
from jaxsel.tables.levels import UNSEEN
from jaxsel.tables.table import Table
from jaxsel.tables.types import Codes, Resident

_ROWS_AT_A_TIME = 2**14
# For a few rows a NumPy call costs more than its arithmetic, so they look several stages ahead.
_CELLS_AHEAD, _MOST_STAGES_AHEAD = 1024, 32
_FEWEST_TO_MERGE = 16  # rows, below which finding those that are alike costs more than it saves


class HostPolicy:
    """A policy without its padding, and the table whose codes it reads.

    ``own`` is a `BeliefModel` around a user's classifier, which replaces the plan's.
    """

    def __init__(self, policy: Reader, table: Table, own: BeliefModel | None = None) -> None:
        self.table, self.is_own = table, own is not None
        plan = policy.plan.without_padding()
        self.plan = plan if own is None else plan.replace(model=own)
        self.reader = Reader(plan=self.plan, rule=policy.rule)
        with np.errstate(all="ignore"):
            self.start = self.reader.start(1)

    def values(self, codes: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return what the model reads of some columns. A new level is not a gap, which may tell."""
        values, levels = self.table.unseen_as_gaps(codes, columns), self.table.encoding.levels
        if self.is_own or not levels:
            return values
        return np.where(np.isin(columns, list(levels))[None] & (codes == UNSEEN), UNKNOWN, values)

    def decide(
        self, codes: Codes | Resident, budget: ArrayLike | None = None, *, trace: bool = False
    ) -> Decision:
        """Return the class numbers of a table's rows. ``read`` holds tuples of features' names."""
        n_rows, parts = codes.shape[0], []
        limit = np.broadcast_to(with_slack(check_budget(budget, n_rows, self.table.dtype)), n_rows)
        is_stretched = isinstance(self.plan.model, NaiveBayes) and self.reader.rule.follows_order
        places = np.maximum(self.plan.columns, 0)  # of the stages' columns, in the codes
        if not isinstance(codes, np.ndarray):
            codes = take_columns(codes, places) if is_resident(codes) else codes[:, places]
            places = np.arange(len(places))
        read = self._read_stretches if is_stretched else self._read_stages
        size = n_rows if self.is_own else _ROWS_AT_A_TIME  # each call of a clone has a fixed cost
        for first in range(0, n_rows, size):
            rows = slice(first, first + size)
            with np.errstate(all="ignore"):
                reading = read(codes[rows] if n_rows > size else codes, places, limit[rows])
            parts.append(reading)
        if len(parts) > 1:
            reading = map_arrays(lambda *own: np.concatenate(own), *parts)
        belief = np.ascontiguousarray(self.plan.model.probabilities(reading.state))
        return Decision(
            label=self.plan.answer(belief),
            proba=belief,
            n_features=reading.n_features,
            cost=reading.cost,
            read=self._names_read(reading) if trace else None,
        )

    def _read_stages(self, codes: Codes, places: np.ndarray, limit: np.ndarray) -> Reading:
        """Let all undecided rows read their next stage, again and again."""
        plan, columns = self.plan, np.maximum(self.plan.columns, 0)
        given = take_columns(codes, places)
        values, has_infinity = self.values(given, columns), np.isinf(given).any()
        rows, reading, place = np.arange(len(limit)), self.start, np.zeros(len(limit), np.intp)
        whole, has_budget = _at(reading, place), limit.min() < np.inf
        while True:  # the rows that are left have their states at some places of the reading
            stage = reading.stage[place]
            goes_on = stage >= 0
            if has_budget:
                bills = reading.cost + plan.charge(reading.stage, reading.bought_at)
                goes_on &= rounded_down(bills, reading.n_features)[place] <= limit[rows]
            if not goes_on.all():
                _put(whole, rows[~goes_on], _at(reading, place[~goes_on]))
                rows, place, stage = rows[goes_on], place[goes_on], stage[goes_on]
            if not len(rows):
                return whole
            if has_infinity:
                is_read = stage[:, None] == np.arange(len(columns))
                self.table.require_finite(np.where(is_read, given[rows], 0), columns)
            reading, place = self.observe(reading, place, values[rows, stage])

    def observe(
        self, reading: Reading, place: np.ndarray, values: np.ndarray
    ) -> tuple[Reading, np.ndarray]:
        """Give the values that they want to rows whose states lie at some places of a reading.

        Returns their new states in the same form. Rows that have seen the same outcomes share one,
        which in the first stages spares nearly all of the work.
        """
        new_place = np.arange(len(place))
        if len(place) >= _FEWEST_TO_MERGE and not self.is_own:
            outcomes = self.plan.model.outcome(self._stage_at(reading, place), values)
            history = place * (outcomes.max() + 2) + np.where(values == UNKNOWN, -1, outcomes)
            _, distinct, new_place = np.unique(history, return_index=True, return_inverse=True)
            place, values = place[distinct], values[distinct]
        stage = self._stage_at(reading, place)
        if not np.array_equal(place, np.arange(len(reading.stage))):
            reading = _at(reading, place)
        return self.reader.observe(reading, stage, values), new_place

    def _stage_at(self, reading: Reading, place: np.ndarray) -> np.ndarray:
        """Return the stage that each row wants, or along one order, the one that all do."""
        return reading.stage[place[0] if self.reader.rule.follows_order else place]

    def _read_stretches(self, codes: Codes, places: np.ndarray, limit: np.ndarray) -> Reading:
        """Under naive Bayes along one order, judge the beliefs of a stretch of stages at once."""
        plan, n_rows, n_stages = self.plan, len(limit), len(self.plan.columns)
        counts, bills = np.zeros(n_stages + 1, np.int32), np.zeros(n_stages + 1, plan.costs.dtype)
        counts[1:], bills[1:] = plan.opens.cumsum(), plan.costs.cumsum()  # after so many stages
        needed = np.maximum.accumulate(rounded_down(bills[1:], counts[:-1]))
        affordable = needed.searchsorted(limit, side="right") * self.start.undecided  # in stages
        n_read, final = np.zeros(n_rows, np.intp), self.start.state.repeat(n_rows, axis=0)
        rows, state, end = np.flatnonzero(affordable), self.start.state, 0
        while len(rows):
            length = min(max(_CELLS_AHEAD // len(rows), 1), _MOST_STAGES_AHEAD, n_stages - end)
            stages, end = np.arange(end, end + length), end + length
            columns, following = plan.columns[stages], stages + 1
            given = _cells(codes, rows, places[stages])
            states = plan.model.states_along(state, stages, self.values(given, columns).T)
            at = plan.clipped(following)
            stops = self.reader.rule.stops(plan, at, plan.model.probabilities(states))
            stops = (stops & plan.opens[at, None]) | (following[:, None] >= affordable[rows])
            decides = stops.any(axis=0)
            done, left = np.flatnonzero(decides), np.flatnonzero(~decides)
            last = stops[:, done].argmax(axis=0)
            n_read[rows[done]], final[rows[done]] = following[last], states[last, done]
            if np.isinf(given).any():
                is_read = stages < np.where(decides, n_read[rows], end)[:, None]
                self.table.require_finite(np.where(is_read, given, 0), columns)
            rows, state = rows[left], states[-1].T.take(left, axis=1).T
        return Reading(
            stage=np.full(n_rows, -1),
            state=final,
            n_features=counts[n_read],
            cost=bills[n_read],
            bought_at=np.empty((n_rows, 0), np.int32),
        )

    def _names_read(self, reading: Reading) -> np.ndarray:
        order, counts = self.plan.order.tolist(), reading.n_features.tolist()
        names = {group: self.table.features.name(group) for group in order if group >= 0}
        if self.reader.rule.follows_order:
            in_order = tuple(names.values())
            return np.fromiter((in_order[:count] for count in counts), object, len(counts))
        pairs = zip(self.reader.features_read(reading).tolist(), counts, strict=True)
        read = (tuple(map(names.get, own[:count])) for own, count in pairs)
        return np.fromiter(read, object, len(counts))


def _cells(codes: Codes, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    if isinstance(codes, np.ndarray):
        return codes[rows[None], columns[:, None]].T
    return take_columns(codes, columns)[rows]


def _at(reading: Reading, rows: np.ndarray) -> Reading:
    return map_arrays(lambda part: part.take(rows, axis=0), reading)


def _put(reading: Reading, rows: np.ndarray, new: Reading) -> None:
    map_arrays(lambda part, own: part.__setitem__(rows, own), reading, new)


class PolicyReader:
    """A `jaxsel.serving.sequential.RowReader`: rows follow the policy as far as their values go.

    One case may also bring values that the policy has not come to. Those are evidence too, and
    their set-ups are paid, but they do not change how far the case has followed the policy.
    """

    def __init__(self, policy: HostPolicy, prices: Prices, n_rows: int) -> None:
        self._policy, self._prices, columns = policy, prices, policy.plan.columns
        self._stage_of = {column: stage for stage, column in enumerate(columns.tolist())}
        self._reading = _at(policy.start, np.zeros(n_rows, np.intp))
        self._twin = np.zeros(n_rows, np.intp)  # one row, of all that share each one's state
        self._given = np.zeros(len(columns), bool)  # the stages that all rows have been given
        self._unread: dict[int, np.ndarray] = {}  # the values of some of those, by stage
        self._in_hand = np.zeros(len(prices.costs), bool)

    def observe(self, rows: np.ndarray, columns: np.ndarray, codes: np.ndarray) -> None:
        table, is_for_all = self._policy.table, len(rows) == len(self._twin)
        places = [i for i, column in enumerate(columns.tolist()) if column in self._stage_of]
        table.require_finite(codes[:, places], columns[places])
        values, unread = self._policy.values(codes, columns), self._unread if is_for_all else {}
        for place in places:
            if not self._given[stage := self._stage_of[columns[place]]]:
                unread[stage], self._given[stage] = values[:, place], is_for_all
        is_paid = ~(table.features.always[columns] | table.features.exclude[columns])
        self._in_hand[table.features.of_column[columns[is_paid]]] = True
        while (stage := int(self._reading.stage[rows[0]])) in unread:
            self._read(rows, unread.pop(stage))

    def _read(self, rows: np.ndarray, values: np.ndarray) -> None:
        with np.errstate(all="ignore"):
            new, place = self._policy.observe(self._reading, self._twin[rows], values)
        _put(self._reading, rows, _at(new, place))
        one_of_each = np.empty(len(new.stage), np.intp)
        one_of_each[place] = rows
        self._twin[rows] = one_of_each[place]

    def wanted(self, rows: np.ndarray) -> np.ndarray:
        stage = self._reading.stage[rows]
        if self._has_more_in_hand:
            with np.errstate(all="ignore"):
                stage = np.array([self._stage_wanted_with_all_in_hand()])
        return np.where(stage >= 0, self._policy.plan.columns[stage], -1)

    def answer(self, method: str) -> np.ndarray:
        plan, state = self._policy.plan, self._reading.state
        if self._has_more_in_hand:
            with np.errstate(all="ignore"):
                state = self._with_all_in_hand().state
        belief = np.array(plan.model.probabilities(state))
        return (
            belief if method == "predict_proba" else self._policy.table.label(plan.answer(belief))
        )

    @property
    def _has_more_in_hand(self) -> bool:
        """Whether one case has more than it has read. A user's clones know only prefixes."""
        if len(self._twin) > 1 or self._policy.is_own:
            return False
        return bool(self._unread) or self._in_hand.sum() > self._reading.n_features[0]

    def _is_paid(self, stage: Any) -> Any:
        """Tell whether stages are free, or belong to a feature that is in hand."""
        plan = self._policy.plan
        return (plan.step[stage] < 0) | self._in_hand[plan.order[plan.step[stage]]]

    def _with_all_in_hand(self) -> Reading:
        """Return how far the case follows the policy for free, with a state that has seen all."""
        reader, reading, unread = self._policy.reader, self._reading, dict(self._unread)
        unknown = np.full(1, UNKNOWN, reading.cost.dtype)
        # A belief may depend a little on the order, so keep to the policy's own.
        while (stage := reading.stage[0]) >= 0 and self._is_paid(stage):
            reading = reader.observe(reading, stage, unread.pop(stage, unknown))
        state = reading.state
        for stage in sorted(unread):
            state = reader.plan.update(state, np.int32(stage), unread[stage])
        return reading.replace(state=state)

    def _stage_wanted_with_all_in_hand(self) -> int:
        plan, rule, in_hand = self._policy.plan, self._policy.reader.rule, self._in_hand
        lacking = np.flatnonzero((plan.columns >= 0) & ~self._given)
        if len(unpriced := lacking[self._is_paid(lacking)]) or not len(lacking):
            return unpriced[0] if len(unpriced) else -1
        reading, following = self._with_all_in_hand(), lacking[0]
        belief = plan.model.probabilities(reading.state)
        if isinstance(rule, CellRule):
            # Its thresholds count the features that it chose. Were others counted, a weak one in
            # hand would use up the only read that is worth making.
            stops = rule.stops_after(plan, reading.n_features, belief)[0]
            return -1 if stops else reading.stage[0]
        if plan.price_list is not None:
            unpaid = self._prices.unpaid(in_hand)[: len(plan.price_list.setup_costs)]
            plan = plan.replace(price_list=plan.price_list.replace(setup_costs=unpaid))
        bought_at = np.where(in_hand[plan.order], 0, -1)[None]
        stage = rule.choose(plan, following, reading.state, bought_at)[0]
        if stage < 0 and rule.follows_order and isinstance(plan.model, NaiveBayes):
            # The rule was solved at the order's own prices, and would stop too soon at lower ones.
            step = plan.step[following]
            before = np.isin(np.arange(len(in_hand)), plan.order[:step])
            price, usual = (
                self._prices.marginal(own)[plan.order[step]] for own in (in_hand, before)
            )
            if price < usual and pays_alone(plan, following, price, belief)[0]:
                return following
        return stage
