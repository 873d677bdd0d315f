import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import comb
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression

from jaxsel import SparseBoostClassifier, SparseBoostRegressor, boosting
from jaxsel._core.pytree import static
from jaxsel.boosting.learner import Learner, StoredBasis, Terms, rows_of, weights_of
from tests.reference.boosting import boost

QUICK = {"n_steps": 60, "learning_rate": 0.5}


def problem(n=60):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, 5))
    return X, 1 + 3 * X[:, 0] - 2 * X[:, 2] + rng.normal(size=n)


def test_attributes_and_stages_follow_the_oracle():
    X, y = problem()
    model = SparseBoostRegressor(criterion="gmdl", **QUICK).fit(X, y)
    expected = boost(X, y, n_steps=len(model.df_path_) - 1, learning_rate=0.5)
    assert model.best_step_ == expected.criterion.argmin() and model.method_ == "sparse"
    np.testing.assert_allclose(model.criterion_path_, expected.criterion)
    np.testing.assert_allclose(model.df_path_, expected.df, atol=1e-12)
    np.testing.assert_allclose(list(model.staged_predict(X)), expected.fits, atol=1e-7)
    np.testing.assert_allclose(model.predict(X), expected.fits[model.best_step_])
    np.testing.assert_allclose(model.predict(X), X @ model.coef_ + model.intercept_)
    table = model.path_table()
    assert table["feature"][:3] == [None, 0, 2] and table["cost"][:4].tolist() == [0, 1, 2, 2]


def test_step_fixes_the_model():
    X, y = problem()
    free, fixed = (SparseBoostRegressor(step=step, **QUICK).fit(X, y) for step in (None, 1))
    assert fixed.get_support(indices=True).tolist() == [0] == np.flatnonzero(fixed.coef_).tolist()
    np.testing.assert_array_equal(fixed.predict(X), free.predict(X, step=1))
    np.testing.assert_allclose(free.predict(X, step=0), y.mean())
    with pytest.raises(ValueError, match="step must be at most n_steps=60"):
        free.predict(X, step=61)


def test_warns_only_when_the_last_step_is_chosen():
    slow = {"n_steps": 60, "learning_rate": 0.01}
    with pytest.warns(ConvergenceWarning, match="cap on steps"):
        assert SparseBoostRegressor(**slow).fit(*problem()).best_step_ == 60
    SparseBoostRegressor(step=60, **slow).fit(*problem())


@pytest.mark.slow
def test_chunks_give_the_whole_fit():
    X, y = problem()
    chunks = [(X[:25], y[:25]), (X[25:], y[25:])]
    model = SparseBoostRegressor(**QUICK).fit_chunks(chunks)
    np.testing.assert_allclose(model.coef_, SparseBoostRegressor(**QUICK).fit(X, y).coef_)
    with pytest.raises(ValueError, match="learner='linear'"):
        SparseBoostRegressor(learner="stump").fit_chunks(chunks)


@pytest.mark.exhaustive
def test_effects_of_an_interaction_add_up_to_the_prediction():
    X, y = problem()
    frame = pd.DataFrame(X, columns=list("abcde"))
    model = SparseBoostRegressor(learner="thin_plate", step=10, always=["e"], **QUICK)
    effects = model.fit(frame, 5 * X[:, 1] * X[:, 3] + y / 10).effects(frame)
    assert max(effects, key=lambda name: effects[name].var()) == ("b", "d") and "e" in effects
    assert np.ptp(model.predict(frame) - sum(effects.values())) < 1e-10
    assert not hasattr(model, "coef_")


