import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal
from sklearn.exceptions import ConvergenceWarning

from jaxsel import FoBaCovariance


def walks():
    return np.random.default_rng(0).normal(size=(500, 5)).cumsum(axis=1) * [1, 1e4, 1, 1e-4, 1] + 3


def test_a_chain_is_found_and_matches_the_sample_on_its_edges():
    X = walks()
    model, sample = FoBaCovariance().fit(X), np.cov(X.T, bias=True)
    assert sorted(model.edges_.tolist()) == [[0, 1], [1, 2], [2, 3], [3, 4]]
    band = np.abs(np.subtract.outer(range(5), range(5))) <= 1
    np.testing.assert_array_equal(model.precision_ != 0, band)
    np.testing.assert_allclose(model.covariance_[band], sample[band], rtol=1e-7)
    scale = X.std(axis=0)
    standard = multivariate_normal(
        X.mean(axis=0) / scale, model.covariance_ / np.outer(scale, scale)
    )
    expected = standard.logpdf(X / scale) - np.log(scale).sum()
    np.testing.assert_allclose(model.score_samples(X), expected)
    assert model.score(X) == pytest.approx(expected.mean())


def test_all_edges_give_the_inverse_of_the_weighted_sample():
    X, weights = walks(), np.arange(500) % 3
    model = FoBaCovariance(max_features=10, rule="objective").fit(X, sample_weight=weights)
    expected = np.linalg.inv(np.cov(X.T, bias=True, fweights=weights))
    np.testing.assert_allclose(model.precision_, expected, rtol=1e-6)


def test_a_constant_column_stays_out():
    frame = pd.DataFrame(walks(), columns=list("abcde")).assign(e=2.0)
    model = FoBaCovariance().fit(frame)
    assert model.get_feature_names_out().tolist() == list("abcd")
    assert ("add", ("c", "d")) in model.history_ and np.isfinite(model.score(frame))
    assert not model.precision_[4].any() and not model.covariance_[4].any()


def test_bad_data_is_named():
    frame = pd.DataFrame(walks(), columns=list("abcde"))
    with pytest.warns(ConvergenceWarning, match="singular"):
        model = FoBaCovariance().fit(frame.assign(e=2 * frame["a"]))
    assert np.isfinite(model.precision_).all()
    with pytest.raises(ValueError, match="NaN in column 'b'"):
        FoBaCovariance().fit(frame.assign(b=np.nan))
    with pytest.raises(ValueError, match="column 'b' is a category"):
        FoBaCovariance().fit(frame.assign(b="x"))
    with pytest.raises(ValueError, match="at least 2 columns"):
        FoBaCovariance().fit(frame[["a"]])
