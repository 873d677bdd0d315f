import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

from jaxsel import (
    AnytimeRegressor,
    FoBaRegressor,
    PathCV,
    SampleSplitting,
    StabilitySelection,
    Status,
    foba,
    losses,
)
from jaxsel._models.survival import concordance
from tests.reference import survival as reference

rng = np.random.default_rng(0)
N = 240
X = rng.normal(size=(N, 6)) + rng.normal(size=(N, 1)) / 2
OFFSET = rng.normal(size=N) / 2
TIME = np.ceil(4 * rng.exponential(np.exp(X[:, 4] - X[:, 1] - OFFSET)))  # with many ties
EVENT = rng.random(N) < 0.7
Y, PAIRS = reference.structured(EVENT, TIME), np.column_stack([EVENT, TIME])
COUNTS = rng.integers(0, 4, N)


@jax.jit
def loss_of(z, y, weights):
    return losses.Cox().mean_loss_of(z, y, weights)


@pytest.mark.exhaustive
@pytest.mark.parametrize("spread", [1, 3000])
@pytest.mark.parametrize(
    "time", [TIME, TIME + rng.random(N), np.ones(N)], ids=["some", "no", "all"]
)
def test_the_loss_is_efrons_on_repeated_rows_whatever_the_ties_and_risks(time, spread):
    z, y = spread * X[:, 0], np.column_stack([EVENT, time])
    expected = reference.cox_loss(*(np.repeat(own, COUNTS) for own in (z, EVENT, time)))
    np.testing.assert_allclose(loss_of(z, y, 1.0 * COUNTS), expected, rtol=1e-12)
    narrow = loss_of(*(own.astype(np.float32) for own in (z, y, COUNTS)))
    np.testing.assert_allclose(narrow, expected, rtol=3e-6)


@pytest.mark.exhaustive
def test_no_array_has_a_cell_for_each_pair_of_rows():
    n = 2**18
    shapes = (jax.ShapeDtypeStruct(shape, float) for shape in [(n,), (n, 2), (n,)])
    memory = jax.jit(jax.grad(loss_of)).lower(*shapes).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8 * n * 10 * np.log2(n)


@pytest.fixture(scope="module", params=[FoBaRegressor, AnytimeRegressor])
def model(request):
    return request.param(loss="cox", ridge=0).fit(X, Y, offset=OFFSET)


@pytest.mark.exhaustive
def test_coefficients_are_those_of_phreg(model):
    assert {1, 4} <= set(model.selected_features_) and model.support_.sum() <= 3
    peer = sm.PHReg(TIME, X[:, model.support_], EVENT, offset=OFFSET, ties="efron").fit()
    table = model.coefficient_table()
    np.testing.assert_allclose(table["coefficient"], peer.params, rtol=1e-6)
    np.testing.assert_allclose(table["ratio"], np.exp(peer.params), rtol=1e-6)
    np.testing.assert_allclose(model.path_.loss.min() * N, -peer.llf, rtol=0.02)


@pytest.mark.exhaustive
def test_curves_and_concordance_are_those_of_the_loops(model):
    smaller = {"size": 1} if isinstance(model, FoBaRegressor) else {"budget": 1}
    for point in ({}, smaller):
        z = model.predict(X, offset=OFFSET, **point)
        expected = np.exp(-np.outer(np.exp(z), reference.cumulative_hazard(z, EVENT, TIME)))
        found = model.predict_survival_function(X, offset=OFFSET, **point)
        np.testing.assert_allclose(found, expected, rtol=1e-8)
    between = model.predict_survival_function(X, [0, 1.5], offset=OFFSET, **point)
    np.testing.assert_allclose(between, np.column_stack([np.ones(N), expected[:, 0]]))
    expected = reference.concordance(EVENT, TIME, model.predict(X, offset=OFFSET), COUNTS)
    assert model.score(X, Y, COUNTS, offset=OFFSET) == pytest.approx(expected)
    with pytest.raises(ValueError, match="longest time"):
        model.predict_survival_function(X, [TIME.max() + 1], offset=OFFSET)


@pytest.mark.exhaustive
def test_tied_risks_count_half():
    risk = X[:, 1].round()
    expected = reference.concordance(EVENT, TIME, risk, np.ones(N))
    assert concordance(PAIRS, risk, np.ones(N)) == pytest.approx(expected)


@pytest.mark.exhaustive
def test_a_criterion_counts_events():
    path = FoBaRegressor(loss="cox", ridge=0).fit(X, Y, offset=OFFSET).path_
    charge = path.criterion[1] - path.criterion[0] - 2 * N * (path.loss[1] - path.loss[0])
    assert charge == pytest.approx(np.log(EVENT.sum()) + 2 * np.log(6))


