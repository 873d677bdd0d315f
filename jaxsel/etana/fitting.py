"""The public entries to ETANA and F-ETANA."""

from __future__ import annotations

from collections.abc import Iterable

import jax

from jaxsel._core.checks import check_count
from jaxsel._core.driver import Progress
from jaxsel._core.meshes import kernel
from jaxsel._core.types import ArrayLike, Scalar
from jaxsel._data.chunks import Chunk
from jaxsel._data.matrix import MatrixLike
from jaxsel._data.weighting import Weighting
from jaxsel.etana.chunks import CheckedChunks, check_chunks
from jaxsel.etana.policy import Policy
from jaxsel.etana.problem import Limits, check_model, check_problem
from jaxsel.etana.rows import check_rows
from jaxsel.etana.stopping.recursion import check_solver
from jaxsel.etana.stopping.solver import Solver
from jaxsel.etana.stopping.thresholds import check_training
from jaxsel.etana.training import train


@kernel
def fit(
    X: MatrixLike,
    y: ArrayLike,
    *,
    n_classes: int,
    model: str = "auto",
    costs: ArrayLike = 0.01,
    setups: ArrayLike | None = None,
    setup_costs: ArrayLike | None = None,
    misclassification: ArrayLike | None = None,
    bins: int | None = None,
    binning: str = "auto",
    groups: ArrayLike | None = None,
    order: str | ArrayLike = "auto",
    prior: str | ArrayLike = "empirical",
    solver: str | Solver = "auto",
    resolution: int | None = None,
    n_beliefs: int | None = None,
    max_features: int | Limits | None = None,
    mean_features: Scalar | None = None,
    n_candidates: int = 200,
    levels: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    weighting: Weighting = "auto",
    always: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    chunks: Iterable[Chunk] | CheckedChunks | None = None,
    progress: Progress | None = None,
) -> Policy:
    """Learn when an instance should stop buying features, by backward induction (ETANA).

    The policy minimises the expected cost of the features read plus that of the answer, under a
    model of binned columns. Bins make it a step function of the data, so no derivative flows
    through the fit. `jaxsel.ETANAClassifier` says more of the models and their options.

    Parameters
    ----------
    X : array or sparse matrix of shape (n, p)
        NaN is a gap, which is evidence if the classes clearly differ in how often they have one.
        Of a sparse matrix, only the candidates' columns are held dense.
    y : array of shape (n,)
        Class numbers, from 0.
    n_classes : int, static
    model : {"auto", "kernel", "naive_bayes"}, static
        "auto" keeps a belief over cells, which are sets of similar rows in each class, so features
        may depend on each other. Held-out folds choose how finely the cells differ, down to naive
        Bayes. They also calibrate the belief, and set when to stop by `backward_sweep`. "kernel" is
        the same, but never naive Bayes. ``bins``, ``binning``, ``solver``, ``resolution``,
        ``n_beliefs`` and the orders "variance" and "error" belong to "naive_bayes", and imply it.
    costs : float or array of shape (g,)
        In the units of ``misclassification``: by default, a feature must save one error in a
        hundred.
    setups : boolean array of shape (g, s), optional
        Which groups need each set-up, such as drawing blood.
    setup_costs : array of shape (s,), optional
        The price of each set-up, which an instance pays once. ``costs`` are the prices beyond it.
    misclassification : array of shape (N, N), optional
        The cost of answering j (column) when the truth is i (row). By default 1 for every error.
    bins : int, static, optional
        By default 8.
    binning : {"auto", "quantile", "uniform", "rounded"}, static
        Equal shares of the rows, equal widths, or equal widths between integer ends. "auto" starts
        from equal shares, and moves an edge to where the classes clearly change within a bin.
    groups : array of shape (p,), static, optional
        A label for each column. A group is one feature, paid for once; groups are numbered in the
        order of their sorted labels.
    order : {"auto", "greedy", "variance", "error", "adaptive"} (static), or group numbers
        "greedy" adds the feature that most lowers the leave-one-out log-loss for its cost, until
        none does; naive Bayes is not offered those that chance explains. "variance" and "error"
        rank each feature alone, as published. "adaptive" lets each instance choose among the
        greedy features by expected information. Under cells "auto" does so too, but with an order
        of at most ``max_features``. Under naive Bayes "auto" is "greedy".
    prior : {"empirical", "uniform"} (static), or array of shape (N,)
    solver : {"auto", "grid", "points"}, static
        The recursion runs on a grid over the simplex, or at simulated beliefs. "auto" takes the
        grid where it is small, and fine enough for the rarest class and the cheapest feature. Under
        ``jit`` or with ``mean_features`` it may compile both solvers, so name one to spare that.
    resolution : int, static, optional
        Grid points are multiples of its inverse. By default the finest that is cheap, from 10 to
        1000: the more classes, the longer the order and the wider its widest category, the coarser.
    n_beliefs : int, static, optional
        The beliefs at each stage of the point solver; by default 128 to 512.
    max_features : int, static, optional
        No instance reads more.
    mean_features : float, optional
        Scales the costs so that new rows read at most this many features on average, as judged by
        repeating the fit on up to five folds.
    n_candidates : int, static
        The greedy order considers this many features: those that are best alone.
    levels : integer array of shape (p,), static, optional
        The number of levels of each categorical column, coded from 0; 0 for a numeric column.
        A category is charged for its levels. If chance explains its counts, naive Bayes takes it as
        no evidence, and leaves it out of any order but one that you give.
    weights : array of shape (n,), optional
    weighting : {"auto", "counts", "relative"} (static), or array of shape (n,)
        Whether a weight is a number of rows, or counts only beside the others. "auto" takes whole
        weights for counts, and refuses them if nearly all are large. An array holds the relative
        factor in each weight, and cannot be used with ``chunks``.
    always, exclude : masks of shape (p,), or static indices, optional
        Columns that are read first for free, and those that are never read.
    chunks : iterable of ``(X, y)`` or ``(X, y, weights)``, optional
        All the data, of which X and y are then only a sample that fixes the bins and the order.
        Read once, on the host.
    progress : callable, optional
        Follows the greedy order; see `jaxsel.linalg.run`.

    Returns
    -------
    Policy

    References
    ----------
    Liyanage, Zois and Chelmis, "On-the-Fly Joint Feature Selection and Classification" (2020).

    Examples
    --------
    >>> import numpy as np
    >>> from jaxsel.etana import predict
    >>> y = np.arange(200) % 2
    >>> X = np.column_stack([np.arange(200) // 2, y])
    >>> decision = predict(fit(X, y, n_classes=2), X[:3])
    >>> decision.label.tolist(), decision.n_features.tolist()
    ([0, 1, 0], [1, 1, 1])
    """
    rows = check_rows(X, y, weights, weighting, check_count("n_classes", n_classes, 2))
    model = check_model(
        model, order=order, bins=bins, binning=binning,
        solver=solver, resolution=resolution, n_beliefs=n_beliefs,
    )  # fmt: skip
    problem = check_problem(
        rows.matrix.shape, rows.matrix.dtype,
        n_classes=n_classes, misclassification=misclassification,
        costs=costs, setups=setups, setup_costs=setup_costs,
        bins=bins, binning=binning, groups=groups, order=order, prior=prior, levels=levels,
        max_features=max_features, n_candidates=n_candidates, always=always, exclude=exclude,
        model=model,
    )  # fmt: skip
    stopping = check_solver(problem, solver, resolution, n_beliefs)
    blocks = None if chunks is None else check_chunks(problem, chunks, weighting)
    return train(problem, rows, stopping, mean_features, blocks, progress)


