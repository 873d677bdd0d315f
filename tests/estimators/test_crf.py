import functools
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.exceptions import ConvergenceWarning, NotFittedError

from jaxsel import FoBaCRF

ROOMS, SENSORS = np.array(["bed", "desk", "hall", "stove"]), list("abcde")


@functools.cache
def days():
    """Return ragged sequences in which sensors a to c hint at a room, and d and e at nothing."""
    rng, X, y = np.random.default_rng(0), [], []
    for length in (60, 0, 41, 1, 55, 64, 30, 50):
        room = np.cumsum((rng.random(length) < 0.2) * rng.integers(1, 4, length)) % 4
        chance = np.where(room[:, None] == np.array([0, 1, 2, 9, 9]), 0.8, 0.1)
        X.append(pd.DataFrame(rng.random(chance.shape) < chance, columns=SENSORS))
        y.append(ROOMS[room].tolist())
    return X, y


@functools.cache
def fitted():
    return FoBaCRF(max_features=3).fit(*days())


@pytest.mark.exhaustive
def test_the_optimum_equals_crfsuites(tmp_path):
    import pycrfsuite

    X, y = days()
    steps, ridge = sum(map(len, y)), 1e-3
    model = FoBaCRF(max_features=0, always=SENSORS, ridge=ridge, fit_intercept=False).fit(X, y)

    size = np.sqrt(pd.concat(X).mean())
    items = [(x / size).to_dict("records") for x in X]
    real = [i for i, own in enumerate(y) if own]
    options = {"c2": ridge * steps / 2, "epsilon": 1e-9, "delta": 1e-12}
    options |= {"feature.possible_states": True, "feature.possible_transitions": True}
    trainer, tagger = pycrfsuite.Trainer(params=options, verbose=False), pycrfsuite.Tagger()
    for i in real:
        trainer.append(items[i], y[i])
    trainer.train(str(tmp_path / "model"))
    tagger.open(str(tmp_path / "model"))

    labels, beliefs, log_likelihood = model.predict(X), model.predict_marginals(X), 0
    for i in real:
        assert labels[i].tolist() == tagger.tag(items[i])
        expected = [[tagger.marginal(room, t) for room in ROOMS] for t in range(len(y[i]))]
        np.testing.assert_allclose(beliefs[i], expected, atol=1e-5)
        log_likelihood += np.log(tagger.probability(y[i]))
    squares = np.sum((model.coef_ * size.to_numpy()) ** 2) + np.sum(model.transitions_**2)
    found = model.path_.value - ridge / 2 * squares
    assert found == pytest.approx(-log_likelihood / steps, rel=1e-6)


@pytest.mark.slow
def test_the_telling_sensors_are_chosen_and_reported():
    (X, y), model = days(), fitted()
    assert model.get_feature_names_out().tolist() == ["a", "b", "c"]
    table = model.path_table()
    assert set(table["feature"][1:4]) == {("a", "bed"), ("b", "desk"), ("c", "hall")}
    assert table["inputs"][0] == [] and table["inputs"][3] == ["a", "b", "c"]
    assert [part.shape for part in model.transform(X)] == [(len(own), 3) for own in y]
    hits = np.concatenate(model.predict(X)) == np.concatenate(y)
    assert model.score(X, y) == pytest.approx(hits.mean()) and hits.mean() > 0.8
    assert np.mean(np.concatenate(model.predict(X, size=0)) == np.concatenate(y)) < 0.5


@pytest.mark.exhaustive
def test_whole_inputs_can_be_selected():
    model = FoBaCRF(select="input", exclude=["a"]).fit(*days())
    assert set(model.history_[:2]) == {("add", "b"), ("add", "c")}
    assert (model.coef_ != 0).sum(axis=0).tolist() == [0, 4, 4, 0, 0]


@pytest.mark.slow
def test_any_labels_sparse_inputs_and_pickling():
    X, y = days()
    sparse = [scipy.sparse.csr_array(x.to_numpy(float)) for x in X]
    model = FoBaCRF(max_features=3).fit(sparse, [[(room, 1) for room in own] for own in y])
    found = pickle.loads(pickle.dumps(model)).predict(sparse)
    for own, expected in zip(found, fitted().predict(X), strict=True):
        assert own.tolist() == [(room, 1) for room in expected]


@pytest.mark.slow
def test_a_weight_repeats_a_sequence():
    X, y = days()
    weighted = FoBaCRF(max_features=3).fit(X, y, sample_weight=[2, 1, 0, 1, 1, 1, 1, 1])
    repeated = FoBaCRF(max_features=3).fit([*X[:2], X[0], *X[3:]], [*y[:2], y[0], *y[3:]])
    np.testing.assert_allclose(weighted.coef_, repeated.coef_, atol=1e-5)


@pytest.mark.slow
def test_sensors_that_give_the_labels_away_need_a_ridge():
    y = days()[1]
    X = [np.array(own, str)[:, None] == np.append(ROOMS, "attic") for own in y]
    with pytest.warns(ConvergenceWarning, match="no minimum.*ridge"):
        model = FoBaCRF(max_features=3, ridge=0).fit(X, y)
    assert np.isfinite(model.coef_).all()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        ([[], []], [[], []], "all sequences are empty"),
        (np.ones((2, 3)), [0, 1], r"pass \[X\]"),
        ([np.eye(2)], [0, 1], r"pass \[y\]"),
        ([np.eye(2)], [[0, 1], [0]], "y has 2 sequences, but X has 1"),
        ([np.eye(2)], [[0, 1, 1]], "sequence 0 has 2 steps but 3 labels"),
        ([np.eye(2), np.eye(3)], [[0, 1], [0, 1, 1]], "sequence 1: X has 3 features"),
        ([np.eye(2), [[0, np.nan]]], [[0, 1], [0]], "sequence 1: X holds NaN in column 1"),
        ([np.eye(2)], [["a", "a"]], "only one class"),
        ([np.eye(2)], [["a", None]], "every step needs a label"),
    ],
)
def test_bad_sequences_are_named(X, y, message):
    model = FoBaCRF()
    with pytest.raises(ValueError, match=message):
        model.fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict([np.eye(2)])
