"""FoBa and its losses, written the slow and obvious way. A loss maps a vector to (value, slope)."""

import itertools

import numpy as np
from scipy.special import expit, logsumexp, softmax


def minimise(loss, start, free):
    """Minimise over the masked entries, by Newton steps on differenced gradients."""
    params, index = start.copy(), np.flatnonzero(free)
    for _ in range(200 if len(index) else 0):
        value, slope = loss(params)
        nudges = 1e-6 * np.eye(len(params))[index]
        hessian = np.array([(loss(params + e)[1] - slope)[index] / 1e-6 for e in nudges])
        step = np.zeros_like(params)
        step[index] = -np.linalg.lstsq(hessian, slope[index], rcond=1e-7)[0]
        while not loss(params + step)[0] <= value + 1e-14:
            step /= 2
        params += step
        if np.abs(step).max() < 1e-9:
            break
    return params


def foba(loss, start, owner, *, size=None, tol=0, rule="gradient", backward=True):
    """Return the moves, the values after them, and the parameters of the model read out.

    ``owner`` gives each parameter's group; -1 means always in and -2 never in.
    """
    groups = sorted(set(owner[owner >= 0]))
    chosen, gains, moves = [], [], []

    def refit(params):
        free = np.isin(owner, [-1, *chosen])
        return minimise(loss, np.where(free, params, 0), free)

    def record(action, group, params):
        moves.append((action, int(group)))
        states.append((len(chosen), params))

    def refitted_with(groups):
        free = np.isin(owner, [-1, *groups])
        return minimise(loss, np.where(free, params, 0), free)

    def without(group):
        if rule == "auto":
            return refitted_with(set(chosen) - {group})
        return params * (owner != group)

    def score(group):
        if rule == "auto":
            return loss(params)[0] - loss(refitted_with([*chosen, group]))[0]
        if rule == "gradient":
            return np.linalg.norm(loss(params)[1][owner == group])
        return loss(params)[0] - loss(minimise(loss, params, owner == group))[0]

    params = refit(start)
    states = [(0, params)]
    while len(chosen) < min(len(groups), np.inf if size is None else size * (1 + backward)):
        scores = {group: score(group) for group in groups if group not in chosen}
        best = max(scores, key=lambda group: round(scores[group], 11))
        if scores[best] < max(tol, 1e-9):
            break
        chosen.append(best)
        before, params = loss(params)[0], refit(params)
        gains.append(before - loss(params)[0])
        record(1, best, params)
        while backward:
            rises = {g: loss(without(g))[0] - loss(params)[0] for g in sorted(chosen)}
            cheapest = min(rises, key=rises.get)
            if rises[cheapest] >= gains[-1] / 2:
                break
            chosen.remove(cheapest)
            gains.pop()
            params = refit(params)
            record(-1, cheapest, params)
    last = [params for count, params in states if size is None or count <= size][-1]
    return moves, [loss(params)[0] for _, params in states], last


def standardise(X, weights):
    centred = X - np.average(X, axis=0, weights=weights)
    scale = np.sqrt(np.average(centred**2, axis=0, weights=weights))
    return centred / scale, scale


def linear(kind, Z, y, weights, ridge):
    """The parameters are the flattened (1 + p, t) weights of ``[1, Z]``."""
    design, w = np.column_stack([np.ones(len(Z)), Z]), weights / weights.sum()
    Y = np.eye(y.max() + 1)[y] if kind == "multinomial" else y.reshape(len(y), -1)

    def loss(params):
        B = params.reshape(design.shape[1], -1)
        z = design @ B
        if kind == "squared":
            losses, mean = (z - Y) ** 2 / 2, z
        elif kind == "logistic":
            losses, mean = np.logaddexp(0, z) - Y * z, expit(z)
        elif kind == "poisson":
            mean = np.exp(z)
            losses = mean - Y * z + Y * np.log(np.maximum(Y, 1)) - Y
        else:
            losses, mean = -Y * (z - logsumexp(z, axis=1, keepdims=True)), softmax(z, axis=1)
        penalised = np.vstack([0 * B[:1], B[1:]])
        slope = design.T @ (w[:, None] * (mean - Y)) + ridge * penalised
        return w @ losses.sum(axis=1) + ridge / 2 * np.sum(penalised**2), slope.ravel()

    return loss, Y.shape[1]


