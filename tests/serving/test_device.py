"""Rows on a device are answered there, as they would be on the host."""

import jax
import numpy as np
import pytest

import jaxsel
from jaxsel._core.resident import Resident

rng = np.random.default_rng(0)
X = rng.normal(size=(200, 5))
REAL = 2 * X[:, 1] - X[:, 3] + 0.3 * rng.normal(size=200)
NEW = X[:20].copy()
NEW[0, 1], NEW[1, 3] = np.nan, 99999


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("model", "y"),
    [
        (jaxsel.AnytimeRegressor(missing="mean"), REAL),
        (jaxsel.AnytimeRegressor(missing="mean", model="additive"), REAL),
        (jaxsel.FoBaRegressor(missing="indicator"), REAL),
        (jaxsel.FoBaClassifier(missing="mean"), 7 * (REAL > 0)),
        (jaxsel.SparseBoostRegressor(missing="mean"), REAL),
        (jaxsel.ETANAClassifier(), REAL > 0),
    ],
    ids=["anytime", "additive", "flags", "foba", "boosting", "etana"],
)
def test_answers_stay_on_the_device(model, y, monkeypatch):
    model.fit(np.vstack([NEW[:1], X[1:]]), y)  # with one gap
    monkeypatch.setattr(Resident, "on_host", lambda self: pytest.fail("all of X was copied"))
    for name in ("predict", "predict_proba", "transform"):
        if hasattr(model, name):
            found = getattr(model, name)(given := jax.device_put(NEW))
            assert isinstance(found, jax.Array) and found.devices() == given.devices()
            np.testing.assert_allclose(found, getattr(model, name)(NEW), rtol=1e-12)


@pytest.mark.exhaustive
def test_labels_that_a_device_cannot_hold_come_back_whole():
    for labels in (np.array(["no", "yes"]), np.array([0, 2**40])):
        model = jaxsel.FoBaClassifier().fit(X, labels[1 * (REAL > 0)])
        with jax.enable_x64(False):
            assert model.predict(jax.device_put(X)).tolist() == model.predict(X).tolist()
