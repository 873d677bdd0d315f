"""Slow and obvious ETANA, in NumPy."""

import itertools

import numpy as np


def risk(belief, M):
    return (belief @ M).min()


def going_on(belief, likelihoods, costs, M):
    """Return the exact cost of reading the first feature, by enumerating all outcomes."""
    total = costs[0]
    for outcome in likelihoods[0]:
        chance = outcome @ belief
        if chance > 0:
            total += chance * value(outcome * belief / chance, likelihoods[1:], costs[1:], M)
    return total


def value(belief, likelihoods, costs, M):
    if not len(likelihoods):
        return risk(belief, M)
    return min(risk(belief, M), going_on(belief, likelihoods, costs, M))


def all_outcomes(likelihoods, prior):
    """Return every combination of bins, and its joint probability with each class."""
    codes = np.array(list(itertools.product(*(range(len(table)) for table in likelihoods))))
    joint = np.prod([table[codes[:, k]] for k, table in enumerate(likelihoods)], axis=0)
    return codes, joint * prior


def compositions(n_classes, total):
    cube = itertools.product(range(total + 1), repeat=n_classes)
    return [counts for counts in cube if sum(counts) == total]


def nearest(belief, resolution):
    counts = np.floor(resolution * belief).astype(int)
    by_remainder = np.argsort(counts - resolution * belief, kind="stable")
    counts[by_remainder[: resolution - counts.sum()]] += 1
    return tuple(counts.tolist())


def grid_stops(likelihoods, costs, M, resolution):
    """Return, for each stage, whether each grid point stops."""
    points = {m: np.array(m) / resolution for m in compositions(len(M), resolution)}
    J, tables = {m: risk(q, M) for m, q in points.items()}, []
    for table, cost in zip(likelihoods[::-1], costs[::-1], strict=True):
        A = {
            m: cost + sum(p @ q * J[nearest(p * q / (p @ q), resolution)] for p in table)
            for m, q in points.items()
        }
        tables.insert(0, {m: risk(q, M) <= A[m] for m, q in points.items()})
        J = {m: min(risk(q, M), A[m]) for m, q in points.items()}
    return tables


def smoothed(codes, y, n_bins, n_classes):
    """Return the (bins, classes) likelihoods of one column of bin numbers, NaN if missing."""
    counts = np.array(
        [[np.sum((codes == v) & (y == i)) for i in range(n_classes)] for v in range(n_bins)]
    )
    return (counts + 1) / (counts.sum(axis=0) + n_bins)


def information(belief, table):
    joint = table * belief
    return np.sum(joint * np.log(table / joint.sum(axis=1, keepdims=True)))
