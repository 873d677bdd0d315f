"""Every estimator of tables, with settings that make it quick on small data."""

import dataclasses
from typing import Any

import numpy as np
import pytest
from sklearn.linear_model import LinearRegression

import jaxsel
from tests.contracts.tiers import marks_of


class UnitFree(LinearRegression):
    """A user's model. Its parent drops columns that are tiny beside the others."""

    def fit(self, X, y, sample_weight=None):
        spread = np.ptp(X, axis=0)
        self.scale_ = np.where(spread > 0, spread, 1)
        return super().fit(X / self.scale_, y, sample_weight)

    def predict(self, X):
        return super().predict(X / self.scale_)


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    random: bool = False
    takes_gaps: bool = False
    warns: str | None = None  # words of the one ConvergenceWarning that the sweep's data brings
    takes_sparse: bool = True
    around: str | None = None  # the estimator of model selection that refits it
    dtype: type = np.float64  # of the data; float32 runs with JAX's x64 off, as it is by default

    @property
    def id(self):
        parts = self.around, self.name, self.options.get("model"), self.is_narrow and "float32"
        return "-".join(map(str, filter(None, parts)))

    @property
    def classifies(self):
        return self.name.endswith("Classifier")

    @property
    def predicts(self):
        return self.around != "StabilitySelection"

    @property
    def is_narrow(self):
        return self.dtype == np.float32

    def __call__(self, **options):
        if self.around is None:
            return getattr(jaxsel, self.name)(**self.options | options)
        own = _RESAMPLING[self.around] | {"verbose": options.pop("verbose", False)}
        inner = getattr(jaxsel, self.name)(**self.options | options)
        return getattr(jaxsel, self.around)(inner, **own)


_RESAMPLING = {
    "PathCV": {"cv": 3, "choose": "one_se"},
    "StabilitySelection": {"n_subsamples": 8, "max_features": 2, "random_state": 0},
}

ESTIMATORS = [
    Row("AnytimeRegressor"),
    Row("AnytimeClassifier"),
    Row("AnytimeRegressor", {"model": "additive"}, takes_sparse=False),
    Row("AnytimeClassifier", {"model": "additive"}, takes_sparse=False),
    Row("AnytimeRegressor", {"model": UnitFree()}, takes_sparse=False),
    Row("FoBaRegressor"),
    Row("FoBaClassifier"),
    Row("SparseBoostRegressor"),
    Row("SparseBoostClassifier"),
    Row("ETANAClassifier", takes_gaps=True),
    Row("ETANAClassifier", {"model": "naive_bayes"}, takes_gaps=True),
    Row("FETANAClassifier", {"random_state": 0}, random=True, takes_gaps=True),
]
RESAMPLERS = [
    Row("AnytimeRegressor", around="PathCV"),
    Row("FoBaClassifier", around="PathCV"),
    Row("FoBaRegressor", around="StabilitySelection"),
]


_QUICK = {"AnytimeRegressor", "AnytimeRegressor-float32", "FoBaRegressor", "FoBaClassifier"}
_QUICK |= {"SparseBoostRegressor", "ETANAClassifier-naive_bayes"}
_SLOW = {"AnytimeClassifier", "AnytimeRegressor-additive", "AnytimeRegressor-UnitFree()"}
_SLOW |= {"FoBaClassifier-float32", "SparseBoostClassifier", "ETANAClassifier", "FETANAClassifier"}
_SLOW |= {"PathCV-AnytimeRegressor", "StabilitySelection-FoBaRegressor"}


def in_both_dtypes(rows):
    return [*rows, *(dataclasses.replace(row, dtype=np.float32) for row in rows)]


def over(rows):
    def marks(row):
        yield from marks_of(row.id, _QUICK, _SLOW)
        if row.warns:
            category = "sklearn.exceptions.ConvergenceWarning"
            yield pytest.mark.filterwarnings(f"ignore:.*{row.warns}:{category}")

    return pytest.mark.parametrize(
        "make", [pytest.param(row, id=row.id, marks=[*marks(row)]) for row in rows]
    )
