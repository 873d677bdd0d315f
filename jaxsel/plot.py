"""Pictures of fitted estimators. Each function draws on ``ax``, or a new one, and returns it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, cast

import jax
import numpy as np
import scipy.sparse
from sklearn.base import BaseEstimator, is_classifier, is_regressor
from sklearn.utils.validation import check_is_fitted

from jaxsel import anytime, boosting, foba
from jaxsel._core.types import ArrayLike
from jaxsel._models.etana.adaptive import AdaptiveRule
from jaxsel.estimators.anytime import AnytimeSelector
from jaxsel.estimators.boosting import BoostedSelector
from jaxsel.estimators.device import precision
from jaxsel.estimators.etana import PolicyClassifier
from jaxsel.estimators.foba import FoBaSearch, LinearFoBa, sizes_reached
from jaxsel.model_selection.path_cv import PathCV
from jaxsel.model_selection.protocol import CostedPredictor
from jaxsel.model_selection.scoring import Scoring, read_scorer
from jaxsel.model_selection.stability import StabilitySelection
from jaxsel.tables.containers import take_columns
from jaxsel.tables.types import Label, TableLike

try:
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError("jaxsel.plot needs matplotlib: pip install 'jaxsel[plot]'.") from error

__all__ = [
    "coefficient_path",
    "criterion_path",
    "cross_validation",
    "features_read",
    "foba_history",
    "score_against_cost",
    "selection_frequencies",
    "stopping_regions",
    "term_effects",
]

Linear = AnytimeSelector | LinearFoBa | BoostedSelector

_MOST_LABELS = 10


def _axes(ax: Axes | None, **labels: str) -> Axes:
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(layout="constrained")[1]
    ax.set(**labels)
    return ax


def _require(model: object, kind: type | tuple[type, ...], description: str) -> None:
    check_is_fitted(model)
    if not isinstance(model, kind):
        raise TypeError(f"this plot needs {description}, not {model!r}.")


def _count_axis(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(integer=True))


def score_against_cost(
    models: BaseEstimator | Mapping[Any, BaseEstimator],
    X: TableLike | None = None,
    y: ArrayLike | None = None,
    *,
    scoring: Scoring | None = None,
    offset: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the score that each budget buys, at true bills.

    Parameters
    ----------
    models : estimator, or mapping from a legend's labels to estimators
        An anytime model is a step curve. So is a FoBa model, by default at 1 a feature. An ETANA
        model is one point, at its mean cost. Boosting is one point, at its number of features.
    X, y : rows to score on, usually held out
        Without them, every model must be a `PathCV` that was fitted with ``scoring``. Its
        cross-validated frontier is drawn, in a band of one standard error.
    scoring : a scikit-learn scorer or its name, optional
        For X and y; by default R², accuracy or, for Cox models, concordance.
    offset : array of shape (m,), optional
        Of those rows, for models that were fitted with one.
    ax : matplotlib Axes, optional
    """
    models = models if isinstance(models, Mapping) else {type(models).__name__: models}
    classifies = {is_classifier(model) for model in models.values()}
    if len(classifies) != 1:
        raise ValueError("models must be all regressors or all classifiers, and at least one.")
    if X is None:
        scoring = _scoring_of(models.values(), scoring)
    elif scoring is None and any(hasattr(own, "event_times_") for own in models.values()):
        scoring = "concordance"
    elif scoring is None:
        scoring = "accuracy" if True in classifies else "r2"
    name = {"r2": "R²"}.get(scoring, scoring) if isinstance(scoring, str) else "score"
    ax = _axes(ax, xlabel="cost", ylabel=name)
    for label, model in models.items():
        if X is None:
            table = model.path_table()
            rows = np.argsort(table["cost"], kind="stable")  # a larger model may be the cheaper
            costs, scores = table["cost"][rows], table["score"][rows]
            error = table["score_standard_error"][rows]
        else:
            assert scoring is not None
            score = read_scorer(scoring)
            points = [(cost, score(own, X, y, None, offset)) for cost, own in _by_cost(model, X)]
            costs, scores = np.transpose(points)
        style = {"marker": "*", "markersize": 12} if len(scores) == 1 else {"marker": "."}
        (line,) = ax.step(costs, scores, where="post", label=str(label), **style)  # type: ignore[arg-type]
        if X is None:
            band = scores - error, scores + error
            ax.fill_between(costs, *band, step="post", alpha=0.25, color=line.get_color())
    ax.legend(loc="lower right")
    return ax