@pytest.mark.exhaustive
def test_each_class_is_boosted_against_the_rest():
    X, y = problem()
    labels = np.array([3, 7, 9])[np.digitize(y, [0, 3])]
    model = SparseBoostClassifier(criterion="bic", **QUICK).fit(X, labels)
    fits = np.asarray(boosting.predict(model.path_, X))
    scores, proba = model.decision_function(X), model.predict_proba(5 * X)
    for column, label in enumerate(model.classes_):
        alone = boost(X, 1.0 * (labels == label), binary=True, criterion="bic", **QUICK)
        np.testing.assert_allclose(fits[:, column], alone.fits[model.best_step_[column]])
    np.testing.assert_allclose(scores, X @ model.coef_.T + model.intercept_)
    np.testing.assert_allclose(proba.sum(axis=1), 1)
    assert proba.min() > 0 and proba.max() < 1
    np.testing.assert_array_equal(model.classes_[proba.argmax(axis=1)], model.predict(5 * X))
    assert np.ptp(scores - sum(model.effects(X).values()), axis=0).max() < 1e-10
    assert set(pd.DataFrame(model.path_table())["class"]) == {3, 7, 9}


@pytest.mark.exhaustive
def test_a_rare_class_is_found_among_many_columns():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1000, 600)), np.arange(1000) < 30  # enough for a shortlist
    X[:, 411] += 8 * y
    model = SparseBoostClassifier(**QUICK).fit(X, y)
    assert model.get_support(indices=True).tolist() == [411]
    np.testing.assert_allclose(model.predict_proba(X, step=0)[:, 1], 0.03)
    assert np.mean(model.predict(X) == y) > 0.99


@pytest.mark.exhaustive
def test_separable_classes_stay_finite():
    X, y = problem()
    X[:, 1] = np.sign(y)
    model = SparseBoostClassifier(**QUICK).fit(X, y > 0)
    assert np.isfinite(model.criterion_path_).all() and model.score(X, y > 0) == 1


@pytest.mark.slow
def test_the_default_criterion_is_gmdl_and_a_charge_for_the_choice():
    X, y = problem()
    X = np.linalg.qr(X - X.mean(axis=0))[0]  # so that each column is a whole new choice
    model, paper = (
        SparseBoostRegressor(criterion=name, method="l2", **QUICK).fit(X, y)
        for name in ("auto", "gmdl")
    )
    deviances = -60 * np.log1p(-(np.corrcoef(X.T, y)[-1, :-1] ** 2))
    bars = 4 + 2 * np.log(6 / np.arange(1, 6))
    m = np.flatnonzero(np.sort(deviances)[::-1] > bars).max() + 1
    shares = np.where(deviances > bars[m - 1], 1 - np.log(m) / np.log(6), 1)
    picks = model.path_table()["feature"][1:]
    sizes = [shares[list(set(picks[:step]))].sum() for step in range(len(picks) + 1)]
    assert m > 1
    charges = np.log(comb(5, np.minimum(sizes, 2.5))) / 60
    np.testing.assert_allclose(model.criterion_path_, paper.criterion_path_ + charges)


@pytest.mark.exhaustive
def test_the_scores_are_a_logistic_regression_on_the_fit_at_any_step():
    X, y = problem()
    labels = y > 2
    model = SparseBoostClassifier(**QUICK).fit(X, labels)
    counts = np.bincount(labels)
    doubt = np.min(counts / (counts + 2)) / counts
    target = np.where(labels, 1 - doubt[1], doubt[0])
    for step in (None, 2):
        fit = np.asarray(boosting.predict(model.path_, X, step=step))[:, None]
        peer = LogisticRegression(C=1e9, tol=1e-10)
        peer.fit(np.vstack([fit, fit]), np.repeat([1, 0], 60), np.append(target, 1 - target))
        found = model.predict_proba(X, step=step)
        np.testing.assert_allclose(found, peer.predict_proba(fit), atol=1e-3 if step else 1e-5)
    for step, staged in enumerate(model.staged_predict_proba(X)):
        np.testing.assert_allclose(staged, model.at_point(step).predict_proba(X))


@pytest.mark.slow
def test_other_steps_keep_what_was_fitted_and_always_is_free():
    X, y = problem()
    model = SparseBoostRegressor(always=[4], **QUICK).fit(X, y)
    expected = model.predict(X, step=2)
    other = model.set_params(criterion="aic", n_steps=1, always=None).at_point(2)
    np.testing.assert_array_equal(other.predict(X), expected)
    assert other.criterion_ == "auto" and other.mean_cost(X) == model.path_table()["cost"][2] == 2


