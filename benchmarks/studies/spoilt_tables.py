"""Three public tables, spoilt as exports are, beside scikit-learn's plain logistic regression."""

import io
import sys
import warnings

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

import jaxsel
from benchmarks.datasets import FOLDER
from benchmarks.report import table

PEER = make_pipeline(
    make_column_transformer(
        (
            make_pipeline(SimpleImputer(), StandardScaler()),
            make_column_selector(dtype_include="number"),
        ),
        remainder=OneHotEncoder(handle_unknown="ignore"),
    ),
    LogisticRegression(max_iter=2000),
)
MODELS = {
    "scikit-learn": PEER,
    "Anytime": jaxsel.AnytimeClassifier(missing="mean"),
    "FoBa": jaxsel.FoBaClassifier(missing="mean"),
    "Boosting": jaxsel.SparseBoostClassifier(missing="mean"),
    "ETANA": jaxsel.ETANAClassifier(model="naive_bayes", costs=0.001),
    "F-ETANA": jaxsel.FETANAClassifier(costs=0.001, random_state=0),
    "Anytime, squared": jaxsel.AnytimeRegressor(missing="mean"),
    "FoBa, squared": jaxsel.FoBaRegressor(missing="mean"),
    "Boosting, squared": jaxsel.SparseBoostRegressor(missing="mean"),
}


def with_clutter(X, rng):
    """Add an id, a postcode, a date as text, an empty column, a constant and a copy."""
    n = len(X)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D")
    return X.assign(
        id=[f"C{k:06}" for k in rng.permutation(n)],
        postcode=[f"N{k}" for k in rng.integers(0, n // 4, n)],
        day=days.strftime("%Y-%m-%d"),
        empty=np.nan,
        source="export",
        copy=X.select_dtypes("number").iloc[:, 0] * 2.54,
    )


def as_text(X, rng):
    """Write 3% of the cells as "?", pad some words with a space, and read the file back."""
    X = X.mask(rng.random(X.shape) < 0.03)
    for name in X.select_dtypes(exclude="number"):
        X[name] = X[name].where(rng.random(len(X)) < 0.8, X[name] + " ")
    return pd.read_csv(io.StringIO(X.to_csv(index=False, na_rep="?")))


def with_wild_cells(X, rng):
    """Put 99999 in one training cell of every numeric column that has many values."""
    X = X.astype(dict.fromkeys(X.select_dtypes("number"), float))
    for name in X.select_dtypes("number"):
        if X[name].nunique() > 20:
            X.loc[3 * rng.integers(len(X) // 3) + 1, name] = 99999
    return X


SPOILERS = {
    "clean": lambda X, rng: X,
    "clutter": with_clutter,
    "markers": as_text,
    "wild cells": with_wild_cells,
}


def held_out_auc(model, X, y):
    test = np.arange(len(y)) % 3 == 0
    model = clone(model).fit(X[~test], y[~test])
    if hasattr(model, "predict_proba"):
        return roc_auc_score(y[test], model.predict_proba(X[test])[:, 1])
    return roc_auc_score(y[test], model.predict(X[test]))


def main(names):
    warnings.simplefilter("ignore")
    models, rows = {k: v for k, v in MODELS.items() if k in (names or MODELS)}, []
    for name in ("churn", "hepatitis", "cells"):
        X = pd.read_csv(FOLDER / f"{name}.csv")
        y = np.unique(X.pop("y"), return_inverse=True)[1]
        for fault, spoil in SPOILERS.items():
            spoilt = spoil(X.copy(), np.random.default_rng(0))
            scores = [f"{held_out_auc(model, spoilt, y):.3f}" for model in models.values()]
            rows.append([f"`{name}`", fault, *scores])
    print(table(["Table", "Fault", *models], rows))


if __name__ == "__main__":
    main(sys.argv[1:])
