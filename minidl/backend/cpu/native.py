"""Runs work as machine code: one piece at once, or a whole plan in one call."""

import array
import functools
import itertools
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from minidl.backend.core.call import Work
from minidl.backend.core.device import Plan, Replay
from minidl.backend.core.view import Buffer, View
from minidl.backend.cpu import compiler, threads
from minidl.backend.cpu.calls import interpret
from minidl.backend.cpu.memory import address_of, aligned
from minidl.backend.cpu.programs import Program, joined, operands_of, program_for, word_of


@functools.cache
def machine() -> Any:
    """The `Machine` that code is written for, or None where there is only the interpreter."""
    found = compiler.host()
    return found and found._replace(threads=threads.count())


def _address(view: View) -> int:
    view.buffer.require_memory()
    return address_of(view.buffer.memory) + view.offset * view.dtype.itemsize


def _require_writable(buffers: Iterable[Buffer]) -> None:
    """Machine code would write regardless, or die of it."""
    for buffer in buffers:
        if buffer.exported and not buffer.memory.flags.writeable:
            raise ValueError("This tensor shares a read-only array, so it cannot be changed in place. Copy it first.")


def program(work: Work) -> Program:
    """The work's machine code, compiled if need be."""
    return program_for(work, machine())


def run(work: Work) -> None:
    """Do `work` now."""
    found = program(work)
    _require_writable([view.buffer for view in work.outputs])
    scratch = aligned(found.scratch) if found.scratch else None
    operands = [_address(one) if isinstance(one, View) else word_of(one) for one in operands_of(work)]
    found.run(machine(), array.array("q", [0, 0 if scratch is None else address_of(scratch), *operands]))


class NativeReplay(Replay):
    """Steps that have programs run together, as one. Between them are those that need Python, such as collectives.

    The bases are zero, the addresses of the movable buffers, and the address of the late values, which follow it.
    """

    def __init__(self, plan: Plan, programs: Sequence[Sequence[Program]]) -> None:
        self._plan, self._programs = plan, programs
        self._places = {buffer: (number, 0) for number, buffer in enumerate(plan.movable, 1)}
        self._places |= {buffer: (len(plan.movable) + 1, 8 * number) for number, buffer in enumerate(plan.late)}
        written = {view.buffer for dispatch in plan.dispatches for work in dispatch for view in work.outputs}
        _require_writable(written.difference(plan.movable))
        self._written = [number for number, buffer in enumerate(plan.movable) if buffer in written]
        self._stretches: list[Callable[[Any], None]] = []
        for native, group in itertools.groupby(range(len(programs)), lambda dispatch: bool(programs[dispatch])):
            dispatches = list(group)
            self._stretches += (
                [self._stretch(dispatches)] if native else [self._stretch([dispatch]) for dispatch in dispatches]
            )
        self._bases = array.array("q")
        self._arguments: list[weakref.ref[Buffer]] | None = None

    def _stretch(self, dispatches: Sequence[int]) -> Callable[[Any], None]:
        plan = self._plan
        if not self._programs[dispatches[0]]:
            return lambda _: interpret(plan.dispatches[dispatches[0]])
        links: list[Any] = []
        ends: dict[int, int] = {}
        # A job waits for a whole prefix of the list, so dispatches that could run side by side must be neighbours.
        levels: dict[int, int] = {}
        for dispatch in dispatches:
            levels[dispatch] = max((levels.get(earlier, 0) for earlier in plan.after[dispatch]), default=0) + 1
        for dispatch in sorted(dispatches, key=levels.__getitem__):
            needs = max((ends.get(earlier, 0) for earlier in plan.after[dispatch]), default=0)
            scratch = address_of(plan.scratch[dispatch].memory)
            for work, own in zip(plan.dispatches[dispatch], self._programs[dispatch], strict=True):
                links.append((own, [(0, scratch), *map(self._place, operands_of(work))], needs))
                scratch += own.scratch
            ends[dispatch] = len(links)
        return functools.partial(joined(links).run, machine())

    def _place(self, operand: Any) -> tuple[int, int]:
        if not isinstance(operand, View):
            return 0, word_of(operand)
        if operand.buffer not in self._places:
            return 0, _address(operand)
        base, start = self._places[operand.buffer]
        return base, start + operand.offset * operand.dtype.itemsize

    def run(self, movable: Sequence[tuple[Buffer, int]], late: Sequence[float]) -> None:
        _require_writable([movable[number][0] for number in self._written])
        addresses = [address_of(buffer.memory) + start for buffer, start in movable]
        bases = self._bases = array.array("q", [0, *addresses, 0, *map(word_of, late)])
        bases[len(movable) + 1] = bases.buffer_info()[0] + 8 * (len(movable) + 2)
        self._arguments = [weakref.ref(buffer) for buffer, _ in movable]  # Holding them would keep their memory.
        for stretch in self._stretches:
            stretch(bases)

    def time_dispatches(self) -> list[float]:
        held, times = [reference() for reference in self._arguments or ()], []
        if self._arguments is None or None in held:
            raise RuntimeError("Timing repeats the last run. Run the step, and keep its arguments and results.")
        for stretch in [self._stretch([dispatch]) for dispatch in range(len(self._programs))]:
            start = time.perf_counter()
            stretch(self._bases)
            times.append(time.perf_counter() - start)
        return times
