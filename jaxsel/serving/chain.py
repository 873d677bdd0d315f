"""Labelling sequences with a linear-chain CRF.

All sequences are laid end to end, so none is padded. The recursions are those of
`jaxsel.losses.viterbi` and `jaxsel.losses.marginals`, arranged for few NumPy calls.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from jaxsel._core.notices import naming
from jaxsel._models.linear import Model, inverse_link, scattered
from jaxsel.serving.linear import SubsetPredictor, model_of_size
from jaxsel.tables.containers import as_sequences, shape_of, take_columns
from jaxsel.tables.types import Label, TableLike

# Given (N, L) emissions, (L, L) transitions, and the mask of the steps that begin a sequence.
Inference = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]

_SAME_STATE = 1e-12  # as a relative difference


def groups_per_input(loss: Any) -> int:
    """Return how many of the groups that a `jaxsel.losses.ChainCRF` selects belong to an input."""
    return 1 if loss.select == "input" else loss.n_labels


class ChainPredictor(SubsetPredictor):
    """The chosen CRF of a FoBa path, and the best one of every smaller size."""

    def predict(self, X: Iterable[TableLike], *, size: int | None = None) -> list[np.ndarray]:
        """Return the likeliest sequence of labels for each sequence of inputs.

        Parameters
        ----------
        X : sequence of arrays, sparse matrices or frames of shape (steps, inputs)
        size : int, optional
            Use the path's model of at most this many features in place of the chosen one.

        Returns
        -------
        list of ndarray of shape (steps,)
        """
        return [self.table_.label(numbers) for numbers in self._infer(_viterbi, X, size)]

    def predict_marginals(
        self, X: Iterable[TableLike], *, size: int | None = None
    ) -> list[np.ndarray]:
        """Return (steps, labels) probabilities for each sequence; the arguments are `predict`'s."""
        return [own.astype(self.table_.dtype) for own in self._infer(_marginals, X, size)]

    def transform(self, X: Iterable[TableLike]) -> list[np.ndarray]:  # type: ignore[override]
        """Return each sequence as an array of shape (steps, selected inputs)."""
        self._require_fitted()
        return [own[:, self.support_] for own in self._read_sequences(X)]

    @property
    def intercept_(self) -> np.ndarray:
        """The bias of each label, for the inputs as they were given."""
        centre, weights, bias = self._emission_model(model_of_size(self.path_, None))
        return bias - centre @ weights

    def _name(self, group: int) -> Label:
        source, label = divmod(int(group), count := groups_per_input(self.path_.family))
        name = self.table_.features.name(source)
        return name if count == 1 else (name, self.classes_.tolist()[label])

    def _read_sequences(self, X: Iterable[TableLike]) -> list[np.ndarray]:
        """Return each sequence as a dense array of finite numbers."""
        table, inputs = self.table_, []
        for number, sequence in enumerate(as_sequences(X, "X")):
            codes = np.zeros((0, len(table.source)), table.dtype)
            with naming(f"sequence {number}"):
                if shape_of(sequence)[0]:
                    codes = take_columns(table.read(self, sequence), table.source)
                table.encoding.require_finite(codes, remedy="")
            inputs.append(codes)
        return inputs

    def _emission_model(self, model: Model) -> tuple[np.ndarray, ...]:
        """Return the centre, weights and bias of the scores ``(x - centre) @ weights + bias``.

        A model's bias, if it has one, is the weights of one more input, which is always 1.
        """
        m, n_labels = len(self.support_), self.table_.n_classes
        weights = np.reshape(model.dense((m + 1) * n_labels), (m + 1, n_labels))
        centre = scattered(np.asarray(model.centre), model.columns // n_labels, m)
        return centre, weights[:m], weights[m]

    def _infer(
        self, method: Inference, X: Iterable[TableLike], size: int | None
    ) -> list[np.ndarray]:
        self._require_fitted()
        if not (inputs := self._read_sequences(X)):
            return []
        model, ends = model_of_size(self.path_, size), np.cumsum([len(own) for own in inputs])
        centre, weights, bias = self._emission_model(model)
        (used,) = np.nonzero(weights.any(axis=1))
        values = np.concatenate([own[:, used] for own in inputs])
        emissions = (self.table_.encoding.tamed_some(values, used) - centre[used]) @ weights[used]
        begins = np.bincount([0, *ends])[:-1] > 0
        found = method((emissions + bias).astype(float), np.asarray(model.free, float), begins)
        return np.split(found, ends[:-1])


def _viterbi(emissions: np.ndarray, transitions: np.ndarray, begins: np.ndarray) -> np.ndarray:
    """Return the labels of highest score, by the max-product recursion and a backtrack."""

    def forward(earlier: np.ndarray, at: np.ndarray) -> np.ndarray:
        best = np.max(earlier.T[:, :, None] + transitions[:, None], axis=0)
        best = best * continues[at] + emissions[at]
        return best - best[:, :1]  # only differences matter

    def backward(later: np.ndarray, at: np.ndarray) -> np.ndarray:
        onward = transitions.T[later[:, 0]] * has_next[at]
        return (scores[at] + onward).argmax(axis=1, keepdims=True)

    continues = ~begins[:, None]
    scores, has_next = _scan(forward, np.zeros_like(emissions))[::-1], np.roll(continues, -1)[::-1]
    return _scan(backward, np.zeros((len(emissions), 1), int))[::-1, 0]


def _marginals(emissions: np.ndarray, transitions: np.ndarray, begins: np.ndarray) -> np.ndarray:
    """Return each label's probability at each step, by the forward-backward recursions."""
    tiny = np.finfo(float).tiny ** 0.25  # so that no product of three factors vanishes
    phi = np.maximum(inverse_link("softmax", emissions), tiny)
    psi = np.maximum(np.exp(transitions - transitions.max()), tiny)

    # The two directions run side by side, each as a belief given the steps up to the present one.
    ones, zeros = np.ones_like(psi), np.zeros_like(psi)
    moves, totals = (np.block([[own, zeros], [zeros, own.T]]) for own in (psi, ones))
    both = np.hstack([phi, phi[::-1]])
    starts = np.repeat(np.column_stack([begins, np.roll(begins, -1)[::-1]]), len(psi), axis=1)

    def step(earlier: np.ndarray, at: np.ndarray) -> np.ndarray:
        joint = np.where(starts[at], 1, earlier @ moves) * both[at]
        return joint / (joint @ totals)

    forward, backward = np.hsplit(_scan(step, np.ones_like(both)), 2)
    joint = forward / phi * backward[::-1]  # both count a step's own emission
    return joint / (joint @ ones)


def _scan(step: Callable[[np.ndarray, np.ndarray], np.ndarray], states: np.ndarray) -> np.ndarray:
    """Fill (N, k) states by ``states[t] = step(states[t - 1], t)``; the first step ignores its own.

    One NumPy call for each step would be slow, so sqrt(N) runs start at once, evenly spaced, each
    from a guess. A chain soon forgets its start. So a run goes on into the next one's stretch, and
    corrects it, only until their states agree.
    """
    length = max(math.isqrt(len(states)), 1)
    at = np.arange(0, len(states), length)
    state = states[at]
    for count in itertools.count():
        if not len(at):
            break
        state, goes_on = step(state, at), at + 1 < len(states)
        if count >= length:
            goes_on &= (np.abs(state - states[at]) > _SAME_STATE * np.abs(state)).any(axis=1)
        states[at] = state
        at, state = at[goes_on] + 1, state[goes_on]
    return states
