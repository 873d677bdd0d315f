"""FoBa's estimators share their programs, and neither padding nor growth changes an answer."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import GridSearchCV

from jaxsel import FoBaClassifier, FoBaCovariance, FoBaCRF, FoBaRegressor, PathCV, Status, foba
from jaxsel.fitters import search
from jaxsel.foba import fitting


def problem(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    return X, X[:, [0, 2, -1]] @ [1.0, -0.7, 0.5] + rng.normal(size=n)


def assert_same_path(found, expected):
    """Compare all that two paths say, whatever room each has to spare."""

    def contents(path):
        moves, sizes = int(path.n_steps), range(min(len(found.loss), len(expected.loss)))
        yield from (path.params, path.support, path.value, path.status, path.order[: path.size])
        yield from (path.actions[:moves], path.moved[:moves], path.values[: moves + 1])
        for size in sizes:
            model = path.model(size)
            yield from (model.dense(len(path.support)), model.free)
            yield from (path.loss[size], path.criterion[size])

    for own, other in zip(contents(found), contents(expected), strict=True):
        np.testing.assert_allclose(own, other, rtol=1e-6, atol=1e-7, strict=True)


@pytest.mark.exhaustive
def test_a_grid_search_compiles_one_set_of_programs(compilations):
    X, y = load_breast_cancer(return_X_y=True)
    FoBaClassifier(max_features=5).fit(X, y).predict(X[:114])
    compilations.clear()
    GridSearchCV(FoBaClassifier(), {"max_features": range(1, 9)}, error_score="raise").fit(X, y)
    assert compilations == []


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("kind", [FoBaRegressor, FoBaClassifier])
def test_small_tables_share_their_programs(kind, compilations):
    for i, (n, p) in enumerate([(200, 10), (90, 7), (540, 29), (1024, 32)]):
        X, y = problem(n, p)
        groups = np.arange(p) // (2 + i)
        model = kind(max_features=1 + i, ridge=0.1 + i, groups=groups, always=np.arange(p) <= i)
        compilations.clear()
        model.fit(X, y > 0)
        assert i == 0 or compilations == []


@pytest.mark.exhaustive
def test_cross_validation_shares_its_programs(compilations):
    FoBaRegressor(max_features=2, ridge=0.5).fit(*problem(50, 4))  # as the last refit, on all rows
    for i, (n, p) in enumerate([(200, 10), (330, 17)]):
        compilations.clear()
        PathCV(FoBaRegressor(max_features=4 + i, ridge=0.1 + i)).fit(*problem(n, p))
    assert compilations == []


@pytest.mark.exhaustive
def test_edges_and_weights_are_limited_by_data(compilations):
    X, y = problem(100, 5)
    for count in (2, 5):
        compilations.clear()
        graph = FoBaCovariance(max_features=count).fit(X)
        chain = FoBaCRF(max_features=count).fit([X[:50], X[50:]], [y[:50] > 0, y[50:] > 0])
        assert graph.path_.loss.shape == chain.path_.loss.shape == (count + 1,)
    assert compilations == []
    assert_same_path(graph.path_, foba.fit(X, loss="log_det", max_features=5))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("loss", "n", "p", "options"),
    [
        ("squared", 1024, 32, {}),
        ("squared", 1025, 33, {"max_features": 5, "always": [1], "exclude": [2]}),
        ("squared", 80, 9, {"tol": 0.01, "rule": "objective", "groups": np.arange(9) // 2}),
        ("logistic", 150, 7, {"max_features": 2, "always": [6], "groups": np.arange(7) // 2}),
        ("logistic", 20, 30, {"max_features": 7}),
    ],
)
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_padding_changes_no_answer(loss, n, p, options):
    X, y = problem(n, p)
    kind, y = (FoBaRegressor, y) if loss == "squared" else (FoBaClassifier, 1.0 * (y > 0))
    assert_same_path(kind(**options).fit(X, y).path_, foba.fit(X, y, loss=loss, **options))


@pytest.mark.exhaustive
def test_padding_changes_no_charge_for_a_category():
    X, y = problem(200, 3)
    level = np.arange(200) % 4
    frame, y = pd.DataFrame(X).assign(kind=pd.Categorical(level)).rename(columns=str), y + level
    expected = foba.fit(
        np.c_[X, np.eye(4)[level]], y, groups=[0, 1, 2, 3, 3, 3, 3], categories=[-1] * 3 + [0] * 4
    )
    assert_same_path(FoBaRegressor().fit(frame, y).path_, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("loss", "options"), [("squared", {"route": "blocks", "ridge": 0.01}), ("logistic", {})]
)
def test_a_full_buffer_grows_and_the_run_goes_on(loss, options, monkeypatch):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(400, 12))
    X[:, 6] = X[:, :2].sum(axis=1) + 0.5 * X[:, 6]  # comes in first, and is removed later
    y = X[:, :6] @ [2, 2, 1, 1, 1, 1] + rng.normal(size=400)
    X[0, 2:6] = 300  # wild values, which only a trial sees through
    y = y if loss == "squared" else 1.0 * (y > 0)
    roomy = foba.fit(X, y, loss=loss, **options)

    starts, run = [], search.run

    def watched(method, progress):
        starts.append(method.earlier and int(method.earlier.result.size))
        return run(method, progress=progress)

    monkeypatch.setattr(fitting, "_FIRST_ROOM", 3)
    monkeypatch.setattr(search, "run", watched)
    grown = foba.fit(X, y, loss=loss, **options)
    assert starts == [None, 3] and grown.status == Status.CRITERION
    assert_same_path(grown, roomy)
