"""What refitting on slightly different shapes costs, with and without JAX's disk cache."""

import json
import os
import subprocess
import sys
import tempfile

import jaxsel
from benchmarks.datasets import synthetic
from benchmarks.report import table
from benchmarks.timing import timed

SHAPES = {
    "first call": (1000, 200),
    "1% fewer rows": (990, 200),
    "20% fewer rows": (800, 200),
    "one column fewer": (1000, 199),
}
MODELS = {
    "AnytimeRegressor": {"max_steps": 20},
    "FoBaClassifier": {"max_features": 10},
    "SparseBoostRegressor": {},
    "ETANAClassifier": {},
}


def fit_times(name):
    X, y = synthetic(1000, 200, 10, logistic=name.endswith("Classifier"))
    model = getattr(jaxsel, name)(**MODELS[name])
    return [timed(lambda n=n, p=p: model.fit(X[:n, :p], y[:n]))[0] for n, p in SHAPES.values()]


def in_new_process(name, cache):
    settings = {
        "JAX_COMPILATION_CACHE_DIR": cache,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [sys.executable, "-m", __spec__.name, name]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def main():
    rows = []
    for name in MODELS:
        with tempfile.TemporaryDirectory() as cache:
            rows.append([f"`{name}`", *in_new_process(name, cache), in_new_process(name, cache)[0]])
    print(table(["Seconds", *SHAPES, "first call, disk cache"], rows))


if __name__ == "__main__":
    print(json.dumps(fit_times(sys.argv[1]))) if sys.argv[1:] else main()
