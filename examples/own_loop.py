"""A greedy loop, matching pursuit, on the Gram view of the data."""

import jax.numpy as jnp
from sklearn.datasets import load_diabetes

from jaxsel import linalg


class MatchingPursuit(linalg.Method):
    view: linalg.GramView

    def init(self):
        correlation = self.view.targets.correlation[0]
        return jnp.zeros_like(correlation), correlation, 0

    def running(self, state):
        return state[2] < 20

    def step(self, state):
        weights, correlation, count = state
        pick = jnp.argmax(jnp.abs(correlation))
        running = self.running(state)  # past the end, neither the fit nor the count may change
        move = jnp.where(running, correlation[pick], 0)
        column = self.view.columns(pick[None])[0]
        return weights.at[pick].add(move), correlation - move * column, count + running


view = linalg.gram_view(*load_diabetes(return_X_y=True))
weights, _, count = linalg.run(MatchingPursuit(view=view))
assert count == 20
