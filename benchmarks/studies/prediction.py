"""Rows a second in batch, and the latency of one row."""

import functools

import numpy as np

from benchmarks.datasets import synthetic
from benchmarks.report import table
from benchmarks.timing import warm_time
from jaxsel import AnytimeRegressor, ETANAClassifier


def row(name, predict, X, next_decision):
    def seconds(call, repeats):
        call()
        return warm_time(call, repeats=repeats)

    batch, one = (functools.partial(predict, rows) for rows in (X, X[:1]))
    return [
        name,
        len(X) / seconds(batch, 5),
        1e3 * seconds(one, 200),
        1e3 * seconds(next_decision, 200),
    ]


def main():
    rows = []
    for p in (100, 2000):
        X, y = synthetic(52_000, p, 10)
        train, test, labels = X[:2000], X[2000:], y[:2000] > 0
        linear = AnytimeRegressor(max_steps=10, budget=10).fit(train, y[:2000])
        models = {"anytime, 10": linear}
        for name, kind in {"ETANA": "auto", "ETANA, naive Bayes": "naive_bayes"}.items():
            policy = ETANAClassifier(model=kind).fit(train, labels)
            models[f"{name}, {policy.decide(test).n_features.mean():.1f}"] = policy
        for name, model in models.items():
            known = {int(j): test[0, j] for j in np.asarray(model.order_[:2])}
            ask = functools.partial(model.next_decision, known)
            rows.append(row(f"{name} of {p} columns", model.predict, test, ask))
    print(
        table(
            ["Model, features read", "Rows a second", "One row (ms)", "`next_decision` (ms)"], rows
        )
    )


if __name__ == "__main__":
    main()
