import numpy as np
import pytest

from jaxsel import anytime
from tests.toys import toy

COSTS, LOSSES = [0, 1, 3], [1, 0.5, 0.3]


@pytest.mark.parametrize(
    ("curve", "limit", "expected"),
    [("linear", 2, 0.4), ("step", 2, 0.25), ("step", 5, 0.48), ("linear", 5, 0.57)],
)
def test_areas_worked_by_hand(curve, limit, expected):
    found = anytime.timeliness(COSTS, LOSSES, stop_cost=limit, curve=curve)
    assert float(found) == pytest.approx(expected)


def test_oracle_sorts_steps_by_gain_per_cost():
    costs, losses = anytime.oracle_curve([0, 2, 3], [1, 0.9, 0.4])
    np.testing.assert_allclose([costs, losses], [[0, 1, 3], [1, 0.5, 0.4]])


@pytest.mark.slow
@pytest.mark.parametrize(("share", "expected"), [(0.1, 1), (0.98, 1), (1, 3)])
def test_stopping_cost(share, expected):
    path = anytime.fit(*toy(), costs=np.array([1.0, 1, 2, 1]))
    assert anytime.stopping_cost(path, share=share) == expected


def test_costs_must_be_cumulative():
    with pytest.raises(ValueError, match="cumulative"):
        anytime.timeliness([1, 2, 3], LOSSES)
