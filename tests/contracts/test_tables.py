"""Wild values, text and gaps, swept over the table of estimators with seeded draws."""

import io

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.metrics import log_loss

import jaxsel
from tests.contracts.estimators import ESTIMATORS, over

pytestmark = pytest.mark.filterwarnings("ignore:.*cap on steps")
N = 400  # training rows; as many again are held out
SEEDS = range(3)
REGRESSORS = [row for row in ESTIMATORS if not row.classifies]
CLASSIFIERS = [row for row in ESTIMATORS if row.classifies]
TAILS = {
    "lognormal": lambda rng, size: rng.lognormal(0, 2, size),
    "student": lambda rng, size: rng.standard_t(2, size),
    "mostly zero": lambda rng, size: rng.lognormal(0, 1, size) * (rng.random(size) < 0.06),
    "counts": lambda rng, size: 1.0 * rng.negative_binomial(0.2, 0.1, size),
}


def problem(make, seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(2 * N, 3))
    y = 2 * X[:, 0] - X[:, 1] + rng.normal(size=2 * N)
    return X, y > 0 if make.classifies else y, rng


def answer(model, X):
    return getattr(model, "predict_proba", model.predict)(X)


def with_gaps(make):
    return make() if make.takes_gaps else make(missing="mean")


def through_a_file(model):
    jaxsel.save(model, file := io.BytesIO())
    return jaxsel.load(io.BytesIO(file.getvalue()))


@pytest.mark.sweep
@over(ESTIMATORS)
@pytest.mark.parametrize(
    ("codes", "count"), [([99999], 1), ([-999], 20), ([-99], 120), ([997, 998, 999], 30)]
)
def test_a_code_for_unknown_is_read_as_a_gap(make, codes, count):
    for seed in SEEDS:
        X, y, rng = problem(make, seed)
        rows = rng.choice(N, count, replace=False)
        coded, gapped = X.copy(), X.copy()
        coded[rows, 0], gapped[rows, 0] = rng.choice(codes, count), np.nan
        model, expected = make().fit(coded[:N], y[:N]), with_gaps(make).fit(gapped[:N], y[:N])
        assert [(j, own["gaps"]) for j, own in model.outliers_.items()] == [(0, count)]
        np.testing.assert_allclose(answer(model, coded), answer(expected, gapped), atol=1e-6)
    assert make(outliers="keep").fit(coded[:N], y[:N]).outliers_ == {}


@pytest.mark.sweep
@over(ESTIMATORS)
def test_a_code_at_prediction_is_a_gap_in_every_way_of_asking(make):
    X, y, _ = problem(make, 0)
    model, row = make().fit(X[:N], y[:N]), np.array([[999.0, 0.5, 0]])
    expected = answer(with_gaps(make).fit(X[:N], y[:N]), np.array([[np.nan, 0.5, 0]]))
    np.testing.assert_allclose(answer(model, row), expected, atol=1e-6)
    if isinstance(make.options.get("model", ""), str):
        np.testing.assert_allclose(answer(through_a_file(model), row), expected, atol=1e-6)
    if hasattr(model, "next_decision"):
        case = model.next_decision(dict(enumerate(row[0])))
        found = case.proba if make.classifies else case.prediction
        same = with_gaps(make).fit(X[:N], y[:N]).next_decision({0: np.nan, 1: 0.5, 2: 0})
        np.testing.assert_allclose(found, same.proba if make.classifies else same.prediction)
        asked = model.predict_on_demand(lambda j, rows: row[rows, j], 1)
        np.testing.assert_array_equal(asked, model.predict(row))
    with pytest.raises(ValueError, match="infinity"):
        model.predict(np.array([[np.inf, 0.5, 0]]))


