"""How each kind of object is taken apart into stored fields, and built again from them."""

import dataclasses
import inspect
import pkgutil
import types
from collections.abc import Mapping
from typing import Any

from jaxsel.tables.features import as_mask
from jaxsel.tables.names import Keyed
from jaxsel.tables.table import Table

Fields = dict[str, Any]

# Where scikit-learn keeps an estimator's `set_output` choice; then its routing requests and a
# callback's context, which belong to the pipeline around it. A file holds only the first.
OUTPUT_SETTING = "_sklearn_output_config"
PIPELINE_SETTINGS = ("_metadata_request", "_parent_callback_ctx")

_BY_LABEL = {"costs", "setup_costs", "prior", "misclassification", "class_weight", "signs"}
_WITHOUT_JAX = ("jaxsel._models.", "jaxsel.tables.")


class Layout:
    """A class, as ``"module:name"``, with its fields: ``"name"``, or ``"stored=today's"``."""

    def __init__(self, home: str, fields: str = "") -> None:
        self.home = f"jaxsel.{home}"
        self.fields = {own.split("=")[0]: own.split("=")[-1] for own in fields.split()}

    @property
    def kind(self) -> type:
        """The class, which is imported now."""
        return pkgutil.resolve_name(self.home)

    def describes(self, kind: type) -> bool:
        """Tell whether this is the layout of just that class."""
        return self.home.endswith(f":{kind.__name__}") and self.kind is kind

    def take_apart(self, value: Any) -> tuple[Fields, Fields]:
        """Return the constructor's arguments and the later attributes, by their stored names."""
        return {stored: getattr(value, own) for stored, own in self.fields.items()}, {}

    def build(self, arguments: Fields, state: Fields) -> object:
        """Undo `take_apart`."""
        return self.kind(**self._renamed(arguments))

    def serve(self, arguments: Fields, state: Fields) -> object:
        """Build it without JAX or scikit-learn; of a class that needs them, only the fields."""
        if self.home.startswith(_WITHOUT_JAX):
            return self.build(arguments, state)
        return types.SimpleNamespace(**self._renamed(arguments))

    def _renamed(self, stored: Fields) -> Fields:
        return {self.fields[name]: value for name, value in stored.items()}


class LossLayout(Layout):
    """Any public loss of `jaxsel.losses`, by its own fields."""

    def __init__(self, name: str) -> None:
        super().__init__(f"losses:{name}")
        self.name = name

    @property
    def kind(self) -> type:
        if self.name not in self._losses():
            raise KeyError(self.name)
        return super().kind

    def describes(self, kind: type) -> bool:
        return self.name in self._losses() and super().describes(kind)

    def take_apart(self, value: Any) -> tuple[Fields, Fields]:
        return {own.name: getattr(value, own.name) for own in dataclasses.fields(value)}, {}

    def _renamed(self, stored: Fields) -> Fields:
        return stored

    @staticmethod
    def _losses() -> list[str]:
        module = pkgutil.resolve_name("jaxsel.losses")
        return [name for name in module.__all__ if dataclasses.is_dataclass(getattr(module, name))]


class SplitterLayout(Layout):
    """One of scikit-learn's splitters, by its public arguments."""

    def __init__(self, name: str) -> None:
        self.home = f"sklearn.model_selection:{name}"

    def take_apart(self, value: object) -> tuple[Fields, Fields]:
        known = vars(value).get("cvargs", {}) | vars(value)  # where repeated splitters keep some
        return {name: known[name] for name in inspect.signature(type(value)).parameters}, {}

    def _renamed(self, stored: Fields) -> Fields:
        return stored


class EstimatorLayout(Layout):
    """An estimator: its parameters under their public names, and its fitted fields.

    Its ``predictor`` is the class of `jaxsel.serving` that it inherits. Attributes that a user has
    added go under ``extras``.
    """

    def __init__(self, name: str, predictor: str, fields: str) -> None:
        shared = "table=table_ n_features_in_ feature_names_in_ support_ stop_reason_"
        super().__init__(name, f"{shared} output={OUTPUT_SETTING} {fields}")
        self.home, self.predictor = f"jaxsel:{name}", f"jaxsel.serving.{predictor}"

    def take_apart(self, value: Any) -> tuple[Fields, Fields]:
        arguments, held = value.get_params(deep=False), vars(value)
        if hasattr(model := arguments.get("model"), "fit"):
            raise TypeError(
                f"the model of this {type(value).__name__} is a {type(model).__name__}, whose "
                "fitted clones a saved file cannot hold; use pickle for this model."
            )
        state = {stored: held[own] for stored, own in self.fields.items() if own in held}
        known = {*arguments, *self.fields.values(), *PIPELINE_SETTINGS, "_fitted_names"}
        if extras := {name: own for name, own in held.items() if name not in known}:
            state["extras"] = extras
        return _without_pandas(arguments, held.get("table_")), state

    def build(self, arguments: Fields, state: Fields) -> object:
        return self._with_state(self.kind(**arguments), state)

    def serve(self, arguments: Fields, state: Fields) -> object:
        return self._with_state(pkgutil.resolve_name(self.predictor)(), state)

    def _with_state(self, model: object, state: Fields) -> object:
        vars(model).update(state.pop("extras", {}))
        fitted = self._renamed(state)
        vars(model).update(fitted, _fitted_names=frozenset(fitted) - {OUTPUT_SETTING})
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
        inner = plain["estimator"]
        plain["estimator"] = type(inner)(**_without_pandas(inner.get_params(deep=False), table))
        if output := vars(inner).get(OUTPUT_SETTING):
            plain["estimator"].set_output(**output)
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
