"""Small fits that between them use every option, for the tests of storage and plots."""

import dataclasses
import functools
import warnings
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import RepeatedKFold

import jaxsel

_rng = np.random.RandomState(0)  # its stream never changes, which the stored files rely on
X = pd.DataFrame(_rng.normal(size=(60, 5)), columns=list("abcde"))
REAL = (3 * X["a"] - 2 * X["c"] + _rng.normal(size=60)).to_numpy()
BINARY = np.where(REAL > 0, "spam", "ham")
CLASSES = np.array([3, 7, 9])[np.digitize(REAL, [-1.5, 1.5])]
COUNTS = _rng.poisson(np.exp(1 + REAL / 6))
TARGETS = np.column_stack([REAL, X["e"] - REAL / 3])
MIXED = X.assign(b=np.resize(["red", "green", "blue"], 60), d=X["d"].where(X["d"] < 1))
WIDE = X.assign(shop=[f"s{k}" for k in np.arange(60) % 35], day=pd.Timestamp("2020-01-01"))
ARRAY = X.to_numpy()
SPARSE = scipy.sparse.csr_array(np.where(np.abs(ARRAY) < 0.5, 0, ARRAY))
SEQUENCES = [X[:25], X[25:]], [BINARY[:25], BINARY[25:]]
GROUPS = {"first": ["a", "b"], ("second", 2): ["c"], 3: ["e", "d"]}
WILD = MIXED.assign(a=X["a"].where(X.index != 7, 99999))
SURVIVAL = np.column_stack([X["e"] < 0.8, np.ceil(10 * np.exp(-REAL / 4))])
GRADED = MIXED.assign(c=pd.cut(X["c"], [-9, -0.5, 0.5, 9], labels=["low", "mid", "high"]))
EXPOSURE = np.log(1 + np.arange(60) % 3)
AS_GIVEN = {"outliers": "keep", "weighting": "relative"}
FIXED = {"always": ["e"], "exclude": ["d"]}


@dataclasses.dataclass
class Recipe:
    """The arguments of a fit. Its name, up to a hyphen, is the estimator's."""

    X: Any
    y: Any
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    chunked: bool = False
    output: str | None = None
    offset: Any = None

    def offsets(self, rows=slice(None)):
        return {} if self.offset is None else {"offset": self.offset[rows]}


def recipe(X, y, *, chunked=False, output=None, offset=None, **options):
    return Recipe(X, y, options, chunked, output, offset)