@pytest.mark.parametrize("tail", TAILS)
@pytest.mark.parametrize("kind", [jaxsel.FoBaRegressor, jaxsel.FoBaClassifier])
def test_a_real_tail_is_kept_whole(kind, tail):
    kept = 0
    for seed in range(10):
        rng = np.random.default_rng(seed)
        X = TAILS[tail](rng, (2 * N, 3))
        y = (X[:, 0] - X[:, 1]) / np.abs(X).mean() + rng.logistic(size=2 * N)
        table = kind().read_training(X[:N], y[:N] > 0 if "Class" in str(kind) else y[:N]).table
        kept += np.array_equal(table.take(X, np.arange(3)), X) and not table.dropped_rows
    assert kept >= 9


def test_a_tail_that_only_other_columns_account_for_is_kept():
    x = np.random.default_rng(0).standard_t(4, N)
    X = np.column_stack([x, x**3, x**3 + np.sin(5 * x)])
    model = jaxsel.AnytimeRegressor().fit(X, X @ [1, -1, 1])
    np.testing.assert_allclose(model.coef_, [1, -1, 1], atol=1e-6)


def test_a_far_value_that_y_follows_is_kept_and_a_tail_that_it_does_not_is_clipped():
    X, y, rng = problem(REGRESSORS[0], 0)
    X[3, 0], y[3] = 500, 1000
    model = jaxsel.FoBaRegressor().fit(X, y)
    assert not model.outliers_ and not len(model.dropped_rows_)
    X[:, 0] = rng.lognormal(0, 2, 2 * N)
    y = np.log(X[:, 0])
    models = [jaxsel.FoBaRegressor(outliers=own).fit(X[:N], y[:N]) for own in ("auto", "keep")]
    assert models[0].outliers_[0]["clipped"] > 0
    assert models[0].score(X[N:], y[N:]) > 0.6 > 0.3 > models[1].score(X[N:], y[N:])


@pytest.mark.sweep
@over(REGRESSORS)
@pytest.mark.parametrize(("code", "count"), [(99999, 1), (-999, 20)])
def test_a_wild_target_loses_its_row(make, code, count):
    for seed in SEEDS:
        X, y, rng = problem(make, seed)
        rows, spoilt = np.sort(rng.choice(N, count, replace=False)), y[:N].copy()
        spoilt[rows] = code
        model = make().fit(X[:N], spoilt)
        expected = make().fit(np.delete(X[:N], rows, 0), np.delete(spoilt, rows))
        assert model.dropped_rows_.tolist() == rows.tolist()
        np.testing.assert_allclose(model.predict(X), expected.predict(X), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("seed", SEEDS)
def test_no_small_level_or_far_row_vouches_for_one_wild_target(seed):
    X, y, rng = problem(REGRESSORS[0], seed)
    frame = pd.DataFrame({"x": X[:, 0], "skewed": np.exp(2 * X[:, 2])})
    frame["shop"], row = [f"s{k}" for k in rng.integers(0, 50, 2 * N)], X[:, 2].argmax()
    y[row] = 123456
    assert jaxsel.FoBaRegressor().fit(frame, y).dropped_rows_.tolist() == [row]


@pytest.mark.sweep
@over(REGRESSORS)
def test_a_repeated_far_target_is_kept_dropped_or_refused_by_what_sets_it_apart(make):
    X, y, rng = problem(make, 0)
    is_far = X[:, 2] + rng.normal(size=2 * N) > 2.3
    named = np.column_stack([X[:, :2], is_far])
    assert not len(make().fit(named, np.where(is_far, 5000, y)).dropped_rows_)
    ratings = np.where(is_far, 99, y.round().clip(-2, 2) + 3)
    assert make().fit(X, ratings).dropped_rows_.tolist() == np.flatnonzero(is_far).tolist()
    for doubtful in (np.where(is_far, 5000, y), np.where(np.arange(2 * N) % 12, 1, 1e3) * (y + 20)):
        with pytest.raises(ValueError, match=r"in \d+ rows \(\d+, .*outliers='keep'"):
            make().fit(X, doubtful)


def test_zeros_and_fixed_amounts_are_real_targets():
    X, y, rng = problem(REGRESSORS[0], 0)
    tiers = rng.choice([0, 100, 250, 5000], 2 * N, p=[0.8, 0.1, 0.07, 0.03])
    for real in (tiers, (100 + y) * (rng.random(2 * N) < 0.9)):
        assert not len(jaxsel.FoBaRegressor().fit(X, real).dropped_rows_)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["AnytimeRegressor", "FoBaRegressor", "SparseBoostRegressor"])
