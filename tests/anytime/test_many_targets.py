"""A path for many targets holds one factor, and gives the models that a table would."""

import io

import jax
import numpy as np
import pytest

import jaxsel
from jaxsel import AnytimeRegressor, anytime, device_settings, foba, linalg

RNG = np.random.default_rng(0)
X = RNG.normal(size=(50, 9)) * np.arange(1, 10) + RNG.normal(size=(50, 1)) + 20
Y = X @ RNG.normal(size=(9, 12)) + RNG.normal(size=(50, 12))
OPTIONS = {"groups": [0, 1, 1, 2, 3, 4, 4, 4, 5], "always": [8], "max_steps": 4}


def refits(path):
    """Return each prefix's intercept and coefficients, by a solve of its own."""
    table = np.zeros((len(path.loss), 1 + len(path.columns), Y.shape[1]))
    for own, count in zip(table, path.n_columns, strict=True):
        A = np.column_stack([np.ones(len(X)), X[:, path.columns[:count]]])
        own[: 1 + count] = np.linalg.lstsq(A, Y)[0]
    return table[:, 0], table[:, 1:]


@pytest.mark.slow
def test_the_documented_fields_and_predictions_are_those_of_a_refit():
    path = anytime.fit(X, Y, **OPTIONS)
    intercept, coef = refits(path)
    expected = intercept[:, None] + X[:, path.columns] @ coef
    np.testing.assert_allclose(path.coef, coef, atol=1e-9)
    np.testing.assert_allclose(path.intercept, intercept, atol=1e-8)
    np.testing.assert_allclose(path.replace(coef=path.coef).intercept, intercept, atol=1e-8)
    np.testing.assert_allclose(path.coefficients(2)[path.columns[:2]], coef[2, :2], atol=1e-9)
    weights = np.arange(50.0)
    losses = np.square(expected - Y).sum(axis=2) @ weights / (2 * weights.sum())
    np.testing.assert_allclose(path.mean_losses(X, Y, weights), losses)

    steps, unpaid = np.arange(50) % 5, X.copy()
    for row, step in zip(unpaid, steps, strict=True):
        row[np.setdiff1d(range(9), path.columns[: path.n_columns[step]])] = np.nan
    found = anytime.predict(path, unpaid, budget=steps)
    np.testing.assert_allclose(found, expected[steps, np.arange(50)], atol=1e-8)


@pytest.mark.slow
def test_a_table_that_memory_cannot_hold_is_read_by_prefix():
    path = anytime.fit(X, Y, **OPTIONS)
    both = jax.vmap(lambda Y: anytime.fit(X, Y, **OPTIONS))(np.stack([Y, 2 * Y]))
    table = refits(path)[1]
    np.testing.assert_allclose(both.coef, [table, 2 * table], atol=1e-9)
    with device_settings(memory_bytes=5000):
        assert path.coef.shape == table.shape and both.coef.shape == (2, *table.shape)
        for index in (-1, (2, 0), (3, slice(1, 3), 5)):
            np.testing.assert_allclose(path.coef[index], table[index], atol=1e-9)
        np.testing.assert_allclose(both.coef[1, 3], 2 * table[3], atol=1e-9)
        with pytest.raises(MemoryError, match=r"coefficients\(step\)"):
            np.asarray(path.coef)


def test_a_stored_estimator_serves_every_budget():
    model = AnytimeRegressor(**OPTIONS).fit(X, Y)
    jaxsel.save(model, file := io.BytesIO())
    served, (intercept, coef) = (
        jaxsel.serving.load(io.BytesIO(file.getvalue())),
        refits(model.path_),
    )
    for step in range(5):
        expected = intercept[step] + X[:, model.path_.columns.clip(0, 8)] @ coef[step]
        np.testing.assert_allclose(served.predict(X, budget=step), expected, atol=1e-8)


def temporaries(function, *shapes):
    used = jax.jit(function).lower(*shapes).compile().memory_analysis()
    return used.temp_size_in_bytes + used.output_size_in_bytes


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


@pytest.mark.exhaustive
def test_a_layer_and_a_vocabulary_are_planned_in_little_memory():
    with jax.enable_x64(False):
        layer = floats(8192, 4096), floats(8192, 1024)
        moments = jax.eval_shape(linalg.moments, *layer)
        assert temporaries(lambda *own: anytime.fit(*own, max_steps=2048), *layer) < 800e6
        assert temporaries(lambda m: anytime.fit(m, max_steps=2048), moments) < 800e6
        assert temporaries(lambda m: foba.fit(m, start="full", max_features=2048), moments) < 800e6
        coding = floats(1024, 32000), floats(4, 16, 1024)
        used = temporaries(lambda D, Y: anytime.sparse_code(D, Y, max_atoms=32), *coding)
        assert used < 4 * coding[0].size / 2


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "fit",
    [
        anytime.fit,
        lambda *data: foba.fit(*data, max_features=60),
        lambda *data: foba.fit(*data, max_features=200),
    ],
    ids=["anytime", "foba", "foba-by-inverse"],
)
def test_the_last_direction_of_a_layer_of_low_rank_is_taken_from_a_sound_column(fit):
    for seed in range(5):
        rng = np.random.default_rng(seed)
        H = (rng.normal(size=(800, 40)) @ rng.normal(size=(40, 300))).astype(np.float32)
        Y = H @ rng.normal(size=(300, 128)) + 0.1 * rng.normal(size=(800, 128))
        with jax.enable_x64(False):
            path = fit(H, Y)
            left = Y - np.asarray((anytime if fit is anytime.fit else foba).predict(path, H))
        assert left.var() < 1e-5 * Y.var()  # the noise is 1e-6 of it


@pytest.mark.exhaustive
@pytest.mark.parametrize("like", ["cpu", "accelerator"])
def test_a_batch_of_default_probes_has_no_copy_of_x_for_each(like):
    def probes(X, Y):
        return jax.vmap(lambda y: foba.fit(X, y, loss="logistic", max_features=2).params)(Y)

    X = floats(512, 8192)
    with jax.enable_x64(False), device_settings(like=like):
        assert temporaries(probes, X, floats(64, 512)) < 16 * 4 * X.size
