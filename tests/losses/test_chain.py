import re

import chex
import jax
import numpy as np
import pytest
from scipy.special import logsumexp, softmax

from jaxsel import device_settings, losses
from jaxsel.losses.chain import expectations
from tests.reference import foba as reference

LENGTHS = np.array([5, 3, 1, 0])


@pytest.fixture(params=[2**30, 2], ids=["one level", "two levels"])
def levels(request):
    with device_settings(longest_scan=request.param):
        yield


@pytest.mark.sweep
@pytest.mark.usefixtures("levels")
@pytest.mark.parametrize(("emission_size", "transition_size"), [(1, 1), (900, 1), (900, 900)])
def test_inference_equals_enumeration(emission_size, transition_size):
    rng = np.random.default_rng(0)
    emissions = emission_size * rng.normal(size=(4, 5, 3))
    transitions, inside = transition_size * rng.normal(size=(3, 3)), np.arange(5) < LENGTHS[:, None]
    padded = np.where(inside[:, :, None], emissions, np.nan)
    log_z, beliefs, best = (
        method(padded, transitions, LENGTHS)
        for method in (losses.log_partition, losses.marginals, losses.viterbi)
    )
    moves = np.zeros((3, 3))
    for i, length in enumerate(LENGTHS[:-1]):
        paths, scores = reference.all_paths(emissions[i, :length], transitions)
        labels, chance = np.eye(3)[paths], softmax(scores)
        assert log_z[i] == pytest.approx(logsumexp(scores), rel=1e-12)
        np.testing.assert_allclose(beliefs[i, :length], np.tensordot(chance, labels, 1), atol=1e-10)
        assert best[i, :length].tolist() == paths[scores.argmax()].tolist()
        moves += np.einsum("a,ath,atl->hl", chance, labels[:, :-1], labels[:, 1:])
    assert log_z[-1] == 0 and not beliefs[~inside].any() and (best[~inside] == -1).all()

    arguments = emissions.transpose(1, 2, 0), transitions, inside.T, np.ones(4)
    total, (_, found) = jax.jit(expectations)(*arguments)
    assert total == pytest.approx(log_z.sum())
    np.testing.assert_allclose(found, moves, atol=1e-10)


def test_without_transitions_each_step_is_a_softmax():
    emissions = np.random.default_rng(0).normal(size=(4, 5, 3))
    found = losses.marginals(emissions, np.zeros((3, 3)), np.full(4, 5))
    np.testing.assert_allclose(found, softmax(emissions, axis=2))


@pytest.mark.sweep
@pytest.mark.usefixtures("levels")
def test_long_sequences_with_extreme_scores_in_float32():
    with jax.enable_x64(False):
        both = jax.jit(jax.value_and_grad(lambda *a: losses.log_partition(*a)[0], (0, 1)))
        emissions, zeros = np.tile([1000.0, -1000], (1, 1000, 1)), np.zeros((2, 2))
        assert (losses.marginals(emissions, zeros) == emissions.clip(0, 1)).all()
        log_z, gradients = both(emissions, zeros)
        assert log_z == 1e6 and gradients[1].tolist() == [[999, 0], [0, 0]]
        log_z, gradients = both(0 * emissions, zeros)
        assert log_z == pytest.approx(1000 * np.log(2), rel=1e-5) and (gradients[0] == 0.5).all()


@pytest.mark.slow
def test_two_levels_equal_one_where_sequences_end_anywhere_and_labels_are_forbidden():
    rng = np.random.default_rng(0)
    emissions, transitions = 5 * rng.normal(size=(24, 23, 3)), 3 * rng.normal(size=(3, 3))
    emissions[:, :, 0][rng.random((24, 23)) < 0.3] = -np.inf

    def infer(emissions, transitions):
        arguments = emissions, transitions, np.arange(24)
        slope = jax.grad(lambda V: losses.log_partition(emissions, V, np.arange(24)).sum())
        return slope(transitions), losses.marginals(*arguments), losses.viterbi(*arguments)

    expected = jax.jit(infer)(emissions, transitions)
    with device_settings(longest_scan=2):
        chex.assert_trees_all_close(jax.jit(infer)(emissions, transitions), expected, rtol=1e-11)


@pytest.mark.parametrize(("n_labels", "longest"), [(3, 30), (300, 900)])
def test_a_long_chain_is_cut_on_an_accelerator_if_its_transfer_matrices_fit(n_labels, longest):
    with device_settings(like="accelerator", memory_bytes=8e9):
        program = jax.make_jaxpr(losses.viterbi)(np.zeros((2, 900, n_labels)), np.eye(n_labels))
    assert max(map(int, re.findall(r"length=(\d+)", str(program)))) == longest


def test_shapes_are_checked():
    with pytest.raises(ValueError, match="a row and a column for each label"):
        losses.viterbi(np.zeros((2, 3, 4)), np.zeros((3, 3)))
