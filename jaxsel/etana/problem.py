"""The checked arguments of a fit."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.checks import (
    as_array,
    check_always_and_exclude,
    check_count,
    check_option,
    clip_size,
)
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.shapes import all_non_negative, require_shape
from jaxsel._core.sizes import Bounded, SizeClass, resize
from jaxsel._core.types import ArrayLike, DTypeLike
from jaxsel._models.etana.belief import normalise
from jaxsel._models.prices import Prices, check_prices
from jaxsel.etana.bins import BINNINGS
from jaxsel.linalg.groups import Groups, group_layout

ORDERS = ("auto", "greedy", "variance", "error", "adaptive")
MODELS = ("auto", "naive_bayes", "kernel")
_BINS = 8
_BINS_OF_CELLS, _MANY_ROWS = 16, 2048  # a larger table has twice the bins
_STEPS_OF_CELLS = 32  # unless `max_features` asks for more
_LONGEST_GIVEN = 64  # order for which "auto" fits cells, whose time grows with its square

_FEWEST_CANDIDATES = 32  # that the smallest size class has room for
# Past so many rows x columns x classes, and so many rows, a fixed sample of the rows is used to
# order the features of naive Bayes, and to try a rule on.
_SAMPLE_ELEMENTS, _FEWEST_SAMPLED = 2**23, 4096


class Limits(Record):
    """The lengths and the sample sizes of a fit. Those of a padded problem are the real one's."""

    n_candidates: Bounded
    n_steps: Bounded  # the length of the order
    max_features: Bounded  # that an instance may read
    # How many rows are sampled to rank the candidates, and to try a rule on; None for all of them.
    ordering_rows: int | None = static(default=None)
    trial_rows: int | None = static(default=None)


class Problem(Record):
    """The options that decide the model and the order: all but the data and the stopping rule."""

    groups: Groups
    prices: Prices
    misclassification: jax.Array
    prior: jax.Array | None  # None for that of the data
    always: jax.Array
    exclude: jax.Array
    levels: jax.Array | None
    given_order: jax.Array | None
    model: str = static()
    order: str = static()
    bins: int = static()
    binning: str = static()
    width: int = static()  # bins, or the most levels of a categorical column
    n_free: int = static()  # a bound on the columns in `always`
    limits: Limits

    @property
    def costs(self) -> jax.Array:
        """What each group costs once its set-ups are paid."""
        return jnp.asarray(self.prices.costs)

    @property
    def price_list(self) -> Prices:
        """The prices, with the set-ups of the free columns paid."""
        if not self.prices.has_setups:
            return self.prices
        return self.prices.given(self.groups.max(self.always))

    def prices_of(self, order: jax.Array) -> Prices:
        """Return the `price_list` of an order's features, by place. Padding needs no set-up."""
        prices = self.price_list
        return prices.replace(
            costs=take_padded(jnp.asarray(prices.costs), order, fill=1),
            needs=take_padded(jnp.asarray(prices.needs), order, fill=False),
        )

    @property
    def n_classes(self) -> int:
        """The number of classes."""
        return len(self.misclassification)

    def most_stages(self, n_steps: int) -> int:
        """Return a bound on the columns of a plan with this many features."""
        return min(self.n_free + self.groups.most_columns(n_steps), len(self.always))

    @property
    def n_stages(self) -> int:
        """The number of stages, K."""
        return self.most_stages(self.limits.n_steps.bound)

    @property
    def dtype(self) -> np.dtype:
        return self.prices.costs.dtype

    def padded_arguments(
        self, sizes: SizeClass | None, n_groups: int, fewest_steps: int
    ) -> dict[str, Any]:
        """Return a kernel's arguments for this problem in a size class, but for prices and groups.

        Whatever the real sizes decide has been settled, and is passed as data under bounds that
        others share. So padding changes no answer.
        """

        def loosened(limit: Bounded, fewest: int) -> Bounded:
            length = limit.bound if sizes is None else sizes.length(limit.bound, fewest)
            return limit.replace(bound=min(length, n_groups))

        n_candidates = loosened(self.limits.n_candidates, _FEWEST_CANDIDATES)
        limits = self.limits.replace(
            n_candidates=n_candidates,
            n_steps=loosened(self.limits.n_steps, fewest_steps),
            max_features=self.limits.max_features.replace(bound=n_groups),
        )
        arguments: dict[str, Any] = {
            "n_classes": self.n_classes,
            "misclassification": self.misclassification,
            "prior": "empirical" if self.prior is None else self.prior,
            "bins": self.bins if self.model == "naive_bayes" else None,
            "binning": self.binning,
            "order": self.order,
            "max_features": limits,
        }
        if self.given_order is not None:
            order = resize(self.given_order, n_candidates.bound, fill=-1)
            arguments["order"] = n_candidates.replace(value=order)
        if self.levels is not None:
            levels = self.levels if sizes is None else resize(self.levels, sizes.columns)
            width = self.width if sizes is None else sizes.length(self.width, small=16)
            arguments["levels"] = Bounded(value=levels, bound=width)
        return arguments

    def class_prior(self, class_totals: jax.Array) -> jax.Array:
        """Return the prior that was given, or else the shares of the classes."""
        return normalise(class_totals if self.prior is None else self.prior)

    def is_valid(self) -> jax.Array:
        """Repeat, inside the program, the checks that tracing may have hidden."""
        valid = all_non_negative(self.misclassification, self.prior)
        valid &= self.prices.are_valid() & ~jnp.any(self.always & self.exclude)
        valid &= self.misclassification.max() > 0
        if self.prior is not None:
            valid &= self.prior.sum() > 0
        if self.given_order is not None:
            listed = (self.given_order >= 0).astype(jnp.int32)
            uses = jnp.bincount(self.given_order, listed, length=self.groups.count)
            valid &= jnp.sum(uses == 1) == self.limits.n_candidates.value
        return valid


