"""The losses that anytime ordering and FoBa minimise, and inference on a chain of labels."""

from jaxsel.losses.chain import log_partition, marginals, viterbi
from jaxsel.losses.cox import Cox
from jaxsel.losses.crf import ChainCRF
from jaxsel.losses.distributions import Gamma, Logistic, Multinomial, Poisson, Squared, Tweedie
from jaxsel.losses.family import GLM, Family
from jaxsel.losses.huber import Huber
from jaxsel.losses.log_det import LogDet

__all__ = [
    "GLM",
    "ChainCRF",
    "Cox",
    "Family",
    "Gamma",
    "Huber",
    "LogDet",
    "Logistic",
    "Multinomial",
    "Poisson",
    "Squared",
    "Tweedie",
    "log_partition",
    "marginals",
    "viterbi",
]
