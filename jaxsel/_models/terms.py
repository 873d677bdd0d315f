"""The fitted terms of boosting's base learners: lines, steps and spline surfaces."""

from typing import ClassVar

import numpy as np

from jaxsel._core.arrays import is_jax_array, namespace
from jaxsel._core.pytree import Record
from jaxsel._core.types import AnyArray, Array, Held


class Terms(Record):
    """What it takes to evaluate k candidates on new rows. Every field has a leading axis of k."""

    takes_numpy: ClassVar[bool] = False  # whether `features` works without JAX

    columns: AnyArray  # of shape (k, 1), or (k, 2) for pairs; -1 is padding

    def features(self, x: Held) -> Held:
        """Return the (m, k, f) features of m rows, given their (m, k, 1 or 2) values."""
        raise NotImplementedError

    def effects(self, x: Held, coef: Array) -> Held:
        """Return each term's (m, k) effect, given the (k, f) coefficients of its features."""
        return (self._evaluate(x) * coef[None]).sum(axis=2)

    def total(self, x: Held, coef: Array) -> Held:
        """Return the (s, m) sums of all effects, for s models with (s, k, f) coefficients."""
        features = self._evaluate(x)
        return namespace(features).tensordot(coef, features, ((1, 2), (1, 2)))

    def _evaluate(self, x: AnyArray) -> AnyArray:
        """Return `features` in the library and the dtype of x, although a user's may need JAX."""
        if self.takes_numpy or is_jax_array(x):
            return self.features(x)
        import jax

        with jax.enable_x64(x.dtype == np.float64), jax.default_matmul_precision("highest"):
            return np.asarray(self.features(jax.device_put(x)))


class Lines(Terms):
    """Centred columns."""

    takes_numpy: ClassVar[bool] = True

    centre: AnyArray

    def features(self, x: AnyArray) -> AnyArray:
        return x - self.centre[None, :, None]


class Steps(Terms):
    """Stumps: ``1[x <= cut] - left_share``, whose mean over the training rows is zero."""

    takes_numpy: ClassVar[bool] = True

    cut: AnyArray
    left_share: AnyArray

    def features(self, x: Held) -> Held:
        xp = namespace(x, self.cut)
        is_left = (x <= self.cut[None, :, None]).astype(x.dtype)
        return xp.where(xp.isnan(x), np.nan, is_left) - self.left_share[None, :, None]


class Surfaces(Terms):
    """Splines: a plane and radial functions, on coordinates that put the data in the unit ball.

    A column whose values crowd together has its radial functions along the `stretched` axis,
    which is then a feature too.
    """

    takes_numpy: ClassVar[bool] = True

    centre: AnyArray
    inverse_radius: AnyArray
    knots: AnyArray
    nodes: AnyArray | None = None
    places: AnyArray | None = None  # of the nodes on the stretched axis; zeros if it is not used

    def features(self, x: Held) -> Held:
        points = (x - self.centre[None]) * self.inverse_radius[None]
        axis, bent = points, points[..., :0]
        if self.nodes is not None and self.places is not None:
            bent = stretched(x, self.nodes, self.places)
            axis = spline_axis(points, bent, self.places)
        return namespace(points).concatenate([plane(points), radial(axis, self.knots), bent], 2)


def plane(points: Held) -> Held:
    """Put a 1 before the coordinates of each point."""
    xp = namespace(points)
    return xp.concatenate([xp.ones_like(points[..., :1]), points], axis=-1)


def radial(points: Held, knots: Array) -> Held:
    """Return ``r^3`` in one dimension or ``r^2 log r`` in two, scaled to be at most 1.

    Here r is the distance of each of the (m, ..., d) points from each of the (..., knots, d).
    """
    xp = namespace(points, knots)
    offsets = [points[..., None, d] - knots[None, ..., d] for d in range(points.shape[-1])]
    if len(offsets) == 1:
        return xp.square(offsets[0]) * xp.abs(offsets[0]) / 8
    squares = xp.square(offsets[0]) + xp.square(offsets[1])
    return squares * xp.log(xp.where(squares > 0, squares, 1)) / 8


def stretched(x: Held, nodes: Array, places: Array) -> Held:
    """Return the places of (m, ...) values on an axis that is half their rank and half their value.

    The rank is linear between the (..., nodes) ``nodes``, which lie at ``places``. The value
    keeps room for the tails, and lets a curve go on beyond them.
    """
    xp = namespace(x, nodes)

    def share_of_way(value: Array, start: Array, end: Array) -> Array:
        return (value - start[None]) / xp.where(end == start, np.inf, end - start)[None]

    passed = share_of_way(x[..., None], nodes[..., :-1], nodes[..., 1:]).clip(0, 1)
    rank = places[None, ..., 0] + (passed * xp.diff(places)[None]).sum(axis=-1)
    value = places[None, ..., -1] * (2 * share_of_way(x, nodes[..., 0], nodes[..., -1]) - 1)
    return (rank + value) / 2


def spline_axis(plain: Held, bent: Array, places: Array) -> Held:
    """Return the `stretched` coordinates of the columns that need them, and the plain of others."""
    return namespace(plain, bent).where(places[None, ..., -1] > 0, bent, plain)
