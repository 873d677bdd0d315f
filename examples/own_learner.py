"""A base learner for boosting, which fits a multiple of tanh of one column."""

import jax
import jax.numpy as jnp

from jaxsel import boosting
from jaxsel.boosting.learner import Learner, StoredBasis, Terms, rows_of, weights_of


class TanhTerms(Terms):
    mean: jax.Array

    def features(self, x):  # (rows, terms, columns a term) to (rows, terms, features)
        return jnp.tanh(x) - self.mean[None, :, None]


class TanhBasis(StoredBasis):
    def restrict(self, view, candidates):
        return tanh_basis(view, candidates)


def tanh_basis(view, columns):
    weights, values = weights_of(view), jnp.tanh(rows_of(view).matrix.take(columns)).T
    mean = values @ weights
    centred = values - mean[:, None]
    variance = centred**2 @ weights
    eligible = (columns >= 0) & (variance > 1e-6)
    scale = (eligible / jnp.sqrt(jnp.where(eligible, variance, 1)))[:, None, None]
    return TanhBasis(
        shrinkage=jnp.ones_like(mean)[:, None],
        eligible=eligible,
        weights=weights,
        vectors=scale * centred[:, None],
        terms=TanhTerms(columns=columns[:, None], mean=mean),
        maps=scale,
    )


class Tanh(Learner):
    def prepare(self, view, exclude):
        return tanh_basis(view, jnp.where(exclude, -1, jnp.arange(len(exclude), dtype=jnp.int32)))


X = jax.random.normal(jax.random.key(0), (100, 5))
y = 2 * jnp.tanh(X[:, 3]) + 0.1 * jax.random.normal(jax.random.key(1), (100,))
path = boosting.fit(X, y, learner=Tanh(), n_steps=200)
assert path.support().tolist() == [False, False, False, True, False]
