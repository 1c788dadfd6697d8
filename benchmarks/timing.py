"""Timing a job, and taking turns on the card."""

import fcntl
import math
import statistics
import threading
import time
from typing import Any

from benchmarks.cases import Case, Job

RUNS, COMPARED_STEPS = 5, 4


class Card:
    """A lock, shared between processes, for whatever times kernels in order to choose among them. It nests."""

    def __init__(self, path: str) -> None:
        self._path, self._depth, self._threads = path, 0, threading.RLock()

    def __enter__(self) -> None:
        self._threads.acquire()
        if not self._depth:
            self._file = open(self._path, "w")
            fcntl.flock(self._file, fcntl.LOCK_EX)
        self._depth += 1

    def __exit__(self, *error: object) -> None:
        self._depth -= 1
        if not self._depth:
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self._file.close()
        self._threads.release()


def first_steps(job: Job, case: Case) -> dict[str, Any]:
    """The seconds that one step takes, with whatever it compiles; and the first losses, if the case compares them."""
    job.wait()
    started, result = time.perf_counter(), job.run()
    job.wait()
    figures: dict[str, Any] = {"first_step_seconds": time.perf_counter() - started}
    if case.compares_losses and job.loss:
        figures["losses"] = [job.loss(result), *(job.loss(job.run()) for _ in range(COMPARED_STEPS - 1))]
    return figures


def measure(job: Job, seconds: float) -> dict[str, Any]:
    """Microseconds per step: the median and the extremes of `RUNS` runs that last about `seconds` together."""
    length, steps = seconds / RUNS, 1
    _seconds_per_step(job, 2)  # They may have to fill the memory pool again.
    # Finding the number of steps is the warm-up too: it brings the clocks up.
    while (each := _seconds_per_step(job, steps)) * steps < length / 2:
        steps *= 2
    steps = math.ceil(length / each)
    times = [_seconds_per_step(job, steps) * 1e6 for _ in range(RUNS)]
    result = {"us": statistics.median(times), "us_min": min(times), "us_max": max(times), "steps_per_run": steps}
    if job.loss is not None:
        result["last_loss"] = job.loss(job.run())
        if not math.isfinite(result["last_loss"]):
            raise ArithmeticError(f"The loss became {result['last_loss']}, so the time is not that of real training.")
    return result


def _seconds_per_step(job: Job, steps: int) -> float:
    run = job.run
    job.wait()
    started = time.perf_counter()
    for _ in range(steps):
        run()
    job.wait()
    return (time.perf_counter() - started) / steps
