"""What can be read, in which order and at what price, and what each answer means."""

from typing import Any, Generic, Self, TypeVar

import numpy as np

from jaxsel._core.arrays import namespace
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import AnyArray
from jaxsel._models.etana.belief import UNKNOWN, BeliefModel, bayes_answer, bayes_risk
from jaxsel._models.loops import select_rows
from jaxsel._models.prices import Prices

Model = TypeVar("Model", bound=BeliefModel[Any])


class Plan(Record, Generic[Model]):
    """A belief model whose columns are laid out as stages, in the order of reading.

    A *feature* is a group of columns, and takes consecutive stages. Its cost is charged at the
    first of them, and reading can stop only there. The free columns of ``always`` come first.

    Attributes
    ----------
    order : Array of shape (steps,)
        Group numbers, padded with -1.
    scores : Array of shape (steps,)
        What each was ranked by, before dividing by its cost.
    columns : Array of shape (K,)
        The column of each stage, padded with -1.
    costs : Array of shape (K,)
        What each stage adds to the bill of an instance that follows the order.
    model : BeliefModel
        What each value says about the class.
    prior : Array of shape (N,)
    misclassification : Array of shape (N, N)
    cost_scale : Array of shape ()
        The factor on the costs under which the mean number of features meets its target, or 1.
    price_list : Prices or None
        By place in the order. It is kept only where instances choose their order and there are
        set-ups, so that a feature's price differs between them.
    """

    order: AnyArray
    scores: AnyArray
    columns: AnyArray
    costs: AnyArray
    model: Model
    misclassification: AnyArray
    cost_scale: AnyArray
    step: AnyArray  # (K,) the place in `order` of each stage's feature; -1 if free or padding
    opens: AnyArray  # (K,) whether a stage is the first of its feature
    first_stage: AnyArray  # (steps,) of each feature, padded with -1
    n_columns: int = static()
    price_list: Prices | None = None
    is_learnt: AnyArray | None = None  # (N,) the classes with enough rows to have more than a prior

    @property
    def prior(self) -> AnyArray:
        return self.model.prior

    @property
    def n_classes(self) -> int:
        """The number of classes."""
        return self.prior.shape[-1]

    @property
    def prices(self) -> AnyArray:
        """The costs that a stopping rule weighs. Padding is never worth its price."""
        never = 2 * self.misclassification.max()
        return namespace(self.costs).where(self.columns >= 0, self.costs * self.cost_scale, never)

    @property
    def least_price(self) -> AnyArray:
        """A belief with no more risk than this stops under any sensible rule."""
        is_paid = self.opens & (self.costs > 0)
        return namespace(is_paid).where(is_paid, self.prices, self.misclassification.max()).min()

    def charge(self, stage: AnyArray, bought_at: AnyArray) -> AnyArray:
        """Return what a stage, or a stage each, adds to rows' bills."""
        if self.price_list is None:
            return self.costs[stage]
        is_next = self.step[stage].reshape(-1, 1) == np.arange(len(self.order), dtype="int32")[None]
        return self.opens[stage] * (self.price_list.marginal(bought_at >= 0) * is_next).sum(axis=1)

    def update(self, state: Any, stage: AnyArray, values: AnyArray) -> Any:
        """Condition the model's state on (m,) values, but for those that are `UNKNOWN`."""
        updated = self.model.update(state, stage, self.model.outcome(stage, values))
        return select_rows(values != UNKNOWN, updated, state)

    def risk(self, belief: AnyArray) -> AnyArray:
        """Return the `bayes_risk` of (..., N) beliefs."""
        return bayes_risk(belief, self.misclassification)

    def answer(self, belief: AnyArray) -> AnyArray:
        """Return the `bayes_answer` of (..., N) beliefs."""
        return bayes_answer(belief, self.misclassification)

    def clipped(self, stage: AnyArray) -> AnyArray:
        """Return the last stage for one that is past the end, so that it can be looked up."""
        return namespace(stage).minimum(stage, len(self.columns) - 1)

    def continues(self, stage: AnyArray) -> AnyArray:
        """Tell whether a stage is read without a choice, being free or already paid for."""
        own = self.clipped(stage)
        return (stage == own) & (self.columns[own] >= 0) & ~self.opens[own]

    def offers(self, stage: AnyArray) -> AnyArray:
        """Tell whether a feature can be bought at a stage, which may be past the last."""
        own = self.clipped(stage)
        return (stage == own) & self.opens[own]

    def without_padding(self) -> Self:
        """Return a NumPy plan cut to its features and their stages, or to one of padding."""
        steps, stages = (slice(max(np.sum(own >= 0), 1)) for own in (self.order, self.columns))
        prices = self.price_list
        if prices is not None:
            setups = slice(max(np.flatnonzero(prices.setup_costs), default=0) + 1)
            needs, setup_costs = prices.needs[steps, setups], prices.setup_costs[setups]
            prices = Prices(costs=prices.costs[steps], needs=needs, setup_costs=setup_costs)
        return self.replace(
            **{name: getattr(self, name)[steps] for name in ("order", "scores", "first_stage")},
            **{name: getattr(self, name)[stages] for name in ("columns", "costs", "step", "opens")},
            model=self.model.at_stages(np.arange(stages.stop)),
            price_list=prices,
        )
