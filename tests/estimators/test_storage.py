"""Run as a module, this stores the fixtures that a new format version or a new recipe lacks."""

import io
import json
import pathlib
import pickle
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import jaxsel
from jaxsel.estimators import storage
from tests.fitted import MIXED, REAL, RECIPES, X, fitted, outputs

STORED = pathlib.Path(__file__).parent / "stored"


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


@pytest.mark.parametrize(
    "file", sorted(STORED.glob("*/*.npz")), ids=lambda f: f"{f.parent.name}-{f.stem}"
)
def test_stored_files_open_whole_and_survive_another_round(file):
    expected = np.load(file.with_suffix(".npy"))
    with jax.enable_x64(False):
        model = jaxsel.load(file)
        for copy in (
            model,
            jaxsel.load(io.BytesIO(saved(model))),
            pickle.loads(pickle.dumps(model)),
        ):
            found = outputs(copy, file.stem)
            assert found.dtype == expected.dtype and copy.feature_names_in_.tolist() == list(
                "abcde"
            )
            np.testing.assert_allclose(found, expected, atol=np.finfo(found.dtype).eps ** 0.5 / 10)
            assert len(pd.DataFrame(copy.path_table())) > 1
    assert not hasattr(clone(model), "stop_reason_")


def test_every_estimator_has_a_stored_file_of_this_version():
    names = {file.stem for file in (STORED / f"v{storage.VERSION}").glob("*.npz")}
    assert names == set(RECIPES) >= set(jaxsel.__all__) - {"Status", "load", "save"}


@pytest.mark.xdist_group("fitted")
@pytest.mark.parametrize("name", [name for name in RECIPES if "-" not in name])
def test_a_fresh_fit_comes_back_the_same(name):
    model = fitted(name)
    copy = jaxsel.load(io.BytesIO(saved(model)))
    assert type(copy) is type(model) and vars(copy).keys() == vars(model).keys()
    np.testing.assert_array_equal(outputs(copy, name), outputs(model, name))
    np.testing.assert_array_equal(getattr(copy, "classes_", 0), getattr(model, "classes_", 0))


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


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    def disk_full(stream, **arrays):
        stream.write(b"PK")
        raise OSError("no space left")

    (file := tmp_path / "model.npz").write_bytes(b"old")
    monkeypatch.setattr(np, "savez_compressed", disk_full)
    with pytest.raises(OSError, match="no space"):
        jaxsel.save(jaxsel.AnytimeRegressor().fit(X, REAL), file)
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == b"old"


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


if __name__ == "__main__":
    (folder := STORED / f"v{storage.VERSION}").mkdir(parents=True, exist_ok=True)
    for name in RECIPES:
        if not (folder / f"{name}.npz").exists():
            jaxsel.save(fitted(name), folder / f"{name}.npz")
            np.save(folder / f"{name}.npy", outputs(fitted(name), name))
