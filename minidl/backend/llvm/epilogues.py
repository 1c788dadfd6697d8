"""Lets a task run an epilogue on its block of a result, while the cache still holds that."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from minidl.backend.calls import Fused
from minidl.backend.core import layout
from minidl.backend.core.dtypes import int64
from minidl.backend.core.kernel import Axis, Kernel
from minidl.backend.llvm.ir import Pointer, Register
from minidl.backend.llvm.jobs import Job, Range, Task
from minidl.backend.llvm.kernels import jobs_in_blocks


def as_matrix(call: Fused) -> Kernel | None:
    """The epilogue on one axis of rows and one of columns, if its operands allow that and lie along the columns."""
    kernel, axes = call.epilogue, []
    for part in (range(call.row_axes), range(call.row_axes, len(kernel.shape))):
        shape = tuple(kernel.shape[axis] for axis in part)
        for slot in kernel.slots:
            if layout.reshaped_strides(shape, tuple(slot.strides[axis] for axis in part), (math.prod(shape),)) is None:
                return None
        axes.append(Axis(math.prod(shape), max((axis for axis in part if kernel.shape[axis] > 1), default=None)))
    matrix = kernel.reshaped(axes)
    along = all(slot.strides[1] in (0, 1) and not slot.table for slot in matrix.slots if slot.memory)
    return matrix if along and axes[0].size > 1 and axes[1].size > 1 else None


class Epilogue(NamedTuple):
    """The last `words` of the job that calls it, the `cycles` that it adds to a task, and the jobs that finish it.

    With a `pitch`, the result is not stored: a task's block lies in its room, with that many elements to a row.
    """

    words: Sequence[Any] = (0, -1)
    cycles: float = 0
    closing: Sequence[Job] = ()
    pitch: int = 0


def epilogue_for(call: Fused | None, rows: int, columns: int, parts: int = 0) -> Epilogue:
    """For blocks of this size. A reduction's rows may come in more `parts` than that size alone would give."""
    if call is None:
        return Epilogue()
    kernel, slot, pitch = as_matrix(call), -1, 0
    assert kernel is not None
    if not call.keeps_result:
        slot, pitch = call.result_slot, columns
        slots = [one._replace(strides=(pitch, 1)) if n == slot else one for n, one in enumerate(kernel.slots)]
        kernel = replace(kernel, slots=tuple(slots))
    first, *closing = jobs_in_blocks(kernel, (rows, columns), call.work.arguments, parts)
    return Epilogue([first.source, slot, *first.words], first.cycles, closing, pitch)


def run_epilogue(task: Task, words: Pointer, result: Register, rows: Range, columns: Range) -> None:
    """Write the call of the epilogue with these `words`, if there is one. The first row would start at `result`."""
    with task.when(words[0].differs(0)):
        ranges = task.stack(int64, 6)
        for number, field in enumerate((*rows, *columns)):
            ranges[number] = field
        with task.when(words[1] >= 0):
            words[words[1] + 2] = result
        task.call(words[0], (words + 2).address, ranges.address, 0)
