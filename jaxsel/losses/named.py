"""Losses by name."""

from typing import Any

import numpy as np

from jaxsel._core.arrays import is_traced
from jaxsel._core.checks import check_option
from jaxsel.losses.cox import Cox
from jaxsel.losses.crf import ChainCRF
from jaxsel.losses.distributions import Gamma, Logistic, Multinomial, Poisson, Squared, Tweedie
from jaxsel.losses.huber import Huber
from jaxsel.losses.log_det import LogDet
from jaxsel.losses.objective import Loss

_PLAIN = {
    "squared": Squared,
    "logistic": Logistic,
    "poisson": Poisson,
    "gamma": Gamma,
    "tweedie": Tweedie,
    "huber": Huber,
    "cox": Cox,
    "log_det": LogDet,
}


def as_loss(loss: str | Loss, y: Any) -> Loss:
    """Return the loss itself, or the one that a name stands for."""
    if isinstance(loss, Loss):
        return loss
    check_option("loss", loss, (*_PLAIN, "multinomial", "crf"))
    if loss in _PLAIN:
        return _PLAIN[loss]()
    if loss == "multinomial" and np.ndim(y) == 2:
        return Multinomial(n_classes=np.shape(y)[1])
    if is_traced(y):
        raise ValueError(
            "the number of classes is static: for a traced y, pass "
            "loss=Multinomial(n_classes=...) or loss=ChainCRF(n_labels=...)."
        )
    count = int(np.max(y)) + 1
    return Multinomial(n_classes=count) if loss == "multinomial" else ChainCRF(n_labels=count)
