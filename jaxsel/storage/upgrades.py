"""From each earlier format to the next, on the JSON tree, before any object is built.

A function here describes a format that has been released, so it never changes.
"""

from collections.abc import Callable

from jaxsel.storage.nodes import Node
from jaxsel.storage.schema import VERSION

Fields = dict[str, Node]
Upgrade = Callable[[str, Fields, Fields], Node]


def upgrade(node: Node, version: int) -> Node:
    """Return a file's tree as today's format has it."""
    for step in range(version, VERSION):
        node = _map_objects(UPGRADES[step], node)
    return node


def _map_objects(change: Upgrade, node: Node) -> Node:
    """Apply a change to every object of a tree, innermost first."""
    match node:
        case ["object", str(name), dict(arguments), dict(state)]:
            return change(name, _map_objects(change, arguments), _map_objects(change, state))
        case dict():
            return {key: _map_objects(change, own) for key, own in node.items()}
        case list():
            return [_map_objects(change, own) for own in node]
    return node


# Format 1 held all of an estimator's attributes under their Python names. These are jaxsel's own.
_FITTED_IN_1 = """
    n_features_in_ feature_names_in_
    support_ stop_reason_ path_ policy_ order_ cumulative_cost_ coef_ intercept_ transitions_
    precision_ covariance_ location_ edges_ best_step_ method_ criterion_path_ df_path_ solver_
    points_ losses_ best_index_ best_params_ best_estimator_ frequency_ false_selection_bound_
""".split()  # noqa: SIM905


def _from_1(name: str, arguments: Fields, state: Fields) -> Node:
    """Gather ETANA's naive Bayes model, and an estimator's description of its table."""
    if name == "etana.Plan":
        model = {key: arguments.pop(key) for key in ("edges", "likelihood", "missing", "prior")}
        arguments["model"] = ["object", "etana.NaiveBayes", model, {}]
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


def _from_2(name: str, arguments: Fields, state: Fields) -> Node:
    """Keep an object as it is: what format 3 adds to it has a default."""
    return ["object", name, arguments, state]


UPGRADES: dict[int, Upgrade] = {1: _from_1, 2: _from_2}
