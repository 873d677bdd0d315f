"""Past a limit an input gets a quick error with the cause; below it, memory follows the job."""

import io
import itertools
import json
import tracemalloc
import zipfile

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import LeavePOut

import jaxsel
from jaxsel import device_settings, etana, foba, losses
from jaxsel._core.sizes import by_length
from jaxsel.etana.stopping import sweep

RNG = np.random.default_rng(0)
X = RNG.normal(size=(300, 6))
Y = X[:, 0] - X[:, 3] + RNG.normal(size=300)


def program_bytes(function, *shapes):
    used = jax.jit(function).lower(*shapes).compile().memory_analysis()
    return used.temp_size_in_bytes + used.output_size_in_bytes


def peak_bytes(job):
    tracemalloc.start()
    try:
        job()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["Anytime", "FoBa", "SparseBoost", "ETANA", "FETANA"])
@pytest.mark.parametrize(
    "y", [(1000 * Y).round(), (20 * Y).astype(int), np.arange(300).astype(str)]
)
def test_amounts_are_no_classes(name, y):
    model = getattr(jaxsel, f"{name}Classifier")()
    for outer in (model, jaxsel.PathCV(model), jaxsel.StabilitySelection(model)):
        with pytest.raises(ValueError, match="looks like a regression target"):
            outer.fit(X, y)


def test_amounts_are_no_labels_of_steps():
    with pytest.raises(ValueError, match="looks like a regression target"):
        jaxsel.FoBaCRF().fit(X.reshape(10, 30, 6), (1000 * Y).astype(int).reshape(10, 30))


def test_many_classes_are_read_if_they_have_rows_and_are_few_or_named():
    model, tall, codes = jaxsel.FoBaClassifier(), np.tile(X[:, :1], (20, 1)), np.arange(6000) % 1200
    assert model.read_training(X, np.arange(300) % 60).table.n_classes == 60
    assert model.read_training(tall, codes.astype(str)).table.n_classes == 1200
    for given in [(tall, codes), (X, np.arange(300), np.full(300, 5))]:
        with pytest.raises(ValueError, match="looks like a regression target"):
            model.read_training(*given)


def test_boosting_counts_its_classes_against_the_memory():
    with device_settings(memory_bytes=4e6), pytest.raises(MemoryError, match="60 classes"):
        jaxsel.SparseBoostClassifier().fit(X, np.arange(300) % 60)


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", [jaxsel.anytime, foba])
def test_a_multinomial_fit_keeps_no_matrix_for_each_row(family):
    n, classes = 2000, 200

    def fit(X, y):
        size = {"max_features" if family is foba else "max_steps": 1}
        return family.fit(X, y, loss=losses.Multinomial(n_classes=classes), **size).loss

    shapes = jax.ShapeDtypeStruct((n, 4), float), jax.ShapeDtypeStruct((n,), np.int32)
    assert program_bytes(fit, *shapes) < 8 * n * classes**2 / 4


@pytest.mark.exhaustive
def test_forty_classes_reach_the_minimum_without_newton():
    from sklearn.linear_model import LogisticRegression

    y = np.argsort(np.argsort(Y)) * 40 // 300
    path = foba.fit(X, y, loss=losses.Multinomial(n_classes=40), max_features=2, ridge=0.01)
    Z = (X[:, [0, 3]] - X[:, [0, 3]].mean(axis=0)) / X[:, [0, 3]].std(axis=0)
    peer = LogisticRegression(C=1 / (0.01 * 300), tol=1e-10, max_iter=2000).fit(Z, y)
    assert_allclose(jax.nn.softmax(foba.predict(path, X)), peer.predict_proba(Z), atol=1e-5)


def sequences(lengths):
    rng = np.random.default_rng(1)
    inputs = [rng.normal(size=(n, 3)) for n in lengths]
    return inputs, [(own[:, 1] + rng.normal(size=len(own)) > 0) * 1 for own in inputs]


@pytest.mark.exhaustive
def test_one_long_sequence_among_many_short_ones_fits_in_little_memory():
    with device_settings(memory_bytes=1e8):  # padded to the longest, the inputs alone take 72 MB
        model = jaxsel.FoBaCRF(max_features=1).fit(*sequences([5] * 1000 + [3000] + [5] * 20))
    assert model.support_.tolist() == [False, True, False]


@pytest.mark.exhaustive
def test_batches_by_length_change_no_answer(monkeypatch):
    data, weights = sequences([3, 200, 0, 5, 1] * 4 + [4] * 9), RNG.uniform(0.5, 2, 29)
    together = jaxsel.FoBaCRF(max_features=2).fit(*data, weights)
    monkeypatch.setattr("jaxsel.structured.chain._FREE_PADDING", 0)
    apart = jaxsel.FoBaCRF(max_features=2).fit(*data, weights)
    assert len(by_length(np.array([len(own) for own in data[0]]), 872)) == 2
    assert_allclose(apart.path_.loss, together.path_.loss, rtol=1e-9)
    assert_allclose(apart.transitions_, together.transitions_, atol=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_buckets_hold_each_item_once_with_little_padding(seed):
    lengths = np.random.default_rng(seed).lognormal(2, 2, 500).astype(int)
    buckets = by_length(lengths, allowance=0)
    assert_array_equal(np.sort(np.concatenate(buckets)), np.arange(500))
    assert len(buckets) <= np.log2(lengths.max()) + 2
    assert sum(len(own) * lengths[own].max() for own in buckets) <= 2 * lengths.sum() + 500


def stored(change_header=lambda header: header, **replaced):
    """Return a model's file, with some entries given as raw bytes."""
    jaxsel.save(jaxsel.AnytimeRegressor(max_steps=1).fit(X, Y), file := io.BytesIO())
    file.seek(0)
    entries = dict(np.load(file))
    header = json.dumps(change_header(json.loads(entries["header"].tobytes())))
    entries |= {"header": np.frombuffer(header.encode(), np.uint8)} | replaced
    with zipfile.ZipFile(result := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, entry in entries.items():
            with archive.open(f"{name}.npy", "w") as stream:
                stream.write(entry) if isinstance(entry, bytes) else np.save(stream, entry)
    return io.BytesIO(result.getvalue())


LARGE = np.zeros(2**25, np.uint8)


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"format": "other"}, {"version": 99}])
def test_load_checks_the_header_before_any_array(change):
    file = stored(lambda header: header | change, a0=LARGE)

    def load():
        with pytest.raises(ValueError, match=r"not a jaxsel model|format version 99"):
            jaxsel.load(file)

    assert peak_bytes(load) < LARGE.nbytes / 8


