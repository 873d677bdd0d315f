"""Every default on the real tables, with and without balanced classes, on held-out rows."""

import argparse
import warnings

import jax
import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.utils.class_weight import compute_sample_weight

import jaxsel
from benchmarks.datasets import FOLDER, load
from benchmarks.report import table
from benchmarks.workloads.foba import alternate_days

NARROW = "heart", "hepatitis", "liver", "pima", "thyroid", "cells", "churn", "segment"
WIDE = "mll", "lung_gordon", "brain_tumor1", "tumors9", "west_breast", "dexter"
LARGE = "madelon", "mfeat", "la1"
AMOUNTS = "concrete", "ozone"
HOMES = "kasteren_a", "kasteren_b", "kasteren_c", "ordonez_a", "ordonez_b"
FOLDS, LEAST_TEST_ROWS = 5, 400  # a small table is shuffled and folded again until it has so many
CLASSIFIERS = {
    "Anytime": jaxsel.AnytimeClassifier(),
    "FoBa": jaxsel.FoBaClassifier(),
    "Boosting": jaxsel.SparseBoostClassifier(),
    "ETANA": jaxsel.ETANAClassifier(model="naive_bayes"),
}
REGRESSORS = {
    "Anytime": jaxsel.AnytimeRegressor(),
    "FoBa": jaxsel.FoBaRegressor(),
    "Boosting": jaxsel.SparseBoostRegressor(),
}


def read(name):
    if (path := FOLDER / f"{name}.csv").exists():
        X = pd.read_csv(path)
        y = X.pop(X.columns[-1]).to_numpy()
    else:
        data = load(name)
        X, y = data["X"], data["y"]
    return X, y if name in AMOUNTS else np.unique(y, return_inverse=True)[1]


def splits(name, y):
    """Yield training and test rows; a large table gets one split."""
    folding = KFold if name in AMOUNTS else StratifiedKFold
    for seed in range(-(-LEAST_TEST_ROWS // len(y))):
        folds = list(folding(FOLDS, shuffle=True, random_state=seed).split(y, y))
        yield from folds[:1] if name in LARGE else folds


def scores(model, name, balanced):
    """Return the accuracy, the log-loss and the features read; for amounts R², NaN and those."""
    if name in HOMES:
        return sequence_scores(clone(model), name)
    X, y = read(name)
    model, found = clone(model), []
    if balanced:
        model.set_params(class_weight="balanced")
    if isinstance(X, pd.DataFrame) and X.isna().any(axis=None) and "missing" in model.get_params():
        model.set_params(missing="mean")
    rows = X.iloc if isinstance(X, pd.DataFrame) else X
    for train, test in splits(name, y):
        model.fit(rows[train], y[train])
        price = getattr(model, "costs", None) or 1  # of every feature
        size, answers = model.mean_cost(rows[test]) / price, model.predict(rows[test])
        if name in AMOUNTS:
            found.append([r2_score(y[test], answers), np.nan, size])
            continue
        weights = compute_sample_weight("balanced" if balanced else None, y)[test]
        likelihood = model.predict_proba(rows[test])[np.arange(len(test)), y[test]]
        losses = -np.log(likelihood.clip(1e-15))
        found.append(
            [np.average(v, weights=weights) for v in (answers == y[test], losses)] + [size]
        )
    return np.mean(found, axis=0).tolist()


def sequence_scores(model, home):
    """Fit a home's even days, and score the minutes of its odd ones."""
    train, (X, y) = alternate_days(home)
    marginals, y = np.concatenate(model.fit(*train).predict_marginals(X)), np.concatenate(y)
    likelihood = np.sum(marginals * (y[:, None] == model.classes_), axis=1)
    accuracy = np.mean(np.concatenate(model.predict(X)) == y)
    return [accuracy, -np.log(likelihood.clip(1e-15)).mean(), float(model.support_.sum())]


def jobs(name):
    """Return the estimators that suit a table, and whether to balance its classes."""
    if name in HOMES:
        return {"FoBa": jaxsel.FoBaCRF()}, [False]
    if name in AMOUNTS:
        return REGRESSORS, [False]
    return CLASSIFIERS, [False, True] if np.ptp(np.bincount(read(name)[1])) else [False]


def _cell(score, log_loss, size):
    return f"{score:.3f}" + ("" if np.isnan(log_loss) else f", {log_loss:.3f}") + f" ({size:.0f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", default=[*NARROW, *WIDE, *LARGE, *AMOUNTS, *HOMES])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", True)
    print("Accuracy or R², log-loss (features)\n")
    print(table(["Table", *CLASSIFIERS], []))
    for name in options.tables:
        models, weightings = jobs(name)
        for balanced in weightings:
            cells = [
                _cell(*scores(models[label], name, balanced)) if label in models else "-"
                for label in CLASSIFIERS
            ]
            print("|", " | ".join([f"`{name}`" + ", balanced" * balanced, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
