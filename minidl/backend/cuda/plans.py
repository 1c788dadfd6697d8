"""Compiled steps: preparing their kernels and library calls, and replaying them as one CUDA graph."""

import os
import struct
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib import resources
from typing import Any

from minidl.backend.core.call import Call
from minidl.backend.core.device import Plan, Replay
from minidl.backend.core.view import Buffer
from minidl.backend.cuda import kernels
from minidl.backend.cuda.context import Context
from minidl.backend.cuda.graphs import Graph, Job, time_jobs
from minidl.backend.cuda.operations import Operation
from minidl.backend.cuda.selection import Selector

_MAILBOX_SOURCE = resources.files("minidl.backend.cuda").joinpath("mailbox.cu").read_text()
_LETTER_BYTES = 63 * 8  # The words of a Letter in mailbox.cu.


def prepare(
    context: Context, selector: Selector, dispatches: Sequence[Sequence[Any]], indirect: Sequence[Buffer]
) -> list[Operation]:
    """Find each dispatch's operation. Threads compile side by side, and take turns to tune."""
    words = {buffer: number for number, buffer in enumerate(indirect)}

    def select(works: Sequence[Any]) -> Operation:
        with context:
            if isinstance(works[0], Call):
                return selector.for_call(works[0], tune=True)
            return selector.for_kernels(works, words)

    # Many threads only wait for their turn. Calls have their own, and so are tuned while kernels are still written.
    for_kernels, for_calls = (ThreadPoolExecutor(3 * min(16, os.cpu_count() or 1)) for _ in range(2))
    try:
        if indirect:
            for_kernels.submit(context.compile, _MAILBOX_SOURCE)
        futures = {
            number: (for_calls if isinstance(works[0], Call) else for_kernels).submit(select, works)
            for number, works in enumerate(dispatches)
            if works[0].pure  # Collectives connect in this thread.
        }
        return [
            futures[number].result() if number in futures else select(works) for number, works in enumerate(dispatches)
        ]
    finally:
        for_calls.shutdown(cancel_futures=True)
        for_kernels.shutdown(cancel_futures=True)


class GraphReplay(Replay):
    """A plan as one CUDA graph. What changes between runs is read from a mailbox of 8-byte words on the GPU."""

    def __init__(self, context: Context, plan: Plan, operations: list[Operation], mailbox: Buffer) -> None:
        # The plan keeps alive the memory that the graph points to.
        self._context, self._plan, self._mailbox = context, plan, mailbox
        if mailbox.nbytes:
            self._post = context.kernel(_MAILBOX_SOURCE, "set_mailbox")._launch_kernel
        words = {buffer: mailbox.address + 8 * number for number, buffer in enumerate((*plan.movable, *plan.late))}
        self._jobs: list[Job] = []
        for works, operation, scratch in zip(plan.dispatches, operations, plan.scratch, strict=True):
            first, launches = works[0], [work for work in works if not isinstance(work, Call)]
            views = first.operands if isinstance(first, Call) else [view for view, _ in kernels.operands(launches)]
            addresses = [words.get(view.buffer) or view.address for view in views]
            self._jobs.append(partial(operation.run, addresses, scratch.address))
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

    def time_dispatches(self) -> list[float]:
        with self._lock:
            held = [reference() for reference in self._arguments or ()]
            if self._arguments is None or None in held:
                raise RuntimeError("Timing repeats the last run. Run the step, and keep its arguments and results.")
            return time_jobs(self._context, self._jobs)
