"""Forward-backward greedy selection for smooth convex losses."""

from jaxsel.foba.fitting import fit, minimize
from jaxsel.foba.path import Path, predict

__all__ = ["Path", "fit", "minimize", "predict"]
