import itertools

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.optimize
import statsmodels.api as sm
from scipy.special import expit
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LinearRegression

from jaxsel import AnytimeClassifier, AnytimeRegressor, FoBaClassifier, FoBaRegressor, anytime, foba
from jaxsel.solvers.signs import allowed_gradient

N, P = 120, 8
SIGNS = np.array([1, 1, 1, -1, -1, 1, 1, -1.0])


def problem(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(N, P)) + 1.5 * rng.normal(size=(N, 1))
    return X, X @ rng.normal(size=P) + rng.normal(size=N)


def nnls(X, y, columns):
    columns, coef = list(columns), np.zeros(P)
    weights, norm = scipy.optimize.nnls(((X - X.mean(axis=0)) * SIGNS)[:, columns], y - y.mean())
    coef[columns] = weights * SIGNS[columns]
    return coef, norm


@pytest.mark.exhaustive
@pytest.mark.parametrize("rule", ["fr", "auto"])
def test_every_prefix_is_nnls_and_the_last_is_that_of_all_columns(rule):
    for X, y in map(problem, range(12)):
        path = anytime.fit(X, y, signs=SIGNS, rule=rule)
        order = path.order[: path.n_steps].tolist()
        for step in range(1, len(order) + 1):
            np.testing.assert_allclose(
                path.coefficients(step), nnls(X, y, order[:step])[0], 0, 1e-7
            )
            norms = [nnls(X, y, {*order[: step - 1], j})[1] for j in range(P)]
            assert norms[order[step - 1]] == pytest.approx(min(norms)) or (
                rule == "auto" and step > 1
            )
        np.testing.assert_allclose(path.coefficients(), nnls(X, y, range(P))[0], atol=1e-7)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"start": "full"}, {"rule": "objective"}], ids=str)
def test_foba_holds_nnls_on_its_support_and_no_column_at_zero(options):
    n_best = 0
    for X, y in map(problem, range(12)):
        path = foba.fit(X, y, signs=SIGNS, max_features=3, **options)
        coef, norm = nnls(X, y, np.flatnonzero(path.support))
        np.testing.assert_allclose(path.params, coef, atol=1e-7)
        np.testing.assert_array_equal(path.support, coef != 0)
        n_best += norm < 1.000001 * min(
            nnls(X, y, own)[1] for own in itertools.combinations(range(P), 3)
        )
    assert n_best >= 8


def test_a_group_is_scored_by_its_gain_within_the_signs():
    X, y = problem(0)
    Z, y = X - X.mean(axis=0), y - y.mean()
    allowed = np.asarray(allowed_gradient(-Z.T @ y[:, None], SIGNS, Z.T @ Z))[:, 0]
    gain = allowed @ np.linalg.solve(Z.T @ Z, allowed)
    assert gain == pytest.approx(y @ y - nnls(X, y, range(P))[1] ** 2, rel=1e-3)


@pytest.mark.exhaustive
def test_a_logistic_model_meets_the_conditions_of_a_constrained_minimum():
    X, z = problem(3)
    y = np.random.default_rng(0).random(N) < expit(z / 2)
    model = FoBaClassifier(signs=SIGNS, always=range(P), ridge=0).fit(X, y)
    used = model.coef_[0] != 0
    assert 0 < used.sum() < P and np.all(model.coef_ * SIGNS[None] >= 0)
    peer = sm.Logit(1.0 * y, sm.add_constant(X[:, used])).fit(disp=0)
    np.testing.assert_allclose(model.coef_[0, used], peer.params[1:], rtol=1e-6)
    assert np.all((SIGNS * (X.T @ (peer.predict() - y)))[~used] > 0)


@pytest.mark.exhaustive
def test_curves_are_monotone_and_follow_a_monotone_truth():
    rng = np.random.default_rng(0)
    X = rng.uniform(-2, 2, size=(600, 3))
    truth = np.tanh(4 * X[:, 0]) - np.maximum(X[:, 1], 0) ** 2
    y = truth + np.sin(3 * X[:, 2]) / 2 + rng.normal(size=600) / 4
    model = AnytimeRegressor(model="additive", signs=[1, -1, 1]).fit(X, y)
    grid = np.r_[-1e6, np.linspace(-3, 3, 500), 1e6]
    effects = model.effects(np.tile(grid[:, None], 3))
    for column, effect in effects.items():
        assert np.all(np.diff(effect) * [1, -1, 1][column] >= -1e-12)
    fitted = model.effects(X)
    assert np.std(fitted[0] + fitted[1] - truth) < 0.1


@pytest.mark.exhaustive
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_an_ordered_category_is_an_isotonic_regression(library):
    rng, names = np.random.default_rng(0), ["none", "mild", "moderate", "severe", "critical"]
    grade = rng.integers(5, size=N)
    y, cells = np.array([0, 2, 1, 3, 5])[grade] + rng.normal(size=N), np.array(names)[grade]
    declared = ["unused", *names[:2], "skipped", *names[2:]]
    if library == "pandas":
        X = pd.DataFrame({"grade": pd.Categorical(cells, declared, ordered=True)})
    else:
        X = pl.DataFrame({"grade": pl.Series(cells, dtype=pl.Enum(declared))})
    model = FoBaRegressor(signs={"grade": 1}).fit(X, y)
    np.testing.assert_allclose(model.predict(X), IsotonicRegression().fit_transform(grade, y))
    assert model.coefficient_table()["level"] == [None, *names[1:]]


FRAME = pd.DataFrame({"age": problem(0)[1], "town": np.resize(list("abc"), N)})


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (FoBaRegressor(signs={"town": 1}), "'town', an unordered category"),
        (FoBaRegressor(signs={"agee": 1}), "did you mean 'age'"),
        (FoBaRegressor(signs={"age": 2}), r"must be \+1, -1"),
        (FoBaRegressor(signs={"age": 1, 0: -1}), "two different signs"),
        (FoBaRegressor(signs=[1]), "there are 2 columns"),
        (AnytimeClassifier(signs={"age": 1}), "two classes"),
        (AnytimeRegressor(signs={"age": 1}, model=LinearRegression()), "would ignore"),
    ],
)
def test_bad_signs_are_named(model, words):
    with pytest.raises(ValueError, match=words):
        model.fit(FRAME, np.arange(N) % 3)
