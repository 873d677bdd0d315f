"""Scoring rows under a Gaussian graphical model."""

from __future__ import annotations

import numpy as np

from jaxsel._core.types import Array
from jaxsel._models.gaussian import Gaussian, log_densities, pair_of
from jaxsel.serving.linear import SubsetPredictor
from jaxsel.serving.predictor import beside
from jaxsel.tables.containers import take_columns
from jaxsel.tables.types import Codes, Label, Resident, TableLike


class GraphPredictor(SubsetPredictor):
    """A mean and a sparse precision matrix."""

    location_: np.ndarray
    precision_: np.ndarray

    def score_samples(self, X: TableLike) -> Array:
        """Return the (m,) log-densities of the rows' observed cells, in the columns that varied."""
        values = self._observed(codes := self._read(X))
        densities = log_densities(Gaussian(self.location_, self.precision_), values)
        return beside(codes, densities.astype(values.dtype))

    def _order(self) -> np.ndarray:
        """Return every edge: those that are always in, which the path does not list, come first."""
        chosen = super()._order()
        return np.append(np.setdiff1d(np.flatnonzero(self.path_.support), chosen), chosen)

    def _name(self, group: int) -> Label:
        return tuple(map(self.table_.features.name, pair_of(group, len(self.table_.source))))

    def _observed(self, codes: Codes | Resident) -> np.ndarray:
        """Return dense rows, with NaN for the gaps and wild values that the table does not fill."""
        table = self.table_
        if table.encoding.fill is not None:
            return table.take(codes, table.source)
        values = codes if isinstance(codes, np.ndarray) else take_columns(codes, table.source)
        table.require_finite(values)
        return table.encoding.tamed_some(values, table.source, as_nan=True)
