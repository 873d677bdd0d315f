"""Saving and loading estimators: one ``.npz`` of arrays, with a JSON tree that places them."""

from __future__ import annotations

import json
import os
import pathlib
import secrets
from typing import IO, TYPE_CHECKING, Any, cast

import numpy as np

from jaxsel.storage.archive import Archive
from jaxsel.storage.nodes import decode, encode, named_in
from jaxsel.storage.schema import VERSION
from jaxsel.storage.upgrades import UPGRADES, upgrade

if TYPE_CHECKING:
    from jaxsel.estimators.base import Estimator

FORMAT = "jaxsel"

File = str | os.PathLike[str] | IO[bytes]


def save(model: Estimator, file: File) -> None:
    """Store a fitted estimator, with its parameters, labels, names, groups and dtype.

    A path is written atomically: if saving fails, what was there before is untouched.

    Parameters
    ----------
    model : a fitted jaxsel estimator
    file : path, or a file open for binary writing
        A path is used as it is; ``.npz`` is the usual ending.

    Raises
    ------
    TypeError
        If the model holds what a file cannot, which the message names. That is a loss, learner or
        splitter of your own, a scikit-learn estimator as ``model``, a ``scoring`` that is not a
        name, a generator of folds, or a label that is not a number, a string, a NumPy scalar or a
        tuple of those. Use pickle for such a model, and a list in place of a generator.

    Notes
    -----
    A parameter that was a pandas or polars series or frame comes back as a list, dict or array of
    the same meaning.

    Examples
    --------
    >>> import io
    >>> from jaxsel import AnytimeRegressor
    >>> file = io.BytesIO()
    >>> save(AnytimeRegressor().fit([[0.0], [1.0], [2.0]], [1, 3, 5]), file)
    >>> load(io.BytesIO(file.getvalue())).predict([[4.0]]).round(6).tolist()
    [9.0]
    """
    if not (hasattr(model, "_require_fitted") and hasattr(model, "fit")):
        raise TypeError(f"save stores jaxsel estimators, not {type(model).__name__}.")
    model._require_fitted()
    arrays: dict[str, Any] = {}
    header = {"format": FORMAT, "version": VERSION, "model": encode(model, arrays, "model")}
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    if not isinstance(file, str | os.PathLike):
        np.savez_compressed(file, **arrays)
        return
    target = pathlib.Path(file).resolve()
    draft = target.with_name(f".{secrets.token_hex(8)}.tmp")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {file}: there is no folder {target.parent}.")
    try:
        with open(draft, "xb") as stream:
            np.savez_compressed(stream, **arrays)
            stream.flush()
            os.fsync(stream.fileno())
        if target.exists():
            draft.chmod(target.stat().st_mode)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def load(file: File) -> Estimator:
    """Restore an estimator that `save` stored, on any device.

    Loading builds only a fixed set of classes. It never imports or runs what a file names. To
    predict without importing JAX, use `jaxsel.serving.load`.

    Parameters
    ----------
    file : path, or a file open for binary reading

    Returns
    -------
    estimator

    Raises
    ------
    ValueError
        If the file is damaged, is not a jaxsel model, or comes from a newer jaxsel.
    MemoryError
        If its arrays would take over half of the memory. None has been read by then.
    """
    return cast("Estimator", read(file, serving=False))


def read(file: File, *, serving: bool) -> object:
    """Return a file's estimator or, for ``serving``, its predictor."""
    if isinstance(file, str | os.PathLike):
        with open(file, "rb") as stream:
            return read(stream, serving=serving)
    if isinstance(file, bytes):
        raise TypeError("file must be a path or an open file; wrap bytes in io.BytesIO.")
    archive = Archive(file)
    header, name = archive.header(), archive.name
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise ValueError(f"{name} is not a jaxsel model.")
    if (version := header.get("version")) not in (*UPGRADES, VERSION):
        raise ValueError(
            f"{name} has format version {version}, but this jaxsel reads up to {VERSION}; "
            "upgrade jaxsel."
        )
    arrays = archive.arrays(named_in(header.get("model")))
    try:
        model = decode(upgrade(header["model"], version, arrays), arrays, serving)
        if not hasattr(model, "stop_reason_"):
            raise ValueError("it holds no fitted estimator")
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise ValueError(f"{name} is damaged, or from a newer jaxsel: {error!r}.") from None
    return model
