"""Inference on a chain of labels, given its scores.

A sequence of labels y scores ``sum_t emissions[t, y[t]] + sum_t transitions[y[t-1], y[t]]``.
With potentials ``psi = exp(transitions)`` and ``phi = exp(emissions)``, the forward and backward
messages are ``alpha_t = phi_t * (psi' alpha_{t-1})`` and ``beta_t = psi (phi_{t+1} * beta_{t+1})``.

Recursions hold messages of shape (L, k, n). Here k is 1, or L for the transfer matrix of a stretch
(`stretches.py`). Where steps differ in their transitions (`idle.py`), these are an (L, L, R) table,
and (T, n) ``kinds`` say which of them leads to each step.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.batching import sum_over_tiles
from jaxsel._core.branching import any_in_batch
from jaxsel._core.compiling import compiled
from jaxsel._core.shapes import require_shape
from jaxsel._core.tuning import block_sizes
from jaxsel._core.types import ArrayLike, PyTree
from jaxsel.losses.stretches import scan_chain

Pair = tuple[jax.Array, jax.Array]
Triple = tuple[jax.Array, jax.Array, PyTree]


@compiled()
def log_partition(
    emissions: jax.Array, transitions: jax.Array, lengths: ArrayLike | None = None
) -> jax.Array:
    """Return the log of the sum of ``exp(score)`` over all label sequences.

    A sequence's score is the sum of its labels' emissions and of the transitions between them. The
    result is differentiable, and stays finite however large the scores are. Transitions that span
    more than 21, or 170 in float64, are summed in logarithms, which is slower.

    Parameters
    ----------
    emissions : array of shape (n, T, L)
        The score of each of L labels at each of T steps, in n sequences.
    transitions : array of shape (L, L)
        The score of going from the row's label to the column's.
    lengths : integer array of shape (n,), optional
        The number of steps in each sequence. Later steps are padding.

    Returns
    -------
    Array of shape (n,)

    Examples
    --------
    >>> import jax.numpy as jnp
    >>> round(float(jnp.exp(log_partition(jnp.zeros((1, 3, 2)), jnp.zeros((2, 2)))[0])))
    8
    """
    emissions, inside = _time_major(emissions, transitions, lengths)
    return log_partition_of(lambda emission: emission, emissions, transitions, inside)


def log_partition_of(
    emit: Callable[[jax.Array], jax.Array],
    inputs: jax.Array,
    transitions: jax.Array,
    inside: jax.Array,
    kinds: jax.Array | None = None,
) -> jax.Array:
    """Return `log_partition`, making each step's (L, n) emissions from its slice of the inputs."""

    def by_rescaling() -> jax.Array:
        top = lax.stop_gradient(transitions.max())
        psi = jnp.exp(transitions - top)

        def step(predicted: jax.Array, x: jax.Array, kind: jax.Array | None) -> Triple:
            emission = emit(x)
            peak = lax.stop_gradient(emission.max(axis=0))
            alpha, total = _condition(predicted, jnp.exp(emission - peak[None]))
            if kind is None:
                moved = (psi.T @ lax.collapse(alpha, 1)).reshape(alpha.shape)
            else:
                moved = _move(psi, kind, alpha)
            return alpha, moved, jnp.log(total) + peak

        terms = _forward(step, jnp.ones_like(emit(inputs[0])), inputs, kinds)
        return jnp.where(inside, terms, 0).sum(axis=0) + top * inside[1:].sum(0, top.dtype)

    by_logarithms = functools.partial(_by_logarithms, emit, inputs, transitions, inside, kinds)
    return lax.cond(is_extreme(transitions), by_logarithms, by_rescaling)


