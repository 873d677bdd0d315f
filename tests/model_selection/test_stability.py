import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator

import jaxsel
from jaxsel import AnytimeRegressor, StabilitySelection, anytime
from jaxsel.model_selection.stability import complementary_halves


def draw(seed, p=40):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(64, p))
    return X, X[:, 0] - X[:, 1] + rng.normal(size=64)


@pytest.mark.slow
def test_frequencies_equal_a_plain_loop_over_complementary_halves():
    X, y = draw(0)
    model = StabilitySelection(AnytimeRegressor(), max_features=6, n_subsamples=40, random_state=1)
    halves = np.array(complementary_halves(np.ones(64), None, 40, random_state=1))
    assert np.all(halves[::2] ^ halves[1::2]) and np.all(halves.sum(axis=1) == 32)
    picks = [AnytimeRegressor(max_steps=6).fit(X[h], y[h]).support_ for h in halves]
    np.testing.assert_allclose(model.fit(X, y).frequency_, np.mean(picks, axis=0))
    assert model.false_selection_bound_ == pytest.approx(6**2 / (0.5 * 40))
    np.testing.assert_array_equal(model.transform(X), X[:, np.mean(picks, axis=0) >= 0.75])


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["FoBaClassifier", "SparseBoostRegressor", "ETANAClassifier"])
def test_copying_a_half_out_equals_weighting_it(kind):
    X, y = draw(0, p=6)
    inner, weights = getattr(jaxsel, kind)(), np.arange(64) % 3 + 1.0
    model = StabilitySelection(inner, max_features=3, n_subsamples=8, random_state=0)
    y = y > 0 if kind.endswith("Classifier") else y
    expected = model.fit(X, y, sample_weight=weights).frequency_
    assert ((expected > 0) & (expected < 1)).any()
    with jaxsel.device_settings(batch_elements=100):  # for which the table is large
        np.testing.assert_array_equal(model.fit(X, y, sample_weight=weights).frequency_, expected)


@pytest.mark.slow
def test_false_selections_stay_within_the_bound():
    model = StabilitySelection(AnytimeRegressor(), max_features=6, n_subsamples=40, random_state=0)
    kept = np.array([model.fit(*draw(seed)).support_ for seed in range(30)])
    assert kept[:, 2:].sum(axis=1).mean() <= model.false_selection_bound_
    assert kept[:, :2].mean() > 0.9


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["FoBaClassifier", "SparseBoostRegressor"])
def test_other_families(kind):
    X, y = draw(0, p=5)
    model = StabilitySelection(
        getattr(jaxsel, kind)(), max_features=2, n_subsamples=20, random_state=0
    )
    model.fit(X, y > 0 if kind.endswith("Classifier") else y)
    assert model.get_support(indices=True).tolist() == [0, 1]


@pytest.mark.exhaustive
def test_etana_equals_a_plain_loop_of_fits_and_takes_a_category_as_one_feature():
    X, y = draw(0, p=4)
    frame = pd.DataFrame({"kind": np.array(list("pqr"))[np.digitize(X[:, 0], [-0.4, 0.4])]})
    frame, labels = frame.assign(b=X[:, 1], c=X[:, 2], d=X[:, 3]), (y > 0).astype(int)
    inner = jaxsel.ETANAClassifier(bins=3, resolution=20)
    model = StabilitySelection(inner, max_features=2, n_subsamples=6, random_state=0)
    halves = complementary_halves(np.ones(64), labels, 6, random_state=0)
    firsts = [inner.fit(frame, labels, sample_weight=half * 1.0).order_[:2] for half in halves]
    expected = np.bincount(np.concatenate(firsts), minlength=4) / 6
    np.testing.assert_allclose(model.fit(frame, labels).frequency_, expected)
    assert model.get_feature_names_out().tolist() == ["kind", "b"]


@pytest.mark.slow
def test_groups_count_once_and_fixed_columns_not_at_all():
    X, y = draw(0, p=6)
    inner = AnytimeRegressor(groups=[0, 0, 1, 2, 3, 4], always=[4], exclude=[5])
    with pytest.warns(UserWarning, match="read as the column at position 4"):
        model = StabilitySelection(inner, max_features=1, n_subsamples=4, random_state=0).fit(X, y)
    assert model.frequency_.tolist() == [1, 1, 0, 0, 1, 0]
    assert model.false_selection_bound_ == pytest.approx(1 / (0.5 * 3))


@pytest.mark.parametrize("options", [{"threshold": 0.5}, {"n_subsamples": 7}, {"max_features": -1}])
def test_bad_arguments(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        StabilitySelection(AnytimeRegressor(), **options).fit(*draw(0))


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("shape", [(2500, 500), (12500, 100), (250, 5000)])
def test_a_thousand_bootstraps_of_ten_megabytes_need_under_two_gigabytes(shape):
    fit = jax.vmap(lambda X, y, w: anytime.fit(X, y, weights=w, max_steps=20), (None, None, 0))
    shapes = [jax.ShapeDtypeStruct(s, float) for s in (shape, shape[:1], (1000, shape[0]))]
    memory = jax.jit(fit).lower(*shapes).compile().memory_analysis()
    assert (
        memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
        < 1.5e9
    )


@pytest.mark.exhaustive
def test_scikit_learn_conventions():
    excused = {
        f"check_sample_weight_equivalence_on_{kind}_data": "rows are drawn at random"
        for kind in ("dense", "sparse")
    }
    model = StabilitySelection(AnytimeRegressor(), n_subsamples=2, random_state=0)
    with warnings.catch_warnings(), jax.enable_x64(False):
        warnings.simplefilter("ignore")
        check_estimator(model, expected_failed_checks=excused)
