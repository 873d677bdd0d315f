"""A Gaussian graphical model with few edges."""

import functools
from typing import Any

import numpy as np

from jaxsel import foba
from jaxsel._core.checks import check_weights
from jaxsel.estimators.device import by_rows
from jaxsel.estimators.foba import FoBaSelector
from jaxsel.losses.log_det import LogDet, covariance_of, pair_of, row_losses


class FoBaCovariance(FoBaSelector):
    """Estimate a sparse precision matrix by adding and removing edges, with no shrinkage.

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

    _path_parameter = "max_features"

    def __init__(
        self,
        *,
        max_features: int | None = None,
        rule: str = "gradient",
        backward: bool = True,
        tol: float | None = None,
        missing: str = "error",
        dtype: Any = None,
        verbose: bool = False,
    ) -> None:
        self.max_features = max_features
        self.rule = rule
        self.backward = backward
        self.tol = tol
        self.missing = missing
        self.dtype = dtype
        self.verbose = verbose

    def _kernel(self) -> "functools.partial[foba.Path]":
        for column in list(self._encoding.levels)[:1]:
            raise ValueError(
                f"{self._encoding.describe(column)} is a category; a covariance needs numbers."
            )
        return self._search(loss=LogDet())

    def _name(self, group: int) -> Any:
        return tuple(map(self._features.name, pair_of(group, self._encoding.n_columns)))

    def _unpack(self, result: foba.Path) -> None:
        self.path_, self.precision_ = result, result.params
        self.covariance_ = np.array(covariance_of(result.params))
        self.location_ = self._model().free[1]
        self.edges_ = pair_of(result.order[: result.size], self._encoding.n_columns)
        self.support_ = self._support_of(self.edges_.ravel())

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the (m,) log-densities of the rows of X, over the columns that varied."""
        values = self._take(self._read(X), np.arange(self._encoding.n_columns))
        return -by_rows(lambda rows: row_losses(self.precision_, self.location_, rows), values)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the mean log-density of the rows of X; y is ignored."""
        scores = self.score_samples(X)
        given = None if sample_weight is None else np.asarray(sample_weight)
        weights = check_weights(given, len(scores), scores.dtype, "sample_weight")
        return float(np.average(scores, weights=weights))
