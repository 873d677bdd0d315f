"""Stretching a column whose values crowd together, so that a spline can follow them all.

A spline spends its knots and its roughness evenly along its axis. Along a skewed or heavy-tailed
column, that leaves nothing for the bulk of the rows. So half of such a column's axis is its rank:
the arcsine of it, and linear between a few nodes. The other half is its value, which keeps room for
the tails and lets a curve go on beyond them.
"""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel._core.numerics import safe_divide

_NODES = 33
# The typical gap between neighbouring values, as a share of what even spacing would give. It is
# about 0.55 for a normal column, 0.35 for an exponential one and 0.1 for a lognormal one.
_CROWDED = 0.25
_SPREAD = 1.46  # gives the stretched axis a variance near 1


def nodes_of(x: jax.Array, counted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Return the rows that serve as nodes, and their places on the axis; zeros if it is plain."""
    order = jnp.argsort(x := jnp.where(counted, x, jnp.inf)).astype(jnp.int32)
    values = x[order]
    rank = jnp.cumsum(jnp.pad((values[1:] > values[:-1]) & (values[1:] < jnp.inf), (1, 0)))
    levels = jnp.asarray(1 - np.cos(np.linspace(0, np.pi, _NODES)), x.dtype) / 2
    wanted = jnp.round(levels * rank[-1] + 1e-3)  # the offset keeps rounding off the middle node
    rows, share = (
        order[jnp.searchsorted(rank, wanted)],
        safe_divide(wanted, rank[-1].astype(x.dtype)),
    )
    widths, shares = safe_divide(jnp.diff(x[rows]), jnp.ptp(x[rows])), jnp.diff(share)
    # Rows are compared, as fused arithmetic can leave a trace between two equal shares.
    log_gap = shares @ jnp.log(jnp.where(rows[1:] != rows[:-1], safe_divide(widths, shares), 1))
    return rows, jnp.where(log_gap < np.log(_CROWDED), _SPREAD * jnp.arcsin(2 * share - 1), 0)


def stretched(x: jax.Array, nodes: jax.Array, places: jax.Array) -> jax.Array:
    """Return the places of (m, ...) values, given (..., nodes) arrays."""
    passed = safe_divide(x[..., None] - nodes[None, ..., :-1], jnp.diff(nodes)[None])
    ranked = places[None, ..., 0] + jnp.sum(passed.clip(0, 1) * jnp.diff(places)[None], axis=-1)
    first, last = nodes[None, ..., 0], nodes[None, ..., -1]
    plain = places[None, ..., -1] * safe_divide(2 * x - first - last, last - first)
    return (ranked + plain) / 2


def axis_of(plain: jax.Array, bent: jax.Array, places: jax.Array) -> jax.Array:
    """Return the `stretched` coordinates of the columns that need them, and the plain of others."""
    return jnp.where(places[None, ..., -1] > 0, bent, plain)
