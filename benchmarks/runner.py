"""Running cases in waves: the processes of a wave start and compile side by side, then each is timed alone."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from benchmarks.cases import CPU_SUITES, Case
from benchmarks.workloads import WORKLOADS

_CACHES = ("MINIDL_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
_OUT_OF_MEMORY = re.compile("out.of.memory|ALLOC(ATION)?_FAILED", re.IGNORECASE)
_START_WAVES = 4
Wave = list[list[Case]]  # For each process, its cases.


def waves(cases: list[Case], jobs: int) -> Iterator[Wave]:
    """The cases, split into waves of at most `jobs` processes."""
    grouped: dict[Any, dict[Any, list[Case]]] = defaultdict(lambda: defaultdict(list))
    for case in cases:
        # Eager kernels have nothing to prepare, and PyTorch takes seconds to import.
        shared = case.suite == "kernels" and case.contender == "torch-eager"
        grouped[_wave_of(case)][case.contender if shared else case].append(case)
    for processes in grouped.values():
        found = list(processes.values())
        yield from (found[start : start + jobs] for start in range(0, len(found), jobs))


def _wave_of(case: Case) -> Any:
    """Slow starters wait together. On a card of 80 GB, each wave fits."""
    if case.suite == "startup":  # A few at a time, so that each has cores to compile on.
        return case.suite, case.contender, case.variant, list(WORKLOADS).index(case.name) % _START_WAVES
    if case.untimed:
        return "untimed"
    if case.suite in CPU_SUITES:
        return case.suite, case.variant, case.contender == "minidl"
    if case.suite == "steps":
        return case.suite, case.contender == "minidl"
    return (case.suite, case.contender) if case.suite == "kernels" else case.suite


def run_all(cases: list[Case], jobs: int, settings: dict[str, Any]) -> Iterator[tuple[Case, dict[str, Any]]]:
    """Each case with its figures, or with an "error". One that finds the card full of others runs again alone."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        for wave in waves(cases, jobs):
            crowded = []
            for case, figures in _run_wave(wave, settings, Path(scratch)):
                if len(wave) > 1 and _OUT_OF_MEMORY.search(figures.get("error", "")):
                    crowded.append(case)
                else:
                    yield case, figures
            for case in crowded:
                yield from _run_wave([[case]], settings, Path(scratch))


def _run_wave(wave: Wave, settings: dict[str, Any], scratch: Path) -> Iterator[tuple[Case, dict[str, Any]]]:
    workers: list[subprocess.Popen[str]] = []

    def start(cases: list[Case]) -> subprocess.Popen[str]:
        own = settings | {"lock": str(scratch / "card"), "started": time.time()}
        if cases[0].suite == "startup":  # Waiting for a turn would count as starting.
            own["lock"] = str(scratch / cases[0].name)
        arguments = [json.dumps([asdict(case) for case in cases]), json.dumps(own)]
        command, environment = [sys.executable, "-m", "benchmarks.worker", *arguments], _environment(cases[0], scratch)
        pipe = subprocess.PIPE
        workers.append(subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True, env=environment))
        return workers[-1]

    try:
        first = [start(cases) for cases in wave]
        replies = [_reply(worker) for worker in first]
        for worker, reply, cases in zip(first, replies, wave, strict=True):
            for place, case in enumerate(cases):
                if place:
                    worker = start(cases[place:]) if "error" in reply else worker
                    reply = _reply(worker)
                if "ready" in reply:
                    with contextlib.suppress(BrokenPipeError):
                        os.write(worker.stdin.fileno(), b"\n")
                    reply = _reply(worker)
                yield case, reply
    except BaseException:
        for worker in workers:
            worker.terminate()
        raise
    finally:
        for worker in workers:
            worker.stdin.close()
        for worker in workers:
            try:
                worker.wait(20)
            except subprocess.TimeoutExpired:
                worker.kill()
            worker.stdout.close()


def _reply(worker: subprocess.Popen[str]) -> dict[str, Any]:
    line = worker.stdout.readline()
    return json.loads(line) if line else {"error": f"The process ended with status {worker.wait()}."}


def _environment(case: Case, scratch: Path) -> dict[str, str]:
    search = [str(Path(__file__).parent.parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    added = {"PYTHONPATH": os.pathsep.join(search)}
    added["PYTHONDONTWRITEBYTECODE"] = ""  # Some container images set it, and then every import compiles its source.
    # Each has caches of its own, since what a crowded card chooses must not reach the user's. A warm start finds what
    # the same workload's steps or its start with empty caches left.
    folder = scratch / f"{case.contender}-{case.name}-{'' if case.suite == 'startup' else case.variant}"
    if case.variant == "empty":
        shutil.rmtree(folder, ignore_errors=True)
    for name in _CACHES:
        (folder / name).mkdir(parents=True, exist_ok=True)
        added[name] = str(folder / name)
    if case.suite != "startup":
        added["TORCHINDUCTOR_COMPILE_THREADS"] = "4"  # Several processes compile at once.
    return os.environ | added
