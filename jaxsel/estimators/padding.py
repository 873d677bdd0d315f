"""A kernel's arguments for a size class, so that problems of like size share their programs.

Added rows have no weight, added columns are zero and excluded, and added groups are empty, so
padding changes no answer. What would be static, such as a limit or the groups, becomes data.
"""

import dataclasses
import functools
from typing import Any

import numpy as np

from jaxsel._core.checks import clip_size
from jaxsel._core.sizes import Bounded, SizeClass, power_of_two, resize
from jaxsel._models.prices import Prices
from jaxsel.linalg.groups import Groups, lay_out
from jaxsel.selection.categories import Categories, check_categories
from jaxsel.tables.table import Table


@dataclasses.dataclass(frozen=True)
class Padding:
    """A table in a size class. Without one, every size stays as it is."""

    table: Table
    sizes: SizeClass | None

    @property
    def n_columns(self) -> int:
        """The number of the kernel's columns."""
        return len(self.table.source) if self.sizes is None else self.sizes.columns

    @functools.cached_property
    def groups(self) -> Groups | None:
        """The kernel's ``groups``; None if each column is one."""
        features, source = self.table.features, self.table.source
        are_lone = not features.grouped and len(source) == len(features.of_column)
        return None if are_lone else lay_out(features.of_column[source], self.sizes)

    @property
    def n_groups(self) -> int:
        """The number of the kernel's groups, the empty ones included."""
        return self.n_columns if self.groups is None else self.groups.count

    def fixed(self) -> dict[str, Any]:
        """Return the kernel's ``always`` and ``exclude``."""
        features, source = self.table.features, self.table.source
        count = int(features.always[source].sum())
        if count and self.sizes is not None:
            count = min(self.sizes.length(count, small=8), self.n_columns)
        return {
            "always": Bounded(value=resize(features.always[source], self.n_columns), bound=count),
            "exclude": resize(features.exclude[source], self.n_columns, fill=True),
        }

    def signs(self) -> np.ndarray | None:
        """Return the kernel's ``signs``."""
        return None if (own := self.table.kernel_signs()) is None else resize(own, self.n_columns)

    def prices(self, prices: Prices) -> dict[str, Any]:
        """Return the kernel's price list. Added groups cost the most, and added set-ups nothing."""
        costs = resize(prices.costs, self.n_groups, fill=float(prices.costs.max()))
        if not prices.has_setups:
            return {"costs": costs}
        n_setups = power_of_two(len(prices.setup_costs), least=4)
        return {
            "costs": costs,
            "setups": resize(resize(prices.needs, self.n_groups), n_setups, axis=1),
            "setup_costs": resize(prices.setup_costs, n_setups),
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
        found = check_categories(resize(labels, self.n_columns, fill=-1), self.n_columns)
        assert found is not None
        first = np.asarray(found.first_column)
        spare = power_of_two(len(first), least=16) - len(first)
        first = np.pad(first, (0, spare), mode="edge")
        is_curve = None if (own := self.table.lacks_constant) is None else own[first]
        return found.replace(first_column=first, is_curve=is_curve)
