"""Which features are worth their cost? Feature selection in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from jaxsel._core import forks as _forks  # noqa: F401 (it must be there to see a fork)
from jaxsel._core.status import Status

if TYPE_CHECKING:
    from jaxsel._core.compiling import matmul_precision
    from jaxsel._core.executables import enable_cache
    from jaxsel._core.tuning import device_settings
    from jaxsel.estimators.anytime import AnytimeClassifier, AnytimeRegressor
    from jaxsel.estimators.boosting import SparseBoostClassifier, SparseBoostRegressor
    from jaxsel.estimators.covariance import FoBaCovariance
    from jaxsel.estimators.crf import FoBaCRF
    from jaxsel.estimators.etana import ETANAClassifier, FETANAClassifier
    from jaxsel.estimators.foba import FoBaClassifier, FoBaRegressor
    from jaxsel.model_selection.path_cv import PathCV
    from jaxsel.model_selection.splitting import SampleSplitting
    from jaxsel.model_selection.stability import StabilitySelection
    from jaxsel.storage import load, save

__version__ = "0.3.0"

# Imported on first use, so that serving loads without JAX, and the kernels without scikit-learn.
_MODULES = ("anytime", "boosting", "etana", "foba", "linalg", "losses", "plot", "serving")
_HOMES = {
    "AnytimeClassifier": "estimators.anytime",
    "AnytimeRegressor": "estimators.anytime",
    "ETANAClassifier": "estimators.etana",
    "FETANAClassifier": "estimators.etana",
    "FoBaCRF": "estimators.crf",
    "FoBaClassifier": "estimators.foba",
    "FoBaCovariance": "estimators.covariance",
    "FoBaRegressor": "estimators.foba",
    "PathCV": "model_selection.path_cv",
    "SampleSplitting": "model_selection.splitting",
    "SparseBoostClassifier": "estimators.boosting",
    "SparseBoostRegressor": "estimators.boosting",
    "StabilitySelection": "model_selection.stability",
    "device_settings": "_core.tuning",
    "enable_cache": "_core.executables",
    "load": "storage",
    "matmul_precision": "_core.compiling",
    "save": "storage",
}

__all__ = [
    "AnytimeClassifier",
    "AnytimeRegressor",
    "ETANAClassifier",
    "FETANAClassifier",
    "FoBaCRF",
    "FoBaClassifier",
    "FoBaCovariance",
    "FoBaRegressor",
    "PathCV",
    "SampleSplitting",
    "SparseBoostClassifier",
    "SparseBoostRegressor",
    "StabilitySelection",
    "Status",
    "device_settings",
    "enable_cache",
    "load",
    "matmul_precision",
    "save",
]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"jaxsel.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"jaxsel.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'jaxsel' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES, "__all__", "__version__"])
