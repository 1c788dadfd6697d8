"""The unit of native work, and what the code that writes it needs to know of the machine."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from minidl.backend.core import layout
from minidl.backend.core.dtypes import DType
from minidl.backend.core.layout import Shape
from minidl.backend.core.view import Buffer, View
from minidl.backend.llvm.ir import Function, Register


class Machine(NamedTuple):
    """A processor in LLVM's words, and how many threads will share the work. No result depends on that number."""

    triple: str
    processor: str
    features: str
    threads: int = 1

    @property
    def vector_bytes(self) -> int:
        """The size of a vector register."""
        return 64 if "+avx512vl" in self.features else 32 if "+avx" in self.features else 16

    @property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 32 if self.vector_bytes == 64 or not self.triple.startswith("x86") else 16


class Job(NamedTuple):
    """A function to call for each `block` of an index space of `shape`. These tasks are independent of each other.

    The function is `source`, and is written with a `Task`. Its `words` are numbers, and things that become addresses:
    views, NumPy's tables of int64, further sources and `Nested` jobs. A task takes about `cycles`, and may use `room`
    bytes of its thread's own. A job waits for the one before it, unless it runs `beside` that one.
    """

    source: str
    words: Sequence[Any]
    shape: Shape
    block: Shape
    cycles: float
    room: int = 0
    beside: bool = False

    @property
    def counts(self) -> Shape:
        """How many blocks there are along each axis. An empty axis has one."""
        return tuple(max(pieces(size, step), 1) for size, step in zip(self.shape, self.block, strict=True))

    @property
    def tasks(self) -> int:
        """How many blocks there are."""
        return math.prod(self.counts)


class Nested(NamedTuple):
    """Jobs that one task runs by itself, on `operands` of its choice, with their temporaries first in its room.

    As a word it becomes four: the table of jobs, their number, the table of their words, and the temporaries' bytes.
    """

    jobs: Sequence[Job]
    operands: Sequence[Buffer]


class Range(NamedTuple):
    """A task's share of one axis, and its number among the blocks along it."""

    start: Register
    stop: Register
    number: Register


class Task(Function):
    """The function of a job. It may change its `words`, which are its own copy."""

    def __init__(self) -> None:
        super().__init__(3)
        self.words, self._ranges, self.room = (one.pointer() for one in self.arguments)

    def named_words(self, kind: Any) -> Any:
        """Its first words, as a named tuple of this kind."""
        return kind(*(self.words[number] for number in range(len(kind._fields))))

    def range(self, axis: int) -> Range:
        """What this task has of an axis."""
        return Range(*(self._ranges[3 * axis + field] for field in range(3)))


def pieces(size: Any, step: Any) -> Any:
    """How many pieces of `step` cover `size`. Either may be a register."""
    return (size + step - 1) // step


def evenly(size: int, limit: int, unit: int = 1) -> int:
    """The least multiple of `unit` that cuts `size` into no more pieces than `limit` does."""
    return max(pieces(pieces(size, max(pieces(size, max(limit, 1)), 1)), unit), 1) * unit


def with_operands(call: Any, views: Sequence[View]) -> Any:
    """The same call on other inputs and outputs."""
    return replace(call, inputs=tuple(views[: len(call.inputs)]), outputs=tuple(views[len(call.inputs) :]))


def temporary(beside: View, shape: Shape, dtype: DType | None = None) -> Any:
    """A dense array that gets its memory when the jobs run."""
    dtype, device = beside.dtype if dtype is None else dtype, beside.buffer.device
    buffer = Buffer(device, math.prod(shape) * dtype.itemsize)
    return device.array_type(buffer, dtype, shape, layout.dense_strides(shape))
