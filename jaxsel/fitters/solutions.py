"""Least-squares models in the user's units, from the factors that a search leaves behind.

A search's loop carries no derivative. So each result takes that of a plain refit on the same
columns, which runs only if a derivative is asked for.
"""

import jax
import jax.numpy as jnp

from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import any_in_batch
from jaxsel._core.lapack import cholesky, solve_triangular
from jaxsel._core.numerics import first_few, set_padded, with_derivative_of
from jaxsel._core.pytree import Record
from jaxsel._data.scaling import Scaling
from jaxsel._data.views import GramView, StoredGram, Targets
from jaxsel._models.linear import Model
from jaxsel._models.paths import Factor
from jaxsel.fitters.protocol import NestedModels
from jaxsel.linalg.cholesky import left_by
from jaxsel.losses.objective import positions_in

_Fitted = tuple[Model, jax.Array]  # with its value


class Snapshot(Record):
    """One model, in standardised units."""

    columns: jax.Array
    weights: jax.Array
    value: jax.Array


class Prefixes(Record):
    """Nested models, as the factor of the last: its Gram matrix is R'R, and ``R'z = X'y / n``."""

    columns: jax.Array
    n_columns: jax.Array  # of each prefix
    triangle: jax.Array  # R
    solved: jax.Array  # z
    value: jax.Array  # of the last

    @property
    def weights(self) -> jax.Array:
        """The standardised weights of the last."""
        return solve_triangular(self.triangle, self.solved)


def value_of(solved: jax.Array) -> jax.Array:
    """Return half the share of the targets that a factor leaves unexplained."""
    return jnp.maximum(left_by(solved), 0) / 2


def in_units(snapshot: Snapshot, scaling: Scaling, targets: Targets) -> _Fitted:
    """Restate a model and its value in the data's units, given the scaling of its columns."""
    coef = snapshot.weights * (targets.scale * scaling.inverse_scale)[:, None]
    coef, intercept = (coef[:, 0], targets.mean[0]) if targets.is_vector else (coef, targets.mean)
    model = Model(columns=snapshot.columns, coef=coef, centre=scaling.mean, free=intercept)
    return model, snapshot.value * targets.scale**2


def models_of(snapshots: Snapshot, view: GramView, ridge: jax.Array | None) -> _Fitted:
    """Return stacked models on any columns."""
    known = jax.vmap(lambda one: in_units(one, view.scaling.take(one.columns), view.targets))
    return with_derivative_of(refit_each, known(snapshots), view, ridge, snapshots.columns)


def refit_each(view: GramView, ridge: jax.Array | None, columns: jax.Array) -> _Fitted:
    """Fit each row of columns afresh."""

    def one(few: StoredGram, columns: jax.Array) -> _Fitted:
        triangle, solved = _factorise(few, columns, ridge)
        weights = solve_triangular(triangle, solved)
        snapshot = Snapshot(columns=columns, weights=weights, value=value_of(solved))
        return in_units(snapshot, few.scaling, few.targets)

    (n, p), capacity = view.shape, columns.shape[1]
    used = set_padded(jnp.zeros(p, bool), columns.ravel(), True)

    def together() -> _Fitted:
        union = first_few(used, capacity)
        shared = view.restrict(union)
        return jax.vmap(lambda own: one(shared.restrict(positions_in(union, own)), own))(columns)

    @jax.checkpoint
    def apart() -> _Fitted:
        return map_in_batches(
            lambda own: one(view.restrict(own), own), columns, item_size=n * capacity
        )

    # The models of a path share most of their columns, so one read of X nearly always serves all.
    return jax.lax.cond(any_in_batch(used.sum() > capacity), apart, together)


def prefix_models_of(prefixes: Prefixes, view: GramView, ridge: jax.Array | None) -> NestedModels:
    """Return the model of every prefix."""

    def refit(view: GramView, ridge: jax.Array | None, prefixes: Prefixes) -> NestedModels:
        few = view.restrict(prefixes.columns)
        triangle, solved = _factorise(few, prefixes.columns, ridge)
        return _solve(prefixes.replace(triangle=triangle, solved=solved), few.scaling, few.targets)

    known = _solve(prefixes, view.scaling.take(prefixes.columns), view.targets)
    return with_derivative_of(refit, known, view, ridge, prefixes)


def holds_a_factor(n_steps: int, n_columns: int, n_targets: int) -> bool:
    """Tell whether a `Factor` is smaller than the table of every prefix's coefficients."""
    return n_targets > 1 and n_steps * n_targets > n_columns


def _solve(prefixes: Prefixes, scaling: Scaling, targets: Targets) -> NestedModels:
    """Solve ``R w = z`` for every prefix, or keep the factor if that is smaller than the answers.

    The factor of a prefix is a corner of R.
    """
    z, n_columns = prefixes.solved, prefixes.n_columns
    explained = jnp.pad(jnp.cumsum(jnp.square(z).sum(axis=1)), (1, 0))[n_columns]
    values = jnp.maximum(1 - explained, 0) / 2
    held: jax.Array | Factor
    if holds_a_factor(len(n_columns) - 1, *z.shape):
        inverse = solve_triangular(prefixes.triangle, jnp.eye(len(z), dtype=z.dtype))
        held = Factor(inverse=scaling.inverse_scale[:, None] * inverse, solved=z * targets.scale)
    else:
        inside = jnp.arange(len(z), dtype=jnp.int32)[:, None] < n_columns[None]
        cut = jnp.where(inside[:, :, None], z[:, None], 0)
        weights = solve_triangular(prefixes.triangle, cut.reshape(len(z), -1)).reshape(cut.shape)
        coef = weights.swapaxes(0, 1) * (targets.scale * scaling.inverse_scale)[None, :, None]
        held = coef[..., 0] if targets.is_vector else coef
    intercepts = jnp.tile(targets.mean[None], (len(n_columns), 1))
    return NestedModels(
        columns=prefixes.columns,
        n_columns=n_columns,
        prefixes=held,
        centre=scaling.mean,
        centred_intercept=intercepts[:, 0] if targets.is_vector else intercepts,
        loss=values * targets.scale**2,
    )


def _factorise(
    few: StoredGram, columns: jax.Array, ridge: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Return R and z afresh, from the view of some independent columns."""
    diagonal = jnp.where(columns >= 0, jnp.zeros((), few.gram.dtype) if ridge is None else ridge, 1)
    lower = cholesky(few.gram + jnp.diag(diagonal))
    return lower.T, solve_triangular(lower, few.targets.correlation.T, lower=True)
