"""The public surface of the package. Run as a module, this prints it as a release's snapshot."""

import enum
import importlib
import inspect
import json

from tests.storage.answers import documented

MODULES = [""] + [
    f".{name}"
    for name in ("anytime", "boosting", "etana", "foba", "linalg", "losses", "plot", "serving")
]
# Kernels build these, so their constructors are not public; their documented fields are.
RESULTS = ("Path", "RelaxedPath", "Policy", "Groups", "Moments", "RowsView", "GramView")


def parameters(function):
    """Return each parameter's kind and default, in order."""
    return {
        name: [own.kind.name, "required" if own.default is own.empty else repr(own.default)]
        for name, own in inspect.signature(function).parameters.items()
        if name != "self"
    }


def describe(value):
    if not inspect.isclass(value):
        return {"parameters": parameters(value)}
    if issubclass(value, enum.Enum):
        own = {"values": {member.name: member.value for member in value}}
    else:
        arguments = {} if value.__name__ in RESULTS else parameters(value)
        own = {"parameters": arguments, "attributes": documented(value)}
    members = {}
    for name in dir(value):
        member = inspect.getattr_static(value, name)
        if name.startswith("_") or name in own.get("values", ()):
            continue
        if isinstance(member, property):
            members[name] = None
        elif inspect.isfunction(method := getattr(value, name, None)):
            members[name] = parameters(method)
    return own | {"members": members}


def surface():
    modules = [importlib.import_module(f"jaxsel{name}") for name in MODULES]
    return {
        f"{module.__name__}.{name}": describe(getattr(module, name))
        for module in modules
        for name in module.__all__
    }


if __name__ == "__main__":
    lines = (f"{json.dumps(name)}: {json.dumps(own)}" for name, own in surface().items())
    print("{\n" + ",\n".join(lines) + "\n}")
