"""Whether a user's model profits from features for which an additive model finds no evidence."""

import dataclasses

import numpy as np
from sklearn.base import BaseEstimator

from jaxsel._data.folds import held_out_weights
from jaxsel.prefixes.models import PrefixModels
from jaxsel.tables.training import Data

_STANDARD_ERRORS = 2.0


def profits_from_the_rest(model: BaseEstimator, data: Data, supported: np.ndarray) -> bool:
    """Tell whether all the input columns clearly beat a mask of them, on held-out rows.

    Two features that act only through their product show no effect alone, yet a tree uses them.
    """
    allowed = ~data.table.features.exclude
    if not (allowed & ~supported).any():
        return False
    columns, gains = [np.flatnonzero(supported), np.flatnonzero(allowed)], []
    labels = np.asarray(data.y) if data.table.n_classes else np.zeros(len(data.weights))
    counts = (data.weights > 0).astype(data.weights.dtype)
    for held in held_out_weights(data.codes, labels, counts):
        training = dataclasses.replace(data, weights=data.weights * (1 - held))
        clones, test = PrefixModels.fit(model, training, columns), data.take(np.flatnonzero(held))
        gains.append(clones.mean_loss(0, test) - clones.mean_loss(1, test))
    if len(gains) < 2:
        return False
    return bool(np.mean(gains) > _STANDARD_ERRORS * np.std(gains, ddof=1) / np.sqrt(len(gains)))
