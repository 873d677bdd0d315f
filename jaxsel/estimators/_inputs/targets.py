"""Targets, classes and row weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, is_classifier
from sklearn.utils import get_tags

from jaxsel._core.checks import check_option, check_weights
from jaxsel._core.types import ArrayLike, DTypeLike
from jaxsel._data.matrix import rounding_remainder
from jaxsel.estimators._inputs.containers import is_gap, unmasked
from jaxsel.estimators._inputs.levels import Differ, Levels, level_codes, spelt_alike
from jaxsel.estimators._inputs.names import Keyed, as_dict
from jaxsel.estimators._inputs.types import ClassWeight, Label
from jaxsel.estimators.conventions import check_array, column_or_1d, type_of_target

_MANY_CLASSES, _MOST_NUMBERED_CLASSES = 50, 1000


def read_weights(sample_weight: ArrayLike | None, n_rows: int, dtype: DTypeLike) -> np.ndarray:
    """Return one checked weight a row."""
    given = None if sample_weight is None else np.asarray(unmasked(sample_weight))
    return np.asarray(check_weights(given, n_rows, dtype, "sample_weight"))


def read_targets(estimator: BaseEstimator, y: ArrayLike | None, n_rows: int) -> np.ndarray:
    """Return y in the shape that an estimator's tags ask for; zeros if it takes none."""
    name, tags = type(estimator).__name__, get_tags(estimator).target_tags
    if not tags.required:
        return np.zeros(n_rows)
    if y is None:
        raise ValueError(f"{name} requires y to be passed, but the target y is None.")
    if (cells := np.asarray(y := unmasked(y))).dtype == object and cells.ndim:
        for row in [row for row, cell in np.ndenumerate(cells) if is_gap(cell)][:1]:
            raise ValueError(f"y contains NaN or another missing value, in row {row[0]}.")
    kind = None if is_classifier(estimator) else np.float64
    values = check_array(y, ensure_2d=False, dtype=kind, input_name="y", estimator=estimator)
    if len(values) != n_rows:
        raise ValueError(f"y has {len(values)} rows, but X has {n_rows}.")
    return values if tags.multi_output else column_or_1d(values, warn=True)


def needs_float64(y: np.ndarray) -> bool:
    """Tell whether float32 would blur real targets, as it does timestamps."""
    is_too_large = np.abs(y).max() > np.finfo(np.float32).max
    return is_too_large or rounding_remainder(y, np.float32) is not None


def class_weights(
    class_weight: ClassWeight, classes: np.ndarray, y: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return each class's factor on the row weights, as scikit-learn has it, from class numbers."""
    if isinstance(class_weight, str):
        check_option("class_weight", class_weight, ("balanced",))
        totals = np.bincount(y, weights, len(classes))
        return (totals.sum() / (len(classes) * totals)).astype(weights.dtype)
    if not isinstance(class_weight, Keyed):
        raise ValueError(f"class_weight must be 'balanced' or a mapping, not {class_weight!r}.")
    given, labels = as_dict("class_weight", class_weight), classes.tolist()
    # A fold may lack a class, so a label that y lacks is a mistake only if another goes unnamed.
    if (strange := [key for key in given if key not in labels]) and set(labels) - set(given):
        raise ValueError(f"class_weight has the label {strange[0]!r}, but y has {labels}.")
    factors = np.array([given.get(label, 1) for label in labels], weights.dtype)
    for label, factor in zip(labels, factors, strict=True):
        if not 0 <= factor < np.inf:
            raise ValueError(
                f"class_weight[{label!r}] is {factor}; it must be finite and at least 0."
            )
    return factors


def learn_classes(labels: np.ndarray) -> np.ndarray:
    """Return the sorted classes."""
    if (kind := type_of_target(labels, input_name="y")) not in ("binary", "multiclass"):
        raise ValueError(
            f"Unknown label type: {kind}. A classifier needs classes, such as whole numbers or "
            "text; for a regression target, use a regressor."
        )
    classes = np.unique(labels)
    if len(classes) < 2:
        raise ValueError(
            f"y holds only one class, {classes.tolist()[0]!r}; at least two are needed."
        )
    return classes


def require_repeats(classes: np.ndarray, weights: np.ndarray) -> None:
    """Refuse amounts or identifiers given as classes, on which a fit is slow and learns nothing."""
    are_numbers, n_rows = classes.dtype.kind in "iuf", np.count_nonzero(weights)
    most = min(n_rows / 4, _MOST_NUMBERED_CLASSES) if are_numbers else n_rows / 2
    if len(classes) > max(most, _MANY_CLASSES):
        may_be_classes = len(classes) <= n_rows / 2
        as_text = ", or name them with text if they really are classes" if may_be_classes else ""
        raise ValueError(
            f"y has {len(classes)} distinct values in {n_rows} rows, which looks like a regression "
            f"target or an identifier; use a regressor, or merge the values{as_text}."
        )


def require_one_spelling(labels: Sequence[Label], weights: np.ndarray, differ: Differ) -> None:
    """Refuse labels that are one class spelt in several ways, as an answer has to pick one."""
    counted = [label if weight else None for label, weight in zip(labels, weights, strict=True)]
    distinct = [label for label in set(counted) if isinstance(label, str)]
    only_spaces = len({label.strip() for label in distinct}) < len(distinct)
    for spellings in spelt_alike(counted, weights, None if only_spaces else differ)[:1]:
        raise ValueError(
            f"y holds {', '.join(map(repr, spellings))}, which seem to be one class; spell it in "
            "one way, or give the classes names that differ in more than case and spaces."
        )


def respelt(classes: np.ndarray, y: ArrayLike) -> ArrayLike:
    """Return labels of text, each as the class that it spells in any case, if there is one."""
    if (labels := np.asarray(y)).dtype.kind not in "OUT" or classes.dtype.kind not in "OUT":
        return y
    entries, known = labels.ravel().tolist(), tuple(classes.tolist())
    if set(entries) <= set(known):  # as nearly always, which spares a look at each row
        return y
    codes = level_codes(entries, Levels(known, pooled=False))
    found = np.nan_to_num(codes, nan=-1).astype(int).reshape(labels.shape)
    return np.where(found >= 0, classes[found], labels)


def class_numbers(classes: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return each label's position among the classes; a row without weight may hold any."""
    y = np.asarray(respelt(classes, y))
    position = np.searchsorted(classes, y).clip(max=len(classes) - 1)
    for label in y[(classes[position] != y) & (weights > 0)][:1].tolist():
        raise ValueError(f"y holds the new class {label!r}; list all of them in classes.")
    return position.astype(np.int32)


def by_class(name: str, given: Any, classes: np.ndarray | None) -> Any:
    """Put a mapping, a Series, or the rows and columns of a frame, in the order of the classes."""
    if not hasattr(given, "keys") or classes is None:
        return given
    # A frame's keys are its columns.
    rows, labels = as_dict(name, getattr(given, "T", given)), classes.tolist()
    if set(rows) != set(labels):
        raise ValueError(f"{name} has the labels {list(rows)}, but y has {labels}.")
    return [by_class(name, rows[label], classes) for label in labels]
