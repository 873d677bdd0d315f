"""Categories as business tables have them: wide, rare, misspelt, or numbers in disguise."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse

from jaxsel import (
    AnytimeRegressor,
    FoBaClassifier,
    FoBaRegressor,
    PathCV,
    StabilitySelection,
    anytime,
)

rng = np.random.default_rng(0)
NUMBERS = pd.DataFrame(rng.normal(size=(400, 2)), columns=["a", "b"])
Y = (2 * NUMBERS["a"] + NUMBERS["b"] + rng.normal(size=400)).to_numpy()
SELECTORS = {
    "foba": FoBaRegressor,
    "objective": lambda: FoBaRegressor(rule="objective"),
    "anytime": AnytimeRegressor,
    "single": lambda: AnytimeRegressor(rule="single"),
    "cv": lambda: PathCV(FoBaRegressor()),
    "stability": lambda: StabilitySelection(AnytimeRegressor(), max_features=2, n_subsamples=6),
}


def text(codes):
    return [f"k{code}" for code in codes]


def chosen(model):
    return model.get_feature_names_out().tolist()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", SELECTORS)
def test_a_wide_category_of_noise_or_an_id_is_not_chosen(name):
    draws = np.random.default_rng(1).integers(0, [100, 200], (400, 2))
    X = NUMBERS.assign(some=text(draws[:, 0]), more=text(draws[:, 1]), id=text(range(400)))
    model = SELECTORS[name]().fit(X, Y)
    assert chosen(model) == ["a", "b"]
    assert model.transform(X.assign(id="new")).shape == (400, 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", [FoBaRegressor, AnytimeRegressor])
def test_a_wide_category_that_matters_is_found_and_fitted(kind):
    code = np.arange(400) % 100
    y = Y + 1.5 * np.random.default_rng(2).normal(size=100)[code]
    model = kind().fit(X := NUMBERS.assign(place=text(code)), y)
    design = np.column_stack([NUMBERS, np.eye(100)[code]])
    np.testing.assert_allclose(model.predict(X), design @ np.linalg.lstsq(design, y)[0], atol=1e-8)


@pytest.mark.exhaustive
def test_the_criterion_charges_what_the_docs_say():
    code = np.arange(400) % 100
    y = Y + 1.5 * np.random.default_rng(2).normal(size=100)[code]
    path = FoBaRegressor().fit(NUMBERS.assign(place=text(code)), y).path_
    penalty = (2 + 8) * np.log(400) + 2 * 91 * 400 / (400 - 99 - 1)
    expected = 400 * np.log(path.loss[3] / path.loss[0]) + penalty
    assert path.criterion[3] - path.criterion[0] == pytest.approx(expected)


@pytest.mark.exhaustive
def test_a_classifier_tells_a_real_category_from_noise():
    own = np.random.default_rng(3)
    real, noise = own.integers(0, 20, 400), own.integers(0, 60, 400)
    X = NUMBERS.assign(real=text(real), noise=text(noise))
    assert chosen(FoBaClassifier().fit(X, Y + 3 * (-1) ** real > 0)) == ["a", "b", "real"]


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_full_set_of_indicators_is_not_doubted_for_its_redundant_one(dtype):
    for seed in range(40):  # which round that one's pivot to either side of the tolerance
        own = np.random.default_rng(seed)
        code, b = np.r_[np.arange(100), own.integers(100, size=500)], own.normal(size=600)
        X = np.column_stack([b, np.eye(100)[code]]).astype(dtype)
        y = b + 2 * own.normal(size=100)[code] + own.normal(size=600)
        path = anytime.fit(X, y.astype(dtype), groups=np.minimum(np.arange(101), 1))
        assert path.order.tolist() == [1, 0]


@pytest.mark.exhaustive
def test_numeric_groups_keep_the_papers_scores():
    X = np.column_stack([NUMBERS["b"], np.eye(200)[np.arange(400) % 200]])
    groups, categories = np.minimum(np.arange(201), 1), np.minimum(np.arange(201), 1) - 1
    assert anytime.fit(X, Y, groups=groups).order.tolist() == [1, 0]
    assert anytime.fit(X, Y, groups=groups, categories=categories).order.tolist() == [0, -1]
    with pytest.raises(ValueError, match="within one of the groups"):
        anytime.fit(X, Y, categories=categories)


@pytest.mark.exhaustive
def test_levels_seen_once_are_pooled_and_take_in_new_ones():
    code = np.where(np.arange(400) < 375, np.arange(400) % 25, np.arange(400))
    X, y = pd.DataFrame({"shop": text(code)}), np.where(code < 25, code, -10.0)
    model = AnytimeRegressor().fit(X, y)
    assert len(model.coef_) == 26 and model.coef_names_[-1] == "shop=(other)"
    np.testing.assert_allclose(model.predict(pd.DataFrame({"shop": ["k7", "new"]})), [7, -10])


@pytest.mark.slow
def test_wide_and_excluded_categories_take_memory_in_proportion_to_the_rows():
    rows = np.arange(50_000)
    X = pd.DataFrame({"a": rows % 7.0, "id": text(rows), "zip": text(rows % 1000)})
    X = X.assign(other=text(rows % 20_000), day=pd.Timestamp("2020-01-01"))
    tracemalloc.start()
    data = FoBaRegressor(exclude=["other", "day"], missing="mean").read_training(X, rows % 3)
    matrix, peak = data.table.matrix(data.codes), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert scipy.sparse.issparse(matrix) and matrix.shape == (50_000, 1004)
    assert peak < 50_000 * 1000 * 8 / 2
    np.testing.assert_array_equal(matrix[:, 2:1002].sum(axis=0), np.full(1000, 50))
    with pytest.raises(ValueError, match="'other' has 20000 levels"):
        FoBaRegressor().read_training(X[["other"]], rows)
    long_tail = pd.DataFrame({"shop": text(np.where(rows < 4000, rows // 2, 0))})
    assert len(FoBaRegressor().read_training(long_tail, rows).table.source) == 1025


@pytest.mark.parametrize("as_text", [False, True])
def test_a_marker_among_numbers_is_named_or_taken_for_a_gap(as_text):
    X = NUMBERS.astype({"b": str if as_text else object})
    X.loc[5, "b"] = "?"
    with pytest.raises(ValueError, match=r"column 'b'.*'\?'"):
        FoBaRegressor().fit(X, Y)
    model = FoBaRegressor(missing="mean").fit(X, Y)
    clean = NUMBERS.assign(b=NUMBERS["b"].where(NUMBERS.index != 5))
    expected = FoBaRegressor(missing="mean").fit(clean, Y).predict(clean)
    np.testing.assert_allclose(model.predict(X), expected)


@pytest.mark.parametrize("missing", ["mean", "indicator"])
def test_a_marker_that_is_no_level_is_a_gap(missing):
    """pandas reads an empty cell as NaN, and the csv module as ""."""
    X = NUMBERS.assign(scan=np.where(Y > 2, None, np.where(Y > 0, "mass", "none")))
    model = AnytimeRegressor(missing=missing).fit(X, Y)
    gap, *marked, level = model.predict(X.iloc[[0] * 5].assign(scan=[None, "", "?", "NA", "none"]))
    assert marked == [gap] * 3 and level < gap


@pytest.mark.parametrize("form", ["{:.2f} %", "${:,.2f}", "<{:.3f}", "{:.2f} m/s2", "about {:.2f}"])
def test_numbers_in_costume_are_refused_by_name(form):
    with pytest.raises(ValueError, match="column 'b' looks numeric, but holds the text"):
        FoBaRegressor().fit(NUMBERS.assign(b=NUMBERS["b"].abs().map(form.format)), Y)


def test_a_few_numbers_as_text_and_their_marker_are_levels():
    X = pd.DataFrame({"grade": np.resize(["1", "2", "3", "?"], 400)})
    for missing in ("error", "mean"):
        assert len(FoBaRegressor(missing=missing).read_training(X, Y).table.source) == 4


@pytest.mark.slow
@pytest.mark.parametrize("weights", [np.full(400, 2.0), np.exp(NUMBERS["b"]), 1 + 3.0 * (Y > 1)])
def test_weights_do_not_disguise_an_id(weights):
    model = AnytimeRegressor().fit(NUMBERS.assign(id=text(range(400))), Y, weights)
    assert chosen(model) == ["a", "b"]


def test_survey_weights_are_not_silently_taken_for_counts_of_a_level():
    X = NUMBERS.assign(town=text(np.arange(400) % 50))
    with pytest.raises(ValueError, match="set weighting="):
        AnytimeRegressor().read_training(X, Y, 500 + np.arange(400))


def test_codes_that_resemble_numbers_are_refused_until_declared():
    X = pd.DataFrame({"house": np.resize([*map(str, range(1, 40)), "12A"], 400)})
    with pytest.raises(ValueError, match=r"'house' looks numeric.*'12A'"):
        FoBaRegressor().fit(X, Y)
    assert len(FoBaRegressor().read_training(X.astype("category"), Y).table.source) == 40


def test_a_flag_of_ones_and_blanks_is_a_category():
    X = pd.DataFrame({"flag": np.resize(["1", ""], 400)})
    assert len(FoBaRegressor(missing="mean").read_training(X, Y).table.source) == 2


def test_text_in_an_array_is_refused_by_column():
    X = NUMBERS.to_numpy().astype(object)
    X[3, 1] = "n/a"
    with pytest.raises(ValueError, match=r"column 1 .*'n/a'"):
        FoBaRegressor().fit(X, Y)


def test_decimals_as_text_are_numbers_and_postcodes_are_not():
    import polars as pl

    X = pl.DataFrame(
        {"a": NUMBERS["a"].map(repr).tolist(), "zip": [f"{k % 40:05}" for k in range(400)]}
    )
    encoding = FoBaRegressor().read_training(X, Y).table.encoding
    assert list(encoding.levels) == [1]
    np.testing.assert_array_equal(encoding.read(X)[:, 0], NUMBERS["a"])
    ages = pd.DataFrame({"age": map(str, np.arange(400) % 50)})
    assert FoBaRegressor().read_training(ages, Y).codes.max() == 49
    with pytest.raises(ValueError, match=r"'price' looks numeric.*'1000'"):
        FoBaRegressor().fit(pd.DataFrame({"price": map(str, range(1000, 1400))}), Y)


@pytest.mark.slow
def test_a_column_that_changes_type_keeps_its_levels():
    code = np.arange(400) % 3
    model = AnytimeRegressor(missing="mean").fit(pd.DataFrame({"c": map(str, code)}), code**2)
    np.testing.assert_allclose(model.predict(pd.DataFrame({"c": code})), code**2, atol=1e-9)


def test_stray_spaces_make_no_new_level():
    X = pd.DataFrame({"c": np.resize(["no", "yes", "yes ", " no"], 400)})
    model = AnytimeRegressor().fit(X, np.resize([0.0, 1, 1, 0], 400))
    assert len(model.coef_) == 2
    np.testing.assert_allclose(model.predict(pd.DataFrame({"c": ["  yes"]})), [1])