@pytest.mark.slow
def test_load_leaves_an_entry_that_the_model_does_not_name():
    file = stored(ballast=LARGE)
    assert peak_bytes(lambda: jaxsel.load(file)) < LARGE.nbytes / 8


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["a0", "header"])
def test_load_refuses_what_memory_cannot_hold(entry):
    file = stored(**{entry: LARGE})

    def load():
        with pytest.raises(MemoryError, match="Loading the file needs about"):
            jaxsel.load(file)

    with device_settings(memory_bytes=LARGE.nbytes):
        assert peak_bytes(load) < LARGE.nbytes / 8


@pytest.mark.slow
def test_an_array_that_claims_a_vast_shape_is_damaged():
    fields = {"descr": "<f8", "fortran_order": False, "shape": (10**15,)}
    np.lib.format.write_array_header_1_0(claim := io.BytesIO(), fields)
    with pytest.raises(ValueError, match="damaged: a0 is shorter than its shape"):
        jaxsel.load(stored(a0=claim.getvalue()))


@pytest.mark.slow
def test_an_entry_that_claims_a_vast_size_is_damaged():
    data = bytearray(stored().getvalue())
    data[data.index(b"PK\x01\x02") + 27] = 0x7F  # the top byte of the first entry's stated size
    with device_settings(memory_bytes=1e9), pytest.raises(ValueError, match="damaged"):
        jaxsel.load(io.BytesIO(data))


def test_a_sweep_over_a_vocabulary_needs_no_matrix():
    def stages(proba, y):
        found = etana.backward_sweep(proba, y)
        return found, found.stage(proba)

    proba = jax.ShapeDtypeStruct((3, 16, 8000), np.float32)
    assert program_bytes(stages, proba, jax.ShapeDtypeStruct((16,), np.int32)) < 40 * proba.size


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_that_sweep_equals_the_one_with_the_matrix(dtype, monkeypatch):
    monkeypatch.setattr(sweep, "_LARGEST_MATRIX", 2)
    y, logits = RNG.integers(7, size=200), RNG.normal(size=(4, 200, 7))
    logits += np.array([0, 1, 4, 20])[:, None, None] * np.eye(7)[y][None]
    proba = np.asarray(jax.nn.softmax(logits), dtype)
    plain = etana.backward_sweep(proba, y, costs=0.05)
    spelt_out = etana.backward_sweep(proba, y, costs=0.05, misclassification=1 - np.eye(7))
    assert_array_equal(plain.stage(proba), spelt_out.stage(proba))
    assert plain.misclassification is None
    assert_allclose(plain.thresholds, spelt_out.thresholds, rtol=1e-3)
    assert_allclose(plain.loss, spelt_out.loss, rtol=1e-6)


@pytest.mark.exhaustive
def test_a_graph_that_would_take_hours_is_refused():
    wide = np.random.default_rng(0).normal(size=(300, 4000))
    with pytest.raises(ValueError, match=r"4000 columns needs about .* operations.*max_features"):
        jaxsel.FoBaCovariance().fit(wide)
    with device_settings(most_operations=2000):
        assert len(jaxsel.FoBaCovariance(max_features=1).fit(X).edges_) == 1
        with pytest.raises(ValueError, match="most_operations"):
            jaxsel.FoBaCovariance().fit(X)


@pytest.mark.slow
def test_refits_without_end_are_refused():
    model, fold = jaxsel.AnytimeRegressor(), (np.arange(200), np.arange(200, 300))
    for outer in (
        jaxsel.PathCV(model, cv=itertools.repeat(fold)),
        jaxsel.PathCV(model, cv=LeavePOut(5)),
        jaxsel.StabilitySelection(model, n_subsamples=10**9),
    ):
        with pytest.raises(ValueError, match="asks for over 100000 refits"):
            outer.fit(X, Y)


@pytest.mark.exhaustive
def test_folds_whose_moments_do_not_fit_use_the_rows():
    wide = np.random.default_rng(0).normal(size=(500, 400))
    search = jaxsel.PathCV(jaxsel.AnytimeRegressor(max_steps=4), cv=3)
    expected = search.fit(wide, y := wide[:, 7] + wide[:, 9] + np.resize(Y, 500)).losses_
    with device_settings(memory_bytes=1.5e7):
        assert_allclose(search.fit(wide, y).losses_, expected, rtol=1e-9)
