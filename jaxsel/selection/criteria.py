"""What a model is charged for its size, in the units of `jaxsel.selection.evidence`.

For k of g groups with d parameters in all, both criteria charge for the parameters, and for the
choice among ``C(g, k)`` subsets:

- "ebic" charges ``d log n + 2 log C(g, k)``, and seeks the true features.
- "fdr" charges ``2 d + 2 log C(g + 2, k)``, and seeks the best prediction. The k-th group so pays
  ``2 log((g - k + 3) / k)`` for being chosen. That falls as discoveries grow, as a test at a fixed
  false discovery rate does, and lets many weak effects in where most candidates prove real. No
  group pays under 1 in all. In an anytime order, a ridge lowers d to the effective degrees of
  freedom, so a smooth curve pays for fewer than its splines.

References
----------
Chen and Chen (2008), "Extended Bayesian information criteria for model selection with large model
spaces", with gamma = 1.

Benjamini and Gavrilov (2009), "A simple forward selection procedure based on false discovery rate
control".
"""

import math

import jax
import jax.numpy as jnp
from jax.scipy.special import gammaln

from jaxsel._core.numerics import safe_divide, take_padded
from jaxsel._core.pytree import Record, static
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.scores import Blocks
from jaxsel.linalg.whitening import whiten
from jaxsel.selection.categories import AIC_PRICE, Categories, category_penalty
from jaxsel.selection.evidence import Evidence

CRITERIA = ("ebic", "fdr")

# That most of a handful of candidates proved real says little of the last few. So "fdr" counts
# some useless ones beside those that it is shown.
_UNSEEN_GROUPS = 2
_LEAST_LOG_ODDS = -0.5  # so no group is charged less than the 1 that noise gains on average
MARGIN = 2.0  # over a first purchase's charge: noise then passes in about 3 tables of 100
_TIE = 1e-3  # in units of deviance
# A search gives up only this many purchases past its best model...
PATIENCE = 10
# ...and, if the rows allow it, this many parameters: two columns may matter only together.
_LOOKAHEAD_PARAMETERS = 100
_ROWS_PER_PARAMETER = 3


class Charges(Record):
    """The gain in the loss that each of g groups must bring, to be bought next."""

    fair: jax.Array  # at which the criterion falls
    clear: jax.Array  # beyond what luck gives the best of all the candidates
    noise: jax.Array

    def on_offer(self, gains: jax.Array, eligible: jax.Array) -> jax.Array:
        """Return the mask of groups among which a price may choose.

        Those with clear evidence come first, so that cheap noise cannot outbid a costly signal. If
        no group pays its charge, only the one that comes nearest is on offer, on probation.
        """
        clear, fair = eligible & (gains > self.clear), eligible & (gains > self.fair)
        surplus = jnp.where(eligible & ~jnp.isnan(gains), gains - self.fair, -jnp.inf)
        nearest = eligible & (surplus >= surplus.max() - _TIE * self.noise)
        return jnp.where(clear.any(), clear, jnp.where(fair.any(), fair, nearest))

    def discoveries(self, gains: jax.Array, eligible: jax.Array) -> jax.Array:
        """Return the mask of groups whose gains are more than luck: see `discoveries`."""
        surplus = safe_divide(2 * (gains - self.clear), self.noise)
        return discoveries(jnp.where(eligible, surplus, -jnp.inf))


def discoveries(surplus: jax.Array) -> jax.Array:
    """Return the mask of real effects, given how far each deviance exceeds `clear_deviance`.

    Luck gives the k-th best of many ``2 log k`` less than the best. So this is the step-up test of
    Benjamini and Hochberg (1995), and about one discovery in 20 is false.
    """
    ranked = -jnp.sort(-surplus)
    bar = -2 * jnp.log(jnp.arange(1, len(surplus) + 1, dtype=surplus.dtype))
    return surplus > jnp.where(ranked > bar, bar, 0).min()


def clear_deviance(n_parameters: jax.Array | int, n_groups: jax.Array) -> jax.Array:
    """Return ``2 d + 2 log(g + 1) + 2``: a deviance that luck seldom gives the best of g groups."""
    return AIC_PRICE * n_parameters + 2 * jnp.log(n_groups + 1) + MARGIN