@pytest.mark.slow
def test_the_order_and_the_choice_are_named():
    X, y = problem()
    frame = pd.DataFrame(X, columns=list("abcde"))
    model = SparseBoostRegressor(method="l2", always=["e"], **QUICK).fit(frame, y)
    table = pd.DataFrame(model.path_table())
    arrivals = [name for name in table.feature.dropna().unique() if name != "e"]
    assert model.feature_order_.tolist() == arrivals == frame.columns[model.order_].tolist()
    assert arrivals[:2] == model.selected_features_.tolist() == ["a", "c"] and len(arrivals) > 2
    assert table.step[table.chosen].tolist() == [model.best_step_] == [table.criterion.idxmin()]
    early = model.at_point(1)
    assert (
        early.selected_features_.tolist() == ["a"]
        and early.order_.tolist() == model.order_.tolist()
    )
    assert np.flatnonzero(early.path_table()["chosen"]).tolist() == [1]


@pytest.mark.exhaustive
def test_a_column_arrives_with_the_first_class_that_picks_it():
    X, _ = problem()
    labels = np.where(X[:, 3] > 0.5, 0, np.where(X[:, 1] > 0, 1, 2))
    model = SparseBoostClassifier().fit(X, labels)
    table = pd.DataFrame(model.path_table())
    first = table.dropna().groupby("feature").step.min().sort_values(kind="stable")
    assert model.order_.tolist() == first.index.tolist() and set(model.order_[:2]) == {1, 3}
    assert table.step[table.chosen].tolist() == model.best_step_.tolist()


class SineTerms(Terms):
    parts: dict
    frequency: int = static(default=2)

    def features(self, x):
        waves = jnp.sin(x.at[:].multiply(self.frequency))  # which needs JAX's own arrays
        return waves - self.parts["mean"][None, :, None]


class SineBasis(StoredBasis):
    def restrict(self, view, candidates):
        raise NotImplementedError


class Sine(Learner):
    def prepare(self, view, exclude):
        columns, weights = jnp.arange(len(exclude), dtype=jnp.int32), weights_of(view)
        values = jnp.sin(2 * rows_of(view).matrix.take(columns)).T
        centred = values - (mean := values @ weights)[:, None]
        scale = (centred**2 @ weights)[:, None, None] ** -0.5
        return SineBasis(
            shrinkage=jnp.ones_like(mean)[:, None],
            eligible=~exclude,
            weights=weights,
            vectors=scale * centred[:, None],
            terms=SineTerms(columns=columns[:, None], parts={"mean": mean}),
            maps=scale,
        )


@pytest.mark.exhaustive
def test_a_users_learner_predicts_in_float64_whatever_jaxs_setting():
    X, _ = problem()
    y = 1 + 3 * np.sin(2 * X[:, 1])
    with jax.enable_x64(False):
        model = SparseBoostRegressor(learner=Sine(), n_steps=5, learning_rate=1.0).fit(X, y)
        np.testing.assert_allclose(model.predict(X), y, atol=1e-12)
        assert np.ptp(model.effects(X)[1] - y) < 1e-12
        labels = SparseBoostClassifier(learner=Sine(), **QUICK).fit(X, y > 1).predict(X)
        assert np.mean(labels == (y > 1)) > 0.9


@pytest.mark.exhaustive
@pytest.mark.parametrize("learner", ["linear", "thin_plate"])
def test_rows_on_a_device_and_in_many_tiles_get_the_same_answers(learner):
    X, y = problem()
    labels, many = np.digitize(y, [0, 3]), np.tile(X, (40, 1))
    model = SparseBoostClassifier(learner=learner, method="l2", always=[4], step=20, **QUICK)
    expected = np.tile(model.fit(X, labels).decision_function(X), (40, 1))
    np.testing.assert_allclose(model.decision_function(many), expected, atol=1e-9)
    found = model.fit(jax.device_put(X), labels).decision_function(jax.device_put(many))
    assert isinstance(found, jax.Array)
    np.testing.assert_allclose(found, expected, atol=1e-6)
