"""Time and peak memory of each learner at a large size, each in a process of its own.

Pass the names of learners to run only those.
"""

import concurrent.futures
import multiprocessing
import resource
import sys
import time

import numpy as np
import scipy.sparse

from benchmarks.report import table
from jaxsel.estimators.boosting import SparseBoostRegressor

JOBS = {
    "spline": (20000, 50, 500),
    "stump": (20000, 50, 500),
    "thin_plate": (2000, 20, 500),
    "linear": (20000, 1_355_191, 50),
}


def _friedman(n, p, rng):
    X = rng.random((n, p))
    a, b, c, d, e = X.T[:5]
    mean = 10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e
    return X, mean + rng.standard_normal(n)


def _word_counts(n, p, rng, words_a_row=600):
    words = (p ** rng.random(n * words_a_row)).astype(np.int32) - 1  # Zipf's law
    rows = np.repeat(np.arange(n, dtype=np.int32), words_a_row)
    X = scipy.sparse.csr_array((np.ones(len(words)), (rows, words)), shape=(n, p))
    return X, X[:, 100:120] @ rng.choice([-1.0, 1.0], 20) + rng.standard_normal(n)


def measure(learner):
    n, p, steps = JOBS[learner]
    X, y = (_word_counts if learner == "linear" else _friedman)(n, p, np.random.default_rng(0))
    wall, cpu = time.perf_counter(), time.process_time()
    model = SparseBoostRegressor(learner=learner, n_steps=steps, criterion=None).fit(X, y)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    data = f"{n} x {p}" + (f", {X.nnz} entries" if learner == "linear" else "")
    return [learner, data, len(model.df_path_) - 1, model.score(X, y), wall, cpu, peak]


def main(learners):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        rows = list(pool.map(measure, learners or JOBS))
    header = ["learner", "data", "steps", "training R2", "seconds", "CPU seconds", "peak GB"]
    print(table(header, rows))


if __name__ == "__main__":
    main(sys.argv[1:])
