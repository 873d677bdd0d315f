"""Estimators as JSON trees whose arrays are kept beside them.

A node is a JSON scalar, or a list that starts with its kind. The names of the classes and of their
fields are part of the stored format: renaming one needs a new version and a migration.
"""

import dataclasses
import functools
import inspect
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from sklearn import clone, model_selection

import jaxsel
from jaxsel import anytime, boosting, etana, foba, losses
from jaxsel.boosting import linear, smoothers, stumps
from jaxsel.estimators.base import Estimator
from jaxsel.estimators.encoding import Encoding
from jaxsel.estimators.features import Features
from jaxsel.etana import adaptive, grid, plan, points, solvers, thresholds
from jaxsel.losses.objective import Model

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_OF_THE_PIPELINE = ("_metadata_request", "_parent_callback_ctx")


_RECORDS: dict[str, list[type]] = {
    "anytime": [anytime.Path],
    "foba": [foba.Path],
    "boosting": [
        *(boosting.Path, linear.Lines, smoothers.Surfaces, stumps.Steps),
        *(boosting.Linear, boosting.Spline, boosting.ThinPlate, boosting.Stump),
    ],
    "etana": [
        *(etana.Policy, plan.Plan, grid.GridRule, points.PointRule, solvers.EitherRule),
        *(adaptive.AdaptiveRule, thresholds.ThresholdRule),
    ],
    "losses": [
        *(Model, losses.Squared, losses.Logistic, losses.Multinomial, losses.Poisson),
        *(losses.LogDet, losses.ChainCRF),
    ],
}


@functools.cache
def _classes() -> dict[str, Any]:
    """Return all that a file may ask to be built, by stored name."""
    public = [getattr(jaxsel, name) for name in jaxsel.__all__]
    estimators = [kind for kind in public if isinstance(kind, type) and issubclass(kind, Estimator)]
    splitters = [getattr(model_selection, name) for name in dir(model_selection) if _splits(name)]
    return {
        **{kind.__name__: kind for kind in (*estimators, *splitters, Encoding, Features)},
        **{f"{home}.{kind.__name__}": kind for home, kinds in _RECORDS.items() for kind in kinds},
    }


def _splits(name: str) -> bool:
    return name.endswith(("Fold", "Split", "Out")) and not name.startswith(("Base", "_"))


def encode(value: Any, arrays: dict[str, Any], where: str) -> Any:
    """Return a value's node, and put its arrays in ``arrays``."""

    def each(items: Any) -> list[Any]:
        return [encode(item, arrays, where) for item in items]

    if isinstance(value, np.generic | np.ndarray | jax.Array):
        array = np.asarray(value)
        if array.dtype.kind in "OT":
            return ["objects", array.shape, each(array.ravel().tolist())]
        key = next((key for key, kept in arrays.items() if kept is array), f"a{len(arrays)}")
        arrays[key] = array
        return ["scalar" if isinstance(value, np.generic) else "array", key]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in _COLLECTIONS.values():
        return [type(value).__name__, each(value)]
    if isinstance(value, range):
        return ["range", value.start, value.stop, value.step]
    if isinstance(value, np.dtype) or any(value is t for t in (float, np.float32, np.float64)):
        return ["dtype", np.dtype(value).name]
    if isinstance(value, np.random.RandomState):
        return ["random", each(value.get_state())]
    if isinstance(value, Mapping):
        return ["dict", each(value.keys()), each(value.values())]
    if hasattr(value, "to_list"):  # a pandas or polars series
        return ["list", each(value.to_list())]
    name = next((name for name, kind in _classes().items() if type(value) is kind), None)
    if name is None:
        raise TypeError(f"{where} holds a {type(value).__name__}, which a saved file cannot.")
    parts = [
        {k: encode(v, arrays, f"{where}.{k}") for k, v in part.items()} for part in _parts(value)
    ]
    return ["object", name, *parts]


def _parts(value: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return an object's constructor arguments, and the attributes that it gained later."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, {}
    if not isinstance(value, Estimator):
        known = getattr(value, "cvargs", {}) | vars(value)
        return {name: known[name] for name in inspect.signature(type(value)).parameters}, {}
    given = value.get_params(deep=False)
    gained = {k: v for k, v in vars(value).items() if k not in (*given, *_OF_THE_PIPELINE)}
    fitted = gained.get("_reader", value)
    if "estimator" in given:  # its series need the column names that only the fitted copy knows
        given["estimator"] = clone(given["estimator"]).set_params(**_without_series(fitted))
    return given | _without_series(value), gained


def _without_series(model: Any) -> dict[str, Any]:
    """Keep what the index of a pandas series means, since loading does not import pandas."""
    plain = {}
    if hasattr(getattr(model, "costs", None), "to_dict"):
        plain["costs"] = model.costs.to_dict()
    if hasattr(getattr(model, "groups", None), "to_dict") and hasattr(model, "_features"):
        plain["groups"] = model._features.labels[model._features.of_column].tolist()
    return plain


def decode(node: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Return the value of a node."""

    def each(nodes: Any) -> list[Any]:
        return [decode(item, arrays) for item in nodes]

    match node:
        case None | bool() | int() | float() | str():
            return node
        case ["array", key]:
            return arrays[key]
        case ["scalar", key]:
            return arrays[key][()]
        case ["objects", shape, items]:
            return np.fromiter(each(items), object, len(items)).reshape(shape)
        case ["range", start, stop, step]:
            return range(start, stop, step)
        case ["dtype", "float32" | "float64" as name]:
            return np.dtype(name)
        case ["random", state]:
            generator = np.random.RandomState(0)
            generator.set_state(tuple(each(state)))
            return generator
        case ["dict", keys, values]:
            return dict(zip(each(keys), each(values), strict=True))
        case [str(kind), items] if kind in _COLLECTIONS:
            return _COLLECTIONS[kind](each(items))
        case ["object", name, given, gained]:
            value = _classes()[name](**{k: decode(v, arrays) for k, v in given.items()})
            vars(value).update({k: decode(v, arrays) for k, v in gained.items()})
            return value
    raise ValueError(f"unknown entry {str(node)[:40]}")
