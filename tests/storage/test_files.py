"""Saving and loading: what a file keeps, and what is said of a bad one."""

import dataclasses
import io
import json
import pickle
import sys

import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import jaxsel
from jaxsel.storage import nodes, schema
from jaxsel.storage.layouts import Layout
from tests.fitted import MIXED, REAL, X, fitted
from tests.storage.answers import STORED


def saved(model):
    file = io.BytesIO()
    jaxsel.save(model, file)
    return file.getvalue()


def with_header(change):
    arrays = dict(np.load(io.BytesIO(saved(fitted("AnytimeRegressor")))))
    header, file = json.loads(bytes(arrays["header"])), io.BytesIO()
    change(header)
    np.savez(file, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    return io.BytesIO(file.getvalue())


@pytest.mark.slow
def test_parameters_keep_their_meaning(tmp_path):
    groups = pd.Series([("x", 1), 2, 2, "y", "y"], list("edcba"))
    costs = pd.Series({"y": 3.0, 2: 1.0, ("x", 1): 0.1})
    model = jaxsel.AnytimeRegressor(groups=groups, costs=costs, missing="mean")
    jaxsel.save(model.set_output(transform="pandas").fit(MIXED, REAL), tmp_path / "model")
    copy = jaxsel.load(tmp_path / "model")
    assert (
        copy.order_.tolist()
        == clone(copy).fit(MIXED, REAL).order_.tolist()
        == model.order_.tolist()
    )
    assert copy.transform(MIXED).equals(model.transform(MIXED))


def test_the_schema_lists_every_field_of_every_record():
    for name, layout in schema.CLASSES.items():
        if type(layout) is Layout:
            fields = {field.name for field in dataclasses.fields(layout.kind)}
            assert set(layout.fields.values()) == fields, name


@pytest.mark.parametrize("file", sorted(STORED.glob("*/PathCV.npz")), ids=lambda f: f.parent.name)
def test_a_users_own_attributes_are_kept(file):
    arrays = dict(np.load(file))
    header, stream = json.loads(bytes(arrays["header"])), io.BytesIO()
    if header["version"] == 1:  # which stored them among the model's own
        header["model"][3]["note"] = ["tuple", ["ward", 7]]
    np.savez(stream, **arrays | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    model = jaxsel.load(io.BytesIO(stream.getvalue()))
    if header["version"] > 1:
        model.note = ("ward", 7)
    assert jaxsel.load(io.BytesIO(saved(model))).note == ("ward", 7)


@pytest.mark.parametrize("cv", [name for name in schema.CLASSES if name.endswith(("Fold", "Out"))])
def test_splitters_come_back(cv):
    splitter = getattr(model_selection, cv)(*[2] * cv.startswith("LeaveP"))
    copy = nodes.decode(nodes.encode(splitter, arrays := {}, "cv"), arrays)
    assert type(copy) is type(splitter) and repr(copy) == repr(splitter)


def test_renamed_classes_and_columns_are_kept():
    model = jaxsel.load(STORED / "v1/FoBaClassifier.npz")
    expected = np.array(["low", "mid", "top"])[np.searchsorted(model.classes_, model.predict(X))]
    model.classes_, model.feature_names_in_ = ["low", "mid", "top"], np.array(list("vwxyz"), object)
    found = jaxsel.load(io.BytesIO(saved(model))).predict(X.set_axis(list("vwxyz"), axis=1))
    assert found.tolist() == expected.tolist()


@pytest.mark.slow
def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(stream, **arrays):
        stream.write(b"PK")
        raise OSError("no space left")

    (file := tmp_path / "model.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "savez_compressed", disk_full)
    with pytest.raises(OSError, match="no space"):
        jaxsel.save(jaxsel.AnytimeRegressor().fit(X, REAL), file)
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == b"old"


@pytest.mark.slow
def test_what_cannot_be_saved_is_named():
    with pytest.raises(NotFittedError):
        saved(jaxsel.AnytimeRegressor())
    with pytest.raises(TypeError, match=r"model\.verbose holds a object"):
        saved(jaxsel.AnytimeRegressor().fit(X, REAL).set_params(verbose=object()))


def test_truncated_flipped_and_foreign_files():
    whole, foreign = saved(fitted("AnytimeRegressor")), io.BytesIO()
    flipped = whole[:-3000] + bytes(b ^ 255 for b in whole[-3000:-2900]) + whole[-2900:]
    for content in (b"", whole[:1], whole[: len(whole) // 2], whole[:-1], flipped):
        with pytest.raises(ValueError, match="damaged"):
            jaxsel.load(io.BytesIO(content))
    np.savez(foreign, x=np.ones(3))
    for content in (foreign.getvalue(), b"a,b\n1,2", pickle.dumps([1])):
        with pytest.raises(ValueError, match="not a jaxsel model"):
            jaxsel.load(io.BytesIO(content))


def test_a_newer_file_asks_for_an_upgrade():
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        jaxsel.load(with_header(lambda header: header.update(version=99)))


def test_a_class_that_a_file_names_is_not_imported():
    with pytest.raises(ValueError, match=r"damaged.*colorsys"):
        sys.modules.pop("colorsys", None)
        jaxsel.load(
            with_header(lambda h: h.update(model=["object", "colorsys.rgb_to_hls", {}, {}]))
        )
    assert "colorsys" not in sys.modules
