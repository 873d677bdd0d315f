import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.stats import multivariate_normal
from sklearn.exceptions import ConvergenceWarning

from jaxsel import FoBaCovariance, PathCV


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


@pytest.mark.slow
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


def observed_log_densities(X, mean, covariance):
    """The oracle: each row's density under the margin of the cells that it has."""
    gaps, densities = np.isnan(X), np.zeros(len(X))
    for pattern in np.unique(gaps[~gaps.all(axis=1)], axis=0):
        rows, seen = (gaps == pattern).all(axis=1), ~pattern
        margin = multivariate_normal(mean[seen], covariance[np.ix_(seen, seen)])
        densities[rows] = margin.logpdf(X[rows][:, seen])
    return densities


def walks_with_gaps():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 5)).cumsum(axis=1) + 3
    # Whether a cell is missing depends on the first, so the observed means are biased.
    X[:, 1:3][rng.random((500, 2)) < np.where(X[:, :1] > 3, 0.6, 0.1)] = np.nan
    return X


@pytest.mark.sweep
@pytest.mark.parametrize("size", [None, 2, 10])
def test_with_gaps_the_fit_has_the_greatest_likelihood_of_what_was_observed(size):
    X, weights = walks_with_gaps(), 1 + np.arange(500) % 2
    model = FoBaCovariance(missing="mean", max_features=size).fit(X, sample_weight=weights)
    assert len(model.edges_) == size if size else np.diag(model.precision_, 1).all()
    expected = observed_log_densities(X, model.location_, model.covariance_)
    np.testing.assert_allclose(model.score_samples(X), expected)
    i, j = np.nonzero(np.triu(model.precision_))

    def loss(params):
        precision = np.zeros((5, 5))
        precision[i, j] = precision[j, i] = model.precision_[i, j] + params[5:] / 100
        mean = model.location_ + params[:5]
        return -weights @ observed_log_densities(X, mean, np.linalg.inv(precision)) / 750

    best = minimize(loss, np.zeros(5 + len(i)), options={"maxiter": 5, "gtol": 1e-7})
    assert loss(0 * best.x) - best.fun < 1e-9


@pytest.mark.slow
def test_cross_validation_scores_the_observed_cells():
    X = walks_with_gaps()
    search = PathCV(FoBaCovariance(missing="mean", max_features=7), cv=2, choose="one_se").fit(X)
    assert sorted(search.best_estimator_.edges_.tolist()) == [[0, 1], [1, 2], [2, 3], [3, 4]]
    fold = FoBaCovariance(rule="gradient", missing="mean", max_features=7).fit(X[250:])
    assert search.losses_[0, -1] == pytest.approx(-fold.score(X[:250]), rel=1e-6)


def test_columns_that_are_constant_empty_or_never_seen_together_are_harmless():
    X = walks_with_gaps()
    X[::2, 0], X[1::2, 3], X[:, 4], X[7] = np.nan, np.nan, 2.5, np.nan
    model = FoBaCovariance(missing="mean").fit(X)
    assert sorted(model.edges_.tolist()) == [[0, 1], [1, 2], [2, 3]]
    X[:, 1:4] = np.nan
    model = FoBaCovariance(missing="mean").fit(X)
    assert not len(model.edges_) and np.isfinite(model.score(X))
