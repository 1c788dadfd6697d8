"""Measure minidl beside PyTorch, and merge the figures into a JSON file."""

import argparse
import os
import re
import sys
import time
from collections import Counter
from dataclasses import asdict, replace
from datetime import UTC, datetime
from pathlib import Path

from benchmarks import results
from benchmarks.cases import CONTENDERS, CPU_CORES, CPU_SUITES, GPU_SUITES, Case, every_case
from benchmarks.runner import run_all
from benchmarks.workloads import HELD_OUT

_DEBIAN_DATA = Path("/usr/share/datasets/fashion-mnist")


def _parser() -> argparse.ArgumentParser:
    names = list(dict.fromkeys(case.name for case in every_case()))
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--suites", nargs="+", choices=GPU_SUITES + CPU_SUITES, default=GPU_SUITES + CPU_SUITES)
    add("--workloads", nargs="+", choices=names, default=names, metavar="NAME", help=f"of: {' '.join(names)}")
    add("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    add("--data", type=Path, default=_DEBIAN_DATA, help="the folder of Fashion-MNIST, for the training suite")
    add("--variants", nargs="+", choices=("empty", "warm", *CPU_CORES), help="only these caches, or these cores")
    add("--profile", type=Path, metavar="FOLDER", help="write the kernels' times there, and print the largest")
    add("--quick", action="store_true", help="only minidl's steps and warm starts, without the held-out workloads")
    add("--jobs", type=int, default=2 * _cores(), help="processes that may hold the card's memory at once")
    add("--seconds", type=float, default=0.5, help="length of a case's timed runs together")
    add("--timeout", type=float, default=300, help="seconds after which a case counts as hung")
    add("--device", choices=("cuda", "cpu"), default="cuda")
    add("--small", action="store_true", help="tiny sizes, to test the benchmark itself")
    add("--out", type=Path, default=results.DEFAULT_PATH, help="the JSON file")
    add("--commit", help="the commit to record, for a copy with no .git")
    return parser


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _chosen(options: argparse.Namespace) -> list[Case]:
    def wanted(case: Case) -> bool:
        if case.name == "copy":
            return "kernels" in options.suites and not options.quick
        if (options.quick or options.profile) and case.name in HELD_OUT:
            return False
        if options.quick and not (case.contender == "minidl" and (case.suite == "steps" or case.variant == "warm")):
            return False
        if options.variants and case.suite in ("startup", *CPU_SUITES) and case.variant not in options.variants:
            return False
        return case.suite in options.suites and case.contender in options.contenders and case.name in options.workloads

    return [
        replace(case, device="cpu" if case.suite in CPU_SUITES else options.device, small=options.small)
        for case in filter(wanted, every_case())
    ]


def _largest(profile: str) -> str:
    """The kinds of kernel that take the most time, whatever their shapes."""
    times: Counter[str] = Counter()
    counts: Counter[str] = Counter()
    for us, line in re.findall(r"([\d.]+) us +\d+%  (.*)", profile):
        title, _, names = line.partition("  (after")[0].partition(": ")
        kind = f"{title.split()[0]} {names}" if title.split()[0] in ("map", "reduce", "batch") else title
        times[kind] += float(us)
        counts[kind] += 1
    return "\n".join(f"{us:12.0f} us {counts[kind]:4} x {kind[:90]}" for kind, us in times.most_common(8))


def _summary(entry: results.Entry) -> str:
    if "error" in entry:
        return f"FAILED: {entry['error']}"
    if "seconds" in entry:
        return f"{entry['seconds']:10.2f} s"
    if "accuracy" in entry:
        return f"{entry['accuracy']:10.2%}" + (
            f" after {entry['epoch_ends'][-1]:.2f} s" if "epoch_ends" in entry else ""
        )
    if "host_bytes" in entry:
        return "host {} to {} bytes, device {} to {}".format(*entry["host_bytes"], *entry["device_bytes"])
    if "bare_us" in entry:
        return f"{entry['us']:10.1f} us, {entry['bare_us'] / entry['us']:.1%} of the bare step's rate"
    text = f"{entry['us']:10.1f} us ({entry['us_min']:.1f} to {entry['us_max']:.1f})"
    if "least_bytes" in entry:
        text += f", {entry['least_bytes'] / entry['us'] / 1e6:.2f} TB/s"
        text += f", {entry['us'] / entry['floor_us']:.2f}x floor" if "floor_us" in entry else ""
    elif "peak_bytes" in entry:
        text += f", {entry['peak_bytes'] / 2**20:.0f} MiB ({entry['lifetime_peak_bytes'] / 2**20:.0f} ever)"
    if "losses" in entry:
        text += f", loss {entry['losses'][0]:.4f} to {entry['losses'][-1]:.4f}"
    return f"{text}, first step {entry['first_step_seconds']:.1f} s"


def main(arguments: list[str] | None = None) -> int:
    """Run the chosen cases. The status is 1 if any failed."""
    parser = _parser()
    options = parser.parse_args(arguments)
    cases = _chosen(options)
    if not cases:
        parser.error("No case is in those suites, workloads and contenders at once.")
    if min(options.jobs, options.seconds, options.timeout) <= 0:
        parser.error("--jobs, --seconds and --timeout must be positive.")
    if (options.small or options.quick or options.device == "cpu") and options.out == results.DEFAULT_PATH:
        parser.error("--small, --quick and --device cpu would replace the published figures. Name another --out.")
    if not (options.small or options.data.exists()) and any(case.suite == "training" for case in cases):
        parser.error(
            f"The training suite needs Fashion-MNIST, but {options.data} does not exist. Name its folder with --data, "
            "install Debian's dataset-fashion-mnist, or choose other --suites."
        )
    settings = {"seconds": options.seconds, "profile": bool(options.profile), "timeout": options.timeout}
    settings["data"] = str(options.data)
    run = datetime.now(UTC).isoformat(timespec="seconds")
    common = {"commit": options.commit or results.commit(), "run": run, "cores": _cores()}
    started, failed, copy_rate = time.perf_counter(), [], None
    for case, figures in run_all(cases, options.jobs, settings):
        profile = figures.pop("profile", None)
        entry = asdict(case) | common | figures
        if "error" in entry:
            failed.append(case)
        elif case.suite == "kernels":
            if case.name == "copy":
                copy_rate = entry["least_bytes"] / entry["us"]
            if copy_rate:
                entry["floor_us"] = entry["least_bytes"] / copy_rate
        results.merge(options.out, entry)
        print(f"[{time.perf_counter() - started:3.0f} s] {case!s:36}{_summary(entry)}", flush=True)
        if profile:
            options.profile.mkdir(parents=True, exist_ok=True)
            (options.profile / f"{case}.txt".replace(" ", "-")).write_text(profile, encoding="utf-8")
            print(_largest(profile), flush=True)
    if failed:
        print(f"FAILED: {', '.join(map(str, failed))}", flush=True)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(main())
