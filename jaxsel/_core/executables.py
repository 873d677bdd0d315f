"""Compiled programs on disk, found by their arguments, so that a new process need not trace them.

JAX's own cache finds a program by its text, and making that text is half of a first call. An entry
here is named by a digest of all that the text depends on: this package's source, the libraries, the
device, the settings and the types of the arguments. So a stale entry is never even read.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import io
import os
import pathlib
import pickle
import stat
import tempfile
import types
from collections.abc import Callable, Hashable
from typing import Any

import jax

from jaxsel._core.jax_internals import (
    compiled_afresh,
    compiler_identity,
    default_device,
    executable_from,
    executable_to_bytes,
    jit_settings,
    use_disk_cache,
)
from jaxsel._core.tuning import SETTINGS, available_bytes
from jaxsel._core.types import PyTree, Returning

_PACKAGE = pathlib.Path(__file__).parents[1]
# A program that names code from anywhere else is not stored, as that code may change unseen.
_KNOWN_CODE = {_PACKAGE.name, "builtins", "collections", "functools", "jax", "jaxlib", "numpy"}
_DIGEST_BYTES = 32

_folder: pathlib.Path | None = None


def enable_cache(path: str | os.PathLike[str] | None = None) -> pathlib.Path:
    """Keep compiled programs on disk, so that later processes need not make them again.

    A later call with the same shapes and options then neither traces nor compiles. This also turns
    on JAX's own persistent cache, which spares all other programs the compiling, yours included.
    Those are still traced: a fit with a loss or learner of your own, on several devices, or under
    your ``jit``. After any change to jaxsel, its libraries or the device, programs are made afresh.
    Whoever can write to the folder can run code as you. It is safe to delete at any time, and a
    damaged entry is compiled and written again.

    Parameters
    ----------
    path : path, optional
        By default ``jaxsel`` in the user's cache folder, such as ``~/.cache/jaxsel``.

    Returns
    -------
    pathlib.Path
        The folder, which is made if need be.

    Raises
    ------
    PermissionError
        If the folder belongs to a user other than you or root, or if every user can write to it.
        A folder that its group can write to is accepted. Windows is not checked.
    """
    global _folder
    if path is None:
        import platformdirs

        path = platformdirs.user_cache_dir("jaxsel")
    folder = pathlib.Path(path).expanduser().resolve()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if hasattr(os, "getuid"):  # Windows keeps its permissions elsewhere
        found = folder.stat()
        if found.st_mode & stat.S_IWOTH or found.st_uid not in (os.getuid(), 0):
            raise PermissionError(
                f"{folder} belongs to another user, or anyone can write to it, so others could "
                "make you run their code; choose a folder of your own, or run chmod o-w on it."
            )
    use_disk_cache(str(folder))
    _folder = folder
    _source()  # now, while the files are still those that were imported
    return folder


class Stored:
    """A jitted function, whose programs are read from the folder if there is one, or put there."""

    def __init__(self, name: object, jitted: Callable[[], Any], statics: set[int | str]) -> None:
        self._name, self._statics = name, statics  # both their places and their names
        self._jitted = functools.cache(jitted)  # making it already asks the compiler a question
        self._programs: dict[Hashable, Returning | None] = {}

    def __call__(self, *args: PyTree, **kwargs: PyTree) -> PyTree:
        if _folder is None:
            return self._jitted()(*args, **kwargs)
        data = tuple(own for place, own in enumerate(args) if place not in self._statics)
        named = {name: own for name, own in kwargs.items() if name not in self._statics}
        leaves, structure = jax.tree.flatten((data, named))
        kinds = structure, tuple(map(_kind_of, leaves))
        if (key := (kinds, jit_settings())) not in self._programs:
            self._programs[key] = self._program(_folder, kinds, args, kwargs)
        if (program := self._programs[key]) is None:
            return self._jitted()(*args, **kwargs)
        return program(*data, **named)

    def lower(self, *args: PyTree, **kwargs: PyTree) -> jax.stages.Lowered:
        """Do as a jitted function does."""
        return self._jitted().lower(*args, **kwargs)

    def _program(
        self, folder: pathlib.Path, kinds: tuple, args: tuple, kwargs: dict[str, PyTree]
    ) -> Returning | None:
        """Return the stored program, or compile and store it; None if it cannot have a name."""
        if None in kinds[1] or (name := _digest(self._name, kinds, _surroundings())) is None:
            return None
        file = folder / f"{name}.program"
        with contextlib.suppress(Exception):  # whatever is wrong with an entry, it is only a miss
            entry = file.read_bytes()
            if hashlib.sha256(entry[_DIGEST_BYTES:]).digest() == entry[:_DIGEST_BYTES]:
                return executable_from(entry[_DIGEST_BYTES:])
        program = compiled_afresh(self.lower(*args, **kwargs))
        with contextlib.suppress(Exception):  # nor may a full disk end a fit
            _write(file, executable_to_bytes(program))
        return program


def _write(file: pathlib.Path, content: bytes) -> None:
    """Replace a file all at once, as other processes may be reading it."""
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        draft = pathlib.Path(scratch, file.name)
        draft.write_bytes(hashlib.sha256(content).digest() + content)
        draft.replace(file)


def _kind_of(leaf: object) -> Hashable:
    """Return what a program takes an argument for; None unless it is on one device, or on none."""
    if not isinstance(leaf, jax.Array):
        return getattr(leaf, "shape", None), str(getattr(leaf, "dtype", type(leaf)))
    kind = jax.typeof(leaf)
    if kind.sharding.mesh.axis_names or leaf.devices() != {default_device()}:
        return None
    return kind.shape, str(kind.dtype), kind.weak_type, leaf.committed, leaf.sharding.memory_kind


def _surroundings() -> tuple[object, ...]:
    """Return all else that a program depends on."""
    device, memory = default_device(), (available_bytes(), available_bytes(on_host=True))
    return _source(), compiler_identity(device), sorted(SETTINGS.value), memory


@functools.cache
def _source() -> tuple[str, ...]:
    """Return a digest of the package's files, and the versions of the libraries that it traces."""
    digest = hashlib.sha256()
    for file in sorted(_PACKAGE.rglob("*.py")):
        digest.update(file.read_bytes())
    libraries = map(importlib.metadata.version, ("jax", "jaxlib", "numpy", "optax"))
    return digest.hexdigest(), *libraries


class _Describer(pickle.Pickler):
    """Writes equal values alike, and refuses to name code that `_source` does not cover."""

    def reducer_override(self, value: Any) -> Any:
        is_code = isinstance(value, type | types.FunctionType)
        if is_code and value.__module__.partition(".")[0] not in _KNOWN_CODE:
            raise pickle.PicklingError(f"{value!r} may change")
        return NotImplemented


def _digest(*values: object) -> str | None:
    describer = _Describer(text := io.BytesIO())
    describer.fast = True  # otherwise it matters which equal values are the same object
    try:
        describer.dump(values)
    except Exception:  # from a user's own object
        return None
    return hashlib.sha256(text.getvalue()).hexdigest()
