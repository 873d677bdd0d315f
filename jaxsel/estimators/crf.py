"""A linear-chain conditional random field on a few inputs."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxsel import foba
from jaxsel._core.checks import check_weights
from jaxsel._core.compiling import compiled
from jaxsel._core.memory import require_memory
from jaxsel._core.sizes import padded_rows, power_of_two
from jaxsel.estimators.device import check_dtype, precision
from jaxsel.estimators.encoding import Encoding, in_order, take_columns
from jaxsel.estimators.features import Features
from jaxsel.estimators.foba import FoBaSelector
from jaxsel.losses.chain import marginals, viterbi
from jaxsel.losses.crf import ChainCRF


class FoBaCRF(FoBaSelector, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Label sequences with a linear-chain CRF that reads few of its inputs.

    Each pair of an input and a label has one weight, which may be selected. The scores of all
    transitions between labels are always in. X is a list of (steps, inputs) arrays or frames, and
    y a list of as many sequences of labels.

    Parameters
    ----------
    max_features : int, optional
        The number of weights or of inputs. Given neither this nor ``tol``, the extended BIC
        chooses it.
    select : {"weight", "input"}
        Whether a step adds one weight, or all the weights of an input.
    ridge : float
        Adds ``ridge / 2`` times the squared transition scores and weights, for inputs of unit root
        mean square, to the loss per time step.
    always, exclude : list or mask, optional
        Inputs, by index or name, whose weights are all in from the start, or never in.
    rule, backward, tol, dtype, verbose : as in `FoBaRegressor`
        The objective rule needs a line search for every candidate, and is slow.

    Attributes
    ----------
    classes_ : ndarray of shape (labels,)
    coef_ : ndarray of shape (labels, inputs)
    transitions_ : ndarray of shape (labels, labels)
        From the row's label to the column's.
    support_ : boolean ndarray of shape (inputs,)
        The inputs with any weight.
    history_ : list of ("add" or "remove", feature)
        A feature is a pair (input, label), or an input.
    path_ : `jaxsel.foba.Path`
    stop_reason_ : str

    Examples
    --------
    >>> X = [[[1, 0], [0, 1], [0, 0], [1, 1]], [[0, 1], [0, 0], [1, 0]]]
    >>> y = [["in", "out", "out", "in"], ["out", "out", "in"]]
    >>> model = FoBaCRF(max_features=1, select="input").fit(X, y)
    >>> model.support_.tolist(), model.predict(X)[1].tolist()
    ([True, False], ['out', 'out', 'in'])
    """

    def __init__(
        self,
        *,
        max_features: int | None = None,
        select: str = "weight",
        rule: str = "gradient",
        backward: bool = True,
        tol: float | None = None,
        ridge: float = 1e-4,
        always: Any = None,
        exclude: Any = None,
        dtype: Any = None,
        verbose: bool = False,
    ) -> None:
        self.max_features = max_features
        self.select = select
        self.rule = rule
        self.backward = backward
        self.tol = tol
        self.ridge = ridge
        self.always = always
        self.exclude = exclude
        self.dtype = dtype
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Select weights and fit the model.

        Parameters
        ----------
        X : sequence of arrays, sparse matrices or frames of shape (steps, inputs)
        y : sequence of sequences of hashable labels
        sample_weight : array of shape (sequences,), optional

        Returns
        -------
        self
        """
        with self._refitted() as new:
            X = _as_sequences(X, "X")
            new._learn_inputs(X)
            inputs, dtype = new._read_sequences(X), new._encoding.dtype
            given = None if sample_weight is None else np.asarray(sample_weight)
            weights = check_weights(given, len(X), dtype, "sample_weight")
            labels = new._learn_labels(_labels_for(y, inputs), weights)
            count, width = len(new.classes_), new._encoding.n_columns
            length = padded_rows(max(map(len, inputs)))
            require_memory(
                len(X) * length * (4.0 * width + 8 * count),
                dtype,
                f"Padding {len(X)} sequences to {length} steps",
                "cut the longest ones into pieces",
            )
            kernel = new._search(
                loss=ChainCRF(n_labels=count, select=new.select),
                ridge=new.ridge,
                always=new._features.always.repeat(count),
                exclude=new._features.exclude.repeat(count),
            )
            with precision(dtype):
                data = _padded(inputs, length, 0), _padded(labels, length, -1), weights
                result = new._run(kernel, *data)
            new._accept(result)
        return self

    def _learn_inputs(self, X: list[Any]) -> None:
        first = next((sequence for sequence in X if _length(sequence)), None)
        if first is None:
            raise ValueError("all sequences are empty; a CRF needs at least one step.")
        if np.ndim(first) != 2:
            raise ValueError(
                "X must be a list of sequences, each of shape (steps, inputs); "
                "for a single sequence, pass [X] and [y]."
            )
        self._encoding = encoding = Encoding.learn(first, check_dtype(self.dtype))[0]
        for column in list(encoding.levels)[:1]:
            raise ValueError(f"{encoding.describe(column)} is a category; one-hot encode it.")
        validate_data(self, first, skip_check_array=True)
        self._features = Features.resolve(encoding, None, self.always, self.exclude)

    def _read_sequences(self, X: list[Any]) -> list[np.ndarray]:
        columns, inputs = np.arange(self._encoding.n_columns), []
        for number, sequence in enumerate(X):
            codes = np.zeros((0, len(columns)), self._encoding.dtype)
            try:
                if _length(sequence):
                    codes = take_columns(self._read_like_training(sequence), columns)
                self._require_finite(codes)
            except ValueError as error:
                cause = str(error).removesuffix("; mend it, or set missing='mean'.")
                raise ValueError(f"sequence {number}: {cause}") from None
            inputs.append(codes)
        return inputs

    def _learn_labels(self, y: list[list[Any]], weights: np.ndarray) -> list[np.ndarray]:
        counted = (sequence for sequence, weight in zip(y, weights, strict=True) if weight > 0)
        labels = in_order(set().union(*counted))
        for label in [label for label in labels if label is None or label != label][:1]:
            raise ValueError(f"y holds {label}; every step needs a label.")
        if len(labels) < 2:
            raise ValueError(f"y holds only one class or none, {labels}; at least two are needed.")
        plain = {type(label) for label in labels} in ({str}, {int}, {float}, {bool})
        self.classes_ = np.array(labels) if plain else np.fromiter(labels, object, len(labels))
        position = {label: code for code, label in enumerate(labels)}
        return [np.array([position.get(label, 0) for label in own], np.int32) for own in y]

    def _unpack(self, result: foba.Path) -> None:
        self.path_ = result
        self.coef_, self.transitions_ = result.params.T, self._model().free
        used = np.asarray(result.support).reshape(result.params.shape).any(axis=1)
        self.support_ = used | self._features.always

    @property
    def _groups_per_input(self) -> int:
        by_input = isinstance(loss := self.path_.family, ChainCRF) and loss.select == "input"
        return 1 if by_input else len(self.classes_)

    def _name(self, group: int) -> Any:
        source, label = divmod(int(group), self._groups_per_input)
        name = self._features.name(source)
        return name if self._groups_per_input == 1 else (name, self.classes_.tolist()[label])

    def path_table(self) -> dict[str, Any]:
        """Return the columns of `FoBaRegressor.path_table`, and the ``inputs`` then in use."""
        table, path = super().path_table(), self.path_
        uses = self._features.always.astype(int)
        table["inputs"] = []
        for action, group in [(0, 0), *zip(path.actions[: path.n_steps], path.moved, strict=False)]:
            uses[group // self._groups_per_input] += action
            table["inputs"].append([self._features.name(j) for j in np.flatnonzero(uses).tolist()])
        return table

    def _infer(self, method: Callable[..., jax.Array], X: Any, size: int | None) -> list[Any]:
        """Run inference on batches of sequences of similar length, so that padding stays small."""
        check_is_fitted(self, "support_")
        inputs, model = self._read_sequences(_as_sequences(X, "X")), self._model(size)
        lengths = np.array([len(sequence) for sequence in inputs], np.int32)
        padded_lengths = np.array([power_of_two(n, least=64) for n in lengths])
        results: list[Any] = [None] * len(inputs)
        with precision(self._encoding.dtype):
            weights = model.dense(self.coef_.size).reshape(self.coef_.T.shape)
            for length in np.unique(padded_lengths):
                batch = np.flatnonzero(padded_lengths == length)
                values = _padded([inputs[i] for i in batch], length, 0)
                found = _inference(method, values, weights, model.free, lengths[batch])
                for i, result in zip(batch, np.array(found), strict=True):
                    results[i] = result[: lengths[i]]
        return results

    def predict(self, X: Any, *, size: int | None = None) -> list[np.ndarray]:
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
        return [self.classes_[codes] for codes in self._infer(viterbi, X, size)]

    def predict_marginals(self, X: Any, *, size: int | None = None) -> list[np.ndarray]:
        """Return (steps, labels) probabilities for each sequence; the arguments are `predict`'s."""
        return self._infer(marginals, X, size)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of time steps that `predict` labels correctly."""
        predicted = self.predict(X)
        given = None if sample_weight is None else np.asarray(sample_weight)
        weights = check_weights(given, len(predicted), float, "sample_weight")
        hits = [
            sum(a == b for a, b in zip(found.tolist(), true, strict=True))
            for found, true in zip(predicted, _labels_for(y, predicted), strict=True)
        ]
        steps = weights @ [len(found) for found in predicted]
        if not steps:
            raise ValueError("all sequences are empty; a score needs at least one step.")
        return float(weights @ hits / steps)

    def transform(self, X: Any) -> list[np.ndarray]:
        """Return each sequence as an array of shape (steps, selected inputs)."""
        check_is_fitted(self, "support_")
        return [own[:, self.support_] for own in self._read_sequences(_as_sequences(X, "X"))]

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.target_tags.required = True
        return tags


@compiled("method")
def _inference(
    method: Callable[..., jax.Array], X: Any, weights: Any, transitions: Any, lengths: Any
) -> jax.Array:
    return method(X @ weights, transitions, lengths)


def _length(sequence: Any) -> int:
    return (getattr(sequence, "shape", None) or [len(sequence)])[0]


def _as_sequences(given: Any, name: str) -> list[Any]:
    listed = isinstance(given, Iterable) and not hasattr(given, "columns")
    sequences = list(given) if listed else []
    if not listed or not all(hasattr(own, "__len__") for own in sequences):
        raise ValueError(f"{name} must be a list of sequences; for a single one, pass [{name}].")
    return sequences


def _labels_for(y: Any, sequences: list[np.ndarray]) -> list[list[Any]]:
    """Return y as lists of plain Python values, one for each step of the sequences."""
    y = _as_sequences(y, "y")
    if len(y) != len(sequences):
        raise ValueError(f"y has {len(y)} sequences, but X has {len(sequences)}.")
    for number, (own, sequence) in enumerate(zip(y, sequences, strict=True)):
        if len(own) != len(sequence):
            raise ValueError(f"sequence {number} has {len(sequence)} steps but {len(own)} labels.")
    return [[x.item() if isinstance(x, np.generic) else x for x in own] for own in y]


def _padded(sequences: list[np.ndarray], length: int, fill: int) -> np.ndarray:
    first = sequences[0]
    padded = np.full((len(sequences), length, *first.shape[1:]), fill, first.dtype)
    for row, sequence in zip(padded, sequences, strict=True):
        row[: len(sequence)] = sequence
    return padded
