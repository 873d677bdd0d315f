import json
import pathlib
import subprocess
import sys
import types

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import checks, compare
from benchmarks.__main__ import main, parse
from benchmarks.kernels import Kernel
from benchmarks.measure import all_workloads
from benchmarks.verdicts import failures, judge
from jaxsel import Status


@pytest.mark.slow
def test_a_run_out_of_time_fails_and_says_so_in_its_file(tmp_path):
    file = tmp_path / "run.json"
    assert main(["omp-tall", "--size", "small", "--minutes", "1e-6", "--out", str(file)]) == 1
    assert "out of time" in json.loads(file.read_text())["workloads"]["omp-tall"]["fit_failed"]


@pytest.mark.parametrize(("loss", "is_wrong"), [(1.001, False), (1.02, True), (float("nan"), True)])
def test_another_loss_is_a_failure_but_other_features_are_not(loss, is_wrong):
    exact = {"loss": 1.0, "support": [0], "criterion": 0.0}
    judge(record := exact | {"loss": loss, "support": [1], "peers": {}, "cpu_float64": exact})
    assert not record["against_cpu_float64"]["same_support"]
    assert any(failures({"workloads": {"job": record}})) == is_wrong


def test_a_kernel_that_is_wrong_in_float32_fails_its_check(monkeypatch):
    def fit(X, y, weights):
        y = jnp.asarray(y)
        return types.SimpleNamespace(fitted=(y + 1e7) - 1e7, status=np.array(Status.COMPLETE))

    kernel = Kernel("cancels", fit, lambda result, X: result.fitted)
    monkeypatch.setitem(checks.KERNELS, "cancels", kernel)
    assert "off by" in checks.check("cancels", "float32")["failed"]
    assert "failed" not in checks.check("cancels", "float64")


def test_a_tpu_gets_one_process_and_float32():
    options = parse(["--device", "tpu", "--size", "accelerator"], [])
    assert (options.jobs, options.dtype, options.minutes) == (1, "float32", 60)
    for refused in (["--jobs", "2"], ["--dtype", "float64"]):
        with pytest.raises(SystemExit):
            parse(["--device", "tpu", *refused], [])


@pytest.mark.exhaustive
def test_a_random_kernel_is_checked_in_the_dtype_asked_for():
    record = checks.check("etana-thresholds", "float32")
    assert record["dtype"] == "float32" and "failed" not in record


@pytest.mark.exhaustive
def test_the_process_that_starts_the_jobs_takes_no_device_and_needs_no_tests():
    script = """
import sys, jax
jax.config.update("jax_platforms", "none")  # so that starting any backend is an error
import benchmarks.__main__, benchmarks.checks
benchmarks.measure.all_workloads()
assert "tests" not in sys.modules
"""
    subprocess.run(
        [sys.executable, "-c", script], check=True, cwd=pathlib.Path(__file__).parents[1]
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["omp-wide", "cv"])
def test_wrong_coefficients_on_the_right_features_show_in_the_loss(name):
    workload = all_workloads()[name]
    fit = workload.build(np.float64, **workload.shapes["small"]).fit
    right = fit.answer(model := fit.run())
    inner = getattr(model, "best_estimator_", model)
    inner.path_ = inner.path_.replace(coef=0.5 * inner.path_.coef)
    assert fit.answer(model).support == right.support
    assert fit.answer(model).loss > 1.1 * right.loss


def test_runs_side_by_side_show_ratios_dtypes_and_kernels():
    def run(dtype, seconds, kernel, n=9):
        record = {"dtype": dtype, "seconds": seconds, "kernel_seconds": kernel, "shape": {"n": n}}
        return {"workloads": {"job": record}}

    runs = {"a": run("float64", 6.0, 4.0), "b": run("float32", 2.0, 0.5)}
    text = compare.side_by_side(runs | {"c": run("float32", 1.0, 1.0, n=5)})
    assert "| b | float32 | 2 | 3x | 0.5 | 8x |" in text
    assert "| c | float32 | 1 | - | 1 | - |" in text


@pytest.mark.exhaustive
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
    assert "does not count" in text and "absent skipped" in text and "x |" not in text

    (other := tmp_path / "other.json").write_text(json.dumps(results))
    compare.main([str(file), str(other), "--plot", str(picture)])
    assert "| `omp-tall` | other (" in capsys.readouterr().out and picture.stat().st_size
