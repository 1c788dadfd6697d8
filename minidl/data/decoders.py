"""Processes that decode images. Threads would queue for Python's lock, and a fork is unsafe beside CUDA."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np

from minidl.data.images import attempt


def serve() -> None:
    """A process's work: answer each list of `decode`'s arguments, until the input closes."""
    with suppress(EOFError, BrokenPipeError):
        while True:
            pickle.dump([*map(attempt, pickle.load(sys.stdin.buffer))], sys.stdout.buffer)
            sys.stdout.buffer.flush()


def _stop(processes: dict[int, Any]) -> None:
    for process in processes.values():
        process.kill()
        process.communicate()


class Decoders:
    """A `pool` of threads, each of which starts a process when it first calls `decode`. They end with this object."""

    def __init__(self, count: int) -> None:
        self.pool, self._processes = ThreadPoolExecutor(count, "minidl-images"), dict[int, Any]()
        weakref.finalize(self, _stop, self._processes)

    def decode(self, jobs: list[tuple[Any, ...]]) -> list[np.ndarray | None]:
        """Each job's pixels, or None for a file that the process cannot read."""
        thread = threading.get_ident()
        if thread not in self._processes:
            self._processes[thread] = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,  # Ctrl-C is for the trainer, which still finishes its step.
            )
        process = self._processes[thread]
        try:
            pickle.dump(jobs, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            del self._processes[thread]
            raise RuntimeError(
                f"A process ended with the status {process.wait()} while it decoded {jobs[0][0]} or one of the "
                f"{len(jobs) - 1} images after it. Check the free memory, or try workers=0."
            ) from None
