"""From each earlier format to the next, on the JSON tree, before any object is built.

A function here describes a format that has been released, so it never changes.
"""

from collections.abc import Callable

import numpy as np

from jaxsel.storage.nodes import Node
from jaxsel.storage.schema import VERSION

Fields = dict[str, Node]


class Arrays:
    """A file's arrays, which a step may read and add to."""

    def __init__(self, held: dict[str, np.ndarray]) -> None:
        self._held = held

    def __getitem__(self, node: Node) -> np.ndarray:
        return self._held[node[1]]

    def add(self, array: np.ndarray) -> Node:
        """Keep a new array, and return its node."""
        self._held[key := f"upgraded{len(self._held)}"] = array
        return ["array", key]


Upgrade = Callable[[str, Fields, Fields, Arrays], Node]


def upgrade(node: Node, version: int, arrays: dict[str, np.ndarray]) -> Node:
    """Return a file's tree as today's format has it. Its ``arrays`` may gain some."""
    for step in range(version, VERSION):
        node = _map_objects(UPGRADES[step], node, Arrays(arrays))
    return node


def _map_objects(change: Upgrade, node: Node, arrays: Arrays) -> Node:
    """Apply a change to every object of a tree, innermost first."""
    match node:
        case ["object", str(name), dict(arguments), dict(state)]:
            arguments, state = _map_objects(change, [arguments, state], arrays)
            return change(name, arguments, state, arrays)
        case dict():
            return {key: _map_objects(change, own, arrays) for key, own in node.items()}
        case list():
            return [_map_objects(change, own, arrays) for own in node]
    return node


# Format 1 held all of an estimator's attributes under their Python names. These are jaxsel's own.
_FITTED_IN_1 = """
    n_features_in_ feature_names_in_
    support_ stop_reason_ path_ policy_ order_ cumulative_cost_ coef_ intercept_ transitions_
    precision_ covariance_ location_ edges_ best_step_ method_ criterion_path_ df_path_ solver_
    points_ losses_ best_index_ best_params_ best_estimator_ frequency_ false_selection_bound_
""".split()  # noqa: SIM905


def _from_1(name: str, arguments: Fields, state: Fields, arrays: Arrays) -> Node:
    """Gather ETANA's naive Bayes model, and an estimator's description of its table."""
    if name == "etana.Plan":
        model = {key: arguments.pop(key) for key in ("edges", "likelihood", "missing", "prior")}
        arguments["model"] = ["object", "etana.NaiveBayes", model, {}]
    if name == "ETANAClassifier":
        arguments["model"] = "naive_bayes"
    if name == "FoBaCRF":
        arguments["fit_intercept"] = False
    fitted = {key: state.pop(key) for key in _FITTED_IN_1 if key in state}
    if "_sklearn_output_config" in state:
        fitted["output"] = state.pop("_sklearn_output_config")
    classes = state.pop("classes_", None)
    if "_encoding" in state:
        table: Fields = {"encoding": state.pop("_encoding"), "features": state.pop("_features")}
        table |= {"classes": classes, "coded": "ETANA" in name}
        columns = table["encoding"][2]
        columns["takes_gaps"] = table["coded"] or columns["fill"] is not None
        fitted["table"] = ["object", "Table", table, {}]
        fitted |= {key: arguments[key] for key in ("budget", "step") if key in arguments}
        if "budget" in arguments:
            fitted["budgeted"] = arguments["budget"] is not None
    if "stop_reason_" in fitted:
        fitted |= {f"{k}_": arguments[k] for k in ("criterion", "threshold") if k in arguments}
    if "_reader" in state:  # model selection kept a half-fitted copy of its estimator, to read X
        reader = state.pop("_reader")[3]
        fitted |= {key: reader[key] for key in ("table", "budgeted") if key in reader}
    if state:
        fitted["extras"] = ["dict", list(state), list(state.values())]
    return ["object", name, arguments, fitted]


