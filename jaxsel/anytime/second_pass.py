"""A second pass over the proxies: groups that are real on their own evidence.

Where many columns carry one signal, as genes or sensors do, the first few leave the others little
to gain on the training rows, and they cannot pay for having been chosen by that gain. Yet together
they average out one another's noise, and predict new rows far better. So they are offered again,
in the order of their own evidence. That order does not chase the residual, so it owes no charge
for the choice, and each prefix is judged by its loss on rows left out of the fit.

1. A proxy's gain is real when it is the only group beside those in ``always``, at a false discovery
   rate of about 5%. Proxies follow the groups that paid their charge, by that gain per cost. Prices
   rank them, but do not end the order.
2. The loss on rows left out is approximate leave-one-out, or for least squares the corrected AIC.
   The pass looks as many groups past its best prefix as that holds, but from 10 to 50.
3. Beyond least squares, the pass starts only if a weighted sum of the best proxies adds to the
   model, by three standard errors. Columns that merely echo the model's own add nothing, though
   with only a few dozen cases of a class they now and then pass.
4. Once the training rows are classified almost without loss, a proxy's own gain is multiplied by
   its gain on the rows that are still in doubt.

Least squares has closed forms for all of this. The second half of the file holds the statistics
that any other loss needs in their place.
"""

import math

import jax
import jax.numpy as jnp

from jaxsel._core.arrays import epsilon
from jaxsel._core.branching import select, when
from jaxsel._core.numerics import safe_divide
from jaxsel._core.types import PyTree
from jaxsel._data.weighting import Sample
from jaxsel.anytime.ordering import Ordering
from jaxsel.anytime.stopping import Proxies, Stopping
from jaxsel.fitters.protocol import Fitter
from jaxsel.fitters.refit import Fit
from jaxsel.fitters.scores import WHITENING_RULES, explained_by, gradient_gains
from jaxsel.fitters.smooth import SmoothFitter
from jaxsel.linalg.groups import Groups
from jaxsel.linalg.scores import rounding_error
from jaxsel.linalg.whitening import whiten
from jaxsel.losses.design import standardised
from jaxsel.losses.linear import LinearRestriction
from jaxsel.losses.tails import bounded_gradient
from jaxsel.selection.criteria import Criterion
from jaxsel.selection.evidence import Evidence
from jaxsel.selection.scores import Scores

# In units of deviance: what the pass must gain as a whole, and for each of its purchases.
# The first allows for luck in the order of the proxies; the second ends the pass once classes are
# far apart.
_MARGIN, _LEAST_GAIN = 4.0, 0.05
_VOTING_COLUMNS = 64
_STANDARD_ERRORS = 3.0


def steer(
    stopping: Stopping,
    fitter: Fitter,
    state: PyTree,
    evidence: Evidence,
    ordering: Ordering,
    scores: Scores,
    eligible: jax.Array,
    wanted: jax.Array,
) -> tuple[Stopping, Scores, jax.Array, jax.Array]:
    """Prepare a ``wanted`` choice: note the proxies at the first, and later offer only them.

    Returns
    -------
    stopping, scores, eligible
        As the choice should see them.
    turns : boolean Array of shape ()
        Whether the first pass has just ended. The order then only goes back to its best prefix.
    """
    assert stopping.proxies is not None and scores.charges is not None
    is_second = stopping.is_second_pass
    is_first_choice = wanted & (ordering.n_steps == 0) & ~is_second

    def noted(old: Proxies) -> Proxies:
        own = _scores_alone(fitter, state, evidence) if isinstance(fitter, SmoothFitter) else scores
        assert own.charges is not None
        is_proxy = own.charges.discoveries(own.gain, own.useful)
        new = old.replace(score=jnp.where(is_proxy, own.score, 0), error=own.error)
        return select(is_first_choice, new, old)

    proxies = when(is_first_choice, noted, stopping.proxies)
    stopping = stopping.replace(proxies=proxies)
    is_over = stopping.is_spent(ordering) | ~eligible.any()
    turns = wanted & is_over & stopping.has_second_pass(ordering)

    own = proxies.score, proxies.error
    if isinstance(fitter, SmoothFitter):
        # Once proxies have proved their worth and the classes are apart, the residual holds no
        # noise to fit. It shows the rows near the border, and the proxies that move those are best.
        are_apart = evidence.loss < jnp.where(scores.useful, scores.charges.clear, jnp.inf).min()
        are_apart &= fitter.linear(state).is_binary & (stopping.best.n_steps > proxies.first_step)
        both = own[0] * scores.score, own[1] * scores.score + scores.error * own[0]
        own = select(are_apart, both, own)
    score, error = select(is_second, own, (scores.score, scores.error))
    left = ordering.remaining & scores.useful & (proxies.score > 0)
    return (
        select(turns, stopping.in_second_pass(), stopping),
        scores.replace(score=score, error=error),
        jnp.where(is_second, left, eligible),
        turns,
    )


