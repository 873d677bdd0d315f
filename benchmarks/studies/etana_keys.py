"""F-ETANA's held-out cost over ETANA's, across ten keys, on two folds."""

import numpy as np

from benchmarks.report import table
from benchmarks.studies.etana_accuracy import cross_validate, data
from jaxsel import ETANAClassifier, FETANAClassifier


def held_out_cost(model, X, y):
    error, _, cost, _ = cross_validate(model, X, y, n_folds=2)
    return error + cost


def main():
    rows = []
    for name in ("madelon", "mll", "lung_gordon", "dexter", "thyroid", "breast cancer"):
        X, y = data(name)
        exact = held_out_cost(ETANAClassifier(model="naive_bayes"), X, y)
        ratios = [held_out_cost(FETANAClassifier(random_state=k), X, y) / exact for k in range(10)]
        rows.append([name, exact, min(ratios), np.mean(ratios), max(ratios)])
    print(table(["data", "ETANA's cost", "F-ETANA over it: least", "mean", "most"], rows))


if __name__ == "__main__":
    main()
