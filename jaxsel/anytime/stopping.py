"""Where an order ends under a criterion: at the prefix that the criterion likes best."""

from typing import Self

import jax
import jax.numpy as jnp

from jaxsel._core.branching import first_status, select
from jaxsel._core.numerics import set_padded, take_padded
from jaxsel._core.pytree import Record
from jaxsel._core.status import Status
from jaxsel.anytime.ordering import Ordering
from jaxsel.selection.criteria import PATIENCE, has_looked_far_enough
from jaxsel.selection.evidence import Deviance, Evidence
from jaxsel.selection.scores import Scores

_MOST_RETREATS = 4
_MOST_PATIENCE = 50


class Prefix(Record):
    """A model on the path, as a criterion sees it."""

    n_steps: jax.Array
    rank: jax.Array
    deviance: Deviance
    criterion: jax.Array


class Proxies(Record):
    """What each group would have scored as the first purchase: see `jaxsel.anytime.second_pass`."""

    score: jax.Array  # 0 for a group that is no proxy
    error: jax.Array
    first_step: jax.Array  # the length of the order when the second pass began; -1 before that


class Stopping(Record):
    """The latest prefix, and the best so far. Purchases between the two are on probation."""

    latest: Prefix
    best: Prefix
    history: jax.Array  # the criterion of each prefix, less that of the empty one
    n_retreats: jax.Array
    gives_up: jax.Array  # looking for a better prefix
    proxies: Proxies | None  # under "fdr"

    @classmethod
    def start(cls, criterion: str, n_slots: int, n_groups: int, dtype: jnp.dtype) -> Self:
        """Return the state before the first model is judged."""
        zero = jnp.int32(0)
        zeros = jnp.zeros(n_groups, dtype)
        unknown = jnp.full((), jnp.inf, dtype)
        prefix = Prefix(
            n_steps=zero, rank=zeros[0], deviance=Deviance.start(dtype), criterion=unknown
        )
        proxies = Proxies(score=zeros, error=zeros, first_step=jnp.int32(-1))
        return cls(
            latest=prefix,
            best=prefix,
            history=jnp.zeros(n_slots + 1, dtype),
            n_retreats=zero,
            gives_up=jnp.array(False),
            proxies=proxies if criterion == "fdr" else None,
        )

    def after(self, fit: Evidence, n_steps: jax.Array, penalty: jax.Array) -> Self:
        """Judge the model of the latest prefix. Judging it again changes nothing.

        The first pass goes far past its best, to find groups that matter only together. Among
        proxies, it takes about as many again as the model holds to lower the loss visibly.
        """
        deviance = self.latest.deviance.moved_to(fit)
        latest = Prefix(
            n_steps=n_steps, rank=fit.rank, deviance=deviance, criterion=deviance.total + penalty
        )
        best = select(latest.criterion < self.best.criterion, latest, self.best)
        on_probation, patience = n_steps - best.n_steps, best.n_steps.clip(PATIENCE, _MOST_PATIENCE)
        gives_up = jnp.where(
            self.is_second_pass,
            (on_probation >= patience) | (fit.rank > fit.most_columns),
            has_looked_far_enough(fit, on_probation, latest.rank - best.rank),
        )
        # Kept as a sum of changes, so that it runs on where the second pass changes the measure.
        is_next = (n_steps > self.latest.n_steps) & (latest.criterion < jnp.inf)
        level = self.history[n_steps - 1] + (latest.criterion - self.latest.criterion)
        history = set_padded(self.history, jnp.where(is_next, n_steps, -1), level)
        return self.replace(latest=latest, best=best, history=history, gives_up=gives_up)

    def is_spent(self, ordering: Ordering) -> jax.Array:
        """Tell whether the present pass may buy no more."""
        return self.gives_up | (ordering.n_steps >= ordering.limit)

    def should_retreat(self, scores: Scores, eligible: jax.Array) -> jax.Array:
        """Tell whether to go back to the best prefix, because a group now shows clear evidence.

        That group matters only together with one of those on probation. Bought first, it makes the
        evidence for its partner just as clear, and the useless ones between them are not needed.
        """
        assert scores.charges is not None
        is_clear = jnp.any(eligible & (scores.gain > scores.charges.clear))
        may_retreat = (self.n_retreats < _MOST_RETREATS) & ~self.is_second_pass
        return is_clear & may_retreat & (self.latest.n_steps - self.best.n_steps > 1)

    def retreated(self) -> Self:
        """Return the state at the best prefix."""
        return self.replace(latest=self.best, n_retreats=self.n_retreats + 1)

    @property
    def is_second_pass(self) -> jax.Array:
        """Whether only proxies are on offer."""
        return jnp.array(False) if self.proxies is None else self.proxies.first_step >= 0

    def has_second_pass(self, ordering: Ordering) -> jax.Array:
        """Tell whether the first pass, were it to end now, would leave proxies and room."""
        if self.proxies is None:
            return jnp.array(False)
        is_proxy, n_kept = self.proxies.score > 0, self.best.n_steps
        is_kept = jnp.arange(len(ordering.order), dtype=jnp.int32) < n_kept
        n_bought = jnp.sum(is_kept & take_padded(is_proxy, ordering.order, fill=False))
        return (n_bought < is_proxy.sum()) & (n_kept < ordering.limit) & ~self.is_second_pass

    def in_second_pass(self) -> Self:
        """Return the state at the best prefix, which is to be judged anew, by another measure."""
        assert self.proxies is not None
        best = self.best.replace(criterion=jnp.full_like(self.best.criterion, jnp.inf))
        proxies = self.proxies.replace(first_step=best.n_steps)
        return self.replace(latest=best, best=best, gives_up=jnp.array(False), proxies=proxies)

    def finished(self, ordering: Ordering) -> tuple[Ordering, jax.Array]:
        """Take back the purchases on probation; also return the criterion of every prefix."""
        n_kept, status = self.best.n_steps, ordering.status
        status = first_status(
            ((status >= Status.NON_FINITE) | (status == Status.BUFFER_FULL), status),
            (n_kept < ordering.n_steps, Status.CRITERION),
            (self.is_second_pass & (status == Status.NO_GAIN), Status.CRITERION),
            otherwise=status,
        )
        steps = jnp.arange(len(self.history), dtype=jnp.int32).clip(max=n_kept)
        return ordering.cut(n_kept).replace(status=status), self.history[steps]
