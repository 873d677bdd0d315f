"""Columns whose standard deviation is set by a few wild values, or by a heavy tail.

Standardising such a column squeezes most of its rows into a sliver. A ridge then crushes the large
weight that they need, and the gradient says little of what that weight would gain.

A column is heavy-tailed if its standard deviation is over three times a robust one. Rare indicators
and sparse counts are not heavy-tailed for their zeros.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.arrays import is_traced
from jaxsel._core.branching import repeat_while, select, when
from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import safe_divide, safe_sqrt, with_derivative_of
from jaxsel._core.pytree import Record
from jaxsel._core.types import PyTree, Result, Returning
from jaxsel._data.dense import Dense
from jaxsel._data.sharded import Sharded
from jaxsel._data.views import RowsView

# The mean of |z| is 0.80 for a normal column and 0.71 for Laplace's. Tails lower it.
_LIGHT_TAILED = 0.65
_RARE = 0.12  # the share of ones below which an indicator's mean of |z| is less than that
_NORMAL_GEOMETRIC_MEAN = 0.53  # of |z|
_REACH = 3.0  # of the bulk, in standard deviations; `Tails` takes robust ones
_MIDDLE_MASS = 0.11
_MOST_PIVOTS = 256

_Bracket = tuple[jax.Array, jax.Array]  # the least and the greatest value in it
_Axes = tuple[str, ...]  # of the mesh, if the rows are spread over devices


class Tails(Record):
    """Where the bulk of each column lies: within ``reach`` of ``centre``, in the units of X."""

    centre: jax.Array
    reach: jax.Array
    spread: jax.Array  # the reach in standard deviations; 1 for a column that is not heavy-tailed
    off_centre: jax.Array  # the share of rows; 1 for a column whose tails are plainly light
    # Of a column's deviations from the centre, once they are clipped to the reach.
    clipped_mean: jax.Array
    clipped_scale: jax.Array

    @property
    def heavy(self) -> jax.Array:
        """The mask of columns whose standard deviation exceeds the reach of their bulk."""
        return self.spread < 1

    @property
    def ridge_scale(self) -> jax.Array:
        """The robust standard deviation over the plain one, joined up with 1 for light tails."""
        return self.spread * jnp.maximum(self.spread, 1 / _REACH)

    def clipped_gradient(self, rows: RowsView, slopes: jax.Array) -> jax.Array:
        """Return the (t, p) gradient in the heavy columns, clipped to their bulk and standardised.

        ``slopes`` holds the (t, n) derivatives of the rows' losses. Other columns get 0.
        """

        def products(axes: _Axes, x: jax.Array, mass: jax.Array, own: "Tails") -> jax.Array:
            return lax.psum(jnp.clip(x - own.centre, -own.reach, own.reach) @ mass, axes)

        # A mass cannot be negative, so the slopes are lifted, and the lift is taken off again.
        lift = -jnp.where(rows.weights[None] > 0, slopes, 0).min(axis=1, keepdims=True)
        mass = ((slopes + lift) * rows.weights[None]).T
        zeros = jnp.zeros((rows.shape[1], len(slopes)), slopes.dtype)
        sums = _in_some_columns(rows, products, mass, self.heavy, zeros, self).T
        centring = slopes @ rows.weights[:, None] * rows.scaling.fit_intercept
        centred = sums - (lift + centring) * self.clipped_mean[None]
        return jnp.where(self.heavy[None], safe_divide(centred, self.clipped_scale[None]), 0)


class Rarity(Record):
    """How few rows each column moves: 0 unless nearly all share one value, its ``centre``.

    It then nears one over the share of the other rows.
    """

    centre: jax.Array
    off_centre: jax.Array  # that share, as `Tails` has it

    def of(self, rows: RowsView, columns: jax.Array) -> jax.Array:
        """Return the rarity of some columns, which follows the weights of the rows."""

        def count(rows: RowsView, columns: jax.Array, centre: jax.Array) -> jax.Array:
            return rows.weights @ (rows.matrix.take(columns) != centre[None]).astype(centre.dtype)

        known = self.off_centre[columns]
        share = with_derivative_of(count, known, rows, columns, self.centre[columns])
        return jnp.where(known < _RARE, safe_divide(1, share) - 1 / _RARE, 0) * (known > 0)


def bounded_gradient(rows: RowsView, slopes: jax.Array) -> jax.Array:
    """Return the (t, p) gradient for (t, n) slopes, with every standardised value clipped.

    Among thousands of skewed columns, some have their farthest rows in one small class by chance.
    """

    def products(
        axes: _Axes, x: jax.Array, mass: jax.Array, mean: jax.Array, inverse_scale: jax.Array
    ) -> jax.Array:
        return lax.psum(jnp.clip((x - mean) * inverse_scale, -_REACH, _REACH) @ mass, axes)

    signed = jnp.where(rows.weights[None] > 0, slopes * rows.weights[None], 0)
    mass = jnp.maximum(jnp.vstack([signed, -signed]), 0).T  # which cannot be negative
    sums = _by_column(rows, products, mass, rows.scaling.mean, rows.scaling.inverse_scale).T
    return sums[: len(slopes)] - sums[len(slopes) :]


def find_tails(rows: RowsView) -> tuple[Tails | None, Rarity]:
    """Measure every column, with no derivative. There are no tails if none is known to be heavy."""
    tails, found = _measure(rows)
    rarity = Rarity(centre=tails.centre, off_centre=tails.off_centre)
    return tails if is_traced(found) or found else None, rarity


@compiled()
def _measure(rows: RowsView) -> tuple[Tails, jax.Array]:
    rows = lax.stop_gradient(rows)

    def measure(
        axes: _Axes,
        x: jax.Array,
        mass: jax.Array,
        plain: Tails,
        inverse_scale: jax.Array,
        suspect: jax.Array,
    ) -> Tails:
        w = mass[:, 0]

        def of_bulk(_: Tails) -> Tails:
            centre = _middle(x, w, axes) if rows.scaling.fit_intercept else plain.centre
            deviation, off_centre = _robust_deviation((x - centre) * inverse_scale, w, axes)
            spread = _REACH * deviation
            heavy = suspect & (spread > 0) & (spread < 1)
            reach = safe_divide(spread, inverse_scale)
            u = jnp.clip(safe_divide(x - centre, reach), -1, 1)
            u_mean, u_square = lax.psum((u @ w, jnp.square(u) @ w), axes)
            return Tails(
                centre=centre,
                reach=reach,
                spread=jnp.where(heavy, spread, plain.spread),
                off_centre=jnp.where(suspect, off_centre, plain.off_centre),
                clipped_mean=reach * u_mean,
                clipped_scale=reach * safe_sqrt(u_square - u_mean**2 * rows.scaling.fit_intercept),
            )

        return when(suspect, of_bulk, plain)

    mean, inverse_scale, zero = rows.scaling.mean, rows.scaling.inverse_scale, 0 * rows.scaling.mean
    suspects = (inverse_scale > 0) & (_mean_deviations(rows) * inverse_scale < _LIGHT_TAILED)
    plain = Tails(
        centre=mean,
        reach=zero,
        spread=1 + zero,
        off_centre=1 + zero,
        clipped_mean=zero,
        clipped_scale=zero,
    )
    mass = rows.weights[:, None]
    tails = _in_some_columns(rows, measure, mass, suspects, plain, plain, inverse_scale, suspects)
    return tails, tails.heavy.any()


def _mean_deviations(rows: RowsView) -> jax.Array:
    """Return each column's mean distance from its mean."""
    if isinstance(rows.matrix, Dense):  # which is many times quicker to read by rows
        return rows.matrix.mean_deviations(rows.weights, rows.scaling.mean)

    def of_column(axes: _Axes, x: jax.Array, mass: jax.Array, mean: jax.Array) -> jax.Array:
        return lax.psum(jnp.abs(x - mean) @ mass[:, 0], axes)

    return _by_column(rows, of_column, rows.weights[:, None], rows.scaling.mean)


