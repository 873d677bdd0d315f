"""Check every kernel, time jaxsel beside its peers, and write the results as JSON."""

import argparse
import importlib.metadata
import json
import os
import pathlib
import platform
import subprocess
import sys
import tempfile
import time

from benchmarks import compare
from benchmarks.jobs import Runner, environment
from benchmarks.measure import all_workloads
from benchmarks.timing import processor
from benchmarks.verdicts import failures
from benchmarks.workload import SIZES

_PROCESS_MINUTES = 60  # at accelerator size, for all processes together
_CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()


def parse(argv, names):
    names = ["checks", *names]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"by default all of: {', '.join(names)}")
    parser.add_argument("--device", choices=["cpu", "cuda", "tpu"], default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float64"], help="default: the workload's")
    parser.add_argument("--size", choices=SIZES, default="table")
    parser.add_argument("--peers", nargs="*", help="default: all; scikit-learn at accelerator size")
    parser.add_argument("--growth", action="store_true", help="also ten times the rows and columns")
    parser.add_argument("--minutes", type=float, help="a limit; at accelerator size, 60 / jobs")
    parser.add_argument("--jobs", type=int, help="processes; 1, or up to 8 at accelerator size")
    parser.add_argument("--out", type=pathlib.Path, help="default: benchmarks/results/*.json")
    parser.add_argument("--update", action="store_true", help="keep that file's other workloads")
    options = parser.parse_args(argv)
    for name in set(options.workloads) - set(names):
        parser.error(f"no workload is called {name}; choose from {', '.join(names)}")
    if options.device == "tpu":
        if options.dtype == "float64" or (options.jobs or 1) > 1:
            parser.error("a TPU has no float64, and serves one process at a time")
        options.dtype, options.jobs = "float32", 1
    if options.size == "accelerator":
        options.peers = ["scikit-learn"] if options.peers is None else options.peers
        options.jobs = options.jobs or max(min(_CORES // 2, 8), 1)
        options.minutes = options.minutes or _PROCESS_MINUTES / options.jobs
    options.jobs = max(options.jobs or 1, 1)
    default = f"{options.device}-{options.size}{'-' + options.dtype if options.dtype else ''}.json"
    options.out = options.out or pathlib.Path(__file__).parent / "results" / default
    options.workloads = options.workloads or names
    return options


def machine(device):
    command = [sys.executable, "-c", "import jax; print(jax.devices()[0].device_kind)"]
    done = subprocess.run(command, env=environment(device), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"JAX cannot use the device {device}:\n{done.stderr}")
    installed = {d.name.lower(): d.version for d in importlib.metadata.distributions()}
    wanted = ("jaxsel", "jax", "numpy", "scikit-learn", "abess", "fastcan", "skscope", "torch")
    return {
        "device": done.stdout.splitlines()[-1],
        "processor": processor(),
        "cores": _CORES,
        "python": platform.python_version(),
        "versions": {name: installed[name] for name in wanted if name in installed},
    }


def check_kernels(runner):
    from benchmarks.checks import KERNELS

    options, found = runner.options, runner.results.setdefault("checks", {})
    found.clear()

    def check(names):
        dtype = options.dtype or "float32"
        if reason := runner.run("checks", found, options.device, names=names, dtype=dtype):
            runner.keep(found, {name: {"failed": reason} for name in names if name not in found})

    runner.each(check, [list(KERNELS)[i :: options.jobs] for i in range(options.jobs)])


def time_workloads(runner, workloads):
    """Run all that needs the device first, and then the references and the peers on the CPU."""
    options, results = runner.options, runner.results
    records = {
        each.name: {"shape": each.shapes[options.size], "dtype": options.dtype or each.dtype}
        for each in workloads
    }
    results["workloads"] |= records

    def run(job, record, device, **arguments):
        if reason := runner.run(job, record, device, **arguments):
            runner.keep(record, {f"{job}_failed": f"{job}: {reason}"})

    def problem(name):
        return {"name": name, "shape": records[name]["shape"], "dtype": records[name]["dtype"]}

    def fit(name):
        run("fit", records[name], options.device, **problem(name))

    def reference(name):
        record = records[name]
        if (options.device, record["dtype"]) == ("cpu", "float64"):
            runner.keep(record, {"against_cpu_float64": {"loss_ratio": 1.0, "same_support": True}})
        else:
            run("reference", record, "cpu", name=name, shape=record["shape"])

    def peers(name):
        wanted = records[name]["peers"] if options.peers is None else options.peers
        if labels := [label for label in records[name]["peers"] if label in wanted]:
            run("peers", records[name], "cpu", **problem(name), labels=labels)

    def grow(name):
        shape, growth = records[name]["shape"], {"n": {}, "p": {}}
        if growth.keys() <= shape.keys():
            records[name]["growth"] = growth
            for axis, record in growth.items():
                grown = problem(name) | {"shape": shape | {axis: 10 * shape[axis]}}
                run("fit", record, options.device, **grown, with_kernel=False)

    runner.each(fit, records)
    for dtype in sorted({record["dtype"] for record in records.values()}):
        rates = results.setdefault("rates", {})[dtype] = {}
        if reason := runner.run("floors", rates, options.device, dtype=dtype):
            runner.keep(rates, {"failed": reason})
    answered = [name for name, record in records.items() if "loss" in record]
    runner.each(reference, answered)
    runner.each(peers, answered)
    for each in workloads:
        if options.growth and each.grows and each.name in answered:
            grow(each.name)


def main(argv=None):
    start, workloads = time.monotonic(), all_workloads()
    options = parse(argv, list(workloads))
    results = {"machine": machine(options.device), "size": options.size, "workloads": {}}
    if options.update:
        earlier = json.loads(options.out.read_text())
        if (earlier["machine"], earlier["size"]) != (results["machine"], results["size"]):
            sys.exit(f"{options.out} is of another machine, other versions or another size.")
        results = earlier
    options.out.parent.mkdir(parents=True, exist_ok=True)
    results["jobs"] = options.jobs
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(results, options, start, folder)
        if "checks" in options.workloads:
            check_kernels(runner)
        time_workloads(runner, [workloads[name] for name in options.workloads if name != "checks"])
    print(compare.describe(results))
    return int(any(failures(results)))


if __name__ == "__main__":
    sys.exit(main())