@pytest.mark.parametrize(("n_values", "code"), [(2, 9), (2, -7), (5, 9)])
def test_a_code_just_off_a_short_scale_is_found(kind, n_values, code):
    X, y, rng = problem(REGRESSORS[0], 0)
    X[:, 2] = rng.integers(0, n_values, 2 * N)
    y = y + 3 * X[:, 2]
    X[:N:20, 2] = code
    assert getattr(jaxsel, kind)().fit(X[:N], y[:N]).outliers_[2]["gaps"] == N / 20


@pytest.mark.exhaustive
@over(CLASSIFIERS)
def test_a_code_in_a_row_of_a_rare_class_spoils_nothing(make):
    X, _, rng = problem(make, 0)
    y = 4 * X[:, 0] + rng.logistic(size=2 * N) > 8
    spoilt = np.where(np.arange(2 * N)[:, None] == y.argmax(), [99999, 0, 0], X)
    options = {"costs": 0.001} if make.takes_gaps else {}  # or no feature is worth its cost
    clean, found = (make(**options).fit(own, y).predict_proba(X) for own in (X, spoilt))
    assert log_loss(y, found) < log_loss(y, clean) + 0.01


def test_a_trend_is_followed_far_beyond_its_training_range():
    X, y, _ = problem(REGRESSORS[0], 0)
    X[:, 2] = np.arange(2 * N)
    model = jaxsel.FoBaRegressor().fit(X, y + X[:, 2])
    np.testing.assert_allclose(model.predict([[0, 0, 1e4], [0, 0, -99999]]), [1e4, N], rtol=0.01)


@pytest.mark.exhaustive
@over(CLASSIFIERS)
def test_a_score_reads_labels_in_any_case(make):
    X, y, _ = problem(make, 0)
    model = make().fit(X, np.where(y, "yes", "no"))
    assert model.score(X, np.where(y, "YES ", "No")) == model.score(X, np.where(y, "yes", "no"))


@pytest.mark.parametrize(
    ("form", "is_amount"),
    [
        *((own, True) for own in ("USD{}.69", "{}.7 mL/min/1.73m2", "{}h 40m 8s", "{}/80")),
        *((own, False) for own in ("1{:03}-10-28", "(555) {:03}-4567", "E{}.9", "shop {}")),
    ],
)
def test_amounts_are_told_from_dates_and_names(form, is_amount):
    X, y, _ = problem(REGRESSORS[0], 0)
    frame = pd.DataFrame({"x": X[:, 0], "text": [form.format(k) for k in range(2 * N)]})
    if is_amount:
        with pytest.raises(ValueError, match="column 'text' looks numeric"):
            jaxsel.FoBaRegressor().fit(frame, y)
    else:
        assert jaxsel.FoBaRegressor().fit(frame, y).support_.tolist() == [True, False]


@pytest.mark.slow
def test_a_rare_large_target_that_a_level_explains_is_kept():
    X, y, _ = problem(REGRESSORS[0], 0)
    frame = pd.DataFrame({"x": X[:, 0], "plan": np.where(np.arange(2 * N) < 3, "gold", "plain")})
    model = jaxsel.FoBaRegressor().fit(frame, y + 1000 * (frame["plan"] == "gold"))
    assert model.predict(frame[:1]) > 900


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("form", ["sparse", "float32", "chunks", "many rows", "graph"])
def test_codes_are_found_in_any_form_of_table(form):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000 if form == "many rows" else N, 3))
    y = 2 * X[:, 0] - X[:, 1] + 0.1 * rng.normal(size=len(X))
    X[[5, 333], 0] = 99999
    if form == "graph":
        model = jaxsel.FoBaCovariance().fit(np.column_stack([X, y]))
        assert [0, 3] in model.edges_.tolist()
    elif form == "chunks":
        model = jaxsel.FoBaRegressor().fit_chunks(zip(np.split(X, 4), np.split(y, 4), strict=True))
    else:
        X = {"sparse": scipy.sparse.csr_array(X), "float32": X.astype("f4")}.get(form, X)
        model = jaxsel.FoBaRegressor().fit(X, y)
    assert model.outliers_[0]["gaps"] == 2
    assert form == "graph" or model.score(X, y) > 0.95


