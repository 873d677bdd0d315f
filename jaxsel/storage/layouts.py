"""How each kind of object is taken apart into stored fields, and built again from them."""

from collections.abc import Mapping
from typing import Any

from sklearn.base import clone

from jaxsel.estimators import conventions
from jaxsel.estimators._inputs.features import as_mask
from jaxsel.estimators._inputs.names import Keyed
from jaxsel.estimators._inputs.table import Table
from jaxsel.estimators.base import Estimator

Fields = dict[str, Any]

_BY_LABEL = {"costs", "setup_costs", "prior", "misclassification", "class_weight"}


class Layout:
    """A class with its stored fields: ``"name"``, or ``"stored=today's"`` where those differ."""

    def __init__(self, kind: type, fields: str = "") -> None:
        self.kind = kind
        self.fields = {own.split("=")[0]: own.split("=")[-1] for own in fields.split()}

    def take_apart(self, value: Any) -> tuple[Fields, Fields]:
        """Return the constructor's arguments and the later attributes, by their stored names."""
        return {stored: getattr(value, own) for stored, own in self.fields.items()}, {}

    def build(self, arguments: Fields, state: Fields) -> object:
        """Undo `take_apart`."""
        return self.kind(**{self.fields[stored]: value for stored, value in arguments.items()})


class SplitterLayout(Layout):
    """One of scikit-learn's splitters, by its public arguments."""

    def take_apart(self, value: object) -> tuple[Fields, Fields]:
        return conventions.splitter_arguments(value), {}

    def build(self, arguments: Fields, state: Fields) -> object:
        return self.kind(**arguments)


class EstimatorLayout(Layout):
    """An estimator: its parameters under their public names, and its fitted fields.

    Attributes that a user has added go under ``extras``.
    """

    def __init__(self, kind: type, fields: str) -> None:
        shared = "table=table_ n_features_in_ feature_names_in_ support_ stop_reason_"
        super().__init__(kind, f"{shared} output={conventions.OUTPUT_SETTING} {fields}")

    def take_apart(self, value: Estimator) -> tuple[Fields, Fields]:
        arguments, held = value.get_params(deep=False), vars(value)
        if hasattr(model := arguments.get("model"), "fit"):
            raise TypeError(
                f"the model of this {type(value).__name__} is a {type(model).__name__}, whose "
                "fitted clones a saved file cannot hold; use pickle for this model."
            )
        state = {stored: held[own] for stored, own in self.fields.items() if own in held}
        known = {*arguments, *self.fields.values(), *conventions.PIPELINE_SETTINGS, "_fitted_names"}
        if extras := {name: own for name, own in held.items() if name not in known}:
            state["extras"] = extras
        return _without_pandas(arguments, held.get("table_")), state

    def build(self, arguments: Fields, state: Fields) -> Estimator:
        model = self.kind(**arguments)
        vars(model).update(state.pop("extras", {}))
        fitted = {self.fields[stored]: value for stored, value in state.items()}
        vars(model).update(fitted, _fitted_names=frozenset(fitted) - {conventions.OUTPUT_SETTING})
        return model


def _without_pandas(arguments: Mapping[str, Any], table: Table | None) -> Fields:
    """Keep what the labels of a series or a frame mean, since loading does not import pandas."""
    plain = dict(arguments)
    for name in _BY_LABEL & plain.keys():
        plain[name] = _by_label(plain[name])
    if isinstance(setups := plain.get("setups"), Keyed):
        plain["setups"] = {name: _members(setups[name], table) for name in setups.keys()}  # noqa: SIM118
    if table is not None:
        features = table.features
        if hasattr(plain.get("groups"), "to_dict"):
            plain["groups"] = features.labels[features.of_column].tolist()
        for name, mask in {"always": features.always, "exclude": features.exclude}.items():
            if hasattr(plain.get(name), "to_dict") and plain[name].dtype == bool:
                plain[name] = mask.tolist()
    if "estimator" in plain:
        inner = clone(plain["estimator"])
        plain["estimator"] = inner.set_params(**_without_pandas(inner.get_params(False), table))
    return plain


def _members(listed: Any, table: Table | None) -> Any:
    """Put a mask by column name in the columns' order. Any other series stands for its values."""
    if table is None or not hasattr(listed, "keys"):
        return listed
    mask = as_mask("setups", listed, table.encoding.names, table.encoding.n_columns)
    return listed if mask is None else mask.tolist()


def _by_label(given: Any) -> Any:
    if not isinstance(given, Keyed):
        return given.to_numpy() if hasattr(given, "columns") else given  # polars has no row labels
    rows = getattr(given, "T", given)  # a frame's keys are its columns
    return {label: _by_label(rows[label]) for label in rows.keys()}  # noqa: SIM118
