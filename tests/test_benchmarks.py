import json

import pytest

from benchmarks import compare
from benchmarks.__main__ import main


@pytest.mark.slow
def test_a_small_run_checks_its_answers_and_becomes_a_table(tmp_path, capsys):
    file, picture = tmp_path / "run.json", tmp_path / "run.png"
    assert main(["omp-tall", "--size", "small", "--dtype", "float32", "--out", str(file)]) == 0
    results = json.loads(file.read_text())
    record = results["workloads"]["omp-tall"]
    assert record["peers"]["scikit-learn"]["as_good"]
    assert record["against_cpu_float64"]["same_support"]

    record["peers"]["scikit-learn"]["as_good"] = False
    record["peers"]["absent"] = {"skipped": "not installed"}
    text = compare.describe(results)
    assert "does not count" in text and "absent skipped" in text and "x (1" not in text

    (other := tmp_path / "other.json").write_text(json.dumps(results))
    compare.main([str(file), str(other), "--plot", str(picture)])
    assert "| Workload | run (" in capsys.readouterr().out and picture.stat().st_size
