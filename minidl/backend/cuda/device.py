"""One GPU behind the device interface: its memory, and eager launches on its stream."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import pycuda.driver as cuda
from cuda.bindings import driver

from minidl.backend.calls import Convolution, Matmul
from minidl.backend.calls.matmul import UNIT
from minidl.backend.codegen import product
from minidl.backend.core.call import Call, Work
from minidl.backend.core.device import Device, Plan, Replay
from minidl.backend.core.kernel import Launch
from minidl.backend.core.status import Status
from minidl.backend.core.view import Buffer
from minidl.backend.cuda import plans
from minidl.backend.cuda.array import GPUArray
from minidl.backend.cuda.context import Context, checked
from minidl.backend.cuda.kernels import ready
from minidl.backend.cuda.memory import Pool
from minidl.backend.cuda.operations import VECTOR_BYTES
from minidl.backend.cuda.selection import Selector
from minidl.backend.cuda.uploads import Uploader

_WIDEST_PATCH = 160
_NARROW_GROUP = 16  # Inputs times outputs. Up to here, a generated kernel waits for memory more than it multiplies.


class CudaDevice(Device):
    """An NVIDIA GPU."""

    array_type, status_type = GPUArray, Status

    def __init__(self, index: int) -> None:
        self.index, self.name = index, f"cuda:{index}"
        self.context = Context(index)
        self.processors = self.context.processors
        self.pool = Pool(self.context, self.name)
        self._uploader = Uploader(self.context, self.pool)
        self.selector = Selector(self.context, self.pool)

    @property
    def kind(self) -> str:
        return self.context.arch

    @property
    def fastest_dtype(self) -> str:  # type: ignore[override]
        return "bfloat16" if self.context.card.compute_capability() >= (8, 0) else "float16"

    def allocate(self, nbytes: int) -> Buffer:
        block = self.pool.take(nbytes)
        return Buffer(self, nbytes, block, block.address)

    def carve(self, arena: Buffer, start: int, buffer: Buffer) -> None:
        buffer.memory, buffer.address = arena.memory, arena.address + start

    def upload(self, buffer: Buffer, start: int, data: np.ndarray[Any, Any]) -> None:
        if data.size:
            self._uploader.send(buffer.address + start, data)

    def download(self, buffer: Buffer, start: int, stop: int) -> np.ndarray[Any, Any]:
        data, stream = np.empty(stop - start, np.uint8), self.context.stream
        with self.context:
            if data.size:
                cuda.memcpy_dtoh_async(data, buffer.address + start, stream)
            stream.synchronize()
        return data

    def run(self, works: Sequence[Work]) -> None:
        if not isinstance(works[0], Launch):
            self._run_call(works[0])
            return
        kernels: Any = works
        key: list[Any] = [self]  # All that decides the programs: the kernels, and the places of unaligned arrays.
        given = []
        for work in kernels:
            key.append(work.kernel)
            given.append(words := [*work.arguments])
            for place in work.kernel.in_memory:
                view = words[place]
                if view.buffer.memory is None:  # A null address would end all use of the GPU in this process.
                    view.buffer.require_memory()
                address = words[place] = view.address if view.offset else view.buffer.address
                if address % VECTOR_BYTES:
                    key.append(place)
        cache, context = kernels[0].kernel.cache, self.context
        with context:
            programs = cache.get(frozen := tuple(key))
            if programs is None:
                programs = cache[frozen] = ready(context, kernels, None)
            for program, launches in programs:
                scratch = self.pool.take(program.scratch) if program.scratch else None
                parameters = program.pack_words(given, scratch.address if scratch else 0)
                for launch, grid, block in launches:
                    launch(grid, block, parameters, 0, context.stream)

    def _run_call(self, call: Call) -> None:
        addresses, context = [], self.context
        for view in call.operands:
            if view.buffer.memory is None:
                view.buffer.require_memory()
            addresses.append(view.address if view.offset else view.buffer.address)
        with context:
            operation = self.selector.for_call(call, tune=False)
            with context.lock:
                scratch = self.pool.take(operation.scratch) if operation.scratch else None
                operation.run(addresses, scratch.address if scratch else 0, context.stream)

    def restatement(self, call: Call) -> str | None:
        if not isinstance(call, Convolution):
            return None
        outputs, channels, *taps = call.as_xwy(*call.operands)[1].shape
        if call.groups > 1:
            return "lower" if channels * outputs // call.groups <= _NARROW_GROUP else None
        pointwise = {*taps, *call.stride} == {1} and not any(call.padding)
        # Tensor cores read 8 channels at a time. With fewer, patches are faster if narrow or apart.
        small = channels * math.prod(taps) <= _WIDEST_PATCH or all(map(operator.le, taps, call.stride))
        return "multiply_patches" if pointwise or (channels < UNIT and small) else None

    def fuses(self, call: Any) -> bool:
        rectified = call.only_rectifies and isinstance(call.call, Matmul)
        return rectified or (self.context.arch == "sm_90" and product.applies(call))

    def prepare(self, dispatches: Sequence[Sequence[Work]], indirect: Sequence[Buffer]) -> tuple[Any, list[int]]:
        tuned = self.selector.tuner.count
        operations = plans.prepare(self.context, self.selector, dispatches, indirect)
        if self.selector.tuner.count > tuned:
            self.empty_cache()  # Tuning's buffers have sizes that the plan will not ask for.
        return operations, [operation.scratch for operation in operations]

    def load(self, plan: Plan, prepared: Any) -> Replay:
        return plans.GraphReplay(self.context, plan, prepared, self.allocate(8 * (len(plan.movable) + len(plan.late))))

    def signal(self, stream: int) -> None:
        """Make another library's stream wait for the work that is queued now."""
        with self.context:
            event = checked(driver.cuEventCreate(driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                checked(driver.cuEventRecord(event, self.context.stream.handle))
                checked(driver.cuStreamWaitEvent(stream, event, 0))
            finally:
                driver.cuEventDestroy(event)

    def wait(self) -> None:
        with self.context:
            self.context.stream.synchronize()

    def memory_stats(self) -> dict[str, int]:
        return {"allocated": self.pool.allocated, "reserved": self.pool.reserved, "peak": self.pool.peak}

    def empty_cache(self) -> None:
        self.pool.trim()
