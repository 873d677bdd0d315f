"""The rules that every estimator keeps, and hard inputs, swept over the table."""

import importlib
import pickle
import warnings

import jax
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.utils.estimator_checks import check_estimator

from tests.contracts.estimators import ESTIMATORS, RESAMPLERS, in_both_dtypes, over

WIDE = ESTIMATORS + RESAMPLERS
ROWS = in_both_dtypes(WIDE)
every_estimator, in_float64 = over(ROWS), over(WIDE)
every_classifier = over([row for row in ROWS if row.classifies])
every_exact_estimator = over([row for row in ROWS if not row.random])
NAMES = list("abcde")


def problem(make, seed=0):
    """Return 60 rows, of which columns 0 and 2 decide y."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60, 5))
    y = 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=60)
    return X.astype(make.dtype), (y > 0).astype(int) if make.classifies else y


def answer(model, X):
    """Return probabilities or values; of a model that only selects, the frequencies of X's."""
    if hasattr(model, "frequency_"):
        model.transform(X)
        return model.frequency_
    return getattr(model, "predict_proba", model.predict)(X)


def assert_same(found, expected, tolerance=None):
    tolerance = tolerance or (1e-3 if expected.dtype == np.float32 else 1e-6)
    np.testing.assert_allclose(found, expected, atol=tolerance * np.abs(expected).max())


@pytest.mark.slow
@pytest.mark.sweep
@over(ESTIMATORS)  # model selection has these checks in its own tests
def test_scikit_learn_conventions(make):
    excused = {
        f"check_sample_weight_equivalence_on_{kind}_data": "rows are drawn at random"
        for kind in ("dense", "sparse")
        if make.random
    }
    with warnings.catch_warnings(), jax.enable_x64(False):
        warnings.simplefilter("ignore")
        check_estimator(make(), expected_failed_checks=excused)


@pytest.mark.slow
@pytest.mark.sweep
@every_exact_estimator
@settings(max_examples=6)
@given(seed=st.integers(0, 2**16))
def test_units_shifts_and_column_order_change_nothing(make, seed):
    X, y = problem(make, seed)
    rng = np.random.default_rng(seed)
    scale, order = 10.0 ** rng.integers(-13, 13, 5), rng.permutation(5)
    shift = rng.normal(0, 100, 5)
    changed = ((X + shift) * scale)[:, order].astype(make.dtype)
    X = (changed[:, np.argsort(order)] / scale - shift).astype(make.dtype)  # as it was rounded
    factor = 1 if make.classifies else 10.0 ** rng.integers(-6, 6)
    plain, other = make().fit(X, y), make().fit(changed, y * factor)
    assert other.support_.tolist() == plain.support_[order].tolist()
    if make.predicts:
        assert_same(answer(other, changed) / factor, answer(plain, X))


@pytest.mark.slow
@pytest.mark.sweep
@over([row for row in WIDE if row.predicts])
def test_float32_with_large_means(make):
    X, y = problem(make)
    shifted = (np.round(X * 64) / 64 + 10000).astype(np.float32)  # exact in both dtypes
    model = make().fit(shifted, y)
    assert answer(model, shifted).dtype == np.float32 and model.support_[[0, 2]].all()
    if not make.random:
        exact = shifted.astype(float) - 10000
        assert_same(answer(model, shifted), answer(make().fit(exact, y), exact), 5e-3)


@pytest.mark.sweep
@every_estimator
def test_constant_and_duplicate_columns_get_no_weight(make):
    X, y = problem(make)
    X[:, 1], X[:, 3], X[:, 4] = 0, 7, X[:, 0]
    model = make().fit(X, y)
    assert model.support_.tolist() == [True, False, True, False, False]
    assert np.isfinite(answer(model, X)).all()


@pytest.mark.sweep
@over([row for row in ROWS if not (row.random or row.around)])  # a resample draws rows
def test_integer_weights_repeat_rows(make):
    X, y = problem(make)
    weights = np.tile([0, 1, 2, 0, 3, 0], 10)
    weighted = make().fit(X, y, sample_weight=weights)
    repeated = make().fit(X.repeat(weights, axis=0), y.repeat(weights))
    assert_same(answer(weighted, X), answer(repeated, X))
    with pytest.raises(ValueError, match="sample_weight"):
        make().fit(X, y, sample_weight=weights[1:])
    with pytest.raises(ValueError, match=r"sample_weight\[0\]"):
        make().fit(X, y, sample_weight=weights - 1)


