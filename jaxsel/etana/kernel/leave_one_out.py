"""Leaving a training row out, together with its copies.

A row that is judged by its own copy, or by the rest of its own integer weight, is always right.
But a table of a few discrete columns has equal rows by chance, and they are all that it can learn
from. So as many copies stay as independent columns would have given.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.numerics import hash_integers, safe_divide
from jaxsel._models.etana.kernel import Evidence, KernelModel
from jaxsel.etana.rows import Sample


class LeaveOneOut(KernelModel):
    """The model in training, whose instances are stored rows, each judged without itself."""

    pattern: jax.Array  # (M,) a number that equal rows share
    log_kept: jax.Array  # (2, M) the share of a row's copies that stays: in other classes, its own

    def log_weights_before_reading(self, state: Evidence) -> jax.Array:
        rows, labels = state.row, self.labels
        other, own = self.log_kept[:, rows]
        kept = jnp.where(labels[:, None] == labels[rows][None], own[None], other[None])
        is_copy = self.pattern[:, None] == self.pattern[rows][None]
        return super().log_weights_before_reading(state) + jnp.where(is_copy, kept, 0)

    def for_new_rows(self) -> KernelModel:
        """Return the model that leaves no row out."""
        names = (field.name for field in dataclasses.fields(KernelModel))  # type: ignore[arg-type]
        return KernelModel(**{name: getattr(self, name) for name in names})


def find_copies(sample: Sample, chance: jax.Array, n_classes: int) -> tuple[jax.Array, jax.Array]:
    """Return the last two fields of `LeaveOneOut`, given the (M,) copies that chance would give."""
    pattern, labels, weights = _patterns(sample.values), sample.labels, sample.weights
    totals = jnp.zeros((len(labels), n_classes), weights.dtype).at[pattern, labels].add(weights)
    own, of_any_class = totals[pattern, labels], totals.sum(axis=1)[pattern]
    kept = jnp.where(chance >= 1, safe_divide(chance, of_any_class), 0).clip(max=1)
    return pattern, jnp.log(jnp.stack([kept, kept * safe_divide(own - 1, own).clip(min=0)]))


def _patterns(values: jax.Array) -> jax.Array:
    """Number the distinct rows, by two hashes of their bits."""
    values = jnp.where(jnp.isnan(values), jnp.inf, jnp.where(values == 0, 0, values))
    words = lax.bitcast_convert_type(values, jnp.uint16).reshape(len(values), -1)
    places = jnp.arange(2 * words.shape[1], dtype=jnp.int32).reshape(2, 1, -1)
    hashes = hash_integers(words[None] ^ hash_integers(places)).sum(axis=2, dtype=jnp.uint32)
    order = jnp.lexsort(hashes)
    is_new = jnp.any(hashes[:, order] != jnp.roll(hashes[:, order], 1, axis=1), axis=0)
    numbers = jnp.cumsum(is_new.at[0].set(False), dtype=jnp.int32)
    return jnp.zeros_like(numbers).at[order].set(numbers)
