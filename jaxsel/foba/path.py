"""The result of FoBa, and prediction from it."""

from __future__ import annotations

import jax
import jax.numpy as jnp

from jaxsel._core.batching import map_in_batches, over_batch
from jaxsel._core.compiling import compiled, full_precision
from jaxsel._core.lapack import solve_positive
from jaxsel._core.meshes import kernel
from jaxsel._core.numerics import set_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import ArrayLike, PyTree
from jaxsel._data.matrix import Matrix, MatrixLike, as_matrix, check_width
from jaxsel._models.linear import Model, linear_predictor, require_same_offset, with_offset
from jaxsel._models.paths import Subsets, subset_model
from jaxsel.losses.family import Family
from jaxsel.losses.objective import Loss


class Path(Record):
    """The chosen model, the best model of every smaller size, and the moves that led there.

    Sizes count groups, without those that are always in. Axes marked t are absent when there is
    one linear predictor. A graph that grew in rounds skips sizes, which hold the best smaller graph
    that it met: up to the size of its first round, that is the empty one.

    Attributes
    ----------
    params : Array
        The chosen model on the scale of X: (p, t) coefficients, the (m, L) emission weights of a
        CRF, a (p, p) precision matrix, or the parameters of a function.
    support : boolean Array of shape (p,)
        The features that carry weight.
    value : Array of shape ()
        The objective with its penalty.
    size : Array of shape ()
    order : Array of shape (slots,)
        Its groups in order of arrival, or after elimination by number; padded with -1.
    status : Array of shape ()
        A `jaxsel.Status` code.
    n_steps : Array of shape ()
        The number of adds and removals.
    actions : Array of shape (steps,)
        1 for an add and -1 for a removal, padded with 0.
    moved : Array of shape (steps,)
        The group of each, padded with -1.
    values : Array of shape (steps + 1,)
        The objective before the first move and after each. It carries no derivative.
    criteria : Array of shape (steps + 1,), or None
        The criterion at the same points, up to a constant, if there is one. No derivative.
    loss : Array of shape (sizes + 1,)
        The objective of the model that each ``max_features`` would give.
    criterion : Array of shape (sizes + 1,)
        Its criterion, up to a constant, if that chose among the sizes; else zeros. No
        derivative.
    """

    params: jax.Array
    support: jax.Array
    value: jax.Array
    size: jax.Array
    order: jax.Array
    status: jax.Array
    n_steps: jax.Array
    actions: jax.Array
    moved: jax.Array
    values: jax.Array
    loss: jax.Array
    criterion: jax.Array
    models: Model | Subsets
    chosen: jax.Array
    family: Loss
    criteria: jax.Array | None = None
    has_offset: bool = static(default=False)

    @over_batch
    def model(self, size: ArrayLike | None = None) -> Model:
        """Return the model of at most that size; by default the chosen one.

        It has the fields that `jaxsel.anytime.Path.model` describes.

        For least squares after an elimination, or with millions of weights over all sizes, the path
        holds the Gram matrix instead, and any other model takes a linear solve.
        """
        index = None if size is None else self.step_at(size)
        if index is not None and isinstance(self.models, Subsets):
            return _solved(self.models, index)
        return jax.tree.map(jnp.asarray, subset_model(self, index, solve_positive))

    @property
    @over_batch
    @full_precision
    def intercept(self) -> jax.Array:
        """The (t,) intercept of the chosen model, if that is a linear one."""
        model = self.model()
        return model.free - model.centre @ model.coef

    @property
    def transitions(self) -> jax.Array:
        """The (L, L) transition scores of a CRF, from the row's label to the column's."""
        return self.model().free

    @over_batch
    def step_at(self, size: ArrayLike) -> jax.Array:
        """Return the index into ``loss`` of each size."""
        return jnp.clip(jnp.asarray(size, jnp.int32), 0, len(self.loss) - 1)

    @over_batch
    def mean_losses(
        self, X: MatrixLike, y: jax.Array, weights: jax.Array, offset: ArrayLike | None = None
    ) -> jax.Array:
        """Return the weighted mean loss of every size on other rows."""
        require_same_offset(self.has_offset, offset)
        given: PyTree = () if offset is None else (offset,)  # which only a `Family` takes

        def mean_loss(size: jax.Array) -> jax.Array:
            return self.family.mean_loss(self.model(size), X, y, weights, *given)

        held, sizes = self.models, jnp.arange(len(self.loss), dtype=jnp.int32)
        if isinstance(held, Subsets):
            size = (held.capacity + len(weights)) * (held.capacity + held.free.size)
        else:
            size = len(weights) * held.coef[0].size
        return map_in_batches(mean_loss, sizes, item_size=size)

    @over_batch
    def first_selected(self, count: int) -> jax.Array:
        """Return the mask of features in the model of at most that size."""
        return set_padded(jnp.zeros_like(self.support), self.model(count).columns, True)


@compiled()
def _solved(subsets: Subsets, index: jax.Array) -> Model:
    return subsets.solved(index, solve_positive)


@over_batch
@kernel
def predict(
    path: Path, X: MatrixLike, *, size: ArrayLike | None = None, offset: ArrayLike | None = None
) -> jax.Array:
    """Return the linear predictor of a fit. Differentiable in the path and X.

    Parameters
    ----------
    path : Path
        Fitted with least squares or a `jaxsel.losses.Family`, whose ``mean`` gives probabilities.
    X : array of shape (m, p)
    size : int, optional
        Use the best model of at most this size in place of the chosen one.
    offset : float or array of shape (m,) or (m, t), optional
        Needed if, and only if, the fit had one.

    Returns
    -------
    Array of shape (m, t)
    """
    if not isinstance(path.family, Family):
        raise TypeError("predict needs a linear model; for a CRF, see jaxsel.losses.viterbi.")
    require_same_offset(path.has_offset, offset)
    return with_offset(_predict(path, check_width(as_matrix(X), len(path.support)), size), offset)


@compiled()
def _predict(path: Path, matrix: Matrix, size: ArrayLike | None) -> jax.Array:
    model = path.model(size)
    return linear_predictor(model, matrix.take(model.columns).astype(model.coef.dtype))
