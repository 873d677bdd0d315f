"""The result of an anytime fit, and prediction from it."""

from __future__ import annotations

import functools
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.batching import map_in_batches, over_batch
from jaxsel._core.compiling import compiled, full_precision
from jaxsel._core.memory import has_memory
from jaxsel._core.meshes import kernel
from jaxsel._core.numerics import set_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import Array, ArrayLike
from jaxsel._data.matrix import Matrix, MatrixLike, as_matrix, check_width, map_rows
from jaxsel._models.linear import (
    Model,
    linear_predictor,
    require_same_offset,
    with_offset,
)
from jaxsel._models.paths import Factor, prefix_coef
from jaxsel._models.prices import check_budget, with_slack
from jaxsel.losses.family import Family


class Path(Record):
    """An order of groups, and the model of every prefix.

    Arrays of length ``steps + 1`` start with the model that has no group, and repeat the
    last model past ``n_steps``. Axes marked t are absent when y was a vector.

    Attributes
    ----------
    order : Array of shape (steps,)
        Group numbers (the ranks of their labels), padded with -1.
    n_steps : Array of shape ()
    status : Array of shape ()
        A `jaxsel.Status` code.
    cumulative_cost : Array of shape (steps + 1,)
        The bill for each prefix, with each set-up counted once.
    loss : Array of shape (steps + 1,)
        The training loss with its penalty; for least squares, half the mean squared error.
    criterion : Array of shape (steps + 1,), or None
        Under a criterion, its value for each prefix less that for the first; the order ends where
        it is least. No derivative.
    forced : boolean Array of shape (steps,)
        Where the rule "doubling" could afford nothing and took the cheapest group.
    columns : Array of shape (k,)
        The columns that carry weight, in order of arrival, padded with -1.
    n_columns : Array of shape (steps + 1,)
        How many of them each prefix uses.
    coef : Array of shape (steps + 1, k, t)
        The coefficients of those columns in every prefix, on the scale of X.
    """

    order: jax.Array
    n_steps: jax.Array
    status: jax.Array
    cumulative_cost: jax.Array
    loss: jax.Array
    forced: jax.Array
    columns: jax.Array
    n_columns: jax.Array
    prefixes: jax.Array | Factor  # `coef`, or what gives it, whichever is smaller
    # A prediction is centred_intercept + (x - centre) coef: a large intercept would lose digits.
    centre: jax.Array
    centred_intercept: jax.Array
    n_features: int = static()
    family: Family
    criterion: jax.Array | None = None
    has_offset: bool = static(default=False)

    @property
    @full_precision
    def coef(self) -> jax.Array | _ByPrefix:
        """The coefficients of ``columns`` in every prefix, on the scale of X.

        Their shape is (steps + 1, k, t). For several targets of least squares the path may hold one
        factor instead, and then works them out each time that they are read. So prefer `model` or
        `coefficients`, which do that for a single prefix. If memory cannot hold them all, the
        result has only a shape, and takes ``coef[step]``.
        """
        if not isinstance(self.prefixes, Factor):
            return self.prefixes
        lazy = _ByPrefix(self)
        return _table(self) if has_memory(3.0 * math.prod(lazy.shape), lazy.dtype) else lazy

    def replace(self, **changes: object) -> Self:
        """Return a copy with some fields changed, of which ``coef`` may be one."""
        return super().replace(**{"prefixes" if k == "coef" else k: v for k, v in changes.items()})

    @property
    @over_batch
    @full_precision
    def intercept(self) -> jax.Array:
        """The intercepts, of shape (steps + 1, t)."""
        if not isinstance(held := self.prefixes, Factor):
            return self.centred_intercept - jnp.einsum("k,sk...->s...", self.centre, held)
        terms = jnp.matmul(self.centre, held.inverse)[:, None] * held.solved
        sums = jnp.pad(jnp.cumsum(terms, axis=0), ((1, 0), (0, 0)))
        return self.centred_intercept - sums[self.n_columns]

    @over_batch
    def coefficients(self, step: int | Array = -1) -> jax.Array:
        """Return the (p, t) coefficients of one prefix, by default the last, over all columns."""
        return self.model(step).dense(self.n_features)

    @over_batch
    @full_precision
    def model(self, step: int | Array) -> Model:
        """Return the model of one prefix.

        It has the ``columns`` in use, padded with -1, their ``coef`` and their ``centre``. Its
        ``free`` is the linear predictor at that centre. Outside ``jit``, its ``compact()`` drops
        the padding.
        """
        paid = jnp.arange(len(self.columns), dtype=jnp.int32) < jnp.asarray(self.n_columns)[step]
        coef, intercept = (
            jnp.asarray(prefix_coef(self, step)),
            jnp.asarray(self.centred_intercept)[step],
        )
        columns = jnp.where(paid, self.columns, -1)
        return Model(columns=columns, coef=coef, centre=self.centre, free=intercept)

    @over_batch
    def model_at(self, budget: ArrayLike) -> Model:
        """Return the model that a budget affords."""
        return self.model(self.step_at(budget))

    @over_batch
    @full_precision
    def mean_losses(
        self, X: MatrixLike, y: jax.Array, weights: jax.Array, offset: ArrayLike | None = None
    ) -> jax.Array:
        """Return the weighted mean loss of every prefix on other rows."""
        require_same_offset(self.has_offset, offset)
        y = jnp.asarray(self.family.read(y))
        loss_of = functools.partial(self.family.mean_loss_of, y=y, weights=weights, offset=offset)
        centred = as_matrix(X).take(self.columns) - self.centre[None]

        if isinstance(held := self.prefixes, Factor):

            def add(z: jax.Array, own: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
                z += jnp.outer(*own)
                return z, loss_of(z)

            # Each column adds one orthogonal direction to the fit of those before it.
            start = jnp.tile(jnp.asarray(self.centred_intercept)[:1], (len(centred), 1))
            later = jax.lax.scan(add, start, ((centred @ held.inverse).T, held.solved))[1]
            return jnp.append(loss_of(start), later)[self.n_columns]

        def mean_loss(prefix: tuple[jax.Array, jax.Array]) -> jax.Array:
            coef, intercept = prefix
            return loss_of(intercept[None] + centred @ coef)

        return map_in_batches(mean_loss, (held, self.centred_intercept), item_size=y.size)

    @over_batch
    def first_selected(self, count: int) -> jax.Array:
        """Return the mask of columns in the first few groups."""
        columns = self.model(min(count, len(self.order))).columns
        return set_padded(jnp.zeros(self.n_features, bool), columns, True)

    @over_batch
    def step_at(self, budget: ArrayLike) -> jax.Array:
        """Return the longest prefix that each budget affords."""
        spent = jnp.asarray(self.cumulative_cost)
        limit = with_slack(jnp.asarray(budget, spent.dtype))
        affordable = jnp.searchsorted(spent[1:], limit, side="right", method="compare_all")
        return jnp.minimum(affordable.astype(jnp.int32), self.n_steps)


@over_batch
def _table(path: Path) -> jax.Array:
    return prefix_coef(path, slice(None))


class _ByPrefix:
    """Stands for a table of coefficients that memory cannot hold."""

    def __init__(self, path: Path) -> None:
        assert isinstance(path.prefixes, Factor)
        self._path, solved = path, path.prefixes.solved
        self.shape, self.dtype = (*path.n_columns.shape, *solved.shape[-2:]), solved.dtype
        self.ndim = len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    @full_precision
    def __getitem__(self, index: Any) -> Any:
        first, *others = index if isinstance(index, tuple) else (index,)
        if not (isinstance(first, int | np.integer | jax.Array) and np.ndim(first) == 0):
            return self.__array__()
        if not is_traced(first) and not -len(self) <= first < len(self):
            raise IndexError(f"there is no entry {first} among {len(self)}.")
        if np.ndim(self._path.status):  # the first axis is that of a vmap
            part = jax.tree.map(lambda leaf: leaf[first], self._path).coef
        else:
            part = prefix_coef(self._path, first)
        return part[tuple(others)] if others else part

    def __array__(self, *_: object, **__: object) -> np.ndarray:
        raise MemoryError(
            f"the coefficients of all prefixes have the shape {self.shape}, which memory cannot "
            "hold; ask for one prefix, by coef[step] or coefficients(step)."
        )


@over_batch
@kernel
def predict(
    path: Path, X: MatrixLike, *, budget: ArrayLike | None = None, offset: ArrayLike | None = None
) -> jax.Array:
    """Predict with the longest prefix that the budget affords.

    Columns outside that prefix are ignored, whatever they hold. A `RelaxedPath` instead blends the
    prefixes around the budget. The result is differentiable in the path and X.

    Parameters
    ----------
    path : Path
    X : array of shape (m, p)
    budget : float or array of shape (m,), optional
        By default the whole path is used. A traced budget that is negative or NaN gives NaN.
    offset : float or array of shape (m,) or (m, t), optional
        Needed if, and only if, the fit had one.

    Returns
    -------
    Array of shape (m, t)
        The linear predictor; for a generalised linear model, pass it to the loss's ``mean``.
    """
    matrix = check_width(as_matrix(X), path.n_features)
    require_same_offset(path.has_offset, offset)
    budget = check_budget(budget, matrix.shape[0], path.centre.dtype)
    return with_offset(_predict(path, matrix, budget), offset)


@compiled()
def _predict(path: Path, matrix: Matrix, budget: Array) -> jax.Array:
    def at_budget(X: jax.Array, budget: Array) -> jax.Array:
        prediction = linear_predictor(path.model_at(budget), X)
        return jnp.where(budget >= 0, prediction, jnp.nan)

    def of_rows(matrix: Matrix, budget: Array = budget) -> jax.Array:
        X = matrix.take(path.columns).astype(path.centre.dtype)
        if budget.ndim == 0:
            return at_budget(X, budget)
        if isinstance(held := path.prefixes, Factor):
            steps = path.step_at(budget)
            paid = jnp.arange(X.shape[1], dtype=jnp.int32)[None] < path.n_columns[steps][:, None]
            along = jnp.where(paid, X - path.centre[None], 0) @ held.inverse
            prediction = path.centred_intercept[steps] + jnp.where(paid, along, 0) @ held.solved
            return jnp.where(budget[:, None] >= 0, prediction, jnp.nan)
        size = max(held[0].size, len(held))
        return map_in_batches(lambda row: at_budget(*row)[0], (X[:, None], budget), item_size=size)

    return map_rows(of_rows, matrix, budget) if budget.ndim else map_rows(of_rows, matrix)
