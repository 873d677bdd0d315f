"""Figures from Buhlmann and Yu (2006)."""

import pytest

from benchmarks.studies.boosting_real import ozone_design
from jaxsel import boosting


@pytest.mark.parametrize(
    ("method", "gmdl", "mean_square"), [("sparse", 2.853, 15.56), ("l2", 2.862, 15.24)]
)
def test_ozone(shared_data, method, gmdl, mean_square):
    data = shared_data("ozone")
    path = boosting.fit(ozone_design(data["X"]), data["y"], method=method, fit_intercept=False)
    assert path.criterion[path.best_step] == pytest.approx(gmdl, abs=5e-4)
    assert path.rss[path.best_step] / 330 == pytest.approx(mean_square, abs=0.01)


@pytest.mark.exhaustive
def test_breast_tumour(shared_data):
    data = shared_data("west_breast")
    options = {"binary": True, "criterion": "bic", "fit_intercept": False, "n_steps": 300}
    path = boosting.fit(data["X"], data["y"], method="l2", **options)
    assert path.criterion[path.best_step] == pytest.approx(37.19, abs=0.01)
    assert path.support().sum() == 14
