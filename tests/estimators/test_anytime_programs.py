"""Anytime estimators share their programs, and the padding that allows it changes no answer."""

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from jaxsel import AnytimeClassifier, AnytimeRegressor, PathCV, StabilitySelection, anytime
from jaxsel.losses import Logistic, Squared


def table(n, p, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p)) + rng.normal(size=(n, 1)) / 2
    return X, X @ (rng.normal(size=p) / np.arange(1, p + 1)) + rng.normal(size=n)


def with_levels(n, n_levels):
    """Return a frame whose category has rare levels, so that each fold misses some."""
    X, y = table(n, 4, n_levels)
    level = np.arange(n) % 3
    level[:: n // (n_levels - 3)][: n_levels - 3] = np.arange(3, n_levels)
    return pd.DataFrame(X, columns=list("abcd")).assign(kind=level.astype(str)), y + (level == 1)


@pytest.mark.slow
def test_twenty_shapes_need_few_programs(compilations):
    rng, counts = np.random.default_rng(0), []
    for n, p in zip(np.linspace(200, 540, 20, dtype=int), range(10, 30), strict=True):
        groups = rng.permutation(p) % rng.integers(p // 2, p)
        steps = int(rng.integers(2, groups.max() + 2))
        model = AnytimeRegressor(groups=groups, max_steps=steps).fit(*table(n, p))
        assert len(model.order_) == steps
        counts.append(len(compilations))
    assert counts[0] == counts[-1] <= 12


@pytest.mark.exhaustive
@pytest.mark.parametrize("criterion", ["fdr", None])
def test_classifiers_share_their_programs(criterion, compilations):
    for n, p, steps in [(200, 6, 2), (333, 9, None), (90, 30, 3)]:
        X, y = table(n, p)
        AnytimeClassifier(criterion=criterion, max_steps=steps, costs=np.arange(1, p + 1)).fit(
            X, y > 0
        )
        if n == 200:
            compilations.clear()
    assert compilations == []


@pytest.mark.exhaustive
def test_more_rows_do_not_compile_the_loop_again(compilations):
    AnytimeRegressor().fit(*table(1500, 40))
    compilations.clear()
    AnytimeRegressor().fit(*table(3000, 41))
    assert set(compilations) <= {"jit(_measure)", "jit(_sample)", "jit(gram)"}


@pytest.mark.slow
@pytest.mark.parametrize("encoded", [False, True])
def test_folds_with_other_levels_share_their_programs(encoded, compilations):
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    steps = [make_column_transformer((encoder, ["kind"]), remainder="passthrough")] * encoded
    model = make_pipeline(*steps, AnytimeRegressor(missing="mean"))
    X, y = with_levels(200, 5)
    model.fit(X, y).predict(X[:1])
    compilations.clear()
    assert cross_val_score(model, *with_levels(240, 8), cv=4, error_score="raise").min() > 0
    assert compilations == []


@pytest.mark.slow
def test_path_cv_takes_its_options_as_data(compilations):
    PathCV(AnytimeRegressor(criterion=None, ridge=0.1)).fit(*table(200, 10))
    compilations.clear()
    for options in [{"ridge": 0.5}, {"ridge": 2, "max_steps": 3}, {"ridge": 1e-3, "budget": 4}]:
        search = PathCV(AnytimeRegressor(criterion=None, **options)).fit(*table(310, 12))
        assert search.points_[-1] == options.get("max_steps", options.get("budget", 12))
    assert compilations == []


@pytest.mark.slow
def test_stability_selection_serves_other_shapes(compilations):
    selector = StabilitySelection(AnytimeRegressor(), max_features=2, n_subsamples=4)
    selector.fit(*table(200, 10))
    compilations.clear()
    assert selector.fit(*table(310, 12)).frequency_.sum() == 2
    assert compilations == []


def test_predictions_compile_nothing(compilations):
    X, y = table(600, 30)
    model = AnytimeRegressor().fit(X, y)
    compilations.clear()
    for n, budget in zip((1, 17, 200, 600), (0, 5, 20, 30), strict=True):
        coef, intercept = model.path_.coef[budget], model.path_.centred_intercept[budget]
        expected = (X[:n, model.path_.columns] - model.path_.centre) @ coef + intercept
        np.testing.assert_allclose(model.predict(X[:n], budget=budget), expected, atol=1e-10)
    assert compilations == []


def assert_same_path(padded, direct):
    count = int(direct.n_steps)
    assert (padded.n_steps, padded.status) == (count, direct.status)
    assert padded.order.tolist() == direct.order[:count].tolist() + [-1] * len(padded.order[count:])
    for step in range(count + 1):
        found, expected = (
            np.r_[
                own.coefficients(step),
                own.intercept[step],
                own.loss[step],
                own.cumulative_cost[step],
            ]
            for own in (padded, direct)
        )
        np.testing.assert_allclose(found, expected, atol=1e-7, strict=True)


RAGGED = np.repeat(np.arange(8), [1, 1, 2, 3, 9, 1, 5, 11])[::-1]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "n", "p", "options"),
    [
        (AnytimeRegressor, 1024, 32, {}),
        (AnytimeRegressor, 1025, 33, {"groups": RAGGED, "always": [20], "ridge": 0.1}),
        (AnytimeRegressor, 70, 9, {"groups": np.arange(9) // 2, "rule": "omp", "max_steps": 3}),
        (AnytimeRegressor, 70, 5, {"costs": [5.0, 1, 2, 9, 3], "rule": "doubling", "exclude": [2]}),
        (AnytimeClassifier, 150, 7, {"rule": "auto", "max_steps": 5}),
        (AnytimeClassifier, 1025, 33, {"rule": "auto", "groups": RAGGED, "always": [20]}),
    ],
)
@pytest.mark.parametrize("criterion", ["fdr", None])
def test_padding_changes_no_path(kind, n, p, options, criterion):
    (X, y), options = table(n, p), options | {"criterion": criterion}
    y, loss = (y, Squared()) if kind is AnytimeRegressor else (1.0 * (y > 0), Logistic())
    with jax.enable_x64():
        assert_same_path(kind(**options).fit(X, y).path_, anytime.fit(X, y, loss=loss, **options))


@pytest.mark.slow
def test_padding_changes_no_path_with_a_category():
    X, y = with_levels(200, 5)
    # Levels of like size: after a rare one, rounding decides how they share their common constant.
    X = X.assign(kind=(np.arange(200) % 5).astype(str))
    y = y + X.kind.to_numpy(float)
    model = AnytimeRegressor(criterion=None).fit(X, y)
    groups = np.minimum(np.arange(9), 4)
    with jax.enable_x64():
        direct = anytime.fit(
            pd.get_dummies(X).to_numpy(float), y, groups=groups, categories=(groups == 4) - 1
        )
        assert_same_path(model.path_, direct)
