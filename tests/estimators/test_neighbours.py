"""What jaxsel assumes of scikit-learn, of frames, of JAX and of devices."""

import os
import pathlib
import subprocess
import sys
import types

import jax
import numpy as np
import pandas as pd
import psutil
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import make_scorer, max_error

import jaxsel
from jaxsel import anytime, etana, foba
from jaxsel._core import devices
from jaxsel._core.jax_internals import vmap_size
from tests.fitted import ARRAY, REAL, TARGETS, X

TYPED = X.assign(
    b=pd.Categorical(np.where(X["b"] > 0, "up", "down")),
    c=(10 * X["c"]).round().astype("Int64").where(X.index != 3),
    e=pd.Timestamp("2020-01-01"),
)


def test_a_polars_frame_in_another_order_is_refused():
    import polars as pl

    frame = pl.DataFrame(dict(zip(X.columns, ARRAY.T, strict=True)))
    model = jaxsel.AnytimeRegressor().fit(frame, REAL)
    for method in (model.predict, model.transform):
        with pytest.raises(ValueError, match="same order"):
            method(frame.select(frame.columns[::-1]))


@pytest.mark.slow
@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_transform_keeps_a_category_beside_nullable_integers(library):
    frame, words = TYPED, TYPED["b"].tolist()
    numbers = TYPED["c"].to_numpy(float, na_value=np.nan)
    if library == "polars":
        import polars as pl

        whole = pl.Series(numbers, nan_to_null=True).cast(pl.Int64)
        columns = {"b": pl.Series(words, dtype=pl.Categorical), "c": whole, "e": ["text"] * 60}
        frame = pl.DataFrame({name: X[name].to_numpy() for name in X} | columns)
    model = jaxsel.FoBaRegressor(missing="mean", exclude=["d", "e"])
    plain = model.set_params(exclude=["b", "d", "e"]).fit(frame, REAL).transform(frame)
    assert_array_equal(plain, np.column_stack([X["a"], numbers]), strict=True)

    mixed = model.set_params(exclude=["d", "e"], always=["b"]).fit(frame, REAL).transform(frame)
    assert mixed[:, 1].tolist() == words
    assert_array_equal(mixed[:, [0, 2]].astype(float), plain)

    kept = model.set_output(transform=library).transform(frame)
    assert kept.equals(frame[["a", "b", "c"]])

    other = model.set_output(transform="polars" if library == "pandas" else "pandas")
    kept = other.transform(frame)
    assert list(kept["b"]) == words and kept["a"].to_list() == X["a"].tolist()
    assert_array_equal(kept["c"].to_numpy(), numbers)


@pytest.mark.exhaustive
def test_estimators_work_under_array_api_dispatch():
    script = """
import jax.numpy as jnp, numpy as np, sklearn, jaxsel
X = np.random.default_rng(0).normal(size=(80, 4)).astype(np.float32)
y = X[:, 2] + 0.1 * X[:, 0] ** 2
for model, target in [
    (jaxsel.FoBaRegressor(max_features=1), y),
    (jaxsel.PathCV(jaxsel.AnytimeRegressor(max_steps=1), scoring="r2"), y),
    (jaxsel.ETANAClassifier(), (y > 0).astype(np.int32)),
]:
    expected = model.fit(X, target).score(X, target), model.transform(X), model.predict(X)
    with sklearn.config_context(array_api_dispatch=True):
        A, b = jnp.asarray(X), jnp.asarray(target)
        found = model.fit(A, b).score(A, b), model.transform(A), model.predict(A)
    for one, other in zip(found, expected):
        np.testing.assert_allclose(one, other, atol=1e-5)
"""
    root, settings = pathlib.Path(__file__).parents[2], os.environ | {"SCIPY_ARRAY_API": "1"}
    subprocess.run([sys.executable, "-c", script], check=True, cwd=root, env=settings)


def worst(model, X, y):
    return -max_error(y, model.predict(X))


