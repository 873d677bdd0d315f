"""Survival analysis by loops over the rows, each of which is one observation."""

import numpy as np
from scipy.special import logsumexp


def structured(event, time):
    return np.rec.fromarrays([np.asarray(event, bool), time], names="event,time")


def _efron_sums(z, event, time, t):
    """Return the logarithm of the sum at risk, for each of the events at one time in turn."""
    tied = event & (time == t)
    shares = [(time >= t) - tied * k / tied.sum() for k in range(tied.sum())]
    return np.array([logsumexp(z[own > 0], b=own[own > 0]) for own in shares])


def cox_loss(z, event, time):
    sums = [_efron_sums(z, event, time, t).sum() for t in np.unique(time[event])]
    return (sum(sums) - z[event].sum()) / len(z)


def cumulative_hazard(z, event, time):
    return np.cumsum(
        [np.exp(-_efron_sums(z, event, time, t)).sum() for t in np.unique(time[event])]
    )


def concordance(event, time, risk, weights):
    outlives = (time[None] > time[:, None]) | ((time[None] == time[:, None]) & ~event[None])
    pairs = event[:, None] * outlives * np.outer(weights, weights)
    return (pairs * (1 + np.sign(risk[:, None] - risk[None])) / 2).sum() / pairs.sum()
