"""Compiled plans, found again by their traces. What differs between otherwise equal traces becomes an argument."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from minidl.backend.core import dtypes
from minidl.backend.core.array import Array
from minidl.backend.core.call import Call, Work
from minidl.backend.core.device import Device, Replay
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer, LateBuffer, View
from minidl.compiler.build import Built, build
from minidl.compiler.fingerprint import fingerprint
from minidl.compiler.guards import same
from minidl.compiler.recorder import Recorder
from minidl.compiler.rewriting import with_offset, with_operand
from minidl.compiler.trace import Trace


class Interface(NamedTuple):
    """The buffers through which a trace meets the outside.

    Each replay names the `movable` ones and sets the `late` ones. `kept` ones hold the gradients of the leaves whose
    ids they map to. `pinned` ones, such as weights, keep their addresses in the plan even if another trace has others.
    """

    movable: list[Buffer]
    late: list[Buffer]
    kept: dict[Buffer, tuple[int, ...]]
    pinned: Collection[Buffer]


class Signature:
    """What a trace does: a `structure`, and the details that a plan could take as arguments.

    Attributes:
        numbers: Plain numbers and the offsets of views, by the work's place and the slot.
        tables: The buffers that it only reads, by their order of use.
        details: Both together, with the bytes of a constant in place of its buffer.
        reached: All the buffers that it uses which exist already.
    """

    def __init__(self, recorder: Recorder, interface: Interface) -> None:
        found = fingerprint(recorder.works)
        roles: dict[Any, Any] = {one: number for number, one in enumerate([*interface.movable, *interface.late])}
        roles.update({one: (number, leaves) for number, (one, leaves) in enumerate(interface.kept.items())})
        self.numbers, self.tables, self.reached = found.numbers, {}, []
        for number, one in enumerate(found.objects):
            if not isinstance(one, Buffer):
                roles[one] = one
            elif one in roles or (one.memory is None and (one in recorder.written or not one.nbytes)):
                continue
            else:
                one.require_memory()
                self.reached.append(one)
                if one in recorder.written or one in interface.pinned or one.address % 16:
                    roles[one] = one
                else:
                    roles[one], self.tables[number] = "table", one
        sizes = len(interface.movable), len(interface.late), len(interface.kept)
        self.structure = found.digest, recorder.device, sizes, tuple(map(roles.get, found.objects))
        contents = {number: recorder.constants.get(one, one) for number, one in self.tables.items()}
        self.details: dict[Any, Any] = {**self.numbers, **contents}
        self._descriptions = found.lines

    def differences(self, other: Signature) -> list[Any]:
        """The keys of the details that differ from those of a signature with the same structure."""
        theirs = other.details
        return [key for key, value in self.details.items() if not (value is theirs[key] or same(value, theirs[key]))]

    def first_difference(self, other: Signature) -> int | None:
        """The place of the first work that is known to differ."""
        if self.structure == other.structure:
            return min((key[0] for key in self.differences(other) if isinstance(key, tuple)), default=None)
        pairs = enumerate(zip(self._descriptions, other._descriptions))
        return next((place for place, (mine, theirs) in pairs if mine != theirs), None)


class Arena:
    """Memory for the temporaries of programs that take turns. It is as large as the largest of them needs."""

    def __init__(self, device: Device) -> None:
        self.buffer = Buffer(device, -1)
        self.programs: weakref.WeakSet[Program] = weakref.WeakSet()

    def allocate(self, nbytes: int) -> Buffer:
        """The arena's buffer, which is replaced if it is too small."""
        if nbytes > self.buffer.nbytes:
            old, self.buffer = self.buffer, self.buffer.device.allocate(nbytes)
            if any(program.kept for program in self.programs):
                as_bytes(self.buffer)[: old.nbytes] = as_bytes(old)
            for program in self.programs:
                program.move_to(self.buffer)
        return self.buffer