@pytest.mark.exhaustive
@pytest.mark.parametrize("scoring", ["neg_max_error", worst])
def test_a_scorer_that_takes_no_weights_is_given_none(scoring):
    weights, test = np.resize([1, 2, 0], 60), np.arange(40, 60)
    search = jaxsel.PathCV(jaxsel.AnytimeRegressor(), cv=[(np.arange(40), test)], scoring=scoring)
    with pytest.warns(UserWarning, match="takes no sample_weight") as said:
        search.fit(ARRAY, REAL, weights)
    assert len(said) == 1
    alone = jaxsel.AnytimeRegressor(budget=2).fit(ARRAY[:40], REAL[:40], weights[:40])
    test = test[weights[test] > 0]
    assert_allclose(search.scores_[0, 2], worst(alone, ARRAY[test], REAL[test]))
    with pytest.warns(UserWarning, match="takes no sample_weight"):
        found = search.score(ARRAY, REAL, weights)
    assert found == worst(search, ARRAY[weights > 0], REAL[weights > 0])


@pytest.mark.exhaustive
def test_a_metric_that_takes_any_keyword_gets_the_weights():
    scoring = make_scorer(lambda y, found, **more: more["sample_weight"].sum())
    search = jaxsel.PathCV(jaxsel.AnytimeRegressor(), cv=2, scoring=scoring)
    assert (search.fit(ARRAY, REAL, np.full(60, 2)).scores_ == 60).all()


@pytest.mark.parametrize(
    ("wrap", "expected"),
    [
        (lambda f: jax.vmap(jax.vmap(jax.grad(f))), 15),
        (lambda f: jax.vmap(jax.grad(lambda x: jax.vmap(f)(x).sum())), 15),
        (lambda f: jax.grad(lambda x: jax.vmap(f)(x).sum()), 3),
        (lambda f: jax.vmap(lambda x: jax.jvp(f, (x,), (x,))), 3),
    ],
)
def test_a_batch_is_seen_through_derivatives(wrap, expected):
    seen = []
    wrap(lambda x: seen.append(vmap_size(x)) or x.sum())(np.ones((3, 5, 2)))
    assert seen == [expected]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("family", "options", "Y"),
    [
        (anytime, {"max_steps": 2}, TARGETS.T),
        (foba, {"max_features": 2}, TARGETS.T),
        (etana, {"n_classes": 2}, (TARGETS.T > 0).astype(np.int32)),
    ],
    ids=["anytime", "foba", "etana"],
)
def test_a_batch_of_fits_predicts_as_each_would(family, options, Y):
    fits = jax.vmap(lambda y: family.fit(ARRAY, y, **options))(Y)
    reads = [lambda fit: family.predict(fit, ARRAY)]
    if family is not etana:
        reads += [lambda fit: (fit.intercept, fit.first_selected(1), fit.step_at(1))]
        reads += [lambda fit: fit.mean_losses(ARRAY, REAL, np.ones(60))]
    if family is anytime:
        reads += [lambda fit: anytime.predict(path=fit, X=ARRAY, budget=np.arange(60) % 3)]
        reads += [lambda fit: fit.coefficients(1)]
    for read in reads:
        each = [read(jax.tree.map(lambda leaf, i=i: leaf[i], fits)) for i in range(2)]
        jax.tree.map(lambda both, *own: assert_allclose(both, own, atol=1e-12), read(fits), *each)


@pytest.mark.parametrize(
    ("stats", "card", "expected"),
    [({"bytes_limit": 7}, 400, 7), (None, 400, 300), ({}, None, 6 * 2**30)],
)
def test_a_card_is_never_planned_for_with_the_hosts_memory(stats, card, expected):
    device = types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats)
    if card:
        device.device_memory_bytes_limit = card
    assert devices.device_bytes.__wrapped__(device) == expected


def test_the_hosts_memory_is_found_without_posix(monkeypatch):
    monkeypatch.delattr(os, "sysconf", raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: types.SimpleNamespace(total=12345))
    assert devices.host_bytes.__wrapped__() == 12345
