"""Every family on sparse text data: held-out accuracy, time and peak memory of a first fit."""

import argparse
import concurrent.futures
import multiprocessing
import time

import numpy as np
import scipy.sparse
import sklearn.base

import jaxsel
from benchmarks.datasets import load
from benchmarks.report import table
from benchmarks.timing import peak_host_bytes

MODELS = {
    "anytime, least squares": lambda: jaxsel.AnytimeRegressor(max_steps=50),
    "anytime, logistic": lambda: jaxsel.AnytimeClassifier(rule="omp", max_steps=50),
    "FoBa, least squares": lambda: jaxsel.FoBaRegressor(max_features=50),
    "FoBa, logistic": lambda: jaxsel.FoBaClassifier(max_features=50, rule="gradient"),
    "boosting": lambda: jaxsel.SparseBoostRegressor(n_steps=50),
    "ETANA": lambda: jaxsel.ETANAClassifier(model="naive_bayes"),
    "F-ETANA": lambda: jaxsel.FETANAClassifier(random_state=0),
}


def text_like(n, p=1_355_191, words_a_row=450, n_telling=200, seed=0):
    """Return documents of Zipf-distributed words, labelled by a logistic model of common ones."""
    rng = np.random.default_rng(seed)
    X = scipy.sparse.vstack(
        [_documents(rng, len(rows), p, words_a_row) for rows in np.array_split(range(n), 20)]
    )
    telling = X[:, rng.choice(2000, n_telling, replace=False)]
    score = telling @ (rng.choice([-1, 1], n_telling) * rng.exponential(size=n_telling))
    y = score - np.median(score) > rng.logistic(size=n)
    return X[:, rng.permutation(p)], y.astype(int)


def _documents(rng, n, p, length):
    # One word in twelve repeats an earlier one of its document.
    draws = length * 109 // 100
    words = (30 * (p / 30 + 1) ** rng.random(n * draws) - 30).astype(np.int32)
    rows = np.repeat(np.arange(n, dtype=np.int32), draws)
    return scipy.sparse.csr_array((np.ones(n * draws), (rows, words)), shape=(n, p))


def split(name):
    """Return X, y, X_test and y_test."""
    if name == "dexter":
        data = load(name)
        return data["X"], data["y"], data["X_test"], data["y_test"]
    if name == "la1":
        data = load(name)
        X, y = data["X"], data["y"]
        train, test = np.split(np.random.default_rng(0).permutation(len(y)), [len(y) * 3 // 4])
        return X[train], y[train], X[test], y[test]
    X, y = text_like(22000)
    return X[:20000], y[:20000], X[20000:], y[20000:]


def measure(data, model_name):
    """Fit once, compilation included. Regressors fit the indicator of the largest class."""
    X, y, X_test, y_test = split(data)
    model = MODELS[model_name]()
    is_regressor = sklearn.base.is_regressor(model)
    if is_regressor:
        largest = np.bincount(y).argmax()
        y, y_test = (y == largest).astype(float), y_test == largest
    start, cpu_start = time.perf_counter(), time.process_time()
    model.fit(X, y)
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    predicted = model.predict(X_test) > 0.5 if is_regressor else model.predict(X_test)
    return [
        f"{data} ({X.shape[0]} x {X.shape[1]}, {X.nnz} entries)",
        model_name,
        len(np.unique(y)),
        int(model.support_.sum()),
        float(np.mean(predicted == y_test)),
        seconds,
        cpu_seconds,
        peak_host_bytes() / 1e9,
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = ["dexter", "la1", "text-like"]
    parser.add_argument("--data", nargs="+", choices=names, default=names)
    parser.add_argument("--models", nargs="+", choices=list(MODELS), default=list(MODELS))
    options = parser.parse_args()
    header = ["Data", "Model", "Classes", "Features", "Accuracy", "Seconds", "CPU s", "Peak GB"]
    print(table(header, []))
    # A process for each fit, since peak memory never falls.
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        for data in options.data:
            for model in options.models:
                row = pool.submit(measure, data, model).result()
                print(table(header, [row]).splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
