"""What the loop asks of a base learner.

A learner offers candidates. Under row weights W that sum to 1, candidate c smooths by
``H = F'F W``, where the r rows of F are orthogonal: ``F W F' = diag(shrinkage)``. Learners other
than the linear one also fit a constant. It is common to all their candidates and orthogonal to
every F, so the loop carries it as one number.

Three classes describe a learner, and a new one subclasses each of them:

- `Learner` holds the static options. Write its ``prepare``, which returns the basis.
- `Basis` holds F for every candidate, on the training rows. If F fits in memory, subclass
  `StoredBasis` and write only ``restrict``, which builds the picked candidates again for
  gradients. Otherwise subclass `Basis`, and also write ``describe``, and a ``take`` and a
  ``correlate`` that compute on demand, as ``jaxsel.boosting.stumps`` does with histograms.
- `Terms` holds what it takes to evaluate the candidates on new rows. Write its ``features``, which
  the basis's ``maps`` turn into F.

Wherever candidates or columns are listed, the index -1 is padding, and must give zeros.

Pass an instance as ``learner`` to `jaxsel.boosting.fit` or to an estimator. Only the built-in
learners can be saved, or predict without JAX. ``examples/own_learner.py`` is a whole learner.
"""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxsel._core.numerics import take_padded
from jaxsel._core.pytree import Record
from jaxsel._data.views import GramView, LazyGram, RowsView
from jaxsel._models.terms import Terms as Terms


class Basis(Record):
    """The candidates of a learner on the training rows."""

    fits_constant: ClassVar[bool] = True
    rounding: ClassVar[float] = 1.0  # the error of its products, against that of plain columns

    shrinkage: jax.Array  # of shape (candidates, r)
    eligible: jax.Array  # the mask of the candidates that may be picked

    @property
    def fetch_count(self) -> int:
        """How many candidates' Gram rows are worth computing together."""
        return 1

    def take(self, candidates: jax.Array) -> jax.Array:
        """Return F of shape (k, r, n), with zeros for the padding -1."""
        raise NotImplementedError

    def take_all(self) -> jax.Array:
        """Return F of every candidate."""
        return self.take(jnp.arange(len(self.eligible), dtype=jnp.int32))

    def correlate(self, vectors: jax.Array) -> jax.Array:
        """Return ``V W F'`` over all candidates, of shape (t, candidates * r), for V of (t, n)."""
        raise NotImplementedError

    def gram_rows(self, candidates: jax.Array) -> jax.Array:
        """Return the (k * r, candidates * r) products of some candidates with all."""
        F = self.take(candidates)
        return self.correlate(F.reshape(-1, F.shape[-1]))

    def lines(self, view: GramView, holder: jax.Array) -> jax.Array:
        """Return the (p, r) combinations of F that give each indicator, up to its sign.

        ``holder`` is a candidate for each column. The indicator is standardised as F is.
        """
        return jnp.ones_like(self.shrinkage[holder])

    def describe(self, candidates: jax.Array) -> tuple[Terms, jax.Array]:
        """Return the terms, and the (k, r, f) maps that turn their features into F."""
        raise NotImplementedError

    def restrict(self, view: GramView, candidates: jax.Array) -> "Basis":
        """Build some candidates again, with a derivative that touches only their columns."""
        raise NotImplementedError


class StoredBasis(Basis):
    """Candidates whose vectors are all held."""

    weights: jax.Array  # (n,) the diagonal of W
    vectors: jax.Array  # (candidates, r, n) F
    terms: Terms
    maps: jax.Array  # (candidates, r, f) from the f features of each term to its F

    def take(self, candidates: jax.Array) -> jax.Array:
        return take_padded(self.vectors, candidates)

    def correlate(self, vectors: jax.Array) -> jax.Array:
        F, weighted = self.vectors.reshape(-1, len(self.weights)), vectors * self.weights[None]
        # Before a product with one vector, a CPU would copy out the transpose.
        return (F @ weighted[0])[None] if len(vectors) == 1 else weighted @ F.T

    def describe(self, candidates: jax.Array) -> tuple[Terms, jax.Array]:
        return take_terms(self.terms, candidates), take_padded(self.maps, candidates)

    def take_all(self) -> jax.Array:
        return self.vectors


class Learner(Record):
    """The static options of a base learner."""

    def prepare(self, view: GramView, exclude: jax.Array) -> Basis:
        """Lay out the candidates, or refuse if they cannot fit in memory."""
        raise NotImplementedError

    def coarse(self, n_rows: int) -> "Learner | None":
        """Return a cheaper learner that a run of a thousand steps cannot tell from this one."""
        return None


def with_rows(view: GramView, purpose: str = "this learner") -> LazyGram:
    """Require a view that has rows and y behind it."""
    if not isinstance(view, LazyGram):
        raise ValueError(f"{purpose} needs the rows of X, which moments do not hold.")
    return view


def rows_of(view: GramView, purpose: str = "this learner") -> RowsView:
    """Return the rows behind a view."""
    return with_rows(view, purpose).rows


def weights_of(view: GramView) -> jax.Array:
    """Return W, recomputed so that its derivative does not run through the view's pass over X."""
    row_weights = rows_of(view).row_weights
    return row_weights / row_weights.sum()


def take_terms(terms: Terms, index: jax.Array) -> Terms:
    """Gather some terms; the padding -1 gets no columns, and zeros in every other field."""
    taken = jax.tree.map(lambda leaf: take_padded(leaf, index), terms.replace(columns=None))
    return taken.replace(columns=take_padded(terms.columns, index, fill=-1))
