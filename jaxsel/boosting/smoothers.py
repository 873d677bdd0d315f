"""Cubic smoothing splines in one column, and thin plate splines in two.

Both are ridge regressions on radial functions around knots, beside an unpenalised plane. With a
knot at every distinct point this is the exact smoother.

A spline spends its knots and its roughness evenly along its axis, which along a skewed or
heavy-tailed column leaves nothing for the bulk of the rows. Such a crowded column keeps its line,
and gets its curves along an axis that is `stretched` by its ranks.
"""

from __future__ import annotations

import math
import numbers
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.arrays import epsilon
from jaxsel._core.batching import map_in_batches
from jaxsel._core.branching import any_in_batch
from jaxsel._core.checks import as_array, check_count
from jaxsel._core.compiling import compiled
from jaxsel._core.lapack import eigh
from jaxsel._core.memory import require_memory
from jaxsel._core.numerics import dependence_tolerance, safe_divide, safe_sqrt, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.tuning import block_sizes
from jaxsel._data.views import GramView, RowsView, rows_view
from jaxsel._models.terms import Surfaces, plane, radial, spline_axis, stretched
from jaxsel.boosting.learner import Basis, Learner, StoredBasis, rows_of
from jaxsel.linalg.scores import first_best
from jaxsel.linalg.whitening import whiten

_EXACT_ROWS = 128
_FEWEST_KNOTS = 32
_KNOTS_PER_DF = 4
_BISECTIONS = 64
_NODES = 33
# The typical gap between neighbouring values, as a share of what even spacing would give. It is
# about 0.55 for a normal column, 0.35 for an exponential one and 0.1 for a lognormal one.
_CROWDED = 0.25
_SPREAD = 1.46  # gives the stretched axis a variance near 1


