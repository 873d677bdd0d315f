"""A kernel's arguments for a size class, so that problems of like size share their programs.

Added rows have no weight, added columns are zero and excluded, and added groups are empty, so
padding changes no answer. What would be static, such as a limit or the groups, becomes data.
"""

import dataclasses
from typing import TypedDict

import numpy as np

from jaxsel._core.checks import clip_size
from jaxsel._core.sizes import Bounded, SizeClass, power_of_two
from jaxsel._models.prices import Prices
from jaxsel.linalg.groups import Groups, lay_out
from jaxsel.selection.categories import Categories, check_categories
from jaxsel.tables.table import Table


class PaddedOptions(TypedDict):
    """The arguments by which every kernel learns how its columns make features."""

    groups: Groups | None
    always: Bounded
    exclude: np.ndarray


class PaddedPrices(TypedDict):
    """The arguments by which every kernel learns its prices."""

    costs: np.ndarray
    setups: np.ndarray | None
    setup_costs: np.ndarray | None


@dataclasses.dataclass(frozen=True)
class Padding:
    """A table in a size class. Without one, every size stays as it is."""

    table: Table
    sizes: SizeClass | None

    @property
    def n_columns(self) -> int:
        """The number of the kernel's columns."""
        return len(self.table.source) if self.sizes is None else self.sizes.columns

    def per_column(self, values: np.ndarray, fill: int = 0) -> np.ndarray:
        """Continue values, one for each real column of the kernel's, over the added ones."""
        return np.pad(values, (0, self.n_columns - len(values)), constant_values=fill)

    def options(self) -> PaddedOptions:
        """Return the kernel's ``groups``, ``always`` and ``exclude``."""
        features, source = self.table.features, self.table.source
        always, are_lone = features.always[source], len(source) == len(features.of_column)
        count = int(always.sum())
        if count and self.sizes is not None:
            count = min(self.sizes.length(count, small=8), self.n_columns)
        grouped = features.grouped or not are_lone
        return {
            "groups": lay_out(features.of_column[source], self.sizes) if grouped else None,
            "always": Bounded(value=self.per_column(always), bound=count),
            "exclude": self.per_column(features.exclude[source], fill=True),
        }

    def n_groups(self, options: PaddedOptions) -> int:
        """Return the number of the kernel's groups, the empty ones included."""
        return self.n_columns if options["groups"] is None else options["groups"].count

    def costs(self, costs: np.ndarray, options: PaddedOptions) -> np.ndarray:
        """Give the added groups the highest of the costs."""
        return np.pad(costs, (0, self.n_groups(options) - len(costs)), mode="maximum")

    def prices(self, prices: Prices, options: PaddedOptions) -> PaddedPrices:
        """Return the kernel's price list. Added set-ups are free, and no group needs them."""
        costs = self.costs(np.asarray(prices.costs), options)
        if not prices.has_setups:
            return {"costs": costs, "setups": None, "setup_costs": None}
        n_groups, n_setups = prices.needs.shape
        spare = power_of_two(n_setups, least=4) - n_setups
        return {
            "costs": costs,
            "setups": np.pad(prices.needs, ((0, len(costs) - n_groups), (0, spare))),
            "setup_costs": np.pad(prices.setup_costs, (0, spare)),
        }

    def limit(self, name: str, value: object, noun: str, *, small: int = 32) -> Bounded:
        """Check a number of features, and return it as data under a bound that others share."""
        count = clip_size(name, value, len(self.table.features.labels), noun)
        bound = count if self.sizes is None else self.sizes.length(count, small)
        return Bounded(value=np.array(count, np.int32), bound=bound)

    def categories(self) -> Categories | None:
        """Return the kernel's ``categories``. Added ones have no level."""
        if (labels := self.table.categories) is None:
            return None
        found = check_categories(self.per_column(labels, fill=-1), self.n_columns)
        assert found is not None
        first = np.asarray(found.first_column)
        spare = power_of_two(len(first), least=16) - len(first)
        first = np.pad(first, (0, spare), mode="edge")
        is_curve = None if self.table.curves is None else self.table.in_curve[first]
        return found.replace(first_column=first, is_curve=is_curve)
