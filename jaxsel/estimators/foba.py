"""Estimators that select features by forward-backward greedy steps."""

import functools
from typing import Any

import jax
import numpy as np
from sklearn.base import ClassifierMixin, MultiOutputMixin, RegressorMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from jaxsel import foba
from jaxsel._core.checks import check_count, check_option
from jaxsel.estimators.base import Selector
from jaxsel.estimators.device import by_rows
from jaxsel.estimators.linear import LeastSquaresChunks, LinearSelector, probabilities
from jaxsel.losses.glm import GLM, Poisson, Squared
from jaxsel.losses.objective import Model


class FoBaSelector(Selector):
    """What every FoBa estimator makes of its path."""

    max_features: int | None
    rule: str
    backward: bool
    tol: float | None
    path_: foba.Path

    def _search(self, **options: Any) -> "functools.partial[foba.Path]":
        return functools.partial(
            foba.fit,
            max_features=self.max_features,
            rule=self.rule,
            backward=self.backward,
            tol=self.tol,
            **options,
        )

    def _name(self, group: int) -> Any:
        """Return what people call one of the kernel's groups."""
        return self._features.name(group)

    @property
    def _uses_criterion(self) -> bool:
        return self.max_features is None and self.tol is None

    def _path_points(self, result: foba.Path) -> np.ndarray:
        largest = np.cumsum(result.actions).max(initial=0)
        return np.arange(min(largest + 1, len(result.loss)))

    def _model(self, size: int | None = None) -> Model:
        path = self.path_
        index = path.chosen if size is None else min(check_count("size", size), len(path.loss) - 1)
        return jax.tree.map(lambda leaf: leaf[index], path.models)

    @property
    def history_(self) -> list[tuple[str, Any]]:
        """Every move, as ``("add", feature)`` or ``("remove", feature)``."""
        path = self.path_
        moves = zip(path.actions[: path.n_steps], path.moved, strict=False)
        return [("add" if action > 0 else "remove", self._name(group)) for action, group in moves]

    def path_table(self) -> dict[str, Any]:
        """Return the history as columns for a data frame. It runs on past the chosen model.

        Returns
        -------
        dict
            For each ``step``: the ``action``, the ``feature`` moved, the number of features then
            in the model as its ``cost``, and the training ``loss`` with the ridge.
        """
        check_is_fitted(self, "support_")
        actions, features = zip((None, None), *self.history_, strict=True)
        count = len(actions)
        return {
            "step": np.arange(count),
            "action": list(actions),
            "feature": list(features),
            "cost": np.cumsum(np.append(0, self.path_.actions))[:count],
            "loss": self.path_.values[:count],
        }


class _LinearFoBa(FoBaSelector, LinearSelector):
    _path_parameter = _size_parameter = "max_features"

    ridge: float | None
    fit_intercept: bool

    def _loss(self) -> GLM:
        raise NotImplementedError

    def _kernel(self) -> "functools.partial[foba.Path]":
        return self._search(
            loss=self._loss(),
            ridge=self.ridge,
            fit_intercept=self.fit_intercept,
            **self._features.kernel_options(self._encoding.source),
        )

    def _unpack(self, result: foba.Path) -> None:
        self.path_, features, chosen = result, self._features, result.order[: result.size]
        self.order_ = features.labels[chosen]
        self._set_coefficients(self._model())
        self.support_ = (np.isin(features.of_column, chosen) & ~features.exclude) | features.always

    def _predictor_at(self, X: Any, size: int | None) -> np.ndarray:
        codes = self._read(X)
        self._require_finite(codes)
        return self._predictor(self._model(size), codes)


