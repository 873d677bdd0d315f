"""Lists of sequences, each a table of steps, and their labels."""

import dataclasses
from collections.abc import Iterable, Sequence

import numpy as np

from jaxsel.tables.containers import (
    as_frame,
    as_sequences,
    as_table,
    is_gap,
    shape_of,
    unmasked,
)
from jaxsel.tables.learning import learn_table
from jaxsel.tables.levels import in_order
from jaxsel.tables.screening import Subsample, differ_in
from jaxsel.tables.table import Table
from jaxsel.tables.targets import require_one_spelling, require_repeats
from jaxsel.tables.training import TableOptions
from jaxsel.tables.types import Label, TableLike
from jaxsel.tables.wild import learn_limits


def learn_inputs(X: Sequence[TableLike], options: TableOptions) -> Table:
    """Describe the inputs, from the first sequence that has a step."""
    first = next((sequence for sequence in X if shape_of(sequence)[0]), None)
    if first is None:
        raise ValueError("all sequences are empty; a CRF needs at least one step.")
    if len(shape_of(first)) != 2:
        raise ValueError(
            "X must be a list of sequences, each of shape (steps, inputs); "
            "for a single sequence, pass [X] and [y]."
        )
    first = as_table(first) if as_frame(first) is None else first
    table = learn_table(first, options, np.ones(shape_of(first)[0]))
    for column in list(table.encoding.levels)[:1]:
        raise ValueError(f"{table.encoding.describe(column)} is a category; one-hot encode it.")
    return table


def with_limits(
    table: Table, inputs: list[np.ndarray], labels: list[np.ndarray], weights: np.ndarray
) -> Table:
    """Choose the treatment of wild values, taking each step for a row."""
    by_step = weights.repeat([len(sequence) for sequence in inputs])
    n = float(np.count_nonzero(by_step))
    rows = Subsample(
        codes=np.concatenate(inputs),
        weights=by_step,
        y=np.concatenate(labels),
        n_observations=n,
        sample_size=float(1 / np.square(by_step / by_step.sum(dtype=float)).sum()),
    )
    limits = learn_limits(rows, ~table.features.exclude)
    return dataclasses.replace(table, encoding=dataclasses.replace(table.encoding, limits=limits))


def tamed(table: Table, inputs: list[np.ndarray]) -> list[np.ndarray]:
    """Return the sequences with their wild values treated."""
    return [table.encoding.tamed_some(sequence, table.source) for sequence in inputs]


def read_labels(y: Iterable[Sequence[Label]] | None, X: list[np.ndarray]) -> list[list[Label]]:
    """Return y as lists of plain Python values, one for each step of the sequences."""
    y = as_sequences(y, "y")
    if len(y) != len(X):
        raise ValueError(f"y has {len(y)} sequences, but X has {len(X)}.")
    for number, (own, sequence) in enumerate(zip(y, X, strict=True)):
        if len(own) != len(sequence):
            raise ValueError(f"sequence {number} has {len(sequence)} steps but {len(own)} labels.")
    labels = [[x.item() if isinstance(x, np.generic) else x for x in unmasked(own)] for own in y]
    steps = [label for own in labels for label in own]
    each = np.ones(len(steps))
    require_one_spelling(steps, each, lambda *masks: differ_in(np.concatenate(X), each)(*masks))
    return labels


def number_labels(y: list[list[Label]], weights: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """Return the sorted labels of the sequences that have weight, and each step's number."""
    counted = (sequence for sequence, weight in zip(y, weights, strict=True) if weight > 0)
    labels = in_order(set().union(*counted))
    for label in [label for label in labels if is_gap(label)][:1]:
        raise ValueError(f"y holds {label}; every step needs a label.")
    if len(labels) < 2:
        raise ValueError(f"y holds only one class or none, {labels}; at least two are needed.")
    plain = {type(label) for label in labels} in ({str}, {int}, {float}, {bool})
    classes = np.array(labels) if plain else np.fromiter(labels, object, len(labels))
    require_repeats(classes, weights.repeat([len(own) for own in y]))
    position = {label: code for code, label in enumerate(labels)}
    return classes, [np.array([position.get(label, 0) for label in own], np.int32) for own in y]
