"""How much padding a run of boosting can afford, and taking it off the path again."""

import dataclasses

from jaxsel._core.sizes import SizeClass, padded_rows, power_of_two, round_up
from jaxsel.boosting.learner import Learner
from jaxsel.boosting.linear import Linear
from jaxsel.boosting.loop import MOST_LOGARITHMS
from jaxsel.boosting.narrowing import resized
from jaxsel.boosting.path import Path
from jaxsel.boosting.planning import FIRST_STEPS
from jaxsel.boosting.smoothers import Spline, ThinPlate
from jaxsel.boosting.stumps import Stump


def affordable(
    sizes: SizeClass, shape: tuple[int, int], learner: Learner, *, bernoulli: bool
) -> SizeClass | None:
    """Narrow a table's size class to suit a learner; None for one that is not built in.

    The knots, the cuts and the Bernoulli shortlist are counted from the rows. Wherever more rows
    could change those counts, the rows are rounded by `padded_rows` alone.
    """
    (n, p), fewest_rows = shape, padded_rows(shape[0])
    if type(learner) is Linear:
        if bernoulli and sizes.is_small:  # every step takes a logarithm for every cell
            return dataclasses.replace(sizes, rows=power_of_two(n, 256), columns=power_of_two(p, 8))
        shortlists = bernoulli and max(sizes.rows, fewest_rows) * sizes.columns > MOST_LOGARITHMS
        return dataclasses.replace(sizes, rows=fewest_rows) if shortlists else sizes
    if type(learner) is Stump:
        points = learner.max_bins
    elif type(learner) is Spline or type(learner) is ThinPlate:
        points = learner.most_knots
    else:
        return None
    counts_rows = bernoulli or n <= points
    return SizeClass(
        rows=fewest_rows if counts_rows else min(round_up(n, 2), sizes.rows),
        columns=p if type(learner) is ThinPlate else min(max(round_up(p, 2), 4), sizes.columns),
        sizes_per_doubling=max(sizes.sizes_per_doubling, 2),
    )


def trimmed(
    path: Path, *, learner: Learner, shape: tuple[int, int], n_steps: int | None, n_always: int
) -> Path:
    """Return the NumPy path that a table of this shape would have had in no size class."""
    if n_steps is None:
        n_steps = max(int(FIRST_STEPS.value), int(path.n_steps.max()))
    n, count = padded_rows(shape[0]), shape[1]
    if isinstance(learner, Stump):
        count *= learner.n_bins(n) - 1
    elif isinstance(learner, ThinPlate):
        count = count * (count - 1) // 2
    path = resized(path, n_steps=n_steps, n_terms=max(min(n_steps, count), 1), n_always=n_always)
    return path.replace(n_features=shape[1])
