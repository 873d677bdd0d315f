"""Selecting the columns that a budget pays for."""

from typing import Self, cast

from jaxsel.estimators.base import Selector
from jaxsel.tables.types import TableLike


class AtBudget:
    """A ``transform`` that scikit-learn does not wrap, so its column names follow the budget."""

    def at_point(self, point: float) -> Self:
        raise NotImplementedError

    def _at_budget(self, budget: float) -> Self:
        """Return a copy that selects what a budget pays for; by default budgets are the points."""
        return self.at_point(budget)

    def transform(self, X: TableLike, *, budget: float | None = None) -> TableLike:
        """Keep the columns that a budget pays for, as they are.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)
            Under a budget, a frame need hold only those columns.
        budget : float, optional
            By default the one that the model was fitted with, if any.

        Returns
        -------
        array, sparse matrix or frame of shape (m, selected)
        """
        model = self if budget is None else self._at_budget(budget)
        return Selector.transform(cast(Selector, model), X)
