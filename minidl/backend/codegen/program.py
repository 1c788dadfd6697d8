"""Kernels to CUDA source, with the launches and the argument bytes that go with it. Independent kernels share one."""

from __future__ import annotations

import functools
import struct
from collections.abc import Iterator, Mapping, Sequence
from importlib import resources
from typing import Any, NamedTuple, TypeAlias

from minidl.backend.codegen import cuda
from minidl.backend.codegen.body import write_loops
from minidl.backend.codegen.loops import Loops
from minidl.backend.codegen.schedule import THREADS, Schedule, choose, index_slots
from minidl.backend.core import dtypes
from minidl.backend.core.kernel import Launch
from minidl.backend.core.view import Buffer, LateBuffer

Indirect: TypeAlias = Mapping[Buffer, int] | None
_MOST_WORDS = 4000  # A kernel's parameters may take 32,764 bytes.


class Grid(NamedTuple):
    """One launch of a program, on a one-dimensional grid."""

    entry: str
    blocks: int
    threads: int


class _Member:
    """One kernel of a program. Its words are its slots' arguments, its scratch address if any, and its sizes."""

    def __init__(self, number: int, work: Launch, schedule: Schedule, indirect: Indirect, alone: bool) -> None:
        kernel = work.kernel.collapsed
        self.number, self.name, self.reduces = number, kernel.name, kernel.reduces
        self.format = ""
        self.parameters: list[str] = []
        self.arguments: list[str] = []
        numbers = {}
        for place, (slot, value) in enumerate(zip(kernel.slots, work.arguments, strict=True)):
            kind, word = cuda.TYPES[slot.dtype], f"word[{len(self.format)}]"
            if slot.memory:
                kind = kind if place in kernel.written else f"const {kind}"
                moves = value.buffer in (indirect or ()) and not isinstance(value.buffer, LateBuffer)
                address = f"pointer<{kind}>(*pointer<const u64>({word})) + {value.offset}" if moves else None
                self._add(f"{kind}* __restrict__ p{place}", address or f"pointer<{kind}>({word})", "Q")
            elif indirect is None:
                real = dtypes.is_float(slot.dtype)
                self._add(f"{kind} a{place}", f"__longlong_as_double({word})" if real else word, "d" if real else "q")
                if schedule.tile and place in index_slots(kernel):
                    numbers[place] = value
            else:
                numbers[place] = value
        self.bodies = write_loops(kernel, schedule, alignment(work), numbers, static=indirect is not None and alone)
        self.scratch = -(-self.bodies[0].scratch // 256) * 256
        if self.scratch:
            self._add("char* scratch", f"pointer<char>(word[{len(self.format)}])", "Q")
        self._first_size = len(self.format)
        self.sizes = [size for body in self.bodies for size in body.sizes.values()]
        self.format += "q" * len(self.sizes)

    def _add(self, parameter: str, argument: str, code: str) -> None:
        self.parameters.append(parameter)
        self.arguments.append(argument)
        self.format += code

    def function(self, phase: int) -> tuple[str, str]:
        """The parameters and body of a phase's device function, and the arguments with which to call it."""
        body = self.bodies[phase]
        first = self._first_size + sum(len(earlier.sizes) for earlier in self.bodies[:phase])
        parameters = [
            "u32 block",
            "void* shared",
            *self.parameters,
            *(f"{cuda.TYPES[size.dtype]} {size.detail}" for size in body.sizes),
        ]
        arguments = ["block", "shared", *self.arguments, *(f"word[{first + k}]" for k in range(len(body.sizes)))]
        listed = ",\n    ".join(parameters)
        return f"(\n    {listed}) {{\n{cuda.render(body.body, body.schedule)}\n}}\n", ", ".join(arguments)


class Program(NamedTuple):
    """CUDA `source`, and the `launches` to make in order. It is plain data, so it can be kept on disk."""

    source: str
    launches: Sequence[Grid]
    layout: str  # Of the one parameter, in the notation of `struct`.
    header: Sequence[int]
    members: Sequence[tuple[int, int, Sequence[int]]]  # Each kernel's number, bytes of scratch, and sizes.
    scratch: int

    def pack_words(self, given: Sequence[list[Any]], scratch: int) -> bytes:
        """The one parameter of every launch. Each kernel gives its addresses, and in eager mode its numbers."""
        words = [*self.header]
        for number, nbytes, sizes in self.members:
            words += given[number]
            if nbytes:
                words.append(scratch)
                scratch += nbytes
            words += sizes
        return struct.pack(self.layout, *words)


def _program(members: Sequence[_Member]) -> Program:
    phases = [
        [member for member in members if phase < len(member.bodies)]
        for phase in range(max(len(member.bodies) for member in members))
    ]
    batched = len(members) > 1
    starts, words = {}, len(phases) + sum(map(len, phases)) if batched else 0
    for member in members:
        starts[member], words = words, words + len(member.format)
    # A batch's size is rounded up, so that batches of similar length share their source.
    capacity = min(max(1 << (words - 1).bit_length(), 64), _MOST_WORDS) if batched else max(words, 1)
    name = cuda.identifier(" ".join(dict.fromkeys(member.name for member in members)))
    heads: list[int] = []
    tables: list[int] = []
    texts = [template("prelude.cuh"), *([template("reduce.cuh")] * any(member.reduces for member in members))]
    launches: list[Grid] = []
    for phase, active in enumerate(phases):
        functions: dict[tuple[str, str], int] = {}
        heads.append(len(phases) + len(tables) | len(active) << 32)
        blocks = 0
        for member in active:
            which = functions.setdefault(member.function(phase), len(functions))
            tables.append(blocks | which << 32 | starts[member] << 48)
            blocks += member.bodies[phase].blocks
        bodies = [member.bodies[phase] for member in active]
        launches.append(Grid(f"{name}_{phase}" if phase else name, blocks, bodies[0].schedule.threads))
        texts += _entry(launches[-1], phase if batched else None, list(functions), bodies, capacity)
    header = heads + tables if batched else []
    layout = f"<{len(header)}Q{''.join(member.format for member in members)}{8 * (capacity - words)}x"
    listed = [(member.number, member.scratch, member.sizes) for member in members]
    return Program("\n".join(texts), launches, layout, header, listed, sum(member.scratch for member in members))


def generate(
    kernels: Sequence[Launch], processors: int, indirect: Indirect = None, schedules: Sequence[Schedule] = ()
) -> list[Program]:
    """The programs for kernels that are independent of each other, by default with the schedules of `choose`.

    In eager mode `indirect` is None: sizes and numbers are arguments, so that few sources serve all shapes. In a plan
    they are constants, and `indirect` gives the mailbox word that holds a buffer's address, or its value.
    """
    schedules = schedules or [choose(work.kernel.collapsed, alignment(work), processors) for work in kernels]
    members = [_Member(n, work, schedules[n], indirect, len(kernels) == 1) for n, work in enumerate(kernels)]
    return [_program(batch) for batch in _batches(members)]


def alignment(work: Launch) -> tuple[bool, ...]:
    """Which slots start on a multiple of 16 bytes."""
    return tuple(
        slot.memory and not (value.buffer.address + value.offset * slot.dtype.itemsize) & 15
        for slot, value in zip(work.kernel.slots, work.arguments)
    )


def _batches(members: Sequence[_Member]) -> Iterator[list[_Member]]:
    batch: list[_Member] = []
    words = 0
    for member in members:
        if any(body.schedule.threads != THREADS for body in member.bodies):
            yield [member]
            continue
        needed = len(member.format) + 2 * len(member.bodies)
        if batch and words + needed > _MOST_WORDS:
            yield batch
            batch, words = [], 0
        batch.append(member)
        words += needed
    if batch:
        yield batch


@functools.cache
def template(name: str) -> str:
    """The text of a file beside this one."""
    return resources.files(__package__).joinpath(name).read_text()


def _entry(
    launch: Grid, table: int | None, functions: Sequence[tuple[str, str]], bodies: Sequence[Loops], capacity: int
) -> list[str]:
    """A launch's device functions, and the kernel that calls them."""
    shared = max(cuda.shared_bytes(body) for body in bodies)
    lines = [f"__shared__ u64 shared[{-(-shared // 8)}];" if shared else "void* const shared = nullptr;"]
    calls = [f"{launch.entry}_body{which}({arguments});" for which, (_, arguments) in enumerate(functions)]
    if table is None:
        lines += ["const u64* word = words.word;", "const u32 block = blockIdx.x;", "take_turn();", *calls]
    else:
        lines += [
            f"const u64 entry = find_entry(words.word, {table});",
            "const u64* word = words.word + (entry >> 48);",
            "const u32 block = blockIdx.x - (u32)entry, body = entry >> 32 & 0xffff;",
            "take_turn();",
            *(f"if (body == {which}) return {call}" for which, call in enumerate(calls)),
        ]
    return [
        *(f"INLINE void {launch.entry}_body{which}{text}" for which, (text, _) in enumerate(functions)),
        f'extern "C" __global__ void __launch_bounds__({launch.threads})',
        f"{launch.entry}(const __grid_constant__ Words<{capacity}> words) {{",
        *(f"    {line}" for line in lines),
        "}\n",
    ]
