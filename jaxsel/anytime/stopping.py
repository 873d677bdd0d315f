"""Where an order ends under a criterion: at the prefix that the criterion likes best."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.branching import select
from jaxsel._core.pytree import Record
from jaxsel.selection.criteria import PATIENCE, has_scouted_enough
from jaxsel.selection.evidence import Deviance, Evidence

_MOST_RETREATS = 4
_MOST_PATIENCE = 50


class Prefix(Record):
    """A model on the path, as a criterion sees it."""

    n_steps: jax.Array
    rank: jax.Array
    deviance: Deviance
    criterion: jax.Array


class Stopping(Record):
    """The latest prefix, and the best so far. Purchases between the two are on probation."""

    latest: Prefix
    best: Prefix
    n_retreats: jax.Array
    gives_up: jax.Array  # looking for a better prefix

    @classmethod
    def start(cls, dtype: jnp.dtype) -> Self:
        """Return the state before the first model is judged."""
        zero = jnp.int32(0)
        prefix = Prefix(
            n_steps=zero,
            rank=jnp.zeros((), dtype),
            deviance=Deviance.start(dtype),
            criterion=jnp.full((), jnp.inf, dtype),
        )
        return cls(latest=prefix, best=prefix, n_retreats=zero, gives_up=jnp.array(False))

    def after(
        self, fit: Evidence, n_steps: jax.Array, penalty: jax.Array, scouts: jax.Array
    ) -> Self:
        """Judge the model of the latest prefix. Judging it again changes nothing.

        A search that ``scouts`` for groups that matter only together goes further past its best.
        Among proxies, it takes about as many again as the model holds to lower the loss visibly.
        """
        deviance = self.latest.deviance.moved_to(fit)
        latest = Prefix(
            n_steps=n_steps, rank=fit.rank, deviance=deviance, criterion=deviance.total + penalty
        )
        best = select(latest.criterion < self.best.criterion, latest, self.best)
        judged = self.replace(latest=latest, best=best)
        behind = judged.on_probation
        patience = jnp.clip(best.n_steps, PATIENCE, _MOST_PATIENCE)
        gives_up = jnp.where(
            scouts,
            has_scouted_enough(fit, behind, latest.rank - best.rank),
            (behind >= patience) | (fit.rank > fit.most_columns),
        )
        return judged.replace(gives_up=gives_up)

    @property
    def on_probation(self) -> jax.Array:
        """The number of purchases that have not yet paid for themselves."""
        return self.latest.n_steps - self.best.n_steps

    @property
    def may_retreat(self) -> jax.Array:
        """Whether to go back to the best prefix, should a group now show clear evidence.

        That group matters only together with one of those on probation. Bought first, it makes the
        evidence for its partner just as clear, and the useless ones between them are not needed.
        """
        return (self.on_probation > 1) & (self.n_retreats < _MOST_RETREATS)

    def retreated(self) -> Self:
        """Return the state at the best prefix."""
        return self.replace(latest=self.best, n_retreats=self.n_retreats + 1)

    def restarted(self) -> Self:
        """Return the state at the best prefix, which is to be judged anew, by another measure."""
        best = self.best.replace(criterion=jnp.full_like(self.best.criterion, jnp.inf))
        return self.replace(latest=best, best=best, gives_up=jnp.array(False))
