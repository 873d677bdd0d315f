"""Cross-validated accuracy, features read and time of ETANA's variants, on ten data sets.

Name data sets on the command line to run only those.
"""

import sys
import time
import warnings

import numpy as np
import scipy.sparse
from scipy.stats import gmean
from sklearn.datasets import load_breast_cancer, load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from tqdm import tqdm

from benchmarks.datasets import load
from benchmarks.report import table
from jaxsel import ETANAClassifier, FETANAClassifier

BUNDLED = {"digits": load_digits, "breast cancer": load_breast_cancer}
NINE = ["madelon", "mll", "lung_gordon", "dexter", "brain_tumor1", "thyroid", "mfeat", *BUNDLED]
COST = 0.01


def data(name):
    if name in BUNDLED:
        return BUNDLED[name](return_X_y=True)
    arrays = load(name)
    return arrays["X"], arrays["y"].astype(int)


def folds(y, count=5):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")
        return list(StratifiedKFold(count, shuffle=True, random_state=0).split(y, y))


def cross_validate(model, X, y, n_folds=5):
    """Return the error, features and their cost over held-out rows, and the least time to fit."""
    totals, seconds = np.zeros(3), []
    for train, test in folds(y, n_folds):
        weights = np.isin(np.arange(len(y)), train)  # so that all folds share one program
        start = time.perf_counter()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "the policy reads no feature")
            model.fit(X, y, weights)
        seconds.append(time.perf_counter() - start)
        decision = model.decide(X[test])
        totals += np.sum([decision.label != y[test], decision.n_features, decision.cost], axis=1)
    return *(totals / len(y)), min(seconds)


def mutual_information(X, y, bins=8):
    """Return each column's information on the class, from quantile bins."""
    edges = np.quantile(X, np.arange(1, bins) / bins, axis=0)
    codes, classes = sum(edge < X for edge in edges), np.eye(y.max() + 1)[y]
    joint = np.stack([(codes == v).T @ classes for v in range(bins)], axis=1) / len(y)
    apart = joint.sum(axis=1, keepdims=True) * joint.sum(axis=2, keepdims=True)
    ratio = np.divide(joint, apart, out=np.ones_like(joint), where=joint > 0)
    return np.sum(joint * np.log(ratio), axis=(1, 2))


def fixed_subset(size, X, y):
    X, errors, seconds = X.toarray() if scipy.sparse.issparse(X) else X, 0, []
    for train, test in folds(y):
        start = time.perf_counter()
        best = np.argsort(-mutual_information(X[train], y[train]), kind="stable")[:size]
        model = make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
        model.fit(X[np.ix_(train, best)], y[train])
        seconds.append(time.perf_counter() - start)
        errors += np.sum(model.predict(X[np.ix_(test, best)]) != y[test])
    return errors / len(y), size, COST * size, min(seconds)


def variants(n_classes):
    # With nine or ten classes the published grid has 43758 or 92378 points at every stage.
    horizon = 40 if n_classes > 5 else None
    published = {"bins": n_classes, "binning": "rounded", "order": "variance"}
    grid = {"solver": "grid", "resolution": 10, "max_features": horizon}
    spsa = {"training": "published", "n_iterations": 2000, "tol": 1e-5, "max_features": horizon}
    return {
        "published ETANA": ETANAClassifier(**published, **grid),
        "published F-ETANA": FETANAClassifier(**published, **spsa, random_state=0),
        "naive Bayes": ETANAClassifier(model="naive_bayes"),
        "F-ETANA": FETANAClassifier(random_state=0),
        "adaptive": ETANAClassifier(model="naive_bayes", order="adaptive"),
    }


def main(names):
    results = {}
    for name in tqdm(names, unit="data set"):
        X, y = data(name)
        row = {key: cross_validate(model, X, y) for key, model in variants(y.max() + 1).items()}
        results[name] = row | {"fixed subset": fixed_subset(round(row["naive Bayes"][1]), X, y)}
    header = ["data", *next(iter(results.values()))]

    def show(title, cell):
        rows = [[name, *(cell(*r) for r in row.values())] for name, row in results.items()]
        print(f"{title}\n\n{table(header, rows)}\n")

    show("Accuracy (features read)", lambda error, read, *_: f"{1 - error:.3f} ({read:.1f})")
    show("Seconds to fit", lambda *result: result[-1])
    nine = [results[name] for name in NINE if name in results]
    if nine:
        means = [gmean([row[key][0] + row[key][2] for row in nine]) for key in header[1:]]
        print(f"Error + {COST} x features, geometric mean over {len(nine)} data sets\n")
        ratios = [mean / means[0] for mean in means]
        print(table(["", *header[1:]], [["mean", *means], ["over published", *ratios]]))


if __name__ == "__main__":
    main(sys.argv[1:] or [*NINE, "tumors9"])