def _by_column(
    rows: RowsView, function: Returning[Result], mass: jax.Array, *per_column: PyTree
) -> Result:
    """Map ``function(axes, values, mass, *entries)``, which sums its rows over those axes too."""
    matrix = rows.matrix
    if isinstance(matrix, Sharded):
        own = functools.partial(function, matrix.axes)
        return matrix.map_parts_of_columns(own, mass, *per_column)
    return matrix.map_columns(functools.partial(function, ()), mass, *per_column)


def _in_some_columns(
    rows: RowsView,
    function: Returning[Result],
    mass: jax.Array,
    wanted: jax.Array,
    results: Result,
    *per_column: PyTree,
) -> Result:
    """Do as `_by_column` in at least the wanted columns. Any others keep their ``results``."""
    if isinstance(rows.matrix, Dense):
        own = functools.partial(function, ())
        return rows.matrix.update_columns(own, mass, wanted, results, *per_column)
    return when(wanted.any(), lambda _: _by_column(rows, function, mass, *per_column), results)


def _middle(x: jax.Array, w: jax.Array, axes: _Axes) -> jax.Array:
    """Return a value near the weighted median; exactly the one that most rows share, if any.

    This is quickselect with the mean for a pivot, which needs a few passes and no sort.
    """
    # A column that holds NaN is refused later, but shares this loop with its neighbours.
    x = jnp.where(jnp.isfinite(x), x, 0)

    def ends(inside: jax.Array) -> _Bracket:
        inside &= w > 0
        low, high = jnp.where(inside, x, jnp.inf).min(), jnp.where(inside, x, -jnp.inf).max()
        # Within a user's `shard_map`, these two refuse an empty tuple of axes.
        return (lax.pmin(low, axes), lax.pmax(high, axes)) if axes else (low, high)

    def total(terms: jax.Array) -> jax.Array:
        return lax.psum(terms.sum(), axes)

    def mass_in(bracket: _Bracket) -> jax.Array:
        return jnp.where((x >= bracket[0]) & (x <= bracket[1]), w, 0)

    def mean_in(bracket: _Bracket) -> jax.Array:
        mass = mass_in(bracket)
        return jnp.clip(lax.psum(x @ mass, axes) / total(mass), *bracket)

    def is_wide(bracket: _Bracket) -> jax.Array:
        return (bracket[0] < bracket[1]) & (total(mass_in(bracket)) > _MIDDLE_MASS)

    def goes_on(state: tuple[_Bracket, jax.Array]) -> jax.Array:
        return is_wide(state[0]) & (state[1] < _MOST_PIVOTS)

    def narrowed(state: tuple[_Bracket, jax.Array]) -> tuple[_Bracket, jax.Array]:
        bracket, count = state
        below = (x <= mean_in(bracket)) & (x < bracket[1])
        low, high = ends((mass_in(bracket) > 0) & (below == (total(jnp.where(below, w, 0)) > 0.5)))
        wanted = is_wide(bracket)
        return select(wanted, (low, high), bracket), count + 1

    return mean_in(repeat_while(goes_on, narrowed, (ends(w > 0), jnp.int32(0)))[0])


def _robust_deviation(z: jax.Array, w: jax.Array, axes: _Axes) -> tuple[jax.Array, jax.Array]:
    """Estimate a standard deviation from the geometric mean of the deviations z that are not 0.

    Zeros count only by their share, so that a rare indicator or word is not taken for a wild value.
    Also return the share of the others.
    """
    w = jnp.where(z != 0, w, 0)
    logs, share = lax.psum((jnp.log(jnp.where(w > 0, jnp.abs(z), 1)) @ w, w.sum()), axes)
    return jnp.sqrt(share) * jnp.exp(safe_divide(logs, share)) / _NORMAL_GEOMETRIC_MEAN, share
