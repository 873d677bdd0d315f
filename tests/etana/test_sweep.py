"""The backward sweep, against trying every threshold."""

import jax
import numpy as np
import pytest

from jaxsel import Status
from jaxsel.etana import backward_sweep


def staged(seed, n=60, n_stages=4):
    rng = np.random.default_rng(seed)
    y = rng.integers(3, size=n)
    scores = np.cumsum(rng.normal(size=(n_stages, n, 3)) + np.eye(3)[y], axis=0)
    return np.exp(scores) / np.exp(scores).sum(axis=2, keepdims=True), y, rng


def slow_sweep(proba, y, costs, penalties, weights):
    risks, answers = (proba @ penalties).min(axis=2), (proba @ penalties).argmin(axis=2)
    later, stage = penalties[y, answers[-1]], np.full(len(y), len(proba) - 1)
    for k in reversed(range(len(proba) - 1)):
        options = [risks[k] <= level for level in [*np.sort(risks[k])[::-1], -1]]
        totals = [np.where(own, penalties[y, answers[k]], costs[k] + later) for own in options]
        best = np.argmin(np.round(np.array(totals) @ weights, 9))
        later, stage = totals[best], np.where(options[best], k, stage)
    return stage, np.average(later, weights=weights)


@pytest.mark.parametrize("seed", range(6))
def test_equals_trying_every_threshold(seed):
    proba, y, rng = staged(seed)
    costs = rng.uniform(0.01, 0.3, (3, 60) if seed % 2 else 3)
    penalties, weights = rng.uniform(0.5, 2, (3, 3)) * (1 - np.eye(3)), rng.integers(1, 4, 60)
    found = backward_sweep(proba, y, costs=costs, misclassification=penalties, weights=weights)
    stage, loss = slow_sweep(proba, y, costs, penalties, weights)
    np.testing.assert_array_equal(found.stage(proba), stage)
    np.testing.assert_array_equal(found.stops(0, proba[0]), stage == 0)
    assert found.loss == pytest.approx(loss) and found.status == Status.COMPLETE


def test_maps_over_prices():
    proba, y, _ = staged(0)
    stages = jax.jit(jax.vmap(lambda cost: backward_sweep(proba, y, costs=cost).stage(proba)))
    cheap, dear = stages(np.array([0.02, 2.0]))
    np.testing.assert_array_equal(cheap, backward_sweep(proba, y, costs=0.02).stage(proba))
    assert cheap.any() and not dear.any()


def test_logits_are_not_taken_for_probabilities():
    proba, y, _ = staged(0)
    with pytest.raises(ValueError, match=r"proba\[0, 0\].*softmax"):
        backward_sweep(np.log(proba), y)
    assert jax.jit(backward_sweep)(np.log(proba), y).status == Status.INVALID_INPUT
    assert backward_sweep(jax.numpy.asarray(proba, "bfloat16"), y).status == Status.COMPLETE
    proba[:, 5] = 0
    assert backward_sweep(proba, y, weights=np.arange(60) != 5).status == Status.COMPLETE


def test_bad_input_is_named_or_flagged():
    proba, y, _ = staged(0)
    with pytest.raises(ValueError, match="stages, rows, classes"):
        backward_sweep(proba[0], y)
    with pytest.raises(ValueError, match="each of the 3 steps"):
        backward_sweep(proba, y, costs=np.ones(4))
    with pytest.raises(ValueError, match="needs the 4 stages"):
        backward_sweep(proba, y).stage(proba[:2])
    with pytest.raises(ValueError, match="for the 3 classes"):
        backward_sweep(proba, y).stops(0, proba[0, :, :2])
    with pytest.raises(ValueError, match="from 0 to 3"):
        backward_sweep(proba, y).stops(4, proba[0])
    assert backward_sweep(proba, y, costs=-1.0).status == Status.INVALID_INPUT
    proba[1, 5] = np.nan
    assert backward_sweep(proba, y).status == Status.NON_FINITE
    assert backward_sweep(proba, y, weights=np.arange(60) != 5).status == Status.COMPLETE
