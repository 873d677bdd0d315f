"""A whole method, which keeps the columns most correlated with y, each with its own slope."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import RegressorMixin

from jaxsel import PathCV, Status, linalg
from jaxsel._core.pytree import Record
from jaxsel.estimators._inputs.table import TableOptions
from jaxsel.estimators.base import FitPlan, Selector, parameters


class ScreenPath(Record):
    coef: jax.Array  # (p + 1, p): row k is the model of k columns
    intercept: jax.Array
    status: jax.Array

    def step_at(self, sizes):
        return sizes

    def mean_losses(self, X, y, weights):
        rows = linalg.as_matrix(X).take(jnp.arange(self.coef.shape[1]))
        return (
            (self.coef @ rows.T + self.intercept[:, None] - y[None]) ** 2 @ weights / weights.sum()
        )

    def first_selected(self, count):
        return self.coef[count] != 0


def screen(X, y, *, weights=None, progress=None):
    view = linalg.gram_view(X, y, weights=weights)
    r, scaling = view.targets.correlation[0], view.scaling
    rank = jnp.argsort(jnp.argsort(-jnp.abs(r)))
    slopes = r * view.targets.scale * scaling.inverse_scale
    coef = jnp.where(rank[None] < jnp.arange(len(r) + 1)[:, None], slopes[None], 0)
    status = jnp.maximum(scaling.status, Status.COMPLETE)
    return ScreenPath(coef=coef, intercept=view.targets.mean - coef @ scaling.mean, status=status)


@parameters  # writes the constructor
class Screen(RegressorMixin, Selector):
    size: int = 1

    def _table_options(self):  # how to read the user's table
        return TableOptions(missing="error")

    def plan_fit(self, data):  # the kernel to run on it, with keyword options only
        sizes = np.arange(len(data.table.source) + 1)
        return FitPlan(
            kernel=functools.partial(screen), parameter="size", points=lambda path: sizes
        )

    def _unpack(self, path):  # the fitted attributes, from NumPy arrays
        self.coef_, self.intercept_ = path.coef[self.size], path.intercept[self.size]
        self.support_ = self.table_.support_of(np.flatnonzero(self.coef_))

    def predict(self, X):
        return self.table_.matrix(self._read_checked(X)) @ self.coef_ + self.intercept_


rng = np.random.default_rng(0)
X = rng.normal(size=(200, 6))
search = PathCV(Screen(), choose="one_se").fit(X, X[:, 1] - X[:, 4] + rng.normal(size=200))
assert search.get_support(indices=True).tolist() == [1, 4]
