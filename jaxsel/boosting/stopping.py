"""From the history of a run to its path: the criterion at every step, and the step to stop at."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxsel._core.branching import first_status, select
from jaxsel._core.compiling import compiled
from jaxsel._core.numerics import take_padded, with_derivative_of
from jaxsel._core.pytree import Record, static
from jaxsel._core.status import Status
from jaxsel._core.types import Array
from jaxsel._data.views import GramView, LazyGram
from jaxsel.boosting.criteria import Criterion
from jaxsel.boosting.learner import Basis, Terms, weights_of, with_rows
from jaxsel.boosting.loop import History, Updates
from jaxsel.boosting.path import Path, staged_losses
from jaxsel.boosting.planning import FIRST_STEPS
from jaxsel.boosting.probabilities import log_loss
from jaxsel.boosting.replay import replay
from jaxsel.boosting.size import Size
from jaxsel.boosting.start import Start, differentiable_start

# An open-ended run is over once doubling its length gained less than a unit of deviance, or than
# this much for each row; or once it leaves no more than this share of the variance.
_LEAST_PROGRESS, _EXACT = 0.005, 1e-8


class Options(Record):
    """The settings of a run that do not depend on the data."""

    criterion_name: str = static()
    stops: bool = static()  # whether the criterion chooses the step
    binary: bool = static()
    n_steps: Array  # the most that are allowed
    is_open_ended: Array  # whether that limit is only for now
    searched: jax.Array | None  # see `Criterion`
    least_probability: Array  # that the Bernoulli likelihood gives a class
    size: Size
    rate: jax.Array
    gamma: jax.Array | None
    masks_agree: jax.Array  # whether no column is in both always and exclude

    @compiled()
    def for_rare_classes(self, y: jax.Array, weights: jax.Array) -> "Options":
        """Adapt the Bernoulli BIC to the share of the rarer class; y has had 1/2 taken off.

        A line must cross 0 somewhere, and means by that only "unlikely". Taken at its word, the
        odd event that lies there would veto true terms. And the information in n rows is that of
        ``4 n share (1 - share)`` balanced ones, so the BIC counts those.
        """
        share = 0.5 - jnp.abs(weights @ y / weights.sum())
        n = jnp.maximum(4 * share * (1 - share) * self.size.n, jnp.minimum(self.size.n, 8))
        least = jnp.maximum(share / 10, self.least_probability)
        return self.replace(least_probability=least, size=self.size.replace(n=n))

    def criterion(self, start: Start) -> Criterion:
        """Return the criterion for a response."""
        return Criterion(
            name=self.criterion_name,
            is_bernoulli=self.binary and self.criterion_name in ("aic", "bic"),
            n=self.size.effective,
            n_rows=self.size.n,
            searched=self.searched,
            scale=start.scale,
            initial_mse=start.mse,
            gamma=self.gamma,
            least_probability=self.least_probability,
        )


class _Smooth(Record):
    """The part of a path that is differentiable once the picks are fixed."""

    start: Start
    terms: Terms
    increments: jax.Array
    centred_intercept: jax.Array
    mse: jax.Array  # of the standardised response
    df: jax.Array


@compiled("sparse")
def path_of(
    history: History, view: GramView, basis: Basis, start: Start, options: Options, sparse: bool
) -> Path:
    """Return the model and the criterion of every step; derivatives hold the picks fixed."""
    terms, maps = basis.describe(history.active)
    known = _in_units(history.updates, history.slots, terms, maps, start)
    if len(history.slots):
        args = view, lax.stop_gradient((basis, history, start.lines.columns[:, 0])), options.rate
        known = with_derivative_of(_replayed, known, *args)
    start, criterion = known.start, options.criterion(known.start)
    path = Path(
        order=take_padded(history.active, history.slots, fill=-1),
        n_steps=history.n_steps,
        best_step=history.n_steps,
        status=first_status(
            (view.scaling.status != Status.RUNNING, view.scaling.status),
            otherwise=options.size.status,
        ),
        df=known.df,
        rss=known.mse * start.n * start.scale**2,
        criterion=known.df,
        sparse=jnp.array(sparse),
        terms=known.terms,
        slots=history.slots,
        increments=known.increments,
        centred_intercept=known.centred_intercept,
        always=start.lines,
        always_coef=start.coef,
        n_features=view.shape[1],
        binary=options.binary,
    )
    if criterion.is_bernoulli:
        scores = values = criterion.of_log_loss(
            _log_losses(path, with_rows(view), options.least_probability), path.df
        )
    else:
        scores = criterion.of_squares(known.mse, path.df)
        values = criterion.in_units(scores)
    if criterion.searched is not None:
        counts = jnp.cumsum(history.choices(criterion.searched))
        charge = criterion.for_choice(jnp.pad(take_padded(counts, lax.cummax(path.slots)), (1, 0)))
        scores, values = scores + charge, values + charge
    best = path.best_step
    if options.stops:
        best = jnp.minimum(jnp.argmin(scores).astype(jnp.int32), path.n_steps)
    has_settled = _has_settled(scores, criterion, options.n_steps) | (known.mse[best] < _EXACT)
    has_settled |= 4 * best < 3 * options.n_steps  # the criterion has turned
    return path.replace(
        best_step=best,
        status=_status(path, best, has_settled, view, options),
        criterion=values,
        centred_intercept=path.centred_intercept + 0.5 * options.binary,
    )


@compiled()
def better(sparse: Path, dense: Path) -> Path:
    """Return the run with the smaller criterion at its best step; in a tie, the sparse one."""
    least, other = (path.criterion[path.best_step] for path in (sparse, dense))
    return select(least <= other, sparse, dense)


def _in_units(
    updates: Updates, slots: jax.Array, terms: Terms, maps: jax.Array, start: Start
) -> _Smooth:
    def running_sum(changes: jax.Array) -> jax.Array:
        return jnp.cumsum(jnp.pad(changes, (1, 0)))

    increments = jnp.sum(updates.multiples[:, :, None] * take_padded(maps, slots), axis=1)
    return _Smooth(
        start=start,
        terms=terms,
        increments=start.scale * increments,
        centred_intercept=start.mean + start.scale * running_sum(updates.constant),
        mse=jnp.maximum(start.mse - running_sum(updates.mse_decrease), 0),
        df=running_sum(updates.df_increase),
    )


def _replayed(view: GramView, fixed: tuple[Basis, History, jax.Array], rate: jax.Array) -> _Smooth:
    basis, history, always = fixed
    start = differentiable_start(view, always)
    few = basis.restrict(view, history.active)
    updates = replay(view, few, start, history.active, history.slots, rate)
    terms, maps = few.describe(jnp.arange(len(history.active), dtype=jnp.int32))
    return _in_units(updates, history.slots, terms, maps, start)


@jax.checkpoint
def _log_losses(path: Path, view: LazyGram, least: Array) -> jax.Array:
    loss = functools.partial(log_loss, least=least)
    return staged_losses(path, loss, view.rows.matrix, view.y, weights_of(view))


def _has_settled(scores: jax.Array, criterion: Criterion, n_steps: Array) -> jax.Array:
    """Tell whether the second half of the steps lowered the criterion too little to matter."""
    scores = jnp.log(scores) if criterion.name == "fpe" else scores
    halfway = jnp.min(jnp.where(jnp.arange(len(scores)) <= n_steps // 2, scores, jnp.inf))
    least = criterion.per_deviance * jnp.maximum(_LEAST_PROGRESS * criterion.n, 1)
    least *= jnp.sqrt(n_steps / FIRST_STEPS.value).astype(scores.dtype)  # long runs cost more
    return ~(halfway - scores.min() > least)


def _status(
    path: Path, best: jax.Array, has_settled: jax.Array, view: GramView, options: Options
) -> jax.Array:
    valid = options.masks_agree & (options.rate > 0) & (options.rate <= 1)
    if options.gamma is not None:
        valid &= (options.gamma >= 0) & (options.gamma < jnp.inf)
    if options.binary:
        valid &= jnp.all(jnp.abs(with_rows(view).y) == 0.5)
    ran_out = options.is_open_ended & options.stops & (path.n_steps == options.n_steps)
    return first_status(
        (path.status != Status.RUNNING, path.status),
        (~valid, Status.INVALID_INPUT),
        (ran_out, jnp.where(has_settled, Status.CRITERION, Status.STEP_CAP)),
        ((best == options.n_steps) & (best > 0) & options.stops, Status.STEP_CAP),
        (best == options.n_steps, Status.SIZE_REACHED),
        (best == path.n_steps, Status.NO_GAIN),
        otherwise=Status.CRITERION,
    )