def _scoring_of(searches: Iterable[BaseEstimator], asked: Scoring | None) -> Scoring | None:
    """Return the one scorer by which some `PathCV` models were fitted."""
    used = []
    for search in searches:
        check_is_fitted(search)
        if not isinstance(search, PathCV) or "score" not in search.path_table():
            raise TypeError(
                f"without X and y, this plot needs a PathCV with scoring, not {search!r}."
            )
        used.append(search.scoring)
    if len({repr(own) for own in used} | {repr(asked or used[0])}) > 1:
        raise ValueError(f"the models must share the scoring that is drawn, but have {used}.")
    return used[0]


def _by_cost(model: BaseEstimator, X: TableLike) -> Iterable[tuple[float, BaseEstimator]]:
    """Ask jaxsel's models for their costs; any other selector costs 1 a feature."""
    check_is_fitted(model)
    model = getattr(model, "best_estimator_", model)  # of any of scikit-learn's searches
    if not (is_classifier(model) or is_regressor(model)):
        raise TypeError(f"this plot needs a regressor or a classifier, not {model!r}.")
    if isinstance(model, CostedPredictor):
        return [(own.mean_cost(X), own) for own in model.frontier()]
    return [(model.support_.sum(), model)]


def coefficient_path(model: Linear, *, target: int = 0, ax: Axes | None = None) -> Axes:
    """Draw each coefficient, on the scale of X, along the path of a linear model.

    Parameters
    ----------
    model : an anytime, FoBa or linear boosting regressor or classifier
    target : int
        Which target or class, where there are several.
    ax : matplotlib Axes, optional
    """
    _require(model, (AnytimeSelector, LinearFoBa, BoostedSelector), "a linear model")
    if not hasattr(model, "coef_"):
        raise TypeError(f"this plot needs a linear model, not {model!r}.")
    label, points, columns, coef = _coefficients(model, target)
    ax, names = _axes(ax, xlabel=label, ylabel="coefficient"), model.coef_names_
    ax.axhline(0, color="0.8", linewidth=0.8)
    for rank, j in enumerate(np.argsort(-np.abs(coef).max(axis=0, initial=0))):
        style = (
            {"label": names[columns[j]]} if rank < _MOST_LABELS else {"color": "0.8", "zorder": 1}
        )
        ax.step(points, coef[:, j], where="post", **style)
    if len(columns):
        ax.legend(fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def _coefficients(model: Linear, target: int) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
    """Return the axis, its points, the columns ever used, and their (points, columns) weights."""
    path, width = model.path_, len(model.table_.source)
    if isinstance(path, boosting.Path):
        if not path.is_linear:
            raise TypeError(f"this plot needs a linear model, not {model!r}.")
        steps = np.unique(np.linspace(0, path.n_steps.max(), 200).astype(int))
        label, points, at = "step", steps, lambda step: path.coefficients(step).T
    elif isinstance(path, anytime.Path):
        steps = np.arange(int(path.n_steps) + 1)
        label, points, at = "cost", np.asarray(path.cumulative_cost)[steps], path.coefficients
    else:
        steps = sizes_reached(path)
        label, points, at = "features", steps, lambda size: path.model(size).dense(width)
    with precision(model.table_.dtype):
        target = range(len(np.atleast_2d(model.coef_)))[target]  # JAX would clip a wrong index
        row = jax.jit(lambda step: at(step).reshape(width, -1)[:, target])
        coef = scipy.sparse.vstack([scipy.sparse.csr_array(np.array([row(k)])) for k in steps])
    columns = np.unique(coef.indices)
    return label, points, columns, coef[:, columns].toarray()


def foba_history(model: FoBaSearch, *, ax: Axes | None = None) -> Axes:
    """Draw the training loss after each of a FoBa estimator's adds and removals."""
    _require(model, FoBaSearch, "a FoBa estimator")
    table, ax = model.path_table(), _axes(ax, xlabel="move", ylabel="training loss")
    ax.plot(table["step"], table["loss"], color="0.7", zorder=1)
    for action, marker, colour in (("add", "^", "C0"), ("remove", "v", "C3")):
        moves = [step for step, own in enumerate(table["action"]) if own == action]
        ax.scatter(moves, table["loss"][moves], marker=marker, color=colour, label=action)
        for step in moves if len(table["step"]) <= 4 * _MOST_LABELS else ():
            place = {"xytext": (3, 6), "textcoords": "offset points", "rotation": 45}
            text, point = str(table["feature"][step]), (step, table["loss"][step])
            ax.annotate(text, point, fontsize="small", color=colour, **place)  # type: ignore[arg-type]
    _count_axis(ax.xaxis)
    ax.legend()
    return ax


def criterion_path(model: BoostedSelector | FoBaSearch, *, ax: Axes | None = None) -> Axes:
    """Draw a boosting estimator's criterion, or FoBa's extended BIC, with the point it chose."""
    description = "boosting, or FoBa that chose its own size"
    _require(model, (BoostedSelector, FoBaSearch), description)
    if isinstance(model, BoostedSelector):
        ax = _axes(ax, xlabel="step", ylabel=model.criterion_ or "criterion")
        curves, stops = np.atleast_2d(model.criterion_path_), np.ravel(model.best_step_).tolist()
    elif model.path_.criterion.any():
        path = cast(foba.Path, model.path_)
        ax = _axes(ax, xlabel="features", ylabel="extended BIC")
        curves, stops = np.atleast_2d(path.criterion[sizes_reached(path)]), [int(path.chosen)]
    else:
        raise TypeError(f"this plot needs {description}, not {model!r}.")
    for i, (curve, stop) in enumerate(zip(curves, stops, strict=True)):
        name = f"class {model.table_.label(np.array(i))}: " if len(curves) > 1 else ""
        ax.plot(curve, marker="o", markevery=[stop], label=f"{name}stops at {stop}")
    _count_axis(ax.xaxis)
    ax.legend()
    return ax


def term_effects(
    model: BoostedSelector | AnytimeSelector,
    X: TableLike,
    *,
    term: Label = None,
    target: int = 0,
    ax: Axes | None = None,
) -> Axes:
    """Draw the effects of an additive model's terms on some rows.

    Parameters
    ----------
    model : a boosting or anytime regressor or classifier
    X : rows at which to evaluate them
    term : a key of ``model.effects(X)``, optional
        One term against its own column, or a pair as a coloured scatter. By default the largest
        single terms, each against its column's quantile; if there are none, the largest pair.
    target : int
        Which class, where there are more than two.
    ax : matplotlib Axes, optional
    """
    description = "a boosting estimator, or a linear or additive anytime one"
    _require(model, (BoostedSelector, AnytimeSelector), description)
    if not hasattr(model, "effects"):
        raise TypeError(f"this plot needs {description}, not {model!r}.")
    effects = {k: e if e.ndim == 1 else e[:, target] for k, e in model.effects(X).items()}
    if term is not None and term not in effects:
        raise ValueError(f"term must be one of {list(effects)}, not {term!r}.")
    table = model.table_
    codes, encoding = table.read(model, table.completed(X, model.support_)), table.encoding

    def position(name: Label) -> int:
        return (encoding.names or ()).index(name) if isinstance(name, str) else cast(int, name)

    def values(name: Label) -> np.ndarray:
        return take_columns(codes, np.array([position(name)]))[:, 0]

    ranked = sorted(effects, key=lambda name: -effects[name].std())
    singles = [name for name in ranked if not isinstance(name, tuple)][:_MOST_LABELS]
    term = ranked[0] if term is None and ranked and not singles else term
    if isinstance(term, tuple):
        ax = _axes(ax, xlabel=str(term[0]), ylabel=str(term[1]))
        dots = ax.scatter(values(term[0]), values(term[1]), c=effects[term], cmap="coolwarm")
        ax.figure.colorbar(dots, ax=ax, label="effect")
        return ax
    ax = _axes(ax, xlabel="quantile of the feature" if term is None else str(term), ylabel="effect")
    for name in singles if term is None else [term]:
        order = np.argsort(values(name))
        along = np.linspace(0, 1, len(order)) if term is None else values(name)[order]
        ax.plot(along, effects[name][order], label=str(name))
    if term is None and singles:
        ax.legend(fontsize="small")
    elif term is not None and (levels := encoding.levels.get(position(term))):
        ax.set_xticks(range(len(levels)), map(str, levels))
    return ax


def stopping_regions(model: PolicyClassifier, *, step: int = 1, ax: Axes | None = None) -> Axes:
    """Draw the beliefs at which an ETANA estimator reads on, and the answer where it stops.

    Parameters
    ----------
    model : ETANAClassifier or FETANAClassifier, of two or three classes
        Not naive Bayes under the adaptive order, whose rule looks at more than the belief.
    step : int
        Three classes are drawn on the triangle of beliefs after this many features. Two are drawn
        for every step.
    ax : matplotlib Axes, optional
    """
    from matplotlib.colors import ListedColormap, to_rgba
    from matplotlib.patches import Patch

    _require(model, PolicyClassifier, "an ETANA estimator")
    policy, classes = model.policy_, model.classes_
    if len(classes) > 3 or isinstance(policy.rule, AdaptiveRule):
        raise ValueError(
            "stopping regions need two or three classes and, under naive Bayes, a fixed order."
        )

    def regions(step: int, beliefs: np.ndarray) -> np.ndarray:
        with precision(model.table_.dtype):
            stops = np.asarray(policy.stops(step, beliefs))
        return np.where(stops, (beliefs @ policy.plan.misclassification).argmin(axis=-1) + 1, 0)

    colours: list[Any] = ["0.9", *(to_rgba(f"C{i}", 0.6) for i in range(len(classes)))]
    image: dict[str, Any] = {
        "cmap": ListedColormap(colours),
        "vmin": -0.5,
        "vmax": len(classes) + 0.5,
    }
    image |= {"origin": "lower", "interpolation": "nearest"}
    share = np.linspace(0, 1, 301)
    if len(classes) == 2:
        ax = _axes(ax, xlabel="features read", ylabel=f"belief in class {classes[1]}")
        steps = range(min(int(policy.depth), 5 * _MOST_LABELS) + 1)
        grid = np.transpose([regions(k, np.column_stack([1 - share, share])) for k in steps])
        ax.imshow(grid, extent=(-0.5, len(steps) - 0.5, 0, 1), aspect="auto", **image)
        _count_axis(ax.xaxis)
    else:
        ax = _axes(ax, title=f"beliefs after step {step}")
        across, up = np.meshgrid(share, share)
        beliefs = np.stack([1 - across - up / 2, across - up / 2, up], axis=-1)
        inside = np.where((beliefs >= 0).all(axis=-1, keepdims=True), beliefs, 1 / 3)
        grid = np.where((beliefs >= 0).all(axis=-1), regions(step, inside), np.nan)
        ax.imshow(grid, extent=(0, 1, 0, 0.75**0.5), **image)
        ax.set_axis_off()
    labels = ["read on", *(f"answer {label}" for label in classes)]
    handles = [
        Patch(color=colour, label=label) for colour, label in zip(colours, labels, strict=True)
    ]
    ax.legend(handles=handles, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1))
    return ax


