"""Targets, classes and row weights."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxsel._core.checks import check_option, check_weights
from jaxsel._core.types import ArrayLike, DTypeLike
from jaxsel.tables.containers import unmasked
from jaxsel.tables.levels import Differ, Levels, level_codes, spelt_alike
from jaxsel.tables.names import Keyed, as_dict
from jaxsel.tables.types import ClassWeight, Label

_MANY_CLASSES, _MOST_NUMBERED_CLASSES = 50, 1000


def read_weights(sample_weight: ArrayLike | None, n_rows: int, dtype: DTypeLike) -> np.ndarray:
    """Return one checked weight a row."""
    given = None if sample_weight is None else np.asarray(unmasked(sample_weight))
    return np.asarray(check_weights(given, n_rows, dtype, "sample_weight"))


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
    """Refuse labels that are one class spelt in several ways, as an answer has to pick one.

    Labels that differ only in case are distinct classes if their rows differ in X.
    """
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
