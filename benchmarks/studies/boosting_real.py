"""The ozone and breast tumour results of Buhlmann and Yu (2006), beside ours."""

import itertools

import jax
import numpy as np
from sklearn.model_selection import KFold, StratifiedShuffleSplit

from benchmarks.datasets import load
from benchmarks.report import table
from jaxsel import boosting

METHODS = ("sparse", "l2", "best")
PUBLISHED = {
    "ozone": {"sparse": (16.52, 10.2, 2.853, 10), "l2": (16.57, 16.1, 2.862, 18)},
    "tumour": {"sparse": (21.88, 12.9, 35.09, 12), "l2": (23.13, 15.3, 37.19, 14)},
}


def ozone_design(X):
    """Return ones, the centred predictors, and their squares and products."""
    X = X - X.mean(axis=0)
    products = [a * b for a, b in itertools.combinations_with_replacement(X.T, 2)]
    return np.column_stack([np.ones(len(X)), X, *products])


def _outcomes(X, y, rows, held_out, error, options):
    """Return the error, terms and criterion of each method."""
    found = []
    for method in METHODS[:2]:
        path = boosting.fit(X[rows], y[rows], method=method, fit_intercept=False, **options)
        loss = error(np.asarray(boosting.predict(path, X))[held_out], y[held_out])
        found.append((loss, int(path.support().sum()), float(path.criterion[path.best_step])))
    return [*found, min(found, key=lambda outcome: outcome[2])]


def _rows(name, X, y, splits, error, **options):
    held = np.array([_outcomes(X, y, *split, error, options) for split in splits])
    whole = _outcomes(X, y, slice(None), slice(None), error, options)
    means, errors = held.mean(axis=0), held.std(axis=0, ddof=1) / np.sqrt(len(held))
    for m, method in enumerate(METHODS):
        ours = [f"{means[m, i]:.2f} ({errors[m, i]:.2f})" for i in (0, 1)]
        ours += [f"{whole[m][2]:.3f}", whole[m][1]]
        published = [str(figure) for figure in PUBLISHED[name].get(method, ["-"] * 4)]
        yield [name, method, *itertools.chain(*zip(ours, published, strict=True))]


def main():
    jax.config.update("jax_enable_x64", True)
    ozone, tumour = load("ozone"), load("west_breast")
    folds = KFold(10, shuffle=True, random_state=0).split(ozone["X"])
    thirds = StratifiedShuffleSplit(50, test_size=1 / 3, random_state=0)
    rows = [
        *_rows(
            "ozone",
            *(ozone_design(ozone["X"]), ozone["y"].astype(float), folds),
            lambda fit, y: np.mean((fit - y) ** 2),
        ),
        *_rows(
            "tumour",
            *(tumour["X"], tumour["y"], thirds.split(tumour["X"], tumour["y"])),
            lambda fit, y: 100 * np.mean((fit > 0.5) != y),
            binary=True,
            criterion="bic",
            n_steps=300,
        ),
    ]
    figures = ("held-out error", "terms", "criterion, all rows", "terms, all rows")
    print(table(["data", "method", *(h for f in figures for h in (f, "published"))], rows))


if __name__ == "__main__":
    main()