@pytest.mark.sweep
@every_estimator
def test_a_failed_fit_names_the_column_and_changes_nothing(make):
    X, y = problem(make)
    frame = pd.DataFrame(X, columns=NAMES)
    fitted, fresh = make().fit(frame, y), make()
    before, broken = answer(fitted, frame), frame.rename(columns={"a": "z"})
    broken.loc[3, "d"] = np.inf if make.takes_gaps else np.nan
    for model in (fitted, fresh):
        with pytest.raises(ValueError, match="column 'd'"):
            model.fit(broken, y)
    np.testing.assert_array_equal(answer(fitted, frame), before)
    with pytest.raises(NotFittedError):
        fresh.transform(frame)


@pytest.mark.sweep
@every_estimator
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_frames_keep_their_names(make, library):
    library = importlib.import_module(library)
    X, y = problem(make)
    frame = library.DataFrame(dict(zip(NAMES, X.T, strict=True)))
    model = make(exclude=["b", "d", "e"]).set_output(transform=library.__name__).fit(frame, y)
    assert model.get_feature_names_out().tolist() == ["a", "c"]
    assert model.transform(frame).equals(frame[["a", "c"]])
    with pytest.raises(ValueError, match="feature names"):
        answer(model, frame[NAMES[::-1]])


@pytest.mark.slow
@pytest.mark.sweep
@every_estimator
def test_a_category_is_one_feature(make):
    X, _ = problem(make)
    colour = np.resize(["red", "green", "blue"], 60)
    frame = pd.DataFrame({"a": X[:, 0], "colour": colour, "c": X[:, 2]})
    y = (colour == "green").astype(int)
    model = make().fit(frame, y if make.classifies else y + 0.01 * X[:, 1])
    assert model.support_[1] and model.support_.shape == (3,)
    if make.predicts:
        assert_same(model.predict(frame), y, 0.1)


@pytest.mark.sweep
@every_estimator
def test_always_and_exclude(make):
    X, y = problem(make)
    model = make(always=[4], exclude=[0]).fit(X, y)
    assert model.support_[4] and not model.support_[0]
    with pytest.raises(ValueError, match="always holds 5"):
        make(always=[5]).fit(X, y)
    with pytest.raises(ValueError, match="both always and exclude"):
        make(always=[1], exclude=[1]).fit(X, y)


@pytest.mark.sweep
@every_estimator
def test_one_column_and_one_row(make):
    X, y = problem(make)
    model = make() if make.predicts else make().set_params(max_features=1)
    model.fit(X[:, :1], y)
    assert model.transform(X[:1, :1]).shape == (1, 1)
    assert not make.predicts or model.predict(X[:1, :1]).shape == (1,)


@pytest.mark.exhaustive
@every_classifier
@pytest.mark.parametrize("labels", [("ham", "spam and eggs"), (-1, 1), (False, True)])
def test_predictions_are_the_users_labels(make, labels):
    X, y = problem(make)
    expected = np.array(labels)[make().fit(X, y).predict(X)]
    found = make().fit(X, np.array(labels)[y]).predict(X)
    assert found.dtype == expected.dtype and found.tolist() == expected.tolist()
    with pytest.raises(ValueError, match="one class"):
        make().fit(X, np.full(60, labels[0]))


@pytest.mark.sweep
@over([row for row in ROWS if row.predicts and not row.classifies])
def test_a_constant_target_is_predicted(make):
    X, _ = problem(make)
    model = make().fit(X, np.full(60, 2.5))
    assert not model.support_.any() and model.predict(X).tolist() == [2.5] * 60


@pytest.mark.slow
@pytest.mark.sweep
@in_float64
def test_very_wide(make):
    X = np.random.default_rng(0).normal(size=(40, 100_000))
    X[:, 7] += 4 * np.sign(X[:, 7])
    y = (X[:, 7] > 0).astype(int) if make.classifies else 3 * X[:, 7]
    assert make().fit(X, y).support_[7]


