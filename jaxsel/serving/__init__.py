"""Predicting from a stored model with NumPy alone.

Nothing here imports JAX or scikit-learn. Each estimator inherits its predictor, so both give
their answers by the same code.
"""

from __future__ import annotations

from typing import cast

from jaxsel.serving.predictor import Predictor
from jaxsel.serving.sequential import NextDecision
from jaxsel.storage import files

__all__ = ["NextDecision", "Predictor", "load"]


def load(file: files.File) -> Predictor:
    """Open a file that `jaxsel.save` wrote, in any release, for prediction only.

    Parameters
    ----------
    file : path, or a file open for binary reading

    Returns
    -------
    Predictor
        It has the estimator's fitted arrays, and its ``transform`` and methods of prediction. A
        `jaxsel.PathCV` gives those of its best estimator.

    Raises
    ------
    ValueError, MemoryError
        As `jaxsel.load` does.

    Notes
    -----
    The methods are described under each estimator. Classifiers of tables have ``predict_proba``,
    and all of them but ETANA have ``decision_function``.

    =========================== ==============================================================
    Stored from                 Its other methods
    =========================== ==============================================================
    An anytime estimator        ``predict``, ``staged_predict``, ``effects``,
                                ``coefficient_table``, ``next_decision``,
                                ``predict_on_demand``
    A FoBa linear model         ``predict``, ``coefficient_table``
    A Cox model of either       also ``predict_survival_function``
    A boosting estimator        ``predict``, ``staged_predict``, ``effects``
    An ETANA estimator          ``predict``, ``decide``, ``next_decision``,
                                ``predict_on_demand``
    `jaxsel.FoBaCRF`            ``predict``, ``predict_marginals``
    `jaxsel.FoBaCovariance`     ``score_samples``
    `jaxsel.StabilitySelection` none
    `jaxsel.SampleSplitting`    ``coefficient_table``, which needs SciPy
    =========================== ==============================================================

    Examples
    --------
    >>> import io, jaxsel
    >>> file = io.BytesIO()
    >>> jaxsel.save(jaxsel.AnytimeRegressor().fit([[0.0], [1.0], [2.0]], [1, 3, 5]), file)
    >>> load(io.BytesIO(file.getvalue())).predict([[4.0]]).round(6).tolist()
    [9.0]
    """
    model = cast(Predictor, files.read(file, serving=True))
    best = getattr(model, "best_estimator_", model)
    best._budgeted = model._budgeted  # which gaps are allowed must not depend on the chosen point
    return best
