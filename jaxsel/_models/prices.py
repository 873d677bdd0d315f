"""Costs and budgets, for every method that pays for the features it reads."""

from typing import Any, Self

import numpy as np

from jaxsel._core.arrays import epsilon, is_traced, namespace, with_rank
from jaxsel._core.checks import as_array, check_costs
from jaxsel._core.pytree import Record
from jaxsel._core.types import Array, ArrayLike, DTypeLike, Held


class Prices(Record):
    """The one price list: what each of g features costs, given what is already bought.

    A feature may need some of s set-ups, such as drawing blood, and the first to need one pays for
    it. The methods take masks of shape (..., g), and stay in NumPy if all the arrays are NumPy's.

    References
    ----------
    Turney (1995), "Cost-Sensitive Classification", on the common cost of a group of tests.
    """

    costs: Array  # (g,) once the set-ups are paid
    needs: Array  # (g, s) whether a feature needs a set-up
    setup_costs: Array  # (s,)

    @property
    def has_setups(self) -> bool:
        """Whether any price depends on what is bought. It is static."""
        return self.needs.shape[-1] > 0

    def unpaid(self, bought: Array) -> Array:
        """Return the (..., s) price of each set-up that no bought feature needs, and else 0."""
        is_paid = (bought[..., None] & with_rank(self.needs, bought.ndim + 1)).any(axis=-2)
        return ~is_paid * with_rank(self.setup_costs, bought.ndim)

    def marginal(self, bought: Array) -> Array:
        """Return what each feature would add to the bill: ``c(j) + sum of its unpaid set-ups``."""
        needs = self.needs.T.astype(self.costs.dtype)
        return with_rank(self.costs, bought.ndim) + self.unpaid(bought) @ needs

    def bill(self, bought: Array) -> Array:
        """Return the cost of the bought features, with each set-up that they need counted once."""
        setups = with_rank(self.setup_costs, bought.ndim) - self.unpaid(bought)
        return (bought * with_rank(self.costs, bought.ndim)).sum(axis=-1) + setups.sum(axis=-1)

    def charges(self, order: Array) -> Array:
        """Return what each feature of an order adds to the bill; the padding -1 adds nothing."""
        xp = namespace(order, self.costs)
        charges = xp.where(order >= 0, xp.asarray(self.costs)[order], 0)
        if not self.has_setups:
            return charges
        needs = xp.asarray(self.needs)[order] & (order >= 0)[:, None]
        is_first = needs & (xp.cumsum(needs, axis=0, dtype=np.int32) == 1)
        return charges + xp.where(is_first, self.setup_costs[None], 0).sum(axis=1)

    def cumulative(self, order: Held) -> Held:
        """Return the bill for every prefix of an order, from the empty one."""
        charges = self.charges(order)
        return namespace(charges).pad(charges.cumsum(), (1, 0))

    def given(self, free: Array) -> Self:
        """Return the list once some features are in hand, which makes their set-ups free."""
        return self.replace(setup_costs=self.unpaid(free)) if self.has_setups else self

    def are_valid(self) -> Any:
        """Repeat, inside a program, the checks that tracing may have hidden."""
        valid = ((self.costs > 0) & (self.costs < np.inf)).all()
        if self.has_setups:
            valid &= ((self.setup_costs >= 0) & (self.setup_costs < np.inf)).all()
        return valid


def check_prices(
    costs: ArrayLike | None,
    setups: ArrayLike | None,
    setup_costs: ArrayLike | None,
    n_groups: int,
    dtype: DTypeLike,
) -> Prices:
    """Check a kernel's ``costs`` (g,), its boolean ``setups`` (g, s) and ``setup_costs`` (s,)."""
    if (setups is None) != (setup_costs is None):
        raise ValueError("setups and setup_costs go together; give both, or neither.")
    needs = np.zeros((n_groups, 0), bool) if setups is None else as_array(setups)
    amounts = as_array([] if setup_costs is None else setup_costs, dtype)
    if needs.dtype != bool or amounts.ndim != 1 or needs.shape != (n_groups, len(amounts)):
        raise ValueError(
            f"setups must be a boolean array with a row for each of {n_groups} groups and a column "
            f"for each entry of setup_costs, not {needs.dtype} {needs.shape} for {amounts.shape}."
        )
    if not is_traced(amounts):
        for setup in np.flatnonzero(~((amounts >= 0) & (amounts < np.inf)))[:1]:
            price = amounts[setup]
            raise ValueError(f"setup_costs[{setup}] is {price}; it must be finite and at least 0.")
    return Prices(costs=check_costs(costs, n_groups, dtype), needs=needs, setup_costs=amounts)


def check_budget(budget: ArrayLike | None, n_rows: int, dtype: DTypeLike) -> Array:
    """Return one budget, or one for each row. None is no limit."""
    checked = as_array(np.inf if budget is None else budget, dtype)
    if checked.shape not in ((), (n_rows,)):
        raise ValueError(
            f"budget has shape {checked.shape}; give one number, or {n_rows}: one a row."
        )
    if not is_traced(checked) and not np.all(checked >= 0):
        raise ValueError(f"budget must be at least 0, not {np.min(checked)}.")
    return checked


def with_slack(budget: Array) -> Array:
    """Widen a budget by the rounding of a sum of costs, so that 0.3 buys 0.1 and 0.2."""
    return budget * (1 + 4 * epsilon(budget))


def rounded_down(bills: np.ndarray, n_features: np.ndarray) -> np.ndarray:
    """Lower bills by their rounding, as a budget may be the same prices summed in another order."""
    return bills / (1 + n_features.astype(bills.dtype) * epsilon(bills))