def _from_2(name: str, arguments: Fields, state: Fields, arrays: Arrays) -> Node:
    """Give an estimator what format 2 left to be worked out when it was used."""
    if name.startswith("Anytime") and arguments.get("model") == "additive":
        ridge = arguments["ridge"]  # 0 stood for the curves' default
        is_zero = (arrays[ridge] if isinstance(ridge, list) else ridge) == 0
        arguments["ridge"] = None if is_zero else ridge
    if name == "etana.EitherRule":  # it held a blank rule beside the one in use
        return arguments["grid" if arrays[arguments["on_grid"]] else "points"]
    if name == "etana.KernelModel":
        return _cells_of_rows(arguments, arrays)
    if name == "etana.KernelAdaptiveRule":
        name = "etana.RowRule"
    if "cumulative_cost_" in state and "prices" not in state:
        state["prices"] = _prices_of_order(state, arrays)
    if name in ("AnytimeRegressor", "FoBaRegressor") and "path_" in state:
        links = {"Poisson": "log", "Logistic": "logit", "Multinomial": "softmax"}
        state["link"] = links.get(state["path_"][2]["family"][1].split(".")[1], "identity")
    if name.startswith("SparseBoost") and "path_" in state:
        state["last_step"] = arrays[state["path_"][2]["order"]].shape[-1]
        if name == "SparseBoostClassifier":
            state["links"] = _links_of_least_squares(state["path_"][2], arrays)
    return ["object", name, arguments, state]


def _cells_of_rows(model: Fields, arrays: Arrays) -> Node:
    """Turn the kernel model into cells of one row each, laid out class by class."""
    labels, weights, prior = (arrays[model[key]] for key in ("labels", "weights", "prior"))
    log_kernels, slots = arrays[model["log_kernels"]], model["slots"][2]
    members = [np.flatnonzero((labels == i) & (weights > 0)) for i in range(len(prior))]
    rows = np.full((len(prior), max(map(len, members))), -1)
    for i, own in enumerate(members):
        rows[i, : len(own)] = own

    # A column without a kernel is no evidence, as a missing value is.
    has_kernel, missing = log_kernels.any(axis=(1, 2), keepdims=True), log_kernels.shape[1] - 1
    slots["of_bin"] = arrays.add(
        np.where(has_kernel, arrays[slots["of_bin"]][:, None], missing)[:, 0]
    )
    stored = arrays[model["stored"]][:, rows].swapaxes(0, 1)
    kernels = np.exp(log_kernels)[None]
    parts = {
        "likelihood": np.take_along_axis(kernels, stored[:, :, None].astype(int), axis=3),
        "mass": np.where(rows >= 0, weights[rows], 0),
        "bandwidth": np.zeros((), prior.dtype),  # each column had its own
        "calibration": np.zeros((0, 2), prior.dtype),
        "stored": stored,
    }
    fields = {
        key: arrays.add(np.ascontiguousarray(own).reshape(own.shape)) for key, own in parts.items()
    }
    return [
        "object",
        "etana.RowCells",
        fields | {key: model[key] for key in ("slots", "prior")},
        {},
    ]


def _links_of_least_squares(path: Fields, arrays: Arrays) -> Node:
    """Return the links of a classifier whose scores were its boosted fits less 1/2, at any step."""
    t, dtype = arrays[path["best_step"]].size, arrays[path["rss"]].dtype
    matrix = np.vstack([np.eye(t), np.full(t, -0.5)]).astype(dtype)
    links = {"steps": arrays.add(np.zeros(1, int)), "matrices": arrays.add(np.stack([matrix] * 2))}
    return ["object", "boosting.Links", links | {"is_logistic": False}, {}]


def _prices_of_order(state: Fields, arrays: Arrays) -> Node:
    """Return a price list for a model first stored in format 1, which held only its order's."""
    path = state["path_"] if "path_" in state else state["policy_"][2]["plan"]
    charges = np.diff(arrays[state["cumulative_cost_"]])
    groups = arrays[state["table"][2]["features"][2]["of_column"]]
    costs = np.ones(groups.max() + 1, charges.dtype)
    costs[arrays[path[2]["order"]][: len(charges)]] = charges
    parts = {"costs": costs, "needs": np.zeros((len(costs), 0), bool), "setup_costs": costs[:0]}
    return ["object", "Prices", {key: arrays.add(own) for key, own in parts.items()}, {}]


UPGRADES: dict[int, Upgrade] = {1: _from_1, 2: _from_2}