class Program:
    """Serves every trace with its `signature`, but for the `varying` details, which each run is given.

    It is compiled when it first runs. Its `serial` number is the same on all ranks.
    """

    def __init__(
        self, recorder: Recorder, interface: Interface, signature: Signature, varying: Collection[Any], arena: Arena
    ) -> None:
        self.signature, self.arena, self.size, self.serial = signature, arena, len(recorder.works), 0
        self.varying_tables = [key for key in signature.tables if key in varying]
        self.varying_numbers = [key for key in signature.numbers if key in varying]
        self.varying = {*varying}
        movable = [*interface.movable, *(signature.tables[key] for key in self.varying_tables)]
        # The plan gets buffers of its own, so that a tensor which left the recording unseen stays without memory.
        used = (view.buffer for work in recorder.works for view in _views(work) if view.buffer.memory is None)
        own = {one: type(one)(one.device, one.nbytes) for one in (*interface.late, *interface.kept, *used)}
        own.update({one: Buffer(one.device, one.nbytes) for one in movable})
        works = [_moved(work, own) for work in recorder.works]
        self._movable, self._late, self.kept = ([own[one] for one in part] for part in (movable, *interface[1:3]))
        for place, slot in self.varying_numbers:
            work, number = works[place], LateBuffer(arena.buffer.device, 8)
            assert isinstance(work, Launch)
            self._late.append(number)
            view = View(number, dtypes.of_number(signature.numbers[place, slot]), (), ())
            works[place] = (with_offset if work.kernel.slots[slot].memory else with_operand)(work, slot, view)
        self._works = works
        self.built: Built | None = None
        self.replay: Replay | None = None

    def load(self) -> Replay:
        """Compile the plan, or load it again if the arena has moved."""
        device = self.arena.buffer.device
        if self.built is None:
            trace = Trace(list(self._works), {*self._movable, *self._late}, {*self.kept})
            with collector_paused():
                self.built = build(device, trace, self._movable, self._late, self.arena.allocate)
            self._works = []
            self.arena.programs.add(self)
        self.replay = self.replay or device.load(self.built.plan, self.built.prepared)
        return self.replay

    def move_to(self, arena: Buffer) -> None:
        """Put the temporaries in another buffer."""
        assert self.built is not None
        self.replay = None
        for buffer, start in self.built.starts.items():
            arena.device.carve(arena, start, buffer)


class Programs:
    """The programs of one compiled function. Each lasts as long as a recording uses it."""

    def __init__(self) -> None:
        self._alive: weakref.WeakValueDictionary[int, Program] = weakref.WeakValueDictionary()  # By serial number.
        self._arenas: weakref.WeakValueDictionary[Any, Arena] = weakref.WeakValueDictionary()
        self.made = 0

    def find(self, recorder: Recorder, interface: Interface, signature: Signature, device: Device) -> Program:
        """A program for this trace, made now if there is none."""
        alike = [one for one in self._alive.values() if one.signature.structure == signature.structure]
        changed = {one.serial: {*signature.differences(one.signature)} for one in alike}
        fitting = {one.serial: one for one in alike if changed[one.serial] <= one.varying}
        # NCCL needs graphs that the ranks captured together: all reuse one, or all make one, and none moves it later.
        if serials := recorder.vote.common([*fitting]) if recorder.vote else fitting:
            return fitting[min(serials)]
        varying = alike[-1].varying | changed[alike[-1].serial] if alike else set()
        # Gradients stay in the arena between calls, so only programs that replace the same ones can share it.
        leaves = frozenset(leaf for ids in interface.kept.values() for leaf in ids)
        arena = Arena(device) if recorder.vote else self._arenas.setdefault((device, leaves), Arena(device))
        program = Program(recorder, interface, signature, varying, arena)
        program.serial = self.made = self.made + 1
        self._alive[program.serial] = program
        return program


@contextmanager
def collector_paused() -> Iterator[None]:
    """Recording and compiling make many objects and little garbage, so collections would take time that grows."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def as_bytes(buffer: Buffer) -> Array:
    """A buffer's memory under a second name, so that a write leaves its version as it is."""
    twin = Buffer(buffer.device, buffer.nbytes, buffer.memory, buffer.address)
    return buffer.device.array_type(twin, dtypes.uint8, (buffer.nbytes,), (1,))


def _views(work: Work) -> Sequence[View]:
    return work.operands if isinstance(work, Call) else [one for one in work.arguments if isinstance(one, View)]


def _moved(work: Work, moves: Mapping[Buffer, Buffer]) -> Work:
    """The same work on other buffers."""

    def move(operand: Any) -> Any:
        moving = isinstance(operand, View) and operand.buffer in moves
        return operand.moved(moves[operand.buffer]) if moving else operand

    if isinstance(work, Call):
        return replace(work, inputs=tuple(map(move, work.inputs)), outputs=tuple(map(move, work.outputs)))
    return Launch(work.kernel, [*map(move, work.arguments)], work.batch)
