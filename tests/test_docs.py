"""The README and the docs: examples run, links lead somewhere, and the API page is complete."""

import importlib
import pathlib
import pkgutil
import re

import jax
import matplotlib
import pytest

import jaxsel
from jaxsel.__main__ import main

matplotlib.use("agg")
ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MODULES = ["anytime", "boosting", "etana", "foba", "linalg", "losses", "plot", "serving"]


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


def test_links_lead_somewhere():
    for page in PAGES:
        for link in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page.name} links to {link}"


def test_every_public_name_is_documented():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs/api.md").read_text()))
    for module in (jaxsel, *(importlib.import_module(f"jaxsel.{name}") for name in MODULES)):
        assert set(module.__all__) - listed == set()
        assert all(getattr(module, name).__doc__ for name in module.__all__)


def test_the_demo_shows_all_four_families(capsys):
    main()
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("illustrative", "Anytime", "FoBa", "boosting", "ETANA"))


def test_the_paths_in_the_map_of_the_papers_exist():
    page = ROOT / "docs/papers.md"
    if not page.exists():
        pytest.skip("there is no docs/papers.md")
    paths = set(re.findall(r"`(jaxsel(?:\.\w+)+)", page.read_text()))
    assert paths
    for path in sorted(paths):
        pkgutil.resolve_name(path)