def expectations(
    emissions: jax.Array,
    transitions: jax.Array,
    inside: jax.Array,
    weights: jax.Array,
    kinds: jax.Array | None = None,
) -> tuple[jax.Array, Pair]:
    """Return ``weights @ log_partition`` and its gradients in (T, L, n) emissions and transitions.

    This is the forward-backward algorithm, which takes half the time of automatic differentiation.
    """
    require_shape("inside", inside, (len(emissions), len(weights)), "shape (steps, sequences)")

    def by_rescaling() -> tuple[jax.Array, Pair]:
        peak, top = emissions.max(axis=1), transitions.max()
        psi, phi = jnp.exp(transitions - top), jnp.exp(emissions - peak[:, None])

        def forward(predicted: jax.Array, phi: jax.Array, kind: jax.Array | None) -> Triple:
            alpha, total = _condition(predicted, phi)
            return alpha, _move(psi, kind, alpha), (alpha[:, 0], total)

        def backward(beta: jax.Array, step: tuple[jax.Array, ...]) -> tuple[jax.Array, Pair]:
            phi, total, real, kind = step
            message = beta * phi[:, None] / total[None, None]
            earlier = _times(message, _at(psi, kind))
            return jnp.where(real[None, None], earlier, beta), (beta[:, 0], message[:, 0])

        ones = jnp.ones_like(emissions[0])
        alphas, totals = _forward(forward, ones, phi, kinds)
        betas, messages = scan_chain(
            backward,
            ones[:, None],
            (phi, totals, inside, kinds),
            identity=_identity(ones),
            transfer=_times,
            reverse=True,
        )
        shares = jnp.where(inside, weights[None], 0)
        value = jnp.sum(shares * (jnp.log(totals) + peak)) + top * shares[1:].sum()
        later = (messages * shares[:, None])[1:]
        if kinds is None:
            pairs = jnp.einsum("thn,tln->hl", alphas[:-1], later)
        else:
            pairs = _pairs_by_kind(alphas[:-1], later, kinds[1:], psi.shape[2])
        return value, (alphas * betas * shares[:, None], pairs * psi)

    def total(emissions: jax.Array, transitions: jax.Array) -> jax.Array:
        return weights @ _by_logarithms(lambda own: own, emissions, transitions, inside, kinds)

    def by_logarithms() -> tuple[jax.Array, Pair]:
        return jax.value_and_grad(total, (0, 1))(emissions, transitions)

    return lax.cond(is_extreme(transitions), by_logarithms, by_rescaling)


def _at(transitions: jax.Array, kind: jax.Array | None) -> jax.Array:
    """Return one step's transitions, of shape (L, L, 1) or (L, L, n)."""
    return transitions[:, :, None] if kind is None else transitions[:, :, kind]


def _move(psi: jax.Array, kind: jax.Array | None, messages: jax.Array) -> jax.Array:
    """Return ``psi' messages``."""
    return _times(messages, _at(psi.swapaxes(0, 1), kind))


def _times(messages: jax.Array, matrix: jax.Array) -> jax.Array:
    """Multiply (L, k, n) messages by each sequence's matrix, from the left."""
    return jnp.sum(matrix[:, :, None] * messages[None], axis=1)


def _identity(like: jax.Array) -> jax.Array:
    """Return the (L, L, n) transfer matrices of no steps, given an (L, n) array."""
    return jnp.tile(jnp.eye(len(like), dtype=like.dtype)[:, :, None], (1, 1, like.shape[1]))


def _condition(predicted: jax.Array, phi: jax.Array) -> Pair:
    """Return a step's alpha, scaled to sum to 1, and that sum; their logs add to log Z."""
    joint = predicted * phi[:, None]
    total = joint.sum(axis=(0, 1))
    return joint / total[None, None], total


def _forward(
    step: Callable[[jax.Array, jax.Array, jax.Array | None], Triple],
    ones: jax.Array,
    xs: jax.Array,
    kinds: jax.Array | None,
) -> PyTree:
    """Scan a step that turns a predicted message into alpha, the next prediction and an output."""

    def with_mass(state: Pair, x: Pair) -> tuple[Pair, PyTree]:
        alpha, predicted, output = step(state[0], *x)
        return (predicted, alpha.sum(axis=0, keepdims=True)), output

    def transfer(state: Pair, matrices: Pair) -> Pair:
        # The mass gives a prediction the scale that it would have had, of an alpha that sums to 1.
        predicted, mass = (_times(state[0], matrix) for matrix in matrices)
        return predicted / mass, state[1]

    start, identity = (ones[:, None], ones[:1, None]), (_identity(ones), ones[None])
    return scan_chain(with_mass, start, (xs, _onward(kinds)), identity=identity, transfer=transfer)


def _onward(kinds: jax.Array | None) -> jax.Array | None:
    """Return the kinds of the transitions that leave each step."""
    return None if kinds is None else jnp.roll(kinds, -1, axis=0)


def _pairs_by_kind(
    earlier: jax.Array, later: jax.Array, kinds: jax.Array, n_kinds: int
) -> jax.Array:
    """Sum the outer products of (T, L, n) messages by their kind, into (L, L, R)."""

    def of_tile(counted: jax.Array, h: jax.Array, to: jax.Array, kind: jax.Array) -> jax.Array:
        of_kind = jax.nn.one_hot(kind, n_kinds, dtype=h.dtype) * counted[:, None]
        return jnp.tensordot(h[:, :, None] * to[:, None], of_kind, (0, 0))

    n_labels, ones = earlier.shape[1], jnp.ones(kinds.size, earlier.dtype)
    rows = (own.swapaxes(1, 2).reshape(-1, n_labels) for own in (earlier, later))
    size = block_sizes().tile_elements // n_labels**2
    return sum_over_tiles(of_tile, ones, *rows, kinds.ravel(), size=size)


