"""Classifying each instance from as few features as it needs: ETANA and F-ETANA."""

from jaxsel._models.etana.reading import Decision
from jaxsel.etana.fitting import fit, fit_thresholds
from jaxsel.etana.policy import Policy, predict
from jaxsel.etana.stopping.spsa import spsa
from jaxsel.etana.stopping.sweep import Sweep, backward_sweep

__all__ = [
    "Decision",
    "Policy",
    "Sweep",
    "backward_sweep",
    "fit",
    "fit_thresholds",
    "predict",
    "spsa",
]