RECIPES = {
    "AnytimeRegressor": recipe(MIXED, REAL, groups=GROUPS, costs=[1, 2.5, 4], missing="mean"),
    "AnytimeRegressor-options": recipe(
        X, REAL, rule="doubling", costs=[1, 2, 3, 4, 5], cost_exponent=0.5, budget=3.0,
        max_steps=3, ridge=0.1, fit_intercept=False, verbose=True, output="pandas", **FIXED,
    ),
    "AnytimeRegressor-setups": recipe(
        X, REAL, setups={"draw": ["a", "c"], "visit": ["c"]}, setup_costs={"draw": 5, "visit": 0.5}
    ),
    "AnytimeRegressor-targets": recipe(ARRAY, TARGETS, groups=[0, 0, 1, 1, 2], rule="omp"),
    "AnytimeRegressor-chunks": recipe(X, REAL, chunked=True, dtype="float32"),
    "AnytimeRegressor-additive": recipe(MIXED, REAL, model="additive", missing="mean"),
    "AnytimeRegressor-poisson": recipe(X, COUNTS, loss="poisson"),
    "AnytimeClassifier-additive": recipe(X, CLASSES, model="additive", groups=GROUPS),
    "AnytimeClassifier": recipe(X, BINARY, costs=pd.Series(range(1, 6), list("edcba"))),
    "AnytimeClassifier-setups": recipe(
        X, BINARY, setups={"draw": ["a", "c"]}, setup_costs={"draw": 5}, class_weight="balanced"
    ),
    "AnytimeClassifier-options": recipe(
        MIXED, CLASSES, groups=GROUPS, costs={"first": 2, ("second", 2): 1, 3: 4}, rule="single",
        cost_exponent=0.5, budget=3, max_steps=2, ridge=0.01, fit_intercept=False, always=["e"],
        exclude=["b"], missing="mean", dtype="float32", verbose=True,
    ),
    "FoBaRegressor": recipe(X, REAL, dtype=np.float32),
    "FoBaRegressor-options": recipe(
        MIXED, REAL, rule="objective", backward=False, tol=0.01, ridge=0.1, groups=GROUPS,
        fit_intercept=False, missing="mean", verbose=True, **FIXED,
    ),
    "FoBaRegressor-levels": recipe(WIDE, REAL, exclude=["day"]),
    "FoBaRegressor-poisson": recipe(SPARSE, COUNTS, loss="poisson", max_features=2),
    "FoBaRegressor-targets": recipe(ARRAY, TARGETS, loss=jaxsel.losses.Squared()),
    "FoBaRegressor-full": recipe(ARRAY, TARGETS, start="full", max_features=3),
    "FoBaClassifier-full": recipe(X, BINARY, start="full"),
    "AnytimeRegressor-layer": recipe(ARRAY, TARGETS, max_steps=4),
    "FoBaClassifier": recipe(X, CLASSES, max_features=2),
    "FoBaClassifier-options": recipe(
        MIXED, REAL > 0, rule="objective", backward=False, tol=0.01, ridge=0.1, groups=GROUPS,
        fit_intercept=False, missing="mean", dtype="float32", verbose=True, **FIXED,
    ),
    "FoBaRegressor-budget": recipe(
        X, REAL, costs=[1, 2, 3, 4, 5], setups={"draw": ["a", "b"]}, setup_costs={"draw": 2},
        budget=9.0,
    ),
    "FoBaClassifier-budget": recipe(
        X, BINARY, costs=[1, 2, 3, 4, 5], setups={"draw": ["a", "b"]}, setup_costs={"draw": 2},
        budget=9.0, class_weight="balanced",
    ),
    "FoBaCRF": recipe(*SEQUENCES, max_features=2),
    "FoBaCRF-options": recipe(
        *SEQUENCES, select="input", rule="objective", backward=False, tol=0.02, ridge=0.01,
        fit_intercept=False, dtype="float32", verbose=True, **FIXED,
    ),
    "FoBaCovariance": recipe(X.cumsum(axis=1), None, max_features=2),
    "FoBaCovariance-options": recipe(
        MIXED.assign(b=X["a"] + X["b"]), None, rule="objective", backward=False, tol=0.05,
        missing="mean", dtype="float32", verbose=True,
    ),
    "FoBaCovariance-known": recipe(
        X.cumsum(axis=1), None, max_features=2, always=[("e", "a")], exclude=np.array([[3, 4]])
    ),
    "SparseBoostRegressor": recipe(X, REAL, n_steps=200),
    "SparseBoostRegressor-spline": recipe(
        X, REAL, n_steps=20, learner=jaxsel.boosting.Spline(df=5)
    ),
    "SparseBoostRegressor-thin_plate": recipe(X, REAL, n_steps=10, learner="thin_plate"),
    "SparseBoostRegressor-stump": recipe(X, REAL, n_steps=20, learner="stump"),
    "SparseBoostRegressor-options": recipe(
        MIXED, REAL, method="best", learner=jaxsel.boosting.Linear(), criterion="fpe", n_steps=40,
        learning_rate=0.3, step=9, gamma=2.0, full_step=False, fit_intercept=False, missing="mean",
        dtype="float32", verbose=True, **FIXED,
    ),
    "SparseBoostRegressor-knots": recipe(
        ARRAY, REAL, method="l2", learner=jaxsel.boosting.ThinPlate(df=4, n_knots=8), n_steps=10
    ),
    "SparseBoostClassifier": recipe(X, BINARY, n_steps=200),
    "SparseBoostClassifier-weights": recipe(X, BINARY, n_steps=200, class_weight="balanced"),
    "SparseBoostClassifier-options": recipe(
        MIXED, CLASSES, method="l2", learner=jaxsel.boosting.Stump(max_bins=8), criterion="fpe",
        n_steps=20, learning_rate=0.3, step=9, gamma=0.5, full_step=False, fit_intercept=False,
        missing="mean", dtype="float32", verbose=True, **FIXED,
    ),
    "ETANAClassifier": recipe(X, BINARY),
    "ETANAClassifier-points": recipe(MIXED, CLASSES, solver="points", n_beliefs=32),
    "ETANAClassifier-adaptive": recipe(X, BINARY, model="naive_bayes", order="adaptive"),
    "ETANAClassifier-options": recipe(
        MIXED, BINARY, costs=[0.02, 0.01, 0.03], misclassification=[[0, 1], [3, 0]], bins=4,
        binning="uniform", groups=GROUPS, order=[("second", 2), "first"], solver="grid",
        prior={"spam": 0.4, "ham": 0.6}, resolution=20, max_features=2, mean_features=1.5,
        n_candidates=3, dtype="float32", verbose=True, **FIXED,
    ),
    "ETANAClassifier-chunks": recipe(ARRAY, CLASSES, order="error", chunked=True, n_beliefs=16),
    "ETANAClassifier-setups": recipe(
        X, BINARY, order="adaptive", setups={"draw": ["a", "c"]}, setup_costs={"draw": 0.02},
        class_weight={"spam": 2}, model="naive_bayes",
    ),
    "ETANAClassifier-kernel": recipe(MIXED, CLASSES, model="kernel", order="greedy"),
    "ETANAClassifier-kernel_adaptive": recipe(X, BINARY, model="kernel", order="adaptive"),
    "ETANAClassifier-auto": recipe(X, BINARY, model="auto"),
    "FETANAClassifier-setups": recipe(
        X, BINARY, setups={"draw": ["a", "c"]}, setup_costs={"draw": 0.02},
        class_weight="balanced", random_state=0,
    ),
    "FETANAClassifier": recipe(X, BINARY, random_state=0),
    "FETANAClassifier-options": recipe(
        MIXED, BINARY, costs=0.02, misclassification=np.array([[0, 1], [3, 0]]), bins=4,
        binning="rounded", groups=GROUPS, order="variance", prior="uniform", training="published",
        n_iterations=200, tol=1e-9, max_features=2, mean_features=1.5, n_candidates=3,
        random_state=1, dtype="float32", verbose=True, **FIXED,
    ),
    "AnytimeRegressor-wild": recipe(WILD, np.r_[-99999, REAL[1:]], missing="indicator"),
    "AnytimeRegressor-given": recipe(X, REAL, criterion="ebic", **AS_GIVEN),
    "AnytimeClassifier-given": recipe(X, BINARY, criterion=None, **AS_GIVEN),
    "FoBaRegressor-given": recipe(X, REAL, criterion="fdr", **AS_GIVEN),
    "FoBaClassifier-given": recipe(X, BINARY, criterion="fdr", **AS_GIVEN),
    "FoBaCRF-given": recipe(*SEQUENCES, **AS_GIVEN),
    "FoBaCovariance-given": recipe(X.cumsum(axis=1), None, **AS_GIVEN),
    "SparseBoostRegressor-given": recipe(X, REAL, **AS_GIVEN),
    "SparseBoostClassifier-given": recipe(X, CLASSES, **AS_GIVEN),
    "ETANAClassifier-wild": recipe(WILD, WILD["d"].isna().to_numpy() | (REAL > 2)),
    "ETANAClassifier-given": recipe(X, BINARY, **AS_GIVEN),
    "FETANAClassifier-given": recipe(X, BINARY, random_state=0, **AS_GIVEN),
    "PathCV": recipe(
        X, REAL, estimator=jaxsel.AnytimeRegressor(),
        cv=RepeatedKFold(n_splits=2, n_repeats=2, random_state=0),
    ),
    "PathCV-foba": recipe(
        MIXED, BINARY, estimator=jaxsel.FoBaClassifier(max_features=3, missing="mean"),
        cv=[(np.arange(40), np.arange(40, 60)), (list(range(20, 60)), list(range(20)))],
        choose="one_se", verbose=True,
    ),
    "PathCV-scoring": recipe(
        X, BINARY, estimator=jaxsel.AnytimeClassifier(), cv=2, scoring="roc_auc"
    ),
    "PathCV-boosting": recipe(ARRAY, REAL, estimator=jaxsel.SparseBoostRegressor(n_steps=40), cv=3),
    "PathCV-etana": recipe(X, BINARY, estimator=jaxsel.ETANAClassifier(resolution=20), cv=2),
    "AnytimeRegressor-cox": recipe(X, SURVIVAL, loss="cox", signs={"a": 1}),
    "AnytimeClassifier-signs": recipe(X, BINARY, model="additive", signs=pd.Series({"c": -1})),
    "FoBaRegressor-cox": recipe(X, SURVIVAL, loss="cox", offset=EXPOSURE),
    "FoBaRegressor-tweedie": recipe(X, COUNTS, loss=jaxsel.losses.Tweedie(1.2), offset=EXPOSURE),
    "FoBaRegressor-huber": recipe(GRADED, REAL, loss="huber", signs={"c": -1}, missing="mean"),
    "FoBaClassifier-signs": recipe(X, BINARY, signs=[1, 0, -1, 0, 0], offset=EXPOSURE),
    "SampleSplitting": recipe(
        GRADED, REAL, estimator=jaxsel.FoBaRegressor(missing="mean"), selection_share=0.4,
        random_state=0,
    ),
    "StabilitySelection": recipe(
        X, REAL, estimator=jaxsel.AnytimeRegressor(), n_subsamples=4,
        random_state=np.random.RandomState(0),
    ),
    "StabilitySelection-count": recipe(
        X, REAL, estimator=jaxsel.AnytimeRegressor(), n_subsamples=4, n_features_to_select=2,
        random_state=0,
    ),
    "StabilitySelection-options": recipe(
        MIXED, REAL, estimator=jaxsel.FoBaRegressor(missing="mean", **FIXED), max_features=2,
        n_subsamples=6, threshold=0.6, random_state=3, verbose=True,
    ),
}  # fmt: skip


@functools.cache
def fitted(name):
    own = RECIPES[name]
    model = getattr(jaxsel, name.split("-")[0])(**own.options)
    if own.output:
        model.set_output(transform=own.output)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=ConvergenceWarning)
        if own.chunked:
            return model.fit_chunks([(own.X[:30], own.y[:30]), (own.X[30:], own.y[30:])])
        return model.fit(own.X, own.y, **own.offsets())
