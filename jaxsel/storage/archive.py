"""Reading an ``.npz`` that may be damaged, or far larger inside than it looks."""

import contextlib
import io
import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np

from jaxsel._core.memory import require_memory
from jaxsel.storage.nodes import Node

_MOST_INFLATION = 1032  # that the deflate format can reach
_BYTES_A_CHARACTER = 32  # that JSON can take as Python objects


class Archive:
    """Inflates only the entries that are asked for, and only if they fit."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.name = getattr(stream, "name", "the file")
        start = stream.read(2)
        if start != b"PK"[: len(start)]:
            raise ValueError(f"{self.name} is not a jaxsel model.")
        with self._reading():
            self._zip, length = zipfile.ZipFile(stream), stream.seek(0, io.SEEK_END)
            if sum(own.file_size for own in self._zip.infolist()) > _MOST_INFLATION * length:
                raise ValueError("it is too short for the sizes that it states")
        self._sizes = {own.filename: own.file_size for own in self._zip.infolist()}

    def header(self) -> Node:
        """Return the JSON tree, or None if there is none."""
        if "header.npy" not in self._sizes:
            return None
        self._require_room(_BYTES_A_CHARACTER * self._sizes["header.npy"])
        with self._reading():
            return json.loads(self._array("header").tobytes())

    def arrays(self, keys: set[str]) -> dict[str, np.ndarray]:
        """Return those of some arrays that are there."""
        keys = {key for key in keys if f"{key}.npy" in self._sizes}
        self._require_room(sum(self._sizes[f"{key}.npy"] for key in keys))
        with self._reading():
            return {key: self._array(key) for key in keys}

    def _require_room(self, n_bytes: int) -> None:
        remedy = "open it on a larger machine, if you trust it"
        require_memory(n_bytes, np.uint8, f"Loading {self.name}", remedy, on_host=True)

    def _array(self, key: str) -> np.ndarray:
        """Read an entry. The zip never yields more than its stated size, but NumPy asks first."""
        npy = np.lib.format
        with self._zip.open(entry := f"{key}.npy") as stream:
            is_first = npy.read_magic(stream) == (1, 0)
            read = npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0
            shape, _, dtype = read(stream)
            if math.prod(shape) * dtype.itemsize > self._sizes[entry]:
                raise ValueError(f"{key} is shorter than its shape {shape}")
            stream.seek(0)
            return npy.read_array(stream, allow_pickle=False)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (
            zipfile.BadZipFile,
            zlib.error,
            EOFError,
            ValueError,
            OSError,
            RuntimeError,
        ) as error:
            raise ValueError(f"{self.name} is truncated or damaged: {error}.") from None
