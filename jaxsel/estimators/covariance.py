"""A Gaussian graphical model with few edges."""

import functools
import math
import warnings

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from jaxsel import foba
from jaxsel._core.sizes import size_class
from jaxsel._core.types import ArrayLike
from jaxsel.estimators._inputs.table import Data, TableOptions
from jaxsel.estimators._inputs.targets import read_weights
from jaxsel.estimators._inputs.types import Label, TableLike
from jaxsel.estimators.base import FitPlan, Selector, parameters
from jaxsel.estimators.device import by_rows, kernel_inputs
from jaxsel.estimators.foba import FoBaSearch, sizes_reached
from jaxsel.foba.buffers import trimmed
from jaxsel.losses.log_det import LogDet, covariance_of, originals, pair_of, row_losses


@parameters
class FoBaCovariance(FoBaSearch, Selector[foba.Path]):
    """Estimate a sparse precision matrix by adding and removing edges, with no shrinkage.

    A column that repeats an earlier one, in any unit, gets no edge, and a warning names the two.

    Parameters
    ----------
    max_features : int, optional
        The number of edges. Given neither this nor ``tol``, the extended BIC chooses it.
    rule, backward, tol, missing, dtype, verbose : as in `FoBaRegressor`

    Attributes
    ----------
    precision_, covariance_ : ndarray of shape (p, p)
        The covariance equals the sample's on the diagonal and on the edges. A constant column has
        zeros in both.
    location_ : ndarray of shape (p,)
    edges_ : ndarray of shape (edges, 2)
        Pairs of column indices, in order of arrival.
    history_ : list of ("add" or "remove", pair of columns)
    support_ : boolean ndarray of shape (p,)
        The columns that have an edge.
    path_ : `jaxsel.foba.Path`
    stop_reason_ : str

    Examples
    --------
    >>> import numpy as np
    >>> walks = np.random.default_rng(0).normal(size=(500, 4)).cumsum(axis=1)
    >>> sorted(FoBaCovariance().fit(walks).edges_.tolist())
    [[0, 1], [1, 2], [2, 3]]
    """

    missing: str = "error"
    outliers: str = "auto"

    def _table_options(self) -> TableOptions:
        return TableOptions(
            missing=self.missing,
            outliers=self.outliers,
            weighting=self.weighting,
            dtype=self.dtype,
            needs_size=self._uses_criterion,
        )

    def plan_fit(self, data: Data) -> FitPlan[foba.Path]:
        table = data.table
        for column in list(table.encoding.levels)[:1]:
            raise ValueError(
                f"{table.encoding.describe(column)} is a category; a covariance needs numbers."
            )
        n_edges = math.comb(len(table.source), 2)

        def trim(path: foba.Path) -> foba.Path:
            max_features, n_slots = self._lengths(path, n_edges)
            return trimmed(path, max_features, n_slots, np.arange(max(n_slots, 1)))

        # A refit works on the correlations, whatever the number of rows.
        sizes = size_class(len(table.source), len(table.source))
        return FitPlan(
            kernel=functools.partial(self._kernel(n_edges, sizes), loss=LogDet()),
            parameter="max_features",
            points=sizes_reached,
            selects_columns=False,
            trim=trim,
        )

    def _name(self, group: int) -> Label:
        return tuple(map(self.table_.features.name, pair_of(group, len(self.table_.source))))

    def _accept(self, result: foba.Path, data: Data | None = None) -> None:
        super()._accept(result, data)
        if data is None or self.support_.all():  # a copy has no edge
            return
        X, _, weights = kernel_inputs(data)
        first = np.asarray(originals(LogDet().bind(X, None, weights, 0.0, True).correlation))
        describe, copies = self.table_.encoding.describe, np.flatnonzero(first != range(len(first)))
        if len(copies):
            pairs = ", ".join(f"{describe(j)} repeats {describe(first[j])}" for j in copies[:5])
            more = f", and {len(copies) - 5} more are copies" if len(copies) > 5 else ""
            warnings.warn(
                f"{pairs}{more}, up to a unit and an offset. The covariance of such a pair is "
                "singular, so the later column gets no edge; drop it.",
                ConvergenceWarning,
                stacklevel=4,
            )

    def _unpack(self, result: foba.Path) -> None:
        self.path_, self.precision_ = result, result.params
        self.covariance_ = np.array(covariance_of(result.params))
        self.location_ = self._model().free[1]
        self.edges_ = pair_of(result.order[: result.size], len(self.table_.source))
        self.support_ = self.table_.support_of(self.edges_.ravel())

    def score_samples(self, X: TableLike) -> np.ndarray:
        """Return the (m,) log-densities of the rows of X, over the columns that varied."""
        codes = self._read(X)
        values = self.table_.take(codes, self.table_.source)
        return -by_rows(lambda rows: row_losses(self.precision_, self.location_, rows), values)

    def score(self, X: TableLike, y: None = None, sample_weight: ArrayLike | None = None) -> float:
        """Return the mean log-density of the rows of X; y is ignored."""
        scores = self.score_samples(X)
        weights = read_weights(sample_weight, len(scores), scores.dtype)
        return float(np.average(scores, weights=weights))
