"""Folds within a kernel, as weights, so that all of them share the programs of the fit itself."""

from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.jax_internals import is_outermost
from jaxsel._core.numerics import safe_divide
from jaxsel._core.pytree import Record
from jaxsel._core.types import Array
from jaxsel._data.folds import N_FOLDS
from jaxsel.etana.rows import LabelledRows, by_class

ENOUGH_ROWS = 2048  # held out, after which no further fold is fitted


class Deal(Record):
    """The observations in a line, class by class, to be dealt round the folds like cards."""

    ends: jax.Array  # (n,) where those of each row end
    sizes: jax.Array  # and how many they are

    @classmethod
    def in_order(cls, rows: LabelledRows) -> Self:
        """Line the rows of each class up as they come."""
        counts = by_class(rows.labels, lax.stop_gradient(rows.counts), len(rows.class_factors))
        totals = counts.sum(axis=0)
        dealt = jnp.cumsum(counts, axis=0) + (jnp.cumsum(totals) - totals)[None]
        return cls(ends=jnp.where(counts > 0, dealt, 0).sum(axis=1), sizes=rows.counts)

    def held(self, fold: Array) -> jax.Array:
        """Return the share of each row that a fold holds out."""
        before, after = (
            x // N_FOLDS + jnp.clip(x % N_FOLDS - fold, 0, 1)
            for x in (self.ends - self.sizes, self.ends)
        )
        return safe_divide(after - before, self.sizes).clip(0, 1)


def over_folds(function: Callable[[Array], Any], count: Array | int) -> list[Any]:
    """Return a function's result on each fold; past the first ``count``, anything of its shape."""
    folds = np.arange(N_FOLDS, dtype=np.int32)
    if is_outermost():
        found = [function(np.array(fold)) for fold in folds[: max(int(count), 1)]]
        return found + found[-1:] * (N_FOLDS - len(found))

    def if_wanted(fold: jax.Array) -> Any:
        return lax.cond(fold < count, traced, lambda _: blank, fold)

    traced = jax.jit(function)  # so that asking for its shapes, and running it, trace it once
    blank = jax.tree.map(jnp.zeros_like, jax.eval_shape(traced, folds[0]))
    stacked = lax.map(if_wanted, folds)
    return [jax.tree.map(lambda part, fold=fold: part[fold], stacked) for fold in folds]