@pytest.mark.exhaustive
def test_counts_are_repeated_rows_and_y_may_be_a_frame():
    model, rows = FoBaRegressor(loss="cox", ridge=0), np.repeat(np.arange(N), COUNTS)[:N]
    frame = pd.DataFrame({"died": EVENT, "days": TIME})
    weighted = model.fit(X, frame, np.bincount(rows, minlength=N), offset=OFFSET)
    found = weighted.coef_, weighted.predict_survival_function(X, [3], offset=OFFSET)
    model.fit(X[rows], Y[rows], offset=OFFSET[rows])
    np.testing.assert_allclose(found[0], model.coef_, rtol=1e-5)
    np.testing.assert_allclose(found[1], model.predict_survival_function(X, 3, offset=OFFSET), 1e-4)


@pytest.mark.exhaustive
def test_a_fold_is_judged_by_what_it_adds_to_the_partial_likelihood():
    train, test = np.arange(1, N), np.flatnonzero(np.arange(N) == 0)
    inner = FoBaRegressor(loss="cox", ridge=0, max_features=2)
    search = PathCV(inner, cv=[(train, test)]).fit(X, Y, offset=OFFSET)
    peer = sm.PHReg(TIME[1:], X[1:, [1, 4]], EVENT[1:], offset=OFFSET[1:], ties="efron").fit()
    z = X[:, [1, 4]] @ peer.params + OFFSET
    added = N * reference.cox_loss(z, EVENT, TIME) + peer.llf
    at_first = N * reference.cox_loss(OFFSET, EVENT, TIME)
    at_first -= (N - 1) * reference.cox_loss(OFFSET[1:], EVENT[1:], TIME[1:])
    assert search.losses_[0, 2] == pytest.approx(added - at_first, abs=1e-5)


@pytest.mark.exhaustive
def test_intervals_are_at_least_those_of_phreg_and_close_to_them():
    split = SampleSplitting(FoBaRegressor(loss="cox", ridge=0), random_state=0)
    table, rows = split.fit(X, Y, offset=OFFSET).coefficient_table(), split.selection_rows_ == 0
    assert abs(2 * EVENT[rows].sum() - EVENT.sum()) <= 1
    Z = X[rows][:, split.support_]
    peer = sm.PHReg(TIME[rows], Z, EVENT[rows], offset=OFFSET[rows], ties="efron").fit()
    np.testing.assert_allclose(table["coefficient"], peer.params, rtol=1e-5)
    assert np.all(
        (table["standard_error"] > 0.9999 * peer.bse) & (table["standard_error"] < 1.3 * peer.bse)
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("y", "words"),
    [
        (PAIRS * [1, -1], "negative time"),
        (PAIRS * [0, 1], "no events"),
        (PAIRS[:, ::-1], "swapped"),
        (TIME, r"structured array of \(event, time\)"),
        (np.where(TIME[:, None] > 9, np.nan, PAIRS), "NaN"),
        (reference.structured(EVENT, TIME.astype("m8[D]")), "durations"),
    ],
)
def test_bad_targets_are_named(y, words):
    for fit in (FoBaRegressor(loss="cox").fit, lambda X, y: foba.fit(X, y, loss="cox")):
        with pytest.raises(ValueError, match=words):
            fit(X, y)


@pytest.mark.exhaustive
def test_other_losses_have_no_survival():
    assert not hasattr(FoBaRegressor(), "predict_survival_function")
    with pytest.raises(ValueError, match="loss='cox'"):
        FoBaRegressor().fit(X, Y)


def test_traced_targets_without_events_are_invalid():
    objective = losses.Cox().bind(X, jnp.asarray(PAIRS * [0, 1]), None, 0.0, True)
    loss = objective.loss.on_rows(objective.y, objective.rows.weights, jnp.ones(N))
    assert objective.replace(loss=loss).limits.status == Status.INVALID_INPUT


@pytest.mark.exhaustive
@pytest.mark.parametrize(("sign", "expected"), [(1, "cheap"), (-1, "dear")])
def test_stability_selection_buys_the_cheap_group_only_in_its_true_direction(sign, expected):
    groups, costs = {"cheap": [0, 1], "dear": [4, 5], "idle": [2, 3]}, [1, 3, 3]
    inner = AnytimeRegressor(loss="cox", groups=groups, costs=costs, signs={"cheap": sign})
    stable = StabilitySelection(inner, max_features=1, n_subsamples=4, random_state=0)
    assert stable.fit(X, Y, COUNTS, offset=OFFSET).selected_features_.tolist() == [expected]
