"""Intervals that hold after selection, as the rows that give them took no part in it."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Self

import numpy as np
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state

from jaxsel._core.notices import each_once, warn
from jaxsel._core.sizes import padded_rows, power_of_two
from jaxsel._core.status import Status
from jaxsel._core.types import ArrayLike
from jaxsel._data.rows import Rows
from jaxsel.estimators._inputs.table import describe_inputs
from jaxsel.estimators.base import Estimator, parameters
from jaxsel.estimators.device import precision
from jaxsel.estimators.linear import LinearSelector, link_of
from jaxsel.fitters.inference import estimate
from jaxsel.model_selection.resampling import MetaSelector
from jaxsel.serving.coefficients import IntervalPredictor
from jaxsel.tables.training import Data
from jaxsel.tables.types import Seed, TableLike


@parameters
class SampleSplitting(MetaSelector, IntervalPredictor):
    """Select features on some rows, and estimate their coefficients on the others.

    Rows that chose a feature overstate it, so the usual intervals would be wrong on them. On the
    others they hold, for the coefficients of the best model of the chosen features. That fit has
    no ridge and no signs. Rows must be independent; a count in the weights is split too. Fix
    ``random_state`` before you look: to try several splits is to select again.

    Curves and the treatment of wild values are those of the selecting rows. This class only
    estimates: to predict, use ``estimator_``, or fit the estimator on all rows.

    Parameters
    ----------
    estimator : an anytime or FoBa regressor or classifier
        Or a `PathCV` or `StabilitySelection` of one. A regression has one target.
    selection_share : float
        The share of the rows that select. Each class, or the events, are split in that share.
    random_state : int or RandomState, optional

    Attributes
    ----------
    estimator_ : estimator
        Fitted on the selecting rows.
    selection_rows_ : ndarray of shape (n,)
        The share of each row's weight that went to selection: 0 or 1, unless it is a count.
    support_ : boolean ndarray of shape (p,)
    selected_features_ : ndarray

    References
    ----------
    Cox (1975), "A note on data-splitting for the evaluation of significance levels".
    Rinaldo, Wasserman and G'Sell (2019), "Bootstrapping and sample splitting for high-dimensional,
    assumption-lean inference".

    Examples
    --------
    >>> import numpy as np
    >>> from jaxsel import FoBaRegressor
    >>> rng = np.random.default_rng(0)
    >>> X = rng.normal(size=(200, 8))
    >>> y = 2 * X[:, 3] + rng.normal(size=200)
    >>> table = SampleSplitting(FoBaRegressor(), random_state=0).fit(X, y).coefficient_table()
    >>> table["feature"], bool(table["lower"][1] < 2 < table["upper"][1])
    (['(intercept)', 3], True)
    """

    estimator: Estimator = dataclasses.field(kw_only=False)
    selection_share: float = 0.5
    random_state: Seed = None

    @each_once()
    def fit(
        self,
        X: TableLike,
        y: ArrayLike | None = None,
        sample_weight: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Split the rows, select, and estimate. The arguments are the estimator's."""
        share, linear = self.selection_share, self._linear()
        if not (isinstance(share, numbers.Real) and 0 < share < 1):
            raise ValueError(f"selection_share must lie between 0 and 1, not {share!r}.")
        data = linear.read_sized(X, y, sample_weight, offset)
        assert data.y is not None
        if data.y[0].size > 1 and not data.table.is_survival:
            raise ValueError("SampleSplitting takes one target; fit it to each column of y.")
        given = 1 if sample_weight is None else np.asarray(sample_weight, float)
        with self._refitted() as new:
            new.selection_rows_ = dealt = _deal(data, share, self.random_state)
            extra = {} if offset is None else {"offset": offset}
            new.estimator_ = clone(self.estimator).fit(X, y, _part(given, dealt), **extra)
            new.support_, new._budgeted = new.estimator_.support_, new.estimator_._budgeted
            # Curves and clipped tails are choices too, which the estimating rows must not make.
            table = dataclasses.replace(new.estimator_.table_, dropped_rows=data.table.dropped_rows)
            data = dataclasses.replace(data, table=table, stored=table.read(new.estimator_, X))
            new._estimate(linear, data, 1 - dealt)
        return self

    def _linear(self) -> LinearSelector:
        """Return the estimator whose loss and table the coefficients are for."""
        inner = self.estimator
        while isinstance(inner, MetaSelector):
            inner = inner.estimator
        if not isinstance(inner, LinearSelector) or hasattr(getattr(inner, "model", ""), "fit"):
            raise TypeError(
                "SampleSplitting needs an anytime or FoBa regressor or classifier with a linear or "
                f"additive model, not {inner!r}."
            )
        return inner

    def _estimate(self, linear: LinearSelector, data: Data, shares: np.ndarray) -> None:
        loss, weights = linear._loss(data.table), data.weights * shares
        table = data.with_table(encoding=data.table.encoding.for_rows(data.stored, weights)).table
        describe_inputs(self, table)
        columns = np.flatnonzero(self.support_[table.source])
        X = table.take(data.stored, columns).astype(float)
        n, k = padded_rows(len(X)), power_of_two(len(columns), least=8)
        factors = "counts" if data.factors is None else np.resize(data.factors, n)
        with precision(np.float64):
            rows = Rows(X=X, y=data.y, weights=weights, offset=data.offset).resize(n, k)
            self._estimates, status = estimate(
                rows, len(columns), loss, factors, linear.fit_intercept
            )
        if not self._estimates.df >= 1:
            raise ValueError(
                f"too few {'events' if table.is_survival else 'rows'} are left to estimate the "
                f"{len(columns)} selected columns; select fewer, or lower selection_share."
            )
        if loss.flattens and (is_loose := self._estimates.is_unbounded).any():
            names = map(table.encoding.describe, np.unique(table.source[columns[is_loose]]))
            warn(
                f"the estimating rows put no bound on an effect of {', '.join(names)}: it predicts "
                "some of them perfectly, as a level without events does. Its p-value near 1 is no "
                "sign of a small effect; merge rare levels.",
                ConvergenceWarning,
            )
        elif status == Status.NOT_CONVERGED:
            warn("the fit to the estimating rows did not converge.", ConvergenceWarning)
        self._link, self.stop_reason_ = link_of(loss), self.estimator_.stop_reason_


def _deal(data: Data, share: float, random_state: Seed) -> np.ndarray:
    """Return the share of each row's observations that is drawn for selection."""
    rng = np.random.default_rng(check_random_state(random_state).randint(2**31))
    counts, strata = np.ceil(data.counts.round(3)).astype(np.int64), data.strata
    drawn = np.zeros(len(counts))
    for stratum in np.unique(strata[counts > 0]):
        own = np.flatnonzero((strata == stratum) & (counts > 0))
        is_censored = data.table.is_survival and stratum == 0
        if (total := counts[own].sum()) < 2 and not is_censored:
            raise ValueError(
                f"{total} sample cannot be split: selection and estimation each need a row, of "
                "every class if there are classes, and an event if there are events."
            )
        n_drawn = np.clip(round(share * total), 1, total - 1)
        drawn[own] = rng.multivariate_hypergeometric(counts[own], n_drawn) / counts[own]
    return drawn


def _part(weights: ArrayLike, shares: np.ndarray) -> np.ndarray:
    """Return a share of some weights, so that what is a whole count stays one."""
    part = np.asarray(weights) * shares
    return np.where(np.isclose(part, part.round(), rtol=1e-12, atol=0), part.round(), part)
