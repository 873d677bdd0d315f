"""A data layout that keeps a low-rank X as its two factors."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxsel import anytime, linalg
from jaxsel._core.pytree import Record


class LowRank(Record):
    """X = left @ right, which is never formed."""

    left: jax.Array
    right: jax.Array
    fetch_columns = 8  # how many products with X cost little more than one

    @property
    def shape(self):
        return len(self.left), self.right.shape[1]

    @property
    def dtype(self):
        return self.left.dtype

    def typical_row(self, weights):
        return jax.lax.stop_gradient(self.left.mean(axis=0) @ self.right)

    def take(self, columns):
        return self.left @ jnp.where(columns[None] >= 0, self.right[:, columns], 0)

    def restrict(self, columns):
        return linalg.as_matrix(self.take(columns))

    def correlate(self, weights, vectors, scaling):
        return self._products(weights, vectors, scaling.shift)

    def moments(self, weights, vectors, shift):
        def sums(x, mass, shift):
            return mass[:, 0] @ (x - shift), mass[:, 0] @ (x - shift) ** 2

        mean, square = self.map_columns(sums, weights[:, None], shift)
        return self._products(weights, vectors, shift), mean, jnp.sqrt(square)

    def gram(self, weights, scaling):
        return self.blocks(weights, scaling, jnp.arange(self.shape[1])[None])[0]

    def blocks(self, weights, scaling, index):
        def block(columns):
            Z = scaling.take(columns).apply(self.take(columns))
            return Z.T @ (weights[:, None] * Z)

        return jax.lax.map(block, index)

    def map_columns(self, function, mass, *per_column, entry_size=1):
        columns = self.right.T, per_column
        return jax.lax.map(lambda c: function(self.left @ c[0], mass, *c[1]), columns)

    def _products(self, weights, vectors, shift):
        weighted = vectors.T * weights[None]
        return weighted @ self.left @ self.right - jnp.outer(weighted.sum(axis=1), shift)


rng = np.random.default_rng(0)
left, right = rng.normal(size=(60, 8)), rng.normal(size=(8, 300))
y = left @ right[:, 5] + 0.3 * rng.normal(size=60)
path = anytime.fit(LowRank(left=jnp.asarray(left), right=jnp.asarray(right)), y, max_steps=3)
assert path.order.tolist() == anytime.fit(left @ right, y, max_steps=3).order.tolist()
