"""Cross-validation of a path beside scikit-learn's, and stability selection beside abess."""

import numpy as np
from sklearn.linear_model import LogisticRegression, OrthogonalMatchingPursuitCV
from sklearn.metrics import log_loss
from sklearn.model_selection import RepeatedStratifiedKFold
from sklearn.preprocessing import scale

from benchmarks.datasets import load, synthetic
from benchmarks.workload import Answer, Case, Contender, Workload, shapes
from benchmarks.workloads.anytime import fitted_answer, least_squares_answer
from jaxsel import AnytimeRegressor, FoBaClassifier, PathCV, StabilitySelection

LUNG_GORDON = (181, 12533)


def _cross_validation(dtype, *, n, p, s, folds, steps):
    X, y = synthetic(n, p, s, dtype=dtype)
    fit = Contender(
        run=lambda: PathCV(AnytimeRegressor(rule="omp", max_steps=steps), cv=folds).fit(X, y),
        answer=lambda model: fitted_answer(y, model.predict(X), model.get_support(True)),
    )
    peer = Contender(
        run=lambda: OrthogonalMatchingPursuitCV(cv=folds, max_iter=steps).fit(X, y),
        answer=lambda model: least_squares_answer(X, y, np.flatnonzero(model.coef_)),
    )
    return Case(
        input_bytes=X.nbytes,
        fit=fit,
        kernel=None,
        peers={"scikit-learn": peer},
        floor_bytes=X.nbytes,
        floor_flops=n * p * p + (folds + 1) * steps * steps * p + n * steps * steps,
    )


def _stability(dtype, *, n, p, s, halves):
    if (n, p) == LUNG_GORDON:
        data = load("lung_gordon")
        X, y = scale(data["X"]).astype(dtype), data["y"]
    else:
        X, y = synthetic(n, p, s, dtype=dtype, logistic=True)

    def answer(frequency):
        """Judge the s most frequent features by one and the same ridge logistic model."""
        support = np.sort(np.argsort(-frequency, kind="stable")[:s])
        model = LogisticRegression().fit(X[:, support], y)
        return Answer(
            loss=log_loss(y, model.predict_proba(X[:, support])), support=support.tolist()
        )

    def by_abess():
        import abess

        splits = RepeatedStratifiedKFold(n_splits=2, n_repeats=halves // 2, random_state=0)
        model = abess.LogisticRegression(support_size=[s], thread=0)
        return sum(model.fit(X[rows], y[rows]).coef_ != 0 for rows, _ in splits.split(X, y))

    options = {"max_features": s, "n_subsamples": halves, "random_state": 0}
    return Case(
        input_bytes=X.nbytes,
        fit=Contender(
            run=lambda: StabilitySelection(FoBaClassifier(), **options).fit(X, y),
            answer=lambda model: answer(model.frequency_),
        ),
        kernel=None,
        peers={"abess": Contender(run=by_abess, answer=answer)},
        # At each step, one product gives the gradients of all the halves.
        floor_bytes=2 * s * X.nbytes,
        floor_flops=2 * s * halves * n * p,
    )


WORKLOADS = [
    Workload(
        name="cv",
        shapes=shapes(
            "n p s folds steps",
            (500, 50, 5, 5, 10),
            (5000, 500, 20, 10, 50),
            (40000, 1000, 50, 10, 100),
        ),
        build=_cross_validation,
    ),
    Workload(
        name="stability",
        shapes=shapes(
            "n p s halves", (200, 50, 3, 10), (*LUNG_GORDON, 10, 100), (1000, 10000, 10, 100)
        ),
        build=_stability,
        grows=False,
    ),
]
