"""A GLM's run ends once going on has ceased to bring anything."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from benchmarks.datasets import synthetic
from jaxsel import FoBaClassifier


def largest_size(model):
    return np.cumsum(model.path_.actions).max()


@pytest.mark.exhaustive
def test_a_run_goes_on_only_while_its_adds_matter():
    X, y = synthetic(1500, 30, 6, logistic=True)
    assert largest_size(FoBaClassifier(max_features=6).fit(X, y)) == 9
    assert largest_size(FoBaClassifier(max_features=4).fit(X, y)) == 8
    assert largest_size(FoBaClassifier(max_features=6, rule="gradient").fit(X, y)) == 12


@pytest.mark.slow
def test_one_run_holds_the_answer_for_every_smaller_size():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 4)) @ rng.normal(size=(4, 30)) + 0.4 * rng.normal(size=(300, 30))
    y = X[:, :5].sum(axis=1) / 2 + rng.logistic(size=300) > 0
    whole = FoBaClassifier(max_features=8).fit(X, y)
    for size in range(1, 8):
        own = FoBaClassifier(max_features=size).fit(X, y)
        assert_array_equal(whole.at_point(size).support_, own.support_)
