"""Choosing a graph's edges from a table that may have gaps, or columns that others determine.

FoBa works on a covariance. The expected covariance of `gaps` gives it the right gradients, but not
the right evidence: filled cells always agree with the graph that filled them. So FoBa only proposes
edges. They are fitted to the observed cells, and kept if the information in those supports them.

References
----------
Friedman (1997), "Learning Belief Networks in the Presence of Missing Values and Hidden Variables".
"""

import dataclasses
import math
from collections.abc import Callable

import jax
import numpy as np

from jaxsel import foba
from jaxsel._core.arrays import epsilon
from jaxsel._core.driver import Progress
from jaxsel._core.sizes import padded_rows
from jaxsel._core.status import Status
from jaxsel._core.types import DTypeLike
from jaxsel._data.rows import Rows
from jaxsel._data.views import rows_view
from jaxsel._models.gaussian import Gaussian, pair_of
from jaxsel.structured.gaps import Observed
from jaxsel.structured.known import KnownEdges, describe_edge, edges_among
from jaxsel.structured.relations import Correlations, exact_relations
from jaxsel.tables.table import Table
from jaxsel.tables.training import Data

_MOST_ROUNDS = 8
_FEWEST_ROWS = 3  # any two rows lie on a line
_SURELY_WEAK, _SURELY_STRONG = 0.25, 1.5  # Wald statistics, as multiples of the charge
_ROUGH, _FINE = 0.1, 1e-13  # gains that end a fit: in deviance, and in the mean loss
_ROUNDED = 1e-6  # of a column's variance
_FEW_GAPS = 0.002  # of the rows; means in place of so few wild values invent no edge


def rows_with_gaps(data: Data) -> Observed | None:
    """Return the rows as they were observed, if any has a gap."""
    encoding, wild = data.table.encoding, data.table.outliers().values()
    n_wild = max((own["gaps"] for own in wild), default=0)
    if encoding.fill is None and n_wild <= _FEW_GAPS * np.count_nonzero(data.weights):
        return None
    codes = encoding.tamed(data.codes, as_nan=True)
    if not np.isnan(codes if isinstance(codes, np.ndarray) else codes.data).any():
        return None
    return Observed.of(codes if isinstance(codes, np.ndarray) else codes.toarray(), data.weights)


def _correlations(data: Data, rows: Observed | None) -> tuple[np.ndarray, Correlations]:
    """Return the two kinds of correlations that `exact_relations` takes."""
    if rows is not None:
        return rows.filled_correlations(), rows.correlations
    given = Rows(X=data.table.matrix(data.stored), y=None, weights=data.weights)
    given, n_rows = given.resize(padded_rows(len(data.weights))), len(np.flatnonzero(data.weights))
    whole = np.nan_to_num(np.asarray(rows_view(given.X, weights=given.weights).gram(), float))
    return whole, lambda own: (whole[np.ix_(own, own)], n_rows)


def relations_of(data: Data, rows: Observed | None) -> dict[int, np.ndarray]:
    """Map each column that gets no edge to the columns that determine it."""
    # A refit's Hessian has the square of the covariance's condition number, so half the digits are
    # all that it can spare. This also takes in a total that was rounded for a file.
    tolerance = max(math.sqrt(epsilon(data.weights)), _ROUNDED)
    return exact_relations(*_correlations(data, rows), tolerance)


def describe_relation(table: Table, column: int, others: np.ndarray) -> str:
    """Put an entry of `relations_of` into words."""
    describe = table.encoding.describe
    verb = "repeats" if len(others) == 1 else "is a weighted sum of"
    return f"{describe(column)} {verb} {', '.join(map(describe, others))}"


def require_fittable(data: Data, always: np.ndarray) -> None:
    """Refuse a mask of forced edges, if the rows cannot give one of them a weight."""
    table, rows, edges = data.table, rows_with_gaps(data), np.flatnonzero(always)
    table.require_finite(data.stored)  # or a column with NaN would pass for constant
    constant = np.flatnonzero(np.diag(_correlations(data, rows)[0]) == 0)
    causes = {j: f"{table.encoding.describe(j)} is constant" for j in constant.tolist()}
    for column, others in relations_of(data, rows).items():
        causes[column] = f"{describe_relation(table, column, others)}, and so gets no edge"
    is_scarce = np.zeros_like(always)
    if rows is not None:
        is_scarce = _shared(rows) * data.sample_size < _FEWEST_ROWS
    for edge, ends in zip(edges.tolist(), pair_of(edges, len(table.source)).tolist(), strict=True):
        found = [causes[end] for end in ends if end in causes]
        if is_scarce[edge]:
            found.append(f"fewer than {_FEWEST_ROWS} rows hold both of its columns")
        if found:
            raise ValueError(f"always holds {describe_edge(table, edge)}, but {found[0]}.")


