"""Cross-validation of a path, beside scikit-learn's."""

import numpy as np
from sklearn.linear_model import OrthogonalMatchingPursuitCV

from benchmarks.datasets import synthetic
from benchmarks.workload import Case, Contender, Workload
from benchmarks.workloads.anytime import least_squares_answer
from jaxsel import AnytimeRegressor, PathCV


def _cross_validation(dtype, *, n, p, s, folds, steps):
    X, y = synthetic(n, p, s, dtype=dtype)
    fit = Contender(
        run=lambda: PathCV(AnytimeRegressor(rule="omp", max_steps=steps), cv=folds).fit(X, y),
        answer=lambda model: least_squares_answer(X, y, model.get_support(indices=True)),
    )
    peer = Contender(
        run=lambda: OrthogonalMatchingPursuitCV(cv=folds, max_iter=steps).fit(X, y),
        answer=lambda model: least_squares_answer(X, y, np.flatnonzero(model.coef_)),
    )
    return Case(
        input_bytes=X.nbytes,
        fit=fit,
        kernel=lambda: fit,  # PathCV has no kernel of its own
        peers={"scikit-learn": peer},
        floor_bytes=X.nbytes,
        floor_flops=n * p * p + (folds + 1) * steps * steps * p + n * steps * steps,
    )


WORKLOADS = [
    Workload(
        name="cv",
        shapes={
            "small": {"n": 500, "p": 50, "s": 5, "folds": 5, "steps": 10},
            "table": {"n": 5000, "p": 500, "s": 20, "folds": 10, "steps": 50},
            "accelerator": {"n": 40000, "p": 1000, "s": 50, "folds": 10, "steps": 100},
        },
        build=_cross_validation,
        targets={"scikit-learn": 4},
    )
]
