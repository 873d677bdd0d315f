"""How a stopping rule is made."""

from typing import Any, ClassVar

from jaxsel._core.pytree import Record, static
from jaxsel._core.types import Array
from jaxsel._models.etana.adaptive import AdaptiveRule
from jaxsel._models.etana.belief import entropy_terms
from jaxsel._models.etana.naive_bayes import NaiveBayes
from jaxsel._models.etana.plan import Plan
from jaxsel._models.etana.rules import StoppingRule


class Solver(Record):
    """The settings from which a rule is made."""

    needs_rows: ClassVar[bool] = False  # whether `solve` must be given some

    def solve(self, plan: Plan, rows: Any = None) -> StoppingRule:
        """Return the rule for a plan, at its prices, given rows on which it can be tried."""
        raise NotImplementedError

    def operations(self, plan: Plan) -> int:
        """Return roughly how much arithmetic that takes, which sets the effort of compiling."""
        return 0


class AdaptiveSolver(Solver):
    """Makes naive Bayes's adaptive rule, which needs no recursion."""

    max_features: Array | int
    may_have_groups: bool = static(default=True)

    def solve(self, plan: Plan[NaiveBayes], rows: Any = None) -> AdaptiveRule:
        return AdaptiveRule(
            conditional_entropy=entropy_terms(plan.model.likelihood).sum(axis=1),
            max_features=self.max_features,
            may_have_groups=self.may_have_groups,
        )
