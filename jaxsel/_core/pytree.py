"""Frozen dataclasses that JAX can trace through, and that can be used without it."""

import collections
import dataclasses
import json
from types import ModuleType
from typing import Any, Self, dataclass_transform

import numpy as np

from jaxsel._core.arrays import loaded

_DEFINITIONS: collections.Counter[str] = collections.Counter()
_UNREGISTERED: collections.deque[type] = collections.deque()


def static(**options: Any) -> Any:
    """Mark a field as part of the compiled program, not as data."""
    return dataclasses.field(metadata={"static": True}, **options)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(static,))
class Record:
    """Subclasses become frozen, keyword-only dataclasses registered as pytrees.

    ``jax.export`` can serialise any whose static fields are numbers, strings, None or tuples.
    The process that loads one must first define its class, even if that is a user's own loss.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        _UNREGISTERED.append(cls)
        register_records()

    def replace(self, **changes: object) -> Self:
        """Return a copy with some fields changed."""
        return dataclasses.replace(self, **changes)  # type: ignore[type-var]


def register_records() -> None:
    """Make pytrees of all records, if JAX is there. Those defined before it came have waited."""
    while _UNREGISTERED and (jax := loaded("jax")):
        jax.tree_util.register_dataclass(cls := _UNREGISTERED.popleft())
        _register_for_export(jax.export, cls)


def _register_for_export(export: ModuleType, cls: type) -> None:
    """Have a record's static fields written as JSON, which unlike a pickle runs nothing."""
    name = f"{cls.__module__}.{cls.__qualname__}"
    # JAX refuses a name twice, but a notebook may well define the same loss again.
    earlier = _DEFINITIONS[name]
    _DEFINITIONS[name] += 1

    def plain(value: object) -> object:
        if isinstance(value, np.generic):
            return value.item()
        raise TypeError(f"{name} cannot be serialised, since it holds {value!r}.")

    export.register_pytree_node_serialization(
        cls,
        serialized_name=f"{name}#{earlier}" if earlier else name,
        serialize_auxdata=lambda fields: json.dumps(fields, default=plain).encode(),
        deserialize_auxdata=lambda text: _with_tuples(json.loads(text)),
    )


def _with_tuples(value: object) -> object:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
