"""All that a user can ask of a fitted model, as plain values that JSON holds.

Run as a module, this stores the fixtures that a new format version or a new recipe lacks.
"""

import functools
import gzip
import inspect
import json
import pathlib
import re
import sys
import warnings
from collections.abc import Iterator, Mapping

import jax
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator

import jaxsel
from jaxsel._models.etana.plan import Plan
from tests.fitted import RECIPES, fitted

STORED = pathlib.Path(__file__).parent / "stored"
OF_ROWS = (
    "predict", "predict_proba", "decision_function", "predict_marginals", "score_samples",
    "staged_predict", "staged_predict_proba", "effects", "decide", "transform",
    "predict_survival_function",
)  # fmt: skip
POINTS = {"budget": 2.5, "size": 1, "step": 3, "trace": True}


def documented(kind):
    """Return the names in the Attributes sections of a class and its bases."""
    names = []
    for own in kind.__mro__:
        if own.__module__.startswith("jaxsel"):
            section = re.search(r"(?ms)^Attributes\n-+\n(.*?)(\n\n|\Z)", inspect.getdoc(own) or "")
            for line in re.findall(r"(?m)^\w.*", section[1] if section else ""):
                names += re.split(r", | or ", line.split(" : ")[0])
    return sorted(set(names))


def plain(value):
    if isinstance(value, BaseEstimator):
        return {"class": type(value).__name__, **plain(value.get_params(deep=False))}
    if scipy.sparse.issparse(value):
        return plain(value.toarray())
    if hasattr(value, "columns") and hasattr(value, "to_numpy"):
        return plain(value.to_dict("list"))
    if isinstance(value, Mapping):
        return {str(key): plain(entry) for key, entry in value.items()}
    if isinstance(value, type | np.dtype):
        return np.dtype(value).name
    if hasattr(value, "tolist"):
        return plain(value.tolist())
    if isinstance(value, list | tuple | Iterator):
        return [plain(entry) for entry in value]
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if hasattr(value, "get_n_splits"):
        return repr(value)
    names = documented(type(value))
    if isinstance(value, jaxsel.boosting.Spline | jaxsel.boosting.ThinPlate):
        names = ["df", "n_knots"]
    if isinstance(value, Plan):  # the tables of naive Bayes were recorded as the plan's own
        return plain(value.model) | {name: plain(getattr(value, name)) for name in names}
    with jax.enable_x64(True):  # a kernel's result follows JAX's setting
        return {name: plain(getattr(value, name)) for name in names}


def answers(model, name):
    """Return a model's parameters, its attributes, and what it says of some training rows."""
    own = RECIPES[name]
    rows = own.X if isinstance(own.X, list) else own.X[:6]
    attributes = [key for key in dir(model) if re.fullmatch(r"[a-z]\w*_", key)]
    found = {key: getattr(model, key) for key in attributes if hasattr(model, key)}
    found["parameters"] = model
    for key, method in {"table": "path_table", "coefficients": "coefficient_table"}.items():
        found |= {key: getattr(model, method)()} if hasattr(model, method) else {}
    found["names_out"] = model.get_feature_names_out()
    for method in filter(lambda method: hasattr(model, method), OF_ROWS):
        offset = {} if method in ("transform", "effects") else own.offsets(slice(6))
        call = functools.partial(getattr(model, method), rows, **offset)
        found[method] = call()
        for key in POINTS.keys() & inspect.signature(getattr(model, method)).parameters:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "No features were selected")  # by a small budget
                found[f"{method} with {key}"] = call(**{key: POINTS[key]})
    if hasattr(model, "score"):
        found["score"] = model.score(own.X, own.y, **own.offsets())
    if hasattr(model, "next_decision"):  # recorded as the method that it replaced gave it
        first, names = model.next_decision({}), list(found.get("feature_names_in_", []))
        by_index = first.feature in names and model.groups is None
        label = names.index(first.feature) if by_index else first.feature
        found["next_feature"] = label, first.prediction
    return plain(found)


def recorded(file):
    return json.loads(gzip.decompress(file.with_suffix(".json.gz").read_bytes()))


if __name__ == "__main__":
    (folder := STORED / sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for name in sys.argv[2:] or RECIPES:
        if not (file := folder / f"{name}.npz").exists():
            jaxsel.save(fitted(name), file)
        if not (record := file.with_suffix(".json.gz")).exists():
            text = json.dumps(answers(jaxsel.load(file), name))
            record.write_bytes(gzip.compress(text.encode(), mtime=0))
