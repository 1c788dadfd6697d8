"""How many threads there are, and the pool of them. They are the system's own, and never enter the interpreter."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import math
import os
import sys
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from minidl.backend.cpu.compiler import load
from minidl.backend.cpu.memory import address_of, aligned
from minidl.backend.llvm import runtime
from minidl.backend.llvm.jobs import Machine
from minidl.backend.llvm.runtime import LINE, PoolField, RunField

_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS", "SLURM_STEP_TASKS_PER_NODE", "LOCAL_WORLD_SIZE")
_SLICE_CYCLES = 2**28  # After about a tenth of a second, the interpreter gets a turn to notice Ctrl-C.
limit = sys.maxsize  # A program's own, which it may change at any time.
_WORD = ctypes.c_int64
_Entry = ctypes.CFUNCTYPE(_WORD, _WORD, _WORD, _WORD)


def _setting(names: Sequence[str]) -> int:
    """The number with which the first of these variables starts that has one, or 0."""
    values = (os.environ.get(name, "").replace("(", ",").split(",")[0].strip() for name in names)
    return next((int(value) for value in values if value.isdecimal() and int(value)), 0)


@functools.cache
def count() -> int:
    """One for each core that this process may use and no other rank needs, within the usual limits."""
    cores = allowed = os.cpu_count() or 1
    if sys.platform == "linux":
        allowed = len(os.sched_getaffinity(0))
        with contextlib.suppress(OSError, ValueError):  # A container's quota, which may be "max".
            quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return max(min(allowed, cores // (_setting(_LOCAL_RANKS) or 1), _setting(_LIMITS) or cores), 1)


class _Rooms(threading.local):
    """The memory that the tasks of a caller's runs use as they like. It stays, so that the caches keep it."""

    memory, address = aligned(0), 0


def _python(name: str, *arguments: Any) -> Any:
    """A function of Python's C interface, which has threads and locks for every system."""
    return ctypes.PYFUNCTYPE(ctypes.c_ssize_t, *arguments)((name, ctypes.pythonapi))


class Pool:
    """The threads that help one caller at a time. A caller that finds them busy works alone."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._size, self._busy, self._rooms = machine, machine.threads, threading.Lock(), _Rooms()
        self._perform = load(runtime.perform(), machine)
        self._share_address = load(runtime.share(machine), machine)
        self._share, self._record = _Entry(self._share_address), 0
        self._lead: Any = None

    def _start(self) -> Any:
        machine, words = self._machine, PoolField.WORKERS + self._size * LINE
        lead, serve = _Entry(load(runtime.lead(machine), machine)), load(runtime.serve(machine), machine)
        # The threads read this until the process ends, so it is never freed.
        self._record = -(-_python("PyMem_RawCalloc", _WORD, _WORD)(words + LINE, 8) // (8 * LINE)) * 8 * LINE
        record = (_WORD * words).from_address(self._record)
        record[PoolField.SHARE] = self._share_address
        acquire, release = _python("PyThread_acquire_lock", _WORD, ctypes.c_int), _python("PyThread_release_lock")
        calls = [ctypes.cast(one, ctypes.c_void_p).value or 0 for one in (acquire, release)]
        for number in range(1, self._size):
            acquire(lock := _python("PyThread_allocate_lock")(), 1)
            start = PoolField.WORKERS + number * LINE
            record[start : start + len(runtime.WorkerField)] = [self._record, number, lock, 0, *calls]
            _python("PyThread_start_new_thread", _WORD, _WORD)(serve, self._record + 8 * start)
        return lead

    def run(self, jobs: int, count: int, words: int, bases: int, threads: int, room: int) -> None:
        """Do `count` jobs, with no more than `threads` that have `room` bytes each. The rest are addresses."""
        threads = min(threads, limit)
        helped = threads > 1 and self._busy.acquire(blocking=False)
        try:
            threads, rooms = min(threads, self._size) if helped else 1, self._rooms
            if len(rooms.memory) < threads * room:
                rooms.memory = aligned(threads * room)
                rooms.address = address_of(rooms.memory)
            held, place = rooms.memory, rooms.address  # Between two slices, a signal's handler may replace them.
            run = (_WORD * (LINE + runtime.counter_words(count, threads)))()
            start = ctypes.addressof(run)
            run[: RunField.STOP] = [jobs, count, words, self._perform, bases, start + 8 * LINE, threads, place, room]
            if helped and self._lead is None:
                self._lead = self._start()
            enter, first, second = (self._lead, self._record, start) if helped else (self._share, start, 0)
            while not enter(first, second, _SLICE_CYCLES):
                pass
            del held
        finally:
            if helped:
                self._busy.release()


pool = functools.cache(Pool)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.cache_clear)  # A child has none of its parent's threads.
