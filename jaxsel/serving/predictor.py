"""What every fitted model does with new rows: read them, check them, and label its answers.

An estimator inherits its family's subclass. `jaxsel.serving.load` makes a bare instance of that
subclass, which `storage/schema.py` names, and gives it the stored attributes.
"""

from __future__ import annotations

import copy
from typing import Self

import numpy as np

from jaxsel._core.notices import warn
from jaxsel._core.types import Array, ArrayLike
from jaxsel._models.linear import require_same_offset
from jaxsel.tables.containers import is_resident, kept_columns, take_columns
from jaxsel.tables.features import label_array
from jaxsel.tables.table import Table
from jaxsel.tables.types import Codes, Label, Resident, TableLike


class Predictor:
    """A fitted model that answers in NumPy, as `load` returns it.

    Each family's subclass adds its methods of prediction. They take arrays, sparse matrices,
    pandas or polars frames, and lists of mappings from the names of columns to values. Estimators
    inherit those methods, so the notes below hold for them too.

    Attributes
    ----------
    support_ : boolean ndarray of shape (p,)
        The columns that the model may read.
    classes_ : ndarray of shape (classes,)
        For a classifier.

    Notes
    -----
    Given a ``jax.Array``, numbers come back as one on the same device, in the dtype that JAX's x64
    setting allows. scikit-learn's ``array_api_dispatch`` has no effect on this. Linear and boosted
    models are evaluated on the device. ETANA, curves, ``missing="indicator"`` and graphs copy the
    columns that they read to the host. Labels that a device cannot hold, such as text, come back in
    NumPy, as do a CRF's sequences and the answers of a model with categories.

    A loss with a ``mean`` of your own, or a learner of your own, predicts through JAX. Such an
    estimator cannot predict in a process that was forked after JAX had run.
    """

    table_: Table
    support_: np.ndarray
    # Whether a budget was set, so that the columns not paid for may hold anything.
    _budgeted = False
    _offset: ArrayLike | None = None  # only a copy from `_with_offset` has one

    @property
    def classes_(self) -> np.ndarray:
        """A classifier's labels, in the order of the columns of ``predict_proba``."""
        if self.table_.classes is None:
            raise AttributeError(f"{type(self).__name__} has no classes_.")
        return self.table_.classes

    @property
    def outliers_(self) -> dict[Label, dict[str, float]]:
        """What was done with each column that held wild values in training, by name or index.

        ``gaps`` counts the cells outside ``low`` and ``high``, which are read as missing, and
        ``clipped`` those that were moved to ``floor`` or ``ceiling``. New rows are read likewise.
        """
        return self.table_.outliers()

    def transform(self, X: TableLike) -> TableLike:
        """Keep the selected columns, as they are.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)

        Returns
        -------
        array or sparse matrix of shape (m, selected)
        """
        return self._selected(X, "default")

    def _selected(self, X: TableLike, output: str) -> TableLike:
        self._require_fitted()
        X = self.table_.completed(X, self.support_) if self._budgeted else X
        self._read_checked(X)
        if not self.support_.any():
            warn("No features were selected, so the result has no columns.")
        return kept_columns(self.table_.in_columns(X), np.flatnonzero(self.support_), output)

    def _require_fitted(self) -> None:
        """Raise if there is no model yet, as there may not be in an estimator."""

    @property
    def _has_offset(self) -> bool:
        """Whether the model was fitted with an offset."""
        return False

    def _with_offset(self, offset: ArrayLike | None) -> Self:
        """Return a model whose next answers are for rows with that offset."""
        if offset is None:
            return self
        self._require_fitted()
        require_same_offset(self._has_offset, offset)
        other = copy.copy(self)
        other._offset = offset
        return other

    def _read(self, X: TableLike, paid: np.ndarray | None = None) -> Codes | Resident:
        """Return the codes of new rows, unchecked. A frame need hold only a ``paid`` mask."""
        self._require_fitted()
        X = X if paid is None else self.table_.completed(X, paid)
        return self.table_.read(self, X)

    def _read_checked(
        self, X: TableLike, *, paid: np.ndarray | None = None, checked_later: ArrayLike = ()
    ) -> Codes | Resident:
        """Return the codes of new rows. Under a budget, only the ``paid`` columns are checked.

        Those are by default the support. Gathering columns is most of a prediction, so the caller
        may name some that it will gather and check itself.
        """
        self._require_fitted()
        if not self._budgeted:
            self.table_.require_finite(codes := self._read(X))
            return codes
        codes = self._read(X, paid := self.support_ if paid is None else paid)
        if len(columns := np.setdiff1d(np.flatnonzero(paid), checked_later)):
            own = codes.columns(columns) if is_resident(codes) else take_columns(codes, columns)
            self.table_.require_finite(own, columns)
        return codes


class Selected(Predictor):
    """A choice of features that has no order."""

    @property
    def selected_features_(self) -> np.ndarray:
        """The chosen features by name, without those that are always in."""
        self._require_fitted()
        features = self.table_.features
        bought = np.unique(features.of_column[self.support_ & ~features.always])
        return label_array([*map(features.name, bought.tolist())])


class Ordered(Predictor):
    """A model with an order of features, of which it has chosen some."""

    order_: np.ndarray  # group labels, or column indices without groups

    @property
    def feature_order_(self) -> np.ndarray:
        """The features of ``order_`` by name: that of a group, or else of its column."""
        return label_array([*map(self._name, self._order())])

    @property
    def selected_features_(self) -> np.ndarray:
        """Those of ``feature_order_`` that the chosen model reads."""
        features = self.table_.features
        bought = features.of_column[self.support_ & ~features.always]
        return self.feature_order_[np.isin(self._order(), bought)]

    def _name(self, group: int) -> Label:
        """Return what people call one of the kernel's groups."""
        return self.table_.features.name(group)

    def _order(self) -> np.ndarray:
        return self.table_.features.numbers_of("order_", self.order_.tolist())


def beside(codes: Codes | Resident, answers: Array) -> Array:
    """Return answers on the device if the rows lie there, and otherwise as they are."""
    is_astray = is_resident(codes) and isinstance(answers, np.ndarray)
    return codes.beside(answers) if is_astray else answers  # type: ignore[union-attr, arg-type]
