"""The least-squares models of a path, held so that each is worked out when it is asked for.

A table of all their coefficients would take sizes x columns x targets numbers: 17 GB for 2048
neurons of a layer that has 1024 outputs.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxsel._core.arrays import namespace
from jaxsel._core.pytree import Record, static
from jaxsel._models.linear import Model

if TYPE_CHECKING:
    import jax


class Factor(Record):
    """Nested models on k columns, whose Gram matrix is R'R.

    The factor of the first m columns is a corner of R, and so is its inverse. So their coefficients
    are ``inv(R)[:, :m] z[:m]``, where ``R'z = X'y / n``.
    """

    inverse: "jax.Array"  # (k, k), with its rows in the units of X
    solved: "jax.Array"  # z, (k, t), in the unit of y

    def coef(self, n_columns: Any) -> "jax.Array":
        """Return the (..., k, t) coefficients of the models of (...) numbers of columns."""
        xp, k = namespace(self.solved, n_columns), len(self.solved)
        places = xp.arange(k, dtype=np.int32).reshape((1,) * xp.ndim(n_columns) + (k,))
        used = (places < xp.asarray(n_columns)[..., None])[..., None]
        cut = xp.where(used, xp.broadcast_to(self.solved, (*used.shape[:-1], self.n_targets)), 0)
        return xp.broadcast_to(self.inverse, (*used.shape[:-1], k)) @ cut

    @property
    def n_targets(self) -> int:
        return self.solved.shape[-1]


def prefix_coef(path: Any, step: Any) -> "jax.Array":
    """Return the (k, t) coefficients of a prefix, given the fields of an anytime path."""
    xp = namespace(path.n_columns, step)
    if isinstance(held := path.prefixes, Factor):
        return held.coef(xp.asarray(path.n_columns)[step])
    return xp.asarray(held)[step]


class Subsets(Record):
    """Models on any subsets of p standardised columns, as their normal equations."""

    kept: "jax.Array"  # (sizes + 1, p), the mask of each model's columns
    ridges: "jax.Array"  # (sizes + 1,)
    gram: "jax.Array"  # (p, p)
    correlation: "jax.Array"  # (p, t) or (p,), in the unit of y
    inverse_scale: "jax.Array"
    centre: "jax.Array"
    free: "jax.Array"
    capacity: int = static()  # the most columns of any model

    def solved(self, index: Any, solve: Callable[[Any, Any], Any]) -> Model:
        """Return one model, given a solver of positive definite systems."""
        xp = namespace(self.gram, index)
        columns = self.columns(index)
        used, own = columns >= 0, xp.asarray(self.gram)[columns[:, None], columns[None]]
        diagonal = xp.where(used, xp.asarray(self.ridges)[index], 1)
        system = xp.where(used[:, None] & used[None], own, 0) + xp.diag(diagonal)
        right = xp.asarray(self.correlation)[columns].reshape(len(columns), -1)
        scale = xp.where(used, xp.asarray(self.inverse_scale)[columns], 0)
        coef = solve(system, xp.where(used[:, None], right, 0)) * scale[:, None]
        return self.model(columns, coef.reshape(len(columns), *self.free.shape))

    def known(self, index: Any, params: Any) -> Model:
        """Return a model whose coefficients, over all p columns, are at hand."""
        xp, columns = namespace(params, index), self.columns(index)
        used = (columns >= 0).reshape(-1, *(1,) * self.free.ndim)
        return self.model(columns, xp.where(used, xp.asarray(params)[columns], 0))

    def columns(self, index: Any) -> "jax.Array":
        """Return a model's columns, padded with -1."""
        xp = namespace(self.kept, index)
        kept = xp.asarray(self.kept)[index]
        first = xp.argsort(~kept, stable=True)[: self.capacity].astype(np.int32)
        return xp.where(kept[first], first, -1)

    def model(self, columns: Any, coef: Any) -> Model:
        xp = namespace(columns)
        centre = xp.where(columns >= 0, xp.asarray(self.centre)[columns], 0)
        return Model(columns=columns, coef=coef, centre=centre, free=self.free)


def subset_model(path: Any, index: Any, solve: Callable[[Any, Any], Any]) -> Model:
    """Return the model of a size, or for None the chosen one, given the fields of a FoBa path."""
    if isinstance(held := path.models, Subsets):
        return held.known(path.chosen, path.params) if index is None else held.solved(index, solve)
    index = path.chosen if index is None else index
    xp = namespace(held.coef, index)
    return Model(**{name: xp.asarray(part)[index] for name, part in vars(held).items()})
