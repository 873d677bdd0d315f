"""From the history of a run to its path: the criterion at every step, and the step to stop at."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.branching import first_status, select
from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import take_padded, with_derivative_of
from jaxsel._core.pytree import Record, static
from jaxsel._core.sizes import Bounded
from jaxsel._core.status import Status
from jaxsel._core.types import Array
from jaxsel._data.views import GramView, LazyGram
from jaxsel._models.boosted import Ensemble
from jaxsel.boosting.bernoulli import log_loss
from jaxsel.boosting.criteria import Criterion
from jaxsel.boosting.learner import Basis, weights_of, with_rows
from jaxsel.boosting.linear import Start, differentiable_start
from jaxsel.boosting.loop import History, Updates
from jaxsel.boosting.path import Path, staged_losses
from jaxsel.boosting.replay import replay
from jaxsel.boosting.search import choice_charge

# Where no number of steps is given, a run is open-ended: it takes these first, and is lengthened
# to eight times as many for as long as its criterion is still falling.
FIRST_STEPS = Bounded(value=np.array(1000, np.int32), bound=1024)
_GROWTH, MOST_STEPS = 8, 64_000
_MOST_STORED = 2**27  # numbers, in the maps from a longer run's steps to its coefficients
_MOST_READ = 2**36  # cells, by all of its steps together
# The criterion has levelled off once the second half of a run gains less than one unit of
# deviance, or than this much for each row.
_LEAST_PROGRESS = 0.005
_EXACT = 1e-8  # a fit that leaves no more than this share of the variance needs no more steps


class Stopping(Record):
    """What decides the best step and the status, beside the criterion."""

    by_criterion: bool = static()  # otherwise the last step is the best
    binary: bool = static()
    n_steps: Array  # the most that are allowed
    is_open_ended: Array  # whether a longer run may follow
    weights_status: jax.Array  # see `Sample`
    masks_agree: jax.Array  # whether no column is in both always and exclude


class _Fits(Record):
    """The part of a path that is differentiable once the picks are fixed."""

    start: Start
    ensemble: Ensemble
    mse: jax.Array  # of the standardised response
    df: jax.Array


@compiled("sparse")
def path_of(
    history: History,
    view: GramView,
    basis: Basis,
    start: Start,
    rate: jax.Array,
    criterion: Criterion,
    stopping: Stopping,
    sparse: bool,
) -> Path:
    """Return the model and the criterion of every step; derivatives hold the picks fixed."""
    fits = _accumulate(history.updates, history.slots, basis, history.active, start)
    if len(history.slots):
        fixed = lax.stop_gradient((basis, history, start.lines.columns[:, 0]))
        fits = with_derivative_of(_replayed, fits, view, fixed, rate)
    start, ensemble = fits.start, fits.ensemble

    if criterion.is_bernoulli:
        losses = _log_losses(ensemble, with_rows(view), criterion.least_probability)
        scores = in_units = criterion.of_log_loss(losses, fits.df)
    else:
        scores = criterion.of_squares(fits.mse, fits.df, start)
        in_units = criterion.in_units(scores, start.scale)
    if criterion.searched is not None:
        by_slot = jnp.cumsum(history.charged_choices(criterion.searched))
        by_step = jnp.pad(take_padded(by_slot, lax.cummax(history.slots)), (1, 0))
        charge = criterion.per_deviance * choice_charge(criterion.searched, by_step)
        scores, in_units = scores + charge, in_units + charge

    best, limit = history.n_steps, stopping.n_steps
    if stopping.by_criterion:
        best = jnp.minimum(jnp.argmin(scores).astype(jnp.int32), history.n_steps)
    has_turned = 4 * best < 3 * limit
    is_done = has_turned | _has_levelled(scores, criterion, limit) | (fits.mse[best] < _EXACT)
    ran_out = stopping.is_open_ended & stopping.by_criterion & (history.n_steps == limit)
    status = first_status(
        (view.scaling.status != Status.RUNNING, view.scaling.status),
        (stopping.weights_status != Status.RUNNING, stopping.weights_status),
        (~_is_valid(view, rate, criterion.gamma, stopping), Status.INVALID_INPUT),
        (ran_out, jnp.where(is_done, Status.CRITERION, Status.STEP_CAP)),
        ((best == limit) & (best > 0) & stopping.by_criterion, Status.STEP_CAP),
        (best == limit, Status.SIZE_REACHED),
        (best == history.n_steps, Status.NO_GAIN),
        otherwise=Status.CRITERION,
    )
    intercept = ensemble.centred_intercept + 0.5 * stopping.binary
    return Path(
        **vars(ensemble.replace(centred_intercept=intercept)),
        order=take_padded(history.active, history.slots, fill=-1),
        n_steps=history.n_steps,
        best_step=best,
        status=status,
        df=fits.df,
        rss=fits.mse * start.total_weight * start.scale**2,
        criterion=in_units,
        sparse=jnp.array(sparse),
        n_features=view.shape[1],
        binary=stopping.binary,
    )


@compiled()
def better(sparse: Path, dense: Path) -> Path:
    """Return the run with the smaller criterion at its best step; in a tie, the sparse one."""
    least, other = (path.criterion[path.best_step] for path in (sparse, dense))
    return select(least <= other, sparse, dense)


def longer(limit: Bounded, basis: Basis, n_rows: int) -> Bounded | None:
    """Return the length of the next open-ended run, or None if that would take too long."""
    (count, r), steps = basis.shrinkage.shape, _GROWTH * int(limit.value)
    cells = count * r * min(count * r, n_rows)
    is_affordable = steps * r * r <= _MOST_STORED and steps * cells <= _MOST_READ
    if steps > MOST_STEPS or not (is_affordable or limit is FIRST_STEPS):
        return None
    return Bounded(value=np.array(steps, np.int32), bound=_GROWTH * limit.bound)


def _accumulate(
    updates: Updates, slots: jax.Array, basis: Basis, active: jax.Array, start: Start
) -> _Fits:
    """Add up the steps, and restate them in the data's units."""

    def running_sum(changes: jax.Array) -> jax.Array:
        return jnp.cumsum(jnp.pad(changes, (1, 0)))

    terms, maps = basis.describe(active)
    increments = jnp.sum(updates.multiples[:, :, None] * take_padded(maps, slots), axis=1)
    ensemble = Ensemble(
        terms=terms,
        slots=slots,
        increments=start.scale * increments,
        centred_intercept=start.mean + start.scale * running_sum(updates.constant),
        always=start.lines,
        always_coef=start.coef,
    )
    mse = jnp.maximum(start.mse - running_sum(updates.mse_decrease), 0)
    return _Fits(start=start, ensemble=ensemble, mse=mse, df=running_sum(updates.df_increase))


