"""Estimators among scikit-learn's tools, and at the keyboard."""

import numpy as np
import pandas as pd
import pytest
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from benchmarks.datasets import FOLDER
from jaxsel import AnytimeRegressor, FoBaRegressor, SparseBoostRegressor
from tests.fitted import BINARY, REAL, X


def test_a_grid_search_over_a_pipeline_that_keeps_frames():
    steps = (
        StandardScaler(),
        AnytimeRegressor(costs=dict(a=1, b=1, c=2, d=1, e=1)),
        LogisticRegression(),
    )
    pipeline = make_pipeline(*steps).set_output(transform="pandas")
    search = GridSearchCV(pipeline, {"anytimeregressor__budget": [1, 3]}, cv=3)
    search.fit(X, (BINARY == "spam").astype(int))
    assert search.best_estimator_[-1].feature_names_in_.tolist() == ["a", "c"]


@pytest.mark.slow
def test_heart_from_its_csv_files(shared_data):
    table, prices = (pd.read_csv(FOLDER / f"{name}.csv") for name in ("heart", "heart_costs"))
    features = table.drop(columns="y").astype({"cp": "category", "thal": "category"})
    costs = prices.set_index(prices.columns[0])["cost"]
    with pytest.warns(UserWarning, match="only 3 of the budget of 10 is spent"):
        model = AnytimeRegressor(costs=costs, budget=10, missing="mean").fit(features, table["y"])
    assert (
        costs[model.get_feature_names_out()].sum() <= 10 and "cp" in model.get_feature_names_out()
    )
    assert np.mean((model.predict(features) > 0.5) == table["y"]) > 0.75


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("kind", [FoBaRegressor, SparseBoostRegressor])
def test_an_interrupted_fit_leaves_no_model(kind, monkeypatch):
    from tqdm.auto import tqdm

    def interrupt(bar, steps):
        raise KeyboardInterrupt

    monkeypatch.setattr(tqdm, "update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        (model := kind(verbose=True)).fit(X, REAL)
    with pytest.raises(NotFittedError):
        model.predict(X)
