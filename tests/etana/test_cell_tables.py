"""The cells' arithmetic against plain loops, and what a stored model does not disclose."""

import io

import jax
import numpy as np
import pytest
from scipy.stats import norm

import jaxsel
from jaxsel import ETANAClassifier, FETANAClassifier
from jaxsel.etana.cells.histograms import Column, cell_counts
from jaxsel.etana.cells.leave_one_out import LeftOut
from jaxsel.etana.cells.partition import Partition, Points, along_class_borders, into_compact_cells
from tests.etana.test_cells import ring

pytestmark = pytest.mark.xdist_group("cells")


def counted(seed=0, n=400):
    """Return rows in 6 of 8 slots and in 2 x 3 cells, and the counts of those."""
    rng = np.random.default_rng(seed)
    cells = rng.integers(6, size=n)
    slots = (cells // 2 + rng.integers(4, size=n)).astype(np.int32)
    counts = np.zeros((2, 8, 3))
    np.add.at(counts, (cells // 3, slots, cells % 3), 1)
    return slots, cells, counts


def plain_kernel(shares, bandwidth, floor):
    ends = norm.ppf(np.cumsum([0, *shares]).clip(1e-5, 1 - 1e-5))
    middles = norm.ppf(np.cumsum(shares) - shares / 2)
    moved = np.diff([norm.cdf(ends, z, bandwidth) for z in middles]).T
    return (1 - floor) * moved / moved.sum(axis=0) + floor * shares[:, None]


def test_likelihoods_follow_their_formula_and_the_coarsest_are_naive_bayes():
    slots, cells, counts = counted()
    np.testing.assert_array_equal(cell_counts(slots, np.ones(400), cells, (2, 8, 3)), counts)
    by_class, shares = counts.sum(axis=2).T[:6], np.bincount(slots) / 400
    kernels = [plain_kernel(shares, h, 0.002) for h in (0.01, 0.12, 0.25, 0.5, 1)]
    kernels.append(np.tile(shares[:, None], 6))
    fits = []
    for kernel in kernels:
        others = (
            (kernel @ (by_class[:, i] - np.eye(6)[v]))[v]
            for i, v in zip(cells // 3, slots, strict=True)
        )
        fits.append(np.log(np.fromiter(others, float) + 0.3 * shares[slots]).sum())
    kernel = np.average(kernels, axis=0, weights=np.exp(np.array(fits) - max(fits)))
    of_class = (kernel @ by_class + 0.3 * shares[:, None]) / (by_class.sum(axis=0) + 0.3)

    @jax.jit
    def found(bandwidth):
        column = Column.of(jax.numpy.asarray(counts.sum(axis=2).T), False)
        return column.likelihood(column.cell_kernel(bandwidth)[None] @ counts)[:, :6]

    smoothed = plain_kernel(shares, 0.3, 0.01) @ counts[:, :6]
    expected = of_class.T[..., None] * smoothed / smoothed.sum(axis=2, keepdims=True)
    np.testing.assert_allclose(found(0.3), expected / expected.sum(1, keepdims=True), rtol=1e-6)
    np.testing.assert_allclose(found(np.inf), np.tile(of_class.T[..., None], 3), rtol=1e-6)


@pytest.mark.slow
def test_a_row_is_judged_nearly_as_by_counts_that_lack_it():
    slots, cells, counts = counted(n=90)
    column, prior = Column.of(jax.numpy.asarray(counts.sum(axis=2).T), False), np.array([0.5, 0.5])
    kernel = column.cell_kernel(0.3)

    @jax.jit
    def belief(counts, slot):
        own, mass = column.replace(counts=counts.sum(axis=2).T), counts.sum(axis=1)
        joint = (own.likelihood(kernel[None] @ counts)[:, slot] * mass).sum(1) / mass.sum(1)
        return joint / joint.sum()

    start = LeftOut.unread(jax.numpy.asarray(counts.sum(axis=1)), prior, cells, np.ones(90))
    found = jax.jit(LeftOut.after)(start, column, kernel, counts, slots)[1]
    without, with_row = [], []
    for slot, cell in zip(slots, cells, strict=True):
        rest = counts.copy()
        rest[cell // 3, slot, cell % 3] -= 1
        without.append(belief(rest, slot))
        with_row.append(belief(counts, slot))
    error, flattery = (abs(np.array(own) - without).mean() for own in (found, with_row))
    assert error < flattery / 3


def test_beliefs_are_those_of_the_stored_mixture():
    X, y = ring()
    model = ETANAClassifier().fit(X, y)
    cells, decision = model.policy_.plan.model, model.decide(X[:40], trace=True)
    for row, read, proba in zip(X, decision.read, decision.proba, strict=False):
        mass = cells.mass
        for column in read:
            stage = model.order_.tolist().index(column)
            slot = np.searchsorted(cells.slots.edges[stage], row[column], side="right")
            mass = mass * cells.likelihood[:, stage, slot]
        power, doubt = cells.calibration[len(read)]
        tempered = cells.prior * (mass.sum(axis=1) / cells.prior) ** power
        expected = (1 - doubt) * tempered / tempered.sum() + doubt * cells.prior
        np.testing.assert_allclose(proba, expected)


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize("kind", ["plain", "copies", "heavy"])
def test_no_cell_stands_for_fewer_than_five_rows(kind):
    rng = np.random.default_rng(0)
    slots = rng.integers(8, size=(3, 200)).astype(np.int32)
    labels = (slots[0] + slots[1] > 7).astype(np.int32)
    person = np.arange(200).repeat(4 if kind == "copies" else 1)
    weights = rng.lognormal(0, 1.5 * (kind == "heavy"), 200)
    points = Points(
        slots=slots[:, person],
        scores=np.tile(np.linspace(-2, 2, 8), (3, 1)),
        labels=labels[person],
        weights=weights[person],
        own=weights[person] * len(person) / 200,
    )

    @jax.jit
    def cut(points):
        whole = Partition.by_class(points, 2, 64)
        return into_compact_cells(along_class_borders(whole, points), points).cells

    cells = np.asarray(cut(points))[:: len(person) // 200]
    sizes = [weights[cells == c].sum() ** 2 / (weights[cells == c] ** 2).sum() for c in set(cells)]
    assert min(sizes) > 4.99 and len(sizes) > (4 if kind == "heavy" else 20)
    assert all(len(set(labels[cells == c])) == 1 for c in set(cells))


def stored_arrays(model):
    jaxsel.save(model, file := io.BytesIO())
    return dict(np.load(io.BytesIO(file.getvalue())))


@pytest.mark.exhaustive
@pytest.mark.parametrize("copies", [1, 5])
def test_a_file_holds_no_value_of_a_row_and_no_small_cell(copies):
    X, y = ring(n=200)
    model = ETANAClassifier(model="kernel").fit(X.repeat(copies, axis=0), y.repeat(copies))
    assert not any(np.isin(own, X).any() for own in stored_arrays(model).values())
    rows = 200 * model.policy_.plan.model.mass
    assert rows[rows > 0].min() > 4.99 and np.count_nonzero(rows) > 20


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "model",
    [ETANAClassifier(), ETANAClassifier(model="naive_bayes"), FETANAClassifier(random_state=0)],
    ids=["cells", "naive_bayes", "thresholds"],
)
def test_the_rows_of_a_tiny_class_reach_no_histogram_or_edge(model):
    X, y = ring()
    y[:3], found = 2, []
    for value in (-1.0, 1.0):
        X[:3] = value
        with pytest.warns(UserWarning, match=r"the classes \[2\] have fewer than 5 rows"):
            plan = model.fit(X, y).policy_.plan
        assert plan.prior[2] == pytest.approx(3 / 600)
        likelihood = plan.model.likelihood
        of_class = likelihood[2, 0] if hasattr(plan.model, "slots") else likelihood[0, :, 2]
        found.append((plan.order[0], getattr(plan.model, "slots", plan.model).edges[0], of_class))
    for first, second in zip(*found, strict=True):
        np.testing.assert_allclose(np.ravel(first), np.ravel(second))


@pytest.mark.exhaustive
@pytest.mark.filterwarnings("ignore:the policy reads no feature")
@pytest.mark.parametrize(("distinct", "copies"), [(1, 5), (4, 50)])
def test_copies_make_no_class_large_enough(distinct, copies):
    X, y = ring()
    y[:distinct] = 2
    with pytest.warns(UserWarning, match=r"the classes \[2\] have fewer than 5 rows"):
        ETANAClassifier().fit(X, y, np.where(y == 2, copies, 1))


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["kernel", "naive_bayes"])
def test_a_classs_only_value_in_a_column_is_not_kept(model):
    X, y = ring()
    y[:10], X[1:10, 2], found = 2, np.nan, []
    for value in (-1.0, 1.0):
        X[0, 2] = value
        cells = ETANAClassifier(model=model, order=[2, 1, 4]).fit(X, y).policy_.plan.model
        found.append(cells.likelihood[2, 0] if model == "kernel" else cells.likelihood[0])
    np.testing.assert_allclose(*found)
