"""Turning a kernel's loss and data into a fitter, with the defaults that depend on those data."""

from typing import Any, TypeGuard, cast

import jax
import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.checks import as_array, check_flag, check_ridge
from jaxsel._core.pytree import Record
from jaxsel._core.shapes import as_floats, require_shape
from jaxsel._core.types import Array, Scalar
from jaxsel._data.views import DataLike, LazyGram, Summary, gram_view, sample_of
from jaxsel._data.weighting import Weighting, check_sample
from jaxsel._models.linear import check_offset
from jaxsel.fitters.least_squares import LeastSquaresFitter
from jaxsel.fitters.protocol import Fitter
from jaxsel.fitters.smooth import SmoothFitter
from jaxsel.losses.defaults import completed, in_its_unit, with_default_ridge
from jaxsel.losses.family import Family
from jaxsel.losses.linear import LinearObjective
from jaxsel.losses.objective import Loss, PerRow
from jaxsel.losses.tails import find_tails
from jaxsel.selection.candidates import check_candidates


class Smoothing(Record):
    """A ridge that is meant for a loss without a unit, and must be put into that of any other."""

    ridge: Scalar


def fitter_for(
    loss: Loss,
    X: DataLike,
    y: PerRow,
    *,
    rule: str,
    criterion: str | None = None,
    ridge: "Scalar | Smoothing | None" = None,
    fit_intercept: bool = True,
    weights: PerRow = None,
    weighting: Weighting = "auto",
    offset: PerRow = None,
    signs: PerRow = None,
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
    penalty = penalty.ridge if isinstance(penalty, Smoothing) else penalty
    for name, given in {"offset": offset, "signs": signs}.items():
        if given is not None and not isinstance(loss, Family):
            raise ValueError(f"{name} needs a loss of a linear predictor, not {loss}.")
        if given is not None and isinstance(X, Summary):
            raise ValueError(f"{name} needs the rows of X, which moments do not hold.")
    if offset is not None and y is not None and cast(Family, loss).of_residuals:
        y = y if isinstance(y, jax.Array) else as_array(y, name="y")
        y, offset = y - check_offset(offset, y.shape), None

    if loss.is_least_squares and signs is None:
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

    objective = completed(objective, sample, _check_offset(offset, objective))
    objective = objective.replace(signs=_check_signs(signs, objective))
    if isinstance(ridge, Smoothing) and objective.loss.is_likelihood is False:
        objective = objective.replace(ridge=in_its_unit(objective, objective.ridge))
    # A loss that names its own default ridge gets just that.
    adapts = ridge is None and type(loss).default_ridge is Loss.default_ridge
    checks_tails = rule in ("shortlist", "stepwise")
    tails = None
    if adapts or checks_tails:
        tails, rarity = find_tails(objective.rows)
        objective = with_default_ridge(objective, sample, tails, rarity) if adapts else objective
    return SmoothFitter(
        candidates=candidates,
        rule=rule,
        objective=objective,
        sample=sample,
        tails=tails if checks_tails else None,
    )


def _check_offset(offset: PerRow, objective: LinearObjective) -> jax.Array | None:
    if offset is None:
        return None
    shape = len(objective.given), *objective.loss.predictor_shape(objective.given)
    offset = check_offset(offset, shape, is_softmax=objective.loss.ignores_shift)
    return as_floats(offset, "offset", objective.dtype)


def _check_signs(signs: PerRow, objective: LinearObjective) -> jax.Array | None:
    if signs is None:
        return None
    if objective.loss.ignores_shift:
        raise ValueError("signs need two classes: among more, an effect has no one direction.")
    p = objective.shape[0]
    require_shape("signs", signs := as_array(signs), (p,), f"a sign for each of the {p} columns")
    if not is_traced(signs) and not np.isin(signs, (-1, 0, 1)).all():
        raise ValueError("signs must be +1, -1, or 0 for a column that is free.")
    return as_floats(signs, "signs", objective.dtype)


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
