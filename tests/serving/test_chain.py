"""Decoding sequences laid end to end, against the kernels, which enumeration has checked."""

import numpy as np
import pytest

from jaxsel import losses
from jaxsel.serving import chain


@pytest.mark.parametrize(
    ("signal", "stickiness"), [(1, 0), (0.01, 12), (300, 40)], ids=["plain", "slow", "extreme"]
)
def test_decoding_agrees_with_the_kernels_however_slowly_a_chain_forgets(signal, stickiness):
    rng, lengths = np.random.default_rng(0), np.array([1, 700, 3, 40, 1, 255])
    emissions = signal * rng.normal(size=(6, 700, 3))
    transitions = rng.normal(size=(3, 3)) + stickiness * np.eye(3)
    inside = np.arange(700) < lengths[:, None]
    arguments = emissions[inside], transitions, np.nonzero(inside)[1] == 0
    labels = np.asarray(losses.viterbi(emissions, transitions, lengths))
    assert chain._viterbi(*arguments).tolist() == labels[inside].tolist()
    expected = np.asarray(losses.marginals(emissions, transitions, lengths))[inside]
    np.testing.assert_allclose(chain._marginals(*arguments), expected, atol=1e-9)