def test_a_column_may_drift_from_chunk_to_chunk():
    time = np.arange(4000.0)[:, None]
    model = jaxsel.FoBaRegressor().fit_chunks((own, own[:, 0]) for own in np.split(time, 40))
    np.testing.assert_allclose(model.predict([[10.0], [1e5], [-1e9]]), [10, 1e5, 1999.5])


@pytest.mark.sweep
@over(ESTIMATORS)
def test_case_and_spaces_make_no_level_unless_they_predict(make):
    X, _, rng = problem(make, 0)
    smokes, y = rng.random(2 * N) < 0.5, X[:, 1] * 0.1
    typed = np.where(smokes, rng.choice(["yes", "Yes", "YES "], 2 * N), "no")
    frame, y = pd.DataFrame({"smoker": typed, "x": X[:, 0]}), smokes + y
    model = make().fit(frame, y := y > 0.5 if make.classifies else y)
    assert len(model.table_.encoding.levels[0]) == 2
    retyped = frame.assign(smoker=" " + frame["smoker"].str.swapcase())
    np.testing.assert_array_equal(answer(model, retyped), answer(model, frame))
    frame["smoker"] = np.where(smokes, "Aa", "aa")
    assert model.fit(frame, y).score(frame, y) > 0.9


@pytest.mark.exhaustive
@over(CLASSIFIERS)
def test_labels_in_several_spellings_are_refused_unless_they_differ(make):
    X, y, rng = problem(make, 0)
    for spellings in (["yes", "Yes"], ["yes", "yes "]):
        with pytest.raises(ValueError, match=f"{min(spellings)!r}, {max(spellings)!r}"):
            make().fit(X, np.where(y, rng.choice(spellings, 2 * N), "no"))
    assert make().fit(X[:N], np.where(y[:N], "a", "A")).classes_.tolist() == ["A", "a"]


@over(ESTIMATORS)
@pytest.mark.parametrize("form", ["{:.1f} kg", "{:.0f}cm", "EUR {:,.0f}", "{:.1f}%"])
def test_a_number_with_its_unit_is_refused_by_column(make, form):
    X, y, _ = problem(make, 0)
    with pytest.raises(ValueError, match="column 'size' looks numeric"):
        make().fit(pd.DataFrame({"size": [form.format(70 + 10 * x) for x in X[:, 0]]}), y)


@pytest.mark.exhaustive
@over([row for row in ESTIMATORS if hasattr(row(), "fit_chunks") and row.takes_sparse])
def test_levels_of_later_chunks_are_learnt_if_declared_and_else_refused(make):
    region = np.repeat(["a", "b", "c"], 100)
    y = (region == "c") ^ (np.arange(300) % 25 == 0)
    frame, y = pd.DataFrame({"region": region}), y if make.classifies else 1.0 * y

    def chunks(frame):
        return [(frame[i : i + 100], y[i : i + 100]) for i in (0, 100, 200)]

    assert make().fit_chunks(chunks(frame.astype("category"))).score(frame, y) > 0.8
    with pytest.raises(ValueError, match=r"chunk 1.*'region'"):
        with_gaps(make).fit_chunks(chunks(frame))


