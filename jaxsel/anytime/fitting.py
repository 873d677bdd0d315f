"""The public entry to anytime ordering."""

from typing import Any

from jaxsel._core.checks import (
    check_always_and_exclude,
    check_costs,
    check_option,
    check_ridge,
    check_scalar,
    clip_size,
)
from jaxsel._core.memory import require_memory
from jaxsel.anytime.least_squares import LeastSquaresOrdering, path_of
from jaxsel.anytime.ordering import RULES, Market
from jaxsel.anytime.path import Path
from jaxsel.linalg.driver import Progress, run
from jaxsel.linalg.groups import group_layout
from jaxsel.linalg.matrix import as_matrix
from jaxsel.linalg.routes import take_route
from jaxsel.linalg.views import gram_view


def fit(
    X: Any,
    y: Any,
    *,
    groups: Any = None,
    costs: Any = None,
    rule: str = "fr",
    max_steps: int | None = None,
    ridge: Any = 0.0,
    fit_intercept: bool = True,
    weights: Any = None,
    always: Any = None,
    exclude: Any = None,
    cost_exponent: Any = 1.0,
    first_cost: Any = 0.0,
    route: str = "auto",
    progress: Progress | None = None,
) -> Path:
    """DOC"""
    check_option("rule", rule, RULES)
    matrix = as_matrix(X)
    (n, p), dtype = matrix.shape, matrix.dtype
    layout = group_layout(groups, p)
    always, exclude, max_always = check_always_and_exclude(always, exclude, p)
    if max_steps is not None:
        max_steps = clip_size("max_steps", max_steps, layout.count, "groups")
    market = Market(
        groups=layout,
        costs=check_costs(costs, layout.count, dtype),
        cost_exponent=check_scalar("cost_exponent", cost_exponent, dtype),
        first_cost=check_scalar("first_cost", first_cost, dtype),
        always=always,
        exclude=exclude,
        rule=rule,
        max_steps=min(n, layout.count) if max_steps is None else max_steps,
        max_always=max_always,
    )
    ridge = check_ridge(ridge, dtype)
    capacity = max(min(layout.most_columns(market.max_steps) + max_always, n, p), 1)
    view = gram_view(matrix, y, weights=weights, fit_intercept=fit_intercept)
    n_targets = len(view.targets.mean)
    require_memory(
        capacity * (p * (1.0 + (ridge is not None)) + 3.0 * (market.max_steps + 1) * n_targets),
        dtype,
        f"A path of {market.max_steps} steps over {p} columns",
        "set max_steps (or an estimator's budget)",
    )
    method = LeastSquaresOrdering(
        view=take_route(view, route, capacity), market=market, ridge=ridge, capacity=capacity
    )
    return path_of(run(method, progress=progress), view, market.costs, ridge)
