"""Which columns can be selected: in groups, always in, or excluded."""

import jax
import jax.numpy as jnp

from jaxsel._core.checks import check_always_and_exclude
from jaxsel._core.numerics import take_padded
from jaxsel._core.pytree import Record, static
from jaxsel._core.types import ArrayLike
from jaxsel.linalg.groups import Groups, group_layout
from jaxsel.selection.categories import Categories, check_categories


class Candidates(Record):
    """Groups of columns to choose from, beside the columns that are not up for choice."""

    groups: Groups
    always: jax.Array
    exclude: jax.Array
    max_always: int = static()
    categories: Categories | None = None

    @property
    def optional(self) -> jax.Array:
        """The mask of columns that come with their group."""
        return ~(self.always | self.exclude)

    @property
    def valid(self) -> jax.Array:
        """Whether no column is both always in and excluded."""
        return ~(self.always & self.exclude).any()

    @property
    def always_columns(self) -> jax.Array:
        """The columns that are always in, padded with -1."""
        return jnp.flatnonzero(self.always, size=self.max_always, fill_value=-1).astype(jnp.int32)

    def capacity(self, n_groups: int) -> int:
        """Return the length of `model_columns` for that many groups."""
        return self.max_always + max(self.groups.most_columns(n_groups), 1)

    def model_columns(self, chosen: jax.Array) -> jax.Array:
        """Return the columns that are always in, then the chosen groups'; -1 is padding."""
        columns = self.groups.columns_in(chosen, self.capacity(len(chosen)) - self.max_always)
        columns = jnp.where(take_padded(self.optional, columns, fill=False), columns, -1)
        return jnp.concatenate([self.always_columns, columns])

    def membership(self, chosen: jax.Array, columns: jax.Array) -> jax.Array:
        """Return the mask that tells, for each chosen group, which of the columns came with it."""
        group = take_padded(jnp.where(self.optional, self.groups.of_column, -1), columns, fill=-1)
        return (chosen[:, None] == group[None]) & (chosen[:, None] >= 0)


def check_candidates(
    groups: object,
    always: object,
    exclude: object,
    n_columns: int,
    categories: ArrayLike | Categories | None = None,
) -> Candidates:
    """Check the arguments by which every kernel describes its columns."""
    forced, barred, max_always = check_always_and_exclude(always, exclude, n_columns)
    layout = group_layout(groups, n_columns)
    return Candidates(
        groups=layout,
        always=forced,
        exclude=barred,
        max_always=max_always,
        categories=check_categories(categories, n_columns, layout),
    )
