"""What adding or removing edges would do to a fitted graph, in closed form.

A move sets one edge, and refits the diagonal at its two nodes: a step of iterative proportional
scaling (Speed and Kiiveri, 1986). S and W are as in `jaxsel.losses.log_det`, both with a diagonal
of ones, and s and w are their entries at an edge.
"""

import jax
import jax.numpy as jnp

from jaxsel._core.numerics import take_padded
from jaxsel.losses.log_det import LogDetRestriction, edge_numbers
from jaxsel.losses.objective import join


def best_at_nodes(merit: jax.Array, n_nodes: int) -> jax.Array:
    """Return each node's first edge of the highest merit; -1 if all of its edges have -inf."""
    edges = edge_numbers(n_nodes)
    table = take_padded(merit, edges, fill=-jnp.inf)
    best = jnp.take_along_axis(edges, table.argmax(axis=1)[:, None], axis=1)[:, 0]
    return jnp.where(table.max(axis=1) > -jnp.inf, best, -1)


class FittedGraph:
    """A restriction at its minimiser theta."""

    def __init__(self, restriction: LogDetRestriction, theta: jax.Array) -> None:
        self.restriction, self.objective, self.theta = restriction, restriction.objective, theta
        self.W, self.weights = restriction.covariance(theta), restriction.expand(theta)[0][:, 0]

    def edge_changes(self) -> jax.Array:
        """Return what each absent edge would gain, and what the removal of each other would lose.

        Without the edge, the pair's own precision has some entry c off the diagonal, and at best
        ``a = 1/2 + sqrt(1/4 + c^2)`` on it. The loss then lies ``2 a + 2 s c - log a - 2 -
        log(1 - s^2)`` above that with the edge. A whole refit gives the same for an edge on no
        cycle; for any other, this understates a gain and overstates a loss.
        """
        i, j = self.objective.pairs.T
        s = self.objective.correlation[i, j]
        w = jnp.where(self.weights == 0, self.W[i, j], s)  # on the graph, only rounding parts them
        best, c = -s / (1 - s**2), -w / (1 - w**2) - self.weights
        # As differences from the best c, which keeps the digits of a small change.
        root, best_root = jnp.sqrt(0.25 + c**2), jnp.sqrt(0.25 + best**2)
        rise = (c - best) * (c + best) / (root + best_root)
        change = 2 * (rise + s * (c - best)) - jnp.log1p(rise / (0.5 + best_root))
        return jnp.where(self.objective.usable & (change > 0), change, 0)

    def overlaps(self, edges: jax.Array) -> jax.Array:
        """Return how far each of some moves does the work of each other, as a correlation.

        A move acts on the product ``u v`` of the residuals of its two columns given each other.
        """
        i, j = take_padded(self.objective.pairs, edges).T
        s, w = self.objective.correlation[i, j], jnp.where(edges >= 0, self.W[i, j], 0)

        def residuals(A: jax.Array) -> tuple[jax.Array, jax.Array]:
            return A[i] - w[:, None] * A[j], A[j] - w[:, None] * A[i]

        (uu, vu), (uv, vv) = (residuals(own.T) for own in residuals(self.W))
        weights = take_padded(self.weights, edges)
        direction = jnp.sign(jnp.where(weights == 0, s - w, weights))
        unit = direction / ((1 - w**2) * jnp.sqrt(1 + w**2))
        return (uu * vv + uv * vu) * jnp.outer(unit, unit)

    def start_without(self, leaving: jax.Array) -> jax.Array:
        """Raise the diagonal, so that Theta stays positive definite once some edges are zeroed."""
        (weights, free), (i, j) = self.restriction.split(self.theta), self.restriction.pairs.T
        lost, ratio = jnp.where(leaving, jnp.abs(weights[:, 0]), 0), jnp.sqrt(free[i] / free[j])
        return join(weights, free.at[i].add(lost * ratio).at[j].add(lost / ratio))
