"""The manual's examples run, and its names exist. `make docs` checks links, and runs notebooks."""

import doctest
import importlib
import inspect
import pathlib
import pkgutil
import re
import runpy

import jax
import matplotlib
import pytest

from jaxsel.__main__ import main

matplotlib.use("agg")
ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md"))]
PAGES += sorted(ROOT.glob("benchmarks/results/*.md"))
MODULES = ["anytime", "boosting", "etana", "foba", "linalg", "losses", "plot", "serving"]
# Names from scikit-learn, JAX and the environment.
OF_OTHERS = {"Pipeline", "cross_val_score", "cross_val_predict", "CI"}
OF_OTHERS |= {"num_processes", "process_id", "coordinator_address", "coordinator_bind_address"}


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda p: str(p.relative_to(ROOT))
)
@pytest.mark.slow
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": __name__}
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        for number, code in enumerate(examples(page)):
            exec(compile(code, f"{page.name}, example {number}", "exec"), namespace)


@pytest.mark.slow
def test_the_readme_shows_what_its_example_prints():
    with jax.enable_x64(False):
        failed, tried = doctest.testfile(str(ROOT / "README.md"), module_relative=False)
    assert tried and not failed


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda file: file.stem)
@pytest.mark.slow
def test_the_scripts_that_extend_jaxsel_pass_their_own_checks(script):
    with jax.enable_x64(False), jax.numpy_rank_promotion("allow"):
        runpy.run_path(str(script))


def prose(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def test_the_names_and_files_that_the_pages_mention_exist():
    files = [
        file for top in ("jaxsel", "tests", "benchmarks") for file in ROOT.glob(f"{top}/**/*.py")
    ]
    code = [file.read_text() for file in files if "tests" not in file.parts[len(ROOT.parts) :]]
    code += [example for page in PAGES for example in examples(page)]
    words, stale = set(re.findall(r"\w+", " ".join(code))) | OF_OTHERS, []
    for page in PAGES:
        for name in re.findall(r"`([\w./]+)(?:\(\))?`", prose(page)):
            if name.endswith(".py"):
                exists = any(file.as_posix().endswith(f"/{name}") for file in files)
            elif re.fullmatch(r"jaxsel(\.\w+)+", name):
                exists = resolves(name)
            else:
                exists = not re.fullmatch(r"[A-Z]\w+|\w+_\w*", name) or name in words
            stale += [] if exists else [(page.name, name)]
    assert not stale, str(stale)


def resolves(name):
    try:
        return pkgutil.resolve_name(name) is not None
    except (AttributeError, ImportError):
        return False


@pytest.mark.parametrize("module", ["jaxsel", *(f"jaxsel.{name}" for name in MODULES)])
def test_signatures_name_their_types_and_do_not_spell_them_out(module):
    module = importlib.import_module(module)
    for name in module.__all__:
        signature = str(inspect.signature(getattr(module, name)))
        assert not re.search(r"collections\.abc|jaxsel\._|numpy\._", signature), name


@pytest.mark.parametrize("module", ["anytime", "boosting", "etana", "foba"])
def test_a_kernels_docstring_names_every_parameter(module):
    module = importlib.import_module(f"jaxsel.{module}")
    for function in filter(inspect.isfunction, (getattr(module, name) for name in module.__all__)):
        words = set(re.findall(r"\w+", function.__doc__))
        assert set(inspect.signature(function).parameters) - words == set(), function.__name__


@pytest.mark.slow
def test_the_demo_shows_four_models_that_have_learnt(capsys):
    main()
    shown = capsys.readouterr().out
    by_budget = [float(score) for score in re.findall(r"(?m) \d+ +(-?\d\.\d+)$", shown)]
    assert by_budget[0] < 0.01 and by_budget[-1] > 0.35
    foba, boosting, etana = map(float, re.findall(r"held-out \w+ (\d\.\d+)", shown))
    assert min(foba, boosting) > 0.35 and etana > 0.9
