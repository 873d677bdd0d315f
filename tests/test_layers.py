"""Imports run one way, and importing the kernels has no side effects."""

import ast
import graphlib
import pathlib
import subprocess
import sys

import jaxsel

ROOT = pathlib.Path(__file__).parents[1]
FAMILIES = ["anytime", "boosting", "etana", "foba"]
LAYERS = [
    ["_core"],
    ["_models"],
    ["tables"],
    ["storage"],
    ["serving"],
    ["_data"],
    ["linalg"],
    ["solvers"],
]
LAYERS += [
    ["selection"],
    ["losses"],
    ["fitters"],
    FAMILIES,
    ["structured", "prefixes"],
    ["estimators"],
]
LAYERS += [["model_selection"], ["plot"], ["__main__"]]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
FILES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): file
    for file in ROOT.glob("jaxsel/**/*.py")
}
UNSTABLE = ("jax._src", "jax.config", "jax.core", "jax.custom_batching", "jax.experimental")
UNSTABLE += ("jax.extend", "jax.interpreters")


def imported_names(source, package):
    """Yield the full name of all that is imported, at any indentation, unless only for types."""
    tree = ast.parse(source)
    tree.body = [own for own in tree.body if "TYPE_CHECKING" not in ast.unparse(own).split("\n")[0]]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = [package.rsplit(".", node.level - 1)[0]] if node.level else []
            base += [node.module] if node.module else []
            yield from (".".join([*base, alias.name]) for alias in node.names)


def module_of(name):
    """Return the module of the package that a name comes from; for others, the library."""
    if name.removeprefix("jaxsel.") in jaxsel.__all__:  # the root hands these out lazily
        return getattr(jaxsel, name.removeprefix("jaxsel.")).__module__
    while name not in FILES and "." in name:
        name = name.rpartition(".")[0]
    return name


def names_in(module):
    file = FILES[module]
    package = ".".join(file.parent.relative_to(ROOT).parts)
    return set(imported_names(file.read_text(), package))


def imports():
    """Map each module to those that it imports. The root, which is lazy, is left out."""
    return {module: set(map(module_of, names_in(module))) for module in FILES if module != "jaxsel"}


def layer_of(module):
    return module.split(".")[1]


def test_every_form_of_import_is_seen():
    source = """
import sklearn.base
from jaxsel import foba, PathCV
from .. import boosting
def later():
    from jaxsel.linalg.groups import Groups
"""
    found = set(map(module_of, imported_names(source, "jaxsel.etana")))
    modules = {"jaxsel.foba", "jaxsel.boosting", "jaxsel.linalg.groups", jaxsel.PathCV.__module__}
    assert found == {"sklearn", *modules}


def test_imports_run_down_the_layers():
    upward = [
        (module, other)
        for module, others in imports().items()
        for other in others
        if other.startswith("jaxsel.")
        and layer_of(other) != layer_of(module)
        and DEPTH[layer_of(other)] >= DEPTH[layer_of(module)]
    ]
    assert upward == []


def test_kernels_import_neither_the_root_nor_an_estimator_library():
    for module, others in imports().items():
        if DEPTH[layer_of(module)] < DEPTH["prefixes"]:
            assert not others & {"jaxsel", "sklearn", "matplotlib"}, module


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: others - {module} for module, others in imports().items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)


def test_one_file_leans_on_the_internals_of_jax():
    def leans(module):
        nodes = ast.walk(ast.parse(FILES[module].read_text()))
        used = {ast.unparse(node) for node in nodes if isinstance(node, ast.Attribute)}
        return any(name.startswith(UNSTABLE) for name in used | names_in(module))

    # `arrays` asks only whether a value is a tracer, and must do so without importing JAX.
    assert set(filter(leans, FILES)) == {"jaxsel._core.arrays", "jaxsel._core.jax_internals"}


def test_importing_the_kernels_loads_no_estimator_library_and_changes_no_setting():
    script = f"""
import sys, jax
before = dict(jax.config.values)
from jaxsel import linalg, losses, {", ".join(FAMILIES)}
assert not {{"sklearn", "matplotlib"}} & sys.modules.keys()
assert all(jax.config.values[name] == value for name, value in before.items())
"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=ROOT)
