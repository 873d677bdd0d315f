"""ETANA's belief models beside a pruned tree and LightGBM's cost-efficient boosting (CEGB).

The loss is the held-out error plus a price for each distinct feature that a row reads.
"""

import argparse
import functools
import warnings

import lightgbm
import numpy as np
import pandas as pd
import scipy.sparse
from scipy.stats import gmean
from sklearn import datasets
from sklearn.model_selection import ShuffleSplit, train_test_split
from sklearn.tree import DecisionTreeClassifier

from benchmarks.datasets import FOLDER, load
from benchmarks.report import table
from jaxsel import ETANAClassifier

DEPENDENT = ["madelon", "thyroid", "digits", "segment", "cells", "churn"]
WIDE = ["mll", "lung_gordon", "brain_tumor1", "tumors9", "west_breast", "dexter"]
SMALL = ["heart", "pima", "hepatitis", "liver", "wine", "breast_cancer", "iris"]
COSTS = [0.003, 0.01, 0.03]
BOOSTING = {"n_estimators": 40, "learning_rate": 0.2, "verbose": -1}
ETANA = {
    "default": {},
    "one order": {"order": "greedy"},
    "naive Bayes": {"model": "naive_bayes"},
}


def data(name):
    """Return all rows as numbers, with categories as integer codes."""
    if name in ("digits", "wine", "breast_cancer", "iris"):
        return getattr(datasets, f"load_{name}")(return_X_y=True)
    if name in ("segment", "cells", "churn"):
        frame = pd.read_csv(FOLDER / f"{name}.csv")
        frame = frame.apply(lambda c: c if c.dtype.kind in "if" else pd.factorize(c, sort=True)[0])
        return frame.drop(columns="y").to_numpy(float), pd.factorize(frame["y"], sort=True)[0]
    arrays = load(name)
    parts = [part for part in ("", "_test") if f"y{part}" in arrays]
    stack = scipy.sparse.vstack if scipy.sparse.issparse(arrays["X"]) else np.vstack
    X, y = [arrays[f"X{part}"] for part in parts], [arrays[f"y{part}"] for part in parts]
    return stack(X), np.concatenate(y).astype(int)


def read_by_tree(tree, X):
    inner = np.flatnonzero(tree.tree_.feature >= 0)
    uses = np.eye(X.shape[1])[tree.tree_.feature[inner]]
    return np.mean(np.sum(tree.decision_path(X)[:, inner] @ uses > 0, axis=1))


def read_by_boosting(model, X):
    def paths(node, above):
        if "split_feature" not in node:
            return {node.get("leaf_index", 0): above}
        own = [*above, node["split_feature"]]
        return paths(node["left_child"], own) | paths(node["right_child"], own)

    read, leaves = np.zeros(X.shape, bool), model.predict(X, pred_leaf=True)
    for tree, reached in zip(model.booster_.dump_model()["tree_info"], leaves.T, strict=True):
        for leaf, features in paths(tree["tree_structure"], []).items():
            read[np.ix_(reached == leaf, features)] = True
    return read.sum(axis=1).mean()


def peers(n, p):
    """Return each peer's way to count features, and the settings among which it is tuned."""
    boosting = functools.partial(lightgbm.LGBMClassifier, **BOOSTING)
    tree = functools.partial(DecisionTreeClassifier, criterion="entropy", random_state=0)
    lazy = [boosting(cegb_penalty_feature_lazy=[c] * p) for c in (0.003, 0.01, 0.03, 0.1, 0.3)]
    coupled = [boosting(cegb_penalty_feature_coupled=[c * n] * p) for c in (0.01, 0.03, 0.1)]
    alphas = (0, 0.001, 0.002, 0.004, 0.008, 0.015, 0.03, 0.06)
    return {
        "pruned tree": (read_by_tree, [tree(ccp_alpha=alpha) for alpha in alphas]),
        "CEGB": (read_by_boosting, lazy + coupled),
    }


def tuned(count, models, X, y, X_test, y_test, costs):
    """Yield the error and the features at each cost, of the setting best on 30% of the rows."""

    def result(model, X, y, X_test, y_test):
        return np.mean(model.fit(X, y).predict(X_test) != y_test), count(model, X_test)

    X_fit, X_held, y_fit, y_held = train_test_split(X, y, test_size=0.3, random_state=0)
    trials = np.array([result(model, X_fit, y_fit, X_held, y_held) for model in models])
    for cost in costs:
        yield result(models[np.argmin(trials @ [1, cost])], X, y, X_test, y_test)


def by_etana(options, X, y, X_test, y_test, costs):
    """Yield the error, the features, the cost that was reported, and the mean sureness."""
    for cost in costs:
        model = ETANAClassifier(costs=cost, **options).fit(X, y)
        decision, told = model.decide(X_test), getattr(model, "model_losses_", {})
        error, sureness = np.mean(decision.label != y_test), decision.proba.max(axis=1).mean()
        yield error, decision.n_features.mean(), told.get(model.model_, np.nan), sureness


def results(name, methods, costs, n_splits):
    """Return each method's figures, by split and cost."""
    (X, y), found = data(name), {method: [] for method in methods}
    for train, test in ShuffleSplit(n_splits, test_size=1 / 3, random_state=0).split(y):
        split, others = (X[train], y[train], X[test], y[test], costs), peers(len(train), X.shape[1])
        for method in methods:
            runs = (
                by_etana(ETANA[method], *split)
                if method in ETANA
                else tuned(*others[method], *split)
            )
            found[method].append(list(runs))
    return {method: np.array(own) for method, own in found.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", default=DEPENDENT, help=f"or of: {' '.join(WIDE + SMALL)}"
    )
    parser.add_argument("--methods", nargs="*", default=[*ETANA, *peers(1, 1)])
    parser.add_argument("--costs", nargs="*", type=float, default=COSTS)
    parser.add_argument("--splits", type=int, default=3)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    found = [
        results(name, options.methods, options.costs, options.splits) for name in options.names
    ]
    for number, cost in enumerate(options.costs):
        rows = []
        for method in options.methods:
            errors, read, *own = np.array(
                [each[method][:, number].mean(axis=0) for each in found]
            ).T
            losses = errors + cost * read
            cells = (f"{loss:.3f} ({count:.1f})" for loss, count in zip(losses, read, strict=True))
            rows.append([method, *cells, f"{gmean(losses):.3f}"])
            if method == "default":
                told, excess = own[0], own[1] - (1 - errors)
                rows.append(["  it reported", *(f"{x:.3f}" for x in [*told, gmean(told)])])
                rows.append(["  too sure by", *(f"{x:+.3f}" for x in excess), ""])
        header = [f"Cost {cost}", *(f"`{name}`" for name in options.names), "Geometric mean"]
        print(table(header, rows), end="\n\n")


if __name__ == "__main__":
    main()
