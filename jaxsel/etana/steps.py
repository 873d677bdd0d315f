"""Compiled steps for a caller that holds the rows' state and gets their values itself."""

import jax
import jax.numpy as jnp

from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import take_padded
from jaxsel.etana.policy import Decision, Policy
from jaxsel.etana.reading import Reading


@compiled()
def start(policy: Policy) -> tuple[Reading, Decision]:
    """Return the state and the answer of one row that has read nothing."""
    reading = policy.start(1)
    return reading, policy.decision(reading)


@compiled()
def read_one(
    policy: Policy, reading: Reading, stage: jax.Array, values: jax.Array
) -> tuple[Reading, Decision]:
    """Give rows their (m,) values at one stage."""
    reading = policy.observe(reading, stage, values.astype(reading.cost.dtype))
    return reading, policy.decision(reading)


@compiled()
def read_block(
    policy: Policy, reading: Reading, first: jax.Array, values: jax.Array
) -> tuple[Reading, Decision]:
    """Let rows read as they wish in (m, k) values of the stages from ``first`` on."""
    width, values = values.shape[1], values.astype(reading.cost.dtype)

    def take(stages: jax.Array) -> jax.Array:
        return take_padded(values, jnp.maximum(stages - first, -1), axis=1)

    reading = policy.read_on(reading, take, first, first + width)
    return reading, policy.decision(reading)
