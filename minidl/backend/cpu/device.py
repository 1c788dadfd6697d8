"""Memory and execution on the host."""

from __future__ import annotations

import operator
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from minidl.backend.core import dtypes
from minidl.backend.core.array import Array
from minidl.backend.core.call import Work
from minidl.backend.core.device import Device, Plan, Replay
from minidl.backend.core.status import Status
from minidl.backend.core.view import Buffer
from minidl.backend.cpu import choice
from minidl.backend.cpu.calls import interpret
from minidl.backend.cpu.memory import Host, aligned, host


class CPUArray(Array):
    """An array in host memory."""

    __slots__ = ()

    def __dlpack__(self, **options: Any) -> Any:
        self.buffer.exported = True
        return host(self).__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # DLPack's code for the CPU, and its index.


class _CountedBuffer(Buffer):
    __slots__ = ()
    device: CPUDevice

    def __del__(self) -> None:
        self.device.allocated -= self.nbytes


class CPUDevice(Device):
    """Runs each piece of work at once, so a fault that a kernel reports is raised at once too."""

    name = "cpu"
    array_type, status_type = CPUArray, Status

    def __init__(self) -> None:
        self.allocated = self.peak = 0

    def allocate(self, nbytes: int) -> Buffer:
        memory = aligned(nbytes)
        self.allocated += nbytes
        self.peak = max(self.peak, self.allocated)
        return _CountedBuffer(self, nbytes, memory)

    def adopt(self, values: Host) -> Array:
        """An array that shares the memory of a NumPy array."""
        dtype = dtypes.as_dtype(values.dtype)
        strides = tuple(stride // dtype.itemsize for stride in values.strides)
        low, high = np.lib.array_utils.byte_bounds(values)
        lowest = values[(*(slice(None, None, -1 if stride < 0 else 1) for stride in strides), None)]
        memory = np.lib.stride_tricks.as_strided(lowest, ((high - low) // dtype.itemsize,), (dtype.itemsize,))
        buffer = Buffer(self, high - low, memory.view(np.uint8))
        buffer.exported = True
        return CPUArray(buffer, dtype, values.shape, strides, (values.ctypes.data - low) // dtype.itemsize)

    def carve(self, arena: Buffer, start: int, buffer: Buffer) -> None:
        buffer.memory = arena.memory[start : start + buffer.nbytes]

    def upload(self, buffer: Buffer, start: int, data: Host) -> None:
        buffer.memory[start : start + len(data)] = data

    def download(self, buffer: Buffer, start: int, stop: int) -> Host:
        return buffer.memory[start:stop].copy()

    def run(self, works: Sequence[Work]) -> None:
        execute(works)
        self.status.raise_fault()

    def prepare(self, dispatches: Sequence[Sequence[Work]], indirect: Sequence[Buffer]) -> tuple[Any, list[int]]:
        if not (native := choice.for_plan(dispatches)):
            return None, [0] * len(dispatches)
        programs = [
            [native.program(work) for work in dispatch if choice.has_native_code(work)] for dispatch in dispatches
        ]
        return programs, [sum(program.scratch for program in dispatch) for dispatch in programs]

    def load(self, plan: Plan, prepared: Any) -> Replay:
        return CPUReplay(self, plan) if prepared is None else choice.native_code().NativeReplay(plan, prepared)

    @property
    def kind(self) -> str:
        return f"{super().kind} {choice.mode}"

    def fuses(self, call: Any) -> bool:
        from minidl.backend.llvm.lowering import can_fuse

        return choice.has_native_code(call.call) and can_fuse(call)

    def limit_threads(self, count: int) -> None:
        """Use no more than `count` threads from now on."""
        if count < 1:
            raise ValueError(f"The number of threads must be at least 1 but is {count}.")
        choice.native_code().threads.limit = operator.index(count)

    def wait(self) -> None:
        pass

    def memory_stats(self) -> dict[str, int]:
        return {"allocated": self.allocated, "reserved": self.allocated, "peak": self.peak}

    def empty_cache(self) -> None:
        pass


def execute(works: Sequence[Work]) -> None:
    """Do `works` now."""
    for work in works:
        if native := choice.for_work(work):
            native.run(work)
        else:
            interpret((work,))


class CPUReplay(Replay):
    """Interprets a plan's dispatches one after another."""

    def __init__(self, device: Device, plan: Plan) -> None:
        self.device, self.plan = device, plan

    def bind(self, movable: Sequence[tuple[Buffer, int]], late: Sequence[float]) -> None:
        """Give the plan's indirect buffers this run's memory."""
        for buffer, (real, start) in zip(self.plan.movable, movable, strict=True):
            self.device.carve(real, start, buffer)
        for buffer, value in zip(self.plan.late, late, strict=True):
            buffer.memory = np.array([value], dtypes.of_number(value)).view(np.uint8)

    def run(self, movable: Sequence[tuple[Buffer, int]], late: Sequence[float]) -> None:
        self.bind(movable, late)
        for dispatch in self.plan.dispatches:
            execute(dispatch)

    def time_dispatches(self) -> list[float]:
        times = []
        for dispatch in self.plan.dispatches:
            start = time.perf_counter()
            execute(dispatch)
            times.append(time.perf_counter() - start)
        return times
