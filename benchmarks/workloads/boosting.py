"""Linear boosting stopped by gMDL, beside R's mboost; and splines beside boosted trees."""

import pathlib
import shutil
import subprocess
import tempfile
import warnings

import jax
import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning

from benchmarks.datasets import synthetic
from benchmarks.workload import Answer, Case, Contender, Workload, shapes
from jaxsel import SparseBoostRegressor, boosting

_TEST_ROWS = 500
_MISSING_PACKAGE = 3
_SCRIPT = f"""
if (!suppressMessages(require(mboost, quietly = TRUE))) quit(status = {_MISSING_PACKAGE})
given <- commandArgs(trailingOnly = TRUE)
size <- as.integer(given[2:4])
data <- matrix(readBin(given[1], "double", size[1] * (size[2] + 1)), size[1], byrow = TRUE)
y <- data[, 1]
X <- data[, -1]
colnames(X) <- seq_len(size[2]) - 1
start <- proc.time()[["elapsed"]]
model <- glmboost(X, y, offset = 0, center = FALSE, control = boost_control(mstop = size[3]))
scores <- AIC(model, method = "gMDL")
seconds <- proc.time()[["elapsed"]] - start
best <- mstop(scores)
gmdl <- format(attr(scores, "AIC")[best], digits = 15)
cat(seconds, best, gmdl, coef(model[best], which = seq_len(size[2])))
"""


def mboost(X, y, n_steps):
    """Run glmboost on centred data; return its seconds, stopping step, gMDL and coefficients."""
    if shutil.which("Rscript") is None:
        raise ImportError("Rscript is not on PATH")
    with tempfile.TemporaryDirectory() as folder:
        script, file = pathlib.Path(folder, "boost.R"), pathlib.Path(folder, "data")
        script.write_text(_SCRIPT)
        data = np.column_stack([y, X]).astype(float)
        (data - data.mean(axis=0)).tofile(file)
        command = ["Rscript", script, file, *map(str, (*X.shape, n_steps))]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode == _MISSING_PACKAGE:
        raise ImportError("R has no mboost")
    if done.returncode:
        raise RuntimeError(f"mboost failed: {done.stderr}")
    seconds, step, gmdl, *coef = done.stdout.split()
    return float(seconds), int(step), float(gmdl), np.array(coef, float)


def _boost(dtype, method, *, n, p, s, steps):
    X, y = synthetic(n + _TEST_ROWS, p, s, dtype=dtype)
    X, y, X_test, y_test = X[:n], y[:n], X[n:], y[n:]
    options = {"method": method, "n_steps": steps, "criterion": "gmdl"}  # as mboost has it

    def answer(step, gmdl, coef):
        residual = y_test - y.mean() - (X_test - X.mean(axis=0)[None]) @ coef
        support = [*map(str, np.flatnonzero(coef)), f"step {step}"]  # so the stops must agree too
        return Answer(loss=float(np.mean(residual**2)), support=support, criterion=gmdl)

    def answer_of(path):
        step = int(path.best_step)
        return answer(step, float(path.criterion[step]), np.asarray(path.coefficients()))

    def fit():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", ConvergenceWarning)  # the steps are the workload's
            return SparseBoostRegressor(**options).fit(X, y)

    def kernel():
        data = jax.device_put((X, y))
        return Contender(run=lambda: boosting.fit(*data, **options), answer=answer_of)

    peer = Contender(
        run=lambda: mboost(X, y, steps),
        answer=lambda result: answer(*result[1:]),
        same_algorithm=method == "l2",
        seconds=lambda result: result[0],
    )
    # How many columns become active depends on the data; the s true ones always do.
    return Case(
        input_bytes=X.nbytes,
        fit=Contender(
            run=fit,
            answer=lambda model: answer_of(model.path_),
        ),
        kernel=kernel,
        peers={"mboost": peer},
        floor_bytes=X.nbytes + steps * p * X.itemsize,
        floor_flops=2 * s * p * (n + (steps if method == "sparse" else 0)),
    )


def _curves(dtype, *, n, p):
    X = synthetic(n + _TEST_ROWS, p, 1, dtype=dtype)[0]
    first, second, third = X[:, [0, p // 2, p - 1]].T
    noise = np.random.default_rng(1).normal(0, 0.7, len(X))
    y = (np.sin(2 * first) + second**2 / 2 + np.abs(third) + noise).astype(dtype)

    def contender(model):
        return Contender(
            run=lambda: model.fit(X[:n], y[:n]),
            answer=lambda model: Answer(loss=float(np.mean((y[n:] - model.predict(X[n:])) ** 2))),
        )

    return Case(
        input_bytes=X[:n].nbytes,
        fit=contender(SparseBoostRegressor(learner="spline")),
        kernel=None,
        peers={"scikit-learn": contender(HistGradientBoostingRegressor(random_state=0))},
        floor_bytes=16 * X[:n].nbytes,  # a basis of 16 functions for each column, read once
        floor_flops=2 * n * p * 16**2,
    )


def _workload(name, method):
    return Workload(
        name=name,
        shapes=shapes(
            "n p s steps", (200, 200, 5, 400), (2000, 2000, 20, 1000), (10000, 20000, 40, 2000)
        ),
        build=lambda dtype, **shape: _boost(dtype, method, **shape),
    )


WORKLOADS = [
    _workload("boost", "l2"),
    _workload("boost-sparse", "sparse"),
    Workload(
        name="boost-splines",
        shapes=shapes("n p", (300, 10), (2000, 200), (10000, 500)),
        build=_curves,
    ),
]
