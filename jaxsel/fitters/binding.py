"""Turning a kernel's loss and data into a fitter, with the defaults that depend on those data."""

from typing import Any, TypeGuard

import jax

from jaxsel._core.arrays import is_traced
from jaxsel._core.checks import as_array, check_flag, check_ridge
from jaxsel._core.types import Array, Scalar
from jaxsel._data.views import DataLike, LazyGram, gram_view, sample_of
from jaxsel._data.weighting import Weighting, check_sample
from jaxsel.fitters.least_squares import LeastSquaresFitter
from jaxsel.fitters.protocol import Fitter
from jaxsel.fitters.smooth import SmoothFitter
from jaxsel.losses.linear import LinearObjective
from jaxsel.losses.objective import Loss, PerRow
from jaxsel.losses.tails import find_tails
from jaxsel.selection.candidates import check_candidates


def fitter_for(
    loss: Loss,
    X: DataLike,
    y: PerRow,
    *,
    rule: str,
    criterion: str | None = None,
    ridge: Scalar | None = None,
    fit_intercept: bool = True,
    weights: PerRow = None,
    weighting: Weighting = "auto",
    groups: object = None,
    categories: Any = None,
    always: object = None,
    exclude: object = None,
) -> Fitter:
    """Check the arguments that all kernels share, and return the fitter of their loss.

    ``rule`` is one of `jaxsel.fitters.protocol`. Where the loss cannot follow it, or can do better
    for no more work, the fitter takes the nearest.
    """
    needs_size, penalty = criterion is not None, loss.default_ridge if ridge is None else ridge

    if loss.is_least_squares:
        view = gram_view(X, y, weights=weights, fit_intercept=fit_intercept)
        candidates = check_candidates(groups, always, exclude, view.shape[1], categories, criterion)
        sample = sample_of(X, view, weights, weighting, needs_size)
        needs_rows = candidates.need_evidence and sample.shares is not None
        rows = view if needs_rows and isinstance(view, LazyGram) else None
        return LeastSquaresFitter(
            candidates=candidates,
            rule="fr" if rule == "shortlist" else rule,
            view=view,
            ridge=check_ridge(penalty, view.targets.mean.dtype),
            sample=sample.replace(shares=None) if rows is None else sample,
            rows=rows,
        )

    objective = loss.bind(X, y, weights, penalty, check_flag("fit_intercept", fit_intercept))
    sample = check_sample(
        weights,
        weighting,
        loss.count_rows(X),
        objective.dtype,
        are_exposures=loss.takes_rates and _are_rates(y, weights, weighting),
        needs_size=needs_size,
    )
    groups = objective.default_groups() if groups is None else groups
    candidates = check_candidates(
        groups, always, exclude, objective.shape[0], categories, criterion
    )
    if not isinstance(objective, LinearObjective):
        if candidates.categories is not None:
            raise ValueError("categories need a loss of a linear predictor.")
        rule = "gradient" if rule == "stepwise" else rule
        return SmoothFitter(candidates=candidates, rule=rule, objective=objective, sample=sample)

    # A loss that names its own default ridge gets just that.
    adapts = ridge is None and type(loss).default_ridge is Loss.default_ridge
    checks_tails = rule in ("shortlist", "stepwise")
    tails = None
    if adapts or checks_tails:
        tails, rarity = find_tails(objective.rows)
        objective = objective.with_default_ridge(sample, tails, rarity) if adapts else objective
    return SmoothFitter(
        candidates=candidates,
        rule=rule,
        objective=objective,
        sample=sample,
        tails=tails if checks_tails else None,
    )


def _are_rates(y: PerRow, weights: PerRow, weighting: Weighting) -> Array | bool:
    """Tell whether some targets are not whole, so that their weights are exposures."""
    if weights is None or not isinstance(weighting, str) or weighting != "auto":
        return False
    targets, weights = (own if _spans_hosts(own) else as_array(own) for own in (y, weights))
    if targets.dtype.kind != "f":
        return False
    is_fraction = (targets != targets.round()).reshape(len(targets), -1).any(axis=1)
    return (is_fraction & (weights > 0)).any()


def _spans_hosts(value: object) -> TypeGuard[jax.Array]:
    return isinstance(value, jax.Array) and not is_traced(value) and not value.is_fully_addressable
