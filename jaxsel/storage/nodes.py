"""Values as JSON trees whose arrays are kept beside them.

A node is a JSON scalar, or a list that starts with its kind. An object's node is
``["object", stored class name, constructor arguments, later attributes]``.
"""

from collections.abc import Iterable, Mapping, MappingView
from typing import Any, TypeAlias

import numpy as np

from jaxsel._core.arrays import is_jax_array
from jaxsel.storage import schema

Node: TypeAlias = Any  # whatever `json.loads` gives; `decode` is what checks it

_COLLECTIONS = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}


def encode(value: object, arrays: dict[str, np.ndarray], where: str) -> Node:
    """Return a value's node, and put its arrays in ``arrays``."""

    def each(items: Iterable[object]) -> list[Node]:
        return [encode(item, arrays, where) for item in items]

    if isinstance(value, np.generic | np.ndarray) or is_jax_array(value):
        array = np.asarray(value)
        if array.dtype.kind in "OT":
            return ["objects", array.shape, each(array.ravel().tolist())]
        key = next((key for key, kept in arrays.items() if kept is array), f"a{len(arrays)}")
        arrays[key] = array
        return ["scalar" if isinstance(value, np.generic) else "array", key]
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, Iterable) and type(value) in _COLLECTIONS.values():
        return [type(value).__name__, each(value)]
    if isinstance(value, range):
        return ["range", value.start, value.stop, value.step]
    if isinstance(value, np.dtype | type) and np.dtype(value) in (np.float32, np.float64):
        return ["dtype", np.dtype(value).name]
    if isinstance(value, np.random.RandomState):
        return ["random", each(value.get_state())]
    if isinstance(value, Mapping):
        return ["dict", each(value.keys()), each(value.values())]
    if isinstance(value, MappingView) and isinstance(value, Iterable):
        return ["list", each(value)]
    if hasattr(value, "to_list"):  # a pandas or polars series
        return ["list", each(value.to_list())]
    if (name := schema.name_of(type(value))) is None:
        raise TypeError(
            f"{where} holds a {type(value).__name__}, which a saved file cannot; "
            "use pickle for this model."
        )
    parts = schema.layout_of(name).take_apart(value)
    encoded = ({k: encode(v, arrays, f"{where}.{k}") for k, v in part.items()} for part in parts)
    return ["object", name, *encoded]


def named_in(tree: Node) -> set[str]:
    """Return the keys of the arrays that a tree of any format version holds."""
    keys, nodes = set(), [tree]
    for node in nodes:  # which grows, so that a deep tree needs no recursion
        match node:
            case ["array" | "scalar", str(key)]:
                keys.add(key)
            case list():
                nodes.extend(node)
            case dict():
                nodes.extend(node.values())
    return keys


def decode(node: Node, arrays: Mapping[str, np.ndarray], serving: bool = False) -> Any:
    """Return the value of a node; for ``serving``, with a predictor in place of an estimator."""

    def each(nodes: Iterable[Node]) -> list[Any]:
        return [decode(item, arrays, serving) for item in nodes]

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
        case ["object", name, arguments, state]:
            layout = schema.layout_of(name)
            parts = (dict(zip(own, each(own.values()), strict=True)) for own in (arguments, state))
            return (layout.serve if serving else layout.build)(*parts)
    raise ValueError(f"unknown entry {str(node)[:40]}")
