"""Greedy paths beside lasso solvers, on dense tables and on sparse text.

Those fit another model, so the answers are compared on held-out rows, at about the same size. Each
peer gets X in the layout that suits it, outside the timing.
"""

import functools

import numpy as np
import scipy.sparse
from sklearn.linear_model import LogisticRegression

from benchmarks.datasets import load, synthetic
from benchmarks.workload import Answer, Case, Contender, Workload, shapes
from jaxsel import AnytimeRegressor, FoBaClassifier

_TEST_ROWS = 500
LA1 = (3204, 31472)


def _held_out(X, y, logistic, coef, intercept):
    z = X @ np.ravel(coef) + np.asarray(intercept).item()
    losses = np.logaddexp(0, z) - y * z if logistic else (z - y) ** 2
    return Answer(loss=float(losses.mean()), support=np.flatnonzero(coef).tolist())


def _path(dtype, *, logistic, n, p, s, steps):
    X, y = synthetic(n + _TEST_ROWS, p, s, dtype=dtype, logistic=logistic)
    answer = functools.partial(_held_out, X[n:], y[n:], logistic)
    X, y = X[:n], y[:n]
    by_columns = functools.cache(lambda: np.asfortranarray(X))

    def by_adelie():
        import adelie

        return adelie.grpnet(
            by_columns(),
            (adelie.glm.binomial if logistic else adelie.glm.gaussian)(y.astype(dtype)),
            exit_cond=lambda state: state.active_set_size >= steps,
            progress_bar=False,
        )

    ours = AnytimeRegressor(rule="omp", max_steps=steps)
    ours = FoBaClassifier(max_features=steps) if logistic else ours
    return Case(
        input_bytes=X.nbytes,
        fit=Contender(
            run=lambda: ours.fit(X, y), answer=lambda model: answer(model.coef_, model.intercept_)
        ),
        kernel=None,
        peers={
            "adelie": Contender(
                run=by_adelie,
                answer=lambda path: answer(path.betas[-1].toarray().ravel(), path.intercepts[-1]),
            )
        },
        floor_bytes=X.nbytes,
        floor_flops=2 * n * p * steps,
    )


def _log_counts(n, p, s):
    """Return words, and whether each document is of the commonest class."""
    if (n, p) == LA1:
        data = load("la1")
        order = np.random.default_rng(0).permutation(n)
        return data["X"].log1p()[order], (data["y"] == np.bincount(data["y"]).argmax())[order]
    rng = np.random.default_rng(0)
    words = (p ** rng.random((n, 100))).astype(np.int32) - 1  # by Zipf's law
    rows = np.repeat(np.arange(n, dtype=np.int32), 100)
    X = scipy.sparse.csr_array((np.ones(words.size), (rows, words.ravel())), (n, p)).log1p()
    z = X[:, :s] @ rng.normal(0, 2, s)
    return X, z + rng.logistic(size=n) > np.median(z)


def _text(dtype, *, n, p, s):
    X, y = _log_counts(n, p, s)
    X, y, n = X.astype(dtype), y.astype(int), n - n // 5
    answer = functools.partial(_held_out, X[n:], y[n:], True)
    X, y = X[:n], y[:n]

    def by_liblinear(C):
        return LogisticRegression(l1_ratio=1, solver="liblinear", C=C, random_state=0).fit(X, y)

    @functools.cache  # so only the first call, which is not timed, searches
    def penalty():
        low, high = 1e-3, 10
        for _ in range(16):  # to the least C that keeps s words
            middle = np.sqrt(low * high)
            is_enough = np.count_nonzero(by_liblinear(middle).coef_) >= s
            low, high = (low, middle) if is_enough else (middle, high)
        return high

    def of_model(model):
        return answer(model.coef_, model.intercept_)

    return Case(
        input_bytes=X.data.nbytes + X.indices.nbytes,
        fit=Contender(run=lambda: FoBaClassifier(max_features=s).fit(X, y), answer=of_model),
        kernel=None,
        peers={"liblinear": Contender(run=lambda: by_liblinear(penalty()), answer=of_model)},
        floor_bytes=s * X.data.nbytes,
        floor_flops=n * s**3 / 3,
    )


def _path_workload(name, logistic, *sizes):
    return Workload(
        name=name,
        shapes=shapes("n p s steps", *sizes),
        build=functools.partial(_path, logistic=logistic),
        grows=False,  # `omp-wide` and `foba-logistic` show that
    )


WORKLOADS = [
    _path_workload(
        "path", False, *[(200, 500, 10, 10), (2000, 20000, 100, 100), (5000, 20000, 100, 100)]
    ),
    _path_workload(
        "logistic-path", True, *[(400, 200, 4, 4), (2000, 2000, 20, 20), (20000, 2000, 20, 20)]
    ),
    _path_workload(
        "logistic-path-wide",
        True,
        *[(400, 1000, 4, 4), (2000, 20000, 20, 20), (5000, 20000, 20, 20)],
    ),
    Workload(
        name="text",
        shapes=shapes("n p s", (1000, 500, 5), (*LA1, 40), (50000, 100000, 40)),
        build=_text,
        grows=False,
    ),
]
