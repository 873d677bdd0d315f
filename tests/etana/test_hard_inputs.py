import jax
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.naive_bayes import CategoricalNB
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import KBinsDiscretizer, OrdinalEncoder

from jaxsel import ETANAClassifier, FETANAClassifier, etana
from jaxsel.etana.stopping.point_based import alpha_backup


def table(levels, effect=0.0, seed=0, n=1000):
    rng = np.random.default_rng(seed)
    frame, level = pd.DataFrame(rng.normal(size=(n, 2)), columns=["a", "b"]), np.arange(n) % levels
    y = 2 * frame.a + frame.b + effect * np.where(level % 2, 1, -1) + rng.logistic(size=n) > 0
    return frame.assign(code=[f"c{i}" for i in level]), y


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("model", "levels"),
    [
        (ETANAClassifier(), 200),
        *(
            (ETANAClassifier(model="naive_bayes", order=own), 200)
            for own in ("greedy", "variance", "error", "adaptive")
        ),
        (FETANAClassifier(order="error", random_state=0), 200),
        (ETANAClassifier(order="variance"), 12),
    ],
)
def test_a_category_is_read_only_if_it_matters(model, levels):
    assert model.fit(*table(levels)).order_.tolist() == [0, 1]
    assert model.get_feature_names_out().tolist() == ["a", "b"]
    train, test = table(levels, effect=4), table(levels, effect=4, seed=1)
    assert model.fit(*train).order_[0] == 2
    bins = KBinsDiscretizer(8, encode="ordinal", quantile_method="averaged_inverted_cdf")
    codes = make_column_transformer((bins, ["a", "b"]), (OrdinalEncoder(), ["code"]))
    reading_all = make_pipeline(codes, CategoricalNB()).fit(*train).score(*test)
    assert model.score(*test) > reading_all - 0.02


@pytest.mark.slow
def test_a_wide_category_is_counted_exactly_and_a_chunk_may_have_no_weight():
    frame, y = table(200, effect=4)
    level, y = np.arange(1000) % 200, y.to_numpy(int)
    X = frame.assign(code=level).to_numpy()
    chunks = [(X[:10], y[:10], np.zeros(10)), (X, y)]
    plan = etana.fit(X, y, n_classes=2, model="naive_bayes", levels=[0, 0, 200], chunks=chunks).plan
    counts = pd.crosstab(level, y).to_numpy() + 1
    np.testing.assert_allclose(plan.model.likelihood[0], counts / counts.sum(axis=0))
    with pytest.raises(ValueError, match="no row with a positive weight"):
        etana.fit(X, y, n_classes=2, model="naive_bayes", levels=[0, 0, 200], chunks=chunks[:1])


def test_a_backup_skips_only_the_outcomes_that_cannot_occur():
    rng = np.random.default_rng(0)
    options, beliefs = rng.random((3, 7)), rng.dirichlet(np.ones(3), 5)
    outcomes = rng.random((100, 3)) * (rng.random((100, 1)) < 0.4)
    best = np.einsum("bi,vi,io->bvo", beliefs, outcomes, options).argmin(axis=2)
    expected = 0.1 + np.einsum("vi,bvi->bi", outcomes, options.T[best])
    np.testing.assert_allclose(jax.jit(alpha_backup)(options, beliefs, 0.1, outcomes), expected)


@pytest.mark.exhaustive
def test_memory_does_not_grow_with_rows_times_levels():
    def order(X, y):
        return etana.fit(X, y, n_classes=2, levels=[0, 0, 1025], solver="points").order

    X, y = np.zeros((50_000, 3)), np.zeros(50_000, int)
    program = jax.jit(order).lower(X, y).compile()
    assert program.memory_analysis().temp_size_in_bytes < 50_000 * 1025 / 2


@pytest.mark.exhaustive
def test_a_wild_value_is_a_gap_or_if_kept_only_the_largest():
    frame, y = table(200)
    spoilt = frame.assign(a=frame.a.where(frame.a < frame.a.max(), 99999))
    expected = ETANAClassifier().fit(frame, y).predict_proba(frame)
    kept = ETANAClassifier(outliers="keep").fit(spoilt, y)
    np.testing.assert_array_equal(kept.predict_proba(spoilt), expected)
    gappy = spoilt.replace(99999, np.nan)
    np.testing.assert_array_equal(
        *(ETANAClassifier().fit(own, y).predict_proba(own) for own in (spoilt, gappy))
    )
