"""Sequences as a CRF's kernel takes them, and its result as the user knows it.

The kernel fits the paper's model, which has no intercept. Centring the inputs and adding one that
is always 1 gives it one, so that shifting an input changes no choice.
"""

import dataclasses
from typing import Self

import numpy as np

from jaxsel import foba
from jaxsel._core.checks import check_flag
from jaxsel._core.memory import require_memory
from jaxsel._core.sizes import SizeClass, by_length, padded_rows, size_class
from jaxsel._data.rows import Rows
from jaxsel._models.linear import Model
from jaxsel.tables.features import Features

_FREE_PADDING = 2**16  # steps, which cost less than compiling for another length


@dataclasses.dataclass(frozen=True)
class Chain:
    """Sequences in a few batches of similar length."""

    rows: Rows  # X and y hold an array for each batch
    centre: np.ndarray | None  # of the inputs, if there is an intercept

    @classmethod
    def of(
        cls,
        inputs: list[np.ndarray],
        labels: list[np.ndarray],
        weights: np.ndarray,
        n_labels: int,
        fit_intercept: bool,
    ) -> Self:
        """Batch (steps, inputs) arrays and their label numbers, and refuse what will not fit."""
        lengths, centre = np.array([len(own) for own in inputs]), None
        batches = by_length(lengths, allowance=max(int(lengths.sum()), _FREE_PADDING))
        n_steps = sum(len(own) * padded_rows(lengths[own].max()) for own in batches)
        require_memory(
            n_steps * (4.0 * inputs[0].shape[1] + 8 * n_labels),
            inputs[0].dtype,
            f"A CRF on {lengths.sum()} steps with {n_labels} labels",
            "use fewer sequences or inputs",
        )
        if check_flag("fit_intercept", fit_intercept):
            centre = _mean_step(inputs, weights)
            inputs = [np.pad(own - centre, ((0, 0), (0, 1)), constant_values=1) for own in inputs]
        X = tuple(_stacked([inputs[i] for i in own], fill=0) for own in batches)
        y = tuple(_stacked([labels[i] for i in own], fill=-1) for own in batches)
        return cls(Rows(X=X, y=y, weights=weights[np.concatenate(batches)]), centre)

    @property
    def n_inputs(self) -> int:
        """The number of the kernel's inputs."""
        return self.rows.X[0].shape[2]

    @property
    def sizes(self) -> SizeClass:
        """The size class of a table with a row for each step."""
        return size_class(sum(own.size for own in self.rows.y), self.n_inputs)

    def fixed(self, features: Features, n_labels: int) -> dict[str, np.ndarray]:
        """Return the kernel's ``always`` and ``exclude``, which have an entry for each weight."""
        always, exclude = features.always, features.exclude
        if self.centre is not None:
            always, exclude = np.append(always, True), np.append(exclude, False)
        return {"always": always.repeat(n_labels), "exclude": exclude.repeat(n_labels)}

    def on_given_inputs(self, path: foba.Path) -> foba.Path:
        """Take the added input off a path. Its models keep the centres and the biases."""
        if self.centre is None:
            return path
        n_inputs, n_labels = len(self.centre), path.params.shape[1]
        assert isinstance(path.models, Model)
        centres = np.pad(self.centre, (0, 1))[path.models.columns // n_labels]
        return path.replace(
            params=path.params[:n_inputs],
            support=path.support[: n_inputs * n_labels],
            models=path.models.replace(centre=centres),
        )


def _mean_step(inputs: list[np.ndarray], weights: np.ndarray) -> np.ndarray:
    """Return the weighted mean of all steps; exactly its value for a constant input."""
    counted = [(own, float(w)) for own, w in zip(inputs, weights, strict=True) if w and len(own)]
    anchor = counted[0][0][0]
    total = sum(w * (own - anchor).sum(axis=0, dtype=float) for own, w in counted)
    return (anchor + total / sum(w * len(own) for own, w in counted)).astype(anchor.dtype)


def _stacked(sequences: list[np.ndarray], fill: int) -> np.ndarray:
    first, length = sequences[0], padded_rows(max(map(len, sequences)))
    stack = np.full((len(sequences), length, *first.shape[1:]), fill, first.dtype)
    for row, sequence in zip(stack, sequences, strict=True):
        row[: len(sequence)] = sequence
    return stack
