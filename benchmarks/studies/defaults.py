"""Every estimator, loss, learner and model with its defaults, beside what a user might try instead.

Those are other methods with other answers, so a ratio only shows whether a wait is usual.
"""

import argparse
import warnings

import numpy as np
from sklearn import covariance, ensemble, linear_model, tree

import jaxsel
from benchmarks.datasets import classes_of, synthetic
from benchmarks.report import table
from benchmarks.timing import timed, warm_time

SHAPES = (2000, 50), (20000, 50), (2000, 500)
SIGNALS = 8
_LONG_SECONDS = 25  # of a first fit, in which compiling is a small part


def _counts(n, p):
    X, y = synthetic(n, p, SIGNALS)
    return X, np.random.default_rng(0).poisson(np.exp(y / y.std()))


def _sequences(n, p):
    X, y = classes_of(n, p, SIGNALS, 4)
    return X.reshape(-1, 50, p), y.reshape(-1, 50)


DATA = {
    "real": lambda n, p: synthetic(n, p, SIGNALS),
    "real, a tenth of the columns": lambda n, p: synthetic(n, p // 10, SIGNALS // 2),
    "binary": lambda n, p: synthetic(n, p, SIGNALS, logistic=True),
    "4 classes": lambda n, p: classes_of(n, p, SIGNALS, 4),
    "counts": _counts,
    "sequences": _sequences,
}
LASSO, TREES = linear_model.LassoCV(), ensemble.HistGradientBoostingRegressor()
RIDGE, TREE = linear_model.LogisticRegressionCV(), tree.DecisionTreeClassifier()
VOTES = ensemble.HistGradientBoostingClassifier()
JOBS = [
    (jaxsel.AnytimeRegressor(), "real", LASSO),
    (jaxsel.AnytimeRegressor(model="additive"), "real", TREES),
    (jaxsel.AnytimeClassifier(), "binary", RIDGE),
    (jaxsel.AnytimeClassifier(), "4 classes", RIDGE),
    (jaxsel.AnytimeClassifier(model="additive"), "binary", VOTES),
    (jaxsel.FoBaRegressor(), "real", LASSO),
    (jaxsel.FoBaRegressor(loss="poisson"), "counts", linear_model.PoissonRegressor()),
    (jaxsel.FoBaClassifier(), "binary", RIDGE),
    (jaxsel.FoBaClassifier(), "4 classes", RIDGE),
    (jaxsel.FoBaCRF(), "sequences", None),
    (jaxsel.FoBaCovariance(), "real", covariance.GraphicalLasso(0.1)),
    (jaxsel.SparseBoostRegressor(), "real", LASSO),
    (jaxsel.SparseBoostRegressor(learner="spline"), "real", TREES),
    (jaxsel.SparseBoostRegressor(learner="thin_plate"), "real, a tenth of the columns", TREES),
    (jaxsel.SparseBoostRegressor(learner="stump"), "real", TREES),
    (jaxsel.SparseBoostClassifier(), "binary", RIDGE),
    (jaxsel.ETANAClassifier(), "binary", VOTES),
    (jaxsel.ETANAClassifier(), "4 classes", VOTES),
    (jaxsel.ETANAClassifier(model="naive_bayes"), "binary", TREE),
    (jaxsel.ETANAClassifier(model="naive_bayes"), "4 classes", TREE),
    (jaxsel.FETANAClassifier(), "binary", TREE),
    (jaxsel.PathCV(jaxsel.AnytimeRegressor()), "real", LASSO),
    (jaxsel.StabilitySelection(jaxsel.FoBaRegressor()), "real", None),
]


def seconds(estimator, X, y, *, long=_LONG_SECONDS):
    first, _ = timed(lambda: estimator.fit(X, y))
    return first if first > long else warm_time(lambda: estimator.fit(X, y), patience=0.3)


def cell(number, shape):
    ours, target, other = JOBS[number]
    X, y = DATA[target](*shape)
    own = seconds(ours, X, y)
    if other is None:
        return f"{own:.2g}"
    return f"{own:.2g} ({float(f'{seconds(other, X, y, long=1) / own:.2g}'):g}x)"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", type=int, help="row numbers, from 0; by default all")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print(table(["Estimator", "Target", "Beside", *(f"{n} x {p}" for n, p in SHAPES)], []))
    for number in options.jobs or range(len(JOBS)):
        ours, target, other = JOBS[number]
        cells = [cell(number, shape) for shape in SHAPES]
        name = "-" if other is None else f"`{type(other).__name__}`"
        print("|", " | ".join([f"`{ours}`", target, name, *cells]), "|", flush=True)


if __name__ == "__main__":
    main()