def review(
    proxies: Proxies,
    fitter: Fitter,
    state: PyTree,
    criterion: Criterion,
    ordering: Ordering,
    is_new: jax.Array,
) -> tuple[Proxies, jax.Array]:
    """Return the proxies that are still worth offering, and the second pass's charge for a model.

    Only a model that ``is_new``, in the second pass, is worth the work.
    """
    evidence, n_bought = criterion.fit, ordering.n_steps - proxies.first_step
    if isinstance(fitter, SmoothFitter):
        Q, sample, begins = fitter.linear(state), fitter.sample, is_new & (n_bought == 0)
        assert sample is not None

        def unless_echoes(score: jax.Array) -> jax.Array:
            left = jnp.where(ordering.remaining, jnp.square(score), 0)
            add = _add_to_the_model(left, fitter.candidates.groups, Q, evidence)
            return jnp.where(add | ~begins, score, 0)

        proxies = proxies.replace(score=when(begins, unless_echoes, proxies.score))
        wanted, zero = is_new & (proxies.first_step >= 0), jnp.zeros_like(evidence.loss)
        rise = when(wanted, lambda _: optimism(Q, state.fit, sample), zero)
    else:
        rise = criterion.optimism()
    charge = jnp.where(n_bought > 0, _MARGIN + _LEAST_GAIN * n_bought.astype(rise.dtype), 0)
    charge += 2 * safe_divide(rise, evidence.noise)
    return proxies, jnp.where(evidence.rank > evidence.most_columns, jnp.inf, charge)


def optimism(Q: LinearRestriction, fit: Fit, sample: Sample) -> jax.Array:
    """Return how far the mean loss on observations left out lies above the training loss.

    Without an observation of weight s, one Newton step moves its predictor by ``q r / (1 - q h)``.
    Here ``q = s z' inv(H) z``, and r and h are the slope and the curvature of its loss.

    References
    ----------
    Rahnama Rad and Maleki (2020), "A scalable estimate of the out-of-sample prediction error via
    approximate leave-one-out cross-validation".
    """
    q, curvatures = Q.leverage(fit.theta, fit.columns, sample)
    reach = q / jnp.maximum(1 - q * curvatures, epsilon(q) ** 0.5)
    z = Q.predictor(fit.theta)
    moved = z + jnp.where(Q.w > 0, reach, 0)[None] * Q.slopes(fit.theta)
    return Q.mean_loss(moved) - Q.mean_loss(z)


def _scores_alone(fitter: SmoothFitter, state: PyTree, evidence: Evidence) -> Scores:
    """Score each group as the only one, by a test that holds for classes of any sizes.

    A group explains a share R2 of d dimensions of the residual, and Wilks' statistic is
    ``-(n - (t + 3) / 2) d log(1 - R2 / d)`` (Bartlett, 1938). Each column is clipped at three
    standard deviations.
    """
    assert fitter.sample is not None
    candidates, Q, theta = fitter.candidates, fitter.linear(state), state.fit.theta
    usable, t = fitter.usable(state), evidence.n_predictors
    gradient = jnp.where(usable[None], bounded_gradient(Q.objective.rows, Q.slopes(theta)), 0)
    gradient = fitter.allowed(state, gradient)
    white = _whitened(gradient, Q, theta, fitter.sample)
    if fitter.rule in WHITENING_RULES:
        r2 = gradient_gains(fitter.rule, candidates.groups, state.whiteners, white)
    else:
        r2 = explained_by(candidates, state.whiteners, white)
    d = candidates.groups.sum(usable.astype(white.dtype)).clip(1, t)
    wilks = -(fitter.sample.n - (t + 3) / 2) * d * jnp.log1p(-jnp.minimum(r2 / d, 1))
    root = jnp.sqrt(r2)
    scores = Scores.of(root, rounding_error(root, 4.0), r2 > 0, wilks * evidence.noise / 2)
    if candidates.categories is not None:
        scores = fitter.with_explained(scores, state, gradient)
    return candidates.weighed(scores, evidence, jnp.int32(0))


def _whitened(
    gradient: jax.Array, Q: LinearRestriction, theta: jax.Array, sample: Sample
) -> jax.Array:
    """Turn a (t, p) gradient so that each entry of a useless column has the variance 1 / n.

    One level of noise for all predictors overrates large classes, and under class weights small
    ones. The covariance of such a column's gradient is ``sum(w s r r')``, for the rows' slopes r.
    """
    size = Q.slope_size(theta)
    slopes = jnp.where(Q.w[None] > 0, safe_divide(Q.slopes(theta), size), 0)
    covariance = (slopes * (Q.w * sample.row_shares * sample.n)[None]) @ slopes.T
    unit = safe_divide(1, jnp.sqrt(jnp.diagonal(covariance)))[:, None]
    return whiten(unit * covariance * unit.T, unit * safe_divide(gradient, size))[0]


def _add_to_the_model(
    gains: jax.Array, groups: Groups, Q: LinearRestriction, evidence: Evidence
) -> jax.Array:
    """Tell whether the best proxies, by their (g,) own gains, say more than the model's columns do.

    A column that only echoes those also looks like a proxy, and near separation a log-loss cannot
    tell the two apart. Least squares can, for all at once. The proxies vote, each weighted by its
    covariance with y; that sum must be correlated with y, given the model's columns.
    """
    rows, design, w = Q.objective.rows, Q.kept, Q.w[:, None]
    room = min(max(_VOTING_COLUMNS, groups.widest), rows.shape[1])
    Z = standardised(rows, groups.columns_in(groups.best_within(gains, room), room))
    y = Q.objective.first_slopes.T
    y -= rows.scaling.fit_intercept * (w * y).sum(axis=0, keepdims=True)
    y = safe_divide(y, jnp.abs(y).max())

    basis = design.gram_root(evidence.columns >= 0) @ design.values[1:]
    vote, y = (v - basis.T @ (basis @ (w * v)) for v in (Z.T @ (Z @ (w * y)), y))
    spreads = jnp.sqrt((w * vote**2).sum(axis=0) * (w * y**2).sum(axis=0))
    z = safe_divide((w * vote * y).sum(axis=0), spreads).max() * jnp.sqrt(evidence.effective_size)
    return z > math.sqrt(_STANDARD_ERRORS**2 + 2 * math.log(evidence.n_predictors))
