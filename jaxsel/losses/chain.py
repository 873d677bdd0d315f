"""Inference on a chain of labels, given its scores.

A sequence of labels y scores ``sum_t emissions[t, y[t]] + sum_t transitions[y[t-1], y[t]]``.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.compiling import compiled
from jaxsel._core.lanes import in_any_lane


@compiled()
def log_partition(emissions: jax.Array, transitions: jax.Array, lengths: Any = None) -> jax.Array:
    """Return the log of the sum of ``exp(score)`` over all label sequences. Differentiable.

    Parameters
    ----------
    emissions : array of shape (n, T, L)
    transitions : array of shape (L, L)
    lengths : integer array of shape (n,), optional
        Later steps are padding.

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
    # Rescaled probabilities are three times as fast as logarithms. They are as exact, whatever
    # the emissions, while no transition is so unlikely that a label lost to underflow could matter.
    safe_spread = -float(jnp.finfo(emissions.dtype).minexp) / 6
    extreme = in_any_lane(~(jnp.ptp(lax.stop_gradient(transitions)) <= safe_spread))
    return lax.cond(extreme, _by_logarithms, _by_rescaling, emissions, transitions, inside)


def _time_major(
    emissions: jax.Array, transitions: jax.Array, lengths: Any
) -> tuple[jax.Array, jax.Array]:
    """Return (T, L, n) emissions, zero in the padding, and the (T, n) mask of real steps."""
    if emissions.ndim != 3 or transitions.shape != (emissions.shape[2],) * 2:
        raise ValueError(
            f"emissions and transitions must have shapes (n, T, L) and (L, L), "
            f"not {emissions.shape} and {transitions.shape}."
        )
    n, n_steps, _ = emissions.shape
    lengths = (
        jnp.full(n, n_steps, jnp.int32) if lengths is None else jnp.asarray(lengths, jnp.int32)
    )
    inside = jnp.arange(n_steps, dtype=jnp.int32)[:, None] < lengths[None]
    return jnp.where(inside[:, None], emissions.transpose(1, 2, 0), 0), inside


def _by_rescaling(emissions: jax.Array, transitions: jax.Array, inside: jax.Array) -> jax.Array:
    peak, top = lax.stop_gradient((emissions.max(axis=1), transitions.max()))
    moves = jnp.exp(transitions - top).T

    def step(reach: jax.Array, likelihood: jax.Array) -> tuple[jax.Array, jax.Array]:
        joint = reach * likelihood
        total = joint.sum(axis=0)
        return moves @ (joint / total[None]), total

    totals = lax.scan(step, jnp.ones_like(emissions[0]), jnp.exp(emissions - peak[:, None]))[1]
    terms = (jnp.log(totals) + peak).at[1:].add(top)
    return jnp.where(inside, terms, 0).sum(axis=0)


def _by_logarithms(emissions: jax.Array, transitions: jax.Array, inside: jax.Array) -> jax.Array:
    @jax.checkpoint
    def step(reach: jax.Array, emission: jax.Array) -> tuple[jax.Array, jax.Array]:
        total = jax.nn.logsumexp(reach + emission, axis=0)
        belief = reach + emission - total[None]
        return jax.nn.logsumexp(belief[:, None] + transitions[:, :, None], axis=0), total

    return jnp.where(inside, lax.scan(step, jnp.zeros_like(emissions[0]), emissions)[1], 0).sum(
        axis=0
    )


@compiled()
def marginals(emissions: jax.Array, transitions: jax.Array, lengths: Any = None) -> jax.Array:
    """Return the probability of each label at each step: the gradient of `log_partition`.

    Parameters
    ----------
    emissions, transitions, lengths : as in `log_partition`

    Returns
    -------
    Array of shape (n, T, L)
        Zero in the padding.
    """
    return jax.grad(lambda scores: log_partition(scores, transitions, lengths).sum())(emissions)


@compiled()
def viterbi(emissions: jax.Array, transitions: jax.Array, lengths: Any = None) -> jax.Array:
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

    def forward(reach: jax.Array, emission: jax.Array) -> tuple[jax.Array, jax.Array]:
        best = reach + emission
        best -= best.max(axis=0, keepdims=True)
        return jnp.max(best[:, None] + transitions[:, :, None], axis=0), best

    def backward(
        following: jax.Array, step: tuple[jax.Array, jax.Array]
    ) -> tuple[jax.Array, jax.Array]:
        best, real = step
        onward = jnp.where(following[None] >= 0, transitions[:, following], 0)
        label = jnp.where(real, jnp.argmax(best + onward, axis=0).astype(jnp.int32), -1)
        return label, label

    best = lax.scan(forward, jnp.zeros_like(emissions[0]), emissions)[1]
    beyond = jnp.full(inside.shape[1], -1, jnp.int32)
    return lax.scan(backward, beyond, (best, inside), reverse=True)[1].T