def symmetric(params, p):
    upper = np.zeros((p, p))
    upper[np.triu_indices(p, 1)] = params[p:]
    return upper + upper.T + np.diag(params[:p])


def log_det(S):
    """The parameters are the diagonal of the precision, then its upper triangle."""

    def loss(params):
        precision = symmetric(params, len(S))
        if np.linalg.eigvalsh(precision)[0] <= 0:
            return np.inf, None
        gap = S - np.linalg.inv(precision)
        slope = np.concatenate([np.diag(gap), 2 * gap[np.triu_indices(len(S), 1)]])
        return np.sum(S * precision) - np.linalg.slogdet(precision)[1], slope

    return loss


def all_paths(emissions, transitions):
    """Return every sequence of labels, and its score."""
    length, count = emissions.shape
    paths = np.array(list(itertools.product(range(count), repeat=length)), int)
    moves = transitions[paths[:, :-1], paths[:, 1:]].sum(axis=1)
    return paths, emissions[np.arange(length), paths].sum(axis=1) + moves


def crf(X, y, count, ridge):
    """By enumeration. The parameters are the flattened transitions, then the emission weights."""

    def counts(x, paths):
        labels = np.eye(count)[paths]
        moves = np.einsum("ath,atl->ahl", labels[:, :-1], labels[:, 1:])
        return np.concatenate([moves, x.T @ labels], axis=1).reshape(len(paths), -1)

    every = [all_paths(np.zeros((len(x), count)), np.zeros((count, count)))[0] for x in X]
    gaps = [
        counts(x, paths) - counts(x, own[None]) for x, own, paths in zip(X, y, every, strict=True)
    ]
    steps = sum(map(len, y))

    def loss(params):
        value = sum(np.logaddexp.reduce(gap @ params) for gap in gaps) / steps
        slope = sum(softmax(gap @ params) @ gap for gap in gaps) / steps
        return value + ridge / 2 * params @ params, slope + ridge * params

    return loss


def misleading(seed, n, p):
    """Return columns whose last two are noisy sums of the true ones, and the signal."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, p))
    X[:, -1] = X[:, :3].sum(axis=1) + 0.7 * X[:, -1]
    X[:, -2] = X[:, 1:4].sum(axis=1) + 0.9 * X[:, -2]
    return X * rng.uniform(0.5, 3, p) + rng.normal(size=p), X[:, :4] @ [1, 1, 1, 0.7], rng


def targets(kind, signal, rng):
    noisy = signal + 0.5 * rng.logistic(size=len(signal))
    return {
        "squared": noisy,
        "logistic": (noisy > 0).astype(int),
        "multinomial": np.digitize(noisy, [-1, 1]),
        "poisson": rng.poisson(np.exp(1 + signal / 2)).astype(float),
    }[kind]


def eliminate(value, n_groups, *, floating=True):
    """Return the moves of backward elimination, and the best subset of each size with its value.

    ``value(subset)`` refits from scratch, once for every candidate of every step.
    """
    held, moves, returns = frozenset(range(n_groups)), [], [0] * n_groups
    best = {n_groups: (value(held), held)}
    while held:
        outside = [g for g in range(n_groups) if g not in held and returns[g] < 3]
        offers = [(value(held | {g}), g) for g in outside if floating and g != moves[-1][1]]
        if offers and min(offers)[0] < best[len(held) + 1][0] - 1e-12:
            moves.append((1, min(offers)[1]))
            returns[moves[-1][1]] += 1
        else:
            moves.append((-1, min(held, key=lambda g: (value(held - {g}), -g))))
        held ^= {moves[-1][1]}
        if len(held) not in best or value(held) < best[len(held)][0]:
            best[len(held)] = value(held), held
    return moves, best