class Criterion(Record):
    """A criterion, at one fitted model. `Candidates.criterion_at` makes it."""

    name: str = static()
    fit: Evidence
    categories: Categories | None
    groups: Groups
    counted: jax.Array  # the mask of columns that are up for choice, and not constant

    @property
    def price(self) -> jax.Array:
        """The charge for one parameter."""
        return jnp.log(self.fit.n) if self.name == "ebic" else jnp.full_like(self.fit.n, AIC_PRICE)

    def penalty(self, size: jax.Array) -> jax.Array:
        """Return the charge for the model of ``size`` groups; infinity if it is too large."""
        fit = self.fit
        parameters, most = fit.rank * self.price, fit.most_columns
        if self.name == "fdr":
            parameters, most = AIC_PRICE * self._df, jnp.maximum(fit.n - 2, most)
        elif self.categories is not None:
            saved, n_wide = self.categories.rebate(fit.columns, self.counted, fit.n)
            parameters, most = parameters - saved, most + n_wide
        total = fit.n_predictors * parameters + self._for_choice(size.astype(fit.n.dtype))
        return jnp.where((fit.rank > most) & (size > 0), jnp.inf, total * self._caution)

    def optimism(self) -> jax.Array:
        """Return how far least squares' loss on new rows lies above its training loss.

        That is the corrected AIC's charge (Hurvich and Tsai, 1989), without any for a choice.
        """
        fit = self.fit
        n_parameters = fit.n_predictors * self._df
        return fit.noise * n_parameters * fit.n / jnp.maximum(fit.n - fit.rank - 2, 0.5)

    def charges(self, size: jax.Array) -> Charges:
        """Return what each group must gain to join a model of ``size`` groups."""
        fit, size = self.fit, size.astype(self.fit.n.dtype)
        widths = _widths(self.groups, self.categories, self.counted, size.dtype)
        if self.name == "fdr" and fit.shrinkage is not None:
            widths *= self.groups.max(fit.shrinkage)
        fair = AIC_PRICE * widths
        clear = clear_deviance(fit.n_predictors * widths, self._n_groups)
        if self.name == "ebic":
            fair = category_penalty(widths, fit.n, jnp.log(fit.n))
        fair = fit.n_predictors * fair + self._for_choice(size + 1) - self._for_choice(size)
        unit = self._caution * fit.noise / 2
        return Charges(fair=fair * unit, clear=jnp.maximum(clear, fair) * unit, noise=fit.noise)

    @property
    def _df(self) -> jax.Array:
        fit = self.fit
        return fit.rank if fit.shrinkage is None else take_padded(fit.shrinkage, fit.columns).sum()

    @property
    def _n_groups(self) -> jax.Array:
        return self.groups.max(self.counted).sum().astype(self.fit.n.dtype)

    def _for_choice(self, k: jax.Array) -> jax.Array:
        """Return ``2 log C(g, k)``, the charge for having chosen k of the g groups."""
        g = jnp.maximum(self._n_groups, k)
        if self.name == "ebic":
            return 2 * log_subsets(g, k)
        g += _UNSEEN_GROUPS
        above_floor = jnp.minimum(k, jnp.floor((g + 1) / (1 + math.exp(_LEAST_LOG_ODDS))))
        return 2 * (log_subsets(g, above_floor) + _LEAST_LOG_ODDS * (k - above_floor))

    @property
    def _caution(self) -> jax.Array | float:
        """The corrected AIC's factor ``n / (n - rank - 2)``, in full once columns outnumber rows.

        Among so many, every step finds fresh noise to fit, and the fit would run away.
        """
        if self.name == "ebic":
            return 1.0
        fit = self.fit
        crowding = jnp.minimum(safe_divide(self.counted.sum().astype(fit.n.dtype), fit.n), 1)
        return 1 + crowding**2 * (fit.rank + 2) / jnp.maximum(fit.n - fit.rank - 2, 0.5)


def is_far_past(size: jax.Array, best: jax.Array) -> jax.Array:
    """Tell whether a search over subsets has gone far enough beyond its best size."""
    return size >= jnp.maximum(2 * best, best + PATIENCE)


def has_looked_far_enough(fit: Evidence, n_groups: jax.Array, n_columns: jax.Array) -> jax.Array:
    """Tell whether a search that has gone so far past its best model should give up."""
    wanted = jnp.minimum(_LOOKAHEAD_PARAMETERS, fit.effective_size / _ROWS_PER_PARAMETER)
    return (n_groups >= PATIENCE) & (n_columns * fit.n_predictors >= wanted)


def ridge_shrinkage(
    groups: Groups,
    categories: Categories | None,
    counted: jax.Array,
    blocks: Blocks,
    ridge: jax.Array,
) -> jax.Array:
    """Return the share of a parameter that a ridge leaves each column: a smooth curve has few.

    A group with the Gram block G has ``trace(G inv(G + ridge I))`` degrees of freedom in effect
    (Hastie and Tibshirani, 1990). The ridge is relative to the curvature of the loss.
    """

    def df(block: jax.Array | None, keep: jax.Array) -> jax.Array:
        if block is None:
            return keep[:, 0].astype(ridge.dtype) / (1 + ridge)
        identity = jnp.broadcast_to(jnp.eye(block.shape[-1], dtype=block.dtype), block.shape)
        root, pivots = whiten(block + ridge * identity, identity, keep=keep)
        rank = jnp.sum(pivots > 0, axis=1, dtype=ridge.dtype)
        return rank - ridge * jnp.square(root).sum(axis=(1, 2))

    effective = groups.merge([df(*own) for own in zip(blocks, groups.split(counted), strict=True)])
    shares = safe_divide(effective, _widths(groups, categories, counted, ridge.dtype))
    return jnp.where(counted, groups.spread(jnp.clip(shares, 0, 1)), 0)


def _widths(
    groups: Groups, categories: Categories | None, counted: jax.Array, dtype: jnp.dtype
) -> jax.Array:
    """Return the number of independent columns that each group is expected to bring."""
    widths = groups.sum(counted.astype(dtype))
    if categories is None:
        return widths
    implied = categories.sum(counted.astype(dtype)) - categories.df(counted, dtype)
    return widths.at[groups.of_column[categories.first_column]].add(-implied)


def log_subsets(g: jax.Array, k: jax.Array) -> jax.Array:
    """Return ``log C(g, k)``, the logarithm of the number of ways to choose k of g."""
    return gammaln(g + 1) - gammaln(k + 1) - gammaln(g - k + 1)