@kernel
def fit_thresholds(
    X: MatrixLike,
    y: ArrayLike,
    *,
    key: jax.Array,
    n_classes: int,
    costs: ArrayLike = 0.01,
    setups: ArrayLike | None = None,
    setup_costs: ArrayLike | None = None,
    misclassification: ArrayLike | None = None,
    bins: int = 8,
    binning: str = "auto",
    groups: ArrayLike | None = None,
    order: str | ArrayLike = "greedy",
    prior: str | ArrayLike = "empirical",
    training: str | Solver = "joint",
    n_iterations: int | None = None,
    tol: float | None = None,
    max_features: int | Limits | None = None,
    mean_features: Scalar | None = None,
    n_candidates: int = 200,
    levels: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    weighting: Weighting = "auto",
    always: ArrayLike | None = None,
    exclude: ArrayLike | None = None,
    chunks: Iterable[Chunk] | CheckedChunks | None = None,
    progress: Progress | None = None,
) -> Policy:
    """Learn when to stop as linear thresholds on the belief, by SPSA (F-ETANA).

    The policy holds N x N numbers a stage, in ``policy.rule.theta``. No derivative flows through.

    Parameters
    ----------
    X, y, n_classes, costs, setups, setup_costs, misclassification, bins, binning, groups, prior
        As in `fit`.
    key : PRNG key
    order : {"greedy", "variance", "error"} (static), or array of group numbers
    training : {"joint", "published"}, static
        "joint" starts from a sweep over levels of risk, and refines all thresholds together on
        instances simulated from the model. "published" trains each class apart, from thresholds
        that never fire, on one training row at a time. Its result varies widely with the key. On an
        order of a few features, or in a few hundred iterations, it may never learn to stop.
    n_iterations : int, static, optional
        Of SPSA: by default 100, or 100000 for the published training.
    tol : float, static, optional
        Ends the published training of a class at the first gradient smaller than this.
    max_features, mean_features, n_candidates, levels, weights, weighting, always, exclude
        As in `fit`.
    chunks, progress
        As in `fit`.

    Returns
    -------
    Policy
    """
    rows = check_rows(X, y, weights, weighting, check_count("n_classes", n_classes, 2))
    problem = check_problem(
        rows.matrix.shape, rows.matrix.dtype,
        n_classes=n_classes, misclassification=misclassification,
        costs=costs, setups=setups, setup_costs=setup_costs,
        bins=bins, binning=binning, groups=groups, order=order, prior=prior, levels=levels,
        max_features=max_features, n_candidates=n_candidates, always=always, exclude=exclude,
    )  # fmt: skip
    stopping = check_training(problem, key, training, n_iterations, tol)
    blocks = None if chunks is None else check_chunks(problem, chunks, weighting)
    return train(problem, rows, stopping, mean_features, blocks, progress)
