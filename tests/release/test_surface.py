"""Whatever a release made public stays: names, parameters, defaults and documented attributes."""

import copy
import json
import pathlib

import pytest

from tests.release.surface import surface

SNAPSHOTS = sorted(pathlib.Path(__file__).parent.glob("*.json"))


# Defaults that gave wrong results on ordinary tables. The released values keep their meaning.
CORRECTED = {
    "jaxsel.AnytimeClassifier: the default of ridge was 0.0001",
    "jaxsel.AnytimeClassifier: the default of rule was 'omp'",
    "jaxsel.AnytimeRegressor: the default of ridge was 0.0",
    "jaxsel.AnytimeRegressor: the default of rule was 'fr'",
    "jaxsel.FoBaClassifier: the default of ridge was 0.0001",
    "jaxsel.FoBaClassifier: the default of rule was 'gradient'",
    "jaxsel.FoBaCovariance: the default of rule was 'gradient'",
    "jaxsel.FoBaRegressor: the default of rule was 'gradient'",
    "jaxsel.SparseBoostClassifier: the default of criterion was 'bic'",
    "jaxsel.SparseBoostClassifier: the default of n_steps was 1000",
    "jaxsel.SparseBoostRegressor: the default of criterion was 'gmdl'",
    "jaxsel.SparseBoostRegressor: the default of n_steps was 1000",
    "jaxsel.ETANAClassifier: the default of binning was 'quantile'",
    "jaxsel.FETANAClassifier: the default of binning was 'quantile'",
    "jaxsel.etana.fit: the default of binning was 'quantile'",
    "jaxsel.etana.fit_thresholds: the default of binning was 'quantile'",
    *(
        f"jaxsel.{name}: the default of {option}"
        for name in ("ETANAClassifier", "etana.fit")
        for option in ("model was 'naive_bayes'", "order was 'greedy'", "bins was 8")
    ),
    "jaxsel.foba.fit: the default of rule was 'gradient'",
    "jaxsel.anytime.fit_relaxed: the default of ridge was 0.0",  # as None is, for least squares
}
# Each has its upgrade step in the changelog.
REMOVED = {
    f"jaxsel.{name}.next_feature is gone"
    for name in ("AnytimeRegressor", "AnytimeClassifier", "ETANAClassifier", "FETANAClassifier")
}
REMOVED.add("jaxsel.etana.Policy.read_on is gone")


def broken_calls(where, released, current):
    """Yield each way in which a call that was valid would now fail or mean something else."""
    for name, (kind, default) in released.items():
        if name not in current:
            yield f"{where} lost the parameter {name}"
            continue
        if current[name][0] != kind:
            yield f"{where}: {name} was {kind}"
        elif kind == "POSITIONAL_OR_KEYWORD" and [*current].index(name) != [*released].index(name):
            yield f"{where}: {name} moved"
        if default not in ("required", current[name][1]):
            yield f"{where}: the default of {name} was {default}"
    for name, (kind, default) in current.items():
        if name not in released and default == "required" and not kind.startswith("VAR"):
            yield f"{where} now requires {name}"


def losses(released, current):
    for name, was in released.items():
        if (now := current.get(name)) is None:
            yield f"{name} is gone"
            continue
        yield from broken_calls(name, was.get("parameters", {}), now.get("parameters", {}))
        for value in was.get("values", {}).items() - now.get("values", {}).items():
            yield f"{name} lost the value {value}"
        for attribute in set(was.get("attributes", ())) - set(now.get("attributes", ())):
            yield f"{name} no longer documents {attribute}"
        for member, arguments in was.get("members", {}).items():
            if member not in now["members"]:
                yield f"{name}.{member} is gone"
            elif arguments is not None:
                yield from broken_calls(f"{name}.{member}", arguments, now["members"][member] or {})


@pytest.mark.parametrize("snapshot", SNAPSHOTS, ids=lambda file: file.stem)
def test_nothing_released_is_lost(snapshot):
    assert set(losses(json.loads(snapshot.read_text()), surface())) - CORRECTED - REMOVED == set()


@pytest.mark.parametrize(
    ("damage", "report"),
    [
        (lambda s: s.pop("jaxsel.save"), "jaxsel.save is gone"),
        (lambda s: s["jaxsel.foba.fit"]["parameters"].pop("tol"), "lost the parameter tol"),
        (lambda s: s["jaxsel.foba.fit"]["parameters"]["tol"].__setitem__(1, "0"), "default of tol"),
        (lambda s: s["jaxsel.PathCV"]["attributes"].remove("points_"), "documents points_"),
        (lambda s: s["jaxsel.PathCV"]["members"].pop("score"), "score is gone"),
        (lambda s: s["jaxsel.Status"]["values"].update(NO_GAIN=7), "lost the value"),
    ],
)
def test_a_loss_is_noticed(damage, report):
    damaged = copy.deepcopy(released := surface())
    damage(damaged)
    (found,) = losses(released, damaged)
    assert report in found
