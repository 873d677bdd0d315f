"""Turn result files into tables: one file in full, or several side by side with a plot."""

import argparse
import json
import pathlib

import numpy as np

from benchmarks.report import table
from benchmarks.verdicts import failures

_TIMES = ("seconds", "kernel_seconds")


def describe(results):
    """Return the speed table of one run, its growth table if it has one, and what went amiss."""
    records = results["workloads"]
    timed = {name: record for name, record in records.items() if "seconds" in record}
    header = ["Workload", "Fit (s)", "Kernel (s)", "First call (s)", "Host peak (MB)"]
    header += ["Device peak (MB)", "Peer's time over ours", "Kernel over floor"]
    rows = [_speed_row(*item, results.get("rates", {})) for item in timed.items()]
    parts = [_hardware(results), table(header, rows)]
    if results.get("jobs", 1) > 1:
        parts += [f"First calls ran up to {results['jobs']} at a time; warm calls ran alone."]
    if checks := results.get("checks"):
        passed = sum("failed" not in record for record in checks.values())
        parts += [f"{passed} of {len(checks)} kernels agree with CPU float64."]
    grown = [_growth_row(*item) for item in timed.items() if "growth" in item[1]]
    if grown:
        header = ["Workload", "Rows: time", "Rows: memory", "Columns: time", "Columns: memory"]
        parts += ["At ten times the size, as multiples:", table(header, grown)]
    remarks = [f"- {name}: {text}" for name, record in records.items() for text in _remarks(record)]
    remarks += [f"- FAILED {text}" for text in failures(results)]
    return "\n\n".join([*parts, "\n".join(remarks)]).strip()


def _hardware(results):
    machine = results["machine"]
    versions = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    text = f"Device {machine['device']}; {machine['cores']} cores of {machine['processor']}; "
    return f"{text}Python {machine['python']}, {versions}."


def _speed_row(name, record, rates):
    ratios = [
        f"{label} {peer['seconds'] / record['seconds']:.3g}x"
        for label, peer in record["peers"].items()
        if peer.get("as_good")
    ]
    times = [record.get(key) for key in ("seconds", "kernel_seconds", "first_seconds")]
    peaks = [record[key] and record[key] / 1e6 for key in ("peak_bytes", "device_peak_bytes")]
    floor, rate = record.get("floor_seconds"), rates.get(record["dtype"], {})
    if "flops" in rate and "floor_flops" in record:
        floor = max(
            record["floor_bytes"] / rate["bytes_a_second"], record["floor_flops"] / rate["flops"]
        )
    over_floor = floor and (times[1] or times[0]) / floor
    return [f"`{name}`", *times, *peaks, "; ".join(ratios) or None, over_floor]


def _growth_row(name, record):
    cells = [
        grown[key] / record[key] if key in grown else None
        for grown in record["growth"].values()
        for key in ("seconds", "peak_bytes")
    ]
    return [f"`{name}`", *cells]


def _remarks(record):
    parts = {"": record, **record.get("peers", {})}
    parts |= {f"ten times {axis}": grown for axis, grown in record.get("growth", {}).items()}
    for label, part in parts.items():
        if "skipped" in part:
            yield f"{label} skipped: {part['skipped']}".strip()
        if part.get("as_good") is False:
            losses = f"loss {record['loss']:.5g} against {part['loss']:.5g}"
            yield f"the answer differs from {label}'s ({losses}), so that timing does not count"
    check = record.get("against_cpu_float64", {"loss_ratio": 1, "same_support": True})
    if not check["same_support"]:
        yield f"its features differ from CPU float64's, at {check['loss_ratio']:.4f} of that loss"


def side_by_side(runs):
    """Return a table of warm times, a row for each workload in each run.

    A ratio is the first run's time over the row's, and is given only for the same shape.
    """
    rows = []
    for name in _names(runs):
        records = {label: run["workloads"].get(name, {}) for label, run in runs.items()}
        first = next(iter(records.values()))
        for label, record in records.items():
            if "seconds" in record:
                times = [cell for key in _TIMES for cell in _time_and_ratio(key, record, first)]
                rows.append([f"`{name}`", label, record["dtype"], *times, _agreement(record)])
    header = ["Workload", "Run", "dtype", "Fit (s)", "Ratio", "Kernel (s)", "Ratio"]
    return table([*header, "Against CPU float64"], rows)


def _time_and_ratio(key, record, first):
    is_comparable = key in record and key in first and record["shape"] == first["shape"]
    return record.get(key), f"{first[key] / record[key]:.3g}x" if is_comparable else None


def _agreement(record):
    if (check := record.get("against_cpu_float64")) is None:
        return "unchecked"
    features = "the same features" if check["same_support"] else "other features"
    return f"{features}, loss x{check['loss_ratio']:.4f}"


def plot(runs, file):
    from matplotlib.figure import Figure

    names, height = _names(runs), 0.8 / len(runs)
    ax = Figure(figsize=(7, 1.5 + 0.2 * len(names) * len(runs)), layout="constrained").subplots()
    for i, (label, run) in enumerate(runs.items()):
        seconds = [run["workloads"].get(name, {}).get("seconds", np.nan) for name in names]
        ax.barh(np.arange(len(names)) + i * height, seconds, height, label=label)
    ax.set_yticks(np.arange(len(names)) + (0.8 - height) / 2, names)
    ax.set(xscale="log", xlabel="warm fit (s)")
    ax.invert_yaxis()
    ax.figure.legend(loc="outside upper center")
    ax.figure.savefig(file)


def _names(runs):
    return list(dict.fromkeys(name for run in runs.values() for name in run["workloads"]))


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.compare", description=__doc__)
    parser.add_argument("files", nargs="+", type=pathlib.Path)
    parser.add_argument("--plot", help="an image file to write")
    options, runs = parser.parse_args(argv), {}
    for file in options.files:
        run = json.loads(file.read_text())
        runs[f"{file.stem} ({run['machine']['device']}, {run['size']})"] = run
    print(describe(run) if len(runs) == 1 else side_by_side(runs))
    if options.plot:
        plot(runs, options.plot)


if __name__ == "__main__":
    main()
