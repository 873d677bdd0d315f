"""Tables of coefficients, with intervals where fresh rows have estimated them."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxsel._models.estimates import Estimates
from jaxsel.serving.predictor import Selected
from jaxsel.tables.contrasts import Contrasts, contrasts_of
from jaxsel.tables.table import Table
from jaxsel.tables.types import Label, PathTable

_RATIO_LINKS = ("log", "logit", "softmax")


class CoefficientRows:
    """The rows of a table of coefficients, for each of t linear predictors in turn."""

    def __init__(
        self, table: Table, support: np.ndarray, t: int, reference: Mapping[Label, Label] | None
    ) -> None:
        self.table, self.contrasts = table, contrasts_of(table, support, reference)
        if table.is_survival:  # its baseline hazard stands in for an intercept
            self.contrasts = Contrasts._make(own[1:] for own in self.contrasts)
        # A softmax ignores what all classes share, so each is set against the first.
        self.outputs = np.eye(t)[1:] - np.eye(t)[:1] if table.n_classes > 2 else np.eye(t)

    def columns(self, link: str, coefficient: np.ndarray, **others: np.ndarray) -> PathTable:
        """Lay out values of shape (outputs, contrasts)."""
        table, (t, m), found = self.table, coefficient.shape, dict[str, Any]()
        if table.n_classes > 2:
            found["class"] = table.label(np.arange(1, t + 1)).repeat(m)
        elif t > 1:
            found["target"] = np.arange(t).repeat(m)
        found |= {name: getattr(self.contrasts, name) * t for name in Contrasts._fields[:3]}
        found |= {name: own.ravel() for name, own in {"coefficient": coefficient, **others}.items()}
        if link in _RATIO_LINKS or table.n_classes or table.is_survival:
            names = {"coefficient": "ratio", "lower": "ratio_lower", "upper": "ratio_upper"}
            with np.errstate(over="ignore"):
                found |= {new: np.exp(found[old]) for old, new in names.items() if old in found}
        return found


class IntervalPredictor(Selected):
    """Features that some rows chose, with coefficients that other rows estimated."""

    _estimates: Estimates
    _link: str

    def coefficient_table(
        self, *, confidence: float = 0.95, reference: Mapping[Label, Label] | None = None
    ) -> PathTable:
        """Return the coefficients as columns for a data frame, with intervals and p-values.

        Parameters
        ----------
        confidence : float
            The chance that an interval holds its coefficient. It is for each row alone.
        reference : mapping, optional
            As in `jaxsel.FoBaRegressor.coefficient_table`.

        Returns
        -------
        dict
            That table's columns, with ``standard_error``, ``lower``, ``upper``, the ``p_value`` of
            a coefficient of 0 and, beside a ratio, ``ratio_lower`` and ``ratio_upper``. What the
            estimating rows cannot tell, such as the effect of a level that they lack, is NaN, with
            an infinite interval and a p-value of 1.
        """
        from scipy.special import stdtr, stdtrit

        self._require_fitted()
        if not 0 < confidence < 1:
            raise ValueError(f"confidence must lie between 0 and 1, not {confidence!r}.")
        estimates = self._estimates
        rows = CoefficientRows(self.table_, self.support_, estimates.coef.shape[1], reference)
        value, error = estimates.of(rows.contrasts.matrix, rows.outputs)
        known, reach = np.nan_to_num(value), stdtrit(estimates.df, (1 + confidence) / 2) * error
        statistic = np.abs(known) / np.maximum(error, np.finfo(float).eps * np.abs(known) + 1e-300)
        return rows.columns(
            self._link,
            value,
            standard_error=error,
            lower=known - reach,
            upper=known + reach,
            p_value=2 * stdtr(estimates.df, -statistic),
        )