class FoBaRegressor(MultiOutputMixin, RegressorMixin, LeastSquaresChunks, _LinearFoBa):
    """Select a few features for a regression, removing those that later ones make needless.

    Parameters
    ----------
    max_features : int, optional
        The number of features, or of groups, beside those in ``always``. Given neither this nor
        ``tol``, the extended BIC chooses it.
    loss : {"squared", "poisson"} or `jaxsel.losses.GLM`
    rule : {"gradient", "objective"}
        Add the feature with the largest gradient, or the one that lowers the loss most when it
        alone is moved.
    backward : bool
        False gives forward selection.
    tol : float, optional
        Stop when the best score, of the mean loss on standardised columns, is below this.
    ridge : float, optional
        Adds ``ridge / 2`` times the squared standardised weights to the mean loss. By default 0
        for least squares, and 1e-4 otherwise.
    groups : sequence or mapping, optional
        Columns that come and go together: one label a column, or a mapping from a name to column
        indices or names. A category is one column.
    fit_intercept : bool
    always, exclude : list or mask, optional
        Column indices, column names or group names: in from the start, or never in.
    missing : {"error", "mean"}
        "mean" fills gaps, and levels not seen in training, with the training mean.
    dtype : {"float32", "float64"}, optional
        By default that of X.
    verbose : bool
        Whether to show a progress bar.

    Attributes
    ----------
    order_ : ndarray of shape (features,)
        The chosen group labels or column indices, in order of arrival.
    history_ : list of ("add" or "remove", feature)
    coef_ : ndarray of shape (p,) or (t, p)
        A category takes one entry a level: see ``coef_names_``.
    intercept_ : float or ndarray of shape (t,)
    support_ : boolean ndarray of shape (p,)
    path_ : `jaxsel.foba.Path`
    stop_reason_ : str

    Examples
    --------
    >>> from sklearn.datasets import load_diabetes
    >>> X, y = load_diabetes(return_X_y=True, as_frame=True)
    >>> FoBaRegressor(max_features=3).fit(X, y).get_feature_names_out().tolist()
    ['bmi', 'bp', 's5']
    """

    def __init__(
        self,
        *,
        max_features: int | None = None,
        loss: Any = "squared",
        rule: str = "gradient",
        backward: bool = True,
        tol: float | None = None,
        ridge: float | None = None,
        groups: Any = None,
        fit_intercept: bool = True,
        always: Any = None,
        exclude: Any = None,
        missing: str = "error",
        dtype: Any = None,
        verbose: bool = False,
    ) -> None:
        self.max_features = max_features
        self.loss = loss
        self.rule = rule
        self.backward = backward
        self.tol = tol
        self.ridge = ridge
        self.groups = groups
        self.fit_intercept = fit_intercept
        self.always = always
        self.exclude = exclude
        self.missing = missing
        self.dtype = dtype
        self.verbose = verbose

    def _loss(self) -> GLM:
        if isinstance(self.loss, GLM):
            return self.loss
        check_option("loss", self.loss, ("squared", "poisson"))
        return Squared() if self.loss == "squared" else Poisson()

    @property
    def _needs_only_moments(self) -> bool:
        return type(self._loss()) is Squared

    def predict(self, X: Any, *, size: int | None = None) -> np.ndarray:
        """Predict the mean of y.

        Parameters
        ----------
        X : array, sparse matrix or frame of shape (m, p)
        size : int, optional
            Use the path's model of at most this many features in place of the chosen one.

        Returns
        -------
        ndarray of shape (m,), or (m, t) for several targets
        """
        predictor, loss = self._predictor_at(X, size), self.path_.family
        if not isinstance(loss, GLM) or type(loss).mean is GLM.mean:
            return predictor
        return by_rows(loss.mean, predictor.reshape(len(predictor), -1)).reshape(predictor.shape)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.positive_only = self.loss == "poisson" or isinstance(self.loss, Poisson)
        return tags


class FoBaClassifier(ClassifierMixin, _LinearFoBa):
    """Select a few features for a logistic model, removing those that later ones make needless.

    More than two classes get a multinomial model, which chooses each feature for all classes at
    once. The parameters and attributes are those of `FoBaRegressor`, but for these and ``loss``.

    Parameters
    ----------
    ridge : float
        Above 0 by default, so that separable classes have a best model.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
    coef_ : ndarray of shape (1, p) or (classes, p)
    intercept_ : ndarray of shape (1,) or (classes,)

    Examples
    --------
    >>> from sklearn.datasets import load_iris
    >>> X, y = load_iris(return_X_y=True)
    >>> model = FoBaClassifier(max_features=2).fit(X, y)
    >>> model.get_support(indices=True).tolist(), round(model.score(X, y), 2)
    ([0, 2], 0.97)
    """

    def __init__(
        self,
        *,
        max_features: int | None = None,
        rule: str = "gradient",
        backward: bool = True,
        tol: float | None = None,
        ridge: float = 1e-4,
        groups: Any = None,
        fit_intercept: bool = True,
        always: Any = None,
        exclude: Any = None,
        missing: str = "error",
        dtype: Any = None,
        verbose: bool = False,
    ) -> None:
        self.max_features = max_features
        self.rule = rule
        self.backward = backward
        self.tol = tol
        self.ridge = ridge
        self.groups = groups
        self.fit_intercept = fit_intercept
        self.always = always
        self.exclude = exclude
        self.missing = missing
        self.dtype = dtype
        self.verbose = verbose

    def _loss(self) -> GLM:
        return self._class_loss()

    def predict(self, X: Any, *, size: int | None = None) -> np.ndarray:
        """Return the (m,) likeliest labels; the arguments are `FoBaRegressor.predict`'s."""
        return self._labels(self._predictor_at(X, size))

    def decision_function(self, X: Any, *, size: int | None = None) -> np.ndarray:
        """Return the (m,) log-odds or (m, classes) scores; the arguments are `predict`'s."""
        return self._predictor_at(X, size)

    def predict_proba(self, X: Any, *, size: int | None = None) -> np.ndarray:
        """Return (m, classes) probabilities; the arguments are `predict`'s."""
        return probabilities(self._predictor_at(X, size))
