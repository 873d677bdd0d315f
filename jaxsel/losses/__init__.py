"""The losses that anytime ordering and FoBa minimise, and inference on a chain of labels."""

from jaxsel.losses.chain import log_partition, marginals, viterbi
from jaxsel.losses.crf import ChainCRF
from jaxsel.losses.distributions import Gamma, Logistic, Multinomial, Poisson, Squared
from jaxsel.losses.family import GLM, Family
from jaxsel.losses.log_det import LogDet

__all__ = [
    "GLM",
    "ChainCRF",
    "Family",
    "Gamma",
    "LogDet",
    "Logistic",
    "Multinomial",
    "Poisson",
    "Squared",
    "log_partition",
    "marginals",
    "viterbi",
]
