"""The process that runs cases.

For each case it prepares, writes a line, waits for a line, measures, and writes the result as a line of JSON.
After a failure it ends, since a fault may have left CUDA unusable.
"""

import faulthandler
import gc
import importlib
import json
import os
import platform
import re
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarks.cases import CPU_CORES, Case
from benchmarks.timing import Card, measure


def run(case: Case, settings: dict[str, Any], await_turn: Callable[[], None]) -> dict[str, Any]:
    """One case's figures."""
    card = Card(settings["lock"])
    if case.variant in CPU_CORES:  # Before the libraries are imported, since they count the cores then.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: CPU_CORES[case.variant]])
    library = case.contender.partition("-")[0]
    framework = importlib.import_module(f"benchmarks.with_{library}")
    framework.start(case)
    if case.suite == "training":
        training = importlib.import_module(f"benchmarks.fit_{library}")
        return training.run(case, settings, card, await_turn) | framework.describe(case)

    on_gpu = case.device != "cpu"
    if on_gpu:
        gc.collect()
        framework.release()
        framework.peak_bytes(restart=True)
    job, result = framework.prepare(case, card)
    if case.suite == "startup":
        seconds = time.time() - settings["started"]
        await_turn()
        return {"seconds": seconds} | framework.describe(case)

    if on_gpu:
        gc.collect()
        result["lifetime_peak_bytes"] = framework.peak_bytes(restart=True)
        framework.release()
    await_turn()
    result |= measure(job, settings["seconds"])
    if on_gpu:
        result["peak_bytes"] = framework.peak_bytes(restart=False)
        result["lifetime_peak_bytes"] = max(result["lifetime_peak_bytes"], result["peak_bytes"])
    if case.suite == "kernels":
        result["least_bytes"] = case.least_bytes
    if settings["profile"] and job.profile is not None:
        result["profile"] = job.profile()
    return result | framework.describe(case)


def _processor() -> str:
    named = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()


def main() -> None:
    """Run the cases in the first argument with the settings in the second."""
    cases, settings = [Case(**fields) for fields in json.loads(sys.argv[1])], json.loads(sys.argv[2])
    # What libraries print must stay out of the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def reply(message: dict[str, Any]) -> None:
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(message), file=replies, flush=True)

    def await_turn() -> None:
        reply({"ready": True})
        if not sys.stdin.readline():
            sys.exit()
        faulthandler.dump_traceback_later(settings["timeout"], exit=True)

    for case in cases:
        faulthandler.dump_traceback_later(settings["timeout"], exit=True)
        try:
            result = run(case, settings, await_turn)
        except Exception as error:
            print(f"{case}: {traceback.format_exc(limit=-8)}", file=sys.stderr)
            reply({"error": f"{type(error).__name__}: {error}"[:500]})
            sys.exit(1)
        result["versions"]["python"] = platform.python_version()
        result.setdefault("card", _processor())
        reply(result)
    sys.stdin.read()  # Shutting CUDA down now would disturb the process that is timed next.


if __name__ == "__main__":
    main()
