"""Run the code of each notebook, top to bottom."""

import json
import pathlib

import matplotlib
import pytest
from matplotlib import pyplot

matplotlib.use("agg")


@pytest.mark.parametrize(
    "file", sorted(pathlib.Path(__file__).parent.glob("*.ipynb")), ids=lambda f: f.stem
)
@pytest.mark.slow
def test_notebook_runs_and_draws(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyplot.close("all")
    namespace = {}
    for number, cell in enumerate(json.loads(file.read_text())["cells"]):
        if cell["cell_type"] == "code":
            exec(compile("".join(cell["source"]), f"{file.name}, cell {number}", "exec"), namespace)
    assert pyplot.get_fignums()
