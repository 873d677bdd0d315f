"""Files that a release wrote open for ever, and say what that release said."""

import io
import json
import pickle

import jax
import numpy as np
import pytest
from sklearn.base import clone

import jaxsel
from jaxsel.storage import nodes
from jaxsel.storage.schema import VERSION
from tests.fitted import RECIPES, fitted
from tests.storage.answers import STORED, answers, recorded


def assert_agrees(found, expected, tolerance, where="answers"):
    """Require all that was recorded; a later release may add parameters and attributes."""
    if isinstance(expected, dict):
        for key, entry in expected.items():
            assert key in found, f"{where} lacks {key}"
            assert_agrees(found[key], entry, tolerance, f"{where}.{key}")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for number, (own, entry) in enumerate(zip(found, expected, strict=True)):
            assert_agrees(own, entry, tolerance, f"{where}[{number}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, rel=tolerance, abs=tolerance, nan_ok=True), where
    else:
        assert found == expected and type(found) is type(expected), where


def through_a_file(model):
    jaxsel.save(model, file := io.BytesIO())
    return jaxsel.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize(
    "file", sorted(STORED.glob("*/*.npz")), ids=lambda f: f"{f.parent.name}-{f.stem}"
)
def test_stored_files_open_whole_and_survive_another_round(file):
    expected = recorded(file)
    if (given := expected["parameters"]).get("model") == "additive" and not given["ridge"]:
        given["ridge"] = None  # as it meant then: the curves' default
    is_float32 = expected["parameters"].get("dtype") == "float32"
    with jax.enable_x64(False):
        model = jaxsel.load(file)
        for copy in (model, through_a_file(model), pickle.loads(pickle.dumps(model))):
            assert_agrees(answers(copy, file.stem), expected, 3e-5 if is_float32 else 1e-9)
        if (table := file.with_suffix(".npy")).exists():
            found, expected = on_all_rows(model, file.stem), np.load(table)
            assert found.dtype == expected.dtype
            np.testing.assert_allclose(found, expected, atol=np.finfo(found.dtype).eps ** 0.5 / 10)
    assert not hasattr(clone(model), "stop_reason_")


def on_all_rows(model, name):
    methods = ("predict_marginals", "predict_proba", "predict", "score_samples", "transform")
    method = next(getattr(model, method) for method in methods if hasattr(model, method))
    result = method(RECIPES[name].X)
    return np.concatenate(result) if isinstance(result, list) else result


def test_the_stored_files_of_this_version_use_every_option_of_every_estimator():
    assert {file.stem for file in (STORED / f"v{VERSION}").glob("*.npz")} == set(RECIPES)
    for name in set(jaxsel.__all__):
        if isinstance(kind := getattr(jaxsel, name), type) and kind is not jaxsel.Status:
            recipes = [own for key, own in RECIPES.items() if key.split("-")[0] == name]
            used = {option for own in recipes for option in own.options}
            assert used == set(kind._get_param_names()), name


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.xdist_group("fitted")
@pytest.mark.parametrize("name", [name for name in RECIPES if "-" not in name])
def test_a_fresh_fit_comes_back_the_same(name):
    model = fitted(name)
    copy = through_a_file(model)
    assert type(copy) is type(model) and vars(copy).keys() == vars(model).keys()
    assert "extras" not in json.dumps(nodes.encode(model, {}, "model")), "add it to the schema"
    found, expected = answers(copy, name), answers(model, name)
    for answer in (found, expected):  # a series comes back as a dict of the same meaning
        answer["parameters"].pop("costs", None)
    assert_agrees(found, expected, 0)
