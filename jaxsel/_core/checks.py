"""Checks on options and small arguments, for kernels, estimators and serving alike.

Shapes and options are checked while tracing. So are the values of small arguments when they are
known; when they are traced, the kernel reports ``Status.INVALID_INPUT`` instead.
"""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jaxsel._core.arrays import is_jax_array, is_traced, loaded
from jaxsel._core.notices import warn
from jaxsel._core.sizes import Bounded
from jaxsel._core.types import DTypeLike


def check_plain(name: str, value: object) -> None:
    """Refuse a container whose meaning NumPy would lose: masked cells, or rows yet to be read."""
    parts = value if isinstance(value, list | tuple) else [value]
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        raise ValueError(
            f"{name} is a masked array with masked cells, which a kernel cannot honour; fill "
            "them, drop their rows, or use an estimator with missing='mean'."
        )
    if hasattr(type(value), "collect") and not hasattr(type(value), "__array__"):
        kind = type(value).__name__
        raise TypeError(f"{name} is a {kind}, which holds no rows yet; collect it first.")


def as_array(value: object, dtype: Any = None, name: str = "an argument") -> Any:
    """Convert to an array without hiding known values behind a tracer."""
    check_plain(name, value)
    library: Any = loaded("jax.numpy") if is_traced(value) else np
    return library.asarray(value, dtype)


def check_option(name: str, value: object, options: Collection[object]) -> None:
    """Require one of a few static values."""
    if not isinstance(value, str | None) or value not in options:
        raise ValueError(f"{name} must be one of {list(options)}, not {value!r}.")


def check_flag(name: str, value: object) -> bool:
    """Require a static boolean."""
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def check_count(name: str, value: object, minimum: int = 0) -> int:
    """Require a static integer."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a static integer of at least {minimum}, not {value!r}.")
    return int(value)


def clip_size(name: str, value: object, available: int, noun: str) -> int:
    """Require a static size, and cut it down with a warning if it exceeds what is there."""
    size = check_count(name, value)
    if size > available:
        warn(f"{name}={size} exceeds the number of {noun}, and is clipped to {available}.")
    return min(size, available)


def check_limit(name: str, value: object, available: int, noun: str) -> Bounded:
    """Return a limit as data. A plain integer is its own bound, and is clipped to what is there."""
    if isinstance(value, Bounded):
        return value
    return Bounded.exactly(clip_size(name, value, available, noun))


def check_scalar(name: str, value: object, dtype: DTypeLike, *, positive: bool = False) -> Any:
    """Require a finite, non-negative number, which may be traced."""
    is_numeric = isinstance(value, numbers.Real | np.ndarray) or is_jax_array(value)
    if not is_numeric or np.ndim(value) != 0:  # type: ignore[arg-type]
        raise ValueError(f"{name} must be a number, not {value!r}.")
    scalar = as_array(value, dtype)
    if not is_traced(scalar) and not (0 <= scalar < np.inf and (scalar > 0 or not positive)):
        sign = "positive" if positive else "non-negative"
        raise ValueError(f"{name} must be finite and {sign}, not {value}.")
    return scalar


def check_weights(weights: Any, n_rows: int, dtype: DTypeLike, name: str = "weights") -> Any:
    """Return a weight for each row."""
    if weights is None:
        return np.ones(n_rows, dtype)
    on_device = is_jax_array(weights)
    weights = weights.astype(dtype) if on_device else as_array(weights, dtype, name)
    if weights.shape != (n_rows,):
        raise ValueError(f"{name} has shape {weights.shape}, but X has {n_rows} rows.")
    if isinstance(weights, np.ndarray):
        for row in np.flatnonzero(~((weights >= 0) & (weights < np.inf)))[:1]:
            raise ValueError(f"{name}[{row}] is {weights[row]}; it must be finite and at least 0.")
        if not weights.any():
            raise ValueError(f"{name} is zero for every row; at least one weight must be positive.")
    return weights


def check_costs(
    costs: Any, n_groups: int, dtype: DTypeLike, labels: Sequence[object] | None = None
) -> Any:
    """Return a cost for each group."""
    costs = as_array(1 if costs is None else costs, dtype, "costs")
    if costs.ndim == 0:
        costs = costs * np.ones(n_groups, dtype)
    if costs.shape != (n_groups,):
        raise ValueError(
            f"costs has shape {costs.shape}, but there are {n_groups} groups; "
            "give one cost a group, or one number for all."
        )
    if not is_traced(costs):
        for group in np.flatnonzero(~((costs > 0) & (costs < np.inf)))[:1]:
            label = int(group) if labels is None else labels[group]
            raise ValueError(
                f"costs[{label!r}] is {costs[group]}; costs must be finite and positive "
                "(free features belong in always)."
            )
    return costs


def check_mask(name: str, value: Any, size: int) -> Any:
    """Return a boolean mask from a mask, from static indices, or from None."""
    if value is None:
        return np.zeros(size, bool)
    value = as_array(value, name=name)
    if value.dtype == bool:
        if value.shape != (size,):
            raise ValueError(f"the mask {name} has shape {value.shape}, not ({size},).")
        return value
    if is_traced(value) or (value.size and value.dtype.kind not in "iu"):
        raise ValueError(f"{name} must be a boolean mask or static integer indices.")
    for index in value[(value < 0) | (value >= size)][:1]:
        raise ValueError(f"{name} holds {index}, but indices run from 0 to {size - 1}.")
    mask = np.zeros(size, bool)
    mask[value.astype(int)] = True
    return mask


def check_always_and_exclude(always: Any, exclude: Any, size: int) -> tuple[Any, Any, int]:
    """Return both masks, and the most columns that ``always`` can hold."""
    if isinstance(always, Bounded):
        return always.value, check_mask("exclude", exclude, size), always.bound
    always, exclude = check_mask("always", always, size), check_mask("exclude", exclude, size)
    if not is_traced((always, exclude)):
        for index in np.flatnonzero(always & exclude)[:1]:
            raise ValueError(f"feature {index} is in both always and exclude.")
    return always, exclude, size if is_traced(always) else int(always.sum())


def check_ridge(ridge: object, dtype: DTypeLike) -> Any:
    """Return the ridge, or None if it is known to be zero."""
    value = check_scalar("ridge", ridge, dtype)
    return value if is_traced(value) or value > 0 else None
