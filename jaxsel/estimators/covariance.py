"""A Gaussian graphical model with few edges."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Self

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from jaxsel import foba
from jaxsel._core.checks import check_count
from jaxsel._core.notices import warn
from jaxsel._core.sizes import size_class
from jaxsel._core.status import Status
from jaxsel._core.tuning import require_time
from jaxsel._core.types import ArrayLike
from jaxsel._models.gaussian import Gaussian, log_densities, pair_of
from jaxsel.estimators.base import Selector, parameters
from jaxsel.estimators.device import kernel_weighting, on_device_of_rows, precision
from jaxsel.estimators.foba import FoBaSearch, sizes_reached
from jaxsel.estimators.plan import FitPlan
from jaxsel.losses.log_det import LogDet, covariance_of
from jaxsel.serving.graph import GraphPredictor
from jaxsel.serving.linear import model_of_size
from jaxsel.structured.graph import (
    GraphWithGaps,
    describe_relation,
    relations_of,
    require_fittable,
    rows_with_gaps,
)
from jaxsel.structured.known import KnownEdges, Pairs, edges_among
from jaxsel.tables.table import Table
from jaxsel.tables.targets import read_weights
from jaxsel.tables.training import Data, TableOptions
from jaxsel.tables.types import TableLike

_MOST_NAMED = 5
# In units of the cube of the columns: for each edge, and for a search in rounds, of which a graph
# with cycles takes dozens, with several factorisations each.
_OPERATIONS_AN_EDGE, _OPERATIONS_IN_ROUNDS = 4, 400


@parameters
class FoBaCovariance(FoBaSearch, GraphPredictor, Selector[foba.Path]):
    """Estimate a sparse precision matrix by adding and removing edges, with no shrinkage.

    The features are the edges of a graph, and an edge is a pair of columns whose entry of the
    precision matrix is not zero.

    Parameters
    ----------
    max_features : int, optional
        The number of edges, beside those in ``always``. Given neither this nor ``tol``, the
        extended BIC chooses it.
    rule : {"auto", "gradient", "objective"}
        "auto" adds and removes many edges between two refits. The paper's rules move one edge at
        a time, as in `FoBaRegressor`, and so their path holds a graph of every size. Under "auto"
        the path skips sizes, so for a graph of k edges, fit with ``max_features=k``.
    always, exclude : pair, or collection of pairs, optional
        Edges that are in every graph, free of charge, and edges that are in none. A pair holds two
        column names or positions, in either order; another model's ``edges_`` or
        ``selected_features_`` will do. So ``always=graph.edges_, max_features=0`` fits the same
        graph to other rows.
    missing : {"error", "mean", "indicator"}
        The last two accept gaps. The graph, its evidence and the scores of rows then come from
        the likelihood of the observed cells, so no value is made up. Whether a cell is missing may
        depend on the row's observed cells. Such a fit runs the search a few times, on a dense copy
        of X.
    backward, tol, outliers, weighting, dtype, verbose : as in `FoBaRegressor`

    Attributes
    ----------
    precision_, covariance_ : ndarray of shape (p, p)
        Without gaps, the covariance equals the sample's on the diagonal and on the edges. A
        constant column has zeros in both.
    location_ : ndarray of shape (p,)
    edges_ : ndarray of shape (edges, 2)
        Every edge, as a pair of column indices: those in ``always``, and then the chosen ones in
        order of arrival.
    feature_order_, selected_features_ : ndarray
        The same pairs by name.
    history_ : list of ("add" or "remove", pair of columns)
        The moves, which start from the graph of ``always``.
    support_ : boolean ndarray of shape (p,)
        The columns that have an edge.
    path_ : `jaxsel.foba.Path`
    stop_reason_ : str
        Why the run ended.

    Notes
    -----
    A column gets no edge if others determine it to three digits, or to two in float32. Examples are
    a copy, a total beside its parts, and the last of some shares. A warning names the relation, and
    the column that is left out is the one that leaves the sparsest graph. With gaps, or with hardly
    more rows than columns, a relation is found only if it has at most 33 columns, and about four
    complete rows for each.

    An edge in ``always`` is refused if one of its columns is constant or determined by others, or
    if fewer than three rows hold both. So are edges that together make the covariance singular.

    Each round inverts a p x p matrix, several times if the graph has cycles. Where all columns are
    strongly correlated, few edges can move together, and a fit takes many rounds.

    Examples
    --------
    >>> import numpy as np
    >>> walks = np.random.default_rng(0).normal(size=(500, 4)).cumsum(axis=1)
    >>> sorted(FoBaCovariance().fit(walks).edges_.tolist())
    [[0, 1], [1, 2], [2, 3]]
    >>> FoBaCovariance(max_features=1, always=(3, 0), exclude=[(2, 3)]).fit(walks).edges_.tolist()
    [[0, 3], [1, 2]]
    """

    rule: str = "auto"
    always: Pairs = None
    exclude: Pairs = None
    missing: str = "error"
    outliers: str = "auto"

    def _table_options(self) -> TableOptions:
        missing, options = (
            "mean" if self.missing == "indicator" else self.missing,
            super()._table_options(),
        )
        # Here always and exclude hold edges, and the table would read them as columns.
        return dataclasses.replace(
            options, always=None, exclude=None, missing=missing, needs_size=self._uses_criterion
        )

    def read_training(
        self, X: TableLike, y: ArrayLike | None = None, sample_weight: ArrayLike | None = None
    ) -> Data:
        data = super().read_training(X, y, sample_weight)
        # Not in `plan_fit`, which also sees folds: one with a constant column just loses the edge.
        if self.always is not None:
            with on_device_of_rows(data), precision(data.table.dtype):
                require_fittable(data, self._known_edges(data.table).always)
        return data

    def with_every_point(self) -> Self:
        """Take the gradient rule in place of rounds, as `PathCV` does to compare every size."""
        return self.set_params(rule="gradient") if self.rule == "auto" else self

    def _known_edges(self, table: Table) -> KnownEdges:
        """Return ``always`` and ``exclude`` as masks, if a table can have a graph at all."""
        for column in list(table.encoding.levels)[:1]:
            raise ValueError(
                f"{table.encoding.describe(column)} is a category; a covariance needs numbers."
            )
        LogDet.require_room(len(table.source), table.dtype)
        return KnownEdges.resolve(table, self.always, self.exclude)

    def plan_fit(self, data: Data) -> FitPlan[foba.Path]:
        table, known = data.table, self._known_edges(data.table)
        n_edges = math.comb(p := len(table.source), 2)
        # Each edge takes a few dense factorisations, and a graph worth having has an edge a node.
        wanted = p if self.max_features is None else check_count("max_features", self.max_features)
        work = _OPERATIONS_AN_EDGE * min(wanted, n_edges)
        if self.rule == "auto":
            work = min(work, _OPERATIONS_IN_ROUNDS * max(min(wanted, n_edges) // p, 1))
        require_time(
            work * float(p) ** 3,
            f"A graph of {'about ' * (self.max_features is None)}{wanted} edges on {p} columns",
            "use fewer columns, or a lower max_features",
        )
        is_node, rows = np.ones(p, bool), rows_with_gaps(data)
        is_node[list(relations_of(data, rows))] = False

        # A refit works on the correlations, whatever the number of rows.
        kernel = functools.partial(self._kernel(n_edges, size_class(p, p)), loss=LogDet())
        plan = FitPlan(
            kernel=functools.partial(
                kernel,
                weighting=kernel_weighting(data),
                **known.within(edges_among(is_node)).kernel_options(),
            ),
            parameter="max_features",
            points=sizes_reached,
            selects_columns=False,
            trim=lambda path: self._up_to_limit(path, n_edges),
        )
        if rows is None:
            return plan
        search = GraphWithGaps(
            kernel=functools.partial(kernel, weighting="counts"),
            by_criterion=self._uses_criterion,
            rows=rows,
            is_node=is_node & (rows.scale > 0),
            known=known,
            n=data.sample_size,
            dtype=table.dtype,
        )
        return dataclasses.replace(
            plan, kernel=functools.partial(search), fold_losses=FoBaCovariance._observed_losses
        )

    def _observed_losses(self, data: Data, sizes: np.ndarray) -> np.ndarray:
        """Return minus the mean log-density of some rows' observed cells, at each size."""
        X, n_edges = self._observed(data.stored), len(self.path_.support)
        losses = []
        for model in (model_of_size(self.path_, size) for size in sizes.tolist()):
            matrix = np.asarray(LogDet().arrange(model.dense(n_edges), model.free))
            densities = log_densities(Gaussian(np.asarray(model.free[1]), matrix), X)
            losses.append(-np.average(densities, weights=data.weights))
        return np.array(losses)

    def _accept(self, result: foba.Path, data: Data | None = None) -> None:
        # A singular graph is never kept, so only a failure of the first fit leaves no edge at all.
        is_bare = result.status == Status.SINGULAR and not result.support.any()
        if is_bare and self._known_edges(self.table_).always.any():
            raise ValueError(
                "the edges in always make the covariance singular: among the columns that they "
                "join, some determine another, as happens with too few rows; force fewer edges."
            )
        super()._accept(result, data)
        if data is None or self.support_.all():
            return
        relations = sorted(relations_of(data, rows_with_gaps(data)).items())
        if named := [describe_relation(self.table_, *own) for own in relations]:
            more = f"; and {len(named) - _MOST_NAMED} more" if len(named) > _MOST_NAMED else ""
            warn(
                f"{'; '.join(named[:_MOST_NAMED])}{more}, up to a unit and an offset. The "
                "covariance of such columns is singular, so the one named first gets no edge.",
                ConvergenceWarning,
            )

    def _unpack(self, result: foba.Path) -> None:
        encoding = dataclasses.replace(self.table_.encoding, fill=None)  # gaps are scored as gaps
        self.table_ = dataclasses.replace(self.table_, encoding=encoding)
        self.path_, self.precision_ = result, np.asarray(result.params)
        self.covariance_ = np.array(covariance_of(result.params))
        self.location_ = np.asarray(model_of_size(result, None).free[1])
        self.edges_ = pair_of(self._order(), len(self.table_.source))
        self.support_ = self.table_.support_of(self.edges_.ravel())

    def score(self, X: TableLike, y: None = None, sample_weight: ArrayLike | None = None) -> float:
        """Return the mean log-density of the rows of X; y is ignored."""
        scores = np.asarray(self.score_samples(X))
        weights = read_weights(sample_weight, len(scores), scores.dtype)
        return float(np.average(scores, weights=weights))
