"""All that model selection and the plots ask of an estimator.

``PathCV`` and ``StabilitySelection`` both need a `PathEstimator`. Of its kernel's `Path`, the first
uses ``step_at`` and ``mean_losses``, and the second ``first_selected``. ``PathCV(scoring=)`` also
needs a `CostedPredictor`. So does ``plot.score_against_cost``, to draw more than one point.
"""

from collections.abc import Iterable
from typing import Any, Protocol, Self, runtime_checkable

import jax

from jaxsel._core.types import Array, ArrayLike
from jaxsel._data.matrix import MatrixLike
from jaxsel.estimators.plan import FitPlan
from jaxsel.tables.training import Data
from jaxsel.tables.types import TableLike


class Path(Protocol):
    """A kernel's result: a pytree of models, from the smallest up."""

    @property
    def status(self) -> jax.Array: ...

    def step_at(self, point: ArrayLike, /) -> jax.Array:
        """Return the model that stands for each value of the plan's ``parameter``."""

    def mean_losses(self, X: MatrixLike, y: Array, weights: jax.Array) -> jax.Array:
        """Return the weighted mean loss of every model on other rows."""

    def first_selected(self, count: int) -> jax.Array:
        """Return the mask of the columns in the first few features."""


@runtime_checkable
class PathEstimator(Protocol):
    """A scikit-learn estimator whose fit comes apart: read, plan, run a kernel, take its result.

    Model selection reads the table once, and runs the kernel itself under many row weights.
    """

    def read_training(
        self, X: TableLike, y: ArrayLike | None, sample_weight: ArrayLike | None
    ) -> Data:
        """Return training data as numbers, with the description of its table."""

    def plan_fit(self, data: Data) -> FitPlan[Any]:
        """Return the kernel, whose result is a `Path`, and the parameter that walks along it."""

    def fit_read(self, data: Data, result: Any = None) -> Self:
        """Fit to that data, or take over a result of the planned kernel on it."""

    def set_params(self, **params: object) -> Self:
        """Change parameters, as in scikit-learn."""


@runtime_checkable
class SkipsPoints(Protocol):
    """An estimator whose default search passes over some points of its path."""

    def with_every_point(self) -> Self:
        """Change the parameters, so that a fit has a model of its own at each."""


@runtime_checkable
class CostedPredictor(Protocol):
    """A fitted estimator that knows what its predictions cost."""

    def at_point(self, point: float) -> Self:
        """Return a copy that predicts as it would at another value of its plan's ``parameter``."""

    def mean_cost(self, X: TableLike) -> float:
        """Return what predicting a row of X costs, on average."""

    def frontier(self) -> Iterable[Self]:
        """Give its models, from the cheapest up."""