def features_read(model: PolicyClassifier, X: TableLike, *, ax: Axes | None = None) -> Axes:
    """Draw how many rows of X an ETANA estimator decides after each number of features."""
    _require(model, PolicyClassifier, "an ETANA estimator")
    decision, ax = model.decide(X), _axes(ax, xlabel="features read", ylabel="rows")
    edges = np.arange(int(decision.n_features.max()) + 2) - 0.5
    by_answer = [decision.n_features[decision.label == label] for label in model.classes_]
    labels = [f"answer {label}" for label in model.classes_]
    ax.hist(by_answer, edges.tolist(), stacked=True, rwidth=0.85, label=labels)
    mean = float(decision.n_features.mean())
    ax.axvline(mean, color="black", linestyle="--", label=f"mean {mean:.2f}")
    _count_axis(ax.xaxis)
    ax.legend(fontsize="small")
    return ax


def cross_validation(model: PathCV, *, ax: Axes | None = None) -> Axes:
    """Draw a `PathCV`'s mean held-out loss or score, its standard error, and the chosen point."""
    _require(model, PathCV, "a PathCV")
    table, ((name, chosen),) = model.path_table(), model.best_params_.items()
    by = ("score", "score_standard_error") if "score" in table else ("loss", "standard_error")
    ax = _axes(
        ax, xlabel="features" if name == "max_features" else name, ylabel=f"held-out {by[0]}"
    )
    points, mean, error = table["point"], table[by[0]], table[by[1]]
    ax.plot(points, mean, marker="." if len(points) < 60 else None, label="mean of the folds")
    ax.fill_between(points, mean - error, mean + error, alpha=0.25, label="one standard error")
    ax.axvline(chosen, color="black", linestyle="--", label=f"chosen: {chosen:g}")
    ax.legend()
    return ax


def selection_frequencies(
    model: StabilitySelection, *, top: int = 20, ax: Axes | None = None
) -> Axes:
    """Draw the ``top`` frequencies of a `StabilitySelection`, and its threshold."""
    _require(model, StabilitySelection, "a StabilitySelection")
    table, ax = model.path_table(), _axes(ax, xlabel="share of the half-samples")
    names, shares = [str(name) for name in table["feature"][:top]], table["frequency"][:top]
    ax.barh(names, shares, color=np.where(shares >= model.threshold_, "C0", "0.7"))
    ax.axvline(model.threshold_, color="black", linestyle="--")
    ax.set(xlim=(0, 1), ylim=(len(names) - 0.4, -0.6))
    return ax