@over([row for row in ESTIMATORS if not row.takes_sparse])
def test_sparse_input_is_refused_with_a_remedy(make):
    X, y = problem(make)
    with pytest.raises(TypeError, match=r"sparse.*toarray"):
        make().fit(scipy.sparse.csr_array(X), y)


@pytest.mark.slow
@pytest.mark.sweep
@over([row for row in ROWS if row.takes_sparse and not row.random])
def test_sparse_input_gives_the_dense_answer(make):
    X, y = problem(make)
    X[np.abs(X) < 0.5] = 0
    dense = make().fit(X, y)
    for kind in (scipy.sparse.csr_matrix, scipy.sparse.csc_array, scipy.sparse.coo_array):
        model = make().fit(kind(X), y)
        assert_same(answer(model, kind(X)), answer(dense, X))
        np.testing.assert_array_equal(model.transform(kind(X)).toarray(), dense.transform(X))


@pytest.mark.sweep
@in_float64
def test_float64_survives_pickling_without_the_global_flag(make):
    X, y = problem(make)
    with jax.enable_x64(False):
        model = make().fit(X, y)
        found = answer(pickle.loads(pickle.dumps(model)), X)
        assert type(found) is np.ndarray and found.dtype == np.float64
        np.testing.assert_array_equal(found, answer(clone(model).fit(X, y), X))


@pytest.mark.sweep
@every_estimator
def test_nearby_shapes_compile_nothing(make):
    answer(make().fit(*problem(make)), problem(make)[0])
    X, y = problem(make, seed=1)
    with jax.no_tracing(True):
        answer(make().fit(X[:55], y[:55]), X[:9])


@pytest.mark.slow
@pytest.mark.sweep
@every_estimator
def test_verbose_changes_nothing_and_the_path_is_a_table(make, capsys):
    X, y = problem(make)
    model = make(verbose=True).fit(X, y)
    assert type(model).__name__ in capsys.readouterr().err
    assert_same(answer(model, X), answer(make().fit(X, y), X))
    table = pd.DataFrame(model.path_table())
    assert table["step"].iloc[0] == 0 and len(table) > 2 and table["chosen"].any()
    assert isinstance(model.stop_reason_, str)


@pytest.mark.sweep
@over([row for row in WIDE if row.predicts])
def test_every_family_names_its_path_its_order_and_its_choice_alike(make):
    X, y = problem(make)
    model = make().fit(frame := pd.DataFrame(X, columns=NAMES), y)
    assert model.path_.status >= 0
    assert model.feature_order_.tolist() == frame.columns[model.order_].tolist()
    selected = model.selected_features_.tolist()
    is_naive_bayes = "ETANA" in make.name and make.id != "ETANAClassifier"  # whose bins favour c
    assert selected[:2] == (["c", "a"] if is_naive_bayes else ["a", "c"])
    assert sorted(selected) == model.get_feature_names_out().tolist()
    assert make().fit(X, y).selected_features_.tolist() == [*map(NAMES.index, selected)]
    table = pd.DataFrame(getattr(model, "best_estimator_", model).path_table())
    (chosen,) = np.flatnonzero(table["chosen"])
    assert set(table["feature"][1 : chosen + 1]) == set(selected) and table["cost"][chosen] > 0
    if not make.around:  # ETANA's is a gain, and the others' a penalised loss
        change = table["criterion"][chosen] - table["criterion"][0]
        assert change > 0 if "ETANA" in make.name else change < 0


@over([row for row in ESTIMATORS if row.warns])
def test_an_excused_warning_is_given_and_is_the_stop_reason(make):
    with pytest.warns(ConvergenceWarning, match=make.warns):
        model = make().fit(*problem(make))
    assert make.warns in model.stop_reason_


@pytest.mark.exhaustive
def test_warnings_are_convergence_warnings():
    from jaxsel import AnytimeClassifier

    with pytest.warns(ConvergenceWarning, match="separable"):
        model = AnytimeClassifier(ridge=0).fit([[-2], [-1], [1], [2]], [0, 0, 1, 1])
    assert np.isfinite(model.coef_).all()
