"""L2Boost and SparseL2Boost, stopped by an information criterion."""

from jaxsel.boosting.fitting import fit
from jaxsel.boosting.linear import Linear
from jaxsel.boosting.path import Path, predict
from jaxsel.boosting.smoothers import Spline, ThinPlate
from jaxsel.boosting.stumps import Stump

__all__ = ["Linear", "Path", "Spline", "Stump", "ThinPlate", "fit", "predict"]
