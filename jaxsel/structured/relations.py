"""Finding the columns that others determine exactly, as a total is by its parts.

Such columns have no joint density, and the likelihood of a graph that joins them all has no bound.
One column of each relation is therefore left out of the graph. It says nothing new.
"""

from collections.abc import Callable

import numpy as np
import scipy.linalg

# Given some columns: their correlations over the rows that hold them all, and how many those are.
Correlations = Callable[[np.ndarray], tuple[np.ndarray, int]]

_MOST_NEIGHBOURS = 32
_ROWS_A_NEIGHBOUR = 4  # with fewer, the best of many columns would fit any other by chance
_MOST_TRIED = 3
_CHANCE = 4  # a chi-squared of one degree of freedom is seldom larger


def exact_relations(
    rough: np.ndarray, among: Correlations, tolerance: float
) -> dict[int, np.ndarray]:
    """Map each column to leave out to those that explain all but ``tolerance`` of its variance.

    The ``rough`` correlations of all columns only guide the search. Both kinds of correlations have
    0 on the diagonal for a constant column.
    """
    columns = np.flatnonzero(np.diag(rough) > 0)
    correlation, n_rows = among(columns)
    if n_rows >= 1.25 * len(columns) + 5:
        found = _relations_in(correlation, n_rows, tolerance)
        return _confirmed(found, columns, among, tolerance)
    # So few rows relate any columns, if they are enough. Look at each with its best predictors.
    relations: dict[int, np.ndarray] = {}
    for column in columns.tolist():
        if column not in relations:
            few = _with_predictors(rough, column, list(relations), among, tolerance)
            found = _relations_in(*among(few), tolerance)
            relations |= _confirmed(found, few, among, tolerance)
    return relations


def _confirmed(
    found: dict[int, np.ndarray], columns: np.ndarray, among: Correlations, tolerance: float
) -> dict[int, np.ndarray]:
    """Keep the relations that hold on every row that has their own columns."""
    return {
        int(columns[j]): columns[others]
        for j, others in found.items()
        if np.linalg.eigvalsh(among(columns[np.append(others, j)])[0])[0] < tolerance
    }


def _with_predictors(
    rough: np.ndarray, column: int, barred: list[int], among: Correlations, tolerance: float
) -> np.ndarray:
    """Return a column and what forward selection adds to it, while enough rows hold them all."""
    factor, chosen = np.zeros((0, len(rough))), [column]
    products, left = rough[column].copy(), np.diag(rough).copy()
    left[[column, *barred]] = 0
    while len(chosen) <= _MOST_NEIGHBOURS and (is_free := left > tolerance).any():
        gains = np.where(is_free, products**2 / np.maximum(left, tolerance), -1)
        best = int(gains.argmax())
        if among(np.array([*chosen, best]))[1] < _ROWS_A_NEIGHBOUR * len(chosen):
            break
        row = (rough[best] - factor[:, best] @ factor) / np.sqrt(left[best])
        factor, products, left = (
            np.vstack([factor, row]),
            products - row[column] * row,
            left - row**2,
        )
        chosen.append(best)
    return np.sort(chosen)


def _relations_in(correlation: np.ndarray, n_rows: int, tolerance: float) -> dict[int, np.ndarray]:
    """Return the relations among a few columns, by their positions."""
    kept, dependent = _split(correlation, tolerance)

    def inverse(columns: np.ndarray) -> np.ndarray:
        return np.linalg.inv(correlation[np.ix_(columns, columns)])

    def parts_of(column: int) -> np.ndarray:
        """Return the places in ``kept`` that the column needs, the weightiest first."""
        weights = precision @ correlation[kept, column]
        needed = np.flatnonzero(weights**2 > tolerance * np.diag(precision))
        return needed[np.argsort(-np.abs(weights[needed]))]

    def n_edges(precision: np.ndarray) -> float:
        """Count the clear partial correlations, and in part those that may be more than chance."""
        partial = precision**2 / np.outer(np.diag(precision), np.diag(precision))
        clear = np.log(n_rows * len(precision) ** 2)
        return float(np.clip((n_rows * partial - _CHANCE) / clear, 0, 1).sum() / 2)

    # Any column of a relation could be the one left out. With a total in place of a part, that
    # part's neighbours need edges to the total and to the other parts: take the sparsest choice.
    precision = inverse(kept)
    for i in range(len(dependent)):
        parts = parts_of(dependent[i])
        for place in parts[: _MOST_TRIED if len(parts) > 1 else 0]:
            other = np.where(np.arange(len(kept)) == place, dependent[i], kept)
            if n_edges(trial := inverse(other)) < n_edges(precision) - 0.5:
                dependent[i], kept, precision = kept[place], other, trial
    return {j: np.sort(kept[parts]) for j in dependent if len(parts := parts_of(j))}


def _split(correlation: np.ndarray, tolerance: float) -> tuple[np.ndarray, list[int]]:
    """Return the columns that those before them do not explain, and the rest that vary."""
    lower, dependent = np.zeros_like(correlation), []
    kept: list[int] = []
    for j in np.flatnonzero(np.diag(correlation) > 0).tolist():
        k = len(kept)
        row = scipy.linalg.solve_triangular(lower[:k, :k], correlation[kept, j], lower=True)
        if (left := 1 - row @ row) < tolerance:
            dependent.append(j)
        else:
            lower[k, : k + 1] = np.append(row, np.sqrt(left))
            kept.append(j)
    return np.array(kept, int), dependent
