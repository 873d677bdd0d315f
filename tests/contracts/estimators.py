"""Every estimator of tables, with settings that make it quick on small data."""

import dataclasses
from typing import Any

import pytest

import jaxsel


@dataclasses.dataclass(frozen=True)
class Row:
    name: str
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    random: bool = False
    takes_gaps: bool = False

    @property
    def classifies(self):
        return self.name.endswith("Classifier")

    def __call__(self, **options):
        return getattr(jaxsel, self.name)(**self.options | options)


ESTIMATORS = [
    Row("AnytimeRegressor"),
    Row("AnytimeClassifier"),
    Row("FoBaRegressor"),
    Row("FoBaClassifier"),
    Row("SparseBoostRegressor", {"n_steps": 200}),
    Row("SparseBoostClassifier", {"n_steps": 200}),
    Row("ETANAClassifier", takes_gaps=True),
    Row("FETANAClassifier", {"random_state": 0}, random=True, takes_gaps=True),
]


def over(rows):
    return pytest.mark.parametrize(
        "make", [pytest.param(r, id=r.name, marks=pytest.mark.xdist_group(r.name)) for r in rows]
    )