class _Smoother(Learner):
    arity: ClassVar[int]

    df: float = static()
    n_knots: int | None = static(default=None)

    def __post_init__(self) -> None:
        plane_df = self.arity + 1
        if not isinstance(self.df, numbers.Real) or not plane_df < self.df < math.inf:
            raise ValueError(f"df must be a number above {plane_df}, not {self.df!r}.")
        if self.n_knots is not None:
            check_count("n_knots", self.n_knots, minimum=math.floor(self.df) + 1)

    @property
    def _low_rank(self) -> int:
        return max(_FEWEST_KNOTS, math.ceil(_KNOTS_PER_DF * self.df))

    @property
    def most_knots(self) -> int:
        """Beyond this many rows, the number of knots does not depend on them."""
        return self.n_knots or max(_EXACT_ROWS, self._low_rank)

    def prepare(self, view: GramView, exclude: jax.Array) -> Smoothers:
        rows = rows_of(view, "a spline learner")
        n, p = rows.shape
        n_knots = max(min(self.n_knots or (n if n <= _EXACT_ROWS else self._low_rank), n), 3)
        count, noun = (p, "columns") if self.arity == 1 else (p * (p - 1) // 2, "pairs of columns")
        require_memory(
            3.0 * count * n_knots * (n + n_knots),
            rows.matrix.dtype,
            f"Smoothing {count} {noun} on {n} rows",
            "keep fewer columns (screen them with learner='linear' or 'spline'), or lower n_knots",
        )
        if self.arity == 1:
            columns = np.arange(p)[:, None]
        else:
            columns = np.transpose(np.triu_indices(p, 1)) if p > 1 else np.array([[0, -1]])
        return _lay_out(rows, as_array(columns, np.int32), exclude, float(self.df), n_knots)


class Spline(_Smoother):
    """A cubic smoothing spline in one column: the learner that ``"spline"`` names.

    A column whose values crowd together, as under strong skew or heavy tails, keeps its exact line,
    but gets its curves along an axis that is half its value and half its rank.

    Parameters
    ----------
    df : float, static
        The trace of the smoother, its constant and line included. A column with no more
        distinct values than this gets a straight line.
    n_knots : int, static, optional
        By default, a table of up to 128 rows has a knot at every row. A larger one has 32 or
        ``4 df`` knots, whichever is more, spread evenly over the data. There a fit with
        ``n_steps=None`` first tries ``4 df`` knots, and takes more only if 1000 steps are too few.
        The spline is exact if every distinct value has a knot. With fewer knots, the degrees of
        freedom are still the exact trace of the smoother in use.
    """

    arity: ClassVar[int] = 1

    df: float = static(default=4.0)

    def coarse(self, n_rows: int) -> Learner | None:
        # A step shrinks the fit along the finest wiggles to almost nothing: only many reach them.
        # In two dimensions the shrinkage falls off too slowly for that.
        n_knots = math.ceil(_KNOTS_PER_DF * self.df)
        is_cheaper = self.n_knots is None and n_rows > _EXACT_ROWS and n_knots < self._low_rank
        return self.replace(n_knots=n_knots) if is_cheaper else None


class ThinPlate(_Smoother):
    """A thin plate spline in two standardised columns: the learner that ``"thin_plate"`` names.

    Each of the ``p (p - 1) / 2`` pairs of columns is a candidate. A lone numeric column has only
    the levels of categories to pair with, so the model then keeps a category, useful or not.

    Parameters
    ----------
    df : float, static
        The trace of the smoother, its plane included. A pair with no more distinct points than
        this gets a plane.
    n_knots : int, static, optional
        As in `Spline`, but no fit tries fewer knots first.
    """

    arity: ClassVar[int] = 2

    df: float = static(default=5.0)


class _Layout(Record):
    """The rows that shape each candidate. A derivative holds these fixed."""

    knot_rows: jax.Array
    node_rows: jax.Array
    places: jax.Array


class Smoothers(StoredBasis):
    """Each column, or each pair, is a candidate."""

    rounding: ClassVar[float] = 64.0

    layout: _Layout
    df: float = static()

    def lines(self, view: GramView, holder: jax.Array) -> jax.Array:
        columns = jnp.arange(len(holder), dtype=jnp.int32)
        Z = _centred(rows_of(view), columns).take(columns)
        return jnp.einsum("prn,np->pr", self.take(holder), Z * self.weights[:, None])

    def restrict(self, view: GramView, candidates: jax.Array) -> Basis:
        columns = take_padded(self.terms.columns, candidates, fill=-1)
        layout = jax.tree.map(lambda leaf: take_padded(leaf, candidates), self.layout)
        layout = layout.replace(knot_rows=take_padded(self.layout.knot_rows, candidates, fill=-1))
        few = _centred(rows_of(view), columns.ravel())
        own = jnp.arange(columns.size, dtype=jnp.int32).reshape(columns.shape)
        return _build(few, own, layout, self.df)


def _centred(rows: RowsView, columns: jax.Array) -> RowsView:
    return rows_view(rows.matrix.restrict(columns), weights=rows.row_weights)


@compiled("df", "n_knots")
def _lay_out(
    rows: RowsView, columns: jax.Array, exclude: jax.Array, df: float, n_knots: int
) -> Smoothers:
    rows = lax.stop_gradient(rows)
    n, p = rows.shape
    if not rows.scaling.fit_intercept:
        rows = _centred(rows, jnp.arange(p, dtype=jnp.int32))
    usable = rows.scaling.varies & ~exclude
    present = take_padded(usable, columns, fill=False)
    # Half a pair stands in only when a column has no partner at all.
    eligible = present.all(axis=1) | (present.any(axis=1) & (usable.sum() == 1))
    columns = jnp.where(present, columns, -1)
    nodes = map_in_batches(
        lambda column: _nodes_of(rows.matrix.take(column)[:, 0], rows.weights > 0),
        jnp.arange(p, dtype=jnp.int32)[:, None],
        item_size=8 * n,
    )

    def lay_out(own: jax.Array) -> _Layout:
        node_rows, places = (take_padded(part, own) for part in nodes)
        axis = spline_axis(rows.take(own), _bent(rows, own, node_rows, places)[1], places)
        knot_rows = _spread_knots(axis, rows.weights > 0, n_knots)
        return _Layout(knot_rows=knot_rows, node_rows=node_rows, places=places)

    layout = map_in_batches(lay_out, columns, item_size=64 * n)
    return _build(rows, columns, layout, df).replace(eligible=eligible)


def _nodes_of(x: jax.Array, counted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the rows that serve as nodes of the stretched axis, and their places on it.

    A node's place is the arcsine of its rank. A column that is not crowded gets zeros.
    """
    order = jnp.argsort(x := jnp.where(counted, x, jnp.inf)).astype(jnp.int32)
    values = x[order]
    rank = jnp.cumsum(jnp.pad((values[1:] > values[:-1]) & (values[1:] < jnp.inf), (1, 0)))
    levels = jnp.asarray(1 - np.cos(np.linspace(0, np.pi, _NODES)), x.dtype) / 2
    wanted = jnp.round(levels * rank[-1] + 1e-3)  # the offset keeps rounding off the middle node
    rows = order[jnp.searchsorted(rank, wanted)]
    share = safe_divide(wanted, rank[-1].astype(x.dtype))
    widths, shares = safe_divide(jnp.diff(x[rows]), jnp.ptp(x[rows])), jnp.diff(share)
    # Rows are compared, as fused arithmetic can leave a trace between two equal shares.
    log_gap = shares @ jnp.log(jnp.where(rows[1:] != rows[:-1], safe_divide(widths, shares), 1))
    return rows, jnp.where(log_gap < np.log(_CROWDED), _SPREAD * jnp.arcsin(2 * share - 1), 0)


def _bent(
    rows: RowsView, columns: jax.Array, node_rows: jax.Array, places: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Return the nodes of one candidate's columns, and the stretched columns."""
    x = rows.matrix.take(columns).astype(places.dtype)
    nodes = jnp.take_along_axis(x.T, node_rows, axis=1)
    is_crowded = any_in_batch((places != 0).any()) if block_sizes().branches else True
    return nodes, lax.cond(is_crowded, stretched, lambda x, *_: 0 * x, x, nodes, places)


def _build(rows: RowsView, columns: jax.Array, layout: _Layout, df: float) -> Smoothers:
    def build(item: tuple[jax.Array, _Layout]) -> tuple[Surfaces, jax.Array, jax.Array, jax.Array]:
        own, layout = item
        scaling, points, knot_rows = rows.scaling.take(own), rows.take(own), layout.knot_rows
        nodes, bent = _bent(rows, own, layout.node_rows, layout.places)
        axis = spline_axis(points, bent, layout.places)
        radius = safe_sqrt(jnp.square(take_padded(axis, knot_rows[0])).sum())
        points, bent, axis = (safe_divide(part, radius) for part in (points, bent, axis))
        surface = Surfaces(
            columns=own,
            centre=scaling.mean,
            inverse_radius=safe_divide(scaling.inverse_scale, radius),
            knots=take_padded(axis, knot_rows),
            nodes=nodes,
            places=safe_divide(layout.places, radius),
        )
        features = jnp.vstack([radial(surface.knots, axis), bent.T])
        return surface, *_smoother(
            points, features, rows.weights, surface.knots, knot_rows >= 0, df
        )

    item_size = 8 * rows.shape[0] * layout.knot_rows.shape[1]
    surfaces, vectors, maps, shrinkage = map_in_batches(
        build, (columns, layout), item_size=item_size
    )
    return Smoothers(
        shrinkage=shrinkage,
        eligible=layout.knot_rows[:, 0] >= 0,
        weights=rows.weights,
        vectors=vectors,
        terms=surfaces,
        maps=maps,
        layout=layout,
        df=df,
    )


def _spread_knots(points: jax.Array, counted: jax.Array, n_knots: int) -> jax.Array:
    """Choose rows, each the farthest from those before it; -1 once no distinct point is left."""

    def distances(point: jax.Array) -> jax.Array:
        return sum(jnp.square(axis - at) for axis, at in zip(points.T, point, strict=True))  # type: ignore[return-value]

    from_centre = distances(jnp.zeros_like(points[0]))
    # Fused arithmetic can round one point in two ways, which must not make it two points.
    same_point = (16 * epsilon(points)) ** 2 * from_centre

    def farthest(distance: jax.Array) -> jax.Array:
        error = 64 * epsilon(distance) * (distance + jnp.sqrt(distance))
        return first_best(distance, error, counted & (distance > same_point))

    first = farthest(from_centre)
    from_first = distances(points[first])
    priority = jnp.ones_like(from_first)
    if points.shape[1] == 2:
        # The first three knots carry the plane, so the third must lie off the line of the others.
        edge, offsets = points[farthest(from_first)] - points[first], points - points[first][None]
        area = jnp.square(offsets[:, 0] * edge[1] - offsets[:, 1] * edge[0])
        priority = jnp.where(area > dependence_tolerance(area) * (edge @ edge) ** 2, area, 0)
    leaves_line = (points.shape[1] == 2) & jnp.any(counted & (priority > 0))

    def add(nearest: jax.Array, is_third: jax.Array) -> tuple[jax.Array, jax.Array]:
        row = farthest(jnp.where(is_third & leaves_line, priority, nearest))
        return jnp.minimum(nearest, distances(points[row])), row

    return jnp.append(first, lax.scan(add, from_first, jnp.arange(1, n_knots) == 2)[1])


def _orthonormaliser(gram: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the whitening matrix of a small Gram matrix, and the mask of independent rows."""
    inverse_norm = safe_divide(1, safe_sqrt(jnp.diag(gram)))
    whitener, pivots = whiten(gram * jnp.outer(inverse_norm, inverse_norm), jnp.diag(inverse_norm))
    return whitener, pivots > 0


def _curves(knots: jax.Array, live: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return sums of radial functions whose roughness matrix is the identity, and their count."""
    affine = jnp.where(live[:, None], plane(knots), 0)
    anchors = affine[: affine.shape[1]]
    whitener, is_anchor = _orthonormaliser(anchors @ anchors.T)
    # A spline's radial weights must be orthogonal to every plane. Taking from each knot its
    # interpolation between the first few knots, the anchors, leaves contrasts that are.
    interpolation = affine @ anchors.T @ whitener.T @ whitener
    contrasts = jnp.eye(len(knots), dtype=knots.dtype).at[:, : len(anchors)].add(-interpolation)
    keep = live.at[: len(anchors)].set(live[: len(anchors)] & ~is_anchor)
    contrasts, keep = contrasts[2:], keep[2:]  # the first two knots are always anchors
    curves, pivots = whiten(contrasts @ radial(knots, knots) @ contrasts.T, contrasts, keep=keep)
    return curves, jnp.sum(pivots > 0)


def _smoother(
    points: jax.Array,
    features: jax.Array,
    weights: jax.Array,
    knots: jax.Array,
    live: jax.Array,
    df: float,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Return F, the map from features to F, and the shrinkage of each row of F.

    The ``features`` beyond the plane are the radial functions, and then the stretched columns.
    """
    affine = plane(points).T
    to_flat, is_flat = _orthonormaliser((affine * weights[None]) @ affine.T)
    flat = to_flat @ affine
    curves, n_curves = _curves(knots, live)
    arity = points.shape[1]
    curves = jnp.pad(curves, (0, arity)).at[-arity:, -arity:].set(jnp.eye(arity, dtype=flat.dtype))
    curved = curves @ features
    overlap = (curved * weights[None]) @ flat.T
    curved -= overlap @ flat

    spare_df = df - is_flat.sum().astype(points.dtype)
    mix, shrinkage = _shrink((curved * weights[None]) @ curved.T, spare_df, n_curves > spare_df)
    line_maps = jnp.hstack([to_flat[1:], jnp.zeros((len(flat) - 1, len(features)), flat.dtype)])
    return (
        jnp.vstack([flat[1:], mix @ curved]),
        jnp.vstack([line_maps, mix @ jnp.hstack([-overlap @ to_flat, curves])]),
        jnp.concatenate([is_flat[1:].astype(flat.dtype), shrinkage]),
    )


def _shrink(gram: jax.Array, df: jax.Array, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return M with ``M'M = inv(gram + ridge I)`` and ``M gram M'`` diagonal, of trace df."""
    spectrum, axes = eigh(gram)
    spectrum = jnp.maximum(spectrum, 0)
    top = jnp.where(spectrum[-1] > 0, spectrum[-1], 1)

    def bisect(bounds: tuple[jax.Array, jax.Array], _: None) -> tuple[tuple[jax.Array, ...], None]:
        low, high = bounds
        middle = jnp.sqrt(low * high)
        rough = jnp.sum(spectrum / (spectrum + middle * top)) > df
        return (jnp.where(rough, middle, low), jnp.where(rough, high, middle)), None

    # A ridge below the eigenvalues' rounding error would let the smoother magnify.
    bounds = jnp.full_like(top, dependence_tolerance(top)), jnp.full_like(top, 1 / epsilon(top))
    ridge = top * lax.scan(bisect, bounds, length=_BISECTIONS)[0][1]  # type: ignore[arg-type]
    inverse = 1 / (spectrum + ridge)
    mix = jnp.sqrt(inverse)[:, None] * axes.T

    # The derivative of eigh is infinite at repeated eigenvalues, so the first-order change of M
    # is written out. Its value is zero; the ridge moves so as to keep the trace.
    change = mix @ (gram - lax.stop_gradient(gram)) @ mix.T
    moved = safe_divide(ridge * inverse @ jnp.diag(change), spectrum @ inverse**2)
    mix -= (change + jnp.diag(moved * inverse)) @ mix / 2
    return jnp.where(wanted, mix, 0), jnp.where(wanted, spectrum * inverse, 0)