def is_extreme(transitions: jax.Array) -> jax.Array:
    """Tell whether a recursion must work in logarithms."""
    # Rescaled probabilities are three times as fast as logarithms. They are as exact, whatever
    # the emissions, while no transition is so unlikely that a label lost to underflow could matter.
    safe_spread = -float(jnp.finfo(transitions.dtype).minexp) / 6
    return any_in_batch(~(jnp.ptp(lax.stop_gradient(transitions)) <= safe_spread))


def _time_major(emissions: jax.Array, transitions: jax.Array, lengths: ArrayLike | None) -> Pair:
    """Return (T, L, n) emissions, zero in the padding, and the (T, n) mask of real steps."""
    require_shape("emissions", emissions, (None, None, None), "shape (sequences, steps, labels)")
    n, n_steps, n_labels = emissions.shape
    require_shape("transitions", transitions, (n_labels,) * 2, "a row and a column for each label")
    ends = jnp.full(n, n_steps, jnp.int32) if lengths is None else jnp.asarray(lengths, jnp.int32)
    inside = jnp.arange(n_steps, dtype=jnp.int32)[:, None] < ends[None]
    return jnp.where(inside[:, None], emissions.transpose(1, 2, 0), 0), inside


def _by_logarithms(
    emit: Callable[[jax.Array], jax.Array],
    inputs: jax.Array,
    transitions: jax.Array,
    inside: jax.Array,
    kinds: jax.Array | None,
) -> jax.Array:
    @jax.checkpoint
    def step(predicted: jax.Array, step: Pair) -> Pair:
        x, kind = step
        joint = predicted + emit(x)
        total = jax.nn.logsumexp(joint, axis=0)
        log_alpha = joint - total[None]
        return jax.nn.logsumexp(log_alpha[:, None] + _at(transitions, kind), axis=0), total

    terms = lax.scan(step, jnp.zeros_like(emit(inputs[0])), (inputs, _onward(kinds)))[1]
    return jnp.where(inside, terms, 0).sum(axis=0)


@compiled()
def marginals(
    emissions: jax.Array, transitions: jax.Array, lengths: ArrayLike | None = None
) -> jax.Array:
    """Return the probability of each label at each step: the gradient of `log_partition`.

    Parameters
    ----------
    emissions, transitions, lengths : as in `log_partition`

    Returns
    -------
    Array of shape (n, T, L)
        Differentiable, and zero in the padding.
    """
    emissions, inside = _time_major(emissions, transitions, lengths)
    ones = jnp.ones_like(emissions[0, 0])
    return expectations(emissions, transitions, inside, ones)[1][0].transpose(2, 0, 1)


@compiled()
def viterbi(
    emissions: jax.Array, transitions: jax.Array, lengths: ArrayLike | None = None
) -> jax.Array:
    """Return the label sequence of highest score.

    Parameters
    ----------
    emissions, transitions, lengths : as in `log_partition`

    Returns
    -------
    integer Array of shape (n, T)
        -1 in the padding.
    """
    emissions, inside = _time_major(emissions, transitions, lengths)
    n_labels, n = emissions.shape[1:]

    def max_product(matrix: jax.Array, scores: jax.Array) -> jax.Array:
        return jnp.max(matrix[:, :, None] + scores[None], axis=1)

    def forward(predicted: jax.Array, emission: jax.Array) -> Pair:
        best = predicted + emission[:, None]
        best -= best.max(axis=(0, 1), keepdims=True)
        return max_product(transitions.T[:, :, None], best), best[:, 0]

    def transfer(predicted: jax.Array, matrix: jax.Array) -> jax.Array:
        predicted = max_product(matrix, predicted)
        return predicted - predicted.max(axis=0, keepdims=True)

    def backward(following: jax.Array, step: Pair) -> Pair:
        best, real = step
        onward = jnp.where(following[None] >= 0, transitions[:, following], 0)
        label = jnp.argmax(best[:, None] + onward, axis=0).astype(jnp.int32)
        label = jnp.where(real[None], label, -1)
        return label, label[0]

    zeros = jnp.zeros_like(emissions[0])
    identity = jnp.log(_identity(zeros))
    best = scan_chain(forward, zeros[:, None], emissions, identity=identity, transfer=transfer)
    # Going back, a stretch maps each label that may follow it, or none, to its own first label.
    labels = jnp.tile(jnp.arange(-1, n_labels, dtype=jnp.int32)[:, None], (1, n))
    return scan_chain(
        backward,
        labels[:1],
        (best, inside),
        identity=labels,
        transfer=lambda following, firsts: jnp.take_along_axis(firsts, following + 1, axis=0),
        reverse=True,
    ).T
