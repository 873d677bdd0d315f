"""What a greedy search asks of a model: a refit, and the scores of the moves that could follow.

A fitter's ``rule`` says how it scores a group g. Here r is the gradient in the group's standardised
columns, G their Gram matrix, and Q the objective.

===========  ================================================================================
"fr"         the gain after a refit (Hu et al., 2016: forward regression)
"omp"        ``r' pinv(G) r``, the squared projection of the residual (Hu et al.)
"no_whiten"  ``sum(r^2)`` (a baseline of Hu et al.)
"single"     ``max(r^2)`` (likewise)
"shortlist"  an estimate of "fr" for a smooth loss, which a few refits then check
"gradient"   ``|r|``; a removal is judged with no refit (Liu et al., 2014: FoBa-gdt)
"objective"  ``Q(beta) - min_a Q(beta + a e_g)``; removals likewise (Liu et al.: FoBa-obj)
"stepwise"   adds and removals after a refit: exactly for least squares, and else by estimates
===========  ================================================================================
"""

from abc import abstractmethod
from typing import Any, Generic, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxsel._core.pytree import Record, static
from jaxsel._core.types import State
from jaxsel._models.linear import Model
from jaxsel._models.paths import Factor, Subsets
from jaxsel.selection.bundles import Overlaps
from jaxsel.selection.candidates import Candidates
from jaxsel.selection.evidence import Evidence
from jaxsel.selection.scores import Scores

# The rules of searches that only append groups, and take back the latest. Their models are nested.
_ORDERING_RULES = ("fr", "omp", "no_whiten", "single", "shortlist")


class Refit(NamedTuple):
    """What came of `Fitter.refit`. Values are in the fitter's own `Fitter.unit`."""

    value: jax.Array
    rank: jax.Array
    status: jax.Array
    rounding: jax.Array  # a difference between any two values that means nothing
    least_gain: jax.Array  # the same between a fit and the one that an add made it from
    scores: Scores  # of the groups that could be added next


class Advance(NamedTuple):
    """What came of `Fitter.advance`."""

    is_fitted: jax.Array  # whether the model has just caught up with the order
    is_futile: jax.Array | None  # whether its last group gained nothing, and was left out again
    trial_gain: jax.Array | None  # what the group on trial would gain
    status: jax.Array | int


class Outlook(NamedTuple):
    """What a search is about to do, from which a fitter may guess the adds after that."""

    chosen: jax.Array
    group: jax.Array  # to be added to those; or -1
    scores: Scores  # at the present model
    worth: jax.Array  # turns a gain into a merit; 0 for a group that cannot be chosen


class NestedModels(Record):
    """The model of every prefix of an order, as `jaxsel.anytime.Path` documents it."""

    columns: jax.Array
    n_columns: jax.Array
    prefixes: jax.Array | Factor
    centre: jax.Array
    centred_intercept: jax.Array
    loss: jax.Array


class SizedModels(NamedTuple):
    """The best model of every size, with the chosen one."""

    models: Model | Subsets
    values: jax.Array
    model: Model
    value: jax.Array

    @classmethod
    def stacked(cls, models: Model, values: jax.Array, chosen: jax.Array) -> Self:
        """Pick the chosen one from models that are all at hand."""
        return cls(models, values, jax.tree.map(lambda leaf: leaf[chosen], models), values[chosen])


