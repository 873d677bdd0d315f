"""A linear-chain conditional random field on a few inputs."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from sklearn.utils import Tags

from jaxsel._core.notices import each_once
from jaxsel._core.types import ArrayLike
from jaxsel._data.weighting import relative_factors
from jaxsel.estimators._inputs.table import describe_inputs
from jaxsel.estimators.base import Estimator, parameters
from jaxsel.estimators.device import precision, run_kernel
from jaxsel.estimators.foba import FoBaSearch
from jaxsel.losses import ChainCRF
from jaxsel.serving.chain import ChainPredictor, groups_per_input
from jaxsel.serving.linear import model_of_size
from jaxsel.structured.chain import Chain
from jaxsel.tables import sequences
from jaxsel.tables.containers import as_sequences
from jaxsel.tables.targets import read_weights
from jaxsel.tables.training import TableOptions
from jaxsel.tables.types import Columns, Label, PathTable, TableLike


@parameters
class FoBaCRF(FoBaSearch, ChainPredictor, Estimator, auto_wrap_output_keys=None):  # type: ignore[call-arg, misc]
    """Label sequences with a linear-chain CRF that reads few of its inputs.

    Each pair of an input and a label has one weight, which may be selected. The scores of all
    transitions between labels are always in. X is a list of (steps, inputs) arrays or frames, and
    y a list of as many sequences of labels. The score of a label at a step is
    ``coef_ @ inputs + intercept_``. In ``history_`` and ``selected_features_``, a feature is a pair
    (input, label), or under ``select="input"`` an input.

    The training sequences are held dense, in a few batches of similar length.

    Parameters
    ----------
    max_features : int, optional
        The number of weights or of inputs. Given neither this nor ``tol``, the extended BIC
        chooses it.
    select : {"weight", "input"}
        Whether a step adds one weight, or all the weights of an input.
    ridge : float
        Adds ``ridge / 2`` times the squared transition scores, biases and weights, for inputs of
        unit root mean square, to the loss per time step.
    fit_intercept : bool
        Whether each label has a bias and the inputs are centred, so that a shift of an input, as
        from Celsius to kelvin, changes nothing. False is the paper's form, which can miss an input
        that lies far from zero.
    always, exclude : list or mask, optional
        Inputs, by index or name, whose weights are all in from the start, or never in.
    rule : {"gradient", "objective"}
        Add the feature with the largest gradient, or the one that lowers the loss most when it
        alone is moved. The second takes a line search for every candidate, and is slow. "auto" is
        read as "gradient".
    backward, tol, outliers, weighting, dtype, verbose : as in `FoBaRegressor`

    Attributes
    ----------
    classes_ : ndarray of shape (labels,)
    coef_ : ndarray of shape (labels, inputs)
    intercept_ : ndarray of shape (labels,)
    transitions_ : ndarray of shape (labels, labels)
        From the row's label to the column's.
    support_ : boolean ndarray of shape (inputs,)
        The inputs with any weight.
    history_ : list of ("add" or "remove", feature)
    feature_order_, selected_features_ : ndarray
        The chosen features, in order of arrival.
    path_ : `jaxsel.foba.Path`
    stop_reason_ : str
        Why the run ended.

    Examples
    --------
    >>> X = [[[1, 0], [0, 1], [0, 0], [1, 1]], [[0, 1], [0, 0], [1, 0]]]
    >>> y = [["in", "out", "out", "in"], ["out", "out", "in"]]
    >>> model = FoBaCRF(max_features=1, select="input").fit(X, y)
    >>> model.support_.tolist(), model.predict(X)[1].tolist()
    ([True, False], ['out', 'out', 'in'])
    """

    select: str = "weight"
    ridge: float = 1e-4
    fit_intercept: bool = True
    always: Columns = None
    exclude: Columns = None
    outliers: str = "auto"

    @each_once()
    def fit(
        self,
        X: Iterable[TableLike],
        y: Iterable[Sequence[Label]] | None = None,
        sample_weight: ArrayLike | None = None,
    ) -> Self:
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
        X = as_sequences(X, "X")
        options = TableOptions(
            always=self.always, exclude=self.exclude, outliers=self.outliers, dtype=self.dtype
        )
        with self._refitted() as new:
            describe_inputs(new, table := sequences.learn_inputs(X, options))
            inputs = new._read_sequences(X)
            weights = read_weights(sample_weight, len(X), table.dtype)
            classes, labels = sequences.number_labels(sequences.read_labels(y, inputs), weights)
            if self.outliers == "auto":
                table = sequences.with_limits(table, inputs, labels, weights)
            describe_inputs(new, dataclasses.replace(table, classes=classes))
            new._fit(sequences.tamed(table, inputs), labels, weights)
        return self

    def _fit(self, inputs: list[np.ndarray], labels: list[np.ndarray], weights: np.ndarray) -> None:
        table, n_labels = self.table_, self.table_.n_classes
        loss = ChainCRF(n_labels=n_labels, select=self.select)
        chain = Chain.of(inputs, labels, weights, n_labels, self.fit_intercept)
        n_groups = chain.n_inputs * groups_per_input(loss)
        factors = relative_factors(weights, self.weighting, needs_size=self._uses_criterion)
        kernel = functools.partial(
            self._kernel(n_groups, chain.sizes),
            loss=loss,
            ridge=self.ridge,
            weighting="counts" if factors is None else "relative",
            **chain.fixed(table.features, n_labels),
        )
        with precision(table.dtype):
            path = run_kernel(self, kernel, chain.rows)
        self.path_ = path = chain.on_given_inputs(self._up_to_limit(path, n_groups))
        self._report(path.status)
        self.coef_, self.transitions_ = path.params.T, model_of_size(path, None).free
        used = np.asarray(path.support).reshape(path.params.shape).any(axis=1)
        self.support_ = used | table.features.always

    def path_table(self) -> PathTable:
        """Return the columns of `FoBaRegressor.path_table`, and the ``inputs`` then in use."""
        history, path, features = super().path_table(), self.path_, self.table_.features
        uses, inputs = features.always.astype(int), []
        for action, group in [(0, 0), *zip(path.actions[: path.n_steps], path.moved, strict=False)]:
            uses[group // groups_per_input(path.family)] += action
            inputs.append([features.name(j) for j in np.flatnonzero(uses).tolist()])
        return history | {"inputs": inputs}

    def score(
        self,
        X: Iterable[TableLike],
        y: Iterable[Sequence[Label]],
        sample_weight: ArrayLike | None = None,
    ) -> float:
        """Return the share of time steps that `predict` labels correctly."""
        predicted = self.predict(X)
        weights = read_weights(sample_weight, len(predicted), float)
        labels = sequences.read_labels(y, predicted)
        if self.classes_.dtype.kind == "U":
            labels = [np.asarray(self.table_.respelt(np.array(own))).tolist() for own in labels]
        hits = [
            sum(a == b for a, b in zip(found.tolist(), true, strict=True))
            for found, true in zip(predicted, labels, strict=True)
        ]
        steps = weights @ [len(found) for found in predicted]
        if not steps:
            raise ValueError("all sequences are empty; a score needs at least one step.")
        return float(weights @ hits / steps)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.input_tags.three_d_array = False, True
        tags.target_tags.required = True
        return tags