def _shared(rows: Observed) -> np.ndarray:
    """Return the share of the weight on rows that hold both columns of each pair."""
    seen = 1.0 * ~np.isnan(rows.Z)
    return ((seen.T * rows.weights) @ seen)[np.triu_indices(seen.shape[1], 1)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class GraphWithGaps:
    """Stands in for a FoBa kernel, on the host. It holds the rows, gaps and all."""

    kernel: Callable[..., foba.Path]
    by_criterion: bool
    rows: Observed
    is_node: np.ndarray  # the mask of columns that may have an edge
    known: KnownEdges
    n: float  # the effective number of rows
    dtype: DTypeLike

    def __call__(self, *_: object, weights: object, progress: Progress | None) -> foba.Path:
        rows, p = self.rows.columns(self.is_node), int(self.is_node.sum())
        pairs, both = np.transpose(np.triu_indices(p, 1)), _shared(rows)
        always, exclude = (mask[edges_among(self.is_node)] for mask in self.known)
        is_open = (both * self.n >= _FEWEST_ROWS) & ~exclude
        model, graph = Gaussian(np.zeros(p), np.eye(p)), always & is_open
        n_choices = int((is_open & ~always).sum())

        for _round in range(_MOST_ROUNDS if is_open.any() else 0):
            offer, start = self._propose(model, is_open, progress)[1:]
            # Filling hides most of the gain of a pair that is seldom seen together.
            slopes = rows.expected(model).products - np.linalg.inv(model.precision)
            spread = np.sqrt(np.diag(model.precision))
            scores = (slopes * np.outer(spread, spread))[tuple(pairs.T)] ** 2 * (is_open & ~graph)
            offer[np.argsort(-scores / np.maximum(both, 1 / self.n))[: max(p // 2, 5)]] = True
            offer = (offer | graph) & is_open
            offer[offer], model = _pruned(
                rows, start, pairs[offer], always[offer], self.n, n_choices
            )
            if np.array_equal(offer, graph):
                break
            graph = offer
        free = None
        if not self.by_criterion:
            free, graph, model = self._propose(model, is_open, progress)
        model = rows.fit(model, pairs[graph], _FINE) if p else model
        path = self._propose(model, graph, progress)[0]
        if free is None or path.status == Status.SINGULAR:
            return path
        # The last run had no other edge to consider, so it cannot tell why the search ended.
        return path.replace(status=free.status)

    def _propose(
        self, model: Gaussian, allowed: np.ndarray, progress: Progress | None
    ) -> tuple[foba.Path, np.ndarray, Gaussian]:
        """Run FoBa on the covariance that a model expects; return its path, edges and model."""
        nodes, p = np.flatnonzero(self.is_node), len(self.is_node)
        now = self.rows.columns(nodes).expected(model)
        spectrum, axes = np.linalg.eigh(now.products - np.outer(now.shift, now.shift))
        root, mean = np.eye(p), np.zeros(p)
        root[np.ix_(nodes, nodes)] = (axes * np.sqrt(np.maximum(spectrum, 0))).T
        mean[nodes] = model.mean + now.shift
        # These 2 p rows have just that mean and covariance.
        X = self.rows.mean + self.rows.scale * (mean + np.sqrt(p) * np.vstack([root, -root]))
        joins_nodes = edges_among(self.is_node)
        on_offer = joins_nodes.copy()
        on_offer[joins_nodes] = allowed
        known = self.known.within(on_offer).kernel_options()
        weights = np.full(2 * p, self.n / (2 * p), self.dtype)
        path = jax.device_get(
            self.kernel(X.astype(self.dtype), weights=weights, progress=progress, **known)
        )
        scale = self.rows.scale[nodes]
        precision = path.params[np.ix_(nodes, nodes)] * np.outer(scale, scale)
        return path, path.support[joins_nodes], Gaussian(mean[nodes], precision)


def _pruned(
    rows: Observed, start: Gaussian, edges: np.ndarray, forced: np.ndarray, n: float, n_pairs: int
) -> tuple[np.ndarray, Gaussian]:
    """Drop the edges that do not earn the extended BIC's charge; return the rest and their fit.

    Wald's statistic sorts them. It errs where an edge is strong and its rows are few, so an edge
    that is near the charge is judged by a refit without it. Those in the ``forced`` mask stay, and
    are not among the ``n_pairs`` to choose from.
    """
    kept, proven = np.ones(len(edges), bool), forced.copy()
    model, p = rows.fit(start, edges, _ROUGH / n), len(start.mean)
    variance = None
    while (kept & ~proven).any():
        live = np.flatnonzero(kept)
        if variance is None:
            variance = 2 / n * np.linalg.inv(rows.information(model, edges[live]))[p:, p:]
        order, wald = _weakest_first(model.precision[tuple(edges[live].T)], variance, proven[live])
        # Past half of all pairs the second term would fall, until any edge paid.
        sizes = len(live) - forced.sum() - np.arange(len(order))
        charges = np.log(n) + 2 * np.log(np.maximum((n_pairs + 1) / sizes - 1, 1))
        n_weak = int(np.cumprod(wald < _SURELY_WEAK * charges).sum())
        # Edges that nearly cancel each other all look needed, until the first of them has gone.
        n_idle = int(np.argmax(np.cumsum(np.append(0, charges - wald))))
        if not n_idle and wald[0] > _SURELY_STRONG * charges[0]:
            break
        loss = rows.expected(model).loss
        for count in [n_weak] if n_weak else sorted({1, max(n_idle, 1)}):
            rest = np.delete(live, order[:count])
            without = rows.fit(model, edges[rest], _ROUGH / n)
            if n_weak or n * (rows.expected(without).loss - loss) < charges[:count].sum():
                model, variance, kept[live[order[:count]]] = without, None, False
                break
        else:
            proven[live[order[0]]] = True
    return kept, model


def _weakest_first(
    weights: np.ndarray, variance: np.ndarray, spared: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Order weights by Wald's ``weight^2 / variance``, each with those before it set to zero."""
    left, order, statistics = np.flatnonzero(~spared), [], []
    weights, variance = weights[left], variance[np.ix_(left, left)]
    while len(left):
        wald = weights**2 / np.maximum(np.diag(variance), np.finfo(float).tiny)
        rest = np.arange(len(left)) != (weakest := wald.argmin())
        order.append(left[weakest])
        statistics.append(wald[weakest])
        along = variance[weakest, rest] / variance[weakest, weakest]
        weights, left = weights[rest] - along * weights[weakest], left[rest]
        variance = variance[rest][:, rest] - np.outer(along, variance[weakest, rest])
    return np.array(order), np.array(statistics)
