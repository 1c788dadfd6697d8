"""Compiled steps: preparing their kernels and library calls, and replaying them as one CUDA graph."""

from __future__ import annotations

import os
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from importlib import resources
from typing import TYPE_CHECKING, Any, NamedTuple

from minidl.backend.codegen import generate
from minidl.backend.core.call import Call, Work
from minidl.backend.core.device import Plan, Replay
from minidl.backend.core.view import Buffer
from minidl.backend.cuda.graphs import Graph, Job, start_early, time_jobs
from minidl.backend.cuda.memory import aligned
from minidl.backend.cuda.operations import operands

if TYPE_CHECKING:
    from minidl.backend.cuda.device import CudaDevice

_MAILBOX_SOURCE = resources.files("minidl.backend.cuda").joinpath("mailbox.cu").read_text()
_LETTER_BYTES = 63 * 8  # The words of a Letter in mailbox.cu.


class Step(NamedTuple):
    """`queue(scratch, mailbox, stream)` queues a step, given a buffer of `scratch` bytes and the mailbox's address."""

    scratch: int
    queue: Callable[[Buffer, int, Any], None]


def prepare(device: CudaDevice, steps: Sequence[Sequence[Work]], indirect: Sequence[Buffer]) -> list[Step]:
    """Compile the steps' kernels in other threads, while this one sets up and tunes the library calls."""
    tuned = device.tuned
    with device.context, ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as threads:
        preparer = _Preparer(device, indirect, threads)
        calls_last = sorted(range(len(steps)), key=lambda number: isinstance(steps[number][0], Call))
        prepared = {number: preparer.step(steps[number]) for number in calls_last}
        preparer.finish()
    if device.tuned > tuned:
        device.empty_cache()  # Tuning's buffers have sizes that the plan will not ask for.
    return [prepared[number] for number in range(len(steps))]


class _Preparer:
    def __init__(self, device: CudaDevice, indirect: Sequence[Buffer], threads: ThreadPoolExecutor) -> None:
        self._device, self._threads = device, threads
        self._words = {buffer: number for number, buffer in enumerate(indirect)}
        self._compiling: dict[str, Future[bytes]] = {}
        self._programs: list[Any] = []
        if indirect:
            self._compile(_MAILBOX_SOURCE)

    def step(self, works: Sequence[Work]) -> Step:
        return self._call(works[0]) if isinstance(works[0], Call) else self._kernels(list(works))

    def finish(self) -> None:
        for future in self._compiling.values():
            future.result()
        for program in self._programs:
            self._device.launches(program)

    def _compile(self, source: str) -> None:
        if source not in self._compiling:
            self._compiling[source] = self._threads.submit(self._device.context.compile, source)

    def _kernels(self, kernels: list[Any]) -> Step:
        device = self._device
        programs = generate(kernels, device.processors, self._words)
        takes_turns = device.context.card.compute_capability() >= (9, 0)  # See take_turn in prelude.cuh.
        self._programs += programs
        for program in programs:
            self._compile(program.source)

        def queue(scratch: Buffer, mailbox: int, stream: Any) -> None:
            for program in programs:
                parameters = program.pack(kernels, scratch.address, mailbox)
                for launch, grid, block in device.launches(program):
                    if takes_turns:
                        start_early(stream)
                    launch(grid, block, parameters, 0, stream)

        return Step(max((program.scratch for program in programs), default=0), queue)

    def _call(self, call: Call) -> Step:
        with self._device.context.lock:
            operation = self._device.operation(call, tune=True)
        if operation is None:
            return self._lowered(call)

        def queue(scratch: Buffer, mailbox: int, stream: Any) -> None:
            operation.run([view.address for view in operands(call)], scratch.address, stream)

        return Step(operation.scratch, queue)

    def _lowered(self, call: Call) -> Step:
        device = self._device
        works, temporaries = device.lowered(call)
        parts = [self.step([work]) for work in works]
        starts = [aligned(max((part.scratch for part in parts), default=0))]  # The parts share the bytes before these.
        for buffer in temporaries:
            starts.append(starts[-1] + aligned(buffer.nbytes))

        def queue(scratch: Buffer, mailbox: int, stream: Any) -> None:
            for buffer, start in zip(temporaries, starts):
                device.carve(scratch, start, buffer)
            for part in parts:
                part.queue(scratch, mailbox, stream)

        return Step(starts[-1], queue)


class GraphReplay(Replay):
    """A plan as one CUDA graph. What changes between runs is read from a mailbox of 8-byte words on the GPU."""

    def __init__(self, device: CudaDevice, plan: Plan, steps: list[Step]) -> None:
        self._context, self._plan = device.context, plan  # The plan keeps alive the memory that the graph points to.
        self._mailbox = device.allocate(8 * (len(plan.movable) + len(plan.late)))
        if self._mailbox.nbytes:
            self._post = self._context.function(self._context.compile(_MAILBOX_SOURCE), "set_mailbox")._launch_kernel
        self._jobs: list[Job] = [
            partial(step.queue, scratch, self._mailbox.address)
            for step, scratch in zip(steps, plan.scratch, strict=True)
        ]
        self._graph = Graph(self._context, self._jobs, plan.after)
        self._lock = threading.Lock()
        self._sent = b""
        self._words: struct.Struct | None = None
        self._letters = [  # For each launch that fills the mailbox: the address in it, its bytes, and its block.
            ((self._mailbox.address + start).to_bytes(8, "little"), slice(start, stop), ((stop - start) // 8,))
            for start in range(0, self._mailbox.nbytes, _LETTER_BYTES)
            for stop in [min(start + _LETTER_BYTES, self._mailbox.nbytes)]
        ]
        self._arguments: list[weakref.ref[Buffer]] | None = None

    def run(self, movable: Sequence[tuple[Buffer, int]], late: Sequence[float]) -> None:
        if self._words is None:
            self._words = struct.Struct("Q" * len(movable) + "".join("q" if isinstance(v, int) else "d" for v in late))
        addresses, arguments = [], []
        for buffer, start in movable:
            addresses.append(buffer.address + start)
            # Holding the results would make the next ones land elsewhere, and so change the mailbox at every run.
            arguments.append(weakref.ref(buffer))
        words = self._words.pack(*addresses, *late)
        with self._context, self._lock:
            if words != self._sent:
                self._send(words)
            self._graph.launch()
            self._arguments = arguments

    def _send(self, words: bytes) -> None:
        self._sent = b""
        for address, part, block in self._letters:
            self._post((1,), block, address + words[part].ljust(_LETTER_BYTES, b"\0"), 0, self._context.stream)
        self._sent = words

    def time_steps(self) -> list[float]:
        with self._lock:
            held = [reference() for reference in self._arguments or ()]
            if self._arguments is None or None in held:
                raise RuntimeError("Timing repeats the last run. Run the step, and keep its arguments and results.")
            return time_jobs(self._context, self._jobs)
