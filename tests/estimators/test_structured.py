import io

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning

import jaxsel
from jaxsel import FoBaCovariance, FoBaCRF


def sequences(offset):
    rng = np.random.default_rng(0)
    y = np.cumsum(rng.random((10, 30)) < 0.2, axis=1) % 2
    X = rng.normal(size=(10, 30, 4))
    X[:, :, 2] += 3 * y + offset
    X[:, :, 3] = 0.1 + offset
    return X, y


@pytest.mark.exhaustive
@pytest.mark.parametrize("offset", [293, -1e6])
def test_an_offset_does_not_hide_a_crf_input(offset):
    (plain, y), (X, _) = sequences(0), sequences(offset)
    expected, model = FoBaCRF().fit(plain, y), FoBaCRF().fit(X, y)
    assert model.get_support(indices=True).tolist() == [2] and model.score(X, y) >= 0.94
    np.testing.assert_allclose(model.coef_, expected.coef_, atol=1e-5)
    for size in (None, 0):
        found = model.predict_marginals(X, size=size)
        np.testing.assert_allclose(found, expected.predict_marginals(plain, size=size), atol=1e-5)


@pytest.mark.exhaustive
def test_a_crfs_attributes_give_its_probabilities_also_after_saving():
    X, y = sequences(293)
    jaxsel.save(FoBaCRF().fit(X, y), file := io.BytesIO())
    model = jaxsel.load(io.BytesIO(file.getvalue()))
    first, second = X[0, :2] @ model.coef_.T + model.intercept_
    joint = softmax(first[:, None] + model.transitions_ + second)
    expected = [joint.sum(axis=1), joint.sum(axis=0)]
    np.testing.assert_allclose(model.predict_marginals([X[0, :2]])[0], expected, atol=1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("original", ["celsius", "b"])
def test_a_redundant_pair_is_named_and_the_other_edges_are_found(original):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(500, 4)).cumsum(axis=1), columns=list("abcd"))
    frame["celsius"] = 20 + 5 * rng.normal(size=500)
    frame["fahrenheit"] = 1.8 * frame[original] + 32
    with pytest.warns(ConvergenceWarning, match=f"'fahrenheit' repeats column '{original}'"):
        model = FoBaCovariance().fit(frame)
    assert sorted(model.edges_.tolist()) == [[0, 1], [1, 2], [2, 3]]
    sample = np.cov(frame.T, bias=True)
    np.testing.assert_allclose(np.diag(model.covariance_, 1)[:3], np.diag(sample, 1)[:3], rtol=1e-6)
