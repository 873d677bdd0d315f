"""Fits at the limits of float32 and of conditioning, and containers that kernels cannot honour."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning

import jaxsel
from jaxsel import Status, anytime, boosting, foba, linalg

pytestmark = pytest.mark.filterwarnings("error")

REGRESSORS = [jaxsel.AnytimeRegressor, jaxsel.FoBaRegressor, jaxsel.SparseBoostRegressor]
KERNELS = [anytime.fit, foba.fit, boosting.fit]

rng = np.random.default_rng(0)
X = rng.normal(size=(2000, 20)).astype(np.float32)
NOISE = rng.normal(size=2000).astype(np.float32)


def dominated(slope):
    return slope * X[:, 0] + X[:, 1] + X[:, 2] + 0.1 * NOISE


def least_squares(X, y):
    return np.linalg.lstsq(np.column_stack([X, np.ones(len(X))]), y)[0][:-1]


@pytest.mark.exhaustive
@pytest.mark.parametrize("slope", [300, 1000, 30000])
@pytest.mark.parametrize("kind", REGRESSORS)
def test_a_dominant_feature_hides_no_other(kind, slope):
    y = dominated(slope)
    model = kind().fit(X, y)
    np.testing.assert_allclose(model.coef_[:3], least_squares(X[:, :3], y), atol=0.02)
    assert model.predict(X).dtype == np.float32
    assert np.std(model.predict(X) - y) < 0.105


@pytest.mark.exhaustive
@pytest.mark.parametrize("size", [None, 80])
@pytest.mark.parametrize("kind", [jaxsel.AnytimeRegressor, jaxsel.FoBaRegressor])
def test_float32_finds_what_lies_behind_factors_that_explain_nearly_all(kind, size):
    # The true columns gain little until all 30 factors are spanned, by steps that gain less still.
    options = {"max_steps" if kind is jaxsel.AnytimeRegressor else "max_features": size}
    for seed in range(3):
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(3200, 30)) @ rng.normal(size=(30, 1000))
        X = (X + 0.1 * rng.normal(size=X.shape)).astype(np.float32)
        y = X[:, :40] @ rng.normal(size=40) + rng.normal(size=3200)
        model = kind(dtype="float32", **options).fit(X[:2200], y[:2200])
        assert np.mean(np.square(model.predict(X[2200:]) - y[2200:])) < 1.25  # the noise is 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", REGRESSORS)
def test_the_floor_is_named_where_the_fit_cannot_get_past_it(kind):
    y = dominated(3000)
    with pytest.warns(ConvergenceWarning, match="dtype"):
        kind(dtype="float32").fit(X, y)
    with pytest.warns(ConvergenceWarning, match="dtype"):
        kind().fit_chunks([(X[:1000], y[:1000]), (X[1000:], y[1000:])])


@pytest.mark.exhaustive
@pytest.mark.parametrize("noise", [0, 1e-3])
@pytest.mark.parametrize("kind", REGRESSORS[:2])
def test_a_fit_that_lost_nothing_is_silent(kind, noise):
    alike = X + 3 * X[:, :1] + 50
    y = alike[:, 0] - 2 * alike[:, 5] + noise * NOISE
    assert kind(dtype="float32").fit(alike, y).get_support(indices=True).tolist() == [0, 5]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", REGRESSORS)
def test_an_exact_fit_is_silent(kind):
    assert kind(dtype="float32").fit(X, X[:, 0]).get_support(indices=True).tolist() == [0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("kernel", KERNELS[:2])
def test_kernels_report_the_floor(kernel):
    targets = np.stack([dominated(3000), X[:, 0], dominated(1)])
    eager = [int(kernel(X, y).status) for y in targets]
    assert [status == Status.ROUNDING for status in eager] == [True, False, False]
    assert jax.vmap(lambda y: kernel(X, y).status)(targets).tolist() == eager


@pytest.mark.exhaustive
@pytest.mark.parametrize("slope", [300, 3000])
@pytest.mark.parametrize("kind", REGRESSORS[:2])
def test_resampling_gets_past_the_floor(kind, slope):
    y = dominated(slope)
    assert jaxsel.PathCV(kind()).fit(X, y).support_[:3].all()
    stable = jaxsel.StabilitySelection(kind(), max_features=3, n_subsamples=4, random_state=0)
    assert stable.fit(X, y).get_support(indices=True).tolist() == [0, 1, 2]


@pytest.mark.exhaustive
def test_boosting_keeps_the_digits_of_y_for_other_learners_and_several_targets():
    y = 10 * X[:, 0].astype(float) + NOISE
    stumps = [boosting.fit(X, y + c, learner="stump", n_steps=20).rss for c in (0, 1.7e9)]
    np.testing.assert_allclose(*stumps, rtol=1e-3)
    both = boosting.fit(X, 1.7e9 + np.column_stack([y, -y]))
    np.testing.assert_allclose(both.coefficients()[:, 0], [10, -10], atol=0.1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("by_moments", [False, True])
@pytest.mark.parametrize("kernel", KERNELS)
def test_y_is_centred_before_it_is_rounded(kernel, by_moments):
    y = 1.7e9 + 10 * X[:, 0].astype(float) + NOISE
    data = [X, y]
    if by_moments:
        data = [linalg.moments(X[:999], y[:999]).add(X[999:], y[999:])]
    path = kernel(*data)
    coef = path.params if kernel is foba.fit else path.coefficients()
    assert coef.dtype == np.float32
    assert coef[0] == pytest.approx(least_squares(X[:, :1], y - 1.7e9)[0], abs=0.05)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("kind", [*REGRESSORS, jaxsel.SparseBoostClassifier])
def test_a_forced_column_that_is_dropped_is_named(kind):
    x = np.linspace(-8.8, -3.1, 82)  # the range of NIST's Filip
    powers = pd.DataFrame({f"x^{k}": x**k for k in range(1, 13)})
    y = np.sin(x) + 0.1 * NOISE[:82]
    with pytest.warns(UserWarning, match="no weight went to") as caught:
        model = kind(always=list(powers)).fit(powers, y if kind in REGRESSORS else y > 0)
    message = " ".join(str(warning.message) for warning in caught)
    dropped = (model.coef_.ravel() == 0).tolist()
    assert any(dropped)
    assert [repr(name) in message for name in powers] == dropped


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [jaxsel.AnytimeClassifier, jaxsel.FoBaClassifier])
def test_a_forced_copy_shares_the_weight_or_is_named(kind):
    twins = np.column_stack([X[:, 0], 2 * X[:, 0], X[:, 1]]).astype(float)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = kind(always=[0, 1]).fit(twins, X[:, 0] + NOISE > 0)
    assert len(caught) == (model.coef_[0, :2] == 0).sum()


@pytest.mark.exhaustive
def test_a_redundant_level_a_constant_and_a_weight_of_zero_are_silent():
    a, b = np.tile([1.0, 1, -1, -1], 6), np.tile([1.0, -1], 12)
    frame = pd.DataFrame({"a": a, "b": b, "one": 1.0, "site": np.repeat(list("pqr"), 8)})
    model = jaxsel.AnytimeRegressor(always=list(frame)).fit(frame, a + (frame.site == "p"))
    np.testing.assert_allclose(model.coef_[:3], [1, 0, 0], atol=1e-12)


@pytest.mark.parametrize("kernel", [*KERNELS, linalg.moments])
@pytest.mark.parametrize("name", ["X", "y", "weights"])
def test_masked_and_lazy_inputs_are_refused_by_name(kernel, name):
    import polars as pl

    given = {"X": X, "y": dominated(1), "weights": np.ones(2000)}
    masked = np.ma.array(given[name])
    masked[3] = np.ma.masked
    with pytest.raises(ValueError, match=f"{name} is a masked array"):
        kernel(**given | {name: masked})
    with pytest.raises(TypeError, match=f"{name} is a LazyFrame"):
        kernel(**given | {name: pl.LazyFrame(given[name])})


@pytest.mark.slow
def test_a_wide_sparse_group_is_never_dense():
    n, width = 20000, 500
    levels = scipy.sparse.csr_array((np.ones(n), (np.arange(n), np.arange(n) % width)))
    view = linalg.rows_view(levels)
    index = np.append(np.arange(1, width), -1)[None].astype(np.int32)
    program = jax.jit(lambda view: view.blocks(index)).lower(view).compile()
    assert program.memory_analysis().temp_size_in_bytes < n * width * 8 / 4
    # Indicators of equally frequent levels have the correlation -1 / (levels - 1).
    expected = (np.eye(width - 1) * width - 1) / (width - 1)
    np.testing.assert_allclose(program(view)[0], np.pad(expected, (0, 1)), atol=1e-12)