class Fitter(Record, Generic[State]):
    """The best model on a changing set of groups. It holds the data, and a search holds its state.

    A search over any subsets calls `refit`. One that builds an order calls `extend` and `advance`,
    which do the same in pieces of bounded size, and keep the model of every prefix. A fitter that
    serves no order may leave out what only an order needs.
    """

    candidates: Candidates
    rule: str = static()

    @property
    def is_nested(self) -> bool:
        """Whether the rule is that of a search that builds an order."""
        return self.rule in _ORDERING_RULES

    @property
    @abstractmethod
    def dtype(self) -> jnp.dtype:
        """The dtype of the arithmetic."""

    @property
    @abstractmethod
    def n_rows(self) -> int:
        """A bound on the rank of a linear model."""

    @property
    def refitted_predictors(self) -> int:
        """How many parameters a column adds to a refit. Targets that share a factor count once."""
        return 1

    @property
    def unit(self) -> jax.Array | float:
        """The factor that takes scores, and the roots of values, to the user's units."""
        return 1.0

    @abstractmethod
    def scratch_size(self, n_slots: int) -> int:
        """Return how many numbers the temporaries of a step hold."""

    @abstractmethod
    def prepared(self, n_slots: int, route: str, remedy: str) -> Self:
        """Return a fitter for up to that many groups, or refuse those that memory cannot hold."""

    @abstractmethod
    def start(self, n_slots: int) -> tuple[State, jax.Array]:
        """Return the state before any fit, and the status of the data."""

    def forward_scores(self, state: State, outside: jax.Array) -> Scores:
        """Score the groups of a mask by the rule. The scores of all others mean nothing."""
        raise NotImplementedError

    @abstractmethod
    def evidence(self, state: State) -> Evidence:
        """Return what the gains from the present model are weighed against."""

    def foresee(self, state: State, outlook: Outlook) -> State:
        """Prepare for the next few adds together, if that is quicker. No answer depends on it."""
        return state

    # Any subsets.

    @abstractmethod
    def refit(self, state: State, chosen: jax.Array, may_add: jax.Array) -> tuple[State, Refit]:
        """Fit the chosen groups. Unless the search ``may_add`` another, rough scores will do."""

    @abstractmethod
    def backward_scores(self, state: State, chosen: jax.Array, ceiling: jax.Array) -> jax.Array:
        """Return the rule's rise of the value without each chosen group.

        One that is above the ceiling, or that is not the least, may be given as infinity.
        """

    @abstractmethod
    def removal_costs(self, state: State, chosen: jax.Array) -> jax.Array:
        """Return that rise for every chosen group, after a refit wherever that is cheap."""

    @abstractmethod
    def snapshot(self, state: State) -> Any:
        """Return the part of a state from which its model can be rebuilt."""

    @abstractmethod
    def models(self, snapshots: Any, chosen: jax.Array) -> SizedModels:
        """Turn stacked snapshots into differentiable models and their values."""

    # An order.

    def extend(self, state: State, n_kept: jax.Array | None, group: jax.Array) -> State:
        """Learn that the order is cut to ``n_kept`` groups, if given, and gains a group or -1."""
        return state

    def advance(
        self, state: State, order: jax.Array, is_behind: jax.Array, on_trial: jax.Array | None
    ) -> tuple[State, Advance]:
        """Bring a model that ``is_behind`` nearer the order; or try one more group on top of it."""
        raise NotImplementedError

    def most_advances(self, n_slots: int) -> int | None:
        """Return how many advances an order that is never cut can take, if that is known."""
        return None

    @property
    def may_stall(self) -> bool:
        """Whether an advance can lack some data, which `refill` must then fetch."""
        return False

    def can_advance(self, state: State) -> jax.Array | bool:
        """Tell whether the next advance has its data."""
        return True

    def refill(self, state: State, worth: jax.Array) -> State:
        """Fetch those data, and more for the groups whose gains are ``worth`` the most."""
        return state

    def overlaps(self, state: State, members: jax.Array) -> Overlaps:
        """Return how far the (b, m) members of some bundles explain the same thing."""
        raise NotImplementedError

    def prefixes(self, state: State, n_steps: jax.Array) -> Any:
        """Return the part of a state from which the models up to that prefix can be rebuilt."""
        raise NotImplementedError

    def prefix_models(self, prefixes: Any) -> NestedModels:
        """Turn those into differentiable models."""
        raise NotImplementedError

    # Whether rounding, and not the data, ended a search: see `jaxsel.fitters.rounding`.

    def is_lost_in_rounding(self, state: State) -> jax.Array | bool:
        """Tell whether the present value has too few digits to show a gain that matters."""
        return False

    def may_hide_a_column(self, value: jax.Array) -> bool:
        """Tell, on the host if possible, whether a search that ended there needs the next test."""
        return False

    def hides_a_column(self, snapshot: Any, wanted: jax.Array) -> jax.Array:
        """Tell from the rows, if wanted, whether a model lacks a column that rounding hid."""
        raise NotImplementedError
