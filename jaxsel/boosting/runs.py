"""The runs of one fit: for each target and method, and again where one lacked room or steps."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxsel._core.arrays import is_traced
from jaxsel._core.checks import as_array
from jaxsel._core.compiling import compiled
from jaxsel._core.driver import Progress, run
from jaxsel._core.jax_internals import is_outermost
from jaxsel._core.numerics import safe_divide
from jaxsel._core.sizes import Bounded, resize
from jaxsel._core.status import Status
from jaxsel._core.types import Array, ArrayLike
from jaxsel._data.views import GramView, LazyGram, StoredGram, gram_view
from jaxsel._data.weighting import Sample
from jaxsel.boosting.bernoulli import for_rare_classes
from jaxsel.boosting.criteria import Criterion, Size, is_uniform, size_of
from jaxsel.boosting.learner import Basis, Learner, rows_of, weights_of, with_rows
from jaxsel.boosting.linear import Columns, Start, start_of
from jaxsel.boosting.loop import Boosting, History, State
from jaxsel.boosting.path import Path, predict, stacked
from jaxsel.boosting.search import admission_of
from jaxsel.boosting.stopping import FIRST_STEPS, Stopping, better, longer, path_of
from jaxsel.boosting.trackers import Tracker, choose_tracker, short_tracker
from jaxsel.selection.categories import Categories
from jaxsel.selection.evidence import effective_size

# Where one target's last run by each method ended, for a longer one to go on from.
_Ends = dict[object, tuple[Tracker[Any], State]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Runs:
    """The checked options of `jaxsel.boosting.fit`."""

    sparse: tuple[bool, ...]  # for each method to run, whether it is SparseL2Boost
    first: Bounded  # the steps of the first run
    is_open_ended: bool
    stops_early: bool
    rate: jax.Array
    criterion: Criterion
    by_criterion: bool
    pays_for_search: bool
    full_step: bool
    binary: bool
    categories: Categories | None
    sample: Sample
    always: Bounded
    exclude: jax.Array
    route: str
    progress: Progress | None

    def of(self, learner: Learner, view: GramView, y: ArrayLike | None, *, may_grow: bool) -> Path:
        """Boost every target. All runs share the candidates and their Gram matrix."""
        shared_view, first, sample = _frozen(view), self.first, self.sample
        prepared = learner.prepare(shared_view, self.exclude)
        first_basis, first_tracker = choose_tracker(shared_view, prepared, first.bound, self.route)
        gram, needs_rows = None, self.binary or not is_outermost()  # for a likelihood or derivative
        stored = first_basis.view if isinstance(first_basis, Columns) else None
        if isinstance(stored, StoredGram) and not needs_rows:
            # That is all that a run needs, and without the rows any n shares its programs.
            gram, first_basis = stored.gram, first_basis.replace(rows=None)

        def run_once(view: GramView, limit: Bounded, size: Size, ends: _Ends) -> Path:
            basis, tracker = first_basis, first_tracker
            if limit.bound > first.bound and tracker.capacity < len(basis.eligible):
                basis, tracker = choose_tracker(shared_view, prepared, limit.bound, self.route)
            if gram is not None and isinstance(view, LazyGram):
                view = view.with_gram(gram)
            return self._by_each_method(view, basis, tracker, limit, size, ends)

        def boost(view: GramView) -> Path:
            """Measure the effective size if the weights are relative, and run until one is done."""
            limit, size = first, self.criterion.size
            weighs_evidence = self.by_criterion or any(self.sparse) or self.categories is not None
            if weighs_evidence and sample.shares is not None and isinstance(view, LazyGram):
                few = first.replace(value=_pilot_steps(sample, first.value))
                size = _size_after(run_once(view, few, size, {}), sample, view)
            ends: _Ends = {}
            path = run_once(view, limit, size, ends)
            while may_grow and path.status == Status.STEP_CAP:
                if (more := longer(limit, first_basis, view.shape[0])) is None:
                    break
                path = run_once(view, limit := more, size, ends)
            return path

        return boost(view) if view.targets.is_vector else _each_target(boost, view, y)

    def _by_each_method(
        self,
        view: GramView,
        basis: Basis,
        tracker: Tracker[Any],
        limit: Bounded,
        size: Size,
        ends: _Ends,
    ) -> Path:
        """Boost one target for a number of steps, and return the path of the better method."""
        frozen, always = _frozen(view), self.always.value
        start, admission, searched = _start(frozen, always, self.always.bound), None, basis.eligible
        if self.categories is not None:
            admission = admission_of(self.categories, frozen, basis, start, size, self.binary)
            searched = admission.without_levels(searched)
        rule = self.criterion.replace(size=size)
        if self.pays_for_search:
            if self.binary:
                rule = for_rare_classes(rule, with_rows(view).y, rows_of(view).row_weights)
            rule = rule.replace(searched=searched)
        stopping = Stopping(
            by_criterion=self.by_criterion,
            binary=self.binary,
            n_steps=limit.value,
            is_open_ended=np.array(self.is_open_ended),
            weights_status=self.sample.status,
            masks_agree=~(self.exclude & always).any(),
        )
        # A run that ends by itself is seldom much longer than the last, which is worth keeping.
        goes_on = self.stops_early and self.is_open_ended and is_outermost()
        paths = []
        for sparse in self.sparse:
            loop = Boosting(
                view=frozen,
                basis=basis,
                tracker=tracker,
                start=start,
                criterion=rule,
                sparse=sparse,
                full_step=self.full_step,
                stops_early=self.stops_early,
                admission=admission,
                rate=self.rate,
                steady_steps=self.first.value,
                n_steps=limit,
                may_grow=goes_on,
            )
            history = self._history(loop, ends)
            paths.append(path_of(history, view, basis, start, self.rate, rule, stopping, sparse))
        return better(*paths) if len(paths) == 2 else paths[0]

    def _history(self, loop: Boosting, ends: _Ends) -> History:
        """Run a loop; first with room for a few candidates only, which is mostly enough."""
        room, kind = loop.tracker.capacity, (loop.sparse, jax.tree.structure(loop.basis))
        short = short_tracker(loop.basis, loop.view.shape[0], loop.tracker)
        tries = [loop]
        if short is not None and self.route == "auto" and is_outermost():
            tries.insert(0, loop.replace(tracker=short))
        if kind in ends:
            last, state = ends.pop(kind)
            going_on = loop.replace(tracker=last.replace(may_fill=last.capacity < room))
            tries = [own for own in tries if own.tracker.capacity > last.capacity]
            tries.insert(0, going_on.replace(earlier=state))
        for own in tries:
            state, history = run(own, progress=self.progress)
            if not own.tracker.may_fill or int(history.n_active) < own.tracker.capacity:
                break
        if state is not None:
            ends[kind] = own.tracker, state
        if not own.tracker.may_fill:
            return history
        active = resize(history.active, room, fill=-1)
        return history.replace(active=active, choices=resize(history.choices, room))


def _each_target(boost: Callable[[GramView], Path], view: GramView, y: ArrayLike | None) -> Path:
    """Boost each column of y on its own, and stack the paths."""
    view = with_rows(view, "boosting several targets")
    rows, centre = view.rows, view.scaling.fit_intercept

    def boost_target(y: Array) -> Path:
        return boost(gram_view(rows.matrix, y, weights=rows.row_weights, fit_intercept=centre))

    if not is_outermost():
        return lax.map(boost_target, view.y.T)
    on_device = isinstance(y, jax.Array) and view.y_remainder is None
    targets = view.y.T if on_device else as_array(y).T  # not yet rounded to the dtype of X
    return stacked([boost_target(y) for y in targets])


@compiled()
def _pilot_steps(sample: Sample, most: Array) -> jax.Array:
    """Return the length of the run that `_size_after` reads; 0 where it could tell nothing."""
    return jnp.where(is_uniform(sample), 0, jnp.minimum(most, FIRST_STEPS.value))


@compiled()
def _size_after(pilot: Path, sample: Sample, view: LazyGram) -> Size:
    """Return the effective size that a first fit's residuals show.

    Weights that are precisions give the heavy rows small residuals, and so count for all their
    rows. Survey or class weights do not.
    """
    assert sample.shares is not None
    weights = weights_of(view)
    shares = sample.shares * safe_divide(weights, lax.stop_gradient(weights))
    moving = sample.replace(shares=shares, effective_size=safe_divide(1, weights @ shares))
    residual = view.y + 0.5 * pilot.binary - predict(pilot, view.rows.matrix)
    squares = jnp.square(safe_divide(residual, view.targets.scale))
    size = effective_size(moving, weights, squares, pilot.df[pilot.best_step])
    size = jnp.where(is_uniform(sample), sample.effective_size, jnp.minimum(size, sample.n))
    return size_of(sample, view.scaling.total_weight, size)


def _frozen(view: GramView) -> GramView:
    return lax.stop_gradient(view) if is_traced(view) else view


@compiled("max_always")
def _start(view: GramView, always: Array, max_always: int) -> Start:
    return start_of(view, jnp.flatnonzero(always, size=max_always, fill_value=-1).astype(jnp.int32))