@pytest.mark.sweep
@over([row for row in ESTIMATORS if not row.takes_gaps])
@pytest.mark.parametrize("kind", ["number", "level", "code"])
def test_a_gap_has_an_effect_of_its_own(make, kind):
    X, _, rng = problem(make, 0)
    is_gap = rng.random(2 * N) < 0.4
    y = np.where(is_gap, 3, X[:, 1] > 0) + 0.1 * X[:, 2]
    given = np.where(X[:, 1] > 0, "high", "low") if kind == "level" else 1.0 * (X[:, 1] > 0)
    frame = pd.DataFrame({"noise": X[:, 0], "test": given})
    frame["test"] = frame["test"].mask(is_gap, -999 if kind == "code" else np.nan)
    y = is_gap ^ (np.arange(2 * N) % 20 == 0) if make.classifies else y
    model = make(missing="indicator").fit(frame[:N], y[:N])
    assert model.score(frame[N:], y[N:]) > 0.94 and model.support_[1]
    assert model.coef_names_[-1] == "test=(missing)"
    if hasattr(model, "cumulative_cost_"):
        assert model.cumulative_cost_[:2].tolist() == [0, 1]
        case = model.next_decision(frame.loc[is_gap.argmax(), ["test"]], budget=1)
        assert case.prediction == pytest.approx(model.predict(frame[is_gap][:1], budget=1)[0])


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("form", ["dense", "sparse", "chunks"])
def test_the_indicator_is_a_column_of_the_least_squares_fit(form):
    X, y, rng = problem(REGRESSORS[0], 1)
    is_gap = (rng.random(2 * N) < 0.3) & (np.arange(2 * N) >= N)
    X[is_gap, 0], y = np.nan, y + 2 * is_gap
    model = jaxsel.FoBaRegressor(missing="indicator", max_features=3)
    if form == "chunks":
        model.fit_chunks([(X[:N], y[:N]), (X[N:], y[N:])])
    else:
        model.fit(scipy.sparse.csr_array(X) if form == "sparse" else X, y)
    design = np.column_stack([np.nan_to_num(X), is_gap, np.ones(2 * N)])
    expected = design @ np.linalg.lstsq(design, y)[0]
    np.testing.assert_allclose(through_a_file(model).predict(X), expected, atol=1e-8)


@pytest.mark.sweep
@over(ESTIMATORS)
def test_a_gap_beside_a_skewed_column_is_refused_or_fitted_but_never_hangs(make):
    X, y, rng = problem(make, 0)
    X[:, 2], X[3, 1] = rng.lognormal(0, 2, 2 * N), np.nan
    if not make.takes_gaps:
        with pytest.raises(ValueError, match="NaN in column 1"):
            make().fit(X, y)
    assert with_gaps(make).fit(X, y).support_[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("seed", SEEDS)
def test_a_code_in_a_sequence_is_read_as_its_inputs_mean(seed):
    X, y, _ = problem(CLASSIFIERS[0], seed)
    wild = np.where(np.arange(2 * N)[:, None] % 350 == 5, 99999, X)
    model = jaxsel.FoBaCRF(select="input").fit(np.split(wild[:N], 8), np.split(y[:N], 8))
    assert model.outliers_[0]["gaps"] == 2
    assert model.score(np.split(X[N:], 8), np.split(y[N:], 8)) > 0.8
    mean = np.where(wild == 99999, X[:N][wild[:N, 0] < 99999].mean(axis=0), X)
    np.testing.assert_allclose(*(model.predict_marginals([own[N:]])[0] for own in (wild, mean)))


@pytest.mark.exhaustive
def test_a_score_of_sequences_reads_labels_in_any_case():
    X, y, _ = problem(CLASSIFIERS[0], 0)
    inputs = np.split(X[:N], 8)
    given, shouted = (np.split(np.where(y[:N], *own), 8) for own in (["yes", "no"], ["YES ", "No"]))
    model = jaxsel.FoBaCRF(select="input").fit(inputs, given)
    assert model.score(inputs, shouted) == model.score(inputs, given) > 0.8