def check_problem(
    shape: tuple[int, int],
    dtype: DTypeLike,
    *,
    n_classes: int,
    costs: ArrayLike,
    misclassification: ArrayLike | None,
    bins: int | None,
    binning: str,
    groups: ArrayLike | Groups | None,
    order: str | ArrayLike | Bounded,
    prior: str | ArrayLike,
    max_features: int | Limits | None,
    n_candidates: int,
    always: ArrayLike | Bounded | None,
    exclude: ArrayLike | None,
    levels: ArrayLike | Bounded | None,
    setups: ArrayLike | None = None,
    setup_costs: ArrayLike | None = None,
    model: str = "naive_bayes",
) -> Problem:
    """Check the options that ETANA and F-ETANA share.

    An estimator that pads its table passes what would be static as records, which it has checked.
    """
    (n_rows, n_columns), n_classes = shape, check_count("n_classes", n_classes, 2)
    bins = _BINS if bins is None else check_count("bins", bins, 2)
    check_option("binning", binning, BINNINGS)
    if model != "naive_bayes":
        bins, binning = _BINS_OF_CELLS * (1 + (n_rows > _MANY_ROWS)), "auto"
    layout = group_layout(groups, n_columns)
    always, exclude, n_free = check_always_and_exclude(always, exclude, n_columns)
    levels = _check_levels(levels, n_columns)
    width = bins if levels is None else max(bins, levels.bound)
    require_memory(
        (2.0 * n_classes + 1) * n_columns * (width + 1),
        dtype,
        f"Counting {n_classes} classes in {width} bins of {n_columns} columns",
        "use fewer bins or columns",
    )

    given_order = None
    if isinstance(order, str):
        check_option("order", order, ORDERS)
    else:
        order, given_order = "given", _check_order(order, layout.count)
    limits = max_features
    if not isinstance(limits, Limits):
        n_ranked = layout.count if given_order is None else len(given_order)
        limits = _check_limits(model, order, limits, n_candidates, layout.count, n_ranked)

        def sample_size(n_steps: Bounded) -> int | None:
            n_stages = min(n_free + layout.most_columns(n_steps.bound), n_columns)
            size = max(_SAMPLE_ELEMENTS // (n_stages * n_classes), _FEWEST_SAMPLED)
            return size if size < n_rows else None

        limits = limits.replace(
            ordering_rows=sample_size(limits.n_candidates), trial_rows=sample_size(limits.n_steps)
        )

    return Problem(
        model=model,
        groups=layout,
        prices=check_prices(costs, setups, setup_costs, layout.count, dtype),
        misclassification=check_misclassification(misclassification, n_classes, dtype),
        prior=_check_prior(prior, n_classes, dtype),
        always=always,
        exclude=exclude,
        levels=None if levels is None else levels.value,
        given_order=given_order,
        order=order if order != "auto" else "greedy" if model == "naive_bayes" else "adaptive",
        bins=bins,
        binning=binning,
        width=width,
        n_free=n_free,
        limits=limits,
    )


def _check_limits(
    model: str,
    order: str,
    max_features: int | None,
    n_candidates: int,
    n_groups: int,
    n_ranked: int,
) -> Limits:
    """Settle how many features are considered and ordered, of ``n_ranked`` that could be."""
    asked = 0
    if max_features is not None:
        asked = check_count("max_features", max_features, 1)
        asked = clip_size("max_features", asked, n_groups, "features")
    n_candidates, cap = check_count("n_candidates", n_candidates, 1), asked or n_groups
    if order in ("auto", "greedy", "adaptive"):
        n_ranked = min(max(n_candidates, asked), n_groups)
    n_steps = n_ranked if order == "adaptive" else min(cap, n_ranked)
    if model != "naive_bayes" and order != "given":
        n_steps = min(n_steps, max(_STEPS_OF_CELLS, asked))
    return Limits(
        n_candidates=Bounded.exactly(n_ranked),
        n_steps=Bounded.exactly(n_steps),
        max_features=Bounded.exactly(cap),
    )


def check_model(
    model: str,
    *,
    order: object,
    bins: int | None,
    binning: str,
    solver: object,
    resolution: int | None,
    n_beliefs: int | None,
) -> str:
    """Return the model to fit. An option that only the paper's has makes "auto" naive Bayes."""
    check_option("model", model, MODELS)
    is_named = isinstance(order, str)
    is_set = {  # "kernel" takes the values that are, or were, naive Bayes's defaults
        "bins": bins is not None and (model, bins) != ("kernel", _BINS),
        "binning": binning != "auto" and (model, binning) != ("kernel", "quantile"),
        f"order={order!r}" if is_named else "order": is_named and order in ("variance", "error"),
        "solver": isinstance(solver, str) and solver != "auto",
        "resolution": resolution is not None,
        "n_beliefs": n_beliefs is not None,
    }
    if model == "kernel":
        for name in filter(is_set.get, is_set):
            raise ValueError(
                f"{name} applies only to model='naive_bayes'; leave it at its default."
            )
    is_long = not isinstance(order, str | Bounded) and np.size(order) > _LONGEST_GIVEN  # type: ignore[arg-type]
    return "naive_bayes" if model == "auto" and (any(is_set.values()) or is_long) else model


def check_misclassification(given: ArrayLike | None, n_classes: int, dtype: DTypeLike) -> jax.Array:
    """Return the cost of each answer (column) for each true class (row)."""
    matrix = as_array(1 - np.eye(n_classes) if given is None else given, dtype)
    meaning = f"a row for each of the {n_classes} true classes, and a column for each answer"
    require_shape("misclassification", matrix, (n_classes, n_classes), meaning)
    if not is_traced(matrix):
        for i, j in np.argwhere(~((matrix >= 0) & (matrix < np.inf)))[:1]:
            raise ValueError(
                f"misclassification[{i}, {j}] is {matrix[i, j]}; it must be finite and at least 0."
            )
        if not matrix.any():
            raise ValueError("misclassification is all zeros; some error must have a cost.")
    return matrix


def _check_prior(prior: str | ArrayLike, n_classes: int, dtype: DTypeLike) -> jax.Array | None:
    if isinstance(prior, str):
        check_option("prior", prior, ("empirical", "uniform"))
        return None if prior == "empirical" else as_array(np.ones(n_classes), dtype)
    shares = as_array(prior, dtype)
    require_shape("prior", shares, (n_classes,), f"a share for each of the {n_classes} classes")
    if not is_traced(shares) and not (np.all(shares >= 0) and 0 < shares.sum() < np.inf):
        raise ValueError(f"prior is {shares}; it must be finite, at least 0 and not all 0.")
    return shares


def _check_order(given: ArrayLike | Bounded, n_groups: int) -> Any:
    if isinstance(given, Bounded):
        return given.value
    order = as_array(given)
    if order.ndim != 1 or order.dtype.kind not in "iu" or not 0 < len(order) <= n_groups:
        raise ValueError(
            f"order must be one of {list(ORDERS)}, or from 1 to {n_groups} feature numbers."
        )
    if not is_traced(order):
        for group in order[(order < 0) | (order >= n_groups)][:1]:
            raise ValueError(f"order holds {group}, but features run from 0 to {n_groups - 1}.")
        for group in np.flatnonzero(np.bincount(order) > 1)[:1]:
            raise ValueError(f"order holds {group} more than once.")
    return order.astype(np.int32)


def _check_levels(levels: ArrayLike | Bounded | None, n_columns: int) -> Any:
    if levels is None or isinstance(levels, Bounded):
        return levels
    if is_traced(levels):
        raise TypeError("levels is static: pass a NumPy array, or a tuple as a static argument.")
    levels = np.asarray(levels)
    if levels.shape != (n_columns,) or levels.dtype.kind not in "iu" or levels.min() < 0:
        raise ValueError(f"levels must hold {n_columns} counts: one a column, 0 if it is numeric.")
    return Bounded(value=levels.astype(np.int32), bound=int(levels.max())) if levels.any() else None