def _replayed(view: GramView, fixed: tuple[Basis, History, jax.Array], rate: jax.Array) -> _Fits:
    basis, history, always = fixed
    start, few = differentiable_start(view, always), basis.restrict(view, history.active)
    updates = replay(view, few, start, history.active, history.slots, rate)
    every = jnp.arange(len(history.active), dtype=jnp.int32)
    return _accumulate(updates, history.slots, few, every, start)


@jax.checkpoint
def _log_losses(ensemble: Ensemble, view: LazyGram, least: Array) -> jax.Array:
    loss = functools.partial(log_loss, least=least)
    return staged_losses(ensemble, loss, view.rows.matrix, view.y, weights_of(view))


def _has_levelled(scores: jax.Array, criterion: Criterion, n_steps: Array) -> jax.Array:
    """Tell whether the second half of the steps lowered the criterion too little to matter."""
    scores = jnp.log(scores) if criterion.name == "fpe" else scores
    halfway = jnp.min(jnp.where(jnp.arange(len(scores)) <= n_steps // 2, scores, jnp.inf))
    least = criterion.per_deviance * jnp.maximum(_LEAST_PROGRESS * criterion.size.effective, 1)
    least *= jnp.sqrt(n_steps / FIRST_STEPS.value).astype(scores.dtype)  # long runs cost more
    return ~(halfway - scores.min() > least)


def _is_valid(
    view: GramView, rate: jax.Array, gamma: jax.Array | None, stopping: Stopping
) -> jax.Array:
    """Repeat, inside the program, the checks on arguments that tracing may have hidden."""
    valid = stopping.masks_agree & (rate > 0) & (rate <= 1)
    if gamma is not None:
        valid &= (gamma >= 0) & (gamma < jnp.inf)
    if stopping.binary:
        valid &= jnp.all(jnp.abs(with_rows(view).y) == 0.5)
    return valid
