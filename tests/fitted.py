"""One small fit of each estimator, for the tests of storage and plots."""

import functools
import warnings

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import RepeatedKFold

import jaxsel

_rng = np.random.RandomState(0)  # its stream never changes, which the stored files rely on
X = pd.DataFrame(_rng.normal(size=(60, 5)), columns=list("abcde"))
REAL = (3 * X["a"] - 2 * X["c"] + _rng.normal(size=60)).to_numpy()
BINARY = np.where(REAL > 0, "spam", "ham")
CLASSES = np.array([3, 7, 9])[np.digitize(REAL, [-1.5, 1.5])]
MIXED = X.assign(b=np.resize(["red", "green", "blue"], 60), d=X["d"].where(X["d"] < 1))
SEQUENCES = [X[:25], X[25:]], [BINARY[:25], BINARY[25:]]
GROUPS = {"first": ["a", "b"], ("second", 2): ["c"], 3: ["e", "d"]}

RECIPES = {
    "AnytimeRegressor": ({"groups": GROUPS, "costs": [1, 2.5, 4], "missing": "mean"}, MIXED, REAL),
    "AnytimeClassifier": ({"costs": pd.Series(range(1, 6), list("edcba"))}, X, BINARY),
    "FoBaRegressor": ({"dtype": np.float32}, X, REAL),
    "FoBaClassifier": ({"max_features": 2}, X, CLASSES),
    "FoBaCRF": ({"max_features": 2}, *SEQUENCES),
    "FoBaCovariance": ({"max_features": 2}, X.cumsum(axis=1), None),
    "SparseBoostRegressor": ({"n_steps": 200}, X, REAL),
    "SparseBoostRegressor-spline": (
        {"n_steps": 20, "learner": jaxsel.boosting.Spline(df=5)},
        X,
        REAL,
    ),
    "SparseBoostRegressor-thin_plate": ({"n_steps": 10, "learner": "thin_plate"}, X, REAL),
    "SparseBoostRegressor-stump": ({"n_steps": 20, "learner": "stump"}, X, REAL),
    "SparseBoostClassifier": ({"n_steps": 200}, X, BINARY),
    "ETANAClassifier": ({}, X, BINARY),
    "ETANAClassifier-points": ({"solver": "points", "n_beliefs": 32}, MIXED, CLASSES),
    "ETANAClassifier-adaptive": ({"order": "adaptive"}, X, BINARY),
    "FETANAClassifier": ({"random_state": 0}, X, BINARY),
    "PathCV": ({"cv": RepeatedKFold(n_splits=2, n_repeats=2, random_state=0)}, X, REAL),
    "StabilitySelection": ({"n_subsamples": 4, "random_state": np.random.RandomState(0)}, X, REAL),
}


@functools.cache
def fitted(name):
    options, data, targets = RECIPES[name]
    inner = [jaxsel.AnytimeRegressor()] if name in ("PathCV", "StabilitySelection") else []
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=ConvergenceWarning)
        return getattr(jaxsel, name.split("-")[0])(*inner, **options).fit(data, targets)


def outputs(model, name):
    """Return the numbers that a model gives for its own training rows."""
    methods = ("predict_marginals", "predict_proba", "predict", "score_samples", "transform")
    method = next(getattr(model, method) for method in methods if hasattr(model, method))
    result = method(RECIPES[name][1])
    return np.concatenate(result) if isinstance(result, list) else result
