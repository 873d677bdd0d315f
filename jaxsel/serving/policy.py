"""Classifying each row from as few features as an ETANA policy asks for."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING

import numpy as np

from jaxsel._core.checks import check_flag
from jaxsel._core.types import Array, ArrayLike
from jaxsel._models.etana.belief import BeliefModel
from jaxsel._models.etana.reading import Decision
from jaxsel._models.prices import check_budget, with_slack
from jaxsel.serving.policy_reading import HostPolicy, PolicyReader
from jaxsel.serving.predictor import beside
from jaxsel.serving.sequential import Sequential
from jaxsel.tables.containers import is_resident
from jaxsel.tables.types import TableLike

if TYPE_CHECKING:
    from jaxsel import etana

# Kept apart from the models, so that predicting changes none of them, nor their pickles.
_PREPARED: weakref.WeakKeyDictionary[PolicyPredictor, tuple[object, HostPolicy]]
_PREPARED = weakref.WeakKeyDictionary()


class PolicyPredictor(Sequential):
    """An order of features, a model of the classes, and a rule for when to stop reading."""

    policy_: etana.Policy
    cumulative_cost_: np.ndarray
    _own: BeliefModel | None = None  # around a classifier of the user's own

    def decide(
        self, X: TableLike, *, budget: ArrayLike | None = None, trace: bool = False
    ) -> Decision:
        """Classify each row, and say what that took.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)
            NaN is paid for, and is evidence if the column's gaps told the classes apart in
            training. A level not seen in training is paid for and is no evidence. A classifier of
            your own gets both as gaps, and may use them. A value that its row does not read has no
            effect, so infinity is refused only where it is read. Under a budget, a frame need hold
            only the columns that ``transform`` keeps at that budget.
        budget : float or array of shape (m,), optional
            A row also stops when the feature that it wants would take its bill past this.
        trace : bool
            Whether to list the features read.

        Returns
        -------
        `jaxsel.etana.Decision`
            NumPy arrays ``label`` (from ``classes_``), ``proba``, ``n_features`` and ``cost``. With
            ``trace``, ``read`` holds a tuple for each row: its features' names, in order.

        Notes
        -----
        This runs in NumPy, and is far quicker for each row if rows come in batches. Of a
        ``jax.Array`` it copies the columns of the order to the host, and sends the answers back.
        To stay on the device, pass ``policy_`` to `jaxsel.etana.predict`.
        """
        policy = self._on_host()
        codes = self._read(X, None if budget is None else self._within_reach(budget))
        decision = policy.decide(codes, budget, trace=check_flag("trace", trace))
        decision = decision.replace(label=self.table_.label(decision.label))
        if not is_resident(codes):
            return decision
        return decision.replace(
            **{name: beside(codes, own) for name, own in vars(decision).items()}
        )

    def predict(self, X: TableLike, *, budget: ArrayLike | None = None) -> Array:
        """Return the (m,) labels of least expected cost; the arguments are `decide`'s."""
        return self.decide(X, budget=budget).label

    def predict_proba(self, X: TableLike, *, budget: ArrayLike | None = None) -> Array:
        """Return the (m, classes) beliefs at which the rows stop; the arguments are `decide`'s."""
        return self.decide(X, budget=budget).proba

    def _within_reach(self, budget: ArrayLike | None) -> np.ndarray:
        """Return the mask of the columns that some row may read, under the largest of budgets."""
        plan, bills = self.policy_.plan, self.cumulative_cost_[1:]
        if not self.policy_.rule.follows_order:  # any feature may come first
            nothing = np.full((len(bills), len(plan.order)), -1)
            bills = np.asarray(plan.charge(plan.first_stage[: len(bills)], nothing))
        limit = with_slack(
            check_budget(budget, np.size(budget), bills.dtype).max()  # type: ignore[arg-type]
        )
        steps = np.flatnonzero(bills[: self.policy_.depth] <= limit)
        return self.table_.features.support_of(np.asarray(plan.order)[steps])

    def _on_host(self) -> HostPolicy:
        self._require_fitted()
        source, policy = _PREPARED.get(self, (None, None))
        if policy is None or source is not self.policy_ or policy.table is not self.table_:
            policy = HostPolicy(self.policy_, self.table_, self._own)
            _PREPARED[self] = self.policy_, policy
        return policy

    def _start(self, n_rows: int) -> PolicyReader:
        return PolicyReader(self._on_host(), self._prices, n_rows)
