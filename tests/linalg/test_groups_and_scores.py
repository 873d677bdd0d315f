"""Layouts of ragged groups, and their scores."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxsel._core.compiling import compiled
from jaxsel.linalg import (
    first_best,
    group_blocks,
    group_layout,
    group_whiteners,
    projection_scores,
    rows_view,
)

LABELS = np.array(list("cabcdcacbcae"))
MEMBERS = [np.flatnonzero(label == LABELS) for label in "abcde"]


def test_reductions_follow_the_sorted_labels():
    groups, values = group_layout(LABELS, 12), np.random.default_rng(0).random(12)
    total, top, spread = jax.jit(lambda g, v: (g.sum(v), g.max(v), g.spread(g.sum(v))))(
        groups, values
    )
    assert_allclose(total, [values[m].sum() for m in MEMBERS])
    assert_allclose(top, [values[m].max() for m in MEMBERS])
    assert_allclose(spread, [values[label == LABELS].sum() for label in LABELS])
    assert (groups.count, groups.widest, groups.most_columns(2)) == (5, 5, 8)


def test_columns_of_chosen_groups_are_laid_end_to_end():
    lay_out = jax.jit(lambda groups, chosen: groups.columns_in(chosen, 7))
    columns = lay_out(group_layout(LABELS, 12), np.array([3, -1, 0, 1], np.int32))
    assert columns.tolist() == [*MEMBERS[3], *MEMBERS[0], *MEMBERS[1], -1]


def test_bad_labels_are_refused():
    with pytest.raises(ValueError, match="each of the 3 columns"):
        group_layout([0, 1], 3)
    with pytest.raises(ValueError, match=r"groups\[1\] is NaN"):
        group_layout([0, np.nan], 2)
    with pytest.raises(TypeError, match="static"):
        jax.jit(lambda labels: group_layout(labels, 2))(np.arange(2))


def test_a_groups_score_is_the_squared_projection_on_it_even_if_it_is_singular():
    rng = np.random.default_rng(1)
    X, r = rng.normal(size=(30, 12)), rng.normal(size=(30, 2))
    X[:, 5], X[:, 6] = X[:, 0] + X[:, 3], 7.0

    @compiled()
    def scores(X, r, groups):
        view = rows_view(X)
        whiteners = group_whiteners(groups, group_blocks(view, groups), view.scaling.varies)
        return projection_scores(groups, whiteners, view.correlate(r))

    C = X - X.mean(axis=0)
    expected = [np.square(C[:, m] @ np.linalg.lstsq(C[:, m], r)[0]).sum() / 30 for m in MEMBERS]
    assert_allclose(scores(X, r, group_layout(LABELS, 12)), expected)


@pytest.mark.parametrize(
    ("score", "eligible", "best"),
    [
        ([1.0, 2.0, 2.1], [1, 1, 1], 2),
        ([1.0, 2.0, 2.01], [1, 1, 1], 1),
        ([np.nan, 1.0, 2.0], [1, 1, 0], 1),
        ([1.0, 2.0, 3.0], [0, 0, 0], -1),
    ],
)
def test_the_lowest_index_wins_a_near_tie(score, eligible, best):
    assert jax.jit(first_best)(np.array(score), 0.01, np.array(eligible, bool)) == best
