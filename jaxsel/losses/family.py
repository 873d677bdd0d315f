"""What is known of a generalised linear model's distribution, beyond the formula of its loss."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxsel._core.types import Array, Scalar

RowFunction = Callable[[jax.Array, jax.Array], jax.Array]  # of one row's z and y


class Family(NamedTuple):
    """Facts about a `GLM`; the defaults assume nothing."""

    # The inverse of `GLM.mean`. At the targets' mean it gives the first intercept; without it,
    # that is searched for.
    link: Callable[[jax.Array], jax.Array] | None = None
    accepts: Callable[[Array], Array] = lambda y: y == y  # the mask of valid targets
    # The size of the terms that cancel in the loss, given the targets' mean.
    magnitude: Callable[[jax.Array], Scalar] = lambda mean: 0.0
    # Whether scaling up one row's predictor would lower its loss for ever.
    separates: RowFunction = lambda z, y: jnp.array(False)
    flattens: bool = False  # whether the loss can fall for ever as a predictor grows
    # Whether the third derivative is at most the second, which a user's subclass cannot promise.
    self_concordant: bool = False
    # Set for a softmax, which ignores a number added to all the predictors of a row.
    n_classes: int | None = None
    # The second derivative at which the default ridge is 1e-4: for classes, that of equal ones.
    usual_curvature: float = 1.0
    takes_rates: bool = False  # whether targets that are not whole are counts over their weights
    # One row's (t,) first and (t, t) second derivatives in z. Without them, JAX derives both.
    slope: RowFunction | None = None
    curvature: RowFunction | None = None
    # That matrix's diagonal, and its form d'Hd along each of (k, t) directions, where both can be
    # had without it: for hundreds of classes, one matrix a row would fill the memory.
    variances: RowFunction | None = None
    bends: Callable[[jax.Array, jax.Array, jax.Array], jax.Array] | None = None

    def encode(self, y: jax.Array) -> jax.Array:
        """Return y with one column for each linear predictor."""
        if self.n_classes is not None and y.ndim == 1:
            return (y[:, None] == jnp.arange(self.n_classes, dtype=y.dtype)[None]).astype(y.dtype)
        if self.n_classes is not None and y.shape[1] != self.n_classes:
            raise ValueError(f"y has {y.shape[1]} columns, but n_classes is {self.n_classes}.")
        return y
